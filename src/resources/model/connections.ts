// How connections are kept, whether a cluster opens them or a Listener accepts them.
import type { StringMatcher } from './matchers';

/** What a cluster asks of its connections. */
export interface ConnectionSettings extends HttpLimits {
  readonly http2Keepalive?: Http2Keepalive | undefined;
  readonly tcpKeepalive?: TcpKeepalive | undefined;
  /** The version of the PROXY header that each connection begins with. */
  readonly proxyProtocol?: 1 | 2 | undefined;
  /** The local address to connect from, by the IP version of the endpoint's. */
  readonly sourceAddresses?: { readonly 4?: string; readonly 6?: string } | undefined;
}

/** Each is unset or above zero. */
export interface HttpLimits {
  /** This limits a cluster's responses, or a Listener's requests. */
  readonly maxHeadersCount?: number | undefined;
  readonly maxResponseHeadersBytes?: number | undefined;
  /** A connection that is this old takes no new request, and closes after its last. */
  readonly maxConnectionDurationMs?: number | undefined;
  readonly maxStreamDurationMs?: number | undefined;
}

export interface Http2Keepalive {
  /** The time from one PING to the next. With zero, none is sent at intervals. */
  readonly intervalMs: number;
  /** Up to this share of `intervalMs` is added to each interval at random. */
  readonly jitter: number;
  /** A connection is dead once nothing has come over it for this long after a PING. */
  readonly timeoutMs: number;
  /** A PING goes ahead of a request on a connection that was silent this long. Zero is never. */
  readonly idleIntervalMs: number;
  /** Whether a connection with no request under way is pinged at intervals too. */
  readonly whileIdle: boolean;
}

/** What is unset is left to the operating system. */
export interface TcpKeepalive {
  /** How long a connection is silent before the first probe. */
  readonly timeMs: number | undefined;
  readonly intervalMs: number | undefined;
  readonly probes: number | undefined;
}

export interface Http1Options {
  readonly enableTrailers: boolean;
  /** How the names of the headers that we send are written. */
  readonly headerCase: 'lower' | 'proper' | 'preserve';
  /** Whether a chunked message may have a `content-length` too, which is then dropped. */
  readonly allowChunkedLength: boolean;
  /** Only a cluster uses this. */
  readonly sendFullyQualifiedUrl: boolean;
  /** This and the rest are for a Listener. */
  readonly allowAbsoluteUrl: boolean;
  readonly allowCustomMethods: boolean;
  readonly acceptHttp10: boolean;
  readonly defaultHostForHttp10: string;
  readonly ignoredUpgrades: readonly StringMatcher[];
}
