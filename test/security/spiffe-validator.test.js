'use strict';

// Envoy's SPIFFE certificate validator, on a server, a gateway and a client.

const { X509Certificate } = require('node:crypto');
const { writeFileSync } = require('node:fs');
const https = require('node:https');
const t = require('tap');
const { SecretType, XdsClient } = require('xds-mesh');
const { service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { apiSource, inline: bare, staticCluster } = require('../support/envoy');
const { chainOf, socketListener, startGateway } = require('../support/gateway');
const { startMesh } = require('../support/mesh');
const { scratch } = require('../support/scratch');
const { callerTls, downstreamTls, manager, named, startSidecar } = require('../support/sidecar');
const { inline, startTlsServer, typed, upstreamTls } = require('./support');

const [shop, bank] = ['Shop', 'Bank'].map(commonName => createAuthority({ commonName }));
const id = (issuer, ...uri) => issuer.issue({ uri, dns: ['peer.test'] });
const ACCEPTED = [
  id(shop, 'spiffe://shop/web'),
  id(bank, 'spiffe://bank/pay'),
  id(bank.intermediate(), 'spiffe://bank/pay'),
];
const forged = id(bank, 'spiffe://shop/web');
const REFUSED = [
  forged,
  { ...forged, cert: forged.cert + shop.cert },
  id(shop, 'spiffe://other/web'),
  id(shop, 'spiffe://shop/web', 'spiffe://bank/pay'),
  id(shop),
];

const validator = config => ({
  custom_validator_config: named(
    'spiffe',
    'transport_sockets.tls.v3.SPIFFECertValidatorConfig',
    config,
  ),
});
const domain = (name, { cert }, more) => ({ name, trust_bundle: inline(cert), ...more });
const BOTH = validator({ trust_domains: [domain('shop', shop), domain('bank', bank)] });
const bundleMap = domains =>
  JSON.stringify({
    trust_domains: Object.fromEntries(
      Object.entries(domains).map(([name, { cert }]) => [
        name,
        { keys: [{ use: 'x509-svid', x5c: [new X509Certificate(cert).raw.toString('base64')] }] },
      ]),
    ),
  });

/** Its Listener does not require a certificate. */
async function startServer(t) {
  const sidecar = await startSidecar(t);
  const trust = fields => {
    const transport_socket = downstreamTls({ mutual: false });
    Object.assign(transport_socket.typed_config.common_tls_context, fields);
    return sidecar.push({ filter_chains: [{ filters: [manager()], transport_socket }] });
  };
  const admits = async peer => (await sidecar.get({ tls: callerTls('', peer) })).status === 200;
  return { ...sidecar, trust, admits };
}

async function checkPeers(t, accepts, refused = REFUSED) {
  for (const peer of ACCEPTED) t.ok(await accepts(peer));
  for (const [i, peer] of refused.entries()) t.notOk(await accepts(peer), `peer ${i} is refused`);
}

t.test("a server takes a caller only on the word of that caller's own trust domain", async t => {
  const { trust, admits, warnings } = await startServer(t);
  const trust_bundles = inline(bundleMap({ shop, bank }));
  for (const context of [
    BOTH,
    validator({ trust_bundles, trust_domains: [domain('other', shop)] }),
  ]) {
    await trust({ validation_context: { ...context, trusted_ca: inline(bank.cert) } });
    await checkPeers(t, admits, [...REFUSED, {}]);
  }
  t.match(warnings.join(), /not a leaf issued by its own trust domain/);
});

t.test('it may come by SDS as Kuma sends it, and only matchers of URIs then count', async t => {
  const { trust, admits, controlPlane } = await startServer(t);
  const secret = validation_context =>
    controlPlane.push(
      typed('transport_sockets.tls.v3.Secret', { name: 'bundle', validation_context }),
    );
  await trust({
    combined_validation_context: {
      default_validation_context: {
        match_typed_subject_alt_names: [
          { san_type: 'URI', matcher: { prefix: 'spiffe://shop/' } },
          { san_type: 'DNS', matcher: { exact: 'peer.test' } },
        ],
      },
      validation_context_sds_secret_config: { name: 'bundle', sds_config: { ads: {} } },
    },
  });
  await controlPlane.waitForSubscription(SecretType, 'bundle');
  await secret(BOTH);
  await until(() => admits(ACCEPTED[0]));
  t.same([await admits(ACCEPTED[1]), await admits(forged)], [false, false]);

  const damaged = await secret(validator({ trust_domains: [domain('shop', { cert: 'text' })] }));
  t.match(damaged.errorDetail?.message, /trust_domains\[0\].trust_bundle holds no PEM/);
  t.ok(await admits(ACCEPTED[0]), 'the last good one stays');

  await secret(validator({ trust_domains: [domain('shop', bank)] }));
  t.same([await admits(ACCEPTED[0]), await admits(forged)], [false, true]);

  await secret({ trusted_ca: inline(bank.cert), custom_validator_config: named('a', 'Other') });
  t.notOk(await admits(forged), 'a validator that we lack trusts nobody');
});

t.test('a bundle in a file is read again for each connection', async t => {
  const { trust, admits } = await startServer(t);
  const filename = scratch(t)('bundles.json', bundleMap({ shop }));
  await trust({ validation_context: validator({ trust_bundles: { filename } }) });
  t.same([await admits(ACCEPTED[0]), await admits(ACCEPTED[1])], [true, false]);
  writeFileSync(filename, bundleMap({ bank }));
  t.same([await admits(ACCEPTED[0]), await admits(ACCEPTED[1])], [false, true]);
});

t.test("an entry for another workload's trust domain vouches for nobody", async t => {
  const { trust, admits } = await startServer(t);
  const trust_domains = [domain('shop', shop, { workload_trust_domain: 'tenant' })];
  await trust({ validation_context: validator({ trust_domains }) });
  t.notOk(await admits(ACCEPTED[0]));
});

t.test('a validator that is invalid is rejected', async t => {
  const { trust } = await startServer(t);
  for (const [config, pattern] of [
    [{}, /needs trust_domains or trust_bundles/],
    [{ trust_domains: [domain('spiffe://shop', shop)] }, /not a trust domain's name/],
    [{ trust_domains: [domain('shop', shop), domain('shop', bank)] }, /\[1\].name repeats "shop"/],
    [{ trust_domains: [{ name: 'shop' }] }, /trust_bundle is required/],
    [{ trust_bundles: inline('{}') }, /trust_bundles has no trust_domains object/],
  ]) {
    t.match((await trust({ validation_context: validator(config) })).errorDetail?.message, pattern);
  }
});

t.test('a gateway holds its callers to it', async t => {
  const transport_socket = named('tls', 'transport_sockets.tls.v3.DownstreamTlsContext', {
    common_tls_context: { validation_context: BOTH },
  });
  const own = shop.issue({ ip: ['127.0.0.1'] });
  const options = {
    ...own,
    ca: [shop.cert, bank.cert],
    requestCert: true,
    rejectUnauthorized: false,
  };
  const { statusOf } = await startGateway(t, socketListener(chainOf({}, { transport_socket })), {
    serve: handler => https.createServer(options, handler),
    skipFilters: [transport_socket.typed_config['@type']],
  });
  const admits = async peer =>
    (await statusOf('/', { transport: https, ca: shop.cert, ...peer })) === 200;
  await checkPeers(t, admits, [...REFUSED, {}]);
});

t.test('a client holds its servers to it', async t => {
  const { controlPlane, client } = await startMesh(t);
  const cluster = { transport_socket: upstreamTls({ trust: BOTH }) };
  await checkPeers(t, async peer => {
    const server = await startTlsServer(t, {}, peer);
    const name = `port-${server.port}`;
    await controlPlane.push(service(name, [`127.0.0.1:${server.port}`], { cluster }));
    return client.whoAnswers(name).then(
      () => true,
      error => !t.match(error.message, /cannot connect securely/),
    );
  });
});

t.test('it is refused for a management server, whose link would not apply it', async t => {
  const cluster = staticCluster('xds', ['127.0.0.1:1'], {
    transport_socket: upstreamTls({ trust: BOTH }),
  });
  const bootstrap = {
    node: { id: 'a', cluster: 'a' },
    dynamic_resources: { ads_config: apiSource('GRPC') },
    static_resources: { clusters: [bare(cluster)] },
  };
  t.throws(
    () => new XdsClient({ bootstrap }).close(),
    /custom_validator_config is not supported here/,
  );
});
