'use strict';

const https = require('node:https');
const t = require('tap');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { chainOf, edge, socketListener, startGateway, typed } = require('../support/gateway');

const TLS = 'envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext';
const shop = createAuthority();
const other = createAuthority({ commonName: 'Other' });
const own = shop.issue({ ip: ['127.0.0.1'], dns: ['edge'] });
const named = (issuer, name, more) => issuer.issue({ uri: [`spiffe://shop/${name}`], ...more });
const [web, ads, stranger] = [named(shop, 'web'), named(shop, 'ads'), named(other, 'web')];
const trusted_ca = { inline_string: shop.cert };
const only = name => ({
  match_typed_subject_alt_names: [{ san_type: 'URI', matcher: { exact: `spiffe://shop/${name}` } }],
});

const secured = (context, settings) =>
  socketListener(
    chainOf(settings, { transport_socket: { name: 'tls', typed_config: typed(TLS, context) } }),
  );
const validating = (validation_context, more) => ({
  common_tls_context: { validation_context },
  ...more,
});

/** Its server lets in anyone, and verifies the certificates of both authorities. */
async function start(t, listener) {
  const options = {
    ...own,
    ca: [shop.cert, other.cert],
    requestCert: true,
    rejectUnauthorized: false,
  };
  const serve = handler => https.createServer(options, handler);
  const gateway = await startGateway(t, listener, { serve, skipFilters: [TLS] });
  const as = init => gateway.send('/', { transport: https, ca: shop.cert, ...init });
  const statuses = (...inits) => Promise.all(inits.map(async init => (await as(init)).status));
  return { ...gateway, as, statuses };
}

t.test("callers are held to the Listener's roots and names, whatever the server takes", async t => {
  const required = { require_client_certificate: true };
  const expired = named(shop, 'web', { notAfter: Date.now() - 60_000 });
  const forServers = named(shop, 'web', { purposes: ['server'] });
  const withBorrowedChain = { ...stranger, cert: stranger.cert + shop.cert };
  const callers = [web, ads, {}, stranger, withBorrowedChain, expired, forServers];
  for (const [context, admitted] of [
    [validating({ trusted_ca, ...only('web') }, required), 1],
    [validating({ trusted_ca, ...only('web') }), 1],
    [validating({ trusted_ca }, required), 2],
    [validating({ trusted_ca }), 3],
  ]) {
    const { statuses } = await start(t, secured(context));
    t.same(
      await statuses(...callers),
      callers.map((_, i) => (i < admitted ? 200 : 403)),
    );
  }
});

t.test('an upgrade, and a connection that is already open, are held to them too', async t => {
  const listener = name =>
    secured(validating({ trusted_ca, ...only(name) }), {
      upgrade_configs: [{ upgrade_type: 'a' }],
    });
  const { statuses, controlPlane, errors } = await start(t, listener('web'));
  const headers = { connection: 'upgrade', upgrade: 'a' };
  t.same(await statuses({ ...web, headers }, { ...ads, headers }), [200, 403]);
  t.match(errors[0].message, /no accepted subject alternative name.*spiffe:\/\/shop\/ads/);

  const agent = new https.Agent({ keepAlive: true, maxSockets: 1 });
  t.teardown(() => agent.destroy());
  t.same(await statuses({ ...web, agent }), [200]);
  await controlPlane.push(listener('ads'));
  await until(async () => (await statuses(ads))[0] === 200);
  t.same(await statuses({ ...web, agent }), [403]);
});

t.test('a caller under an intermediate is let in, when it resumes its session too', async t => {
  const settings = {
    forward_client_cert_details: 'SANITIZE_SET',
    set_current_client_cert_details: { chain: true, issuer: true, dns: true },
  };
  const { as, server } = await start(t, secured(validating({ trusted_ca }), settings));
  const resumed = [];
  server.on('secureConnection', socket => resumed.push(socket.isSessionReused()));
  const caller = {
    ...named(shop.intermediate(), 'web', { dns: ['web'] }),
    agent: new https.Agent(),
  };
  const [first, second] = [await as(caller), await as(caller)];
  t.same([first.status, second.status, resumed], [200, 200, [false, true]]);
  const described = first.seen.headers['x-forwarded-client-cert'];
  t.equal(decodeURIComponent(/Chain="(.*?)"/.exec(described)[1]), caller.cert);
  t.match(described, /;DNS=web;Issuer="CN=Test intermediate CA"$/);
});

t.test('roots and names may come by SDS', async t => {
  const secret = (ca, name) =>
    typed('envoy.extensions.transport_sockets.tls.v3.Secret', {
      name: 'callers',
      validation_context: { trusted_ca: { inline_string: ca.cert }, ...only(name) },
    });
  const validation_context_sds_secret_config = { name: 'callers', sds_config: { ads: {} } };
  const { statuses, controlPlane } = await start(
    t,
    secured({ common_tls_context: { validation_context_sds_secret_config } }),
  );
  const waiting = statuses(web, ads, stranger, {});
  await controlPlane.push(secret(shop, 'web'));
  t.same(await waiting, [200, 403, 403, 403]);
  await controlPlane.push(secret(other, 'web'));
  await until(async () => (await statuses(stranger))[0] === 200);
  t.same(await statuses(web), [403]);
});

t.test("callers need the Listener's version of TLS, and SNI if it says so", async t => {
  const common_tls_context = { tls_params: { tls_minimum_protocol_version: 'TLSv1_3' } };
  const { statuses } = await start(t, secured({ common_tls_context, require_sni: true }));
  const servername = 'edge';
  t.same(
    await statuses({ servername }, { servername, maxVersion: 'TLSv1.2' }, {}),
    [200, 403, 403],
  );
});

t.test('a check of callers that a gateway cannot make refuses them all', async t => {
  const tls = secured(validating({ trusted_ca }));
  for (const [listener, cause] of [
    [secured(validating({ trusted_ca, crl: { inline_string: 'a' } })), /validation_context.crl/],
    [
      secured(validating({ trusted_ca, verify_certificate_spki: ['a'] })),
      /verify_certificate_spki/,
    ],
    [secured(validating(only('web'))), /trusted_ca/],
    [secured({ common_tls_context: { tls_params: { cipher_suites: ['a'] } } }), /cipher_suites/],
    [{ ...tls, api_listener: edge().api_listener }, /both an api_listener and/],
  ]) {
    const { statuses, errors } = await start(t, listener);
    t.same(await statuses(web), [503]);
    t.match(errors[0].message, cause);
  }
});
