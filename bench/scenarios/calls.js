const assert = require('node:assert/strict');
const { cluster, endpoints, route, routes, service } = require('xds-mesh/testing');
const { INCUMBENT, OURS, PLAIN, Rig, meansInTurn, median, range } = require('../support/rig');

const PATH = '/bench.Service/Call';
const TARGET = 'xds:///orders';
const FLIPS = 59;

/** 85% exact paths, and 5% each prefixes, regexes and header conditions. None matches PATH. */
function otherMatch(i) {
  if (i % 20 === 0) return { prefix: `/bench.Service${i}/` };
  if (i % 20 === 1) return { safe_regex: { regex: `/bench\\.Service${i}/Get[A-Z].*` } };
  if (i % 20 > 2) return { path: `/bench.Service/Method${i}` };
  return { prefix: '/', headers: [{ name: 'x-tenant', string_match: { exact: `tenant-${i}` } }] };
}

/** Short batches in turn, so that a slow spell of the machine falls on all alike. */
function cpuPerCall(metric, routeCount, { contenders, size }) {
  return Rig.run(async rig => {
    const [address, other] = await rig.backends.open(2);
    const list = range(routeCount - 1, i => route('other', { match: otherMatch(i) }));
    await rig.plane.push(
      service('orders', [address]),
      cluster('other'),
      endpoints('other', [other]),
    );
    await rig.plane.push(routes('orders', [...list, route('orders', { match: { path: PATH } })]));
    // Two processes that run the same code can differ by more than the goal allows.
    const all = contenders(OURS, PLAIN, INCUMBENT);
    const close = all.filter(contender => contender !== INCUMBENT);
    const runs = [];
    for (const contender of [...all, ...range(size(3, 0), () => close).flat()]) {
      const client = await rig.client(contender);
      const target = contender === PLAIN ? address : TARGET;
      const batch = () => client.cpuPerCall(target, PATH, size(300, 10), address);
      runs.push({ contender, batch });
    }
    const costs = await meansInTurn(runs, size(40, 1));
    return costs.map(([contender, cost]) => [metric, contender, cost]);
  });
}

exports.oneRoute = run => cpuPerCall('callOneRoute', 1, run);
exports.manyRoutes = run => cpuPerCall('callManyRoutes', run.size(1000, 21), run);

/** Resolves with a function that flips the route once, and gives the time that it took. */
async function prepareFlips(rig, contender, size) {
  const [first, ...addresses] = await rig.backends.open(1 + size(FLIPS, 2));
  const clusters = addresses.map((at, i) => [cluster(`c${i}`), endpoints(`c${i}`, [at])]);
  await rig.plane.push(service('orders', [first]), clusters);
  const client = await rig.client(contender === PLAIN ? 'bare' : contender);
  await client.cpuPerCall(TARGET, PATH, size(3000, 10), first);
  await rig.plane.warmUp(size(300, 1));
  return async i => {
    await client.startLoad(TARGET, 1);
    await client.loadReaches(addresses[i - 1] ?? first);
    const pushedAt = await rig.plane.push(routes('orders', `c${i}`));
    await client.loadReaches(addresses[i]);
    const { failures } = await client.stopLoad();
    if (contender === OURS) assert.equal(failures, 0);
    return { ms: (await rig.backends.firstCallAt(addresses[i])) - pushedAt, failures };
  };
}

/** The limit here is a client that makes the same exchanges and checks nothing. */
exports.flip = ({ contenders, size }) => {
  const all = contenders(OURS, PLAIN, INCUMBENT);
  return Rig.runMany(all.length, async rigs => {
    const runs = [];
    for (const [i, contender] of all.entries()) {
      runs.push({ contender, flip: await prepareFlips(rigs[i], contender, size), results: [] });
    }
    for (let i = 0; i < size(FLIPS, 2); i++) {
      for (const { flip, results } of runs) results.push(await flip(i));
    }
    return runs.flatMap(({ contender, results }) => [
      ['flipTime', contender, median(results.map(({ ms }) => ms))],
      ['flipFailures', contender, results.reduce((sum, { failures }) => sum + failures, 0)],
    ]);
  });
};
