import type { PolicyConfig } from '../../resources/model/clusters';
import type { BalancerSettings } from './settings';

export type { BalancerSettings, FailureAccrual, Penalty, SuccessRate } from './settings';

/** A cluster's `policy`. What is left out has Linkerd's default. */
export function peakEwmaPolicy(given: Partial<BalancerSettings> = {}): PolicyConfig {
  const settings: BalancerSettings = {
    ...given,
    defaultRttMs: given.defaultRttMs ?? 30,
    decayMs: given.decayMs ?? 10_000,
  };
  return { name: 'random', byLocality: false, settings };
}
