import { isObject } from '../util/collections';
import { fold } from '../util/text';
import type { MetricsSinkConfig } from './config';
import type { FieldReader, SourceReader } from './envoy-reader';
import type { Field } from './field';

const SINK_NAME = 'envoy.stat_sinks.metrics_service';
const SINK_TYPE = 'envoy.config.metrics.v3.MetricsServiceConfig';
const HISTOGRAM_MODES = ['SUMMARY_AND_HISTOGRAM', 'SUMMARY', 'HISTOGRAM'] as const;
const FLUSH_INTERVAL_MS = 5000;
const MAX_FLUSH_INTERVAL_MS = 300_000;
const MAX_SINKS = 16;

/** The Metrics Service sinks among `stats_sinks`. Sinks of other kinds are skipped. */
export function readMetricsSinks(
  root: Field,
  sources: SourceReader,
  fields: FieldReader,
): MetricsSinkConfig[] {
  const sinks = root
    .get('stats_sinks')
    .list()
    .filter(sink => {
      if (isMetricsService(sink)) return true;
      fields.skip(sink.path);
      return false;
    });
  if (sinks.length > MAX_SINKS) {
    throw root.get('stats_sinks').error(`is over the limit of ${MAX_SINKS} Metrics Service sinks`);
  }
  const interval = root.get('stats_flush_interval');
  if (sinks.length === 0) {
    if (interval.isSet) fields.skip(interval.path);
    return [];
  }
  const flushIntervalMs = sources.readDuration(interval) ?? FLUSH_INTERVAL_MS;
  if (flushIntervalMs < 1 || flushIntervalMs >= MAX_FLUSH_INTERVAL_MS) {
    throw interval.error('must be at least 0.001s and less than 300s');
  }
  return sinks.map(sink => {
    const config = fields.only(
      fields.only(sink, 'name', 'typed_config').get('typed_config'),
      '@type',
      'grpc_service',
      'transport_api_version',
      'report_counters_as_deltas',
      'emit_tags_as_labels',
      'histogram_emit_mode',
      'batch_size',
    );
    const version = config.get('transport_api_version');
    if (readEnum(version, ['AUTO', 'V2', 'V3']) === 'V2')
      throw version.error('is V2; v3 is needed');
    // Summaries are never sent.
    const mode = config.get('histogram_emit_mode');
    if (mode.isSet && readEnum(mode, HISTOGRAM_MODES) !== 'HISTOGRAM') fields.skip(mode.path);
    return {
      server: sources.readService(config.get('grpc_service')),
      flushIntervalMs,
      countersAsDeltas: readBoolean(config.get('report_counters_as_deltas')),
      tagsAsLabels: readBoolean(config.get('emit_tags_as_labels')),
      batchSize: readCount(config.get('batch_size')),
    };
  });
}

/** As in Envoy, the type decides, and the name only where there is none. */
function isMetricsService(sink: Field): boolean {
  const config = sink.get('typed_config');
  const type = isObject(config.value) ? config.get('@type').string() : '';
  return type ? type.split('/').pop() === SINK_TYPE : sink.get('name').string() === SINK_NAME;
}

function readBoolean(field: Field): boolean {
  const text = typeof field.value === 'string' ? fold(field.value) : field.value;
  if (text === true || text === 'true') return true;
  if (text === false || text === 'false' || !field.isSet) return false;
  throw field.error('must be true or false');
}

function readCount(field: Field): number {
  const { value } = field;
  const count = typeof value === 'string' && /^\d+$/.test(value) ? Number(value) : (value ?? 0);
  if (typeof count === 'number' && count === count >>> 0) return count;
  throw field.error('must be a whole number from 0 to 4294967295');
}

/** `names` are in the order of their numbers, from zero. */
function readEnum<Name extends string>(field: Field, names: readonly Name[]): Name {
  const value = field.value ?? 0;
  const found = names.find((name, number) =>
    typeof value === 'string' ? fold(name) === fold(value) : number === value,
  );
  if (!found) throw field.error(`must be one of ${names.join(', ')}`);
  return found;
}
