'use strict';

const { once } = require('node:events');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ListenerType } = require('xds-mesh');
const { serverListener } = require('xds-mesh/testing');
const { DEFAULT_PATH } = require('../support/backend');
const { startMesh } = require('../support/mesh');
const { connect, createServer } = require('../support/xds-server');

const RBAC = 'type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC';
const NETWORK_RBAC = 'type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC';

async function start(t, options) {
  const mesh = await startMesh(t, options);
  const app = createServer(t, mesh);
  const port = await app.bind();
  const enforce = async (action, permission) => {
    const policies = { rule: { permissions: [permission], principals: [{ any: true }] } };
    const filters = [
      { name: 'rbac', typed_config: { '@type': RBAC, rules: { action, policies } } },
    ];
    await mesh.controlPlane.push(serverListener(port.address, { filters }));
    await port.bound;
    return connect(t, port.address);
  };
  return { ...mesh, ...app, ...port, enforce };
}

t.test('a rule that allows other methods than POST opens no handler', async t => {
  const { enforce, calls } = await start(t);
  const post = { header: { name: ':method', string_match: { exact: 'POST' } } };
  const { session, call } = await enforce('DENY', post);
  t.equal(await call(), 'PERMISSION_DENIED');
  for (const method of ['GET', 'PUT', 'post']) {
    const headers = {
      ':method': method,
      ':path': DEFAULT_PATH,
      'content-type': 'application/grpc',
    };
    const stream = session.request(headers, { endStream: false }).end(Buffer.alloc(5));
    t.match((await once(stream, 'response'))[0], { ':status': 405, 'grpc-status': '13' }, method);
  }
  t.equal(calls.length, 0);
});

t.test('no other spelling of a denied path reaches its handler', async t => {
  const { enforce, calls } = await start(t);
  const path = DEFAULT_PATH;
  const { call } = await enforce('DENY', { url_path: { path: { exact: path } } });
  t.equal(await call({ ':path': `${path}?a` }), 'PERMISSION_DENIED');
  for (const other of [`${path}#a`, `/${path}`, `/a/..${path}`, path.replace('.', '%2e')]) {
    t.equal(await call({ ':path': other }), 'UNIMPLEMENTED', other);
  }
  t.equal(calls.length, 0);
});

t.test('a connection cannot be injected past the Listener', async t => {
  const { server } = await start(t);
  const credentials = grpc.ServerCredentials.createInsecure();
  t.throws(() => server.createConnectionInjector(credentials), /only on the ports/);
});

t.test('`skipFilters` does not waive network RBAC on a server', async t => {
  const { controlPlane, address } = await start(t, { skipFilters: [NETWORK_RBAC] });
  const listener = serverListener(address);
  const [chain] = listener.filter_chains;
  chain.filters.unshift({ name: 'rbac', typed_config: { '@type': NETWORK_RBAC } });
  t.match((await controlPlane.push(listener)).errorDetail?.message, /network.rbac.*cannot waive/);
});

t.test('a filter chain with an unknown field is not served in plaintext', async t => {
  const { controlPlane, address } = await start(t);
  const field = (number, body) => Buffer.from([(number << 3) | 2, body.length, ...body]);
  const { name } = serverListener(address);
  // Field 2 of a chain was `tls_context` before `transport_socket` replaced it.
  const bytes = Buffer.concat([field(1, Buffer.from(name)), field(3, field(2, []))]);
  const reply = await controlPlane.push({ typeUrl: ListenerType.typeUrl, name, bytes });
  t.match(reply.errorDetail?.message, 'filter_chains[0].#2 is an unknown field');
});
