'use strict';

const t = require('tap');
const { service } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { startOrders, track } = require('../../support/forwarding');
const { hold, start, startHttpBackends } = require('../../support/http-upstream');
const { startRawHttp1, startRawHttp2 } = require('../../support/raw-backends');

const H2 = { http2_protocol_options: {} };
const OK = 'HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok';
const answerHttp2 = f => [f.head(200), f.data('ok', true)];
const VERSIONS = [
  ['HTTP/1.1', startRawHttp1, {}, socket => socket.write(OK)],
  ['HTTP/2', startRawHttp2, H2, answerHttp2],
];

/** A route with no timeout, under a clock that moves only when it is told to. */
async function startTimed(t, backend, cluster) {
  const options = { cluster, backends: () => [backend], action: { timeout: '0s' } };
  const mesh = await startOrders(t, { ...options, manualClock: true });
  return { ...mesh, get: async () => (await mesh.send()).text() };
}

/** Keeps the next request unanswered. Resolves with the function that answers it. */
async function holdNext(backend) {
  const { answer } = backend;
  const [first, socket] = await new Promise(resolve => {
    backend.answer = (...args) => void resolve(args);
  });
  backend.answer = answer;
  return () => (first.id ? socket.write(Buffer.concat(answer(first))) : answer(first));
}

for (const [version, startRaw, fields, answer] of VERSIONS) {
  t.test(`${version}: a connection closes at its max_connection_duration`, async t => {
    const backend = await startRaw(t, answer);
    const common_http_protocol_options = { max_connection_duration: '9s', idle_timeout: '0s' };
    const { get, clock } = await startTimed(t, backend, {
      ...fields,
      common_http_protocol_options,
    });
    const slow = get();
    const release = await holdNext(backend);
    clock.advance(9000);
    t.same([await get(), backend.connections], ['ok', 2], 'it takes no new request');
    release();
    t.equal(await slow, 'ok', 'its own request ends first');
    await until(() => backend.sockets.size === 1, 'the old connection to close');
    clock.advance(9000);
    await until(() => backend.sockets.size === 0, 'the idle one to close');
  });

  t.test(`${version}: an attempt ends at the cluster's max_stream_duration`, async t => {
    const backend = await startRaw(t, answer);
    const common_http_protocol_options = { max_stream_duration: '9s' };
    const { get, clock } = await startTimed(t, backend, {
      ...fields,
      common_http_protocol_options,
    });
    const slow = track(get());
    await holdNext(backend);
    clock.advance(8999);
    t.same([await get(), slow.state], ['ok', 'pending']);
    clock.advance(1);
    const message = /the cluster's max_stream_duration of 9000 ms/;
    t.match(await slow.done, { code: 'UPSTREAM_TIMEOUT', message });
  });
}

t.test('a silent HTTP/2 connection fails its requests, and is replaced', async t => {
  const backend = await startRawHttp2(t, answerHttp2);
  const connection_keepalive = { interval: '10s', timeout: '2s', interval_jitter: { value: 0 } };
  const cluster = { http2_protocol_options: { connection_keepalive } };
  const { get, clock } = await startTimed(t, backend, cluster);
  await get();
  clock.advance(10_000);
  await until(() => backend.pings === 1, 'a PING');
  await get();
  clock.advance(9999);
  t.same([await get(), backend.connections, backend.pings], ['ok', 1, 1], 'a live one stays');

  const lost = track(get());
  await holdNext(backend);
  for (const socket of backend.sockets) socket.isSilent = true;
  await until(() => lost.state !== 'pending' || void clock.advance(1000), 'the request to fail');
  t.match(lost.value, { code: 'UPSTREAM_FAILED', message: /keepalive PING/ });
  t.same([await get(), backend.connections], ['ok', 2]);
});

t.test('with no keepalive, a server that is only slow is neither pinged nor given up', async t => {
  const backend = await startRawHttp2(t, answerHttp2);
  const { get, clock } = await startTimed(t, backend, H2);
  await get();
  const slow = get();
  const release = await holdNext(backend);
  for (const socket of backend.sockets) socket.pause();
  const others = [];
  for (let i = 0; i < 15; i++) {
    others.push(get());
    for (let turn = 0; turn < 30; turn++) {
      await new Promise(setImmediate);
      if (turn % 10 === 0) clock.advance(300);
    }
  }
  for (const socket of backend.sockets) socket.resume();
  release();
  t.same(await Promise.all([slow, ...others]), Array(16).fill('ok'));
  t.same([backend.connections, backend.pings], [1, 0]);
});

t.test('per_host_thresholds limit the connections to each endpoint', async t => {
  const backends = await startHttpBackends(t, 'blue', 'green');
  const { push, outcome } = await start(t, { profile: 'envoy' });
  const circuit_breakers = { per_host_thresholds: [{ max_connections: 2 }] };
  await push(service('orders', backends, { cluster: { circuit_breakers } }));
  const held = backends.map(hold);
  const burst = Array.from({ length: 12 }, () => outcome());
  await until(() => held.every(each => each.length >= 2), 'two requests at each');
  for (const backend of backends) backend.handler = undefined;
  for (const answer of held.flat()) answer();
  t.same(new Set(await Promise.all(burst)), new Set(['blue', 'green']));
  t.same(
    backends.map(({ connections }) => connections),
    [2, 2],
  );
});

t.test('a cluster may ask for absolute URLs, and for capitals in header names', async t => {
  let seen;
  const backend = await startRawHttp1(t, (socket, head) => {
    seen = head.split('\r\n');
    socket.write(OK);
  });
  const header_key_format = { proper_case_words: {} };
  const http_protocol_options = { send_fully_qualified_url: true, header_key_format };
  const { fetch } = await startTimed(t, backend, { http_protocol_options });
  await fetch('http://orders/a?b', { method: 'PUT', body: 'x', headers: { 'x-b3-id': 'a-b: c' } });
  t.equal(seen[0], 'PUT http://orders/a?b HTTP/1.1');
  for (const line of ['Host: orders', 'Content-Length: 1', 'X-B3-Id: a-b: c']) {
    t.ok(seen.includes(line), line);
  }
});
