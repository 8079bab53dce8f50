const { cluster, endpoints, route, routes, service } = require('xds-mesh/testing');
const { startEnvoy } = require('../../test/interop/envoy/process');
const { gatewayListener } = require('../../test/interop/envoy/shapes');
const { inline, staticCluster } = require('../../test/support/envoy');
const { cpuOf } = require('../support/meter');
const { OURS, PLAIN, Rig, meansInTurn, median, range } = require('../support/rig');

const PATH = '/orders/42';
const WIDTH = 10;

/** 60% prefixes, 30% exact paths, and 5% each regexes and header conditions. None matches PATH. */
function otherMatch(i) {
  if (i % 20 === 0) return { safe_regex: { regex: `/items${i}/[0-9]+` } };
  if (i % 20 > 7) return { prefix: `/service${i}/` };
  if (i % 20 > 1) return { path: `/pages/${i}` };
  return { prefix: '/', headers: [{ name: 'x-tenant', string_match: { exact: `tenant-${i}` } }] };
}

/** A client of the mesh, or of `address` if there is one. */
async function startClient(rig, address) {
  return rig.start('http-client.js', { args: address ? [address] : [], env: await rig.env() });
}

function throughput(metric, routeCount, { contenders, size }) {
  return Rig.run(async rig => {
    const [address, other] = await rig.start('http-backend.js').open(2);
    const list = range(routeCount - 1, i => route('other', { match: otherMatch(i) }));
    await rig.plane.push(
      service('orders', [address]),
      cluster('other'),
      endpoints('other', [other]),
    );
    await rig.plane.push(
      routes('orders', [...list, route('orders', { match: { prefix: '/orders/' } })]),
    );
    // Two processes that run the same code can differ by a tenth, so each side has several.
    const runs = [];
    for (const contender of range(size(4, 1), () => contenders(OURS, PLAIN)).flat()) {
      const client = await startClient(rig, contender === PLAIN && address);
      const batch = async () =>
        1 / (await client.batch(PATH, size(1000, 10), WIDTH, address)).perSecond;
      runs.push({ contender, batch });
    }
    const times = await meansInTurn(runs, size(25, 1));
    return times.map(([contender, seconds]) => [metric, contender, 1 / seconds]);
  });
}

exports.httpOneRoute = run => throughput('httpOneRoute', 1, run);
exports.httpManyRoutes = run => throughput('httpManyRoutes', run.size(1000, 21), run);

const sidecar = ({ contenders, size }) =>
  Rig.run(async rig => {
    const [address] = await rig.start('http-backend.js').open(1);
    await rig.plane.push(service('orders', [address]));
    const envoy = await startEnvoy({
      static_resources: {
        listeners: [gatewayListener('orders', { routes: [route('orders')] })],
        clusters: [inline(staticCluster('orders', [address]))],
      },
    });
    try {
      const runs = [];
      for (const contender of contenders(OURS, PLAIN)) {
        const proxied = contender === PLAIN;
        const client = await startClient(rig, proxied && `127.0.0.1:${envoy.ports.orders}`);
        const batch = async (count, width) => {
          const before = cpuOf(envoy.pid);
          const { cpuMs, latencyMs } = await client.batch(PATH, count, width, address);
          const total = cpuMs + (proxied ? cpuOf(envoy.pid) - before : 0);
          return { cpu: (1000 * total) / count, latency: 1000 * latencyMs };
        };
        await batch(size(20_000, 10), WIDTH);
        runs.push({ contender, batch, cpus: [], latencies: [] });
      }
      for (let i = 0; i < size(15, 1); i++) {
        for (const { batch, cpus, latencies } of runs) {
          latencies.push((await batch(size(500, 10), 1)).latency);
          cpus.push((await batch(size(2000, 10), WIDTH)).cpu);
        }
      }
      return runs.flatMap(({ contender, cpus, latencies }) => [
        ['sidecarLatency', contender, median(latencies)],
        ['sidecarCpu', contender, median(cpus)],
      ]);
    } finally {
      await envoy.stop();
    }
  });

if (process.env.ENVOY_BIN && process.platform === 'linux') exports.sidecar = sidecar;

exports.largeBody = ({ each, size }) =>
  each([OURS], async rig => {
    const [address] = await rig.start('http-backend.js').open(1);
    // Retries are on, so the gateway has a reason to keep the body.
    const action = { timeout: '0s', retry_policy: { retry_on: '5xx' } };
    await rig.plane.push(service('orders', [address]));
    await rig.plane.push(routes('orders', [route('orders', { action })]));
    const gateway = rig.start('gateway.js', { env: await rig.env() });
    const client = await startClient(rig, await gateway.open('orders'));
    await client.echo(size(2 ** 27, 2 ** 10));
    const before = await gateway.peakMemory();
    await client.echo(size(2 ** 30, 2 ** 22));
    const after = await gateway.peakMemory();
    return { bodyGrowth: after - before };
  });
