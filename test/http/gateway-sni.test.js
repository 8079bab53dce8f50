'use strict';

// A Listener as Istio gives it to an ingress gateway: a chain, routes and a secret for each SNI name.

const { once } = require('node:events');
const http = require('node:http');
const https = require('node:https');
const tls = require('node:tls');
const t = require('tap');
const { createProxyHandler } = require('xds-mesh/http');
const { IstioClient } = require('xds-mesh/istio');
const { cluster, endpoints, route, routes } = require('xds-mesh/testing');
const { createAuthority } = require('../support/certificates');
const {
  chainOf,
  listen,
  request,
  socketListener,
  startGateway,
  typed,
} = require('../support/gateway');
const { createPod, startIstiod } = require('../support/istiod');
const { tlsInspector } = require('../support/sidecar');

const TLS = 'envoy.extensions.transport_sockets.tls.v3';
const shop = createAuthority();
const staff = createAuthority({ commonName: 'Staff' });
const overAds = name => ({ name: `kubernetes://${name}`, sds_config: { ads: {} } });
const secret = (name, fields) => typed(`${TLS}.Secret`, { name: overAds(name).name, ...fields });

function certificateFor(host, commonName = host) {
  const { cert, key } = shop.issue({ commonName, dns: [host] });
  const pair = { certificate_chain: { inline_string: cert }, private_key: { inline_string: key } };
  return secret(host, { tls_certificate: pair });
}

function chainFor(host, isMutual = false) {
  const context = typed(`${TLS}.DownstreamTlsContext`, {
    require_client_certificate: isMutual,
    common_tls_context: {
      tls_certificate_sds_secret_configs: [overAds(host)],
      validation_context_sds_secret_config: isMutual ? overAds('staff-cacert') : undefined,
    },
  });
  return chainOf(
    { rds: { config_source: { ads: {} }, route_config_name: host } },
    {
      filter_chain_match: { server_names: [host] },
      transport_socket: { name: 'tls', typed_config: context },
    },
  );
}

const listenerOf = (...chains) => ({
  ...socketListener(...chains),
  traffic_direction: 'OUTBOUND',
  listener_filters: [tlsInspector()],
});

function routesOf(host) {
  const answer = {
    match: { prefix: '/' },
    direct_response: { status: 200, body: { inline_string: host } },
  };
  return routes(host, [], { virtual_hosts: [{ name: host, domains: [host], routes: [answer] }] });
}

async function start(t, optionsOf = handler => handler.tlsOptions(), options = {}) {
  const serve = handler =>
    https.createServer(
      { ...optionsOf(handler), requestCert: true, rejectUnauthorized: false },
      handler,
    );
  const listener = listenerOf(chainFor('www.shop'), chainFor('admin.shop', true));
  const gateway = await startGateway(t, listener, { serve, profile: 'envoy', ...options });
  await gateway.controlPlane.push([
    ...['www.shop', 'admin.shop', 'new.shop'].flatMap(host => [
      routesOf(host),
      certificateFor(host),
    ]),
    secret('staff-cacert', { validation_context: { trusted_ca: { inline_string: staff.cert } } }),
  ]);
  const ask = (servername, { host = servername, ...init } = {}) =>
    gateway
      .send('/', { transport: https, ca: shop.cert, servername, headers: { host }, ...init })
      .then(
        ({ status, body }) => (status === 200 ? body : status),
        () => 'closed',
      );
  return { ...gateway, ask };
}

t.test('each SNI name has its own certificate, routes and callers', async t => {
  const { ask, warnings } = await start(t);
  const alice = staff.issue({ commonName: 'alice' });
  t.equal(await ask('www.shop'), 'www.shop');
  t.equal(await ask('admin.shop', alice), 'admin.shop');
  t.same(warnings, []);
  t.equal(await ask('admin.shop'), 403);
  t.equal(await ask('admin.shop', shop.issue({ commonName: 'alice' })), 403);
  t.equal(await ask('www.shop', { host: 'admin.shop' }), 404, 'another name is no way round');
  t.equal(await ask('other.shop'), 'closed');
});

t.test('chains and certificates are followed as they change', async t => {
  const { ask, controlPlane, port } = await start(t);
  const agent = new https.Agent({ keepAlive: true });
  t.teardown(() => agent.destroy());
  t.equal(await ask('www.shop', { agent }), 'www.shop');
  await controlPlane.push(certificateFor('www.shop', 'renewed'));
  const socket = tls.connect(port, '127.0.0.1', { ca: shop.cert, servername: 'www.shop' });
  await once(socket, 'secureConnect');
  t.equal(socket.getPeerCertificate().subject.CN, 'renewed');
  socket.destroy();

  await controlPlane.push(listenerOf(chainFor('www.shop', true), chainFor('new.shop')));
  t.equal(await ask('new.shop'), 'new.shop');
  t.equal(await ask('www.shop', { agent }), 403, 'an open connection meets the new demands');
  await controlPlane.push(listenerOf(chainFor('new.shop')));
  t.equal(await ask('www.shop', { agent }), 'closed');
  await controlPlane.push(listenerOf(chainFor('www.shop')));
  t.equal(await ask('www.shop'), 'www.shop');
});

t.test('a revoked caller is refused, whoever made the handshake and though it resumes', async t => {
  const own = () => ({ ...shop.issue({ dns: ['admin.shop'] }), ca: staff.cert });
  const skipFilters = [`${TLS}.DownstreamTlsContext`];
  const branch = staff.intermediate();
  const [alice, bob] = ['alice', 'bob'].map(commonName => staff.issue({ commonName }));
  const carol = branch.issue({ commonName: 'carol' });
  for (const way of [[], [own, { skipFilters }]]) {
    const { ask, controlPlane } = await start(t, ...way);
    // It keeps no connection, but does keep each caller's session.
    const agent = new https.Agent();
    const askAll = () =>
      Promise.all([alice, bob, carol].map(caller => ask('admin.shop', { agent, ...caller })));
    const revoke = inline_string => {
      const trusted_ca = { inline_string: staff.cert };
      const validation_context = { trusted_ca, crl: { inline_string } };
      return controlPlane.push(secret('staff-cacert', { validation_context }));
    };
    t.same(await askAll(), ['admin.shop', 'admin.shop', 'admin.shop']);
    await revoke(staff.revoke(bob.cert) + branch.revoke());
    t.same(await askAll(), ['admin.shop', 403, 'admin.shop']);
    await revoke(staff.revoke(branch.cert) + branch.revoke());
    t.same((await askAll())[2], 403, 'its issuer is revoked');
    await revoke(branch.revoke());
    t.same((await askAll())[0], 403, 'no list covers it');
  }
});

t.test("a server that has not taken the Listener's certificates serves nothing", async t => {
  const { ask, errors } = await start(t, () => shop.issue({ dns: ['www.shop'] }));
  t.equal(await ask('www.shop'), 503);
  t.match(errors[0].message, /tlsOptions\(\)/);
});

t.test(
  "Istio's gateway names a route's operation to the endpoint, and not to the caller",
  async t => {
    const OPERATION = 'x-envoy-decorator-operation';
    const istiod = await startIstiod(t);
    const client = new IstioClient({ env: createPod(t, istiod).env, nodeType: 'router' });
    t.teardown(() => client.close());
    const backend = http.createServer(({ headers }, response) =>
      response.setHeader(OPERATION, 'inner').end(headers[OPERATION]),
    );
    await istiod.controlPlane.push(
      socketListener(chainOf({ tracing: {} })),
      routes('edge', [route('edge', { decorator: { operation: 'cart/*' } })]),
      cluster('edge'),
      endpoints('edge', [`127.0.0.1:${await listen(t, backend)}`]),
    );
    const handler = createProxyHandler({ client, listener: 'edge' });
    t.teardown(() => handler.close());
    const { headers, body } = await request(await listen(t, http.createServer(handler)), '/');
    t.same([body, headers[OPERATION]], ['cart/*', undefined]);
  },
);
