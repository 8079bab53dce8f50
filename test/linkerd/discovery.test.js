'use strict';

const { status } = require('@grpc/grpc-js');
const { Writer } = require('protobufjs/minimal');
const t = require('tap');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { createCaller, until } = require('../support/caller');
const L = require('../support/linkerd');
const { ORDERS, follow, next, startClient } = require('./client-fixture');

const PLAIN = { tls: false, variables: { controllers: ['destination'] } };
const GARBAGE = Buffer.from([0x0a, 0x7f, 0x01]);
const at = port => ({ host: '127.0.0.1', port });

t.test('gRPC calls and HTTP requests share one set of streams, closed when unused', async t => {
  const { linkerd, client } = await startClient(t);
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  const caller = createCaller(t, `linkerd:///${ORDERS}`);
  const dispatcher = new MeshDispatcher({ client });
  t.equal(await caller.whoAnswers(), 'blue');
  const response = await fetch('http://Orders.shop.svc.cluster.local.:8080/', { dispatcher });
  t.match(await response.text(), 'blue');

  const topics = [linkerd.destination, linkerd.profiles, linkerd.outbound];
  t.same(
    topics.map(topic => topic.openCount(ORDERS)),
    [1, 1, 1],
  );
  t.match(linkerd.destination.requests[0], { contextToken: '"nodeName":"node-1"' });
  t.match(linkerd.outbound.requests[0], { sourceWorkload: '"pod":"web-1"' });
  caller.close();
  await dispatcher.close();
  await until(() => topics.every(topic => topic.openCount(ORDERS) === 0));
  t.same(client.dump().targets, []);
});

t.test('the destination address alone gives plain discovery', async t => {
  const { linkerd, client } = await startClient(t, PLAIN);
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue', { mode: 'unmeshed' })]);
  t.equal(await createCaller(t, `linkerd:///${ORDERS}`).whoAnswers(), 'blue');
  t.same([linkerd.outbound.requests.length, linkerd.issuer.requests.length], [0, 0]);
  t.equal(client.dump().servers.length, 1);
});

t.test('updates add, remove and clear, and IPv6 keeps every bit', async t => {
  const { linkerd, client } = await startClient(t, PLAIN);
  linkerd.destination.set(ORDERS, L.remove([at(1)]), L.add([at(1), at(2)]));
  const seen = follow(t, client);
  await until(() => seen.addresses === '127.0.0.1:1 127.0.0.1:2');
  const host = 'fd00:ffff:ffff:fff1:ffff:ffff:ffff:fffd';
  linkerd.destination.push(ORDERS, L.add([{ host, port: 3 }]), L.remove([at(1)]));
  await until(() => seen.addresses === `127.0.0.1:2 [${host}]:3`);
  linkerd.destination.push(ORDERS, { noEndpoints: { exists: true } });
  await until(() => seen.addresses === '');
  t.same(seen.errors, []);
});

t.test('an unusable address in a removal does not keep the others in use', async t => {
  const { linkerd, client } = await startClient(t, PLAIN);
  linkerd.destination.set(ORDERS, L.add([at(1), at(2)]));
  const seen = follow(t, client);
  await until(() => seen.addresses);
  linkerd.destination.push(ORDERS, { remove: { addrs: [{}, ...L.remove([at(1)]).remove.addrs] } });
  await until(() => seen.addresses === '127.0.0.1:2');
  t.match(JSON.stringify(client.dump()), 'remove.addrs[0]: its port is 0');
});

t.test('an unsafe endpoint is refused however many fields were skipped before it', async t => {
  const { linkerd, client } = await startClient(t, PLAIN);
  const first = (...parts) => Writer.create().uint32(10).bytes(Buffer.concat(parts)).finish();
  const unknown = count => Buffer.alloc(3 * count, Buffer.from([0xa0, 0x06, 0]));
  const endpoint = (port, inIp, beside) => {
    const ip = first(Buffer.from([13, 1, 0, 0, 127]), unknown(inIp));
    return first(first(ip, Buffer.from([16, port])), unknown(beside));
  };
  const update = first(endpoint(1, 0, 100_000), endpoint(2, 1, 0), endpoint(3, 1, 0));
  linkerd.destination.set(ORDERS, update);
  const seen = follow(t, client);
  t.equal(await until(() => seen.addresses), '127.0.0.1:1');
});

t.test("a new stream's first add replaces the set, and a remove before it is ignored", async t => {
  const { linkerd, client } = await startClient(t, PLAIN);
  linkerd.destination.set(ORDERS, L.add([at(1), at(2)]));
  const seen = follow(t, client);
  await until(() => seen.addresses);
  const kept = seen.endpoints[1];
  linkerd.destination.prepare(ORDERS, L.remove([at(2)]), L.add([at(2), at(3)]));
  linkerd.destination.end(ORDERS);
  await until(() => seen.addresses === '127.0.0.1:2 127.0.0.1:3');
  t.equal(seen.endpoints[0], kept);
});

t.test('silence means empty at first, and later ends only unmeshed endpoints, in time', async t => {
  const clock = new ManualClock();
  const { linkerd, client } = await startClient(t, { ...PLAIN, clock });
  linkerd.destination.prepare(ORDERS);
  const seen = follow(t, client);
  await linkerd.destination.watched(ORDERS);
  clock.advance(3000);
  await until(() => seen.addresses === '' && linkerd.destination.count(ORDERS) === 2);
  const { details } = await createCaller(t, `linkerd:///${ORDERS}`).failure();
  t.match(details, /^linkerd:\/\/\/orders.*Backend .* the destination controller lists none/);

  const meshed = { host: '127.0.0.1', port: 2, identity: L.identityOf('orders') };
  linkerd.destination.push(ORDERS, L.add([at(1), meshed]));
  await until(() => seen.addresses);
  clock.advance(5 * 60_000);
  await until(() => linkerd.destination.count(ORDERS) === 3);
  clock.advance(3000);
  await until(() => linkerd.destination.count(ORDERS) === 4);
  t.equal(seen.addresses, '127.0.0.1:1 127.0.0.1:2');
  await until(() => seen.endpoints.length < 2 || void clock.advance(1000));
  t.equal(seen.addresses, '127.0.0.1:2');
});

t.test('a stream is opened afresh at the end of its lifetime', async t => {
  const clock = new ManualClock();
  const { linkerd, client } = await startClient(t, { ...PLAIN, clock, streamLifetime: '1m' });
  linkerd.setEndpoints(ORDERS, [at(1)]);
  const seen = follow(t, client);
  await until(() => seen.addresses);
  clock.advance(60_000);
  await until(() => linkerd.destination.count(ORDERS) === 2);
  await until(() => linkerd.destination.openCount(ORDERS) === 1);
  t.same(seen.errors, []);
});

t.test('a missing Service is retried, and an invalid name is not', async t => {
  const clock = new ManualClock();
  const { linkerd, client } = await startClient(t, { ...PLAIN, clock });
  linkerd.destination.refuse('short:80', status.INVALID_ARGUMENT, 'Invalid authority');
  const seen = follow(t, client);
  follow(t, client, 'short');
  await t.rejects(client.ready(ORDERS), { code: 'RESOURCE_NOT_FOUND', message: /no such Service/ });
  await t.rejects(client.ready('short'), { code: 'TARGET_INVALID', message: /<namespace>\.svc/ });
  linkerd.setEndpoints(ORDERS, [at(1)]);
  clock.advance(110);
  await until(() => seen.addresses);
  t.equal(linkerd.destination.count('short:80'), 1);
  t.throws(() => client.watchTarget('a b:1'), { code: 'TARGET_INVALID' });
});

t.test('a lost controller keeps the last endpoints and policy', async t => {
  const { linkerd, client } = await startClient(t);
  const V2 = 'v2.shop.svc.cluster.local:8080';
  linkerd.setEndpoints(V2, [await linkerd.startBackend('blue')]);
  linkerd.outbound.set(ORDERS, L.outboundPolicy(V2));
  const caller = createCaller(t, `linkerd:///${ORDERS}`);
  await caller.whoAnswers();
  const lost = next(client, 'connection');
  await linkerd.stop();
  t.match(await lost, { connected: false, error: { code: 'SERVER_UNREACHABLE' } });
  t.same(await caller.tally(5), { blue: 5 });
  linkerd.setEndpoints(V2, [await linkerd.startBackend('green')]);
  await linkerd.start();
  await caller.untilAnswers(['green']);
});

t.test('an undecodable message keeps the last good one, and says why', async t => {
  const { linkerd, client, warnings } = await startClient(t);
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  const caller = createCaller(t, `linkerd:///${ORDERS}`);
  await caller.whoAnswers();
  const topics = { endpoints: 'destination', profile: 'profiles', 'outbound policy': 'outbound' };
  for (const [what, topic] of Object.entries(topics)) {
    const nack = next(client, 'nack');
    linkerd[topic].push(ORDERS, GARBAGE);
    t.match((await nack).message, new RegExp(`^Cannot use the ${what} of .* cannot be decoded`));
    t.match(warnings.at(-1), what);
    t.equal(await caller.whoAnswers(), 'blue');
  }
});

t.test('an endpoint with an unusable identity is left out, not called in plaintext', async t => {
  const { linkerd, client, warnings } = await startClient(t);
  linkerd.destination.set(ORDERS, L.add([{ ...L.endpoint(at(1)), tlsIdentity: {} }, at(2)]));
  const seen = follow(t, client);
  await until(() => seen.addresses);
  t.equal(seen.addresses, '127.0.0.1:2');
  t.match(warnings.join(), 'add.addrs[0]: tls_identity');
});

t.test('a profile displaces the outbound policy for as long as it has overrides', async t => {
  const { linkerd } = await startClient(t);
  const V2 = 'v2.shop.svc.cluster.local:8080';
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  linkerd.setEndpoints(V2, [await linkerd.startBackend('green')]);
  const caller = createCaller(t, `linkerd:///${ORDERS}`);
  t.equal(await caller.whoAnswers(), 'blue');
  linkerd.profiles.set(ORDERS, L.profile({ dstOverrides: [{ authority: V2, weight: 1 }] }));
  await caller.untilAnswers(['green']);
  await until(() => linkerd.destination.openCount(ORDERS) === 0);
  linkerd.profiles.set(ORDERS, L.profile());
  await caller.untilAnswers(['blue']);
  t.equal(linkerd.outbound.count(ORDERS), 1);
});

t.test('a pod is dialled by the endpoint in its profile, with no policy', async t => {
  const { linkerd } = await startClient(t);
  const { endpoint } = await linkerd.startBackend('blue');
  linkerd.profiles.set('127.0.0.1:8080', L.profile({ endpoint }));
  t.equal(await createCaller(t, 'linkerd:///127.0.0.1:8080').whoAnswers(), 'blue');
  t.equal(linkerd.destination.requests.length, 0);
  await until(() => linkerd.outbound.requests.length > 0);
  t.match(linkerd.outbound.requests[0], { addr: { ip: { ipv4: 0x7f000001 }, port: 8080 } });
});

t.test("one endpoint's change among 1,000 leaves the others as they were", async t => {
  const { linkerd, client } = await startClient(t);
  const blue = await linkerd.startBackend('blue');
  // One server stands in for every pod, as a gateway would.
  const authorityOverride = { authorityOverride: ORDERS };
  const pod = port => ({ ...blue.endpoint, authorityOverride, addr: L.tcpAddress({ port }) });
  const pods = Array.from({ length: 1000 }, (_, i) => pod(1 + i));
  linkerd.setEndpoints(ORDERS, pods);
  const seen = follow(t, client);
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => dispatcher.close());
  for (let i = 0; i < 20; i++) await (await fetch(`http://${ORDERS}/`, { dispatcher })).text();
  const requestsOf = () =>
    client
      .dump()
      .clusters[0].endpoints.flatMap(({ address, requests }) =>
        requests ? { address, requests } : [],
      );
  const [before, used] = [new Set(seen.endpoints), requestsOf()];
  const unused = pods.findIndex(
    (_, i) => !used.some(each => each.address === `127.0.0.1:${i + 1}`),
  );

  linkerd.setEndpoints(ORDERS, pods.with(unused, pod(2000)));
  await until(() => seen.addresses.endsWith(':2000') && seen.endpoints.length === 1000);
  t.equal(seen.endpoints.filter(each => before.has(each)).length, 999);
  t.ok(used.length > 1);
  t.same(requestsOf(), used, 'the hosts that hold connections are the same ones');
});

t.test('meshed connections survive changes to other endpoints, and a new stream', async t => {
  const { linkerd } = await startClient(t);
  const [blue, green] = [await linkerd.startBackend('blue'), await linkerd.startBackend('green')];
  linkerd.setEndpoints(ORDERS, [blue]);
  const caller = createCaller(t, `linkerd:///${ORDERS}`);
  await caller.whoAnswers();
  linkerd.destination.prepare(ORDERS, L.add([blue, green]));
  linkerd.destination.end(ORDERS);
  await caller.untilAnswers(['green']);
  linkerd.destination.push(ORDERS, L.remove([green]));
  await caller.untilAnswers(['blue']);
  t.equal(blue.connections, 1);
});

t.test('a closed client fails calls, and says so', async t => {
  const { client } = await startClient(t, PLAIN);
  await client.close();
  t.match(
    (await createCaller(t, `linkerd:///${ORDERS}`).failure()).details,
    'LinkerdClient is closed',
  );
  await t.rejects(client.ready(ORDERS), { code: 'CLIENT_CLOSED' });
});

t.test(
  'a dispatcher keeps streams for at most `maxHosts` hosts, and names what is missing',
  async t => {
    const { linkerd, client } = await startClient(t, PLAIN);
    const dispatcher = new MeshDispatcher({ client, maxHosts: 2 });
    t.teardown(() => dispatcher.close());
    const hosts = [0, 1, 2, 3, 4].map(i => `s${i}.shop.svc.cluster.local:80`);
    for (const host of hosts) {
      const { cause } = await fetch(`http://${host}/`, { dispatcher }).catch(error => error);
      t.match(cause, {
        code: 'RESOURCE_NOT_FOUND',
        message: `linkerd:///${host}: There is no such`,
      });
    }
    await until(() => hosts.map(host => linkerd.profiles.openCount(host)).join('') === '00011');
    t.same(
      client.dump().servers[0].types.map(({ resources }) => resources.length),
      [2, 2],
    );
  },
);

t.test('a known endpoint that gains an unusable identity stops being called', async t => {
  const { linkerd, client } = await startClient(t);
  const meshed = L.endpoint({ ...at(3), identity: L.identityOf('orders') });
  linkerd.destination.set(ORDERS, L.add([at(1), at(2), meshed]));
  const seen = follow(t, client);
  await until(() => seen.addresses);
  const spoilt = port => ({ ...L.endpoint(at(port)), tlsIdentity: {} });
  linkerd.destination.push(ORDERS, L.add([spoilt(1)]));
  await until(() => seen.addresses === '127.0.0.1:2 127.0.0.1:3');
  linkerd.destination.push(ORDERS, L.add([spoilt(2), spoilt(3), at(4)]));
  await until(() => seen.addresses === '127.0.0.1:3 127.0.0.1:4');
  t.ok(seen.endpoints[0].peer, 'one that was meshed stays as it was');
});

t.test("the process's own slow start does not use up the wait for a certificate", async t => {
  const clock = new ManualClock();
  const linkerd = await L.startLinkerd(t, { tls: false });
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  const client = new LinkerdClient({ env: linkerd.env(), clock });
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => dispatcher.destroy().then(() => client.close()));
  clock.advance(5000);
  t.equal(await (await fetch(`http://${ORDERS}/`, { dispatcher })).text(), 'blue');
});
