'use strict';

const { add, ask, direct, filter, header, on, percent, typed } = require('../shapes');

const per = (name, type, fields) => ({
  typed_per_filter_config: { [name]: typed(`filters.http.${type}`, fields) },
});

const CORS = 'envoy.filters.http.cors';
const cors = fields => per(CORS, 'cors.v3.CorsPolicy', fields);
const origin = 'https://app.test';
const preflight = (path, headers) =>
  ask(`OPTIONS ${path}`, 200, { origin, 'access-control-request-method': 'PUT', ...headers });

exports.cors = {
  filters: [filter(CORS, 'cors.v3.Cors')],
  host: cors({
    allow_origin_string_match: [{ exact: origin }, { suffix: '.app.test' }],
    allow_methods: 'GET, PUT',
    allow_headers: 'x-token',
    expose_headers: 'x-total',
    max_age: '600',
    allow_credentials: true,
  }),
  routes: [
    on(
      '/open',
      'a',
      cors({ allow_origin_string_match: [{ exact: '*' }], allow_methods: '*', allow_headers: '*' }),
    ),
    on('/partial', 'a', cors({ max_age: '5', allow_private_network_access: true })),
    on('/closed', 'a', cors({ forward_not_matching_preflights: false })),
    on('/off', 'a', cors({ filter_enabled: { default_value: percent(0) } })),
    on('/dead', 'dead'),
    direct('/direct', 200, 'hello'),
    on('/'),
  ],
  requests: [
    ...['/', '/open', '/partial', '/off', '/direct'].flatMap(path => [
      preflight(path, { 'access-control-request-headers': 'x-other' }),
      ask(path, 200, { origin }),
    ]),
    ...['/', '/closed', '/open'].map(path => preflight(path, { origin: 'https://other.test' })),
    preflight('/partial', { 'access-control-request-private-network': 'true' }),
    ask('OPTIONS /', 200, { origin }),
    ask('/', 200),
    ask('/', 200, { origin: 'https://eu.app.test' }),
    ask('/', 200, { origin: 'https://other.test' }),
    ask('/', 200, { origin }, { steps: [{ headers: { 'access-control-allow-origin': '*' } }] }),
    ask('/dead', 503, { origin }),
  ],
};

const any = { any: true };
const under = prefix => ({ url_path: { path: { prefix } } });
const policy = (permission, principal = any) => ({
  permissions: [permission],
  principals: [principal],
});
const range = (address_prefix, prefix_len) => ({ address_prefix, prefix_len });

exports.rbac = {
  manager: {
    use_remote_address: false,
    internal_address_config: { cidr_ranges: [range('127.0.0.0', 8)] },
    normalize_path: true,
    merge_slashes: true,
    path_with_escaped_slashes_action: 'UNESCAPE_AND_FORWARD',
  },
  host: { response_headers_to_add: [add('x-host', 'yes')] },
  filters: [
    filter('deny', 'rbac.v3.RBAC', {
      rules: { action: 'DENY', policies: { secret: policy(under('/public/secret')) } },
    }),
    filter('allow', 'rbac.v3.RBAC', {
      rules: {
        policies: {
          public: policy(under('/public/')),
          exact: policy({ url_path: { path: { exact: '/exact' } } }),
          admin: policy(under('/admin'), { header: header('x-role', { exact: 'admin' }) }),
          read: policy({
            and_rules: { rules: [under('/read'), { header: header(':method', { exact: 'GET' }) }] },
          }),
          near: policy(under('/near'), { direct_remote_ip: range('127.0.0.0', 8) }),
          far: policy(under('/far'), { remote_ip: range('203.0.113.0', 24) }),
          known: policy(under('/known'), { authenticated: {} }),
        },
      },
    }),
  ],
  routes: [
    on('/free', 'b', per('allow', 'rbac.v3.RBACPerRoute')),
    direct('/direct', 200, 'hello'),
    on({ safe_regex: { regex: '/[^u].*' } }),
  ],
  requests: [
    ...['/public/x', '/exact?x=1', '/read', '/near', '/free'].map(line => ask(line, 200)),
    ...['/admin', 'DELETE /read', '/far', '/known', '/direct', '/unrouted', '/public/secret'].map(
      line => ask(line, 403),
    ),
    ...[
      '/public/../admin',
      '/public/%2e%2e/admin',
      '/public/..%2Fadmin',
      '/public//secret',
      '/public/%73ecret',
    ].map(line => ask(line, 403)),
    ask('/admin', 200, { 'x-role': 'admin' }),
    ask('/admin', 200, { 'x-role': ['admin', 'guest'] }),
    ask('/far', 200, { 'x-forwarded-for': '203.0.113.7' }),
    ask('/far', 403, { 'x-forwarded-for': '203.0.113.7, 198.51.100.1' }),
  ],
};

const bucket = max_tokens => ({ max_tokens, tokens_per_fill: 1, fill_interval: '3600s' });
const all = { default_value: percent(100) };
const LIMIT = 'local_ratelimit.v3.LocalRateLimit';
const limit = fields =>
  per('limit', LIMIT, {
    stat_prefix: 'limit',
    token_bucket: bucket(1),
    filter_enabled: all,
    filter_enforced: all,
    ...fields,
  });
const inTurn = (path, statuses, headers) => statuses.map(status => ask(path, status, headers));

exports.localRateLimit = {
  filters: [filter('limit', LIMIT, { stat_prefix: 'limit' })],
  routes: [
    on('/two', 'a', limit({ token_bucket: bucket(2) })),
    on(
      '/custom',
      'a',
      limit({ status: { code: 503 }, response_headers_to_add: [add('x-limited', 'yes')] }),
    ),
    on(
      '/watched',
      'a',
      limit({
        filter_enforced: undefined,
        request_headers_to_add_when_not_enforced: [add('x-over', 'yes')],
      }),
    ),
    on('/disabled', 'a', limit({ filter_enabled: undefined })),
    on('/told', 'a', limit({ enable_x_ratelimit_headers: 'DRAFT_VERSION_03' })),
    on(
      '/plans',
      {
        rate_limits: [
          { actions: [{ request_headers: { header_name: 'x-plan', descriptor_key: 'plan' } }] },
        ],
      },
      limit({
        token_bucket: bucket(3),
        descriptors: [{ entries: [{ key: 'plan', value: 'free' }], token_bucket: bucket(1) }],
      }),
    ),
    on('/'),
  ],
  requests: [
    ...inTurn('/two', [200, 200, 429]),
    ...inTurn('/custom', [200, 503]),
    ...['/watched', '/disabled', '/'].flatMap(path => inTurn(path, [200, 200])),
    ...inTurn('/told', [200, 429]),
    ...inTurn('/plans', [200, 429], { 'x-plan': 'free' }),
    ...inTurn('/plans', [200, 200, 429], { 'x-plan': 'paid' }),
  ],
};

const fault = fields => per('fault', 'fault.v3.HTTPFault', fields);
const abort = (fields, share = 100) => ({ abort: { ...fields, percentage: percent(share) } });

exports.faults = {
  // Only an internal caller may ask for a fault.
  manager: {
    use_remote_address: true,
    internal_address_config: { cidr_ranges: [range('127.0.0.0', 8)] },
  },
  filters: [filter('fault', 'fault.v3.HTTPFault')],
  routes: [
    on('/abort', 'a', fault(abort({ http_status: 418 }))),
    on('/never', 'a', fault(abort({ http_status: 418 }, 0))),
    on('/grpc', 'a', fault(abort({ grpc_status: 14 }))),
    on(
      '/some',
      'a',
      fault({ ...abort({ http_status: 500 }), headers: [header('x-v', { exact: '1' })] }),
    ),
    on('/other', 'a', fault({ ...abort({ http_status: 500 }), upstream_cluster: 'b' })),
    on('/asked', 'a', fault(abort({ header_abort: {} }))),
    on('/delay', 'a', fault({ delay: { fixed_delay: '0.02s', percentage: percent(100) } })),
  ],
  requests: [
    ask('/abort', 418),
    ...['/never', '/grpc', '/some', '/other', '/asked', '/delay'].map(path => ask(path, 200)),
    ask('/some', 500, { 'x-v': '1' }),
    ask('/asked', 502, { 'x-envoy-fault-abort-request': '502' }),
    ask('POST /delay', 200, {}, { body: 'order' }),
  ],
};

const both = (...list) => ({ mutations: { request_mutations: list, response_mutations: list } });
const signs = name => both({ append: add('x-order', name) });
const mutates = (config, name = 'mutate') =>
  per(name, 'header_mutation.v3.HeaderMutationPerRoute', config);
const mutation = fields => ({
  filters: [
    filter('first', 'header_mutation.v3.HeaderMutation', signs('first')),
    filter('mutate', 'header_mutation.v3.HeaderMutation', { ...signs('chain'), ...fields }),
  ],
  table: mutates(signs('table')),
  host: mutates(signs('host')),
  routes: [
    on(
      '/steps',
      'a',
      mutates(
        both(
          { remove: 'x-gone' },
          { append: add('x-one', 'new', 'OVERWRITE_IF_EXISTS_OR_ADD') },
          { append: add('x-copy', '%REQ(x-one)%') },
          { append: add('x-kept', 'ours', 'ADD_IF_ABSENT') },
          { append: add('x-absent', 'ours', 'OVERWRITE_IF_EXISTS') },
          { remove_on_match: { key_matcher: { prefix: 'x-debug-' } } },
        ),
      ),
    ),
    on('/cluster', 'filtered', {
      ...mutates(signs('override'), 'own'),
      request_headers_to_add: [add('x-order', 'edit')],
      response_headers_to_add: [add('x-order', 'edit')],
    }),
    on('/dead', 'dead'),
    direct('/direct', 200, 'hello', mutates(signs('route'))),
    on('/routed', 'a', mutates(signs('route'))),
  ],
  requests: [
    ...['/routed', '/cluster', '/direct'].map(path => ask(path, 200)),
    ask('/steps', 200, sent, { steps: [{ headers: sent }] }),
    ask('/dead', 503),
  ],
});
const sent = { 'x-gone': '1', 'x-one': 'old', 'x-kept': 'theirs', 'x-debug-a': '1' };

exports.mutation = mutation();
exports.mostSpecificMutation = mutation({ most_specific_header_mutations_wins: true });
