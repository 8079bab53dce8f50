'use strict';

const fs = require('node:fs');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { settle } = require('../health/support');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');
const { startRelay } = require('../support/relay');

/** The cluster `orders`, behind a relay whose open connections can be made to drop everything. */
async function start(t, cluster) {
  const mesh = await startMesh(t, { manualClock: true });
  const backend = await startBackend(t, 'blue');
  const relay = await startRelay(t, backend.port);
  const { errorDetail } = await mesh.controlPlane.push(
    service('orders', [relay.address], { cluster }),
  );
  t.notOk(errorDetail);
  const caller = mesh.dial('orders');
  await caller.whoAnswers();
  await settle();
  /** Resolves with `{ call }`, once the backend has it. */
  const holdCall = async () => {
    backend.hold();
    const call = caller.call();
    await until(() => backend.heldCalls === 1);
    return { call };
  };
  return { ...mesh, backend, relay, caller, holdCall };
}

const keepalive = connection_keepalive => ({ http2_protocol_options: { connection_keepalive } });
const common = common_http_protocol_options => ({ common_http_protocol_options });

t.test('connection_keepalive keeps a live connection, and ends a dead one', async t => {
  const { clock, relay, backend, caller, holdCall } = await start(
    t,
    keepalive({ interval: '10s', timeout: '2s', interval_jitter: { value: 0 } }),
  );
  const { call } = await holdCall();
  const [socket] = relay.sockets;
  for (let pings = 0; pings < 2; pings++) {
    await settle();
    const { bytesWritten } = socket;
    clock.advance(10_000);
    await until(() => socket.bytesWritten > bytesWritten, 'the answer to a PING');
  }
  await settle();
  clock.advance(5000);
  await settle();
  t.notOk(call.settled);
  relay.cut();
  await until(() => (clock.advance(1000), call.settled));
  t.equal((await call).code, status.UNAVAILABLE);
  backend.release();
  await until(async () => (clock.advance(1000), (await caller.call({ timeoutMs: 500 })).name));
});

t.test('connection_idle_interval checks a quiet connection when it is next used', async t => {
  const { clock, relay, caller } = await start(
    t,
    keepalive({ timeout: '2s', connection_idle_interval: '30s' }),
  );
  relay.cut();
  clock.advance(60_000);
  const call = caller.call();
  await until(() => (clock.advance(1000), call.settled));
  t.equal((await call).code, status.UNAVAILABLE);
});

t.test('max_connection_duration moves new calls, and lets those in flight finish', async t => {
  const { clock, backend, caller, holdCall } = await start(
    t,
    common({ max_connection_duration: '60s' }),
  );
  const { call } = await holdCall();
  clock.advance(60_000);
  const next = caller.call();
  await until(() => backend.heldCalls === 2);
  t.equal(backend.connections, 2);
  backend.release();
  t.strictSame([(await call).name, (await next).name], ['blue', 'blue']);
  await until(() => backend.openConnections === 1);
});

t.test('a connection that is draining is still watched', async t => {
  const { clock, relay, holdCall } = await start(t, {
    ...keepalive({ interval: '10s', timeout: '2s' }),
    ...common({ max_connection_duration: '1s' }),
  });
  const { call } = await holdCall();
  relay.cut();
  await until(() => (clock.advance(1000), call.settled));
  t.match(await call, { code: status.UNAVAILABLE });
});

t.test('max_stream_duration ends a call', async t => {
  const { clock, holdCall } = await start(t, common({ max_stream_duration: '5s' }));
  const { call } = await holdCall();
  clock.advance(5000);
  t.match(await call, { code: status.DEADLINE_EXCEEDED, details: /max_stream_duration of 5 s/ });
});

t.test("a response's metadata is held to the cluster's limits", async t => {
  const limits = common({ max_headers_count: 8, max_response_headers_kb: 1 });
  const { backend, caller } = await start(t, limits);
  const many = Object.fromEntries([...'abcdefghi'].map(name => [name, '1']));
  for (const [trailers, details] of [
    [many, /max_headers_count/],
    [{ large: 'x'.repeat(1024) }, /max_response_headers_kb/],
  ]) {
    backend.setTrailers(trailers);
    t.match(await caller.failure(), { code: status.RESOURCE_EXHAUSTED, details });
  }
  backend.setTrailers({ large: 'x'.repeat(900) });
  t.equal(await caller.whoAnswers(), 'blue');
});

t.test(
  'the socket has the source address and TCP keepalive',
  { skip: process.platform !== 'linux' },
  async t => {
    const { relay } = await start(t, {
      upstream_bind_config: { source_address: { address: '127.0.0.6', port_value: 0 } },
      upstream_connection_options: { tcp_keepalive: { keepalive_time: 500 } },
    });
    const [{ remoteAddress, remotePort }] = relay.sockets;
    t.equal(remoteAddress, '127.0.0.6');
    // The kernel lists timer 2 for a keepalive, and the hundredths of a second until it is due.
    const local = `0600007F:${remotePort.toString(16).toUpperCase().padStart(4, '0')}`;
    const timer = new RegExp(`: ${local} \\S+ 01 \\S+ 02:(\\S+)`);
    const [, left] = await until(() => timer.exec(fs.readFileSync('/proc/net/tcp', 'utf8')));
    t.equal(Math.ceil(parseInt(left, 16) / 10_000), 5);
  },
);
