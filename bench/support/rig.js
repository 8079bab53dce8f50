// The processes of one round: a control plane, backends, and a client for each contender.
const { startWorker } = require('./worker');

const OURS = 'xds-mesh';
const INCUMBENT = 'grpc-js-xds';
const PLAIN = 'plain';

class Rig {
  #workers = [];

  static async run(body) {
    const rig = new Rig();
    try {
      rig.backends = rig.start('backends.js');
      rig.plane = rig.start('control-plane.js');
      await rig.plane.start();
      return await body(rig);
    } finally {
      await Promise.all(rig.#workers.map(worker => worker.stop()));
    }
  }

  static runMany(count, body, rigs = []) {
    return count === 0 ? body(rigs) : Rig.run(rig => Rig.runMany(count - 1, body, [...rigs, rig]));
  }

  async env(apiType, more) {
    const bootstrap = { ...(await this.plane.bootstrap(apiType)), ...more };
    // The incumbent needs a locality.
    bootstrap.node.locality = {};
    return {
      GRPC_XDS_BOOTSTRAP: undefined,
      GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrap),
      // Loading certificates would slow every start alike, and flatter the ratio.
      NODE_EXTRA_CA_CERTS: undefined,
    };
  }

  async client(contender, apiType) {
    const env = await this.env(apiType);
    return this.start('client.js', { args: [contender], env, execArgv: ['--expose-gc'] });
  }

  start(name, options) {
    const worker = startWorker(name, options);
    this.#workers.push(worker);
    return worker;
  }
}

const range = (length, make = i => i) => Array.from({ length }, (_, i) => make(i));

function median(values) {
  const sorted = [...values].sort((a, b) => a - b);
  return (sorted[sorted.length >> 1] + sorted[(sorted.length - 1) >> 1]) / 2;
}

const mean = values => values.reduce((sum, value) => sum + value, 0) / values.length;

/** Runs `measure` several times, one after another, and gives the median. */
async function medianOf(count, measure) {
  const values = [];
  for (let i = 0; i < count; i++) values.push(await measure(i));
  return median(values);
}

/**
 * Has `runs` take turns at a batch, and gives `[contender, mean]` pairs. They first take as many turns
 * to warm up: a process that sat idle while the others did so would cost twice as much for its next
 * few thousand calls.
 */
async function meansInTurn(runs, turns) {
  for (let i = 0; i < turns; i++) for (const { batch } of runs) await batch();
  const results = new Map(runs.map(({ contender }) => [contender, []]));
  for (let i = 0; i < turns; i++) {
    for (const { contender, batch } of runs) results.get(contender).push(await batch());
  }
  return [...results].map(([contender, values]) => [contender, mean(values)]);
}

/** The client's CPU time from the start of `change` until it has nothing left to do, in ms. */
async function cpuFor(client, change) {
  const before = await client.cpuWhenIdle();
  await change();
  return (await client.cpuWhenIdle()) - before;
}

module.exports = { INCUMBENT, OURS, PLAIN, Rig, cpuFor, meansInTurn, median, medianOf, range };
