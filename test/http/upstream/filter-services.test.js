'use strict';

// These reach into dist/ for what a filter is given, and for the place where a cluster's filters run.
const { execFile } = require('node:child_process');
const http2 = require('node:http2');
const https = require('node:https');
const { promisify } = require('node:util');
const t = require('tap');
const { XdsError } = require('xds-mesh');
const { cluster, endpoints } = require('xds-mesh/testing');
const { meshOf } = require('../../../dist/client/base-client');
const { HeaderList } = require('../../../dist/routing/http-headers');
const { HttpRequest } = require('../../../dist/routing/http-request');
const { Upstream } = require('../../../dist/upstream/cluster');
const { forward, unrouted } = require('../../../dist/upstream/forward');
const { Upstreams } = require('../../../dist/upstream/http');
const { ServicePool } = require('../../../dist/upstream/services');
const { ServiceCluster } = require('../../../dist/upstream/services/cluster');
const { refusingAddress } = require('../../support/backend');
const { until } = require('../../support/caller');
const { createAuthority } = require('../../support/certificates');
const { startHttpBackend } = require('../../support/http');
const support = require('../../support/http-upstream');
const { startMesh } = require('../../support/mesh');

const { hold, protocolOptions, serve, startHttpBackends, typed } = support;
const REQUEST = {
  method: 'GET',
  authority: 'auth.example',
  path: '/check?a=1',
  timeoutMs: 0,
  maxResponseBytes: 1000,
};

/** The cluster `auth`. `ask(fields)` gives a promise of the answer, which has the call's `cancel`. */
async function startServices(t, backends, fields, profile) {
  const { controlPlane, xds } = await startMesh(t, profile && { profile });
  await controlPlane.push(cluster('auth', fields), endpoints('auth', backends));
  const mesh = meshOf(xds);
  const services = new ServicePool(mesh, ({ cluster: uri }) => ({
    uri,
    credentials: { type: 'insecure' },
  }));
  t.teardown(() => services.close());
  const answers = [];
  const ask = ({ headers, ...more } = {}) => {
    let cancel;
    const answer = new Promise(resolve => {
      const request = { ...REQUEST, headers: new HeaderList(headers), ...more };
      cancel = services.http('auth', request, each => (answers.push(each), resolve(each)));
    });
    return Object.assign(answer, { cancel });
  };
  return { controlPlane, xds, mesh, services, answers, ask };
}

t.test('an HTTP call is sent as it is given, balanced, and on pooled connections', async t => {
  const backends = await startHttpBackends(t, 'blue', 'green');
  const { ask } = await startServices(t, backends);
  const headers = ['x-a', '1', 'host', 'other', 'content-length', '99', 'upgrade', 'h2c'];
  const { status, body } = await ask({ method: 'POST', headers, body: Buffer.from('hello') });
  t.equal(status, 200);
  const { backend, ...seen } = JSON.parse(body);
  t.same(seen, {
    method: 'POST',
    url: '/check?a=1',
    headers: { host: 'auth.example', connection: 'keep-alive', 'x-a': '1', 'content-length': '5' },
    body: 'hello',
  });
  for (let i = 0; i < 9; i++) await ask();
  t.same(
    backends.map(({ requests, connections }) => [requests.length, connections]),
    [
      [5, 1],
      [5, 1],
    ],
  );
});

t.test('any status is an answer, and a body may be as long as the limit but no longer', async t => {
  const backend = await startHttpBackend(t, 'blue', (req, res) => {
    res.writeHead(403, { 'x-why': 'no' }).write('x'.repeat(1000));
    if (req.url === '/endless') res.write('x');
    else res.end();
  });
  const { ask, answers } = await startServices(t, [backend]);
  t.match(await ask({ path: '/endless' }), { message: /over the limit of 1000 bytes/ });
  await until(() => backend.sockets.size === 0, 'the connection to close');
  const { status, headers, body } = await ask();
  t.same([status, headers.get('x-why'), body.length, answers.length], [403, 'no', 1000, 2]);
});

t.test('a call that times out, is cancelled or outlives its client lets go, once', async t => {
  const [backend] = await startHttpBackends(t, 'blue');
  const { ask, answers, services } = await startServices(t, [backend]);
  await ask();
  const held = hold(backend);
  t.match(await ask({ timeoutMs: 20 }), { code: 'UPSTREAM_TIMEOUT' });
  await until(() => backend.sockets.size === 0, 'the first connection to close');
  held.length = 0;
  const [cancelled, last] = [ask(), ask()];
  await until(() => held.length === 2);
  cancelled.cancel();
  await until(() => backend.sockets.size === 1, 'the second connection to close');
  services.close();
  t.match(await last, { message: 'the XdsClient is closed' });
  await until(() => backend.sockets.size === 0, 'the last connection to close');
  t.equal(answers.length, 3);
});

t.test('a call that cannot be made gets the reason', async t => {
  const { ask, xds } = await startServices(t, [await refusingAddress(t)]);
  t.match(await ask({ headers: ['x-a', '1\r\nx-b: 2'] }), { code: 'REQUEST_INVALID' });
  t.match(await ask(), { code: 'ENDPOINTS_UNREACHABLE' });
  xds.close();
  t.match(await ask(), { message: /is closed/ });
});

for (const [name, outcome] of [
  ['spiffe://shop/auth', { status: 200 }],
  ['spiffe://shop/other', { code: 'HANDSHAKE_FAILED' }],
]) {
  t.test(`an HTTP call has its cluster's TLS, against a server named ${name}`, async t => {
    const ca = createAuthority();
    const { cert, key } = ca.issue({ uri: [name] });
    const server = https.createServer({ cert, key }, (_, res) => res.end());
    const validation_context = {
      trusted_ca: { inline_string: ca.cert },
      match_subject_alt_names: [{ exact: 'spiffe://shop/auth' }],
    };
    const typed_config = typed('extensions.transport_sockets.tls.v3.UpstreamTlsContext', {
      common_tls_context: { validation_context },
    });
    const fields = { transport_socket: { name: 'tls', typed_config } };
    const { ask } = await startServices(t, [await serve(t, server)], fields, 'envoy');
    t.match(await ask(), outcome);
  });
}

/** An HTTP/2 cluster that answers with these headers of the request, as a gRPC message. */
async function startEcho(t, names, options) {
  const server = http2.createServer().on('stream', (stream, headers) => {
    const text = Buffer.from(names.map(name => headers[name]).join());
    stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': '0' }));
    stream.respond({ 'content-type': 'application/grpc' }, { waitForTrailers: true });
    stream.resume().end(Buffer.concat([Buffer.from([0, 0, 0, 0, text.length]), text]));
  });
  const fields = protocolOptions({
    explicit_http_config: { http2_protocol_options: {} },
    ...options,
  });
  const { ask, services } = await startServices(t, [await serve(t, server)], fields);
  const source = { key: 'auth', transport: { servers: [{ cluster: 'auth' }] } };
  const call = { method: '/a.B/C', message: Buffer.alloc(0), timeoutMs: 0 };
  const grpc = metadata =>
    new Promise(resolve => services.grpc(source, { ...call, metadata }, resolve)).then(String);
  return { ask, grpc };
}

t.test('one cluster takes HTTP/2 calls, and gRPC calls with their metadata', async t => {
  const { ask, grpc } = await startEcho(t, ['x-a', 'x-b-bin']);
  t.equal(String((await ask({ headers: ['x-a', 'one'] })).body.subarray(5)), 'one,');
  t.equal(await grpc(Object.entries({ 'x-a': 'two', 'x-b-bin': 'AAEC' })), 'two,AAEC');
  t.equal(await grpc([['x-a', 'secret\n']]), 'Error: the header "x-a" cannot be sent as metadata');
});

t.test("a service's cluster runs its own filters on both kinds of call", async t => {
  const append = { append: { header: { key: 'x-key', value: 'added' } } };
  const mutations = {
    request_mutations: [{ remove: 'x-a' }, append],
    response_mutations: [append],
  };
  const http_filters = [
    ['edit', 'header_mutation.v3.HeaderMutation', { mutations }],
    ['codec', 'upstream_codec.v3.UpstreamCodec'],
  ].map(([name, type, fields]) => ({
    name,
    typed_config: typed(`extensions.filters.http.${type}`, fields),
  }));
  const { ask, grpc } = await startEcho(t, ['x-a', 'x-key'], { http_filters });
  const { headers, body } = await ask({ headers: ['x-a', 'private'] });
  t.same([String(body.subarray(5)), headers.get('x-key')], [',added', 'added']);
  t.equal(await grpc([['x-a', 'private']]), ',added');
});

t.test('a request that fails fast does not keep a place in max_pending_requests', async t => {
  const { mesh } = await startServices(t, [await refusingAddress(t)]);
  const ref = new ServiceCluster('auth', mesh);
  t.teardown(() => ref.close());
  const upstream = new (class extends Upstream {
    open = () => ({ connect() {}, close() {} });
    adapt = resolved =>
      resolved && {
        ...resolved,
        cluster: { ...resolved.cluster, failFastMs: 1, maxPendingRequests: 1 },
      };
  })(mesh);
  t.teardown(() => upstream.close('retired'));
  const codes = [];
  for (let i = 1; i <= 3; i++) {
    upstream.acquire(ref, { hashPolicies: [] }, ({ code }) => codes.push(code));
    await until(() => codes.length === i);
  }
  t.same(codes, Array(3).fill('ENDPOINTS_UNREACHABLE'));
});

t.test('undici loads with the first HTTP call, which alone keeps the process alive', async t => {
  const [backend] = await startHttpBackends(t, 'blue');
  backend.server.keepAliveTimeout = 600_000;
  const { controlPlane } = await startServices(t, [backend]);
  const script = `
    const { XdsClient } = require('xds-mesh');
    const { meshOf } = require('./dist/client/base-client');
    const { HeaderList } = require('./dist/routing/http-headers');
    const { ServicePool } = require('./dist/upstream/services');
    const hasUndici = () => Object.keys(require.cache).some(file => /node_modules.undici/.test(file));
    const services = new ServicePool(meshOf(new XdsClient({ bootstrap: process.argv[1] })));
    const before = hasUndici();
    const request = { ...${JSON.stringify(REQUEST)}, headers: new HeaderList() };
    services.http('auth', request, ({ status }) => console.log(JSON.stringify([before, hasUndici(), status])));
  `.replace('process.argv[1]', JSON.stringify(controlPlane.bootstrap()));
  const options = { cwd: `${__dirname}/../../..`, timeout: 30_000 };
  const { stdout } = await promisify(execFile)(process.execPath, ['-e', script], options);
  t.same(JSON.parse(stdout), [false, true, 200]);
});

/** Forwards one request with these filters, and retries it once if the response has `x-again`. */
async function sendFiltered(t, clusterFilters, { mirrored } = {}) {
  const backend = await startHttpBackend(t, 'blue');
  const { mesh } = await startServices(t, [backend]);
  const upstreams = new Upstreams(mesh);
  const ref = new ServiceCluster('auth', mesh);
  t.teardown(() => upstreams.destroy(new Error('done')));
  const request = new HttpRequest('GET', 'auth', '/', new HeaderList(), null);
  const retry = {
    retries: 1,
    conditions: ['retriable-headers', '5xx', 'reset'],
    responseHeaders: [{ name: 'x-again', test: { kind: 'present', present: true }, invert: false }],
    requestHeaders: [],
    baseBackoffMs: 1,
    maxBackoffMs: 1,
  };
  const mirrors = mirrored ? [{ cluster: ref, request: request.copy() }] : [];
  const forwarding = { ...unrouted(request, ref, { retry }), mirrors, clusterFilters };
  const outcome = await new Promise(resolve => {
    const sink = {
      start: (_, headers) => resolve({ headers }),
      data() {},
      end() {},
      fail: resolve,
    };
    forward(forwarding, upstreams, mesh.env, sink);
  });
  return { ...outcome, backend, request, hosts: [...mesh.services.hostsOf('auth')] };
}

t.test("a cluster's filters edit each attempt and mirror, before retries judge it", async t => {
  const filters = ({ name }) => ({
    onRequest: copy => copy.headers.add('x-cluster', name),
    onResponse: (status, headers) => headers.add('x-again', `${status}`),
  });
  const { backend, headers, request } = await sendFiltered(t, filters, { mirrored: true });
  await until(() => backend.requests.length === 3, 'two attempts and a mirror');
  t.same(
    backend.requests.map(seen => seen.headers['x-cluster']),
    ['auth', 'auth', 'auth'],
  );
  t.same([headers.get('x-again'), request.headers.flat], ['200', []]);
});

for (const [method, sent] of Object.entries({ onRequest: 0, onResponse: 1 })) {
  t.test(
    `a cluster's filter that throws in ${method} fails the request, with no retry`,
    async t => {
      const thrown = new XdsError('RESOURCE_INVALID', 'not supported');
      const refuse = () => {
        throw thrown;
      };
      const filters = () => ({ onRequest() {}, onResponse() {}, [method]: refuse });
      const { error, status, backend, hosts } = await sendFiltered(t, filters);
      t.equal(error, thrown);
      t.same([status, backend.requests.length, hosts[0].activeCalls], [503, sent, 0]);
    },
  );
}
