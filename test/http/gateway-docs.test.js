'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const path = require('node:path');
const t = require('tap');
const { request, startGateway } = require('../support/gateway');

const ROOT = path.join(__dirname, '../..');
const page = fs.readFileSync(path.join(ROOT, 'docs/gateway.md'), 'utf8');
const examples = [...page.matchAll(/```js\n(.*?)```/gs)].map(([, code]) => code);
const TELL_PORT = `const own = typeof server === 'undefined' ? app.server : server;
own.on('listening', () => console.log(String(own.address().port)));`;

t.test("each of the page's examples proxies a request and an upgrade", async t => {
  const { controlPlane } = await startGateway(t, {
    upgrade_configs: [{ upgrade_type: 'websocket' }],
  });
  const bootstrap = JSON.stringify(controlPlane.bootstrap());
  t.equal(examples.length, 3);
  for (const code of examples) {
    const child = spawn(process.execPath, ['-e', code + TELL_PORT], {
      cwd: ROOT,
      env: { PORT: '0', GRPC_XDS_BOOTSTRAP_CONFIG: bootstrap },
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    t.teardown(() => child.kill());
    const port = Number(await once(child.stdout, 'data'));
    const { seen } = await request(port, '/api/items', { method: 'POST', body: 'hello' });
    t.same([seen.url, seen.body], ['/api/items', 'hello']);
    const headers = { connection: 'upgrade', upgrade: 'websocket' };
    t.equal((await request(port, '/api/chat', { headers })).seen.headers.upgrade, 'websocket');
  }
});
