'use strict';

// Rows of [title, ...steps]. A step may publish a `config` and take backends `down` or `up`. Then
// the outcomes of its `call` must be in the proportions of `shares`; `inTurn` asks for all but exact
// counts, and `lossless` that we fail no call in the change. A step that changes anything also
// changes which outcomes occur, which is how the test sees that a client has caught up.
// Titles in snake case are the names of gRPC's own xDS interop cases.
const { cluster, endpoints, route } = require('xds-mesh/testing');
const {
  abort,
  aggregateOf,
  byLocality,
  filters,
  percent,
  policies,
  policy,
  ROUND_ROBIN,
} = require('./shapes');

module.exports = ({ a, b, c, d }) => {
  const zones = (...lists) => ({ members: lists.map(backends => ({ backends })) });
  const primaryAndSecondary = { members: [a, b, { backends: [c, d], priority: 1 }] };
  const weighted = [
    { backends: [a], weight: 3 },
    { backends: [b, c], weight: 1 },
  ];
  const matched = match => ({ routes: [route('b', { match }), route('a')] });
  const unary = {
    path: '/grpc.testing.TestService/UnaryCall',
    metadata: { md: 'unary', n: '159' },
  };
  const empty = { path: '/grpc.testing.TestService/EmptyCall', metadata: { md: 'empty' } };
  /** Steps in which `match` takes one call to b, and leaves the other to a. */
  const steer = (match, toB, toA) => [
    { config: matched(match), call: toB, shares: { b: 1 }, lossless: true },
    { call: toA, shares: { a: 1 } },
  ];
  const byHeader = test => ({ prefix: '/', headers: [{ name: 'md', ...test }] });
  const drop_overloads = [25, 40].map(n => ({ category: `c${n}`, drop_percentage: percent(n) }));
  return [
    [
      'ping_pong and round_robin',
      { config: zones([a, b, c, d]), shares: { a: 1, b: 1, c: 1, d: 1 }, inTurn: true },
    ],
    [
      'backends_restart',
      { config: zones([a, b]), shares: { a: 1, b: 1 }, inTurn: true },
      { down: [a, b], shares: { UNAVAILABLE: 1 } },
      { up: [a, b], shares: { a: 1, b: 1 }, inTurn: true },
    ],
    [
      'secondary_locality_gets_requests_on_primary_failure',
      { config: primaryAndSecondary, shares: { a: 1, b: 1 }, inTurn: true },
      { down: [a, b], shares: { c: 1, d: 1 } },
      { up: [a, b], shares: { a: 1, b: 1 }, inTurn: true },
    ],
    [
      'secondary_locality_gets_no_requests_on_partial_primary_failure',
      { config: primaryAndSecondary, shares: { a: 1, b: 1 }, inTurn: true },
      { down: [a], shares: { b: 1 } },
    ],
    [
      'remove_instance_group',
      { config: zones([a, b], [c, d]), shares: { a: 1, b: 1, c: 1, d: 1 } },
      { config: zones([a, b]), shares: { a: 1, b: 1 }, inTurn: true, lossless: true },
    ],
    [
      'change_backend_service',
      { config: zones([a, b]), shares: { a: 1, b: 1 }, inTurn: true },
      { config: { ...zones([a, b]), routes: [route('c')] }, shares: { c: 1 }, lossless: true },
    ],
    [
      'traffic_splitting',
      { config: {}, shares: { a: 1 } },
      { config: { routes: [route({ a: 20, b: 80 })] }, shares: { a: 20, b: 80 }, lossless: true },
    ],
    [
      'path_matching',
      { config: {}, shares: { a: 1 } },
      ...steer({ path: empty.path }, empty, unary),
      ...steer({ prefix: '/grpc.testing.TestService/Unary' }, unary, empty),
      ...steer({ path: empty.path.toUpperCase(), case_sensitive: false }, empty, unary),
      ...steer({ safe_regex: { regex: '^/.*/UnaryCall$' } }, unary, empty),
    ],
    [
      'header_matching',
      { config: {}, shares: { a: 1 } },
      ...steer(byHeader({ exact_match: 'empty' }), empty, unary),
      ...steer(byHeader({ prefix_match: 'un' }), unary, empty),
      ...steer(byHeader({ suffix_match: 'ty' }), empty, unary),
      ...steer(byHeader({ name: 'n', present_match: true }), unary, empty),
      ...steer(byHeader({ exact_match: 'unary', invert_match: true }), empty, unary),
      ...steer(byHeader({ name: 'n', range_match: { start: 100, end: 200 } }), unary, empty),
      ...steer(byHeader({ safe_regex_match: { regex: '^em.*$' } }), empty, unary),
    ],
    // In these two the control plane decides to spill over, and says so by priorities and weights.
    [
      'gentle_failover',
      {
        config: { members: [a, b, c, { backends: [d], priority: 1 }] },
        shares: { a: 1, b: 1, c: 1 },
        inTurn: true,
      },
      { down: [a, b], shares: { c: 1 } },
      { config: zones([a, b, c], [d]), shares: { c: 1, d: 1 } },
    ],
    [
      'load_based_failover',
      { config: { members: [a, { backends: [b], priority: 1 }] }, shares: { a: 1 } },
      {
        config: {
          members: [
            { backends: [a], weight: 7 },
            { backends: [b], weight: 3 },
          ],
        },
        shares: { a: 7, b: 3 },
      },
      { config: { members: [a, { backends: [b], priority: 1 }] }, shares: { a: 1 } },
    ],
    [
      'timeout',
      {
        config: {
          routes: [
            route('stuck', {
              match: { path: unary.path },
              action: { max_stream_duration: { max_stream_duration: '0.02s' } },
            }),
            route('a'),
          ],
        },
        call: unary,
        shares: { DEADLINE_EXCEEDED: 1 },
      },
      { call: empty, shares: { a: 1 } },
    ],
    [
      'locality weights',
      { config: { members: weighted }, shares: { a: 6, b: 1, c: 1 } },
      { down: [a], shares: { b: 1, c: 1 } },
    ],
    [
      'a locality with no weight',
      { config: { members: [a, { backends: [b], weight: null }] }, shares: { a: 1 } },
    ],
    [
      'round robin ignores endpoint weights',
      { config: zones([{ ...a, weight: 9 }, b]), shares: { a: 1, b: 1 }, inTurn: true },
    ],
    [
      'no panic when most are unhealthy',
      {
        config: zones([a, ...[b, c, d].map(backend => ({ ...backend, health: 'UNHEALTHY' }))]),
        shares: { a: 1 },
      },
    ],
    [
      'a listed policy ignores localities',
      {
        config: { members: weighted, cluster: policies(ROUND_ROBIN) },
        shares: { a: 1, b: 1, c: 1 },
        inTurn: true,
      },
    ],
    [
      'a listed policy within localities',
      {
        config: { members: weighted, cluster: policies(byLocality(ROUND_ROBIN)) },
        shares: { a: 6, b: 1, c: 1 },
      },
    ],
    [
      'pick first stays until its endpoint fails',
      {
        config: { members: [a, b], cluster: policies(policy('pick_first.v3.PickFirst')) },

        // Otherwise b would win the race if a were slow to connect.
        down: [b],
        shares: { a: 1 },
      },
      { up: [b], shares: { a: 1 } },
      { down: [a], shares: { b: 1 } },
      { up: [a], shares: { b: 1 } },
    ],
    [
      'a fraction of calls',
      {
        config: matched({
          prefix: '',
          runtime_fraction: { default_value: { numerator: 2500, denominator: 'TEN_THOUSAND' } },
        }),
        shares: { a: 3, b: 1 },
      },
    ],
    [
      'drops apply one after another',
      {
        config: { members: [a], endpoints: { policy: { drop_overloads } } },
        shares: { a: 45, UNAVAILABLE: 55 },
      },
    ],
    [
      'a share of calls is aborted',
      {
        config: { connectionManager: filters({ fault: abort(10, 30) }) },
        shares: { a: 7, ABORTED: 3 },
      },
    ],
    [
      'an aggregate fails over and returns',
      {
        config: {
          members: [],
          cluster: aggregateOf('a', 'rest'),
          more: [cluster('rest'), endpoints('rest', [b, { backends: [c], priority: 1 }])],
        },
        shares: { a: 1 },
      },
      { down: [a], shares: { b: 1 } },
      { down: [b], shares: { c: 1 } },
      { up: [a], shares: { a: 1 } },
    ],
    [
      'an outlier is ejected',
      {
        config: {
          members: [a, b],
          cluster: {
            outlier_detection: {
              interval: '0.2s',
              base_ejection_time: '300s',
              max_ejection_percent: 50,
              enforcing_success_rate: 0,
              enforcing_failure_percentage: 100,
              failure_percentage_minimum_hosts: 2,
              failure_percentage_request_volume: 5,
            },
          },
        },
        shares: { a: 1, b: 1 },
        inTurn: true,
      },
      { call: { metadata: { 'fail-with': '13', 'fail-at': 'a' } }, shares: { b: 1 } },
    ],
  ];
};
