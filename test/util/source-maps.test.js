'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const t = require('tap');

t.test(
  'with source maps on, a stack trace names the source, in the core and outside it',
  async t => {
    const program = `
    const stackOf = run => { try { run(); } catch (error) { return error.stack; } };
    console.log(JSON.stringify([
      stackOf(() => new (require('xds-mesh').XdsClient)({ profile: 'none' })),
      stackOf(() => require('xds-mesh/http').createProxyHandler({})),
    ]));`;
    const args = ['--enable-source-maps', '-e', program];
    const { stdout } = await promisify(execFile)(process.execPath, args, { cwd: __dirname });
    t.match(JSON.parse(stdout), [/src.client.xds-client\.ts:\d+/, /src.http.proxy.index\.ts:\d+/]);
  },
);
