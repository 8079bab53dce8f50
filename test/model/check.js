const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const fc = require('fast-check');

function setting(name, fallback) {
  const value = Number(process.env[name] || fallback);
  if (!Number.isSafeInteger(value) || value < 1) throw new Error(`${name} must be 1 or more`);
  return value;
}

class Counts {
  add(key, by = 1) {
    this[key] = (this[key] ?? 0) + by;
  }
}

/** Resolves with what `body` counted. Rejects with the first case that fails, shrunk, as JSON. */
async function check(arbitrary, numRuns, body) {
  const seed = setting('MODEL_SEED', 1);
  const counts = new Counts();
  const property = fc.asyncProperty(arbitrary, async each => void (await body(each, counts)));
  const result = await fc.check(property, { seed, numRuns });
  if (!result.failed) return { seed, cases: result.numRuns, ...counts };
  const { errorInstance: cause, counterexample } = result;
  const where = `Case ${result.numRuns} from seed ${seed}`;
  throw new Error(`${where}: ${cause.message}\n${JSON.stringify(counterexample[0])}`, { cause });
}

/** In a process of its own, since tap's async hooks slow it and it replaces grpc-js's Channel. */
async function checkInMemory(subject) {
  const script = require.resolve('./in-memory');
  const { stdout } = await promisify(execFile)(process.execPath, [script, subject]);
  return JSON.parse(stdout);
}

module.exports = { check, checkInMemory, setting };
