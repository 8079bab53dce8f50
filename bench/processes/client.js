// The process under test. Its argument says which library, if any, it registers.
const { setImmediate: nextTurn, setTimeout: pause } = require('node:timers/promises');
const grpc = require('@grpc/grpc-js');
const { PATIENCE_MS, cpu, cpuWhenIdle, heap, until } = require('../support/meter');
const { serve } = require('../support/worker');

const PATH = '/bench.Service/Call';
const REQUEST = Buffer.from('request');
const contender = process.argv[2];

const mesh = contender === 'xds-mesh' ? require('xds-mesh') : undefined;
const xds = mesh && new mesh.XdsClient();
mesh?.register({ client: xds });
if (contender === 'bare') require('../support/bare-xds').register();
if (contender === 'linkerd') require('xds-mesh/linkerd').register();
if (contender === 'grpc-js-xds') require('@grpc/grpc-js-xds').register();

const channels = new Map();
let load;
let updates = 0;

function call(target, path) {
  if (!channels.has(target)) {
    const options = { 'grpc.enable_http_proxy': 0 };
    channels.set(target, new grpc.Client(target, grpc.credentials.createInsecure(), options));
  }
  return new Promise((resolve, reject) => {
    const done = (error, answer) => (error ? reject(error) : resolve(answer));
    channels.get(target).makeUnaryRequest(path ?? PATH, bytes => bytes, String, REQUEST, done);
  });
}

const inParallel = (count, work) => Promise.all(Array.from({ length: count }, work));

serve({
  /** Makes the `[target, path]` calls all at once, and gives their answers. */
  callEach: calls => Promise.all(calls.map(([target, path]) => call(target, path))),

  /** Calls until each of `addresses` has answered, and throws if any other does. */
  async reach(target, addresses, path) {
    const missing = new Set(addresses);
    await until(async () => {
      const answer = await call(target, path);
      if (!addresses.includes(answer)) throw new Error('The wrong backend answered');
      missing.delete(answer);
      return missing.size === 0;
    }, 'every backend to answer');
  },

  /** In microseconds. `expected` is the address that should answer, or a list of them. */
  async cpuPerCall(target, path, count, expected) {
    const allowed = new Set([expected].flat());
    const before = cpu();
    let left = count;
    await inParallel(10, async () => {
      while (left-- > 0) {
        if (!allowed.has(await call(target, path))) throw new Error('The wrong backend answered');
      }
    });
    return ((cpu() - before) * 1000) / count;
  },

  startLoad(target, concurrency) {
    const state = { failures: 0, answers: new Set(), stopped: false, longestStall: 0 };
    const deadline = performance.now() + PATIENCE_MS;
    let last = performance.now();
    const ticker = setInterval(() => {
      state.longestStall = Math.max(state.longestStall, performance.now() - last);
      last = performance.now();
    }, 1);
    const done = inParallel(concurrency, async () => {
      while (!state.stopped && performance.now() < deadline) {
        await call(target).then(
          answer => state.answers.add(answer),
          () => (state.failures++, pause(1)),
        );
      }
    });
    load = { state, done: done.then(() => clearInterval(ticker)) };
  },

  loadReaches: address =>
    until(() => pause(20).then(() => load.state.answers.has(address)), address),

  async stopLoad() {
    await pause(5);
    load.state.stopped = true;
    await load.done;
    return { failures: load.state.failures, longestStall: load.state.longestStall };
  },

  closeChannels() {
    for (const channel of channels.values()) channel.close();
    channels.clear();
  },

  cpuWhenIdle,
  heap,

  /**
   * Watches the clusters `prefix0` to `prefix<count - 1>`, by name or by wildcard, and gives the
   * time until all have arrived. Names are added 500 a turn, or this loop would be the stall.
   */
  async watchClusters(prefix, count, wildcard) {
    const start = performance.now();
    const goal = updates + count;
    const onUpdate = (_, name) => name.startsWith(prefix) && updates++;
    if (wildcard) xds.watch(mesh.ClusterType, '*').on('update', onUpdate);
    for (let i = 0; i < count && !wildcard; i++) {
      xds.watch(mesh.ClusterType, prefix + i).on('update', onUpdate);
      if (i % 500 === 499) await nextTurn();
    }
    await until(() => pause(2).then(() => updates >= goal), `${count} clusters`);
    return performance.now() - start;
  },

  updates: () => updates,

  /** How many routes, clusters and endpoints a target has, once all have arrived. */
  async ready(name) {
    const { virtualHost, clusters } = await xds.ready(name);
    const localities = [...clusters.values()].flatMap(({ endpoints }) => endpoints.priorities[0]);
    const endpoints = localities.reduce((sum, locality) => sum + locality.endpoints.length, 0);
    return { routes: virtualHost.routes.length, clusters: clusters.size, endpoints };
  },
});
