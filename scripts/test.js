// Runs the test files, each in a process of its own, and ends with "N passed, N failed".
//
//   node scripts/test.js [--suite library|programs|interop] [file or folder...]
//
// The tests are tap's, and `npx tap` runs them too. But its runner loads source maps and records
// every module in each process, which adds half again to the time of this suite.
const { execFile } = require('node:child_process');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { parseArgs } = require('node:util');

const ROOT = path.join(__dirname, '..');
const TESTS = path.join(ROOT, 'test');

// Most tests spend a part of their time waiting. The interop tests' peers need the cores themselves.
const SIDE_BY_SIDE = { jobs: os.availableParallelism() + 1, timeoutSeconds: 120 };
/** The folders of test/ that each suite has. `library` has the rest. */
const SUITES = {
  library: { folders: [], ...SIDE_BY_SIDE },
  programs: { folders: ['cli', 'docs', 'examples', 'fuzz', 'limits'], ...SIDE_BY_SIDE, jobs: 2 },
  interop: { folders: ['interop'], jobs: 1, timeoutSeconds: 1200 },
};

const { values, positionals } = parseArgs({
  options: { suite: { type: 'string', default: 'library' } },
  allowPositionals: true,
});
const suite = SUITES[values.suite];
if (!suite) throw new Error(`The suites are ${Object.keys(SUITES).join(', ')}`);
const { jobs, timeoutSeconds } = suite;

function isInSuite(file) {
  const [folder] = path.relative(TESTS, file).split(path.sep);
  return (
    suite === (Object.values(SUITES).find(each => each.folders.includes(folder)) ?? SUITES.library)
  );
}

function findFiles(place) {
  if (!fs.statSync(place).isDirectory()) return [path.resolve(place)];
  return fs
    .readdirSync(place, { recursive: true })
    .map(file => path.resolve(place, file))
    .filter(file => file.endsWith('.test.js'))
    .sort();
}

function run(file) {
  const options = {
    cwd: ROOT,
    // Every process would parse the machine's extra roots as it starts. Only npm, in interop, needs them.
    env: {
      ...process.env,
      TAP_TIMEOUT: String(timeoutSeconds),
      ...(suite !== SUITES.interop && { NODE_EXTRA_CA_CERTS: undefined }),
    },
    timeout: (timeoutSeconds + 10) * 1000,
    killSignal: 'SIGKILL',
    maxBuffer: Infinity,
  };
  return new Promise(resolve => {
    execFile(process.execPath, [file], options, (error, stdout, stderr) =>
      resolve({ error, stdout, stderr }),
    );
  });
}

/** A file that crashes, hangs or has no test counts as one failure. */
function count({ error, stdout }) {
  const lines = stdout.match(/^(not )?ok .*/gm) ?? [];
  const ran = lines.filter(line => !/ # (SKIP|TODO)/.test(line));
  const passed = ran.filter(line => line.startsWith('ok')).length;
  return { passed, failed: Math.max(ran.length - passed, error || lines.length === 0 ? 1 : 0) };
}

async function main() {
  const files =
    positionals.length > 0 ? positionals.flatMap(findFiles) : findFiles(TESTS).filter(isInSuite);
  const total = { passed: 0, failed: 0 };
  async function work() {
    for (let file; (file = files.shift());) {
      const start = performance.now();
      const result = await run(file);
      const { passed, failed } = count(result);
      total.passed += passed;
      total.failed += failed;
      const seconds = ((performance.now() - start) / 1000).toFixed(1);
      const ending = result.error ? `, ended by ${result.error.signal ?? result.error.code}` : '';
      if (failed > 0) console.log(result.stdout + result.stderr);
      console.log(
        `${failed > 0 ? 'not ok' : 'ok'} ${path.relative(ROOT, file)} (${seconds} s${ending})`,
      );
    }
  }
  await Promise.all(Array.from({ length: jobs }, work));
  console.log(`${total.passed} passed, ${total.failed} failed`);
  process.exitCode = total.failed > 0 || total.passed === 0 ? 1 : 0;
}

main();
