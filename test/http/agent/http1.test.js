'use strict';

// HTTP/1 as any client may write it to a socket of the mesh.
const { randomBytes } = require('node:crypto');
const { once } = require('node:events');
const { buffer: bytesOf, text } = require('node:stream/consumers');
const { setImmediate: turn } = require('node:timers/promises');
const t = require('tap');
const { errorOf, startAgent } = require('../../support/agent');
const { until } = require('../../support/caller');
const { script } = require('../../support/forwarding');
const { H2, startHttp2Backend } = require('../../support/http2-callers');
const { startRawHttp2 } = require('../../support/raw-backends');

const head = (line, ...fields) => [line, 'Host: orders', ...fields, '', ''].join('\r\n');
const GET = head('GET / HTTP/1.1');
const CHUNKED = head('POST / HTTP/1.1', 'Transfer-Encoding: chunked');
const UPGRADE = head('GET / HTTP/1.1', 'Connection: Upgrade', 'Upgrade: echo');
const MIB = Buffer.alloc(2 ** 20);
const answers = body => ({ route: undefined, direct_response: { status: 403, body } });

/** Writes until the stream has stayed full for many turns, or has taken 128 MiB. Gives the MiB. */
async function fill(stream) {
  let written = 0;
  for (let stalled = 0; stalled < 500 && written < 128; await turn()) {
    if (stream.writableNeedDrain) stalled++;
    else [stalled, written] = [0, written + 1, stream.write(MIB)];
  }
  return written;
}

t.test('pipelined requests are answered in order, however their bytes are split', async t => {
  const { backend, dial } = await startAgent(t);
  backend.handler = async (req, res) => res.end(`<${req.url} ${await text(req)}>`);
  const bytes = [
    head('GET /a HTTP/1.1'),
    head('PUT /b HTTP/1.1', 'Content-Length: 3') + 'one\r\n',
    head('POST /c HTTP/1.1', 'Transfer-Encoding: Chunked') + '1;x=y\r\nt\r\n002\r\nwo\r\n0\r\n\r\n',
    'GET /d HTTP/1.1\nConnection: close\n\n',
    head('GET /never HTTP/1.1'),
  ].join('');
  for (const pieces of [[bytes], [...bytes]]) {
    const socket = dial();
    const closed = once(socket, 'close');
    for (const piece of pieces) {
      if (socket.writable) await new Promise(resolve => socket.write(piece, resolve));
    }
    await closed;
    t.strictSame(socket.heard.match(/<.*?>/g), ['</a >', '</b one>', '</c two>', '</d >']);
  }
  t.equal(backend.requests.length, 8);
});

t.test('a caller that ends its half still gets its answers', async t => {
  const { dial } = await startAgent(t);
  const socket = dial().end(GET + GET);
  await once(socket, 'close');
  t.equal(socket.heard.match(/HTTP\/1.1 200 OK/g).length, 2);
});

t.test('headers pass byte for byte, but for those of the connection', async t => {
  const { backend, dial } = await startAgent(t);
  backend.handler = (req, res) => {
    res.writeHead(200, 'Fine', ['Set-Cookie', 'a', 'Set-Cookie', 'b', 'X-Name', '\xe9']);
    res.end(Buffer.from('done'));
  };
  const socket = dial();
  const fields = ['X-Name: \t\xc3\xa0 ', 'Connection: x-hop', 'X-Hop: 1', 'TE: gzip, trailers'];
  socket.write(head('PURGE http://shop:81?a=%2f HTTP/1.1', ...fields), 'latin1');
  await socket.hears(/done/);
  const [{ method, url, headers }] = backend.requests;
  t.strictSame(
    [method, url, headers.host, headers['x-name'], headers['x-hop'], headers.te],
    ['PURGE', '/?a=%2f', 'shop:81', '\xc3\xa0', undefined, 'trailers'],
  );
  t.match(socket.heard, /^HTTP\/1.1 200 Fine\r\n.*x-name: \xe9\r\n/s);
  t.notMatch(socket.heard, /keep-alive/i);
});

t.test('responses with no body leave the connection in step', async t => {
  const { ask, backend } = await startAgent(t);
  script(backend, [200, { 'content-length': 5 }], 204, [304, { 'content-length': 5 }]);
  const seen = [];
  for (const method of ['HEAD', 'GET', 'GET', 'GET']) {
    const { statusCode, headers, req } = await ask({ method });
    seen.push(`${statusCode} ${headers['content-length'] === '5'} ${req.reusedSocket}`);
  }
  t.strictSame(seen, ['200 true false', '204 false true', '304 true true', '200 false true']);
});

t.test('HTTP/1.0 is never sent chunks or interim responses', async t => {
  const { backend, dial } = await startAgent(t);
  const streamed = (_, res) => {
    res.writeEarlyHints({ link: '</a>; rel=preload' });
    res.write('str', () => res.end('eam'));
  };
  script(backend, (_, res) => res.end('sized'), streamed);
  const socket = dial();
  socket.write('GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n'.repeat(2));
  await once(socket, 'close');
  t.match(socket.heard, /keep-alive\r\n\r\nsizedHTTP\/1.1 200 .*close\r\n\r\nstream$/s);
  t.notMatch(socket.heard, /chunked|Early/);
});

t.test('trailers and early hints pass', async t => {
  const { backend, open } = await startAgent(t);
  backend.handler = async (req, res) => {
    await text(req);
    res.writeEarlyHints({ link: '</a>; rel=preload' });
    res.addTrailers({ 'x-got': JSON.stringify(req.trailers) });
    res.write('a', () => res.end());
  };
  const request = open({ method: 'POST' });
  request.write('body');
  request.addTrailers({ 'x-sum': '7', authorization: 'unseen' });
  const hints = once(request.end(), 'information');
  const [response] = await once(request, 'response');
  await text(response);
  t.match(await hints, [{ statusCode: 103, headers: { link: '</a>; rel=preload' } }]);
  t.strictSame({ ...response.trailers }, { 'x-got': '{"x-sum":"7"}' });
});

t.test('a body is asked for only if the request is to be forwarded', async t => {
  const { open } = await startAgent(t);
  for (const body of ['', 'data']) {
    const headers = { expect: '100-continue', 'content-length': body.length };
    const request = open({ method: 'PUT', headers }).on('continue', () => request.end(body));
    t.equal(JSON.parse(await text((await once(request, 'response'))[0])).body, body);
  }
  const socket = (await startAgent(t, { route: answers() })).dial();
  socket.write(head('PUT / HTTP/1.1', 'Expect: 100-continue', 'Content-Length: 4'));
  await once(socket, 'close');
  t.match(socket.heard, /^HTTP\/1.1 403 .*connection: close/s);
});

t.test('a streamed body is retried, and its writer may reuse its buffer', async t => {
  const { backend, open } = await startAgent(t, { action: { retry_policy: { retry_on: '5xx' } } });
  script(backend, 503);
  const request = open({ method: 'POST' });
  const responded = once(request, 'response');
  const buffer = Buffer.alloc(100_000);
  for (const letter of 'abc') await new Promise(done => request.write(buffer.fill(letter), done));
  buffer.fill('x');
  request.end();
  const { body } = JSON.parse(await text((await responded)[0]));
  t.ok(body === [...'abc'].map(letter => letter.repeat(buffer.length)).join(''));
  t.equal(backend.requests.length, 2);
});

for (const version of ['HTTP/1.1', 'HTTP/2']) {
  t.test(
    `an upload from one buffer is intact after its ${version} endpoint has stalled`,
    async t => {
      const other = version === 'HTTP/2' && (await startHttp2Backend(t));
      const mesh = await startAgent(t, other ? { cluster: H2, backends: () => [other] } : {});
      mesh.hold();
      const whole = randomBytes(24 * MIB.length);
      const request = mesh.open({ method: 'PUT' }).on('error', () => {});
      let offset = 0;
      const sending = (async () => {
        // Several of the smaller size fit in a socket's own buffer, where they wait to be sent.
        const buffer = Buffer.alloc(2 ** 16);
        for (let i = 0; offset < whole.length; i++) {
          const size = whole.copy(buffer, 0, offset, offset + (i % 8 ? 17_000 : buffer.length));
          await new Promise(done => request.write(buffer.subarray(0, size), done));
          offset += size;
        }
        request.end();
      })();
      const upload = other ? await other.next() : (await mesh.held()).req;
      for (let stalled = 0, last; stalled < 200; await turn()) {
        [stalled, last] = [offset === last ? stalled + 1 : 0, offset];
      }
      t.ok((await bytesOf(upload)).equals(whole));
      await sending;
    },
  );
}

t.test('a writer that is told to wait always hears `drain`', async t => {
  const { held, hold, open } = await startAgent(t);
  hold();
  const request = open({ method: 'PUT' }).on('error', () => {});
  request.write('start');
  (await held()).req.resume();
  // Neither write fills the socket, though the two together do.
  const piece = Buffer.alloc(0.6 * request.writableHighWaterMark);
  for (let microtasks = 0; microtasks < 10; microtasks++) {
    await until(() => request.writableLength === 0);
    request.write(piece);
    await new Promise(resolve => process.nextTick(resolve));
    for (let i = 0; i < microtasks; i++) await undefined;
    request.write(piece);
    await until(() => !request.writableNeedDrain, 'drain');
  }
  t.equal(request.writableNeedDrain, false);
});

t.test('both bodies stream at once, and a slow reader holds up the writer', async t => {
  const { held, hold, open } = await startAgent(t);
  hold();
  const request = open({ method: 'POST' });
  request.write(MIB);
  const { req, res } = await held();
  res.write(MIB);
  const [response] = await once(request, 'response');
  for (const [writer, reader] of [
    [request, req],
    [res, response],
  ]) {
    const written = await fill(writer);
    t.ok(written < 64, `it stopped at ${written} MiB`);
    let bytes = 0;
    reader.on('data', chunk => (bytes += chunk.length));
    writer.end();
    await once(reader, 'end');
    t.equal(bytes, (written + 1) * MIB.length);
  }
});

t.test('an answer that comes during an upload is delivered, and ends the upload', async t => {
  const { backend, open } = await startAgent(t);
  backend.handler = (_, res) => res.writeHead(413).end('too large');
  const request = open({ method: 'POST' });
  const closed = once(request, 'close');
  request.on('drain', () => request.write(MIB)).write(MIB);
  const [response] = await once(request, 'response');
  t.strictSame([response.statusCode, await text(response)], [413, 'too large']);
  await closed;
  t.ok(request.socket.destroyed);
});

t.test('a response that is reset never looks whole, even with all its bytes', async t => {
  const raw = await startRawHttp2(t);
  const cluster = { http2_protocol_options: {} };
  const { dial } = await startAgent(t, { cluster, backends: () => [raw] });
  for (const fields of [[], ['content-length', '4']]) {
    let reset;
    raw.answer = (frames, socket) => {
      reset = () => socket.write(frames.reset(2));
      return [frames.head(200, fields), frames.data('part')];
    };
    const socket = dial();
    socket.write(head('GET / HTTP/1.1', 'Connection: close'));
    await until(() => reset);
    for (let i = 0; i < 20; i++) await turn();
    reset();
    t.match(await errorOf(socket), { code: 'ECONNRESET', cause: { code: 'UPSTREAM_FAILED' } });
    if (fields.length > 0) t.equal(socket.heard, '');
    else t.match(socket.heard, /chunked\r\n\r\n4\r\npart\r\n$/);
  }
});

t.test('a failure waits until the whole responses before it have been read', async t => {
  const { dial } = await startAgent(t, { route: answers({ inline_string: 'first' }) });
  const socket = dial().pause();
  socket.write(`${GET}nonsense\r\n`);
  for (let i = 0; i < 20 || socket.readableLength === 0; i++) await turn();
  t.notOk(socket.destroyed);
  t.equal((await errorOf(socket.resume())).cause.code, 'REQUEST_INVALID');
  t.match(socket.heard, /first$/);
});

t.test('a caller that pipelines and does not read is held up', async t => {
  const { dial } = await startAgent(t, { route: answers({ inline_string: 'x'.repeat(4000) }) });
  const socket = dial().pause().end(GET.repeat(300));
  for (let i = 0; i < 400 || socket.readableLength === 0; i++) await turn();
  t.ok(socket.readableLength < 100_000);
  await once(socket.resume(), 'close');
  t.equal(socket.heard.match(/403 Forbidden/g).length, 300);
});

t.test('an upgrade carries the bytes that came early, and closes by halves', async t => {
  const { backend, dial } = await startAgent(t);
  backend.server.on('upgrade', async (_, socket) => {
    socket.write('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\nhi ');
    socket.pipe(socket);
  });
  const socket = dial();
  socket.write(`${UPGRADE}early`);
  await once(socket.end(' late'), 'close');
  t.match(socket.heard, /^HTTP\/1.1 101 .*upgrade: echo\r\n\r\nhi early late$/s);
});

t.test('an upgrade that is refused or ignored leaves an ordinary connection', async t => {
  const { backend, dial } = await startAgent(t);
  const socket = dial().end(UPGRADE + UPGRADE.replace('echo', 'h2c') + GET);
  await once(socket, 'close');
  const offers = backend.requests.map(({ headers }) => headers.upgrade);
  t.strictSame(offers, ['echo', undefined, undefined]);
});

t.test('a request that cannot be routed as written fails, and says why', async t => {
  const { backend, dial } = await startAgent(t);
  const post = (...fields) => head('POST / HTTP/1.1', ...fields);
  for (const [bytes, why] of [
    ['\x16\x03\x01', /request line/],
    [head('GET /secret b HTTP/1.1'), /request line/],
    [head('GET / HTTP/2.0'), /request line/],
    [head('CONNECT orders:443 HTTP/1.1'), /CONNECT/],
    [head('OPTIONS * HTTP/1.1'), /neither a path/],
    [head('GET https://orders/?secret HTTP/1.1'), /unencrypted/],
    [head('GET http://me:secret@orders/ HTTP/1.1'), /host/],
    [post('Host: other'), /more than one/],
    [post('Authorization : secret'), /name/],
    [post('A: b', ' secret'), /name/],
    [post('A: secret\rB: c'), /control character in "A"/],
    [post('Expect: magic'), /expects "magic"/],
    [post('Content-Length: -1'), /one number/],
    [post('Content-Length: 1', 'Content-Length: 2'), /one number/],
    [post('Content-Length: 1', 'Transfer-Encoding: chunked'), /both/],
    [post('Transfer-Encoding: gzip, chunked'), /"gzip, chunked"/],
    [CHUNKED.replace('1.1', '1.0'), /HTTP\/1.0 lacks/],
    [`${CHUNKED}zz\r\n`, /size/],
    [`${CHUNKED}${'f'.repeat(20)}\r\n`, /size/],
    [`${CHUNKED}1\r\nab\r\n`, /longer than its size/],
    [`${CHUNKED}1\na\n`, /CRLF/],
    [`GET /${'a'.repeat(2 ** 20)}`, /over 1048576 bytes/],
    [`${CHUNKED}0\r\n${'a: b\r\n'.repeat(2 ** 18)}`, /over 1048576 bytes/],
    ['GET / HTTP/1.1\r\n', /cut short/],
    [`${post('Content-Length: 5')}abc`, /cut short/],
  ]) {
    const { cause } = await errorOf(dial().end(bytes, 'latin1'));
    t.match(cause, { code: 'REQUEST_INVALID', message: why });
    t.notMatch(cause.message, /secret/);
  }
  t.notOk(backend.requests.some(({ body }) => body !== undefined));
});

t.test('a body that goes wrong midway is reset at its endpoint', async t => {
  const { dial, held, hold } = await startAgent(t);
  hold();
  const socket = dial();
  socket.write(`${CHUNKED}1\r\na\r\n`);
  const { req } = await held();
  socket.write('oops\r\n');
  const [ours, theirs] = await Promise.all([errorOf(socket), errorOf(req)]);
  t.strictSame([ours.cause.code, theirs.code], ['REQUEST_INVALID', 'ECONNRESET']);
});
