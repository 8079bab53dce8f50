'use strict';

/** Where `serve` means to differ from Envoy, by the names in docs/compatibility.md, and why. */
const STATED = {
  'Ambiguous paths':
    'An application could read the path differently from a route or an RBAC rule, so it gets 400.',
  'Other spellings of a guarded path':
    'Express ignores letter case and a final slash, and gives HEAD to its handler for GET.',
  'Escaped punctuation in a path':
    'Rules and the application must read one path, so `-`, `.`, `_` and `~` are always unescaped.',
  'Ambiguous hosts':
    'Rules and the application could read a repeated host, or one with a user or escapes, differently.',
  'A PROXY header that does not come':
    'A caller must not get past a required header by waiting out `listener_filters_timeout`.',
  'The destination in a PROXY header':
    'Behind `original_dst` each port has its own chains, and a caller must not name a laxer one.',
  'Too many headers over HTTP/2':
    'The caller gets 431, as over HTTP/1.1, where Envoy resets the stream.',
  'A WebSocket over HTTP/2':
    'The application is given a `sec-websocket-key`, without which an HTTP/1.1 server would refuse it.',
  "A plaintext caller's `x-forwarded-for`":
    'Only a certificate, an internal address or a count of trusted hops shows that a proxy wrote it.',
  "An outside caller's claims":
    'At an edge, applications take `forwarded`, `x-real-ip` and `x-envoy-*` for what a proxy said.',
  "A certificate's other names":
    'An ALLOW takes only the first kind of name that a certificate has, as gRPC does (gRFC A41).',
  "What Node's own server answers":
    "The application's server parses HTTP/1, and itself deals with bad syntax, CONNECT and `Expect`.",
  'Trailers over HTTP/1.1':
    'They pass without `enable_trailers`, except those that forge a header.',
  'The `server` header': "The application's own stays, unless the Listener has a `server_name`.",
  'The rest of a query':
    'Envoy sorts and decodes it when it removes a token, and we leave it as it is.',
  'The text of a failure': 'A gRPC caller is told that no route matches, where Envoy says nothing.',
};

/** These describe one hop, and behind `serve` there is no second one. */
const HOP = /header (connection|proxy-connection|keep-alive|transfer-encoding|te)$/;
/** Envoy's router dates and times its own hops, including that to an authorization service. */
const ENVOYS_OWN =
  /^response header (date|x-envoy-upstream-service-time)$|^check \d header x-envoy-(internal|expected-rq-timeout-ms)$/;

function isIncidental({ what, envoy, ours }) {
  // The bodies are compared, and either side may frame one without its length.
  if (what.endsWith('header content-length')) return envoy === undefined || ours === undefined;
  if (what === 'response header server') return envoy === 'envoy' && ours === undefined;
  return HOP.test(what) || (ENVOYS_OWN.test(what) && ours === undefined);
}

/** Gives what was found and what the request says to expect, in one form. */
function compare(envoy, ours, { status, stated }) {
  const pairs = [...new Set([...Object.keys(envoy), ...Object.keys(ours)])]
    .map(what => ({ what, envoy: envoy[what], ours: ours[what] }))
    .filter(each => each.envoy !== each.ours && !isIncidental(each))
    .map(each => [each.what, [each.envoy, each.ours]]);
  const isRefusal = stated && typeof stated.ours !== 'object';
  const refusal = ours.arrivals === 0 ? ours['response status'] : 'served';
  return [
    { status: envoy['response status'], ours: isRefusal ? refusal : Object.fromEntries(pairs) },
    { status, ours: stated?.ours ?? {} },
  ];
}

module.exports = { compare, STATED };
