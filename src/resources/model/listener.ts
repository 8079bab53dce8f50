import type { ConfigSource } from './config-source';
import type { TcpKeepalive } from './connections';
import type { ConnectionDemands } from './http-settings';
import type { ConnectionManager, FilterConfig } from './routes';
import type { DownstreamTls } from './tls';

/**
 * Who takes a request through a Listener. A gateway is the way in joined to the way out. A `server`
 * is a gRPC server under gRPC's own Listener (gRFC A36), and any other stands in for a `sidecar`.
 */
export type Role = 'channel' | 'dispatcher' | 'gateway' | 'server' | 'sidecar';

/**
 * Where a filter can run. `cluster` is among a cluster's own filters, once for each attempt, and
 * `network` is among a filter chain's network filters, once for each connection.
 */
export type Side = 'outbound' | 'inbound' | 'cluster' | 'network';

/** The part of a Listener that takes connections. */
export interface SocketListener {
  /** It is set for a server's Listener, as `ip:port` in its shortest spelling. Port 0 is any. */
  readonly address: string | undefined;
  readonly chains: readonly FilterChain[];
  readonly defaultChain: FilterChain | undefined;
  /** Whether something other than `filter_chain_match` gives a connection its chain. */
  readonly hasMatcher: boolean;
  readonly tcpKeepalive: TcpKeepalive | undefined;
}

export interface FilterChain {
  /** Its place in the Listener, as a field's path. */
  readonly path: string;
  /** It is unset if no connection can match, and in the default chain. */
  readonly match: ChainMatch | undefined;
  /** It tells which chain of the Listener's last version this one replaces. */
  readonly matchId: string;
  /** Whether it takes only the connections that its match describes. */
  readonly isSelective: boolean;
  /** The types of its network filters, and whether one of them is an HTTP connection manager. */
  readonly networkFilters: readonly string[];
  readonly isHttp: boolean;
  /** At most one of these is set: its manager, where that comes from, or why it serves nothing. */
  readonly http?: ConnectionManager | undefined;
  readonly discovery?: ExtensionSource | undefined;
  readonly problem?: string;
  /** A server's TLS, with an id that is equal exactly when two chains ask for the same. */
  readonly tls?: DownstreamTls | undefined;
  readonly tlsId?: string | undefined;
  /** Zero is no limit. */
  readonly handshakeTimeoutMs: number;
  /** What a proxy's chain asks of a gateway's connections. */
  readonly connection?: ConnectionDemands | undefined;
}

/** An empty list matches anything. A range is its leading bits, as `bitsOf` writes them. */
export interface ChainMatch {
  readonly destinationPort: number | undefined;
  readonly destinations: readonly string[];
  readonly rawBuffer: boolean;
  readonly directSources: readonly string[];
  readonly sourceType: 'any' | 'local' | 'external';
  readonly sources: readonly string[];
  readonly sourcePorts: readonly number[];
}

/** The configuration of a filter, sent apart from its Listener (ECDS). */
export interface ExtensionConfig {
  readonly name: string;
  /** The message name of the configuration. */
  readonly type: string;
  /** It is set for an HTTP filter, unless that is skipped. */
  readonly filter?: FilterConfig;
  /** Set for an HTTP connection manager. */
  readonly http?: ConnectionManager;
  /** Set for a type that is not supported, unless `skipFilters` lists it. */
  readonly unsupported?: true;
  /** @internal As in a Listener. */
  readonly securityId?: string;
}

/** A filter's `config_discovery`. */
export interface ExtensionSource {
  /** Of the filter, and so of its resource. */
  readonly name: string;
  readonly source: ConfigSource | undefined;
  /** The message names that its configuration may have. */
  readonly types: readonly string[];
  readonly defaultConfig: ExtensionConfig | undefined;
  /** Whether the Listener waits for the first answer. */
  readonly warms: boolean;
  /** Whether a configuration that is not supported is skipped. */
  readonly optional: boolean;
  /** @internal For a connection manager, what its Listener asks of a gateway's connections. */
  readonly connection?: ConnectionDemands | undefined;
}
