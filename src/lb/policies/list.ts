// Reads a `load_balancing_policy` list, and has the table of policies that one may name.
import type { PolicyConfig } from '../../resources/model/clusters';
import { TYPED_STRUCTS } from '../../resources/type-url';
import type { Validation } from '../../resources/validation';
import { listSome, quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/policies';
import { typeNameOf } from '../../wire/scalars';
import type { PolicyType } from '../policy';
import { BUILT_IN, type BuiltInName, configOf } from '.';
import { parseCustom } from './custom';
import { leastRequest, random } from './least-request';
import { maglev } from './maglev';
import { pickFirst } from './pick-first';
import { randomSubsetting } from './random-subsetting';
import { ringHash } from './ring-hash';
import { roundRobin } from './round-robin';
import { weightedRoundRobin } from './weighted-round-robin';

export { createCustom } from './custom';

const { WrrLocality } = envoy.extensions.load_balancing_policies.wrr_locality.v3;
const PACKAGE = 'envoy.extensions.load_balancing_policies';
const MAX_DEPTH = 16;

export const TYPES: Readonly<Record<BuiltInName, PolicyType>> = {
  round_robin: roundRobin,
  client_side_weighted_round_robin: weightedRoundRobin,
  least_request: leastRequest,
  maglev,
  pick_first: pickFirst,
  random,
  random_subsetting: randomSubsetting,
  ring_hash: ringHash,
};

/** How many lists deep each validation is. */
const depths = new WeakMap<Validation, number>();

/** The outermost list reports this, since the innermost's path would fill the NACK by itself. */
class TooDeep extends Error {}

/** Takes the first policy that we support. If that one is invalid, so is the list (gRFC A52). */
export function parseList(
  list: wire.LoadBalancingPolicy | null | undefined,
  check: Validation,
): PolicyConfig {
  if (!list) check.reject('', 'is required');
  const depth = depths.get(check) ?? 0;
  if (depth >= MAX_DEPTH) throw new TooDeep();
  depths.set(check, depth + 1);
  try {
    const passedOver: string[] = [];
    for (const [index, { typedExtensionConfig }] of list.policies.entries()) {
      const any = typedExtensionConfig?.typedConfig;
      const field = `policies[${index}].typed_extension_config.typed_config`;
      const result = any ? check.within(field, () => parseEntry(any, check)) : '';
      if (typeof result !== 'string') return result;
      passedOver.push(result);
    }
    if (passedOver.length === 0) check.reject('policies', 'is empty');
    const names = listSome(passedOver, name => quote(name));
    return check.refuse('policies', `has no policy that is built in or registered: ${names}`);
  } catch (error) {
    if (depth > 0 || !(error instanceof TooDeep)) throw error;
    return check.reject('', `is nested over the limit of ${MAX_DEPTH} policies`);
  } finally {
    depths.set(check, depth);
  }
}

/** Gives the policy, or its name if we do not support it. */
function parseEntry(any: wire.Any, check: Validation): PolicyConfig | string {
  const typeName = typeNameOf(any.type_url);
  if (typeName === `${PACKAGE}.wrr_locality.v3.WrrLocality`) {
    const { endpointPickingPolicy } = check.decode(WrrLocality, any.value);
    const child = check.within('endpoint_picking_policy', () =>
      parseList(endpointPickingPolicy, check),
    );
    return { ...child, byLocality: true, zoneAware: undefined };
  }
  if (TYPED_STRUCTS.includes(typeName)) return parseCustom(any.value, check);
  for (const [name, message] of BUILT_IN) {
    if (typeName !== `${PACKAGE}.${name}.v3.${message}`) continue;
    const type = TYPES[name as BuiltInName];
    return configOf(name, type, type.parse(any.value, check));
  }
  return typeName;
}
