const { once } = require('node:events');
const http2 = require('node:http2');
const t = require('tap');
const { ClusterType, XdsClient, register } = require('xds-mesh');
const { ControlPlane, ManualClock, routes, service } = require('xds-mesh/testing');
const { startBackend, startSilentListener } = require('../support/backend');
const { createCaller } = require('../support/caller');
const { PROBE, pass } = require('../support/probes');
const { adsBootstrap } = require('../support/proxy');
const { startRelay } = require('../support/relay');
const { Scene, until } = require('../support/scripted-client');
const { NoteType, note, ttl } = require('../support/scripted-resources');
const { ScriptedServer } = require('../support/scripted-server');

async function startRelayed(t, options = {}) {
  const server = await new ScriptedServer().start();
  const relay = await startRelay(t, server.port);
  const scene = new Scene(server, { uri: relay.address, ...options });
  t.teardown(() => scene.xds.close().then(() => server.stop()));
  const [a] = await scene.subscribe(NoteType, options.name ?? 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1', options.wrapper)]);
  a.take();
  return { scene, relay, clock: scene.clock, a };
}

for (const [title, options, begin] of [
  ['a new name (SotW)', {}, scene => scene.watch(NoteType, 'b')],
  ['a new name (Delta)', { apiType: 'DELTA_GRPC' }, scene => scene.watch(NoteType, 'b')],
  ['a name under a wildcard', { name: '*' }, scene => scene.watch(NoteType, 'b')],
  ['a name with a fetch timeout', { profile: 'envoy' }, scene => scene.watch(NoteType, 'b')],
  ['the renewal of a TTL', { wrapper: ttl(600) }],
  ['what expired under a wildcard', { name: '*', wrapper: ttl(1) }],
]) {
  t.test(`a dead connection is replaced within 30 s while we wait for ${title}`, async t => {
    const { scene, relay, clock } = await startRelayed(t, options);
    if (begin) await pass(clock, 12);
    relay.cut();
    const b = begin?.(scene);
    await scene.advance(0);
    t.ok((await pass(clock, 33, () => scene.status.state !== 'connected')) <= 30);
    t.match(scene.status.error, /unreachable: it has not answered/);
    t.notOk(b?.take().includes('RESOURCE_NOT_FOUND'));

    clock.advance(1000);
    await scene.server.nextStream();
    t.equal(relay.connections, 2);
    await t.resolves(until(() => scene.status.state === 'connected'));
  });
}

t.test('a quiet connection is left alone while nothing waits on it', async t => {
  const { scene, relay, clock } = await startRelayed(t);
  relay.cut();
  await pass(clock, 36);
  t.equal(scene.status.state, 'connected');
  t.equal(clock.pending, 0);
});

t.test('a server that was held up gets its 15 s again before a name does not exist', async t => {
  const { scene, relay, clock } = await startRelayed(t);
  relay.freeze();
  const b = scene.watch(NoteType, 'b');
  await scene.advance(0);
  await pass(clock, 18);
  relay.thaw();
  await scene.advance(0);
  await scene.advance(14_999);
  t.strictSame(b.take(), []);
  await scene.advance(1);
  t.strictSame(b.take(), ['RESOURCE_NOT_FOUND']);
  t.equal(relay.connections, 1);
});

t.test('a long response on a slow link is not cut off', async t => {
  const { scene, relay, clock } = await startRelayed(t);
  const [b] = await scene.subscribe(NoteType, 'b');
  relay.cut();
  scene.stream.send(NoteType, 'v2', [note('a', '1'), note('b', 'x'.repeat(60_000))]);
  await pass(clock, 45, () => relay.trickle(2000));
  relay.thaw();
  t.match(await b.next(), [/^b=x+$/]);
  t.equal(relay.connections, 1);
});

t.test('a connection that is accepted and never answered is left by all its streams', async t => {
  const relay = await startRelay(t, (await startSilentListener(t)).port);
  const bootstrap = adsBootstrap(relay, 'GRPC');
  const { ads_config: api_config_source } = bootstrap.dynamic_resources;
  bootstrap.dynamic_resources.cds_config = { api_config_source };
  const scene = new Scene({}, { bootstrap });
  t.teardown(() => scene.xds.close());
  scene.watch(ClusterType, 'a');
  await until(() => relay.connections === 1);
  await scene.advance(10_000);
  scene.watch(NoteType, 'a');
  await scene.advance(11_000);
  await until(() => relay.connections === 2);
  t.not(scene.status.state, 'connected');
});

/** A bare HTTP/2 server, which greets its clients and gives each stream to `onStream`. */
async function startBare(t, onStream) {
  const server = http2.createServer().on('stream', (stream, headers) => {
    stream.on('error', () => {});
    onStream(stream, headers[':path']);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const scene = new Scene({ uri: `127.0.0.1:${server.address().port}` }, {});
  t.teardown(() => scene.xds.close().then(() => server.close()));
  return scene;
}

t.test('a server is not called connected until it answers a call', async t => {
  const paths = [];
  let session;
  const scene = await startBare(t, (stream, path) => {
    paths.push(path);
    ({ session } = stream);
  });
  const events = [];
  scene.xds.on('connection', ({ connected }) => events.push(connected));
  const a = scene.watch(NoteType, 'a');
  await until(() => paths.length === 1);
  t.equal(scene.status.state, 'connecting');
  await pass(scene.clock, 30, () => scene.status.state === 'waiting');
  scene.clock.advance(1000);
  await until(() => paths.length === 4);
  t.strictSame(paths, [paths[0], PROBE, paths[0], PROBE]);
  t.strictSame(events, [false]);
  t.equal(scene.status.state, 'connecting');
  t.strictSame(a.take(), ['SERVER_UNREACHABLE']);
  await scene.xds.close();
  await t.resolves(
    until(() => session.destroyed),
    'the open probe does not outlast the client',
  );
});

t.test('a stream that waits on a connection after its GOAWAY moves to a new one', async t => {
  const sessions = [];
  const scene = await startBare(t, ({ session }) => {
    if (sessions.push(session) === 1) session.goaway(0, 2 ** 31 - 1);
  });
  const a = scene.watch(NoteType, 'a');
  await until(() => sessions.length === 1);
  await pass(scene.clock, 30, () => sessions.length > 1);
  t.equal(new Set(sessions).size, 2);
  t.notOk(a.take().includes('RESOURCE_NOT_FOUND'));
});

for (const format of ['bootstrap', 'envoyBootstrap']) {
  t.test(`a control plane that freezes during a change fails no call (${format})`, async t => {
    const controlPlane = await ControlPlane.start();
    t.teardown(() => controlPlane.close());
    await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
    const relay = await startRelay(t, controlPlane.port);
    const [, port] = relay.address.split(':');
    const bootstrap = JSON.stringify(controlPlane[format]()).replace(controlPlane.port, port);
    const clock = new ManualClock();
    const xds = new XdsClient({ bootstrap: JSON.parse(bootstrap), clock, logger: { warn() {} } });
    t.teardown(() => xds.close());
    register({ client: xds });
    const caller = createCaller(t, 'xds:///orders');
    t.equal(await caller.whoAnswers(), 'blue');

    await controlPlane.push(routes('orders', 'next'));
    relay.freeze();
    await pass(clock, 60);
    t.not(xds.dump().servers[0].state, 'connected');
    t.equal(await caller.whoAnswers(), 'blue');
  });
}
