'use strict';

const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const L = require('../support/linkerd');
const {
  call,
  get,
  grpcReporter,
  received,
  send,
  startPod,
  until,
} = require('../support/linkerd-server');

const [WEB, ADMIN] = [L.identityOf('web'), L.identityOf('admin')];
const ANYONE = [L.authz()];
const only = (...identities) => [L.authz({ identities })];
const route = (name, match, authorizations, filters) => ({
  metadata: L.resource('HTTPRoute', name),
  authorizations,
  rules: [{ matches: [match], filters }],
});
const under = prefix => ({ path: { prefix } });
const statusOf = async (...request) => (await send(...request)).status;

t.test('the default policy applies where there is no policy controller', async t => {
  const expected = [
    ['all-unauthenticated', '10.0.0.0/8', 200, 200],
    ['all-authenticated', '10.0.0.0/8', 200, 403],
    ['cluster-unauthenticated', '127.0.0.0/8', 200, 200],
    ['cluster-unauthenticated', '10.0.0.0/8', 403, 403],
    ['cluster-authenticated', '127.0.0.0/8', 200, 403],
    ['deny', '127.0.0.0/8', 403, 403],
    ['audit', '10.0.0.0/8', 200, 200],
  ];
  const controllers = ['identity'];
  for (const [name, networks, ...statuses] of expected) {
    const env = { INBOUND_DEFAULT_POLICY: name, POLICY_CLUSTER_NETWORKS: networks, controllers };
    const pod = await startPod(t, { policy: null, env });
    await until(() => pod.client.dump().linkerd.identity.state === 'ready', 'a certificate');
    const sessions = [await pod.connect(), await pod.connect({ via: 'plain' })];
    t.same(await Promise.all(sessions.map(each => statusOf(each))), statuses, name);
  }
});

t.test('a port admits no one until its first policy has arrived', async t => {
  const env = { INBOUND_DEFAULT_POLICY: 'all-unauthenticated' };
  const pod = await startPod(t, { policy: null, env, allowLoopback: true });
  const rpc = await startPod(t, { policy: null, server: grpcReporter() });
  await until(() => pod.client.dump().linkerd.identity.state === 'ready', 'a certificate');
  const session = await pod.connect();
  t.equal(await statusOf(session), 503);
  t.match(await pod.exchange(get('/'), { via: 'plain' }), /^HTTP\/1.1 503/);
  t.equal((await call(await rpc.connect({ via: 'plain' }))).code, 14);
  t.equal(pod.state().state, 'pending');
  await t.rejects(pod.served.ready({ signal: AbortSignal.abort() }), /no policy for port/);
  pod.linkerd.inbound.refuse(pod.port, 5, 'unknown server');
  await pod.logged(/has no policy, and admits no one/);
  t.equal(await statusOf(session), 503, 'nor does the lack of one open it');
  await pod.setPolicy({ authorizations: ANYONE });
  t.equal(await statusOf(session), 200);
});

t.test(
  'an authorization needs both its network and its authentication, on open connections too',
  async t => {
    const pod = await startPod(t);
    const spiffe = 'spiffe://example.org/a.cluster.local';
    const ways = [
      {},
      { as: L.identityOf('web', 'workshop') },
      { as: spiffe },
      { via: 'tls', as: null },
      { via: 'plain' },
    ];
    const sessions = await Promise.all(ways.map(pod.connect));
    const cases = [
      [L.authz(), 'yyyyy'],
      [L.authz({ networks: [] }), '-----'],
      [L.authz({ networks: ['10.0.0.0/8', '::/0'] }), '-----'],
      [L.authz({ networks: ['127.0.0.0/8'], except: ['127.0.0.0/31'] }), '-----'],
      [L.authz({ networks: ['127.0.0.0/8'], except: ['127.0.0.2/31'] }), 'yyyyy'],
      [L.authz({ identities: [WEB] }), 'y----'],
      [L.authz({ identities: [WEB], networks: ['10.0.0.0/8'] }), '-----'],
      [L.authz({ identities: [spiffe] }), '--y--'],
      [L.authz({ suffixes: [WEB.replace('web.', '')] }), 'y----'],
      [L.authz({ suffixes: ['cluster.local'] }), 'yy---'],
      [L.authz({ suffixes: [''] }), 'yy---'],
      [{ ...L.authz(), authentication: { meshTLS: { unauthenticated: {} } } }, 'yyyy-'],
    ];
    for (const [authorization, expected] of cases) {
      await pod.setPolicy({ authorizations: [authorization] });
      const statuses = await Promise.all(sessions.map(each => statusOf(each)));
      t.equal(statuses.map(status => ({ 200: 'y', 403: '-' })[status]).join(''), expected);
    }
  },
);

t.test("the best route's authorizations decide, and only the log names it", async t => {
  const routes = [
    route('shop', under('/shop'), ANYONE),
    route('secret', under('/shop/admin'), only(ADMIN)),
  ];
  const pod = await startPod(t, { policy: { routes } });
  const session = await pod.connect();
  t.equal(await statusOf(session, '/shop/administer'), 200);
  t.equal(await statusOf(session, '/other'), 404);
  t.equal(await statusOf(await pod.connect({ as: 'admin' }), '/shop/admin/x'), 200);
  const denied = await pod.exchange(get('/shop/admin/x?token=hidden'));
  t.match(denied, /^HTTP\/1.1 403/);
  t.notMatch(denied, /secret|v1|admin/);
  t.match(
    pod.warnings.at(-1),
    /"\/shop\/admin\/x" from "web\.shop.*"v1" on port \d+ .* HTTPRoute "secret"/,
  );
  t.match(await pod.exchange(get('/shop/admin', 'Expect: 100-continue\r\n')), 'HTTP/1.1 403');
});

t.test('routes match by host, method, header and query', async t => {
  const match = {
    ...under('/'),
    method: { registered: 0 },
    headers: [{ name: 'X-Team', exact: Buffer.from('a') }],
    queryParams: [{ name: 'v', exact: '1' }],
  };
  const routes = [{ ...route('narrow', match, ANYONE), hosts: [{ exact: 'orders' }] }];
  const session = await (await startPod(t, { policy: { routes } })).connect();
  const team = { 'x-team': 'a' };
  t.equal(await statusOf(session, '/?v=1', team), 200);
  t.equal(await statusOf(session, '/?v=1', { ...team, ':authority': 'orders:8080' }), 200);
  t.equal(await statusOf(session, '/?v=2', team), 404);
  t.equal(await statusOf(session, '/?v=1'), 404);
  t.equal(await statusOf(session, '/?v=1', team, 'body'), 404);
  t.equal(await statusOf(session, '/?v=1', { ...team, ':authority': 'other' }), 404);
});

t.test("no spelling of a path slips past a route's authorization", async t => {
  const routes = [
    route('all', under('/'), [...ANYONE]),
    route('admin', under('/admin'), only(ADMIN)),
  ];
  const pod = await startPod(t, { policy: { routes } });
  const session = await pod.connect();
  const paths = [
    '/x/../admin',
    '/x/%2e%2E/admin',
    '/./admin',
    '//admin',
    '/admin%2Fx',
    '/%61dmin',
    '/x\\..\\admin',
    '/admin#x',
    '/x/..;/admin',
  ];
  for (const path of paths) {
    t.match(await pod.exchange(get(path)), /^HTTP\/1.1 400/, path);
    t.equal(await statusOf(session, path), 400);
  }
  t.match(await pod.exchange(get('http://orders/admin')), /^HTTP\/1.1 403/);
  t.match(await pod.exchange(get('http://user@orders/admin')), /^HTTP\/1.1 400/);
  t.equal(await statusOf(session, '/', { ':method': 'delete' }), 400, 'nor of a method');
  const admin = await pod.connect({ as: 'admin' });
  t.equal(
    (await send(admin, '/a%2Fb')).seen().url,
    '/a%2Fb',
    'unless every route lets the caller in',
  );
});

t.test('gRPC routes authorize by method, and refuse with gRPC statuses', async t => {
  const rpc = method => ({ rpc: { service: 'shop.Orders', method } });
  const failure = { failureInjector: { code: 14, message: 'Out to lunch' } };
  const routes = [
    route('get', rpc('Get'), ANYONE),
    route('delete', rpc('Delete'), only(ADMIN)),
    route('x', rpc('Fail'), ANYONE, [failure]),
  ];
  const pod = await startPod(t, { server: grpcReporter(), policy: { protocol: 'grpc', routes } });
  const session = await pod.connect();
  const codes = [];
  for (const method of ['Get', 'Delete', 'Other', 'Fail'])
    codes.push((await call(session, method)).code);
  t.same(codes, [0, 7, 5, 14]);
  t.equal((await call(await pod.connect({ as: 'admin' }), 'Delete')).code, 0);
  t.not((await call(session, 'Get', { ':method': 'PUT' })).code, 0);
});

t.test('loopback is let in by default, but not by a policy that cannot be used', async t => {
  const pod = await startPod(t, { policy: {}, allowLoopback: undefined });
  const session = await pod.connect({ via: 'plain' });
  t.equal(await statusOf(session), 200);
  const unusable = [
    Buffer.from([0xff, 0xff]),
    {},
    L.server({ authorizations: [...ANYONE, { networks: ANYONE[0].networks }] }),
    L.server({ authorizations: [L.authz({ networks: ['10.0.0.0/33'] })] }),
    L.server({ routes: [route('a', { path: { regex: '(' } }, ANYONE)] }),
    L.server({ routes: [route('a', under('/'), ANYONE, [{}])] }),
  ];
  for (const message of unusable) {
    pod.linkerd.inbound.set(pod.port, message);
    await until(() => pod.state().state === 'rejected', 'the rejection');
    t.equal(await statusOf(session), 403, pod.state().error.message);
    await t.rejects(pod.served.ready(), { stage: 'policy' });
    await pod.setPolicy({});
    t.equal(await statusOf(session), 200);
  }
});

t.test('the last policy stays when the controller is lost', async t => {
  const pod = await startPod(t, { policy: { authorizations: only(WEB) } });
  t.match(pod.linkerd.inbound.requests[0], { port: pod.port, workload: /orders-1/ });
  await pod.linkerd.stop();
  await until(() => pod.state().state === 'stale', 'the loss');
  t.equal(await statusOf(await pod.connect()), 200);
  t.equal(await statusOf(await pod.connect({ as: 'cart' })), 403);
});

t.test('audit mode lets in and logs those whom it would deny, once each', async t => {
  const audit = { ...L.authz(), metadata: L.byDefault('audit') };
  const pod = await startPod(t, { policy: { authorizations: [audit, ...only(WEB)] } });
  const [web, cart] = [await pod.connect(), await pod.connect({ as: 'cart' })];
  for (let i = 0; i < 5; i++)
    t.same([await statusOf(web), await statusOf(cart, `/${i}`)], [200, 200]);
  t.equal(pod.warnings.length, 1);
  t.match(pod.warnings[0], /audit mode.* from "cart\.shop/);
});

t.test('filters edit headers, redirect and fail, but only after authorization', async t => {
  const requestHeaderModifier = {
    add: L.headers({ a: '2' }),
    set: L.headers({ b: 'new', 'l5d-client-id': 'other' }),
    remove: ['C'],
  };
  const redirect = { scheme: { registered: 1 }, path: { prefix: '/new' }, status: 302 };
  const routes = [
    route('edit', under('/edit'), [], [{ requestHeaderModifier }]),
    route('move', under('/old'), [], [{ redirect }]),
    route('fail', under('/fail'), [], [{ failureInjector: { status: 503 } }]),
    route(
      'never',
      under('/never'),
      [],
      [{ failureInjector: { status: 503, ratio: { denominator: 1 } } }],
    ),
  ];
  const pod = await startPod(t, { policy: { routes, authorizations: only(WEB) } });
  const session = await pod.connect();
  const one = await pod.exchange(get('/edit', 'A: 1\r\nB: 1\r\nC: 1\r\n'));
  const two = await send(session, '/edit', { a: '1', b: '1', c: '1' });
  for (const { headers } of [JSON.parse(one.split('\r\n\r\n')[1]), two.seen()]) {
    t.has(headers, { a: '1, 2', b: 'new', 'l5d-client-id': WEB });
    t.notOk('c' in headers);
  }
  t.has((await send(session, '/old/x?y', { ':authority': 'orders' })).headers, {
    ':status': 302,
    location: 'https://orders/new/x?y',
  });
  t.same([await statusOf(session, '/fail'), await statusOf(session, '/never')], [503, 200]);
  t.equal(await statusOf(await pod.connect({ as: 'cart' }), '/old'), 403);
});

t.test('rate limits hold for each identity, for overrides and in total', async t => {
  const clock = new ManualClock();
  const rate = requestsPerSecond => ({ requestsPerSecond });
  const overrides = [{ limit: rate(3), clients: { identities: [{ name: ADMIN }] } }];
  const policy = { authorizations: ANYONE, rateLimit: { identity: rate(2), overrides } };
  const pod = await startPod(t, { clock, policy });
  const passed = async how => {
    const session = await pod.connect(how);
    const statuses = await Promise.all([1, 2, 3, 4, 5].map(() => statusOf(session)));
    return 5 - statuses.filter(status => status === 429).length;
  };
  t.same([await passed(), await passed({ as: 'cart' }), await passed({ as: 'admin' })], [2, 2, 3]);
  t.same(
    [await passed({ via: 'plain' }), await passed({ via: 'tls', as: null })],
    [2, 0],
    'the anonymous share',
  );
  await pod.setPolicy(policy);
  t.equal(await passed(), 0, 'another change does not fill the buckets');
  clock.advance(500);
  t.equal(await passed(), 1);
  await pod.setPolicy({ authorizations: ANYONE, rateLimit: { total: rate(7), identity: rate(0) } });
  t.same([await passed(), await passed({ as: 'cart' })], [5, 2]);
});

t.test('an opaque port authorizes connections, and closes those that are revoked', async t => {
  const pod = await startPod(t, {
    policy: { protocol: 'opaque', authorizations: only(WEB, ADMIN) },
  });
  t.equal(await pod.exchange(get('/'), { as: 'cart' }), '');
  const [web, admin] = [await pod.dial(), await pod.connect({ as: 'admin' })];
  web.write('GET / HTTP/1.1\r\nHost: orders\r\n\r\n');
  t.match(String(await new Promise(resolve => web.once('data', resolve))), /^HTTP\/1.1 200/);
  pod.server.keepAliveTimeout = 0;
  t.equal(await statusOf(admin), 200);
  await pod.setPolicy({ protocol: 'opaque', authorizations: only(ADMIN) });
  await pod.logged(/a connection" from "web\.shop/);
  await received(web);
  t.equal(await statusOf(admin), 200);
});

t.test('an escape cannot borrow an open route on the way to a guarded handler', async t => {
  const open = ['/a-b', '/a_b', '/a.b', '/a~b'];
  const routes = [
    route('rest', under('/'), only(ADMIN)),
    ...open.map(exact => route('open', { path: { exact } }, ANYONE)),
  ];
  const pod = await startPod(t, { policy: { routes } });
  const [web, admin] = [await pod.connect(), await pod.connect({ as: 'admin' })];
  for (const path of open) {
    // Express gives this to its handler for `/:id`, and not to the one for `path`.
    const escaped = `/a%${path.charCodeAt(2).toString(16)}b`;
    t.equal(await statusOf(web, path), 200);
    t.equal(await statusOf(web, escaped), 403, escaped);
    t.match(await pod.exchange(get(escaped)), /^HTTP\/1.1 403/);
    t.equal((await send(admin, escaped)).seen().url, escaped);
  }
  await pod.setPolicy({
    routes: [route('rest', under('/'), ANYONE), route('admin', under('/a-b'), only(ADMIN))],
  });
  t.equal(await statusOf(web, '/a%2Db'), 400);
  t.equal(await statusOf(web, '/%7Eme'), 200, 'an escape that changes no route is let through');
});

t.test("no spelling of a host slips past a route's authorization", async t => {
  const routes = [
    route('all', under('/'), ANYONE),
    { ...route('admin', under('/'), only(ADMIN)), hosts: [{ exact: 'admin' }] },
  ];
  const pod = await startPod(t, { policy: { routes } });
  const cases = {
    200: ['orders', 'orders_1.shop.:80', '[::1]:80', '10.0.0.1'],
    403: ['admin', 'ADMIN.:80', 'admin:'],
    400: ['admin:x', 'admin:80:80', 'me@admin', 'admin/', 'admin,orders', '%61dmin', 'admin#'],
  };
  for (const [status, hosts] of Object.entries(cases)) {
    for (const host of hosts) {
      const answer = await pod.exchange(get('/').replace('orders', host));
      t.equal(answer.split(' ')[1], status, host);
    }
  }
});

t.test("a policy's `server_ips` are the only addresses that may be called", async t => {
  const pod = await startPod(t);
  const listing = async (name, ...serverIps) => {
    pod.linkerd.inbound.set(pod.port, { ...L.server({ name, authorizations: ANYONE }), serverIps });
    await until(() => pod.state().policy.includes(name));
  };
  const ways = [{ via: 'header' }, { via: 'tls' }, { via: 'plain' }];
  await listing('here', L.ip('fd00::1'), L.ip('127.0.0.1'));
  for (const how of ways) t.match(await pod.exchange(get('/'), how), /^HTTP\/1.1 200/);
  const session = await pod.connect();
  t.equal(await statusOf(session), 200);

  await listing('elsewhere', L.ip('10.0.0.1'));
  await until(() => session.destroyed, 'the open connection to close');
  for (const how of ways) t.equal(await pod.exchange(get('/'), how), '');
  await pod.logged(/does not list the address that was called/);

  await listing('unusable', {});
  t.match(pod.state().error.message, 'server_ips[0]');
  t.match(await pod.exchange(get('/')), /^HTTP\/1.1 403/);
});

t.test('a request that `checkContinue` passes on is filtered and counted once', async t => {
  const tag = { requestHeaderModifier: { add: L.headers({ tag: 'a' }) } };
  const routes = [route('all', under('/'), ANYONE, [tag])];
  const policy = { routes, rateLimit: { total: { requestsPerSecond: 2 } } };
  const pod = await startPod(t, { policy, clock: new ManualClock() });
  pod.server.on('checkContinue', (...given) => pod.server.emit('request', ...given));
  const expecting = get('/', 'Expect: 100-continue\r\n');
  t.match(await pod.exchange(expecting), '"tag":"a"');
  t.match(await pod.exchange(expecting), /^HTTP\/1.1 200/);
  t.match(await pod.exchange(expecting), /^HTTP\/1.1 429/);
});
