// Child processes whose methods the benchmark calls. Each ends when its parent does.
const { fork } = require('node:child_process');
const path = require('node:path');

/** In the child: answers calls with `methods`. */
function serve(methods) {
  process.on('disconnect', () => process.exit());
  process.on('message', async ({ id, method, args }) => {
    try {
      process.send({ id, result: await methods[method](...args) });
    } catch (error) {
      process.send({ id, error: error.stack ?? String(error) });
    }
  });
}

/** In the parent: an object with the methods of bench/processes/`name`, and `stop()`. */
function startWorker(name, { args = [], env, execPath, execArgv = [] } = {}) {
  const child = fork(path.join(__dirname, '../processes', name), args, {
    env: { ...process.env, ...env },
    execPath,
    execArgv,
    stdio: ['ignore', 'ignore', 'pipe', 'ipc'],
  });
  const waiting = new Map();
  let calls = 0;
  let stderr = '';
  let death;
  child.stderr.on('data', text => (stderr = (stderr + text).slice(-2000)));
  child.on('message', ({ id, result, error }) => {
    if (error) waiting.get(id).reject(new Error(error));
    else waiting.get(id).resolve(result);
    waiting.delete(id);
  });
  const closed = new Promise(resolve => child.on('close', resolve)).then(code => {
    death = Object.assign(new Error(`${name} ended with ${code}: ${stderr}`), { crashed: true });
    for (const { reject } of waiting.values()) reject(death);
  });
  const stop = () => (child.kill(), closed);
  const call = (method, args) =>
    new Promise((resolve, reject) => {
      if (death) return reject(death);
      waiting.set(++calls, { resolve, reject });
      // A failure to send means that the child is ending, which rejects the call.
      child.send({ id: calls, method, args }, () => {});
    });
  const members = { stop, then: undefined };
  return new Proxy(members, {
    get: (_, method) => (method in members ? members[method] : (...args) => call(method, args)),
  });
}

/** Milliseconds on a clock that all processes share. */
const now = () => Number(process.hrtime.bigint()) / 1e6;

module.exports = { now, serve, startWorker };
