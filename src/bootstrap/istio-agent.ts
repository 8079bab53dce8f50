// The bootstrap that Istio's agent writes for its Envoy. Nobody can edit it, so the parts that are
// about Envoy's own process are taken out here, where any other bootstrap's would earn a warning.
import { dirname, isAbsolute, normalize, resolve, sep } from 'node:path';
import { isObject } from '../util/collections';
import { Field } from './field';

/** These say how Envoy logs, counts and is administered. */
const PROCESS_SETTINGS = [
  'admin',
  'application_log_config',
  'deferred_stat_options',
  'stats_config',
  'stats_eviction_interval',
];
/** The node's metadata gives the ports of the Listeners for Envoy's statistics and readiness. */
const OWN_PORTS = ['ENVOY_PROMETHEUS_PORT', 'ENVOY_STATUS_PORT'];
/** Only those Listeners lead to these. The agent gives the first no port if it has no status port. */
const OWN_CLUSTERS: readonly unknown[] = ['agent', 'prometheus_stats'];
/** What the agent writes when the pod sets no limit on connections. */
const NO_LIMIT = 2 ** 31 - 1;

/** The member at a path. It is unset wherever the document has another shape. */
function at(value: unknown, path: string): unknown {
  return path.split('.').reduce((each, key) => (isObject(each) ? each[key] : undefined), value);
}

/** Takes the items that `isUnused` out of a list. Anything else is for the reader to report. */
function without(list: unknown, isUnused: (item: unknown) => boolean): unknown {
  return Array.isArray(list) ? list.filter(item => !isUnused(item)) : list;
}

function isOnly(list: unknown, path: string, value: unknown): boolean {
  return Array.isArray(list) && list.every(item => at(item, path) === value);
}

/** The agent's own settings, which only a bootstrap that it wrote has in its node's metadata. */
export function agentConfigOf(
  metadata: unknown,
): { readonly configPath: string; readonly hasStatusPort: boolean } | undefined {
  const configPath = at(metadata, 'PROXY_CONFIG.configPath');
  if (typeof configPath !== 'string' || !at(metadata, 'ISTIO_VERSION')) return undefined;
  return { configPath, hasStatusPort: Boolean(at(metadata, 'PROXY_CONFIG.statusPort')) };
}

/** Returns `root` itself unless the agent wrote it. `file` is where it was read from. */
export function adaptAgentBootstrap(root: Field, file: string | undefined): Field {
  const metadata = at(root.value, 'node.metadata');
  const agent = agentConfigOf(metadata);
  if (!agent) return root;

  const document = { ...root.object() };
  for (const name of PROCESS_SETTINGS) delete document[name];
  // Without sinks it only paces Envoy's own statistics.
  if (!document.stats_sinks) delete document.stats_flush_interval;
  // Only ambient mode's Listeners need this extension, and they are refused by themselves.
  if (isOnly(document.bootstrap_extensions, 'name', 'envoy.bootstrap.internal_listener')) {
    delete document.bootstrap_extensions;
  }
  const {
    overload_manager: overload,
    layered_runtime: runtime,
    static_resources: statics,
  } = document;
  const limit = 'typed_config.max_active_downstream_connections';
  if (isOnly(at(overload, 'resource_monitors'), limit, NO_LIMIT)) delete document.overload_manager;
  if (isObject(runtime)) {
    const layers = without(runtime.layers, layer => isObject(at(layer, 'admin_layer')));
    document.layered_runtime = { ...runtime, layers };
  }
  if (isObject(statics)) {
    const ports = OWN_PORTS.map(key => at(metadata, key)).filter(Boolean);
    const isOwn = (listener: unknown): boolean =>
      ports.includes(at(listener, 'address.socket_address.port_value'));
    const clusters = without(statics.clusters, cluster =>
      OWN_CLUSTERS.includes(at(cluster, 'name')),
    );
    document.static_resources = {
      ...statics,
      listeners: without(statics.listeners, isOwn),
      clusters: anchorPipes(clusters, agentDirectory(file, agent.configPath)),
    };
  }
  return new Field(document);
}

/**
 * The agent's working directory, from which its paths start, and which is seldom the application's.
 * The agent writes the file in `configPath`, so the file's own place shows where that is mounted.
 */
function agentDirectory(file: string | undefined, configPath: string): string {
  const directory = file ? dirname(resolve(file)) : '';
  const suffix = normalize(`${sep}${configPath}${sep}`).slice(0, -1);
  return (
    (directory.endsWith(suffix) && directory.slice(0, directory.length - suffix.length)) || sep
  );
}

function anchorPipes(clusters: unknown, directory: string): unknown {
  const edit = (value: unknown, [key, ...rest]: readonly string[]): unknown => {
    if (key === undefined) {
      const isRelative = typeof value === 'string' && /^[^@]/.test(value) && !isAbsolute(value);
      return isRelative ? resolve(directory, value) : value;
    }
    if (key === '*') return Array.isArray(value) ? value.map(item => edit(item, rest)) : value;
    return isObject(value) && key in value ? { ...value, [key]: edit(value[key], rest) } : value;
  };
  const path = '*.load_assignment.endpoints.*.lb_endpoints.*.endpoint.address.pipe.path';
  return edit(clusters, path.split('.'));
}
