'use strict';

const { randomBytes } = require('node:crypto');
const { once } = require('node:events');
const { PassThrough, Readable } = require('node:stream');
const t = require('tap');
const { endpoints } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { URL, script, settle, startOrders, track } = require('../../support/forwarding');

const RETRY = { retry_policy: { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } } };
const ONE_AT_A_TIME = { circuit_breakers: { thresholds: [{ max_requests: 1 }] } };
const post = (dispatcher, body, more) =>
  dispatcher.request({ origin: URL, path: '/', method: 'POST', body, ...more });

const pieces = text => text.match(/.{1,7}/g);
const BODIES = {
  string: text => text,
  buffer: text => Buffer.from(text),
  stream: text => Readable.from(pieces(text)),
  iterable: text => pieces(text).values(),
  async *generator(text) {
    for (const piece of pieces(text)) yield new TextEncoder().encode(piece);
  },
};

t.test('a body is replayed up to the limit, and not one byte past it', async t => {
  const { backend, dispatcher } = await startOrders(t, {
    action: RETRY,
    dispatcher: { maxRetryBodyBytes: 5000 },
  });
  const text = randomBytes(2500).toString('hex');
  for (const [kind, bodyOf] of Object.entries(BODIES)) {
    script(backend, 503);
    t.equal((await (await post(dispatcher, bodyOf(text))).body.json()).body, text, kind);
    script(backend, 503);
    t.equal((await post(dispatcher, bodyOf(`${text}!`))).statusCode, 503, kind);
    t.equal(backend.requests.length, 1);
  }
});

t.test('a retry in the middle of an upload sends what was kept, and then the rest', async t => {
  const { backend, dispatcher } = await startOrders(t, { action: RETRY });
  script(backend, (req, res) => req.once('data', () => res.writeHead(503).end()));
  const body = new PassThrough();
  body.write('first ');
  const sent = post(dispatcher, body);
  await until(() => backend.requests.length === 2);
  body.end('second');
  t.equal((await (await sent).body.json()).body, 'first second');
});

/** Resolves with `count()` once it has stopped growing. */
async function stalled(count) {
  let last;
  let same = 0;
  await until(() => {
    same = count() === last ? same + 1 : 0;
    last = count();
    return same === 20;
  });
  return last;
}

const CHUNK = Buffer.alloc(64 * 1024);
const CHUNKS = 1024;

function source(progress) {
  return Readable.from(
    (function* () {
      for (; progress.made < CHUNKS; progress.made++) yield CHUNK;
    })(),
    { objectMode: false },
  );
}

async function lengthOf(stream) {
  let bytes = 0;
  for await (const chunk of stream) bytes += chunk.length;
  return bytes;
}

t.test('an upload goes no faster than the endpoint reads it', async t => {
  const { dispatcher, held } = await startOrders(t, { action: RETRY });
  const progress = { made: 0 };
  const sent = post(dispatcher, source(progress));
  const { req, res } = await held();
  t.ok((await stalled(() => progress.made)) < CHUNKS / 2);
  t.equal(await lengthOf(req), CHUNKS * CHUNK.length);
  res.end();
  t.equal((await sent).statusCode, 200);
});

t.test('a download goes no faster than the caller reads it', async t => {
  const { held, send } = await startOrders(t);
  const progress = { made: 0 };
  const sent = send();
  source(progress).pipe((await held()).res);
  const response = await sent;
  t.ok((await stalled(() => progress.made)) < CHUNKS / 2);
  t.equal(await lengthOf(response.body), CHUNKS * CHUNK.length);
});

t.test('a body that fails is not retried, and never looks whole to the endpoint', async t => {
  const { backend, dispatcher, held } = await startOrders(t, { action: RETRY });
  let fail;
  const body = (async function* () {
    yield 'part';
    await new Promise((_, reject) => (fail = reject));
  })();
  const sent = track(post(dispatcher, body));
  const { req } = await held();
  fail(new Error('disk on fire'));
  t.match(await sent.done, { code: 'REQUEST_INVALID', message: 'disk on fire' });
  await t.rejects(lengthOf(req), { code: 'ECONNRESET' });
  t.equal(backend.requests.length, 1);
});

t.test('a request that cannot be sent says why', async t => {
  const { backend, dispatcher } = await startOrders(t, { action: RETRY });
  script(backend);
  await t.rejects(post(dispatcher, Readable.from([{}])), { message: 'neither a string nor bytes' });
  const headers = { 'content-length': '9' };
  await t.rejects(post(dispatcher, Readable.from(['short']), { headers }), {
    code: 'REQUEST_INVALID',
    message: 'content-length',
  });
});

t.test('trailers pass, early hints are no answer, and hop-by-hop headers stay behind', async t => {
  const { backend, dispatcher } = await startOrders(t);
  script(backend, (_, res) => {
    res.writeEarlyHints({ link: '</a.css>; rel=preload' });
    res.setHeader('set-cookie', ['a=1', 'b=2']);
    res.writeHead(200, { connection: 'keep-alive, X-Hop', 'x-hop': '1', 'proxy-connection': 'x' });
    res.addTrailers({ 'x-sum': 'abc' });
    res.end('done');
  });
  const { statusCode, headers, body, trailers } = await post(dispatcher, 'hi');
  t.equal(statusCode, 200);
  t.equal(await body.text(), 'done');
  t.same(trailers, { 'x-sum': 'abc' });
  t.same(headers['set-cookie'], ['a=1', 'b=2']);
  t.same(Object.keys(headers).sort(), [
    'date',
    'set-cookie',
    'x-backend',
    'x-envoy-upstream-service-time',
  ]);
});

t.test('an abort frees the body, the connection and the place in the cluster', async t => {
  const { dispatcher, held, send } = await startOrders(t, { cluster: ONE_AT_A_TIME });
  let count = 0;
  for (const answered of [false, true]) {
    const abort = new AbortController();
    const body = new PassThrough();
    body.write('part');
    const sent = track(post(dispatcher, body, { signal: abort.signal }));
    const { req, res } = await held(++count);
    if (answered) {
      res.write('part');
      track((await sent.done).body.text());
    }
    abort.abort();
    await until(() => req.socket.destroyed && body.destroyed);
  }
  const sent = send();
  (await held(++count)).res.end();
  t.equal((await sent).status, 200);
});

t.test('an abort during a backoff leaves no retry behind', async t => {
  const { backend, clock, held, send } = await startOrders(t, { action: RETRY, manualClock: true });
  const abort = new AbortController();
  const sent = track(send({ signal: abort.signal }));
  const { req, res } = await held();
  res.writeHead(503).write('unfinished');
  await until(() => req.socket.destroyed);
  abort.abort();
  t.match(await sent.done, { name: 'AbortError' });
  clock.advance(1000);
  await settle();
  script(backend);
  await (await send()).text();
  t.equal(backend.requests.length, 1);
});

t.test('an upgraded connection is counted until it closes', async t => {
  const { backend, dispatcher, failure, untilAnswers } = await startOrders(t, {
    action: { upgrade_configs: [{ upgrade_type: 'websocket' }] },
    cluster: ONE_AT_A_TIME,
  });
  script(backend);
  backend.server.on('upgrade', (_, socket) => {
    socket.write('HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n');
  });
  const { socket } = await dispatcher.upgrade({ origin: URL, path: '/', protocol: 'websocket' });
  t.match(await failure(URL), { code: 'CIRCUIT_OPEN' });
  await once(socket.destroy(), 'close');
  await untilAnswers(URL, 'blue');
});

t.test('auto_host_rewrite names the endpoint', async t => {
  const { backend, controlPlane, echo } = await startOrders(t, {
    action: { auto_host_rewrite: true, append_x_forwarded_host: true },
  });
  script(backend);
  const named = endpoints('orders', [backend]);
  named.endpoints[0].lb_endpoints[0].endpoint.hostname = 'blue.internal';
  await controlPlane.push(named);
  t.has((await echo(URL)).headers, {
    host: 'blue.internal',
    'x-forwarded-host': 'orders',
    'x-envoy-original-host': 'orders',
  });
});
