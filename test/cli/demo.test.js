'use strict';

const { execFile } = require('node:child_process');
const { once } = require('node:events');
const net = require('node:net');
const { promisify } = require('node:util');
const esbuild = require('esbuild');
const t = require('tap');
const { until } = require('../support/caller');
const { scratch } = require('../support/scratch');
const { start } = require('./command');

function accepts(port) {
  const socket = net.connect(port, '127.0.0.1');
  return once(socket, 'connect').then(
    () => socket.destroy(),
    () => false,
  );
}

for (const signal of ['SIGINT', 'SIGKILL']) {
  t.test(`the demo's application ends with it, after ${signal}`, async t => {
    const demo = start(t, ['demo']);
    const [, port] = await demo.sees(/HTTP on (\d+), gRPC on \d+/);
    t.ok(await accepts(port));
    demo.child.kill(signal);
    t.equal((await demo.ended).code, signal);
    await until(async () => !(await accepts(port)), 'its port to close');
  });
}

t.test(
  'from a bundle, the demo says why it leaves out its first act, and runs the rest',
  async t => {
    const outfile = scratch(t)('main.cjs', '');
    const entryPoints = [require.resolve('../../dist/cli/main.js')];
    await esbuild.build({ entryPoints, outfile, bundle: true, platform: 'node' });
    const { stdout } = await promisify(execFile)(process.execPath, [outfile, 'demo'], { env: {} });
    t.match(stdout, 'a bundle has no xds-mesh/auto');
    t.match(stdout, /\d+ calls to xds:\/\/\/orders from start to finish, 0 failed/);
  },
);
