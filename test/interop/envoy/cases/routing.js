'use strict';

const { add, ask, direct, header, on, redirect, substitute } = require('../shapes');

const withHeader = (prefix, matcher) => on({ prefix, headers: [matcher] }, 'b');
const withQuery = (prefix, matcher) => on({ prefix, query_parameters: [matcher] }, 'b');
const each = (status, ...lines) => lines.map(line => ask(line, status));

exports.paths = {
  routes: [
    on({ path: '/exact' }, 'b'),
    on({ path: '/Loose', case_sensitive: false }, 'b'),
    on({ prefix: '/Any', case_sensitive: false }, 'b'),
    on({ path_separated_prefix: '/api/v1' }, 'b'),
    on({ safe_regex: { regex: '/items/\\d+' } }, 'b'),
    on({ prefix: '/never', runtime_fraction: { default_value: { numerator: 0 } } }, 'b'),
    on({ prefix: '/grpc', grpc: {} }, 'b'),
    on('/first', 'a'),
    on('/first/longer', 'b'),
    on('/q?x=1', 'b'),
    on('/api'),
  ],
  requests: [
    ...each(200, '/exact', '/exact?x=1', '/lOOSE', '/aNYthing', '/first/longer'),
    ...each(200, '/api/v1', '/api/v1/', '/api/v1?x', '/api/v1/x', '/api/v10', '/items/12?x=y'),
    ...each(404, '/exact/', '/Exact', '/items/12/x', '/items/', '/never', '/grpc', '/', '/q?x=1'),
    ...each(404, '/exact;v=1', 'HEAD /missing'),
    ask('POST /grpc', 200, { 'content-type': 'application/grpc+proto' }, { body: 'x' }),
  ],
};

exports.matchers = {
  routes: [
    withHeader('/exact', header('x-v', { exact: 'one' })),
    withHeader('/joined', header('x-v', { exact: 'one,two' })),
    withHeader('/case', header('X-V', { prefix: 'ON', ignore_case: true })),
    withHeader('/suffix', header('x-v', { suffix: 'ne' })),
    withHeader('/contains', header('x-v', { contains: 'n' })),
    withHeader('/regex', header('x-v', { safe_regex: { regex: 'o.e' } })),
    withHeader('/not', header('x-v', { exact: 'one' }, { invert_match: true })),
    withHeader('/empty', header('x-v', { exact: '' }, { treat_missing_header_as_empty: true })),
    withHeader('/present', { name: 'x-v', present_match: true }),
    withHeader('/absent', { name: 'x-v', present_match: false }),
    withHeader('/range', { name: 'x-v', range_match: { start: -5, end: 10 } }),
    withHeader('/method', header(':method', { exact: 'DELETE' })),
    withHeader('/authority', header(':authority', { exact: 'shop.test' })),
    withHeader('/scheme', header(':scheme', { exact: 'http' })),
    withHeader('/pseudo', header(':path', { suffix: '?x=1' })),
    withHeader('/type', header('content-type', { exact: 'text/plain' })),
    withHeader('/bin', header('x-v-bin', { exact: 'one' })),
    withQuery('/query', { name: 'v', string_match: { exact: 'a b' } }),
    withQuery('/raw', { name: 'v', string_match: { exact: 'a%20b' } }),
    withQuery('/flag', { name: 'v', present_match: true }),
    on('/'),
  ],
  requests: [
    ...[
      'exact',
      'case',
      'suffix',
      'contains',
      'regex',
      'not',
      'empty',
      'present',
      'absent',
    ].flatMap(name => [{ 'x-v': 'one' }, { 'x-v': 'two' }, {}].map(v => ask(`/${name}`, 200, v))),
    ...['/joined', '/exact', '/not', '/regex'].map(path =>
      ask(path, 200, { 'x-v': ['two', 'one'] }),
    ),
    ask('/not', 200, { 'x-v': ['two', 'three'] }),
    ask('/joined', 200, { 'x-v': ['one', 'two'] }),
    ask('/present', 200, { 'x-v': '' }),
    ...['-5', '+9', '10', '1.5', 'x'].map(v => ask('/range', 200, { 'x-v': v })),
    ask('/type', 200, { 'content-type': 'text/plain' }),
    ask('/bin', 200, { 'x-v-bin': 'one' }),
    ...each(200, 'DELETE /method', '/method', '/authority', '/scheme', '/pseudo?x=1', '/pseudo'),
    ...each(200, '/query?v=a%20b', '/query?v=a+b', '/raw?v=a%20b', '/raw?v=x&v=a%20b'),
    ...each(200, '/raw?v=a%20b&v=x', '/flag?v', '/flag?x=1&v=', '/flag?vv', '/flag?V'),
  ],
};

const site = (name, domains, fields) => ({
  name,
  domains,
  routes: [on('/', 'a', { request_headers_to_add: [add('x-site', name)] })],
  ...fields,
});
const virtual_hosts = [
  site('exact', ['shop.test', 'port.test:8080']),
  site('suffix', ['*.shop.test']),
  site('longer', ['*.eu.shop.test']),
  site('prefix', ['shop.*']),
  site('secure', ['secure.test'], { require_tls: 'ALL' }),
];
const at = (status, ...hosts) => hosts.map(host => ask('/x?y', status, { host }));

exports.hosts = {
  table: { virtual_hosts },
  requests: [
    ...at(200, 'shop.test', 'SHOP.Test', 'a.shop.test', 'a.eu.shop.test', 'shop.shop.test'),
    ...at(200, 'shop.other', 'port.test:8080'),
    ...at(404, 'other.test', 'port.test', '.shop.test', 'a.shop.test:80', 'a.shop.test.'),
    ...at(301, 'secure.test'),
  ],
};

exports.strippedHosts = {
  table: { virtual_hosts },
  manager: { strip_any_host_port: true, strip_trailing_host_dot: true },
  requests: at(200, 'a.shop.test:80', 'a.shop.test.', 'a.shop.test.:81'),
};

exports.lenientMatching = {
  table: { ignore_port_in_host_matching: true, ignore_path_parameters_in_path_matching: true },
  host: { domains: ['shop.test'] },
  routes: [on({ path: '/exact' })],
  requests: [ask('/exact', 200, { host: 'shop.test:81' }), ask('/exact;v=1?x', 200)],
};

exports.rewrites = {
  routes: [
    on('/strip/', { prefix_rewrite: '/' }),
    on('/double', { prefix_rewrite: '/' }),
    on({ path: '/whole' }, { prefix_rewrite: '/other' }),
    on({ prefix: '/Case', case_sensitive: false }, { prefix_rewrite: '/lower' }),
    on({ path_separated_prefix: '/sep' }, { prefix_rewrite: '/v2' }),
    on({ safe_regex: { regex: '/re/.*' } }, { prefix_rewrite: '/all' }),
    on('/swap', { regex_rewrite: substitute('^/swap/([^/]+)/(.*)$', '/\\2/$1/\\1') }),
    on('/every', { regex_rewrite: substitute('o', '0') }),
    on('/literal', { host_rewrite_literal: 'inner.test' }),
    on('/kept', { host_rewrite_literal: 'inner.test', append_x_forwarded_host: true }),
    on('/header', { host_rewrite_header: 'x-to' }),
    on('/from', { host_rewrite_path_regex: substitute('^/from/([^/]+).*', '\\1') }),
    on('/auto', { auto_host_rewrite: true }),
    on('/weighted', {
      weighted_clusters: { clusters: [{ name: 'b', weight: 1, host_rewrite_literal: 'w.test' }] },
    }),
  ],
  requests: [
    ...each(200, '/strip/x?y=1', '/strip/', '/double/x', '/whole?x=1', '/cASE/X', '/sep/x', '/sep'),
    ...each(200, '/re/x?y', '/swap/a/b/c?x=1', '/every/foo?o=o', '/every', '/literal', '/kept'),
    ...each(200, '/header', '/from/a.test/x?y', '/auto', '/weighted'),
    ask('/header', 200, { 'x-to': 'to.test' }),
    ask('/kept', 200, { 'x-forwarded-host': 'outer.test' }),
  ],
};

exports.localAnswers = {
  manager: { use_remote_address: false },
  host: { response_headers_to_add: [add('x-host', 'yes')] },
  routes: [
    redirect('/host', { host_redirect: 'new.test' }),
    redirect('/path', { path_redirect: '/new', response_code: 'FOUND' }),
    redirect('/query', { path_redirect: '/new?a=1', response_code: 'SEE_OTHER' }),
    redirect('/strip', { path_redirect: '/new', strip_query: true }),
    redirect('/https', { https_redirect: true, response_code: 'PERMANENT_REDIRECT' }),
    redirect('/port', { port_redirect: 8443, scheme_redirect: 'https' }),
    redirect('/prefix', { prefix_rewrite: '/v2', response_code: 'TEMPORARY_REDIRECT' }),
    redirect('/regex', { regex_rewrite: substitute('^/regex/(\\w+)', '/\\1/x') }),
    direct('/text', 200, 'hello'),
    direct('/none', 204),
    direct('/gone', 410),
    direct('/created', 201, 'made'),
    direct('/json', 418, '{}', {
      response_headers_to_add: [
        add('content-type', 'application/json', 'OVERWRITE_IF_EXISTS_OR_ADD'),
      ],
    }),
  ],
  requests: [
    ...each(301, '/host/x?y=1', '/strip?y=1', '/port', '/regex/a?y=1'),
    ...[ask('/path?y=1', 302), ask('/query?y=1', 303), ask('/prefix/x?y=1', 307)],
    ...['shop.test', 'shop.test:80', 'shop.test:81'].map(host => ask('/https', 308, { host })),
    ...['/port', '/host'].map(path => ask(path, 301, { host: 'shop.test:81' })),
    ask('/port', 301, { host: '[::1]:81' }),
    ask('/host', 301, { 'x-forwarded-proto': 'https' }),
    ...each(200, '/text', 'HEAD /text'),
    ...[ask('/none', 204), ask('/gone', 410), ask('/json', 418), ask('/created', 201)],
    ask('/missing', 404),
  ],
};

const hashed = (cluster, policy) => ({ cluster, hash_policy: [policy] });
const KEYS = ['ann', 'bob', 'cy', 'di', 'ed', 'flo'];

exports.clusters = {
  routes: [
    on('/named', { cluster_header: 'x-cluster' }),
    on('/lenient', { cluster_header: 'x-cluster', cluster_not_found_response_code: 'NOT_FOUND' }),
    on('/ring', hashed('ring', { header: { header_name: 'x-user' } })),
    on('/maglev', hashed('maglev', { query_parameter: { name: 'user' } })),
    on('/cookie', hashed('ring', { cookie: { name: 'user' } })),
    ...['dead', 'empty', 'full', 'h2'].map(name => on(`/${name}`, name)),
  ],
  requests: [
    ask('/named', 200, { 'x-cluster': 'b' }),
    ask('/named', 200, { 'x-cluster': ['b', 'a'] }),
    ask('/named', 503, { 'x-cluster': 'unknown' }),
    ask('/named', 503),
    ask('/lenient', 404, { 'x-cluster': 'unknown' }),
    ...KEYS.map(user => ask('/ring', 200, { 'x-user': user })),
    ...KEYS.map(user => ask(`/maglev?user=${user}`, 200)),
    ...KEYS.map(user => ask('/cookie', 200, { cookie: `a=b; user=${user}` })),
    ...each(503, '/dead', '/empty', '/full'),
    ask('/h2?x', 200),
    ask('POST /h2', 200, {}, { body: 'order' }),
  ],
};

const moved = (status, location, more) => ({ status, headers: { location, ...more } });
const following = (line, status, ...steps) => ask(line, status, {}, { steps });

exports.internalRedirects = {
  routes: [
    on('/one', { internal_redirect_policy: {} }, { request_headers_to_add: [add('x-first', '1')] }),
    on('/many', {
      internal_redirect_policy: {
        max_internal_redirects: 2,
        redirect_response_codes: [303, 307],
        response_headers_to_copy: ['x-grant'],
      },
    }),
    on('/old', { internal_redirect_action: 'HANDLE_INTERNAL_REDIRECT' }),
    on('/blob', 'b'),
  ],
  requests: [
    following('/one', 200, moved(302, 'http://store.test/blob?key=1')),
    following('/old', 200, moved(302, 'http://store.test/blob')),
    following('/one', 301, moved(301, 'http://store.test/blob')),
    following('/one', 302, moved(302, '/blob')),
    following('/one', 302, moved(302, 'https://store.test/blob')),
    following('/one', 302, ...Array(2).fill(moved(302, 'http://store.test/one'))),
    following(
      '/many',
      200,
      moved(307, 'http://store.test/many', { 'x-grant': 'a' }),
      moved(303, 'http://store.test/blob'),
    ),
  ],
};

const grpcRequest = (path, timeout) =>
  ask(
    `POST ${path}`,
    200,
    { 'content-type': 'application/grpc', 'grpc-timeout': timeout },
    { body: 'x' },
  );

exports.grpcTimeouts = {
  routes: [
    on('/plain', { timeout: '3s' }),
    on('/max', { timeout: '3s', max_grpc_timeout: '6s', grpc_timeout_offset: '2s' }),
    on('/header', {
      timeout: '3s',
      max_stream_duration: { grpc_timeout_header_max: '6s', grpc_timeout_header_offset: '2s' },
    }),
  ],
  requests: ['/plain', '/max', '/header'].flatMap(path =>
    ['5000m', '9000m'].map(timeout => grpcRequest(path, timeout)),
  ),
};
