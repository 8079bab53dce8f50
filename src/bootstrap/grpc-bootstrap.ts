// The format of gRFC A27. Unknown fields are ignored, as it requires.
import type { ServerFeatures } from '../resources/model/config-source';
import { authorityOf, percentEncode } from '../resources/xdstp';
import type { ServerConfig } from '../rpc/server-config';
import { XdsError } from '../util/errors';
import type { Log } from '../util/log';
import { fold, quote } from '../util/text';
import type { AuthorityConfig, Bootstrap } from './config';
import { readCertificateProvider, readCredentials } from './credentials';
import { Field, readNode } from './field';

export function readGrpcBootstrap(root: Field, log: Log): Bootstrap {
  const serverList = root.get('xds_servers');
  const servers = readServers(serverList, log);
  if (servers.length === 0) throw serverList.error('must list at least one server');
  const listenerTemplate = root.get('client_default_listener_resource_name_template').string();
  const node = readNode(root.get('node'));
  const authorities = root.get('authorities').map((entry, name) => readAuthority(entry, name, log));
  const allowed = root.get('allowed_grpc_services');
  return {
    profile: 'grpc',
    servers,
    node,
    listenerTemplate: listenerTemplate || '%s',
    authorities: authorities?.size ? authorities : undefined,
    allowedServices: allowed.map((entry, target, index) => ({
      // The entry's path quotes the target, so it is used only once that is known to hold no password.
      uri: readServerUri(new Field(target, `key ${index + 1} of ${allowed.path}`)),
      ...readCredentials(entry, log),
    })),
    certificateProviders: root
      .get('certificate_providers')
      .map(entry => readCertificateProvider(entry, log)),
    serverListenerTemplate:
      root.get('server_listener_resource_name_template').string() || undefined,
  };
}

function readAuthority(field: Field, name: string, log: Log): AuthorityConfig {
  const prefix = `xdstp://${percentEncode(name).replaceAll('/', '%2F')}/`;
  const template = field.get('client_listener_resource_name_template');
  const listenerTemplate = template.string() || `${prefix}envoy.config.listener.v3.Listener/%s`;
  if (!/^xdstp:\/\/[^/?#]*\//.test(listenerTemplate) || authorityOf(listenerTemplate) !== name) {
    throw template.error(`must start with ${quote(prefix)}`);
  }
  const knob = field.get('fallback_on_reachability_only');
  if (knob.isSet && typeof knob.value !== 'boolean') throw knob.error('must be true or false');
  return {
    listenerTemplate,
    servers: readServers(field.get('xds_servers'), log),
    fallbackOnReachabilityOnly: knob.value === true,
  };
}

function readServers(field: Field, log: Log): ServerConfig[] {
  return field.list().map(server => {
    const uri = readServerUri(server.get('server_uri'));
    const type = server.get('api_type');
    return {
      uri,
      apiType:
        apiTypeOverride() ?? toApiType(type.string(), problem => type.error(problem)) ?? 'GRPC',
      ...readCredentials(server, log),
      features: readFeatures(server.get('server_features')),
    };
  });
}

type ApiType = ServerConfig['apiType'];

function toApiType(name: string, refuse: (problem: string) => Error): ApiType | undefined {
  const folded = fold(name);
  if (!folded) return undefined;
  if (folded === 'grpc') return 'GRPC';
  if (folded === 'deltagrpc') return 'DELTA_GRPC';
  throw refuse(`is ${quote(name)}; it must be GRPC or DELTA_GRPC`);
}

/** The variable wins, because a mesh's agent often writes the file. */
export function apiTypeOverride(): ApiType | undefined {
  return toApiType(
    process.env.XDS_MESH_API_TYPE ?? '',
    problem => new XdsError('BOOTSTRAP_INVALID', `XDS_MESH_API_TYPE ${problem}`),
  );
}

function readFeatures(field: Field): ServerFeatures {
  // Features that we don't know are ignored, whatever their JSON type (gRFC A30).
  const names = field.list().map(({ value }) => (typeof value === 'string' ? fold(value) : ''));
  const has = (name: string): boolean => names.includes(fold(name));
  return {
    ignoreResourceDeletion: has('ignore_resource_deletion'),
    failOnDataErrors: has('fail_on_data_errors'),
    // gRFC A88 spells it both ways.
    resourceTimerIsTransient:
      has('resource_timer_is_transient_error') || has('resource_timer_is_transient_failure'),
    trusted: has('trusted_xds_server'),
  };
}

function unixTarget(path: string, field: Field): string {
  if (/^\/*$/.test(path)) throw field.error('names no socket');
  // grpc-js would take the first directory for an authority, and dial what is left.
  if (/^\/\/[^/]/.test(path)) {
    throw field.error('has two slashes; write unix:///absolute/path or unix:relative/path');
  }
  return `unix:${path.replace(/^\/+/, '///')}`;
}

/** Turns `server_uri` into a target that grpc-js dials as the other gRPC libraries would. */
export function readServerUri(field: Field): string {
  const uri = field.string().trim();
  if (!uri) throw field.error('is required');
  // eslint-disable-next-line no-control-regex
  if (/[\x00-\x1f\u2028\u2029]/.test(uri)) throw field.error('has a control character in it');

  const [, prefix = '', rest = uri] = /^([a-z][a-z\d+.-]*):(.*)$/i.exec(uri) ?? [];
  const scheme = prefix.toLowerCase();
  if (scheme === 'unix') return unixTarget(rest, field);
  if (uri.startsWith('/')) throw field.error('is a path; write a socket as unix:///absolute/path');
  if (/\$[{(A-Za-z]|\{\{/.test(uri)) throw field.error('has a placeholder that was not filled in');
  if (/\s/.test(uri)) throw field.error('has a space in it');
  // The URI appears in errors and dumps, so it must not carry a password.
  if (uri.includes('@')) throw field.error('cannot hold a user name or password');
  if (/^\d+$/.test(rest) && prefix) {
    if (Number(rest) < 1 || Number(rest) > 65535) throw field.error('has a port outside 1-65535');
    // A host that is called "xds" or "dns" would be taken for a scheme.
    return scheme === 'xds' || scheme === 'dns' ? `dns:///${uri}` : uri;
  }

  switch (scheme) {
    case 'xds':
      throw field.error('cannot be an xds: target, which needs a control plane to be resolved');
    case 'http':
    case 'https':
    case 'grpc':
    case 'grpcs':
    case 'tcp':
      throw field.error(`must be host:port, without ${scheme}://; channel_creds chooses TLS`);
    case 'unix-abstract':
      throw field.error('names an abstract socket, which grpc-js cannot dial');
    case 'dns':
    case 'passthrough':
      if (/^\/\/[^/]*$/.test(rest)) throw field.error('has two slashes; write dns:///host:port');
      return `dns:${rest}`;
    default:
      return uri;
  }
}
