'use strict';

// What a route does with the requests that it takes.
const {
  EXPLAIN,
  HTTP,
  LINKERD_OUT,
  OUTBOUND,
  XDS,
  XDS_GRPC,
  matching,
  to,
  weighted,
} = require('./words');

const FORWARDING = [...OUTBOUND, ...EXPLAIN];
const WRONG = { refused: 'wrong action' };
const onServer = {
  on: ['server'],
  because: 'gRFC A36 serves only non_forwarding_action',
  ...WRONG,
};
const inGrpc = { on: XDS_GRPC, because: 'gRFCs A28 and A36 fail any other action', ...WRONG };
const anyCluster = { on: ['HTTP server'], because: 'any cluster is the application', to: 'a' };

/** A case whose one route has these fields in its RouteAction. */
const rewriting = (name, action, request, saw, more) => ({
  name,
  on: OUTBOUND,
  routes: [to('a', { prefix: '/s/' }, { action })],
  tries: [
    [
      { path: '/s/Get', ...request },
      { to: 'a', saw },
    ],
  ],
  ...more,
});

module.exports = [
  {
    name: 'weighted clusters share requests, and one with no weight gets none',
    on: [...FORWARDING, ...LINKERD_OUT],
    routes: [to([weighted('a', 1), weighted('c', 0), weighted('b', 1)])],
    tries: [[{ times: 16 }, { to: 'a b' }]],
  },
  {
    name: 'a cluster that does not exist fails only its own route',
    on: FORWARDING,
    routes: [to('missing', '/s/Lost'), to('a')],
    tries: [
      [{ path: '/s/Lost' }, { refused: 'no cluster' }],
      [{}, { to: 'a' }],
    ],
  },
  {
    name: 'cluster_header',
    on: XDS,
    routes: [{ match: matching(), route: { cluster_header: 'x-cluster' } }, to('a')],
    tries: [
      [{ headers: { 'x-cluster': 'b' } }, { to: 'b', but: [inGrpc, anyCluster] }],
      [{}, { refused: 'no cluster named', but: [inGrpc, anyCluster] }],
    ],
  },
  {
    name: 'a redirect',
    on: XDS,
    routes: [{ match: matching(), redirect: { path_redirect: '/new', response_code: 'FOUND' } }],
    tries: [
      [
        { authority: 'moved.test' },
        { answered: 302, got: { location: 'http://moved.test/new' }, but: inGrpc },
      ],
    ],
  },
  {
    name: 'a direct response',
    on: XDS,
    routes: [
      { match: matching(), direct_response: { status: 403, body: { inline_string: 'No' } } },
    ],
    tries: [[{}, { answered: 403, body: 'No', but: [onServer, { ...inGrpc, profile: 'grpc' }] }]],
  },
  {
    name: 'non_forwarding_action serves on a server alone',
    on: FORWARDING,
    routes: [{ match: matching('/s/Here'), non_forwarding_action: {} }, to('a')],
    tries: [
      [{ path: '/s/Here' }, WRONG],
      [{}, { to: 'a' }],
    ],
  },
  {
    name: 'a server forwards nothing',
    on: ['server'],
    routes: [to('elsewhere', '/s/Away'), to('a')],
    tries: [
      [{ path: '/s/Away' }, WRONG],
      [{}, { to: 'a' }],
    ],
  },
  {
    name: 'filter_action',
    on: XDS,
    routes: [{ match: matching('/s/Odd'), filter_action: {} }, to('a')],
    tries: [
      [{ path: '/s/Odd' }, WRONG],
      [{}, { to: 'a' }],
    ],
  },
  {
    name: 'a setting that we lack fails only its own route',
    on: FORWARDING,
    profile: 'envoy',
    routes: [to('b', '/s/Urgent', { action: { priority: 'HIGH' } }), to('a')],
    tries: [
      [{ path: '/s/Urgent' }, WRONG],
      [{}, { to: 'a' }],
    ],
  },

  rewriting(
    'no rewrite',
    {},
    { authority: 'kept.test' },
    { ':path': '/s/Get', ':authority': 'kept.test' },
  ),
  rewriting(
    'prefix_rewrite',
    { prefix_rewrite: '/t/' },
    {},
    { ':path': '/t/Get', 'x-envoy-original-path': '/s/Get' },
  ),
  rewriting(
    'a rewrite keeps the query',
    { prefix_rewrite: '/t/' },
    { path: '/s/Get?a=1' },
    { ':path': '/t/Get?a=1' },
    { on: HTTP },
  ),
  rewriting(
    'regex_rewrite',
    { regex_rewrite: { pattern: { regex: '^/(\\w+)/(\\w+)$' }, substitution: '/\\2/\\1' } },
    {},
    { ':path': '/Get/s' },
  ),
  rewriting(
    'host_rewrite_literal',
    { host_rewrite_literal: 'new.test' },
    {},
    { ':authority': 'new.test' },
  ),
  rewriting(
    'host_rewrite_header',
    { host_rewrite_header: 'x-to' },
    { headers: { 'x-to': 'new.test' } },
    { ':authority': 'new.test' },
  ),
  rewriting(
    'host_rewrite_path_regex',
    { host_rewrite_path_regex: { pattern: { regex: '^/(\\w+)/.*' }, substitution: '\\1.test' } },
    {},
    { ':authority': 's.test' },
  ),
  {
    name: "a weighted cluster's host rewrite",
    on: OUTBOUND,
    routes: [to([weighted('a', 1, { host_rewrite_literal: 'new.test' })])],
    tries: [[{}, { to: 'a', saw: { ':authority': 'new.test' } }]],
  },
  {
    name: "a cluster's own fields apply to its requests alone",
    on: FORWARDING,
    clusters: { a: { eds_cluster_config: { eds_config: { ads: {} }, service_name: 'c' } } },
    routes: [to('a', '/s/Moved'), to('b')],
    tries: [
      [{ path: '/s/Moved', on: OUTBOUND }, { to: 'c' }],
      [{}, { to: 'b' }],
    ],
  },
];
