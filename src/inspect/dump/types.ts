import type { Health } from '../../resources/model/clusters';
import type { XdsErrorCode, XdsErrorStage } from '../../util/errors';

export interface ErrorDump {
  readonly code: XdsErrorCode;
  readonly stage: XdsErrorStage;
  readonly message: string;
}

export interface TargetDump {
  readonly name: string;
  readonly listener: string;
  /** What is matched against virtual hosts. It is `*` for a Listener that serves many hosts. */
  readonly host: string;
  /** A target is `ready` once its routes serve and each of its clusters has a value or an error. */
  readonly state: 'warming' | 'ready' | 'broken';
  readonly error?: ErrorDump;
  /** The routes that serve: one table, or one for each scope and virtual host that is in use. */
  readonly tables: readonly TableDump[];
}

export interface TableDump {
  readonly scope?: string;
  readonly routeConfiguration: string;
  /** Whether the routes came within the Listener or the scope, and not as a resource. */
  readonly inline: boolean;
  readonly virtualHost: string;
  readonly routes: readonly RouteDump[];
}

export interface RouteDump {
  readonly name: string;
  /** Its conditions, as one line of text. */
  readonly match: string;
  /** What it does in place of forwarding to `clusters`, or else empty. */
  readonly action: string;
  /** Each `share` is of the route's requests, from 0 to 1. */
  readonly clusters: readonly { readonly name: string; readonly share: number }[];
}

export interface ClusterDump {
  readonly name: string;
  /** `eds`, `static`, `logical_dns`, `strict_dns` or `aggregate`. It is empty while unusable. */
  readonly kind: string;
  /** It is empty for an aggregate, and while it is unusable. */
  readonly policy: string;
  /** The name of its ClusterLoadAssignment. */
  readonly endpointsName?: string;
  /** An aggregate's clusters, most preferred first, with nested aggregates flattened. */
  readonly members?: readonly string[];
  readonly error?: ErrorDump;
  /** An aggregate lists those of all its members. */
  readonly endpoints: readonly EndpointDump[];
}

/** From `connection` on, fields are set only while a channel or dispatcher holds the endpoint. */
export interface EndpointDump {
  readonly address: string;
  /** In an aggregate, the cluster that it belongs to. */
  readonly member?: string;
  readonly priority: number;
  /** `region/zone/sub_zone`, without empty parts at the end. */
  readonly locality: string;
  readonly weight: number;
  /** Its health as the control plane gives it. */
  readonly health: Health;
  /** The expected share of the cluster's requests, from 0 to 1. Drops take theirs first. */
  readonly share: number;
  /** The best of its connections. */
  readonly connection?: 'idle' | 'connecting' | 'ready' | 'failed';
  readonly ejected?: boolean;
  readonly failingChecks?: boolean;
  readonly failure?: string;
  readonly activeRequests?: number;
  /** How many requests it has been sent so far. */
  readonly requests?: number;
}

export interface LinkerdDump {
  /** It is unset if the identity controller has no address. */
  readonly identity?: {
    readonly name: string;
    readonly state: 'pending' | 'ready' | 'failed' | 'expired' | 'closed';
    readonly expiresAt?: string;
    /** Why the last request for a certificate failed. */
    readonly error?: string;
  };
  /** The ports that are served, each with the policy in force. */
  readonly inbound?: readonly {
    readonly port: number;
    readonly policy: string;
    readonly protocol: string;
    /** `default` with no policy controller, and `pending` until one has sent a policy. */
    readonly state?: 'pending' | 'default' | 'current' | 'stale' | 'rejected';
    readonly error?: ErrorDump;
    readonly skipped?: readonly string[];
    readonly connections: number;
  }[];
}

export interface IstioDump {
  /** The workload's certificate. It is unset until the client is first used. */
  readonly identity?: LinkerdDump['identity'];
}
