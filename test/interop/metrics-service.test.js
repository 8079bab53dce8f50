'use strict';

const t = require('tap');
const { service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const envoy = require('../support/envoy');
const { scratch } = require('../support/scratch');
const { startGoCollector } = require('./support/collector');
const { NODE_ID, startGoControlPlane } = require('./support/control-plane');

const REQUESTS = 'xds_mesh.cluster.requests';
const sum = numbers => numbers.reduce((a, b) => a + b, 0);
const familiesIn = (events, name) =>
  events.flatMap(({ message }) => message.envoy_metrics ?? []).filter(each => each.name === name);
const countsIn = (events, name) =>
  familiesIn(events, name).map(each => each.metric[0].counter.value);

/** A client of go-control-plane whose sink is a Go server. It has made five calls. */
async function start(t, settings) {
  const sink = await startGoCollector(t);
  const controlPlane = await startGoControlPlane(t);
  await controlPlane.setSnapshot([service('orders', [await startBackend(t, 'blue')])]);
  const typed_config = {
    '@type': 'type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig',
    grpc_service: { google_grpc: { target_uri: `127.0.0.1:${sink.port}`, stat_prefix: 'sink' } },
    ...settings,
  };
  const { dial } = envoy.startEnvoyClient(t, scratch(t), {
    node: { id: NODE_ID, cluster: 'test' },
    static_resources: { clusters: envoy.managementClusters(controlPlane).map(envoy.inline) },
    dynamic_resources: {
      ads_config: envoy.apiSource('GRPC'),
      lds_config: envoy.configSource('ADS'),
      cds_config: envoy.configSource('ADS'),
    },
    stats_sinks: [{ name: 'envoy.stat_sinks.metrics_service', typed_config }],
    stats_flush_interval: '0.1s',
  });
  await until(() => sink.metrics.length > 0);
  const caller = dial('orders');
  t.same(await caller.tally(5), { blue: 5 });
  return { sink, caller };
}

t.test('a Go Metrics Service reads counters, gauges and histograms', async t => {
  const { sink } = await start(t, { emit_tags_as_labels: true });
  const { metrics } = sink;
  await until(() => countsIn(metrics, REQUESTS).filter(count => count === 5).length >= 2);

  t.has(metrics[0].message.identifier, { node: { id: NODE_ID, cluster: 'test' } });
  t.equal(metrics.filter(({ message }) => message.identifier).length, 1, 'it is named only once');
  const { type, metric } = familiesIn(metrics, REQUESTS).at(-1);
  t.equal(type, 'COUNTER');
  t.same(Object.fromEntries(metric[0].label.map(({ name, value }) => [name, value])), {
    'xds_mesh.cluster': 'orders',
    'xds_mesh.protocol': 'grpc',
    'xds_mesh.status': 'OK',
  });
  t.ok(Math.abs(metric[0].timestamp_ms - Date.now()) < 600_000, 'time is from the Unix epoch');
  t.has(familiesIn(metrics, 'grpc.xds_client.connected').at(-1), {
    type: 'GAUGE',
    metric: [{ gauge: { value: 1 } }],
  });
  const durations = familiesIn(metrics, 'xds_mesh.cluster.request.duration');
  t.equal(durations[0].type, 'HISTOGRAM');
  const histograms = durations.map(each => each.metric[0].histogram);
  t.equal(sum(histograms.map(each => Number(each.sample_count))), 5);
  t.equal(sum(histograms.map(each => Number(each.bucket.at(-1).cumulative_count))), 5);
  t.same(
    metrics.flatMap(({ problems }) => problems),
    [],
  );
});

t.test('deltas add up, in batches, and a restarted server is told who is sending', async t => {
  const { sink, caller } = await start(t, { report_counters_as_deltas: true, batch_size: 2 });
  const name = `${REQUESTS}.cluster.orders.protocol.grpc.status.OK`;
  await until(() => sum(countsIn(sink.metrics, name)) >= 5);
  await caller.tally(2);
  await until(() => sum(countsIn(sink.metrics, name)) >= 7);
  t.equal(sum(countsIn(sink.metrics, name)), 7);
  t.equal(Math.max(...sink.metrics.map(({ message }) => message.envoy_metrics?.length ?? 0)), 2);

  await sink.kill();
  t.same(await caller.tally(3), { blue: 3 }, 'calls do not need the sink');
  const { metrics } = await startGoCollector(t, sink.port);
  t.equal((await until(() => metrics[0])).message.identifier.node.id, NODE_ID);
});
