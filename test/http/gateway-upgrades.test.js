'use strict';

const { createHash, randomBytes } = require('node:crypto');
const { once } = require('node:events');
const http = require('node:http');
const { text } = require('node:stream/consumers');
const express = require('express');
const fastify = require('fastify');
const t = require('tap');
const { WebSocket, WebSocketServer } = require('ws');
const { createProxyHandler } = require('xds-mesh/http');
const { until } = require('../support/caller');
const { startGateway } = require('../support/gateway');

const WEBSOCKETS = { upgrade_configs: [{ upgrade_type: 'websocket' }] };
const offer = upgrade => ({ connection: 'upgrade', upgrade });
const head = (protocol, more = '') =>
  `POST / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: ${protocol}\r\n${more}\r\n`;

/** Each lets in those who have a token, under `/api`, and says who they are. */
const APPLICATIONS = {
  'node:http': handler =>
    http.createServer((req, res) => {
      if (!req.headers.authorization) return res.writeHead(401).end();
      if (!req.url.startsWith('/api/')) return res.writeHead(404).end();
      req.headers['x-user'] = 'ann';
      handler(req, res.setHeader('set-cookie', 'seen=1'));
    }),
  Express: handler => {
    const app = express().use(async (req, res, next) => {
      await new Promise(setImmediate);
      if (!req.headers.authorization) return res.sendStatus(401);
      req.headers['x-user'] = 'ann';
      res.setHeader('set-cookie', 'seen=1');
      // As session middleware does, while it saves.
      const end = res.end.bind(res);
      res.end = (...args) => void setImmediate(() => setImmediate(end, ...args));
      next();
    });
    return http.createServer(app.use('/api', handler));
  },
  Fastify: async handler => {
    const app = fastify();
    app.addHook('onRequest', async (request, reply) => {
      if (!request.headers.authorization) return reply.code(401).send();
      request.raw.headers['x-user'] = 'ann';
      reply.raw.setHeader('set-cookie', 'seen=1');
    });
    app.addHook('onRequest', async (request, reply) => {
      if (request.url.startsWith('/api/')) handler(request.raw, reply.hijack().raw);
    });
    await app.ready();
    return app.server;
  },
};

for (const [name, serve] of Object.entries(APPLICATIONS)) {
  t.test(`an upgrade passes through the middleware of ${name}`, async t => {
    const { port, backend, statusOf } = await startGateway(t, WEBSOCKETS, { serve });
    for (const protocol of ['websocket', 'h2c']) {
      for (const init of [{}, { method: 'POST', body: 'hello' }]) {
        const headers = offer(protocol);
        t.equal(await statusOf('/api/a', { ...init, headers }), 401);
        t.equal(
          await statusOf('/b', { ...init, headers: { ...headers, authorization: 'a' } }),
          404,
        );
      }
    }
    t.same(backend.requests, []);

    new WebSocketServer({ server: backend.server }).on('connection', (ws, { url, headers }) => {
      ws.send(`${headers['x-user']} at ${url}`);
    });
    const headers = { authorization: 'a', 'x-user': 'root' };
    const ws = new WebSocket(`ws://127.0.0.1:${port}/api/chat`, { headers });
    const [[response], [message]] = await Promise.all([once(ws, 'upgrade'), once(ws, 'message')]);
    t.same([response.headers['set-cookie'], String(message)], [['seen=1'], 'ann at /api/chat']);
    ws.terminate();
  });
}

t.test('two gateways on one server each take the upgrades that are routed to them', async t => {
  const { server, xds, statusOf, backend } = await startGateway(t, WEBSOCKETS);
  const other = createProxyHandler({ listener: 'other', client: xds });
  t.teardown(other.close);
  server.prependListener('upgrade', other.upgrade);
  t.equal(await statusOf('/', { headers: offer('websocket') }), 200);
  t.match(backend.requests, [{ headers: { upgrade: 'websocket' } }]);
  t.equal(await statusOf('/', { method: 'PUT', body: 'a', headers: offer('h2c') }), 200);
  t.equal(backend.requests.length, 2);
});

t.test('an offer that is declined or ignored leaves an ordinary request, body and all', async t => {
  const http_protocol_options = { ignore_http_11_upgrade: [{ prefix: 'TLS/' }] };
  const { port, send, raw, backend } = await startGateway(t, {
    ...WEBSOCKETS,
    http_protocol_options,
  });
  const digest = bytes => createHash('sha256').update(bytes).digest('hex');
  const large = randomBytes(1 << 19).toString('hex');
  for (const protocol of ['h2c', 'TLS/1.2', 'TLS/1.2, TLS/1.3']) {
    const headers = offer(protocol);
    for (const [body, more] of [
      [undefined],
      ['small'],
      [large],
      [large, { 'transfer-encoding': 'chunked' }],
      ['', { 'transfer-encoding': 'chunked' }],
    ]) {
      const { seen } = await send('/', { method: 'PUT', body, headers: { ...headers, ...more } });
      t.same([digest(seen.body), seen.headers.upgrade], [digest(body ?? ''), undefined], protocol);
    }
    const expecting = { ...headers, expect: '100-continue' };
    const req = http.request({ host: '127.0.0.1', port, method: 'PUT', headers: expecting });
    await once(req, 'continue');
    t.match(await text((await once(req.end('late'), 'response'))[0]), '"body":"late"');
  }
  t.match(await raw(head('websocket').replace('1.1', '1.0')), /^HTTP\/1.1 200(?!.*websocket)/s);
  await send('/', { headers: offer('TLS/1.2, websocket') });
  t.equal(backend.requests.at(-1).headers.upgrade, 'websocket', 'the rest of an offer stands');
});

t.test('an upgrade with a body is refused, however the body arrives', async t => {
  const { raw, connect, backend, server } = await startGateway(t, WEBSOCKETS);
  const smuggled = 'GET /inner HTTP/1.1\r\nhost: a\r\n\r\n';
  const sized = head('websocket', `content-length: ${smuggled.length}\r\n`);
  t.match(await raw(sized + smuggled), /^HTTP\/1.1 400/);
  t.match(await raw(sized), /^HTTP\/1.1 400/);
  const leaving = connect(head('h2c', 'content-length: 9\r\n'));
  const [{ socket }] = await once(server, 'request');
  leaving.resetAndDestroy();
  await until(() => socket.destroyed);
  t.notOk(backend.requests.some(({ url, body }) => url === '/inner' || body !== undefined));

  const crowded = `${'a: 1\r\n'.repeat(1100)}content-length: ${smuggled.length}\r\n`;
  for (const protocol of ['websocket', 'h2c']) {
    t.match(await raw(head(protocol, crowded) + smuggled), /^HTTP\/1.1 431/);
  }
});

t.test('a backend cannot switch to a protocol that was not asked for', async t => {
  const { raw, backend } = await startGateway(t, WEBSOCKETS);
  backend.server.on('upgrade', (req, socket) => {
    socket.end('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n');
  });
  t.match(await raw(head('websocket')), /^HTTP\/1.1 502/);
});

t.test('a server that takes nothing but upgrades has them proxied', async t => {
  const { statusOf } = await startGateway(t, WEBSOCKETS, { serve: () => http.createServer() });
  t.equal(await statusOf('/', { headers: offer('websocket') }), 200);
});

t.test("an upgrade that another of the server's listeners takes is left to it", async t => {
  const { server, port, backend, statusOf } = await startGateway(t, WEBSOCKETS);
  const local = new WebSocketServer({ noServer: true });
  const listener = (req, socket, early) => {
    if (req.url !== '/local') return;
    local.handleUpgrade(req, socket, early, ws => ws.on('message', message => ws.send(message)));
  };
  for (const add of ['prependListener', 'on']) {
    server[add]('upgrade', listener);
    const ws = new WebSocket(`ws://127.0.0.1:${port}/local`);
    await once(ws, 'open');
    ws.send('hello');
    t.equal(String((await once(ws, 'message'))[0]), 'hello');
    t.equal(await statusOf('/other', { headers: offer('websocket') }), 200);
    t.match(backend.requests.splice(0), { length: 1, 0: { url: '/other' } });
    ws.terminate();
    server.off('upgrade', listener);
  }
});
