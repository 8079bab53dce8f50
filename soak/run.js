'use strict';

// Steady calls through a mesh that keeps changing and failing. README.md has the method.
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { setTimeout: sleep } = require('node:timers/promises');
const { InvalidArgumentError, program } = require('commander');
const { FAULTS, caughtUp } = require('./faults');
const { Mesh } = require('./mesh');
const { judge, table } = require('./verdict');
const { PATIENCE_MS, until } = require('./wait');

const PAGE = path.join(__dirname, '../docs/performance.md');
const FIGURES = /(?<=<!-- soak -->\n)[^]*(?=<!-- \/soak -->)/;
const CALLS_PER_SECOND = 950;
/** What a full run must hold. A shorter one needs only a fault of each kind. */
const FULL = { seconds: 1200, calls: 1_000_000, faults: 500 };
const SAMPLES = 40;
const MAX_SHOWN = 20;

const between = (least, most) => text => {
  const value = Number(text);
  if (Number.isInteger(value) && value >= least && value <= most) return value;
  throw new InvalidArgumentError(`It must be a whole number from ${least} to ${most}.`);
};

function seededPick(seed) {
  let state = seed;
  return list => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return list[Math.floor((state / 2 ** 32) * list.length)];
  };
}

/** Every kind once, in a random order, over and over. */
function* shuffled(kinds, pick) {
  for (;;) {
    const left = [...kinds];
    while (left.length > 0) yield left.splice(left.indexOf(pick(left)), 1)[0];
  }
}

async function soak(mesh, { seconds, seed, faultsPerMinute }, log) {
  const faults = new Map(Object.keys(FAULTS).map(name => [name, 0]));
  const quota =
    seconds >= FULL.seconds
      ? { calls: FULL.calls, faults: FULL.faults }
      : { calls: 1, faults: faults.size };
  const bad = { failed: 0, wrong: 0 };
  let [during, count] = ['Start', 0];
  await mesh.start(CALLS_PER_SECOND, (kind, text) => {
    if (++bad[kind] <= MAX_SHOWN) log(`${kind} in fault ${count} (${during}): ${text}`);
  });

  const since = performance.now();
  const elapsed = () => (performance.now() - since) / 1000;
  const calls = async () => (await mesh.each(client => client.progress())).reduce((a, b) => a + b);
  const isDone = async () =>
    elapsed() >= seconds && count >= quota.faults && (await calls()) >= quota.calls;
  // A client that has died fails the next fault, with the cause.
  const sample = () => mesh.each(client => client.sample()).catch(() => {});
  const sampler = setInterval(sample, (seconds * 1000) / SAMPLES);
  const ticker = setInterval(() => log(`${Math.round(elapsed())} s: ${count} faults`), 60_000);

  const pick = seededPick(seed);
  for (const kind of shuffled([...faults.keys()], pick)) {
    const due = (count * 60) / faultsPerMinute;
    await sleep(Math.max(0, due - elapsed()) * 1000);
    // A machine that has fallen behind gets overtime in which to meet the quota.
    if ((await isDone()) || elapsed() > overtime(seconds)) break;
    [during, count] = [kind, count + 1];
    await FAULTS[kind](mesh, pick).catch(cause => {
      throw new Error(`Fault ${count} (${kind}) did not end: ${cause.message}`, { cause });
    });
    faults.set(kind, faults.get(kind) + 1);
  }
  clearInterval(sampler);
  clearInterval(ticker);

  during = 'End';
  await caughtUp(mesh);
  const result = { seconds: elapsed(), faults, bad, quota };
  const unclosed = [];
  await mesh.each(client => client.close().catch(error => unclosed.push(error.message)));
  await until(() => mesh.ledger.backlog === 0, 'the last load reports');
  const { rows, problems } = await judge(mesh, result);
  return { rows, problems: [...unclosed, ...problems] };
}

const overtime = seconds => 1.25 * seconds + 120;

function write({ seconds, seed, faultsPerMinute }, figures) {
  const command = `npm run soak -- --seconds ${seconds} --seed ${seed} --faults-per-minute ${faultsPerMinute}`;
  const machine = `${os.availableParallelism()} cores (${os.cpus()[0].model.trim()}), ${os.type()} and Node ${process.versions.node}`;
  const text = `\n\`${command}\`, on ${machine}:\n\n${figures}\n\n`;
  const page = fs.readFileSync(PAGE, 'utf8');
  if (!FIGURES.test(page)) throw new Error(`${PAGE} has no <!-- soak --> markers`);
  fs.writeFileSync(
    PAGE,
    page.replace(FIGURES, () => text),
  );
}

function fail(message) {
  console.error(message);
  process.exit(1);
}

async function main() {
  const options = program
    .name('npm run soak --')
    .option('--seconds <n>', 'how long to run', between(10, 43_200), FULL.seconds)
    .option('--seed <n>', 'chooses the faults and their order', between(0, 2 ** 32 - 1), 1)
    .option('--faults-per-minute <n>', 'the most to start', between(26, 6000), 30)
    .option('--write', 'put the figures of a run that passes in docs/performance.md')
    .parse()
    .opts();

  const mesh = new Mesh();
  process.on('exit', () => mesh.destroy());
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) {
    process.on(signal, () => process.exit(128 + os.constants.signals[signal]));
  }
  setTimeout(fail, overtime(options.seconds) * 1000 + 3 * PATIENCE_MS, 'The soak has hung');

  const { rows, problems } = await soak(mesh, options, console.error);
  console.log(table(rows));
  if (problems.length > 0) fail(problems.join('\n'));
  if (options.write) write(options, table(rows));
  process.exit(0);
}

main().catch(error => fail(error.message));
