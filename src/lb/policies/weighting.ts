// The weights that policies give hosts: endpoint weights, slow start, and a schedule to follow them.
import { totalWeight } from '../../resources/cluster/endpoints';
import type { Locality } from '../../resources/model/clusters';
import type { Validation } from '../../resources/validation';
import type { Random } from '../../util/clock';
import type { Environment, Runtime } from '../../util/environment';
import type { envoy } from '../../wire/generated/config';
import type { Host } from '../host';
import type { PickRequest, Policy, PolicyContext, Weighed, WeighedHost } from '../policy';
import type { ConnectionState } from '../transport';

export interface Weighting {
  readonly endpointWeights: boolean;
  readonly slowStart: SlowStartSettings | undefined;
}

export function weighEndpoints<H extends WeighedHost>(
  { endpointWeights }: Weighting,
  hosts: readonly H[],
): Weighed<H>[] {
  return hosts.map(host => ({ host, weight: endpointWeights ? host.weight : 1 }));
}

/** How often in a slow start window every weight is read again. */
const STEPS = 100;

/**
 * As in Envoy, `even` picks while hosts weigh the same, and a weighted schedule while they do not.
 * There, a host's weight is divided by (calls in flight + 1) ^ `bias`.
 */
export function withWeights(
  even: Pick<Policy, 'pick'>,
  { endpointWeights, slowStart: ramp }: Weighting,
  context: PolicyContext,
  bias: Tunable = 0,
): Policy {
  if (!endpointWeights && !ramp) return even;
  const { clock, random, runtime } = context;
  const slowStart = ramp && new SlowStart(ramp, context);
  const weightOf = (host: Host): number =>
    (endpointWeights ? host.weight : 1) * (slowStart?.factor(host) ?? 1);
  const scheduler = new WeightedScheduler<Host>(
    host => weightOf(host) / (host.activeCalls + 1) ** valueOf(bias, runtime, 0),
    random,
  );
  let scheduled: readonly Host[] | undefined;
  let isEven = true;
  let reviewAt: number | undefined;

  function review(ready: readonly Host[]): void {
    const now = clock.now();
    const isWarming = ramp && slowStart && now < slowStart.endsAt;
    reviewAt = isWarming ? now + ramp.windowMs / STEPS : undefined;
    scheduled = ready;
    const weights = ready.map(weightOf);
    isEven = weights.every(weight => weight === weights[0]);
    scheduler.update(isEven ? [] : ready);
  }

  return {
    setHosts: hosts => slowStart?.setHosts(hosts),
    hostChanged: (host, previous) => slowStart?.hostChanged(host, previous),
    pick<H extends Host>(ready: readonly H[], request: PickRequest) {
      if (ready !== scheduled || (reviewAt !== undefined && clock.now() >= reviewAt)) review(ready);
      return isEven ? even.pick(ready, request) : (scheduler.next() as H | undefined);
    },
  };
}

interface Entry<T> {
  readonly item: T;
  due: number;
  /** The wait between its turns: one over its weight when it last had one. */
  period: number;
}

/** Keeps an item whose weight has all but vanished in the rotation. */
const MIN_WEIGHT = 1e-6;
/** Time starts again from zero here, before short periods are lost to rounding. */
const MAX_TIME = 1e6;

/**
 * Gives turns in proportion to weight, evenly interleaved, in O(log n): earliest deadline first.
 * An item's weight is read at each of its turns, and by `update`.
 */
export class WeightedScheduler<T> {
  private heap: Entry<T>[] = [];
  private now = 0;

  constructor(
    private readonly weightOf: (item: T) => number,
    private readonly random: Random,
  ) {}

  /** Items that stay keep their progress, so that frequent updates favour nobody. */
  update(items: readonly T[]): void {
    const left = new Map(
      this.heap.map(({ item, due, period }) => [item, (due - this.now) / period]),
    );
    this.now = 0;
    this.heap = items.map(item => {
      const period = this.periodOf(item);
      return { item, period, due: (left.get(item) ?? this.random()) * period };
    });
    // A sorted array is a heap.
    this.heap.sort((a, b) => a.due - b.due);
  }

  next(): T | undefined {
    if (this.now > MAX_TIME) this.update(this.heap.map(({ item }) => item));
    const { heap } = this;
    const first = heap[0];
    if (!first) return undefined;
    this.now = first.due;
    first.period = this.periodOf(first.item);
    first.due += first.period;
    let at = 0;
    for (;;) {
      let child = 2 * at + 1;
      if ((heap[child + 1]?.due ?? Infinity) < (heap[child]?.due ?? Infinity)) child++;
      const earlier = heap[child];
      if (!earlier || earlier.due > first.due) break;
      heap[at] = earlier;
      at = child;
    }
    heap[at] = first;
    return first.item;
  }

  private periodOf(item: T): number {
    return 1 / Math.max(this.weightOf(item), MIN_WEIGHT);
  }
}

export interface SlowStartSettings {
  readonly windowMs: number;
  readonly aggression: Tunable;
  /** The least that a weight is multiplied by, from 0 to 1. */
  readonly minimum: number;
}

/** Reads a `slow_start_config` field. Without a window there is no slow start. */
export function parseSlowStart(
  message: envoy.config.cluster.v3.Cluster.SlowStartConfig | null | undefined,
  check: Validation,
): SlowStartSettings | undefined {
  if (!message) return undefined;
  return check.within('slow_start_config', () => {
    const windowMs = check.duration('slow_start_window', message.slowStartWindow);
    const aggression = message.aggression?.defaultValue ?? 1;
    if (!(aggression > 0 && aggression < Infinity)) {
      check.reject('aggression.default_value', `is ${aggression}, but must be finite and above 0`);
    }
    const percent = message.minWeightPercent?.value ?? 10;
    const minimum = check.percent('min_weight_percent.value', percent);
    if (!windowMs) return undefined;
    return { windowMs, aggression: tunableOf(message.aggression, aggression), minimum };
  });
}

/** Tracks how far each host is through its window. A policy passes on its own two events. */
export class SlowStart {
  /** When the last window ends. */
  endsAt = -Infinity;
  private readonly startedAt = new WeakMap<Host, number>();

  constructor(
    private readonly settings: SlowStartSettings,
    private readonly env: Environment,
  ) {}

  /** A host that arrives connected has been serving under another policy or locality. */
  setHosts(hosts: readonly Host[]): void {
    for (const host of hosts) {
      if (host.state === 'ready' && !this.startedAt.has(host)) this.startedAt.set(host, -Infinity);
    }
  }

  /** A host that was down has probably restarted; one that only renewed its connection has not. */
  hostChanged(host: Host, previous: ConnectionState): void {
    if (host.state !== 'ready' || (this.startedAt.has(host) && previous !== 'failed')) return;
    const now = this.env.clock.now();
    this.startedAt.set(host, now);
    this.endsAt = now + this.settings.windowMs;
  }

  /** What to multiply a host's weight by: Envoy's curve. */
  factor(host: Host): number {
    const { windowMs, aggression, minimum } = this.settings;
    const progress = (this.env.clock.now() - (this.startedAt.get(host) ?? -Infinity)) / windowMs;
    if (progress >= 1) return 1;
    const power = 1 / valueOf(aggression, this.env.runtime, Number.MIN_VALUE);
    return Math.max(minimum, progress ** power);
  }
}

/** A number in a policy's settings that a runtime key may override. */
export type Tunable = number | { readonly key: string; readonly fallback: number };
type RuntimeDouble = envoy.config.core.v3.RuntimeDouble;

export function tunableOf(message: RuntimeDouble | null | undefined, fallback: number): Tunable {
  return message?.runtimeKey ? { key: message.runtimeKey, fallback } : fallback;
}

/** A key's value is ignored unless it is a number from `least` up. */
function valueOf(tunable: Tunable, runtime: Runtime | undefined, least: number): number {
  if (typeof tunable === 'number') return tunable;
  const value = runtime?.snapshot.get(tunable.key);
  const number = typeof value === 'string' && value.trim() ? Number(value) : value;
  return typeof number === 'number' && number >= least && number < Infinity
    ? number
    : tunable.fallback;
}

const BITS = 31n;

/**
 * For policies that pool a priority's localities: a host's share of its locality times that
 * locality's share of the priority. It is rounded in fixed point as every gRPC client rounds it
 * (gRFC A113), and unhealthy endpoints count towards the totals.
 */
export function combineWeights<H extends WeighedHost>(
  hosts: readonly H[],
  localities: readonly Locality[],
): Weighed<H>[] {
  const total = totalWeight(localities);
  const totals = new Map<Locality, number>();
  return hosts.map(host => {
    const { weight, locality } = host;
    if (total === 0) return { host, weight };
    const peers = totals.get(locality) ?? totalWeight(locality.endpoints);
    totals.set(locality, peers);
    const product = shareOf(weight, peers) * shareOf(locality.weight, total);
    return { host, weight: Number(product >> BITS) || 1 };
  });
}

function shareOf(part: number, whole: number): bigint {
  return (BigInt(part) << BITS) / BigInt(whole);
}
