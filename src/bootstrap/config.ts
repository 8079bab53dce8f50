// What a bootstrap says, in whichever format it was written.
import type { ConfigSource, HeaderFile, Transport } from '../resources/model/config-source';
import type { ProviderConfig } from '../resources/model/tls';
import type { Profile } from '../resources/profile';
import type { TlsScope } from '../resources/tls/secrets';
import type { NodeIdentity, ServerConfig } from '../rpc/server-config';
import type { Environment } from '../util/environment';
import type { RuntimeLayerConfig } from '../watchers/runtime';

/** What a client needs before it can ask a control plane for anything. */
export interface Bootstrap {
  readonly profile: Profile;
  /** They are in order of preference. An Envoy bootstrap may have none. */
  readonly servers: readonly ServerConfig[];
  readonly node: NodeIdentity;
  /** The Listener's name for `xds:///name`, with `%s` where the name goes (gRFC A47). */
  readonly listenerTemplate: string;
  /** It is unset rather than empty. */
  readonly authorities?: ReadonlyMap<string, AuthorityConfig>;
  /** The targets that any control plane may name, by the exact `target_uri` that it must give. */
  readonly allowedServices?: ReadonlyMap<string, AllowedService>;
  /** They are keyed by instance name (gRFC A29). */
  readonly certificateProviders?: ReadonlyMap<string, ProviderConfig>;
  /** The Listener's name for a server, with `%s` where its address goes (gRFC A36). */
  readonly serverListenerTemplate?: string;
  readonly envoy?: EnvoyConfig;
  /** Whether the client itself stands in for a source that resources name, and so never dials it. */
  readonly isOwnSource?: (transport: Transport) => boolean;
}

/** An entry of `authorities` (gRFC A47). */
export interface AuthorityConfig {
  /** The Listener's name for `xds://authority/name`. */
  readonly listenerTemplate: string;
  /** An empty list stands for the top-level servers. */
  readonly servers: readonly ServerConfig[];
  readonly fallbackOnReachabilityOnly: boolean;
}

export type AllowedService = Pick<ServerConfig, 'uri' | 'credentials' | 'callCredentials'>;

export interface StaticResources {
  /** These hold encoded messages by name. None is validated until it is needed. */
  readonly staticClusters: ReadonlyMap<string, Uint8Array>;
  readonly staticListeners: ReadonlyMap<string, Uint8Array>;
  readonly staticSecrets: ReadonlyMap<string, Uint8Array>;
  /** What each static cluster's `http_filters` add, or why it cannot be a management server. */
  readonly injectedHeaders: ReadonlyMap<string, readonly HeaderFile[] | string>;
  /** The static resources that could not be encoded, and so are not in those maps. */
  readonly unreadable: readonly UnreadableResource[];
}

export interface UnreadableResource {
  readonly label: 'Listener' | 'Cluster' | 'Secret';
  readonly name: string;
  /** It begins with the path of the field at fault. */
  readonly problem: string;
}

/** What an Envoy bootstrap has besides a node and ADS servers. */
export interface EnvoyConfig extends StaticResources {
  readonly lds?: ConfigSource;
  readonly cds?: ConfigSource;
  /** This is `ads_config`, whose servers are the bootstrap's `servers`. */
  readonly ads?: ConfigSource;
  readonly zones?: Environment['zones'];
  /** Later layers win. */
  readonly runtimeLayers: readonly RuntimeLayerConfig[];
  /** The servers of `hds_config`, in order of preference. */
  readonly hds?: readonly ServerConfig[];
  /** Those of `stats_sinks` that name a Metrics Service. */
  readonly metricsSinks: readonly MetricsSinkConfig[];
  /** The paths of the settings that have no effect, but for those that the validators find. */
  readonly skipped: readonly string[];
}

export interface MetricsSinkConfig {
  readonly server: ServerConfig;
  /** This is `stats_flush_interval`, which is the same for every sink. */
  readonly flushIntervalMs: number;
  readonly countersAsDeltas: boolean;
  readonly tagsAsLabels: boolean;
  /** The most families in one message. Zero is no limit. */
  readonly batchSize: number;
}

/** What the TLS context of a Cluster or a Listener may name. */
export function tlsScopeOf({ certificateProviders, envoy }: Bootstrap): TlsScope {
  return {
    providers: certificateProviders,
    secrets: envoy?.staticSecrets,
    problemWith: secret =>
      envoy?.unreadable.find(({ label, name }) => label === 'Secret' && name === secret)?.problem,
    allowsSds: true,
  };
}
