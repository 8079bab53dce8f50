// The public half of the filters that users supply: their types, and `registerFilter`.

/** Names may be in any case. Pseudo-headers and `host` are not among them. */
export interface FilterHeaders {
  /** A header's values, joined by commas. */
  get(name: string): string | undefined;
  /** Each line, in order, with its name in lower case. */
  entries(): [name: string, value: string][];
  /** Each edit throws a TypeError for a name or a value that cannot be sent. */
  set(name: string, value: string): void;
  append(name: string, value: string): void;
  delete(name: string): void;
}

/** A request, or a connection for a network filter. It can be edited until `onRequest` is over. */
export interface FilterRequest {
  /** A connection is `tcp`, and has no method, authority, path, query, headers or body. */
  readonly protocol: 'http' | 'grpc' | 'tcp';
  readonly method: string;
  readonly authority: string;
  /** Without the query. */
  readonly path: string;
  /** The query with its `?`, or an empty string. */
  readonly search: string;
  readonly headers: FilterHeaders;
  /** The caller of a server or a gateway. It is unset for the process's own requests. */
  readonly peer:
    | {
        /** Its IP address, after whatever `x-forwarded-for` the Listener trusts. */
        readonly address: string;
        /** The port that it connected to. */
        readonly localPort: number;
        /** Whether its connection uses TLS. */
        readonly secure: boolean;
        /** As in `PeerIdentity`. It is empty without a verified client certificate. */
        readonly principals: readonly string[];
      }
    | undefined;
  /** Envoy's dynamic metadata: JSON, which filters leave for those after them, such as RBAC. */
  readonly metadata: {
    get(namespace: string): Record<string, unknown> | undefined;
    /** Merges `values` into the namespace. An `undefined` says that a key has no value. */
    set(namespace: string, values: Readonly<Record<string, unknown>>): void;
  };
  /** It aborts if `onRequest` runs out of time, or the request ends while that is waiting. */
  readonly signal: AbortSignal;
  /** Reads at most `limit` bytes of the body, which is still sent on whole. */
  body(limit: number): Promise<{ readonly bytes: Buffer; readonly isWhole: boolean }>;
}

/** The head of a response. It can be edited until `onResponse` returns. */
export interface FilterResponse {
  /** The same object that `onRequest` was given, so it can key a `WeakMap`. */
  readonly request: FilterRequest;
  readonly status: number;
  readonly headers: FilterHeaders;
}

/** Answers a request in place of its endpoint or application, or closes a connection. */
export interface FilterRefusal {
  /** An HTTP status, from 200 to 599. */
  readonly status: number;
  /** For a gRPC call, from 1 to 16. By default it is gRPC's standard reading of `status`. */
  readonly grpcStatus?: number | undefined;
  readonly headers?: Readonly<Record<string, string | readonly string[]>> | undefined;
  /** At most 64 KiB. A gRPC call gets it as its details. */
  readonly body?: string | undefined;
}

export interface FilterDefinition<Config = Record<string, unknown>> {
  /** Where it may run. The default is `outbound` and `inbound`, and a gateway runs either. */
  readonly sides?: readonly ('outbound' | 'inbound' | 'cluster' | 'network')[] | undefined;
  /** How long `onRequest` may take. 5 s by default. */
  readonly timeoutMs?: number | undefined;
  /** Reads a configuration that came as protobuf, for `parse`. Without it, only JSON is supported. */
  decode?(bytes: Buffer): Record<string, unknown>;
  /** Checks a configuration, and throws to reject it. It may be called more than once. */
  parse?(json: Record<string, unknown>): Config;
  /** Set it if routes configure the filter with a message of another type. */
  readonly override?:
    ({ readonly type: string } & Pick<FilterDefinition<Config>, 'decode' | 'parse'>) | undefined;
  /**
   * Returns nothing to let the request through. `config` is the route's most specific override, or
   * else `listed`, which is the one in the list of filters.
   */
  onRequest?(
    request: FilterRequest,
    config: Config,
    listed: Config,
  ): FilterRefusal | void | Promise<FilterRefusal | void>;
  /** Runs before the caller sees any response, a refusal included. It must be synchronous. */
  onResponse?(response: FilterResponse, config: Config, listed: Config): void;
}

/**
 * Adds a filter for the configurations whose message name is `type`, which may be that of an Envoy
 * filter that xds-mesh lacks. Call it before any client receives such a configuration. Throws a
 * TypeError if the type is built in or already registered.
 */
export function registerFilter<Config = Record<string, unknown>>(
  type: string,
  definition: FilterDefinition<Config>,
): void {
  const { addFilter } = require('./definition') as typeof import('./definition');
  addFilter(type, definition);
}
