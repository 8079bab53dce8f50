import type { Clock, Timer } from '../../util/clock';
import { IndexedSet } from '../../util/indexed-set';
import type { Controls } from './envoy-headers';
import type { Forwarding } from './index';

export type TimeoutKind =
  'route' | 'answer' | 'per_try' | 'per_try_idle' | 'idle' | 'max_stream' | 'cluster_max_stream';

export const ROUTE_MS = 15_000;
export const STREAM_IDLE_MS = 300_000;
/** How often a tunnel is looked at within its idle timeout. */
const TUNNEL_CHECKS = 10;
const SWEEP_MS = 1000;

/**
 * Holds back the timers that are not due before its next sweep. Most requests have ended by then,
 * and a timer for each would add about 5% to their cost.
 */
export class TimerSweep {
  readonly deferred = new IndexedSet<Timeouts>();
  private sweepAt: number | undefined;

  constructor(readonly clock: Clock) {}

  /** Returns false if `dueAt` is too soon to wait for the sweep. */
  defer(timeouts: Timeouts, dueAt: number, now: number): boolean {
    if (dueAt <= (this.sweepAt ?? now + SWEEP_MS)) return false;
    this.deferred.add(timeouts);
    if (this.sweepAt !== undefined) return true;
    this.sweepAt = now + SWEEP_MS;
    this.clock.after(SWEEP_MS, () => {
      this.sweepAt = undefined;
      for (const each of this.deferred.values()) each.startTimer();
    });
    return true;
  }
}

/** All of a request's timeouts, on one timer. A limit of zero is none. */
export class Timeouts {
  /** This belongs to the sweep. */
  index = -1;
  routeMs = 0;
  private readonly clock: Clock;
  private answerMs = 0;
  private perTryMs = 0;
  private perTryIdleMs = 0;
  private idleMs = 0;
  private maxStreamMs = 0;
  private clusterMaxStreamMs = 0;
  // Each of these is when a timeout began to count, or Infinity while it does not.
  private startedAt: number;
  private activeAt: number;
  private completedAt = Infinity;
  private sentAt = Infinity;
  private triedAt = Infinity;
  private heardAt = Infinity;
  private awaitsHeaders = false;
  private sending = false;
  private timer: Timer | undefined = undefined;
  private dueAt = Infinity;
  private tunnel: { readonly bytes: () => number; seen: number } | undefined = undefined;

  constructor(
    private readonly sweep: TimerSweep,
    private readonly listener: { timedOut(kind: TimeoutKind, limitMs: number): void },
  ) {
    this.clock = sweep.clock;
    this.startedAt = this.activeAt = this.clock.now();
  }

  /** Takes a route's limits. They count from when the request began, whichever route it had then. */
  follow(route: Controls, manager: Forwarding['table']['http']): void {
    this.stop();
    // In Envoy, a route that sets `max_stream_duration` has no `timeout`.
    const ownMs = route.maxStreamMs === undefined ? (route.timeoutMs ?? ROUTE_MS) : 0;
    this.routeMs = route.plain ? (route.timeoutMs ?? 0) : (route.askedTimeoutMs ?? ownMs);
    this.answerMs = route.answerTimeoutMs ?? 0;
    const perTryMs = route.retry?.perTryMs ?? 0;
    this.perTryMs = this.routeMs > 0 && perTryMs >= this.routeMs ? 0 : perTryMs;
    this.perTryIdleMs = route.retry?.perTryIdleMs ?? 0;
    this.idleMs =
      route.idleTimeoutMs ?? manager.settings?.streamIdleMs ?? (route.plain ? 0 : STREAM_IDLE_MS);
    this.maxStreamMs = route.maxStreamMs ?? manager.timeoutMs;
  }

  get requestIsComplete(): boolean {
    return this.completedAt !== Infinity;
  }

  start(requestIsComplete: boolean): void {
    if (requestIsComplete) this.completedAt = this.startedAt;
    this.arm(this.startedAt);
  }

  rerouted(): void {
    this.arm(this.clock.now());
  }

  /** How long an endpoint has to answer, or zero if there is no limit. */
  expectedMs(isRetry: boolean): number {
    const { routeMs, perTryMs } = this;
    if (routeMs === 0) return perTryMs;
    const spent = isRetry && this.requestIsComplete ? this.clock.now() - this.completedAt : 0;
    return Math.ceil(Math.max(1, Math.min(perTryMs || routeMs, routeMs - spent)));
  }

  requestData(): void {
    this.activeAt = this.clock.now();
  }

  /** The route's and the attempt's timeouts wait for this, so that a slow upload is not cut off. */
  requestCompleted(): void {
    const now = (this.completedAt = this.activeAt = this.clock.now());
    if (this.sending) this.startTry(now);
    this.arm(now);
  }

  /** An attempt has its connection. */
  attemptSent(clusterMaxStreamMs = 0): void {
    this.sending = this.awaitsHeaders = true;
    this.clusterMaxStreamMs = clusterMaxStreamMs;
    if (this.perTryMs + this.perTryIdleMs + clusterMaxStreamMs === 0) return;
    const now = (this.sentAt = this.clock.now());
    if (this.requestIsComplete) this.startTry(now);
    this.arm(now);
  }

  /** The attempts to come have no timeout of their own. */
  liftPerTry(): void {
    this.perTryMs = 0;
  }

  attemptEnded(): void {
    this.sending = this.awaitsHeaders = false;
    this.sentAt = this.triedAt = this.heardAt = Infinity;
  }

  /** Gives the time since the request was complete, which is negative if it is not. */
  responseStarted(): number {
    this.awaitsHeaders = false;
    this.answerMs = 0;
    this.triedAt = Infinity;
    this.responseData();
    return this.activeAt - this.completedAt;
  }

  responseData(): void {
    this.activeAt = this.clock.now();
    if (this.heardAt !== Infinity) this.heardAt = this.activeAt;
  }

  /** Only the stream's own timeouts go on. Its bytes don't pass through us, so they are counted. */
  upgraded(bytes: (() => number) | undefined): void {
    this.answerMs = 0;
    this.completedAt = this.triedAt = this.heardAt = Infinity;
    const now = this.clock.now();
    this.tunnel = bytes && { bytes, seen: bytes() };
    this.activeAt = bytes ? now : Infinity;
    this.arm(now);
  }

  stop(): void {
    this.dueAt = Infinity;
    this.timer?.cancel();
    this.sweep.deferred.delete(this);
  }

  startTimer(): void {
    const { dueAt, clock } = this;
    this.sweep.deferred.delete(this);
    this.timer = clock.after(dueAt - clock.now(), () => this.expire(dueAt));
  }

  /** What has fallen due since `at` gets a new timer, so that the sockets are read first. */
  private expire(at: number): void {
    this.dueAt = Infinity;
    const { tunnel, listener } = this;
    const now = this.clock.now();
    if (tunnel && tunnel.seen !== tunnel.bytes()) {
      tunnel.seen = tunnel.bytes();
      this.activeAt = now;
    }
    if (due(this.completedAt, this.routeMs) <= at) return listener.timedOut('route', this.routeMs);
    if (due(this.activeAt, this.idleMs) <= at) return listener.timedOut('idle', this.idleMs);
    if (due(this.startedAt, this.maxStreamMs) <= at) {
      return listener.timedOut('max_stream', this.maxStreamMs);
    }
    if (due(this.startedAt, this.answerMs) <= at) return listener.timedOut('answer', this.answerMs);
    const late = due(this.triedAt, this.perTryMs) <= at;
    const silent = due(this.heardAt, this.perTryIdleMs) <= at;
    const outlasted = due(this.sentAt, this.clusterMaxStreamMs) <= at;
    if (late || silent || outlasted) this.attemptEnded();
    this.arm(now);
    if (late) listener.timedOut('per_try', this.perTryMs);
    else if (silent) listener.timedOut('per_try_idle', this.perTryIdleMs);
    else if (outlasted) listener.timedOut('cluster_max_stream', this.clusterMaxStreamMs);
  }

  private startTry(now: number): void {
    this.heardAt = now;
    if (this.awaitsHeaders) this.triedAt = now;
  }

  private arm(now: number): void {
    const first = Math.min(
      due(this.completedAt, this.routeMs),
      due(this.sentAt, this.clusterMaxStreamMs),
      due(this.triedAt, this.perTryMs),
      due(this.heardAt, this.perTryIdleMs),
      due(this.activeAt, this.idleMs),
      due(this.startedAt, this.maxStreamMs),
      due(this.startedAt, this.answerMs),
      this.tunnel ? due(now, this.idleMs / TUNNEL_CHECKS) : Infinity,
    );
    if (first >= this.dueAt) return;
    this.timer?.cancel();
    this.dueAt = first;
    if (!this.sweep.defer(this, first, now)) this.startTimer();
  }
}

function due(since: number, limitMs: number): number {
  return limitMs > 0 ? since + limitMs : Infinity;
}
