// How soon a process is ready, and how much memory it holds, as Services are added to the live rig.
// node bench/istio/scale.js [--rounds N] [--ports http|tcp|unnamed|mixed]
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { parseArgs } = require('node:util');
const { Rig, until } = require('../../test/interop/istio/rig');
const { memoryOf } = require('../support/meter');
const { MACHINE, format, markdownTable, summarise } = require('../support/report');
const { startWorker } = require('../support/worker');

const SIZES = [10, 1000];
const NODE = [process.execPath, '--max-old-space-size=512'];
const GOALS = { times: 3, moreMb: 30 };
/** The names that the Services give their one port, in turn. Istio takes its protocol from that. */
const PORT_NAMES = {
  http: ['http'],
  tcp: ['tcp'],
  unnamed: ['main'],
  mixed: ['http', 'http', 'http', 'http', 'http', 'http', 'grpc', 'grpc', 'tcp', 'main'],
};
const PORTS = { http: 80, grpc: 7070, tcp: 5432, main: 8000 };

/** A Service with three endpoints, which nothing dials. */
function serviceOf(i, portNames) {
  const name = `service-${i}`;
  const port = portNames[i % portNames.length];
  const endpoints = [1, 2, 3].map(k => ({ addresses: [`10.245.${i >> 6}.${(i % 64) * 4 + k}`] }));
  return [
    {
      apiVersion: 'v1',
      kind: 'Service',
      metadata: { name },
      spec: { ports: [{ name: port, port: PORTS[port], targetPort: 8080 }] },
    },
    {
      apiVersion: 'discovery.k8s.io/v1',
      kind: 'EndpointSlice',
      metadata: { name, labels: { 'kubernetes.io/service-name': name } },
      addressType: 'IPv4',
      ports: [{ name: port, port: 8080 }],
      endpoints,
    },
  ];
}

async function growTo(rig, size, portNames) {
  const { length: present } = await rig.kubernetes.list('/api/v1/services');
  const added = Array.from({ length: size - present }, (_, i) => serviceOf(present + i, portNames));
  await Promise.all(added.map(objects => rig.apply(objects)));
  await until(`istiod to know ${size} Services`, async () => {
    return (await rig.debug('registryz')).length >= size;
  });
}

/** The time runs from the process's start, and the memory is read after one request with a call out. */
async function measure(pod, watcher) {
  const startedAt = Date.now();
  const app = require.resolve('../processes/istio-app');
  const preloads = ['-r', require.resolve('../processes/report-heap'), '-r', 'xds-mesh/auto'];
  const scratch = fs.mkdtempSync(path.join(os.tmpdir(), 'xds-mesh-scale-'));
  const env = { HEAP_REPORT: path.join(scratch, 'heap') };
  const pid = pod.start([...NODE, ...preloads, app, 'http://cart', 'http'], { env });
  try {
    const readyAt = await watcher.whenOk(`http://${pod.ip}:15021/healthz/ready`);
    await watcher.whenOk(`http://${pod.ip}:8080/orders/1`);
    const mb = memoryOf(pid, 'Rss');
    process.kill(pid, 'SIGUSR2');
    const reported = () =>
      fs.existsSync(env.HEAP_REPORT) && fs.readFileSync(env.HEAP_REPORT, 'utf8');
    await until('the live heap', reported);
    return { ms: readyAt - startedAt, mb, heapMb: reported() / 2 ** 20 };
  } finally {
    await pod.stop();
    fs.rmSync(scratch, { recursive: true });
  }
}

function report(rounds, rig, ports) {
  const columns = (metric, unit) =>
    rounds.map(results =>
      summarise(
        results.map(result => result[metric]),
        unit,
      ),
    );
  const verdict = (value, goal, unit) => [
    `${format(value)}${unit}`,
    `≤ ${goal}${unit}${value <= goal ? '' : ', **missed**'}`,
  ];
  const [times, sizes] = [columns('ms', ' ms'), columns('mb', ' MB')];
  const heaps = columns('heapMb', ' MB');
  const texts = cells => cells.map(({ text }) => text);
  const rows = [
    ['Until ready', ...texts(times), ...verdict(times[1].value / times[0].value, GOALS.times, '×')],
    ['Resident', ...texts(sizes), ...verdict(sizes[1].value - sizes[0].value, GOALS.moreMb, ' MB')],
    ['Live heap', ...texts(heaps), `${format(heaps[1].value - heaps[0].value)} MB`, ''],
  ];
  const head = ['', ...SIZES.map(size => `${format(size)} Services`), 'Growth', 'Goal'];
  const software = `Node ${process.versions.node} and Istio ${rig.istioVersion}`;
  return `${markdownTable(head, rows)}\n\nMedians of ${rounds[0].length} rounds with ${ports} ports on ${MACHINE}, with ${software}.`;
}

async function main() {
  const text = fallback => ({ type: 'string', default: fallback });
  const { values } = parseArgs({ options: { rounds: text('5'), ports: text('http') } });
  if (!/^[1-9]\d*$/.test(values.rounds)) throw new Error('--rounds takes a count');
  if (!Object.hasOwn(PORT_NAMES, values.ports)) {
    throw new Error(`--ports is one of ${Object.keys(PORT_NAMES).join(', ')}`);
  }
  const rig = await Rig.up();
  let watcher;
  try {
    const [cart, legacy, web] = await rig.startPods('cart-v1', 'legacy', 'web-mesh');
    cart.start([process.execPath, require.resolve('../processes/istio-backend')]);
    const { command, env } = legacy.asApplication([process.execPath]);
    watcher = startWorker('istio-watcher.js', {
      execPath: command[0],
      execArgv: command.slice(1),
      env,
    });
    const rounds = [];
    for (const size of SIZES) {
      await growTo(rig, size, PORT_NAMES[values.ports]);
      await rig.settle(['cart-v1']);
      // The first fills istiod's caches, as the other pods of a mesh would have.
      await measure(web, watcher);
      const results = [];
      while (results.length < values.rounds) results.push(await measure(web, watcher));
      rounds.push(results);
    }
    console.log(report(rounds, rig, values.ports));
  } finally {
    await watcher?.stop();
    await rig.down();
  }
}

main().catch(error => {
  console.error(error);
  process.exitCode = 1;
});
