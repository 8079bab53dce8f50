'use strict';

const { once } = require('node:events');
const http2 = require('node:http2');
const { Readable } = require('node:stream');
const t = require('tap');
const { request } = require('undici');
const { URL, startOrders } = require('../../support/forwarding');

const { NGHTTP2_NO_ERROR, NGHTTP2_REFUSED_STREAM } = http2.constants;

/** An HTTP/2 server that echoes, unless `intercept` takes the stream. The route has no retries. */
async function start(t, intercept) {
  const seen = { streams: 0 };
  const sessions = new Set();
  const server = http2.createServer().on('session', session => sessions.add(session));
  server.on('stream', (stream, headers) => {
    seen.streams++;
    stream.on('error', () => {});
    if (headers[':method'] === 'POST' && intercept(stream)) return;
    stream.respond();
    stream.pipe(stream);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => {
    server.close();
    for (const session of sessions) session.destroy();
  });
  const { dispatcher, send } = await startOrders(t, {
    cluster: { http2_protocol_options: {} },
    backends: () => [`127.0.0.1:${server.address().port}`],
  });
  await (await send()).text();
  seen.streams = 0;
  const post = async body => (await request(URL, { dispatcher, method: 'POST', body })).body.text();
  return { seen, send, post };
}

/** Reads the request, and then says that it came too late for its connection. */
function turnAway(stream) {
  // Node reads a last stream of 0 as "the latest", so a connection's first is refused by itself.
  stream.resume().on('end', () => {
    stream.session.goaway(NGHTTP2_NO_ERROR, Math.max(stream.id - 2, 1));
    if (stream.id === 1) setImmediate(() => stream.close(NGHTTP2_REFUSED_STREAM));
  });
  return true;
}
const notFirst = stream => stream.id > 1 && turnAway(stream);

const LARGE = 'x'.repeat(64 * 1024 + 1);

for (const [kind, text, bodyOf] of [
  ['no body', '', () => undefined],
  ['a whole body of any size', LARGE, () => LARGE],
  ['a streamed body of 64 KiB', LARGE.slice(1), () => Readable.from(['x', LARGE.slice(2)])],
]) {
  t.test(`a request with ${kind} that crosses a GOAWAY is sent again`, async t => {
    const { seen, post } = await start(t, notFirst);
    t.ok((await post(bodyOf())) === text);
    t.equal(seen.streams, 2);
  });
}

t.test('so is a fetch', async t => {
  const { send } = await start(t, notFirst);
  t.equal(await (await send({ method: 'POST', body: 'again' })).text(), 'again');
});

t.test('a streamed body that was too long to keep is not sent in part', async t => {
  const { seen, post } = await start(t, notFirst);
  await t.rejects(post(Readable.from([LARGE])), { code: 'UPSTREAM_FAILED' });
  t.equal(seen.streams, 1);
});

t.test('a server that turns every request away gets each four times', async t => {
  const { seen, post } = await start(t, turnAway);
  await t.rejects(post('never'), { code: 'UPSTREAM_FAILED', message: /REFUSED_STREAM/ });
  t.equal(seen.streams, 4);
});

t.test('a refusal on a connection that stays open is left to the retry policy', async t => {
  const { seen, post } = await start(t, stream => (stream.close(NGHTTP2_REFUSED_STREAM), true));
  await t.rejects(post('once'), { code: 'UPSTREAM_FAILED' });
  t.equal(seen.streams, 1);
});

t.test('a request that the server has begun to answer is never sent again', async t => {
  const { seen, post } = await start(t, stream => {
    stream.additionalHeaders({ ':status': 103 });
    return notFirst(stream);
  });
  await t.rejects(post('once'), { code: 'UPSTREAM_FAILED' });
  t.equal(seen.streams, 1);
});
