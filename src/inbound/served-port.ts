// What `serve` takes and gives, in every mesh.

/**
 * @internal It marks the options of a `listen` that is our own, which `xds-mesh/auto` leaves alone.
 * A bundled application may have another copy of this package, so every copy has the same symbol.
 */
export const OWN_LISTEN = Symbol.for('xds-mesh.listen');

export interface ServeOptions {
  /** The application's port, as its pod and its Service name it. Zero picks a free one. */
  port: number;
  /** By default, every address. */
  host?: string;
  /**
   * Under xDS, the Listener to follow. By default it is the one that a gRPC bootstrap's template
   * names, or the one that a sidecar would use.
   */
  listener?: string;
  /** Under xDS, how long a connection may go on once its filter chain has changed: 10 minutes. */
  drainGraceMs?: number;
  /**
   * Whether 127.0.0.1 and ::1 are let in whatever the mesh's policy says, as a sidecar lets them in.
   * It is on by default under Linkerd, and off under xDS.
   */
  allowLoopback?: boolean;
  /** @internal How long early callers of Linkerd's inbound port wait. Without it they are refused. */
  holdMs?: number;
  /** @internal It is set where `xds-mesh/auto` stands in for Istio's sidecar. */
  pod?: CapturedPod | undefined;
}

/** @internal What Istio's redirection would send to a sidecar. */
export interface CapturedPod {
  readonly address: string;
  readonly isExcluded: (port: number) => boolean;
}

/** A server that is being served in the mesh. */
export interface ServedPort {
  readonly port: number;
  /** Under Linkerd, the port that sidecars call for all of a pod's servers, if one is configured. */
  readonly inboundPort?: number | undefined;
  /**
   * Waits for the port's first policy and for a certificate. Rejects with the cause if the policy
   * can't be used, or if `signal` aborts first.
   */
  ready(options?: { signal?: AbortSignal }): Promise<void>;
  /** Stops listening, and gives the requests in flight `graceMs` to finish: 30 s by default. */
  close(options?: { graceMs?: number }): Promise<void>;
}
