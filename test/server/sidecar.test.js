'use strict';

const http = require('node:http');
const net = require('node:net');
const v8 = require('node:v8');
const vm = require('node:vm');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const {
  ExtensionConfigType,
  XdsClient,
  getPeerIdentity,
  registerFilter,
  serve,
} = require('xds-mesh');
const linkerd = require('xds-mesh/linkerd');
const { serverListener, serverRoutes } = require('xds-mesh/testing');
const { DEFAULT_PATH } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const sidecar = require('../support/sidecar');
const { connect } = require('../support/xds-server');

const { allowing, callerTls, downstreamTls, echoRequest, inboundListener, manager } = sidecar;
const { named, networkRbac, originalDst, startSidecar, tcpProxy, tlsInspector } = sidecar;

const chainsOf = (mark, fields) => ({ filter_chains: [{ filters: [manager(mark, fields)] }] });
const web = { authenticated: { principal_name: { exact: 'spiffe://shop/web' } } };
const httpRbac = fields => named('rbac', 'filters.http.rbac.v3.RBAC', fields);
const echoServer = () =>
  net.createServer(socket =>
    socket
      .on('error', () => {})
      .on('data', data => socket.write(`${data} ${getPeerIdentity(socket)?.spiffeId}`)),
  );

testBothVariants(t, 'nothing reaches the application before its policy', async (t, apiType) => {
  const { controlPlane, served, port, push, get } = await startSidecar(t, { apiType });
  t.equal((await get()).status, 'closed');
  await t.rejects(served.ready({ signal: AbortSignal.abort() }), {
    code: /WAIT_ABORTED|NOT_FOUND/,
  });
  await push(chainsOf('own'));
  await served.ready();
  t.equal((await get()).chain, 'own');

  await controlPlane.push(inboundListener('other', 1, chainsOf('other')));
  await controlPlane.remove(inboundListener('in', port));
  t.equal((await get()).status, 'closed');
  await t.rejects(served.ready(), {
    message: `No inbound Listener has the address 127.0.0.1:${port}. There are "other"`,
  });
});

t.test('a port follows the Listener that a sidecar would give its connections', async t => {
  const { controlPlane, port, get, served } = await startSidecar(t);
  const of = (name, number, fields, address) =>
    inboundListener(name, number, { ...chainsOf(name), ...fields }, address);
  const steps = [
    [of('outbound', port, { traffic_direction: 'OUTBOUND' }), undefined],
    [of('elsewhere', port, {}, '127.0.0.2'), undefined],
    [of('passthrough6', 15006, { use_original_dst: true }, '::'), 'passthrough6'],
    [of('passthrough', 15006, { use_original_dst: true }), 'passthrough'],
    [of('wildcard', port, { traffic_direction: undefined }), 'wildcard'],
    [of('exact', port, {}, '127.0.0.1'), 'exact'],
    [of('virtualInbound', 15006, { listener_filters: [originalDst()] }), 'virtualInbound'],
    [of('rival', 15007, { listener_filters: [originalDst()] }), undefined],
  ];
  for (const [listener, winner] of steps) {
    await controlPlane.push(listener);
    t.equal((await get()).chain, winner, `after ${listener.name}`);
  }
  await t.rejects(served.ready(), { code: 'LISTENER_MISMATCH', message: /choose one with/ });
});

t.test("a passthrough Listener does not stand in for a port's own that was rejected", async t => {
  const { controlPlane, port, get, served } = await startSidecar(t);
  const broken = { filters: [networkRbac(allowing({})), tcpProxy()] };
  await controlPlane.push(
    inboundListener('passthrough', 15006, { ...chainsOf('open'), use_original_dst: true }),
    inboundListener('own', port, { filter_chains: [broken] }),
  );
  t.equal((await get()).status, 'closed');
  await t.rejects(served.ready(), { code: 'RESOURCE_INVALID', message: /"own"/ });
});

t.test('`serve` takes a named Listener, the default client, and says what is wrong', async t => {
  const { controlPlane, xds } = await startMesh(t);
  t.equal(linkerd.serve, serve);
  const start = async (client, options) => {
    const served = await serve(client, http.createServer(echoRequest), options);
    t.teardown(() => served.close({ graceMs: 0 }));
    return served;
  };
  const chainAt = async ({ port }) =>
    (await (await fetch(`http://127.0.0.1:${port}`)).json()).headers['x-chain'];
  await controlPlane.push(inboundListener('public', 1, chainsOf('named')));
  const named = await start(undefined, { host: '127.0.0.1', port: 0, listener: 'public' });
  await named.ready();
  t.equal(await chainAt(named), 'named');

  const usual = await start(xds, { host: '127.0.0.1', port: 0 });
  const waiting = t.rejects(usual.ready(), { message: /^The port was closed before/ });
  await usual.close();
  await waiting;

  const server = http.createServer(echoRequest);
  await t.rejects(serve(xds, server, { host: '127.0.0.1', port: named.port }), {
    code: 'EADDRINUSE',
  });
  const again = await serve(xds, server, { host: '127.0.0.1', port: 0 });
  await controlPlane.push(serverListener(`127.0.0.1:${again.port}`));
  await again.ready();
  await again.close();

  for (const options of [
    undefined,
    { port: '80' },
    { port: 0, listener: '' },
    { port: 0, drainGraceMs: -1 },
  ]) {
    await t.rejects(start(xds, options), TypeError);
  }
  await t.rejects(serve(xds, {}, { port: 0 }), TypeError);
  const { server_listener_resource_name_template, ...bootstrap } = controlPlane.bootstrap();
  const lacking = new XdsClient({ bootstrap });
  t.teardown(() => lacking.close());
  await t.rejects(start(lacking, { port: 0 }), { code: 'BOOTSTRAP_INVALID' });
  await xds.close();
  await t.rejects(named.ready(), { code: 'CLIENT_CLOSED' });
  await t.rejects(start(xds, { host: '127.0.0.1', port: 0 }), { code: 'CLIENT_CLOSED' });
});

t.test('only the connections whose chain has changed are drained', async t => {
  const { push, open, clock } = await startSidecar(t, { manualClock: true });
  const listener = (fields, more) => ({
    listener_filters: [tlsInspector()],
    filter_chains: [
      {
        filter_chain_match: { transport_protocol: 'tls' },
        filters: [manager('mesh')],
        transport_socket: downstreamTls(),
      },
      { filters: [manager('open', fields)] },
    ],
    ...more,
  });
  await push(listener());
  const [mesh, plain] = [await open({ tls: callerTls('web') }), await open()];
  t.same([(await mesh.get()).chain, (await plain.get()).chain], ['mesh', 'open']);
  await push(listener(undefined, { listener_filters_timeout: '20s' }));
  await clock.advance(5000);
  t.same([(await mesh.get()).status, (await plain.get()).status], [200, 200]);

  await push(listener({ filters: [httpRbac({ rules: {} })] }));
  t.equal((await plain.get()).status, 403, 'the new rules hold at once');
  await clock.advance(5000);
  await plain.closed;
  await clock.advance(600_000);
  t.equal((await mesh.get()).status, 200);
});

t.test('a connection that was opened early gets no request past a stricter Listener', async t => {
  const { push, open, controlPlane, port } = await startSidecar(t);
  const strict = { filter_chains: [{ filters: [manager()], transport_socket: downstreamTls() }] };
  for (const change of [
    () => push(strict),
    () => controlPlane.remove(inboundListener('in', port)),
  ]) {
    await push(chainsOf('open'));
    const [silent, begun] = [await open(), await open()];
    begun.socket.write('GET / HT');
    // By the time that a later caller has its answer, the server has read that.
    t.equal((await (await open()).get()).status, 200);
    await change();
    t.equal((await silent.get()).status, 'closed');
    t.match(await begun.say('TP/1.1\r\nhost: app\r\n\r\n'), /^HTTP.1.1 503/);
  }
});

t.test("a passthrough Listener does not stand in for a port's own that has no chains", async t => {
  const { controlPlane, push, get } = await startSidecar(t);
  await controlPlane.push(
    inboundListener('passthrough', 15006, { ...chainsOf('open'), use_original_dst: true }),
  );
  t.equal((await get()).chain, 'open');
  await push({});
  t.equal((await get()).status, 'closed');
});

t.test('open connections do not keep the Listeners that they came under', async t => {
  const { push, open } = await startSidecar(t);
  v8.setFlagsFromString('--expose-gc');
  const collect = vm.runInNewContext('gc');
  const filter_chains = Array.from({ length: 1000 }, (_, i) => ({
    filter_chain_match: i > 0 ? { server_names: [`name-${i}`] } : undefined,
    filters: [manager()],
  }));
  const sizes = [];
  for (let i = 1; i <= 12; i++) {
    const listener_filters_timeout = `${i}s`;
    await push({ listener_filters: [tlsInspector()], listener_filters_timeout, filter_chains });
    t.equal((await (await open()).get()).status, 200);
    collect();
    sizes.push(process.memoryUsage().heapUsed);
  }
  // Each version takes over 2 MB.
  t.ok(sizes[11] - sizes[3] < 8e6, `the heap went from ${sizes[3]} to ${sizes[11]} bytes`);
});

t.test('a TCP server gets only the connections that its network filters allow', async t => {
  const { push, open, warnings } = await startSidecar(t, { server: echoServer() });
  const listener = (principal, tls) => ({
    filter_chains: [
      { filters: [networkRbac(allowing(principal)), tcpProxy()], transport_socket: tls },
    ],
  });
  await push(listener({ any: true }));
  const plain = await open();
  t.equal(await plain.say('hi'), 'hi undefined');

  const tls = downstreamTls({ alpn: ['istio-peer-exchange', 'h2'] });
  await push(listener({ any: true }, tls));
  t.equal(await plain.say('hi'), 'closed', 'plaintext ends as soon as TLS is asked for');
  const as = name =>
    open({ tls: callerTls(name, { ALPNProtocols: ['istio-peer-exchange', 'istio'] }) });
  const [allowed, denied] = [await as('web'), await as('ads')];
  t.same(
    [await allowed.say('a'), await denied.say('b')],
    ['a spiffe://shop/web', 'b spiffe://shop/ads'],
  );
  t.equal(allowed.socket.alpnProtocol, false);

  await push(listener(web, tls));
  t.equal(await denied.say('b'), 'closed', 'new rules reach an open connection');
  t.equal(await allowed.say('a'), 'a spiffe://shop/web');
  t.equal(await (await as('ads')).say('b'), 'closed');

  await push(chainsOf('http'));
  t.match(warnings.join(), 'filter_chains[0] is for HTTP, and a TCP server needs a tcp_proxy');
  t.equal(await (await open()).say('GET / HTTP/1.1\r\n\r\n'), 'closed');
});

t.test('a connection and its requests wait for a network filter', async t => {
  const asked = [];
  registerFilter('test.sidecar.Gate', {
    sides: ['network'],
    onRequest: () => new Promise(resolve => asked.push(resolve)),
  });
  const gate = version => ({
    name: 'gate',
    typed_config: {
      '@type': 'type.googleapis.com/xds.type.v3.TypedStruct',
      type_url: 'type.googleapis.com/test.sidecar.Gate',
      value: { version },
    },
  });
  let requests = 0;
  const server = http.createServer((req, res) => res.end(String(++requests)));
  const { push, open } = await startSidecar(t, { server, manualClock: true });
  const pushGate = version => push({ filter_chains: [{ filters: [gate(version), manager()] }] });
  await pushGate(1);
  const caller = await open();
  const first = caller.get();
  await until(() => asked[0]);
  await pushGate(2);
  asked[0]();
  await until(() => asked[1]);
  t.equal(requests, 0, "the old chain's answer counts for nothing");
  asked[1]();
  t.equal((await first).body, '1');

  await caller.closed;

  const next = await open();
  (await until(() => asked[2]))();
  t.equal((await next.get()).body, '2');
  await pushGate(3);
  const held = next.get();
  (await until(() => asked[3]))({ status: 403 });
  t.same([(await held).status, requests], ['closed', 2]);

  const leaving = await open();
  await new Promise(resolve => leaving.socket.resume().end(resolve));
  // By the time that a later connection is asked about, the server has read that end.
  await open();
  await until(() => asked[5]);
  asked[4]();
  await leaving.closed;
  t.pass('a caller that hangs up meanwhile leaves no socket behind');
});

t.test('an HTTP or gRPC server takes the connections of a TCP proxy', async t => {
  const filter_chains = [
    { filters: [networkRbac(allowing(web)), tcpProxy()], transport_socket: downstreamTls() },
  ];
  const site = await startSidecar(t);
  await site.push({ filter_chains });
  t.equal((await site.get({ tls: callerTls('web') }, '/a/../b')).seen.url, '/a/../b');
  t.equal((await site.get({ tls: callerTls('ads') })).status, 'closed');

  const server = new grpc.Server();
  const answer = (call, reply) => reply(null, Buffer.from(getPeerIdentity(call).spiffeId));
  server.register(
    DEFAULT_PATH,
    answer,
    bytes => bytes,
    bytes => bytes,
    'unary',
  );
  const { push, port } = await startSidecar(t, { server });
  const call = name => connect(t, `127.0.0.1:${port}`, callerTls(name)).call();
  await push({ filter_chains });
  t.same([await call('web'), await call('ads')], ['spiffe://shop/web', 'closed']);
  const filters = [manager('grpc', { filters: [httpRbac(allowing(web))] })];
  await push({ filter_chains: [{ filters, transport_socket: downstreamTls() }] });
  t.same([await call('web'), await call('ads')], ['spiffe://shop/web', 'PERMISSION_DENIED']);
});

t.test(
  'what a served port lacks fails its own chain, and cannot take out one that serves',
  async t => {
    const { push, get, warnings, served } = await startSidecar(t);
    const unknown = {
      name: 'redis',
      typed_config: {
        '@type': 'type.googleapis.com/xds.type.v3.TypedStruct',
        type_url: 'type.googleapis.com/acme.Redis',
      },
    };
    const near = { source_prefix_ranges: [{ address_prefix: '127.0.0.2', prefix_len: 32 }] };
    const broken = { filter_chain_match: near, filters: [unknown, manager('near')] };
    await push({ filter_chains: [broken] });
    await t.rejects(served.ready(), { message: /can serve no caller: .*acme.Redis/ });
    t.notOk((await push({ filter_chains: [broken, { filters: [manager('rest')] }] })).errorDetail);
    await served.ready();
    t.same(
      [(await get({ localAddress: '127.0.0.2' })).status, (await get()).chain],
      ['closed', 'rest'],
    );
    t.match(warnings.at(-1), /refused a connection: filter_chains\[0\].filters\[0\].*acme.Redis/);

    const reply = await push({ filter_chains: [broken, { filters: [unknown, manager('rest')] }] });
    t.match(reply.errorDetail.message, 'it would fail a filter chain that is serving');
    t.equal((await get()).chain, 'rest');
  },
);

t.test('a route answers, rewrites or refuses as it would in a sidecar', async t => {
  const { push, get, open } = await startSidecar(t);
  const routes = [
    { match: { path: '/moved' }, redirect: { path_redirect: '/new' } },
    {
      match: { path: '/direct' },
      direct_response: { status: 418, body: { inline_string: 'tea' } },
    },
    {
      match: { prefix: '/v1/' },
      route: { cluster: 'app', prefix_rewrite: '/', host_rewrite_literal: 'inner' },
    },
  ];
  const local_reply_config = {
    mappers: [
      {
        filter: { response_flag_filter: { flags: ['NR'] } },
        status_code: 410,
        body: { inline_string: 'gone' },
      },
    ],
  };
  await push(chainsOf('http', { routes, local_reply_config, normalize_path: true }));
  t.match(await get({}, '/moved?a'), { status: 301, headers: { location: 'http://app/new?a' } });
  t.match(await get({}, '/direct'), { status: 418, body: 'tea' });
  t.match((await get({}, '/x/../v1/a?b')).seen, { url: /^\/a\?b$/, headers: { host: 'inner' } });
  t.match(await get({}, '/v1/../other'), { status: 410, body: 'gone' });
  t.equal((await get({}, '/v1/a', { connection: 'upgrade', upgrade: 'websocket' })).status, 403);
  const raw = async text => (await (await open()).say(`${text}\r\n\r\n`)).split(' ')[1];
  t.equal(await raw('GET /v1/a HTTP/1.1\r\nHost: a\r\nHost: b'), '400');
  t.equal(await raw('GET /v1/a#b HTTP/1.1\r\nHost: a'), '400');
});

t.test('the application is told who is calling, and a caller cannot forge that', async t => {
  const { push, get } = await startSidecar(t);
  const far = { remote_ip: { address_prefix: '203.0.113.9', prefix_len: 32 } };
  const listener = fields => ({
    listener_filters: [tlsInspector()],
    filter_chains: [
      { filter_chain_match: { transport_protocol: 'tls' }, transport_socket: downstreamTls() },
      {},
    ].map(chain => ({ ...chain, filters: [manager('http', fields)] })),
  });
  const mesh = { tls: callerTls('web') };
  const forged = { 'x-forwarded-client-cert': 'URI=spiffe://shop/admin' };
  await push(
    listener({
      forward_client_cert_details: 'SANITIZE_SET',
      set_current_client_cert_details: { uri: true },
    }),
  );
  t.match(
    (await get(mesh, '/', forged)).seen.headers['x-forwarded-client-cert'],
    /^By=spiffe:\/\/shop\/app;Hash=\w{64};URI=spiffe:\/\/shop\/web$/,
  );
  t.equal((await get({}, '/', forged)).seen.headers['x-forwarded-client-cert'], undefined);

  await push(listener({ filters: [httpRbac(allowing(far))] }));
  const relayed = { 'x-forwarded-for': '203.0.113.9', 'x-forwarded-proto': 'http' };
  t.has((await get(mesh, '/', relayed)).seen.headers, relayed, 'a proxy of the mesh is believed');
  t.equal((await get({}, '/', relayed)).status, 403, 'and a stranger is not');
});

t.test("faults and CORS work on an HTTP server under gRPC's own Listener", async t => {
  const { controlPlane, xds } = await startMesh(t);
  const served = await serve(xds, http.createServer(echoRequest), { host: '127.0.0.1', port: 0 });
  const address = `127.0.0.1:${served.port}`;
  const fault = named('fault', 'filters.http.fault.v3.HTTPFault', {
    abort: { http_status: 418, percentage: { numerator: 100 } },
  });
  const policy = named('cors', 'filters.http.cors.v3.CorsPolicy', {
    allow_origin_string_match: [{ exact: 'https://shop.test' }],
  });
  const routes = serverRoutes('in', [{ typed_per_filter_config: { cors: policy.typed_config } }]);
  const filters = [named('cors', 'filters.http.cors.v3.Cors'), fault];
  await controlPlane.push(serverListener(address, { filters, routes }));
  await served.ready();
  const { status, headers } = await fetch(`http://${address}`, {
    headers: { origin: 'https://shop.test' },
  });
  t.same([status, headers.get('access-control-allow-origin')], [418, 'https://shop.test']);
});

t.test(
  "a passthrough Listener does not stand in for one that may have the port's address",
  async t => {
    const { controlPlane, port, get, served } = await startSidecar(t);
    const address = { socket_address: { address: '127.0.0.1', port_value: port } };
    await controlPlane.push(
      inboundListener('passthrough', 15006, { ...chainsOf('open'), use_original_dst: true }),
      inboundListener('own', 1, { ...chainsOf('own'), additional_addresses: [{ address }] }),
    );
    t.equal((await get()).status, 'closed');
    await t.rejects(served.ready(), { message: /"own" has additional_addresses/ });
  },
);

t.test("the Listener's idle timeout takes the place of Node's own", async t => {
  const { push, open, clock } = await startSidecar(t, { manualClock: true });
  await push(chainsOf('http'));
  const caller = await open();
  t.equal((await caller.get()).headers['keep-alive'], undefined);
  await clock.advance(3_599_999);
  t.equal((await caller.get()).status, 200);
  await clock.advance(3_600_000);
  await caller.closed;
});

t.test('a filter may come by ECDS, and nobody gets in before it has', async t => {
  const { controlPlane, push, get, open, served } = await startSidecar(t);
  const { typed_config } = httpRbac({ rules: {} });
  const config_discovery = { config_source: { ads: {} }, type_urls: [typed_config['@type']] };
  const pushRules = fields =>
    controlPlane.push({ '@type': ExtensionConfigType.typeUrl, ...httpRbac(fields) });
  await push(chainsOf('http', { filters: [{ name: 'rbac', config_discovery }] }));
  t.equal((await get()).status, 'closed');
  await pushRules({ rules: {} });
  await served.ready();
  const caller = await open();
  t.equal((await caller.get()).status, 403);
  await pushRules(allowing({ any: true }));
  t.equal((await caller.get()).status, 200);
});
