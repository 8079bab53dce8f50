'use strict';

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const { buffer } = require('node:stream/consumers');
const tls = require('node:tls');
const t = require('tap');
const { cluster, endpoints } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { deny, edge, listen, startGateway } = require('../support/gateway');
const { scratch } = require('../support/scratch');

const utf8 = text => Buffer.from(text).toString('latin1');
const lines = (...parts) => parts.join('\r\n');
const get = (version = '1.1', method = 'GET') => `${method} / HTTP/${version}\r\nhost: a\r\n\r\n`;
const CHUNKED = 'transfer-encoding: chunked';
const OK = 'HTTP/1.1 200 OK';
const NEXT = 'GET /next HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n';

/** What a socket is sent until it closes, without the headers that the gateway adds. */
const heard = async socket =>
  (await buffer(socket))
    .toString('latin1')
    .replace(/^(server|date|connection|keep-alive|x-envoy-[\w-]+): .*\r\n/gim, '')
    .replace(/^transfer-encoding/gim, 'transfer-encoding');

/**
 * A gateway whose backend writes `script.bytes` as they are, and closes if `script.closes`. It
 * answers `/next` with 201.
 */
async function startScripted(t, settings, options) {
  const gateway = await startGateway(t, settings, options);
  const script = {};
  gateway.backend.handler = ({ url, socket }, res) => {
    script.socket = socket;
    if (url === '/next') return res.writeHead(201, { 'content-length': 0 }).end();
    socket.write(script.bytes, 'latin1');
    if (script.closes ?? true) socket.end();
  };
  return { ...gateway, script };
}

t.test('every legal response passes, and leaves the connection fit for the next', async t => {
  const withMiddleware = handler =>
    http.createServer((req, res) => handler(req, res.setHeader('server', 'app')));
  const file = `content-disposition: attachment; filename="${utf8('报告 é')}\xe9"`;
  const large = `x-large: ${'x'.repeat(50_000)}`;
  const cases = {
    '304 with a length': ['HTTP/1.1 304 Not Modified', 'content-length: 9', ''],
    'HEAD with a length': { method: 'HEAD', sent: [OK, 'content-length: 9', ''] },
    'HEAD with none': { method: 'HEAD', sent: [OK, CHUNKED, ''], seen: [OK, ''] },
    '204 with a length': {
      sent: ['HTTP/1.1 204 No Content', 'content-length: 0', ''],
      seen: ['HTTP/1.1 204 No Content', ''],
    },
    'a status of its own': [`HTTP/1.1 599 Tr${utf8('è')}s mal`, 'content-length: 0', ''],
    'high bytes after a length': {
      sent: [OK, 'content-length: 4', file, '', 'ok'],
      seen: [OK, file, 'content-length: 4', '', 'ok'],
    },
    'high bytes and trailers': [OK, file, CHUNKED, '', '2', 'ok', '0', 'x-sum: \xff', ''],
    'repeated headers': [
      OK,
      'x-a: 1',
      'x-a: 2',
      'set-cookie: a',
      'set-cookie: b',
      CHUNKED,
      '',
      '0',
      '',
    ],
    'large headers': [OK, large, 'content-length: 0', ''],
    'interim responses': [
      ...['HTTP/1.1 102 Processing', ''],
      ...['HTTP/1.1 103 Early Hints', 'link: </a>; rel=preload, </\xe9>', 'link: </b>', ''],
      ...[OK, 'content-length: 0', ''],
    ],
    'a body that ends with its connection': {
      sent: ['HTTP/1.0 200 OK', '', 'ok'],
      seen: [OK, CHUNKED, '', '4', 'ok', '', '0', ''],
    },
  };
  for (const options of [{}, { serve: withMiddleware }]) {
    const { connect, script } = await startScripted(t, {}, options);
    for (const [title, each] of Object.entries(cases)) {
      const { method, sent = each, seen = sent } = each;
      script.bytes = lines(sent[0], ...sent.slice(1), '');
      // The backend says that it will close, so that the next request does not race with that.
      const last = script.bytes.lastIndexOf('HTTP/1.');
      script.bytes =
        script.bytes.slice(0, last) +
        script.bytes.slice(last).replace('\r\n', '\r\nconnection: close\r\n');
      const next = ['HTTP/1.1 201 Created', 'x-backend: backend', 'content-length: 0', '', ''];
      t.equal(await heard(connect(get('1.1', method) + NEXT)), lines(...seen, ...next), title);
    }
  }
});

t.test('headers are passed on before a body that is slow to come, with their bytes', async t => {
  const { port, script } = await startScripted(t);
  for (const framing of [CHUNKED, 'content-length: 2']) {
    Object.assign(script, { bytes: lines(OK, framing, 'x-a: \xe9', '', ''), closes: false });
    const [response] = await once(http.get({ host: '127.0.0.1', port }), 'response');
    t.equal(response.headers['x-a'], '\xe9');
    response.destroy();
  }
});

t.test("a request's header bytes reach the backend, in either version of HTTP", async t => {
  const { connect, backend, controlPlane } = await startGateway(t);
  const value = `${utf8('报告')}\xe9`;
  const ask = () =>
    heard(connect(Buffer.from(NEXT.replace('\r\n', `\r\nx-name: ${value}\r\n`), 'latin1')));
  await ask();
  t.equal(backend.requests[0].headers['x-name'], value);

  const server = http2.createServer().on('stream', (stream, headers) => {
    const head = { 'content-length': 2, trailer: 'x-sum', 'x-name': headers['x-name'] };
    stream.respond(head, { waitForTrailers: true });
    stream.on('wantTrailers', () => stream.sendTrailers({ 'x-sum': '7' })).end('ok');
  });
  const address = `127.0.0.1:${await listen(t, server)}`;
  await controlPlane.push(
    cluster('edge', { http2_protocol_options: {} }),
    endpoints('edge', [address]),
  );
  const answer = await until(async () => (await ask()).match(/.*x-sum.*/s)?.[0]);
  t.match(answer, `x-name: ${value}\r\n`);
  t.match(answer, /\r\nok\r\n0\r\nx-sum: 7\r\n\r\n$/, 'trailers pass though there was a length');
});

t.test('a response that is malformed from the start is a 502', async t => {
  const { statusOf, script } = await startScripted(t);
  for (const bytes of [
    lines('HTTP/1.1 2000 OK', '', ''),
    lines(OK, 'content-length: 1', 'content-length: 2', '', 'ab'),
    lines(OK, 'x a: 1', '', ''),
    lines(OK, CHUNKED, '', 'zz', 'ok', ''),
  ]) {
    script.bytes = bytes;
    t.equal(await statusOf('/'), 502, JSON.stringify(bytes));
  }
});

t.test('a caller that speaks HTTP/1.0 gets a whole response, or a reset', async t => {
  const authority = createAuthority();
  const own = authority.issue({ ip: ['127.0.0.1'] });
  for (const [serve, dial] of [
    [http.createServer, net.connect],
    [handler => https.createServer(own, handler), tls.connect],
  ]) {
    const { port, script } = await startScripted(t, {}, { serve });
    const hints = ['HTTP/1.1 103 Early Hints', 'link: </a>', ''];
    const begin = async () => {
      const bytes = lines(...hints, OK, 'connection: close', CHUNKED, '', '2', 'ok', '');
      Object.assign(script, { bytes, closes: false });
      const caller = dial({ host: '127.0.0.1', port, ca: authority.cert });
      caller.write(get('1.0'));
      let text = '';
      caller.on('data', chunk => (text += chunk));
      await until(() => text.endsWith('\r\n\r\nok'));
      t.match(text, /^HTTP\/1.1 200/, 'it is sent no interim response');
      return caller;
    };
    const whole = await begin();
    script.socket.end('0\r\n\r\n');
    await t.resolves(once(whole, 'end'));

    const cut = await begin();
    script.socket.end();
    await t.rejects(once(cut, 'end'), { code: 'ECONNRESET' });

    const halfClosed = await begin();
    await t.rejects(once(halfClosed.end(), 'end'), { code: 'ECONNRESET' });
  }
});

t.test('on a Unix socket, which has no reset, such a caller is given a length', async t => {
  const { handler, script, errors } = await startScripted(t);
  const path = scratch(t)('socket');
  const server = http.createServer(handler).listen(path);
  t.teardown(() => server.close());
  await once(server, 'listening');
  const ask = (...body) => {
    script.bytes = lines(OK, 'connection: close', CHUNKED, '', ...body);
    const caller = net.connect(path);
    caller.write(get('1.0'));
    return heard(caller);
  };
  t.equal(await ask('2', 'ok', '0', '', ''), lines(OK, 'content-length: 2', '', 'ok'));
  t.match(await ask('2', 'ok', ''), /^HTTP\/1.1 50[23]/);
  t.match(await ask('1000001', 'x'.repeat(0x1000001), '0', '', ''), /^HTTP\/1.1 502/);
  t.match(errors.at(-1).message, /limit for HTTP\/1.0/);
});

t.test('`header_key_format` gives the names of headers capitals', async t => {
  const http_protocol_options = { header_key_format: { proper_case_words: {} } };
  const { raw } = await startGateway(t, { http_protocol_options });
  t.match(await raw(NEXT), /\r\nX-Backend: backend\r\nContent-Type: /);
});

t.test('`local_reply_config` rewrites the answers that no backend gave', async t => {
  const local_reply_config = {
    body_format: {
      text_format: '<p>%LOCAL_REPLY_BODY% (%RESPONSE_CODE%) %REQ(x-a)%</p>',
      content_type: 'text/html',
    },
    mappers: [
      {
        filter: { response_flag_filter: { flags: ['NoHealthyUpstream'] } },
        status_code: 429,
        body: { inline_string: 'try "later"' },
        headers_to_add: [{ header: { key: 'retry-after', value: '5' } }],
        body_format_override: {
          json_format: { status: '%RESPONSE_CODE%', why: ['%LOCAL_REPLY_BODY%', 'for %REQ(x-a)%'] },
        },
      },
      {
        filter: { status_code_filter: { comparison: { value: { default_value: 403 } } } },
        status_code: 404,
        body: { inline_string: 'nothing' },
      },
    ],
  };
  const filters = [deny({ permission: { url_path: { path: { exact: '/admin' } } } })];
  const { send, controlPlane, errors } = await startGateway(t, { local_reply_config, filters });
  const headers = { 'x-a': '<"b">' };
  t.equal((await send('/', { headers })).seen.url, '/');
  t.has(await send('/admin', { headers }), {
    status: 404,
    body: '<p>nothing (404) &#60;&#34;b&#34;&#62;</p>',
    headers: { 'content-type': 'text/html' },
  });
  t.has(await send('//'), { status: 400, body: '<p> (400) -</p>' });

  await controlPlane.push(endpoints('edge', []));
  t.has(await send('/', { headers }), {
    status: 429,
    headers: { 'retry-after': '5' },
    seen: { status: 429, why: ['try "later"', 'for <"b">'] },
  });

  await controlPlane.push(
    edge({ local_reply_config: { body_format: { text_format: '%DURATION%' } } }),
  );
  t.equal((await send('/')).status, 503);
  t.match(errors.at(-1).message, 'local_reply_config.body_format has the operator "%DURATION"');
});
