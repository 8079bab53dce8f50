'use strict';

const http = require('node:http');
const https = require('node:https');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const t = require('tap');
const { serve } = require('xds-mesh');
const { createProxyHandler } = require('xds-mesh/http');
const { cluster, endpoints, routes, serverListener } = require('xds-mesh/testing');
const { extAuthz, mutualTls, networkExtAuthz, TCP_PROXY } = require('../support/authorizer');
const { createAuthority } = require('../support/certificates');
const { edge, listen, request } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { GoTool } = require('./support/go');
const { startGoEnvoyMesh, startGoMesh } = require('./support/mesh');

const ca = createAuthority();
const transport_socket = mutualTls(ca, ca.issue({ uri: ['spiffe://shop/cart'], dns: ['cart'] }));
const as = name => ({
  ...ca.issue({ uri: [`spiffe://shop/${name}`] }),
  ca: ca.cert,
  servername: 'cart',
});
const headers = { authorization: 'Bearer secret', 'x-user': 'admin' };

/** A Go authorization service that knows one token and one principal, and its cluster. */
async function startService(t) {
  const service = new GoTool('authorizer');
  t.teardown(() => service.close());
  const port = await service.send('start', {
    users: { secret: 'ann' },
    principals: ['spiffe://shop/web'],
  });
  return { service, resources: [cluster('authz'), endpoints('authz', [`127.0.0.1:${port}`])] };
}

/** Serves `server` under a Listener with these settings, from go-control-plane to an Envoy bootstrap. */
async function startServed(t, server, settings) {
  const { service, resources } = await startService(t);
  const listener = serverListener('127.0.0.1:8080', { name: 'cart', ...settings });
  const { xds } = await startGoEnvoyMesh(t, { resources: [listener, ...resources] });
  const served = await serve(xds, server, { host: '127.0.0.1', port: 0, listener: 'cart' });
  t.teardown(() => served.close({ graceMs: 0 }));
  await served.ready();
  return { service, port: served.port };
}

async function checkRequests(t, service, send) {
  t.has(await send({}), {
    status: 401,
    body: 'who are you?',
    headers: { 'www-authenticate': 'Bearer' },
  });
  const { seen } = await send(headers);
  t.same(
    [seen.headers['x-user'], seen.headers.authorization, seen.body],
    ['ann', undefined, 'order'],
  );
  const { attributes } = (await service.send('requests'))[1];
  t.has(attributes.request.http, { method: 'POST', path: '/cart?id=1', body: 'order' });
  await service.kill();
  t.equal((await send(headers)).status, 403);
  return attributes;
}

const filters = [extAuthz({ with_request_body: { max_request_bytes: 100 } })];
const ORDER = { method: 'POST', body: 'order' };

t.test('a Go service authorizes the requests of an HTTP server', async t => {
  const server = http.createServer(async (req, res) => {
    res.setHeader('content-type', 'application/json');
    res.end(JSON.stringify({ headers: req.headers, body: await text(req) }));
  });
  const { service, port } = await startServed(t, server, {
    filters,
    routes: routes('cart', 'app'),
    chain: { transport_socket },
  });
  const send = headers =>
    request(port, '/cart?id=1', { ...ORDER, ...as('web'), transport: https, headers });
  t.has(await checkRequests(t, service, send), {
    source: { principal: 'spiffe://shop/web' },
    destination: { principal: 'spiffe://shop/cart' },
    request: { http: { scheme: 'https' } },
  });
});

t.test('a Go service authorizes the connections of a TCP server', async t => {
  const server = net.createServer(socket => socket.on('error', () => {}).end('hello'));
  const chain = { filters: [networkExtAuthz(), TCP_PROXY], transport_socket };
  const { service, port } = await startServed(t, server, { chain });
  const greeting = name =>
    text(tls.connect({ host: '127.0.0.1', port, ...as(name) })).catch(() => '');
  t.same([await greeting('web'), await greeting('ads')], ['hello', '']);
  await service.kill();
  t.equal(await greeting('web'), '');
});

t.test('a Go service authorizes the requests of a gateway', async t => {
  const { service, resources } = await startService(t);
  const { controlPlane, xds } = await startGoMesh(t, { ads: false });
  const app = [
    routes('edge', 'app'),
    cluster('app'),
    endpoints('app', [await startHttpBackend(t)]),
  ];
  await controlPlane.setSnapshot([edge({ filters }), ...app, ...resources]);
  const handler = createProxyHandler({ client: xds, listener: 'edge' });
  t.teardown(() => handler.close());
  const port = await listen(t, http.createServer(handler));
  await checkRequests(t, service, headers => request(port, '/cart?id=1', { ...ORDER, headers }));
});
