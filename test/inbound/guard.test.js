'use strict';

// What a guard can do with a request to a node:http server. No mesh has a filter that holds such a
// request back or reads its body, so these cases give the port a guard of their own.
const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { guardHttpServer } = require('../../dist/inbound/http-server');
const { Port } = require('../../dist/inbound/port');
const { systemClock } = require('../../dist/util/clock');
const { until } = require('../support/caller');

function report(request, response) {
  const chunks = [];
  request.on('data', chunk => chunks.push(chunk));
  request.on('end', () => {
    const { url, headers, trailers } = request;
    response.setHeader('x-early', 'a');
    response.writeHead(201, ['X-Secret', 'b', 'Set-Cookie', ['c=1', 'd=2']]);
    response.end(JSON.stringify({ url, headers, trailers, body: chunks.join('') }));
  });
}

const callers = {
  async http1(t, port, { headers, body, trailers }) {
    const method = body === undefined ? 'GET' : 'POST';
    const host = '127.0.0.1';
    const request = http.request({ host, port, path: '/a?q', method, headers, agent: false });
    request.flushHeaders();
    if (trailers) request.addTrailers(trailers);
    const [response] = await once(request.end(body), 'response');
    const { statusCode: status, rawHeaders } = response;
    return { status, headers: response.headers, rawHeaders, body: await text(response) };
  },
  async http2(t, port, { headers, body, trailers }) {
    const session = http2.connect(`http://127.0.0.1:${port}`).on('error', () => {});
    t.teardown(() => session.destroy());
    const fields = { ':path': '/a?q', ':method': body === undefined ? 'GET' : 'POST', ...headers };
    const stream = session.request(fields, { waitForTrailers: Boolean(trailers) });
    stream.on('wantTrailers', () => stream.sendTrailers(trailers));
    if (body !== undefined) stream.end(body);
    const [head] = await once(stream, 'response');
    return { status: head[':status'], headers: head, body: await text(stream) };
  },
};

for (const [version, caller] of Object.entries(callers)) {
  async function start(t, judge) {
    const seen = [];
    const server = http.createServer(report).on('request', ({ url }) => seen.push(url));
    const env = { clock: systemClock, random: Math.random, log: { warn() {} } };
    const application = guardHttpServer(server, { accept: s => port.accept(s), stopped() {} });
    const port = new Port(env, {
      accepted(connection) {
        connection.guard = judge && { judge };
        connection.inspect(protocol => application.serve(connection, protocol));
      },
    });
    const bound = await port.listen({ port: 0, host: '127.0.0.1' }, server);
    t.teardown(() => port.close(0));
    return { seen, send: (options = {}) => caller(t, bound.port, options) };
  }

  t.test(`${version}: a body that was read reaches the application whole`, async t => {
    let read;
    const { send } = await start(t, async request => void (read = await request.readBody(4)));
    for (const body of [undefined, '', 'abcd', 'x'.repeat(200_000)]) {
      const trailers = body ? { 'x-sum': '1' } : undefined;
      const whole = body ?? '';
      const seen = JSON.parse((await send({ body, trailers })).body);
      t.same([`${read.bytes}`, read.isWhole], [whole.slice(0, 4), whole.length <= 4]);
      t.ok(seen.body === whole, `${whole.length} bytes`);
      t.same(seen.trailers, trailers ?? {});
    }
  });

  t.test(`${version}: edits reach both ends, and the outcome is told`, async t => {
    const outcomes = [];
    const { send } = await start(t, request => {
      request.headers.remove('x-forged');
      request.headers.add('x-list', '2');
      request.setAuthority('inner');
      request.setTarget('/b?q');
      request.editResponse(({ status, headers }) => {
        headers.remove('x-secret');
        headers.set('x-saw', `${status} ${headers.get('x-early')}`);
      });
      request.onEnd(outcome => outcomes.push(outcome));
    });
    const { status, headers, body } = await send({ headers: { 'X-Forged': '1', 'X-List': '1' } });
    const seen = JSON.parse(body);
    t.same(
      [seen.url, seen.headers.host, seen.headers['x-list'], seen.headers['x-forged']],
      ['/b?q', 'inner', '1, 2', undefined],
    );
    t.same(
      [status, headers['x-saw'], headers['x-secret'], headers['set-cookie']],
      [201, '201 a', undefined, ['c=1', 'd=2']],
    );
    const { httpStatus, error } = await until(() => outcomes[0]);
    t.same([httpStatus, error], [201, undefined]);
  });

  t.test(`${version}: a request that is refused or cannot be judged goes no further`, async t => {
    const refusal = { httpStatus: 401, message: '', headers: [['x-why', 'token']], body: 'no' };
    const failure = { status: 503, body: /^$/ };
    for (const [judge, answer] of [
      [async () => refusal, { status: 401, headers: { 'x-why': 'token' }, body: /^no$/ }],
      [() => Promise.reject(new Error('broken')), failure],
      [request => request.missing(), failure],
      [undefined, failure],
    ]) {
      const { send, seen } = await start(t, judge);
      t.match(await send(), answer);
      t.same(seen, []);
    }
  });

  if (version === 'http1') {
    t.test('a response that is only looked at keeps the case of its names', async t => {
      const { send } = await start(t, request => request.editResponse(() => {}));
      t.ok((await send()).rawHeaders.includes('X-Secret'));
    });
  }

  t.test(`${version}: a response whose edit throws does not reach the caller`, async t => {
    const { send } = await start(t, request => request.editResponse(() => request.missing()));
    const answer = await send().catch(({ code }) => ({ status: code, body: '' }));
    t.same([answer.status, answer.body], [version === 'http1' ? 'ECONNRESET' : 503, '']);
  });
}
