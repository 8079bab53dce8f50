'use strict';

// What Linkerd's real controllers do, and what happens when one falls silent.
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { request } = require('undici');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { createCaller, until } = require('../support/caller');
const L = require('../support/linkerd');
const { startRelay } = require('../support/relay');
const { ORDERS, follow, startClient } = require('./client-fixture');

const pod = (host, fields) => ({ ...L.endpoint({ host, port: 8080 }), ...fields });

t.test("a StatefulSet's pod is followed to its new address", async t => {
  const { linkerd, client } = await startClient(t);
  const name = 'db-0.db.shop.svc.cluster.local:8080';
  linkerd.outbound.refuse(name, status.NOT_FOUND);
  linkerd.profiles.set(name, L.profile({ endpoint: pod('127.0.0.2') }));
  linkerd.setEndpoints(name, [pod('127.0.0.2')]);
  const seen = follow(t, client, name);
  await until(() => seen.addresses === '127.0.0.2:8080');
  // The profile goes on to describe whichever pod gets the old address.
  linkerd.profiles.set(name, L.profile({ endpoint: pod('127.0.0.2', { weight: 1 }) }));
  linkerd.setEndpoints(name, [pod('127.0.0.3')]);
  await t.resolves(until(() => seen.addresses === '127.0.0.3:8080'));
});

t.test('a Service is missing only if the controller says so', async t => {
  const { linkerd, client } = await startClient(t);
  linkerd.profiles.refuse(ORDERS, status.UNKNOWN, 'service "orders" not found');
  await t.rejects(client.ready(ORDERS), { code: 'RESOURCE_NOT_FOUND' });
  linkerd.profiles.refuse(ORDERS, status.UNKNOWN, 'the cache is not ready');
  const seen = follow(t, client);
  await until(() => seen.errors.some(({ code }) => code === 'STREAM_FAILED'));

  linkerd.setEndpoints(ORDERS, [pod('127.0.0.2')]);
  // This is the profile of a port that the Service does not declare.
  linkerd.profiles.set(ORDERS, {});
  await until(() => seen.addresses === '127.0.0.2:8080');
  linkerd.destination.refuse(ORDERS, status.NOT_FOUND);
  await t.resolves(
    until(() => seen.addresses === ''),
    'one that was deleted between two streams keeps no endpoints',
  );
});

t.test('a target is not called without the policy that the controller refused to give', async t => {
  const { linkerd, client } = await startClient(t);
  linkerd.setEndpoints(ORDERS, [pod('127.0.0.2')]);
  linkerd.outbound.refuse(ORDERS, status.INVALID_ARGUMENT, 'invalid workload');
  await t.rejects(client.ready(ORDERS), /policy controller .*invalid workload/);
});

t.test('an ExternalName Service is named as the cause', async t => {
  const { linkerd } = await startClient(t);
  for (const topic of [linkerd.profiles, linkerd.destination]) {
    topic.refuse(ORDERS, status.INVALID_ARGUMENT, `Invalid authority: ${ORDERS}`);
  }
  t.match((await createCaller(t, `linkerd:///${ORDERS}`).failure()).details, /ExternalName/);
});

t.test('a proxy variable diverts neither a target nor a controller', async t => {
  const proxy = await startRelay(t, (await L.startLinkerd(t)).ports.policy.port);
  t.teardown(() => void delete process.env.grpc_proxy);
  process.env.grpc_proxy = `http://${proxy.address}`;
  const { linkerd } = await startClient(t);
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  const channelOptions = { 'grpc.enable_http_proxy': 1 };
  t.equal(await createCaller(t, `linkerd:///${ORDERS}`, { channelOptions }).whoAnswers(), 'blue');
  t.equal(proxy.connections, 0);
});

t.test("an endpoint's keepalive finds a dead connection, for gRPC and HTTP", async t => {
  const { linkerd, client } = await startClient(t);
  const backend = await linkerd.startBackend('blue', { mode: 'transparent' });
  const relay = await startRelay(t, backend.port);
  const keepAlive = { interval: L.duration(100), timeout: L.duration(1000), whileIdle: true };
  const addr = L.tcpAddress({ port: +relay.address.split(':')[1] });
  linkerd.setEndpoints(ORDERS, [{ ...backend.endpoint, addr, http2: { keepAlive } }]);
  const { protocol } = L.outboundPolicy(ORDERS);
  linkerd.outbound.set(ORDERS, { protocol: { http2: protocol.detect.http2 } });
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => dispatcher.destroy());
  backend.handler = () => {};
  const call = createCaller(t, `linkerd:///${ORDERS}`).failure();
  const sent = request(`http://${ORDERS}/`, { dispatcher }).catch(error => error);
  await until(() => backend.calls.length === 2, 'both requests');
  relay.cut();
  t.equal((await call).code, status.UNAVAILABLE);
  t.equal((await sent).code, 'UPSTREAM_FAILED');
});

/** A client that reaches the controller `kind` through a relay. */
async function startBehindRelay(t, kind, more) {
  const linkerd = await L.startLinkerd(t, { tls: false });
  const relay = await startRelay(t, linkerd.ports[kind].port);
  const clock = new ManualClock();
  const env = linkerd.env({ [`${kind.toUpperCase()}_SVC_ADDR`]: relay.address, ...more });
  const client = new LinkerdClient({ env, clock, logger: { warn() {} } });
  t.teardown(() => client.close());
  const state = () => client.dump().servers.find(({ controller }) => controller === kind).state;
  /** Moves the clock a second at a time, and gives how many it took. */
  const secondsUntil = async condition => {
    const start = clock.now();
    await until(async () => {
      if (condition()) return true;
      clock.advance(1000);
      await new Promise(resolve => setTimeout(resolve, 30));
    }, `${condition}`);
    return (clock.now() - start) / 1000;
  };
  return { linkerd, relay, client, state, secondsUntil };
}

for (const kind of ['destination', 'policy']) {
  t.test(`a ${kind} controller that falls silent is left for a new connection`, async t => {
    const { linkerd, relay, client, state, secondsUntil } = await startBehindRelay(t, kind);
    linkerd.setEndpoints(ORDERS, [pod('127.0.0.2')]);
    const seen = follow(t, client);
    await until(() => seen.addresses === '127.0.0.2:8080');
    relay.freeze();
    await secondsUntil(() => state() === 'waiting');
    t.equal(seen.addresses, '127.0.0.2:8080', 'what it said last still serves');
    relay.thaw();
    await secondsUntil(() => state() === 'connected');
    t.ok(relay.connections > 1);
  });
}

t.test('a controller that accepts calls and answers none makes no Service empty', async t => {
  const { linkerd, client, state, secondsUntil } = await startBehindRelay(t, 'destination');
  const { methods } = linkerd.ports.destination;
  methods['/grpc.health.v1.Health/Check'] = { serve() {} };
  linkerd.profiles.prepare(ORDERS);
  linkerd.destination.prepare(ORDERS);
  const seen = follow(t, client);
  await linkerd.profiles.watched(ORDERS);
  t.equal(state(), 'connecting');
  linkerd.profiles.set(ORDERS, L.profile());
  await secondsUntil(() => seen.errors.length > 0);
  t.match(seen.errors[0], { code: 'SERVER_UNREACHABLE', message: /has not answered/ });
  t.equal(seen.addresses ?? 'unknown', 'unknown');
});

t.test('a request for a certificate that is not answered gives up its connection', async t => {
  const more = { IDENTITY_MAX_REFRESH: '10s' };
  const { relay, client, state, secondsUntil } = await startBehindRelay(t, 'identity', more);
  await until(() => client.dump().linkerd.identity.state === 'ready');
  relay.cut();
  t.ok((await secondsUntil(() => state() === 'waiting')) <= 30);
  await secondsUntil(() => state() === 'connected');
  t.equal(relay.connections, 2);
});
