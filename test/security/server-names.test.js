'use strict';

const { execFile } = require('node:child_process');
const { rootCertificates } = require('node:tls');
const { promisify } = require('node:util');
const t = require('tap');
const { SecretType } = require('xds-mesh');
const { service } = require('xds-mesh/testing');
const { check, NO_PANIC } = require('../health/support');
const { until } = require('../support/caller');
const { startHttpMesh } = require('../support/http');
const { scratch } = require('../support/scratch');
const { ca, inline, listing, startTlsServer, typed, upstreamTls } = require('./support');

/** As an operating system's bundle would be, with CRLF line ends. */
const PUBLIC = {
  trusted_ca: inline(`${rootCertificates[0]}\n${ca.cert}`.replaceAll('\n', '\r\n')),
};
const exact = name => ({ match_subject_alt_names: [{ exact: name }] });
const auto = upstream_http_protocol_options => ({
  typed_extension_protocol_options: {
    http: typed('upstreams.http.v3.HttpProtocolOptions', { upstream_http_protocol_options }),
  },
});

/** Each case is [TLS fields, the SNI that arrives or the failure, cluster fields, endpoint fields]. */
async function tryEach(t, leaf, cases) {
  const { controlPlane, client, fetch } = await startHttpMesh(t, { profile: 'envoy' });
  const backend = await startTlsServer(t, leaf);
  for (const [name, [tls, expected, fields, endpoint]] of Object.entries(cases)) {
    const cluster = { transport_socket: upstreamTls(tls), ...fields };
    await controlPlane.push(service(name, [], { cluster, endpoints: listing(backend, endpoint) }));
    const { details } = await client.call(name);
    const failure = await fetch(`http://${name}/`).then(
      () => undefined,
      error => error.cause.message,
    );
    const sent = backend.seen.splice(0).map(({ sni }) => sni);
    if (typeof expected === 'string') t.strictSame(sent, [expected, expected], name);
    else
      t.match(
        { details, failure, count: sent.length },
        { details: expected, failure: expected, count: 0 },
        name,
      );
  }
}

t.test('public roots always check a name', async t => {
  await tryEach(
    t,
    { dns: ['*.bank.test'] },
    {
      sni: [{ trust: PUBLIC, sni: 'api.bank.test' }, 'api.bank.test'],
      'other-sni': [{ trust: PUBLIC, sni: 'shop.test' }, /expected DNS "shop.test"/],
      host: [{ trust: PUBLIC }, '', {}, { hostname: 'api.bank.test:443' }],
      'other-host': [{ trust: PUBLIC }, /expected DNS "shop.test"/, {}, { hostname: 'shop.test' }],
      address: [{ trust: PUBLIC }, /expected IP_ADDRESS "127.0.0.1"/],
      matcher: [{ trust: { ...PUBLIC, ...exact('a.bank.test') }, sni: 'shop.test' }, 'shop.test'],
      private: [{ sni: 'shop.test' }, 'shop.test'],
      'no-sni-to-verify': [{ auto_sni_san_validation: true }, /expected IP_ADDRESS/],
    },
  );
});

t.test('public roots that come by SDS check a name too', async t => {
  const { controlPlane, client } = await startHttpMesh(t);
  const backend = await startTlsServer(t, { dns: ['api.test'] });
  const reference = { name: 'roots', sds_config: { ads: {} } };
  await controlPlane.push({
    '@type': SecretType.typeUrl,
    name: 'roots',
    validation_context: PUBLIC,
  });
  for (const sni of ['api.test', 'bank.test']) {
    const common_tls_context = { validation_context_sds_secret_config: reference };
    const cluster = { transport_socket: upstreamTls({ sni, common_tls_context }) };
    await controlPlane.push(service(sni, [backend], { cluster }));
  }
  t.equal(await client.whoAnswers('api.test'), 'ok');
  t.match((await client.failure('bank.test')).details, /expected DNS "bank.test"/);
});

t.test('an address is verified, and never sent as SNI', async t => {
  await tryEach(
    t,
    { ip: ['127.0.0.1', 'fd00::1'] },
    {
      dialled: [{ trust: PUBLIC }, ''],
      given: [{ sni: 'fd00:0::1', auto_sni_san_validation: true }, ''],
      hostname: [{ auto_host_sni: true }, '', {}, { hostname: '127.0.0.1:80' }],
      '10.0.0.1': [{ sni: 'fixed.test' }, 'fixed.test', auto({ auto_sni: true })],
    },
  );
});

t.test("auto_sni and auto_san_validation go by the request's host", async t => {
  const [sends, verifies] = [auto({ auto_sni: true }), auto({ auto_san_validation: true })];
  const deprecated = { upstream_http_protocol_options: { auto_sni: true } };
  await tryEach(
    t,
    { dns: ['*.shop.test'] },
    {
      'a.test:8080': [{ sni: 'fixed.test' }, 'a.test', sends],
      'b.test': [{ auto_host_sni: true }, 'b.test', deprecated, { hostname: 'host.test' }],
      'c.test': [{ sni: 'a.shop.test', auto_sni_san_validation: true }, /DNS "c.test"/, sends],
      'd.test': [{ sni: 'a.shop.test' }, /expected DNS "d.test"/, verifies],
      'e.shop.test': [{ sni: 'fixed.test', auto_sni_san_validation: true }, 'fixed.test', verifies],
      'f.shop.test': [{ trust: exact('other') }, /expected "other"/, verifies],
    },
  );
});

t.test('a connection made for one name carries no request for another', async t => {
  const { controlPlane, client, fetch, failure } = await startHttpMesh(t, { profile: 'envoy' });
  const backend = await startTlsServer(t, { dns: ['orders', '*.shop.test'] });
  const options = { auto_sni: true, auto_san_validation: true, override_auto_sni_header: 'X-Name' };
  const cluster = { transport_socket: upstreamTls(), ...auto(options) };
  await controlPlane.push(service('orders', [backend], { cluster }));
  const naming = name => ({ headers: { 'x-name': name } });
  t.equal((await fetch('http://orders/', naming('a.shop.test'))).status, 200);
  t.match(await failure('http://orders/', naming('bank.test')), { code: 'HANDSHAKE_FAILED' });
  t.equal((await fetch('http://orders/')).status, 200, 'a wrong name does not fail the endpoint');
  t.equal(await client.whoAnswers('orders'), 'ok');
  const { details } = await client.failure('orders', { metadata: { 'x-name': 'bank.test' } });
  t.match(details, /is for "bank.test", but with auto_sni/);
  t.strictSame(
    backend.seen.map(({ sni }) => sni),
    ['a.shop.test', 'orders', 'orders'],
  );
});

t.test('use_alpn_protocol probes in the version that the handshake agrees on', async t => {
  const { controlPlane, fetch } = await startHttpMesh(t, { profile: 'envoy' });
  const backend = await startTlsServer(t);
  for (const [alpn, codec_client_type, version] of [
    ['h2', 'HTTP1', '2.0'],
    ['http/1.1', 'HTTP2', '1.1'],
  ]) {
    const http_health_check = { path: `/${version}`, codec_client_type, use_alpn_protocol: true };
    const probe = { http_health_check, tls_options: { alpn_protocols: [alpn] }, interval: '0.01s' };
    const cluster = { transport_socket: upstreamTls(), health_checks: [check(probe)], ...NO_PANIC };
    await controlPlane.push(service(codec_client_type.toLowerCase(), [backend], { cluster }));
    t.equal((await fetch(`http://${codec_client_type}/`)).status, 200);
    t.has(
      backend.seen.find(({ url }) => url === `/${version}`),
      { version },
    );
    for (const socket of backend.sockets) socket.destroy();
    backend.seen.length = 0;
    t.has(await until(() => backend.seen.find(({ url }) => url === `/${version}`)), { version });
  }
});

t.test('system_root_certs includes NODE_EXTRA_CA_CERTS, and checks a name', async t => {
  const backend = await startTlsServer(t, { dns: ['api.test'] });
  const trust = { trusted_ca: undefined, system_root_certs: {} };
  const resources = ['api.test', 'bank.test'].map(sni =>
    service(sni, [backend], { cluster: { transport_socket: upstreamTls({ sni, trust }) } }),
  );
  const script = `(async () => {
    const plane = await require('xds-mesh/testing').ControlPlane.start();
    await plane.push(${JSON.stringify(resources)});
    const client = new (require('xds-mesh').XdsClient)({ bootstrap: plane.bootstrap() });
    const dispatcher = new (require('xds-mesh/http').MeshDispatcher)({ client });
    for (const url of ['http://api.test/', 'http://bank.test/']) {
      console.log(await fetch(url, { dispatcher }).then(r => r.status, e => e.cause.message));
    }
    process.exit();
  })()`;
  const env = { NODE_EXTRA_CA_CERTS: scratch(t)('ca.pem', ca.cert) };
  const { stdout } = await promisify(execFile)(process.execPath, ['-e', script], {
    env,
    cwd: __dirname,
  });
  t.match(stdout, /^200\n.*expected DNS "bank.test"/);
});
