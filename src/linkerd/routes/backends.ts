// Linkerd's backends as our clusters.
import { isDeepStrictEqual } from 'node:util';
import type { Cluster, Endpoint } from '../../resources/model/clusters';
import { FieldError, type Validation } from '../../resources/validation';
import { messageOf, type XdsErrorCode } from '../../util/errors';
import { quote } from '../../util/text';
import type { FailureAccrual } from '../balancing/failure-accrual';
import { type BalancerSettings, peakEwmaPolicy } from '../balancing/peak-ewma';
import { readBackoff } from './rule';
import type * as wire from './wire';

export interface Backend {
  readonly cluster: Cluster;
  /**
   * `none` has no endpoints: a filter answers whatever is routed to it. A connection meets no
   * filters, so a `refusal` is a cluster that has an error for whatever is routed to it.
   */
  readonly source:
    | { readonly kind: 'get'; readonly path: string }
    | { readonly kind: 'fixed'; readonly endpoint: Endpoint }
    | { readonly kind: 'none' }
    | { readonly kind: 'refusal'; readonly code: XdsErrorCode; readonly message: string };
}

/** Throws if the address cannot be used. */
export type ToEndpoint = (address: wire.Address) => Endpoint;

/** What a policy's protocol sets for all of its backends. */
export interface ProtocolSettings {
  readonly http2?: boolean;
  readonly failureAccrual?: FailureAccrual | undefined;
}

interface Settings extends ProtocolSettings {
  readonly load?: Partial<BalancerSettings> | undefined;
  readonly failFastMs?: number | undefined;
}

const CONNECT_TIMEOUT_MS = 1000;
const FAIL_FAST_MS = 3000;
const MAX_VARIANTS = 100;
const PENALTY_MS = 5000;
const MAX_RETRY_AFTER_MS = 300_000;

/** One target's clusters. Each method gives the name of the cluster for one kind of backend. */
export class Backends {
  readonly clusters = new Map<string, Backend>();
  private readonly variants = new Map<string, { name: string; definition: unknown }[]>();

  /** `suffix` tells these clusters from those of the target's other Listeners. */
  constructor(
    private readonly target: string,
    private readonly suffix: string,
    private readonly toEndpoint: ToEndpoint,
  ) {}

  get(path: string, settings: Settings = {}): string {
    return this.add(path, { kind: 'get', path }, settings);
  }

  none(): string {
    return this.add('no backend', { kind: 'none' }, {});
  }

  refusal(code: XdsErrorCode, message: string): string {
    return this.add('refusal', { kind: 'refusal', code, message }, {});
  }

  fixed(field: string, address: wire.Address, check: Validation, settings: Settings = {}): string {
    let endpoint;
    try {
      endpoint = this.toEndpoint(address);
    } catch (error) {
      check.reject(field, `is not a usable endpoint: ${messageOf(error)}`);
    }
    return this.add(endpoint.address, { kind: 'fixed', endpoint }, settings);
  }

  /** Gives undefined for a backend that the controller found invalid. */
  read(message: wire.Backend, shared: ProtocolSettings, check: Validation): string | undefined {
    const { forward, balancer, queue } = message;
    const failFastMs = check.duration('queue.failfast_timeout', queue?.failfastTimeout);
    const http2 = !!shared.http2;
    if (forward) return this.fixed('forward', forward, check, { http2, failFastMs });
    if (!balancer) return undefined;
    const path = balancer.discovery?.dst?.path;
    if (!path) check.reject('balancer.discovery.dst.path', 'is required');
    const load = check.within('balancer', () => readLoad(balancer, check));
    return this.get(path, { ...shared, load, failFastMs });
  }

  /** A balancer is shared by name, and another target may reach the same backend by other rules. */
  private add(label: string, source: Backend['source'], settings: Settings): string {
    const variants = this.variants.get(label) ?? [];
    this.variants.set(label, variants);
    const definition = [source, settings];
    const known = variants.find(each => isDeepStrictEqual(each.definition, definition));
    if (known) return known.name;
    if (variants.length >= MAX_VARIANTS) {
      throw new FieldError(`backend ${quote(label)} has over ${MAX_VARIANTS} different settings`);
    }
    const base = (label === this.target ? label : `${label} for ${this.target}`) + this.suffix;
    const name = variants.length === 0 ? base : `${base} (${variants.length + 1})`;
    variants.push({ name, definition });
    this.clusters.set(name, { cluster: clusterOf(name, settings), source });
    return name;
  }
}

function clusterOf(name: string, { load, failureAccrual, http2, failFastMs }: Settings): Cluster {
  return {
    name,
    discovery: { kind: 'eds', name },
    policy: peakEwmaPolicy({ ...load, ...(failureAccrual && { failureAccrual }) }),
    connectTimeoutMs: CONNECT_TIMEOUT_MS,
    setsConnectTimeout: true,
    ...(failFastMs !== 0 && { failFastMs: failFastMs ?? FAIL_FAST_MS }),
    maxRequests: Number.MAX_SAFE_INTEGER,
    maxPendingRequests: undefined,
    panicThreshold: undefined,
    outlierDetection: undefined,
    loadReporting: undefined,
    affinityHealth: [],
    ...(http2 && { http: { protocol: { version: 'http2' } } }),
  };
}

function readLoad(
  { peakEwma, penaltyPeakEwma: penalized }: NonNullable<wire.Backend['balancer']>,
  check: Validation,
): Partial<BalancerSettings> {
  const load = penalized ?? peakEwma;
  return check.within(penalized ? 'penalty_peak_ewma' : 'peak_ewma', () => {
    const defaultRttMs = check.duration('default_rtt', load?.defaultRtt);
    const decayMs = check.duration('decay', load?.decay);
    if (penalized?.penaltyDecay) check.skip('penalty_decay');
    const penalty = penalized && {
      penaltyMs: check.duration('penalty', penalized.penalty) ?? PENALTY_MS,
      maxRetryAfterMs:
        check.duration('max_retry_after', penalized.maxRetryAfter) ?? MAX_RETRY_AFTER_MS,
    };
    return {
      ...(defaultRttMs && { defaultRttMs }),
      ...(decayMs && { decayMs }),
      ...(penalty && { penalty }),
    };
  });
}

export function readAccrual(
  message: wire.Maybe<wire.FailureAccrual>,
  check: Validation,
): FailureAccrual | undefined {
  const { unified, consecutiveFailures: consecutive } = message ?? {};
  const rule = unified ?? consecutive;
  if (!rule) return undefined;
  return check.within(`failure_accrual.${unified ? 'unified' : 'consecutive_failures'}`, () => {
    const given = rule.backoff ?? check.reject('backoff', 'is required');
    const backoff = {
      ...readBackoff(given, check),
      respectRetryAfter: given.respectRetryAfterHint,
    };
    if (!unified) return { maxFailures: consecutive?.maxFailures ?? 0, backoff };
    const { successRateThreshold: threshold, minRequests } = unified;
    if (!(threshold >= 0 && threshold <= 1)) {
      check.reject('success_rate_threshold', `is ${threshold}, not from 0 to 1`);
    }
    const windowMs = check.duration('decay', unified.decay) ?? 10_000;
    if (windowMs === 0 && threshold > 0) check.reject('decay', 'is zero');
    const successRate = { threshold, windowMs, minRequests };
    return { maxFailures: unified.maxConsecutiveFailures, successRate, backoff };
  });
}
