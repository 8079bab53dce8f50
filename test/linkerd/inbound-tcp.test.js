'use strict';

const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const tls = require('node:tls');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { connect, getPeerIdentity } = require('xds-mesh');
const { LinkerdClient, getCallerIdentity } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { createAuthority } = require('../support/certificates');
const L = require('../support/linkerd');
const S = require('../support/linkerd-server');

const { ORDERS, call, get, received, send, startPod, until } = S;
const [WEB, CART] = [L.identityOf('web'), L.identityOf('cart')];
const ANYONE = [L.authz()];
const ONLY_WEB = [L.authz({ identities: [WEB] })];

/** The application's own authority, which has nothing to do with the mesh's. */
const own = createAuthority();
const OWN_SERVER = { ...own.issue({ dns: ['orders.test'] }), ca: own.cert };

/** It speaks first, with its caller's name, and then echoes. */
function greet(socket) {
  socket.on('error', () => {}).write(`${getCallerIdentity(socket)};`);
  socket.pipe(socket);
}

const startTcp = (t, policy, more) =>
  startPod(t, { server: net.createServer(greet), policy, ...more });

/** The first bytes that come, or 'closed'. */
const hear = socket =>
  new Promise(resolve => {
    if (socket.destroyed) resolve('closed');
    socket.once('data', bytes => resolve(String(bytes))).once('close', () => resolve('closed'));
  });

/** Makes the application's own handshake, inside whatever `pod.dial` gives. */
async function dialOwnTls(pod, how, options) {
  const socket = await pod.dial(how);
  const inner = tls.connect({ socket, servername: 'orders.test', ca: own.cert, ...options });
  return inner.on('error', () => {});
}

const route = (path, fields, filters) => ({
  metadata: L.resource('HTTPRoute', 'route'),
  rules: [{ matches: [{ path: { prefix: path } }], filters }],
  ...fields,
});

t.test('a TCP server may speak first to a sidecar, and only to one that is allowed', async t => {
  const pod = await startTcp(t, null);
  await until(() => pod.client.dump().linkerd.identity.expiresAt, 'the certificate');
  t.equal(await hear(await pod.dial()), 'closed', 'no one is let in before the first policy');
  for (const protocol of ['opaque', 'tls', 'detect']) {
    await pod.setPolicy({ protocol, authorizations: ONLY_WEB });
    const socket = await pod.dial();
    t.equal(await hear(socket), `${WEB};`, protocol);
    const bulk = 'x'.repeat(1_000_000);
    t.ok((await received(socket.end(bulk))) === bulk);
    t.equal(await hear(await pod.dial({ as: 'cart' })), 'closed');
    t.equal(await pod.exchange('PING\r\n', { via: 'plain' }), '');
  }
  await pod.logged(/has no authorization for it/);
  await until(() => pod.state().connections === 0, 'every connection to close');
});

t.test('a change of policy closes only the connections that it no longer allows', async t => {
  for (const protocol of ['opaque', 'detect']) {
    const pod = await startTcp(t, { protocol, authorizations: ANYONE });
    const [web, cart] = [await pod.dial(), await pod.dial({ as: 'cart' })];
    t.same([await hear(web), await hear(cart)], [`${WEB};`, `${CART};`]);
    await pod.setPolicy({ protocol, authorizations: ONLY_WEB });
    t.equal(await received(cart), '');
    web.write('still');
    t.equal(await hear(web), 'still');
    await pod.setPolicy({ protocol: 'http1', authorizations: ANYONE });
    t.equal(await received(web), '', 'a port for HTTP takes no other bytes');
  }
});

t.test("on the server's own port, only TLS that names our identity is the mesh's", async t => {
  const secure = tls.createServer(OWN_SERVER, socket => socket.end('own TLS'));
  const server = net.createServer(socket => secure.emit('connection', socket));
  const pod = await startPod(t, { server });
  for (const protocol of ['detect', 'tls']) {
    await pod.setPolicy({ protocol, authorizations: ANYONE });
    for (const via of ['plain', 'tls', 'header'])
      t.equal(await hear(await dialOwnTls(pod, { via })), 'own TLS', `${protocol} ${via}`);
  }
  await pod.setPolicy({ protocol: 'opaque', authorizations: ANYONE });
  const socket = await dialOwnTls(
    pod,
    { via: 'plain' },
    { servername: ORDERS, checkServerIdentity() {} },
  );
  t.equal(await hear(socket), 'own TLS', 'an opaque port is not inspected');
});

t.test('a silent caller is passed on at once if the port is opaque, or else in time', async t => {
  const clock = new ManualClock();
  const pod = await startTcp(t, { protocol: 'opaque', authorizations: ANYONE }, { clock });
  t.equal(await hear(await pod.dial({ via: 'plain' })), 'undefined;');
  await pod.setPolicy({ protocol: 'tls', authorizations: ANYONE });
  t.equal(await hear(await pod.dial({ via: 'tls' })), `${WEB};`);

  await pod.setPolicy({ authorizations: ANYONE });
  const silent = [await pod.dial({ via: 'plain' }), await pod.dial({ via: 'tls' })];
  const brief = await pod.dial({ via: 'tls' });
  t.equal(await received(brief.end('Q')), `${WEB};Q`, 'one byte is enough to go on');
  clock.advance(9999);
  await received((await pod.dial()).end());
  t.same(
    silent.map(socket => socket.readableLength),
    [0, 0],
  );
  clock.advance(1);
  t.same(await Promise.all(silent.map(hear)), ['undefined;', `${WEB};`]);
  clock.advance(60_000);
  t.same(await Promise.all(silent.map(socket => received(socket.end('late')))), ['late', 'late']);
});

t.test('a caller that ends its half at once still gets the answer', async t => {
  const server = net.createServer({ allowHalfOpen: true }, socket => {
    let all = '';
    socket.on('data', bytes => (all += bytes));
    socket.on('end', () => setImmediate(() => socket.end(`got ${all}`)));
  });
  const pod = await startPod(t, { server, policy: { protocol: 'opaque', authorizations: ANYONE } });
  for (const sent of ['', 'all']) {
    const socket = await pod.dial({ header: Buffer.alloc(0) });
    socket.end(Buffer.concat([L.transportHeader({ port: pod.port }), Buffer.from(sent)]));
    t.equal(await received(socket), `got ${sent}`);
  }
});

t.test("a route's authorization lets no one in to a TCP server", async t => {
  const pod = await startTcp(t, { routes: [route('/', { authorizations: ANYONE })] });
  const asHttp = { header: { port: pod.port, protocol: 'http1' } };
  for (const how of [{}, asHttp, { via: 'tls' }, { via: 'plain' }])
    for (const sent of [get('/'), 'PING\r\n']) t.equal(await pod.exchange(sent, how), '');
});

t.test('HTTP reaches a TCP server only while the policy asks nothing of requests', async t => {
  const pod = await startTcp(t, { authorizations: ANYONE });
  const asHttp = { header: { port: pod.port, protocol: 'http1' } };
  const ask = async (sent, how) => received((await pod.dial(how)).end(sent));
  const filters = [{ requestHeaderModifier: { remove: ['x-admin'] } }];
  for (const asked of [
    { routes: [route('/public')] },
    { routes: [route('/', {}, filters)] },
    { rateLimit: { total: { requestsPerSecond: 1 } } },
  ]) {
    await pod.setPolicy({ authorizations: ANYONE });
    const open = await pod.dial(asHttp);
    t.equal(await hear(open), `${WEB};`);
    t.equal(await ask(get('/'), { via: 'plain' }), `undefined;${get('/')}`);

    await pod.setPolicy({ authorizations: ANYONE, ...asked });
    t.equal(await received(open), '');
    t.equal(await ask(get('/'), asHttp), '');
    for (const sent of [get('/'), `\r\n${get('/')}`, 'GE', 'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n'])
      for (const via of ['tls', 'plain']) t.equal(await ask(sent, { via }), '');
    t.equal(await ask('PING\r\n', { via: 'tls' }), `${WEB};PING\r\n`, 'other protocols go on');
  }
  await pod.logged(/cannot be applied to HTTP for a TCP server/);
});

t.test("a server's own TLS runs inside the mesh's, and never names the caller", async t => {
  const server = tls.createServer({ ...OWN_SERVER, requestCert: true }, socket => {
    const names = [getCallerIdentity(socket), getPeerIdentity(socket)?.principals[0]];
    socket.write(`${names} ${socket.getPeerCertificate().subjectaltname}`);
  });
  const pod = await startPod(t, { server });
  const asWeb = own.issue({ dns: [WEB] });
  const ask = async how => hear(await dialOwnTls(pod, how, asWeb));
  t.equal(await ask({ via: 'plain' }), `, DNS:${WEB}`);
  for (const via of ['header', 'tls'])
    t.equal(await ask({ via, as: 'cart' }), `${CART},${CART} DNS:${WEB}`);
  t.equal(await hear(await dialOwnTls(pod)), 'closed', 'its own checks still hold');
  t.notMatch(await pod.exchange('PING\r\n'), WEB, "the mesh's TLS does not stand in for it");

  const open = await dialOwnTls(pod, { via: 'plain' }, asWeb);
  await hear(open);
  await pod.setPolicy({ protocol: 'tls', authorizations: ONLY_WEB });
  t.equal(await received(open), '');
  t.same([await ask({ via: 'plain' }), await ask({ as: 'cart' })], ['closed', 'closed']);
  t.match(await ask(), `${WEB},`);
});

t.test("a caller in the middle of the server's own handshake is revoked, or timed out", async t => {
  const clock = new ManualClock();
  const server = tls.createServer(OWN_SERVER, greet);
  const pod = await startPod(t, { server, clock });
  const [web, cart] = [await pod.dial(), await pod.dial({ as: 'cart' })];
  await hear(await dialOwnTls(pod));
  await pod.setPolicy({ authorizations: ONLY_WEB });
  t.equal(await received(cart), '');
  clock.advance(10_000);
  t.equal(await received(web), '');
  await pod.logged(/did not finish its TLS handshake within 10 s/);
});

t.test('an HTTPS server knows its caller, and its routes hold', async t => {
  const server = https.createServer(OWN_SERVER, (request, response) =>
    response.end(`${getCallerIdentity(request)} ${request.headers['l5d-client-id']}`),
  );
  const pod = await startPod(t, { server });
  async function ask(how, path = '/') {
    const socket = await dialOwnTls(pod, how);
    socket.write(get(path, 'l5d-client-id: forged\r\n'));
    return received(socket);
  }
  for (const via of ['header', 'tls']) t.match(await ask({ via }), `\r\n${WEB} ${WEB}`);
  t.match(await ask({ via: 'plain' }), '\r\nundefined undefined');
  t.notMatch(await pod.exchange(get('/')), 'HTTP', 'it takes no plaintext');
  const routes = [route('/public', { authorizations: ANYONE })];
  await pod.setPolicy({ authorizations: ONLY_WEB, routes });
  t.match(await ask({}, '/public'), /^HTTP\/1.1 200/);
  t.match(await ask({}, '/admin'), /^HTTP\/1.1 404/);
  t.equal(await ask({ as: 'cart' }, '/public'), '');
});

t.test('servers of HTTP/2 and gRPC keep their own TLS too', async t => {
  const { cert, key } = OWN_SERVER;
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const credentials = grpc.ServerCredentials.createSsl(Buffer.from(own.cert), [pair], true);
  const bind = () =>
    new Promise(resolve => S.grpcReporter().bindAsync('127.0.0.1:0', credentials, resolve));
  const secure = http2.createSecureServer(
    { ...OWN_SERVER, requestCert: true },
    (request, response) =>
      response.end(
        JSON.stringify({ identity: getCallerIdentity(request), headers: request.headers }),
      ),
  );
  for (const [server, ask] of [
    [secure, send],
    [bind, call],
  ]) {
    const pod = await startPod(t, { server });
    for (const [how, identity] of [
      [{ as: 'cart' }, CART],
      [{ via: 'plain' }, undefined],
    ]) {
      const options = { ALPNProtocols: ['h2'], ...own.issue({ dns: [WEB] }) };
      const socket = await dialOwnTls(pod, how, options);
      const session = http2.connect('https://orders.test', { createConnection: () => socket });
      const seen = (await ask(session.on('error', () => {}))).seen();
      t.same([seen.identity, seen.headers['l5d-client-id']], [identity, identity]);
    }
    await pod.setPolicy({});
    await until(() => pod.state().connections === 0, 'the revocation');
  }
});

t.test("one client calls another's TCP server by connect", async t => {
  const pod = await startTcp(t, { protocol: 'opaque', authorizations: ONLY_WEB });
  const { linkerd, port, served } = pod;
  const path = 'orders.shop.svc.cluster.local:6379';
  const { inboundPort } = served;
  linkerd.setEndpoints(path, [L.endpoint({ port, inboundPort, identity: ORDERS, hint: 'opaque' })]);
  linkerd.outbound.set(path, L.opaquePolicy({ backends: L.backends(path) }));
  const [web, cart] = ['web', 'cart'].map(account => {
    const client = new LinkerdClient({ env: linkerd.env({ account }) });
    t.teardown(() => client.close());
    return received(
      connect(path, { client })
        .on('error', () => {})
        .end('PING'),
    );
  });
  t.same([await web, await cart], [`${WEB};PING`, '']);
});
