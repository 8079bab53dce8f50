import type { BackoffPolicy } from '../../util/backoff';
import type { ConfigSource } from './config-source';
import type { TcpKeepalive } from './connections';
import type { ConnectionDemands, GatewaySettings } from './http-settings';
import type { ConnectionManager, FilterConfig, HttpFilter } from './routes';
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
  /** It is `ip:port` in its shortest spelling, and unset for any other kind. Port 0 is any. */
  readonly address: string | undefined;
  /** Its `additional_addresses`, which a served port does not take. */
  readonly otherAddresses: readonly (string | undefined)[];
  /** Whether it is gRPC's own kind, which the bootstrap's template names (gRFC A36). */
  readonly isGrpc: boolean;
  readonly direction: 'inbound' | 'outbound' | undefined;
  /**
   * It is set if connections to other ports are redirected to it. With `unclaimed`, it hands on
   * those that have a Listener of their own.
   */
  readonly takesRedirected: 'all' | 'unclaimed' | undefined;
  /** It is unset if there are no listener filters to run. */
  readonly inspection: Inspection | undefined;
  readonly chains: readonly FilterChain[];
  readonly defaultChain: FilterChain | undefined;
  /** Whether something other than `filter_chain_match` gives a connection its chain. */
  readonly hasMatcher: boolean;
  /** It is set if that is `filter_chain_matcher`, and we can use it. */
  readonly matcher: ChainMatcher | undefined;
  /** Why no connection can be given its chain, if none can. */
  readonly choiceProblem: string | undefined;
  readonly tcpKeepalive: TcpKeepalive | undefined;
}

/** What listener filters have learnt of a connection. */
export interface Inspected {
  /** It is in lower case, and empty if there is none. */
  readonly serverName: string;
  readonly transportProtocol: 'raw_buffer' | 'tls';
  /** The caller's favourite comes first. */
  readonly applicationProtocols: readonly string[];
}

export interface ConnectionEnds {
  readonly remoteAddress: string;
  readonly remotePort: number;
  readonly localAddress: string;
  readonly localPort: number;
  readonly directAddress?: string | undefined;
  readonly metadata?: ReadonlyMap<string, unknown> | undefined;
}

/** Gives the name of a connection's filter chain. `isLocal` says that it is from this host. */
export type ChainMatcher = (
  ends: ConnectionEnds,
  inspected: Inspected,
  isLocal: boolean,
) => string | undefined;

/** What is read from a connection before it has a chain. */
export interface Inspection {
  readonly filters: readonly ListenerFilter[];
  /** It is for all of them together. Zero is no limit. */
  readonly timeoutMs: number;
  readonly continuesOnTimeout: boolean;
}

export type ListenerFilter = { readonly disabledFor?: PortPredicate | undefined } & (
  | { readonly kind: 'tls'; readonly maxBytes: number; readonly closesIfMalformed: boolean }
  | { readonly kind: 'http' }
  | ProxyProtocol
);

export interface ProxyProtocol {
  readonly kind: 'proxy';
  readonly isOptional: boolean;
  readonly versions: readonly (1 | 2)[];
  /** Where the values of version 2's extensions go, in a connection's metadata. */
  readonly rules: readonly {
    readonly type: number;
    readonly namespace: string;
    readonly key: string;
    readonly encoding: 'utf8' | 'base64';
  }[];
}

export type PortPredicate =
  /** `start` is in the range, and `end` is not. */
  | { readonly kind: 'range'; readonly start: number; readonly end: number }
  | { readonly kind: 'any' | 'all' | 'none'; readonly of: readonly PortPredicate[] };

export interface FilterChain {
  /** Its place in the Listener, as a field's path. */
  readonly path: string;
  readonly name: string;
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
  readonly problem?: string | undefined;
  /** It is set if it ends in a TCP proxy that a target can use. */
  readonly tcp?: ConnectionManager | undefined;
  /** One of these is set: how a served port uses it, or why that cannot. */
  readonly served?: ServedChain | undefined;
  readonly serverProblem?: string | undefined;
  /** Why a target or a gateway cannot use it, though a served port may. */
  readonly targetProblem?: string | undefined;
  /** What a proxy's chain asks of a gateway's connections. */
  readonly connection?: ConnectionDemands | undefined;
}

export interface ServedChain {
  /** It is equal exactly when two chains are. */
  readonly id: string;
  /** Its TLS, with an id that is equal exactly when two chains ask for the same. */
  readonly tls: DownstreamTls | undefined;
  readonly tlsId: string | undefined;
  /** Zero is no limit. */
  readonly handshakeTimeoutMs: number;
  /** The network filters ahead of the last. */
  readonly filters: readonly HttpFilter[];
  /** It is set if the last is a TCP proxy, which gives the connection to the application. */
  readonly tcp: TcpProxy | undefined;
}

export type TcpProxy = Pick<
  GatewaySettings,
  'idleTimeoutMs' | 'maxConnectionMs' | 'maxConnectionJitter'
> & {
  /** If it is set, each endpoint is an HTTP proxy, which is asked to connect to this host and port. */
  readonly tunnelTo?: string | undefined;
  /** On a served port, the Cluster that stands for the application. It is unset if there are several. */
  readonly cluster?: string | undefined;
  /** How many endpoints an outbound connection may try. Unset is one. */
  readonly connectAttempts?: number | undefined;
  /** The wait between those attempts. Unset is none. */
  readonly backoff?: BackoffPolicy | undefined;
  /** Those ahead of it on the way out, which only describe its connections. */
  readonly networkFilters?: readonly HttpFilter[];
};

/** An empty list matches anything. A range is its leading bits, as `bitsOf` writes them. */
export interface ChainMatch {
  readonly destinationPort: number | undefined;
  readonly destinations: readonly string[];
  /** They are in lower case, and one that begins with a dot stands for every name that ends so. */
  readonly serverNames: readonly string[];
  /** It is empty for any. */
  readonly transportProtocol: string;
  readonly applicationProtocols: readonly string[];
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
