import type { Field } from './field';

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
