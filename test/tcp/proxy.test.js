'use strict';

const { once } = require('node:events');
const t = require('tap');
const { MeterProvider, MetricReader } = require('@opentelemetry/sdk-metrics');
const { ClusterType, ListenerType } = require('xds-mesh');
const { endpoints } = require('xds-mesh/testing');
const { refusingAddress } = require('../support/backend');
const { until } = require('../support/caller');
const { edsCluster } = require('../support/clusters');
const support = require('../support/tcp');

const { errorOf, mutualTls, startGreeters, startTcpBackend, startTcpMesh } = support;
const { tcpListener, tcpService } = support;
const thresholds = limits => ({ circuit_breakers: { thresholds: [limits] } });
const weighted = weights => ({
  weighted_clusters: {
    clusters: Object.entries(weights).map(([name, weight]) => ({ name, weight })),
  },
});

async function start(t, backends, fields, options) {
  const mesh = await startTcpMesh(t, options);
  await mesh.push(tcpService('db', backends, fields));
  return mesh;
}

/** Resolves once a byte has been there and back, which shows that the socket is open. */
const ping = socket => (socket.write('?'), once(socket, 'data'));

/** It takes connections and never answers, so that a TLS handshake with it waits. */
const startStalling = t => startTcpBackend(t, socket => socket.resume().on('end', socket.end));

t.test('connections go round the endpoints, each of which is dialled once for each', async t => {
  const backends = await startGreeters(t, 'blue', 'green');
  const { tally } = await start(t, backends);
  t.same(await tally(6), { blue: 3, green: 3 });
  t.same(
    backends.map(each => each.connections),
    [3, 3],
  );
  await until(() => backends.every(each => each.sockets.size === 0));
});

t.test('weighted clusters share connections by their weights', async t => {
  const [blue, green] = await startGreeters(t, 'blue', 'green');
  const { push, tally } = await startTcpMesh(t);
  const clusters = [edsCluster('blue', [blue]), edsCluster('green', [green])];
  await push(tcpListener('db', weighted({ blue: 4, green: 1 })), clusters);
  const counts = await tally(100);
  t.ok(counts.green > 8 && counts.green < 32, `green had ${counts.green}`);
  t.equal(counts.blue + counts.green, 100);
});

t.test('least request counts a connection for as long as it is open', async t => {
  const backends = await startGreeters(t, 'blue', 'green');
  const cluster = { lb_policy: 'LEAST_REQUEST', least_request_lb_config: { choice_count: 10 } };
  const { greeted, tally } = await start(t, backends, { cluster });
  const { greeting } = await greeted();
  t.same(await tally(8), { [greeting === 'blue' ? 'green' : 'blue']: 8 });
});

t.test("a source_ip hash policy keeps a process's connections on one endpoint", async t => {
  const backends = await startGreeters(t, 'a', 'b', 'c');
  const cluster = { lb_policy: 'RING_HASH' };
  const hashed = await start(t, backends, { cluster, proxy: { hash_policy: [{ source_ip: {} }] } });
  t.match(Object.entries(await hashed.tally(20)), [[/^[abc]$/, 20]]);
  t.same(Object.keys(await (await start(t, backends, { cluster })).tally(30)).sort(), [
    'a',
    'b',
    'c',
  ]);
});

t.test(
  'an endpoint that refuses fails its share, unless max_connect_attempts allows more',
  async t => {
    const backends = [await refusingAddress(t), ...(await startGreeters(t, 'blue'))];
    t.same(await (await start(t, backends)).tally(4), { blue: 2, ENDPOINTS_UNREACHABLE: 2 });
    const { open, tally } = await start(t, backends, { proxy: { max_connect_attempts: 2 } });
    t.same(await tally(4), { blue: 4 });
    t.equal((await open().end('early').toArray()).join(''), 'blueearly');
  },
);

t.test('attempts wait for backoff_options, and stop at max_connect_attempts', async t => {
  const backend = await startTcpBackend(t, socket => socket.destroy());
  const proxy = { max_connect_attempts: 3, backoff_options: { base_interval: '10s' } };
  const { open, clock } = await start(
    t,
    [backend],
    { proxy, cluster: mutualTls() },
    { manualClock: true },
  );
  const socket = open();
  const failed = errorOf(socket);
  await until(() => backend.connections === 1);
  await until(() => socket.destroyed || clock.advance(500));
  t.match(await failed, { cause: { code: 'HANDSHAKE_FAILED' } });
  t.equal(backend.connections, 3);
  t.ok(clock.now() >= 0.8 * 30_000, 'the waits were 10 s and 20 s, less their jitter');
});

t.test('connect_timeout ends a dial, and so does destroying the socket', async t => {
  const backend = await startStalling(t);
  const cluster = { ...mutualTls(), connect_timeout: '2s' };
  const { open, clock } = await start(t, [backend], { cluster }, { manualClock: true });
  const [late, dropped] = [open(), open()];
  await until(() => backend.sockets.size === 2);
  dropped.destroy();
  await until(() => backend.sockets.size === 1);
  clock.advance(2000);
  t.match(await errorOf(late), { code: 'ECONNREFUSED', message: /no answer in 2 s/ });
  await until(() => backend.sockets.size === 0);
});

t.test('idle_timeout counts from the last byte either way, and is an hour by default', async t => {
  const [blue] = await startGreeters(t, 'blue');
  const { greeted, clock } = await start(t, [blue], {}, { manualClock: true });
  const socket = await greeted();
  const [far] = blue.sockets;
  far.unpipe().resume();
  for (const [from, to] of [
    [socket, far],
    [far, socket],
    [socket, far],
  ]) {
    clock.advance(3_599_000);
    from.write('x');
    await once(to, 'data');
  }
  clock.advance(3_600_000);
  t.match(await errorOf(socket), { code: 'ETIMEDOUT', cause: { message: /idle_timeout/ } });
  await until(() => blue.sockets.size === 0);
});

t.test('a connection is not idle while one long write is on its way', async t => {
  const [blue] = await startGreeters(t, 'blue');
  const { greeted, clock } = await start(t, [blue], {}, { manualClock: true });
  const socket = await greeted();
  const [far] = blue.sockets;
  const total = 48 * 2 ** 20;
  // The whole takes three hours.
  far.unpipe().on('data', ({ length }) => clock.advance(Math.floor((length / total) * 10_800_000)));
  far.on('end', () => far.end()).resume();
  t.equal(await errorOf(socket.end(Buffer.alloc(total))), null);
});

t.test('a connection that has been busy reaches its idle_timeout at most 100 ms late', async t => {
  const backends = await startGreeters(t, 'blue');
  const proxy = { idle_timeout: '0.05s' };
  const { greeted, clock } = await start(t, backends, { proxy }, { manualClock: true });
  const socket = await greeted();
  for (let i = 0; i < 200; i++) await (clock.advance(2), ping(socket));
  clock.advance(49);
  t.notOk(socket.destroyed);
  clock.advance(101);
  t.match(await errorOf(socket), { code: 'ETIMEDOUT' });
});

t.test('max_downstream_connection_duration ends even a busy connection', async t => {
  const proxy = { idle_timeout: '0s', max_downstream_connection_duration: '7200s' };
  const backends = await startGreeters(t, 'blue');
  const { greeted, clock } = await start(t, backends, { proxy }, { manualClock: true });
  const socket = await greeted();
  clock.advance(7_199_000);
  await ping(socket);
  clock.advance(1000);
  t.match(await errorOf(socket), { code: 'ETIMEDOUT', message: /max_downstream_connection/ });
});

for (const kind of ['thresholds', 'per_host_thresholds']) {
  t.test(`${kind}.max_connections refuses one more, until one closes`, async t => {
    const [blue] = await startGreeters(t, 'blue');
    const cluster = { circuit_breakers: { [kind]: [{ max_connections: 2, max_requests: 1 }] } };
    const { greeted, open, whoAnswers } = await start(t, [blue], { cluster });
    const [first] = await Promise.all([greeted(), greeted()]);
    t.match(await errorOf(open()), {
      code: 'ECONNREFUSED',
      cause: { code: 'CIRCUIT_OPEN', message: `circuit_breakers.${kind}.max_connections is 2` },
    });
    first.destroy();
    t.equal(await whoAnswers(), 'blue');
    t.equal(blue.connections, 3);
  });
}

t.test('max_pending_requests limits the connections that are still being made', async t => {
  const backend = await startStalling(t);
  const cluster = { ...mutualTls(), ...thresholds({ max_pending_requests: 1 }) };
  const { open } = await start(t, [backend], { cluster });
  const first = open();
  await until(() => backend.connections === 1);
  t.match(await errorOf(open()), { message: /max_pending_requests is 1/ });
  first.destroy();
  open();
  await until(() => backend.connections === 2);
});

t.test('outlier detection ejects an endpoint whose connects fail in a row', async t => {
  const backends = [await refusingAddress(t), ...(await startGreeters(t, 'blue'))];
  const cluster = { outlier_detection: { consecutive_5xx: 2, max_ejection_percent: 50 } };
  const { tally } = await start(t, backends, { cluster });
  t.same(await tally(12), { blue: 10, ENDPOINTS_UNREACHABLE: 2 });
});

t.test('a reset is not held against an endpoint that connects', async t => {
  const rude = await startTcpBackend(t, socket =>
    socket.on('data', () => socket.resetAndDestroy()),
  );
  const cluster = {
    outlier_detection: { consecutive_5xx: 1, max_ejection_percent: 100 },
    common_lb_config: { healthy_panic_threshold: { value: 0 } },
  };
  const { open } = await start(t, [rude], { cluster }, { profile: 'envoy' });
  for (let i = 0; i < 3; i++) {
    const socket = open();
    socket.write('x');
    t.match(await errorOf(socket), { code: 'ECONNRESET' });
  }
});

for (const closes of [true, false]) {
  t.test(
    `close_connections_on_host_health_failure: ${closes} decides what an ejection does`,
    async t => {
      const [blue] = await startGreeters(t, 'blue');
      const cluster = {
        close_connections_on_host_health_failure: closes,
        outlier_detection: { consecutive_5xx: 1, max_ejection_percent: 100 },
        common_lb_config: { healthy_panic_threshold: { value: 0 } },
      };
      const { greeted, whoAnswers } = await start(t, [blue], { cluster }, { profile: 'envoy' });
      const socket = await greeted();
      const failed = errorOf(socket);
      blue.server.close();
      t.equal(await whoAnswers(), 'ENDPOINTS_UNREACHABLE');
      if (closes) t.match(await failed, { code: 'ECONNRESET', message: /ejected by outlier/ });
      else t.same((await ping(socket)).join(), '?');
    },
  );
}

t.test(
  'an endpoint that fails its health checks loses its connections, if the cluster says so',
  async t => {
    const [blue] = await startGreeters(t, 'blue');
    const timing = { timeout: '5s', interval: '1s', healthy_threshold: 1, unhealthy_threshold: 1 };
    const health_checks = [{ ...timing, tcp_health_check: {} }];
    const cluster = { health_checks, close_connections_on_host_health_failure: true };
    const { greeted, clock } = await start(
      t,
      [blue],
      { cluster },
      { manualClock: true, profile: 'envoy' },
    );
    const socket = await greeted();
    blue.server.close();
    await until(() => socket.destroyed || clock.advance(1000));
    t.match(await errorOf(socket), { code: 'ECONNRESET', message: /health check failed/ });
  },
);

t.test('closing the client stops a dial that is under way', async t => {
  const backend = await startStalling(t);
  const { open, xds } = await start(t, [backend], { cluster: mutualTls() }, { manualClock: true });
  const failed = errorOf(open());
  await until(() => backend.connections === 1);
  await xds.close();
  t.match(await failed, { cause: { code: 'CLIENT_CLOSED' } });
  await until(() => backend.sockets.size === 0);
});

t.test('an open connection outlives its endpoint, while new ones follow the change', async t => {
  const [blue, green] = await startGreeters(t, 'blue', 'green');
  const { greeted, push, whoAnswers } = await start(t, [blue]);
  const socket = await greeted();
  await push(endpoints('db', [green]));
  await until(async () => (await whoAnswers()) === 'green');
  t.same((await ping(socket)).join(), '?');
});

for (const change of ['is removed', 'names another cluster']) {
  t.test(`a connection has ten minutes left once its Listener ${change}`, async t => {
    const [blue, green] = await startGreeters(t, 'blue', 'green');
    const serverFeatures = ['fail_on_data_errors'];
    const mesh = await start(t, [blue], {}, { manualClock: true, serverFeatures });
    const socket = await mesh.greeted();
    if (change === 'is removed') await mesh.controlPlane.remove(tcpListener('db'));
    else await mesh.push(edsCluster('new', [green]), tcpListener('db', { cluster: 'new' }));
    await until(async () => (await mesh.whoAnswers()) !== 'blue');
    mesh.clock.advance(599_000);
    await ping(socket);
    mesh.clock.advance(1000);
    t.match(await errorOf(socket), { code: 'ETIMEDOUT', message: /was drained/ });
  });
}

t.test(
  'a connection stays through other changes to its Listener, and through an outage',
  async t => {
    const mesh = await start(t, await startGreeters(t, 'blue'), {}, { manualClock: true });
    const socket = await mesh.greeted();
    await mesh.push(tcpListener('db', { max_connect_attempts: 3 }));
    await mesh.controlPlane.stop();
    mesh.clock.advance(700_000);
    t.same((await ping(socket)).join(), '?');
  },
);

t.test(
  'a connection waits for its cluster, and one that is destroyed meanwhile dials nothing',
  async t => {
    const [blue] = await startGreeters(t, 'blue');
    const { controlPlane, push, open, whoAnswers } = await startTcpMesh(t);
    await push(tcpListener('db'));
    const [dropped, answer] = [open(), whoAnswers()];
    await controlPlane.waitForSubscription(ClusterType, 'db');
    dropped.destroy();
    await push(edsCluster('db', [blue]));
    t.equal(await answer, 'blue');
    t.equal(blue.connections, 1);
  },
);

t.test('closed connections leave no timer behind', async t => {
  const proxy = { max_downstream_connection_duration: '60s' };
  const backends = await startGreeters(t, 'blue');
  const { tally, clock } = await start(t, backends, { proxy }, { manualClock: true });
  await tally(1);
  const { pending } = clock;
  await tally(10);
  t.equal(clock.pending, pending);
});

const INVALID = {
  'weighted_clusters.clusters[1].weight is 0': weighted({ a: 1, b: 0 }),
  'weighted_clusters.clusters[0].name is required': weighted({ '': 1 }),
  'needs `cluster` or `weighted_clusters`': weighted({}),
  'max_connect_attempts is 0': { max_connect_attempts: 0 },
  'backoff_options.base_interval must be at least 1 ms': { backoff_options: {} },
  'hash_policy has more than one policy': { hash_policy: [{ source_ip: {} }, { source_ip: {} }] },
};

t.test(
  'an invalid TCP proxy is rejected by the name of its field, and the last good one serves',
  async t => {
    const { push, whoAnswers, received } = await start(t, await startGreeters(t, 'blue'));
    await whoAnswers();
    await received(ListenerType, 'db');
    for (const [problem, fields] of Object.entries(INVALID)) {
      t.match((await push(tcpListener('db', fields))).errorDetail?.message, problem);
    }
    t.equal(await whoAnswers(), 'blue');
  },
);

t.test('a setting that we lack fails connections by its name, and dials nothing', async t => {
  const [blue] = await startGreeters(t, 'blue');
  const lacking = {
    tunneling_config: { proxy: { tunneling_config: { hostname: 'db:5432', use_post: true } } },
    lb_subset_config: { cluster: { lb_subset_config: { fallback_policy: 'NO_FALLBACK' } } },
  };
  for (const [field, fields] of Object.entries(lacking)) {
    const { open } = await start(t, [blue], fields, { profile: 'envoy' });
    t.match(await errorOf(open()), { code: 'ECONNREFUSED', cause: { message: field } });
  }
  t.equal(blue.connections, 0);
});

t.test('load reports and metrics count connections', async t => {
  const reader = new (class extends MetricReader {
    async onForceFlush() {}
    async onShutdown() {}
  })();
  const meterProvider = new MeterProvider({ readers: [reader] });
  t.teardown(() => meterProvider.shutdown());
  const backends = [await refusingAddress(t), ...(await startGreeters(t, 'blue'))];
  const cluster = { lrs_server: { self: {} }, ...thresholds({ max_connections: 1 }) };
  const mesh = await start(t, backends, { cluster }, { manualClock: true, meterProvider });
  await mesh.tally(4);
  await until(() => mesh.greeted().catch(() => {}));
  t.equal(await mesh.whoAnswers(), 'CIRCUIT_OPEN');

  const { load } = mesh.controlPlane;
  await until(() => load.totals('db').dropped === 1 || mesh.clock.advance(100));
  const { failed, ...totals } = load.totals('db');
  t.match(totals, { issued: 3 + failed, succeeded: 2 });
  t.equal(load.reports.at(-1).localities[0].inProgress, 1);
  const { metrics } = (await reader.collect()).resourceMetrics.scopeMetrics[0];
  const { dataPoints } = metrics.find(each => each.descriptor.name === 'xds_mesh.cluster.requests');
  t.same(
    Object.fromEntries(dataPoints.map(each => [Object.values(each.attributes).join(), each.value])),
    { 'db,tcp,closed': 2, 'db,tcp,connect_failure': failed },
  );
});
