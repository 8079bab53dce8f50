// Runs test files side by side, and ends with "N passed, N failed".
//
//   node scripts/test.js [--suite library|programs|interop] [--isolate] [file or folder...]
//
// Loading and warming up take half of a small file's time, so in the library's suite the files of a
// folder share a process. With `--isolate` each has its own, as does one with a comment that begins
// "Runs alone". The tests are tap's, and `npx tap` runs them too, but its runner loads source maps
// and records every module in each process, which adds half again to their time.
const { execFile } = require('node:child_process');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { parseArgs } = require('node:util');

const ROOT = path.join(__dirname, '..');
const TESTS = path.join(ROOT, 'test');
const LOAD_ALL = path.join(TESTS, 'support/load-all.js');

/** Every process would parse the machine's extra roots as it starts, and only npm needs them. */
const NO_EXTRA_ROOTS = { NODE_EXTRA_CA_CERTS: undefined };
/** `folders` are those of test/ that a suite has. `library` has the rest. */
const SUITES = {
  // Its tests spend a part of their time waiting.
  library: { folders: [], jobs: os.availableParallelism() + 1, seconds: 300, env: NO_EXTRA_ROOTS },
  programs: {
    folders: ['auto', 'cli', 'docs', 'examples', 'fuzz', 'limits'],
    jobs: 2,
    seconds: 120,
    env: NO_EXTRA_ROOTS,
  },
  interop: { folders: ['interop'], jobs: 1, seconds: 1200 },
};

const { values: options, positionals } = parseArgs({
  options: { suite: { type: 'string', default: 'library' }, isolate: { type: 'boolean' } },
  allowPositionals: true,
});
const suite = SUITES[options.suite];
if (!suite) throw new Error(`The suites are ${Object.keys(SUITES).join(', ')}`);

function suiteOf(file) {
  const [folder] = path.relative(TESTS, file).split(path.sep);
  return Object.values(SUITES).find(each => each.folders.includes(folder)) ?? SUITES.library;
}

function findFiles(place) {
  if (!fs.statSync(place).isDirectory()) return [path.resolve(place)];
  return fs
    .readdirSync(place, { recursive: true })
    .map(file => path.resolve(place, file))
    .filter(file => file.endsWith('.test.js'))
    .sort();
}

/** The name and files of each process. The largest come first, so that none is left to end alone. */
function toBatches(files) {
  const batches = new Map();
  for (const file of files) {
    const isAlone =
      options.isolate ||
      suiteOf(file) !== SUITES.library ||
      /^\/\/ Runs alone/m.test(fs.readFileSync(file, 'utf8'));
    const name = path.relative(ROOT, isAlone ? file : path.dirname(file));
    batches.set(name, [...(batches.get(name) ?? []), file]);
  }
  return [...batches].sort(([, a], [, b]) => b.length - a.length);
}

function run(files) {
  const settings = {
    cwd: ROOT,
    env: { ...process.env, ...suite.env, TAP_TIMEOUT: String(suite.seconds) },
    timeout: (suite.seconds + 10) * 1000,
    killSignal: 'SIGKILL',
    maxBuffer: Infinity,
  };
  const args = files.length > 1 ? [LOAD_ALL, ...files] : files;
  return new Promise(resolve => {
    execFile(process.execPath, args, settings, (error, stdout, stderr) =>
      resolve({ error, stdout, stderr }),
    );
  });
}

/** A process that crashes, hangs or has no test counts as one failure. */
function count({ error, stdout }) {
  const lines = stdout.match(/^(not )?ok .*/gm) ?? [];
  const ran = lines.filter(line => !/ # (SKIP|TODO)/.test(line));
  const passed = ran.filter(line => line.startsWith('ok')).length;
  return { passed, failed: Math.max(ran.length - passed, error || lines.length === 0 ? 1 : 0) };
}

/** Leaves out the tests that passed. Each begins at the margin, and ends there with its verdict. */
function failuresIn(stdout) {
  const tests = stdout.split(/^(?=# Subtest)/m);
  return tests.filter(test => !/^ok /m.test(test) || /^not ok /m.test(test)).join('');
}

async function main() {
  const batches = toBatches(
    positionals.length > 0
      ? positionals.flatMap(findFiles)
      : findFiles(TESTS).filter(file => suiteOf(file) === suite),
  );
  const total = { passed: 0, failed: 0 };
  async function work() {
    while (batches.length > 0) {
      const [name, files] = batches.shift();
      const start = performance.now();
      const result = await run(files);
      const { passed, failed } = count(result);
      total.passed += passed;
      total.failed += failed;
      const seconds = ((performance.now() - start) / 1000).toFixed(1);
      const ending = result.error ? `, ended by ${result.error.signal ?? result.error.code}` : '';
      if (failed > 0) console.log(failuresIn(result.stdout) + result.stderr);
      console.log(
        `${failed > 0 ? 'not ok' : 'ok'} ${name} (${passed} passed in ${seconds} s${ending})`,
      );
    }
  }
  await Promise.all(Array.from({ length: suite.jobs }, work));
  console.log(`${total.passed} passed, ${total.failed} failed`);
  process.exitCode = total.failed > 0 || total.passed === 0 ? 1 : 0;
}

main();
