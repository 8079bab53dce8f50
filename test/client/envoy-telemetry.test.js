'use strict';

// `hds_config`, `stats_sinks` and `stats_flush_interval` in an Envoy bootstrap.
const { spawnSync } = require('node:child_process');
const path = require('node:path');
const t = require('tap');
const { bin } = require('xds-mesh/package.json');
const { loadBootstrap } = require('../../dist/bootstrap');
const { apiSource, inline, managementClusters } = require('../support/envoy');
const { scratch } = require('../support/scratch');

const SINK = 'type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig';
const service = name => ({ envoy_grpc: { cluster_name: name } });
const sink = fields => ({
  name: 'any name',
  typed_config: { '@type': SINK, grpc_service: service('xds'), ...fields },
});
const bootstrap = fields => ({
  static_resources: { clusters: managementClusters({ port: 1, restPort: 2 }).map(inline) },
  ...fields,
});
/** Nothing is dialled by reading it. */
const read = fields => loadBootstrap(bootstrap(fields), { warn() {} }).envoy;

t.test("a Metrics Service sink has Envoy's defaults", async t => {
  const { metricsSinks, skipped } = read({ stats_sinks: [sink()] });
  t.has(metricsSinks, [
    {
      server: { cluster: { addresses: ['127.0.0.1:1'] } },
      flushIntervalMs: 5000,
      countersAsDeltas: false,
      tagsAsLabels: false,
      batchSize: 0,
    },
  ]);
  t.same(skipped, []);
});

t.test("a sink's settings are read in either spelling", async t => {
  const { metricsSinks } = read({
    statsFlushInterval: '0.25s',
    statsSinks: [sink({ reportCountersAsDeltas: true, emit_tags_as_labels: true, batchSize: '7' })],
  });
  t.has(metricsSinks, [
    { flushIntervalMs: 250, countersAsDeltas: true, tagsAsLabels: true, batchSize: 7 },
  ]);
});

t.test('other sinks, and settings that have no effect, are reported as skipped', async t => {
  const statsd = { name: 'envoy.stat_sinks.statsd', typed_config: { '@type': 'x/StatsdSink' } };
  const mixed = read({
    stats_sinks: [statsd, sink({ histogram_emit_mode: 'SUMMARY', batch_sise: 1 })],
  });
  t.equal(mixed.metricsSinks.length, 1);
  t.same(mixed.skipped, [
    'stats_sinks[0]',
    'stats_sinks[1].typed_config.batch_sise (did you mean batch_size?)',
    'stats_sinks[1].typed_config.histogram_emit_mode',
  ]);
  t.same(read({ stats_flush_interval: '1s' }).skipped, ['stats_flush_interval']);
});

t.test('a setting that cannot be used refuses the bootstrap, by its path', async t => {
  const sinks = fields => ({ stats_sinks: [sink(fields)] });
  const tokenful = { google_grpc: { target_uri: 'a:1', call_credentials: [{}] } };
  for (const [fields, problem] of [
    [{ hds_config: apiSource('REST') }, /hds_config.api_type is REST; HDS needs GRPC/],
    [{ hds_config: { api_type: 'GRPC' } }, /hds_config.grpc_services is required/],
    [{ hds_config: { api_type: 'GRPC', grpc_services: [service('no')] } }, /hds_config .*"no"/],
    [sinks({ grpc_service: null }), /stats_sinks\[0\].typed_config.grpc_service is required/],
    [sinks({ grpc_service: service('no') }), /grpc_service has an unusable server: .*"no"/],
    [sinks({ grpc_service: tokenful }), /grpc_service.google_grpc.call_credentials/],
    [sinks({ transport_api_version: 'V2' }), /transport_api_version is V2; v3 is needed/],
    [sinks({ emit_tags_as_labels: 'yes' }), /emit_tags_as_labels must be true or false/],
    [sinks({ batch_size: -1 }), /batch_size must be a whole number/],
    [{ ...sinks(), stats_flush_interval: '0s' }, /stats_flush_interval must be at least 0.001s/],
    [{ ...sinks(), stats_flush_interval: '300s' }, /stats_flush_interval .* less than 300s/],
    [{ ...sinks(), stats_flush_interval: 'soon' }, /stats_flush_interval/],
    [{ stats_sinks: Array(17).fill(sink()) }, /stats_sinks is over the limit of 16/],
  ]) {
    t.throws(() => read(fields), { code: 'BOOTSTRAP_INVALID', message: problem });
  }
});

t.test('`xds-mesh validate` checks them', async t => {
  const validate = fields => {
    const file = scratch(t)('envoy.json', JSON.stringify(bootstrap(fields)));
    const command = path.join(__dirname, '../..', bin['xds-mesh']);
    const options = { encoding: 'utf8', env: { ...process.env, NODE_OPTIONS: '' } };
    return spawnSync(process.execPath, [command, 'validate', file], options);
  };
  const good = validate({ hds_config: apiSource('GRPC'), stats_sinks: [sink()] });
  t.equal(good.status, 0);
  t.notMatch(good.stdout, /hds_config|stats_sinks/);
  t.match(validate({ hds_config: apiSource('REST') }), { status: 1, stdout: /HDS needs GRPC/ });
});
