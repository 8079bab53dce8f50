'use strict';

const { isDeepStrictEqual } = require('node:util');
const { ALLOWED } = require('./differences');

const VOLATILE_HEADER =
  /\.(date|x-envoy-upstream-service-time|grpc-timeout|sec-websocket-(key|accept))$/;
const VOLATILE_TEXT = [
  [/[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}/g, '<uuid>'],
  [/case-[0-9a-f]{16}/g, '<id>'],
  [/Hash=[0-9a-f]{64}/g, 'Hash=<hash>'],
  [/^(date|x-envoy-upstream-service-time): .*/gim, '$1: <volatile>'],
  [/after \d+\.\d+s.*/, 'after <time>'],
  // Which of cart's pods answers is chance, unless a case expects one.
  [/^cart-v\d$/, 'cart'],
];

/** Gives each value in an answer by its path, such as `seen.0.headers.host`. */
function flatten(value, path = []) {
  if (typeof value !== 'object' || value === null) return [[path.join('.'), value]];
  return Object.entries(value).flatMap(([key, each]) => flatten(each, [...path, key]));
}

/** The values of an answer, less whatever differs between two pods or two runs by nature. */
function normalize({ error: _, ...answer }, pod) {
  const ip = new RegExp(`\\b${pod.ip.replaceAll('.', '[.-]')}\\b`, 'g');
  const clean = (what, value) => {
    if (VOLATILE_HEADER.test(what)) return '<volatile>';
    if (typeof value !== 'string') return value;
    const named = value.replaceAll(pod.name, '<pod>').replace(ip, '<ip>');
    return VOLATILE_TEXT.reduce((text, rule) => text.replace(...rule), named);
  };
  return Object.fromEntries(flatten(answer).map(([what, value]) => [what, clean(what, value)]));
}

/** Lists where two normalized answers differ. A difference that passes has its name in `allowed`. */
function differences(sidecar, ours, request) {
  return [...new Set([...Object.keys(sidecar), ...Object.keys(ours)])]
    .map(what => ({ what, sidecar: sidecar[what], ours: ours[what] }))
    .filter(each => !isDeepStrictEqual(each.sidecar, each.ours))
    .map(each => {
      const isMatch = name => ALLOWED[name].matches(each, { request, sidecar, ours });
      return { ...each, allowed: Object.keys(ALLOWED).find(isMatch) };
    });
}

/**
 * Lists where a value is not as expected. An object lists only the keys that matter, and an array
 * gives every item. A RegExp or a function tests a value, and `undefined` means that there is none.
 */
function unmet(actual, expected, path = []) {
  const fault = wanted => [`${path.join('.')} is ${JSON.stringify(actual)}, not ${wanted}`];
  if (expected instanceof RegExp) return expected.test(actual ?? '') ? [] : fault(expected);
  if (typeof expected === 'function') return expected(actual) ? [] : fault(expected);
  if (typeof expected !== 'object')
    return actual === expected ? [] : fault(JSON.stringify(expected));
  if (Array.isArray(expected) && actual?.length !== expected.length) {
    return fault(`${expected.length} long`);
  }
  return Object.entries(expected).flatMap(([key, each]) =>
    unmet(actual?.[key], each, [...path, key]),
  );
}

module.exports = { differences, normalize, unmet };
