import type { Rules } from '../resources/profile';
import type { NodeIdentity } from '../rpc/server-config';
import { VERSION } from '../util/version';
import { type Node, toStruct } from '../wire/requests';

const FEATURES = [
  'xds.config.supports-resource-ttl',
  // Envoy's list of client features and its protocol page spell this one differently.
  'xds.config.resource-in-sotw',
  'xds.config.supports-resource-in-sotw',
  'xds.endpoint.supports_lb_endpoint_collection',
];
const NO_OVERPROVISIONING = 'envoy.lb.does_not_support_overprovisioning';

/** The `node` that opens every stream. */
export function toWireNode(identity: NodeIdentity, rules: Rules): Node {
  return {
    ...identity,
    metadata: identity.metadata && toStruct(identity.metadata),
    userAgentName: 'xds-mesh',
    userAgentVersion: VERSION,
    clientFeatures: rules.spillsByHealth ? FEATURES : [NO_OVERPROVISIONING, ...FEATURES],
  };
}
