'use strict';

const http2 = require('node:http2');
const https = require('node:https');
const t = require('tap');
const { cluster, endpoints, service } = require('xds-mesh/testing');
const { refusingAddress } = require('../../support/backend');
const { until } = require('../../support/caller');
const { createAuthority } = require('../../support/certificates');
const { socketOf } = require('../../support/clusters');
const support = require('../../support/http-upstream');

const { ORDERS, protocolOptions, serve, start, startHttpBackends, typed } = support;
const NAME = 'spiffe://shop/orders';
const TLS = 'extensions.transport_sockets.tls.v3';
const H2 = { http2_protocol_options: {} };
const ca = createAuthority();
const stranger = createAuthority();
const ours = ca.issue({ uri: ['spiffe://shop/web'] });
const inline = text => ({ inline_string: text });
const pair = ({ cert, key }) => ({ certificate_chain: inline(cert), private_key: inline(key) });

/** A cluster's fields: by default, mutual TLS to `NAME`. */
function secured({ roots = ca, identity = ours, name = NAME, common, ...fields } = {}) {
  const common_tls_context = {
    tls_certificates: identity ? [pair(identity)] : [],
    validation_context: {
      trusted_ca: inline(roots.cert),
      match_subject_alt_names: [{ exact: name }],
    },
    ...common,
  };
  const typed_config = typed(`${TLS}.UpstreamTlsContext`, { common_tls_context, ...fields });
  return { transport_socket: { name: 'tls', typed_config } };
}

/** Requires a client certificate, and answers with what it saw of the connection. */
function startSecure(t, { speaksHttp2 = true } = {}) {
  const { cert, key } = ca.issue({ uri: [NAME] });
  const options = { cert, key, ca: ca.cert, requestCert: true, allowHTTP1: true };
  const create = speaksHttp2 ? http2.createSecureServer : https.createServer;
  const server = create(options, ({ socket, httpVersion: version }, res) => {
    const client = socket.getPeerCertificate().subjectaltname;
    res.setHeader('x-backend', 'secure');
    res.end(JSON.stringify({ version, client, sni: socket.servername, alpn: socket.alpnProtocol }));
  });
  return serve(t, server);
}

t.test('a name that a caller chose, and an endpoint lacks, is not held against it', async t => {
  const { cert, key } = ca.issue({ dns: ['orders'] });
  const backend = await serve(
    t,
    https.createServer({ cert, key }, (_, res) => res.end('ok')),
  );
  const { push, dispatcher } = await start(t, { profile: 'envoy' });
  const fields = {
    ...secured({ common: { validation_context: { trusted_ca: inline(ca.cert) } } }),
    upstream_http_protocol_options: { auto_sni: true, auto_san_validation: true },
    outlier_detection: { consecutive_5xx: 1, max_ejection_percent: 100 },
    common_lb_config: { healthy_panic_threshold: { value: 0 } },
  };
  await push(service('orders', [backend], { cluster: fields }));
  const send = host =>
    dispatcher.request({ origin: ORDERS, path: '/', method: 'GET', headers: { host } });
  await t.rejects(send('other'), { code: 'HANDSHAKE_FAILED' });
  t.equal(await (await send('orders')).body.text(), 'ok');
  await t.rejects(send('other'), { code: 'HANDSHAKE_FAILED' }, 'nor does it borrow a connection');
});

for (const profile of ['grpc', 'envoy']) {
  t.test(`requests go over mutual TLS in the cluster's protocol (${profile})`, async t => {
    const both = await startSecure(t);
    const older = await startSecure(t, { speaksHttp2: false });
    const { push, echo, warnings } = await start(t, { profile });
    const auto = protocolOptions({ auto_config: {} });
    const offered = { common: { alpn_protocols: ['h2', 'http/1.1'] } };
    const cases = {
      plain: [both, secured(), { version: '1.1', alpn: 'http/1.1', sni: false }],
      named: [both, secured({ sni: 'orders.test' }), { sni: 'orders.test' }],
      listed: [both, secured(offered), { version: '1.1' }],
      two: [both, { ...secured(), ...H2 }, { version: '2.0', alpn: 'h2' }],
      auto: [both, { ...secured(), ...auto }, { version: '2.0' }],
      fallback: [older, { ...secured(), ...auto }, { version: '1.1' }],
      downstream: [
        both,
        { ...secured(), ...protocolOptions({ use_downstream_protocol_config: H2 }) },
        { version: '1.1' },
      ],
    };
    for (const [name, [backend, fields, expected]] of Object.entries(cases)) {
      await push(service(name, [backend], { cluster: fields }));
      t.has(await echo(`http://${name}/`), { client: 'URI:spiffe://shop/web', ...expected }, name);
    }
    t.equal(older.connections, 1, 'the connection that settled the protocol is used');
    t.same(warnings, []);
  });
}

for (const [version, protocol] of Object.entries({ 'HTTP/1.1': {}, 'HTTP/2': H2 })) {
  t.test(`a failure of identity is told from one of reachability (${version})`, async t => {
    const good = await startSecure(t);
    const [plain] = await startHttpBackends(t, 'plain');
    const { push, failure } = await start(t);
    const cases = {
      untrusted: [good, { roots: stranger }, /not from a trusted CA/],
      impostor: [good, { name: 'spiffe://shop/bank' }, /no accepted subject alternative name/],
      anonymous: [good, { identity: null }, /requires a client certificate/],
      plaintext: [plain, {}, /may be serving plaintext/],
      down: [await refusingAddress(t), {}, /ECONNREFUSED/, 'ENDPOINTS_UNREACHABLE'],
    };
    for (const [name, [backend, tls, message, code = 'HANDSHAKE_FAILED']] of Object.entries(
      cases,
    )) {
      await push(service(name, [backend], { cluster: { ...secured(tls), ...protocol } }));
      for (const time of ['at first', 'again']) {
        t.match(await failure(`http://${name}/`), { code, message }, `${name} ${time}`);
      }
    }
    t.same(plain.requests, []);
  });

  t.test(`no connection is used under other trust than its own (${version})`, async t => {
    const backend = await startSecure(t);
    const { push, outcome } = await start(t);
    await push(service('orders', [backend], { cluster: { ...secured(), ...protocol } }));
    t.equal(await outcome(), 'secure');
    await push(cluster('orders', { ...secured({ name: 'spiffe://shop/bank' }), ...protocol }));
    t.equal(await outcome(), 'HANDSHAKE_FAILED');
    await until(() => backend.sockets.size === 0);
  });
}

t.test('every connection makes a full handshake', async t => {
  const backend = await startSecure(t, { speaksHttp2: false });
  const resumed = [];
  backend.server.on('secureConnection', socket => resumed.push(socket.isSessionReused()));
  const { push, tally } = await start(t);
  const fields = { ...secured(), max_requests_per_connection: 1 };
  await push(service('orders', [backend], { cluster: fields }));
  await tally(3);
  t.same(resumed, [false, false, false]);
});

t.test('requests wait for a certificate, and move to new connections when it rotates', async t => {
  const backend = await startSecure(t);
  const { push, echo, failure } = await start(t, { profile: 'envoy' });
  const secret = uri => ({
    ...typed(`${TLS}.Secret`, { name: 'own', tls_certificate: pair(ca.issue({ uri: [uri] })) }),
  });
  const by = name => ({
    identity: null,
    common: { tls_certificate_sds_secret_configs: [{ name, sds_config: { ads: {} } }] },
  });
  await push(service('orders', [backend], { cluster: secured(by('own')) }));
  const first = echo(ORDERS);
  await push(secret('spiffe://shop/old'));
  t.equal((await first).client, 'URI:spiffe://shop/old');
  await push(secret('spiffe://shop/new'));
  await until(async () => (await echo(ORDERS)).client === 'URI:spiffe://shop/new');

  const [plain] = await startHttpBackends(t, 'plain');
  const lacking = { ...secured(by('missing')), connect_timeout: '0.05s' };
  await push(service('lacking', [plain], { cluster: lacking }));
  t.match(await failure('http://lacking/'), { code: 'CERTIFICATE_UNAVAILABLE' });
  t.equal(plain.connections, 0);
});

t.test('transport_socket_matches gives each endpoint its own security', async t => {
  const secure = await startSecure(t);
  const [plain] = await startHttpBackends(t, 'plain');
  const { push, tally } = await start(t);
  const at = ({ server }) => ({
    endpoint: { address: socketOf({ host: '127.0.0.1', port: server.address().port }) },
  });
  const metadata = { filter_metadata: { 'envoy.transport_socket_match': { mode: 'mutual' } } };
  const lb_endpoints = [{ ...at(secure), metadata }, at(plain)];
  const transport_socket_matches = [{ name: 'mutual', match: { mode: 'mutual' }, ...secured() }];
  await push(
    service('orders', [], { cluster: { transport_socket_matches } }).slice(0, 3),
    endpoints('orders', [], { endpoints: [{ load_balancing_weight: 1, lb_endpoints }] }),
  );
  t.same(await tally(4), { secure: 2, plain: 2 });
});
