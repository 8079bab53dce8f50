'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { text } = require('node:stream/consumers');
const express = require('express');
const fastify = require('fastify');
const t = require('tap');
const { WebSocket, WebSocketServer } = require('ws');
const { createProxyHandler } = require('xds-mesh/http');
const { endpoints, route, routes } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startGateway } = require('../support/gateway');

const WEBSOCKETS = { upgrade_configs: [{ upgrade_type: 'websocket' }] };
const UPGRADE = 'GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n';

/** Resolves with the backend's `[req, res]`, which it leaves unanswered. */
const held = backend => new Promise(resolve => (backend.handler = (...args) => resolve(args)));

t.test('a request and its response pass, without the headers of either connection', async t => {
  const { send, backend } = await startGateway(t);
  backend.handler = (req, res, echo) => {
    res.setHeader('connection', 'x-inner').setHeader('x-inner', '1');
    res.setHeader('set-cookie', ['a=1', 'b=2']);
    echo();
  };
  const { seen, headers } = await send('/items?q=../a', {
    method: 'POST',
    body: 'hello',
    headers: { host: 'shop', connection: 'X-Hop, close', 'x-hop': '1', 'proxy-connection': 'a' },
  });
  t.match(seen, { method: 'POST', url: '/items?q=../a', body: 'hello', headers: { host: 'shop' } });
  t.same([seen.headers['x-hop'], seen.headers['proxy-connection']], [undefined, undefined]);
  t.equal(headers['x-inner'], undefined);
  t.same(headers['set-cookie'], ['a=1', 'b=2']);
});

t.test('HEAD, trailers, absolute targets and HTTP/1.0 pass', async t => {
  const { send, raw, backend } = await startGateway(t);
  const { seen } = await send('http://shop:81?a', { headers: { host: 'other' } });
  t.same([seen.url, seen.headers.host], ['/?a', 'shop:81']);

  backend.handler = (req, res) => res.writeHead(200, { 'content-length': 5 }).end('hello');
  t.match(await send('/', { method: 'HEAD' }), { body: /^$/, headers: { 'content-length': '5' } });

  backend.handler = (req, res) => {
    res.writeHead(200, { trailer: 'x-sum' }).addTrailers({ 'x-sum': '7' });
    res.end('hello');
  };
  t.same({ ...(await send('/')).trailers }, { 'x-sum': '7' });
  t.match(await raw('GET / HTTP/1.0\r\nhost: a\r\n\r\n'), /^HTTP\/1.1 200 .*\r\n\r\nhello$/s);
});

t.test('a request that could be read in two ways is refused', async t => {
  const { raw, backend, errors } = await startGateway(t);
  for (const [head, status] of [
    ['GET / HTTP/1.1\r\nhost: a\r\nhost: b', 400],
    ['GET / HTTP/1.1\r\nhost: a/b', 400],
    ['GET / HTTP/1.0', 400],
    ['GET http://user:secret@a/ HTTP/1.1\r\nhost: a', 400],
    ['GET /a?secret#b HTTP/1.1\r\nhost: a', 400],
    ['OPTIONS * HTTP/1.1\r\nhost: a', 404],
    ['GET / HTTP/1.1\r\nhost: a\r\nconnection: x-forwarded-for', 400],
    ['POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: gzip, chunked', 501],
  ]) {
    t.match(await raw(`${head}\r\nconnection: close\r\n\r\n`), `HTTP/1.1 ${status} `, head);
  }
  t.same(backend.requests, []);
  t.notMatch(errors.map(({ message }) => message).join(), 'secret');
});

t.test('with `checkContinue`, a body is asked for only if it has somewhere to go', async t => {
  const serve = handler => http.createServer(handler).on('checkContinue', handler);
  const only = routes('edge', [route('edge', { match: { path: '/up' } })]);
  for (const options of [{}, { serve }]) {
    const { port, raw } = await startGateway(t, {}, { routes: only, ...options });
    const headers = { expect: '100-continue' };
    const req = http.request({ host: '127.0.0.1', port, path: '/up', method: 'PUT', headers });
    await once(req, 'continue');
    const seen = JSON.parse(await text((await once(req.end('data'), 'response'))[0]));
    t.same([seen.body, seen.headers.expect], ['data', undefined]);
    if (!options.serve) continue;
    const head = 'PUT /no HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 4\r\n\r\n';
    t.match(await raw(head), /^HTTP\/1.1 404/);
  }
});

t.test('a caller is told the status, and the operator the cause', async t => {
  const table = routes('edge', [
    route('edge', { match: { prefix: '/a' }, action: { timeout: '5s' } }),
  ]);
  const gateway = await startGateway(t, {}, { routes: table, manualClock: true });
  const { send, errors, backend, clock, controlPlane } = gateway;
  t.match(await send('/b'), { status: 404, body: /^$/ });

  const slow = send('/a');
  await held(backend);
  await clock.advance(5000);
  t.match(await slow, { status: 504, body: /^Gateway Timeout$/ });

  backend.handler = undefined;
  await controlPlane.push(endpoints('edge', []));
  const upload = { method: 'POST', body: 'x'.repeat(1000) };
  t.match(await send('/a', upload), { status: 503, body: /^Service Unavailable$/ });
  t.same(
    errors.map(({ code }) => code),
    ['NO_ROUTE', 'UPSTREAM_TIMEOUT', 'NO_ENDPOINTS'],
  );
});

t.test('callers cannot flood the log, and an `onError` that throws harms nothing', async t => {
  const options = { handler: { onError: undefined }, manualClock: true };
  const { send, warnings, clock } = await startGateway(t, {}, options);
  for (let i = 0; i < 20; i++) await send(`//${i}`);
  t.equal(warnings.filter(line => line.includes('doubled slash')).length, 5);
  await clock.advance(60_000);
  t.match(warnings.join('\n'), '15 more with REQUEST_INVALID');

  const onError = () => Promise.reject(new Error('oops'));
  const other = await startGateway(t, {}, { handler: { onError } });
  t.equal(await other.statusOf('//'), 400);
  t.match(other.warnings.join('\n'), /`onError` threw: oops/);
});

t.test('a response that breaks off is not passed off as whole', async t => {
  const { port, backend } = await startGateway(t);
  const answered = once(http.get({ host: '127.0.0.1', port }), 'response');
  const [, res] = await held(backend);
  res.write('part');
  const [response] = await answered;
  res.destroy();
  await t.rejects(text(response), /aborted/);
});

t.test('a caller that disconnects frees the backend, for pipelined requests too', async t => {
  const { connect, backend, errors } = await startGateway(t, WEBSOCKETS);
  backend.handler = () => {};
  const get = 'GET / HTTP/1.1\r\nhost: a\r\n\r\n';
  const upload = 'PUT / HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\npart';
  for (const [bytes, count] of [
    [get + get, 1],
    [upload, 1],
    [UPGRADE, 1],
  ]) {
    const waiting = [];
    backend.handler = req => waiting.push(req.socket);
    const socket = connect(bytes);
    await until(() => waiting.length === count, 'the requests to arrive');
    socket.destroy();
    await until(() => waiting.every(each => each.destroyed), 'their connections to close');
  }
  t.same(errors, []);
});

t.test('a reader that stalls holds the writer back, in both directions', async t => {
  const { port, backend } = await startGateway(t);
  const chunk = Buffer.alloc(1 << 20);
  const TOTAL = 128;
  const req = http.request({ host: '127.0.0.1', port, method: 'PUT' });
  req.write('x');
  const [upload, download] = await held(backend);
  download.write('x');
  const [response] = await once(req, 'response');
  for (const [writer, reader] of [
    [req, upload],
    [download, response],
  ]) {
    let written = 0;
    let read = 0;
    let lead = 0;
    const writing = (async () => {
      for (; written < TOTAL; written++) if (!writer.write(chunk)) await once(writer, 'drain');
      writer.end();
    })();
    for await (const { length } of reader) {
      read += length;
      lead = Math.max(lead, written - read / chunk.length);
      // It reads nothing more for as long as the writer makes progress.
      for (let still = 0, last = written; read === length && still < 300; still++) {
        await new Promise(setImmediate);
        if (written !== last) [still, last] = [0, written];
      }
    }
    await writing;
    t.equal(read, TOTAL * chunk.length + 1);
    t.ok(lead < TOTAL / 2, `the writer led by ${Math.round(lead)} MiB, in socket buffers`);
  }
});

t.test('an upload that outlasts `request_timeout` gets 408', async t => {
  const gateway = await startGateway(t, { request_timeout: '2s' }, { manualClock: true });
  const answer = gateway.raw('PUT / HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\npart');
  await held(gateway.backend);
  await gateway.clock.advance(2000);
  t.match(await answer, /^HTTP\/1.1 408/);
});

t.test('WebSockets pass if the Listener allows them, until idle or closed', async t => {
  const settings = { ...WEBSOCKETS, stream_idle_timeout: '10s' };
  const gateway = await startGateway(t, settings, { manualClock: true });
  const { port, backend, clock, handler } = gateway;
  const wss = new WebSocketServer({ server: backend.server, path: '/' });
  wss.on('connection', ws => ws.on('message', data => ws.send(`got ${data}`)));
  const open = async () => {
    const ws = new WebSocket(`ws://127.0.0.1:${port}/`);
    await once(ws, 'open');
    return ws;
  };
  const ws = await open();
  for (const word of ['one', 'two', 'three']) {
    ws.send(word);
    t.equal(String((await once(ws, 'message'))[0]), `got ${word}`);
    await clock.advance(6000);
  }
  await Promise.all([once(ws, 'close'), clock.advance(4000)]);
  t.match(await gateway.raw(UPGRADE), /^HTTP\/1.1 400.*Sec-WebSocket/s, "the backend's refusal");

  (await open()).terminate();
  await until(() => wss.clients.size === 0, "the backend's ends to close");
  await Promise.all([once(await open(), 'close'), handler.close()]);
  t.equal(await gateway.statusOf('/'), 503);

  t.match(await (await startGateway(t)).raw(UPGRADE), /^HTTP\/1.1 403/);
});

t.test('an offer of h2c is declined, and the request is served', async t => {
  const { send } = await startGateway(t);
  const headers = { connection: 'Upgrade, HTTP2-Settings', upgrade: 'h2c', 'http2-settings': 'AA' };
  const { seen } = await send('/', { method: 'POST', headers, body: 'hello' });
  t.same(
    [seen.body, seen.headers.upgrade, seen.headers['http2-settings']],
    ['hello', undefined, undefined],
  );
});

t.test('an upgrade that is pipelined behind another request ends the connection', async t => {
  const { connect, backend, statusOf } = await startGateway(t, WEBSOCKETS);
  backend.handler = (req, res, echo) => req.url === '/slow' || echo();
  for (const upgrade of [UPGRADE, UPGRADE.replace('websocket', 'h2c')]) {
    await once(connect(`GET /slow HTTP/1.1\r\nhost: a\r\n\r\n${upgrade}`).resume(), 'close');
  }
  t.equal(await statusOf('/'), 200);
});

t.test('Express mounts it under a path, and its middleware counts', async t => {
  const serve = handler => {
    const app = express().use((req, res, next) => {
      req.headers['x-user'] = 'verified';
      delete req.headers.authorization;
      res.append('set-cookie', 'app=1');
      next();
    });
    return http.createServer(app.use('/api', handler).use('/parsed', express.json(), handler));
  };
  const gateway = await startGateway(t, { normalize_path: true }, { serve });
  const { send, statusOf, backend, errors } = gateway;
  backend.handler = (req, res, echo) => echo(res.setHeader('set-cookie', ['a=1', 'b=2']));
  const headers = { 'content-type': 'application/json', 'x-user': 'forged', authorization: 'a' };
  const post = { method: 'POST', headers, body: '{}' };
  const { seen, headers: answered } = await send('/api/items?a', post);
  t.same([seen.url, seen.body], ['/api/items?a', '{}']);
  t.same([seen.headers['x-user'], seen.headers.authorization], ['verified', undefined]);
  t.same(answered['set-cookie'], ['app=1', 'a=1', 'b=2']);
  t.equal(await statusOf('/api/../admin'), 400);

  t.equal(await statusOf('/parsed', post), 500);
  t.match(errors.at(-1).message, /body that was read before .* ahead of any body parser/);
});

t.test('Fastify serves its own routes, and hands over the rest', async t => {
  const serve = async handler => {
    const app = fastify();
    app.get('/health', () => 'ok');
    app.addHook('onRequest', async (request, reply) => {
      if (request.is404) handler(request.raw, reply.hijack().raw);
    });
    await app.ready();
    return app.server;
  };
  const { send } = await startGateway(t, {}, { serve });
  t.equal((await send('/health')).body, 'ok');
  const headers = { 'content-type': 'application/json' };
  t.equal((await send('/a', { method: 'POST', headers, body: '{ }' })).seen.body, '{ }');
});

t.test('closing lets a request in flight finish', async t => {
  const { send, backend, handler } = await startGateway(t);
  const answer = send('/');
  const [, res] = await held(backend);
  const closed = handler.close();
  res.end('done');
  t.equal((await answer).body, 'done');
  await closed;
});

t.test('options that make no sense are named', async t => {
  const { xds: client } = await startGateway(t);
  t.throws(() => createProxyHandler(), /`listener`/);
  t.throws(() => createProxyHandler({ listener: 'a', client: {} }), /`client`/);
  t.throws(() => createProxyHandler({ listener: 'a', client, skipFilters: [] }), /that XdsClient/);
  t.throws(() => createProxyHandler({ listener: 'a', client, onError: 1 }), /`onError`/);
});
