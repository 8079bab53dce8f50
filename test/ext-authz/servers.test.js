'use strict';

const { X509Certificate } = require('node:crypto');
const { once } = require('node:events');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { serve } = require('xds-mesh');
const { cluster, endpoints, serverListener } = require('xds-mesh/testing');
const authz = require('../support/authorizer');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { typed } = require('../support/gateway');
const { startMesh } = require('../support/mesh');
const { createServer } = require('../support/xds-server');

const { allow, extAuthz, mutualTls, networkExtAuthz, option, refuse, startAuthorizer, TCP_PROXY } =
  authz;

async function startGrpc(t, fields) {
  const mesh = await startMesh(t);
  const authorizer = await startAuthorizer(t);
  const { bind, calls } = createServer(t, mesh, { client: mesh.xds });
  const port = await bind();
  const listener = serverListener(port.address, { filters: [extAuthz(fields)] });
  await mesh.controlPlane.push([listener, cluster('authz'), endpoints('authz', [authorizer])]);
  await port.bound;
  return { authorizer, calls, caller: port.dial() };
}

t.test(
  "a gRPC server's calls are checked, with their message, and get the service's metadata",
  async t => {
    const { authorizer, calls, caller } = await startGrpc(t, {
      with_request_body: { max_request_bytes: 20, pack_as_bytes: true },
    });
    const headers = [option('x-user', 'ann'), option('x-key-bin', 'AQI='), option('x-name', 'é')];
    authorizer.answer = allow({ headers, queryParametersToSet: [{ key: 'a' }] });
    const metadata = { 'x-user': 'admin', 'x-name': 'admin' };
    t.equal((await caller.call({ metadata, request: Buffer.from('hi') })).code, grpc.status.OK);
    t.has(authorizer.last.request.http, {
      method: 'POST',
      protocol: 'HTTP/2',
      rawBody: Buffer.from('\0\0\0\0\x02hi'),
    });
    const { call } = calls[0];
    t.equal(String(call.request), 'hi');
    t.same(
      ['x-user', 'x-key-bin', 'x-name'].map(name => call.metadata.get(name)),
      [['ann'], [Buffer.from([1, 2])], []],
    );
    t.equal(
      (await caller.call({ request: Buffer.alloc(16) })).code,
      grpc.status.RESOURCE_EXHAUSTED,
    );
  },
);

t.test("a denied call ends with the status that gRPC reads in the service's", async t => {
  const { authorizer, calls, caller } = await startGrpc(t, {});
  authorizer.answer = refuse();
  t.has(await caller.call(), { code: grpc.status.PERMISSION_DENIED, details: 'Access denied' });
  authorizer.answer = refuse({ status: { code: 401 }, body: 'Qui êtes-vous ?' });
  t.has(await caller.call(), { code: grpc.status.UNAUTHENTICATED, details: 'Qui êtes-vous ?' });
  authorizer.answer = refuse({ status: { code: 200 }, headers: [option('grpc-status', '0')] });
  t.equal((await caller.call()).code, grpc.status.UNKNOWN);
  authorizer.stop();
  t.equal((await caller.call()).code, grpc.status.PERMISSION_DENIED);
  t.equal(calls.length, 0);
});

/** A TCP server that greets its callers and echoes them, behind these network filters. */
async function startTcp(t, filters, transport_socket) {
  const mesh = await startMesh(t, { profile: 'envoy' });
  const authorizer = await startAuthorizer(t);
  const accepted = [];
  const server = net.createServer({ allowHalfOpen: true }, socket => {
    accepted.push(socket);
    socket.on('error', () => {}).write('hello ');
    socket.pipe(socket);
  });
  const served = await serve(mesh.xds, server, { host: '127.0.0.1', port: 0, listener: 'tcp' });
  t.teardown(() => served.close({ graceMs: 0 }));
  const chain = { filters: [...filters, TCP_PROXY], transport_socket };
  const listener = serverListener(`127.0.0.1:${served.port}`, { name: 'tcp', chain });
  await mesh.controlPlane.push([listener, cluster('authz'), endpoints('authz', [authorizer])]);
  await served.ready();
  const at = { host: '127.0.0.1', port: served.port };
  const talk = (socket = net.connect(at)) => text(socket.end('ping')).catch(() => '');
  return { ...mesh, authorizer, accepted, at, talk };
}

t.test('a connection reaches the application only once the service allows it', async t => {
  const { authorizer, accepted, talk, warnings } = await startTcp(t, [networkExtAuthz()]);
  t.equal(await talk(), 'hello ping');
  t.equal(authorizer.last.request, undefined);
  authorizer.answer = refuse();
  t.equal(await talk(), '');
  authorizer.stop();
  t.equal(await talk(), '');
  t.equal(accepted.length, 1);
  t.match(warnings.join(), /cluster "authz" failed: .*Connections are refused/);
});

t.test('failure_mode_allow lets a connection in when the service fails, and only then', async t => {
  const { authorizer, talk } = await startTcp(t, [networkExtAuthz({ failure_mode_allow: true })]);
  authorizer.answer = refuse();
  t.equal(await talk(), '');
  authorizer.answer = Buffer.from([0xff]);
  t.equal(await talk(), 'hello ping');
});

t.test('a connection that closes cancels its check', async t => {
  const { authorizer, accepted, at } = await startTcp(t, [networkExtAuthz()]);
  authorizer.answer = undefined;
  const socket = net.connect(at);
  await Promise.all([once(socket, 'connect'), until(() => authorizer.last)]);
  socket.resetAndDestroy();
  await until(() => authorizer.last.cancelled);
  t.equal(accepted.length, 0);
});

t.test("a check names both ends' certificates, and the name that was asked for", async t => {
  const ca = createAuthority();
  const filter = networkExtAuthz({ include_peer_certificate: true, include_tls_session: true });
  const socket = mutualTls(ca, ca.issue({ dns: ['db.shop'] }));
  const { authorizer, at, talk } = await startTcp(t, [filter], socket);
  const web = ca.issue({ uri: ['spiffe://shop/web'], dns: ['web.shop'] });
  t.equal(
    await talk(tls.connect({ ...at, ...web, ca: ca.cert, servername: 'db.shop' })),
    'hello ping',
  );
  const { source, destination, tlsSession } = authorizer.last;
  t.same(
    [source.principal, destination.principal, tlsSession.sni],
    ['spiffe://shop/web', 'db.shop', 'db.shop'],
  );
  t.equal(decodeURIComponent(source.certificate), new X509Certificate(web.cert).toString());
});

t.test("Istio's shadow rules choose the connections that are checked", async t => {
  for (const [address_prefix, expected] of [
    ['127.0.0.1', ''],
    ['127.0.0.2', 'hello ping'],
  ]) {
    const rule = {
      permissions: [{ any: true }],
      principals: [{ direct_remote_ip: { address_prefix, prefix_len: 32 } }],
    };
    const typed_config = typed('envoy.extensions.filters.network.rbac.v3.RBAC', {
      stat_prefix: 'tcp.',
      shadow_rules: { action: 'DENY', policies: { 'istio-ext-authz-a': rule } },
      shadow_rules_stat_prefix: 'istio_ext_authz_',
    });
    const filter_enabled_metadata = {
      filter: 'envoy.filters.network.rbac',
      path: [{ key: 'istio_ext_authz_shadow_effective_policy_id' }],
      value: { string_match: { prefix: 'istio-ext-authz' } },
    };
    const { authorizer, talk } = await startTcp(t, [
      { name: 'rbac', typed_config },
      networkExtAuthz({ filter_enabled_metadata }),
    ]);
    authorizer.answer = refuse();
    t.equal(await talk(), expected);
  }
});
