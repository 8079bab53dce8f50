'use strict';

// Under a sidecar's configuration, a host and port reach the Listener that they would be redirected to.

const { once } = require('node:events');
const http = require('node:http');
const tls = require('node:tls');
const t = require('tap');
const { ListenerType, XdsClient, connect, register } = require('xds-mesh');
const { MeshAgent, MeshDispatcher, createProxyHandler } = require('xds-mesh/http');
const { ControlPlane, ManualClock, listener, routes, withTtl } = require('xds-mesh/testing');
const { ca, startTlsServer, upstreamTls } = require('../security/support');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { inline, staticCluster } = require('../support/envoy');
const { startHttpBackend } = require('../support/http');
const outbound = require('../support/outbound');
const { named, networkRbac, tcpProxy, tlsInspector } = require('../support/sidecar');

const { blackHole, exchange, httpListener, originalDstCluster, outboundListener } = outbound;
const { startTcpBackend, stubDns, tcpChain, tcpListener, virtualOutbound } = outbound;

async function start(t, { records = {}, apiType, ...options } = {}) {
  const asked = stubDns(t, records);
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const warnings = [];
  const logger = { warn: message => warnings.push(message) };
  const bootstrap = controlPlane.envoyBootstrap({ apiType });
  const client = new XdsClient({ bootstrap, logger, ...options });
  t.teardown(() => client.close());
  const dispatcher = new MeshDispatcher({ client, maxHosts: 20 });
  t.teardown(() => dispatcher.destroy());
  const get = url =>
    fetch(url, { dispatcher }).then(
      async response => (await response.json()).backend,
      ({ cause }) => `${cause.code}: ${cause.message}`,
    );
  const say = (target, text) =>
    exchange(connect(target, { client }), text).catch(
      ({ cause }) => `${cause.code}: ${cause.message}`,
    );
  await controlPlane.push(originalDstCluster('passthrough'), blackHole());
  return { controlPlane, client, asked, warnings, get, say };
}

const backends = (t, start, ...names) =>
  Promise.all(names.map(async name => staticCluster(name, [(await start(t, name)).address])));

for (const apiType of ['GRPC', 'DELTA_GRPC']) {
  t.test(
    `an address's own Listener beats its port's, which beats the catch-all (${apiType})`,
    async t => {
      const { controlPlane, say, warnings } = await start(t, {
        apiType,
        records: { redis: '10.96.0.70', other: '10.96.0.71' },
      });
      await controlPlane.push(
        await backends(t, startTcpBackend, 'own', 'port', 'rest'),
        virtualOutbound('rest'),
        tcpListener('10.96.0.70', 6379, 'own'),
        tcpListener('0.0.0.0', 6379, 'port'),
      );
      t.equal(await say('10.96.0.70:6379'), 'own:hi');
      t.equal(await say('redis:6379'), 'own:hi', 'a name is looked up');
      t.equal(await say('REDIS.:6379'), 'own:hi');
      t.equal(await say('[::ffff:10.96.0.70]:6379'), 'own:hi');
      t.equal(await say('other:6379'), 'port:hi');
      t.equal(await say('redis:6380'), 'rest:hi');
      t.match(await say('typo:6379'), /^DNS_FAILED: .*"typo"/);
      t.same(warnings, []);
    },
  );
}

t.test("a name that the routes' domains know needs no DNS, whatever calls it", async t => {
  const { controlPlane, client, get, say, asked } = await start(t);
  const [cart, legacy] = await Promise.all(
    ['cart', 'legacy'].map(name => startHttpBackend(t, name)),
  );
  const orders = await startBackend(t, 'orders');
  await controlPlane.push(
    staticCluster('cart', [cart.address]),
    staticCluster('legacy', [legacy.address]),
    staticCluster('orders', [orders.address]),
    virtualOutbound('blackhole'),
    httpListener('0.0.0.0', 80, { cart: ['cart', '*.cart.shop', '10.96.0.30'] }),
    httpListener('10.96.0.60', 80, { legacy: ['legacy:80', 'legacy'] }),
    httpListener('0.0.0.0', 7070, { orders: ['orders'] }),
  );
  t.equal(await get('http://cart/'), 'cart');
  t.equal(await get('http://v1.cart.shop/'), 'cart');
  t.equal(await get('http://10.96.0.30/'), 'cart');
  t.equal(
    await get('http://legacy/'),
    'legacy',
    "an address's own Listener is found by its domain",
  );

  register({ client });
  t.equal(await createCaller(t, 'xds:///orders:7070').whoAnswers(), 'orders');
  const agent = new MeshAgent({ client });
  t.teardown(() => agent.destroy());
  const [response] = await once(http.get('http://cart/', { agent }), 'response');
  t.equal(response.resume().headers['x-backend'], 'cart');
  const request = 'GET / HTTP/1.1\r\nhost: cart\r\nconnection: close\r\n\r\n';
  t.match(await say('cart:80', request), /^HTTP\/1.1 200 .*"backend":"cart"/s);

  t.equal((await client.ready('orders:7070')).listener.name, '0.0.0.0_7070');
  t.match(JSON.stringify(await client.explain('orders:7070')), 'Listener \\"0.0.0.0_7070');
  t.match(
    client.dump().targets.find(({ name }) => name === 'cart'),
    { listener: '0.0.0.0_80' },
  );
  t.same(asked, []);
});

t.test('each destination of an ORIGINAL_DST cluster reaches its own address', async t => {
  const { controlPlane, client, get, say } = await start(t, { records: { outside: '127.0.0.1' } });
  const [a, b] = await Promise.all(['a', 'b'].map(name => startHttpBackend(t, name)));
  const [c, d] = await Promise.all(['c', 'd'].map(name => startTcpBackend(t, name)));
  const grpc = await startBackend(t, 'grpc');
  await controlPlane.push(virtualOutbound(), httpListener('0.0.0.0', a.port, {}));
  for (let round = 0; round < 2; round++) {
    const urls = [a.address, b.address, `outside:${a.port}`, `outside:${b.port}`];
    t.same(await Promise.all(urls.map(host => get(`http://${host}/`))), ['a', 'b', 'a', 'b']);
    t.same(await Promise.all([say(c.address), say(`outside:${d.port}`)]), ['c:hi', 'd:hi']);
  }
  t.notMatch(Object.keys(b.requests[0].headers).join(), /x-envoy/, 'a TCP proxy adds no header');
  register({ client });
  t.equal(await createCaller(t, `xds:///${grpc.address}`).whoAnswers(), 'grpc');
});

t.test("an ORIGINAL_DST cluster's TLS is used, as for a headless Service", async t => {
  const { controlPlane, client } = await start(t);
  const pod = await startTlsServer(t, { uri: ['spiffe://shop/pod'] });
  await controlPlane.push(
    originalDstCluster('headless', { transport_socket: upstreamTls() }),
    virtualOutbound('blackhole'),
    tcpListener('127.0.0.1', pod.port, 'headless'),
  );
  const socket = connect(`127.0.0.1:${pod.port}`, { client });
  socket.write('GET / HTTP/1.1\r\nhost: pod\r\nconnection: close\r\n\r\n');
  t.match((await socket.toArray()).join(''), /^HTTP\/1.1 200/);
});

t.test(
  'an original destination that refused a request is tried by the next, and is not probed',
  async t => {
    const { controlPlane, get } = await start(t, { clock: new ManualClock() });
    const outside = await startHttpBackend(t, 'outside');
    await controlPlane.push(virtualOutbound());
    await new Promise(resolve => outside.server.close(resolve));
    t.match(await get(`http://${outside.address}/`), /^ENDPOINTS_UNREACHABLE: .*ECONNREFUSED/);
    await once(outside.server.listen(outside.port, '127.0.0.1'), 'listening');
    t.equal(await get(`http://${outside.address}/`), 'outside');
    t.equal(outside.connections, 1);
  },
);

t.test('the blackhole chain lets nothing out', async t => {
  const { controlPlane, get, say } = await start(t);
  const outside = await startHttpBackend(t, 'outside');
  await controlPlane.push(virtualOutbound('blackhole'));
  t.match(await get(`http://${outside.address}/`), /^NO_ENDPOINTS: .*"blackhole"/);
  t.match(await say(outside.address), /^NO_ENDPOINTS: .*"blackhole"/);
  t.equal(outside.connections, 0);
});

t.test('the first bytes choose between an HTTP chain and a TCP one', async t => {
  const { controlPlane, client, say } = await start(t);
  await controlPlane.push(
    await backends(t, startHttpBackend, 'web'),
    await backends(t, startTcpBackend, 'raw'),
    httpListener('0.0.0.0', 3000, { web: ['unnamed'] }, { otherwise: 'raw' }),
  );
  t.equal(await say('unnamed:3000', '*1\r\n$4\r\nPING\r\n'), 'raw:*1\r\n$4\r\nPING\r\n');
  t.equal(await say('unnamed:3000', 'GET'), 'raw:GET', 'a connection that ends early is not HTTP');
  t.equal(await say('unnamed:3000', ''), 'raw:');
  const socket = connect('unnamed:3000', { client });
  for (const byte of 'GET / HTTP/1.1\r\nhost: unnamed\r\nconnection: close\r\n\r\n') {
    await new Promise(resolve => socket.write(byte, resolve));
  }
  t.match((await socket.toArray()).join(''), /"backend":"web"/);
  t.match(
    await say('unnamed:3000', `GET /${'a'.repeat(70_000)}`),
    /^REQUEST_INVALID: .*request line/,
  );
});

t.test('a server that speaks first is reached once the inspectors give up', async t => {
  const clock = new ManualClock();
  const { controlPlane, client } = await start(t, { clock });
  const patient = { otherwise: 'raw', listener_filters_timeout: '1s' };
  await controlPlane.push(
    await backends(t, startTcpBackend, 'raw'),
    httpListener('0.0.0.0', 3306, {}, { ...patient, continue_on_listener_filters_timeout: true }),
    httpListener('0.0.0.0', 3307, {}, patient),
  );
  const [goesOn, fails] = [3306, 3307].map(port => connect(`10.0.0.1:${port}`, { client }));
  t.teardown(() => goesOn.destroy());
  await Promise.all([once(goesOn, 'connect'), once(fails, 'connect')]);
  const outcomes = Promise.all([once(goesOn, 'data'), once(fails, 'error')]);
  clock.advance(1000);
  const [[greeting], [error]] = await outcomes;
  t.equal(String(greeting), 'raw:');
  t.match(error.cause.message, 'listener_filters_timeout');
});

t.test(
  "the application's own TLS is routed by its server name, and passes through whole",
  async t => {
    const { controlPlane, client } = await start(t);
    const payments = await startTlsServer(t, { dns: ['payments.example'] });
    await controlPlane.push(
      staticCluster('payments', [`127.0.0.1:${payments.port}`]),
      outboundListener('0.0.0.0', 443, {
        listener_filters: [tlsInspector()],
        filter_chains: [tcpChain('payments', { server_names: ['payments.example'] })],
        default_filter_chain: tcpChain('blackhole'),
      }),
    );
    const secure = servername => {
      const socket = tls.connect({
        socket: connect('10.0.0.1:443', { client }),
        servername,
        ca: ca.cert,
      });
      t.teardown(() => socket.destroy());
      return once(socket, 'secureConnect').then(() => socket.getPeerCertificate().subjectaltname);
    };
    t.equal(await secure('payments.example'), 'DNS:payments.example');
    await t.rejects(secure('other.example'), /blackhole/);
  },
);

t.test('chains that match on the address get it, from DNS if need be', async t => {
  const { controlPlane, say } = await start(t, {
    records: { db: '172.16.3.4', far: '172.17.0.1' },
  });
  const prefix_ranges = [{ address_prefix: '172.16.0.0', prefix_len: 16 }];
  await controlPlane.push(
    await backends(t, startTcpBackend, 'near', 'v6'),
    outboundListener('0.0.0.0', 5432, { filter_chains: [tcpChain('near', { prefix_ranges })] }),
    outboundListener('10.0.0.9', 9, {
      additional_addresses: [
        { address: { socket_address: { address: 'fd00:0::9', port_value: 9 } } },
      ],
      filter_chains: [tcpChain('v6')],
    }),
  );
  t.equal(await say('db:5432'), 'near:hi');
  t.match(
    await say('far:5432'),
    /^NO_ROUTE: .*no filter chain for this connection to 172.17.0.1:5432/,
  );
  t.equal(await say('[fd00::9]:9'), 'v6:hi', 'an additional address counts');
});

t.test('a target moves to a Listener that appears for it, and back when that goes', async t => {
  const { controlPlane, get } = await start(t, { records: { cart: '10.96.0.30' } });
  await controlPlane.push(
    await backends(t, startHttpBackend, 'rest', 'port', 'own', 'named'),
    virtualOutbound('rest'),
  );
  const reaches = name => until(async () => (await get('http://cart/')) === name, name);
  await reaches('rest');
  const steps = [
    ['port', httpListener('0.0.0.0', 80, {}, { otherwise: 'port' })],
    ['own', tcpListener('10.96.0.30', 80, 'own')],
    ['named', [listener('cart'), routes('cart', 'named')]],
  ];
  for (const [name, resources] of steps) {
    await controlPlane.push(resources);
    await reaches(name);
  }
  for (const [index, [, resources]] of [...steps.entries()].reverse()) {
    await controlPlane.remove(resources);
    await reaches(steps[index - 1]?.[0] ?? 'rest');
  }
  t.pass('it followed each change');
});

t.test('what cannot be served fails by name, and never falls through to the catch-all', async t => {
  const { controlPlane, say } = await start(t);
  const outside = await startTcpBackend(t, 'outside');
  const at = (host, fields) => outboundListener(host, outside.port, fields);
  const proxy = tcpProxy({ stat_prefix: 'p', cluster: 'passthrough' });
  const denyAll = networkRbac({ stat_prefix: 'r', rules: {} });
  await controlPlane.push(
    virtualOutbound(),
    at('127.0.0.2', {
      filter_chains: [
        { filters: [named('x', 'filters.network.kafka_broker.v3.KafkaBroker'), proxy] },
      ],
    }),
    at('127.0.0.3', { filter_chains: [{ filters: [denyAll, proxy] }] }),
    at('127.0.0.4', { filter_chains: [tcpChain('passthrough'), tcpChain('blackhole')] }),
    at('127.0.0.5', {
      filter_chains: [tcpChain('passthrough')],
      listener_filters: [{ name: 'x' }],
    }),
  );
  t.match(await say(`127.0.0.2:${outside.port}`), 'KafkaBroker');
  t.match(await say(`127.0.0.3:${outside.port}`), 'RBAC');
  t.match(await say(`127.0.0.4:${outside.port}`), 'duplicates a match');
  t.match(
    await say(`127.0.0.5:${outside.port}`),
    /^RESOURCE_INVALID: .*needs a typed_config/,
    'it was NACKed',
  );
  t.equal(await say(outside.address), 'outside:hi', 'the rest is served');
});

t.test('a Listener that has expired keeps its address until the control plane answers', async t => {
  const clock = new ManualClock();
  const { controlPlane, say } = await start(t, { clock });
  await controlPlane.push(
    await backends(t, startTcpBackend, 'own', 'rest'),
    virtualOutbound('rest'),
    withTtl(tcpListener('10.96.0.70', 6379, 'own'), 60_000),
  );
  t.equal(await say('10.96.0.70:6379'), 'own:hi');
  await controlPlane.stop();
  await until(async () => {
    await clock.advance(10_000);
    return (await say('10.96.0.70:6379')) !== 'own:hi';
  });
  t.match(await say('10.96.0.70:6379'), /^RESOURCE_EXPIRED: /);
  t.equal(await say('10.96.0.71:6379'), 'rest:hi');

  await controlPlane.remove(tcpListener('10.96.0.70', 6379, 'own'));
  await controlPlane.restart();
  await until(async () => {
    await clock.advance(10_000);
    return (await say('10.96.0.70:6379')) === 'rest:hi';
  });
});

t.test("a Listener's own name is never taken for a host", async t => {
  const { controlPlane, client } = await start(t);
  await controlPlane.push(virtualOutbound(), tcpListener('0.0.0.0', 81, 'passthrough'));
  const dispatcher = new MeshDispatcher({ client, listener: 'typo' });
  t.teardown(() => dispatcher.destroy());
  await t.rejects(fetch('http://cart/', { dispatcher }), { cause: { code: 'RESOURCE_NOT_FOUND' } });

  const errors = [];
  const handler = createProxyHandler({
    client,
    listener: '0.0.0.0_81',
    onError: error => errors.push(error),
  });
  t.teardown(handler.close);
  const gateway = await startHttpBackend(t, 'gateway', handler);
  t.equal((await fetch(`http://${gateway.address}/`)).status, 503);
  t.match(errors[0].message, 'only a TCP proxy');
});

t.test("the first connection of a client finds the bootstrap's own Listeners", async t => {
  const listeners = [virtualOutbound(), tcpListener('10.0.0.1', 6379, 'redis')].map(inline);
  const clusters = (await backends(t, startTcpBackend, 'redis')).map(inline);
  const client = new XdsClient({ bootstrap: { static_resources: { listeners, clusters } } });
  t.teardown(() => client.close());
  t.equal(await exchange(connect('10.0.0.1:6379', { client })), 'redis:hi');
});

t.test('a connection that waits for its Listener fails when the client closes', async t => {
  const { controlPlane, client, say } = await start(t);
  await controlPlane.stop();
  const outcome = say('redis:6379');
  await client.close();
  t.match(await outcome, /^CLIENT_CLOSED/);
});

t.test('a scan by connections keeps a bounded number of targets', async t => {
  const { controlPlane, client, say } = await start(t);
  await controlPlane.push(virtualOutbound('blackhole'));
  const outcomes = await Promise.all(
    Array.from({ length: 1500 }, (_, i) => say(`10.1.0.0:${i + 1}`)),
  );
  t.ok(outcomes.every(text => text.startsWith('NO_ENDPOINTS')));
  await until(() => client.dump().targets.length === 1000);
  await until(() => controlPlane.subscriptions(ListenerType).join() === '*');
});

t.test('an inbound Listener takes no outbound connection', async t => {
  const { controlPlane, say } = await start(t);
  const inbound = { traffic_direction: 'INBOUND', filter_chains: [tcpChain('app')] };
  await controlPlane.push(
    await backends(t, startTcpBackend, 'app'),
    outboundListener('0.0.0.0', 8080, inbound),
    outboundListener('0.0.0.0', 15006, { ...inbound, use_original_dst: true }),
    outboundListener('0.0.0.0', 9090, { ...inbound, traffic_direction: undefined }),
  );
  t.match(await say('10.0.0.1:8080'), /^RESOURCE_NOT_FOUND/);
  t.match(
    await say('10.0.0.1:9090'),
    /^RESOURCE_NOT_FOUND/,
    "nor does a gateway's, with no redirection",
  );
});

t.test(
  'a scan of addresses asks the control plane for nothing, and leaves few targets',
  async t => {
    const { controlPlane, client, get } = await start(t);
    await controlPlane.push(virtualOutbound('blackhole'));
    await get('http://10.1.0.0/');
    await until(() => controlPlane.subscriptions(ListenerType).join() === '*');
    const before = controlPlane.requests.length;
    for (let i = 1; i <= 200; i++) await get(`http://10.1.0.${i}:${8000 + i}/`);
    t.equal(controlPlane.requests.length, before);
    t.equal(client.dump().targets.length, 20);
  },
);
