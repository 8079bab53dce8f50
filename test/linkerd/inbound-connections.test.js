'use strict';

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const t = require('tap');
const { getCallerIdentity, serve } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { createAuthority } = require('../support/certificates');
const L = require('../support/linkerd');
const {
  ORDERS,
  call,
  get,
  grpcReporter,
  received,
  reporter,
  send,
  startPod,
  text,
  until,
} = require('../support/linkerd-server');

const WEB = L.identityOf('web');
const WAYS = [
  [{ via: 'header' }, WEB],
  [{ via: 'tls' }, WEB],
  [{ via: 'tls', as: null }, undefined],
  [{ via: 'plain' }, undefined],
];

t.test("an HTTP handler sees the certificate's identity, and never a forged one", async t => {
  const pod = await startPod(t);
  for (const [how, identity] of WAYS) {
    const one = await pod.exchange(
      get('/', 'L5D-Client-ID: forged\r\nl5d-client-id: forged\r\n'),
      how,
    );
    const two = await send(await pod.connect(how), '/', { 'l5d-client-id': 'forged' });
    for (const seen of [JSON.parse(one.split('\r\n\r\n')[1]), two.seen()]) {
      t.equal(seen.identity, identity, JSON.stringify(how));
      t.equal(seen.headers['l5d-client-id'], identity);
      t.same(seen.headersDistinct['l5d-client-id'], identity && [identity]);
      t.notMatch(JSON.stringify(seen), 'forged');
    }
  }
});

t.test("a gRPC handler sees the certificate's identity, and never a forged one", async t => {
  const pod = await startPod(t, { server: grpcReporter() });
  for (const [how, identity] of WAYS) {
    const seen = (await call(await pod.connect(how), 'Get', { 'l5d-client-id': 'forged' })).seen();
    t.equal(seen.identity, identity, JSON.stringify(how));
    t.equal(seen.headers['l5d-client-id'], identity);
  }
});

t.test(
  'HTTP/1 that a sidecar carried as HTTP/2 arrives whole, and its version is echoed',
  async t => {
    const pod = await startPod(t);
    const session = await pod.connect();
    const body = 'x'.repeat(1_000_000);
    const headers = { 'l5d-orig-proto': 'HTTP/1.0; absolute-form', cookie: ['a=1', 'b=2'] };
    const answers = await Promise.all([1, 2, 3].map(() => send(session, '/a?b', headers, body)));
    for (const answer of answers) {
      t.equal(answer.headers['l5d-orig-proto'], 'HTTP/1.0');
      const seen = answer.seen();
      t.ok(seen.body === body);
      t.match(seen, { url: '/a?b', headers: { host: 'orders', cookie: 'a=1; b=2' } });
      t.notOk('l5d-orig-proto' in seen.headers);
    }
    const empty = session.request({ ':method': 'POST' }, { endStream: true });
    t.equal(JSON.parse(await text(empty)).headers['content-length'], '0');
    t.match(await send(session, '/', { ':method': 'HEAD' }), { status: 200, body: /^$/ });
  },
);

t.test(
  'a request that comes in one piece with its header, or a byte at a time, is read',
  async t => {
    const pod = await startPod(t);
    const body = 'x'.repeat(300_000);
    const post = get('/', `Content-Length: ${body.length}\r\n`).replace('GET', 'POST') + body;
    const header = Buffer.concat([L.transportHeader({ port: pod.port }), Buffer.from(post)]);
    t.ok((await received(await pod.dial({ header }))).includes(body));
    const socket = await pod.dial({ via: 'tls' });
    const answer = received(socket);
    for (const byte of get('/').replace('GET', 'PUT'))
      await new Promise(done => socket.write(byte, done));
    t.match(await answer, /^HTTP\/1.1 200/);
  },
);

t.test('a node:http2 server is guarded too', async t => {
  const handler = (request, response) => response.end(getCallerIdentity(request));
  const pod = await startPod(t, { server: http2.createServer(handler) });
  const session = await pod.connect();
  t.equal((await send(session)).body, WEB);
  await pod.setPolicy({ authorizations: [] });
  t.equal((await send(session)).status, 403);
});

t.test('Express and Fastify serve both versions of HTTP', async t => {
  const express = require('express')();
  express.get('/', (request, response) =>
    response.json({ id: getCallerIdentity(request), ip: request.ip }),
  );
  const fastify = require('fastify')();
  fastify.get('/', async request => ({ id: getCallerIdentity(request), ip: request.ip }));
  await fastify.ready();
  const expected = JSON.stringify({ id: WEB, ip: '127.0.0.1' });
  for (const server of [http.createServer(express), fastify.server]) {
    const pod = await startPod(t, { server });
    t.equal((await send(await pod.connect())).body, expected);
    t.match(await pod.exchange(get('/')), expected);
  }
});

t.test('a request or a response that is cut short over HTTP/2 never passes for whole', async t => {
  const server = http.createServer();
  const pod = await startPod(t, { server });
  const session = await pod.connect();
  const upload = session.request({ ':method': 'POST' }).on('error', () => {});
  upload.write('half');
  const [request] = await once(server, 'request');
  upload.destroy();
  await t.rejects(text(request), { code: 'ECONNRESET' });

  server.once('request', (_, response) => response.write('half', () => response.destroy()));
  await t.rejects(send(session));
  server.once('request', (_, response) => {
    response.write('all');
    response.addTrailers({ sum: '1' });
    response.end();
  });
  t.match(await send(session), { body: 'all', trailers: { sum: '1' } });
  server.once('request', (_, response) => response.writeHead(413).end('early'));
  t.match(await send(session, '/', {}, 'x'.repeat(1_000_000)), { status: 413, body: 'early' });
});

t.test('callers that hang up in the middle of a request leave no connection behind', async t => {
  const server = reporter();
  const pod = await startPod(t, { server });
  for (const [how] of WAYS) {
    const [one, two] = [await pod.dial(how), await pod.dial(how)];
    one.resume().write('POST / HTTP/1.1\r\nHost: orders\r\nContent-Length: 9\r\n\r\nhalf');
    await once(server, 'request');
    const session = http2.connect('http://orders', { createConnection: () => two });
    const stream = session.on('error', () => {}).request({ ':method': 'POST' });
    stream.on('error', () => {}).write('half');
    await once(server, 'request');
    t.equal(pod.state().connections, 2);
    for (const socket of [one, two]) socket.end();
    await until(() => pod.state().connections === 0, 'both to close');
  }
});

t.test('an upgrade is authorized, and closed when it no longer is', async t => {
  const server = http.createServer().on('upgrade', (request, socket) => {
    socket.write(`HTTP/1.1 101 Switching Protocols\r\n\r\n${getCallerIdentity(request)}`);
    socket.pipe(socket);
  });
  const pod = await startPod(t, {
    server,
    policy: { authorizations: [L.authz({ identities: [WEB] })] },
  });
  const upgrade = 'GET / HTTP/1.1\r\nHost: orders\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n';
  t.match(await pod.exchange(upgrade, { as: 'cart' }), /^HTTP\/1.1 403/);
  const socket = await pod.dial();
  socket.write(upgrade);
  t.match(String(await once(socket, 'data')), WEB);
  socket.write('ping');
  t.equal(String(await once(socket, 'data')), 'ping');
  await pod.setPolicy({});
  t.equal(await received(socket), '');
});

t.test('a bad connection to the inbound port is closed alone, and the log says why', async t => {
  const pod = await startPod(t);
  const good = await pod.connect();
  const huge = Buffer.from('transport.l5d.io/v1\r\n\r\n\x7f\0\0\0', 'latin1');
  const cases = [
    [{ as: null }, /sent no certificate/],
    [createAuthority().issue({ dns: [WEB] }), /certificate is not trusted/],
    [
      pod.linkerd.credentials(WEB, { notBefore: 0, notAfter: Date.now() - 5000 }),
      /caller's certificate has expired/,
    ],
    [{ header: null }, /did not offer the protocol/],
    [{ header: Buffer.from('nonsense') }, /does not begin with a transport header/],
    [{ header: huge }, /above the limit/],
    [
      { header: { port: pod.linkerd.ports.policy.address.split(':')[1] * 1 } },
      /which is not served/,
    ],
    [{ header: { port: pod.port, name: 'other.example' } }, /not a gateway/],
  ];
  for (const [how, reason] of cases) {
    t.equal(await pod.exchange(get('/'), how), '', String(reason));
    await pod.logged(reason);
  }
  const stranger = { via: 'tls', ...createAuthority().issue({ dns: [WEB] }) };
  t.equal(await pod.exchange(get('/'), stranger), '', 'an optional certificate must still be good');
  t.equal((await send(good)).status, 200);
});

t.test('a connection that stalls before its first request is closed after ten seconds', async t => {
  const clock = new ManualClock();
  const pod = await startPod(t, { clock });
  const good = await pod.connect();
  const stalled = [
    await pod.dial({ via: 'plain' }),
    await pod.dial({ via: 'plain' }),
    await pod.dial({ via: 'tls' }),
    await pod.dial({ header: Buffer.from('transport') }),
    await pod.dial(),
  ];
  stalled[1].write('\x16\x03');
  await send(good);
  const closed = Promise.all(stalled.map(received));
  clock.advance(10_000);
  t.same(await closed, ['', '', '', '', '']);
  await pod.logged(/did not finish its TLS handshake within 10 s/);
  t.equal((await send(good)).status, 200);
});

t.test('a renewed certificate is served, and an expired one fails closed and says so', async t => {
  const clock = new ManualClock();
  const pod = await startPod(t, { clock, before: ({ issuer }) => (issuer.lifetimeMs = 100_000) });
  const expiry = () => pod.client.dump().linkerd.identity.expiresAt;
  const served = async () => {
    const to = {
      host: '127.0.0.1',
      port: pod.port,
      servername: ORDERS,
      ca: pod.linkerd.trustAnchors,
    };
    const socket = require('node:tls').connect(to);
    await once(socket, 'secureConnect');
    const end = new Date(socket.getPeerCertificate().valid_to).toJSON();
    socket.destroy();
    return end;
  };
  const first = await served();
  pod.linkerd.issuer.lifetimeMs = 200_000;
  clock.advance(71_000);
  await until(() => expiry() !== first, 'renewal');
  t.equal(await served(), expiry());

  pod.linkerd.issuer.failure = { code: 14, details: 'down' };
  clock.advance(201_000);
  await t.rejects(pod.dial());
  await pod.logged(/closed .*our certificate .* expired/);
});

t.test('servers share the inbound port, which closes with the last of them', async t => {
  const pod = await startPod(t);
  const server = grpcReporter();
  const second = await serve(pod.client, server, { port: 0, host: '127.0.0.1' });
  t.equal(second.inboundPort, pod.served.inboundPort);
  pod.linkerd.inbound.set(second.port, L.server());
  await second.ready();
  t.equal((await call(await pod.connect({ header: { port: second.port } }))).code, 0);
  await new Promise(resolve => server.tryShutdown(resolve));
  await until(() => pod.linkerd.inbound.openCount(second.port) === 0, 'the watch to end');
  t.equal((await send(await pod.connect())).status, 200);
  await new Promise(resolve => pod.server.close(resolve));
  await t.rejects(once(net.connect(second.inboundPort, '127.0.0.1'), 'connect'), {
    code: 'ECONNREFUSED',
  });
});

t.test('closing lets the requests in flight finish', async t => {
  const server = http.createServer();
  const pod = await startPod(t, { server });
  const responses = [];
  server.on('request', (_, response) => responses.push(response));
  const answers = [
    send(await pod.connect()).then(({ body }) => body),
    pod.exchange('GET / HTTP/1.1\r\nHost: orders\r\n\r\n'),
  ];
  await until(() => responses.length === 2, 'both requests');
  const closed = pod.served.close();
  for (const response of responses) response.end('done');
  t.match(await Promise.all(answers), [/done$/, /done$/]);
  await closed;
});

t.test('serve refuses what it cannot protect, and can be tried again on a free port', async t => {
  const pod = await startPod(t);
  const at = port => ({ port, host: '127.0.0.1' });
  await t.rejects(
    serve(pod.client, () => {}, at(0)),
    /must be a Server/,
  );
  await t.rejects(serve(pod.client, pod.server, at(0)), /is listening/);
  await t.rejects(serve(pod.client, reporter(), { ...at(0), allowLoopback: 'false' }), /boolean/);
  const server = reporter();
  await t.rejects(serve(pod.client, server, at(pod.port)), { code: 'EADDRINUSE' });
  const { port, ready } = await serve(pod.client, server, at(0));
  pod.linkerd.inbound.set(port, L.server());
  await ready();
  t.equal((await send(await pod.connect({ header: { port } }))).seen().identity, WEB);
});

t.test('a URI in a certificate cannot pass for a DNS identity, or the reverse', async t => {
  const SPIFFE = 'spiffe://shop/web';
  const policy = { authorizations: [L.authz({ identities: [WEB, SPIFFE], suffixes: [''] })] };
  const pod = await startPod(t, { policy });
  const statusWith = async names =>
    (await send(await pod.connect({ as: null, ...pod.linkerd.authority.issue(names) }))).status;
  t.equal(await statusWith({ dns: [WEB] }), 200);
  t.equal(await statusWith({ uri: [SPIFFE] }), 200);
  t.equal(await statusWith({ uri: [WEB] }), 403);
  t.equal(await statusWith({ dns: [SPIFFE] }), 403);
});

t.test('idle connections are probed, so that a pod that vanishes leaves none behind', async t => {
  const pod = await startPod(t);
  const probed = new Set();
  const { setKeepAlive } = net.Socket.prototype;
  t.teardown(() => void (net.Socket.prototype.setKeepAlive = setKeepAlive));
  net.Socket.prototype.setKeepAlive = function (isOn, delayMs) {
    if (isOn && delayMs === 10_000) probed.add(this.localPort);
    return setKeepAlive.call(this, isOn, delayMs);
  };
  for (const [how] of WAYS) {
    probed.clear();
    await send(await pod.connect(how));
    t.same([...probed], [how.via === 'header' ? pod.served.inboundPort : pod.port]);
  }
});
