import type { PolicyTable } from '../../resources/cluster/lb-policy';
import type { PolicyConfig } from '../../resources/model/clusters';
import type { Policy, PolicyContext, PolicyType } from '../policy';
import { roundRobin } from './round-robin';

/**
 * By the name of its package in `envoy.extensions.load_balancing_policies`: each policy's message,
 * and how to load it.
 */
export const BUILT_IN = new Map<string, readonly [message: string, load: () => PolicyType]>([
  ['round_robin', ['RoundRobin', () => roundRobin]],
  [
    'client_side_weighted_round_robin',
    [
      'ClientSideWeightedRoundRobin',
      () =>
        (require('./weighted-round-robin') as typeof import('./weighted-round-robin'))
          .weightedRoundRobin,
    ],
  ],
  [
    'least_request',
    [
      'LeastRequest',
      () => (require('./least-request') as typeof import('./least-request')).leastRequest,
    ],
  ],
  ['maglev', ['Maglev', () => (require('./maglev') as typeof import('./maglev')).maglev]],
  [
    'pick_first',
    ['PickFirst', () => (require('./pick-first') as typeof import('./pick-first')).pickFirst],
  ],
  ['random', ['Random', () => (require('./random') as typeof import('./random')).random]],
  [
    'random_subsetting',
    [
      'RandomSubsetting',
      () =>
        (require('./random-subsetting') as typeof import('./random-subsetting')).randomSubsetting,
    ],
  ],
  [
    'ring_hash',
    ['RingHash', () => (require('./ring-hash') as typeof import('./ring-hash')).ringHash],
  ],
]);

/** Policies that no xDS resource can name. The entry point that uses one adds it. */
export const PRIVATE = new Map<string, Pick<PolicyType, 'create'>>();

export const policies: PolicyTable = {
  fromList: (list, check) => (require('./list') as typeof import('./list')).parseList(list, check),
  fromFields(name, cluster, check) {
    const type = BUILT_IN.get(name)?.[1]();
    return type?.parseFields && configOf(name, type, type.parseFields(cluster, check));
  },
};

export function configOf(name: string, type: PolicyType, settings: unknown): PolicyConfig {
  const { byLocality = false, zoneAware } = type.localities?.(settings) ?? {};
  return zoneAware ? { name, byLocality, zoneAware, settings } : { name, byLocality, settings };
}

export function createPolicy({ name, settings }: PolicyConfig, context: PolicyContext): Policy {
  const type = BUILT_IN.get(name)?.[1]() ?? PRIVATE.get(name);
  if (type) return type.create(settings, context);
  return (require('./custom') as typeof import('./custom')).createCustom(name, settings, context);
}
