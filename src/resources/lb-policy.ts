import * as wire from '../wire/config';
import type { PolicyConfig } from './model/clusters';
import type { Validation } from './validation';

const { LbPolicy } = wire.cluster.Cluster;
const BY_LOCALITY: PolicyConfig = { name: 'round_robin', byLocality: true, settings: undefined };
const POOLED: PolicyConfig = { ...BY_LOCALITY, byLocality: false };

export function validatePolicy(message: wire.Cluster, check: Validation): PolicyConfig {
  const { lbPolicy, commonLbConfig } = message;
  if (lbPolicy !== LbPolicy.ROUND_ROBIN) {
    check.reject('lb_policy', `is ${LbPolicy[lbPolicy] ?? lbPolicy}, which is not supported`);
  }
  // gRPC always weighs localities (gRFC A27); Envoy does when asked.
  const weighs = check.context.profile === 'grpc' || commonLbConfig?.localityWeightedLbConfig;
  return weighs ? BY_LOCALITY : POOLED;
}
