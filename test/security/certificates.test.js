'use strict';

const { execFile } = require('node:child_process');
const { X509Certificate } = require('node:crypto');
const { once } = require('node:events');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { inspect, promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, SecretType, XdsChannelCredentials, XdsClient, register } = require('xds-mesh');
const { ControlPlane, ManualClock, cluster, service, withTtl } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { startMesh, testBothVariants } = require('../support/mesh');

const ORDERS = 'spiffe://shop.test/orders';
const ADS = { ads: {} };
const ca = createAuthority();
const issue = (commonName, options) => ca.issue({ commonName, ...options });
const inline = text => ({ inline_string: text });

const secret = (name, fields) => ({ '@type': SecretType.typeUrl, name, ...fields });
const pairOf = ({ cert, key }) => ({ certificate_chain: inline(cert), private_key: inline(key) });
const ownSecret = pair => secret('own', { tls_certificate: pairOf(pair) });
const rootsSecret = fields =>
  secret('roots', { validation_context: { trusted_ca: inline(ca.cert), ...fields } });
const uri = exact => ({ match_typed_subject_alt_names: [{ san_type: 'URI', matcher: { exact } }] });

const FROM_PROVIDER = {
  tls_certificate_provider_instance: { instance_name: 'default' },
  validation_context: { ca_certificate_provider_instance: { instance_name: 'default' } },
};
const fromSds = (sds_config, defaults = {}) => ({
  tls_certificate_sds_secret_configs: [{ name: 'own', sds_config }],
  combined_validation_context: {
    default_validation_context: defaults,
    validation_context_sds_secret_config: { name: 'roots', sds_config },
  },
});
const secured = common_tls_context => ({
  transport_socket: {
    name: 'envoy.transport_sockets.tls',
    typed_config: {
      '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext',
      common_tls_context,
    },
  },
});

/** A directory laid out as Kubernetes mounts a secret. */
function mount(t) {
  const dir = fs.mkdtempSync(path.join(os.tmpdir(), 'certs-'));
  t.teardown(() => fs.rmSync(dir, { recursive: true, force: true }));
  const at = name => path.join(dir, 'current', name);
  const swap = ({ cert, key }) => {
    const next = fs.mkdtempSync(path.join(dir, 'v'));
    for (const [name, text] of Object.entries({ cert, key, ca: ca.cert })) {
      fs.writeFileSync(path.join(next, name), text);
    }
    fs.symlinkSync(next, path.join(dir, 'next'));
    fs.renameSync(path.join(dir, 'next'), path.join(dir, 'current'));
  };
  const provider = config => ({
    default: {
      plugin_name: 'file_watcher',
      config: {
        certificate_file: at('cert'),
        private_key_file: at('key'),
        ca_certificate_file: at('ca'),
        ...config,
      },
    },
  });
  return { dir, at, swap, provider };
}

/** A client, and a backend that demands a certificate and answers with the name on it. */
async function start(t, tls, options = {}) {
  const {
    providers,
    bootstrapOf,
    pushed = [],
    server = issue('orders', { uri: [ORDERS] }),
  } = options;
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const pair = { cert_chain: Buffer.from(server.cert), private_key: Buffer.from(server.key) };
  const nameCaller = (_, call) =>
    new grpc.ServerInterceptingCall(call, {
      sendMessage: (_, next) =>
        next(Buffer.from(call.getAuthContext().sslPeerCertificate.subject.CN)),
    });
  const backend = await startBackend(t, 'orders', {
    credentials: grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), [pair], true),
    serverOptions: { interceptors: [nameCaller] },
  });
  await controlPlane.push(service('orders', [backend.address], { cluster: secured(tls) }), pushed);
  const clock = new ManualClock();
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: bootstrapOf?.(controlPlane) ?? {
      ...controlPlane.bootstrap(options),
      certificate_providers: providers,
    },
    logger: { warn: message => warnings.push(message) },
    clock,
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  const dial = () =>
    createCaller(t, 'xds:///orders', {
      credentials: new XdsChannelCredentials(grpc.credentials.createInsecure()),
    });
  const caller = dial();
  /** The name that a new connection shows, or why none can be made. */
  const connect = async () => {
    const fresh = dial();
    const { name, details } = await fresh.call();
    fresh.close();
    return name ?? details;
  };
  // Its call keeps the cluster, and so its certificates, in use between the others.
  const first = await caller.call();
  return {
    controlPlane,
    backend,
    xds,
    clock,
    warnings,
    caller,
    connect,
    first: first.name ?? first.details,
  };
}

/** Renews the certificate twice while calls run, on one lasting connection and on new ones. */
async function rotateUnderLoad(t, { caller, connect, first }, renew) {
  t.equal(first, 'v1');
  const load = caller.startLoad();
  for (const name of ['v2', 'v3']) {
    await renew(issue(name));
    t.equal(await connect(), name);
    await load.more(10);
  }
  await load.stop();
  t.same(load.failures, []);
  t.same(Object.keys(load.answers), ['v1'], 'the open connection is left alone');
}

t.test('each swap of a symlink reaches new connections, and fails no call', async t => {
  const files = mount(t);
  files.swap(issue('v1'));
  const mesh = await start(t, FROM_PROVIDER, { providers: files.provider() });
  await rotateUnderLoad(t, mesh, async pair => {
    const before = await mesh.connect();
    files.swap(pair);
    mesh.clock.advance(599_000);
    t.equal(await mesh.connect(), before, 'the default interval is 600 s');
    mesh.clock.advance(1000);
  });
  t.same(mesh.warnings, []);
});

t.test('damaged files keep the last good pair; missing, expired or removed ones fail', async t => {
  const files = mount(t);
  const providers = files.provider({ refresh_interval: '1s' });
  const { connect, clock, warnings, first } = await start(t, FROM_PROVIDER, { providers });
  t.match(first, /certificate_file ".*cert" does not exist/);
  files.swap(issue('v1'));
  t.equal(await connect(), 'v1');

  const v2 = issue('v2');
  clock.advance(1000);
  fs.writeFileSync(files.at('cert'), v2.cert.slice(0, 200));
  t.equal(await connect(), 'v1');
  t.match(warnings.at(-1), /last good TLS files: certificate_file .* cut short/);
  fs.writeFileSync(files.at('cert'), v2.cert);
  t.equal(await connect(), 'v1');
  t.match(warnings.at(-1), /private_key_file .* does not match certificate_file/);
  fs.writeFileSync(files.at('key'), v2.key);
  t.equal(await connect(), 'v2');

  clock.advance(1000);
  files.swap(issue('old', { notAfter: Date.now() - 60_000 }));
  t.match(await connect(), /certificate_file .* expired at 2/);
  files.swap(issue('v3'));
  t.equal(await connect(), 'v3', 'an expired certificate does not wait for the interval');

  clock.advance(1000);
  fs.rmSync(files.at('key'));
  const setChanged = ms => fs.utimesSync(files.at('.'), new Date(), new Date(Date.now() + ms));
  setChanged(60_000);
  t.equal(await connect(), 'v3', 'a file that has only just gone may be on its way back');
  setChanged(-60_000);
  t.match(await connect(), /private_key_file .* does not exist/);
});

t.test('a provider that cannot be used matters only to a cluster that names it', async t => {
  const providers = { default: { plugin_name: 'vault', config: 7 } };
  const { first, controlPlane } = await start(t, FROM_PROVIDER, { providers });
  t.match(first, 'plugin "vault" is not supported');
  t.notOk((await controlPlane.push(cluster('orders'))).errorDetail);

  const files = mount(t);
  files.swap(issue('v1'));
  const rootless = await start(t, FROM_PROVIDER, {
    providers: files.provider({ ca_certificate_file: null }),
  });
  t.match(rootless.first, 'provider "default" has no ca_certificate_file');
});

t.test('a SPIFFE bundle map ties each trust domain to its own roots', async t => {
  const other = createAuthority();
  const bundle = ({ cert }) => ({
    keys: [
      { kty: 'EC', use: 'jwt-svid' },
      { kty: 'EC', use: 'x509-svid', x5c: [new X509Certificate(cert).raw.toString('base64')] },
    ],
  });
  const both = { 'shop.test': bundle(ca), 'other.test': bundle(other) };
  const files = mount(t);
  files.swap(issue('v1'));
  const providers = files.provider({ spiffe_trust_bundle_map_file: files.at('map') });
  for (const [server, trust_domains, expected] of [
    [ca.intermediate().issue({ uri: [ORDERS] }), both, /^v1$/],
    [other.issue({ uri: ['spiffe://other.test/a'] }), both, /^v1$/],
    [other.issue({ uri: [ORDERS] }), both, /not a leaf issued by its own trust domain/],
    [ca.issue({ uri: ['spiffe://third.test/a'] }), both, /not in the SPIFFE bundle map/],
    [ca.issue({ uri: [ORDERS, `${ORDERS}2`] }), both, /has 2 URI names/],
    [ca.issue({ uri: ['spiffe://shop.test/a/../b'] }), both, /is not a SPIFFE ID/],
    [ca.issue({ uri: [ORDERS] }), {}, /not from a trusted CA/],
    [
      ca.issue({ uri: [ORDERS] }),
      { ...both, bad: { keys: [{ use: 'x509-svid' }] } },
      /"bad"\].keys\[0\].x5c/,
    ],
  ]) {
    fs.writeFileSync(files.at('map'), `\ufeff${JSON.stringify({ trust_domains })}\r\n`);
    t.match((await start(t, FROM_PROVIDER, { providers, server })).first, expected);
  }
});

testBothVariants(t, 'SDS rotates under load, and a bad secret is NACKed', async (t, apiType) => {
  const pushed = [ownSecret(issue('v1')), rootsSecret()];
  const mesh = await start(t, fromSds(ADS), { apiType, pushed });
  const { controlPlane, connect, clock } = mesh;
  t.same(controlPlane.subscriptions(SecretType), ['own', 'roots']);
  await rotateUnderLoad(t, mesh, pair => controlPlane.push(ownSecret(pair)));

  const v4 = issue('v4');
  const named = { certificate_chain: inline(v4.cert), private_key: { filename: '/tls/key.pem' } };
  for (const [bad, problem] of [
    [ownSecret({ ...v4, key: issue('v5').key }), 'private_key does not match certificate_chain'],
    [
      ownSecret({ ...v4, cert: v4.cert.slice(0, 200) }),
      'certificate_chain holds a certificate that is cut',
    ],
    [secret('own', { generic_secret: { secret: inline('a') } }), 'tls_certificate is required'],
    [secret('own', { tls_certificate: named }), 'filename needs trusted_xds_server'],
    [rootsSecret({ trusted_ca: undefined }), 'has no trusted_ca'],
  ]) {
    t.match((await controlPlane.push(bad)).errorDetail?.message, problem);
    t.equal(await connect(), 'v3');
  }

  await controlPlane.push(
    rootsSecret(),
    ownSecret(issue('old', { notAfter: Date.now() - 60_000 })),
  );
  t.match(await connect(), 'Secret "own" expired at');
  await controlPlane.push(withTtl(ownSecret(v4), 5000));
  t.equal(await connect(), 'v4');
  clock.advance(5000);
  t.match(await connect(), /Secret "own" expired: .* TTL/);
});

t.test('a removed secret fails new connections, even where deletions are ignored', async t => {
  const pushed = [ownSecret(issue('v1')), rootsSecret()];
  const options = { apiType: 'DELTA_GRPC', serverFeatures: ['ignore_resource_deletion'], pushed };
  const { controlPlane, connect, caller } = await start(t, fromSds(ADS), options);
  await controlPlane.remove(pushed[1]);
  t.match(await connect(), 'Secret "roots" was removed');
  t.equal(await caller.whoAnswers(), 'v1');
  await controlPlane.push(pushed[1]);
  t.equal(await connect(), 'v1');
});

t.test('SAN matchers from SDS are enforced, joined to the default ones', async t => {
  const own = ownSecret(issue('v1'));
  const wrong = uri('spiffe://shop.test/other');
  for (const [defaults, dynamic, expected] of [
    [{}, wrong, /subject alternative name.*shop.test\/orders/],
    [wrong, {}, /subject alternative name.*shop.test\/orders/],
    [wrong, uri(ORDERS), /^v1$/],
    [uri(ORDERS), wrong, /^v1$/],
    [{ trusted_ca: inline(ca.cert) }, { trusted_ca: undefined }, /^v1$/],
    [
      { trusted_ca: inline(ca.cert) },
      { trusted_ca: inline(createAuthority().cert) },
      /not from a trusted CA/,
    ],
  ]) {
    const { first } = await start(t, fromSds(ADS, defaults), {
      pushed: [own, rootsSecret(dynamic)],
    });
    t.match(first, expected);
  }
  const { controlPlane, connect } = await start(t, fromSds(ADS), { pushed: [own, rootsSecret()] });
  await controlPlane.push(rootsSecret(wrong));
  t.match(await connect(), 'subject alternative name', 'a change of matchers alone takes effect');
});

testBothVariants(
  t,
  'an agent on a Unix socket serves secrets that name files',
  async (t, api_type) => {
    const files = mount(t);
    files.swap(issue('v1'));
    const naming = key =>
      secret('own', {
        tls_certificate: {
          certificate_chain: { filename: files.at('cert') },
          private_key: { filename: files.at(key) },
        },
      });
    const agent = await ControlPlane.start({ path: path.join(files.dir, 'sds') });
    t.teardown(() => agent.close());
    await agent.push(naming('key'), rootsSecret());
    const bootstrapOf = controlPlane => {
      const bootstrap = controlPlane.envoyBootstrap();
      const [socket] = agent.envoyBootstrap().static_resources.clusters;
      bootstrap.static_resources.clusters.push({ ...socket, name: 'agent' });
      return bootstrap;
    };
    const grpc_services = [{ envoy_grpc: { cluster_name: 'agent' } }];
    const mesh = await start(t, fromSds({ api_config_source: { api_type, grpc_services } }), {
      bootstrapOf,
    });
    await rotateUnderLoad(t, mesh, files.swap);
    t.match(agent.requests[0].method, /^(Stream|Delta)Secrets$/);

    t.match(
      (await agent.push(naming('ca'))).errorDetail?.message,
      'holds no complete PEM private key',
    );
    await agent.stop();
    t.equal(await mesh.connect(), 'v3', 'the secrets outlast their server');
  },
);

t.test('an Envoy bootstrap offers static secrets, and asks for all that ADS serves', async t => {
  const bootstrapOf = controlPlane => {
    const bootstrap = controlPlane.envoyBootstrap();
    const secrets = [ownSecret(issue('v1')), rootsSecret()];
    bootstrap.static_resources.secrets = secrets.map(each => ({ ...each, '@type': undefined }));
    return bootstrap;
  };
  const { first, controlPlane } = await start(t, fromSds(undefined), { bootstrapOf });
  t.equal(first, 'v1');
  t.same(controlPlane.subscriptions(SecretType), []);
  const unused = cluster('unused', secured(fromSds(ADS)));
  await controlPlane.push(unused);
  await until(() => controlPlane.subscriptions(SecretType).join() === 'own,roots');
  await controlPlane.remove(unused);
  await controlPlane.waitForUnsubscription(SecretType, 'own');
});

testBothVariants(
  t,
  'a generic secret can be watched, and is not remembered',
  async (t, apiType) => {
    const { controlPlane, xds, clock } = await startMesh(t, { apiType, manualClock: true });
    const bytes = Buffer.from([0, 255, 128]);
    await controlPlane.push(
      secret('token', { generic_secret: { secret: inline('abc123') } }),
      secret('keys', {
        generic_secret: { secrets: { hmac: { inline_bytes: bytes.toString('base64') } } },
      }),
    );
    const [keys] = await once(xds.watch(SecretType, 'keys'), 'update');
    t.same(keys.secrets.get('hmac').bytes(), bytes);
    for (let round = 0; round < 2; round++) {
      const watch = xds.watch(SecretType, 'token');
      let token;
      watch.on('update', value => (token = value));
      // The second time, the server never hears that the first watch has ended.
      await until(() => token ?? void clock.advance(round ? 2 : 0));
      t.equal(token.secret.text(), 'abc123');
      watch.close();
      await Promise.resolve();
    }
    await controlPlane.waitForUnsubscription(SecretType, 'token');
    await controlPlane.stop();
    const seen = [];
    const watch = xds.watch(SecretType, 'token').on('update', value => seen.push(value));
    await until(() => (clock.advance(1000), xds.dump().servers[0].error));
    t.same(seen, []);
    watch.close();
  },
);

t.test('no key or token shows in a dump, a log, a NACK or util.inspect', async t => {
  const own = issue('v1');
  const tls = {
    tls_certificates: [pairOf(own)],
    validation_context: { trusted_ca: inline(ca.cert) },
  };
  const pushed = [
    ownSecret(own),
    secret('token', { generic_secret: { secret: inline('hunter2') } }),
  ];
  const { first, xds, controlPlane, caller, warnings } = await start(t, tls, { pushed });
  t.equal(first, 'v1');
  const watches = [
    xds.watch(SecretType, 'own'),
    xds.watch(SecretType, 'token'),
    xds.watch(ClusterType, 'orders'),
  ];
  const values = await Promise.all(watches.map(watch => once(watch, 'update')));
  const wrong = { ...own, cert: issue('v2').cert };
  const bad = cluster('orders', secured({ ...tls, tls_certificates: [pairOf(wrong)] }));
  const { replies } = await controlPlane.push(bad, ownSecret(wrong));
  t.equal(
    replies.filter(({ errorDetail }) => /does not match/.test(errorDetail?.message)).length,
    2,
  );
  const all = { depth: 14, showHidden: true, maxStringLength: null, maxArrayLength: null };
  const shown = inspect([xds, xds.dump(), watches, values, replies, warnings, caller.channel], all);
  for (const text of [own.key.split('\n')[2], 'hunter2']) {
    t.notOk(`${shown}${JSON.stringify(values)}`.includes(text));
  }
});

t.test('a process that has used a provider exits by itself', async t => {
  const files = mount(t);
  files.swap(issue('v1'));
  const providers = files.provider({ refresh_interval: '0.01s' });
  const { controlPlane } = await start(t, FROM_PROVIDER, { providers });
  const program = `
    const grpc = require('@grpc/grpc-js');
    const { XdsChannelCredentials, register } = require('xds-mesh');
    register();
    const credentials = new XdsChannelCredentials(grpc.credentials.createInsecure());
    const client = new grpc.Client('xds:///orders', credentials, { 'grpc.enable_http_proxy': 0 });
    client.makeUnaryRequest('/a.B/C', Buffer.from, String, '', (e, name) => console.log(e ?? name));`;
  const bootstrap = JSON.stringify({
    ...controlPlane.bootstrap(),
    certificate_providers: providers,
  });
  const { stdout } = await promisify(execFile)(process.execPath, ['-e', program], {
    cwd: __dirname,
    env: { GRPC_XDS_BOOTSTRAP_CONFIG: bootstrap },
    timeout: 15_000,
  });
  t.equal(stdout, 'v1\n');
});
