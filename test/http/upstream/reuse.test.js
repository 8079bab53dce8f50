'use strict';

const { AsyncLocalStorage } = require('node:async_hooks');
const { createHash, randomBytes } = require('node:crypto');
const diagnostics = require('node:diagnostics_channel');
const { once } = require('node:events');
const net = require('node:net');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { hold, serve, start, startHttpBackends } = require('../../support/http-upstream');

const GET = { origin: 'http://orders', path: '/', method: 'GET' };
const ok = (headers = '') => `HTTP/1.1 200 OK\r\n${headers}content-length: 2\r\n\r\nok`;
const text = async (dispatcher, options) =>
  (await dispatcher.request({ ...GET, ...options })).body.text();

/** `answer(socket, n)` is called for the nth request of each connection, from 1. */
async function startRaw(t, answer, cluster) {
  const server = net.createServer({ noDelay: true }, socket => {
    let requests = 0;
    socket.on('error', () => {}).on('data', () => answer(socket, ++requests));
  });
  const backend = await serve(t, server);
  const mesh = await start(t);
  await mesh.push(service('orders', [backend], { cluster }));
  return { ...mesh, backend };
}

t.test('a caller that sends one request after another settles on one connection', async t => {
  const ports = [];
  const { dispatcher } = await startRaw(t, socket => {
    ports.push(socket.remotePort);
    socket.write(ok());
  });
  for (let i = 0; i < 20; i++) await text(dispatcher);
  t.ok(new Set(ports).size <= 2);
  t.equal(new Set(ports.slice(10)).size, 1);
});

const PARTINGS = {
  closes: socket => socket.end(),
  resets: socket => setImmediate(() => socket.resetAndDestroy()),
};
for (const [what, part] of Object.entries(PARTINGS)) {
  t.test(`no request fails if a server ${what} each connection unannounced`, async t => {
    const { dispatcher, backend } = await startRaw(t, socket => {
      socket.write(ok());
      part(socket);
    });
    for (let i = 0; i < 10; i++) t.equal(await text(dispatcher), 'ok');
    t.equal(backend.connections, 10);
  });
}

t.test(
  'a request is sent once, elsewhere, if its connection is reset before it is written',
  async t => {
    let last;
    let requests = 0;
    const { dispatcher } = await startRaw(t, socket => {
      requests++;
      (last = socket).write(ok());
    });
    for (let i = 0; i < 10; i++) await text(dispatcher);
    last.resetAndDestroy();
    t.equal(await text(dispatcher, { method: 'POST' }), 'ok');
    t.equal(requests, 11);
  },
);

t.test('no request fails if a server closes unannounced after a few responses', async t => {
  const { dispatcher } = await startRaw(t, (socket, n) => {
    if (n < 4) socket.write(ok());
    if (n === 3) socket.end();
  });
  let failures = 0;
  for (let i = 0; i < 30; i++) await text(dispatcher).catch(() => failures++);
  t.equal(failures, 0);
});

t.test('a response that nobody asked for is not taken for that of the next request', async t => {
  let last;
  const { dispatcher } = await startRaw(t, socket => (last = socket).write(ok()));
  for (let i = 0; i < 10; i++) await text(dispatcher);
  last.write('HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nstray');
  t.equal(await text(dispatcher), 'ok');
});

t.test('nor for that of one that waits for the only connection', async t => {
  let last;
  const cluster = { circuit_breakers: { thresholds: [{ max_connections: 1 }] } };
  const { dispatcher } = await startRaw(t, socket => (last = socket).write(ok()), cluster);
  const bodies = Array.from({ length: 10 }, async (_, i) => {
    const body = await text(dispatcher);
    if (i === 5) last.write('HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nstray');
    return body;
  });
  t.same(await Promise.all(bodies), Array(10).fill('ok'));
});

t.test('a whole response is kept for a slow reader, though its server then closes', async t => {
  const body = 'x'.repeat(70_000);
  const { dispatcher, backend } = await startRaw(t, socket =>
    socket.end(`HTTP/1.1 200 OK\r\ncontent-length: ${body.length}\r\n\r\n${body}`),
  );
  const response = await dispatcher.request(GET);
  await until(() => backend.sockets.size === 0, 'the connection to close');
  t.equal(await response.body.text(), body);
});

t.test('a caller that cancels and sends again does not jump the queue', async t => {
  const cluster = { circuit_breakers: { thresholds: [{ max_connections: 1 }] } };
  const unfinished = ok().slice(0, -1);
  const { dispatcher } = await startRaw(t, socket => socket.write(unfinished), cluster);
  const order = [];
  const send = name =>
    dispatcher.request(GET).then(({ body }) => {
      order.push(name);
      body.on('error', () => {}).destroy();
    });
  const { body } = await dispatcher.request(GET);
  const patient = send('patient');
  body.on('error', () => {}).destroy();
  await Promise.all([patient, send('pushy')]);
  t.same(order, ['patient', 'pushy']);
});

t.test('requests that are given up while they wait for a connection cost none', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const { push, outcome, dispatcher } = await start(t);
  const cluster = { circuit_breakers: { per_host_thresholds: [{ max_connections: 1 }] } };
  await push(service('orders', [blue], { cluster }));
  const held = hold(blue);
  const first = outcome();
  await until(() => held.length === 1);
  const abort = new AbortController();
  const waiting = Array.from({ length: 5 }, () => text(dispatcher, { signal: abort.signal }));
  abort.abort();
  await Promise.allSettled(waiting);
  blue.handler = undefined;
  held[0]();
  t.same([await first, await outcome(), blue.connections], ['blue', 'blue', 1]);
});

t.test('closing waits for a request that is about to take a freed connection', async t => {
  const { dispatcher, backend } = await startRaw(t, socket => socket.write(ok()));
  for (let i = 0; i < 10; i++) await text(dispatcher);
  t.same(await Promise.all([text(dispatcher), dispatcher.close()]), ['ok', undefined]);
  await until(() => backend.sockets.size === 0, 'its connections to close');
});

t.test('destroying fails such a request', async t => {
  const { dispatcher, backend } = await startRaw(t, socket => socket.write(ok()));
  for (let i = 0; i < 10; i++) await text(dispatcher);
  const failing = t.rejects(text(dispatcher), { message: 'enough' });
  await Promise.all([failing, dispatcher.destroy(new Error('enough'))]);
  await until(() => backend.sockets.size === 0, 'its connections to close');
});

t.test('connections that the server has closed while idle are not kept in the way', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const { push, outcome, tally } = await start(t);
  await push(service('orders', [blue]));
  const held = hold(blue);
  const burst = Array.from({ length: 5 }, () => outcome());
  await until(() => held.length === 5);
  blue.handler = undefined;
  for (const answer of held) answer();
  await Promise.all(burst);
  const [, ...others] = blue.sockets;
  await Promise.all(others.map(socket => once(socket.end(), 'close')));
  t.same([await tally(5), blue.connections], [{ blue: 5 }, 5]);
});

t.test("a tracer sees the caller's context, whatever a request has waited for", async t => {
  const { dispatcher } = await startRaw(t, socket => socket.write(ok()));
  const storage = new AsyncLocalStorage();
  const seen = [];
  const tracer = ({ request }) => seen.push([request.path, storage.getStore()]);
  diagnostics.subscribe('undici:request:create', tracer);
  t.teardown(() => diagnostics.unsubscribe('undici:request:create', tracer));
  const caller = async name => {
    for (let i = 0; i < 10; i++) {
      const path = `/${name}/${i}`;
      await storage.run(path, () => text(dispatcher, { path }));
    }
  };
  await Promise.all(['a', 'b', 'c'].map(caller));
  t.equal(seen.length, 30);
  t.same(
    seen.filter(([path, store]) => path !== store),
    [],
  );
});

t.test('each response has its own headers, however like the last they are', async t => {
  const values = [
    'abc',
    'ab',
    'abd',
    '',
    'x'.repeat(63),
    'x'.repeat(64),
    'x'.repeat(62),
    'abd',
    'é',
  ];
  const padding = Array.from({ length: 20 }, (_, i) => `X-${i}: ${i}\r\n`).join('');
  let value;
  const { dispatcher } = await startRaw(t, socket =>
    socket.write(ok(`X-First: ${value}\r\n${padding}X-Last: ${value}\r\n`), 'latin1'),
  );
  for (value of values) {
    const { headers, body } = await dispatcher.request(GET);
    await body.dump();
    t.same([headers['x-first'], headers['x-last'], headers['x-19']], [value, value, '19']);
  }
});

const READERS = {
  'data events': socket =>
    new Promise(resolve => {
      const chunks = [];
      socket.on('data', chunk => chunks.push(chunk)).on('end', () => resolve(chunks));
    }),
  'an iterator': socket => socket.toArray(),
  'reads of a given size': socket =>
    new Promise(resolve => {
      const chunks = [];
      socket.on('readable', () => {
        for (let chunk; (chunk = socket.read(1000));) chunks.push(chunk);
      });
      socket.on('end', () => resolve(chunks));
    }),
  'an iterator of text': async socket =>
    (await socket.setEncoding('latin1').toArray()).map(chunk => Buffer.from(chunk, 'latin1')),
};
const SWITCH = 'HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: raw\r\n\r\n';
const digest = chunks => createHash('sha1').update(Buffer.concat(chunks)).digest('hex');

for (const [how, read] of Object.entries(READERS)) {
  t.test(`an upgraded socket holds its sender back, and is then read whole by ${how}`, async t => {
    const bytes = randomBytes(4 * 1024 * 1024);
    const { dispatcher } = await startRaw(t, socket => {
      socket.write(SWITCH);
      socket.end(bytes);
    });
    const { socket } = await dispatcher.upgrade({ ...GET, protocol: 'raw' });
    await until(() => socket.readableLength >= socket.readableHighWaterMark, 'its buffer to fill');
    for (let i = 0; i < 100; i++) {
      socket.read(0);
      await new Promise(setImmediate);
    }
    t.ok(socket.readableLength <= 3 * socket.readableHighWaterMark);
    t.equal(digest(await read(socket)), digest([bytes]));
  });
}

t.test('an upgraded socket has its bytes buffered when it says that it is readable', async t => {
  const { dispatcher } = await startRaw(t, (socket, n) => socket.write(n === 1 ? SWITCH : 'ab'));
  const { socket } = await dispatcher.upgrade({ ...GET, protocol: 'raw' });
  const read = new Promise(resolve => socket.once('readable', () => resolve(socket.read(2))));
  socket.write('go');
  t.equal(String(await read), 'ab');
  socket.destroy();
});

t.test('what is written to an upgraded socket is not taken for a request', async t => {
  const cluster = { http_protocol_options: { header_key_format: { proper_case_words: {} } } };
  const { dispatcher } = await startRaw(
    t,
    socket => socket.removeAllListeners('data').pipe(socket).write(SWITCH),
    cluster,
  );
  const { socket } = await dispatcher.upgrade({ ...GET, protocol: 'raw' });
  const sent = 'GET / HTTP/1.1\r\nx-a: 1\r\n\r\n';
  socket.write(sent);
  t.equal(String(await once(socket.resume(), 'data')), sent);
  socket.destroy();
});
