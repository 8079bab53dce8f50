'use strict';

const { once } = require('node:events');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const L = require('../support/linkerd');
const { ORDERS, next } = require('./client-fixture');
const { REDIS, greeting, startDialling } = require('./connections-fixture');

const CANARY = 'canary.shop.svc.cluster.local:6379';
const GET = 'GET /items HTTP/1.1\r\nhost: orders\r\nconnection: close\r\n\r\n';

t.test('an opaque port is called at once, over mutual TLS, with no session protocol', async t => {
  const { linkerd, dial, lookups, startTcp } = await startDialling(t);
  // Its hint is `h2`, as it is when the Service is opaque and its pod is not.
  const pod = await startTcp('redis', { mode: 'transport-header' });
  linkerd.setEndpoints(REDIS, [pod]);
  linkerd.outbound.set(REDIS, L.opaquePolicy({ backends: L.backends(REDIS) }));
  const socket = dial(REDIS);
  t.equal(String(await once(socket, 'data')), 'redis', 'the server may speak first');
  t.equal(await text(socket.end('PING')), 'PING');
  t.match(pod.calls, [{ via: 'inbound', clientId: L.identityOf('web') }]);
  t.strictSame(pod.lastCall.header, { port: pod.port, name: undefined, protocol: undefined });
  t.same(lookups, [], 'a full name needs no DNS');
});

t.test('a profile alone can make a port opaque, and its split outranks the policy', async t => {
  const { linkerd, hear, startTcp } = await startDialling(t);
  linkerd.setEndpoints(REDIS, [await startTcp('stable')]);
  linkerd.setEndpoints(CANARY, [await startTcp('canary')]);
  const opaque = { fullyQualifiedName: REDIS.split(':')[0], opaqueProtocol: true };
  linkerd.profiles.set(REDIS, L.profile(opaque));
  t.equal(await hear(REDIS), 'stable');
  const dstOverrides = [{ authority: CANARY, weight: 1 }];
  linkerd.profiles.set(REDIS, L.profile({ ...opaque, dstOverrides }));
  await t.resolves(until(async () => (await hear(REDIS)) === 'canary'));
});

t.test("a profile's routes do not lift a policy that forbids connections", async t => {
  const { linkerd, failure, addOpaque } = await startDialling(t);
  const pod = await addOpaque(REDIS, 'redis');
  const routes = [{ condition: { path: { regex: '/.*' } } }];
  linkerd.profiles.set(REDIS, L.profile({ fullyQualifiedName: REDIS.split(':')[0], routes }));
  const rule = { backends: L.backends(REDIS), filters: [{ forbidden: {} }] };
  linkerd.outbound.set(REDIS, L.opaquePolicy(rule));
  t.match(await failure(REDIS), {
    code: 'ECONNREFUSED',
    cause: { code: 'FILTER_FAILED', message: /The route is forbidden/ },
  });
  t.equal(pod.connections, 0);
});

t.test('a TCPRoute splits by weight, and an invalid backend keeps its share', async t => {
  const { linkerd, hear, startTcp } = await startDialling(t);
  linkerd.setEndpoints(REDIS, [await startTcp('stable')]);
  linkerd.setEndpoints(CANARY, [await startTcp('canary')]);
  const backends = L.backends({ [REDIS]: 1, [CANARY]: 1, 'unweighted.shop:1': 0 });
  const filters = [{ invalid: { message: 'Service not found gone' } }];
  backends.randomAvailable.backends.push({ weight: 1, backend: { backend: {}, filters } });
  linkerd.outbound.set(REDIS, L.opaquePolicy({ backends }));
  const seen = new Set();
  await until(async () => {
    return seen.add(await hear(REDIS).catch(({ cause }) => cause.code)).size >= 3;
  });
  t.same([...seen].sort(), ['UNSUPPORTED_ACTION', 'canary', 'stable']);
});

t.test('a backend with no endpoints gives way to one that has some', async t => {
  const { linkerd, hear, addOpaque } = await startDialling(t);
  await addOpaque(REDIS, 'stable');
  linkerd.destination.set(CANARY, { noEndpoints: { exists: true } });
  const backends = L.backends({ [REDIS]: 1, [CANARY]: 1000 });
  linkerd.outbound.set(REDIS, L.opaquePolicy({ backends }));
  await until(() => hear(REDIS).catch(() => false));
  t.same([await hear(REDIS), await hear(REDIS)], ['stable', 'stable']);
});

t.test('a new policy takes new connections, and leaves those that are open', async t => {
  const { linkerd, dial, failure, addOpaque } = await startDialling(t);
  await addOpaque(REDIS, 'redis');
  const open = dial(REDIS);
  await once(open, 'data');
  const rule = { backends: { empty: {} }, filters: [{ forbidden: {} }] };
  linkerd.outbound.set(REDIS, L.opaquePolicy(rule));
  await until(async () => (await failure(REDIS)).cause?.code === 'FILTER_FAILED');
  t.equal(await text(open.end('still here')), 'still here');
});

t.test('an unusable TCPRoute is refused, and the last good one serves', async t => {
  const { linkerd, client, hear, addOpaque } = await startDialling(t);
  await addOpaque(REDIS, 'redis');
  await hear(REDIS);
  const nack = next(client, 'nack');
  const policy = L.outboundPolicy(REDIS);
  policy.protocol.detect.opaque.routes[0].rules = [{}];
  linkerd.outbound.set(REDIS, policy);
  t.match((await nack).message, 'protocol.detect.opaque.routes[0].rules[0].backends');
  t.equal(await hear(REDIS), 'redis');
});

t.test('a pod that does not prove its identity gets no bytes', async t => {
  const { linkerd, failure, addOpaque } = await startDialling(t);
  const pod = await addOpaque(REDIS, 'redis');
  const { port, inbound } = pod;
  const identity = L.identityOf('bank');
  linkerd.setEndpoints(REDIS, [L.endpoint({ port, identity, inboundPort: inbound.port })]);
  t.match((await failure(REDIS, 'AUTH secret')).cause.message, /expected the identity "bank\./);
  t.same(pod.calls, []);
});

t.test('a port with no declared protocol is HTTP or TCP by its first bytes', async t => {
  const clock = new ManualClock();
  const variables = { OUTBOUND_DETECT_TIMEOUT: '700ms' };
  const { linkerd, dial, hear, startTcp } = await startDialling(t, { clock, variables });
  const [web, raw] = [await linkerd.startBackend('web'), await startTcp('raw')];
  linkerd.setEndpoints(ORDERS, [web]);
  linkerd.setEndpoints(CANARY, [raw]);
  const policy = L.outboundPolicy(ORDERS);
  policy.protocol.detect.opaque = L.outboundPolicy(CANARY).protocol.detect.opaque;
  linkerd.outbound.set(ORDERS, policy);
  t.match(await hear(ORDERS, GET), /^HTTP\/1\.1 200/);
  t.match(web.calls, [{ path: '/items', authority: 'orders', header: { protocol: 'http1' } }]);
  t.match(await hear(ORDERS, '*1\r\n$4\r\nPING\r\n'), /^raw/);

  const silent = dial(ORDERS);
  await once(silent, 'connect');
  clock.advance(699);
  t.match(await hear(ORDERS, GET), /^HTTP\/1\.1 200/);
  t.equal(raw.connections, 1, 'a silent connection waits for the detect timeout');
  clock.advance(1);
  t.equal(String(await once(silent, 'data')), 'raw');
});

t.test('a port that is declared to be HTTP passes on nothing else', async t => {
  const { linkerd, dial, hear } = await startDialling(t);
  const pod = await linkerd.startBackend('web');
  linkerd.setEndpoints(ORDERS, [pod]);
  const { http1 } = L.outboundPolicy(ORDERS).protocol.detect;
  linkerd.outbound.set(ORDERS, { protocol: { http1 } });
  const refused = await text(dial(ORDERS).end('*1\r\n$4\r\nPING\r\n')).catch(() => '');
  t.match(refused, /^(HTTP\/1\.1 400|$)/);
  t.equal(pod.connections, 0);
  t.match(await hear(ORDERS, GET), /^HTTP\/1\.1 200/);
});

t.test("TLSRoutes choose by the server name in the application's own handshake", async t => {
  const { linkerd, dial, failure, startTcp } = await startDialling(t);
  const rules = { '*.denied.test': { backends: { empty: {} }, filters: [{ forbidden: {} }] } };
  const patterns = { any: '*.test', wide: '*.shop.test', exact: 'pay.shop.test' };
  const pods = {};
  for (const [name, pattern] of Object.entries(patterns)) {
    const server = tls.createServer(linkerd.credentials(`${name}.test`), greeting(name));
    pods[name] = await startTcp(name, { tcp: socket => server.emit('connection', socket) });
    const path = `${name}.shop.svc.cluster.local:443`;
    linkerd.setEndpoints(path, [pods[name]]);
    rules[pattern] = { backends: L.backends(path) };
  }
  linkerd.setEndpoints(ORDERS, []);
  linkerd.outbound.set(ORDERS, L.tlsPolicy(rules));
  async function who(servername) {
    const options = { servername, ca: linkerd.trustAnchors, checkServerIdentity() {} };
    const socket = tls.connect({ socket: dial(ORDERS), ...options });
    const [answer] = await once(socket, 'data').catch(({ cause }) => [cause.code]);
    socket.destroy();
    return String(answer);
  }
  const names = ['PAY.shop.test', 'a.b.shop.test', 'shop.test', 'a.denied.test', 'other.example'];
  t.same(await Promise.all(names.map(who)), ['exact', 'wide', 'any', 'FILTER_FAILED', 'NO_ROUTE']);
  t.match(pods.exact.calls, [{ clientId: L.identityOf('web') }], "it runs inside the mesh's TLS");
  t.equal(await who(''), 'UNSUPPORTED_ACTION', 'a handshake with no name is refused');
  t.match((await failure(ORDERS, GET)).cause.message, /takes only TLS/);
});

t.test('the dump and explain show where a connection goes', async t => {
  const { client, dial, addOpaque } = await startDialling(t);
  await addOpaque(REDIS, 'redis');
  await once(dial(REDIS), 'data');
  const { targets, clusters } = client.dump();
  t.match(targets, [{ listener: `${REDIS} (TCP)` }]);
  t.match(clusters, [{ name: `${REDIS} (TCP)` }]);
  const { broken, routes } = await client.explain(REDIS);
  t.equal(broken, undefined);
  t.match(routes, [{ name: 'opaq', action: `to "${REDIS}"` }]);
});
