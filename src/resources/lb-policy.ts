import * as wire from '../wire/config';
import type { PolicyConfig } from './model/clusters';
import type { Validation } from './validation';

/** What the validators need to know of policies, which parse their own configuration. */
export interface PolicyTable {
  /** The first policy of the list that we support (gRFC A52). */
  fromList(list: wire.LoadBalancingPolicy, check: Validation): PolicyConfig;
  /** From the older `lb_policy` and its `*_lb_config`, if `name` is one that we support. */
  fromFields(name: string, cluster: wire.Cluster, check: Validation): PolicyConfig | undefined;
}

const { LbPolicy } = wire.cluster.Cluster;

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
    check.reject('lb_policy', `is ${name}, which is not supported`)
  );
}

/** With the older fields, gRPC always weighs localities (gRFC A27); Envoy does when asked. */
export function weighsLocalities({ commonLbConfig }: wire.Cluster, check: Validation): boolean {
  return check.context.profile === 'grpc' || Boolean(commonLbConfig?.localityWeightedLbConfig);
}
