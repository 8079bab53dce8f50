import type { HeaderFile } from '../resources/model/config-source';
import { flattenLayer } from '../resources/runtime';
import { messageOf } from '../util/errors';
import type { Log } from '../util/log';
import { fold, listSome, quote } from '../util/text';
import type { RuntimeLayerConfig } from '../watchers/runtime';
import type { Bootstrap, StaticResources, UnreadableResource } from './config';
import { FieldReader, SourceReader } from './envoy-reader';
import { readMetricsSinks } from './envoy-stats';
import { refuseUnsupported } from './envoy-unsupported';
import { type Field, readJsonObject, readNode, UnusableField } from './field';
import { injectedHeaders } from './header-file';
import { adaptAgentBootstrap } from './istio-agent';

const TYPE_NAMES = {
  Listener: 'envoy.config.listener.v3.Listener',
  Cluster: 'envoy.config.cluster.v3.Cluster',
  Secret: 'envoy.extensions.transport_sockets.tls.v3.Secret',
};

const NO_LOCALITY = { region: '', zone: '', subZone: '' };

/** Envoy's v3 `Bootstrap` message, as far as it concerns a client. */
export function readEnvoyBootstrap(given: Field, log: Log, file?: string): Bootstrap {
  const root = adaptAgentBootstrap(given, file);
  refuseUnsupported(root);
  const fields = new FieldReader();
  fields.only(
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
  const manager = fields.only(root.get('cluster_manager'), 'local_cluster_name');
  const localCluster = manager.get('local_cluster_name').string();
  const node = readNode(fields.only(root.get('node'), 'id', 'cluster', 'locality', 'metadata'));
  const statics = readStaticResources(root.get('static_resources'), fields);
  const { skipped } = fields;
  const base = {
    profile: 'envoy',
    servers: [],
    node,
    listenerTemplate: '%s',
    envoy: { ...statics, runtimeLayers: [], metricsSinks: [], skipped },
  } satisfies Bootstrap;

  const dynamic = root.get('dynamic_resources');
  fields.only(dynamic, 'ads_config', 'lds_config', 'cds_config');
  const sources = new SourceReader(base, dynamic.get('ads_config'), fields);
  const envoy = {
    ...base.envoy,
    zones: localCluster ? { localCluster, locality: node.locality ?? NO_LOCALITY } : undefined,
    ads: sources.ads,
    lds: sources.read(dynamic.get('lds_config')),
    cds: sources.read(dynamic.get('cds_config')),
    runtimeLayers: readRuntimeLayers(root.get('layered_runtime'), sources, fields),
    hds: sources.readHds(root.get('hds_config')),
    metricsSinks: readMetricsSinks(root, sources, fields),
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
  fields: FieldReader,
): RuntimeLayerConfig[] {
  const names = new Set<string>();
  const layers = fields.only(field, 'layers').get('layers').list();
  return layers.flatMap((layer): RuntimeLayerConfig[] => {
    fields.only(layer, 'name', 'static_layer', 'rtds_layer');
    const name = layer.get('name').requiredString();
    if (names.has(name)) throw layer.get('name').error("repeats an earlier layer's");
    names.add(name);

    const values = layer.get('static_layer');
    const rtds = layer.get('rtds_layer');
    if (values.isSet && rtds.isSet) throw rtds.error('cannot be set together with static_layer');
    if (values.isSet) return [{ values: readStaticLayer(values) }];
    if (!rtds.isSet) return [];
    fields.only(rtds, 'name', 'rtds_config');
    const resource = rtds.get('name').string();
    if (!resource || resource === '*') throw rtds.get('name').error('must name one resource');
    const source = sources.read(rtds.get('rtds_config'));
    if (!source) throw rtds.get('rtds_config').error('is required');
    return [{ rtds: { name: resource, source } }];
  });
}

/** A static resource that cannot be read is set aside, to fail only what needs it. */
function readStaticResources(field: Field, fields: FieldReader): StaticResources {
  fields.only(field, 'listeners', 'clusters', 'secrets');
  const unreadable: UnreadableResource[] = [];
  const read = (label: UnreadableResource['label'], list: Field): Map<string, Uint8Array> => {
    const encoded = new Map<string, Uint8Array>();
    for (const [name, item] of byName(list.list(), label === 'Listener')) {
      const others = Object.entries(item.object()).filter(([key]) => fold(key) !== 'name');
      const json = { name, ...Object.fromEntries(others) };
      try {
        encoded.set(name, fields.encode(TYPE_NAMES[label], item, json));
      } catch (error) {
        if (!(error instanceof UnusableField)) throw error;
        unreadable.push({ label, name, problem: error.problem });
      }
    }
    return encoded;
  };
  const clusters = field.get('clusters');
  return {
    staticListeners: read('Listener', field.get('listeners')),
    staticClusters: read('Cluster', clusters),
    staticSecrets: read('Secret', field.get('secrets')),
    injectedHeaders: new Map(clusters.list().map(it => [it.get('name').string(), readHeaders(it)])),
    unreadable,
  };
}

function readHeaders(cluster: Field): HeaderFile[] | string {
  try {
    return injectedHeaders(cluster);
  } catch (error) {
    return messageOf(error);
  }
}

function byName(items: readonly Field[], mayBeUnnamed: boolean): Map<string, Field> {
  const named = new Map<string, Field>();
  const unnamed: [number, Field][] = [];
  items.forEach((item, index) => {
    const field = item.get('name');
    const name = field.string();
    if (named.has(name)) throw field.error(`repeats ${quote(name)}`);
    if (name === '*') throw field.error('is "*", which stands for every resource');
    if (name) named.set(name, item);
    else if (mayBeUnnamed) unnamed.push([index, item]);
    else throw field.error('is required');
  });
  // Envoy gives such a Listener a random name, which nobody could dial.
  for (const [index, item] of unnamed) {
    const name = [addressOf(item), `listener_${index}`].find(name => name && !named.has(name));
    if (!name) throw item.get('name').error('is required');
    named.set(name, item);
  }
  return named;
}

function addressOf(listener: Field): string | undefined {
  const socket = listener.get('address').get('socket_address');
  const host = socket.get('address').value;
  const port = socket.get('port_value').value;
  if (typeof host !== 'string' || (typeof port !== 'number' && typeof port !== 'string')) return;
  return `${host.includes(':') ? `[${host}]` : host}:${port}`;
}
