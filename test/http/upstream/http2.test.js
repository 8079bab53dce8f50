'use strict';

const { once } = require('node:events');
const http2 = require('node:http2');
const t = require('tap');
const { cluster, endpoints, service } = require('xds-mesh/testing');
const { startSilentListener } = require('../../support/backend');
const { until } = require('../../support/caller');
const support = require('../../support/http-upstream');

const { ORDERS, protocolOptions, serve, start, startHttpBackends } = support;
const H2 = protocolOptions({ explicit_http_config: { http2_protocol_options: {} } });
const post = body => ({ method: 'POST', body, duplex: 'half' });

/** A mesh whose `orders` is an h2c server. `streams` lists its requests, for the test to answer. */
async function startH2(t, { settings, fields = H2, ...options } = {}) {
  const streams = [];
  const server = http2.createServer({ settings });
  server.on('stream', (stream, headers) => {
    stream.on('error', () => {});
    streams.push(Object.assign(stream, { headers }));
  });
  const backend = await serve(t, server);
  const mesh = await start(t, options);
  await mesh.push(service('orders', [backend], { cluster: fields }));
  const next = () => until(() => streams.shift());
  return { ...mesh, backend, streams, next };
}

function echo(stream) {
  stream.respond({ ':status': 200, 'x-backend': 'h2' });
  stream.pipe(stream);
}

for (const [title, fields] of [
  ['the extension', H2],
  ['http2_protocol_options', { http2_protocol_options: {} }],
]) {
  t.test(`with ${title}, requests with bodies share one connection`, async t => {
    const { fetch, streams, backend } = await startH2(t, { fields });
    const bodies = Array.from({ length: 20 }, (_, i) => String(i).repeat(20_000));
    const answers = bodies.map(async body => (await fetch(`${ORDERS}a?b`, post(body))).text());
    await until(() => streams.length === 20);
    const expected = { ':authority': 'orders', ':path': '/a?b', ':scheme': 'http' };
    t.match(streams[0].headers, expected);
    streams.forEach(echo);
    t.ok((await Promise.all(answers)).every((answer, i) => answer === bodies[i]));
    t.equal(backend.connections, 1);
  });
}

t.test('a second connection opens when the first has all the streams it allows', async t => {
  const { outcome, streams, backend } = await startH2(t, { settings: { maxConcurrentStreams: 2 } });
  const all = [outcome(), outcome(), outcome()];
  await until(() => streams.length === 3);
  streams.forEach(echo);
  t.same(await Promise.all(all), ['h2', 'h2', 'h2']);
  t.equal(backend.connections, 2);
});

t.test('a request that gives up waiting for a stream leaves nothing behind', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const { fetch, backend, push } = await startH2(t, { settings: { maxConcurrentStreams: 0 } });
  const caller = new AbortController();
  const refused = t.rejects(fetch(ORDERS, { signal: caller.signal }), { name: 'AbortError' });
  const [session] = await once(backend.server, 'session');
  await once(session, 'localSettings');
  caller.abort();
  await refused;
  await push(endpoints('orders', [blue]));
  await until(() => backend.sockets.size === 0);
  t.equal(backend.connections, 1);
});

t.test('requests in flight outlast a GOAWAY and the removal of their endpoint', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const { outcome, next, backend, push, untilAnswers } = await startH2(t);
  const before = outcome(post('once'));
  const first = await next();
  first.session.goaway();
  await new Promise(resolve => first.session.ping(resolve));
  const after = outcome();
  const second = await next();
  t.equal(backend.connections, 2);
  await push(endpoints('orders', [blue]));
  await push(cluster('orders'));
  await untilAnswers(ORDERS, 'blue');
  [first, second].forEach(echo);
  t.same([await before, await after], ['h2', 'h2']);
  await until(() => backend.sockets.size === 0);
});

t.test('a response arrives whole with its trailers, however slowly it is read', async t => {
  const { dispatcher, next } = await startH2(t);
  const sent = dispatcher.request({ origin: ORDERS, path: '/', method: 'GET' });
  const stream = await next();
  stream.respond({ ':status': 200, 'set-cookie': ['a=1', 'b=2'] }, { waitForTrailers: true });
  stream.on('wantTrailers', () => stream.sendTrailers({ checked: 'yes' }));
  stream.end(Buffer.alloc(500_000));
  const { body, headers, trailers } = await sent;
  await until(() => stream.sentTrailers);
  t.equal((await body.arrayBuffer()).byteLength, 500_000);
  t.same([headers['set-cookie'], trailers], [['a=1', 'b=2'], { checked: 'yes' }]);
});

for (const [title, headers, cut] of [
  ['its connection is lost', {}, (_, backend) => backend.sockets.forEach(each => each.destroy())],
  ['its stream is reset', {}, stream => stream.destroy(new Error('broken'))],
  ['it is shorter than it said', { 'content-length': 9 }, stream => stream.destroy()],
]) {
  t.test(`a response fails if ${title}`, async t => {
    const { fetch, next, backend } = await startH2(t);
    const sent = fetch(ORDERS);
    const stream = await next();
    stream.respond({ ':status': 200, ...headers });
    stream.write('part');
    const response = await sent;
    cut(stream, backend);
    await t.rejects(response.text());
  });
}

t.test('an abandoned upload is reset, and never looks whole to the server', async t => {
  const { fetch, next, backend } = await startH2(t);
  const caller = new AbortController();
  const body = new ReadableStream({ start: sink => sink.enqueue(Buffer.from('part')) });
  const sent = fetch(ORDERS, { ...post(body), signal: caller.signal });
  const stream = await next();
  await once(stream, 'data');
  let looksWhole = false;
  stream.on('end', () => (looksWhole = !stream.rstCode));
  caller.abort();
  await t.rejects(sent, { name: 'AbortError' });
  await until(() => stream.destroyed);
  t.same([stream.rstCode, looksWhole], [http2.constants.NGHTTP2_CANCEL, false]);
  t.equal(backend.sockets.size, 1, 'the connection stays');
});

t.test('an upgrade becomes an extended CONNECT', async t => {
  const { dispatcher, next } = await startH2(t, { settings: { enableConnectProtocol: true } });
  const headers = { 'sec-websocket-key': 'dGhlIHNhbXBsZSBub25jZQ==' };
  const sent = dispatcher.upgrade({ origin: ORDERS, path: '/chat', headers });
  const stream = await next();
  t.match(stream.headers, { ':method': 'CONNECT', ':protocol': /^websocket$/i, ':path': '/chat' });
  echo(stream);
  const { socket, headers: answer } = await sent;
  t.equal(answer['sec-websocket-accept'], 's3pPLMBiTxaQ9kYGzzhZRbK+xOo=');
  socket.end('hello');
  t.equal(String((await once(socket, 'data'))[0]), 'hello');
});

t.test('a server that does not speak HTTP/2 counts as unreachable', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const { push, failure } = await start(t, { profile: 'envoy' });
  const hasty = { ...H2, connect_timeout: '0.05s' };
  await push(service('orders', [blue], { cluster: H2 }));
  await push(service('mute', [await startSilentListener(t)], { cluster: hasty }));
  const code = 'ENDPOINTS_UNREACHABLE';
  t.match(await failure(ORDERS), { code, message: 'did not answer in HTTP/2' });
  t.match(await failure('http://mute/'), { code, message: 'no answer in 0.05 s' });
});

t.test('a connection is closed once it has been idle for idle_timeout', async t => {
  const fields = {
    http2_protocol_options: {},
    common_http_protocol_options: { idle_timeout: '9s' },
  };
  const { outcome, next, backend, clock } = await startH2(t, { fields, manualClock: true });
  const sent = outcome();
  const stream = await next();
  clock.advance(10_000);
  echo(stream);
  t.equal(await sent, 'h2');
  let waitedMs = 0;
  await until(() => backend.sockets.size === 0 || void (clock.advance(1000), (waitedMs += 1000)));
  t.ok(waitedMs >= 9000 && waitedMs < 1_000_000, `after ${waitedMs} ms`);
});

t.test('a connection takes no more than max_requests_per_connection', async t => {
  const { tally, backend, push } = await startH2(t, {
    fields: { ...H2, max_requests_per_connection: 2 },
  });
  backend.server.on('stream', echo);
  t.same([await tally(6), backend.connections], [{ h2: 6 }, 3]);

  const [blue] = await startHttpBackends(t, 'blue');
  await push(endpoints('orders', [blue]));
  await push(cluster('orders', { max_requests_per_connection: 1 }));
  t.same([await tally(3), blue.connections], [{ blue: 3 }, 3], 'nor over HTTP/1.1');
});
