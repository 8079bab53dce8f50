// What the end of an attempt says of its endpoint, and when that ejects the endpoint.
import type { Host } from '../../lb/host';
import { isLocalFailure, type Outcome, type Trailers } from '../../lb/lease';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { SlidingCount } from '../../util/sliding-count';

export interface Backoff {
  readonly minMs: number;
  readonly maxMs: number;
  /** The share of a delay that may be added to it. */
  readonly jitter: number;
}

export interface FailureAccrual {
  /** How many failures in a row eject an endpoint. With zero, no number of them does. */
  readonly maxFailures: number;
  /** Only `unified` accrual has this. Its threshold is from 0 to 1, and zero ejects nothing. */
  readonly successRate?: { threshold: number; windowMs: number; minRequests: number };
  readonly backoff: Backoff & { readonly respectRetryAfter: boolean };
}

/** `limited` is a 429 or RESOURCE_EXHAUSTED. `none` is an attempt that its caller gave up. */
type Verdict = 'success' | 'limited' | 'failure' | 'none';

const CANCELLED = 1;
const RESOURCE_EXHAUSTED = 8;
/** UNKNOWN, DEADLINE_EXCEEDED, PERMISSION_DENIED, INTERNAL, UNAVAILABLE and DATA_LOSS. */
export const GRPC_FAILURES = new Set([2, 4, 7, 13, 14, 15]);
/** The least time that a probe has to itself, however short the backoff. */
const MIN_PROBE_MS = 1000;

export function verdictOf(outcome: Outcome | undefined, trailers: Trailers): Verdict {
  if (isLocalFailure(outcome)) return 'failure';
  if (typeof outcome !== 'number' || outcome === CANCELLED) return 'none';
  // gRPC that is sent as an HTTP request is judged as gRPC.
  const code = outcome < 100 ? outcome : numberIn(trailers, 'grpc-status');
  if (code === RESOURCE_EXHAUSTED || outcome === 429) return 'limited';
  return (code === undefined ? outcome >= 500 : GRPC_FAILURES.has(code)) ? 'failure' : 'success';
}

/** How long a 429, a 503 or a gRPC failure asks to be left alone. Zero if it does not say. */
export function retryAfterMs(outcome: Outcome | undefined, trailers: Trailers): number {
  if (outcome !== 429 && outcome !== 503) return numberIn(trailers, 'grpc-retry-pushback-ms') ?? 0;
  const seconds = numberIn(trailers, 'retry-after');
  if (seconds !== undefined) return seconds * 1000;
  const text = String(trailers.get('retry-after')[0]);
  // `Date.parse` finds a date in almost anything.
  const wait = text.endsWith(' GMT') ? Date.parse(text) - Date.now() : 0;
  return wait > 0 ? wait : (numberIn(trailers, 'grpc-retry-pushback-ms') ?? 0);
}

function numberIn(trailers: Trailers, name: string): number | undefined {
  const [text] = trailers.get(name);
  return typeof text === 'string' && /^\d+$/.test(text) ? Number(text) : undefined;
}

/**
 * One endpoint's failure accrual. It ejects the endpoint, waits, and lets one request through,
 * whose answer either restores the endpoint or doubles the wait.
 */
export class Breaker {
  private state: 'serving' | 'waiting' | 'trial' | 'probing' | 'closed' = 'serving';
  /** Changes with the state, so that answers to requests from before are not counted. */
  private turn = 0;
  private streak = 0;
  private window: { all: SlidingCount; failed: SlidingCount } | undefined;
  private delayMs = 0;
  private reason = '';
  private timer: Timer | undefined;

  constructor(
    private readonly host: Host,
    private readonly settings: FailureAccrual,
    private readonly env: Environment,
  ) {}

  /** A request has been given to the endpoint. Returns what to pass to `record`. */
  admit(): number {
    if (this.state === 'trial') {
      this.enter('probing');
      // A probe may be a stream that never ends.
      this.trialAfter(Math.max(this.settings.backoff.maxMs, MIN_PROBE_MS));
    }
    return this.turn;
  }

  record(turn: number, verdict: Verdict, retryAfterMs: number): void {
    if (turn !== this.turn) return;
    const { successRate, backoff } = this.settings;
    const degrades = verdict === 'failure' || (verdict === 'limited' && !!successRate?.threshold);
    if (this.state === 'probing') {
      if (verdict === 'none') this.enter('trial');
      else if (degrades) this.eject(this.delayMs * 2, retryAfterMs);
      else this.enter('serving');
    } else if (this.state === 'serving' && verdict !== 'none') {
      const reason = this.countStreak(verdict === 'failure') ?? this.countRate(!degrades);
      if (reason === undefined) return;
      this.reason = `ejected by failure accrual after ${reason}`;
      this.eject(backoff.minMs, retryAfterMs);
    }
  }

  close(): void {
    this.enter('closed');
  }

  private countStreak(failed: boolean): string | undefined {
    this.streak = failed ? this.streak + 1 : 0;
    if (!failed || this.streak !== this.settings.maxFailures) return undefined;
    return this.streak === 1 ? 'a failure' : `${this.streak} failures in a row`;
  }

  private countRate(success: boolean): string | undefined {
    const rule = this.settings.successRate;
    if (!rule?.threshold) return undefined;
    const now = this.env.clock.now();
    this.window ??= {
      all: new SlidingCount(rule.windowMs, now),
      failed: new SlidingCount(rule.windowMs, now),
    };
    const total = this.window.all.add(1, now);
    const failed = this.window.failed.add(success ? 0 : 1, now);
    if (total < rule.minRequests || (total - failed) / total >= rule.threshold) return undefined;
    return `${failed} of ${total} requests failed`;
  }

  private eject(delayMs: number, retryAfterMs: number): void {
    const { maxMs, jitter, respectRetryAfter } = this.settings.backoff;
    this.delayMs = Math.min(Math.max(delayMs, 1), maxMs);
    this.streak = 0;
    this.window = undefined;
    this.enter('waiting');
    const jittered = this.delayMs * (1 + jitter * this.env.random());
    this.trialAfter(Math.min(Math.max(jittered, respectRetryAfter ? retryAfterMs : 0), maxMs));
  }

  private trialAfter(ms: number): void {
    this.timer = this.env.clock.after(ms, () => this.enter('trial'));
  }

  private enter(state: Breaker['state']): void {
    this.state = state;
    this.turn++;
    this.timer?.cancel();
    const isOut = state === 'waiting' || state === 'probing';
    if (isOut !== this.host.ejected) this.host.setEjected(isOut, isOut ? this.reason : undefined);
  }
}
