'use strict';

const { randomBytes } = require('node:crypto');
const { once } = require('node:events');
const http2 = require('node:http2');
const { Duplex, PassThrough } = require('node:stream');
const { buffer, text } = require('node:stream/consumers');
const { setImmediate: nextTurn } = require('node:timers/promises');
const t = require('tap');
const { XdsError, connect } = require('xds-mesh');
const { cluster, endpoints, route, routes } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const {
  GRPC,
  H2,
  ORDERS,
  echo,
  responseOf,
  startHttp2Mesh,
} = require('../../support/http2-callers');

const { constants } = http2;
const POST = { ':method': 'POST' };
const closed = stream => until(() => stream.closed);
const onlyApi = (...more) =>
  routes(ORDERS, [route(ORDERS, { match: { prefix: '/api' } }), ...more]);

/** Reading a stream itself to its end would destroy it. */
const bodyOf = stream => buffer(stream.pipe(new PassThrough()));

/** Writes until the stream has taken nothing for many turns, and gives how many bytes it took. */
async function fill(stream, limit) {
  const chunk = Buffer.alloc(64 * 1024);
  let bytes = 0;
  for (let quiet = 0; quiet < 300 && bytes < limit; quiet++) {
    if (!stream.writableNeedDrain) {
      stream.write(chunk);
      bytes += chunk.length;
      quiet = 0;
    }
    await nextTurn();
  }
  return bytes;
}

t.test('a request and its response cross with their headers, bodies and trailers', async t => {
  const { open, backend } = await startHttp2Mesh(t);
  const headers = {
    ...POST,
    ':path': '/a?b=c',
    te: 'trailers',
    'x-tag': ['1', '2'],
    'x-name': 'é',
  };
  const sent = open({ ...headers, cookie: ['a=1', 'b=2'] }, { waitForTrailers: true });
  sent.on('wantTrailers', () => sent.sendTrailers({ 'x-sum': '7' })).end('question');
  const answer = responseOf(sent);

  const stream = await backend.next();
  const body = await bodyOf(stream);
  t.match(stream.headers, {
    ...headers,
    ':authority': ORDERS,
    'x-tag': '1, 2',
    cookie: 'a=1; b=2',
  });
  t.equal(stream.raw.filter(name => name === 'x-tag').length, 2, 'repeats stay apart');
  t.same([String(body), stream.trailers['x-sum']], ['question', '7']);

  const early = once(sent, 'headers');
  stream.additionalHeaders({ ':status': 103, link: '</a.css>' });
  stream.respond({ ':status': 201, 'set-cookie': ['a=1', 'b=2'] }, { waitForTrailers: true });
  stream.on('wantTrailers', () => stream.sendTrailers({ 'x-done': 'yes' })).end('answer');
  t.match(await early, [{ ':status': 103, link: '</a.css>' }]);
  t.match(await answer, {
    headers: { ':status': 201, 'set-cookie': ['a=1', 'b=2'] },
    body: 'answer',
    trailers: { 'x-done': 'yes' },
  });
});

t.test('each stream of a session takes its own route', async t => {
  const { send, backend, controlPlane } = await startHttp2Mesh(t);
  backend.handler = echo;
  const direct = { match: { prefix: '/' }, direct_response: { status: 418 } };
  await controlPlane.push(onlyApi(direct));
  const answers = await Promise.all([send({ ':path': '/api' }), send({ ':path': '/tea' })]);
  t.match(answers, [{ headers: { ':status': 200 } }, { headers: { ':status': 418 } }]);
});

t.test('the dialled host names the Listener, and the authority the virtual host', async t => {
  const { send, backend, controlPlane } = await startHttp2Mesh(t);
  backend.handler = echo;
  await controlPlane.push(routes(ORDERS, ORDERS, { virtualHost: { domains: ['shop.test'] } }));
  t.match(await send({ ':authority': 'shop.test' }), { headers: { ':status': 200 } });
  await t.rejects(send(), { cause: { code: 'NO_VIRTUAL_HOST' } });
});

t.test('both sides stream, and headers come before the request ends', async t => {
  const { open, backend } = await startHttp2Mesh(t);
  backend.handler = echo;
  const stream = open(GRPC);
  await once(stream, 'response');
  for (const word of ['one', 'two', 'three']) {
    stream.write(word);
    t.equal(String((await once(stream, 'data'))[0]), word);
  }
  await once(stream.end(), 'end');
});

t.test('a response that is all trailers stays one frame', async t => {
  const { send, backend } = await startHttp2Mesh(t);
  backend.handler = stream => stream.respond({ 'grpc-status': 5 }, { endStream: true });
  const { headers, flags } = await send(GRPC, 'x');
  t.equal(headers['grpc-status'], '5');
  t.ok(flags & constants.NGHTTP2_FLAG_END_STREAM);
});

t.test('responses that can have no body end with their headers', async t => {
  const { send, backend } = await startHttp2Mesh(t);
  backend.handler = stream => stream.respond({ 'content-length': 5 });
  t.match(await send({ ':method': 'HEAD' }), { headers: { 'content-length': '5' }, body: '' });
  backend.handler = stream => stream.respond({ ':status': 204 });
  t.match(await send(POST, 'x'), { headers: { ':status': 204 }, body: '' });
});

t.test('a caller that expects 100 is told to go on', async t => {
  const { open, backend } = await startHttp2Mesh(t);
  backend.handler = echo;
  const stream = open({ ...POST, expect: '100-continue' });
  await once(stream, 'continue');
  t.match(await responseOf(stream.end('late')), { body: 'late' });
});

t.test('large bodies flow both ways at once', async t => {
  const { open, backend } = await startHttp2Mesh(t);
  backend.handler = echo;
  const bodies = [1, 2, 3].map(() => randomBytes(3 * 1024 * 1024));
  const echoed = await Promise.all(bodies.map(body => buffer(open(POST).end(body))));
  t.ok(echoed.every((body, i) => body.equals(bodies[i])));
});

t.test('a reader that stalls holds back its own writer, and no other stream', async t => {
  const limit = 16 * 1024 * 1024;
  const { open, send, backend } = await startHttp2Mesh(t);
  const near = open(POST);
  const far = await backend.next();
  far.respond();
  const [up, down] = await Promise.all([fill(near, limit), fill(far, limit)]);
  t.ok(up < limit / 4 && down < limit / 4, `${up} and ${down} bytes were taken`);

  backend.handler = echo;
  t.match(await send(POST, 'beside'), { body: 'beside' });
  near.end();
  t.equal((await bodyOf(far)).length, up);
  far.end();
  t.equal((await buffer(near)).length, down);
});

t.test('hundreds of streams share a session', async t => {
  const { send, backend } = await startHttp2Mesh(t);
  const bodies = Array.from({ length: 500 }, (_, i) => `body ${i}`);
  const answers = bodies.map(async body => (await send(POST, body)).body);
  await until(() => backend.streams.length === bodies.length);
  backend.streams.forEach(echo);
  t.same(await Promise.all(answers), bodies);
  t.equal(backend.connections, 1);
});

t.test('large and many headers cross, and too large ones fail their stream alone', async t => {
  const roomy = { maxHeaderListPairs: 1000, maxSendHeaderBlockLength: 2 ** 20 };
  const { send, backend } = await startHttp2Mesh(t, { server: roomy, client: roomy });
  const many = Object.fromEntries(Array.from({ length: 300 }, (_, i) => [`x-${i}`, 'v']));
  const headers = { ...many, 'x-large': 'a'.repeat(40_000) };
  backend.handler = stream =>
    stream.respond({ ...many, 'x-large': stream.headers['x-large'] }, { endStream: true });
  const tooLarge = send({ ...headers, 'x-more': 'b'.repeat(40_000) });
  await t.rejects(tooLarge, { cause: { code: 'REQUEST_INVALID', message: /bytes that HTTP\/2/ } });
  t.has((await send(headers)).headers, headers);
});

t.test('a PING is answered', async t => {
  const { session } = await startHttp2Mesh(t);
  await once(session, 'remoteSettings');
  const payload = Buffer.from('12345678');
  t.same(await new Promise(resolve => session.ping(payload, (...got) => resolve(got[2]))), payload);
});

t.test("a caller's reset reaches the endpoint, and its body is not taken for whole", async t => {
  const { open, backend } = await startHttp2Mesh(t);
  for (const isAnswered of [false, true]) {
    const caller = new AbortController();
    const near = open(POST, { signal: caller.signal });
    near.write('half');
    const far = await backend.next();
    if (isAnswered) far.respond();
    if (isAnswered) await once(near, 'response');
    let isWhole = false;
    far.on('end', () => (isWhole = !far.closed)).resume();
    caller.abort();
    await closed(far);
    t.same([far.rstCode, isWhole], [constants.NGHTTP2_CANCEL, false]);
  }
});

t.test('a socket that is destroyed ends all of its requests', async t => {
  const { open, socket, backend } = await startHttp2Mesh(t);
  open(GRPC).write('x');
  open({ ':method': 'HEAD' });
  open();
  await until(() => backend.streams.length === 3);
  socket.destroy();
  await Promise.all(backend.streams.map(closed));
  t.same(new Set(backend.streams.map(far => far.rstCode)), new Set([constants.NGHTTP2_CANCEL]));
});

t.test('a session that is closed finishes its streams, and then its socket closes', async t => {
  const { send, session, socket, backend } = await startHttp2Mesh(t);
  const answer = send(POST, 'last');
  const far = await backend.next();
  session.close();
  echo(far);
  t.match(await answer, { body: 'last' });
  await until(() => socket.destroyed && session.destroyed);
});

t.test('an early answer arrives whole, and stops the upload', async t => {
  const { open, backend } = await startHttp2Mesh(t);
  const long = 'no'.repeat(200_000);
  backend.handler = stream => {
    stream.respond({ ':status': 413 });
    stream.resume().end(long);
  };
  const stream = open(POST);
  stream.write('the start');
  t.ok(String(await bodyOf(stream)) === long);
  await closed(stream);
  t.equal(stream.rstCode, constants.NGHTTP2_NO_ERROR);
});

t.test("an endpoint's reset fails its stream, and never passes for an end", async t => {
  const { open, backend } = await startHttp2Mesh(t);
  const cut = async (headers, isAnswered) => {
    const near = open(headers).end();
    const answer = responseOf(near);
    const far = await backend.next();
    if (isAnswered) far.write('half');
    if (isAnswered) await once(near, 'response');
    far.destroy(new Error('broken'));
    return answer;
  };
  await t.rejects(cut(POST, false), { code: 'ECONNRESET', cause: { code: 'UPSTREAM_FAILED' } });
  await t.rejects(cut(POST, true), { code: 'ECONNRESET', cause: { code: 'UPSTREAM_FAILED' } });
  const status = { 'grpc-status': '14', 'grpc-message': /NGHTTP2_INTERNAL_ERROR/ };
  t.match(await cut(GRPC, false), { headers: status });
  t.match(await cut(GRPC, true), { trailers: status });
});

t.test('requests with no route fail alone, however many, with the cause', async t => {
  const { open, send, backend, controlPlane } = await startHttp2Mesh(t);
  backend.handler = echo;
  await controlPlane.push(onlyApi());
  const neighbour = open({ ...POST, ':path': '/api' });
  await once(neighbour, 'response');

  // nghttp2 gives up a session whose client resets a thousand streams.
  const errors = await Promise.all(Array.from({ length: 1100 }, () => send().catch(e => e)));
  t.ok(errors.every(({ cause }) => cause instanceof XdsError && cause.code === 'NO_ROUTE'));
  t.match(errors[0], { code: 'ECONNREFUSED', message: ORDERS });
  await t.rejects(send(POST, 'a body'), { cause: { code: 'NO_ROUTE' } });
  await t.rejects(send({ ':method': 'HEAD' }), { cause: { code: 'NO_ROUTE' } });
  t.equal(await text(neighbour.end('still here')), 'still here');
});

t.test("a client that cannot be given the cause is answered with Envoy's status", async t => {
  const { xds, controlPlane } = await startHttp2Mesh(t);
  await controlPlane.push(onlyApi());
  const socket = connect(ORDERS, { client: xds });
  const createConnection = () => Duplex.from({ readable: socket, writable: socket });
  const session = http2.connect(`http://${ORDERS}`, { createConnection });
  socket.on('error', () => {});
  t.teardown(() => session.on('error', () => {}).destroy());
  t.match(await responseOf(session.request()), { headers: { ':status': 404 }, body: /no route/i });
});

t.test('a gRPC call that the mesh cannot carry gets a status that names the cause', async t => {
  const { send, controlPlane } = await startHttp2Mesh(t);
  const to = (prefix, name, action) => route(name, { match: { prefix }, action });
  const limit = { max_stream_duration: { grpc_timeout_header_max: '0s' } };
  await controlPlane.push(
    cluster('empty', H2),
    endpoints('empty', []),
    routes(ORDERS, [
      to('/empty', 'empty'),
      to('/slow', ORDERS, { timeout: '0.02s' }),
      to('/deadline', ORDERS, limit),
    ]),
  );
  const statusOf = async (path, more) => {
    const { headers } = await send({ ...GRPC, ':path': path, ...more });
    t.match(headers, { ':status': 200, 'content-type': 'application/grpc' });
    return [Number(headers['grpc-status']), decodeURIComponent(headers['grpc-message'])];
  };
  t.match(await statusOf('/nowhere'), [12, /no route/i]);
  t.match(await statusOf('/empty'), [14, /"empty"/]);
  t.match(await statusOf('/slow'), [14, /route's timeout of 20 ms/]);
  t.match(await statusOf('/deadline', { 'grpc-timeout': '20m' }), [4, /max_stream_duration/]);
});

t.test('a gRPC call is retried with its message', async t => {
  const { send, backend, controlPlane } = await startHttp2Mesh(t);
  const retry_policy = { retry_on: 'unavailable', num_retries: 1 };
  await controlPlane.push(routes(ORDERS, [route(ORDERS, { action: { retry_policy } })]));
  const answer = send(GRPC, 'message');
  (await backend.next()).respond({ 'grpc-status': 14 }, { endStream: true });
  echo(await backend.next());
  t.match(await answer, { body: 'message' });
});

t.test('a URL in place of a path is refused', async t => {
  const { send } = await startHttp2Mesh(t);
  const refusal = { cause: { code: 'REQUEST_INVALID' } };
  await t.rejects(send({ ':scheme': 'other', ':path': 'http://admin/' }), refusal);
});

t.test('a trailer that can only be a header is dropped', async t => {
  const { open, backend } = await startHttp2Mesh(t);
  const sent = open(POST, { waitForTrailers: true }).end('question');
  sent.on('wantTrailers', () => sent.sendTrailers({ 'x-forwarded-for': '::1', 'x-sum': '7' }));
  const stream = await backend.next();
  await bodyOf(stream);
  t.strictSame(Object.keys(stream.trailers), ['x-sum']);
});

t.test('CONNECT is refused', async t => {
  const { session } = await startHttp2Mesh(t);
  const stream = session.request({ ':method': 'CONNECT', ':authority': ORDERS });
  await t.rejects(once(stream, 'response'), { cause: { code: 'UNSUPPORTED_ACTION' } });
});

t.test('bytes that are not HTTP/2 after its preface end that connection', async t => {
  const { xds, send, backend } = await startHttp2Mesh(t);
  backend.handler = echo;
  const preface = Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n');
  const settings = Buffer.from('000000040000000000', 'hex');
  const brokenHeaders = Buffer.from('000003010400000001ffffff', 'hex');
  for (const rest of [Buffer.alloc(64, 0xff), Buffer.concat([settings, brokenHeaders])]) {
    const socket = connect(ORDERS, { client: xds }).on('error', () => {});
    socket.resume().write(Buffer.concat([preface, rest]));
    await until(() => socket.destroyed);
  }
  t.match(await send(POST, 'fine'), { body: 'fine' });
});
