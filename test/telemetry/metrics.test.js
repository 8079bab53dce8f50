'use strict';

// Runs alone, because it needs the process's default client to be unmade.
const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { MeterProvider, MetricReader } = require('@opentelemetry/sdk-metrics');
const { ClusterType, XdsClient, register } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { service, withTtl } = require('xds-mesh/testing');
const { startBackend, startBackends } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { startMesh, testBothVariants } = require('../support/mesh');

const CLUSTER = 'envoy.config.cluster.v3.Cluster';
const REQUESTS = 'xds_mesh.cluster.requests';
const REFUSED = 'xds_mesh.requests.refused';

class Reader extends MetricReader {
  async onForceFlush() {}
  async onShutdown() {}
}

/** `read(name)` gives each series' value by its label values, joined with spaces. */
function startSdk(t) {
  const reader = new Reader();
  const meterProvider = new MeterProvider({ readers: [reader] });
  t.teardown(() => meterProvider.shutdown());
  const all = async () => {
    const { resourceMetrics, errors } = await reader.collect();
    if (errors.length > 0) throw errors[0];
    return resourceMetrics.scopeMetrics.flatMap(scope => scope.metrics);
  };
  const read = async name => {
    const points = (await all()).find(each => each.descriptor.name === name)?.dataPoints ?? [];
    return Object.fromEntries(
      points.map(({ attributes, value }) => [Object.values(attributes).join(' '), value]),
    );
  };
  return { meterProvider, all, read };
}

const typed = (name, fields) => ({ '@type': `type.googleapis.com/envoy.${name}`, ...fields });
const faultyListener = (name, abort) =>
  listener(name, {
    connectionManager: {
      http_filters: [
        {
          name: 'fault',
          typed_config: typed('extensions.filters.http.fault.v3.HTTPFault', {
            abort: { ...abort, percentage: { numerator: 100 } },
          }),
        },
        { name: 'router', typed_config: typed('extensions.filters.http.router.v3.Router') },
      ],
    },
  });

testBothVariants(t, "the client's metrics are those of gRFC A78", async (t, apiType) => {
  const { meterProvider, all, read } = startSdk(t);
  const { controlPlane, xds, received } = await startMesh(t, { apiType, meterProvider });
  const at = `#client ${controlPlane.address}`;
  await controlPlane.push(cluster('a'), cluster('b'));
  for (const name of ['a', 'b', 'c']) xds.watch(ClusterType, name);
  await received(ClusterType, 'b');
  t.same(await read('grpc.xds_client.resource_updates_valid'), { [`${at} ${CLUSTER}`]: 2 });
  t.same(await read('grpc.xds_client.connected'), { [at]: 1 });

  await controlPlane.push(cluster('a', { eds_cluster_config: undefined }));
  t.same(await read('grpc.xds_client.resource_updates_invalid'), { [`${at} ${CLUSTER}`]: 1 });
  t.same(await read('grpc.xds_client.resources'), {
    [`#client #old acked ${CLUSTER}`]: 1,
    [`#client #old nacked_but_cached ${CLUSTER}`]: 1,
    [`#client #old requested ${CLUSTER}`]: 1,
  });
  await controlPlane.push(cluster('a'));
  const states = await read('grpc.xds_client.resources');
  t.equal(states[`#client #old nacked_but_cached ${CLUSTER}`], 0, 'no series goes stale');

  await controlPlane.stop();
  await until(() => xds.dump().servers[0].error);
  t.same(await read('grpc.xds_client.connected'), { [at]: 0 });
  t.same(await read('grpc.xds_client.server_failure'), { [at]: 1 });

  const shapes = (await all()).map(({ descriptor: { name, unit }, dataPoints: [point] }) =>
    [name, unit, ...Object.keys(point.attributes)].join(' '),
  );
  t.same(shapes.sort(), [
    'grpc.xds_client.connected {connected} grpc.target grpc.xds.server',
    'grpc.xds_client.resource_updates_invalid {resource} grpc.target grpc.xds.server grpc.xds.resource_type',
    'grpc.xds_client.resource_updates_valid {resource} grpc.target grpc.xds.server grpc.xds.resource_type',
    'grpc.xds_client.resources {resource} grpc.target grpc.xds.authority grpc.xds.cache_state grpc.xds.resource_type',
    'grpc.xds_client.server_failure {failure} grpc.target grpc.xds.server',
  ]);
});

t.test('gRPC attempts are counted by status and timed, and retries are counted', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, client, clock } = await startMesh(t, { meterProvider, manualClock: true });
  const blue = await startBackend(t, 'blue');
  const retry_policy = { retry_on: 'unavailable', num_retries: 2 };
  await controlPlane.push(
    listener('orders'),
    routes('orders', [route('orders', { action: { retry_policy } })]),
    cluster('orders'),
    endpoints('orders', [blue]),
  );
  blue.failWith(status.UNAVAILABLE, { times: 2 });
  await client.whoAnswers('orders');
  blue.hold();
  const slow = client.whoAnswers('orders');
  await until(() => blue.heldCalls === 1);
  clock.advance(300);
  blue.release();
  await slow;

  t.same(await read(REQUESTS), { 'orders grpc OK': 2, 'orders grpc UNAVAILABLE': 2 });
  t.same(await read('xds_mesh.cluster.retries'), { orders: 2 });
  const { count, sum, buckets } = (await read('xds_mesh.cluster.request.duration'))['orders grpc'];
  t.same([count, sum, buckets.counts[buckets.boundaries.indexOf(0.5)]], [4, 0.3, 1]);
  t.same(await read(REFUSED), {}, "an endpoint's failure is no refusal");
});

t.test('HTTP attempts are counted by status and timed, and retries are counted', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, whoAnswers } = await startHttpMesh(t, { meterProvider });
  const web = await startHttpBackend(t, 'web', (req, res, echo) => {
    if (web.requests.length === 1) res.writeHead(503).end();
    else if (web.requests.length === 2) req.socket.destroy();
    else echo();
  });
  const retry_policy = { retry_on: '5xx', num_retries: 2 };
  await controlPlane.push(
    listener('web'),
    routes('web', [route('web', { action: { retry_policy } })]),
    cluster('web'),
    endpoints('web', [web]),
  );
  await whoAnswers('http://web/');
  t.same(await read(REQUESTS), {
    'web http 503': 1,
    'web http local_failure': 1,
    'web http 200': 1,
  });
  t.same(await read('xds_mesh.cluster.retries'), { web: 2 });
  t.equal((await read('xds_mesh.cluster.request.duration'))['web http'].count, 3);
});

t.test('each request that the mesh fails is counted once, by cluster and reason', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, client, fetch } = await startHttpMesh(t, { meterProvider });
  const dropAll = { drop_overloads: [{ category: 'all', drop_percentage: { numerator: 100 } }] };
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(
    service('empty', []),
    service('dropping', [blue], { endpoints: { policy: dropAll } }),
    listener('lost'),
    routes('lost', [route('empty', { match: { path: '/other' } })]),
    faultyListener('faulty', { http_status: 503 }),
    routes('faulty', 'empty'),
  );
  for (const name of ['empty', 'dropping', 'lost', 'faulty']) {
    await client.failure(name);
    await fetch(`http://${name}/`).catch(() => {});
  }
  t.same(await read(REFUSED), {
    'empty NO_ENDPOINTS': 2,
    'dropping DROPPED': 2,
    ' NO_ROUTE': 2,
    'empty FILTER_REFUSED': 2,
  });
  t.same(await read(REQUESTS), {});
});

t.test('a call that waits for ready and is then served is not counted as refused', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, client } = await startMesh(t, { meterProvider });
  await controlPlane.push(service('orders', []));
  await client.failure('orders');
  const waiting = client.whoAnswers('orders', { waitForReady: true });
  await controlPlane.push(endpoints('orders', [await startBackend(t, 'blue')]));
  await waiting;
  t.same(await read(REFUSED), { 'orders NO_ENDPOINTS': 1 });
});

t.test('a cluster name that a caller makes up never becomes a label', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, fetch } = await startHttpMesh(t, { meterProvider });
  const byHeader = { match: { prefix: '' }, route: { cluster_header: 'x-to' } };
  await controlPlane.push(listener('web'), routes('web', [byHeader]), service('private', []));
  await fetch('http://web/', { headers: { 'x-to': 'private' } }).catch(() => {});
  t.same(await read(REFUSED), { ' NO_ENDPOINTS': 1 });
});

t.test('ejections are counted by cluster and reason', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, client, clock } = await startMesh(t, { meterProvider, manualClock: true });
  const [good, bad] = await startBackends(t, 'good', 'bad');
  const outlier_detection = {
    interval: '1s',
    max_ejection_percent: 50,
    enforcing_failure_percentage: 100,
    failure_percentage_minimum_hosts: 1,
    failure_percentage_request_volume: 3,
  };
  await controlPlane.push(service('orders', [good, bad], { cluster: { outlier_detection } }));
  bad.failWith(status.INTERNAL);
  await until(async () => (await client.call('orders')) && bad.calls.length >= 3);
  clock.advance(1000);
  t.same(await read('xds_mesh.cluster.ejections'), { 'orders failure_percentage': 1 });
});

t.test('the expiry of endpoints is counted against the cluster that uses them', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, xds, clock } = await startMesh(t, { meterProvider, manualClock: true });
  const eds_cluster_config = { eds_config: { ads: {} }, service_name: 'pods' };
  await controlPlane.push(
    listener('orders'),
    routes('orders', 'orders'),
    withTtl(cluster('orders', { eds_cluster_config }), 2000),
    withTtl(endpoints('pods', ['127.0.0.1:1']), 1000),
  );
  xds.watchTarget('orders');
  await xds.ready('orders');
  clock.advance(2000);
  const assignment = 'envoy.config.endpoint.v3.ClusterLoadAssignment';
  t.same(await read('xds_mesh.cluster.expiries'), {
    [`orders ${assignment}`]: 1,
    [`orders ${CLUSTER}`]: 1,
  });
  t.same(await read('xds_mesh.resource.expiries'), {
    [`${controlPlane.address} ${assignment}`]: 1,
    [`${controlPlane.address} ${CLUSTER}`]: 1,
  });
});

t.test('series are bounded, and names from a control plane stay short text', async t => {
  const seen = [];
  const meter = {
    createCounter: name => ({
      add: (_, labels) =>
        name.endsWith('cluster.expiries') && seen.push(labels['xds_mesh.cluster']),
    }),
    createHistogram: () => ({}),
    createObservableGauge: () => ({ addCallback() {} }),
  };
  const { controlPlane, xds, clock } = await startMesh(t, {
    meterProvider: { getMeter: () => meter },
    manualClock: true,
  });
  xds.watch(ClusterType, '*');
  await controlPlane.waitForSubscription(ClusterType, '*');
  const many = Array.from({ length: 10_009 }, (_, i) => cluster(`c${i}`));
  await controlPlane.push(withTtl(cluster(`\x1b[2J${'x'.repeat(5000)}`), 500), withTtl(many, 1000));
  clock.advance(1000);
  t.equal(seen[0], `\\u001b[2J${'x'.repeat(252)}...`);
  t.equal(new Set(seen).size, 10_001);
  t.equal(seen.filter(name => name === '#other').length, 10);
});

t.test('clients that share a provider add up, and a closed one leaves the gauges', async t => {
  const { meterProvider, read } = startSdk(t);
  const meshes = [await startMesh(t, { meterProvider }), await startMesh(t, { meterProvider })];
  for (const { controlPlane, xds, received } of meshes) {
    await controlPlane.push(cluster('orders'));
    xds.watch(ClusterType, 'orders');
    await received(ClusterType, 'orders');
  }
  const acked = `#client #old acked ${CLUSTER}`;
  t.same(await read('grpc.xds_client.resources'), { [acked]: 2 });
  await meshes[0].xds.close();
  t.same(await read('grpc.xds_client.resources'), { [acked]: 1 });
});

t.test('register() meters a client that is in use already, once', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane, xds, client } = await startMesh(t);
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  await client.whoAnswers('orders');
  register({ client: xds, meterProvider });
  register({ client: xds, meterProvider });
  await client.whoAnswers('orders');
  t.same(await read(REQUESTS), { 'orders grpc OK': 1 });
  t.same(Object.values(await read('grpc.xds_client.connected')), [1]);
});

t.test('register() meters the client that the environment describes', async t => {
  const { meterProvider, read } = startSdk(t);
  const { controlPlane } = await startMesh(t);
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  process.env.GRPC_XDS_BOOTSTRAP_CONFIG = JSON.stringify(controlPlane.bootstrap());
  t.teardown(() => delete process.env.GRPC_XDS_BOOTSTRAP_CONFIG);
  register({ meterProvider });
  await createCaller(t, 'xds:///orders').whoAnswers();
  t.same(await read(REQUESTS), { 'orders grpc OK': 1 });
});

t.test('a provider that throws fails no call, and what is no provider is refused', async t => {
  const fail = () => JSON.parse('{');
  const meter = {
    createCounter: () => ({ add: fail }),
    createHistogram: () => ({ record: fail }),
    createObservableGauge: () => ({ addCallback() {} }),
  };
  const { controlPlane, client, warnings } = await startMesh(t, {
    meterProvider: { getMeter: () => meter },
  });
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  t.equal(await client.whoAnswers('orders'), 'blue');
  t.match(warnings.join('\n'), /^xds-mesh: The meterProvider threw: .*$/);
  t.throws(() => new XdsClient({ meterProvider: {} }), /must be an OpenTelemetry MeterProvider/);
  t.throws(() => register({ meterProvider: null }), /must be an OpenTelemetry MeterProvider/);
});

t.test('nothing is loaded for metrics until they are asked for', async t => {
  const { controlPlane } = await startMesh(t);
  await controlPlane.push(service('orders', ['127.0.0.1:1']));
  const script = `
    const xds = new (require('xds-mesh').XdsClient)({ bootstrap: JSON.parse(process.argv[1]) });
    const loaded = () => Object.keys(require.cache)
      .map(file => /(?:dist|node_modules).*(metrics|opentelemetry)/.exec(file)?.[1])
      .filter(Boolean);
    xds.ready('orders').then(() => {
      xds.on('nack', () => {});
      const before = loaded();
      const instrument = () => ({ addCallback() {} });
      const meter = { createCounter() {}, createHistogram() {}, createObservableGauge: instrument };
      require('xds-mesh').register({ client: xds, meterProvider: { getMeter: () => meter } });
      console.log(JSON.stringify([before, [...new Set(loaded())]]));
    });`;
  const args = ['-e', script, JSON.stringify(controlPlane.bootstrap())];
  const { stdout } = await promisify(execFile)(process.execPath, args, { cwd: __dirname });
  t.same(JSON.parse(stdout), [[], ['metrics']]);
});

t.test("a password in a source's address reaches no attribute", async t => {
  const { meterProvider, all, read } = startSdk(t);
  const { controlPlane, xds, warnings } = await startMesh(t, { meterProvider });
  const target_uri = `me:hunter2@${controlPlane.address}`;
  const grpc_services = [{ google_grpc: { target_uri, stat_prefix: 'eds' } }];
  const eds_config = { api_config_source: { api_type: 'GRPC', grpc_services } };
  await controlPlane.push(
    service('orders', [], { cluster: { eds_cluster_config: { eds_config } } }),
  );
  xds.watchTarget('orders').on('error', () => {});
  await until(async () => Object.keys(await read('grpc.xds_client.resource_updates_invalid'))[0]);
  t.notMatch(JSON.stringify([await all(), xds.dump(), warnings]), 'hunter2');

  for (const server_uri of [target_uri, `dns:///${target_uri}`, `dns://me:hunter2@127.0.0.1/a`]) {
    const bootstrap = { xds_servers: [{ server_uri, channel_creds: [{ type: 'insecure' }] }] };
    const error = t.throws(() => new XdsClient({ bootstrap, meterProvider }), /server_uri/);
    t.notMatch(error.message, 'hunter2');
  }
});
