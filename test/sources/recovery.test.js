// What has been lost, whether to a TTL or to a passing fault of our own, comes back.
// Runs alone, because it needs code that no other test has loaded yet.
const { execFile } = require('node:child_process');
const Module = require('node:module');
const { promisify } = require('node:util');
const t = require('tap');
const { ClusterType, XdsClient, defineResourceType } = require('xds-mesh');
const { ControlPlane, cluster, routes, service, withTtl } = require('xds-mesh/testing');
const { startMesh, testBothVariants } = require('../support/mesh');
const { scratch } = require('../support/scratch');
const { Recorder, inBoth, until } = require('../support/scripted-client');
const { NoteType, heartbeat, memo, note, ttl } = require('../support/scripted-resources');

const shortage = () => Object.assign(new Error('EMFILE: too many open files'), { code: 'EMFILE' });

for (const name of ['a', '*']) {
  const title = `what expired under the watch "${name}" is back once heartbeats are`;
  testBothVariants(t, title, async (t, apiType) => {
    const { controlPlane, xds, clock } = await startMesh(t, { apiType, manualClock: true });
    await controlPlane.push(withTtl(cluster('a'), 5000));
    const watcher = new Recorder(xds.watch(ClusterType, name));
    await watcher.next();
    clock.advance(5000);
    t.equal(watcher.take()[0], '-a');
    await controlPlane.heartbeat();
    clock.advance(2000);
    t.strictSame(await watcher.next(), ['a']);
  });
}

inBoth(t, 'a server that only ever renews is given new streams less and less', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1', ttl(1))]);
  await scene.advance(1000);
  for (const waitMs of [2000, 4000, 8000]) {
    await scene.stream.push(NoteType, 'v1', [heartbeat('a', 1)]);
    await scene.advance(waitMs - 1);
    t.equal(scene.status.state, 'connected');
    await scene.advance(1);
    scene.stream = await scene.server.nextStream();
    const { versionInfo = '', initialResourceVersions = {} } = await scene.stream.next(NoteType);
    t.same([versionInfo, initialResourceVersions], ['', {}], 'it claims to hold nothing');
  }
});

inBoth(t, 'a resource of another type is NACKed whatever its name', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  const nack = await scene.stream.push(NoteType, 'v1', [note('a', '1'), memo('unasked', '1')]);
  t.match(nack.errorDetail?.message, /resources\[1] does not belong: .*test\.Memo/);
  t.strictSame(a.take(), ['a=1']);
});

inBoth(t, 'a resource that we ran short on is not NACKed, and comes again', async (t, scene) => {
  let isShort = true;
  const decode = () => {
    if (isShort) throw shortage();
    return 'decoded';
  };
  const type = defineResourceType({ typeUrl: NoteType.typeUrl, decode });
  const [a] = await scene.subscribe(type, 'a');
  scene.stream.send(type, 'v1', [note('a', '1')]);
  t.strictSame(await a.next(), ['STREAM_FAILED']);
  t.notOk(scene.stream.requests.some(request => request.errorDetail));
  isShort = false;
  await scene.advance(1000);
  const stream = await scene.server.nextStream();
  t.equal((await stream.push(type, 'v1', [note('a', '1')])).errorDetail, null);
  t.strictSame(a.take(), ['a=decoded']);
});

/** Makes the loading of one of our files fail, as when another thread has taken the reserve. */
function starve(t, pattern) {
  const { _load: load } = Module;
  const starved = { count: 0, end: () => (Module._load = load) };
  Module._load = (id, ...rest) => {
    if (!pattern.test(id)) return load.call(Module, id, ...rest);
    starved.count++;
    throw shortage();
  };
  t.teardown(starved.end);
  return starved;
}

t.test('a file that we ran short on is not blamed, and is read again', async t => {
  const resources = [cluster('a', { lb_policy: 'RING_HASH' })];
  const path = scratch(t)('cds.json', JSON.stringify({ resources }));
  const bootstrap = { dynamic_resources: { cds_config: { path_config_source: { path } } } };
  const xds = new XdsClient({ bootstrap, logger: { warn() {} } });
  t.teardown(() => xds.close());
  const starved = starve(t, /(^|\/)list(\.js)?$/);
  const a = new Recorder(xds.watch(ClusterType, 'a'));
  await until(() => starved.count > 0);
  starved.end();
  t.strictSame(await a.next(), ['a']);
});

/** Runs in a process of its own, and resolves a target that needs much while at the limit. */
async function outOfDescriptors() {
  const fs = require('node:fs');
  const { XdsClient } = require('xds-mesh');
  const xds = new XdsClient({ bootstrap: JSON.parse(process.argv[1]) });
  const next = name =>
    new Promise((resolve, reject) =>
      xds.watchTarget(name).on('update', resolve).on('error', reject),
    );
  await next('plain');
  const held = [];
  try {
    for (;;) held.push(fs.openSync('/dev/null'));
  } catch (error) {
    console.log(error.code);
  }
  const { clusters } = await next('exotic');
  console.log(clusters.get('exotic').endpoints.priorities.length);
  await xds.close();
}

const skip = process.platform === 'win32';
t.test('with no descriptor left, code is still loaded and files are read', { skip }, async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const [listener, , , assignment] = service('exotic', ['127.0.0.1:1']);
  const path = scratch(t)('eds.yaml', require('yaml').stringify({ resources: [assignment] }));
  await controlPlane.push(
    service('plain', ['127.0.0.1:1']),
    listener,
    routes('exotic', [{ match: { safe_regex: { regex: '/.*' } }, route: { cluster: 'exotic' } }]),
    cluster('exotic', {
      lb_policy: 'RING_HASH',
      lrs_server: { self: {} },
      eds_cluster_config: { eds_config: { path_config_source: { path } } },
    }),
  );
  const bootstrap = controlPlane.bootstrap({ serverFeatures: ['trusted_xds_server'] });
  const command = [process.execPath, '-e', `(${outOfDescriptors})()`, JSON.stringify(bootstrap)];
  const { stdout, stderr } = await promisify(execFile)(
    'sh',
    ['-c', 'ulimit -n 128 && exec "$@"', 'sh', ...command],
    { cwd: __dirname, timeout: 20_000 },
  );
  t.strictSame([stdout, stderr], ['EMFILE\n1\n', '']);
});
