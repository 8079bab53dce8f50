'use strict';

const { execFile } = require('node:child_process');
const tls = require('node:tls');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { request } = require('undici');
const { XdsChannelCredentials } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient, register } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { createCaller, until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const {
  endpoint,
  identityOf,
  outboundPolicy,
  startLinkerd,
  TRANSPORT_ALPN,
} = require('../support/linkerd');

const PATH = 'orders.shop.svc.cluster.local:8080';
const [WEB, ORDERS] = [identityOf('web'), identityOf('orders')];
const HOUR_MS = 3_600_000;

function join(t, linkerd, { variables, clock, ...channel } = {}) {
  const client = new LinkerdClient({ env: linkerd.env(variables), logger: { warn() {} }, clock });
  register({ client });
  const caller = createCaller(t, `linkerd:///${PATH}`, channel);
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => Promise.all([dispatcher.destroy(), client.close()]));
  const get = async () => (await request(`http://${PATH}/`, { dispatcher })).body.text();
  const httpFailure = () =>
    get().then(
      name => Promise.reject(new Error(`${name} answered`)),
      error => error,
    );
  /** Checks that both kinds of call fail at the identity stage. */
  const bothFail = async (code, message) => {
    t.match(await caller.failure(), { code: grpc.status.UNAVAILABLE, details: message });
    t.match(await httpFailure(), { stage: 'identity', code, message });
  };
  const identity = () => client.dump().linkerd.identity;
  return { client, caller, get, httpFailure, bothFail, identity };
}

/** A mesh with one pod. `describe` changes what discovery says of it. */
async function start(t, { pod, describe = each => each } = {}) {
  const linkerd = await startLinkerd(t);
  const backend = await linkerd.startBackend('blue', pod?.(linkerd));
  linkerd.setEndpoints(PATH, [describe(backend.endpoint, backend)]);
  return { linkerd, backend };
}

t.test('a meshed pod is called as its hints say', async t => {
  const inbound = { via: 'inbound', alpn: TRANSPORT_ALPN };
  for (const [mode, way, protocols] of [
    ['transport-header', inbound, ['http2', 'http1']],
    ['opaque', inbound, []],
    ['transparent', { via: 'application', alpn: false }],
  ]) {
    await t.test(mode, async t => {
      const { linkerd, backend } = await start(t, { pod: () => ({ mode }) });
      const { caller, get } = join(t, linkerd);
      t.same([await caller.whoAnswers(), await get()], ['blue', 'blue']);
      for (const [i, call] of backend.calls.entries()) {
        t.has(call, { ...way, clientId: WEB, servername: ORDERS, authority: PATH });
        const header = protocols && { port: backend.port, name: undefined, protocol: protocols[i] };
        t.same(call.header, header);
      }
      t.equal(backend.calls[0].headers[':scheme'], 'http');
      t.equal(linkerd.destination.requests[0].clientId, WEB, 'the controller sees who asks');
    });
  }
});

t.test('HTTP/2 requests follow the transport header too', async t => {
  const { linkerd, backend } = await start(t);
  const { metadata, protocol } = outboundPolicy(PATH);
  linkerd.outbound.set(PATH, { metadata, protocol: { http2: protocol.detect.http2 } });
  t.equal(await join(t, linkerd).get(), 'blue');
  t.has(backend.lastCall, { httpVersion: '2.0', clientId: WEB, header: { protocol: 'http2' } });
});

t.test('no header is sent to a port that did not agree to one', async t => {
  const { linkerd, backend } = await start(t, {
    describe: (_, { port }) => endpoint({ port: 1, inboundPort: port, identity: ORDERS }),
  });
  const { caller, get } = join(t, linkerd);
  t.same([await caller.whoAnswers(), await get()], ['blue', 'blue']);
  t.has(backend.lastCall, { secure: true, alpn: false });
});

t.test('a multicluster gateway is told the name and port of the service', async t => {
  const name = 'orders.shop.svc.east.local';
  const describe = each => ({ ...each, authorityOverride: { authorityOverride: `${name}:80` } });
  const { linkerd, backend } = await start(t, {
    describe: (_, { inbound }) => describe(endpoint({ port: inbound.port, identity: ORDERS })),
  });
  const { caller, get } = join(t, linkerd);
  t.same([await caller.whoAnswers(), await get()], ['blue', 'blue']);
  t.same(
    backend.calls.map(({ header }) => header),
    ['http2', 'http1'].map(protocol => ({ name, port: 80, protocol })),
  );
});

t.test('a URI identity must match exactly, and the server name is sent apart', async t => {
  const uri = 'spiffe://shop/orders';
  const { linkerd, backend } = await start(t, { pod: () => ({ identity: uri }) });
  const expecting = uri => ({
    ...backend.endpoint,
    tlsIdentity: { uriLikeIdentity: { uri }, serverName: { name: 'vm.shop' } },
  });
  linkerd.setEndpoints(PATH, [expecting(uri)]);
  const { caller } = join(t, linkerd);
  t.equal(await caller.whoAnswers(), 'blue');
  t.equal(backend.lastCall.servername, 'vm.shop');
  linkerd.setEndpoints(PATH, [expecting('spiffe://shop/Orders')]);
  t.ok(await caller.untilFails(/"spiffe:\/\/shop\/Orders".* is for "spiffe:\/\/shop\/orders"/));
});

t.test('a pod that cannot prove its identity is sent nothing', async t => {
  const stranger = createAuthority().issue({ dns: [ORDERS] });
  const cases = {
    'another name': [l => l.credentials(identityOf('db')), /certificate is for "db\.shop\./],
    'a wildcard': [l => l.credentials(ORDERS.replace('orders', '*')), /is for "\*\.shop\./],
    'another CA': [() => stranger, /not from a trusted CA/],
    expired: [l => l.credentials(ORDERS, { notAfter: Date.now() - HOUR_MS }), /has expired/],
  };
  for (const [title, [credentials, why]] of Object.entries(cases)) {
    await t.test(title, async t => {
      const pod = linkerd => ({ credentials: credentials(linkerd) });
      const { linkerd, backend } = await start(t, { pod });
      const message = new RegExp(`expected the identity "${ORDERS}", but .*${why.source}`);
      await join(t, linkerd).bothFail('HANDSHAKE_FAILED', message);
      t.same(backend.calls, []);
    });
  }
});

t.test('a pod that refuses our certificate fails calls at the identity stage', async t => {
  const { linkerd, backend } = await start(t);
  const picky = tls.createServer({
    ...linkerd.credentials(ORDERS),
    ca: createAuthority().cert,
    requestCert: true,
    ALPNProtocols: [TRANSPORT_ALPN],
  });
  backend.inbound.accept = socket => picky.emit('connection', socket);
  const { caller } = join(t, linkerd);
  t.match((await caller.failure()).details, /TLS handshake failed.*refused our client certificate/);
});

t.test('neither plaintext nor TLS 1.2 is used in place of TLS 1.3', async t => {
  const { linkerd, backend } = await start(t, { pod: () => ({ mode: 'transparent' }) });
  backend.application.accept = socket => socket.resume().end('HTTP/1.1 400 Bad Request\r\n\r\n');
  await join(t, linkerd).bothFail('HANDSHAKE_FAILED', /may be serving plaintext/);
  const old = tls.createServer({ ...linkerd.credentials(ORDERS), maxVersion: 'TLSv1.2' });
  backend.application.accept = socket => old.emit('connection', socket);
  await join(t, linkerd).bothFail('HANDSHAKE_FAILED', /protocol version/);
});

t.test('mutual TLS is used on a channel that asks for none', async t => {
  const { linkerd, backend } = await start(t, { pod: () => ({ mode: 'transparent' }) });
  const { createInsecure, createFromMetadataGenerator } = grpc.credentials;
  const token = createFromMetadataGenerator((_, done) =>
    done(null, grpc.Metadata.fromHttp2Headers({ authorization: 'secret' })),
  );
  for (const [credentials, authorization] of [
    [createInsecure()],
    [new XdsChannelCredentials(createInsecure()).compose(token), 'secret'],
  ]) {
    t.equal(await join(t, linkerd, { credentials }).caller.whoAnswers(), 'blue');
    t.has(backend.lastCall, { secure: true, clientId: WEB });
    t.equal(backend.lastCall.headers.authorization, authorization);
  }
});

t.test('with no certificate of ours, a meshed pod is not even dialled', async t => {
  const { linkerd, backend } = await start(t);
  const variables = { controllers: ['destination'] };
  await join(t, linkerd, { variables }).bothFail('CERTIFICATE_UNAVAILABLE', /IDENTITY_SVC_ADDR/);

  linkerd.issuer.failure = { code: 9, details: 'unknown token' };
  const { bothFail, caller, get } = join(t, linkerd);
  await bothFail('CERTIFICATE_UNAVAILABLE', /no certificate for "web\..*unknown token/);
  t.equal(backend.connections, 0);
  linkerd.issuer.failure = undefined;
  await caller.untilAnswers('blue');
  t.equal(await until(() => get().catch(() => false)), 'blue');
});

t.test('calls wait two seconds for the first certificate', async t => {
  for (const arrives of [true, false]) {
    await t.test(arrives ? 'it comes' : 'it does not', async t => {
      const linkerd = await startLinkerd(t, { tls: false });
      linkerd.setEndpoints(PATH, [await linkerd.startBackend('blue')]);
      let issue;
      linkerd.issuer.edit = response => new Promise(resolve => (issue = () => resolve(response)));
      const clock = new ManualClock();
      const { client, caller, get } = join(t, linkerd, { clock });
      const calls = [caller.call(), get().catch(error => error)];
      await Promise.all([client.ready(PATH), until(() => issue)]);
      if (arrives) issue();
      else clock.advance(2000);
      const why = /identity controller has not answered yet/;
      const failures = [{ details: why }, { stage: 'identity', message: why }];
      t.match(await Promise.all(calls), arrives ? [{ name: 'blue' }, 'blue'] : failures);
    });
  }
});

t.test('renewal fails no call, and reaches new connections', async t => {
  const { linkerd, backend } = await start(t);
  linkerd.issuer.lifetimeMs = HOUR_MS;
  const seen = [];
  const { connect } = tls;
  t.capture(tls, 'connect', options => {
    const socket = connect(options);
    const note = () => seen.push(socket.getCertificate().valid_to);
    return options.servername === ORDERS ? socket.once('secureConnect', note) : socket;
  });
  const variables = { IDENTITY_MIN_REFRESH: '100ms', IDENTITY_MAX_REFRESH: '100ms' };
  const { caller, get, identity } = join(t, linkerd, { variables });
  await Promise.all([caller.whoAnswers(), get()]);
  const load = caller.startLoad();
  linkerd.issuer.lifetimeMs = 3 * HOUR_MS;
  const isRenewed = date => Date.parse(date) > Date.now() + 2 * HOUR_MS;
  await until(async () => (await get()) && isRenewed(identity().expiresAt));
  await Promise.all([get(), load.more(20)]);
  t.same((await load.stop()).failures, []);
  t.same([seen[0], seen.at(-1)].map(isRenewed), [false, true], 'HTTP moves to a new connection');
  seen.length = 0;
  backend.inbound.dropConnections();
  await caller.untilAnswers('blue');
  t.same(seen.map(isRenewed), [true]);
});

t.test(
  'once our certificate has expired, calls fail and say so until there is another',
  async t => {
    const { linkerd, backend } = await start(t);
    linkerd.issuer.lifetimeMs = 60_000;
    const clock = new ManualClock();
    const { caller, get, bothFail, identity } = join(t, linkerd, { clock });
    await Promise.all([caller.whoAnswers(), get()]);
    linkerd.issuer.failure = { code: 14, details: 'the issuer is not ready' };
    clock.advance(45_000);
    await until(() => identity().error);
    clock.advance(15_000);
    await bothFail('CERTIFICATE_UNAVAILABLE', /our certificate for "web\..* expired at /);
    t.equal(backend.calls.length, 2, 'not even over the connections that were open');

    linkerd.issuer.failure = undefined;
    await until(() => (clock.advance(20), identity().state === 'ready'));
    await caller.untilAnswers('blue');
    t.equal(await until(() => (clock.advance(20), get().catch(() => false))), 'blue');
  },
);

t.test('an endpoint whose identity or hints change gets new connections', async t => {
  const { linkerd, backend } = await start(t, { describe: (_, { port }) => endpoint({ port }) });
  const { caller, get, httpFailure } = join(t, linkerd);
  const bothArrive = async way => {
    const arrives = () => Object.keys(way).every(key => backend.lastCall[key] === way[key]);
    await until(async () => (await caller.whoAnswers()) && arrives());
    await get();
    t.has(backend.lastCall, way);
  };
  const { port, inbound } = backend;
  await bothArrive({ secure: false });
  linkerd.setEndpoints(PATH, [endpoint({ port, identity: ORDERS })]);
  await bothArrive({ secure: true, via: 'application' });
  linkerd.setEndpoints(PATH, [backend]);
  await bothArrive({ via: 'inbound' });
  const identity = identityOf('db');
  linkerd.setEndpoints(PATH, [endpoint({ port, identity, inboundPort: inbound.port })]);
  await caller.untilFails(/expected the identity "db\./);
  t.match(await httpFailure(), { code: 'HANDSHAKE_FAILED' });
});

t.test('two identities in one process share no connection', async t => {
  const { linkerd, backend } = await start(t);
  const channelOptions = { 'grpc.use_local_subchannel_pool': 0 };
  for (const account of ['web', 'admin']) {
    await join(t, linkerd, { variables: { account }, channelOptions }).caller.whoAnswers();
    t.equal(backend.lastCall.clientId, identityOf(account));
  }
});

t.test('an endpoint whose identity is unusable is never called in plaintext', async t => {
  const { linkerd, backend } = await start(t);
  const green = await linkerd.startBackend('green');
  for (const fault of [
    { tlsIdentity: {} },
    { tlsIdentity: { dnsLikeIdentity: { name: 'not a name' } } },
    { tlsIdentity: { uriLikeIdentity: { uri: 'spiffe://shop/orders' } } },
    { protocolHint: { opaqueTransport: { inboundPort: 70_000 } } },
  ]) {
    linkerd.setEndpoints(PATH, [{ ...backend.endpoint, ...fault }, green]);
    t.same(await join(t, linkerd).caller.tally(10), { green: 10 });
  }
  t.equal(backend.connections, 0);
});

t.test('closing everything just as a handshake ends does not crash Node', async t => {
  const { linkerd, backend } = await start(t);
  const { connect } = tls;
  let mesh;
  t.capture(tls, 'connect', options =>
    connect(options).once('secureConnect', () => {
      if (options.servername !== ORDERS) return;
      mesh.caller.close();
      void mesh.client.close();
    }),
  );
  mesh = join(t, linkerd);
  t.not((await mesh.caller.call()).code, grpc.status.OK);
  mesh = join(t, linkerd);
  await mesh.get().catch(() => undefined);
  t.equal(backend.inbound.connections, 2);
});

t.test('a program waits for its certificate, and ends when its calls have', async t => {
  const { linkerd } = await start(t);
  const program = `
    const { MeshDispatcher } = require('xds-mesh/http');
    const { LinkerdClient } = require('xds-mesh/linkerd');
    const dispatcher = new MeshDispatcher({ client: new LinkerdClient() });
    require('undici').request('http://${PATH}/', { dispatcher })
      .then(({ body }) => body.text())
      .then(console.log);`;
  const options = { env: linkerd.env(), cwd: __dirname, timeout: 30_000 };
  const { stdout, stderr } = await promisify(execFile)(process.execPath, ['-e', program], options);
  t.same({ stdout, stderr }, { stdout: 'blue\n', stderr: '' });
});
