'use strict';

/** The only differences that pass, by their names in docs/envoy-differences.md. */
const ALLOWED = {
  '`server`': ({ what, envoy }) => what === 'response header server' && envoy === 'envoy',
};

/** Node says outright that a connection stays open, which HTTP/1.1 implies and Envoy leaves unsaid. */
const isImplied = ({ what, envoy, ours }) =>
  envoy === undefined &&
  ((what.endsWith('header connection') && ours === 'keep-alive') ||
    (what === 'response header keep-alive' && ours === 'timeout=5'));

/** Each has `what`, the two values, and the name under which it is `allowed`, if it is. */
function differences(envoy, ours, request) {
  return [...new Set([...Object.keys(envoy), ...Object.keys(ours)])]
    .map(what => ({ what, envoy: envoy[what], ours: ours[what] }))
    .filter(each => each.envoy !== each.ours && !isImplied(each))
    .map(each => ({
      ...each,
      allowed: Object.keys(ALLOWED).find(name => ALLOWED[name](each, { envoy, ours, request })),
    }));
}

module.exports = { ALLOWED, differences };
