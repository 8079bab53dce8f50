'use strict';

// This process joins the mesh itself. Its callers dial loopback, which stays outside.

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const tls = require('node:tls');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const express = require('express');
const fastify = require('fastify');
const t = require('tap');
const { WebSocket, WebSocketServer } = require('ws');
const { XdsClient, getPeerIdentity, serve } = require('xds-mesh');
const { createAdminHandler } = require('xds-mesh/admin');
const { ControlPlane } = require('xds-mesh/testing');
const { DEFAULT_PATH } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const {
  ask,
  askInPlaintext,
  dial,
  freePort,
  serverTls,
  virtualInbound,
} = require('../support/pod');
const { scratch } = require('../support/scratch');
const { callerTls, inboundListener, manager } = require('../support/sidecar');

const WEB = 'spiffe://shop/web';
const nameOf = request => getPeerIdentity(request)?.principals[0] ?? 'nobody';
const answer = (request, response) => response.end(nameOf(request));

let controlPlane;
let excludedPort;

t.before(async () => {
  controlPlane = await ControlPlane.start();
  excludedPort = await freePort();
  process.env.GRPC_XDS_BOOTSTRAP_CONFIG = JSON.stringify(controlPlane.envoyBootstrap());
  process.env.XDS_MESH_EXCLUDE_INBOUND_PORTS = `1-2, ${excludedPort}`;
  await controlPlane.push(virtualInbound());
  require('xds-mesh/auto');
});
t.teardown(() => controlPlane.close());

async function listening(t, server, ...args) {
  t.teardown(() => void server.close());
  await once(server.listen(...args), 'listening');
  return server.address().port;
}

async function checkGuarded(t, port, what) {
  const seen = [await ask(port), await ask(port, '/', 'stranger'), await askInPlaintext(port)];
  t.same(seen, [`200 ${WEB}`, '403 RBAC: access denied', 'closed'], what);
}

t.test('a server is guarded however its address is given', async t => {
  const forms = [
    [],
    [0],
    ['0'],
    [0, '0.0.0.0'],
    [0, undefined, 10],
    [{ port: 0 }],
    [{ port: 0, host: '0.0.0.0', backlog: 10, exclusive: true }],
    // The resolver turns this name into 0.0.0.0 without asking DNS.
    [0, '0'],
  ];
  for (const args of forms) {
    await checkGuarded(t, await listening(t, http.createServer(answer), ...args), args);
  }
});

t.test('a server is guarded on a handle or a descriptor', async t => {
  for (const form of [handle => handle, handle => ({ fd: handle.fd })]) {
    const handle = net._createServerHandle('0.0.0.0', 0, 4);
    await checkGuarded(t, await listening(t, http.createServer(answer), form(handle)));
  }
});

t.test('listen returns the server with its address, and calls back once', async t => {
  const server = http.createServer(answer);
  t.teardown(() => void server.close());
  const events = [];
  server.on('listening', () => events.push('listening'));
  t.equal(
    server.listen(0, function () {
      events.push(this === server);
    }),
    server,
  );
  const { port } = server.address();
  t.throws(() => server.listen(0), { code: 'ERR_SERVER_ALREADY_LISTEN' });
  await checkGuarded(t, port);
  t.same(events, ['listening', true]);
  t.throws(() => http.createServer().listen(70_000), { code: 'ERR_SOCKET_BAD_PORT' });
});

t.test('a port in use gives Node’s error, and the server can try another', async t => {
  const taken = await listening(t, http.createServer(answer), 0);
  const server = http.createServer(answer);
  const [error] = await once(server.listen(taken), 'error');
  t.match(error, { code: 'EADDRINUSE', syscall: 'listen', port: taken });
  await checkGuarded(t, await listening(t, server, 0));
});

t.test('a connection that the application injects does not take the guard’s place', async t => {
  const server = http.createServer(answer);
  const bound = listening(t, server, 0, '0.0.0.0');
  server.emit('connection', new net.Socket().destroy());
  await checkGuarded(t, await bound);
});

t.test('an `emit` that the application puts on a server does not take the guard off', async t => {
  for (const when of ['before listening', 'after listening', 'after a request']) {
    const server = http.createServer(answer);
    const { emit } = server;
    const seen = [];
    const bound = listening(t, server, 0);
    if (when !== 'before listening') await bound;
    if (when === 'after a request') await ask(await bound);
    server.emit = function (event, ...given) {
      if (event === 'request') seen.push(nameOf(given[0]));
      return emit.call(this, event, ...given);
    };
    await checkGuarded(t, await bound, when);
    t.same(seen, [WEB], 'and it sees what the guard has passed');
  }
});

t.test('a wrapper of `emit` may put off every event', async t => {
  const server = http.createServer(answer);
  const port = await listening(t, server, 0);
  const { emit } = server;
  server.emit = (...given) => process.nextTick(() => emit.apply(server, given));
  await checkGuarded(t, port);
});

t.test('a wrapper of `emit` keeps its identity, and outlasts a second listen', async t => {
  const server = http.createServer(answer);
  await listening(t, server, 0);
  const { emit } = server;
  let requests = 0;
  const wrapper = (event, ...given) => {
    if (event === 'request') requests++;
    return emit.call(server, event, ...given);
  };
  server.emit = wrapper;
  t.equal(server.emit, wrapper);
  await checkGuarded(t, await listening(t, server.close(), 0));
  t.equal(requests, 1);
});

t.test('a `close` that was bound early still ends idle HTTP/2 connections', async t => {
  const server = http.createServer(answer);
  const close = promisify(server.close.bind(server));
  const port = await listening(t, server, 0);
  const session = http2.connect(`https://127.0.0.1:${port}`, callerTls('web'));
  t.teardown(() => session.destroy());
  t.equal(String(await session.request().toArray()), WEB);
  await t.resolves(Promise.all([close(), once(session, 'close')]));
});

t.test('a signal closes the server', async t => {
  const server = http.createServer(answer);
  const controller = new AbortController();
  const port = await listening(t, server, { port: 0, signal: controller.signal });
  await checkGuarded(t, port);
  controller.abort();
  await once(server, 'close');
  t.equal(await ask(port), 'closed');
});

t.test('close lets a request finish, and the server can listen again', async t => {
  const held = [];
  const server = http.createServer((request, response) =>
    request.url === '/held' ? held.push(response) : answer(request, response),
  );
  const port = await listening(t, server, 0);
  const slow = ask(port, '/held');
  await until(() => held.length);
  await checkGuarded(t, await listening(t, server.close(), port), 'on the same port');
  held[0].end('finished');
  t.equal(await slow, '200 finished');
  t.equal(await askInPlaintext(await listening(t, server.close(), 0, '127.0.0.1')), '200 nobody');
  await checkGuarded(t, await listening(t, server.close(), 0), 'after a spell on loopback');
});

t.test('loopback, Unix sockets and excluded ports are left alone', async t => {
  for (const args of [[0, '127.0.0.1'], [{ port: 0, host: '127.0.0.1' }], [excludedPort]]) {
    const server = http.createServer(answer);
    t.equal(await askInPlaintext(await listening(t, server, ...args)), '200 nobody');
    t.notOk(Object.hasOwn(server, 'emit'), 'nothing of ours stays on the server');
  }
  const socketPath = scratch(t)('app.sock');
  await listening(t, http.createServer(answer), socketPath);
  const [response] = await once(http.get({ socketPath, agent: false }), 'response');
  t.equal(String(await response.toArray()), 'nobody');
});

t.test('a server that is given to serve has that client’s Listener alone', async t => {
  const other = await ControlPlane.start();
  const client = new XdsClient({ bootstrap: other.envoyBootstrap() });
  const served = await serve(client, http.createServer(answer), { port: 0 });
  t.teardown(() => served.close().then(() => Promise.all([client.close(), other.close()])));
  await other.push(
    inboundListener('in', served.port, { filter_chains: [{ filters: [manager()] }] }),
  );
  await served.ready();
  t.equal(await askInPlaintext(served.port), '200 nobody');
});

t.test('serve and the admin handler share the process’s one stream', async t => {
  const served = await serve(undefined, http.createServer(answer), { port: 0 });
  t.teardown(() => served.close());
  await served.ready();
  await checkGuarded(t, served.port);
  const admin = await listening(t, http.createServer(createAdminHandler()), 0, '127.0.0.1');
  t.match(await (await fetch(`http://127.0.0.1:${admin}/config_dump`)).text(), 'virtualInbound');
  t.equal(controlPlane.streamCount, 1);
});

t.test('Express and Fastify are guarded, but not on localhost', async t => {
  const server = express().use(answer).listen();
  t.teardown(() => void server.close());
  await checkGuarded(t, server.address().port, 'Express');

  const start = async host => {
    const app = fastify().get('/', async request => nameOf(request));
    t.teardown(() => app.close());
    await app.listen({ port: 0, host });
    return app.server.address().port;
  };
  await checkGuarded(t, await start('0.0.0.0'), 'Fastify');
  t.equal(await askInPlaintext(await start('localhost')), '200 nobody');
});

t.test('a WebSocket server that listens for itself is guarded', async t => {
  const server = new WebSocketServer({ port: 0 });
  t.teardown(() => server.close());
  server.on('connection', (socket, request) => socket.send(nameOf(request), () => socket.close()));
  await once(server, 'listening');
  const open = name => new WebSocket(`wss://127.0.0.1:${server.address().port}`, callerTls(name));
  t.equal(String((await once(open('web'), 'message'))[0]), WEB);
  await t.rejects(once(open('stranger'), 'open'), /403/);
});

t.test('servers of https, http2 and net are guarded', async t => {
  await checkGuarded(t, await listening(t, https.createServer(serverTls('own'), answer), 0));

  const port = await listening(t, http2.createServer(answer), 0);
  const statuses = ['web', 'stranger'].map(async name => {
    const session = http2.connect(`https://127.0.0.1:${port}`, callerTls(name));
    const [headers] = await once(session.request().resume(), 'response');
    session.destroy();
    return headers[':status'];
  });
  t.same(await Promise.all(statuses), [200, 403]);

  const greeter = net.createServer(socket => socket.end(nameOf(socket)));
  const address = { host: '127.0.0.1', port: await listening(t, greeter, 0), servername: 'tcp' };
  const hear = name => tls.connect({ ...address, ...callerTls(name) }).toArray();
  t.equal(String(await hear('web')), WEB);
  t.equal(String(await hear('stranger').catch(() => '')), '');
});

async function startGrpc(t, options, credentials = grpc.ServerCredentials.createInsecure()) {
  const server = new grpc.Server(options);
  t.teardown(() => server.forceShutdown());
  const held = [];
  const asIs = bytes => bytes;
  const reply = (call, done) => done(null, Buffer.from(nameOf(call)));
  server.register(DEFAULT_PATH, reply, asIs, asIs, 'unary');
  server.register('/a/Held', (...all) => held.push(() => reply(...all)), asIs, asIs, 'unary');
  const bind = promisify(server.bindAsync.bind(server));
  return { server, held, port: await bind('0.0.0.0:0', credentials) };
}

t.test('a grpc-js server is guarded, and its shutdown waits for calls', async t => {
  const { cert, key } = serverTls('own');
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const ownTls = grpc.ServerCredentials.createSsl(null, [pair]);
  for (const given of [[], [{ 'grpc.enable_channelz': 0 }], [{}, ownTls]]) {
    const { server, held, port } = await startGrpc(t, ...given);
    const web = dial(t, port);
    t.equal(await web.whoAnswers(), WEB);
    t.equal((await dial(t, port, 'stranger').failure()).code, grpc.status.PERMISSION_DENIED);
    t.equal((await createCaller(t, `127.0.0.1:${port}`).failure()).code, grpc.status.UNAVAILABLE);

    const slow = web.whoAnswers({ path: '/a/Held' });
    await until(() => held.length);
    let isDown = false;
    server.tryShutdown(() => (isDown = true));
    t.equal((await dial(t, port).failure()).code, grpc.status.UNAVAILABLE);
    t.notOk(isDown);
    held[0]();
    t.equal(await slow, WEB);
    await until(() => isDown);
  }
});

t.test('a forced shutdown of grpc-js ends the calls in flight', async t => {
  const { server, held, port } = await startGrpc(t);
  const slow = dial(t, port).failure({ path: '/a/Held' });
  await until(() => held.length);
  server.forceShutdown();
  t.match(grpc.status[(await slow).code], /^(CANCELLED|UNAVAILABLE)$/);
});
