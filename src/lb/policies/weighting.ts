import type { Host } from '../host';
import type { PickRequest, Policy, PolicyContext } from '../policy';
import { WeightedScheduler } from './scheduler';
import { SlowStart, type SlowStartSettings } from './slow-start';
import { type Tunable, valueOf } from './tunable';

export interface Weighting {
  readonly endpointWeights: boolean;
  readonly slowStart: SlowStartSettings | undefined;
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
