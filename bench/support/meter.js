// What a process under test measures of itself, and what Linux says of another.
const fs = require('node:fs');
const { setTimeout: pause } = require('node:timers/promises');
const { setFlagsFromString } = require('node:v8');

const PATIENCE_MS = 120_000;

/** In milliseconds, on all threads. */
function cpu() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1000;
}

async function until(condition, what) {
  const deadline = performance.now() + PATIENCE_MS;
  while (!(await condition())) {
    if (performance.now() > deadline) throw new Error(`Gave up waiting for ${what}`);
  }
}

/** CPU time so far, once 50 ms have passed in which next to none was used. */
async function cpuWhenIdle() {
  await until(async () => {
    const before = cpu();
    await pause(50);
    return cpu() - before < 1;
  }, 'the process to fall idle');
  return cpu();
}

/** What survives a full collection, on the heap and in buffers. */
async function heap() {
  // Code that V8 drops between two readings would hide growth.
  setFlagsFromString('--no-flush-bytecode');
  // One reading can be 200 kB too high.
  let least = Infinity;
  for (let i = 0; i < 6; i++) {
    await pause(20);
    globalThis.gc();
    const { heapUsed, arrayBuffers } = process.memoryUsage();
    least = Math.min(least, heapUsed + arrayBuffers);
  }
  return least;
}

/** Another process's CPU time on all its threads, in ms. Linux gives each thread's in ns. */
function cpuOf(pid) {
  const ns = task => parseInt(fs.readFileSync(`/proc/${pid}/task/${task}/schedstat`, 'utf8'));
  return fs.readdirSync(`/proc/${pid}/task`).reduce((sum, task) => sum + ns(task) / 1e6, 0);
}

/** A line of a process's `smaps_rollup`, such as `Rss` or `Pss`, in MB. */
function memoryOf(pid, kind) {
  const text = fs.readFileSync(`/proc/${pid}/smaps_rollup`, 'utf8');
  return new RegExp(`^${kind}: +(\\d+)`, 'm').exec(text)[1] / 1024;
}

module.exports = { PATIENCE_MS, cpu, cpuOf, cpuWhenIdle, heap, memoryOf, until };
