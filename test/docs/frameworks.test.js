'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const path = require('node:path');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const t = require('tap');
const { WebSocket } = require('ws');
const { ControlPlane } = require('xds-mesh/testing');
const { CALLERS } = require('../inbound/support');
const S = require('../support/sidecar');
const { bearer, createIssuer, jwtFilter } = require('../support/tokens');
const { blocksIn } = require('./manual');

const issuer = createIssuer();
const claim_to_headers = [{ header_name: 'x-user', claim_name: 'sub' }];
const webOnly = S.allowing({ authenticated: { principal_name: { exact: 'spiffe://shop/web' } } });
const HTTP = S.manager('http', {
  upgrade_configs: [{ upgrade_type: 'websocket' }],
  filters: [
    jwtFilter({ shop: issuer.provider({ claim_to_headers }) }),
    S.named('rbac', 'filters.http.rbac.v3.RBAC', webOnly),
  ],
});

const dial = (port, name) => tls.connect({ port, host: '127.0.0.1', ...S.callerTls(name) });

/** Each makes one request as `name`, and gives the greeting, or else the status of the refusal. */
const ask = (version, target, type, body) => async (port, name) => {
  const socket = dial(port, name);
  await once(socket, 'secureConnect');
  const headers = { ...bearer(issuer.sign()), ...(type && { 'content-type': type }) };
  const answer = await CALLERS[version](socket)(target, headers, body && 'POST').end(body);
  socket.destroy();
  return answer.body.match(/Hello[\w ,:/]*/)?.[0] ?? answer.headers['grpc-status'] ?? answer.status;
};
const page = version => [ask(version, '/'), 403];
const json = version => [ask(version, '/shop.Orders/Get', 'application/json', '{}'), 403];
const grpc = [ask('HTTP/2', '/shop.Orders/Get', 'application/grpc', Buffer.alloc(5)), '7'];
const webSocket = (port, name) => {
  const options = { ...S.callerTls(name), headers: bearer(issuer.sign()) };
  return once(new WebSocket(`wss://127.0.0.1:${port}`, options), 'message').then(
    ([data]) => `${data}`,
    ({ message }) => Number(message.slice(-3)),
  );
};
const bytes = (port, name) => text(dial(port, name)).catch(() => '');

const both = [page('HTTP/1.1'), page('HTTP/2')];
const connect = [json('HTTP/1.1'), json('HTTP/2'), grpc];
/** The page's programs, each by a word that it has, and sometimes in a form that its prose offers. */
const PROGRAMS = [
  { word: 'express', ways: both, greeting: 'Hello, ann at spiffe://shop/web' },
  { word: 'Fastify', ways: both },
  { word: 'Fastify', ways: [page('HTTP/2')], edit: ['Fastify()', 'Fastify({ http2: true })'] },
  { word: 'Koa', ways: both },
  { word: 'getHttpServer', ways: both },
  { word: 'Transport.GRPC', ways: [grpc] },
  { word: 'nice-grpc', ways: [grpc] },
  { word: 'connectNodeAdapter', ways: connect },
  { word: 'connectNodeAdapter', ways: connect, edit: ["'node:http2'", "'node:http'"] },
  { word: 'WebSocketServer', ways: [[webSocket, 403]] },
  {
    word: 'node:net',
    ways: [[bytes, '']],
    greeting: 'Hello, spiffe://shop/web',
    filters: [S.networkRbac(webOnly), S.tcpProxy()],
  },
];
const blocks = blocksIn('js').filter(({ page }) => page === 'docs/frameworks.md');

t.test('every program of the page is run', async t => {
  const unrun = blocks.filter(({ text }) => !PROGRAMS.some(({ word }) => text.includes(word)));
  t.same(unrun, []);
});

for (const { word, ways, edit = ['', ''], greeting = 'Hello, ann', filters = [HTTP] } of PROGRAMS) {
  t.test(`the program with ${edit[1] || word} greets one caller and refuses another`, async t => {
    const controlPlane = await ControlPlane.start();
    t.teardown(() => controlPlane.close());
    const filter_chains = [{ filters, transport_socket: S.downstreamTls() }];
    const program = blocks
      .find(({ text }) => text.includes(word))
      .text.replace(...edit)
      .replace('await serve(', 'const served = await serve(')
      .replace('port: 8080', "port: 0, host: '127.0.0.1', listener: 'in'");
    const report = 'process.send(served.port); await served.ready(); process.send("ready");';
    const child = spawn(process.execPath, ['--input-type=module', '-e', program + report], {
      env: { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) },
      cwd: path.join(__dirname, 'frameworks'),
      stdio: ['ignore', 'ignore', 'pipe', 'ipc'],
    });
    t.teardown(() => child.kill('SIGKILL'));
    const failed = text(child.stderr).then(output => Promise.reject(new Error(output)));
    const message = () => Promise.race([once(child, 'message'), failed]);
    const [port] = await message();
    await Promise.all([
      message(),
      controlPlane.push(S.inboundListener('in', port, { filter_chains })),
    ]);
    for (const [send, refusal] of ways) {
      t.same([await send(port, 'web'), await send(port, 'ads')], [greeting, refusal]);
    }
  });
}
