import type { Health } from '../../resources/model/clusters';
import type { XdsErrorCode } from '../../util/errors';

export interface ExplainOptions {
  /** It may have a query. By default it is that of an `http://` target, or else `/`. */
  readonly path?: string | undefined;
  readonly headers?: Readonly<Record<string, string | readonly string[]>> | undefined;
  /** Makes it an HTTP request, as an `http://` target does. Otherwise it is a gRPC call. */
  readonly method?: string | undefined;
  /** Whether to try a bare connection to endpoints whose state is not known. On by default. */
  readonly probe?: boolean | undefined;
  /** How long to wait for the control plane and the endpoints. 20 s by default. */
  readonly timeoutMs?: number | undefined;
  /** Ends the wait early. What is known by then is still explained. */
  readonly signal?: AbortSignal | undefined;
}

/** The links of the chain, in order. */
export type LinkName =
  | 'bootstrap'
  | 'connection'
  | 'version'
  | 'ack'
  | 'references'
  | 'route'
  | 'endpoints'
  | 'identity'
  | 'policy';

/** Plain JSON. Every `share` is of all requests like this one, from 0 to 1. Texts are for people. */
export interface Explanation {
  readonly target: string;
  /** Its path is without the query, and its headers are left out: either may hold a token. */
  readonly request: {
    readonly protocol: 'grpc' | 'http';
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
