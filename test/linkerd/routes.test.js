'use strict';

const { once } = require('node:events');
const net = require('node:net');
const { pipeline } = require('node:stream');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { until } = require('../support/caller');
const L = require('../support/linkerd');
const { ORDERS, pathOf, route, rule, startRouting } = require('../support/linkerd-routing');

const when = (to, ...matches) => rule(to, { matches });
const header = (name, value) => ({ name, exact: Buffer.from(value) });
const only = (...rules) => ({ policy: { routes: [route(rules)] } });
const GET = { registered: 0 };

t.test('the best match wins, wherever it is listed', async t => {
  const api = { prefix: '/api' };
  const { who } = await startRouting(
    t,
    ['any', 'api', 'get', 'query', 'header', 'deep', 'regex', 'late'],
    only(
      rule('any'),
      when('api', { path: { prefix: '/api/' } }),
      when('get', { path: api, method: GET }),
      when('query', { path: api, queryParams: [{ name: 'q', exact: 'a b' }] }),
      when('header', { path: api, headers: [header('X-Canary', 'yes')] }),
      when('deep', { path: { prefix: '/api/deep' } }),
      when('regex', { path: { regex: '/api(/deep/\\d+)?' } }),
      when('late', { path: api }, { path: { exact: '/api/deep/1' } }),
    ),
  );
  const headers = { 'x-canary': 'yes' };
  t.equal(await who('/apis'), 'any', 'a prefix is whole segments');
  t.equal(await who('/api/x', { method: 'POST' }), 'api', 'a tie goes to the earliest');
  t.equal(await who('/api/x'), 'get');
  t.equal(await who('/api/x?q=1&q=a%20b'), 'query', 'any value of a parameter, decoded');
  t.equal(await who('/api/x?q=a+b', { headers }), 'header');
  t.equal(await who('/api/deep/x', { headers }), 'deep', 'the path counts before headers');
  t.equal(await who('/api/deep/1'), 'regex', 'a regex ties with an exact path');
  t.equal(await who('/api/deep/1x'), 'deep', 'a regex matches whole paths');
  t.equal(await who('/api', { headers }), 'header', 'a prefix that is the whole path ties too');
});

t.test('an exact host outranks a suffix, which outranks any path', async t => {
  const suffix = { suffix: { reverseLabels: ['local', 'cluster'] } };
  const routes = [
    route([when('path', { path: { exact: '/a' } })]),
    route([rule('other')], [{ exact: 'example.test' }]),
    route([rule('suffix')], [suffix]),
    route(
      [when('exact', { path: { prefix: '/b' } })],
      [{ exact: 'ORDERS.shop.svc.cluster.local' }],
    ),
  ];
  const names = ['path', 'other', 'suffix', 'exact'];
  const { who, grpc } = await startRouting(t, names, { policy: { routes } });
  t.equal(await who('/a'), 'suffix');
  t.equal(await who('/b'), 'exact');
  t.equal(await grpc.whoAnswers({ path: '/b/Get' }), 'exact');
  t.equal(await grpc.whoAnswers({ path: '/c/Get' }), 'suffix');
});

t.test('gRPC routes rank by service, method and headers, and no route is NOT_FOUND', async t => {
  const rules = [
    when('method', { rpc: { method: 'Get' } }),
    when('service', { rpc: { service: 'shop.Orders' } }),
    when('header', { rpc: { service: 'shop.Orders' }, headers: [{ name: 'v', regex: '2.*' }] }),
    when('both', { rpc: { service: 'shop.Orders', method: 'List' } }),
  ];
  const policy = { grpcRoutes: [route(rules)] };
  const { grpc, send } = await startRouting(t, ['method', 'service', 'header', 'both'], { policy });
  const metadata = { v: '2.1' };
  t.equal(await grpc.whoAnswers({ path: '/shop.OrdersOld/Get' }), 'method');
  t.equal(await grpc.whoAnswers({ path: '/shop.Orders/Get' }), 'service');
  t.equal(await grpc.whoAnswers({ path: '/shop.Orders/ListAll', metadata }), 'header');
  t.equal(await grpc.whoAnswers({ path: '/shop.Orders/List', metadata }), 'both');
  const failure = await grpc.failure({ path: '/shop.Carts/List' });
  t.match(failure, { code: status.NOT_FOUND, details: /No route.*shop.Carts\/List/ });
  await t.rejects(send('/shop.Orders/Get'), { code: 'NO_ROUTE' }, 'gRPC routes take only POST');
});

t.test('each adapter follows the routes of its own HTTP version', async t => {
  const http1 = { routes: [route([when('one', { path: { prefix: '/a' } })])] };
  const http2 = { routes: [route([rule('two')])] };
  const policy = { protocol: { detect: { http1, http2 } } };
  const { who, grpc } = await startRouting(t, ['one', 'two'], { policy });
  t.equal(await who('/a/b'), 'one');
  await t.rejects(who('/b'), { code: 'NO_ROUTE' });
  t.equal(await grpc.whoAnswers({ path: '/a/b' }), 'two');
});

t.test("headers are edited in Linkerd's order, by the route and its backend", async t => {
  const backend = {
    ...L.balanced(pathOf('blue')),
    filters: [
      { requestHeaderModifier: { set: L.headers({ level: 'backend' }) } },
      { responseHeaderModifier: { set: L.headers({ level: 'backend' }), remove: ['secret'] } },
    ],
  };
  const requestHeaderModifier = {
    add: L.headers({ tag: '%REQ(x)%', gone: '1', level: 'added' }),
    set: L.headers({ level: 'route' }),
    remove: ['Gone'],
  };
  const filters = [
    { requestHeaderModifier },
    { responseHeaderModifier: { set: L.headers({ level: 'route' }) } },
  ];
  const rules = only(rule({ firstAvailable: { backends: [backend] } }, { filters }));
  const { send, grpc, backends } = await startRouting(t, ['blue'], rules);
  await grpc.whoAnswers({ metadata: { tag: 'mine', gone: 'mine' } });
  backends.blue.handler = (_, response) => response.setHeader('secret', '1').end();
  const response = await send('/', { headers: { tag: 'mine', gone: 'mine' } });
  t.equal(backends.blue.calls.length, 2);
  for (const { headers } of backends.blue.calls) {
    t.match(headers.tag, /^mine, ?%REQ\(x\)%$/);
    t.strictSame([headers.level, headers.gone], ['backend', undefined]);
  }
  t.strictSame([response.headers.level, response.headers.secret], ['route', undefined]);
});

t.test('a redirect is answered here, unless it leads back to the same place', async t => {
  const moves = (path, redirect) => rule('blue', { matches: [{ path }], filters: [{ redirect }] });
  const { send } = await startRouting(
    t,
    ['blue'],
    only(
      moves({ prefix: '/old' }, { path: { prefix: '/new' }, status: 302 }),
      moves({ prefix: '/root' }, { path: { prefix: '/' }, host: 'example.test' }),
      moves({ exact: '/tls' }, { scheme: { registered: 1 }, port: 443, path: { full: '/in' } }),
      moves({ exact: '/same' }, { scheme: { registered: 0 } }),
      moves({ exact: '/bad' }, { path: { prefix: '/new' } }),
    ),
  );
  const moved = async path => send(path).then(({ status, headers }) => [status, headers.location]);
  t.strictSame(await moved('/old/1?a=b'), [302, `http://${ORDERS}/new/1?a=b`]);
  t.strictSame(await moved('/old'), [302, `http://${ORDERS}/new`]);
  t.strictSame(await moved('/root/1'), [301, 'http://example.test:8080/1']);
  t.strictSame(await moved('/tls?a=b'), [301, 'https://orders.shop.svc.cluster.local/in']);
  t.match(await send('/same'), { status: 200, text: 'blue' });
  await t.rejects(send('/bad'), { code: 'UNSUPPORTED_ACTION', message: /match by prefix/ });
});

t.test('failures are injected at their ratio, and explained', async t => {
  const fails = (rpc, ratio) =>
    rule('blue', {
      matches: [{ rpc }],
      filters: [{ failureInjector: { code: status.ABORTED, message: 'on purpose', ratio } }],
    });
  const rules = [
    fails({ method: 'All' }),
    fails({ method: 'None' }, { denominator: 1 }),
    fails({ method: 'Half' }, { numerator: 1, denominator: 2 }),
  ];
  const policy = { grpcRoutes: [route(rules)] };
  const { grpc, client } = await startRouting(t, ['blue'], { policy });
  t.match(await grpc.failure({ path: '/a/All' }), { code: status.ABORTED, details: 'on purpose' });
  t.strictSame(await grpc.tally(20, { path: '/a/None' }), { blue: 20 });
  t.strictSame(Object.keys(await grpc.tally(60, { path: '/a/Half' })).sort(), ['ABORTED', 'blue']);
  t.match(JSON.stringify(await client.explain(ORDERS, { path: '/a/Half' })), 'refuses 50%');
});

t.test('an invalid backend keeps its weight and answers 500', async t => {
  const failureInjector = { status: 500, message: 'Service not found' };
  const backends = [
    { weight: 1, backend: L.balanced(pathOf('blue')) },
    { weight: 0, backend: L.balanced(pathOf('green')) },
    { weight: 1, backend: { backend: {}, filters: [{ failureInjector }] } },
  ];
  const rules = only(rule({ randomAvailable: { backends } }));
  const { send, grpc } = await startRouting(t, ['blue', 'green'], rules);
  const seen = new Set();
  for (let i = 0; i < 40; i++)
    await send().then(({ status, text }) => seen.add(`${status} ${text}`));
  t.strictSame([...seen].sort(), ['200 blue', '500 Service not found']);
  t.strictSame(Object.keys(await grpc.tally(40)).sort(), ['FAILED_PRECONDITION', 'blue']);
});

t.test('a backend with no endpoints gives way to the others', async t => {
  const [blue, green] = ['blue', 'green'].map(pathOf);
  const first = { firstAvailable: { backends: [blue, green].map(path => L.balanced(path)) } };
  const rules = only(
    when(first, { path: { prefix: '/first' } }),
    rule(L.backends({ [blue]: 1, [green]: 1 })),
  );
  const { linkerd, backends, who, grpc } = await startRouting(t, ['blue', 'green'], rules);
  const path = '/first/Get';
  t.strictSame(await grpc.tally(20, { path }), { blue: 20 });
  t.strictSame(Object.keys(await grpc.tally(40)).sort(), ['blue', 'green']);
  linkerd.setEndpoints(blue, []);
  await grpc.untilAnswers('green', { path });
  t.strictSame(await grpc.tally(20), { green: 20 });
  t.equal(await who(path), 'green');
  linkerd.setEndpoints(blue, [backends.blue]);
  await until(async () => (await who(path)) === 'blue');
});

t.test('so does one whose endpoints are all unreachable, until one is back', async t => {
  const [blue, green] = ['blue', 'green'].map(pathOf);
  const first = { firstAvailable: { backends: [blue, green].map(path => L.balanced(path)) } };
  const { linkerd, backends, who, grpc } = await startRouting(
    t,
    ['blue', 'green'],
    only(rule(first)),
  );
  const door = net.createServer(socket => {
    pipeline(socket, net.connect(backends.blue.port, '127.0.0.1'), socket, () => {});
  });
  await once(door.listen(0, '127.0.0.1'), 'listening');
  const { port } = door.address();
  door.close();
  t.teardown(() => void door.close());
  linkerd.setEndpoints(blue, [{ ...backends.blue.endpoint, addr: L.tcpAddress({ port }) }]);
  // A request that is already waiting for its backend stays with it.
  const bothReach = name => async () => {
    const answers = [
      who('/', { signal: AbortSignal.timeout(200) }),
      grpc.whoAnswers({ timeoutMs: 200 }),
    ];
    return (await Promise.allSettled(answers)).every(({ value }) => value === name);
  };
  await t.resolves(until(bothReach('green')));
  door.listen(port, '127.0.0.1');
  await t.resolves(until(bothReach('blue')));
});

t.test('an opaque policy forwards everything to its backend, or forbids it', async t => {
  const { backends, setPolicy, who, send, grpc } = await startRouting(t, ['blue']);
  const backend = { backend: { forward: backends.blue.endpoint } };
  const opaque = filters => ({
    protocol: {
      opaque: {
        routes: [{ rules: [rule({ firstAvailable: { backends: [backend] } }, { filters })] }],
      },
    },
  });
  setPolicy(opaque([]));
  t.equal(await who('/any'), 'blue');
  t.equal(await grpc.whoAnswers(), 'blue');
  setPolicy(opaque([{ forbidden: {} }]));
  t.equal((await grpc.untilFails()).code, status.PERMISSION_DENIED);
  await until(async () => (await send()).status === 403);
});

t.test('a profile with a split displaces the policy for as long as it has one', async t => {
  const dstOverrides = [
    { authority: 'green.shop.svc.cluster.local.:8080', weight: 10 },
    { authority: pathOf('red'), weight: 0 },
  ];
  const given = { ...only(rule('blue')), profile: { dstOverrides } };
  const { linkerd, setProfile, who, grpc } = await startRouting(t, ['blue', 'green', 'red'], given);
  t.strictSame(await grpc.tally(20), { green: 20 });
  t.equal(await who(), 'green');
  t.equal(linkerd.destination.count(pathOf('red')), 0);
  setProfile({});
  await grpc.untilAnswers('blue');
});

t.test('a bad policy is refused by its field, and the last good one serves', async t => {
  const { setPolicy, who, warnings } = await startRouting(t, ['blue', 'red'], only(rule('blue')));
  await who();
  const edits = requestHeaderModifier => ({ filters: [{ requestHeaderModifier }] });
  const cases = [
    [{ matches: [{ headers: [header('a b', '')] }] }, 'matches[0].headers[0].name'],
    [edits({ set: L.headers({ a: '1\r\nb: 2' }) }), 'set.headers[0].value has a line break'],
    [{ filters: [{ redirect: { host: 'a\r\nb' } }] }, 'filters[0].redirect.host'],
    [
      { filters: [{ failureInjector: { status: 500, ratio: {} } }] },
      'failure_injector.ratio is 0/0',
    ],
    [{ timeouts: { idle: { seconds: -1 } } }, 'rules[0].timeouts.idle is negative'],
    [{ retry: { maxRetries: 1 } }, 'routes[0].rules[0].retry.conditions is required'],
    [
      {
        matches: Array(400).fill({}),
        backends: { firstAvailable: { backends: Array(400).fill({ backend: {} }) } },
      },
      'routes have over the limit of 100000 pairs',
    ],
    [{ backends: undefined }, 'rules[0].backends is required'],
  ];
  for (const [fields, problem] of cases) {
    setPolicy({ routes: [route([rule('red', fields)])] });
    await until(() => warnings.some(warning => warning.includes(problem)), problem);
    t.equal(await who(), 'blue', problem);
  }
});

t.test("a gRPC call gets a sidecar's status from an HTTPRoute's failure or redirect", async t => {
  const answers = (prefix, filter) =>
    rule('blue', { matches: [{ path: { prefix } }], filters: [filter] });
  const rules = only(
    answers('/fail', { failureInjector: { status: 503, message: 'on purpose' } }),
    answers('/moved', { redirect: { host: 'example.test' } }),
  );
  const { grpc } = await startRouting(t, ['blue'], rules);
  t.match(await grpc.failure({ path: '/fail/Get' }), {
    code: status.FAILED_PRECONDITION,
    details: 'on purpose',
  });
  t.equal((await grpc.failure({ path: '/moved/Get' })).code, status.NOT_FOUND);
});
