'use strict';

const { spawn } = require('node:child_process');
const { EventEmitter, once } = require('node:events');
const path = require('node:path');
const { bin } = require('xds-mesh/package.json');
const { ControlPlane } = require('xds-mesh/testing');
const { scratch } = require('../support/scratch');

const BINARY = path.join(__dirname, '../..', bin['xds-mesh']);
const UNSET = ['NODE_OPTIONS', 'NO_COLOR', 'GRPC_XDS_BOOTSTRAP', 'GRPC_XDS_BOOTSTRAP_CONFIG'];
const shellWord = word => `'${word.replaceAll("'", "'\\''")}'`;

/** Starts the real command, with `pty` on a pseudo-terminal. It is ended with the test. */
function start(t, args, { env, pty } = {}) {
  const words = [process.execPath, BINARY, ...args];
  const [file, ...rest] = pty
    ? ['script', '-qec', `exec ${words.map(shellWord).join(' ')}`, '/dev/null']
    : words;
  const clean = Object.fromEntries(UNSET.map(name => [name, undefined]));
  const child = spawn(file, rest, { env: { ...process.env, ...clean, TERM: 'xterm', ...env } });
  t.teardown(() => child.kill('SIGKILL'));

  const output = { stdout: '', stderr: '' };
  const news = new EventEmitter();
  let hasEnded = false;
  let read = 0;
  for (const name of Object.keys(output)) {
    child[name].setEncoding('utf8').on('data', text => {
      output[name] += text;
      news.emit('news');
    });
  }
  const ended = once(child, 'close').then(([code, signal]) => {
    hasEnded = true;
    news.emit('news');
    return { code: signal ?? code, ...output };
  });
  return {
    child,
    ended,
    /** Waits for a match in what has been printed since the last `mark`. */
    async sees(pattern) {
      for (;;) {
        const match = pattern.exec(output.stdout.slice(read));
        if (match) return match;
        if (hasEnded) throw new Error(`no ${pattern} in:\n${output.stdout}${output.stderr}`);
        await once(news, 'news');
      }
    },
    mark: () => void (read = output.stdout.length),
    interrupt: () => (child.kill('SIGINT'), ended),
  };
}

const run = (t, args, options) => start(t, args, options).ended;

/** A control plane with these resources, and the arguments that point a command at it. */
async function serving(t, resources, { apiType, ...options } = {}) {
  const controlPlane = await ControlPlane.start(options);
  t.teardown(() => controlPlane.close());
  await controlPlane.push(resources);
  const file = scratch(t)('bootstrap.json', JSON.stringify(controlPlane.bootstrap({ apiType })));
  return { controlPlane, at: ['--bootstrap', file] };
}

const jsonLines = text =>
  text
    .trimEnd()
    .split('\n')
    .map(line => JSON.parse(line));

module.exports = { jsonLines, run, serving, start };
