'use strict';

// Valid resources of every type, with as many settings as they can hold, for the fuzzer to spoil.
const X = require('xds-mesh/testing');
const { createAuthority } = require('../support/certificates');
const { configSource, socketListener, staticCluster } = require('../support/envoy');
const { SESSION, fault, sessionState, typed, wrapped } = require('../routing/filter-configs');
const R = require('../routing/rate-limit-configs');
const A = require('../routing/rbac-configs');
const { GUARDS } = require('./guards');

const extension = (name, fields) => typed(`envoy.extensions.${name}`, fields);
const named = typed_config => ({ name: 'it', typed_config });
const ads = configSource('ADS');
const some = { numerator: 5, denominator: 'TEN_THOUSAND' };
const fraction = { default_value: some, runtime_key: 'a.b' };
const rewrite = { pattern: { regex: '^/a/(\\d+)' }, substitution: '/b/\\1' };
const address = { socket_address: { address: '127.0.0.1', port_value: 9 } };

const authority = createAuthority();
const leaf = authority.issue({ dns: ['orders'] });
const certificate = {
  certificate_chain: { inline_string: leaf.cert },
  private_key: { inline_string: leaf.key },
};
const trust = {
  trusted_ca: { inline_string: authority.cert },
  match_typed_subject_alt_names: [{ san_type: 'URI', matcher: { prefix: 'spiffe://a/' } }],
};
const provider = { instance_name: 'default' };
const commonTls = [
  {
    tls_certificate_provider_instance: provider,
    validation_context: { ca_certificate_provider_instance: provider },
  },
  {
    tls_certificates: [certificate],
    validation_context: trust,
    alpn_protocols: ['h2'],
    tls_params: { tls_minimum_protocol_version: 'TLSv1_2' },
  },
  {
    tls_certificate_sds_secret_configs: [{ name: 'own', sds_config: configSource('GRPC') }],
    combined_validation_context: {
      default_validation_context: { match_subject_alt_names: [{ exact: 'orders' }] },
      validation_context_sds_secret_config: { name: 'roots', sds_config: ads },
    },
  },
];
const upstreamTls = common_tls_context => ({
  name: 'envoy.transport_sockets.tls',
  typed_config: extension('transport_sockets.tls.v3.UpstreamTlsContext', {
    sni: 'orders',
    common_tls_context,
  }),
});

const rbac = A.rbac({
  rules: A.allow({
    a: A.policy(
      [A.path({ prefix: '/a' }), { not_rule: { destination_port: 80 } }, A.header('x', 'y')],
      [
        A.named({ safe_regex: { regex: 'spiffe://.*' } }),
        { and_ids: { ids: [{ direct_remote_ip: A.cidr('10.0.0.0', 8) }, A.ANY] } },
        { remote_ip: A.cidr('2001:db8::', 32) },
      ],
    ),
  }),
});
const chaos = fault({
  abort: { http_status: 503, percentage: some },
  delay: { fixed_delay: '1s', percentage: some },
  headers: [{ name: 'x', present_match: true }],
  max_active_faults: 3,
});
const rate_limits = [R.rule(R.key('a'), R.byHeader('user'), { remote_address: {} })];
const descriptors = [{ entries: [{ key: 'user', value: 'a' }], token_bucket: R.bucket(1) }];
const MUTATION = 'filters.http.header_mutation.v3.HeaderMutation';
const steps = [
  { remove: 'x-a' },
  { append: R.adding('x-b', '%REQ(x-c?x-d):4% %ROUTE_NAME%', { append_action: 'ADD_IF_ABSENT' }) },
  { remove_on_match: { key_matcher: { safe_regex: { regex: 'x-(e|f).*' } } } },
];
const mutations = { request_mutations: steps, response_mutations: steps };
const mutation = named(
  extension(MUTATION, { mutations, most_specific_header_mutations_wins: true }),
);
const filters = [
  rbac,
  mutation,
  named(chaos),
  named(typed(SESSION, sessionState({ name: 'session', path: '/', ttl: '60s' }))),
  R.limit(R.local(5, { descriptors, rate_limits, response_headers_to_add: [R.adding('a', 'b')] })),
  R.limit(R.shared({ rate_limits })),
  named(extension('filters.http.cors.v3.Cors')),
  {
    name: 'later',
    config_discovery: { config_source: ads, type_urls: [chaos['@type']], default_config: chaos },
  },
];
const router = { name: 'router', typed_config: extension('filters.http.router.v3.Router') };

const edits = {
  request_headers_to_add: [R.adding('x-a', '%REQ(x-b)% 100%% %DOWNSTREAM_REMOTE_ADDRESS%')],
  response_headers_to_add: [R.adding('x-c', 'd', { append_action: 'ADD_IF_ABSENT' })],
  request_headers_to_remove: ['x-e'],
};
const retry_policy = {
  retry_on: '5xx,unavailable,retriable-status-codes',
  num_retries: 2,
  per_try_timeout: '1s',
  retriable_status_codes: [409],
  retry_back_off: { base_interval: '0.1s', max_interval: '1s' },
  retry_host_predicate: [named(extension('retry.host.previous_hosts.v3.PreviousHostsPredicate'))],
  rate_limited_retry_back_off: { reset_headers: [{ name: 'retry-after' }] },
};
const cors = extension('filters.http.cors.v3.CorsPolicy', {
  allow_origin_string_match: [{ suffix: '.test' }],
  max_age: '60',
});
const routes = [
  X.route('a', {
    match: {
      safe_regex: { regex: '/a/(?i)[a-z]{1,9}' },
      headers: [
        { name: 'a', range_match: { start: -1, end: 9 }, invert_match: true },
        { name: 'b', string_match: { contains: 'c', ignore_case: true } },
      ],
      query_parameters: [{ name: 'q', string_match: { exact: '1' } }],
      runtime_fraction: fraction,
    },
  }),
  X.route(
    { a: 1, b: 3 },
    {
      action: {
        max_stream_duration: { max_stream_duration: '5s' },
        hash_policy: [
          { header: { header_name: 'a', regex_rewrite: rewrite }, terminal: true },
          { cookie: { name: 'c', ttl: '1s' } },
          { filter_state: { key: 'io.grpc.channel_id' } },
        ],
      },
    },
  ),
  X.route('a', {
    ...edits,
    action: {
      retry_policy,
      rate_limits,
      timeout: '2s',
      regex_rewrite: rewrite,
      host_rewrite_literal: 'b',
      request_mirror_policies: [{ cluster: 'm', runtime_fraction: fraction }],
    },
  }),
  { match: { path: '/old' }, redirect: { https_redirect: true, path_redirect: '/new' } },
  { match: { prefix: '/' }, direct_response: { status: 200, body: { inline_string: 'ok' } } },
  X.route('a', {
    typed_per_filter_config: {
      ...A.perRoute({ rules: A.deny({ b: A.policy() }) }),
      cors,
      mutation: extension(`${MUTATION}PerRoute`, { mutations }),
      chaos: wrapped({ config: chaos, is_optional: true }),
      limit: R.perRoute({ rate_limits }),
      session: typed(`${SESSION}PerRoute`, { stateful_session: sessionState({ name: 's' }) }),
    },
  }),
];
const virtualHost = { ...edits, retry_policy, domains: ['a.test', '*.b.test', 'c.*'] };
const scope = {
  name: 's',
  route_configuration_name: 'r',
  key: { fragments: [{ string_key: 'a' }] },
};
const managers = [
  ...filters.map(filter => ({ http_filters: [filter, router] })),
  {
    use_remote_address: true,
    xff_num_trusted_hops: 1,
    normalize_path: true,
    merge_slashes: true,
    stream_idle_timeout: '5s',
    common_http_protocol_options: { max_stream_duration: '9s' },
  },
  {
    rds: undefined,
    scoped_routes: {
      name: 'scopes',
      rds_config_source: ads,
      scope_key_builder: {
        fragments: [{ header_value_extractor: { name: 'x', element_separator: ',', index: 0 } }],
      },
      scoped_route_configurations_list: { scoped_route_configurations: [scope] },
    },
  },
];

const policy = (name, fields) => ({
  policies: [
    { typed_extension_config: named(extension(`load_balancing_policies.${name}`, fields)) },
  ],
});
const roundRobin = policy('round_robin.v3.RoundRobin', {
  slow_start_config: { slow_start_window: '5s' },
});
const policies = [
  policy('wrr_locality.v3.WrrLocality', { endpoint_picking_policy: roundRobin }),
  policy('random_subsetting.v3.RandomSubsetting', { subset_size: 2, child_policy: roundRobin }),
  policy('least_request.v3.LeastRequest', { choice_count: 3 }),
  policy('ring_hash.v3.RingHash', { hash_function: 'XX_HASH', minimum_ring_size: 8 }),
  policy('maglev.v3.Maglev', { table_size: 251 }),
  policy('pick_first.v3.PickFirst', { shuffle_address_list: true }),
  policy('client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin', {
    blackout_period: '1s',
  }),
];
const probes = [
  { http_health_check: { path: '/ok', expected_statuses: [{ start: 200, end: 300 }] } },
  { tcp_health_check: { send: { text: '50494e47' }, receive: [{ binary: 'UE9ORw==' }] } },
  { grpc_health_check: { service_name: 'orders' } },
].map(probe => ({
  timeout: '1s',
  interval: '2s',
  unhealthy_threshold: 2,
  healthy_threshold: 1,
  ...probe,
}));
const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';
const clusters = [
  ...policies.map(load_balancing_policy => ({ load_balancing_policy })),
  ...commonTls.map(common => ({ transport_socket: upstreamTls(common) })),
  ...['REST', 'DELTA_GRPC'].map(via => ({ eds_cluster_config: { eds_config: configSource(via) } })),
  { eds_cluster_config: { eds_config: { path_config_source: { path: 'endpoints.yaml' } } } },
  { health_checks: probes },
  {
    transport_socket_matches: [
      { name: 'm', match: { tls: true }, transport_socket: upstreamTls(commonTls[0]) },
    ],
  },
  {
    lb_policy: 'RING_HASH',
    ring_hash_lb_config: { minimum_ring_size: 4, maximum_ring_size: 64 },
    lrs_server: { self: {} },
    outlier_detection: { interval: '1s', consecutive_5xx: 3, enforcing_failure_percentage: 50 },
    circuit_breakers: { thresholds: [{ max_requests: 9, retry_budget: {} }] },
    common_lb_config: { healthy_panic_threshold: { value: 10 } },
    typed_extension_protocol_options: {
      [HTTP_OPTIONS]: typed(HTTP_OPTIONS, {
        explicit_http_config: { http2_protocol_options: {} },
        http_filters: [mutation],
      }),
    },
  },
  {
    type: undefined,
    eds_cluster_config: undefined,
    lb_policy: 'CLUSTER_PROVIDED',
    cluster_type: {
      name: 'envoy.clusters.aggregate',
      typed_config: extension('clusters.aggregate.v3.ClusterConfig', { clusters: ['b', 'c'] }),
    },
  },
];
const lbEndpoint = {
  endpoint: { address, hostname: 'a', health_check_config: { port_value: 81 } },
  health_status: 'HEALTHY',
  metadata: { filter_metadata: { 'envoy.lb': { hash_key: 'k' } } },
};
const COLLECTION = 'xdstp://a/envoy.config.endpoint.v3.LbEndpoint/orders/*';

const RESOURCES = [
  ...managers.map(connectionManager => X.listener('orders', { connectionManager })),
  socketListener('edge', { routes: X.routes('edge', routes.slice(2, 5)) }),
  ...commonTls.map(common_tls_context =>
    X.serverListener('127.0.0.1:9', {
      tls: { common_tls_context, require_client_certificate: true },
      filters: [rbac],
      chain: { filter_chain_match: { prefix_ranges: [A.cidr('::1', 128)], source_ports: [1, 2] } },
    }),
  ),
  ...routes.map(route => X.routes('orders', [route])),
  X.routes('orders', 'a', { virtualHost, vhds: { config_source: configSource('DELTA_GRPC') } }),
  typed('envoy.config.route.v3.VirtualHost', { name: 'r/a', ...virtualHost, routes }),
  typed('envoy.config.route.v3.ScopedRouteConfiguration', scope),
  typed('envoy.config.route.v3.ScopedRouteConfiguration', {
    ...scope,
    route_configuration_name: undefined,
    route_configuration: { virtual_hosts: [{ domains: ['*'], routes: routes.slice(0, 2) }] },
  }),
  ...clusters.map(fields => X.cluster('orders', fields)),
  ...['STATIC', 'LOGICAL_DNS', 'STRICT_DNS'].map(type =>
    staticCluster('orders', ['127.0.0.1:9'], { type }),
  ),
  X.endpoints(
    'orders',
    [
      { backends: ['127.0.0.1:1', { address: '[::1]:2', weight: 3 }], region: 'r' },
      { backends: ['127.0.0.1:3'], priority: 1 },
    ],
    { policy: { drop_overloads: [{ category: 'c', drop_percentage: some }] } },
  ),
  ...[
    { lb_endpoints: [lbEndpoint] },
    { leds_cluster_locality_config: { leds_config: ads, leds_collection_name: COLLECTION } },
  ].map(members =>
    X.endpoints('a', [], { endpoints: [{ locality: {}, load_balancing_weight: 1, ...members }] }),
  ),
  typed('envoy.config.endpoint.v3.LbEndpoint', lbEndpoint),
  typed('envoy.config.endpoint.v3.LbEndpointCollection', {
    entries: [
      {
        inline_entry: {
          name: 'a',
          resource: typed('envoy.config.endpoint.v3.LbEndpoint', lbEndpoint),
        },
      },
    ],
  }),
  ...[{ tls_certificate: certificate }, { validation_context: trust }].map(fields =>
    extension('transport_sockets.tls.v3.Secret', { name: 'own', ...fields }),
  ),
  typed('envoy.service.runtime.v3.Runtime', { name: 'r', layer: { a: { b: 1, c: 'd' }, e: some } }),
  ...filters.slice(0, 6).map(filter => typed('envoy.config.core.v3.TypedExtensionConfig', filter)),
  ...GUARDS,
];

module.exports = { RESOURCES, certificate, commonTls, upstreamTls };
