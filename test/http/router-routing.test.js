'use strict';

const t = require('tap');
const { route, routes } = require('xds-mesh/testing');
const { listenerWith } = require('../routing/filter-configs');
const { until } = require('../support/caller');
const { add, startRouted } = require('./routed');

const exact = (name, value) => ({ name, string_match: { exact: value } });
const times = (count, run) => Promise.all(Array.from({ length: count }, (_, i) => run(i)));

for (const profile of ['envoy', 'grpc']) {
  t.test(`a request takes the first route that matches it (${profile})`, async t => {
    const matches = [
      { path: '/exact' },
      { path_separated_prefix: '/api' },
      { prefix: '/Loud', case_sensitive: false },
      { safe_regex: { regex: '/items/[0-9]+' } },
      { prefix: '/method', headers: [exact(':method', 'DELETE')] },
      { prefix: '/header', headers: [exact('x-tier', 'gold')] },
      { prefix: '/query', query_parameters: [exact('v', '2')] },
      { prefix: '/flag', query_parameters: [{ name: 'debug', present_match: true }] },
    ];
    const list = [...matches.map(match => route('green', { match })), route('blue')];
    const { who } = await startRouted(t, list, { profile });
    for (const [path, expected, init] of [
      ['/exact?a=b', 'green'],
      ['/exact/', 'blue'],
      ['/api', 'green'],
      ['/api/v1', 'green'],
      ['/api?a', 'green'],
      ['/apis', 'blue'],
      ['/lOUDer', 'green'],
      ['/items/12?a', 'green'],
      ['/items/12/a', 'blue'],
      ['/method', 'green', { method: 'DELETE' }],
      ['/method', 'blue'],
      ['/header', 'green', { headers: { 'X-Tier': 'gold' } }],
      ['/header', 'blue'],
      ['/query?a=1&v=2', 'green'],
      ['/query?v=1&v=2', 'blue'],
      ['/flag?debug', 'green'],
      ['/flag?debugger', 'blue'],
    ]) {
      t.equal(await who(path, init), expected, path);
    }
  });

  t.test(`cluster_header sends a request to the cluster that it names (${profile})`, async t => {
    const list = [{ match: { prefix: '/' }, route: { cluster_header: 'x-to' } }];
    const { who, failure } = await startRouted(t, list, { profile });
    t.equal(await who('/', { headers: { 'x-to': 'green' } }), 'green');
    t.equal(await who('/', { headers: { 'x-to': 'blue' } }), 'blue');
    t.match(await failure('http://orders/'), { code: 'NO_ROUTE', message: /x-to/ });
  });
}

t.test('path parameters can be ignored in matching, and still reach the backend', async t => {
  const list = [route('green', { match: { path: '/a' } }), route('blue')];
  const config = { ignore_path_parameters_in_path_matching: true };
  const { send } = await startRouted(t, list, { config });
  t.has((await send('/a;v=1?q')).seen, { backend: 'green', url: '/a;v=1?q' });
});

t.test('a request that matches no route fails with the path and the virtual host', async t => {
  const { failure } = await startRouted(t, [route('blue', { match: { path: '/a' } })]);
  t.match(await failure('http://orders/b'), {
    name: 'XdsError',
    code: 'NO_ROUTE',
    message: /virtual host .orders.*\/b/,
  });
});

t.test('weighted clusters share requests by their weights', async t => {
  const { who } = await startRouted(t, [route({ blue: 9, green: 1 })]);
  const green = (await times(200, () => who('/'))).filter(name => name === 'green').length;
  t.ok(green >= 5 && green <= 40, `${green} of 200`);
});

t.test('a setting that cannot be honoured fails only the requests that reach it', async t => {
  const request_headers_to_add = [add('x-a', '%NO_SUCH_OPERATOR%')];
  const list = [route('green', { match: { path: '/a' }, request_headers_to_add }), route('blue')];
  const { who, failure, green } = await startRouted(t, list, { profile: 'grpc' });
  t.match(await failure('http://orders/a'), { code: 'UNSUPPORTED_ACTION', message: /NO_SUCH/ });
  t.equal(await who('/b'), 'blue');
  t.same(green.requests, []);
});

t.test('a request whose cluster is replaced while it waits takes the new route whole', async t => {
  const to = (name, prefix_rewrite) =>
    route(name, {
      match: { prefix: '/' },
      action: { prefix_rewrite },
      request_headers_to_add: [add('x-key', name)],
      response_headers_to_add: [add('x-via', name)],
    });
  const { send, controlPlane, xds } = await startRouted(t, [to('absent', '/old/')]);
  const pending = send('/a', { method: 'POST', body: 'whole' });
  await until(() => JSON.stringify(xds.dump()).includes('"name":"absent"'), 'the subscription');
  await controlPlane.push(routes('orders', [to('green', '/new/')]));
  const { seen, headers } = await pending;
  t.has(seen, { backend: 'green', url: '/new/a', body: 'whole', headers: { 'x-key': 'green' } });
  t.equal(headers['x-via'], 'green');
});

t.test('a mirror gets the edited request under a shadow host', async t => {
  const action = {
    prefix_rewrite: '/v2/',
    host_rewrite_literal: 'inner:81',
    request_mirror_policies: [
      { cluster: 'green' },
      { cluster: 'green', runtime_fraction: { default_value: { numerator: 0 } } },
      { cluster_header: 'x-absent' },
    ],
  };
  const config = { virtualHost: { request_mirror_policies: [{ cluster: 'blue' }] } };
  const list = [route('blue', { match: { prefix: '/' }, action })];
  const { send, blue, green } = await startRouted(t, list, { config });
  t.equal((await send('/a', { method: 'POST', body: 'hi' })).seen.headers.host, 'inner:81');
  await until(() => green.requests[0]?.body, 'the mirror');
  t.has(green.requests, [{ url: '/v2/a', body: 'hi', headers: { host: 'inner-shadow:81' } }]);
  t.same([blue.requests.length, green.requests.length], [1, 1], "only the route's own mirrors");
});

const hashed = (t, ...hash_policy) =>
  startRouted(t, [route('both', { action: { hash_policy } })], {
    policy: { lb_policy: 'RING_HASH' },
  });

for (const [what, policy, requestFor] of [
  ['header', { header: { header_name: 'x-user' } }, key => ['/', { headers: { 'x-user': key } }]],
  ['query parameter', { query_parameter: { name: 'user' } }, key => [`/?a=b&user=${key}`]],
  ['cookie', { cookie: { name: 'u' } }, key => ['/', { headers: { cookie: `a=b; u=${key}` } }]],
]) {
  t.test(`requests with the same ${what} go to the same endpoint`, async t => {
    const { who } = await hashed(t, policy);
    const round = () => times(32, i => who(...requestFor(`user${i}`)));
    const first = await round();
    t.equal(new Set(first).size, 2);
    t.same(await round(), first);
  });
}

t.test('a hash cookie is made for a request that lacks it, and leads back', async t => {
  const attributes = [{ name: 'SameSite', value: 'Lax' }];
  const { send } = await hashed(t, { cookie: { name: 'u', ttl: '60s', path: '/', attributes } });
  for (const { headers } of await times(16, () => send('/'))) {
    const cookie = headers['set-cookie'];
    t.match(cookie, /^u="[\da-f]{16}"; Max-Age=60; Path=\/; SameSite=Lax; HttpOnly$/);
    const again = (await send('/', { headers: { cookie: cookie.split(';')[0] } })).headers;
    t.same([again['x-backend'], again['set-cookie']], [headers['x-backend'], undefined]);
  }
});

t.test(
  "a source IP hash keeps a process's requests together, and `terminal` ends the list",
  async t => {
    const bySource = { connection_properties: { source_ip: true }, terminal: true };
    const { who } = await hashed(t, bySource, { query_parameter: { name: 'user' } });
    t.equal(new Set(await times(32, i => who(`/?user=${i}`))).size, 1);
  },
);

t.test("a process's own upgrades are allowed unless a route turns them off", async t => {
  const action = { upgrade_configs: [{ upgrade_type: 'websocket', enabled: false }] };
  const list = [route('blue', { match: { path: '/off' }, action }), route('blue')];
  const config = { response_headers_to_add: [add('x-edited', 'yes')] };
  const { dispatcher, blue } = await startRouted(t, list, { config });
  blue.server.on('upgrade', (_, socket) =>
    socket.write('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n'),
  );
  const upgrade = path =>
    dispatcher.upgrade({ origin: 'http://orders', path, protocol: 'WebSocket' });
  const { socket, headers } = await upgrade('/on');
  socket.on('error', () => {}).destroy();
  t.equal(headers['x-edited'], 'yes');
  await t.rejects(upgrade('/off'), { code: 'UNSUPPORTED_ACTION', message: /upgrade_configs/ });
});

t.test("a Listener's path normalisation comes before a dispatcher's routes", async t => {
  const listener = listenerWith();
  Object.assign(listener.api_listener.api_listener, {
    normalize_path: true,
    merge_slashes: true,
    path_with_escaped_slashes_action: 'REJECT_REQUEST',
  });
  const list = [route('green', { match: { prefix: '/admin/' } }), route('blue')];
  const { send, failure } = await startRouted(t, list, { listener });
  t.has((await send('/a/..//admin//x?b=//')).seen, { backend: 'green', url: '/admin/x?b=//' });
  t.match(await failure('http://orders/admin%2Fx'), { code: 'REQUEST_INVALID' });
});

t.test("a dispatcher's paths are sent as they are if the Listener does not mind", async t => {
  const { send } = await startRouted(t, [route('blue')]);
  t.equal((await send('/@scope%2Fname//a')).seen.url, '/@scope%2Fname//a');
});
