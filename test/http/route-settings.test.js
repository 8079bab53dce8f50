'use strict';

const { inspect } = require('node:util');
const t = require('tap');
const { RouteConfigurationType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { seededRandom } = require('../support/mesh');

const URL = 'http://orders/';
const ROUTE = 'virtual_hosts[0].routes[0]';
const one = fields => routes('orders', [route('orders', fields)]);
const action = fields => one({ action: fields });
const local = (fields, outer) => routes('orders', [{ match: { prefix: '/' }, ...fields }], outer);
const adding = (key, value, more) => [{ header: { key, value }, ...more }];
const adds = (...header) => one({ request_headers_to_add: adding(...header) });
const regex = substitution => ({ pattern: { regex: 'a' }, substitution });
const retry = fields => action({ retry_policy: fields });
const limit = fields => action({ rate_limits: [fields] });

async function serve(t, backend, configuration, options) {
  const mesh = await startHttpMesh(t, options);
  const rest = [listener('orders'), cluster('orders'), endpoints('orders', [backend])];
  await mesh.controlPlane.push([...rest, configuration]);
  return mesh;
}

/** Each row is a resource, then what must be said of it. */
const INVALID_EDITS = [
  [adds('x', 'a\r\nx-admin: 1'), 'request_headers_to_add[0].header.value has a line break'],
  [adds('x', 'a\0'), 'header.value has a line break or other control character'],
  [adds('x', 'a'.repeat(16_385)), 'header.value is over the limit of 16384 bytes'],
  [adds('x: y', 'a'), 'header.key is "x: y", which is not a valid name'],
  [adds('x\n', 'a'), 'which is not a valid name'],
  [adds(':path', '/'), 'header.key is ":path"'],
  [adds('Host', 'a'), 'header.key is "Host"'],
  [adds('Content-Length', '1'), 'only the body may decide'],
  [adds('x', '100%'), 'has a "%" at offset 3'],
  [adds('x', 'sig%2FQX7%3D%3D%'), 'header.value has an operator, which is not supported'],
  [adds('x', '%START_TIME%'), 'has the operator "START_TIME", which is not supported'],
  [adds('x', '%REQ()%'), "needs a header's name"],
  [adds('x', '%PROTOCOL(a)%'), 'takes no argument'],
  [adds('x', 'a', { append: true, append_action: 'ADD_IF_ABSENT' }), 'append cannot be set'],
  [one({ response_headers_to_remove: [':status'] }), 'response_headers_to_remove[0] is ":status"'],
  [routes('orders', 'orders', { response_headers_to_add: adding('x', '\n') }), 'line break'],
  [routes('orders', 'orders', { virtualHost: { request_headers_to_remove: ['host'] } }), '"host"'],
  [
    one({
      route: {
        weighted_clusters: {
          clusters: [{ name: 'orders', weight: 1, host_rewrite_literal: 'a/b' }],
        },
      },
    }),
    'host_rewrite_literal has a character',
  ],
  [action({ prefix_rewrite: '/a HTTP/1.1' }), 'route.prefix_rewrite has a space'],
  [action({ regex_rewrite: regex('\r\n') }), 'regex_rewrite.substitution has a space or a control'],
  [action({ regex_rewrite: { pattern: { regex: '(' } } }), 'is not a usable RE2 regex'],
  [action({ prefix_rewrite: '/', regex_rewrite: regex('') }), 'together with `prefix_rewrite`'],
  [action({ host_rewrite_literal: 'a', host_rewrite_header: 'b' }), 'together with'],
  [action({ path_rewrite_policy: { name: 'template' } }), 'path_rewrite_policy is not supported'],
];

const INVALID = [
  [action({ timeout: '-1s' }), 'route.timeout is negative'],
  [action({ request_mirror_policies: [{}] }), 'request_mirror_policies[0].cluster is required'],
  [action({ upgrade_configs: [{ upgrade_type: 'a' }, { upgrade_type: 'A' }] }), 'repeats "a"'],
  [
    action({ hash_policy: [{ cookie: { name: 'a', path: '/; Domain=b' } }] }),
    'cookie.path has a ";"',
  ],
  [action({ cors: { max_age: '1\r\n' } }), 'cors.max_age has a line break'],
  [retry({ per_try_timeout: '-1s' }), 'retry_policy.per_try_timeout is negative'],
  [retry({ rate_limited_retry_back_off: {} }), 'reset_headers is required'],
];

/** These concern only the requests that pass through a rate limit filter. */
const INVALID_LIMITS = [
  [limit({ actions: [{ metadata: {} }] }), 'rate_limits[0].actions[0].metadata is not supported'],
  [limit({ stage: 11, actions: [{ remote_address: {} }] }), 'stage is 11, above 10'],
];

const INVALID_ANSWERS = [
  [local({ redirect: { host_redirect: 'a\r\nb' } }), 'redirect.host_redirect has a character'],
  [
    local({ redirect: { path_redirect: '/\n' } }),
    'redirect.path_redirect has a space or a control',
  ],
  [local({ redirect: { scheme_redirect: 'a\nb' } }), 'is not a valid scheme'],
  [local({ redirect: { port_redirect: 65_536 } }), 'is 65536, above 65535'],
  [local({ direct_response: { status: 101 } }), 'status is 101, not from 200 to 599'],
  [
    local({ direct_response: { status: 200, body: { filename: __filename } } }),
    'body.filename is not supported',
  ],
  [
    local({ direct_response: { status: 200, body: { environment_variable: 'A' } } }),
    'environment_variable is not supported',
  ],
  [
    local({ direct_response: { status: 200, body: { inline_string: 'a'.repeat(4097) } } }),
    'is 4097 bytes, over the limit of 4096',
  ],
];

t.test(
  'under `envoy`, a bad HTTP setting is NACKed by name and the last routes serve on',
  async t => {
    const mesh = await serve(t, await startHttpBackend(t), one(), { profile: 'envoy' });
    await mesh.echo(URL);
    const slash = [one({ match: { path_separated_prefix: '/a/' } }), 'no final slash'];
    for (const [resource, problem] of [
      ...INVALID_EDITS,
      ...INVALID,
      ...INVALID_LIMITS,
      ...INVALID_ANSWERS,
      slash,
    ]) {
      if (problem.endsWith('is not supported')) continue;
      t.match((await mesh.controlPlane.push(resource)).errorDetail?.message, problem, problem);
    }
    t.equal(await mesh.whoAnswers(URL), 'backend');
  },
);

t.test(
  'under `grpc`, a bad setting fails HTTP requests, and gRPC calls too if it is an edit',
  async t => {
    const mesh = await serve(t, await startBackend(t, 'blue'), one());
    await mesh.client.whoAnswers('orders');
    for (const row of [...INVALID_EDITS, ...INVALID, ...INVALID_ANSWERS]) {
      const [resource, problem] = row;
      t.notOk((await mesh.controlPlane.push(resource)).errorDetail, 'it is ACKed');
      t.match((await mesh.failure(URL)).message, problem, problem);
      if (INVALID.includes(row)) t.equal(await mesh.client.whoAnswers('orders'), 'blue');
      if (INVALID_EDITS.includes(row))
        t.match((await mesh.client.failure('orders')).details, problem);
    }
  },
);

t.test('header values keep their text, in UTF-8, around their operators', async t => {
  const request_headers_to_add = [
    ...adding('X-Mixed', '100%% %REQ(X-None?X-Id):3%%REQ(:method)% é'),
    ...adding('x-id', 'new', { append: false }),
    ...adding('x-empty', ''),
    ...adding('x-kept', '', { keep_empty_value: true }),
    ...adding('keep-alive', 'timeout=1'),
  ];
  const mesh = await serve(t, await startHttpBackend(t), one({ request_headers_to_add }));
  const { headers } = await mesh.echo(URL, { headers: { 'x-id': 'abcdef' } });
  t.equal(Buffer.from(headers['x-mixed'], 'latin1').toString(), '100% abcGET é');
  t.same([headers['x-id'], headers['x-empty'], headers['x-kept']], ['new', undefined, '']);
  t.equal(headers['keep-alive'], undefined);
  const { skipped } = mesh.resource(RouteConfigurationType, 'orders');
  t.ok(skipped.includes(`${ROUTE}.request_headers_to_add[4]`), 'the last is reported');
});

t.test('a direct response may be as large as its route configuration allows', async t => {
  const direct_response = { status: 200, body: { inline_string: 'a'.repeat(5000) } };
  const configuration = local({ direct_response }, { max_direct_response_body_size_bytes: 5000 });
  const mesh = await serve(t, await startHttpBackend(t), configuration);
  t.equal(await (await mesh.fetch(URL)).text(), 'a'.repeat(5000));
});

t.test(
  'a dump shows HTTP settings and which of them gRPC skips, but no header value or body',
  async t => {
    const configuration = routes('orders', [
      route('orders', {
        request_headers_to_add: adding('authorization', 'Bearer hunter2'),
        action: { timeout: '2s', upgrade_configs: [{ upgrade_type: 'WebSocket' }] },
      }),
      {
        match: { prefix: '/' },
        direct_response: { status: 200, body: { inline_string: 'hunter2' } },
      },
    ]);
    const mesh = await serve(t, await startHttpBackend(t), configuration);
    t.equal((await mesh.echo(URL)).headers.authorization, 'Bearer hunter2');
    const { value, skipped } = mesh.resource(RouteConfigurationType, 'orders');
    const [first, second] = value.virtualHosts[0].routes;
    t.same(first.action.http, { timeoutMs: 2000, upgrades: { websocket: true } });
    t.same(second.action, { kind: 'directResponse', status: 200, answersCalls: false });
    t.ok(skipped.includes(`${ROUTE}.route.upgrade_configs (for gRPC calls)`));
    t.ok(skipped.includes(`${ROUTE}.route.timeout (for gRPC calls)`));
    t.notMatch(inspect([mesh.xds.dump(), mesh.warnings], { depth: null }), 'hunter2');

    const refused = await mesh.controlPlane.push(adds('authorization', 'hunter2\n'));
    t.notMatch(
      inspect([refused, await mesh.failure(URL), mesh.warnings], { depth: null }),
      'hunter2',
    );
  },
);

t.test('`cluster_header` serves HTTP requests, and fails gRPC calls', async t => {
  const blue = await startBackend(t, 'blue');
  const named = { match: { prefix: '' }, route: { cluster_header: 'X-Cluster' } };
  const configuration = routes('orders', [named, route('orders')]);
  const grpc = await serve(t, blue, configuration);
  t.match((await grpc.client.failure('orders')).details, 'cluster_header, which only HTTP');
  await grpc.controlPlane.push([
    cluster('web'),
    endpoints('web', [await startHttpBackend(t, 'web')]),
  ]);
  t.equal(await grpc.whoAnswers(URL, { headers: { 'x-cluster': 'web' } }), 'web');

  const envoy = await serve(t, blue, configuration, { profile: 'envoy' });
  t.match((await envoy.client.failure('orders')).details, 'cluster_header, which only HTTP');
});

t.test('`require_tls` redirects a request without TLS, and fails gRPC calls', async t => {
  const requiring = require_tls => routes('orders', 'orders', { virtualHost: { require_tls } });
  const mesh = await serve(t, await startHttpBackend(t), requiring('ALL'), { profile: 'envoy' });
  const init = { redirect: 'manual', headers: { 'x-forwarded-proto': 'https' } };
  const { status, headers } = await mesh.fetch(`${URL}a?b`, init);
  t.same([status, headers.get('location')], [301, 'https://orders/a?b']);
  t.match((await mesh.client.failure('orders')).details, 'require_tls');

  await mesh.controlPlane.push(requiring('EXTERNAL_ONLY'));
  await t.resolves(mesh.untilAnswers(URL, 'backend', init), 'its own requests are internal');
});

t.test('the first route that matches wins, and no path matcher sees the query', async t => {
  const random = seededRandom(7);
  const pick = list => list[Math.floor(random() * list.length)];
  const word = length => `/${Array.from({ length }, () => pick(['a', 'A', 'b', '/'])).join('')}`;
  const tests = {
    path: (path, text) => path === text,
    prefix: (path, text) => path.startsWith(text),
    path_separated_prefix: (path, text) => path === text || path.startsWith(`${text}/`),
  };
  const rules = Array.from({ length: 40 }, () => ({
    kind: pick(Object.keys(tests)),
    text: word(pick([0, 1, 2])) + pick(['a', 'b']),
    sensitive: random() < 0.7,
    method: pick([undefined, 'GET', 'POST']),
    query: pick([undefined, undefined, '1']),
  }));
  const list = rules.map(({ kind, text, sensitive, method, query }, i) => ({
    match: {
      [kind]: text,
      case_sensitive: sensitive,
      headers: method ? [{ name: ':method', string_match: { exact: method } }] : [],
      query_parameters: query ? [{ name: 'q', string_match: { exact: query } }] : [],
    },
    direct_response: { status: 200, body: { inline_string: String(i) } },
  }));
  list.push({
    match: { prefix: '' },
    direct_response: { status: 200, body: { inline_string: '-1' } },
  });
  const mesh = await serve(t, await startHttpBackend(t), routes('orders', list));

  const [found, wanted] = [[], []];
  for (let i = 0; i < 400; i++) {
    const [path, method, query] = [
      word(pick([1, 2, 3, 4, 5])),
      pick(['GET', 'POST']),
      pick(['1', '2']),
    ];
    const first = rules.findIndex(rule => {
      const fold = text => (rule.sensitive ? text : text.toLowerCase());
      const fits = (rule.method ?? method) === method && (rule.query ?? query) === query;
      return fits && tests[rule.kind](fold(path), fold(rule.text));
    });
    const response = await mesh.fetch(`http://orders${path}?q=${query}&q=1`, { method });
    found.push(`${method} ${path} ${await response.text()}`);
    wanted.push(`${method} ${path} ${first}`);
  }
  t.same(found, wanted);
});
