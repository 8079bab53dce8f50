'use strict';

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const { setImmediate: turn } = require('node:timers/promises');
const tls = require('node:tls');
const t = require('tap');
const { WebSocket, WebSocketServer } = require('ws');
const { getJwtClaims, getPeerIdentity, registerFilter, serve, XdsServer } = require('xds-mesh');
const { ca } = require('../security/support');
const { until } = require('../support/caller');
const S = require('../support/sidecar');
const { allOf, bearer, createIssuer, jwtFilter } = require('../support/tokens');
const { hook, startApp, testEachWay } = require('./support');

const WEB = 'spiffe://shop/web';
const WEBSOCKETS = { upgrade_configs: [{ upgrade_type: 'websocket' }] };
const mutual = { transport_socket: S.downstreamTls() };
const asWeb = options => ({ tls: S.callerTls('web', options) });
const raw = (path, lines = '') => `GET ${path} HTTP/1.1\r\nHost: app\r\n${lines}\r\n`;
const onResponses = (key, value) =>
  S.named('edits', 'filters.http.header_mutation.v3.HeaderMutation', {
    mutations: {
      response_mutations: [{ append: { header: { key, value } } }, { remove: 'x-own' }],
    },
  });

async function report(request, response) {
  const body = await text(request);
  const { headers, trailers, rawTrailers } = request;
  response.end(JSON.stringify({ body, headers, trailers, rawTrailers }));
}

testEachWay(t, 'bodies stream both ways, and each has its trailers', async (t, start) => {
  const app = await start({
    handler(request, response) {
      response.writeHead(200, { trailer: 'x-echo' });
      request.on('data', chunk => response.write(chunk));
      request.on('end', () => {
        response.addTrailers({ 'x-echo': request.trailers['x-sum'] });
        response.end();
      });
    },
  });
  const { request, end } = (await app.connect()).begin('/', {}, 'POST');
  request.write('one');
  await once(request, 'response');
  t.match(await end('two', { 'x-sum': '6' }), { body: 'onetwo', trailers: { 'x-echo': '6' } });
});

testEachWay(t, "a caller's trailers cannot stand in for the mesh's headers", async (t, start) => {
  for (const isHeld of [false, true]) {
    const edit = ({ headers }) => {
      headers.set('x-user', 'ann');
      headers.delete('x-role');
    };
    const filter = isHeld
      ? async request => edit(await request.body(99).then(() => request))
      : edit;
    const app = await start({ handler: report, filters: [hook(filter)] });
    const names = ['x-user', 'X-Role', 'x_role', 'x-forwarded-client-cert', 'x-envoy-internal'];
    const trailers = Object.fromEntries([...names, 'x-sum'].map(name => [name, 'forged']));
    const { body } = await (await app.connect()).begin('/', {}, 'POST').end('a', trailers);
    const seen = JSON.parse(body);
    t.same([seen.trailers, seen.rawTrailers], [{ 'x-sum': 'forged' }, ['x-sum', 'forged']]);
  }
});

testEachWay(t, 'a caller that waits to send its body is asked for it once', async (t, start) => {
  for (const filters of [[], [hook(async request => void (await request.body(2)))]]) {
    const app = await start({ handler: report, filters });
    app.server.on('checkContinue', (request, response) => {
      response.writeContinue();
      app.server.emit('request', request, response);
    });
    const { request, end } = (await app.connect()).begin('/', { expect: '100-continue' }, 'POST');
    let asked = 0;
    await once(
      request.on('continue', () => asked++),
      'continue',
    );
    t.equal(JSON.parse((await end('whole')).body).body, 'whole');
    t.equal(asked, 1);
  }
});

testEachWay(t, 'a refusal has the form that its caller speaks', async (t, start) => {
  const app = await start({
    handler: () => t.fail('the application was reached'),
    filters: [hook(() => ({ status: 403, body: 'no way, 100%' }))],
  });
  const { begin, get } = await app.connect();
  const headers = { 'content-type': 'text/plain', 'content-length': '12' };
  t.has(await get(), { status: 403, headers, body: 'no way, 100%' });
  t.has(await begin('/', {}, 'HEAD').end(), { status: 403, headers, body: '' });
  const call = type => begin('/', { 'content-type': type }, 'POST').end();
  t.has(await call('application/grpc+proto'), {
    status: 200,
    headers: { 'grpc-status': '7', 'grpc-message': 'no way, 100%25' },
    body: '',
  });
  t.has(await call('application/grpc-web'), { status: 403 });
});

testEachWay(t, 'a body that only a filter read does not block its connection', async (t, start) => {
  const app = await start({
    handler: (_, response) => response.end('ignored'),
    filters: [
      hook(async request => {
        await request.body(4);
        return request.path === '/refused' ? { status: 403 } : undefined;
      }),
    ],
  });
  const { begin, get } = await app.connect();
  const upload = path => begin(path, {}, 'POST').end(Buffer.alloc(2 ** 20));
  t.has(
    [await upload('/refused'), await upload('/'), await get()],
    [{ status: 403 }, { body: 'ignored' }, { body: 'ignored' }],
  );
});

testEachWay(t, 'a handler learns who is calling, and with what token', async (t, start) => {
  const [shop, bank] = [createIssuer('shop'), createIssuer('bank')];
  const providers = { shop: shop.provider(), bank: bank.provider({ from_params: ['token'] }) };
  const app = await start({
    chain: mutual,
    filters: [jwtFilter(providers, { requires: allOf('shop', 'bank') })],
    handler(request, response) {
      const issuers = [undefined, 'bank', 'constructor'].map(
        name => getJwtClaims(request, name)?.iss ?? null,
      );
      const { authorization = null } = request.headers;
      response.end(JSON.stringify([getPeerIdentity(request), issuers, authorization]));
    },
  });
  const { get } = await app.connect(asWeb());
  t.same(JSON.parse((await get(`/?token=${bank.sign()}`, bearer(shop.sign()))).body), [
    { principals: [WEB], spiffeId: WEB },
    ['shop', 'bank', null],
    null,
  ]);
});

testEachWay(t, 'a caller in plaintext has no identity and no claims', async (t, start) => {
  const handler = (request, response) =>
    response.end(`${getPeerIdentity(request)} ${getJwtClaims(request)}`);
  const app = await start({ handler });
  t.equal((await (await app.connect()).get()).body, 'undefined undefined');
});

t.test("every view of a request's headers has the mesh's edits", async t => {
  const edit = ({ headers }) => {
    headers.delete('x-gone');
    headers.append('x-list', '2');
  };
  const app = await startApp(t, {
    filters: [hook(edit)],
    handler: ({ headers, headersDistinct, rawHeaders }, response) =>
      response.end(JSON.stringify({ headers, headersDistinct, rawHeaders })),
  });
  const { body } = await (await app.connect()).get('/', { 'X-Gone': '1', 'X-List': '1' });
  const seen = JSON.parse(body);
  t.notMatch(body, /x-gone/i);
  t.same([seen.headers['x-list'], seen.headersDistinct['x-list']], ['1, 2', ['1', '2']]);
  t.same(seen.headersDistinct['x-chain'], ['first']);
  t.ok(seen.rawHeaders.includes('x-chain'));
});

t.test('pipelined requests keep their order and their bodies while one is held', async t => {
  let release;
  const seen = [];
  const hold = ({ path }) => (path === '/0' ? new Promise(done => (release = done)) : undefined);
  const app = await startApp(t, {
    filters: [hook(hold)],
    handler(request, response) {
      seen.push(request.url);
      request.pipe(response);
    },
  });
  const { socket } = await app.open();
  const paths = Array.from({ length: 100 }, (_, i) => `/${i}`);
  const post = path => `POST ${path} HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\n`;
  for (const path of paths) socket.write(post(path) + `<${path.padEnd(3)}>`);
  socket.write(raw('/last', 'Connection: close\r\n'));
  await until(() => release);
  t.equal((await app.get()).status, 200);
  t.same(seen.splice(0), ['/']);
  release();
  const bodies = [...(await text(socket)).matchAll(/<(\/\d+) ?>/g)].map(([, path]) => path);
  t.same([bodies, seen], [paths, [...paths, '/last']]);
});

t.test('an empty body that a filter waited for still ends for a late listener', async t => {
  const app = await startApp(t, {
    filters: [hook(async request => void (await request.body(4)))],
    handler: (request, response) =>
      setImmediate(() => request.on('end', () => response.end('ended')).resume()),
  });
  t.equal((await (await app.connect()).begin('/', {}, 'POST').end()).body, 'ended');
});

t.test('a refused request reaches the application by no event', async t => {
  const app = await startApp(t, { ...WEBSOCKETS, filters: [hook(async () => ({ status: 401 }))] });
  for (const event of ['request', 'checkContinue', 'checkExpectation', 'upgrade', 'connect']) {
    app.server.prependListener(event, () => t.fail(event));
  }
  for (const [request, status] of [
    [raw('/', 'Expect: 100-continue\r\n'), 401],
    [raw('/', 'Expect: more\r\n'), 401],
    [raw('/', 'Connection: Upgrade\r\nUpgrade: websocket\r\n'), 401],
    [raw('/', 'Connection: Upgrade\r\nUpgrade: other\r\n'), 403],
    ['CONNECT app:80 HTTP/1.1\r\nHost: app:80\r\n\r\n', 404],
  ]) {
    t.match(await (await app.open()).say(request), new RegExp(`^HTTP/1.1 ${status} `));
  }
});

t.test("node:http2's own API hears only of streams that have passed", async t => {
  const server = http2.createServer();
  const heard = [];
  server.on('session', session => session.on('stream', (_, fields) => heard.push(fields[':path'])));
  server.on('stream', (stream, fields) => {
    const headers = {
      'X-Own': '1',
      'x-saw': `${fields['x-chain']} ${getPeerIdentity(stream).spiffeId}`,
    };
    if (fields[':path'] === '/file') return stream.respondWithFile(__filename, headers);
    stream.respond(headers, { endStream: true });
  });
  const filters = [
    onResponses('x-mesh', 'yes'),
    hook(async ({ path }) => (path === '/secret' ? { status: 403 } : undefined)),
  ];
  const app = await startApp(t, { server, version: 'HTTP/2', chain: mutual, filters });
  const { get } = await app.connect(asWeb());
  t.equal((await get('/secret')).status, 403);
  for (const path of ['/', '/file']) {
    const { headers } = await get(path);
    t.same(
      [headers['x-saw'], headers['x-mesh'], headers['x-own']],
      [`first ${WEB}`, 'yes', undefined],
    );
  }
  t.same(heard, ['/', '/file']);
  t.equal((await app.get(asWeb())).status, 'closed', 'it has no `allowHTTP1`');
  t.match(app.warnings.join(), 'allowHTTP1');
});

async function startWebSockets(t, options) {
  const judged = [];
  const watch = ({ method, path }) => void judged.push(`${method} ${path}`);
  const app = await startApp(t, {
    handler: (request, response) => response.end(`plain ${request.headers.upgrade}`),
    chain: mutual,
    filters: [onResponses('x-mesh', 'yes'), hook(watch)],
    ...WEBSOCKETS,
    ...options,
  });
  const sockets = new WebSocketServer({ server: app.server, path: '/chat' });
  sockets.on('headers', lines => lines.push('X-Own: 1'));
  sockets.on('connection', (socket, request) =>
    socket.on('message', data => socket.send(`${getPeerIdentity(request).spiffeId} said ${data}`)),
  );
  return { ...app, judged, sockets };
}

for (const kind of ['node:http', 'node:http2']) {
  t.test(`a WebSocket opens with the mesh's edits, and ends when idle (${kind})`, async t => {
    const app = await startWebSockets(t, { kind, stream_idle_timeout: '60s' });
    const socket = new WebSocket(`wss://127.0.0.1:${app.port}/chat`, S.callerTls('web'));
    const [[{ headers }]] = await Promise.all([once(socket, 'upgrade'), once(socket, 'open')]);
    t.same([headers['x-mesh'], headers['x-own']], ['yes', undefined]);
    for (const word of ['a', 'b']) {
      app.clock.advance(59_000);
      socket.send(word);
      t.equal(`${await once(socket, 'message').then(([data]) => data)}`, `${WEB} said ${word}`);
    }
    app.clock.advance(60_000);
    await once(socket, 'close');
  });
}

t.test('a WebSocket over HTTP/2 reaches an HTTP/1 application as a GET', async t => {
  const app = await startWebSockets(t, { version: 'HTTP/2' });
  const { begin } = await app.connect(asWeb());
  t.ok(begin.session.remoteSettings.enableConnectProtocol);
  const open = (path, fields) =>
    begin(path, { ':protocol': 'websocket', 'sec-websocket-version': '13', ...fields }, 'CONNECT');
  // The key and its answer are those of RFC 6455, and a proxy passes them on for its own caller.
  for (const [key, accept] of [[], ['dGhlIHNhbXBsZSBub25jZQ==', 's3pPLMBiTxaQ9kYGzzhZRbK+xOo=']]) {
    const { request, answer } = open('/chat', key && { 'sec-websocket-key': key });
    const [head] = await once(request, 'response');
    t.same([head[':status'], head['sec-websocket-accept'], head['x-mesh']], [200, accept, 'yes']);
    let heard = '';
    request.on('data', chunk => (heard += chunk));
    request.write(Buffer.from([0x81, 0x82, 0, 0, 0, 0, ...Buffer.from('hi')]));
    await until(() => heard.endsWith(`${WEB} said hi`));
    if (key) request.close();
    else for (const socket of app.sockets.clients) socket.terminate();
    await answer;
    await until(() => app.sockets.clients.size === 0);
  }
  t.same(app.judged, ['GET /chat', 'GET /chat']);
  t.equal((await open('/chat', { ':protocol': 'other' }).answer).status, 403);
  t.equal((await open('/nothing').end()).status, 400);
  app.server.removeAllListeners('upgrade');
  // The application would wait for that body, and take the next request for it.
  t.equal((await open('/chat', { 'content-length': '5' }).answer).status, 400);
  t.ok([400, 403].includes((await open('/chat', { ':protocol': 'h2c' }).answer).status));
  t.equal((await open('/chat').end()).status, 502, 'an ordinary 200 is no acceptance');
});

t.test('an offer of h2c is an ordinary request, even to a server that takes upgrades', async t => {
  const app = await startWebSockets(t);
  app.server.on('upgrade', () => t.fail('a tunnel would carry requests that no rule sees'));
  const { get } = await app.connect(asWeb());
  const offer = { connection: 'Upgrade, HTTP2-Settings', upgrade: 'h2c', 'http2-settings': '' };
  t.has([await get('/', offer), await get()], Array(2).fill({ body: 'plain undefined' }));
});

t.test('a server with TLS of its own uses it only where the mesh has none', async t => {
  const options = { ...ca.issue({ dns: ['own'] }), ca: ca.cert, requestCert: true };
  const handler = (request, response) => response.end(getPeerIdentity(request).spiffeId);
  const filters = [hook(({ path }) => (path === '/secret' ? { status: 403 } : undefined))];
  for (const [create, version, protocol] of [
    [https.createServer, 'HTTP/1.1', 'http/1.1'],
    [http2.createSecureServer, 'HTTP/1.1', 'http/1.1'],
    [http2.createSecureServer, 'HTTP/2', 'h2'],
  ]) {
    for (const chain of [{}, mutual]) {
      const server = create({ ...options, allowHTTP1: true }, handler);
      const app = await startApp(t, { server, version, chain, filters });
      const { get, socket } = await app.connect(asWeb({ ALPNProtocols: [protocol] }));
      t.has([await get(), await get('/secret')], [{ body: WEB }, { status: 403 }]);
      const { subjectaltname } = socket.getPeerCertificate();
      t.equal(subjectaltname, chain === mutual ? 'URI:spiffe://shop/app' : 'DNS:own');
      t.equal((await app.get()).status, 'closed', 'it takes no plaintext');
    }
  }
});

t.test('a TCP server gets the decrypted socket, and may answer a half-closed one', async t => {
  const answer = socket => {
    let heard = '';
    socket.on('data', chunk => (heard += chunk));
    socket.on('end', () =>
      setImmediate(() => socket.end(`${getPeerIdentity(socket).spiffeId} ${heard}`)),
    );
  };
  const own = { ...ca.issue({ dns: ['own'] }), ca: ca.cert, requestCert: true };
  for (const [server, chain] of [
    [net.createServer({ allowHalfOpen: true }, answer), mutual],
    [tls.createServer({ ...own, allowHalfOpen: true }, answer), mutual],
    [tls.createServer({ ...own, allowHalfOpen: true }, answer), {}],
  ]) {
    const app = await S.startSidecar(t, { server });
    await app.push({ filter_chains: [{ filters: [S.tcpProxy()], ...chain }] });
    await app.served.ready();
    const { socket } = await app.open(asWeb());
    await once(socket, 'secureConnect');
    t.equal(await text(socket.end('hello')), `${WEB} hello`);
  }
});

t.test('serve says what it needs of a server that it cannot guard', async t => {
  const { xds, controlPlane } = await S.startSidecar(t);
  const refuses = (server, message) =>
    t.rejects(serve(xds, server, { port: 0, host: '127.0.0.1' }), { name: 'TypeError', message });
  await refuses({}, /must be a Server of/);
  await refuses(require('express')(), /pass `createServer\(app\)`/);
  await refuses(async () => {}, /a function that binds one/);
  const listening = http.createServer().listen(0, '127.0.0.1');
  t.teardown(() => listening.close());
  await once(listening, 'listening');
  await refuses(listening, /is listening/);
  const own = new XdsServer({
    'grpc.TEST_ONLY_DO_NOT_USE_IN_PROD.xds_bootstrap_config': JSON.stringify(
      controlPlane.bootstrap(),
    ),
  });
  t.teardown(() => own.forceShutdown());
  await refuses(own, /XdsServer binds its own/);
});

t.test('an HTTP/2 session that ends before its first bytes are read harms nothing', async t => {
  const asked = [];
  registerFilter('test.requests.Gate', {
    sides: ['network'],
    onRequest: () => new Promise(resolve => asked.push(resolve)),
  });
  const gate = {
    name: 'gate',
    typed_config: {
      '@type': 'type.googleapis.com/xds.type.v3.TypedStruct',
      type_url: 'type.googleapis.com/test.requests.Gate',
    },
  };
  const preface = Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0', 'latin1');
  const goaway = Buffer.from([0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
  for (const server of [http.createServer(), http2.createServer()]) {
    const { push, port } = await S.startSidecar(t, { server });
    await push({ filter_chains: [{ filters: [gate, S.manager()], ...mutual }] });
    for (const isReset of [false, true]) {
      const tcp = net.connect({ host: '127.0.0.1', port, noDelay: true }).on('error', () => {});
      const socket = tls.connect({ socket: tcp, ...S.callerTls('web', { ALPNProtocols: ['h2'] }) });
      const closed = new Promise(resolve => socket.on('error', () => {}).once('close', resolve));
      const pass = await until(() => asked.pop());
      // The turns let the server read each as a chunk of its own.
      for (const chunk of [Buffer.concat([preface, goaway]), goaway, goaway]) {
        await new Promise(resolve => socket.write(chunk, resolve));
        await turn();
        await turn();
      }
      if (isReset) tcp.resetAndDestroy();
      pass();
      socket.resume();
      await closed;
    }
  }
  t.pass('nothing was thrown');
});
