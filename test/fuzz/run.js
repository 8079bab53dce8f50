'use strict';

// The fuzzer: node test/fuzz/run.js [inputs for each target] [seed] [target...]
const { once } = require('node:events');
const { Worker } = require('node:worker_threads');

const HEAP_MB = 128;
/** Buffers are outside the heap, so the process is watched as well. */
const MAX_GROWTH_MB = 512;

/**
 * Starts a worker that is stopped if it outgrows its memory, or if the process spends `maxCpuMs` on
 * one input. CPU time, unlike the clock's, does not depend on how busy the machine is.
 */
async function startFuzzer({ module = './targets', maxCpuMs = 2000 } = {}) {
  const worker = new Worker(require.resolve('./worker'), {
    workerData: { module },
    // As small a stack as the main thread has.
    resourceLimits: { maxOldGenerationSizeMb: HEAP_MB, stackSizeMb: 1 },
    execArgv: [],
  });
  const [names] = await once(worker, 'message');
  const maxRss = process.memoryUsage.rss() + MAX_GROWTH_MB * 2 ** 20;
  /** How many inputs have been begun, and the size of the last, which is in `current`. */
  const progress = new Int32Array(new SharedArrayBuffer(8));
  const current = new Uint8Array(new SharedArrayBuffer(2 ** 20));

  async function fuzz(name, inputs, seed) {
    const stop = new AbortController();
    let begun;
    let since;
    const watchdog = setInterval(() => {
      if (begun !== progress[0]) [begun, since] = [progress[0], process.cpuUsage()];
      const { user, system } = process.cpuUsage(since);
      if (user + system > maxCpuMs * 1000) stop.abort(`one input took over ${maxCpuMs} ms`);
      if (process.memoryUsage.rss() > maxRss) stop.abort(`memory grew by ${MAX_GROWTH_MB} MiB`);
    }, 100);
    try {
      worker.postMessage({ name, inputs, seed, progress, current });
      return (await once(worker, 'message', { signal: stop.signal }))[0];
    } catch (error) {
      await worker.terminate();
      const fault = stop.signal.reason ?? error.stack;
      return { stopped: true, faults: [{ fault, input: current.slice(0, progress[1]) }] };
    } finally {
      clearInterval(watchdog);
    }
  }
  return { names, fuzz, close: () => worker.terminate() };
}

const describe = ({ fault, input }) => `${fault}\ninput: ${Buffer.from(input).toString('base64')}`;

async function main([inputs = 20_000, seed = 1, ...only]) {
  const { names, fuzz, close } = await startFuzzer();
  for (const name of only.length > 0 ? only : names) {
    const { accepted, faults, stopped } = await fuzz(name, Number(inputs), Number(seed));
    for (const fault of faults) console.log(`${name}: ${describe(fault)}\n`);
    if (faults.length > 0) process.exitCode = 1;
    if (stopped) break;
    console.log(`${name}: ${inputs} inputs, ${accepted} accepted, ${faults.length} faults`);
  }
  await close();
}

if (require.main === module) main(process.argv.slice(2));

module.exports = { describe, startFuzzer };
