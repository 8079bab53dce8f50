import { PRIVATE } from '../../lb/policies';
import type { PolicyConfig } from '../../resources/model/clusters';
import { PeakEwma } from './peak-ewma';
import type { BalancerSettings } from './settings';

export type { BalancerSettings, FailureAccrual } from './settings';

/** With a slash, which the name of no policy of the user's has. */
const NAME = 'linkerd/peak_ewma';

PRIVATE.set(NAME, {
  create: (settings, context) => new PeakEwma(settings as BalancerSettings, context),
});

/** A cluster's `policy`. What is left out has Linkerd's default. */
export function peakEwmaPolicy(given: Partial<BalancerSettings> = {}): PolicyConfig {
  const settings: BalancerSettings = {
    ...given,
    defaultRttMs: given.defaultRttMs ?? 30,
    decayMs: given.decayMs ?? 10_000,
  };
  return { name: NAME, byLocality: false, settings };
}
