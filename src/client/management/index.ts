// From a management server's name in a config source to what it takes to connect to it.
import type { AllowedService } from '../../bootstrap/allowed-services';
import type { ApiTransport, ServerRef } from '../../resources/model/config-source';
import { type Profile, RULES } from '../../resources/profile';
import type { ServerFeatures } from '../../resources/server-features';
import type { ServerConfig } from '../../rpc/server-config';
import { resolveTarget } from './google-grpc';
import { readMetadata } from './metadata';
import { authorityOf, headersOf, resolveCluster, type StaticResources } from './static-cluster';

export { httpOptionsFor } from './http-options';

/** The parts of a bootstrap that say which servers there are. */
interface KnownServers {
  readonly profile: Profile;
  readonly envoy?: StaticResources;
  readonly allowedServices?: ReadonlyMap<string, AllowedService>;
}

/**
 * `features` are those of the server that names this one. Reads no file and opens no connection.
 * Throws an Error that names the problem.
 */
export function resolveServer(
  ref: ServerRef,
  apiType: ApiTransport['kind'],
  bootstrap: KnownServers,
  features: ServerFeatures,
): ServerConfig {
  const trusted = features.trusted || RULES[bootstrap.profile].trustsEveryServer;
  const server: Omit<ServerConfig, 'apiType' | 'features'> =
    'cluster' in ref
      ? resolveCluster(ref, bootstrap.envoy, features)
      : resolveTarget(ref, bootstrap.allowedServices, trusted);
  const files = 'cluster' in ref ? headersOf(ref.cluster, bootstrap.envoy) : ref.headerFiles;
  // A server that could name any file could have its content sent to a target.
  if (files.length > 0 && !trusted) {
    throw new Error(
      'call_credentials names a file, and the server that sent it lacks trusted_xds_server',
    );
  }
  const metadata = readMetadata(ref, files);
  const channelOptions =
    (server.channelOptions ?? ref.channelOptions)
      ? { ...server.channelOptions, ...ref.channelOptions }
      : undefined;
  const sendsToken = server.callCredentials || server.credentials.type === 'google_default';
  if (sendsToken && metadata?.some(([name]) => name === 'authorization')) {
    throw new Error("initial_metadata sets authorization, as the bootstrap's credentials do");
  }
  return {
    ...server,
    apiType: apiType === 'REST' ? 'GRPC' : apiType,
    metadata,
    channelOptions,
    features,
  };
}

/**
 * The same for a filter's service, whose cluster may come by CDS. The cluster then has the
 * credentials, and `uri` is the authority to send.
 */
export function resolveService(
  ref: ServerRef,
  bootstrap: KnownServers,
  features: ServerFeatures,
): ServerConfig {
  if (!('cluster' in ref)) return resolveServer(ref, 'GRPC', bootstrap, features);
  const uri = authorityOf(ref.cluster, ref.authority);
  const metadata = readMetadata(ref, []);
  return { uri, credentials: { type: 'insecure' }, apiType: 'GRPC', metadata, features };
}
