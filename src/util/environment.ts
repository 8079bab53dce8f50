import type { Clock, Random } from './clock';
import type { XdsError } from './errors';
import type { Log } from './log';
import type { AttemptTap } from './tap';

/** What every part of a client is given instead of reaching for globals. */
export interface Environment {
  readonly clock: Clock;
  readonly random: Random;
  readonly log: Log;
  /** Unset if the bootstrap has no runtime layers. */
  readonly runtime?: Runtime;
  /** The `cluster` of the bootstrap's node. */
  readonly localCluster?: string;
  /** The `id` of the bootstrap's node. */
  readonly localNode?: string;
  /** It is set if the client takes the place of this pod's Istio sidecar. */
  readonly podAddress?: string | undefined;
  /** The `metadata` of the bootstrap's node. */
  readonly localMetadata?: Readonly<Record<string, unknown>> | undefined;
  /** The `locality` of the bootstrap's node. */
  readonly localLocality?: { readonly region: string; readonly zone: string } | undefined;
  /** Gives what filters read of a Cluster that the client holds already, and asks for none. */
  readonly findCluster?: (
    name: string,
  ) => { readonly name: string; readonly istio?: IstioCluster } | undefined;
  /** Set if an Envoy bootstrap has `cluster_manager.local_cluster_name`. */
  readonly zones?: {
    readonly locality: { readonly region: string; readonly zone: string; readonly subZone: string };
    readonly localCluster: string;
  };
  /** Gives the `FilterServices`, which this layer cannot name. They load on first use. */
  readonly remote?: () => unknown;
  /** Unset until the client's events are listened to, or its metrics are wanted. */
  reporter?: Reporter;
  /** Unset unless the client can be tapped. */
  tap?: AttemptTap;
  /** Whether a cluster is in use, and all of its endpoints are unreachable or ejected. */
  readonly isDown?: (cluster: string) => boolean;
}

/** What istiod says of a cluster. */
export interface IstioCluster {
  /** These three name its Service, and may be empty. */
  readonly host: string;
  readonly name: string;
  readonly namespace: string;
  readonly isExternal: boolean;
  /** Whether its requests go without the caller's workload metadata. */
  readonly disablesExchange: boolean;
}

/** Hears what an operator may want to know. Each `server` is the name of a store. */
export interface Reporter {
  /** A server has started to work or, with an error, has stopped. */
  connection(server: string, error: XdsError | undefined): void;
  /** A response has been taken in whole, and is refused if there is a `nack`. */
  response(
    server: string,
    typeUrl: string,
    outcome: { version: string; valid: number; invalid: number; nack: string | undefined },
  ): void;
  expired(server: string, typeUrl: string, name: string, error: XdsError): void;
  /** An attempt that is not its request's first has been sent. */
  retried(cluster: string): void;
  /** A request has failed by our own decision. `cluster` is empty if it got as far as none. */
  refused(cluster: string, reason: XdsError['code'] | 'FILTER_REFUSED'): void;
}

/** What decides a fraction of requests. */
export type Chance = Pick<Environment, 'random' | 'runtime' | 'isDown'>;

/**
 * Settings that a control plane can override by key, without sending the resource that has them.
 */
export interface Runtime {
  /** Replaced on every change, so whatever is worked out from it can be kept until then. */
  readonly snapshot: RuntimeSnapshot;
  /** Whether every layer has had its first answer, or has been waited for long enough. */
  readonly settled: boolean;
  /** Starts fetching the layers. Calls `listener` after each change, until it is cancelled. */
  follow(listener: () => void): { cancel(): void };
}

/** Each gives undefined if the key is not set to a value of its kind. */
export interface RuntimeSnapshot {
  /** Of whatever kind. */
  get(key: string): unknown;
  integer(key: string): number | undefined;
  /** From 0 to 1. */
  fraction(key: string): number | undefined;
}
