// A route's `dynamic_metadata`, by which Istio's gateways route on the claims of a token.
import type { RouteCondition } from '../resources/model/routes';
import type { Validation } from '../resources/validation';
import { quote } from '../util/text';
import { envoy } from '../wire/generated/rbac';
import { matchesJson, metadataValue, validateMetadataMatcher } from './metadata';

const JWT_AUTHN = 'envoy.filters.http.jwt_authn';
const NO_METADATA = new Map<string, unknown>();

/** A request has no claims when it is first routed, and is routed again once its token is verified. */
export function validateClaimCondition(bytes: Uint8Array, check: Validation): RouteCondition {
  const message = check.decode(envoy.type.matcher.v3.MetadataMatcher, bytes);
  const matcher = validateMetadataMatcher(message, check);
  // Any other might come from a filter that we lack, and the request would then miss its route.
  if (matcher.filter !== JWT_AUTHN) {
    check.refuse('filter', `is ${quote(matcher.filter)}, and only ${JWT_AUTHN} is supported`);
  }
  const claim = quote(matcher.path.join('.'));
  return {
    description: `a verified token's ${claim} ${matcher.invert ? 'does not match' : 'matches'}`,
    matches: ({ dynamicMetadata = NO_METADATA }) =>
      matchesJson(matcher.value, metadataValue(matcher, dynamicMetadata)) !== matcher.invert,
  };
}
