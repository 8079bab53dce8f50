'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const https = require('node:https');
const path = require('node:path');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { chainOf, request, socketListener, startGateway } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { createPod, startIstiod } = require('../support/istiod');
const { callerTls, downstreamTls } = require('../support/sidecar');

const ROOT = path.join(__dirname, '../..');
const page = fs.readFileSync(path.join(ROOT, 'docs/gateway.md'), 'utf8');
const blocks = [...page.matchAll(/```js\n(.*?)```/gs)].map(([, code]) => code);
const isForIstio = code => code.includes('IstioClient');
const examples = blocks.filter(code => !isForIstio(code));
const TELL_PORT = `const own = typeof server === 'undefined' ? app.server : server;
own.on('listening', () => console.log(String(own.address().port)));`;

async function launch(t, code, env) {
  const child = spawn(process.execPath, ['-e', code + TELL_PORT], {
    cwd: ROOT,
    env: { PORT: '0', ...env },
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  t.teardown(() => child.kill());
  return Number(await once(child.stdout, 'data'));
}

t.test("the page's Istio gateway serves HTTPS with the Listener's certificate", async t => {
  const istiod = await startIstiod(t);
  const [, ...rest] = service('edge', [await startHttpBackend(t)]);
  const chain = chainOf({}, { transport_socket: downstreamTls({ mutual: false }) });
  await istiod.controlPlane.push({ ...socketListener(chain), name: '0.0.0.0_8443' }, rest);
  const port = await launch(t, blocks.find(isForIstio), createPod(t, istiod).env);
  const secure = { transport: https, servername: 'shop.example', ...callerTls() };
  t.equal((await request(port, '/items', secure)).seen.url, '/items');
});

t.test("each of the page's examples proxies a request and an upgrade", async t => {
  const { controlPlane } = await startGateway(t, {
    upgrade_configs: [{ upgrade_type: 'websocket' }],
  });
  const bootstrap = JSON.stringify(controlPlane.bootstrap());
  t.equal(examples.length, 3);
  for (const code of examples) {
    const port = await launch(t, code, { GRPC_XDS_BOOTSTRAP_CONFIG: bootstrap });
    const { seen } = await request(port, '/api/items', { method: 'POST', body: 'hello' });
    t.same([seen.url, seen.body], ['/api/items', 'hello']);
    const headers = { connection: 'upgrade', upgrade: 'websocket' };
    t.equal((await request(port, '/api/chat', { headers })).seen.headers.upgrade, 'websocket');
  }
});
