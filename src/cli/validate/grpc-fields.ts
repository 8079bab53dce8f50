// A client must ignore the fields of a gRPC bootstrap that it does not know (gRFC A27), so a
// misspelt one would never come to light.
import { isObject } from '../../util/objects';
import { nearest } from '../../util/spelling';
import { fold } from '../../util/text';
import type { Report } from './report';

/** The fields that are read, of an object or of each item of a list. `*` stands for any name. */
interface Shape {
  readonly [field: string]: Shape | null;
}

const leaves = (...names: string[]): Shape => Object.fromEntries(names.map(name => [name, null]));

const FILES = leaves(
  'ca_certificate_file',
  'certificate_file',
  'private_key_file',
  'refresh_interval',
);
const CREDENTIALS: Shape = {
  channel_creds: { type: null, config: FILES },
  call_creds: { type: null, config: leaves('jwt_token_file') },
};
const SERVER: Shape = { ...CREDENTIALS, ...leaves('server_uri', 'server_features', 'api_type') };
const BOOTSTRAP: Shape = {
  xds_servers: SERVER,
  node: { ...leaves('id', 'cluster', 'metadata'), locality: leaves('region', 'zone', 'sub_zone') },
  authorities: {
    '*': {
      xds_servers: SERVER,
      ...leaves('client_listener_resource_name_template', 'fallback_on_reachability_only'),
    },
  },
  allowed_grpc_services: { '*': CREDENTIALS },
  certificate_providers: {
    '*': { plugin_name: null, config: { ...FILES, spiffe_trust_bundle_map_file: null } },
  },
  client_default_listener_resource_name_template: null,
  server_listener_resource_name_template: null,
};

export function reportUnreadFields(
  json: unknown,
  report: Report,
  shape = BOOTSTRAP,
  path = '',
): void {
  if (Array.isArray(json))
    json.forEach((item, index) => reportUnreadFields(item, report, shape, `${path}[${index}]`));
  if (!isObject(json)) return;
  const names = Object.keys(shape);
  for (const [key, value] of Object.entries(json)) {
    const at = path ? `${path}.${key}` : key;
    const name = names.find(name => name === '*' || fold(name) === fold(key));
    const inner = name && shape[name];
    if (inner) reportUnreadFields(value, report, inner, at);
    if (name) continue;
    const meant = nearest(key, names)?.name;
    if (meant) report.unknown(at, meant);
    else report.skip(at);
  }
}
