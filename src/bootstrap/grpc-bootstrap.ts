import type { ProviderConfig } from '../resources/model/tls';
import type { Profile } from '../resources/profile';
import type { NodeIdentity, ServerConfig } from '../rpc/server-config';
import type { Log } from '../util/log';
import { type AllowedService, readAllowedServices } from './allowed-services';
import { type AuthorityConfig, readAuthorities } from './authorities';
import { readCertificateProviders } from './certificate-providers';
import type { EnvoyConfig } from './envoy-config';
import type { Field } from './field';
import { readNode } from './node';
import { readServers } from './servers';

/** What a client needs before it can ask a control plane for anything. */
export interface Bootstrap {
  readonly profile: Profile;
  /** In order of preference. An Envoy bootstrap may have none. */
  readonly servers: readonly ServerConfig[];
  readonly node: NodeIdentity;
  /** The Listener's name for `xds:///name`, with `%s` where the name goes (gRFC A47). */
  readonly listenerTemplate: string;
  /** Unset if there are none. */
  readonly authorities?: ReadonlyMap<string, AuthorityConfig>;
  /** The targets that any control plane may name. */
  readonly allowedServices?: ReadonlyMap<string, AllowedService>;
  /** By instance name (gRFC A29). */
  readonly certificateProviders?: ReadonlyMap<string, ProviderConfig>;
  /** The Listener's name for a server, with `%s` where its address goes (gRFC A36). */
  readonly serverListenerTemplate?: string;
  /** Set for a bootstrap in Envoy's format. */
  readonly envoy?: EnvoyConfig;
}

/** The format of gRFC A27. Unknown fields are ignored, as it requires. */
export function readGrpcBootstrap(root: Field, log: Log): Bootstrap {
  const serverList = root.get('xds_servers');
  const [primary, ...fallbacks] = readServers(serverList, log);
  if (!primary) throw serverList.error('must list at least one server');

  const template = root.get('client_default_listener_resource_name_template');
  const listenerTemplate = template.string() || '%s';
  const node = readNode(root.get('node'));

  const listed = root.get('authorities');
  const authorities =
    Object.keys(listed.object()).length > 0 ? readAuthorities(listed, log) : undefined;
  const allowed = root.get('allowed_grpc_services');
  const allowedServices = allowed.isSet ? readAllowedServices(allowed, log) : undefined;
  const providers = root.get('certificate_providers');
  const certificateProviders = providers.isSet
    ? readCertificateProviders(providers, log)
    : undefined;
  return {
    profile: 'grpc',
    servers: [primary, ...fallbacks],
    node,
    listenerTemplate,
    authorities,
    allowedServices,
    certificateProviders,
    serverListenerTemplate:
      root.get('server_listener_resource_name_template').string() || undefined,
  };
}
