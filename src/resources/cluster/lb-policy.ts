import * as wire from '../../wire/config';
import type { envoy } from '../../wire/generated/policies';
import { toNumber } from '../../wire/scalars';
import type { Cluster, PolicyConfig, ZoneAwareness } from '../model/clusters';
import { validateHashPolicies, validateHttpHashPolicies } from '../route/hash-policy';
import type { Validation } from '../validation';
import { spillsByHealth } from './endpoints';

/** What the validators need to know of policies, which parse their own configuration. */
export interface PolicyTable {
  /** Takes the first policy of the list that we support (gRFC A52). */
  fromList(list: wire.LoadBalancingPolicy | null | undefined, check: Validation): PolicyConfig;
  /** Reads the older `lb_policy` and its `*_lb_config`, if `name` is one that we support. */
  fromFields(name: string, cluster: wire.Cluster, check: Validation): PolicyConfig | undefined;
}

/** How a policy that picks among endpoints has their locality chosen. */
export type LocalityChoice = Pick<PolicyConfig, 'byLocality' | 'zoneAware'>;

/** What a policy's `locality_lb_config` and a cluster's `common_lb_config` have in common. */
interface LocalityMessage {
  readonly localityWeightedLbConfig?: object | null;
  readonly zoneAwareLbConfig?: Partial<envoy.extensions.load_balancing_policies.common.v3.LocalityLbConfig.ZoneAwareLbConfig> | null;
}

const { LbPolicy } = wire.cluster.Cluster;
const MIN_CLUSTER_SIZE = 6;
const POOLED: LocalityChoice = { byLocality: false };
/** Envoy goes by zone unless it is told otherwise, though only if its bootstrap has a local cluster. */
const DEFAULT_ZONES: LocalityChoice = {
  byLocality: false,
  zoneAware: {
    share: 1,
    minClusterSize: MIN_CLUSTER_SIZE,
    forcedFrom: undefined,
    byWeight: false,
    failsOnPanic: false,
  },
};

export function validatePolicy(message: wire.Cluster, check: Validation): PolicyConfig {
  const { lbPolicy, loadBalancingPolicy: list } = message;
  const { policies } = check.context;
  if (list) return check.within('load_balancing_policy', () => policies.fromList(list, check));
  if (lbPolicy === LbPolicy.LOAD_BALANCING_POLICY_CONFIG) {
    check.reject('load_balancing_policy', 'is required by lb_policy LOAD_BALANCING_POLICY_CONFIG');
  }
  const name = LbPolicy[lbPolicy] ?? String(lbPolicy);
  return (
    policies.fromFields(name.toLowerCase(), message, check) ??
    check.refuse('lb_policy', `is ${name}, which is not supported`)
  );
}

/** With the older fields, gRPC always weighs localities (gRFC A27); Envoy does when asked. */
export function weighsLocalities({ commonLbConfig }: wire.Cluster, check: Validation): boolean {
  return check.rules.alwaysWeighsLocalities || Boolean(commonLbConfig?.localityWeightedLbConfig);
}

/** Reads the choice for a policy that `lb_policy` names. */
export function localityChoiceOf(cluster: wire.Cluster, check: Validation): LocalityChoice {
  const choice = validateLocalityChoice('common_lb_config', cluster.commonLbConfig, check);
  return { ...choice, byLocality: weighsLocalities(cluster, check) };
}

export function validateLocalityChoice(
  field: string,
  message: LocalityMessage | null | undefined,
  check: Validation,
): LocalityChoice {
  if (message?.localityWeightedLbConfig) return { byLocality: true };
  const zones = message?.zoneAwareLbConfig;
  const path = `${field}.zone_aware_lb_config`;
  if (!spillsByHealth(path, zones, check)) return POOLED;
  if (!zones) return DEFAULT_ZONES;
  const { forceLocalZone: forced } = zones;
  const zoneAware: ZoneAwareness = {
    share: check.percent(`${path}.routing_enabled`, zones.routingEnabled?.value ?? 100),
    minClusterSize: toNumber(zones.minClusterSize?.value ?? MIN_CLUSTER_SIZE),
    forcedFrom:
      forced || zones.forceLocalityDirectRouting ? (forced?.minSize?.value ?? 1) : undefined,
    byWeight: Boolean(zones.localityBasis),
    failsOnPanic: zones.failTrafficOnPanic ?? false,
  };
  return { byLocality: false, zoneAware };
}

/** Reads a cluster's or a policy's `hash_policy`, which gRPC calls and HTTP requests both use. */
export function validateOwnHashPolicies(
  messages: readonly wire.HashPolicy[],
  check: Validation,
): Cluster['hashPolicies'] {
  if (messages.length === 0) return undefined;
  return validateHttpHashPolicies(messages, check) ?? validateHashPolicies(messages, check);
}
