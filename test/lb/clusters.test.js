'use strict';

const dns = require('node:dns');
const { once } = require('node:events');
const net = require('node:net');
const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ClusterType, EndpointsType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, withTtl } = require('xds-mesh/testing');
const { refusingAddress, startBackend, startBackends } = require('../support/backend');
const { startSilentListener } = require('../support/backend');
const { until } = require('../support/caller');
const { aggregate, edsCluster, inlineCluster } = require('../support/clusters');
const { rawEndpoints, socketOf } = require('../support/clusters');
const { cares, dnsCluster, startDnsServer } = require('../support/dns');
const { startMesh, testBothVariants } = require('../support/mesh');
const { scratch } = require('../support/scratch');

/** Routes `xds:///orders` to the cluster `main`, which `resources` should have. */
async function serve(t, options, ...resources) {
  const mesh = await startMesh(t, options);
  await mesh.controlPlane.push(listener('orders'), routes('orders', 'main'), resources);
  return { ...mesh, caller: mesh.client('orders') };
}

/** Answers for names under `.test` from `records`, and leaves the rest to the system. */
function fakeDns(t, records) {
  const { lookup } = dns;
  const asked = [];
  t.teardown(() => (dns.lookup = lookup));
  dns.lookup = (host, options, done) => {
    if (!/\.test\.?$/.test(host)) return lookup(host, options, done);
    asked.push(host);
    if (records[host] === 'silence') return;
    const code = records[host] === 'outage' ? 'EAI_AGAIN' : 'ENOTFOUND';
    const addresses = Array.isArray(records[host]) ? records[host] : [];
    const found = addresses.map(address => ({ address, family: net.isIP(address) }));
    const error = found.length ? null : Object.assign(new Error(host), { code });
    setImmediate(done, error, found);
  };
  return asked;
}

/** Two backends on one port of two loopback addresses, as a DNS name with two records needs. */
async function startTwins(t) {
  const one = await startBackend(t, 'one');
  const two = await startBackend(t, 'two', { host: '127.0.0.2' });
  await two.stop();
  two.port = one.port;
  await two.start();
  return [one, two];
}

testBothVariants(t, 'an aggregate fails over in order, and returns', async (t, apiType) => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const { caller, xds } = await serve(
    t,
    { apiType },
    aggregate('main', 'a', 'inner', 'a'),
    aggregate('inner', 'b', 'main', 'c'),
    edsCluster('a', [a]),
    inlineCluster('b', 'STATIC', [b]),
    edsCluster('c', [c]),
  );
  t.same(await caller.tally(10), { a: 10 });
  t.same([b.connections, c.connections], [0, 0], 'unused members do not connect');
  const { members } = (await xds.ready('orders')).clusters.get('main');
  t.same(
    members.map(({ name }) => name),
    ['a', 'b', 'c'],
    'repeats and cycles count once',
  );
  await a.stop();
  await caller.untilAnswers('b');
  await b.stop();
  await caller.untilAnswers('c');
  await a.start();
  await caller.untilAnswers('a');
  t.same(await caller.tally(10), { a: 10 });
});

t.test('an aggregate skips a missing member, and names every reason when all fail', async t => {
  const blue = await startBackend(t, 'blue');
  const options = { apiType: 'DELTA_GRPC', controlPlane: { reportMissing: true } };
  const resources = [aggregate('main', 'ghost', 'blue'), edsCluster('blue', [blue])];
  const { caller, controlPlane } = await serve(t, options, resources);
  t.equal(await caller.whoAnswers(), 'blue');
  await controlPlane.push(endpoints('blue', []));
  const { details } = await caller.failure();
  t.match(details, /aggregate cluster "main".*"ghost" does not exist.*"blue" has no endpoints/);
});

testBothVariants(t, 'an aggregate changes members under load', async (t, apiType) => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const resources = [aggregate('main', 'a'), edsCluster('a', [a])];
  const { caller, controlPlane } = await serve(t, { apiType }, resources);
  const load = caller.startLoad();
  await load.more(5, 'a');
  await controlPlane.push(aggregate('main', 'late'));
  await controlPlane.waitForSubscription(ClusterType, 'late');
  await controlPlane.push(endpoints('a', [b]));
  await load.more(5, 'b');
  await controlPlane.remove(edsCluster('a', []));
  await load.more(20, 'b');
  await controlPlane.push(edsCluster('late', [c]));
  await load.more(5, 'c');
  t.same((await load.stop()).failures, [], 'the old member serves until the new one is warm');
  await controlPlane.waitForUnsubscription(EndpointsType, 'a');
});

t.test('aggregates nest 16 deep and no deeper', async t => {
  const blue = await startBackend(t, 'blue');
  const chain = length =>
    Array.from({ length }, (_, i) =>
      aggregate(i ? `n${i}` : 'main', i + 1 < length ? `n${i + 1}` : 'leaf'),
    );
  const { caller, controlPlane } = await serve(t, {}, chain(15), edsCluster('leaf', [blue]));
  t.equal(await caller.whoAnswers(), 'blue');
  await controlPlane.push(chain(16));
  t.equal((await caller.untilFails(/"main" is nested over 16 deep/)).code, status.UNAVAILABLE);
  await controlPlane.push(aggregate('main', 'main'));
  await caller.untilFails(/"main" names only aggregates/);
  await controlPlane.push(aggregate('main', 'leaf'));
  await caller.untilAnswers('blue');
});

testBothVariants(t, 'a cluster may change its type while it serves', async (t, apiType) => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const { caller, controlPlane } = await serve(
    t,
    { apiType },
    inlineCluster('main', 'STATIC', [a]),
  );
  const load = caller.startLoad();
  await load.more(5, 'a');
  await controlPlane.push(edsCluster('main', [b]));
  await load.more(5, 'b');
  await controlPlane.push(aggregate('main', 'c'), edsCluster('c', [c]));
  await load.more(5, 'c');
  await controlPlane.push(inlineCluster('main', 'LOGICAL_DNS', [`localhost:${a.port}`]));
  await load.more(5, 'a');
  t.same((await load.stop()).failures, []);
});

const renamed = service_name =>
  cluster('main', { eds_cluster_config: { eds_config: { ads: {} }, service_name } });

testBothVariants(t, 'old endpoints are followed until the new are warm', async (t, apiType) => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const { caller, controlPlane } = await serve(t, { apiType }, edsCluster('main', [a]));
  const load = caller.startLoad();
  await load.more(5, 'a');
  await controlPlane.push(renamed('late'));
  await controlPlane.waitForSubscription(EndpointsType, 'late');
  await controlPlane.push(endpoints('main', [b]));
  await load.more(5, 'b');
  await controlPlane.remove(endpoints('main', []));
  await load.more(20, 'b');
  await controlPlane.push(endpoints('late', [c]));
  await load.more(5, 'c');
  t.same((await load.stop()).failures, []);
  await controlPlane.waitForUnsubscription(EndpointsType, 'main');
});

for (const [title, change] of [
  ['has new ones on their way', plane => plane.push(renamed('late'))],
  ['is becoming an aggregate', plane => plane.push(aggregate('main', 'x'), cluster('x'))],
  [
    'was removed and is being replaced',
    async plane => {
      await plane.push(routes('orders', 'x'));
      await plane.remove(cluster('main'));
    },
  ],
]) {
  t.test(`endpoints expire even if their cluster ${title}`, async t => {
    const blue = await startBackend(t, 'blue');
    const options = { apiType: 'DELTA_GRPC', manualClock: true };
    const { caller, clock, controlPlane } = await serve(t, options, cluster('main'));
    await controlPlane.push(withTtl(endpoints('main', [blue]), 5000));
    await caller.whoAnswers();
    await change(controlPlane);
    t.equal(await caller.whoAnswers(), 'blue');
    clock.advance(5000);
    await until(async () => !(await caller.call({ timeoutMs: 100 })).name, 'a call to miss blue');
    await controlPlane.push(endpoints('late', [blue]), edsCluster('x', [blue]));
    await caller.untilAnswers('blue');
  });
}

t.test('routes expire even if their Listener has moved on to others', async t => {
  const blue = await startBackend(t, 'blue');
  const options = { apiType: 'DELTA_GRPC', manualClock: true };
  const { caller, clock, controlPlane } = await serve(t, options, edsCluster('main', [blue]));
  await controlPlane.push(withTtl(routes('orders', 'main'), 5000));
  await caller.whoAnswers();
  await controlPlane.push(listener('orders', { routes: 'late' }));
  t.equal(await caller.whoAnswers(), 'blue');
  clock.advance(5000);
  await until(async () => !(await caller.call({ timeoutMs: 100 })).name, 'a call to miss blue');
  await controlPlane.push(routes('late', 'main'));
  await caller.untilAnswers('blue');
});

testBothVariants(t, 'aggregates come and go at any depth without a gap', async (t, apiType) => {
  const [a, b, c, spare] = await startBackends(t, 'a', 'b', 'c', 'spare');
  const resources = [
    aggregate('main', 'a', 'spare'),
    edsCluster('a', [a]),
    edsCluster('spare', [spare]),
  ];
  const { caller, controlPlane } = await serve(t, { apiType, manualClock: true }, resources);
  const load = caller.startLoad();
  await load.more(5, 'a');
  await controlPlane.push(aggregate('a', 'b'));
  await controlPlane.waitForSubscription(ClusterType, 'b');
  await load.more(20, 'a');
  await controlPlane.push(edsCluster('b', [b]));
  await load.more(5, 'b');
  await controlPlane.waitForUnsubscription(EndpointsType, 'a');
  await controlPlane.push(renamed('late'));
  await controlPlane.remove(cluster('b'));
  await load.more(20, 'b');
  await controlPlane.push(endpoints('late', [c]));
  await load.more(5, 'c');
  const { failures, answers } = await load.stop();
  t.same([failures, answers.spare], [[], undefined]);
  await controlPlane.waitForUnsubscription(ClusterType, 'spare');
});

testBothVariants(
  t,
  'strict DNS follows its records, and outlasts an outage',
  async (t, apiType) => {
    const [one, two] = await startTwins(t);
    const records = { 'orders.test': [one.host] };
    const asked = fakeDns(t, records);
    const main = inlineCluster('main', 'STRICT_DNS', [`orders.test:${one.port}`], {
      dns_refresh_rate: '2s',
    });
    const { caller, clock, warnings } = await serve(t, { apiType, manualClock: true }, main);
    t.same(await caller.tally(4), { one: 4 });
    records['orders.test'] = [two.host, one.host];
    clock.advance(2000);
    await caller.untilAnswers('two');
    t.same(await caller.tally(10), { one: 5, two: 5 });
    t.equal(one.connections, 1);

    records['orders.test'] = 'outage';
    clock.advance(2000);
    await until(() => warnings.some(line => /"orders.test" in DNS: EAI_AGAIN/.test(line)));
    t.same(await caller.tally(10), { one: 5, two: 5 });

    delete records['orders.test'];
    clock.advance(1000);
    await caller.untilFails(/"orders.test" in DNS: ENOTFOUND/);
    records['orders.test'] = [two.host];
    clock.advance(1000);
    await caller.untilAnswers('two');
    t.same(await caller.tally(10), { two: 10 });
    caller.close();
    // Its clusters are let go in a microtask, which no real timer could come before.
    await Promise.resolve();
    clock.advance(60_000);
    t.equal(asked.length, 5, 'a closed channel looks nothing up');
  },
);

t.test('a DNS cluster that is edited during an outage keeps its last answer', async t => {
  const blue = await startBackend(t, 'blue');
  const records = { 'orders.test': [blue.host] };
  fakeDns(t, records);
  const every = dns_refresh_rate =>
    inlineCluster('main', 'STRICT_DNS', [`orders.test:${blue.port}`], { dns_refresh_rate });
  const { caller, controlPlane, warnings } = await serve(t, { manualClock: true }, every('2s'));
  await caller.whoAnswers();
  records['orders.test'] = 'outage';
  await controlPlane.push(every('3s'));
  await until(() => warnings.some(line => /EAI_AGAIN/.test(line)));
  t.same(await caller.tally(20), { blue: 20 });
});

t.test('logical DNS keeps its last address when the records go', async t => {
  const blue = await startBackend(t, 'blue');
  const records = { 'orders.test': [blue.host] };
  fakeDns(t, records);
  const main = inlineCluster('main', 'LOGICAL_DNS', [`orders.test:${blue.port}`]);
  const { caller, clock, warnings } = await serve(t, { manualClock: true }, main);
  await caller.whoAnswers();
  delete records['orders.test'];
  clock.advance(5000);
  await until(() => warnings.some(line => /ENOTFOUND/.test(line)));
  t.same(await caller.tally(10), { blue: 10 });
});

t.test("with Istio's DNS settings, a changed record is followed within 5 s", async t => {
  const [one, two] = await startTwins(t);
  const records = { 'orders.test': [one.host] };
  fakeDns(t, records);
  const main = inlineCluster('main', 'STRICT_DNS', [`orders.test:${one.port}`], {
    dns_refresh_rate: '60s',
    respect_dns_ttl: true,
    dns_jitter: '0.100s',
    typed_dns_resolver_config: cares({ udp_max_queries: 100 }),
  });
  const { caller, clock } = await serve(t, { manualClock: true }, main);
  t.equal(await caller.whoAnswers(), 'one');
  records['orders.test'] = [two.host];
  clock.advance(5100);
  await caller.untilAnswers('two');
  t.same(await caller.tally(4), { two: 4 });
});

t.test('the DNS servers that a cluster names are asked, wherever it names them', async t => {
  const [one, two] = await startTwins(t);
  const systemAsked = fakeDns(t, { 'orders.test': [two.host] });
  const server = await startDnsServer(t, { 'orders.test': [one.host] });
  const resolvers = [socketOf(server)];
  const typed = { typed_dns_resolver_config: cares({ resolvers }) };
  for (const [title, fields] of Object.entries({
    dns_resolvers: { dns_resolvers: resolvers },
    dns_resolution_config: { dns_resolution_config: { resolvers } },
    typed_dns_resolver_config: typed,
    DnsCluster: dnsCluster({ ...typed, dns_lookup_family: 'V4_PREFERRED' }),
  })) {
    const main = inlineCluster('main', 'STRICT_DNS', [`orders.test:${one.port}`], fields);
    const { caller } = await serve(t, {}, main);
    t.equal(await caller.whoAnswers(), 'one', title);
  }
  t.same(systemAsked, []);
});

t.test('use_resolvers_as_fallback asks them only where the system has no server', async t => {
  const [one, two] = await startTwins(t);
  fakeDns(t, { 'orders.test': [two.host] });
  const resolvers = [socketOf(await startDnsServer(t, { 'orders.test': [one.host] }))];
  const main = inlineCluster('main', 'STRICT_DNS', [`orders.test:${one.port}`], {
    typed_dns_resolver_config: cares({ resolvers, use_resolvers_as_fallback: true }),
  });
  let systemServer;
  t.capture(dns.promises.Resolver.prototype, 'getServers', () => [systemServer]);
  for (const [server, expected] of Object.entries({ '127.0.0.53': 'two', '127.0.0.1': 'one' })) {
    systemServer = server;
    t.equal(await (await serve(t, {}, main)).caller.whoAnswers(), expected);
  }
});

t.test('filter_unroutable_families asks for the families that this host has', async t => {
  const blue = await startBackend(t, 'blue');
  fakeDns(t, { 'orders.test': [blue.host] });
  const { lookup } = dns;
  const hints = [];
  dns.lookup = (host, options, done) => {
    if (host === 'orders.test') hints.push(options.hints);
    lookup(host, options, done);
  };
  for (const filter_unroutable_families of [false, true]) {
    const main = inlineCluster('main', 'STRICT_DNS', [`orders.test:${blue.port}`], {
      typed_dns_resolver_config: cares({ filter_unroutable_families }),
    });
    await (await serve(t, {}, main)).caller.whoAnswers();
  }
  t.same([...new Set(hints)], [0, dns.ADDRCONFIG]);
});

t.test("a named server's TTLs and the failure rate say when to ask again", async t => {
  const [one, two] = await startTwins(t);
  const records = { 'orders.test': [one.host] };
  const server = await startDnsServer(t, records, { ttl: 30 });
  const settings = dnsCluster({
    typed_dns_resolver_config: cares({ resolvers: [socketOf(server)] }),
    dns_lookup_family: 'V4_ONLY',
    dns_refresh_rate: '1s',
    respect_dns_ttl: true,
    dns_failure_refresh_rate: { base_interval: '10s' },
  });
  const main = inlineCluster('main', 'STRICT_DNS', [`orders.test:${one.port}`], settings);
  const { caller, clock } = await serve(t, { manualClock: true }, main);
  t.equal(await caller.whoAnswers(), 'one');
  delete records['orders.test'];
  clock.advance(29_000);
  t.same(await caller.tally(5), { one: 5 });
  t.equal(server.queries, 1, 'the record is still alive');
  clock.advance(1000);
  await caller.untilFails(/"orders.test" in DNS: ENOTFOUND/);
  records['orders.test'] = [two.host];
  clock.advance(7900);
  await caller.tally(5);
  t.equal(server.queries, 2);
  clock.advance(4200);
  await caller.untilAnswers('two');
});

t.test('no_default_search_domain asks for the name as it stands', async t => {
  const blue = await startBackend(t, 'blue');
  const asked = fakeDns(t, { 'orders.test.': [blue.host] });
  const main = inlineCluster('main', 'LOGICAL_DNS', [`orders.test:${blue.port}`], {
    dns_resolution_config: { dns_resolver_options: { no_default_search_domain: true } },
  });
  t.equal(await (await serve(t, {}, main)).caller.whoAnswers(), 'blue');
  t.same(asked, ['orders.test.']);
});

t.test('logical DNS uses one of its addresses, and moves on if that fails', async t => {
  const [one, two] = await startTwins(t);
  fakeDns(t, { 'orders.test': [one.host, two.host] });
  const main = inlineCluster('main', 'LOGICAL_DNS', [`orders.test:${one.port}`]);
  const { caller } = await serve(t, {}, main);
  t.equal(Object.keys(await caller.tally(10)).length, 1);
  await one.stop();
  await caller.untilAnswers('two');
  await one.start();
  await two.stop();
  await caller.untilAnswers('one');
});

t.test('a name that does not resolve, or is never answered, fails calls and says so', async t => {
  const blue = await startBackend(t, 'blue');
  const records = { 'slow.test': 'silence' };
  const asked = fakeDns(t, records);
  const at = name => inlineCluster('main', 'LOGICAL_DNS', [`${name}:${blue.port}`]);
  const { caller, clock, controlPlane } = await serve(t, { manualClock: true }, at('orders.test'));
  t.match((await caller.failure()).details, /"main" cannot resolve "orders.test".*ENOTFOUND/);
  records['orders.test'] = [blue.host];
  clock.advance(1000);
  await caller.untilAnswers('blue');
  await controlPlane.push(at('slow.test'));
  await until(() => asked.includes('slow.test'));
  t.equal(await caller.whoAnswers(), 'blue');
  clock.advance(15_000);
  await caller.untilFails(/"slow.test" in DNS: no answer in 15 s/);
});

testBothVariants(t, 'an endpoint may be a Unix socket', async (t, apiType) => {
  const blue = await startBackend(t, 'blue');
  const path = scratch(t)('blue.sock');
  const server = net.createServer(socket => blue.accept(socket)).listen(path);
  t.teardown(() => void server.close());
  await once(server, 'listening');
  const resources = [cluster('main'), rawEndpoints('main', { address: { pipe: { path } } })];
  const { caller } = await serve(t, { apiType }, resources);
  t.equal(await caller.whoAnswers(), 'blue');
});

testBothVariants(t, 'an endpoint with several addresses counts once', async (t, apiType) => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const dead = [await refusingAddress(t), await startSilentListener(t)];
  const endpoint = (first, ...others) => ({
    address: socketOf(first),
    additional_addresses: others.map(other => ({ address: socketOf(other) })),
  });
  const resources = [cluster('main'), rawEndpoints('main', endpoint(...dead, a), endpoint(b))];
  const { caller, controlPlane } = await serve(t, { apiType }, resources);
  await caller.untilAnswers(['a', 'b']);
  await controlPlane.push(rawEndpoints('main', endpoint(b), endpoint(a, ...dead)));
  t.same(await caller.tally(10), { a: 5, b: 5 });
  t.equal(a.connections, 1, 'reordering its addresses keeps its connection');
  const { errorDetail } = await controlPlane.push(
    rawEndpoints('main', endpoint(a, b), endpoint(b)),
  );
  t.match(errorDetail.message, `lb_endpoints[1] repeats the address ${b.address}`);
});

t.test('an endpoint whose addresses all refuse fails calls with the reason', async t => {
  const [first, second] = [await refusingAddress(t), await refusingAddress(t)];
  const both = { address: socketOf(first), additional_addresses: [{ address: socketOf(second) }] };
  const { caller } = await serve(t, {}, cluster('main'), rawEndpoints('main', both));
  t.match((await caller.failure()).details, /"main" cannot connect.*ECONNREFUSED/);
});

t.test('only a trusted server can rewrite the authority', async t => {
  const blue = await startBackend(t, 'blue');
  const resources = [
    routes('orders', [route('main', { action: { auto_host_rewrite: true } })]),
    cluster('main'),
    rawEndpoints('main', { address: socketOf(blue), hostname: 'blue.internal' }),
  ];
  const authorityWith = async (serverFeatures, apiType) => {
    const { controlPlane, client } = await startMesh(t, { serverFeatures, apiType });
    await controlPlane.push(listener('orders'), resources);
    await client.whoAnswers('orders');
    return blue.lastCall.authority;
  };
  t.equal(await authorityWith([]), 'orders');
  t.equal(await authorityWith(['trusted_xds_server']), 'blue.internal');
  t.equal(await authorityWith(['trusted_xds_server'], 'DELTA_GRPC'), 'blue.internal');
});

t.test('a cluster that cannot be used as written is rejected by field', async t => {
  const blue = await startBackend(t, 'blue');
  const { caller, controlPlane } = await serve(t, {}, inlineCluster('main', 'STATIC', [blue]));
  await caller.whoAnswers();
  const lb_endpoints = [{ endpoint: { address: { pipe: { path: `${scratch(t)('a')}\0b` } } } }];
  const nul = { cluster_name: 'main', endpoints: [{ lb_endpoints }] };
  for (const [resource, text] of [
    [aggregate('main'), 'cluster_type.typed_config.clusters is empty'],
    [inlineCluster('main', 'STATIC', ['db.test:80']), '"db.test", not an IP address'],
    [inlineCluster('main', 'STRICT_DNS', ['a b:80']), '"a b", not a host name'],
    [inlineCluster('main', 'LOGICAL_DNS', ['a.test:1', 'b.test:1']), 'one endpoint'],
    [cluster('main', { type: 'STATIC', load_assignment: nul }), 'pipe.path contains a NUL'],
    [inlineCluster('main', 'ORIGINAL_DST', []), 'type is ORIGINAL_DST'],
    [cluster('main', { type: undefined }), 'type must be EDS'],
    [cluster('main', { lrs_server: { ads: {} } }), 'lrs_server must be `self`'],
    [cluster('main', { outlier_detection: { max_ejection_percent: 101 } }), 'is 101, above 100'],
  ]) {
    t.match((await controlPlane.push(resource)).errorDetail?.message, text);
  }
  t.equal(await caller.whoAnswers(), 'blue');
});
