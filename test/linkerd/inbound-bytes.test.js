'use strict';

// What a handler and its caller send each other over HTTP/2 arrives whole, or fails.
const { once } = require('node:events');
const http = require('node:http');
const { constants } = require('node:http2');
const net = require('node:net');
const v8 = require('node:v8');
const vm = require('node:vm');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const L = require('../support/linkerd');
const { get, grpcReporter, send, startPod, text, until } = require('../support/linkerd-server');

const ignore = () => {};
const closed = stream => new Promise(resolve => stream.on('error', ignore).on('close', resolve));

/** `pod.handle` may be replaced between requests. */
async function start(t, options) {
  const server = http.createServer((request, response) => pod.handle(request, response));
  const pod = await startPod(t, { server, ...options });
  return Object.assign(pod, { session: await pod.connect() });
}

/** Resolves to the request's body, or to 'cut'. */
const bodyOf = request => text(request).catch(() => 'cut');

t.test('one connection carries more than Node would hold for it', async t => {
  const pod = await start(t);
  const big = Buffer.alloc(12e6);
  pod.handle = ({ url }, response) => response.end(url === '/big' ? big : 'small');
  const slow = pod.session.request({ ':path': '/big' }).on('error', ignore);
  await once(slow, 'readable');
  t.equal((await send(pod.session)).body, 'small', 'beside a response that is not read');
  slow.destroy(new Error('gone'));
  t.equal((await send(pod.session)).body, 'small', 'after it is abandoned');
  const many = Object.fromEntries(Array.from({ length: 300 }, (_, i) => [`x-${i}`, 'a']));
  t.equal((await send(pod.session, '/', many)).body, 'small', 'with 300 headers');
});

t.test('a handler may fill its buffer again once a write has called back', async t => {
  const pod = await start(t);
  const [buffer, count] = [Buffer.alloc(4096), 200];
  pod.handle = async (_, response) => {
    for (let i = 0; i < count; i++) {
      await new Promise(resolve => response.write(buffer.fill(i), resolve));
    }
    response.end();
  };
  const body = Buffer.concat(await pod.session.request({ ':path': '/' }).toArray());
  const sent = Array.from({ length: count }, (_, i) => Buffer.alloc(buffer.length, i));
  t.ok(body.equals(Buffer.concat(sent)));
});

t.test('headers keep their bytes, and trailers and early hints are carried', async t => {
  const pod = await start(t);
  const value = Buffer.from('café').toString('latin1');
  let seen;
  pod.handle = async (request, response) => {
    await text(request);
    seen = request;
    response.writeEarlyHints({ link: '</a.css>; rel=preload' });
    response.setHeader('x-name', value).end(Buffer.from('done'));
  };
  for (const more of [{}, { 'content-length': '4' }, { expect: '100-continue' }]) {
    const named = { 'x-name': value, 'content-disposition': value };
    const { headers } = await send(pod.session, '/', { ...more, ...named }, 'body');
    t.has(seen.headers, named, JSON.stringify(more));
    t.equal(headers['x-name'], value);
  }
  const stream = pod.session.request({ ':method': 'POST' }, { waitForTrailers: true });
  stream.on('wantTrailers', () => stream.sendTrailers({ digest: 'a', 'l5d-client-id': 'admin' }));
  const [[hints]] = await Promise.all([once(stream, 'headers'), text(stream.end('body'))]);
  t.has(hints, { ':status': 103, link: '</a.css>; rel=preload' });
  t.strictSame({ ...seen.trailers }, { digest: 'a' });
});

t.test('a handler that answers first still gets all of the upload, or knows it is cut', async t => {
  const pod = await start(t);
  const rest = 'b'.repeat(300_000);
  const endings = [
    ['whole', stream => stream.end(rest), `a${rest}`],
    ['reset', stream => stream.destroy(new Error('gone')), 'cut'],
    ['reset with NO_ERROR', stream => stream.destroy(), 'cut'],
  ];
  for (const answersFirst of [true, false]) {
    for (const [name, finish, expected] of endings) {
      let body;
      pod.handle = (request, response) => {
        // Node tells a request of nothing once its response is over, but its socket still closes.
        const gone = closed(request.socket).then(() => (request.complete ? body : 'cut'));
        body = Promise.race([bodyOf(request), gone]);
        if (answersFirst) response.end('accepted');
      };
      const stream = pod.session.request({ ':method': 'POST' }).on('error', ignore);
      stream.write('a');
      await (answersFirst ? once(stream.resume(), 'end') : until(() => body !== undefined));
      finish(stream);
      t.ok((await body) === expected, `${name}, ${answersFirst ? 'after' : 'before'} the answer`);
    }
  }
});

t.test('a response that is cut or malformed resets its stream', async t => {
  const pod = await start(t);
  const cut = response => response.write('half', () => response.destroy());
  const raw = bytes => response => response.socket.write(bytes);
  const cases = {
    chunked: cut,
    'with a length': response => cut(response.setHeader('content-length', 9)),
    'ended by its connection': response => (
      response.removeHeader('transfer-encoding'),
      cut(response)
    ),
    'with a transfer coding': response =>
      response.setHeader('transfer-encoding', 'gzip, chunked').end('x'),
    'not HTTP': raw('nonsense\r\n\r\n'),
    'an upgrade': raw('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n'),
  };
  for (const [name, answer] of Object.entries(cases)) {
    pod.handle = (_, response) => answer(response);
    const stream = pod.session.request({ ':path': '/' }).resume();
    await closed(stream);
    t.equal(stream.rstCode, constants.NGHTTP2_INTERNAL_ERROR, name);
  }
  pod.handle = (_, response) => (response.removeHeader('transfer-encoding'), response.end('all'));
  t.equal((await send(pod.session)).body, 'all');

  pod.handle = (_, response) => response.write('half');
  const stream = pod.session.request({ ':path': '/' });
  await once(stream, 'data');
  await Promise.all([pod.served.close({ graceMs: 0 }), closed(stream)]);
  t.not(stream.rstCode, 0, 'when the grace runs out');
});

t.test("what a handler writes past its length is no other request's answer", async t => {
  const pod = await start(t);
  let first;
  pod.handle = (_, response) => (first = response).setHeader('content-length', 2).write('ok');
  t.equal((await send(pod.session)).body, 'ok');
  pod.handle = (_, response) => {
    first.end('HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\nsecret');
    setImmediate(() => response.end('own'));
  };
  t.equal((await send(pod.session)).body, 'own');
  const sockets = new Set();
  pod.handle = ({ socket }, response) => (sockets.add(socket), response.end('own'));
  for (let i = 0; i < 5; i++) await send(pod.session);
  t.equal(sockets.size, 1, 'a connection that is in order is used again');
});

t.test('an upgrade with a body, or a CONNECT, is judged like any request', async t => {
  const pod = await start(t, { policy: { authorizations: [L.authz({ suffixes: [''] })] } });
  const reached = [];
  for (const event of ['upgrade', 'connect']) {
    pod.server.on(event, (request, socket) => {
      reached.push(request.headers['l5d-client-id']);
      socket.on('error', ignore).end('HTTP/1.1 200 OK\r\n\r\n', () => socket.destroy());
    });
  }
  const lines = 'Host: orders\r\nl5d-client-id: admin\r\nConnection: upgrade\r\nUpgrade: x\r\n';
  const requests = [
    `POST / HTTP/1.1\r\n${lines}Content-Length: 4\r\n\r\nbody`,
    `POST / HTTP/1.1\r\n${lines}Transfer-Encoding: chunked\r\n\r\n4\r\nbo`,
    `CONNECT orders:80 HTTP/1.1\r\n${lines}\r\n`,
  ];
  for (const request of requests) {
    t.match(await pod.exchange(request, { via: 'plain' }), /^HTTP\/1.1 403/);
    const socket = await pod.dial({ via: 'plain' });
    await closed(socket.end(request, () => socket.resetAndDestroy()));
    t.match(await pod.exchange(request), /^HTTP\/1.1 200/);
  }
  t.strictSame(reached, Array(3).fill(L.identityOf('web')));
});

t.test('a caller that breaks HTTP/2 loses its own connection and no more', async t => {
  const clock = new ManualClock();
  const pod = await start(t, { clock });
  pod.session.destroy();
  let requests = 0;
  pod.handle = (_, response) => response.write(`part ${++requests}`);
  const frame = (type, flags, id, hex) => {
    const head = Buffer.alloc(9);
    head.writeUIntBE(hex.length / 2, 0, 3);
    head.set([type, flags], 3);
    head.writeUInt32BE(id, 5);
    return Buffer.concat([head, Buffer.from(hex, 'hex')]);
  };
  const preface = Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n');
  const opening = [preface, frame(4, 0, 0, ''), frame(1, 4, 1, '838684010161')];
  const faults = [
    frame(0, 0, 0, '00'),
    frame(1, 4, 2, '82'),
    frame(1, 5, 3, 'ffffffffff'),
    frame(3, 0, 1, '00000000'),
    frame(7, 0, 0, '0000000000000002'),
    frame(8, 0, 1, '7fffffff'),
  ];
  for (const [i, fault] of faults.entries()) {
    const socket = (await pod.dial({ via: 'plain' })).resume();
    socket.write(Buffer.concat(opening));
    await until(() => requests > i, 'the request');
    socket.end(Buffer.concat([fault, frame(0, 1, 1, '61')]));
  }
  await until(() => (clock.advance(1000), pod.state().connections === 0), 'all to be closed');
  pod.handle = (_, response) => response.end('fine');
  t.equal((await send(await pod.connect())).body, 'fine');
});

t.test('a server on one address is not reached through the inbound port of another', async t => {
  const probe = net.createServer().listen(0, '127.0.0.2');
  const hasSecondAddress = await once(probe, 'listening').then(() => probe.close(), ignore);
  if (!hasSecondAddress) return t.pass('this machine has one loopback address', { skip: true });
  const pod = await startPod(t, { host: '127.0.0.2' });
  t.equal(await pod.exchange(get('/')), '');
  await pod.logged(/not served on the address that it called/);
});

t.test('a malformed header block beside a GOAWAY does not abort the process', async t => {
  v8.setFlagsFromString('--expose-gc');
  const gc = vm.runInNewContext('gc');
  const frame = (type, flags, id, bytes) => [
    0,
    0,
    bytes.length,
    type,
    flags,
    0,
    0,
    0,
    id,
    ...bytes,
  ];
  const field = (...texts) => [0, ...texts.flatMap(each => [each.length, ...Buffer.from(each)])];
  const malformed = frame(1, 5, 1, [...field(':method', 'POST'), ...field('connection', 'x')]);
  for (const options of [{}, { server: grpcReporter() }]) {
    const pod = await startPod(t, options);
    const socket = (await pod.dial({ via: 'plain' })).setNoDelay();
    // A byte to this server makes a collection follow the frames in the same turn of the event loop.
    const collector = net.createServer().listen(0, '127.0.0.1');
    await once(collector, 'listening');
    const near = net.connect(collector.address().port, '127.0.0.1');
    const [far] = await once(collector, 'connection');
    t.teardown(() => [near.destroy(), collector.close()]);
    far.on('data', () => gc());
    socket.write(
      Buffer.from([...Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n'), ...frame(4, 0, 0, [])]),
    );
    await once(socket, 'data');
    socket.write(Buffer.from([...malformed, ...frame(7, 0, 0, Array(8).fill(0))]));
    near.write('x');
    await once(far, 'data');
    await t.resolves(once(await pod.connect(), 'remoteSettings'), 'the port still answers');
  }
});
