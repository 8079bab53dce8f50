import { flattenLayer } from '../resources/runtime';
import { messageOf } from '../util/errors';
import type { Log } from '../util/log';
import { listSome } from '../util/text';
import type { RuntimeLayerConfig } from '../watchers/runtime';
import { Reading } from './envoy-fields';
import { SourceReader } from './envoy-sources';
import { readStaticResources } from './envoy-static';
import { readMetricsSinks } from './envoy-stats';
import { refuseUnsupported } from './envoy-unsupported';
import { refuseV2 } from './envoy-v2';
import type { Field } from './field';
import type { Bootstrap } from './grpc-bootstrap';
import { readJsonObject, readNode } from './node';

const NO_LOCALITY = { region: '', zone: '', subZone: '' };

/** Envoy's v3 `Bootstrap` message, as far as it concerns a client. */
export function readEnvoyBootstrap(root: Field, log: Log): Bootstrap {
  refuseV2(root);
  refuseUnsupported(root);
  const reading = new Reading();
  reading.only(
    root,
    'node',
    'static_resources',
    'dynamic_resources',
    'layered_runtime',
    'hds_config',
    'stats_sinks',
    'stats_flush_interval',
    'cluster_manager',
  );
  const manager = reading.only(root.get('cluster_manager'), 'local_cluster_name');
  const localCluster = manager.get('local_cluster_name').string();
  const node = readNode(reading.only(root.get('node'), 'id', 'cluster', 'locality', 'metadata'));
  const statics = readStaticResources(root.get('static_resources'), reading);
  const { skipped } = reading;
  const base = {
    profile: 'envoy',
    servers: [],
    node,
    listenerTemplate: '%s',
    envoy: { ...statics, runtimeLayers: [], metricsSinks: [], skipped },
  } satisfies Bootstrap;

  const dynamic = root.get('dynamic_resources');
  reading.only(dynamic, 'ads_config', 'lds_config', 'cds_config');
  const sources = new SourceReader(base, dynamic.get('ads_config'), reading);
  const envoy = {
    ...base.envoy,
    zones: localCluster ? { localCluster, locality: node.locality ?? NO_LOCALITY } : undefined,
    ads: sources.ads,
    lds: sources.read(dynamic.get('lds_config')),
    cds: sources.read(dynamic.get('cds_config')),
    runtimeLayers: readRuntimeLayers(root.get('layered_runtime'), sources, reading),
    hds: sources.readHds(root.get('hds_config')),
    metricsSinks: readMetricsSinks(root, sources, reading),
  };

  if (skipped.length > 0) {
    log.warn(`bootstrap: it has settings that are skipped: ${listSome(skipped, String)}`);
  }
  for (const { label, problem } of statics.unreadable) {
    log.warn(`bootstrap: a ${label} cannot be used: ${problem}`);
  }
  return { ...base, servers: sources.servers, envoy };
}

function readStaticLayer(field: Field): ReturnType<typeof flattenLayer> {
  const layer = readJsonObject(field);
  try {
    return flattenLayer('its value', layer);
  } catch (error) {
    throw field.error(`is not a valid layer: ${messageOf(error)}`);
  }
}

function readRuntimeLayers(
  field: Field,
  sources: SourceReader,
  reading: Reading,
): RuntimeLayerConfig[] {
  const names = new Set<string>();
  const layers = reading.only(field, 'layers').get('layers').list();
  return layers.flatMap((layer): RuntimeLayerConfig[] => {
    reading.only(layer, 'name', 'static_layer', 'rtds_layer');
    const name = layer.get('name').string();
    if (!name) throw layer.get('name').error('is required');
    if (names.has(name)) throw layer.get('name').error("repeats an earlier layer's");
    names.add(name);

    const values = layer.get('static_layer');
    const rtds = layer.get('rtds_layer');
    if (values.isSet && rtds.isSet) throw rtds.error('cannot be set together with static_layer');
    if (values.isSet) return [{ values: readStaticLayer(values) }];
    if (!rtds.isSet) return [];
    reading.only(rtds, 'name', 'rtds_config');
    const resource = rtds.get('name').string();
    if (!resource || resource === '*') throw rtds.get('name').error('must name one resource');
    const source = sources.read(rtds.get('rtds_config'));
    if (!source) throw rtds.get('rtds_config').error('is required');
    return [{ rtds: { name: resource, source } }];
  });
}
