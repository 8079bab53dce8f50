'use strict';

const { execFile } = require('node:child_process');
const http2 = require('node:http2');
const tls = require('node:tls');
const { Duplex } = require('node:stream');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsChannelCredentials, XdsServer } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient, register } = require('xds-mesh/linkerd');
const { ControlPlane, service } = require('xds-mesh/testing');
const { check, listen, NO_PANIC, startChecked } = require('../health/support');
const { DEFAULT_PATH, refusingAddress, startBackend } = require('../support/backend');
const { createCaller } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { startLinkerd } = require('../support/linkerd');
const { startMesh } = require('../support/mesh');
const { ca, listing, startTlsServer, upstreamTls } = require('./support');

const { createInsecure, createSsl, createFromMetadataGenerator } = grpc.credentials;
const ownTls = (roots = ca) => createSsl(Buffer.from(roots.cert));
const token = createFromMetadataGenerator((_, done) =>
  done(null, grpc.Metadata.fromHttp2Headers({ authorization: 'secret' })),
);
const named = { trust: { match_subject_alt_names: [{ exact: 'orders' }] } };
const secured = (name, backend, options = named) =>
  service(name, [backend], { cluster: { transport_socket: upstreamTls(options) } });

for (const profile of ['grpc', 'envoy']) {
  t.test(`a channel with insecure credentials uses its cluster's TLS (${profile})`, async t => {
    const { controlPlane, client, warnings } = await startMesh(t, { profile });
    const plain = await startBackend(t, 'plain');
    const impostor = await startTlsServer(t, { dns: ['other'] });
    await controlPlane.push(
      secured('orders', await startTlsServer(t, { dns: ['orders'] })),
      secured('plain', plain),
      secured('impostor', impostor),
    );
    t.equal(await client.whoAnswers('orders'), 'ok');
    t.match((await client.failure('plain')).details, /serving plaintext/);
    t.match((await client.failure('impostor')).details, /it has DNS "other"; expected "orders"/);
    t.strictSame([plain.calls, impostor.seen, warnings], [[], [], []]);
  });
}

t.test("a call offers its cluster's ALPN, by which a sidecar knows it", async t => {
  const { controlPlane, client } = await startMesh(t);
  let offered;
  const ALPNCallback = ({ protocols }) => (offered = protocols).at(-1);
  const server = tls.createServer({ ...ca.issue(), ALPNCallback }, socket => socket.destroy());
  await controlPlane.push(secured('orders', await listen(t, server), { alpn: ['istio,http/1.1'] }));
  await client.failure('orders');
  t.strictSame(offered, ['istio', 'h2']);
});

t.test("Istio's proxyless clients offer what a PERMISSIVE sidecar looks for", async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const node = { id: 'web', metadata: { GENERATOR: 'grpc' } };
  const { xds, client } = await startMesh(t, { bootstrap: controlPlane.bootstrap({ node }) });
  const offered = {};
  for (const name of ['orders:7070', 'cart:8080']) {
    const ALPNCallback = ({ protocols }) => (offered[name] = protocols).at(-1);
    const server = tls.createServer({ ...ca.issue(), ALPNCallback }, socket => socket.destroy());
    await controlPlane.push(secured(name, await listen(t, server)));
  }
  const dispatcher = new MeshDispatcher({ client: xds });
  t.teardown(() => dispatcher.close());
  await client.failure('orders:7070');
  await t.rejects(dispatcher.request({ origin: 'http://cart:8080', path: '/', method: 'GET' }));
  t.strictSame(offered, {
    'orders:7070': ['istio-h2', 'istio', 'h2'],
    'cart:8080': ['istio-http/1.1', 'istio', 'http/1.1'],
  });
});

t.test(
  "a channel's own TLS runs inside its cluster's, and both must accept the server",
  async t => {
    const { controlPlane, dial } = await startMesh(t);
    const own = createAuthority();
    const application = await startTlsServer(t, {}, own.issue({ dns: ['both', 'misnamed'] }));
    const sidecar = await listen(
      t,
      tls.createServer(ca.issue({ dns: ['orders'] }), socket =>
        application.server.emit('connection', Duplex.from({ readable: socket, writable: socket })),
      ),
    );
    const single = await startTlsServer(t, { dns: ['orders', 'single'] });
    const otherName = { trust: { match_subject_alt_names: [{ exact: 'other' }] } };
    await controlPlane.push(
      secured('both', sidecar),
      secured('misnamed', sidecar, otherName),
      secured('single', single),
    );
    const failure = async (name, credentials) =>
      (await dial(name, { credentials }).failure()).details;
    t.match(await failure('both', ownTls(ca)), /channel's own TLS inside it did not/);
    t.match(await failure('misnamed', ownTls(own)), /expected "other"/);
    t.match(
      await failure('single', ownTls(ca)),
      /wrap the channel's credentials in XdsChannelCred/,
    );
    t.strictSame([application.seen, single.seen], [[], []]);
    t.equal(await dial('both', { credentials: ownTls(own) }).whoAnswers(), 'ok');
    const credentials = new XdsChannelCredentials(ownTls(own));
    t.equal(await dial('single', { credentials }).whoAnswers(), 'ok');
  },
);

t.test('if grpc-js connects without us, calls fail rather than go in plaintext', async t => {
  const { controlPlane, dial } = await startMesh(t);
  const plain = await startBackend(t, 'plain');
  await controlPlane.push(secured('orders', plain));
  for (const member of ['secureConnector', 'connector']) {
    for (const credentials of [createInsecure(), new XdsChannelCredentials(createInsecure())]) {
      const caller = dial('orders', { credentials });
      const pool = caller.channel.internalChannel.subchannelPool;
      const create = pool.getOrCreateSubchannel.bind(pool);
      pool.getOrCreateSubchannel = (...args) => {
        const subchannel = create(...args);
        const kept = subchannel[member];
        return Object.defineProperty(subchannel, member, { get: () => kept, set() {} });
      };
      t.match((await caller.failure()).details, /cannot connect securely/, member);
    }
  }
  t.strictSame(plain.calls, []);
});

t.test('a grpc-js that lacks a private member fails calls, and names its version', async t => {
  const { controlPlane, dial } = await startMesh(t);
  const plain = await startBackend(t, 'plain');
  const secure = await startTlsServer(t, { dns: ['orders'] });
  await controlPlane.push(
    service('plain', [plain]),
    secured('misled', plain),
    secured('secure', secure),
  );
  const { version } = require('@grpc/grpc-js/package.json');
  // Each hides a member from us, while grpc-js goes on working, as after a rename.
  const renamed = member => subchannel => {
    const connect = subchannel.startConnectingInternal;
    const kept = subchannel[member];
    subchannel[member] = undefined;
    subchannel.startConnectingInternal = () => {
      subchannel[member] = kept;
      connect.call(subchannel);
      subchannel[member] = undefined;
    };
  };
  const transportWithout = member => subchannel => {
    const connect = subchannel.connector.connect.bind(subchannel.connector);
    subchannel.connector.connect = async (...args) =>
      Object.assign(await connect(...args), { [member]: undefined });
  };
  // The member is still there, but setting it has no effect.
  const frozen = member => subchannel => {
    const kept = subchannel[member];
    Object.defineProperty(subchannel, member, { get: () => kept, set() {} });
  };
  for (const [name, member, change, cause = `no private member ${member}`] of [
    ['misled', 'connector', renamed],
    ['misled', 'secureConnector', frozen, "it connected without the mesh's TLS"],
    ['plain', 'createCall', renamed],
    ['plain', 'getAuthContext', transportWithout],
    ['secure', 'userAgent', transportWithout],
  ]) {
    const caller = dial(name, { credentials: createInsecure() });
    const { internalChannel } = caller.channel;
    const pool = (internalChannel.subchannelPool =
      new internalChannel.subchannelPool.constructor());
    const create = pool.getOrCreateSubchannel.bind(pool);
    pool.getOrCreateSubchannel = (...args) => {
      const subchannel = create(...args);
      change(member)(subchannel);
      return subchannel;
    };
    const { details } = await caller.failure();
    t.match(details, `cannot use @grpc/grpc-js ${version}`, member);
    t.match(details, cause, member);
  }
  t.strictSame([plain.calls, secure.seen], [[], []]);
});

t.test("a grpc-js that hides a channel's credentials is sent no call or probe", async t => {
  const { controlPlane, dial, xds } = await startMesh(t, { profile: 'envoy' });
  const plain = await startBackend(t, 'plain');
  const probed = await startChecked(t, 'probed');
  await controlPlane.push(
    service('plain', [plain]),
    service('probed', [probed], { cluster: { health_checks: [check()], ...NO_PANIC } }),
  );
  const failureOf = name => {
    const caller = dial(name, { credentials: createInsecure() });
    const { internalChannel } = caller.channel;
    const { credentials, subchannelPool: pool } = internalChannel;
    internalChannel.credentials = undefined;
    internalChannel.subchannelPool = {
      getOrCreateSubchannel: (target, address, options) =>
        pool.getOrCreateSubchannel(target, address, options, credentials),
      unrefUnusedSubchannels: () => pool.unrefUnusedSubchannels(),
    };
    return caller.failure();
  };
  const cause = /cannot use @grpc.grpc-js .* no private member channel.credentials/;
  t.match((await failureOf('plain')).details, cause);
  t.strictSame(plain.calls, []);
  await failureOf('probed');
  const { endpoints } = xds.dump().clusters.find(({ name }) => name === 'probed');
  t.match(endpoints, [{ failingChecks: true }]);
  t.strictSame(probed.probes, []);
});

t.test('a grpc-js with no subchannel pool reaches no control plane', async t => {
  const { dial } = await startMesh(t);
  const { SubchannelPool } = require('@grpc/grpc-js/build/src/subchannel-pool');
  t.intercept(SubchannelPool.prototype, 'getOrCreateSubchannel', { value: undefined });
  t.match((await dial('orders').failure()).details, /cannot use .* member .*subchannelPool/);
});

t.test('a grpc-js that would send our targets to a proxy is not registered with', async t => {
  const program = `
    const proxying = require('@grpc/grpc-js/build/src/http_proxy');
    const { mapProxyName } = proxying;
    Object.defineProperty(proxying, 'mapProxyName', { get: () => mapProxyName, set() {} });
    require('xds-mesh').register();`;
  const env = { ...process.env, grpc_proxy: `http://${(await refusingAddress(t)).address}` };
  await t.rejects(promisify(execFile)(process.execPath, ['-e', program], { env, cwd: __dirname }), {
    stderr: /cannot use @grpc.grpc-js .* would send xds: targets to the proxy/,
  });
});

t.test('a grpc-js whose server hides its streams binds no port', async t => {
  const { xds } = await startMesh(t);
  const server = new XdsServer({ client: xds });
  t.teardown(() => server.forceShutdown());
  const kept = server.http2Servers;
  server.http2Servers = Object.fromEntries(
    ['get', 'set', 'delete', 'entries', 'keys'].map(name => [name, kept[name].bind(kept)]),
  );
  const insecure = grpc.ServerCredentials.createInsecure();
  t.throws(
    () => server.bindAsync('127.0.0.1:0', insecure, () => t.fail('it was bound')),
    /cannot use @grpc.grpc-js .* http2Servers/,
  );
});

for (const credentials of [createInsecure(), new XdsChannelCredentials(createInsecure())]) {
  t.test(
    `a single call's credentials go only over TLS (${credentials.constructor.name})`,
    async t => {
      const { controlPlane, dial } = await startMesh(t);
      const plain = await startBackend(t, 'plain');
      const secure = await startTlsServer(t, { dns: ['orders'] });
      const { port: port_value } = await refusingAddress(t);
      const additional_addresses = [
        { address: { socket_address: { address: '127.0.0.1', port_value } } },
      ];
      const cluster = { transport_socket: upstreamTls(named) };
      await controlPlane.push(
        service('plain', [plain]),
        service('plain-pair', [], { endpoints: listing(plain, { additional_addresses }) }),
        secured('secure', secure),
        service('secure-pair', [], {
          cluster,
          endpoints: listing(secure, { additional_addresses }),
        }),
      );
      const same = bytes => bytes;
      const call = ({ client }) =>
        new Promise(done =>
          client.makeUnaryRequest(
            DEFAULT_PATH,
            same,
            same,
            Buffer.alloc(0),
            { credentials: token },
            done,
          ),
        );
      for (const kind of ['', '-pair']) {
        t.equal(await call(dial(`secure${kind}`, { credentials })), null);
        t.equal(secure.seen.pop().headers.authorization, 'secret');
        const caller = dial(`plain${kind}`, { credentials });
        t.match(await call(caller), {
          code: grpc.status.UNAUTHENTICATED,
          details: /never sent in plain/,
        });
        t.equal(await caller.whoAnswers(), 'plain');
      }
      t.strictSame(
        plain.calls.map(({ metadata }) => metadata.authorization),
        [undefined, undefined],
      );
    },
  );
}

t.test("a channel's own TLS is not dropped for a Linkerd pod either", async t => {
  const linkerd = await startLinkerd(t);
  const backend = await linkerd.startBackend('blue');
  const path = 'orders.shop.svc.cluster.local:8080';
  linkerd.setEndpoints(path, [backend.endpoint]);
  const client = new LinkerdClient({ env: linkerd.env(), logger: { warn() {} } });
  t.teardown(() => client.close());
  register({ client });
  const caller = createCaller(t, `linkerd:///${path}`, { credentials: ownTls() });
  t.match((await caller.failure()).details, /channel's own TLS inside it did not/);
  t.strictSame(backend.calls, []);
});

t.test("health checks use a channel's own TLS where its calls do", async t => {
  const { controlPlane, dial } = await startMesh(t);
  const backend = await startTlsServer(t, { dns: ['own.orders.test'] });
  const probes = {
    'grpc.test': { grpc_health_check: {} },
    'http.test': { http_health_check: { path: '/healthz' } },
    'tcp.test': { tcp_health_check: {} },
  };
  for (const [name, probe] of Object.entries(probes)) {
    const cluster = { health_checks: [check(probe)], ...NO_PANIC };
    await controlPlane.push(service(name, [backend], { cluster }));
    const channelOptions = { 'grpc.ssl_target_name_override': 'own.orders.test' };
    for (const credentials of [ownTls(), new XdsChannelCredentials(ownTls()).compose(token)]) {
      t.equal(await dial(name, { credentials, channelOptions }).whoAnswers(), 'ok', name);
    }
  }
  const credentials = ownTls(createAuthority());
  await dial('tcp.test', { credentials }).untilFails(/health checks failed.*not from a trusted CA/);

  const paths = [];
  const server = http2.createServer((req, res) => res.end(void paths.push(req.url)));
  const health_check_config = { port_value: (await listen(t, server)).port };
  const probe = { http_health_check: { path: '/plain', codec_client_type: 'HTTP2' } };
  await controlPlane.push(
    service('own.orders.test', [], {
      endpoints: listing(backend, { health_check_config }),
      cluster: { health_checks: [check(probe)], ...NO_PANIC },
    }),
  );
  t.equal(await dial('own.orders.test', { credentials: ownTls() }).whoAnswers(), 'ok');
  t.strictSame(paths, ['/plain'], 'but not on another port');
});
