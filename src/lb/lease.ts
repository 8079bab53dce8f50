import type { Cluster } from '../resources/model/clusters';
import type { Host } from './host';
import type { Connection } from './transport';

export interface Trailers {
  get(name: string): readonly (string | Buffer)[];
}

/**
 * How an attempt ended: its gRPC code (below 100) or HTTP status, or a failed connection, a reset
 * or a timeout. A TCP proxy's connection has outcomes of its own.
 */
export type Outcome = number | 'local_failure' | 'connect_failure' | 'closed' | 'reset';

export const NO_TRAILERS: Trailers = { get: () => [] };

/** Whether the endpoint failed without answering. Envoy judges a TCP endpoint by its connects alone. */
export function isLocalFailure(outcome: Outcome | undefined): boolean {
  return outcome === 'local_failure' || outcome === 'connect_failure';
}

/** The gRPC codes that Envoy counts against an endpoint, and the HTTP status that each counts as. */
export const GRPC_SERVER_ERRORS: ReadonlyMap<number, number> = new Map([
  [2, 500], // UNKNOWN
  [4, 504], // DEADLINE_EXCEEDED
  [12, 501], // UNIMPLEMENTED
  [13, 500], // INTERNAL
  [14, 503], // UNAVAILABLE
  [15, 500], // DATA_LOSS
]);

/** `outcome` is unset for an HTTP request that its caller gave up. */
export type CallEnded = (ok: boolean, trailers: Trailers, outcome?: Outcome) => void;

export interface CallObserver {
  /** An attempt was sent to `host`. What this returns is called once, when that attempt ends. */
  callStarted(host: Host): CallEnded | undefined;
  /** A TCP proxy has connected to `host`, which is a success however the connection ends. */
  connected?(host: Host): void;
}

/** Follows one lease from its pick. One that has `started` is `ended`, before or after release. */
export interface LeaseWatcher {
  started(): void;
  /** Some of the response's body has come. It may be called any number of times. */
  answered(): void;
  ended: CallEnded;
  released(): void;
}

/** One request's place on a host. It is counted from the pick, so that a burst is counted too. */
export class Lease<C extends Connection> {
  /** This is called when the place is given up. */
  onRelease: (() => void) | undefined;
  watcher: LeaseWatcher | undefined;
  private held = true;
  private endings: (CallEnded | undefined)[] | undefined;

  constructor(
    readonly host: Host<C>,
    readonly connection: C,
    private readonly requests: { active: number },
    private observers: readonly CallObserver[],
  ) {
    host.activeCalls++;
    host.requests++;
    requests.active++;
  }

  /** The current version of its host's cluster, which for an aggregate is a member. */
  get cluster(): Cluster {
    return this.host.cluster;
  }

  /** Whether `start` has anyone to tell. */
  get observed(): boolean {
    return this.observers.length > 0 || this.watcher !== undefined;
  }

  /** The request was sent. Not every lease gets that far, but one that does must be ended. */
  start(): void {
    this.watcher?.started();
    if (this.observers.length === 0) return;
    this.endings = this.observers.map(observer => observer.callStarted(this.host));
  }

  /** A TCP proxy has connected. The endpoint is judged now, and the place is held until `end`. */
  connected(): void {
    this.watcher?.ended(true, NO_TRAILERS, 200);
    this.watcher = undefined;
    for (const observer of this.observers) observer.connected?.(this.host);
  }

  /** For HTTP, `trailers` should fall back on the response's headers, which report load too. */
  end(ok: boolean, trailers: Trailers, outcome?: Outcome): void {
    this.release();
    this.watcher?.ended(ok, trailers, outcome);
    this.watcher = undefined;
    const { endings } = this;
    if (!endings) return;
    this.endings = undefined;
    for (const ended of endings) ended?.(ok, trailers, outcome);
  }

  /** The request turned out to be unfit to send, which says nothing of its host. */
  abandon(): void {
    this.release();
    this.watcher = undefined;
    this.observers = [];
  }

  /** Gives up the place. It may be called any number of times, and before `end`. */
  release(): void {
    if (!this.held) return;
    this.held = false;
    this.host.activeCalls--;
    this.requests.active--;
    this.watcher?.released();
    this.onRelease?.();
  }
}
