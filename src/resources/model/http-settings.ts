import type { Http1Options, Http2Keepalive, TcpKeepalive } from './connections';
import type { HeaderAddition } from './http';
import type { ValueMatcher } from './matchers';
import type { CommonTls, DownstreamTls } from './tls';

/**
 * What a connection manager sets for HTTP requests alone. Whatever is unset has Envoy's default.
 */
export interface HttpSettings {
  /** Zero is none. Unset is 5 minutes. */
  readonly streamIdleMs?: number;
  /** Whether each upgrade, by its name in lower case, is allowed. */
  readonly upgrades?: ReadonlyMap<string, boolean>;
  /** Whether the router adds no `x-envoy-*` headers of its own. */
  readonly suppressEnvoyHeaders?: boolean;
  /** A setting is invalid, in a Listener that gRPC accepts. It fails every HTTP request. */
  readonly problem?: string;
  /** What it asks that neither a gateway nor a server can do. Clients may still use it. */
  readonly gatewayProblem?: string;
  readonly gateway?: GatewaySettings;
  readonly connection?: ConnectionDemands;
  readonly localReplies?: LocalReplies | undefined;
}

/** How the responses that no endpoint sends are rewritten. */
export interface LocalReplies {
  /** The first whose filter matches applies. */
  readonly mappers: readonly {
    readonly filter: ReplyFilter;
    readonly status: number | undefined;
    readonly headers: readonly HeaderAddition[];
    readonly body: string | undefined;
    readonly format: ReplyFormat | undefined;
  }[];
  /** For a response whose mapper has none. */
  readonly format: ReplyFormat | undefined;
}

export type ReplyFilter =
  | { readonly kind: 'status'; readonly op: 'EQ' | 'GE' | 'LE' | 'NE'; readonly status: number }
  | { readonly kind: 'header'; readonly matcher: ValueMatcher }
  /** By Envoy's short names. */
  | { readonly kind: 'flag'; readonly flags: readonly string[] }
  | { readonly kind: 'and' | 'or'; readonly filters: readonly ReplyFilter[] };

export interface ReplyFormat {
  readonly contentType: string;
  readonly parts: readonly ReplyPart[];
}

export type ReplyPart =
  | string
  | {
      readonly source: 'status' | 'body' | { readonly header: string };
      /** It decides the escapes. `string` is within a JSON string, and `json` is a whole value. */
      readonly place: 'text' | 'markup' | 'string' | 'json';
    };

/** What a socket Listener asks of the connections that a gateway's requests come by. */
export interface ConnectionDemands {
  /** What it asks that no gateway can give. */
  readonly problem?: string;
  readonly tls?: CallerTls | undefined;
  readonly keepalive?: TcpKeepalive | undefined;
}

/** What a DownstreamTlsContext asks of callers, as against what it gives them. */
export interface CallerTls extends Pick<CommonTls, 'trust' | 'minVersion' | 'maxVersion'> {
  readonly requiresClientCertificate: boolean;
  readonly requiresSni: boolean;
  /** Whether `skipFilters` says that the user's server has been set up for it. */
  readonly isWaived: boolean;
  /** The whole context, if it has a certificate that a handshake can use. */
  readonly own: DownstreamTls | undefined;
}

export interface PathSettings {
  /** Whether dot segments, backslashes and needless escapes are resolved. */
  readonly normalize?: boolean;
  readonly mergeSlashes?: boolean;
  readonly escapedSlashes?: 'keep' | 'reject' | 'redirect' | 'unescape' | undefined;
}

/** How a request from another process is cleaned up before it is routed. */
export interface GatewaySettings extends PathSettings {
  readonly useRemoteAddress?: boolean;
  readonly trustedHops?: number;
  readonly skipXffAppend?: boolean;
  readonly appendsPort?: boolean;
  readonly internalRanges?: readonly { readonly address: string; readonly length: number }[];
  readonly internalUnixSockets?: boolean;
  readonly skipsRequestId?: boolean;
  readonly keepsExternalRequestId?: boolean;
  readonly echoesRequestId?: boolean;
  readonly via?: string;
  readonly serverName?: string;
  readonly serverHeader?: 'overwrite' | 'ifAbsent' | 'pass';
  readonly clientCert?: 'sanitize' | 'forward' | 'append' | 'set' | 'alwaysForward';
  readonly clientCertDetails?: Readonly<
    Record<'subject' | 'issuer' | 'cert' | 'chain' | 'dns' | 'uri', boolean>
  >;
  readonly stripPort?: 'any' | 'matching' | undefined;
  readonly stripTrailingDot?: boolean;
  readonly underscores?: 'allow' | 'reject' | 'drop';
  readonly maxHeaderBytes?: number | undefined;
  readonly maxHeaderCount?: number | undefined;
  readonly addsUserAgent?: boolean;
  /** It replaces each request's own. */
  readonly scheme?: string | undefined;
  /** Zero is none, here and in the other durations and counts. */
  readonly requestTimeoutMs?: number;
  readonly requestHeadersTimeoutMs?: number | undefined;
  /** How long a connection may stay open with no request. */
  readonly idleTimeoutMs?: number | undefined;
  readonly maxConnectionMs?: number | undefined;
  /** Up to this share of `maxConnectionMs` is added to it at random. */
  readonly maxConnectionJitter?: number;
  readonly maxRequestsPerConnection?: number | undefined;
  readonly drainTimeoutMs?: number | undefined;
  /** Unset if callers may speak any version. */
  readonly codec?: 'HTTP1' | 'HTTP2' | 'HTTP3' | undefined;
  readonly http1?: Http1Options | undefined;
  readonly http2?:
    | {
        readonly maxConcurrentStreams: number | undefined;
        readonly keepalive: Http2Keepalive | undefined;
      }
    | undefined;
}
