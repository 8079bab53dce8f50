import type { Health } from '../../resources/model/clusters';
import type { XdsErrorCode } from '../../util/errors';

export interface ExplainOptions {
  /** It may have a query. By default it is that of an `http://` target, or else `/`. */
  readonly path?: string | undefined;
  readonly headers?: Readonly<Record<string, string | readonly string[]>> | undefined;
  /** Makes it an HTTP request, as an `http://` target does. Otherwise it is a gRPC call. */
  readonly method?: string | undefined;
  /**
   * Asks about a request that comes in. The target is then the address that a served port is bound
   * to, such as `8080` or `10.0.0.1:8080`.
   */
  readonly caller?: ExplainedCaller | undefined;
  /** With `caller`, the Listener that `serve` was told to follow, if it was told one. */
  readonly listener?: string | undefined;
  /** Whether to try a bare connection to endpoints whose state is not known. On by default. */
  readonly probe?: boolean | undefined;
  /** How long to wait for the control plane and the endpoints. 20 s by default. */
  readonly timeoutMs?: number | undefined;
  /** Ends the wait early. What is known by then is still explained. */
  readonly signal?: AbortSignal | undefined;
}

/** Who calls a served port. With no fields, it is a stranger who speaks plaintext. */
export interface ExplainedCaller {
  /** Its IP address. The default is 192.0.2.1, which is neither local nor internal. */
  readonly address?: string | undefined;
  readonly port?: number | undefined;
  /** The IP address that it dialled, if the port is bound to every address. */
  readonly destination?: string | undefined;
  /** Whether it speaks TLS, which any of the next three implies. */
  readonly tls?: boolean | undefined;
  /** The URI or DNS name in its certificate. */
  readonly identity?: string | undefined;
  readonly serverName?: string | undefined;
  /** What it offers by ALPN. The default is `h2` for a gRPC call, and `http/1.1` for HTTP. */
  readonly alpn?: readonly string[] | undefined;
  /** Those of a token that it carries, which is taken to be well signed. */
  readonly claims?: Readonly<Record<string, unknown>> | undefined;
  /** Makes it a connection to a TCP server, with no request. */
  readonly tcp?: boolean | undefined;
}

/** The links, in order. A served port has `chain`, then `identity`, and no `endpoints`. */
export type LinkName =
  | 'bootstrap'
  | 'connection'
  | 'version'
  | 'ack'
  | 'references'
  | 'chain'
  | 'route'
  | 'endpoints'
  | 'identity'
  | 'policy';

/** Plain JSON. Every `share` is of all requests like this one, from 0 to 1. Texts are for people. */
export interface Explanation {
  readonly target: string;
  /** Its path is without the query, and its headers are left out: either may hold a token. */
  readonly request: {
    readonly protocol: 'grpc' | 'http' | 'tcp';
    readonly method: string;
    readonly host: string;
    readonly path: string;
  };
  /** The first broken link. It is unset if the request would get through. */
  readonly broken?: {
    readonly link: LinkName;
    readonly code: XdsErrorCode;
    readonly message: string;
    /** What to check. */
    readonly check: string;
    readonly share: number;
  };
  readonly links: readonly ExplainedLink[];
  /** It is set for a `caller`, once the port's Listener is known. */
  readonly served?: {
    readonly listener: string;
    /** It is unset if none matches. Its `path` is such as `filter_chains[2]`. */
    readonly chain?: { readonly path: string; readonly name: string };
    /** Those that have work to do, in order, as far as the one that refuses. */
    readonly filters: readonly ExplainedFilter[];
  };
  /** The route that wins, after any that take a fraction of its requests. */
  readonly routes: readonly ExplainedRoute[];
  /** Earlier routes that do not match. Of a long list, those that came closest are kept. */
  readonly passedOver: readonly PassedRoute[];
  /** The largest share comes first. */
  readonly clusters: readonly ExplainedCluster[];
  /** How many were left off each list. */
  readonly omitted: Readonly<Record<'routes' | 'passedOver' | 'clusters', number>>;
}

export interface ExplainedLink {
  readonly name: LinkName;
  /** Requests get past a `warning`. A link is `unchecked` if the walk did not get that far. */
  readonly state: 'ok' | 'warning' | 'broken' | 'unchecked';
  readonly summary: string;
  readonly notes: readonly string[];
}

export interface ExplainedFilter {
  readonly name: string;
  readonly kind: 'network' | 'http';
  /** It is `undecided` if a service, a count, a draw or the application's own code would decide. */
  readonly verdict: 'allows' | 'refuses' | 'undecided';
  /** What decides, such as a rule. It may be empty. */
  readonly reason: string;
  readonly share: number;
}

export interface ExplainedRoute {
  /** Its place in its virtual host, from 0. */
  readonly index: number;
  readonly name: string;
  readonly match: string;
  readonly action: string;
  readonly share: number;
}

export interface PassedRoute {
  readonly index: number;
  readonly name: string;
  readonly match: string;
  readonly why: string;
}

export interface ExplainedCluster {
  readonly name: string;
  readonly share: number;
  /** It is set if the cluster can take no request. */
  readonly error?: { readonly code: XdsErrorCode; readonly message: string };
  /** Those that are down first, and then the largest share first. */
  readonly endpoints: readonly ExplainedEndpoint[];
  readonly omittedEndpoints: number;
}

export interface ExplainedEndpoint {
  readonly address: string;
  /** In an aggregate, the cluster that it belongs to. */
  readonly member?: string;
  readonly priority: number;
  /** `region/zone/sub_zone`, without empty parts at the end. */
  readonly locality: string;
  /** Its health as the control plane gives it. */
  readonly health: Health;
  readonly share: number;
  /** What this process's connections have found, or else a probe. */
  readonly state: 'up' | 'down' | 'unknown';
  /** Why it is down. */
  readonly failure?: string;
}
