'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType } = require('xds-mesh');
const { cluster, endpoints, routes, service } = require('xds-mesh/testing');
const { startBackend, startBackends } = require('../support/backend');
const { PATIENCE_MS, until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const { reportLoad } = require('../support/orca');

const LRS = { lrs_server: { self: {} } };
const sum = numbers => numbers.reduce((total, number) => total + number, 0);

/** A mesh on a manual clock, serving `orders` from `backends` with load reports on. */
async function startReporting(t, backends, overrides = {}, apiType) {
  const mesh = await startMesh(t, { apiType, manualClock: true });
  const { controlPlane, clock } = mesh;
  await controlPlane.push(
    service('orders', backends, { ...overrides, cluster: { ...LRS, ...overrides.cluster } }),
  );
  /** Moves time on in small steps until `condition` holds. */
  const advanceUntil = (condition, stepMs = 100) =>
    until(() => condition() || clock.advance(stepMs), condition.toString());
  const sink = controlPlane.load;
  /** Time must stand still between reports for this to cover all the calls since the last. */
  const nextReport = async () => {
    const seen = sink.reports.length;
    await until(() => sink.streamCount === 1);
    clock.advance(1000);
    return until(() => sink.reports[seen]);
  };
  return { ...mesh, sink, advanceUntil, nextReport };
}

testBothVariants(t, 'calls are reported by cluster, EDS name and locality', async (t, apiType) => {
  const [blue, green] = await startBackends(t, 'blue', 'green');
  green.failWith(status.INTERNAL);
  const edsClusterConfig = { eds_config: { ads: {} }, service_name: 'orders-eds' };
  const mesh = await startReporting(t, [], { cluster: { edsClusterConfig } }, apiType);
  const { controlPlane, client, nextReport } = mesh;
  await controlPlane.push(
    endpoints('orders-eds', [
      { region: 'eu', zone: 'a', subZone: 'rack', backends: [blue] },
      { region: 'eu', zone: 'b', backends: [green] },
    ]),
  );
  await client.untilAnswers('orders', 'blue');
  await client.untilFails('orders', /green/);
  await client.tally('orders', 40);

  const report = await nextReport();

  t.match(report, { cluster: 'orders', serviceName: 'orders-eds', intervalMs: 1000, dropped: 0 });
  t.equal(report.node.id, 'test-node');
  t.ok(report.node.clientFeatures.includes('envoy.lrs.supports_send_all_clusters'));
  const [ok, bad] = [blue.calls.length, green.calls.length];
  const common = { region: 'eu', inProgress: 0, metrics: {} };
  t.strictSame(
    report.localities.toSorted((a, b) => a.zone.localeCompare(b.zone)),
    [
      { ...common, zone: 'a', subZone: 'rack', issued: ok, succeeded: ok, failed: 0 },
      { ...common, zone: 'b', subZone: '', issued: bad, succeeded: 0, failed: bad },
    ],
  );
});

t.test("drops are reported by category, and the circuit breaker's in the total", async t => {
  const blue = await startBackend(t, 'blue');
  const policy = { drop_overloads: [{ category: 'shed', drop_percentage: { numerator: 50 } }] };
  const { client, nextReport } = await startReporting(t, [blue], {
    cluster: { circuit_breakers: { thresholds: [{ max_requests: 0 }] } },
    endpoints: { policy },
  });
  let shed = 0;
  for (let i = 0; i < 30; i++) if (/shed/.test((await client.failure('orders')).details)) shed++;

  const report = await nextReport();

  t.ok(shed > 0 && shed < 30);
  t.strictSame([report.dropped, report.drops], [30, { shed }]);
});

testBothVariants(
  t,
  'a call that outlives its cluster is reported to its end',
  async (t, apiType) => {
    const [blue, green] = await startBackends(t, 'blue', 'green');
    const mesh = await startReporting(t, [blue], {}, apiType);
    const { controlPlane, client, sink, nextReport, advanceUntil } = mesh;
    blue.hold();
    const call = client.call('orders');
    await until(() => blue.heldCalls === 1);
    t.match((await nextReport()).localities, [{ issued: 1, inProgress: 1, succeeded: 0 }]);

    await controlPlane.push(cluster('next'), endpoints('next', [green]), routes('orders', 'next'));
    await controlPlane.waitForUnsubscription(ClusterType, 'orders');
    await controlPlane.remove(cluster('orders'));
    t.match((await nextReport()).localities, [{ issued: 0, inProgress: 1, succeeded: 0 }]);
    blue.release();
    await call;

    t.match((await nextReport()).localities, [{ issued: 0, inProgress: 0, succeeded: 1 }]);
    await advanceUntil(() => sink.streamCount === 0);
    t.strictSame(sink.totals('orders'), { issued: 1, succeeded: 1, failed: 0, dropped: 0 });
  },
);

testBothVariants(t, 'counts add up exactly while the configuration churns', async (t, apiType) => {
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const mesh = await startReporting(t, [blue], {}, apiType);
  const { controlPlane, client, dial, clock, sink, advanceUntil } = mesh;
  await controlPlane.push(cluster('other', LRS), endpoints('other', [green]));
  const loads = [client.startLoad('orders'), dial('orders').startLoad()];
  for (let i = 0; i < 12; i++) {
    await loads[i % 2].more(10);
    await controlPlane.push(
      cluster('orders', { ...LRS, circuit_breakers: { thresholds: [{ max_requests: 100 + i }] } }),
      endpoints('orders', [{ zone: `zone-${i % 3}`, backends: [blue] }]),
      routes('orders', i % 4 < 2 ? 'other' : 'orders'),
    );
    clock.advance(400);
  }
  for (const load of loads) t.strictSame((await load.stop()).failures, []);

  for (const [name, { calls }] of Object.entries({ orders: blue, other: green })) {
    await advanceUntil(() => sink.totals(name).succeeded >= calls.length);
    const made = calls.length;
    t.ok(made > 0);
    t.strictSame(sink.totals(name), { issued: made, succeeded: made, failed: 0, dropped: 0 });
  }
});

t.test('calls made while the control plane is down are reported when it is back', async t => {
  const blue = await startBackend(t, 'blue');
  const mesh = await startReporting(t, [blue]);
  const { controlPlane, xds, client, clock, sink, nextReport, advanceUntil } = mesh;
  await client.tally('orders', 5);
  await nextReport();
  await controlPlane.stop();
  await until(() => xds.dump().servers[0].state !== 'connected');
  await client.tally('orders', 7);
  clock.advance(5000);
  await client.tally('orders', 11);
  await controlPlane.restart();

  await advanceUntil(() => sink.reports.length === 2);

  t.strictSame(sink.totals('orders'), { issued: 23, succeeded: 23, failed: 0, dropped: 0 });
  t.ok(sink.reports[1].intervalMs >= 5000, 'the interval is the time that the counts cover');
});

testBothVariants(
  t,
  'discovery reopens while the load-report stream lives on',
  async (t, apiType) => {
    const [blue, green] = await startBackends(t, 'blue', 'green');
    const mesh = await startReporting(t, [blue], {}, apiType);
    const { controlPlane, client, sink, nextReport, advanceUntil } = mesh;
    await client.call('orders');
    await nextReport();

    controlPlane.endStreams();
    await advanceUntil(() => controlPlane.requests.some(({ stream }) => stream === 2));
    await controlPlane.push(endpoints('orders', [green]));
    await client.untilAnswers('orders', 'green');

    const made = blue.calls.length + green.calls.length;
    await advanceUntil(() => sink.totals('orders').succeeded >= made);
    t.equal(sink.totals('orders').succeeded, made);
    t.equal(sink.streamCount, 1);
  },
);

t.test('a stream that ends 1,000 times leaves one timer, and discovery alone', async t => {
  const blue = await startBackend(t, 'blue');
  const mesh = await startReporting(t, [blue]);
  const { controlPlane, xds, client, clock, sink, advanceUntil } = mesh;
  sink.ask({ intervalMs: 1e12 });
  await client.call('orders');
  for (let i = 0; i < 1000; i++) {
    const deadline = performance.now() + PATIENCE_MS;
    while (sink.streamCount === 0 && performance.now() < deadline) {
      clock.advance(1000);
      await new Promise(setImmediate);
    }
    sink.endStreams();
  }
  sink.ask({ intervalMs: 1000 });
  await advanceUntil(() => sink.reports.length > 0, 1000);

  t.strictSame(sink.totals('orders'), { issued: 1, succeeded: 1, failed: 0, dropped: 0 });
  t.equal(sink.streamCount, 1);
  t.equal(clock.pending, 1);
  t.ok(controlPlane.requests.every(({ stream }) => stream === 1));

  await xds.close();
  await until(() => sink.streamCount === 0);
  t.equal(clock.pending, 0, 'close() leaves no timer');
});

testBothVariants(t, 'close() sends the counts since the last report, once', async (t, apiType) => {
  const blue = await startBackend(t, 'blue');
  const { xds, client, clock, sink, advanceUntil } = await startReporting(t, [blue], {}, apiType);
  await client.tally('orders', 2);
  await advanceUntil(() => sink.reports.length > 0);
  await client.tally('orders', 3);

  const closing = xds.close();
  sink.ask({ intervalMs: 100 });
  await Promise.all([closing, xds.close()]);

  await until(() => sink.streamCount === 0);
  t.strictSame(sink.totals('orders'), { issued: 5, succeeded: 5, failed: 0, dropped: 0 });
  t.equal(clock.pending, 0);
});

t.test('a stream that ends during close() is not reopened', async t => {
  const blue = await startBackend(t, 'blue');
  const { xds, client, clock, sink, advanceUntil, warnings } = await startReporting(t, [blue]);
  await client.tally('orders', 1);
  await advanceUntil(() => sink.reports.length > 0);
  await client.tally('orders', 1);

  const closing = xds.close();
  sink.endStreams();
  await closing;

  t.strictSame([clock.pending, warnings], [0, []]);
});

t.test('a cluster is reported only once the server asks for it', async t => {
  const blue = await startBackend(t, 'blue');
  const { controlPlane, client, sink, advanceUntil } = await startReporting(t, [blue]);
  await controlPlane.push(service('users', [blue], { cluster: LRS }));
  sink.ask({ clusters: ['users'] });
  await client.tally('orders', 3);
  await client.call('users');
  await advanceUntil(() => sink.totals('users').issued === 1);
  t.equal(sink.totals('orders').issued, 0);

  sink.ask({ clusters: ['orders'] });

  await advanceUntil(() => sink.totals('orders').issued > 0);
  t.equal(sink.totals('orders').issued, 3);
});

t.test('an interval that is tiny, zero or negative does not spin the process', async t => {
  const blue = await startBackend(t, 'blue');
  blue.hold();
  for (const [asked, used] of [
    [0.001, 100],
    [0, 1000],
    [-5000, 1000],
  ]) {
    const { client, sink, advanceUntil } = await startReporting(t, [blue]);
    sink.ask({ intervalMs: asked });
    void client.call('orders');
    await advanceUntil(() => sink.reports.length >= 3, 50);
    t.equal(sink.reports[2].intervalMs, used);
  }
});

t.test("the backends' metrics are passed on as the cluster says", async t => {
  const blue = await startBackend(t, 'blue');
  const { controlPlane, client, resource, nextReport } = await startReporting(t, [blue]);
  const metricsWith = async (names, ...reports) => {
    await controlPlane.push(cluster('orders', { ...LRS, lrs_report_endpoint_metrics: names }));
    for (const report of reports) {
      reportLoad(blue, report);
      await client.whoAnswers('orders');
    }
    t.strictSame(resource(ClusterType, 'orders').value.loadReporting.metrics, names);
    return (await nextReport()).localities[0].metrics;
  };
  const load = { cpu: 0.5, mem: 0.25, application: 2, named: { queue: 3, heat: -1 } };

  t.strictSame(await metricsWith([], load), {});
  t.strictSame(await metricsWith(['cpu_utilization', 'named_metrics.queue', 'new'], load, load), {
    cpu_utilization: { calls: 2, total: 1 },
    'named_metrics.queue': { calls: 2, total: 6 },
  });
  const garbage = { mem: NaN, application: -1, named: { queue: Infinity, heat: NaN } };
  const names = ['mem_utilization', 'application_utilization', 'named_metrics.*'];
  t.strictSame(await metricsWith(names, garbage, Buffer.from([0xff]), load), {
    mem_utilization: { calls: 1, total: 0.25 },
    application_utilization: { calls: 1, total: 2 },
    'named_metrics.queue': { calls: 1, total: 3 },
    'named_metrics.heat': { calls: 1, total: -1 },
  });

  const flood = { named: Object.fromEntries(Array.from({ length: 150 }, (_, i) => [`m${i}`, 1])) };
  const kept = await metricsWith(['named_metrics.*', 'named_metrics.queue'], flood, load);
  t.equal(sum(Object.values(kept).map(({ calls }) => calls)), 101, 'a wildcard keeps 100 names');
  t.ok(kept['named_metrics.queue'], 'and leaves room for those that are listed');
});

t.test('reporting is loaded only when asked for, and lets the process exit', async t => {
  const blue = await startBackend(t, 'blue');
  const { controlPlane, sink } = await startReporting(t, [blue]);
  await controlPlane.push(service('quiet', [blue]));
  const script = `
    const grpc = require('@grpc/grpc-js');
    require('xds-mesh').register();
    const client = new grpc.Client('xds:///' + process.argv[1], grpc.credentials.createInsecure());
    client.makeUnaryRequest('/a/b', b => b, b => b, Buffer.alloc(0), (error, reply) => {
      console.log(String(error ?? reply), Object.keys(require.cache).some(f => /load-report/.test(f)));
    });
    process.stdin.resume();`;
  const env = {
    ...process.env,
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()),
  };
  const run = async (name, ready) => {
    const options = { env, cwd: __dirname, timeout: PATIENCE_MS };
    const running = promisify(execFile)(process.execPath, ['-e', script, name], options);
    await until(ready).finally(() => running.child.stdin.end());
    return (await running).stdout.trim();
  };

  t.equal(await run('quiet', () => true), 'blue false');
  t.equal(await run('orders', () => sink.streamCount === 1), 'blue true');
});
