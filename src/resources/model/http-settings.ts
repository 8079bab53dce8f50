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
  /** Why a gateway would serve it with less security than it asks for. Clients may still use it. */
  readonly gatewayProblem?: string;
  readonly gateway?: GatewaySettings;
  readonly connection?: ConnectionDemands;
}

/** What a socket Listener asks of the connections that a gateway's requests come by. */
export interface ConnectionDemands {
  /** What it asks that no gateway can give. */
  readonly problem?: string;
  /** `mutual` needs a verified client certificate. */
  readonly tls?: 'any' | 'mutual';
}

export interface PathSettings {
  /** Whether dot segments, backslashes and needless escapes are resolved. */
  readonly normalize?: boolean;
  readonly mergeSlashes?: boolean;
  readonly escapedSlashes?: 'keep' | 'reject' | 'redirect' | 'unescape' | undefined;
}

/** How a request from another process is cleaned up before it is routed. */
export interface GatewaySettings extends PathSettings {
  /** Unset is not `false`: only a Listener that says so has `x-forwarded-for` believed. */
  readonly useRemoteAddress?: boolean | undefined;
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
  readonly clientCertDetails?: Readonly<Record<'subject' | 'cert' | 'dns' | 'uri', boolean>>;
  readonly stripPort?: 'any' | 'matching' | undefined;
  readonly stripTrailingDot?: boolean;
  readonly underscores?: 'allow' | 'reject' | 'drop';
  readonly maxHeaderBytes?: number | undefined;
  /** Zero is none. */
  readonly requestTimeoutMs?: number;
}
