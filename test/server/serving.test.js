'use strict';

const { once } = require('node:events');
const net = require('node:net');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsClient, XdsServer, XdsServerCredentials } = require('xds-mesh');
const { route, routes, serverListener, serverRoutes } = require('xds-mesh/testing');
const { rbac } = require('../routing/rbac-configs');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const { tcpProxy } = require('../support/sidecar');
const { HELD_PATH, connect, createServer } = require('../support/xds-server');

const insecure = () => grpc.ServerCredentials.createInsecure();
const version = number => ({ connectionManager: { stat_prefix: `v${number}` } });
const range = (address_prefix, prefix_len) => [{ address_prefix, prefix_len }];

async function start(t, meshOptions, serverOptions) {
  const mesh = await startMesh(t, meshOptions);
  const app = createServer(t, mesh, serverOptions);
  const port = await app.bind();
  const push = options => mesh.controlPlane.push(serverListener(port.address, options));
  return { ...mesh, ...app, ...port, port, push };
}

testBothVariants(t, 'a port serves only while it has its own Listener', async (t, apiType) => {
  const { controlPlane, address, port, push, events, warnings } = await start(t, { apiType });
  const attempt = () => connect(t, address).call();
  t.equal(await attempt(), 'closed');
  t.equal(port.result, undefined, 'bindAsync has not called back');

  await push();
  t.equal(`127.0.0.1:${await port.bound}`, address);
  t.equal(await attempt(), 'anonymous');

  await controlPlane.push({ ...serverListener('127.0.0.1:1'), name: serverListener(address).name });
  await until(() => events.length === 2);
  t.equal(await attempt(), 'closed');
  t.match(warnings.join(), /not serving: Listener .* has the address 127.0.0.1:1/);

  await push();
  await until(() => events.length === 3);
  await controlPlane.remove(serverListener(address));
  await until(() => events.length === 4);
  t.equal(await attempt(), 'closed');
  const states = ['serving', 'LISTENER_MISMATCH', 'serving', 'RESOURCE_REMOVED'];
  t.same(
    events,
    states.map(state => `${address} ${state}`),
  );
});

testBothVariants(t, 'routes are warmed, and change under open connections', async (t, apiType) => {
  const { controlPlane, address, port, push, warnings } = await start(t, { apiType });
  await push({ routes: 'in' });
  t.equal(await connect(t, address).call(), 'closed', 'not before its routes');
  await controlPlane.push(serverRoutes('in'));
  await port.bound;
  const open = connect(t, address);
  t.equal(await open.call(), 'anonymous');

  await controlPlane.push(routes('in', [route('elsewhere')]));
  t.equal(await open.call(), 'UNAVAILABLE');
  t.match(warnings.join(), 'without non_forwarding_action');
  await controlPlane.push(serverRoutes('in', [{}], { virtualHost: { domains: ['orders'] } }));
  t.equal(await open.call({ ':authority': 'orders' }), 'anonymous');
  t.equal(await open.call({ host: 'orders' }), 'anonymous');
  t.equal(await open.call({ ':authority': 'other', host: 'orders' }), 'UNAVAILABLE');
  t.match(await port.dial().failure(), {
    details: /^The server is not configured to serve this call$/,
  });

  await push({ routes: 'in' });
  await push({ routes: 'next', connectionManager: { drain_timeout: '0s' } });
  t.equal(await open.call({ host: 'orders' }), 'anonymous', 'nothing has drained it yet');
  await Promise.all([open.goaway(), controlPlane.push(serverRoutes('next'))]);
  t.equal(await connect(t, address).call(), 'anonymous');
});

testBothVariants(t, 'a changed Listener drains, and fails no call', async (t, apiType) => {
  const options = { drainGraceTimeMs: 5000 };
  const { clock, port, push, held } = await start(t, { apiType, manualClock: true }, options);
  await push();
  await port.bound;
  const caller = port.dial();
  const slow = [];
  for (const count of [1, 2]) {
    slow.push(caller.call({ path: HELD_PATH }));
    await until(() => held.length === count);
  }
  const load = caller.startLoad();
  for (let i = 0; i < 10; i++) {
    await push(version(i));
    await load.more(10);
  }
  t.same((await load.stop()).failures, []);
  await clock.advance(4999);
  held[0]();
  t.equal((await slow[0]).code, grpc.status.OK);
  t.notOk(slow[1].settled);
  await clock.advance(1);
  // Which it is depends on whether grpc-js hears first of its stream's end or of its connection's.
  t.match(grpc.status[(await slow[1]).code], /^(UNAVAILABLE|INTERNAL)$/);
});

t.test('a Listener with port 0 is for any port, but only on its own address', async t => {
  const { address, port, push, events } = await start(t);
  const anyPortOf = ip => ({ address: { socket_address: { address: ip, port_value: 0 } } });
  await push(anyPortOf('127.0.0.2'));
  t.equal(await until(() => events[0]), `${address} LISTENER_MISMATCH`);
  await push(anyPortOf('127.0.0.1'));
  await port.bound;
  t.equal(await connect(t, address).call(), 'anonymous');
});

t.test('new rules reach open connections at once, which then drain at different times', async t => {
  const { address, port, push, clock } = await start(t, { manualClock: true });
  await push();
  await port.bound;
  const open = Array.from({ length: 20 }, () => connect(t, address));
  const answers = async () => new Set(await Promise.all(open.map(({ call }) => call())));
  t.same(await answers(), new Set(['anonymous']));
  await push({ filters: [rbac({ rules: { action: 'ALLOW' } })] });
  t.same(await answers(), new Set(['PERMISSION_DENIED']));
  clock.advance(2500);
  t.same(await answers(), new Set(['PERMISSION_DENIED', 'closed']));
  clock.advance(2500);
  t.same(await answers(), new Set(['closed']));
});

t.test('a connection gets the most specific filter chain', async t => {
  const { address, push } = await start(t);
  const chain = (domain, match) =>
    serverListener(address, {
      routes: serverRoutes(domain, [{}], { virtualHost: { domains: [domain] } }),
      chain: { filter_chain_match: match },
    }).filter_chains[0];
  const local = { source_type: 'SAME_IP_OR_LOOPBACK' };
  const cases = [
    [{ prefix_ranges: range('127.0.0.0', 24) }, { prefix_ranges: range('127.9.9.9', 8) }, 'a'],
    [{ prefix_ranges: range('9.9.9.9', 0) }, local, 'a'],
    [{ prefix_ranges: range('::', 0) }, {}, 'b'],
    [{ transport_protocol: 'raw_buffer' }, local, 'a'],
    [{ source_prefix_ranges: range('127.0.0.1', 99) }, local, 'b'],
    [{ source_prefix_ranges: range('127.0.0.1', 32) }, {}, 'a'],
    [{ source_type: 'EXTERNAL' }, { source_ports: [1] }, 'default'],
    [{ prefix_ranges: range('127.0.0.1', 32), source_ports: [1] }, {}, 'default'],
    [{ server_names: ['a'] }, { transport_protocol: 'tls' }, 'default'],
    [{ destination_port: 1 }, { application_protocols: ['h2'] }, 'default'],
    [{ destination_port: Number(address.split(':')[1]) }, local, 'a'],
  ];
  for (const [a, b, winner] of cases) {
    await push({
      filter_chains: [chain('a', a), chain('b', b)],
      default_filter_chain: chain('default'),
    });
    t.equal(await connect(t, address).call({ host: winner }), 'anonymous', JSON.stringify([a, b]));
  }
  await push({ chain: { filter_chain_match: { source_type: 'EXTERNAL' } } });
  t.equal(await connect(t, address).call(), 'closed', 'with no chain, it is closed');
});

testBothVariants(t, 'what a server cannot honour is NACKed', async (t, apiType) => {
  const { address, push } = await start(t, { apiType });
  await push();
  const open = connect(t, address);
  const [plain] = serverListener(address).filter_chains;
  const matching = (...matches) => ({
    filter_chains: matches.map(filter_chain_match => ({ ...plain, filter_chain_match })),
  });
  const ports = Array.from({ length: 400 }, (_, i) => i + 1);
  const router = plain.filters[0].typed_config.http_filters[0].typed_config;
  const cases = [
    [{ listener_filters: [{ name: 'tls_inspector' }] }, 'listener_filters is not allowed'],
    [{ use_original_dst: true }, 'use_original_dst is not supported'],
    [{ address: undefined }, 'address.socket_address is required'],
    [{ filter_chains: [] }, 'needs `filter_chains`'],
    [{ chain: { filters: [tcpProxy()] } }, 'TcpProxy", which is not allowed'],
    [{ chain: { filters: [{ name: 'x', typed_config: router }, ...plain.filters] } }, 'filters[0]'],
    [{ chain: { transport_socket: { name: 'x', typed_config: router } } }, 'not DownstreamTls'],
    [{ tls: {} }, 'has no certificate to serve'],
    [{ connectionManager: { xff_num_trusted_hops: 1 } }, 'xff_num_trusted_hops'],
    [{ additional_addresses: [{}] }, 'additional_addresses is not supported'],
    [{ connectionManager: { codec_type: 'HTTP3' } }, 'codec_type is HTTP3'],
    [matching({}, undefined), 'duplicates a match of filter_chains[0]'],
    [matching({ server_names: ['a', 'b'] }, { server_names: ['b'] }), 'duplicates'],
    [matching(...['1::1', '1:0::2'].map(ip => ({ prefix_ranges: range(ip, 64) }))), 'duplicates'],
    [matching({ prefix_ranges: range('nowhere', 8) }), 'not an IP address'],
    [matching({ source_ports: ports, server_names: ports.map(String) }), 'over the limit'],
  ];
  for (const [fields, problem] of cases)
    t.match((await push(fields)).errorDetail?.message, problem);
  t.equal(await open.call(), 'anonymous', 'the last good Listener serves on');
});

t.test('ports are drained, unbound and shut down as in grpc-js', async t => {
  const { controlPlane, server, bind, port, push, held } = await start(t);
  const second = await bind();
  await Promise.all([push(), controlPlane.push(serverListener(second.address))]);
  await Promise.all([port.bound, second.bound]);
  const open = connect(t, port.address);
  await open.call();
  server.drain(port.address, 1000);
  await open.goaway();
  t.equal(await connect(t, port.address).call(), 'anonymous');

  const clash = createServer(t, {}).server;
  const error = await new Promise(resolve => clash.bindAsync(port.address, insecure(), resolve));
  t.equal(error.code, 'EADDRINUSE');
  if (process.platform === 'linux') {
    const [refusal] = await once(net.connect(port.result, '127.0.0.2'), 'error');
    t.equal(refusal.code, 'ECONNREFUSED', 'it listens nowhere else');
  }

  const slow = port.dial().call({ path: HELD_PATH });
  await until(() => held.length === 1);
  server.unbind(port.address);
  t.equal(await connect(t, port.address).call(), 'closed');
  t.equal(await connect(t, second.address).call(), 'anonymous');

  const unserved = await bind();
  let isDown = false;
  server.tryShutdown(() => (isDown = true));
  t.match(await unserved.bound, { message: /unbound before it served/ });
  t.equal(await connect(t, second.address).call(), 'closed');
  t.notOk(isDown, 'it waits for the call on the unbound port');
  held[0]();
  t.equal((await slow).code, grpc.status.OK);
  await until(() => isDown);
  t.throws(() => server.bindAsync(port.address, insecure(), () => {}), /after shutdown/);
});

t.test('forceShutdown ends calls at once', async t => {
  const { server, port, push, held } = await start(t, {}, { 'grpc.enable_channelz': 0 });
  await push();
  const slow = port.dial().call({ path: HELD_PATH });
  await until(() => held.length === 1);
  server.forceShutdown();
  t.ok([grpc.status.UNAVAILABLE, grpc.status.CANCELLED].includes((await slow).code));
});

t.test('a server says what is wrong with its set-up', async t => {
  const { controlPlane, server, xds, port, push } = await start(t);
  const { xds_servers } = controlPlane.bootstrap();
  const client = new XdsClient({ bootstrap: { xds_servers } });
  t.teardown(() => client.close());
  t.throws(() => new XdsServer({ client }), /server_listener_resource_name_template/);
  t.throws(() => new XdsServer({ drainGraceTimeMs: -1 }), /drainGraceTimeMs/);
  t.throws(() => server.bindAsync('localhost:80', insecure(), () => {}), /IP:port/);
  const plain = new grpc.Server();
  t.teardown(() => plain.forceShutdown());
  const credentials = new XdsServerCredentials(insecure());
  const failure = await new Promise(resolve =>
    plain.bindAsync('127.0.0.1:0', credentials, resolve),
  );
  t.match(failure?.message, /work only with an XdsServer/);

  await push();
  await port.bound;
  const state = new Promise(resolve => server.addServingStateListener(port.address, resolve));
  const [[, error]] = await Promise.all([once(server, 'notServing'), xds.close()]);
  t.equal(error.code, 'CLIENT_CLOSED');
  t.equal((await state).code, grpc.status.UNAVAILABLE);
});
