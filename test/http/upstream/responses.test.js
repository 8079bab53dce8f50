'use strict';

// What becomes of each kind of response, for a dispatcher's caller and for a gateway's.
const { once } = require('node:events');
const http = require('node:http');
const { constants } = require('node:http2');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { createProxyHandler } = require('xds-mesh/http');
const { service } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { listen } = require('../../support/gateway');
const { start } = require('../../support/http-upstream');
const { startRawHttp1, startRawHttp2 } = require('../../support/raw-backends');

const { NGHTTP2_NO_ERROR, NGHTTP2_CANCEL, NGHTTP2_INTERNAL_ERROR } = constants;
const H2 = { http2_protocol_options: {} };
const CUT = 'cut';
const MALFORMED = 'malformed';
const HIGH_BYTES = `${Buffer.from('报告').toString('latin1')}\xe9\xff\xa0`;
const LARGE = 'x'.repeat(59 * 1024);
const many = count => Array.from({ length: count }, (_, i) => [`x-${i}`, 'v']);
const lines = pairs => pairs.map(pair => pair.join(': ')).join('\r\n');
const whole = (body = 'ok', headers = {}, status = 200) => ({ status, body, headers });

/** Both ways of asking give `{ status, statusText, headers, body, trailers }`, or `{ error }`. */
async function startCallers(t, backend, cluster) {
  const { dispatcher, xds, push } = await start(t);
  await push(service('orders', [backend], { cluster }));
  const handler = createProxyHandler({ client: xds, listener: 'orders', onError() {} });
  t.teardown(() => handler.close());
  const port = await listen(t, http.createServer(handler));
  const direct = async method => {
    const response = await dispatcher.request({ origin: 'http://orders', path: '/', method });
    const { statusCode: status, statusText, headers, trailers } = response;
    return { status, statusText, headers, body: await response.body.text(), trailers };
  };
  const proxied = async method => {
    const options = { host: '127.0.0.1', port, method, agent: false, maxHeaderSize: 2 ** 17 };
    const [res] = await once(http.request(options).end(), 'response');
    const { statusCode: status, statusMessage: statusText, headers } = res;
    return { status, statusText, headers, body: await text(res), trailers: res.trailers };
  };
  const ask = (how, method = 'GET') => how(method).catch(error => ({ error }));
  return {
    dispatcher,
    direct: method => ask(direct, method),
    proxied: method => ask(proxied, method),
  };
}

/** After each case, the next request must get its own answer. */
async function check(t, backend, callers, usual, [answer, expected, method]) {
  for (const how of ['direct', 'proxied']) {
    backend.answer = answer;
    const got = await callers[how](method);
    if (typeof expected !== 'string') t.has(got, expected, how);
    else if (how === 'direct') t.has(got, { error: { code: 'UPSTREAM_FAILED' } }, how);
    else if (expected === MALFORMED) t.has(got, { status: 502 }, how);
    else t.ok(got.error ?? got.status >= 502, how, { got });
    backend.answer = usual;
    t.has(await callers[how](), whole('mine'), `${how}, the next`);
  }
}

const OK = 'HTTP/1.1 200 OK\r\n';
const SIZED = 'content-length: 2\r\n\r\nok';
const CHUNKED = 'transfer-encoding: chunked\r\n\r\n2\r\nok\r\n';
const CONTINUE = 'HTTP/1.1 100 Continue\r\n\r\n';
const HINTS = 'HTTP/1.1 103 Early Hints\r\nlink: HTTP/1.1 100\r\n\r\n';
const STRAY = `${OK}content-length: 5\r\n\r\nstray`;
const says = bytes => socket => socket.write(bytes, 'latin1');
const saysAndCloses = bytes => socket => socket.end(bytes);
const saysAndResets = bytes => socket => socket.write(bytes, () => socket.resetAndDestroy());
const drips = bytes => async socket => {
  for (const byte of bytes)
    await new Promise(resolve => socket.write(byte, 'latin1', () => setImmediate(resolve)));
};
/** The body comes as late as it can: in answer to the connection's next request, if there is one. */
const strays = head => socket => {
  socket.write(head);
  socket.prependOnceListener('data', () => socket.write(STRAY));
};

const HTTP1 = {
  'a 304 with a length': [
    strays('HTTP/1.1 304 Not Modified\r\ncontent-length: 43\r\n\r\n'),
    whole('', { 'content-length': '43' }, 304),
  ],
  'a chunked 304': [
    strays('HTTP/1.1 304 Not Modified\r\ntransfer-encoding: chunked\r\n\r\n'),
    whole('', {}, 304),
  ],
  'a HEAD, whose body follows': [
    strays(`${OK}content-length: 43\r\n\r\n`),
    whole('', { 'content-length': '43' }),
    'HEAD',
  ],
  'a HEAD with no length': [saysAndResets(`${OK}\r\n`), whole(''), 'HEAD'],
  'a 204': [says('HTTP/1.1 204 No Content\r\ncontent-length: 0\r\n\r\n'), whole('', {}, 204)],
  'a 100 that nobody asked for': [says(CONTINUE + OK + SIZED), whole()],
  'interim responses, a byte at a time': [drips(HINTS + CONTINUE + OK + SIZED), whole()],
  'a body that reads like a 100': [
    says(`${HINTS}${OK}content-length: ${CONTINUE.length}\r\n\r\n${CONTINUE}`),
    whole(CONTINUE),
  ],
  'bytes above 0x7f': [says(`${OK}x: ${HIGH_BYTES}\r\n${SIZED}`), whole('ok', { x: HIGH_BYTES })],
  'a status text that is not UTF-8, a byte at a time': [
    drips(`${CONTINUE}HTTP/1.1 200 Tr\xe8s bien\r\n${SIZED}`),
    { ...whole(), statusText: 'Tr\xe8s bien' },
  ],
  'a large header': [says(`${OK}x: ${LARGE}\r\n${SIZED}`), whole('ok', { x: LARGE })],
  'many headers': [says(`${OK}${lines(many(300))}\r\n${SIZED}`), whole('ok', { 'x-299': 'v' })],
  trailers: [says(`${OK}${CHUNKED}0\r\nsum: 1\r\n\r\n`), { ...whole(), trailers: { sum: '1' } }],
  'a body that a close ends': [saysAndCloses(`${OK}\r\nok`), whole()],
  'a whole body, and then a reset': [saysAndResets(`${OK}connection: close\r\n${SIZED}`), whole()],
  'surplus bytes': [says(OK + SIZED + STRAY), whole()],
  'a body with no length that a reset ends': [saysAndResets(`${OK}\r\npart`), CUT],
  'the same, some time later': [
    socket => socket.write(`${OK}\r\npart`, () => setTimeout(() => socket.resetAndDestroy(), 10)),
    CUT,
  ],
  'a short body': [saysAndCloses(`${OK}content-length: 9\r\n\r\npart`), CUT],
  'a short last body': [saysAndCloses(`${OK}connection: close\r\ncontent-length: 9\r\n\r\nx`), CUT],
  'no last chunk': [saysAndCloses(`${OK}connection: close\r\n${CHUNKED}`), CUT],
  'a bad chunk': [says(`${OK}${CHUNKED}zz\r\n`), CUT],
  'half a head': [saysAndCloses(`${OK}x: y`), CUT],
  rubbish: [says('SSH-2.0\r\n'), MALFORMED],
  'a length that is no number': [says(`${OK}content-length: 2x\r\n\r\nok`), MALFORMED],
  'two lengths': [says(`${OK}content-length: 3\r\n${SIZED}`), MALFORMED],
  'a length and chunks': [says(`${OK}content-length: 2\r\n${CHUNKED}0\r\n\r\n`), MALFORMED],
  'an unknown coding': [says(`${OK}${CHUNKED.replace('ch', 'gzip, ch')}0\r\n\r\n`), MALFORMED],
  'a 204 with a body': [strays('HTTP/1.1 204 No Content\r\ncontent-length: 43\r\n\r\n'), MALFORMED],
  'an endless status text': [says(`HTTP/1.1 200 ${LARGE}\r\n${SIZED}`), MALFORMED],
  'a status below 100': [says(`HTTP/1.1 099 Low\r\n${SIZED}`), MALFORMED],
  'a 101 that nobody asked for': [says('HTTP/1.1 101 Switching Protocols\r\n\r\n'), MALFORMED],
  'headers over the limit': [says(`${OK}x: ${LARGE}\r\ny: ${LARGE}\r\n${SIZED}`), MALFORMED],
};

const closing = frames => (f, socket) => void socket.end(Buffer.concat(frames(f)));
const part = f => [f.head(200), f.data('part')];
const all = f => [f.head(200), f.data('ok', true)];
const length = bytes => ['content-length', bytes];

const HTTP2 = {
  'a 304 with a length': [
    f => [f.head(304, length(43), true)],
    whole('', { 'content-length': '43' }, 304),
  ],
  'a HEAD': [f => [f.head(200, length(43), true)], whole('', { 'content-length': '43' }), 'HEAD'],
  'a 204': [f => [f.head(204), f.data('', true)], whole('', {}, 204)],
  'a 204 with a length of zero': [f => [f.head(204, length(0), true)], whole('', {}, 204)],
  'interim responses': [f => [f.head(100), f.head(103, ['link', '</a>']), ...all(f)], whole()],
  'bytes above 0x7f': [f => [f.head(200, ['x', HIGH_BYTES], true)], whole('', { x: HIGH_BYTES })],
  'a large header': [f => [f.head(200, ['x', LARGE], true)], whole('', { x: LARGE })],
  'many headers': [f => [f.head(200, many(300).flat(), true)], whole('', { 'x-299': 'v' })],
  trailers: [
    f => [...part(f), f.trailers(['sum', '1'])],
    { ...whole('part'), trailers: { sum: '1' } },
  ],
  'a whole one, and then NO_ERROR': [f => [...all(f), f.reset(NGHTTP2_NO_ERROR)], whole()],
  'a whole one, and then a close': [closing(f => [f.goaway(NGHTTP2_NO_ERROR), ...all(f)]), whole()],
  'NO_ERROR halfway': [f => [...part(f), f.reset(NGHTTP2_NO_ERROR)], CUT],
  'NO_ERROR at once': [f => [f.reset(NGHTTP2_NO_ERROR)], CUT],
  'CANCEL halfway': [f => [...part(f), f.reset(NGHTTP2_CANCEL)], CUT],
  'an unknown code halfway': [f => [...part(f), f.reset(999)], CUT],
  'a GOAWAY with an error': [f => [...part(f), f.goaway(NGHTTP2_INTERNAL_ERROR)], CUT],
  'a GOAWAY that disowns it': [f => [...part(f), f.goaway(NGHTTP2_NO_ERROR, 0)], CUT],
  'a graceful GOAWAY, and a close': [closing(f => [...part(f), f.goaway(NGHTTP2_NO_ERROR)]), CUT],
  'a close halfway': [closing(part), CUT],
  'a short body': [f => [f.head(200, length(9)), f.data('part', true)], CUT],
  'a long body': [f => [f.head(200, length(2)), f.data('part', true)], CUT],
  'data before headers': [f => [f.data('ok')], MALFORMED],
  'no status': [f => [f.trailers(['x', 'y'])], MALFORMED],
  'a 204 with a length': [f => [f.head(204, length(4)), f.data('part', true)], MALFORMED],
  'a line break in a value': [f => [f.head(200, ['x', 'a\r\nb'], true)], MALFORMED],
  'a space in a name': [f => [f.head(200, ['x y', 'a'], true)], MALFORMED],
  'a malformed trailer': [f => [...part(f), f.trailers(['sum', '\0'])], CUT],
  'a header of HTTP/1.1': [f => [f.head(200, ['connection', 'close'], true)], MALFORMED],
  'headers over the limit': [f => [f.head(200, ['x', LARGE, 'y', LARGE], true)], MALFORMED],
};

const VERSIONS = [
  ['HTTP/1.1', startRawHttp1, {}, HTTP1, says(`${OK}content-length: 4\r\n\r\nmine`)],
  ['HTTP/2', startRawHttp2, H2, HTTP2, f => [f.head(200), f.data('mine', true)]],
];
for (const [version, startRaw, cluster, cases, usual] of VERSIONS) {
  t.test(version, async t => {
    const backend = await startRaw(t);
    const callers = await startCallers(t, backend, cluster);
    for (const [title, each] of Object.entries(cases)) {
      await t.test(title, t => check(t, backend, callers, usual, each));
    }
    await t.resolves(callers.dispatcher.close(), 'none of that keeps the dispatcher from closing');
  });

  t.test(`${version}: a cluster sets the limits on headers`, async t => {
    const backend = await startRaw(t);
    const limits = { max_headers_count: 3, max_response_headers_kb: 70 };
    const fields = { ...cluster, common_http_protocol_options: limits };
    const callers = await startCallers(t, backend, fields);
    const sized = (bytes, pairs) => [['content-length', '0'], ...pairs, ['x', 'x'.repeat(bytes)]];
    const half = [['y', 'y'.repeat(35 * 1024 - 17)]];
    for (const [pairs, expected] of [
      [sized(1, many(1)), whole('')],
      [sized(1, many(2)), MALFORMED],
      [sized(35 * 1024, half), whole('')],
      [sized(35 * 1024 + 1, half), MALFORMED],
    ]) {
      const http1 = says(`${OK}${lines(pairs)}\r\n\r\n`);
      const answer = cluster === H2 ? f => [f.head(200, pairs.flat(), true)] : http1;
      await check(t, backend, callers, usual, [answer, expected]);
    }
  });
}

t.test('HTTP/1.1: a caller that pauses at the headers gets no body until it resumes', async t => {
  const backend = await startRawHttp1(t);
  const { dispatcher } = await startCallers(t, backend, {});
  for (const body of ['ok', '']) {
    backend.answer = saysAndCloses(`${OK}content-length: ${body.length}\r\n\r\n${body}`);
    const heard = [];
    const controller = await new Promise(resolve => {
      dispatcher.dispatch(
        { origin: 'http://orders', path: '/', method: 'GET' },
        {
          onRequestStart() {},
          onResponseStart: flow => resolve((flow.pause(), flow)),
          onResponseData: (_, chunk) => heard.push(String(chunk)),
          onResponseEnd: () => heard.push('end'),
          onResponseError: (_, error) => heard.push(error),
        },
      );
    });
    t.notOk(heard.includes('ok'));
    if (!body) await until(() => backend.sockets.size === 0, 'the connection to close');
    controller.resume();
    await until(() => heard.length > (body ? 1 : 0), 'the end');
    t.same(heard, body ? [body, 'end'] : ['end']);
  }
});

t.test('HTTP/2: headers are counted however their frames are padded and split', async t => {
  const backend = await startRawHttp2(t);
  const callers = await startCallers(t, backend, H2);
  const padded = value => (f, socket) => {
    const plain = f.head(200, ['x', value], true);
    // The padding's length, a priority, and an HPACK table size come before the fields.
    const before = Buffer.from([2, 0, 0, 0, 0, 9, 0x3f, 0x45]);
    const frame = Buffer.concat([plain.subarray(0, 9), before, plain.subarray(9), Buffer.alloc(2)]);
    frame.writeUIntBE(frame.length - 9, 0, 3);
    frame[4] |= 0x28;
    void drips(frame.toString('latin1'))(socket);
  };
  const usual = f => [f.head(200), f.data('mine', true)];
  await check(t, backend, callers, usual, [padded('a'), whole('', { x: 'a' })]);
  await check(t, backend, callers, usual, [padded('\n'), MALFORMED]);
});

t.test('HTTP/2: repeated headers are neither joined nor dropped', async t => {
  const backend = await startRawHttp2(t, f => [f.head(200, ['etag', 'a', 'etag', 'b'], true)]);
  const { direct } = await startCallers(t, backend, H2);
  t.same((await direct()).headers.etag, ['a', 'b']);
});

t.test('HTTP/2: a whole response is kept for a slow reader, though its server dies', async t => {
  const chunk = 'x'.repeat(16_000);
  const body = f => Array.from({ length: 20 }, (_, i) => f.data(chunk, i === 19));
  const frames = f => [f.head(200), ...body(f), f.goaway(NGHTTP2_INTERNAL_ERROR)];
  const backend = await startRawHttp2(t, frames);
  const { dispatcher } = await startCallers(t, backend, H2);
  const response = await dispatcher.request({ origin: 'http://orders', path: '/', method: 'GET' });
  await until(() => backend.sockets.size === 0, 'the connection to close');
  t.equal((await response.body.text()).length, 20 * chunk.length);
});
