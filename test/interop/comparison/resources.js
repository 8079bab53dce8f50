'use strict';

// Rows of [title, resource, verdict]. A verdict is ACK, or a pattern that our NACK must match, so
// that a resource refused for some other reason does not pass.
const { tmpdir } = require('node:os');
const { join } = require('node:path');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { differs } = require('./differences');
const {
  ROUND_ROBIN,
  ROUTER,
  TARGET,
  UNKNOWN,
  abort,
  aggregateOf,
  any,
  byLocality,
  extension,
  fault,
  filterConfig,
  filters,
  inline,
  percent,
  policies,
  policy,
  socket,
} = require('./shapes');

const ACK = 'ACK';
const NACK = 'NACK';
const MAX = 2 ** 32 - 1;
const REST = { api_config_source: { api_type: 'REST', transport_api_version: 'V3' } };

function listeners() {
  const manager = connectionManager => listener(TARGET, { connectionManager });
  const chain = (...http_filters) => manager({ http_filters });
  const rds = (config_source, route_config_name = TARGET) =>
    manager({ rds: { config_source, route_config_name } });
  const FAULT = { name: 'fault', typed_config: abort(14) };
  const OTHER = { name: 'other', typed_config: UNKNOWN };
  const RBAC = { name: 'rbac', typed_config: extension('filters.http.rbac.v3.RBAC') };
  const optional = filter => ({ ...filter, is_optional: true });
  const struct = any('xds.type.v3.TypedStruct', { type_url: 'type.googleapis.com/acme.Filter' });
  const session = extension('filters.http.stateful_session.v3.StatefulSession', {
    session_state: {
      name: 'cookie',
      typed_config: extension('http.stateful_session.cookie.v3.CookieBasedSessionState', {
        cookie: { name: 'session' },
      }),
    },
  });
  return [
    ['routes from `self`', rds({ self: {} }), ACK],
    ['routes from ADS', rds({ ads: {} }), ACK],
    ['inline routes', listener(TARGET, { routes: routes('inline', 'main') }), ACK],
    [
      'invalid inline routes',
      listener(TARGET, { routes: routes('inline', { main: 0 }) }),
      /route_config.*weight/,
    ],
    ['routes from another source', rds(REST), /config_source/],
    ['routes from no source', rds(undefined), /config_source/],
    ['routes with no name', rds({ ads: {} }, ''), /route_config_name/],
    ['no routes', manager({ rds: undefined }), /rds/],
    ['scoped routes', manager({ rds: undefined, scoped_routes: { name: 's' } }), /scoped_routes/],
    ['an empty API listener', listener(TARGET, { api_listener: {} }), /api_listener/],
    [
      'an API listener of another type',
      listener(TARGET, { api_listener: { api_listener: UNKNOWN } }),
      /HttpConnectionManager/,
    ],
    [
      'a stream limit',
      manager({ common_http_protocol_options: { max_stream_duration: '5s' } }),
      ACK,
    ],
    [
      'settings for a proxy',
      manager({ stat_prefix: 'x', server_name: 'y', use_remote_address: true }),
      ACK,
    ],
    ['trusted hops', manager({ xff_num_trusted_hops: 1 }), differs('gateways', NACK, ACK)],
    [
      'original IP detection',
      manager({ original_ip_detection_extensions: [{ name: 'x' }] }),
      /original_ip_detection/,
    ],
    ['no filters', chain(), differs('impliedRouter', NACK, ACK)],
    ['a fault filter', chain(FAULT, ROUTER), ACK],
    ['an empty fault filter', manager(filters({ fault: fault() })), ACK],
    ['two fault filters', manager(filters({ one: abort(14), two: abort(13) })), ACK],
    ['no router', chain(FAULT), /router/],
    ['a filter after the router', chain(ROUTER, FAULT), /router/],
    ['two routers', chain(ROUTER, { ...ROUTER, name: 'again' }), /router/],
    ['a filter with no name', chain({ ...FAULT, name: '' }, ROUTER), /name/],
    ['a repeated filter name', chain(FAULT, FAULT, ROUTER), /repeats/],
    [
      'a repeated name of optional filters',
      chain(optional(OTHER), optional(OTHER), ROUTER),
      /repeats/,
    ],
    ['an unknown filter', chain(OTHER, ROUTER), /Lua/],
    ['an unknown optional filter', chain(optional(OTHER), ROUTER), ACK],
    ['an unknown optional filter after the router', chain(ROUTER, optional(OTHER)), ACK],
    ['only an unknown optional filter', chain(optional(OTHER)), /router/],
    ['a filter with no configuration', chain({ name: 'bare' }, ROUTER), /typed_config/],
    ['an optional filter with no configuration', chain(optional({ name: 'bare' }), ROUTER), ACK],
    ['a filter for servers', chain(RBAC, ROUTER), differs('gateways', NACK, ACK)],
    ['an optional filter for servers', chain(optional(RBAC), ROUTER), ACK],
    ['an unknown filter in a TypedStruct', manager(filters({ struct })), /typed_config/],
    [
      'an optional one in a TypedStruct',
      chain(optional({ name: 'struct', typed_config: struct }), ROUTER),
      ACK,
    ],
    ['session affinity', manager(filters({ session })), differs('sessions', NACK, ACK)],
  ];
}

function routeConfigurations() {
  const one = fields => routes(TARGET, [route('main', fields)]);
  const match = match => one({ match });
  const header = test => match({ prefix: '', headers: [{ name: 'x', ...test }] });
  const action = action => one({ action });
  const weights = weights => routes(TARGET, weights);
  const retry = fields => action({ retry_policy: { retry_on: 'unavailable', ...fields } });
  const override = config => one({ typed_per_filter_config: { filter: config } });
  const host = virtualHost => routes(TARGET, 'main', { virtualHost });
  const hash = (...hash_policy) => action({ hash_policy });
  const rewrite = regex =>
    hash({ header: { header_name: 'x', regex_rewrite: { pattern: { regex }, substitution: '' } } });
  const plugin = is_optional => ({
    cluster_specifier_plugins: [{ extension: { name: 'p', typed_config: UNKNOWN }, is_optional }],
  });
  const viaPlugin = route('main', { route: { cluster_specifier_plugin: 'p' } });
  return [
    ['no virtual hosts', routes(TARGET, [], { virtual_hosts: [] }), ACK],
    ['no routes', routes(TARGET, []), ACK],
    ['no domains', host({ domains: [] }), ACK],
    [
      'a wildcard inside a domain',
      host({ domains: ['a*b'] }),
      differs('unhonoured', ACK, /wildcard/),
    ],
    ['two wildcards', host({ domains: ['**'] }), differs('unhonoured', ACK, /wildcard/)],
    ['an empty domain', host({ domains: [''] }), differs('unhonoured', ACK, /domains/)],
    [
      'a host that requires TLS',
      host({ require_tls: 'ALL' }),
      differs('unhonoured', ACK, /require_tls/),
    ],
    ['an exact path', match({ path: '/a/b' }), ACK],
    ['a path without a slash', match({ path: 'a' }), ACK],
    ['a path regex', match({ safe_regex: { regex: '/a/(?P<method>\\pL+)' } }), ACK],
    ['an unbalanced regex', match({ safe_regex: { regex: '(' } }), /regex/],
    ['a regex that would balance if wrapped', match({ safe_regex: { regex: 'a)(b' } }), /regex/],
    ['a regex with lookahead', match({ safe_regex: { regex: '(?=a)a' } }), /regex/],
    ['a regex with a backreference', match({ safe_regex: { regex: '(a)\\1' } }), /regex/],
    ['a regex that repeats too often', match({ safe_regex: { regex: 'a{1001}' } }), /regex/],
    ['no match', match(undefined), /match/],
    ['no path condition', match({}), /prefix/],
    ['a CONNECT matcher', match({ connect_matcher: {} }), /connect_matcher/],
    [
      'a prefix of whole segments',
      match({ path_separated_prefix: '/a' }),
      differs('matchers', NACK, ACK),
    ],
    [
      'a TLS condition',
      match({ prefix: '', tls_context: { presented: true } }),
      differs('matchers', ACK, /tls_context/),
    ],
    [
      'a query condition',
      match({ prefix: '', query_parameters: [{ name: 'q', present_match: true }] }),
      ACK,
    ],
    [
      'a fraction above one',
      match({ prefix: '', runtime_fraction: { default_value: percent(200) } }),
      ACK,
    ],
    ['an empty exact header', header({ exact_match: '' }), ACK],
    ['an empty header prefix', header({ prefix_match: '' }), /prefix_match/],
    ['an empty header suffix', header({ string_match: { suffix: '' } }), /suffix/],
    ['an empty header substring', header({ string_match: { contains: '' } }), /contains/],
    ['an empty string matcher', header({ string_match: {} }), /string_match/],
    ['a header with no condition', header({}), /condition/],
    ['an invalid header regex', header({ safe_regex_match: { regex: '[' } }), /regex/],
    ['an invalid string regex', header({ string_match: { safe_regex: { regex: '*' } } }), /regex/],
    ['a backward range', header({ range_match: { start: 5, end: 1 } }), ACK],
    ['weighted clusters', weights({ main: 1, a: 2 }), ACK],
    ['one weight of zero', weights({ main: 1, a: 0 }), ACK],
    ['weights that total zero', weights({ main: 0, a: 0 }), /weight/],
    ['an empty list of clusters', weights({}), /weight/],
    ['the greatest total weight', weights({ main: MAX - 1, a: 1 }), ACK],
    ['weights that overflow', weights({ main: MAX, a: 1 }), /weights/],
    [
      'a wrong total_weight',
      one({
        route: { weighted_clusters: { clusters: [{ name: 'main', weight: 1 }], total_weight: 7 } },
      }),
      ACK,
    ],
    ['a cluster from a header', one({ route: { cluster_header: 'x' } }), ACK],
    ['an action with no cluster', one({ route: {} }), ACK],
    ['no action', one({ route: undefined }), ACK],
    ['a redirect', one({ route: undefined, redirect: { path_redirect: '/x' } }), ACK],
    ['a direct response', one({ route: undefined, direct_response: { status: 200 } }), ACK],
    ['a non-forwarding action', one({ route: undefined, non_forwarding_action: {} }), ACK],
    [
      'an unknown cluster plugin',
      routes(TARGET, [viaPlugin], plugin(false)),
      /cluster_specifier_plugin/,
    ],
    [
      'an unknown cluster plugin that is unused',
      routes(TARGET, 'main', plugin(false)),
      /cluster_specifier_plugin/,
    ],
    ['an optional cluster plugin', routes(TARGET, [viaPlugin], plugin(true)), ACK],
    ['an undeclared cluster plugin', routes(TARGET, [viaPlugin]), /cluster_specifier_plugin/],
    [
      'mirrors and header edits',
      one({
        action: { request_mirror_policies: [{ cluster: 'a' }] },
        request_headers_to_remove: ['x'],
      }),
      ACK,
    ],
    ['a path rewrite', action({ prefix_rewrite: '/x' }), ACK],
    [
      'a retry policy',
      retry({ num_retries: 3, retry_back_off: { base_interval: '0.1s', max_interval: '1s' } }),
      ACK,
    ],
    ['unknown retry conditions', retry({ retry_on: '5xx,reset' }), ACK],
    ['very many retries', retry({ num_retries: 1000 }), ACK],
    ['zero retries', retry({ num_retries: 0 }), /num_retries/],
    [
      'zero retries on unknown conditions',
      retry({ retry_on: '5xx', num_retries: 0 }),
      /num_retries/,
    ],
    [
      'zero retries on the virtual host',
      host({ retry_policy: { retry_on: 'internal', num_retries: 0 } }),
      /num_retries/,
    ],
    ['a backoff with no base', retry({ retry_back_off: { max_interval: '1s' } }), /base_interval/],
    ['a backoff base of zero', retry({ retry_back_off: { base_interval: '0s' } }), /base_interval/],
    [
      'a backoff limit of zero',
      retry({ retry_back_off: { base_interval: '1s', max_interval: '0s' } }),
      /max_interval/,
    ],
    [
      'a backoff limit below its base',
      retry({ retry_back_off: { base_interval: '2s', max_interval: '1s' } }),
      differs('backoff', ACK, /max_interval/),
    ],
    [
      'hash policies that gRPC ignores',
      hash(
        { cookie: { name: 'c' } },
        { connection_properties: { source_ip: true } },
        { filter_state: { key: 'k' } },
      ),
      ACK,
    ],
    ['a hash of a rewritten header', rewrite('-.*'), ACK],
    ['an invalid hash regex', rewrite('('), /regex/],
    ['a fault override', override(abort(14)), ACK],
    ['a wrapped fault override', override(filterConfig({ config: abort(14) })), ACK],
    ['an unknown override', override(UNKNOWN), /Lua/],
    ['a wrapped unknown override', override(filterConfig({ config: UNKNOWN })), /Lua/],
    [
      'an optional unknown override',
      override(filterConfig({ config: UNKNOWN, is_optional: true })),
      ACK,
    ],
    ['an empty override', override(filterConfig()), /config/],
    ['an override of the router', override(ROUTER.typed_config), /router/i],
    [
      'an unknown override on the virtual host',
      host({ typed_per_filter_config: { filter: UNKNOWN } }),
      /Lua/,
    ],
    [
      'an unknown override on a weighted cluster',
      one({
        route: {
          weighted_clusters: {
            clusters: [{ name: 'main', weight: 1, typed_per_filter_config: { filter: UNKNOWN } }],
          },
        },
      }),
      /Lua/,
    ],
  ];
}

function clusters({ a, b }) {
  const main = fields => cluster('main', fields);
  const ring = ring_hash_lb_config => main({ lb_policy: 'RING_HASH', ring_hash_lb_config });
  const least = choice_count =>
    main({ lb_policy: 'LEAST_REQUEST', least_request_lb_config: { choice_count } });
  const list = (...configs) => main(policies(...configs));
  const ringPolicy = fields =>
    list(policy('ring_hash.v3.RingHash', { hash_function: 'XX_HASH', ...fields }));
  const outliers = outlier_detection => main({ outlier_detection });
  const dns = members => main(inline('LOGICAL_DNS', members));
  const dnsAt = address =>
    main({
      ...inline('LOGICAL_DNS'),
      load_assignment: { endpoints: [{ lb_endpoints: [{ endpoint: { address } }] }] },
    });
  const nested = depth => (depth ? byLocality(nested(depth - 1)) : ROUND_ROBIN);
  const custom = any('xds.type.v3.TypedStruct', { type_url: 'type.googleapis.com/acme.Policy' });
  const tls = fields =>
    main({
      transport_socket: {
        name: 'envoy.transport_sockets.tls',
        typed_config: extension('transport_sockets.tls.v3.UpstreamTlsContext', fields),
      },
    });
  const local = ({ port }) => `localhost:${port}`;
  return [
    [
      'a service name',
      main({ eds_cluster_config: { eds_config: { ads: {} }, service_name: 'a' } }),
      ACK,
    ],
    ['endpoints from `self`', main({ eds_cluster_config: { eds_config: { self: {} } } }), ACK],
    [
      'endpoints from another source',
      main({ eds_cluster_config: { eds_config: REST } }),
      /eds_config/,
    ],
    ['endpoints from no source', main({ eds_cluster_config: undefined }), /eds_config/],
    ['a forgotten type', main({ type: undefined }), /type/],
    ['original destination', main(inline('ORIGINAL_DST')), /ORIGINAL_DST/],
    ['a static cluster', main(inline('STATIC', [a])), differs('clusterTypes', NACK, ACK)],
    ['strict DNS', main(inline('STRICT_DNS', [local(a)])), differs('clusterTypes', NACK, ACK)],
    ['logical DNS', dns([local(a)]), ACK],
    ['logical DNS with no assignment', dns(), /load_assignment/],
    ['logical DNS with no locality', dns([]), /load_assignment/],
    ['logical DNS with two endpoints', dns([local(a), local(b)]), /load_assignment/],
    [
      'logical DNS with two localities',
      dns([{ backends: [local(a)] }, { backends: [local(b)] }]),
      /load_assignment/,
    ],
    ['logical DNS with no host', dnsAt(socket('', a.port)), /address/],
    ['logical DNS with no port', dnsAt(socket('localhost')), /port_value/],
    [
      'logical DNS with its own resolver',
      dnsAt(socket('localhost', a.port, { resolver_name: 'x' })),
      /resolver_name/,
    ],
    ['an aggregate', main(aggregateOf('a', 'b')), ACK],
    ['an aggregate of nothing', main(aggregateOf()), /clusters/],
    [
      'an aggregate as Envoy writes it',
      main({ ...aggregateOf('a'), lb_policy: 'CLUSTER_PROVIDED' }),
      differs('aggregatePolicy', NACK, ACK),
    ],
    [
      'an unknown custom type',
      main({ ...aggregateOf(), cluster_type: { name: 'acme', typed_config: UNKNOWN } }),
      /cluster_type/,
    ],
    ['ring hash', ring(), ACK],
    ['ring sizes', ring({ minimum_ring_size: 10, maximum_ring_size: 8388608 }), ACK],
    ['a ring that uses Murmur', ring({ hash_function: 'MURMUR_HASH_2' }), /hash_function/],
    [
      'a ring above the greatest size',
      ring({ maximum_ring_size: 8388609 }),
      differs('ringSize', ACK, /maximum_ring_size/),
    ],
    [
      'ring sizes in the wrong order',
      ring({ minimum_ring_size: 20, maximum_ring_size: 10 }),
      differs('unhonoured', ACK, /ring_size/),
    ],
    ['least request', least(), ACK],
    ['least request of 100 choices', least(100), ACK],
    ['least request of one choice', least(1), /choice_count/],
    ['Maglev', main({ lb_policy: 'MAGLEV' }), differs('policies', NACK, ACK)],
    ['random', main({ lb_policy: 'RANDOM' }), differs('policies', NACK, ACK)],
    ['a policy provided by an EDS cluster', main({ lb_policy: 'CLUSTER_PROVIDED' }), /lb_policy/],
    ['listed round robin', list(ROUND_ROBIN), ACK],
    ['listed round robin by locality', list(byLocality(ROUND_ROBIN)), ACK],
    [
      'listed pick first',
      list(policy('pick_first.v3.PickFirst', { shuffle_address_list: true })),
      ACK,
    ],
    [
      'listed weighted round robin',
      list(
        byLocality(
          policy('client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin', {
            blackout_period: '1s',
          }),
        ),
      ),
      ACK,
    ],
    [
      'a negative error penalty',
      list(
        policy('client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin', {
          error_utilization_penalty: -1,
        }),
      ),
      /error_utilization_penalty/,
    ],
    [
      'listed least request',
      list(policy('least_request.v3.LeastRequest', { choice_count: 3 })),
      ACK,
    ],
    [
      'listed least request of one choice',
      list(policy('least_request.v3.LeastRequest', { choice_count: 1 })),
      /choice_count/,
    ],
    ['a listed ring', ringPolicy(), ACK],
    [
      'a listed ring that uses Murmur',
      ringPolicy({ hash_function: 'MURMUR_HASH_2' }),
      /hash_function/,
    ],
    [
      'a listed ring above the greatest size',
      ringPolicy({ maximum_ring_size: 8388609 }),
      /maximum_ring_size/,
    ],
    [
      'listed ring sizes in the wrong order',
      ringPolicy({ minimum_ring_size: 20, maximum_ring_size: 10 }),
      /ring_size/,
    ],
    ['listed Maglev', list(policy('maglev.v3.Maglev')), differs('policies', NACK, ACK)],
    ['an empty policy list', list(), /load_balancing_policy/],
    ['only an unknown policy', list(UNKNOWN), /load_balancing_policy/],
    ['an unknown policy before a known one', list(UNKNOWN, ROUND_ROBIN), ACK],
    ['only an unregistered custom policy', list(custom), /load_balancing_policy/],
    ['an unregistered custom policy before a known one', list(custom, ROUND_ROBIN), ACK],
    [
      'an invalid policy before a valid one',
      list(policy('least_request.v3.LeastRequest', { choice_count: 1 }), ROUND_ROBIN),
      /choice_count/,
    ],
    ['localities with no policy', list(byLocality()), /endpoint_picking_policy/],
    ['policies nested 17 deep', list(nested(17)), /load_balancing_policy/],
    [
      'subsets',
      main({ lb_subset_config: { subset_selectors: [{ keys: ['v'] }] } }),
      differs('unhonoured', ACK, /lb_subset_config/),
    ],
    [
      'circuit breakers',
      main({ circuit_breakers: { thresholds: [{ max_requests: 5, max_connections: 1 }] } }),
      ACK,
    ],
    ['default outlier detection', outliers({}), ACK],
    [
      'outlier percentages of 100',
      outliers({
        max_ejection_percent: 100,
        enforcing_failure_percentage: 100,
        failure_percentage_threshold: 100,
      }),
      ACK,
    ],
    ...[
      'max_ejection_percent',
      'enforcing_success_rate',
      'enforcing_failure_percentage',
      'failure_percentage_threshold',
    ].map(field => [`${field} of 101`, outliers({ [field]: 101 }), new RegExp(field)]),
    ...['interval', 'base_ejection_time', 'max_ejection_time'].map(field => [
      `a negative ${field}`,
      outliers({ [field]: '-1s' }),
      new RegExp(field),
    ]),
    ['load reports to `self`', main({ lrs_server: { self: {} } }), ACK],
    ['load reports elsewhere', main({ lrs_server: { ads: {} } }), /lrs_server/],
    [
      'settings for a proxy',
      main({ connect_timeout: '1s', per_connection_buffer_limit_bytes: 1024, alt_stat_name: 'x' }),
      ACK,
    ],
    ['TLS with no context', tls(), differs('newTls', NACK, ACK)],
    ['TLS without roots', tls({ common_tls_context: {} }), /transport_socket/],
    [
      'an unknown transport socket',
      main({ transport_socket: { name: 'x', typed_config: UNKNOWN } }),
      /transport_socket/,
    ],
    [
      'transport socket matches',
      main({ transport_socket_matches: [{ name: 'x' }] }),
      /transport_socket_matches/,
    ],
  ];
}

function assignments({ a, b, c }) {
  const main = (...members) => endpoints('main', members);
  const locality = fields =>
    endpoints('main', [], { endpoints: [{ locality: {}, load_balancing_weight: 1, ...fields }] });
  const endpoint = endpoint => locality({ lb_endpoints: [{ endpoint }] });
  const at = ({ port }) => ({ address: socket('127.0.0.1', port) });
  const drop = drop_percentage =>
    endpoints('main', [a], { policy: { drop_overloads: [{ category: 'x', drop_percentage }] } });
  return [
    ['no localities', main(), ACK],
    ['an empty locality', main({ backends: [] }), ACK],
    [
      'three priorities',
      main({ backends: [a], priority: 2 }, { backends: [b] }, { backends: [c], priority: 1 }),
      ACK,
    ],
    [
      'a gap in the priorities',
      main({ backends: [a] }, { backends: [b], priority: 2 }),
      /priority/,
    ],
    ['no first priority', main({ backends: [a], priority: 1 }), /priority/],
    [
      'a gap left by an unweighted locality',
      main({ backends: [a], weight: null }, { backends: [b], priority: 1 }),
      /priority/,
    ],
    [
      'a repeated locality',
      main({ backends: [a], zone: 'z' }, { backends: [b], zone: 'z' }),
      /locality/,
    ],
    [
      'one locality at two priorities',
      main({ backends: [a], zone: 'z' }, { backends: [b], zone: 'z', priority: 1 }),
      ACK,
    ],
    [
      'localities that differ by sub-zone',
      main({ backends: [a], zone: 'z' }, { backends: [b], zone: 'z', subZone: 's' }),
      ACK,
    ],
    [
      'a locality with no name',
      locality({ locality: undefined }),
      differs('namelessLocality', NACK, ACK),
    ],
    ['a locality with no weight', main({ backends: [a], weight: null }), ACK],
    [
      'the greatest locality weights',
      main({ backends: [a], weight: MAX - 1 }, { backends: [b] }),
      ACK,
    ],
    [
      'locality weights that overflow',
      main({ backends: [a], weight: MAX }, { backends: [b] }),
      /weight/,
    ],
    [
      'great weights at separate priorities',
      main({ backends: [a], weight: MAX }, { backends: [b], priority: 1 }),
      ACK,
    ],
    ['an endpoint weight of zero', main({ ...a, weight: 0 }), /load_balancing_weight/],
    ['endpoint weights that overflow', main({ ...a, weight: MAX }, b), /weights/],
    ['a repeated address', main(a, a), /repeats/],
    ['an address in two localities', main({ backends: [a] }, { backends: [a] }), /repeats/],
    [
      'an address at two priorities',
      main({ backends: [a] }, { backends: [a], priority: 1 }),
      /repeats/,
    ],
    [
      'an address repeated by an unhealthy endpoint',
      main(a, { ...a, health: 'UNHEALTHY' }),
      /repeats/,
    ],
    [
      'an address repeated in an unweighted locality',
      main({ backends: [a] }, { backends: [a], weight: 0 }),
      ACK,
    ],
    ['an additional address', endpoint({ ...at(a), additional_addresses: [at(b)] }), ACK],
    [
      'an additional address that repeats',
      endpoint({ ...at(a), additional_addresses: [at(a)] }),
      /repeats/,
    ],
    ['an IPv6 address', main(`[::ffff:127.0.0.1]:${a.port}`), ACK],
    [
      'a Unix socket',
      endpoint({ address: { pipe: { path: join(tmpdir(), `xds-mesh-absent-${process.pid}`) } } }),
      ACK,
    ],
    ['a host name', main(`localhost:${a.port}`), differs('addresses', ACK, /IP address/)],
    [
      'no port',
      endpoint({ address: socket('127.0.0.1') }),
      differs('addresses', ACK, /port_value/),
    ],
    ['no address', endpoint({}), differs('addresses', ACK, /address/)],
    [
      'every health status',
      main({ ...a, health: 'DRAINING' }, { ...b, health: 'DEGRADED' }, { ...c, health: 'TIMEOUT' }),
      ACK,
    ],
    ['drops in millionths', drop({ numerator: 5, denominator: 'MILLION' }), ACK],
    ['drops above 100%', drop(percent(150)), ACK],
    ['drops with an unknown denominator', drop({ numerator: 5, denominator: 7 }), /denominator/],
    ['overprovisioning', endpoints('main', [a], { policy: { overprovisioning_factor: 200 } }), ACK],
  ];
}

module.exports = backends => ({
  Listener: listeners(),
  RouteConfiguration: routeConfigurations(),
  Cluster: clusters(backends),
  ClusterLoadAssignment: assignments(backends),
});
