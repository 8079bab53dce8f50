'use strict';

const { execFile } = require('node:child_process');
const http2 = require('node:http2');
const { promisify } = require('node:util');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { startOrders, track } = require('../../support/forwarding');
const { serve, start } = require('../../support/http-upstream');
const { startRawHttp1, startRawHttp2 } = require('../../support/raw-backends');

const H2 = { http2_protocol_options: {} };
const GET = { origin: 'http://orders', path: '/', method: 'GET' };
const OK = 'HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok';
const ok = f => [f.head(200), f.data('ok', true)];
const stall = ms => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
const text = async (dispatcher, options) =>
  (await dispatcher.request({ ...GET, ...options })).body.text();

async function play(...scene) {
  const node = [process.execPath, '--expose-gc', require.resolve('./host-survives'), ...scene];
  const limited = ['-c', 'ulimit -n 256 && exec "$@"', 'sh', ...node];
  return JSON.parse((await promisify(execFile)('sh', limited)).stdout);
}

t.test('a malformed HTTP/2 response after a GOAWAY does not abort the process', async t => {
  t.equal(await play('malformedAfterGoaway'), 'UPSTREAM_FAILED');
});

t.test('nor does a session that died of a protocol error stay in memory', async t => {
  t.equal(await play('deadSessions'), '0 of 1');
});

for (const version of ['http1', 'http2']) {
  t.test(`a lack of descriptors is not held against an endpoint (${version})`, async t => {
    const unreachable = 'ENDPOINTS_UNREACHABLE';
    t.same(await play('noDescriptors', version), ['ok', unreachable, unreachable, 'ok']);
  });
}

t.test(
  'a request given to a connection that a protocol error has ended goes elsewhere',
  async t => {
    const backend = await startRawHttp2(t, ok);
    const { dispatcher } = await startOrders(t, { cluster: H2, backends: () => [backend] });
    await text(dispatcher);
    const [socket] = backend.sockets;
    // DATA on stream 0, which the client answers with a GOAWAY.
    const goaway = new Promise(resolve => (backend.onGoaway = resolve));
    socket.write(Buffer.alloc(9));
    await goaway;
    t.equal(await text(dispatcher, { method: 'POST', body: 'once' }), 'ok');
    t.same([backend.requests, backend.connections], [2, 2]);
  },
);

t.test('an HTTP/2 server that stops reading is not taken for dead, nor holds up close', async t => {
  const backend = await startRawHttp2(t, (_, socket) => {
    // It opens both windows wide, so that the upload fills the socket.
    const window = [0x7f, 0, 0, 0];
    socket.write(Buffer.from([0, 0, 4, 8, 0, 0, 0, 0, 0, ...window]));
    socket.pause().write(Buffer.from([0, 0, 4, 8, 0, 0, 0, 0, 1, ...window]));
  });
  const options = { cluster: H2, backends: () => [backend], manualClock: true };
  const { dispatcher, clock } = await startOrders(t, options);
  const upload = track(text(dispatcher, { method: 'PUT', body: Buffer.alloc(32 * 1024 * 1024) }));
  await until(() => backend.requests === 1, 'the request');
  await until(() => upload.state !== 'pending' || void clock.advance(300), 'it to end');
  t.match(upload.value, { code: 'UPSTREAM_TIMEOUT' });
  await t.resolves(dispatcher.close());
});

t.test('an HTTP/2 server that allows no streams and hangs up is not dialled for ever', async t => {
  const server = http2.createServer({ settings: { maxConcurrentStreams: 0 } });
  server.on('session', session => session.on('localSettings', () => session.destroy()));
  const backend = await serve(t, server);
  const { dispatcher } = await startOrders(t, { cluster: H2, backends: () => [backend] });
  await t.rejects(text(dispatcher), { code: 'UPSTREAM_FAILED' });
  t.equal(backend.connections, 1);
});

for (const [version, startRaw, cluster, answer] of [
  ['HTTP/1.1', startRawHttp1, {}, socket => void socket.write(OK)],
  ['HTTP/2', startRawHttp2, H2, (f, socket) => void socket.write(Buffer.concat(ok(f)))],
]) {
  t.test(`${version}: a response that came during our own stall is not late`, async t => {
    const backend = await startRaw(t, answer);
    const { dispatcher, push } = await start(t);
    await push(service('orders', [backend], { cluster }));
    await text(dispatcher);
    backend.answer = (...args) => void (answer(...args), stall(300));
    const headers = { 'x-envoy-upstream-rq-timeout-ms': '200' };
    t.equal(await text(dispatcher, { headers }), 'ok');
  });
}

t.test('an idle connection that its server closed during our own stall is not used', async t => {
  const backend = await startRawHttp1(t, socket => socket.write(OK));
  const other = await startRawHttp1(t, socket => socket.write(OK));
  const { dispatcher, push } = await start(t);
  await push(service('orders', [backend]), service('other', [other]));
  await text(dispatcher);
  // This goes on from the reading of a socket, so the loop has yet to see what follows.
  await text(dispatcher, { origin: 'http://other' });
  for (const socket of backend.sockets) socket.destroy();
  t.equal(await text(dispatcher, { method: 'POST' }), 'ok');
});
