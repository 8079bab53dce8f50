'use strict';

const { add, ask, on } = require('../shapes');

/** Edits, of requests and responses alike, that show the order in which the levels apply. */
const level = (name, remove) => {
  const edits = [
    add('x-order', name),
    add('x-last', name, 'OVERWRITE_IF_EXISTS_OR_ADD'),
    add('x-first', name, 'ADD_IF_ABSENT'),
    add(`x-${name}`, 'set'),
  ];
  return {
    request_headers_to_add: edits,
    response_headers_to_add: edits,
    request_headers_to_remove: remove,
    response_headers_to_remove: remove,
  };
};
const given = { 'x-order': 'own', 'x-last': 'own', 'x-first': 'own', 'x-secret': 'own' };
const answering = headers => ({ steps: [{ headers }] });

const levels = table => ({
  table: { ...level('table', ['x-secret']), ...table },
  host: level('host', ['x-route', 'x-table']),
  routes: [
    on('/dead', 'dead', level('route')),
    on(
      '/weighted',
      { weighted_clusters: { clusters: [{ name: 'b', weight: 1, ...level('cluster') }] } },
      level('route'),
    ),
    on('/', 'a', level('route', ['x-route'])),
  ],
  requests: [
    ask('/', 200),
    ask('/', 200, given, answering(given)),
    ask('/weighted', 200),
    ask('/dead', 503),
  ],
});

exports.editOrder = levels();
exports.mostSpecificWins = levels({ most_specific_header_mutations_wins: true });

const editing = (prefix, edits, action) =>
  on(prefix, action, { request_headers_to_add: edits, response_headers_to_add: edits });

exports.editValues = {
  routes: [
    editing('/exists', [add('x-last', 'new', 'OVERWRITE_IF_EXISTS')]),
    editing('/empty', [
      add('x-dropped', ''),
      add('x-kept', '', undefined, { keep_empty_value: true }),
    ]),
    editing('/old', [add('x-last', 'new', undefined, { append: false })]),
    editing('/twice', [
      add('x-last', '1', 'OVERWRITE_IF_EXISTS_OR_ADD'),
      add('x-last', '2', 'OVERWRITE_IF_EXISTS_OR_ADD'),
      add('x-first', '1', 'ADD_IF_ABSENT'),
      add('x-first', '2', 'ADD_IF_ABSENT'),
    ]),
    editing('/cookies', [add('set-cookie', 'b=2')]),
    editing('/format', [
      add('x-percent', '100%%'),
      add('x-peer', '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%'),
      add('x-copy', '%REQ(x-order)%'),
      add('x-around', '<%REQ(x-none)%>'),
      add('x-line', '%REQ(:method)% %PROTOCOL%'),
    ]),
    editing('/rewritten', [add('x-was', '%REQ(:authority)% %REQ(:path)%')], {
      prefix_rewrite: '/new',
      host_rewrite_literal: 'inner.test',
    }),
  ],
  requests: [
    ...['/exists', '/empty', '/old', '/twice', '/format', '/rewritten'].flatMap(path => [
      ask(path, 200),
      ask(path, 200, given, answering(given)),
    ]),
    ask('/cookies', 200, {}, answering({ 'set-cookie': ['a=1', 'c=3'] })),
  ],
};

exports.messages = {
  routes: [on('/')],
  requests: [
    ...['POST', 'PUT', 'PATCH'].map(method => ask(`${method} /`, 200, {}, { body: 'order' })),
    ...['POST', 'HEAD', 'OPTIONS', 'DELETE'].map(method => ask(`${method} /`, 200)),
    ask('POST /chunked', 200, {}, { body: 'order', chunked: true }),
    ask('/with-body', 200, { 'content-length': 5 }, { body: 'order' }),
    ...[201, 204, 304, 404, 500].map(status => ask('/', status, {}, { steps: [status] })),
    ask('/', 302, {}, { steps: [{ status: 302, headers: { location: '/elsewhere' } }] }),
    ask('/', 200, { 'X-Mixed': 'Case', 'x-many': ['1', '2'], 'x-latin': 'caf\xe9', 'x-blank': '' }),
    ask('/', 200, { 'keep-alive': 'timeout=9', 'proxy-connection': 'keep-alive', te: 'gzip' }),
    ask('/', 200, { te: 'trailers', 'proxy-authorization': 'Basic eDp5' }),
    ask('/', 200, { connection: 'keep-alive, x-hop', 'x-hop': '1' }),
    ask('/', 200, { connection: 'close' }),
    ask('/', 200, {}, answering({ 'keep-alive': 'timeout=9', 'proxy-connection': 'close' })),
    ask('/', 200, {}, answering({ server: 'inner', via: '1.1 inner', 'x-latin': 'caf\xe9' })),
    ask('http://other.test/absolute?x', 200),
  ],
};

const ID = '11111111-2222-4333-8444-555555555555';
const CONTROL = {
  'x-envoy-internal': 'true',
  'x-envoy-retry-on': '5xx',
  'x-envoy-max-retries': '2',
  'x-envoy-upstream-rq-timeout-ms': '9000',
  'x-envoy-expected-rq-timeout-ms': '7000',
  'x-envoy-original-path': '/forged',
  'x-envoy-force-trace': 'true',
  'x-envoy-downstream-service-cluster': 'forged',
  'x-envoy-decorator-operation': 'forged',
  'x-private': 'forged',
};

/** The same callers, honest or not, under different rules of trust. */
const trust = (manager, { retried = false, router } = {}) => ({
  manager,
  router,
  table: { internal_only_headers: ['x-private'] },
  routes: [on('/')],
  requests: [
    ask('/', 200),
    ask('/', 200, { 'x-forwarded-for': '203.0.113.7' }),
    ask('/', 200, { 'x-forwarded-for': '203.0.113.7, 10.0.0.1', 'x-request-id': ID }),
    ask('/', 200, { 'x-forwarded-for': '10.0.0.1', 'x-private': '1' }),
    ask('/', 200, {
      'x-forwarded-proto': 'https',
      'x-forwarded-port': '443',
      'x-forwarded-host': 'x.test',
    }),
    ask('/', 200, { 'x-request-id': ID, 'x-forwarded-client-cert': 'URI=spiffe://forged' }),
    ask('/', 200, { 'x-envoy-external-address': '203.0.113.9' }),
    ask('/', retried ? 200 : 500, CONTROL, { steps: [500] }),
  ],
});
const internal_address_config = {
  cidr_ranges: ['127.0.0.0', '10.0.0.0'].map(address_prefix => ({ address_prefix, prefix_len: 8 })),
};
const edge = { use_remote_address: true };

exports.behindProxy = trust({ use_remote_address: false });
exports.behindInternalProxy = trust({ use_remote_address: false, internal_address_config });
exports.unstatedTrust = trust({});
exports.edge = trust(edge);
exports.edgeWithHops = trust({ ...edge, xff_num_trusted_hops: 1 });
exports.internalEdge = trust({ ...edge, internal_address_config }, { retried: true });
exports.quietEdge = trust(
  { ...edge, skip_xff_append: true, generate_request_id: false },
  { router: { suppress_envoy_headers: true } },
);
exports.namedEdge = trust({
  ...edge,
  via: '1.1 edge',
  server_name: 'edge',
  preserve_external_request_id: true,
  always_set_request_id_in_response: true,
});

const cleaning = (manager, statuses) => ({
  manager,
  routes: [on('/admin', 'b'), on('/')],
  requests: Object.entries(statuses).flatMap(([status, paths]) =>
    paths.map(path => ask(path, Number(status))),
  ),
});
const DOTS = ['/x/../admin', '/x/%2e%2E/admin', '/./admin/.', '/../../admin', '/x/..?a=/../b'];
const SLASHES = ['//admin', '/x//y///?a=//', '/x\\..\\admin'];
const ESCAPED = ['/x%2F..%2fadmin?a=%2F', '/%2Fadmin', '/x%5cy'];
const clean = { normalize_path: true, merge_slashes: true };
const escaped = action => ({ ...clean, path_with_escaped_slashes_action: action });

exports.rawPaths = cleaning({}, { 200: [...DOTS, ...SLASHES, ...ESCAPED, '/%61dmin'] });
exports.mergedSlashes = cleaning({ merge_slashes: true }, { 200: ['//admin', '/x//y'] });
exports.cleanPaths = cleaning(escaped('KEEP_UNCHANGED'), {
  200: [
    ...DOTS,
    ...SLASHES,
    ...ESCAPED,
    '/%61dmin',
    '/a%20b%7e',
    '/a%zz',
    '/x/..;/admin',
    '/a"b{c}|',
  ],
  400: ['/a%00b', '/a#fragment'],
});
exports.rejectedSlashes = cleaning(escaped('REJECT_REQUEST'), { 200: ['/x?a=%2F'], 400: ESCAPED });
exports.redirectedSlashes = cleaning(escaped('UNESCAPE_AND_REDIRECT'), { 307: ESCAPED });
exports.unescapedSlashes = cleaning(escaped('UNESCAPE_AND_FORWARD'), { 200: ESCAPED });
