'use strict';

const { STATUS_CODES } = require('node:http');

const AMBIGUOUS_PATH = /^[^?]*(\/(\.|%2e){1,2}([/;?]|$)|\/\/|\\|%2f|%5c|%[46][1-9a-f])/i;
const BODY = /^response (body|header content-length)$/;

/** The only differences that pass, by their names in docs/compatibility.md. */
const ALLOWED = {
  'The `server` header': ({ what, envoy, ours }) =>
    what === 'response header server' && envoy === 'envoy' && ours === 'xds-mesh',

  'Untrusted `x-envoy-*` headers': ({ what, envoy, ours }, { request }) => {
    const [, name] = /^request \d header (x-envoy-.*)/.exec(what) ?? [];
    return ours === undefined && envoy === request.headers[name];
  },

  "A mirror's `x-forwarded-for`": ({ what, envoy, ours }, seen) =>
    what === 'request 2 header x-forwarded-for' &&
    seen.envoy['request 2 backend'] === 'shadow' &&
    envoy === '<this machine>' &&
    ours === undefined,

  "A direct caller's forwarding headers": ({ what, envoy, ours }, { request, manager }) =>
    !manager.use_remote_address &&
    !manager.internal_address_config &&
    (what.endsWith('header x-forwarded-for')
      ? ours === `${envoy},<this machine>`
      : /header (x-forwarded-proto|location)$/.test(what) &&
        request.headers['x-forwarded-proto'] === 'https' &&
        ours === envoy?.replace('https', 'http')),

  'A repeated header in RBAC': (_, { request, envoy, ours }) =>
    Object.values(request.headers).some(Array.isArray) &&
    envoy['response status'] === 200 &&
    ours['response body'] === 'RBAC: access denied',

  'A rate limit without `filter_enabled`': (_, { request, ours }) =>
    request.path === '/disabled' && ours['response body'] === 'local_rate_limited',

  'The connection after a `HEAD`': ({ what, envoy, ours }, { request }) =>
    request.method === 'HEAD' &&
    /^request \d header connection$/.test(what) &&
    envoy === undefined &&
    ours === 'close',

  'The connection after an ignored upgrade': ({ what, envoy, ours }, { request, manager }) =>
    request.headers.upgrade &&
    manager.http_protocol_options?.ignore_http_11_upgrade &&
    what === 'response header connection' &&
    envoy === undefined &&
    ours === 'close',

  'Ambiguous paths': (_, { request, envoy, ours }) =>
    (AMBIGUOUS_PATH.test(envoy['request 1 path']) || request.path.includes('/..;')) &&
    ours['response status'] === 400 &&
    ours.arrivals === 0,

  'The text of a failure': ({ what }, { envoy, ours }) =>
    BODY.test(what) &&
    /^(upstream |no healthy upstream|stream timeout|downstream duration)/.test(
      envoy['response body'],
    ) &&
    ours['response body'] === STATUS_CODES[envoy['response status']],
};

/** Node says outright that a connection stays open, which HTTP/1.1 implies and Envoy leaves unsaid. */
const isImplied = ({ what, envoy, ours }) =>
  envoy === undefined &&
  ((what.endsWith('header connection') && ours === 'keep-alive') ||
    (what === 'response header keep-alive' && ours === 'timeout=5'));

/** How a body that isn't there would have been framed. */
const framesNothing = ({ what, envoy, ours }, { method }, { 'response body': body }) =>
  (method === 'HEAD' && what === 'response header transfer-encoding' && body === '') ||
  (method === 'OPTIONS' &&
    what === 'request 1 header content-length' &&
    envoy === '0' &&
    ours === undefined);

/** Each has `what`, the two values, and the name under which it is `allowed`, if it is. */
function differences(envoy, ours, request, manager = {}) {
  return [...new Set([...Object.keys(envoy), ...Object.keys(ours)])]
    .map(what => ({ what, envoy: envoy[what], ours: ours[what] }))
    .filter(
      each => each.envoy !== each.ours && !isImplied(each) && !framesNothing(each, request, envoy),
    )
    .map(each => ({
      ...each,
      allowed: Object.keys(ALLOWED).find(name =>
        ALLOWED[name](each, { envoy, ours, request, manager }),
      ),
    }));
}

module.exports = { ALLOWED, differences };
