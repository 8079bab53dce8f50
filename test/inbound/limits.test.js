'use strict';

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const { promisify } = require('node:util');
const t = require('tap');
const { until } = require('../support/caller');
const {
  callerTls,
  downstreamTls,
  manager,
  named,
  startSidecar,
  tcpProxy,
} = require('../support/sidecar');
const { hook, startApp, testEachWay } = require('./support');

const common = fields => ({ common_http_protocol_options: fields });

/** Answers at once, except for `/held`, whose exchange `next()` gives to the test. */
function holder() {
  const held = [];
  function handler(request, response) {
    if (request.url !== '/held') return response.end('ok');
    const exchange = { request, response, heard: '' };
    request.on('data', chunk => (exchange.heard += chunk)).on('error', () => {});
    request.on('end', () => (exchange.isEnded = true));
    response.on('close', () => (exchange.isClosed = true));
    held.push(exchange);
  }
  return { handler, next: () => until(() => held.shift()) };
}

/** Shows that `ended` comes after `ms`, and no sooner. Another caller's request lets sockets settle. */
async function lasts(t, app, ms, ended) {
  let isEnded = false;
  void ended.then(() => (isEnded = true));
  app.clock.advance(ms - 1);
  await app.get();
  t.notOk(isEnded, `it lasts for ${ms} ms`);
  app.clock.advance(1);
  return ended;
}

testEachWay(t, "a route's timeout runs from the end of the request", async (t, start) => {
  const { handler, next } = holder();
  const app = await start({ handler, server_name: 'mesh' });
  const { request, answer, end } = (await app.connect()).begin('/held', {}, 'POST');
  request.write('a');
  const held = await next();
  app.clock.advance(60_000);
  void end();
  await until(() => held.isEnded);
  t.has(await lasts(t, app, 15_000, answer), {
    status: 504,
    headers: { 'content-type': 'text/plain', server: 'mesh' },
    body: 'upstream request timeout',
  });
  await until(() => held.isClosed, 'the application to be told');
  t.doesNotThrow(() => {
    held.response.setHeader('x-late', '1');
    held.response.writeHead(200);
    held.response.end('late');
  });
});

testEachWay(
  t,
  'an application that answers just as its time is up is ignored',
  async (t, start) => {
    const { handler, next } = holder();
    const app = await start({ handler });
    const answer = (await app.connect()).get('/held');
    const { response } = await next();
    app.clock.advance(15_000);
    response.setHeader('x-late', '1');
    response.end('late');
    t.has(await answer, { status: 504, body: 'upstream request timeout', isCut: false });
  },
);

testEachWay(t, 'a response that has begun is cut, and never looks whole', async (t, start) => {
  const { handler, next } = holder();
  const app = await start({ handler, route: { timeout: '2s' } });
  const { request, end } = (await app.connect()).begin('/held');
  const answer = end();
  const held = await next();
  held.response.write('half');
  await once(request, 'response');
  t.has(await lasts(t, app, 2000, answer), { status: 200, body: 'half', isCut: true });
  await until(() => held.isClosed);
});

testEachWay(t, 'an upload that stalls gets 408', async (t, start) => {
  for (const [fields, leftMs, body] of [
    [{ stream_idle_timeout: '1s' }, 1000, 'stream timeout'],
    [{ request_timeout: '1s' }, 400, 'request timeout'],
    [common({ max_stream_duration: '1s' }), 400, 'downstream duration timeout'],
  ]) {
    const { handler, next } = holder();
    const app = await start({ handler, ...fields });
    const { request, answer } = (await app.connect()).begin('/held', {}, 'POST');
    const held = await next();
    app.clock.advance(600);
    request.write('a');
    await until(() => held.heard);
    t.has(await lasts(t, app, leftMs, answer), { status: 408, body });
    await until(() => held.isClosed);
    t.ok(held.request.aborted, 'the application can tell that it is not whole');
  }
});

testEachWay(t, 'a request that times out in a filter is never served', async (t, start) => {
  let release;
  const app = await start({
    handler: () => t.fail('the application was reached'),
    filters: [hook(() => new Promise(resolve => (release = resolve)))],
    stream_idle_timeout: '1s',
  });
  const { answer } = (await app.connect()).begin('/', {}, 'POST');
  await until(() => release);
  app.clock.advance(1000);
  release();
  t.has(await answer, { status: 408, body: 'stream timeout' });
});

testEachWay(t, 'a response that keeps coming is not idle', async (t, start) => {
  const { handler, next } = holder();
  const app = await start({ handler, route: { timeout: '0s', idle_timeout: '1s' } });
  const answer = (await app.connect()).get('/held');
  const { response } = await next();
  for (const piece of 'abc') {
    app.clock.advance(900);
    response.write(piece);
    await app.get();
  }
  t.has(await lasts(t, app, 1000, answer), { body: 'abc', isCut: true });
});

testEachWay(t, 'requests set no timers of their own', async (t, start) => {
  const app = await start({ handler: holder().handler });
  const { get } = await app.connect();
  await get();
  const timers = t.capture(app.clock, 'after', app.clock.after);
  for (let i = 0; i < 5; i++) {
    app.clock.advance(1);
    t.equal((await get()).body, 'ok');
  }
  t.same(timers(), []);
});

testEachWay(
  t,
  'a connection ends at its limits, but not its request',
  async (t, start, version) => {
    const { handler, next } = holder();
    for (const fields of [{ max_requests_per_connection: 2 }, { max_connection_duration: '1s' }]) {
      const app = await start({ handler, ...common(fields) });
      const { get, closed } = await app.connect();
      t.not((await get()).headers.connection, 'close');
      const answer = get('/held');
      const { response } = await next();
      app.clock.advance(1000);
      response.end('whole');
      const { body, headers } = await answer;
      t.same([body, headers.connection], ['whole', version === 'HTTP/2' ? undefined : 'close']);
      await closed;
    }
    const app = await start({ handler, ...common({ idle_timeout: '1s' }) });
    const { get, closed } = await app.connect();
    const answer = get('/held');
    const held = await next();
    app.clock.advance(5000);
    held.response.end('whole');
    t.equal((await answer).body, 'whole');
    await app.get();
    await lasts(t, app, 1000, closed);
  },
);

testEachWay(t, "the fault filter's rate limit slows a response", async (t, start) => {
  const headers = [{ name: 'x-slow', present_match: true }];
  const response_rate_limit = { fixed_limit: { limit_kbps: 1 }, percentage: { numerator: 100 } };
  const app = await start({
    handler: (_, response) => response.end('x'.repeat(4096)),
    filters: [named('fault', 'filters.http.fault.v3.HTTPFault', { headers, response_rate_limit })],
  });
  const { get } = await app.connect();
  let answer;
  void get('/', { 'x-slow': '1' }).then(got => (answer = got));
  await until(() => (app.clock.advance(100), answer));
  t.equal(answer.body.length, 4096);
  t.ok(app.clock.now() >= 4000 && app.clock.now() < 8000, `it took ${app.clock.now()} ms`);
  t.equal((await get()).body.length, 4096, 'the next response is not held');
});

testEachWay(t, "a Listener may raise Node's limit on headers", async (t, start) => {
  const app = await start({ handler: holder().handler, max_request_headers_kb: 40 });
  const send = async kb => (await app.connect()).get('/', { 'x-big': 'x'.repeat(kb * 1024) });
  t.has([await send(30), await send(50)], [{ status: 200 }, { status: 431 }]);
});

t.test("an HTTP/1 request's headers must come within their timeout", async t => {
  const app = await startApp(t, { handler: holder().handler, request_headers_timeout: '1s' });
  const { say } = await app.open();
  t.match(await say('GET / HTTP/1.1\r\nHost: app\r\n\r\n'), /^HTTP\/1.1 200/);
  app.clock.advance(2000);
  const answer = say('GET / HTTP/1.1\r\nHo');
  await app.get();
  t.match(await lasts(t, app, 1000, answer), /^HTTP\/1.1 408[^]*request header timeout$/);
});

t.test('HTTP/1 connections drain with no request lost when their chain changes', async t => {
  const { handler, next } = holder();
  const app = await startApp(t, { handler, route: { timeout: '0s' } });
  const [idle, returning, streaming] = [
    await app.connect(),
    await app.connect(),
    await app.connect(),
  ];
  await Promise.all([idle.get(), returning.get()]);
  const streamed = streaming.get('/held');
  const { response } = await next();
  response.write('one');
  await app.configure('second');
  app.clock.advance(4000);
  t.has(await returning.get(), { body: 'ok', headers: { connection: 'close' } });
  await lasts(t, app, 1000, idle.closed);
  response.end('two');
  t.has(await streamed, { body: 'onetwo', isCut: false });
  await streaming.closed;
});

t.test('closing waits for what is in flight, until the grace ends', async t => {
  const { handler, next } = holder();
  const app = await startApp(t, { handler });
  const [idle, stuck, reader, typist] = await Promise.all([1, 2, 3, 4].map(() => app.open()));
  await Promise.all([idle, typist].map(({ say }) => say('GET / HTTP/1.1\r\nHost: app\r\n\r\n')));
  const cut = stuck.get('/held');
  await next();
  reader.socket.write('GET /held HTTP/1.1\r\nHost: app\r\n\r\n');
  const size = 32 * 2 ** 20;
  (await next()).response.end(Buffer.alloc(size));
  typist.socket.write('GET / HTTP/1.1\r\n');
  await app.get();
  const closed = app.served.close({ graceMs: 1000 });
  await idle.closed;
  t.match(await typist.say('Host: app\r\n\r\n'), /^HTTP\/1.1 200[^]*connection: close/i);
  t.ok((await text(reader.socket)).length > size, 'a response that was ended is all sent');
  app.clock.advance(1000);
  t.equal((await cut).status, 'closed');
  await closed;
});

t.test('a TCP connection ends when it is idle or old', async t => {
  for (const [fields, leftMs] of [
    [{ idle_timeout: '1s' }, 1000],
    [{ max_downstream_connection_duration: '2s' }, 200],
  ]) {
    const sockets = [];
    const server = net.createServer(socket => sockets.push(socket));
    const app = await startSidecar(t, { server, manualClock: true });
    await app.push({ filter_chains: [{ filters: [tcpProxy(fields)] }] });
    await app.served.ready();
    const { socket, say, closed } = await app.open();
    const served = await until(() => sockets[0]);
    app.clock.advance(900);
    socket.write('in');
    await once(served, 'data');
    app.clock.advance(900);
    served.write('out');
    t.equal(await say(), 'out');
    app.clock.advance(leftMs - 1);
    t.notOk(served.destroyed);
    app.clock.advance(1);
    await closed;
  }
});

t.test('a caller that pipelines without end is read no faster than it is served', async t => {
  let socket;
  const held = [];
  const server = http.createServer((request, response) => {
    ({ socket } = request);
    if (request.url === '/hold') held.push(response);
    else response.end();
  });
  const { push, open, get } = await startSidecar(t, { server });
  await push({ filter_chains: [{ filters: [manager()] }] });
  const request = path => `GET ${path} HTTP/1.1\r\nhost: app\r\nx-pad: ${'x'.repeat(1000)}\r\n\r\n`;
  const caller = await open();
  caller.socket.resume().write(request('/hold') + request('/').repeat(2000) + request('/hold'));
  await until(() => held[0]);
  const flooded = socket;
  // These give the server every chance to read on.
  for (let i = 0; i < 20; i++) await get();
  t.ok(flooded.bytesRead < 300_000, `it read ${flooded.bytesRead} bytes`);
  held[0].end();
  await until(() => held[1]);
  t.pass('the rest are served in their turn');
});

t.test('a caller that resets as its handshake ends leaves no socket behind', async t => {
  const { push, port, server, clock, get } = await startSidecar(t, { manualClock: true });
  const routes = [{ match: { prefix: '/' }, direct_response: { status: 403 } }];
  const filters = [manager('closed', { routes })];
  await push({ filter_chains: [{ filters, transport_socket: downstreamTls() }] });
  const count = promisify(server.getConnections.bind(server));
  // Which of these leaves Node with a write that never ends depends on its version.
  for (const bytes of ['PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n', 'GET / HTTP/1.1\r\nhost: app\r\n\r\n']) {
    for (const isReset of [true, false]) {
      const tcp = net.connect({ host: '127.0.0.1', port, noDelay: true }).on('error', () => {});
      const socket = tls.connect({ socket: tcp, ...callerTls('web') }).on('error', () => {});
      await once(socket, 'secureConnect');
      socket.write(bytes);
      if (isReset) tcp.resetAndDestroy();
      else socket.destroy();
      t.equal((await get({ tls: callerTls('web') }, '/', { connection: 'close' })).status, 403);
    }
  }
  await clock.advance(3_600_000);
  await until(async () => (await count()) === 0);
});

t.test('an HTTP/2 caller that breaks off and leaves does not abort the process', async t => {
  const server = http2.createServer({ allowHTTP1: true }, (request, response) => {
    if (request.method === 'GET') response.end();
  });
  const { push, port, get } = await startSidecar(t, { server });
  const transport_socket = downstreamTls({ mutual: false });
  await push({ filter_chains: [{ filters: [manager()], transport_socket }] });
  const frame = (type, flags, id, body) => [0, 0, body.length, type, flags, 0, 0, 0, id, ...body];
  // The headers are those of a POST to `http://a/`, and the GOAWAY has an error.
  const post = id => [...frame(1, 4, id, [0x83, 0x86, 0x84, 1, 1, 97]), ...frame(0, 0, id, [0])];
  const goaway = frame(7, 0, 0, [0, 0, 0, 0, 0, 0, 0, 1]);
  const frames = Buffer.from([...[1, 3, 5].flatMap(post), ...goaway, ...post(7)]);
  const options = callerTls('web', { ALPNProtocols: ['h2'] });
  // Only some orders of the server's reads and writes bring it about.
  for (let order = 0; order < 24; order++) {
    const tcp = net.connect({ host: '127.0.0.1', port, noDelay: true }).on('error', () => {});
    const socket = tls.connect({ socket: tcp, ...options }).on('error', () => {});
    await once(socket, 'secureConnect');
    socket.write('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0');
    if (order & 1) await new Promise(setImmediate);
    socket.write(frames);
    for (let turn = 0; turn < order >> 2; turn++) await new Promise(setImmediate);
    if (order & 2) tcp.resetAndDestroy();
    else socket.destroy();
  }
  t.equal((await get({ tls: callerTls('web') })).status, 200);
});
