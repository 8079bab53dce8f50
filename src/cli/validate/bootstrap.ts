import { type Bootstrap, ENVOY_FIELDS, loadBootstrap } from '../../bootstrap';
import { tlsScopeOf } from '../../bootstrap/config';
import { Field } from '../../bootstrap/field';
import { adaptAgentBootstrap } from '../../bootstrap/istio-agent';
import { admitSource } from '../../bootstrap/management-servers';
import { ClusterType, ListenerType, SecretType } from '../../resources/types';
import type { ValidationContext } from '../../resources/validation';
import { isObject } from '../../util/collections';
import { DocumentError } from '../../util/document';
import { messageOf } from '../../util/errors';
import { Log } from '../../util/log';
import { didYouMean, nearest } from '../../util/spelling';
import { fold, quote } from '../../util/text';
import type { Report } from './report';
import { ResourceChecker, routesIn } from './resources';

const KEYS = [...ENVOY_FIELDS, 'xds_servers', 'node', 'authorities'];
const SOURCE_KEYS = ['apiconfigsource', 'adsconfig', 'hdsconfig', 'statssinks'];

/**
 * A file with none of a bootstrap's fields, however they are spelt, is taken for a resource file.
 */
export function isBootstrap(document: unknown): document is Record<string, unknown> {
  if (!isObject(document) || 'resources' in document) return false;
  return Object.keys(document).some(key => nearest(key, KEYS)?.isSlip);
}

export function checkBootstrap(
  file: string,
  document: Record<string, unknown>,
  report: Report,
  context: ValidationContext,
): void {
  const bootstrap = load(file, report);
  const keys = Object.keys(document);
  const isEnvoy = bootstrap
    ? bootstrap.envoy !== undefined
    : !keys.some(key => fold(key) === 'xdsservers') &&
      keys.some(key => nearest(key, ENVOY_FIELDS)?.isSlip);
  report.content = isEnvoy ? 'Envoy bootstrap' : 'gRPC bootstrap';
  if (!isEnvoy) return reportUnreadFields(document, report);

  // A bootstrap that is refused lists nothing as skipped, though a slip may be the very cause.
  for (const key of bootstrap ? [] : keys) {
    const meant = nearest(key, KEYS)?.name;
    if (meant && fold(meant) !== fold(key)) report.unknown(key, meant);
  }
  for (const path of bootstrap?.envoy?.skipped ?? []) {
    if (!/^static_resources\.(listeners|clusters|secrets)\[/.test(path)) report.skip(path);
  }
  try {
    checkStaticResources(
      adaptAgentBootstrap(new Field(document), file),
      bootstrap,
      report,
      context,
    );
  } catch (error) {
    // The lists themselves are malformed, which loading has reported.
    if (bootstrap || !(error instanceof DocumentError)) throw error;
  }
}

/** By its path, so that the limits on a bootstrap's size apply. */
function load(file: string, report: Report): Bootstrap | undefined {
  const warn = (line: string): void => {
    // These are reported one by one instead.
    if (!/settings that are skipped|bootstrap: a \w+ cannot be used/.test(line))
      report.warnings.add(line.replace(/^xds-mesh: /, ''));
  };
  try {
    return loadBootstrap(file, new Log({ warn }));
  } catch (error) {
    const problem = messageOf(error).replace(/^.*?\(from the bootstrap option\) /, 'the file ');
    report.errors.add(problem.replace(/^the file cannot be used: /, ''));
    return undefined;
  }
}

function checkStaticResources(
  root: Field,
  bootstrap: Bootstrap | undefined,
  report: Report,
  base: ValidationContext,
): void {
  const statics = root.get('static_resources');
  // Found in the text, so that they are known even if the bootstrap as a whole is refused.
  const managers = new Set(managersIn(root.value));
  const context: ValidationContext = {
    ...base,
    tls: bootstrap ? tlsScopeOf(bootstrap) : base.tls,
    admit: bootstrap && ((transport, features) => admitSource(transport, bootstrap, features)),
  };
  const checker = new ResourceChecker(report, context);

  for (const item of statics.get('secrets').list()) {
    checker.checkJson(item.path, { ...item.object(), '@type': SecretType.typeUrl });
  }

  const routed = new Map<string, string>();
  for (const item of statics.get('listeners').list()) {
    // Envoy lets a static Listener go without a name.
    const json = { ...item.object(), '@type': ListenerType.typeUrl };
    const listener = checker.checkJson(item.path, json, { mayBeUnnamed: true });
    for (const { action } of routesIn(ListenerType, listener)) {
      if (action.kind === 'forward')
        for (const { name } of action.clusters) routed.set(name, item.path);
    }
  }

  const clusters = statics.get('clusters').list();
  const names = new Set<string>();
  for (const item of clusters) {
    const name = item.get('name').string();
    names.add(name);
    // A management server's cluster has rules of its own, which admitting it has applied.
    checker.checkJson(
      item.path,
      { ...item.object(), '@type': ClusterType.typeUrl },
      {
        syntaxOnly: managers.has(name) && !routed.has(name),
      },
    );
  }

  if (!bootstrap || bootstrap.envoy?.cds) return;
  for (const [name, path] of routed) {
    if (names.has(name)) continue;
    const meant = names.size <= 1000 ? nearest(name, names)?.name : undefined;
    report.errors.add(
      `${path} routes to ${quote(name)}, which is not a static cluster, and there is no cds_config${didYouMean(meant && quote(meant))}`,
    );
  }
}

/** The clusters that config sources, `hds_config` and stats sinks name as their servers. */
function* managersIn(json: unknown, inSource = false): Iterable<string> {
  if (typeof json !== 'object' || json === null) return;
  for (const [key, value] of Object.entries<unknown>(json as Record<string, unknown>)) {
    const name = fold(key);
    if (inSource && /^clusternames?$/.test(name))
      yield* [value].flat().filter(item => typeof item === 'string');
    else yield* managersIn(value, inSource || SOURCE_KEYS.includes(name));
  }
}

// A client must ignore the fields of a gRPC bootstrap that it does not know (gRFC A27), so a
// misspelt one would never come to light.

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

function reportUnreadFields(json: unknown, report: Report, shape = BOOTSTRAP, path = ''): void {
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
