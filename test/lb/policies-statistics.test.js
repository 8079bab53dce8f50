'use strict';

// These need more hosts, clients and picks than sockets allow, so they drive the policies directly.

const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { createPolicy } = require('../../dist/lb/policies');
const { seededRandom } = require('../support/mesh');

const range = length => Array.from({ length }, (_, index) => index);
const near = (t, actual, expected, slack) =>
  t.ok(Math.abs(actual - expected) <= slack, `${actual} is within ${slack} of ${expected}`);

/** One locality of ready hosts with these weights. */
function hostsOf(weights, { zone = 0, localityWeight = 1, hashKey = '' } = {}) {
  const locality = { weight: localityWeight, endpoints: [] };
  return weights.map((weight, index) => {
    const address = `10.${zone}.${index >> 8}.${index & 255}:80`;
    const endpoint = { address, weight, hashKey, health: 'HEALTHY' };
    locality.endpoints.push(endpoint);
    return { address, weight, endpoint, locality, state: 'ready', activeCalls: 0 };
  });
}
const equalHosts = (count, options) => hostsOf(Array(count).fill(1), options);
const localitiesOf = hosts => [...new Set(hosts.map(host => host.locality))];

function start(name, settings, hosts, seed = 1) {
  const clock = new ManualClock();
  let changed;
  const loaded = new Promise(resolve => (changed = resolve));
  const policy = createPolicy({ name, settings }, { clock, random: seededRandom(seed), changed });
  policy.setHosts?.(hosts, localitiesOf(hosts));
  return { policy, clock, loaded };
}

const hashPolicies = [{ kind: 'header', name: 'key' }];
const picks = (policy, hosts, count) =>
  range(count).map(key => policy.pick(hosts, { hashPolicies, header: () => String(key) }));
const countOf = (picked, host) => picked.filter(other => other === host).length;

const MAGLEV = { tableSize: 65_537, localityWeights: true };
const RING = { minSize: 4096, maxSize: 4096, localityWeights: true };

/** How many of a Maglev table's slots each host has. */
async function slotCounts(hosts, settings = MAGLEV) {
  const { policy, loaded } = start('maglev', settings, hosts);
  // A table that takes long is built in slices.
  if (!policy.pick(hosts, { hash: 0n })) await loaded;
  const counts = new Map(hosts.map(host => [host, 0]));
  for (const slot of range(settings.tableSize)) {
    const host = policy.pick(hosts, { hash: BigInt(slot) });
    counts.set(host, counts.get(host) + 1);
  }
  return [...counts.values()];
}

t.test('a pick waits for the hash function, and is told when it has loaded', async t => {
  const hosts = equalHosts(1);
  const { policy, loaded } = start('ring_hash', RING, hosts);
  t.same(picks(policy, hosts, 1), [undefined]);
  await loaded;
  t.equal(picks(policy, hosts, 1)[0], hosts[0]);
});

t.test('a large ring is built in slices, and the last one serves meanwhile', async t => {
  const hosts = equalHosts(4);
  let changed;
  const built = () => new Promise(resolve => (changed = resolve));
  const settings = { ...RING, minSize: 131_072, maxSize: 131_072 };
  const policy = createPolicy({ name: 'ring_hash', settings }, { changed: () => changed() });
  policy.setHosts(hosts, []);
  t.same(picks(policy, hosts, 1), [undefined], 'the first pick waits');
  await built();
  const before = picks(policy, hosts, 100);
  const [gone, ...left] = hosts;
  policy.setHosts(left, []);
  const during = picks(policy, left, 100);
  t.ok(during.every((host, i) => (before[i] === gone ? left.includes(host) : host === before[i])));
  policy.close();
});

t.test('Maglev is even to within one slot, and follows weights', async t => {
  t.same(new Set(await slotCounts(equalHosts(100))), new Set([655, 656]));
  (await slotCounts(hostsOf([1, 2, 5]))).forEach((count, i) =>
    near(t, count, (65_537 * [1, 2, 5][i]) / 8, 2),
  );
});

t.test('Maglev fills its table whatever the weights and keys', async t => {
  const skewed = await slotCounts(hostsOf([2 ** 31, ...Array(10_000).fill(1)]));
  t.same([skewed[0], new Set(skewed.slice(1))], [55_537, new Set([1])]);
  t.same(new Set(await slotCounts(equalHosts(10_000, { hashKey: 'same' }))), new Set([6, 7]));
  t.same(await slotCounts(equalHosts(3), { tableSize: 2 }), [1, 1, 0]);
});

t.test('when one host of 50 leaves, few of the other hosts’ keys move', async t => {
  for (const [name, settings, most] of [
    ['maglev', MAGLEV, 0.01],
    ['ring_hash', RING, 0.03],
  ]) {
    const hosts = equalHosts(50);
    const { policy } = start(name, settings, hosts);
    const before = picks(policy, hosts, 20_000);
    const [gone] = hosts.splice(20, 1);
    policy.setHosts(hosts, localitiesOf(hosts));
    const after = picks(policy, hosts, 20_000);
    const moved =
      before.filter((host, key) => host !== gone && host !== after[key]).length / 20_000;
    t.equal(countOf(after, gone), 0);
    t.ok(moved < most, `${name} moved ${moved}`);
  }
});

t.test('a table is kept while its hosts and weights are the same, in any order', async t => {
  const hosts = equalHosts(5);
  const { policy } = start('maglev', MAGLEV, hosts);
  picks(policy, hosts, 1);
  const { table } = policy;
  policy.setHosts(hosts.toReversed(), localitiesOf(hosts));
  t.ok(table && policy.table === table);
  const heavier = hostsOf([1, 1, 1, 1, 96]);
  policy.setHosts(heavier, localitiesOf(heavier));
  near(t, countOf(picks(policy, heavier, 1000), heavier[4]), 960, 25);
});

t.test('a locality’s share of a ring is its weight, however many hosts it has', async t => {
  const hosts = [...equalHosts(1, { localityWeight: 3 }), ...hostsOf([50, 70], { zone: 1 })];
  near(
    t,
    countOf(picks(start('ring_hash', RING, hosts).policy, hosts, 10_000), hosts[0]),
    7500,
    300,
  );
});

t.test('slow start follows its curve, and starts again only after a failure', async t => {
  for (const aggression of [0.5, 1, 2]) {
    const hosts = equalHosts(2);
    const fresh = Object.assign(hosts[1], { state: 'connecting' });
    const slowStart = { windowMs: 1000, aggression, minimum: 0.1 };
    const { policy, clock } = start('round_robin', { slowStart }, hosts);
    const connect = previous =>
      policy.hostChanged(Object.assign(fresh, { state: 'ready' }), previous);
    const expect = weight =>
      near(t, countOf(picks(policy, [...hosts], 1000), fresh), (1000 * weight) / (1 + weight), 2);
    connect('connecting');
    for (const progress of [0, 0.25, 0.5, 0.75, 1, 1.25]) {
      expect(Math.min(1, Math.max(0.1, progress ** (1 / aggression))));
      clock.advance(250);
    }
    connect('connecting');
    expect(1);
    connect('failed');
    expect(0.1);
  }
});

t.test('a host that starts from a weight of zero is not forgotten', async t => {
  const hosts = equalHosts(2);
  const slowStart = { windowMs: 1000, aggression: 1, minimum: 0 };
  const { policy, clock } = start('round_robin', { slowStart }, hosts.slice(0, 1));
  policy.hostChanged(hosts[1], 'connecting');
  t.equal(countOf(picks(policy, hosts, 100), hosts[1]), 0);
  clock.advance(500);
  near(t, countOf(picks(policy, hosts, 300), hosts[1]), 100, 1);
});

t.test('endpoint weights hold when the hosts are updated before every pick', async t => {
  const hosts = hostsOf([1, 2, 7]);
  const { policy } = start('round_robin', { endpointWeights: true }, hosts);
  const picked = range(1000).map(() => policy.pick([...hosts]));
  for (const host of hosts) near(t, countOf(picked, host), host.weight * 100, 2);
});

t.test('weighted least request divides a weight by the calls in flight', async t => {
  const hosts = hostsOf([2, 1]);
  hosts[0].activeCalls = 7;
  const { policy } = start(
    'least_request',
    { endpointWeights: true, choiceCount: 2, bias: 1 },
    hosts,
  );
  near(t, countOf(picks(policy, hosts, 1000), hosts[0]), 200, 2);
});

t.test('a full scan shares calls among the least busy hosts alone', async t => {
  const hosts = equalHosts(4);
  hosts[0].activeCalls = 1;
  const picked = picks(start('least_request', { choiceCount: 'all' }, hosts).policy, hosts, 3000);
  t.equal(countOf(picked, hosts[0]), 0);
  for (const host of hosts.slice(1)) near(t, countOf(picked, host), 1000, 100);
});

t.test('shuffling spreads clients over hosts by weight', async t => {
  const hosts = hostsOf([1, 3, 6]);
  const chosen = range(2000).map(seed => {
    const { policy } = start('pick_first', { shuffle: true }, hosts, seed);
    for (const host of hosts) host.pinned = true;
    policy.state({ ready: 3 });
    return policy.pick(hosts);
  });
  for (const host of hosts) near(t, countOf(chosen, host), host.weight * 200, 80);
});

t.test(
  'subsets are even across clients, and one host’s change alters at most one place',
  async t => {
    const hosts = equalHosts(21);
    const settings = { size: 5, child: { name: 'round_robin', settings: {} } };
    const clients = range(1000).map(seed => start('random_subsetting', settings, [], seed).policy);
    const subsetsOf = listed => clients.map(policy => policy.select(listed, localitiesOf(listed)));
    const before = subsetsOf(hosts.slice(1));
    for (const host of hosts.slice(1)) near(t, countOf(before.flat(), host), 250, 55);
    for (const listed of [hosts, hosts.slice(2).reverse()]) {
      const after = subsetsOf(listed);
      const kept = after.map((subset, i) => subset.filter(host => before[i].includes(host)).length);
      t.same(new Set(after.map(subset => subset.length)), new Set([5]));
      t.same(new Set(kept), new Set([4, 5]));
    }
  },
);
