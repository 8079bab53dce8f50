'use strict';

// The recipe for each framework is run by test/docs/frameworks.test.js. These are the harder cases.
const http = require('node:http');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const express = require('express');
const Fastify = require('fastify');
const niceGrpc = require('nice-grpc');
const t = require('tap');
const { getJwtClaims, getPeerIdentity } = require('xds-mesh');
const { ca } = require('../security/support');
const { until } = require('../support/caller');
const S = require('../support/sidecar');
const { bearer, createIssuer, jwtFilter } = require('../support/tokens');
const { hook, startApp } = require('./support');

const call = async (app, how, headers) => {
  const { begin } = await app.connect(how);
  const all = { 'content-type': 'application/grpc', ...headers };
  return begin('/shop.Orders/Get', all, 'POST').end(Buffer.alloc(5));
};

t.test('a body parser gets all of a body that a filter has read', async t => {
  const fastify = async options => {
    const app = Fastify(options).post('/', request => request.body);
    return (await app.ready()).server;
  };
  const parser = express.json({ limit: '1mb' });
  const echo = express().post('/', parser, (req, res) => res.json(req.body));
  for (const [version, server] of [
    ['HTTP/1.1', http.createServer(echo)],
    ['HTTP/2', http.createServer(echo)],
    ['HTTP/1.1', await fastify()],
    ['HTTP/2', await fastify({ http2: true })],
  ]) {
    const filters = [hook(async request => void (await request.body(100)))];
    const { begin } = await (await startApp(t, { server, version, filters })).connect();
    for (const size of [1, 200_000]) {
      const json = JSON.stringify({ text: 'x'.repeat(size) });
      const { body } = await begin('/', { 'content-type': 'application/json' }, 'POST').end(json);
      t.ok(body === json, `${size} bytes over ${version}`);
    }
  }
});

t.test("a framework's own shutdown closes its port", async t => {
  const fastify = await Fastify().ready();
  const nice = niceGrpc.createServer();
  for (const [server, stop] of [
    [fastify.server, () => fastify.close()],
    [() => nice.listen('unused'), () => nice.shutdown()],
  ]) {
    const app = await startApp(t, { server, version: 'HTTP/2' });
    const { closed } = await app.connect();
    await stop();
    await closed;
    await t.rejects(app.open(), { code: 'ECONNREFUSED' });
  }
});

t.test('a grpc-js handler and its interceptors learn who is calling', async t => {
  const seen = [];
  const note = call =>
    void seen.push(`${getJwtClaims(call).sub} ${getPeerIdentity(call).spiffeId}`);
  const interceptor = (_, next) => note(next) ?? new grpc.ServerInterceptingCall(next);
  const server = new grpc.Server({ interceptors: [interceptor, interceptor] });
  const get = (call, reply) => note(call) ?? reply(null, '');
  server.register('/shop.Orders/Get', get, Buffer.from, Buffer.from, 'unary');
  const issuer = createIssuer();
  const app = await startApp(t, {
    server,
    version: 'HTTP/2',
    chain: { transport_socket: S.downstreamTls() },
    filters: [jwtFilter({ shop: issuer.provider() })],
  });
  await call(app, { tls: S.callerTls('web') }, bearer(issuer.sign()));
  t.same(seen, Array(3).fill('ann spiffe://shop/web'));
});

t.test("a gRPC call that outlasts its route's timeout fails, and is cancelled", async t => {
  const server = new grpc.Server();
  let held;
  const get = (call, reply) => (held = { call, reply });
  server.register('/shop.Orders/Get', get, Buffer.from, Buffer.from, 'unary');
  const app = await startApp(t, { server, version: 'HTTP/2' });
  const answer = call(app);
  await until(() => held);
  app.clock.advance(15_000);
  held.reply(null, 'late');
  const headers = { 'grpc-status': '14', 'grpc-message': 'upstream request timeout' };
  t.has(await answer, { headers, body: '' });
  await until(() => held.call.cancelled);
});

t.test('a server that a function binds keeps its TLS, and others bind as ever', async t => {
  const { bindAsync } = grpc.Server.prototype;
  const { cert, key } = ca.issue({ dns: ['own'] });
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const nice = niceGrpc.createServer();
  let carryOn;
  const server = async () => {
    await new Promise(resolve => (carryOn = resolve));
    await nice.listen('unused', grpc.ServerCredentials.createSsl(null, [pair]));
  };
  const starting = startApp(t, { server, version: 'HTTP/2' });
  await until(() => carryOn);
  const other = new grpc.Server();
  t.teardown(() => other.forceShutdown());
  const bind = promisify(other.bindAsync).bind(other);
  t.ok((await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure())) > 0);
  carryOn();
  const app = await starting;
  t.equal(grpc.Server.prototype.bindAsync, bindAsync);
  const answer = await call(app, { tls: S.callerTls(undefined, { ALPNProtocols: ['h2'] }) });
  t.equal(answer.headers['grpc-status'], `${grpc.status.UNIMPLEMENTED}`);
  t.equal(await (await app.open()).say('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n'), 'closed');
});
