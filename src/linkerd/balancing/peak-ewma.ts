// Linkerd's balancer, as a picking policy.
import type { Host } from '../../lb/host';
import type { LeaseWatcher, Outcome, Trailers } from '../../lb/lease';
import { PRIVATE } from '../../lb/policies';
import type { Policy } from '../../lb/policy';
import type { PolicyConfig } from '../../resources/model/clusters';
import type { Clock } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { Breaker, type FailureAccrual, retryAfterMs, verdictOf } from './failure-accrual';

/** These are plain data, since they are compared on every update and shown in `dump()`. */
export interface BalancerSettings {
  /** The latency assumed of an endpoint that has not answered yet. */
  readonly defaultRttMs: number;
  /** How quickly old latencies are forgotten. */
  readonly decayMs: number;
  /** With `penalty_peak_ewma`, a failed or rate-limited answer counts as at least `penaltyMs`. */
  readonly penalty?: { readonly penaltyMs: number; readonly maxRetryAfterMs: number };
  readonly failureAccrual?: FailureAccrual;
}

/** No policy that a user registers can have a slash in its name. */
const NAME = 'linkerd/peak_ewma';

PRIVATE.set(NAME, {
  create: (settings, context) => new PeakEwma(settings as BalancerSettings, context),
});

/** A cluster's `policy`. What is left out has Linkerd's default. */
export function peakEwmaPolicy(given: Partial<BalancerSettings>): PolicyConfig {
  return {
    name: NAME,
    byLocality: false,
    settings: { defaultRttMs: 30, decayMs: 10_000, ...given },
  };
}

/** Takes the cheaper of two random endpoints. Like Linkerd's proxy, it ignores their weights. */
class PeakEwma implements Policy {
  private loads = new Map<Host, EndpointLoad>();

  constructor(
    private readonly settings: BalancerSettings,
    private readonly env: Environment,
  ) {}

  setHosts(hosts: readonly Host[]): void {
    const old = this.loads;
    this.loads = new Map();
    for (const host of hosts) {
      this.loads.set(host, old.get(host) ?? this.createLoad(host));
      old.delete(host);
    }
    for (const { breaker } of old.values()) breaker?.close();
  }

  pick<H extends Host>(ready: readonly H[]): H | undefined {
    const { length } = ready;
    if (length < 2) return ready[0];
    const { random, clock } = this.env;
    const index = Math.floor(random() * length);
    const first = ready[index] as H;
    const second = ready[(index + 1 + Math.floor(random() * (length - 1))) % length] as H;
    const now = clock.now();
    return this.costOf(first, now) <= this.costOf(second, now) ? first : second;
  }

  leased(host: Host): LeaseWatcher | undefined {
    const load = this.loads.get(host);
    return load && new TimedRequest(load);
  }

  close(): void {
    this.setHosts([]);
  }

  private costOf(host: Host, now: number): number {
    return this.loads.get(host)?.cost(now) ?? Infinity;
  }

  private createLoad(host: Host): EndpointLoad {
    const { settings, env } = this;
    const breaker = settings.failureAccrual && new Breaker(host, settings.failureAccrual, env);
    return new EndpointLoad(settings, env.clock, breaker);
  }
}

/** An endpoint's unanswered requests, and a moving average of latency that jumps to any peak. */
class EndpointLoad {
  pending = 0;
  private rttMs: number;
  private updatedAt: number;

  constructor(
    readonly settings: BalancerSettings,
    readonly clock: Clock,
    readonly breaker: Breaker | undefined,
  ) {
    this.rttMs = settings.defaultRttMs;
    this.updatedAt = clock.now();
  }

  /** Looking counts as a latency of zero, so an endpoint that is passed over is tried in time. */
  cost(now: number): number {
    this.observe(0, now);
    return this.rttMs * (this.pending + 1);
  }

  observe(rttMs: number, now: number): void {
    const kept = Math.exp((this.updatedAt - now) / Math.max(this.settings.decayMs, 1));
    this.rttMs = rttMs > this.rttMs ? rttMs : this.rttMs * kept + rttMs * (1 - kept);
    this.updatedAt = now;
  }
}

/** Latency runs to the first byte of the response's body, so that a long stream is not slow. */
class TimedRequest implements LeaseWatcher {
  private readonly pickedAt: number;
  private readonly turn: number;
  private isSent = false;
  private isPending = true;

  constructor(private readonly load: EndpointLoad) {
    load.pending++;
    this.pickedAt = load.clock.now();
    this.turn = load.breaker?.admit() ?? 0;
  }

  started(): void {
    this.isSent = true;
  }

  answered(): void {
    if (!this.settle()) return;
    const now = this.load.clock.now();
    this.load.observe(now - this.pickedAt, now);
  }

  ended(_ok: boolean, trailers: Trailers, outcome?: Outcome): void {
    this.answered();
    const { load } = this;
    const { penalty } = load.settings;
    if (!penalty && !load.breaker) return;
    const verdict = verdictOf(outcome, trailers);
    const isBad = verdict === 'failure' || verdict === 'limited';
    const hintMs = isBad ? retryAfterMs(outcome, trailers) : 0;
    if (penalty && isBad) {
      const ms = Math.max(penalty.penaltyMs, Math.min(hintMs, penalty.maxRetryAfterMs));
      load.observe(ms, load.clock.now());
    }
    load.breaker?.record(this.turn, verdict, hintMs);
  }

  released(): void {
    if (!this.isSent && this.settle()) this.load.breaker?.record(this.turn, 'none', 0);
  }

  /** Returns false if the request had already stopped being pending. */
  private settle(): boolean {
    if (!this.isPending) return false;
    this.isPending = false;
    this.load.pending--;
    return true;
  }
}
