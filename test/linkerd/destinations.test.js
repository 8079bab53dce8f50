'use strict';

const { once } = require('node:events');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const L = require('../support/linkerd');
const { REDIS, startDialling } = require('./connections-fixture');

const CLUSTER_IP = '127.0.9.1';
const GET = 'GET / HTTP/1.1\r\nhost: example.test\r\nconnection: close\r\n\r\n';

const addressOf = ({ host, port }) => `${host}:${port}`;
const isCarried = client => client.dump().targets.length > 0;
const streamsOf = client =>
  client.dump().servers.flatMap(({ types }) => types.flatMap(({ resources }) => resources)).length;

/** A server with no sidecar, and what the destination controller says of such an address. */
async function startUnmeshed({ linkerd, startTcp }, name) {
  const server = await startTcp(name, { mode: 'unmeshed' });
  linkerd.profiles.set(addressOf(server), L.profile({ endpoint: server.endpoint }));
  return server;
}

t.test('a cluster IP, and a short name that leads to it, are its Service', async t => {
  const { linkerd, hear, records, addOpaque } = await startDialling(t);
  const pod = await addOpaque(REDIS, 'redis');
  const address = `${CLUSTER_IP}:6379`;
  linkerd.setClusterIp(address, REDIS, L.opaquePolicy({ backends: L.backends(REDIS) }));
  records.cache = [CLUSTER_IP];
  for (const target of [address, 'cache:6379', `[::ffff:${CLUSTER_IP}]:6379`]) {
    t.equal(await hear(target), 'redis', target);
  }
  t.match(pod.calls, Array(3).fill({ clientId: L.identityOf('web') }));
  t.equal(linkerd.outbound.requests.length, 1, 'and they share one watch');
});

t.test('a short name that DNS does not know is completed as a resolver would', async t => {
  const { linkerd, hear, failure, addOpaque } = await startDialling(t);
  await addOpaque(REDIS, 'redis');
  for (const host of ['redis', 'redis.shop', 'redis.shop.svc']) {
    t.equal(await hear(`${host}:6379`), 'redis', host);
  }
  t.equal((await failure('nothing.test:6379')).cause.code, 'DNS_FAILED');
  t.same(
    linkerd.outbound.requests.map(({ authority }) => authority),
    [REDIS],
    'the policy controller is not asked about names that are no Service',
  );
});

t.test(
  "a meshed pod is called over mutual TLS by its address or its StatefulSet's name",
  async t => {
    const { linkerd, hear, lookups, startTcp } = await startDialling(t);
    const pod = await startTcp('db-0');
    const name = `db-0.db.shop.svc.cluster.local:${pod.port}`;
    linkerd.setEndpoints(name, [pod]);
    linkerd.outbound.refuse(name, status.NOT_FOUND);
    for (const target of [addressOf(pod), name]) {
      linkerd.profiles.set(target, L.profile({ endpoint: pod.endpoint, opaqueProtocol: true }));
      t.equal(await hear(target), 'db-0');
    }
    t.match(pod.calls, [{ secure: true }, { secure: true }]);
    t.same([pod.application.connections, lookups], [0, []]);
  },
);

t.test('a full name that only DNS can follow goes by its address', async t => {
  const dialling = await startDialling(t);
  const { linkerd, hear, failure, records, warnings } = dialling;
  const server = await startUnmeshed(dialling, 'hosted');
  const nameOf = service => `${service}.shop.svc.cluster.local:${server.port}`;
  linkerd.destination.refuse(nameOf('external'), status.INVALID_ARGUMENT, 'Invalid authority');
  // A headless Service need not list the ports of its pods.
  linkerd.setEndpoints(nameOf('headless'), [server]);
  linkerd.profiles.set(nameOf('headless'), {});
  for (const service of ['external', 'headless']) {
    records[`${service}.shop.svc.cluster.local`] = [server.host];
    t.equal(await hear(nameOf(service)), 'hosted', service);
  }
  t.match(await failure(nameOf('missing')), { cause: { code: 'RESOURCE_NOT_FOUND' } });
  t.same(warnings, []);
});

t.test('an address that a sidecar would forward untouched is connected to directly', async t => {
  const dialling = await startDialling(t);
  const { linkerd, client, hear } = dialling;
  const [pod, host] = [await startUnmeshed(dialling, 'pod'), await startUnmeshed(dialling, 'host')];
  linkerd.outbound.set(addressOf(host), L.egressPolicy(host));
  t.same([await hear(addressOf(pod)), await hear(addressOf(host))], ['pod', 'host']);
  t.notOk(isCarried(client));
});

t.test('loopback is not discovered, and needs no controller', async t => {
  const variables = { DESTINATION_PROFILE_NETWORKS: '' };
  const { linkerd, hear, records, startTcp } = await startDialling(t, { variables });
  const { host, port } = await startTcp('local', { mode: 'unmeshed' });
  await linkerd.stop();
  records['local.test'] = [host];
  t.same([await hear(`${host}:${port}`), await hear(`local.test:${port}`)], ['local', 'local']);
});

t.test(
  "only the policy controller is asked about an address outside the cluster's networks",
  async t => {
    const variables = { DESTINATION_PROFILE_NETWORKS: '127.0.9.0/24' };
    const { linkerd, client, startTcp } = await startDialling(t, { variables });
    const server = await startTcp('host', { mode: 'unmeshed' });
    linkerd.outbound.set(addressOf(server), L.egressPolicy(server));
    await client.ready(addressOf(server));
    t.same([linkerd.outbound.requests.length, linkerd.profiles.requests.length], [1, 0]);
  },
);

t.test("an EgressNetwork's policy applies to an outside host, from when it changes", async t => {
  const dialling = await startDialling(t);
  const { linkerd, hear, failure, records } = dialling;
  const server = await startUnmeshed(dialling, 'host');
  const target = `example.test:${server.port}`;
  records['example.test'] = [server.host];
  linkerd.outbound.set(addressOf(server), L.egressPolicy(server));
  t.equal(await hear(target), 'host');
  linkerd.outbound.set(addressOf(server), L.egressPolicy(server, { deny: true }));
  await until(async () => (await failure(target, '\0')).cause?.code === 'FILTER_FAILED');
  const { connections } = server;
  t.match(await hear(target, GET), /^HTTP\/1\.1 403/);
  t.equal(server.connections, connections);
});

t.test('an outside host is carried if its policy has a timeout', async t => {
  const dialling = await startDialling(t);
  const { linkerd, client, hear } = dialling;
  const server = await linkerd.startBackend('host', { mode: 'unmeshed' });
  const timeouts = { request: L.duration(5000) };
  linkerd.outbound.set(addressOf(server), L.egressPolicy(server, { timeouts }));
  t.match(await hear(addressOf(server), GET), /^HTTP\/1\.1 200/);
  t.ok(isCarried(client));
});

t.test('a name is never connected to an address that is forbidden', async t => {
  const dialling = await startDialling(t);
  const { linkerd, failure, records, startTcp } = dialling;
  const denied = await startTcp('denied', { mode: 'unmeshed', host: '127.0.0.2' });
  const closed = { host: '127.0.0.3', port: denied.port };
  linkerd.outbound.set(addressOf(closed), L.egressPolicy(closed));
  linkerd.outbound.set(addressOf(denied), L.egressPolicy(denied, { deny: true }));
  records['example.test'] = [closed.host, denied.host];
  t.equal((await failure(`example.test:${denied.port}`, '\0')).cause?.stage, 'endpoint');
  t.equal(denied.connections, 0);
});

for (const kind of ['destination', 'policy']) {
  t.test(
    `while the ${kind} controller is down, a new address waits and is not dialled`,
    async t => {
      const dialling = await startDialling(t);
      const { linkerd, client, hear } = dialling;
      const server = await startUnmeshed(dialling, 'pod');
      await linkerd.ports[kind].stop();
      const heard = hear(addressOf(server));
      await until(() => client.dump().servers.some(({ state }) => state === 'waiting'));
      t.equal(server.connections, 0);
      await linkerd.ports[kind].start();
      t.equal(await heard, 'pod');
    },
  );
}

t.test("an unmeshed pod's address is not trusted once the controller is lost", async t => {
  const dialling = await startDialling(t);
  const { linkerd, client, hear, startTcp } = dialling;
  const pod = await startTcp('pod');
  const target = addressOf(pod);
  linkerd.profiles.set(target, L.profile({ endpoint: { addr: pod.endpoint.addr } }));
  await hear(target, 'x');
  await linkerd.ports.destination.stop();
  await until(() => client.dump().servers.some(({ state }) => state === 'waiting'));
  const heard = hear(target);
  linkerd.profiles.set(target, L.profile({ endpoint: pod.endpoint, opaqueProtocol: true }));
  await linkerd.ports.destination.start();
  await heard;
  t.match(pod.calls, [{ secure: false }, { secure: true }]);
});

t.test('a connection that gets no answer in time fails, and names the controller', async t => {
  const clock = new ManualClock();
  const { linkerd, client, dial } = await startDialling(t, { clock });
  await linkerd.ports.policy.stop();
  let error;
  dial(`${CLUSTER_IP}:6379`).on('error', given => (error = given));
  await until(() => client.dump().servers.some(({ state }) => state === 'waiting'));
  await until(() => (clock.advance(1000), error));
  t.match(error.cause, { code: 'SERVER_UNREACHABLE', message: /policy controller/ });
  t.equal(streamsOf(client), 0);
});

t.test('a destroyed socket or a closed client ends the wait and its streams', async t => {
  const { linkerd, client, dial, failure } = await startDialling(t);
  const address = `${CLUSTER_IP}:6379`;
  linkerd.outbound.prepare(address);
  const socket = dial(address);
  await linkerd.outbound.watched(address);
  socket.destroy();
  await until(() => linkerd.outbound.openCount(address) === 0);
  const waiting = failure(address);
  await linkerd.outbound.watched(address, 2);
  await client.close();
  t.equal((await waiting).cause.code, 'CLIENT_CLOSED');
});

t.test('a scan keeps a bounded number of streams, and none once it is idle', async t => {
  const clock = new ManualClock();
  const { linkerd, client, dial, startTcp } = await startDialling(t, { clock });
  // The port is ours, and on every other address it is closed.
  const { port } = await startTcp('one', { mode: 'unmeshed' });
  const hosts = Array.from({ length: 800 }, (_, i) => `127.1.${i >> 8}.${i & 255}`);
  for (const host of hosts) {
    linkerd.profiles.prepare(
      `${host}:${port}`,
      L.profile({ endpoint: L.endpoint({ host, port }) }),
    );
  }
  let most = 0;
  const errors = await Promise.all(
    hosts.map(async (host, i) => {
      const [{ code }] = await once(dial(`${host}:${port}`), 'error');
      if (i % 50 === 0) most = Math.max(most, streamsOf(client));
      return code;
    }),
  );
  t.same([...new Set(errors)], ['ECONNREFUSED']);
  t.ok(most > 256 && most <= 4 * 256, `${most} streams`);
  clock.advance(5000);
  t.equal(streamsOf(client), 0);
  await t.resolves(until(() => hosts.every(h => !linkerd.profiles.openCount(`${h}:${port}`))));
});
