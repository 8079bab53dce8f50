import { isV2 } from '../resources/type-url';
import { isObject } from '../util/collections';
import { fold } from '../util/text';
import type { Field } from './field';

const IS_V2 = 'is from the xDS v2 API; v3 is needed';
const OWN_RESOLVERS = "names are looked up with the system's settings";
const DNS_SETTINGS = ['dns_resolution_config', 'typed_dns_resolver_config.typed_config'];

/** Settings that decide who is reached or what a backend sees, each with what we do instead. */
const UNSUPPORTED: readonly (readonly [path: string, reason: string])[] = [
  ['cluster_manager.upstream_bind_config.source_address', 'set it on each cluster that needs it'],
  ['config_sources', 'each resource must name its own source'],
  ['default_config_source', 'each resource must name its own source'],
  ['dynamic_resources.cds_resources_locator', 'CDS asks for every Cluster'],
  ['dynamic_resources.lds_resources_locator', 'LDS asks for every Listener'],
  ['node_context_params', 'xdstp names are sent as they are written'],
  ...DNS_SETTINGS.flatMap(settings => [
    [`${settings}.resolvers`, OWN_RESOLVERS] as const,
    [`${settings}.dns_resolver_options.no_default_search_domain`, OWN_RESOLVERS] as const,
  ]),
];

/** Refuses what would give other answers than Envoy's if it were skipped. */
export function refuseUnsupported(root: Field): void {
  refuseV2(root);
  for (const [path, reason] of UNSUPPORTED) {
    const field = path.split('.').reduce((parent, name) => parent.get(name), root);
    const { value } = field;
    const isDefault = Array.isArray(value) ? value.length === 0 : !value;
    if (!isDefault) throw field.error(`is not supported: ${reason}`);
  }
  const prefix = root.get('header_prefix');
  if (!['', 'x-envoy'].includes(prefix.string())) {
    throw prefix.error('is not supported: the headers that steer a request begin with x-envoy');
  }
  for (const layer of root.get('layered_runtime').get('layers').list()) {
    const disk = layer.get('disk_layer');
    if (disk.isSet) throw disk.error('is not supported: use a static_layer or an rtds_layer');
  }
}

/** The members of a list that are objects. Anything else is for the reader proper to report. */
function objectsIn(parent: Field, name: string): Field[] {
  const field = parent.get(name);
  return Array.isArray(field.value) ? field.list().filter(({ value }) => isObject(value)) : [];
}

function refuseFields(parent: Field, ...names: string[]): void {
  for (const name of names) if (parent.get(name).isSet) throw parent.get(name).error(IS_V2);
}

function refuseV2Filter(filter: Field): void {
  refuseFields(filter, 'config');
  const config = filter.get('typed_config');
  const type = isObject(config.value) ? config.value['@type'] : undefined;
  if (typeof type === 'string' && isV2(type)) throw config.error(IS_V2);
}

/**
 * The fields of the retired v2 API are unknown to our schema, and skipping one such as
 * `tls_context` would change a bootstrap's meaning.
 */
function refuseV2(root: Field): void {
  const statics = root.get('static_resources');
  for (const cluster of objectsIn(statics, 'clusters')) {
    refuseFields(cluster, 'hosts', 'tls_context');
  }
  for (const listener of objectsIn(statics, 'listeners')) {
    for (const chain of objectsIn(listener, 'filter_chains')) {
      refuseFields(chain, 'tls_context');
      objectsIn(chain, 'filters').forEach(refuseV2Filter);
    }
  }
  const version = root.get('dynamic_resources').get('ads_config').get('transport_api_version');
  if (typeof version.value === 'string' && fold(version.value) === 'v2') {
    throw version.error('is V2; v3 is needed');
  }
}
