'use strict';

// The words in which cases are written. A case is an object with these fields:
//
//   name, on    Its title, and the adapters that it concerns. `profile` narrows it to one profile.
//   manager     Fields of the connection manager. `filters` are those ahead of the router.
//   table       Fields of the RouteConfiguration.
//   host        Fields of its one virtual host, whose `routes` send everything to `a` by default.
//   hosts       Whole virtual hosts, in place of `host` and `routes`.
//   clusters    Fields of the clusters `a`, `b` and `c`, each of which has one backend of its name.
//   tries       Pairs of a request and its outcome, which are tried in order.
//
// A request may have `authority` (which no other case uses), `path`, `method`, `headers` (where a
// list is a repeated header), `times` (how often it is sent), `session` (the backend that its cookie
// names), `limiter` (what the rate limit service answers), and an `on` or `profile` of its own.
//
// An outcome has one of these:
//
//   to          The backends that took it, such as 'a' or 'a b'. On a server, the route to that name.
//   refused     Why the mesh refused it, such as 'no route'. `REFUSALS` in drivers/xds.js lists them.
//   filtered    The HTTP status of a filter's answer. `grpc` names a gRPC status that is not the usual.
//   answered    The HTTP status of a route's or a connection manager's own answer.
//
// It may add `saw` and `got`, the headers that the backend and the caller saw, where `null` is absent
// and repeats are joined by commas; `body`; and `asked`, the descriptors that the rate limit service
// was sent. `but` lists the outcomes that differ on purpose, each with `on` or `profile`, and `because`.
// Every backend and handler answers with the headers `x-reply: app` and `x-secret: app`.

const HTTP = ['dispatcher', 'gateway'];
/** The xDS adapters that send a request on to a cluster. */
const OUTBOUND = ['channel', ...HTTP];
/** The xDS adapters that take real requests. */
const LIVE = [...OUTBOUND, 'server', 'HTTP server'];
/** Those of them whose requests come from a caller. */
const CALLED = ['gateway', 'server', 'HTTP server'];
const EXPLAIN = ['explain gRPC', 'explain HTTP'];
const XDS = [...LIVE, ...EXPLAIN];
const XDS_GRPC = ['channel', 'server', 'explain gRPC'];
const XDS_HTTP = [...HTTP, 'HTTP server', 'explain HTTP'];
const LINKERD_OUT = ['Linkerd channel', 'Linkerd dispatcher'];
const LINKERD_IN = ['Linkerd gRPC server', 'Linkerd HTTP server'];
const LINKERD_HTTP = ['Linkerd dispatcher', 'Linkerd HTTP server'];
const ALL = [...XDS, ...LINKERD_OUT, ...LINKERD_IN];

const typed = (name, fields) => ({ '@type': `type.googleapis.com/${name}`, ...fields });

/** A route to a cluster, or to weighted clusters. `action` adds to its RouteAction. */
function to(target, match, { action, ...fields } = {}) {
  const where = Array.isArray(target)
    ? { weighted_clusters: { clusters: target } }
    : { cluster: target };
  return { match: matching(match), route: { ...where, ...action }, ...fields };
}

/** A string is an exact path. A match that says nothing of the path takes every path. */
function matching(match = {}) {
  if (typeof match === 'string') return { path: match };
  const hasPath = ['path', 'prefix', 'path_separated_prefix', 'safe_regex'].some(
    key => key in match,
  );
  return hasPath ? match : { prefix: '/', ...match };
}

const weighted = (name, weight, fields) => ({ name, weight, ...fields });
const virtualHost = (domains, routes, fields) => ({ name: domains[0], domains, routes, ...fields });

/** An entry of `request_headers_to_add` or `response_headers_to_add`. */
const add = (key, value, append_action) => ({ header: { key, value }, append_action });
const set = (key, value) => add(key, value, 'OVERWRITE_IF_EXISTS_OR_ADD');

const OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';
const CODEC = {
  name: 'codec',
  typed_config: typed('envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec'),
};
/** The fields of a cluster that has filters of its own. */
const withFilters = (...filters) => ({
  typed_extension_protocol_options: {
    [OPTIONS]: typed(OPTIONS, {
      explicit_http_config: { http_protocol_options: {} },
      http_filters: [...filters, CODEC],
    }),
  },
});

module.exports = {
  ...{ ALL, CALLED, EXPLAIN, HTTP, LINKERD_HTTP, LINKERD_IN, LINKERD_OUT, LIVE, OUTBOUND },
  ...{ XDS, XDS_GRPC, XDS_HTTP },
  ...{ add, matching, set, to, typed, virtualHost, weighted, withFilters },
};
