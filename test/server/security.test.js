'use strict';

const { once } = require('node:events');
const net = require('node:net');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsClient, XdsServerCredentials } = require('xds-mesh');
const { ControlPlane, ManualClock, serverListener, serverRoutes } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { testBothVariants } = require('../support/mesh');
const { scratch } = require('../support/scratch');
const { connect, createServer } = require('../support/xds-server');

const RBAC = 'type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC';
const WEB = 'spiffe://cluster.local/ns/shop/sa/web';
const ca = createAuthority();
const issueServer = commonName => ca.issue({ commonName, ip: ['127.0.0.1'] });
const as = (options, issuer = ca) => ({ ca: ca.cert, ...(options && issuer.issue(options)) });
const web = as({ uri: [WEB] });

const mtls = (validation, required = true) => ({
  require_client_certificate: required,
  common_tls_context: {
    tls_certificate_provider_instance: { instance_name: 'default' },
    validation_context: {
      ca_certificate_provider_instance: { instance_name: 'default' },
      ...validation,
    },
  },
});
const rules = (action, principal) => ({
  rules: { action, policies: { rule: { permissions: [{ any: true }], principals: [principal] } } },
});
const rbac = (name, config) => ({ name, typed_config: { '@type': RBAC, ...config } });

async function start(t, { apiType, credentials, serverOptions, template, files = true } = {}) {
  const file = scratch(t);
  const install = ({ cert, key }) => {
    for (const [name, text] of Object.entries({ cert, key, ca: ca.cert })) {
      file(name, text);
    }
  };
  if (files) install(issueServer('first'));
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const config = {
    certificate_file: file('cert'),
    private_key_file: file('key'),
    ca_certificate_file: file('ca'),
    refresh_interval: '1s',
  };
  const [clock, warnings] = [new ManualClock(), []];
  const xds = new XdsClient({
    bootstrap: {
      ...controlPlane.bootstrap({ apiType }),
      ...(template && { server_listener_resource_name_template: template }),
      certificate_providers: { default: { plugin_name: 'file_watcher', config } },
    },
    clock,
    logger: { warn: message => warnings.push(message) },
  });
  t.teardown(() => xds.close());
  const app = createServer(t, { controlPlane }, { client: xds, ...serverOptions });
  const port = await app.bind(credentials);
  const serve = async options => {
    const reply = await controlPlane.push(serverListener(port.address, options));
    t.equal(reply.errorDetail?.message, undefined);
    await port.bound;
  };
  const attempt = tls => connect(t, port.address, tls).call();
  const logged = pattern => until(() => warnings.some(line => pattern.test(line)), pattern);
  return { ...app, ...port, controlPlane, clock, install, serve, attempt, logged };
}

testBothVariants(t, 'mTLS lets in only the peers that the chain names', async (t, apiType) => {
  const { serve, attempt, logged, calls } = await start(t, { apiType });
  await serve({ tls: mtls({ match_subject_alt_names: [{ exact: WEB }] }) });
  t.equal(await attempt(web), WEB);
  t.same(calls[0].identity, { principals: [WEB], spiffeId: WEB });
  const refused = [
    [as({ uri: [WEB] }, createAuthority()), /not trusted/],
    [as({ uri: [WEB], notAfter: Date.now() - 60_000 }), /CERT_HAS_EXPIRED/],
    [as({ uri: [`${WEB}2`] }), /no accepted subject alternative name.*web2/],
    [as({ uri: [`spiffe://x, URI:${WEB}`] }), /spiffe:\/\/x, URI/],
    [as(), /did not return a certificate/],
    [undefined, /wrong version number|http request|unknown protocol/],
  ];
  for (const [tls, reason] of refused) {
    t.equal(await attempt(tls), 'closed', `${reason}`);
    await logged(reason);
  }
  t.equal(calls.length, 1);
});

t.test('an optional client certificate is still verified, and names its caller', async t => {
  const { serve, attempt } = await start(t);
  await serve({ tls: mtls({}, false) });
  t.equal(await attempt(as()), 'anonymous');
  t.equal(await attempt(as({ uri: [WEB] }, createAuthority())), 'closed');
  t.equal(await attempt(as({ dns: ['a.test', 'b.test'] })), 'a.test b.test');
  t.equal(await attempt(as({ commonName: 'a,b', organization: 'Shop' })), 'CN=a\\,b,O=Shop');
});

t.test('SAN matchers, even from SDS, cannot be passed by sending no certificate', async t => {
  const { controlPlane, serve, attempt } = await start(t);
  const names = { match_subject_alt_names: [{ exact: WEB }] };
  await controlPlane.push({
    '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret',
    name: 'roots',
    validation_context: { trusted_ca: { inline_string: ca.cert }, ...names },
  });
  const common_tls_context = {
    tls_certificate_provider_instance: { instance_name: 'default' },
    validation_context_sds_secret_config: { name: 'roots', sds_config: { ads: {} } },
  };
  for (const tls of [{ common_tls_context }, mtls(names, false)]) {
    await serve({ tls });
    t.equal(await attempt(web), WEB);
    t.equal(await attempt(as()), 'closed');
  }
});

t.test('rotation reaches new connections, and no session is resumed', async t => {
  const { serve, address, install, clock } = await start(t);
  await serve({ tls: mtls() });
  const visit = async options => {
    const { session, call } = connect(t, address, { ...web, ...options });
    await call();
    const { socket } = session;
    const name = socket.getPeerCertificate().subject?.CN;
    return { call, name, ticket: socket.getSession(), resumed: socket.isSessionReused() };
  };
  const first = await visit({ maxVersion: 'TLSv1.2' });
  t.match(await visit({ maxVersion: 'TLSv1.2', session: first.ticket }), {
    name: 'first',
    resumed: false,
  });
  install(issueServer('second'));
  await until(async () => {
    await clock.advance(1000);
    return (await visit()).name === 'second';
  });
  t.equal(await first.call(), WEB, 'an open connection is kept');
});

t.test('a missing certificate fails handshakes, and never means plaintext', async t => {
  const { serve, attempt, logged } = await start(t, { files: false });
  await serve({ tls: mtls() });
  t.same([await attempt(), await attempt(web)], ['closed', 'closed']);
  await logged(/refused a TLS handshake/);
});

t.test('a handshake that stalls is closed', async t => {
  const { serve, bound, attempt, clock, logged } = await start(t);
  await serve({ tls: mtls() });
  const socket = net.connect(await bound, '127.0.0.1').resume();
  await once(socket, 'connect');
  t.equal(await attempt(web), WEB);
  await Promise.all([once(socket, 'close'), clock.advance(10_000)]);
  await logged(/took over 10000 ms/);
});

t.test('the fallback credentials serve a chain that asks for no TLS', async t => {
  const { cert, key } = issueServer('own');
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const own = grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), [pair], true);
  const { serve, attempt } = await start(t, { credentials: new XdsServerCredentials(own) });
  await serve({
    filters: [rbac('allow', rules('ALLOW', { authenticated: { principal_name: { exact: WEB } } }))],
  });
  t.equal(await attempt(web), WEB);
  t.equal(await attempt(as({ uri: [`${WEB}2`] })), 'PERMISSION_DENIED');
  t.equal(await attempt(), 'closed');
});

t.test("a Listener's TLS is used whatever the port was bound with", async t => {
  const { serve, attempt } = await start(t, {
    credentials: grpc.ServerCredentials.createInsecure(),
  });
  await serve({ tls: mtls() });
  t.same([await attempt(), await attempt(as()), await attempt(web)], ['closed', 'closed', WEB]);
});

t.test("a Listener's TLS cannot lift the application's demand for a certificate", async t => {
  const { cert, key } = issueServer('own');
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const credentials = grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), [pair], true);
  const { serve, attempt, logged } = await start(t, { credentials });
  await serve({ tls: mtls({}, false) });
  t.equal(await attempt(as()), 'closed');
  await logged(/its credentials require a client certificate/);
  await serve({ tls: mtls({ match_subject_alt_names: [{ exact: WEB }] }) });
  t.same([await attempt(web), await attempt(as({ uri: [`${WEB}2`] }))], [WEB, 'closed']);
});

t.test('plaintext ends when a Listener asks for TLS, even before that one can serve', async t => {
  const { controlPlane, serve, address, attempt } = await start(t);
  await serve();
  const open = connect(t, address);
  t.equal(await open.call(), 'anonymous');
  await Promise.all([open.goaway(), serve({ tls: mtls(), routes: 'late' })]);
  t.same([await open.call(), await attempt()], ['closed', 'closed']);
  await controlPlane.push(serverRoutes('late'));
  t.equal(await attempt(web), WEB);
});

t.test(
  'a handler is told of the verified caller, and not of one that the caller names',
  async t => {
    const { serve, address, calls } = await start(t);
    const XFCC = 'x-forwarded-client-cert';
    const seenUnder = async connectionManager => {
      await serve({ tls: mtls(), connectionManager });
      await connect(t, address, web).call({ [XFCC]: 'URI=forged' });
      return calls.at(-1).call.metadata.get(XFCC).join();
    };
    t.equal(await seenUnder({}), '');
    const details = { set_current_client_cert_details: { uri: true } };
    const seen = await seenUnder({ forward_client_cert_details: 'SANITIZE_SET', ...details });
    t.match(seen, new RegExp(`^Hash=\\w+;URI=${WEB}$`));
  },
);

testBothVariants(
  t,
  "Istio's inbound Listener is enforced before interceptors",
  async (t, apiType) => {
    let intercepted = 0;
    const count = (_method, call) => (intercepted++, new grpc.ServerInterceptingCall(call));
    const template = 'xds.istio.io/grpc/lds/inbound/%s';
    const serverOptions = { interceptors: [count] };
    const { serve, address, attempt } = await start(t, { apiType, template, serverOptions });
    const identity = { instance_name: 'default', certificate_name: 'default' };
    const roots = { instance_name: 'default', certificate_name: 'ROOTCA' };
    const role = exact => ({ header: { name: 'X-Role', string_match: { exact } } });
    await serve({
      name: template.replace('%s', address),
      traffic_direction: 'INBOUND',
      chain: { name: 'inbound-mtls' },
      tls: {
        require_client_certificate: true,
        common_tls_context: {
          tls_certificate_certificate_provider_instance: identity,
          combined_validation_context: {
            validation_context_certificate_provider_instance: roots,
            default_validation_context: {},
          },
        },
      },
      filters: [
        rbac(
          'envoy.filters.http.rbac.DENY',
          rules('DENY', { or_ids: { ids: [role('guest'), role('a,b')] } }),
        ),
        rbac(
          'envoy.filters.http.rbac',
          rules('ALLOW', { authenticated: { principal_name: { exact: WEB } } }),
        ),
      ],
      routes: serverRoutes('inbound', [{ match: { prefix: '/' } }]),
    });
    const { call } = connect(t, address, web);
    t.equal(await call(), WEB);
    t.equal(await call({ 'x-role': 'guest' }), 'PERMISSION_DENIED');
    t.equal(
      await call({ 'x-role': ['a', 'b'] }),
      'PERMISSION_DENIED',
      'repeats are joined by commas',
    );
    t.equal(await call({ 'x-role': 'guest', ':path': '/no.Such/Method' }), 'PERMISSION_DENIED');
    t.equal(await attempt(as({ uri: [`${WEB}2`] })), 'PERMISSION_DENIED');
    t.equal(intercepted, 1);
  },
);

testBothVariants(t, "a route's RBAC override reaches open connections", async (t, apiType) => {
  const { controlPlane, serve, address, dial, logged } = await start(t, { apiType });
  await controlPlane.push(serverRoutes('in'));
  await serve({ routes: 'in', filters: [rbac('guard', rules('DENY', { any: true }))] });
  const { call } = connect(t, address);
  t.equal(await call(), 'PERMISSION_DENIED');
  t.notMatch((await dial().failure()).details, /rule|guard/);
  await logged(/"rule"/);
  const typed_per_filter_config = { guard: { '@type': `${RBAC}PerRoute` } };
  await controlPlane.push(serverRoutes('in', [{ typed_per_filter_config }]));
  t.equal(await call(), 'anonymous');
});
