'use strict';

// What a live istiod sent to a sidecar and to a gateway, replayed to a real client.

const { once } = require('node:events');
const fs = require('node:fs');
const http = require('node:http');
const https = require('node:https');
const net = require('node:net');
const path = require('node:path');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsClient, connect, registerFilter, serve } = require('xds-mesh');
const { MeshDispatcher, createProxyHandler } = require('xds-mesh/http');
const { IstioClient } = require('xds-mesh/istio');
const { toEntry } = require('../../dist/testing/resource');
const { createCaller, until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { replayOf } = require('../support/istio');
const { loadRecording } = require('../support/istio-recording');
const { createPod, spiffeId, startIstiod } = require('../support/istiod');
const { httpListener } = require('../support/outbound');
const { scratch } = require('../support/scratch');
const { bearer, createIssuer } = require('../support/tokens');

const issuer = createIssuer('https://issuer.example');
/** The log has a line for a caller who is turned away, and that is no fault of the configuration. */
const REFUSAL = /RBAC (denied|shadow rules)|no filter chain for/;
const inline = inline_string => ({ inline_string });
const keyPair = ({ cert, key }) => ({
  tls_certificate: { certificate_chain: inline(cert), private_key: inline(key) },
});

/** Each gives a `client` of the replay, and the `authority` of its mesh. */
const CLIENTS = {
  async IstioClient(t, istiod, { pods, bootstrap }, options) {
    const address = `127.0.0.1:${await istiod.listen(t, '127.0.0.1:0')}`;
    const front = await startIstiod(t, { controlPlane: { address, close() {} } });
    const { env } = createPod(t, front, {
      account: 'front',
      labels: { app: 'front' },
      env: { POD_NAME: 'front', INSTANCE_IP: pods.front },
    });
    const nodeType = bootstrap.node.id.split('~')[0];
    return { client: new IstioClient({ env, nodeType, ...options }), authority: front.authority };
  },

  async "the agent's bootstrap"(t, istiod, { bootstrap }, options) {
    const file = scratch(t);
    const place = name => {
      fs.mkdirSync(path.dirname(file(name)), { recursive: true });
      return file(name);
    };
    await istiod.listen(t, `unix://${place('etc/istio/proxy/XDS')}`);
    await istiod.listen(t, `unix://${place('var/run/secrets/workload-spiffe-uds/socket')}`);
    const authority = createAuthority();
    // The agent always names this file, which istiod leaves empty unless its CA has a list.
    const crl = file('ca-crl.pem', '');
    const validation_context = { trusted_ca: inline(authority.cert), crl: { filename: crl } };
    istiod.setSecret('ROOTCA', { validation_context });
    istiod.setSecret('default', keyPair(authority.issue({ uri: [spiffeId('front')] })));
    const written = file('etc/istio/proxy/envoy-rev.json', JSON.stringify(bootstrap));
    return { client: new XdsClient({ bootstrap: written, ...options }), authority, crl };
  },
};

async function listen(t, server, port, host) {
  const sockets = new Set();
  server.on('connection', socket => sockets.add(socket));
  t.teardown(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  await once(server.listen(port, host), 'listening');
}

/** Answers with what it saw, and with the status in `x-reply`. */
const echo = pod => (request, response) => {
  const { url, headers, socket } = request;
  const caller = socket.getPeerX509Certificate?.()?.subjectAltName;
  response.statusCode = Number(headers['x-reply'] ?? 200);
  response.end(JSON.stringify({ pod, url, headers, caller, alpn: socket.alpnProtocol }));
};

/** Gives the `status`, and the fields of a JSON body or else the `body`. */
function outcomeOf(status, body) {
  return { status, ...(body.startsWith('{') ? JSON.parse(body) : { body }) };
}

/** Sends one request on a connection of its own. */
async function send(library, options) {
  try {
    const [response] = await once(library.get({ agent: false, ...options }), 'response');
    return outcomeOf(response.statusCode, await text(response));
  } catch {
    return { status: 'closed' };
  }
}

/** Starts a replay and its client, with `orders` behind mutual TLS and `plain` outside the mesh. */
async function start(t, kind, name) {
  const recording = loadRecording(name, { jwk: issuer.jwk });
  const { pods, ports } = recording;
  const { istiod, advanceTo } = replayOf(recording);
  const warnings = [];
  const logger = { warn: message => warnings.push(message) };
  const made = await CLIENTS[kind](t, istiod, recording, { logger });
  t.teardown(() => made.client.close());
  const identityOf = account => ({
    ...made.authority.issue({ uri: [spiffeId(account)] }),
    ca: made.authority.cert,
  });
  const orders = { ...identityOf('orders'), requestCert: true };
  for (const pod of ['orders-v1', 'orders-v2']) {
    const web = https.createServer({ ...orders, ALPNProtocols: ['istio-http/1.1'] }, echo(pod));
    await listen(t, web, ports.http, pods[pod]);
    const greet = socket => socket.on('error', () => {}).end(`${socket.alpnProtocol} at orders`);
    const tcp = tls.createServer(
      { ...orders, ALPNProtocols: ['istio-peer-exchange', 'istio'] },
      greet,
    );
    await listen(t, tcp, ports.tcp, pods[pod]);
  }
  await listen(t, http.createServer(echo('plain-v1')), ports.http, pods['plain-v1']);
  const complaints = () => [...istiod.nacks, ...warnings.filter(line => !REFUSAL.test(line))];
  return { ...made, ...recording, istiod, advanceTo, identityOf, complaints };
}

/** Serves HTTP, gRPC and TCP as the pod `front`. A caller is a service account, or has no sidecar. */
async function startSidecar(t, kind) {
  const mesh = await start(t, kind, 'sidecar');
  const { client, pods, ports } = mesh;
  const grpcServer = new grpc.Server();
  const same = bytes => bytes;
  for (const method of ['Call', 'Admin']) {
    grpcServer.register(
      `/test.Service/${method}`,
      (_, done) => done(null, Buffer.from('ok')),
      same,
      same,
      'unary',
    );
  }
  const servers = {
    http: http.createServer(echo('front')),
    grpc: grpcServer,
    tcp: net.createServer(socket =>
      socket.on('error', () => {}).once('data', () => socket.end('ok')),
    ),
  };
  for (const [protocol, server] of Object.entries(servers)) {
    const served = await serve(client, server, { host: pods.front, port: ports[protocol] });
    t.teardown(() => served.close({ graceMs: 0 }));
    await served.ready();
  }
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => dispatcher.destroy());

  const secure = (caller, alpn) => ({
    ...(typeof caller === 'string' ? mesh.identityOf(caller) : caller),
    ALPNProtocols: [alpn],
    checkServerIdentity() {},
  });
  return {
    ...mesh,
    httpIn(caller, path = '/', headers = {}) {
      const options = { host: pods.front, port: ports.http, path, headers };
      return caller
        ? send(https, { ...options, ...secure(caller, 'istio-http/1.1') })
        : send(http, options);
    },
    async grpcIn(method) {
      const caller = createCaller(t, `${pods.front}:${ports.grpc}`);
      return (await caller.call({ path: `/test.Service/${method}` })).code;
    },
    tcpIn(caller) {
      const place = { host: pods.front, port: ports.tcp };
      const socket = caller
        ? tls.connect({ ...place, ...secure(caller, 'istio') })
        : net.connect(place);
      socket.write('hello');
      return text(socket).catch(() => '');
    },
    async httpOut(url, headers) {
      const response = await fetch(url, { dispatcher, headers });
      return outcomeOf(response.status, await response.text());
    },
  };
}

// istiod says that no Listener has the target's name, at the end of the response that lists them all.
// The client pauses in a slow response after every 16 steps, and here that removal is such a step.
t.test('a first request finds its Listener in a response that is applied in slices', async t => {
  const { istiod, client } = await start(t, 'IstioClient', 'sidecar');
  const parse = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10);
  registerFilter('test.SlowToParse', { parse, onRequest() {} });
  const typed_config = {
    '@type': 'type.googleapis.com/xds.type.v3.TypedStruct',
    type_url: 'test.SlowToParse',
  };
  const { LDS: listeners } = istiod.held();
  const add = (port, filters) => {
    const [listener] = httpListener('0.0.0.0', port, {}, { filters });
    listeners.set(listener.name, toEntry(listener, false).bytes);
  };
  for (let port = 1000; listeners.size % 16 !== 14; port++) add(port);
  add(999, [{ name: 'slow', typed_config }]);
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => dispatcher.destroy());
  t.equal((await fetch('http://orders/', { dispatcher })).status, 200);
});

t.test("explain takes Istio's own filters to refuse nobody", async t => {
  const { client, ports } = await start(t, 'IstioClient', 'sidecar');
  const { served } = await client.explain(String(ports.http), { caller: {}, method: 'GET' });
  t.equal(served.filters.find(({ name }) => name === 'istio.stats').verdict, 'allows');
});

for (const kind of Object.keys(CLIENTS)) {
  t.test(`with ${kind}, each phase of a sidecar's configuration takes effect`, async t => {
    const sidecar = await startSidecar(t, kind);
    const { httpIn, grpcIn, tcpIn, httpOut, advanceTo, client, complaints } = sidecar;
    /** Runs a phase's checks once `isLive`, since a Listener serves a little after its ACK. */
    const phase = (name, title, isLive, checks) =>
      t.test(title, async t => {
        await advanceTo(name);
        await until(isLive, `the phase ${name}`);
        await checks(t);
        t.strictSame(complaints(), [], 'nothing is NACKed, and there is no warning');
      });
    const answers =
      (status, ...request) =>
      async () =>
        (await httpIn(...request)).status === status;

    await phase('default', 'with no policy, mutual TLS is automatic', answers(200), async t => {
      const { headers } = await httpIn('orders');
      t.match(headers['x-forwarded-client-cert'], /^By=\S+sa\/front;Hash=\w+;.*URI=\S+sa\/orders$/);
      const forged = await httpIn(undefined, '/', { 'x-forwarded-client-cert': 'URI=forged' });
      t.equal(forged.headers['x-forwarded-client-cert'], undefined);
      t.equal(await grpcIn('Admin'), grpc.status.OK);
      t.strictSame([await tcpIn('orders'), await tcpIn()], ['ok', 'ok']);

      const caller = `URI:${spiffeId('front')}`;
      t.has(await httpOut('http://orders/'), { status: 200, caller, alpn: 'istio-http/1.1' });
      t.has(await httpOut('http://plain.shop.svc.cluster.local/'), {
        status: 200,
        pod: 'plain-v1',
      });
      t.equal(await text(connect('127.9.0.101:6379', { client })), 'istio at orders');
    });

    await phase(
      'strict',
      'STRICT, ALLOW and DENY hold, and a dry run does not',
      answers('closed'),
      async t => {
        t.has(await httpIn('orders', '/trial'), { status: 200 });
        t.has(await httpIn('orders', '/users/1/name'), { status: 200 });
        for (const request of [
          ['stock'],
          ['orders', '/admin/users'],
          ['orders', '/users/1/secret'],
          ['orders', '/a/../admin'],
        ]) {
          t.has(
            await httpIn(...request),
            { status: 403, body: 'RBAC: access denied' },
            request.join(' '),
          );
        }
        t.equal(await grpcIn('Call'), grpc.status.UNAVAILABLE);
        t.strictSame([await tcpIn('orders'), await tcpIn('stock'), await tcpIn()], ['ok', '', '']);
      },
    );

    await phase('tokens', 'a token is verified, and its claims decide', answers(403), async t => {
      const withToken = token => httpIn('stock', '/', { ...bearer(token), 'x-user': 'forged' });
      t.has(await withToken(issuer.sign({ group: 'staff' })), {
        status: 200,
        headers: { 'x-user': 'ann' },
      });
      t.has(await withToken(issuer.sign({ group: 'guests' })), { status: 403 });
      t.has(await withToken(issuer.sign({ group: 'staff', exp: 1 })), {
        status: 401,
        body: 'Jwt is expired',
      });
      const forger = createIssuer('https://issuer.example');
      t.has(await withToken(forger.sign({ group: 'staff' })), { status: 401 });
      t.equal(await grpcIn('Call'), grpc.status.PERMISSION_DENIED);
    });

    await phase(
      'custom',
      'CUSTOM asks its provider about the paths that it names',
      answers(200),
      async t => {
        t.has(await httpIn('orders', '/pay'), { status: 200, pod: 'front' });
        t.has(await httpIn('orders', '/pay', { 'x-reply': 402 }), { status: 402, pod: 'plain-v1' });
        t.has(await httpIn('orders', '/other', { 'x-reply': 402 }), { status: 402, pod: 'front' });
      },
    );

    const isRouted = async () => (await httpOut('http://orders/fault')).status === 418;
    await phase('routes', 'a VirtualService matches, rewrites and retries', isRouted, async t => {
      for (let i = 0; i < 4; i++) {
        t.has(await httpOut('http://orders/'), { pod: 'orders-v1' });
        t.has(await httpOut('http://orders/', { 'x-canary': 'yes' }), { pod: 'orders-v2' });
      }
      t.has(await httpOut('http://orders/api/items', { 'x-reply': '500' }), {
        status: 500,
        url: '/items',
        headers: { 'x-added': '1', 'x-envoy-attempt-count': '3' },
      });
    });

    const isUnrouted = async () => (await httpOut('http://orders/fault')).pod === 'orders-v2';
    await phase(
      'registry-only',
      'REGISTRY_ONLY leaves only the hosts that are imported',
      isUnrouted,
      async t => {
        t.has(await httpOut('http://pay.example/'), { status: 200, pod: 'plain-v1' });
        const plain = `${sidecar.pods['plain-v1']}:${sidecar.ports.http}`;
        await t.rejects(text(connect(plain, { client })), /BlackHoleCluster/);
      },
    );
  });

  t.test(
    `with ${kind}, a gateway serves each host with its own certificate and routes`,
    async t => {
      const { client, istiod, pods, ports, complaints } = await start(t, kind, 'gateway');
      const edge = createAuthority();
      for (const name of ['shop', 'admin']) {
        istiod.setSecret(`kubernetes://${name}`, keyPair(edge.issue({ dns: [`${name}.example`] })));
      }
      for (const protocol of ['http', 'https']) {
        const handler = createProxyHandler({ client, listener: `0.0.0.0_${ports[protocol]}` });
        t.teardown(() => handler.close());
        const server =
          protocol === 'http'
            ? http.createServer(handler)
            : https.createServer(handler.tlsOptions(), handler);
        await listen(t, server, ports[protocol], pods.front);
      }
      const to = (protocol, name) => ({
        host: pods.front,
        port: ports[protocol],
        headers: { host: name },
        servername: name,
        ca: edge.cert,
      });
      const caller = `URI:${spiffeId('front')}`;
      t.has(await send(http, to('http', 'shop.example')), {
        status: 200,
        pod: 'orders-v1',
        caller,
      });
      t.has(await send(http, to('http', 'admin.example')), { status: 404 });
      t.has(await send(https, to('https', 'shop.example')), { status: 200, pod: 'orders-v1' });
      t.has(await send(https, to('https', 'admin.example')), {
        pod: 'orders-v2',
        headers: { 'x-forwarded-proto': 'https' },
      });
      t.has(await send(https, to('https', 'other.example')), { status: 'closed' });
      t.strictSame(
        complaints().filter(line => !line.includes('NO_VIRTUAL_HOST')),
        [],
      );
    },
  );
}

t.test("a certificate on the list that the agent's secret names is refused", async t => {
  const { httpIn, identityOf, authority, crl } = await startSidecar(t, "the agent's bootstrap");
  const [revoked, sound] = ['orders', 'orders'].map(identityOf);
  t.has(await httpIn(revoked), { status: 200 }, 'an empty file revokes nothing');
  fs.writeFileSync(crl, authority.revoke(revoked.cert));
  t.has(await httpIn(revoked), { status: 'closed' });
  t.has(await httpIn(sound), { status: 200 });
});

t.test("what the agent's bootstrap asks for and we lack still gets a warning", async t => {
  const { bootstrap } = loadRecording('sidecar');
  const [monitor] = bootstrap.overload_manager.resource_monitors;
  monitor.typed_config.max_active_downstream_connections = 100;
  const warnings = [];
  const client = new XdsClient({ bootstrap, logger: { warn: line => warnings.push(line) } });
  await client.close();
  t.strictSame(warnings, [
    'xds-mesh: bootstrap: it has settings that are skipped: overload_manager',
  ]);
});
