'use strict';

// What a connection manager and its routes do with a request.

const {
  add,
  ANN,
  as,
  ask,
  authority,
  BOB,
  CALLER,
  chain,
  differs,
  direct,
  filter,
} = require('../shapes');
const { H2, header, on, overH2As, percent, permissive, range, raw } = require('../shapes');
const { redirect, substitute, typed, unparsed } = require('../shapes');

const plain = options => ({ filter_chains: [chain(options)] });
/** The same request over HTTP/1.1 and over HTTP/2. */
const both = (line, status, headers, options) => [
  ask(line, status, headers, options),
  ask(line, status, headers, { ...options, ...H2 }),
];
const offer = upgrade => ({ connection: 'upgrade', upgrade });
const NODES_OWN = "What Node's own server answers";
const many = count => Object.fromEntries(Array.from({ length: count }, (_, i) => [`x-${i}`, '1']));
const trailers = { 'x-sum': '1' };
const HOST = 'host: shop.test';
const GRPC = { 'content-type': 'application/grpc', te: 'trailers' };

exports['methods, bodies and headers'] = {
  listener: plain(),
  requests: [
    ...['GET', 'HEAD', 'DELETE', 'OPTIONS', 'POST'].flatMap(method =>
      both(`${method} /a?b=c`, 200),
    ),
    ...both('POST /', 200, { 'content-length': '4' }, { body: 'body' }),
    ...both('PUT /', 200, {}, { body: 'body', chunked: true }),
    ...both('PATCH /large', 200, {}, { body: 'x'.repeat(300_000) }),
    ...both('/', 200, { 'x-twice': ['one', 'two'], 'x-empty': '', x_under: '1' }),
    ...both('/', 200, { cookie: ['a=1', 'b=2'], 'x-bytes': 'caf\xe9' }),
    ...both('/', 204, {}, { reply: { status: 204 } }),
    ...both('/', 500, {}, { reply: { status: 500, headers: { 'set-cookie': ['a=1', 'b=2'] } } }),
    ...both('/', 200, { host: 'Shop.Test:8080' }),
    ask('/', 200, { host: '[::1]:8080' }),
    differs(
      NODES_OWN,
      { 'request header expect': [undefined, '100-continue'] },
      ask('POST /', 200, { expect: '100-continue' }, { body: 'body' }),
    ),
    differs(
      'The `server` header',
      { 'response header server': ['envoy', 'app'] },
      ask('/', 200, {}, { reply: { headers: { server: 'app' } } }),
    ),
    differs(
      'Trailers over HTTP/1.1',
      {
        'request trailers': ['{}', '{"x-sum":"1"}'],
        'response trailers': ['{}', '{"x-sum":"1"}'],
      },
      ask('POST /', 200, {}, { body: 'body', trailers, reply: { trailers } }),
    ),
    ask('/', 200, { connection: 'x-a, keep-alive', 'x-a': '1', 'x-b': '2' }),
    ask('/', 200, { connection: 'close', 'proxy-connection': 'close', 'keep-alive': '5' }),
    ask('/', 400, { connection: 'x-forwarded-for' }),
    ask('/', 200, { connection: 'upgrade, http2-settings', upgrade: 'h2c', 'http2-settings': '' }),
    ask('/', 403, offer('websocket')),
    ask('/', 431, { 'x-large': 'x'.repeat(62 * 1024) }),
    ask('/', 200, { 'x-large': 'x'.repeat(58 * 1024) }),
    ask('/98', 200, many(98)),
    ask('/99', 431, many(99)),
    ask('/96', 200, many(96), H2),
    differs('Too many headers over HTTP/2', 431, ask('/97', 'closed', many(97), H2)),
    ask('/', 200, { cookie: Object.keys(many(96)).map(name => `${name}=1`) }, H2),
    ...['a_b.test', 'a.test.'].map(host => ask('/', 200, { host })),
    ...['a.test:', '%61.test', 'ann@shop.test'].map(host =>
      differs('Ambiguous hosts', 400, ask('/', 200, { host })),
    ),
    unparsed(raw(['GET /caf\xc3\xa9 HTTP/1.1', HOST], 400)),
    ask('/a?b=[1]|{c}^`"', 200),
    ask('http://other.test/a?b', 200),
    ask('OPTIONS *', 404),
    ask('/a#b', 400),
    raw(['GET / HTTP/1.0', HOST], 426),
    raw(['GET / HTTP/1.1'], 400),
    differs('Ambiguous hosts', 400, raw(['GET / HTTP/1.1', HOST, 'host: other.test'], 200)),
    raw(['GET / HTTP/1.1', 'host: a b'], 400),
    unparsed(raw(['GET / HTTP/1.1', HOST, 'bad name: 1'], 400)),
    unparsed(
      raw(['POST / HTTP/1.1', HOST, 'content-length: 1', 'transfer-encoding: chunked'], 400),
    ),
    differs(NODES_OWN, 'closed', raw(['CONNECT shop.test:80 HTTP/1.1', HOST], 404)),
  ],
};

exports['trailers and WebSockets'] = {
  listener: permissive({
    manager: {
      upgrade_configs: [{ upgrade_type: 'websocket' }],
      http_protocol_options: { enable_trailers: true },
      http2_protocol_options: { allow_connect: true },
    },
    routes: [
      on('/closed', { upgrade_configs: [{ upgrade_type: 'websocket', enabled: false }] }),
      on('/other', { upgrade_configs: [{ upgrade_type: 'other' }] }),
      on('/moved', { prefix_rewrite: '/chat' }, { request_headers_to_add: [add('x-a', '1')] }),
      direct('/direct', 200, 'no'),
      on('/chat'),
    ],
  }),
  requests: [
    ...both('POST /chat', 200, {}, { body: 'body', trailers }),
    ...both('/chat', 200, { te: 'trailers' }, { reply: { trailers } }),
    ask('POST /chat', 200, GRPC, { ...overH2As(ANN), body: 'body', reply: { trailers } }),
    ask('/chat', 101, { ...offer('websocket'), 'sec-websocket-version': '13' }),
    ask('/chat', 101, offer('WebSocket'), as(ANN)),
    ask('/chat', 101, { connection: 'keep-alive, Upgrade', upgrade: 'websocket' }),
    differs(
      'A WebSocket over HTTP/2',
      { 'request header sec-websocket-key': [undefined, '<key>'] },
      ask('CONNECT /chat', 200, { ':protocol': 'websocket' }, H2),
    ),
    ask('CONNECT /closed', 403, { ':protocol': 'websocket' }, H2),
    ask('/moved', 101, offer('websocket')),
    ask('/other', 101, offer('other')),
    ask('/chat', 403, offer('other')),
    ask('/closed', 403, offer('websocket')),
    ask('/direct', 200, offer('websocket')),
    ask('/none', 404, offer('websocket')),
  ],
};

exports['HTTP/1.0, and the options of HTTP'] = {
  listener: plain({
    manager: {
      http_protocol_options: {
        accept_http_10: true,
        default_host_for_http_10: 'old.test',
        allow_absolute_url: false,
        ignore_http_11_upgrade: [{ prefix: 'TLS/' }],
      },
      common_http_protocol_options: { headers_with_underscores_action: 'DROP_HEADER' },
      max_request_headers_kb: 2,
      strip_any_host_port: true,
      strip_trailing_host_dot: true,
    },
  }),
  requests: [
    raw(['GET /a HTTP/1.0'], 200),
    raw(['GET /a HTTP/1.0', HOST, 'connection: keep-alive'], 200),
    ask('POST /a', 200, {}, { raw: 'POST /a HTTP/1.0\r\ncontent-length: 2\r\n\r\nhi' }),
    ask('http://other.test/', 404),
    ask('/', 200, offer('TLS/1.2')),
    ...both('/', 200, { host: 'shop.test.:8080', x_a: '1' }),
    ask('/', 431, { 'x-large': 'x'.repeat(2100) }),
  ],
};

exports['HTTP/1 alone, with no underscores'] = {
  listener: plain({
    manager: {
      codec_type: 'HTTP1',
      common_http_protocol_options: { headers_with_underscores_action: 'REJECT_REQUEST' },
    },
  }),
  requests: [ask('/', 200), ask('/', 'closed', {}, H2), ask('/', 400, { x_a: '1' })],
};

const FORGED = { 'x-forwarded-client-cert': 'By=a;URI=spiffe://forged' };
const ALL_DETAILS = { subject: true, cert: true, chain: true, dns: true, uri: true };

for (const mode of [
  'SANITIZE',
  'FORWARD_ONLY',
  'APPEND_FORWARD',
  'SANITIZE_SET',
  'ALWAYS_FORWARD_ONLY',
]) {
  const details = mode === 'SANITIZE_SET' ? ALL_DETAILS : { subject: true, uri: true };
  exports[`x-forwarded-client-cert under ${mode}`] = {
    listener: permissive({
      manager: { forward_client_cert_details: mode, set_current_client_cert_details: details },
    }),
    requests: [
      ask('/', 200, FORGED),
      ask('/', 200, {}, as(ANN)),
      ask('/', 200, FORGED, as(ANN)),
      ask('/', 200, FORGED, overH2As(BOB)),
      ask('/no-uri', 200, {}, as(authority.intermediate().issue({ dns: ['carl.test'] }))),
    ],
  };
}

const XFF = 'x-forwarded-for';
const INTERNAL = { internal_address_config: { cidr_ranges: [range('127.1.0.0', 16)] } };
const NEAR = { from: '127.1.0.1' };
const ORDERS = {
  'x-envoy-internal': 'true',
  'x-envoy-retry-on': '5xx',
  'x-envoy-max-retries': '1',
  'x-envoy-upstream-rq-timeout-ms': '60000',
  'x-envoy-expected-rq-timeout-ms': '60000',
  'x-envoy-force-trace': 'true',
  'x-envoy-ip-tags': 'a',
  'x-envoy-original-url': 'http://a/',
};
const STATEMENTS = {
  'x-envoy-external-address': '192.0.2.9',
  'x-envoy-original-path': '/before',
  'x-envoy-original-host': 'before.test',
  'x-envoy-attempt-count': '2',
  'x-envoy-downstream-service-cluster': 'cart',
  'x-envoy-downstream-service-node': 'cart-1',
  'x-envoy-decorator-operation': 'shop',
  'x-envoy-peer-metadata-id': 'cart-1',
};
const ADDRESSES = { forwarded: 'for=a', 'x-real-ip': '192.0.2.1' };
const losing = (names, request) =>
  differs(
    "An outside caller's claims",
    Object.fromEntries(
      names.map(name => [`request header ${name}`, [request.headers[name], undefined]]),
    ),
    request,
  );
const ID = { 'x-request-id': 'given' };
const table = {
  internal_only_headers: ['x-secret'],
  request_headers_to_add: [add('x-client', '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%')],
};

for (const [name, manager] of Object.entries({
  "a sidecar's": INTERNAL,
  "a sidecar's, one hop in,": {
    ...INTERNAL,
    xff_num_trusted_hops: 1,
    append_x_forwarded_port: true,
  },
  "an edge's": { ...INTERNAL, use_remote_address: true, append_x_forwarded_port: true },
  "an edge's, one hop in,": { use_remote_address: true, xff_num_trusted_hops: 1 },
})) {
  const { use_remote_address: isEdge, xff_num_trusted_hops: hops } = manager;
  const claimed = ask('/', 200, { [XFF]: '192.0.2.1' });
  const named = ask('/', 200, { 'x-forwarded-host': 'a.test', ...ADDRESSES });
  const stated = ask('/', 200, STATEMENTS, as(ANN));
  exports[`${name} forwarding headers`] = {
    listener: permissive({ manager, table }),
    requests: [
      ...both('/', 200),
      ask('/', 200, { ...ID, 'x-secret': '1' }, as(ANN)),
      ask('/', 200, { ...ID, 'x-secret': '1' }, NEAR),
      isEdge || hops
        ? claimed
        : differs(
            "A plaintext caller's `x-forwarded-for`",
            { 'request header x-client': ['192.0.2.1', CALLER] },
            claimed,
          ),
      ask('/', 200, { [XFF]: '192.0.2.1, 192.0.2.2' }, as(ANN)),
      ask('/', 200, { [XFF]: '127.1.0.2', 'x-secret': '1' }, NEAR),
      ask('/', 200, { [XFF]: 'nonsense' }, NEAR),
      ask('/', 200, { 'x-forwarded-proto': 'https', 'x-forwarded-port': '443' }),
      isEdge && !hops ? losing(Object.keys(ADDRESSES), named) : named,
      ask('/', 200, ORDERS),
      ask('/', 200, { ...ORDERS, ...(!isEdge && { [XFF]: '127.1.0.2' }) }, NEAR),
      isEdge ? losing(['x-envoy-attempt-count', 'x-envoy-peer-metadata-id'], stated) : stated,
    ],
  };
}

exports['what the connection manager adds'] = {
  listener: plain({
    manager: {
      use_remote_address: true,
      skip_xff_append: true,
      preserve_external_request_id: true,
      always_set_request_id_in_response: true,
      add_user_agent: true,
      via: '1.1 sidecar',
      server_name: 'shop',
      server_header_transformation: 'APPEND_IF_ABSENT',
      scheme_header_transformation: { scheme_to_overwrite: 'https' },
    },
    routes: [redirect('/old', { path_redirect: '/a' }), on('/a')],
  }),
  requests: [
    ...both('/a', 200),
    ask('/a', 200, { ...ID, 'user-agent': 'curl', via: '1.1 cdn' }),
    ask('/a', 200, {}, { reply: { headers: { server: 'app' } } }),
    ask('/old', 301, ID),
    ask('/none', 404, ID),
  ],
};

exports['no request id, and none of the router’s headers'] = {
  listener: plain({
    manager: { generate_request_id: false },
    router: { suppress_envoy_headers: true },
    routes: [on('/old', { prefix_rewrite: '/new', host_rewrite_literal: 'new.test' }), on('/')],
  }),
  requests: [ask('/', 200), ask('/', 200, ID), ask('/old', 200)],
};

const ESCAPED_SLASHES = ['/a%2Fb', '/a%5cb', '/a%2f..%2fb'];
const RESOLVABLE = ['/a/../b', '/a/./b/.', '/../a', '/a/%2e%2E/b', '/a\\b', '/%61'];
const PUNCTUATION = '/a%7Eb%2D%5F%2E';
const PATHS = [
  ...RESOLVABLE,
  ...ESCAPED_SLASHES,
  PUNCTUATION,
  '/a/b/',
  '/a/..;x/b',
  '/a//b',
  '//a',
  '/a%20b%C3%A9%3f',
  '/a%zz%',
  '/a{b}|^"<>`',
  '/.well-known/a..b/...',
  '/a;b=c?d=/../%2f//',
];

/** Envoy gives each path `status`, and we refuse those that are `ambiguous`. */
function paths(manager, list, ambiguous = [], status = 200) {
  const requests = list.map(path => {
    const request = ask(path, manager.normalize_path && path === '/a%00' ? 400 : status);
    if (ambiguous.includes(path)) return differs('Ambiguous paths', 400, request);
    if (path !== PUNCTUATION || manager.normalize_path) return request;
    return differs('Escaped punctuation in a path', { 'request path': [path, '/a~b-_.'] }, request);
  });
  return { listener: plain({ manager }), requests };
}

const NORMALISED = { normalize_path: true };
const UNRESOLVED = ['/a/..;x/b', '//a', '/a%2f..%2fb'];
const slashes = path_with_escaped_slashes_action => ({ path_with_escaped_slashes_action });

exports['paths left alone'] = paths(
  {},
  [...PATHS, '/a%00'],
  [...RESOLVABLE, ...UNRESOLVED, '/a%00'],
);
exports['paths normalised'] = paths(NORMALISED, [...PATHS, '/a%00'], UNRESOLVED);
exports['paths with merged slashes'] = paths(
  { merge_slashes: true },
  ['/a//b', '//a', '/a///b//?c=//', '/a//../b'],
  ['/a//../b'],
);
exports['paths made wholly plain'] = paths(
  { ...NORMALISED, merge_slashes: true, ...slashes('UNESCAPE_AND_FORWARD') },
  [...PATHS, '/a//../b', '/a%2f%2fb'],
  ['/a/..;x/b'],
);
exports['paths with no escaped slash'] = paths(slashes('REJECT_REQUEST'), ESCAPED_SLASHES, [], 400);
exports['paths redirected'] = paths(
  { ...NORMALISED, ...slashes('UNESCAPE_AND_REDIRECT') },
  [...ESCAPED_SLASHES, '/a%2fb?c=%2f'],
  [],
  307,
);

const edits = name => ({
  request_headers_to_add: [add('x-order', name)],
  response_headers_to_add: [add('x-order', name)],
});
const query = (name, exact) => ({
  prefix: '/query',
  query_parameters: [{ name, string_match: { exact } }],
});

exports['routes'] = {
  listener: permissive({
    table: edits('table'),
    host: { ...edits('host'), domains: ['shop.test', '*.shop.test'] },
    routes: [
      redirect('/moved', { path_redirect: '/new' }),
      redirect('/secure', { https_redirect: true, response_code: 'PERMANENT_REDIRECT' }),
      redirect('/away', { host_redirect: 'b.test', prefix_rewrite: '/b', strip_query: true }),
      direct('/direct', 200, 'hello', edits('route')),
      direct('/empty', 204),
      direct('/gone', 410, 'gone'),
      on('/prefix', { prefix_rewrite: '/new' }),
      on('/regex', { regex_rewrite: substitute('^/regex/(\\w+)', '/\\1/new') }),
      on('/host', { host_rewrite_literal: 'inner.test', append_x_forwarded_host: true }),
      on('/edits', 'a', {
        request_headers_to_add: [
          add('x-a', 'route', 'OVERWRITE_IF_EXISTS_OR_ADD'),
          add('x-how', '%REQ(:method)% %PROTOCOL%'),
        ],
        request_headers_to_remove: ['x-b'],
        response_headers_to_add: [add('x-a', 'route', 'ADD_IF_ABSENT')],
        response_headers_to_remove: ['x-b'],
      }),
      on({ prefix: '/header', headers: [header('x-a', { exact: 'one,two' })] }),
      on({ prefix: '/scheme', headers: [header(':scheme', { exact: 'https' })] }),
      on(query('a', 'b%20c')),
      on({ path: '/Exact', case_sensitive: false }),
      on({ path_separated_prefix: '/part' }),
      on({ prefix: '/grpc', grpc: {} }),
    ],
  }),
  requests: [
    ...both('/moved?a=b', 301),
    ask('/moved', 301, {}, as(ANN)),
    ask('/moved', 301, { 'x-forwarded-proto': 'https' }),
    ask('/secure?a=b', 308),
    ask('/away/c?a=b', 301),
    ...both('/direct', 200),
    ...both('HEAD /direct', 200),
    ...both('/empty', 204),
    ...both('POST /gone', 410, {}, { body: 'body' }),
    ...both('/prefix/a?b=c', 200),
    ask('/regex/a/b?c', 200),
    ...both('/host', 200),
    ...both('/edits', 200, { 'x-a': '1', 'x-b': '2' }, { reply: { headers: { 'x-b': 'app' } } }),
    ask('/header', 200, { 'x-a': 'one,two' }),
    ask('/header', 404, { 'x-a': ['one', 'two'] }),
    ask('/header', 404, { 'x-a': 'one' }),
    ask('/scheme', 200, {}, as(ANN)),
    ask('/scheme', 200, {}, overH2As(ANN)),
    ...both('/scheme', 404),
    ask('/query?a=b%20c', 200),
    ask('/query?a=b+c', 404),
    ask('/exact?a', 200, { host: 'A.shop.test' }),
    ask('/part/a', 200),
    ask('/parts', 404),
    ...both('/part', 404, { host: 'other.test' }),
    ask('POST /grpc', 200, GRPC, { ...H2, body: 'body' }),
    differs(
      'The text of a failure',
      { 'response header grpc-message': [undefined, 'No route matches the request'] },
      ask('POST /none', 200, GRPC, { ...H2, body: 'body' }),
    ),
    ask('POST /gone', 200, GRPC, { ...H2, body: 'body' }),
  ],
};

exports['a host that requires TLS'] = {
  listener: permissive({ host: { require_tls: 'ALL' } }),
  requests: [
    ask('/a?b', 301),
    ask('/a?b', 200, { 'x-forwarded-proto': 'https' }),
    ask('/a?b', 200, {}, as(ANN)),
  ],
};

const SOON = '0.2s';

exports['timeouts'] = {
  listener: plain({
    routes: [
      on('/timeout', { timeout: SOON }),
      on('/idle', { idle_timeout: SOON }),
      on('/total', { max_stream_duration: { max_stream_duration: SOON } }),
      on('/none', { timeout: '0s' }),
      on('/grpc', { max_stream_duration: { grpc_timeout_header_max: '30s' } }),
      on('/', { timeout: '60s' }),
    ],
  }),
  requests: [
    ...both('/timeout', 504, {}, { reply: 'hang' }),
    ...both('/timeout', 200, {}, { reply: 'stall', note: 'stall' }),
    ...both('/idle', 504, {}, { reply: 'hang' }),
    ask('/idle', 200, {}, { reply: 'stall', note: 'stall' }),
    ask('/total', 504, {}, { reply: 'hang' }),
    ask('POST /timeout', 200, GRPC, { ...H2, body: 'body', reply: 'hang' }),
    ask('POST /grpc', 200, { ...GRPC, 'grpc-timeout': '60S' }, { ...H2, body: 'body' }),
    ask('/none', 200),
    ask('/', 200),
  ],
};

exports['a request that does not finish'] = {
  listener: plain({ manager: { request_timeout: SOON } }),
  requests: [raw(['POST / HTTP/1.1', HOST, 'content-length: 5'], 408)],
};

const status = (op, default_value) => ({
  status_code_filter: { comparison: { op, value: { default_value, runtime_key: 'status' } } },
});

exports['local replies'] = {
  listener: plain({
    manager: {
      local_reply_config: {
        body_format: { json_format: { code: '%RESPONSE_CODE%', text: '%LOCAL_REPLY_BODY%' } },
        mappers: [
          {
            filter: { response_flag_filter: { flags: ['NR'] } },
            status_code: 410,
            body: { inline_string: 'gone' },
            headers_to_add: [add('x-why', 'no route')],
          },
          { filter: { response_flag_filter: { flags: ['UT'] } }, status_code: 503 },
          { filter: status('EQ', 504), body: { inline_string: 'slow' } },
        ],
      },
    },
    routes: [
      direct('/broken', 500, 'broken'),
      direct('/fine', 200, 'fine'),
      redirect('/old', { path_redirect: '/a' }),
      on('/a', { timeout: SOON }),
      on('/idle', { idle_timeout: SOON }),
    ],
  }),
  requests: [
    ...both('/none', 410),
    ask('HEAD /none', 410),
    ask('/broken', 500),
    ask('/fine', 200),
    ask('/old', 301),
    ask('/a', 504, {}, { reply: { status: 504 } }),
    ...both('/a', 503, {}, { reply: 'hang' }),
    ask('/idle', 504, {}, { reply: 'hang' }),
    raw(['GET / HTTP/1.0', HOST], 426),
    ask('/a', 403, offer('websocket')),
  ],
};

const per = (name, type, fields) => ({
  typed_per_filter_config: { [name]: typed(`filters.http.${type}`, fields) },
});
const CORS = 'envoy.filters.http.cors';
const origin = 'https://app.test';
const PREFLIGHT = { origin, 'access-control-request-method': 'PUT' };
const fault = fields => per('fault', 'fault.v3.HTTPFault', fields);
const ALWAYS = { default_value: percent(100), runtime_key: 'always' };
const limit = fields =>
  per('limit', 'local_ratelimit.v3.LocalRateLimit', {
    stat_prefix: 'limit',
    token_bucket: { max_tokens: 2, fill_interval: '86400s' },
    filter_enabled: ALWAYS,
    filter_enforced: ALWAYS,
    ...fields,
  });

exports['CORS, faults and rate limits'] = {
  listener: plain({
    filters: [
      filter(CORS, 'cors.v3.Cors'),
      filter('fault', 'fault.v3.HTTPFault'),
      filter('limit', 'local_ratelimit.v3.LocalRateLimit', { stat_prefix: 'limit' }),
    ],
    host: per(CORS, 'cors.v3.CorsPolicy', {
      allow_origin_string_match: [{ exact: origin }],
      allow_methods: 'GET, PUT',
      allow_headers: 'x-token',
      expose_headers: 'x-total',
      max_age: '600',
      allow_credentials: true,
    }),
    routes: [
      on('/abort', 'a', fault({ abort: { http_status: 418, percentage: percent(100) } })),
      on('/never', 'a', fault({ abort: { http_status: 418, percentage: percent(0) } })),
      on('/grpc', 'a', fault({ abort: { grpc_status: 8, percentage: percent(100) } })),
      on('/asked', 'a', fault({ abort: { header_abort: {}, percentage: percent(100) } })),
      on('/delay', 'a', fault({ delay: { fixed_delay: '0.02s', percentage: percent(100) } })),
      on('/limited', 'a', limit({ response_headers_to_add: [add('x-limited', 'yes')] })),
      on('/status', 'a', limit({ status: { code: 'ServiceUnavailable' } })),
      on(
        '/shadow',
        'a',
        limit({
          filter_enforced: { ...ALWAYS, default_value: percent(0) },
          request_headers_to_add_when_not_enforced: [add('x-over', 'yes')],
        }),
      ),
      on('/'),
    ],
  }),
  requests: [
    ...both('OPTIONS /', 200, PREFLIGHT),
    ask('OPTIONS /', 200, { ...PREFLIGHT, origin: 'https://other.test' }),
    ...both('/', 200, { origin }),
    ask('/', 200, { origin: 'https://other.test' }),
    ...both('/abort', 418, { origin }),
    ask('/never', 200),
    ask('POST /grpc', 200, GRPC, { ...H2, body: 'body' }),
    ask('POST /abort', 200, GRPC, { ...H2, body: 'body' }),
    ask('/asked', 200),
    ask('/asked', 502, { 'x-envoy-fault-abort-request': '502' }),
    ...both('POST /delay', 200, {}, { body: 'body' }),
    ...both('/limited?first', 200),
    ...both('/limited', 429, { origin }),
    ask('POST /limited', 200, GRPC, { ...H2, body: 'body' }),
    ...[200, 200, 503].map((status, i) => ask(`/status?${i}`, status)),
    ...[0, 1, 2].map(i => ask(`/shadow?${i}`, 200)),
  ],
};
