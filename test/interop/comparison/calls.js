'use strict';

// Rows of [title, configuration, ...[call, expected, options for tap]]. `snapshotOf` reads the
// configuration. What is expected is the name of a backend or a status, or several fields of the
// outcome (fleet.js).
const { cluster, endpoints, route } = require('xds-mesh/testing');
const { differs } = require('./differences');
const {
  ROUTER,
  TARGET,
  UNKNOWN,
  abort,
  aggregateOf,
  fault,
  filterConfig,
  filters,
  inline,
  percent,
  policies,
  policy,
  socket,
} = require('./shapes');

const ANY = {};
const path = path => ({ path });
const headers = metadata => ({ metadata });
const x = value => headers({ x: value });
/** Calls that match go to a, and the rest to b. */
const when = match => ({ routes: [route('a', { match }), route('b')] });

function matching() {
  const header = test => when({ prefix: '', headers: [{ name: 'x', ...test }] });
  const string = string_match => header({ string_match });
  const hosts = (domains, more) => ({
    routeConfiguration: {
      virtual_hosts: Object.entries(domains).map(([name, domain]) => ({
        name,
        domains: [domain].flat(),
        routes: [route(name)],
      })),
      ...more,
    },
  });
  const first = fields => ({ routes: [route('a', fields), route('b')] });
  return [
    [
      'an exact domain beats wildcards',
      hosts({ a: '*', b: '*.shop.test', c: 'orders.*', d: TARGET }),
      [ANY, 'd'],
    ],
    [
      'a suffix beats a longer prefix',
      hosts({ a: '*', b: 'orders.shop.*', c: '*.test' }),
      [ANY, 'c'],
    ],
    ['the longest suffix wins', hosts({ a: '*.test', b: '*.shop.test', c: '*t' }), [ANY, 'b']],
    ['the longest prefix wins', hosts({ a: '*', b: 'o*', c: 'orders.*' }), [ANY, 'c']],
    ['any of the domains may match', hosts({ a: '*', b: ['other', TARGET] }), [ANY, 'b']],
    ['a domain with a port', hosts({ a: `${TARGET}:80`, b: '*' }), [ANY, 'b']],
    ['a domain in capitals', hosts({ a: TARGET.toUpperCase(), b: '*' }), [ANY, 'b']],
    [
      'a wildcard with nothing to stand for',
      hosts({ a: `*${TARGET}`, b: '*' }),
      [ANY, differs('emptyWildcard', 'a', 'b')],
    ],
    ['an invalid domain', hosts({ a: 'a*b', b: '*' }), [ANY, 'UNAVAILABLE']],
    ['no domain matches', hosts({ a: 'other' }), [ANY, 'UNAVAILABLE']],
    [
      'an exact path',
      when({ path: '/p.S/Get' }),
      [path('/p.S/Get'), 'a'],
      [path('/p.S/GetAll'), 'b'],
      [path('/p.S/get'), 'b'],
    ],
    [
      'a prefix',
      when({ prefix: '/p.S/G' }),
      [path('/p.S/G'), 'a'],
      [path('/p.S/Get'), 'a'],
      [path('/p.s/Get'), 'b'],
      [path('/q/p.S/G'), 'b'],
    ],
    [
      'a path in any case',
      when({ path: '/p.S/Get', case_sensitive: false }),
      [path('/P.s/gET'), 'a'],
      [path('/P.s/gETs'), 'b'],
    ],
    [
      'a prefix in any case',
      when({ prefix: '/P.s', case_sensitive: false }),
      [path('/p.S/Get'), 'a'],
      [path('/p.T/Get'), 'b'],
    ],
    [
      'a regex of the whole path',
      when({ safe_regex: { regex: '/p\\.S/(Get|Put)' } }),
      [path('/p.S/Put'), 'a'],
      [path('/p.S/PutAll'), 'b'],
      [path('/q/p.S/Get'), 'b'],
    ],
    [
      'a regex of alternatives',
      when({ safe_regex: { regex: '/p/A|/p/AB' } }),
      [path('/p/AB'), 'a'],
      [path('/p/ABC'), 'b'],
    ],
    [
      'a regex ignores case_sensitive',
      when({ safe_regex: { regex: '/p/a' }, case_sensitive: false }),
      [path('/p/A'), 'b'],
    ],
    [
      'a regex in RE2 syntax',
      when({ safe_regex: { regex: '(?i)/p/[[:alpha:]]+\\z' } }),
      [path('/P/Abc'), 'a'],
      [path('/p/a1'), 'b'],
    ],
    [
      'the first match wins, not the closest',
      {
        routes: [
          route('a', { match: { prefix: '/p.S/G' } }),
          route('b', { match: { path: '/p.S/Get' } }),
          route('c', { match: { safe_regex: { regex: '.*/Put' } } }),
          route('d', { match: { path: '/p.S/Put' } }),
        ],
      },
      [path('/p.S/Get'), 'a'],
      [path('/p.S/Put'), 'c'],
      [path('/p.S/List'), 'UNAVAILABLE'],
    ],
    [
      'an exact header',
      header({ exact_match: 'v' }),
      [x('v'), 'a'],
      [x('V'), 'b'],
      [x('vv'), 'b'],
      [ANY, 'b'],
    ],
    ['an empty exact header', string({ exact: '' }), [x(''), 'a'], [ANY, 'b']],
    ['a header name in capitals', header({ name: 'X', exact_match: 'v' }), [x('v'), 'a']],
    [
      'repeated headers',
      string({ exact: '1,2' }),
      [x(['1', '2']), 'a'],
      [x(['2', '1']), 'b'],
      [x('1,2'), 'a'],
    ],
    ['a header prefix', header({ prefix_match: 'ab' }), [x('abc'), 'a'], [x('cab'), 'b']],
    ['a header suffix', header({ suffix_match: 'ab' }), [x('cab'), 'a'], [x('abc'), 'b']],
    ['a header substring', header({ contains_match: 'ab' }), [x('cabc'), 'a'], [x('acb'), 'b']],
    [
      'a header regex',
      header({ safe_regex_match: { regex: 'v\\d+' } }),
      [x('v12'), 'a'],
      [x('v12x'), 'b'],
    ],
    ...['exact', 'prefix', 'suffix', 'contains'].map(kind => [
      `${kind} in any case`,
      string({ [kind]: 'aB', ignore_case: true }),
      [x('Ab'), 'a'],
      [x('Ac'), 'b'],
    ]),
    [
      'a regex ignores ignore_case',
      string({ safe_regex: { regex: 'ab' }, ignore_case: true }),
      [x('ab'), 'a'],
      [x('AB'), 'b'],
    ],
    [
      'a range',
      header({ range_match: { start: -5, end: 10 } }),
      ...['-5', '9', '+3', '007'].map(value => [x(value), 'a']),
      ...['-6', '10', '1.5', '1e0', '0x1', 'one', ''].map(value => [x(value), 'b']),
    ],
    [
      'a range beyond 2^53',
      header({ range_match: { start: '9007199254740993', end: '9223372036854775807' } }),
      [x('9007199254740993'), 'a'],
      [x('9007199254740992'), 'b'],
      [x('9223372036854775808'), 'b'],
    ],
    [
      'an inverted range',
      header({ range_match: { start: 0, end: 10 }, invert_match: true }),
      [x('5'), 'b'],
      [x('10'), 'a'],
      [x('one'), 'a'],
      [ANY, 'b'],
    ],
    [
      'an inverted value',
      header({ exact_match: 'v', invert_match: true }),
      [x('v'), 'b'],
      [x('w'), 'a'],
      [ANY, 'b'],
    ],
    [
      'presence',
      header({ present_match: true }),
      [x('v'), 'a'],
      [x(''), differs('emptyHeader', 'b', 'a')],
      [ANY, 'b'],
    ],
    ['absence', header({ present_match: false }), [x('v'), 'b'], [ANY, 'a']],
    [
      'inverted presence',
      header({ present_match: true, invert_match: true }),
      [x('v'), 'b'],
      [ANY, 'a'],
    ],
    [
      'a missing header as empty',
      header({ exact_match: '', treat_missing_header_as_empty: true }),
      [ANY, differs('matchers', 'b', 'a')],
    ],
    [
      'the content type',
      header({ name: 'content-type', exact_match: 'application/grpc' }),
      [ANY, differs('contentType', 'b', 'a')],
    ],
    [
      'a pseudo-header',
      header({ name: ':path', present_match: true }),
      [ANY, differs('matchers', 'b', 'a')],
    ],
    [
      'every condition must hold',
      when({
        prefix: '/p',
        headers: [
          { name: 'x', exact_match: '1' },
          { name: 'y', exact_match: '2' },
        ],
      }),
      [{ path: '/p/M', metadata: { x: '1', y: '2' } }, 'a'],
      [{ path: '/p/M', metadata: { x: '1' } }, 'b'],
      [headers({ x: '1', y: '2' }), 'b'],
    ],
    [
      'a fraction of none',
      when({ prefix: '', runtime_fraction: { default_value: percent(0) } }),
      [ANY, 'b'],
    ],
    [
      'a fraction of all',
      when({ prefix: '', runtime_fraction: { default_value: percent(100) } }),
      [ANY, 'a'],
    ],
    [
      'a query condition',
      when({ prefix: '', query_parameters: [{ name: 'q', present_match: true }] }),
      [ANY, 'b'],
    ],
    ['the gRPC condition', when({ prefix: '', grpc: {} }), [ANY, 'a']],
    [
      'a cluster from a header',
      first({ route: { cluster_header: 'x' } }),
      [x('a'), differs('unhonoured', 'b', 'UNAVAILABLE')],
    ],
    [
      'an optional cluster plugin is passed over',
      {
        ...first({ route: { cluster_specifier_plugin: 'p' } }),
        routeConfiguration: {
          cluster_specifier_plugins: [
            { extension: { name: 'p', typed_config: UNKNOWN }, is_optional: true },
          ],
        },
      },
      [ANY, 'b'],
    ],
    [
      'a redirect',
      first({ route: undefined, redirect: { path_redirect: '/x' } }),
      [ANY, 'UNAVAILABLE'],
    ],
    [
      'a direct response',
      first({ route: undefined, direct_response: { status: 200 } }),
      [ANY, 'UNAVAILABLE'],
    ],
    [
      'a non-forwarding action',
      first({ route: undefined, non_forwarding_action: {} }),
      [ANY, 'UNAVAILABLE'],
    ],
    ['a cluster of no weight', { routes: [route({ a: 0, b: 1 })] }, [ANY, 'b']],
  ];
}

function timeouts() {
  const within = seconds => ({ timeoutMs: seconds * 1000 });
  const sees = deadlineS => ({ result: 'a', deadlineS });
  const limit = max_stream_duration => ({ action: { max_stream_duration } });
  const connectionManager = { common_http_protocol_options: { max_stream_duration: '300s' } };
  return [
    ['no limit', {}, [within(900), sees(900)]],
    [
      "the route's limit",
      limit({ max_stream_duration: '200s' }),
      [within(900), sees(200)],
      [within(100), sees(100)],
    ],
    [
      "the header's cap comes first",
      limit({ max_stream_duration: '200s', grpc_timeout_header_max: '400s' }),
      [within(900), sees(400)],
    ],
    [
      'a cap of zero lifts the limit',
      limit({ max_stream_duration: '200s', grpc_timeout_header_max: '0s' }),
      [within(900), sees(900)],
    ],
    [
      "the listener's limit",
      { connectionManager },
      [within(900), sees(300)],
      [within(100), sees(100)],
    ],
    [
      "a route extends the listener's limit",
      { connectionManager, ...limit({ max_stream_duration: '500s' }) },
      [within(900), sees(500)],
    ],
    [
      "a route lifts the listener's limit",
      { connectionManager, ...limit({ max_stream_duration: '0s' }) },
      [within(900), sees(900)],
    ],
    [
      "an empty limit leaves the listener's",
      { connectionManager, ...limit({}) },
      [within(900), sees(300)],
    ],
    ['`timeout` has no effect', { action: { timeout: '100s' } }, [within(900), sees(900)]],
  ];
}

function retries() {
  const failing = (codes, more) => headers({ 'fail-with': codes, ...more });
  const after = (attempts, result) => ({ result, attempts });
  const rule = (retry_on, num_retries) => ({
    retry_on,
    num_retries,
    retry_back_off: { base_interval: '0.001s' },
  });
  const retry = (...args) => ({ action: { retry_policy: rule(...args) } });
  const virtualHost = { retry_policy: rule('internal', 2) };
  return [
    ['no retry policy', {}, [failing('14'), after(1, 'UNAVAILABLE')]],
    [
      'one retry by default',
      retry('unavailable'),
      [failing('14'), after(2, 'a')],
      [failing('14,14'), after(2, 'UNAVAILABLE')],
      [failing('13'), after(1, 'INTERNAL')],
    ],
    [
      'each retry condition',
      retry('cancelled,deadline-exceeded,internal,resource-exhausted,unavailable', 4),
      ...['1', '4', '13', '8', '14'].map(code => [failing(code), after(2, 'a')]),
      [failing('1,13,8,14'), after(5, 'a')],
      [failing('14,5'), after(2, 'NOT_FOUND')],
      [failing('2'), after(1, 'UNKNOWN')],
    ],
    [
      'five attempts at most',
      retry('unavailable', 9),
      [failing('14,14,14,14,14'), differs('attempts', after(6, 'a'), after(5, 'UNAVAILABLE'))],
    ],
    [
      'conditions among spaces and others',
      retry('5xx, Unavailable ,reset'),
      [failing('14'), after(2, 'a')],
    ],
    [
      'only conditions for HTTP',
      retry('5xx,gateway-error'),
      [failing('14'), after(1, 'UNAVAILABLE')],
    ],
    ["the virtual host's retries", { virtualHost }, [failing('13,13'), after(3, 'a')]],
    [
      "a route replaces the virtual host's retries",
      { virtualHost, ...retry('unavailable') },
      [failing('13'), after(1, 'INTERNAL')],
      [failing('14'), after(2, 'a')],
    ],
    [
      "a route's unusable policy also replaces them",
      { virtualHost, ...retry('5xx') },
      [failing('13'), after(1, 'INTERNAL')],
    ],
    [
      'pushback',
      retry('unavailable'),
      [failing('14', { pushback: '60' }), { ...after(2, 'a'), tookAtLeastMs: 50 }],
      [failing('14', { pushback: '-1' }), after(1, 'UNAVAILABLE')],
      [failing('14', { pushback: 'soon' }), after(1, 'UNAVAILABLE')],
    ],
    [
      'no retry after response headers',
      retry('unavailable'),
      [failing('14', { 'headers-first': '1' }), after(1, 'UNAVAILABLE')],
    ],
    [
      'backoff',
      {
        action: {
          retry_policy: { retry_on: 'unavailable', retry_back_off: { base_interval: '0.1s' } },
        },
      },
      [failing('14'), { ...after(2, 'a'), tookAtLeastMs: 70 }],
    ],
  ];
}

function faults() {
  const withFault = config => ({ connectionManager: filters({ fault: config }) });
  const always = { percentage: percent(100) };
  const aborting = fields => withFault(fault({ abort: { ...always, ...fields } }));
  const overriding = config => ({ typed_per_filter_config: { fault: config } });
  const HTTP = 'x-envoy-fault-abort-request';
  const GRPC = 'x-envoy-fault-abort-grpc-request';
  const DELAY = 'x-envoy-fault-delay-request';
  const statuses = {
    200: 'UNKNOWN',
    400: 'INTERNAL',
    401: 'UNAUTHENTICATED',
    403: 'PERMISSION_DENIED',
    404: 'UNIMPLEMENTED',
    429: 'UNAVAILABLE',
    500: 'UNKNOWN',
    503: 'UNAVAILABLE',
  };
  const weighted = {
    weighted_clusters: { clusters: [{ name: 'a', weight: 1, ...overriding(abort(10)) }] },
  };
  return [
    [
      'an abort',
      withFault(abort(7)),
      [ANY, { result: 'PERMISSION_DENIED', attempts: 0 }],
      [{ waitForReady: true }, 'PERMISSION_DENIED'],
    ],
    ['an abort of no calls', withFault(abort(7, 0)), [ANY, 'a']],
    [
      'an abort with no percentage',
      aborting({ grpc_status: 7, percentage: undefined }),
      [ANY, 'a'],
    ],
    ['an abort by HTTP status', aborting({ http_status: 404 }), [ANY, 'UNIMPLEMENTED']],
    [
      'an abort by header',
      aborting({ header_abort: {} }),
      [ANY, 'a'],
      [headers({ [GRPC]: '5' }), 'NOT_FOUND'],
      [headers({ [GRPC]: 'five' }), 'a'],
      [headers({ [GRPC]: '5', [HTTP]: '401' }), 'UNAUTHENTICATED'],
      [headers({ [GRPC]: '5', [`${HTTP}-percentage`]: '0' }), 'a'],
      [headers({ [HTTP]: '99' }), 'a'],
      ...Object.entries(statuses).map(([code, name]) => [headers({ [HTTP]: code }), name]),
    ],
    [
      'a header cannot raise the percentage',
      aborting({ header_abort: {}, percentage: percent(0) }),
      [headers({ [GRPC]: '5', [`${HTTP}-percentage`]: '100' }), 'a'],
    ],
    ['headers do nothing unless enabled', withFault(fault()), [headers({ [GRPC]: '5' }), 'a']],
    [
      'a delay',
      withFault(fault({ delay: { ...always, fixed_delay: '0.1s' } })),
      [ANY, { result: 'a', tookAtLeastMs: 90 }],
    ],
    [
      'a delay and then an abort',
      withFault(
        fault({ delay: { ...always, fixed_delay: '0.1s' }, abort: { ...always, grpc_status: 9 } }),
      ),
      [ANY, { result: 'FAILED_PRECONDITION', tookAtLeastMs: 90 }],
    ],
    [
      'a delay by header',
      withFault(fault({ delay: { ...always, header_delay: {} } })),
      [ANY, 'a'],
      [headers({ [DELAY]: '100' }), { result: 'a', tookAtLeastMs: 90 }],
      [{ ...headers({ [DELAY]: '60000' }), timeoutMs: 100 }, 'DEADLINE_EXCEEDED'],
      [headers({ [DELAY]: '60000', [`${DELAY}-percentage`]: '0' }), 'a'],
    ],
    [
      "a delay counts against the route's limit",
      {
        ...withFault(fault({ delay: { ...always, fixed_delay: '2s' } })),
        action: { max_stream_duration: { max_stream_duration: '1.5s' } },
      },
      [ANY, differs('delay', 'a', 'DEADLINE_EXCEEDED')],
    ],
    [
      'no faults allowed at once',
      withFault(fault({ abort: { ...always, grpc_status: 7 }, max_active_faults: 0 })),
      [ANY, 'a'],
    ],
    [
      'filters run in order',
      { connectionManager: filters({ one: abort(5), two: abort(6) }) },
      [ANY, 'NOT_FOUND'],
    ],
    [
      'an unknown optional filter',
      {
        connectionManager: {
          http_filters: [{ name: 'x', typed_config: UNKNOWN, is_optional: true }, ROUTER],
        },
      },
      [ANY, 'a'],
    ],
    [
      'the closest override wins',
      {
        ...withFault(abort(5)),
        virtualHost: overriding(abort(6)),
        routes: [
          route('a', { match: { prefix: '/cluster' }, route: weighted, ...overriding(abort(7)) }),
          route('a', { match: { prefix: '/route' }, ...overriding(abort(7)) }),
          route('a', {
            match: { prefix: '/wrapped' },
            ...overriding(filterConfig({ config: abort(9) })),
          }),
          route('a', { match: { prefix: '/empty' }, ...overriding(fault()) }),
          route('a', {
            match: { prefix: '/unknown' },
            ...overriding(filterConfig({ config: UNKNOWN, is_optional: true })),
          }),
          route('a'),
        ],
      },
      [path('/cluster/M'), 'ABORTED'],
      [path('/route/M'), 'PERMISSION_DENIED'],
      [path('/wrapped/M'), 'FAILED_PRECONDITION'],
      [path('/empty/M'), 'a'],
      [path('/unknown/M'), 'ALREADY_EXISTS'],
      [ANY, 'ALREADY_EXISTS'],
    ],
    [
      'an override of a filter that is not there',
      { ...withFault(fault()), virtualHost: { typed_per_filter_config: { other: abort(5) } } },
      [ANY, 'a'],
    ],
  ];
}

function clusters({ a, b, c }) {
  const main = (fields, ...more) => ({ members: [], cluster: fields, more });
  const EMPTY = [cluster('empty'), endpoints('empty', [])];
  const DNS = inline('LOGICAL_DNS', [`localhost:${c.port}`]);
  const drop = share => ({
    members: [a],
    endpoints: { policy: { drop_overloads: [{ category: 'x', drop_percentage: percent(share) }] } },
  });
  const named = {
    members: [],
    endpoints: {
      endpoints: [
        {
          locality: {},
          load_balancing_weight: 1,
          lb_endpoints: [
            { endpoint: { address: socket('127.0.0.1', a.port), hostname: 'a.shop.test' } },
          ],
        },
      ],
    },
  };
  const action = { auto_host_rewrite: true };
  return [
    [
      'a service name',
      main({ eds_cluster_config: { eds_config: { ads: {} }, service_name: 'b' } }),
      [ANY, 'b'],
    ],
    [
      'no endpoints',
      { members: [] },
      [ANY, 'UNAVAILABLE'],
      [{ waitForReady: true, timeoutMs: 100 }, 'DEADLINE_EXCEEDED'],
    ],
    ...['UNHEALTHY', 'DRAINING', 'TIMEOUT', 'DEGRADED'].map(health => [
      `only a ${health} endpoint`,
      { members: [{ ...a, health }] },
      [ANY, 'UNAVAILABLE'],
    ]),
    [
      'an empty priority is passed over',
      { members: [{ backends: [] }, { backends: [b], priority: 1 }] },
      [ANY, 'b'],
    ],
    [
      'an unhealthy priority is passed over',
      {
        members: [
          { ...a, health: 'UNHEALTHY' },
          { backends: [b], priority: 1 },
        ],
      },
      [ANY, 'b'],
    ],
    [
      'no locality has a weight',
      { members: [{ backends: [a], weight: null }] },
      [ANY, differs('unweighted', 'UNAVAILABLE', 'a')],
    ],
    [
      'every call is dropped',
      drop(100),
      [ANY, 'UNAVAILABLE'],
      [{ waitForReady: true }, 'UNAVAILABLE'],
    ],
    ['no call is dropped', drop(0), [ANY, 'a']],
    [
      'a circuit breaker of zero',
      { members: [a], cluster: { circuit_breakers: { thresholds: [{ max_requests: 0 }] } } },
      [ANY, 'UNAVAILABLE'],
    ],
    [
      'a circuit breaker for another priority',
      {
        members: [a],
        cluster: { circuit_breakers: { thresholds: [{ priority: 'HIGH', max_requests: 0 }] } },
      },
      [ANY, 'a'],
    ],
    ['an invalid cluster', main({ lrs_server: { ads: {} } }), [ANY, 'UNAVAILABLE']],
    ['logical DNS', main(DNS), [ANY, 'c']],
    ['an aggregate uses its first member', main(aggregateOf('b', 'a')), [ANY, 'b']],
    [
      'an aggregate passes over an empty member',
      main(aggregateOf('empty', 'b'), EMPTY),
      [ANY, 'b'],
    ],
    [
      'an aggregate falls back to DNS',
      main(aggregateOf('empty', 'dns'), EMPTY, cluster('dns', DNS)),
      [ANY, 'c'],
    ],
    [
      'aggregates nest depth first',
      main(aggregateOf('inner', 'a'), EMPTY, cluster('inner', aggregateOf('empty', 'b'))),
      [ANY, 'b'],
    ],
    ['an aggregate may name itself', main(aggregateOf('main', 'b')), [ANY, 'b']],
    ['an aggregate of only itself', main(aggregateOf('main')), [ANY, 'UNAVAILABLE']],
    ['an aggregate of empty members', main(aggregateOf('empty'), EMPTY), [ANY, 'UNAVAILABLE']],
    ['the authority is the target', named, [ANY, { result: 'a', authority: TARGET }]],
    [
      "the authority becomes the endpoint's name",
      { ...named, action },
      [ANY, { result: 'a', authority: 'a.shop.test' }],
    ],
    [
      'an endpoint with no name keeps the authority',
      { members: [a], action },
      [ANY, { result: 'a', authority: TARGET }],
    ],
    [
      'the authority becomes the DNS name',
      { ...main(DNS), action },
      [ANY, { result: 'c', authority: `localhost:${c.port}` }],
    ],
    [
      'pick first',
      { members: [b], cluster: policies(policy('pick_first.v3.PickFirst')) },
      [ANY, 'b'],
    ],
  ];
}

module.exports = backends => [
  ...matching(),
  ...timeouts(),
  ...retries(),
  ...faults(),
  ...clusters(backends),
];
