import type { ConfigSource, HeaderFile } from '../resources/model/config-source';
import type { RuntimeLayerConfig } from '../watchers/runtime';
import type { ServerConfig } from '../rpc/server-config';
import type { Environment } from '../util/environment';

/** What an Envoy bootstrap has besides a node and ADS servers. */
export interface EnvoyConfig {
  /** Encoded messages, by name. None is validated until it is needed. */
  readonly staticClusters: ReadonlyMap<string, Uint8Array>;
  readonly staticListeners: ReadonlyMap<string, Uint8Array>;
  readonly staticSecrets: ReadonlyMap<string, Uint8Array>;
  /** What each static cluster's `http_filters` add, or why it cannot be a management server. */
  readonly injectedHeaders: ReadonlyMap<string, readonly HeaderFile[] | string>;
  /** The static resources that could not be encoded, and so are not in those maps. */
  readonly unreadable: readonly UnreadableResource[];
  /** Unset if there are no dynamic Listeners. */
  readonly lds?: ConfigSource;
  /** Unset if there are no dynamic Clusters. */
  readonly cds?: ConfigSource;
  /** `ads_config`, whose servers are the bootstrap's `servers`. */
  readonly ads?: ConfigSource;
  readonly zones?: Environment['zones'];
  /** Later layers win. */
  readonly runtimeLayers: readonly RuntimeLayerConfig[];
  /** The servers of `hds_config`, in order of preference. Unset if there is none. */
  readonly hds?: readonly ServerConfig[];
  /** Those of `stats_sinks` that name a Metrics Service. */
  readonly metricsSinks: readonly MetricsSinkConfig[];
  /** The paths of the settings that have no effect, but for those that the validators find. */
  readonly skipped: readonly string[];
}

export interface MetricsSinkConfig {
  readonly server: ServerConfig;
  /** `stats_flush_interval`, which is the same for every sink. */
  readonly flushIntervalMs: number;
  readonly countersAsDeltas: boolean;
  readonly tagsAsLabels: boolean;
  /** The most families in one message. Zero is no limit. */
  readonly batchSize: number;
}

export interface UnreadableResource {
  readonly label: 'Listener' | 'Cluster' | 'Secret';
  readonly name: string;
  /** It begins with the path of the field at fault. */
  readonly problem: string;
}
