// What a sidecar and xds-mesh each add to an Express service, in the live Istio rig.
// node [flags for every application] bench/istio/sidecar.js [--rounds N] [--library http|fetch]
const { parseArgs } = require('node:util');
const { Rig } = require('../../test/interop/istio/rig');
const { cpuOf, memoryOf } = require('../support/meter');
const { MACHINE, markdownTable, summarise } = require('../support/report');
const { median } = require('../support/rig');
const { startWorker } = require('../support/worker');

const WIDTH = 10;
const BATCHES = 15;
const GOAL = 0.5;
/** By name: `[label, unit]`. */
const METRICS = {
  cpu: ['CPU per request', ' µs'],
  latency: ['Median latency', ' µs'],
  Pss: ['Memory, proportional', ' MB'],
  Rss: ['Memory, resident', ' MB'],
};

const program = name => require.resolve(`../processes/istio-${name}`);
const sum = (pids, of) => pids.reduce((total, pid) => total + of(pid), 0);

/** Starts the application in each pod. All of them call the same backend, through its sidecar. */
function startContenders(rig, library) {
  const start = (name, scheme, upstream, flags = []) => {
    const pod = rig.pod(name);
    const node = [process.execPath, '--max-old-space-size=512', ...process.execArgv, ...flags];
    pod.start([...node, program('app'), upstream, library]);
    const pids = Object.values(pod.pids).filter(Boolean);
    return { pod, pids, origin: `${scheme}://${pod.ip}:8080`, cpus: [], latencies: [] };
  };
  return {
    plain: start('legacy', 'http', `http://${rig.pod('cart-v1').ip}:8080`),
    sidecar: start('web-sidecar', 'https', 'http://cart'),
    ours: start('web-mesh', 'https', 'http://cart', ['-r', 'xds-mesh/auto']),
  };
}

async function measure(rig, library) {
  const { command, env } = rig.pod('checkout').asApplication([process.execPath]);
  const [execPath, ...execArgv] = command;
  const caller = startWorker('istio-caller.js', { execPath, execArgv, env });
  const contenders = startContenders(rig, library);
  const all = Object.values(contenders);
  try {
    for (const { pod, origin } of all) {
      await pod.waitFor('app', () => caller.requests(origin, 1, 1));
      await caller.requests(origin, 20_000, WIDTH);
    }
    for (let i = 0; i < BATCHES; i++) {
      for (const { pids, origin, cpus, latencies } of all) {
        latencies.push(1000 * (await caller.requests(origin, 300, 1)));
        const before = sum(pids, cpuOf);
        await caller.requests(origin, 1000, WIDTH);
        cpus.push(sum(pids, cpuOf) - before);
      }
    }
    const figuresOf = ({ pids, cpus, latencies }) => ({
      cpu: median(cpus),
      latency: median(latencies),
      Pss: sum(pids, pid => memoryOf(pid, 'Pss')),
      Rss: sum(pids, pid => memoryOf(pid, 'Rss')),
    });
    return Object.fromEntries(
      Object.entries(contenders).map(([name, each]) => [name, figuresOf(each)]),
    );
  } finally {
    await Promise.all([caller.stop(), ...all.map(({ pod }) => pod.stop())]);
  }
}

function report(rounds, rig) {
  const rows = Object.entries(METRICS).map(([metric, [label, unit]]) => {
    const added = (round, name) => round[name][metric] - round.plain[metric];
    const column = (of, suffix = unit) => summarise(rounds.map(of), suffix);
    const ratio = column(round => added(round, 'ours') / added(round, 'sidecar'), '×');
    return [
      label,
      column(round => round.plain[metric]).text,
      column(round => added(round, 'sidecar')).text,
      column(round => added(round, 'ours')).text,
      ratio.text,
      `≤ ${GOAL}${ratio.value <= GOAL ? '' : ', **missed**'}`,
    ];
  });
  const head = ['', 'With no mesh', 'The sidecar adds', 'xds-mesh adds', 'Ratio', 'Goal'];
  const software = `Node ${process.versions.node} and Istio ${rig.istioVersion}`;
  return `${markdownTable(head, rows)}\n\nMedians of ${rounds.length} rounds on ${MACHINE}, with ${software}.`;
}

async function main() {
  const text = fallback => ({ type: 'string', default: fallback });
  const { values } = parseArgs({ options: { rounds: text('3'), library: text('http') } });
  if (!/^[1-9]\d*$/.test(values.rounds)) throw new Error('--rounds takes a count');
  if (!['http', 'fetch'].includes(values.library)) throw new Error('--library is http or fetch');
  const rig = await Rig.up();
  try {
    const [cart] = await rig.startPods('cart-v1', 'checkout', 'legacy', 'web-sidecar', 'web-mesh');
    cart.start([process.execPath, program('backend')]);
    await rig.settle(['cart-v1', 'web-sidecar']);
    const rounds = [];
    while (rounds.length < values.rounds) rounds.push(await measure(rig, values.library));
    console.log(report(rounds, rig));
  } finally {
    await rig.down();
  }
}

main().catch(error => {
  console.error(error);
  process.exitCode = 1;
});
