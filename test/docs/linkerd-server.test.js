'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const path = require('node:path');
const t = require('tap');
const L = require('../support/linkerd');
const { ORDERS, call, until } = require('../support/linkerd-server');

const page = fs.readFileSync(path.join(__dirname, '../../docs/linkerd-server.md'), 'utf8');
const programs = [...page.matchAll(/```js\r?\n(.*?)```/gs)].map(([, text]) => text);

t.test("the page's servers greet their caller, and exit when they are told to", async t => {
  t.equal(programs.length, 2);
  for (const program of programs) {
    const linkerd = await L.startLinkerd(t);
    const onLoopback = program.replace('port: 8080', "port: 0, host: '127.0.0.1'");
    const child = spawn(process.execPath, ['--input-type=module', '-e', onLoopback], {
      env: linkerd.env({ account: 'orders', INBOUND_LISTEN_ADDR: '127.0.0.1:0' }),
      cwd: __dirname,
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    t.teardown(() => child.kill('SIGKILL'));
    await until(() => linkerd.inbound.requests.length > 0, 'the watch');
    const [{ port }] = linkerd.inbound.requests;
    linkerd.inbound.set(port, L.server({ authorizations: [L.authz()] }));
    t.equal(String(await once(child.stdout, 'data')), `Serving on ${port}\n`);
    const socket = await linkerd.dial({ port, identity: ORDERS });
    const session = http2.connect('http://orders', { createConnection: () => socket });
    t.match((await call(session)).body, `Hello, ${L.identityOf('web')}`);
    child.kill('SIGTERM');
    t.same(await once(child, 'exit'), [0, null]);
  }
});
