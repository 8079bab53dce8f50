'use strict';

/**
 * The only differences from a sidecar that pass, by their names in docs/istio.md. `matches` is given
 * `{ what, sidecar, ours }` for one value, such as `headers.server` or `seen.0.url`, and then the
 * `request` and both whole answers.
 */
const ALLOWED = {
  'Peer metadata headers': {
    reason:
      "The test's stock Envoy lacks Istio's metadata exchange, so it neither sends these headers " +
      "nor removes ours. Istio's own proxy does both.",
    matches: ({ what, sidecar }) =>
      /headers\.x-envoy-peer-metadata(-id)?$|trailers\.x-envoy-peer-metadata(-id)?$/.test(what) &&
      sidecar === undefined,
  },
  'Operations outside the mesh': {
    reason:
      '`x-envoy-decorator-operation` and `x-envoy-original-host` can name the inside, so a `MESH_EXTERNAL` host is not sent them.',
    matches: ({ what, sidecar, ours }) =>
      what.endsWith('.x-envoy-decorator-operation') && /^[^:]*\.example:/.test(sidecar) && !ours,
  },
  'Service time of streams': {
    reason:
      'It is told only if the request has ended before the response begins, which on a stream is a race.',
    matches: ({ what }, { request }) => request.messages && what.endsWith('upstream-service-time'),
  },
  'Checks by HTTP': {
    reason:
      'A GET to an authorization service has no `content-length: 0`, which undici leaves out.',
    matches: ({ what, sidecar }, { ours }) =>
      what === 'seen.0.headers.content-length' &&
      sidecar === '0' &&
      ours['seen.0.url'].startsWith('/authz/'),
  },
  "A gateway's connections": {
    reason: 'They belong to your own server, so Node writes their `connection` and `keep-alive`.',
    matches: ({ what }, { request }) =>
      request.isGateway && /\.(connection|keep-alive)$/.test(what),
  },
};

/** A case that shows one of these names it in `differs`, and says what it expects of each pod. */
for (const [name, reason] of Object.entries({
  'Ambiguous paths':
    'A path that a policy and the application could read differently gets 400, where Envoy passes it on.',
  'Other spellings in a DENY':
    'Express and others route `/ADMIN` as `/admin`, so a DENY rule covers such spellings too.',
  'Unproven client addresses':
    'Anyone can write `x-forwarded-for`, so that of a caller with no certificate earns no ALLOW.',
  'Greeting before a denial':
    "Envoy judges a TCP connection at the caller's first byte, so a denied caller still hears a server that speaks first.",
  'A connection that the application breaks':
    "It is the caller's own connection, so there is nothing left on which to answer 503. The caller's sidecar does that.",
  "A gateway's own answers":
    'Their bodies tell outside callers nothing of the inside, and a caller that lacks a required certificate gets 403, since your server has made the handshake.',
  'HTTP/1 framing':
    'Node writes the responses, so the order and case of headers, and the answer to bytes that are not HTTP, are its own.',
})) {
  ALLOWED[name] = { reason, matches: (_, { request }) => request.differs === name };
}

module.exports = { ALLOWED };
