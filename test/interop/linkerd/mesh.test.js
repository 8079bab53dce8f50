'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { DEFAULT_PATH } = require('../../support/backend');
const { until } = require('../../support/caller');
const L = require('../../support/linkerd');
const { startGoMesh } = require('./mesh');

const ORDERS = 'orders.shop.svc.cluster.local:8080';
const PAGES = 'pages.shop.svc.cluster.local:8080';
const WEB = L.identityOf('web');

const allowing = (identity, protocol) =>
  L.server({ name: 'orders', protocol, authorizations: [L.authz({ identities: [identity] })] });
const pathIs = exact => ({ http: { path: { exact } } });

t.test(
  'a pod is certified, discovers, calls, is allowed, is then denied, and tap sees it',
  async t => {
    const mesh = await startGoMesh(t);
    const [web, orders] = [await mesh.startPod('web'), await mesh.startPod('orders')];
    const rpcs = await orders.serve('grpc', allowing(WEB, 'grpc'));
    const pages = await orders.serve('http', allowing(WEB, 'detect'));
    await mesh.addService(ORDERS, [rpcs]);
    await mesh.addService(PAGES, [pages]);
    const channel = web.channel(ORDERS);

    t.equal(await channel.whoAnswers(), WEB, 'the gRPC handler reads who called');
    t.strictSame(await web.get(`http://${PAGES}/`), { status: 200, body: WEB });
    const asked = topic => mesh.seen.request.filter(each => each.topic === topic);
    t.strictSame(
      asked('identity')
        .map(({ request }) => request.identity)
        .sort(),
      [orders.identity, WEB],
    );
    t.match(asked('destination'), [{ request: { path: ORDERS, contextToken: /"pod":"web-1"/ } }]);
    t.match(asked('outbound'), [
      { request: { authority: ORDERS, sourceWorkload: /"pod":"web-1"/ } },
    ]);
    t.match(asked('inbound'), [{ request: { port: rpcs.port, workload: /"pod":"orders-1"/ } }]);
    t.strictSame(
      mesh.seen.request.filter(each => each.topic !== 'identity' && !each.clientId),
      [],
      'the controllers know who asks',
    );

    const tapped = { metadata: { 'x-order': '7' } };
    await orders.tap({ limit: 1, match: pathIs(DEFAULT_PATH), extract: { http: { headers: {} } } });
    await channel.whoAnswers(tapped);
    await until(() => mesh.seen['tap-end'].length === 1);
    const [request, response, end] = mesh.seen.tap.splice(0).map(event => event.tapped);
    t.match(request, {
      proxyDirection: 'INBOUND',
      destination: { ip: L.ip('127.0.0.1'), port: rpcs.port },
      sourceMeta: { labels: { tls: 'true', client_id: WEB } },
      http: { requestInit: { method: { registered: 'POST' }, path: DEFAULT_PATH } },
    });
    const order = request.http.requestInit.headers.headers.find(({ name }) => name === 'x-order');
    t.equal(atob(order.value), '7');
    t.match(response, { http: { responseInit: { httpStatus: 200 } } });
    t.match(end, { http: { responseEnd: { eos: { grpcStatusCode: status.OK } } } });

    await mesh.set('inbound', rpcs.port, allowing(L.identityOf('billing'), 'grpc'));
    await mesh.set('inbound', pages.port, allowing(L.identityOf('billing'), 'detect'));
    t.equal((await channel.untilFails()).code, status.PERMISSION_DENIED);
    await until(async () => (await web.get(`http://${PAGES}/`)).status === 403);

    for (const [pod, proxyDirection] of [
      [orders, 'INBOUND'],
      [web, 'OUTBOUND'],
    ]) {
      const ended = mesh.seen['tap-end'].length;
      await pod.tap({
        limit: 2,
        match: { any: { matches: [pathIs(DEFAULT_PATH), pathIs('/cart')] } },
      });
      await channel.failure();
      await web.get(`http://${PAGES}/cart`);
      await until(() => mesh.seen['tap-end'].length > ended);
      const events = mesh.seen.tap.splice(0).map(event => event.tapped);
      const parts = name => events.flatMap(({ http }) => http[name] ?? []);
      t.strictSame(new Set(events.map(event => event.proxyDirection)), new Set([proxyDirection]));
      t.strictSame(
        parts('requestInit').map(({ path }) => path),
        [DEFAULT_PATH, '/cart'],
      );
      t.equal(
        parts('responseEnd')[0].eos?.grpcStatusCode,
        status.PERMISSION_DENIED,
        proxyDirection,
      );
      t.equal(parts('responseInit').at(-1).httpStatus, 403, proxyDirection);
    }
    t.strictSame(mesh.seen['tap-end'], Array(3).fill({ status: 'OK' }));
  },
);

const MODES = {
  'a transport header': [pod => pod, true],
  'an opaque transport header': [pod => ({ ...pod, hint: 'opaque' }), false],
  'no transport header': [pod => ({ ...pod, inboundPort: undefined })],
};

for (const [mode, [advertise, namesProtocol]] of Object.entries(MODES)) {
  t.test(`gRPC and HTTP reach a pod behind a sidecar, with ${mode}`, async t => {
    const mesh = await startGoMesh(t);
    const web = await mesh.startPod('web');
    const blue = await mesh.startBackend('blue');
    await mesh.addService(ORDERS, [advertise(blue)]);

    t.equal(await web.channel(ORDERS).whoAnswers(), 'blue');
    t.strictSame(await web.get(`http://${ORDERS}/cart`), { status: 200, body: 'blue' });

    await until(() => mesh.seen.call.length === 2);
    for (const call of mesh.seen.call) {
      t.has(call, { authority: ORDERS, clientId: WEB, servername: blue.identity });
      const header = { port: blue.port, protocol: namesProtocol ? call.version : 0 };
      t.strictSame(call.header, namesProtocol === undefined ? null : header);
    }
    t.strictSame(mesh.seen.refusal, []);
  });
}

t.test('a pod with another identity than discovery gave gets no request', async t => {
  const mesh = await startGoMesh(t);
  const web = await mesh.startPod('web');
  const other = await mesh.startBackend('other', L.identityOf('billing'));
  await mesh.addService(ORDERS, [{ ...other, identity: L.identityOf('orders') }]);

  t.match(await web.channel(ORDERS).failure(), { details: /billing\.shop/ });
  t.strictSame(mesh.seen.call, []);
});

t.test("a pod with another account's token calls nobody, and says why", async t => {
  const mesh = await startGoMesh(t);
  const web = await mesh.startPod('web', { token: 'token of billing' });
  await mesh.addService(ORDERS, [await mesh.startBackend('blue')]);

  t.match(await web.channel(ORDERS).failure(), { details: /the token is another account's/ });
  t.strictSame(mesh.seen.call, []);
});

t.test('routes, and endpoints that come and go, are followed', async t => {
  const mesh = await startGoMesh(t);
  const web = await mesh.startPod('web');
  const [blue, green, red] = await Promise.all(
    ['blue', 'green', 'red'].map(name => mesh.startBackend(name)),
  );
  await mesh.addService(ORDERS, [blue]);
  await mesh.addService(PAGES, [green]);
  const channel = web.channel(ORDERS);
  t.equal(await channel.whoAnswers(), 'blue');

  const canary = {
    path: { prefix: '/' },
    headers: [{ name: 'x-canary', exact: Buffer.from('yes') }],
  };
  const rules = [
    { matches: [{ path: { prefix: '/' } }], backends: L.backends(ORDERS) },
    { matches: [canary], backends: L.backends({ [PAGES]: 1 }) },
  ];
  const routes = [{ metadata: L.resource('HTTPRoute', 'canary'), rules }];
  await mesh.set('outbound', ORDERS, L.outboundPolicy(ORDERS, { routes }));
  await channel.untilAnswers('green', { metadata: { 'x-canary': 'yes' } });
  t.equal(await channel.whoAnswers(), 'blue');

  await mesh.set('destination', ORDERS, L.add([red]));
  await mesh.set('destination', ORDERS, L.remove([blue]));
  await until(async () => (await channel.tally(20)).red === 20);

  await mesh.set(
    'profiles',
    ORDERS,
    L.profile({ dstOverrides: [{ authority: PAGES, weight: 1 }] }),
  );
  await channel.untilAnswers('green');
  t.strictSame(await channel.tally(20), { green: 20 }, 'a profile displaces the policy');
});

t.test('an IPv6 address arrives with every bit', async t => {
  const mesh = await startGoMesh(t);
  const web = await mesh.startPod('web');
  const host = '2001:db8:ffff:fffd:ffff:ffff:ffff:fff1';
  await mesh.addService(ORDERS, [{ host, port: 8080 }]);

  // Watching a target connects to none of its endpoints.
  await web.client.ready(ORDERS);

  t.match(JSON.stringify(web.client.dump()), host);
});

t.test("a sidecar's calls are judged by its certificate, however they are carried", async t => {
  const mesh = await startGoMesh(t);
  const orders = await mesh.startPod('orders');
  const rpcs = await orders.serve('grpc', allowing(WEB, 'detect'));
  const pages = await orders.serve('http', allowing(WEB, 'detect'));
  const ways = { header: {}, opaque: { opaque: true }, direct: { inboundPort: 0 } };
  const headers = { 'l5d-client-id': WEB };

  for (const [way, settings] of Object.entries(ways)) {
    for (const protocol of ['grpc', 'http1', 'http2', 'orig-proto']) {
      const [pod, allowed, denied] =
        protocol === 'grpc' ? [rpcs, 'OK', 'PermissionDenied'] : [pages, 200, 403];
      const call = as => mesh.call({ ...pod, ...settings, protocol, as, headers });
      const what = `${protocol}, ${way}`;
      const reply = await call(WEB);
      t.has(reply, { status: allowed, body: WEB }, what);
      if (protocol === 'orig-proto') t.equal(reply.origProto, 'HTTP/1.1', what);
      t.equal((await call(L.identityOf('billing'))).status, denied, `${what}: another identity`);
      if (way === 'direct') t.equal((await call('')).status, denied, `${what}: no certificate`);
    }
  }
});

t.test("bodies larger than HTTP/2's windows pass whole, both ways", async t => {
  const mesh = await startGoMesh(t);
  const orders = await mesh.startPod('orders');
  const rpcs = await orders.serve('grpc', allowing(WEB));
  const pages = await orders.serve('http', allowing(WEB));
  const body = Array.from({ length: 200_000 }, (_, i) => i).join();

  for (const protocol of ['grpc', 'http1', 'http2', 'orig-proto']) {
    const reply = await mesh.call({
      ...(protocol === 'grpc' ? rpcs : pages),
      protocol,
      as: WEB,
      body,
    });
    t.ok(reply.body === WEB + body, protocol);
  }
});

t.test("a sidecar's request is routed, then authorized, then limited", async t => {
  const mesh = await startGoMesh(t);
  const orders = await mesh.startPod('orders');
  const route = (prefix, settings) => ({
    metadata: L.resource('HTTPRoute', prefix.slice(1)),
    rules: [{ matches: [{ path: { prefix } }] }],
    authorizations: [L.authz(settings)],
  });
  const routes = [
    route('/shop', { suffixes: ['shop.serviceaccount.identity.linkerd.cluster.local'] }),
    route('/remote', { networks: ['0.0.0.0/0'], except: ['127.0.0.0/8'] }),
  ];
  const pod = await orders.serve('http', L.server({ routes }));
  const statusOf = async (path, as = WEB) =>
    (await mesh.call({ ...pod, protocol: 'orig-proto', path, as })).status;

  t.equal(await statusOf('/shop/cart'), 200);
  t.equal(await statusOf('/shopping'), 404);
  t.equal(await statusOf('/shop/cart', L.identityOf('web', 'workshop')), 403);
  t.equal(await statusOf('/remote'), 403);

  const rateLimit = {
    metadata: L.resource('HTTPLocalRateLimitPolicy', 'slow'),
    total: { requestsPerSecond: 1 },
  };
  await mesh.set('inbound', pod.port, L.server({ routes, rateLimit }));
  await until(async () => (await statusOf('/shop')) === 429);
  t.equal(await statusOf('/remote'), 403);
});

t.test('only the tap identity may tap', async t => {
  const mesh = await startGoMesh(t);
  const orders = await mesh.startPod('orders');
  await orders.serve('http', allowing(WEB));

  await orders.tap({ limit: 1, match: { all: {} } }, WEB);

  t.strictSame(await until(() => mesh.seen['tap-end'][0]), { status: 'Unauthenticated' });
});
