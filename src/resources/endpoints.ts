import * as wire from '../wire/config';
import { validateAddress } from './address';
import type { Endpoint, Endpoints, Health, Locality } from './model/clusters';
import { MAX_TOTAL_WEIGHT } from './route-action';
import type { Validation } from './validation';

export function validateEndpoints(
  message: wire.ClusterLoadAssignment,
  check: Validation,
): Endpoints {
  return {
    name: message.clusterName,
    priorities: validatePriorities(message.endpoints, check),
    drops: check.each('policy.drop_overloads', message.policy?.dropOverloads ?? [], drop => ({
      category: drop.category,
      fraction: check.fraction('drop_percentage', drop.dropPercentage),
    })),
  };
}

export function localityKey({ region, zone, subZone }: Locality): string {
  return region || zone || subZone ? JSON.stringify([region, zone, subZone]) : '';
}

function validatePriorities(
  messages: readonly wire.LocalityLbEndpoints[],
  check: Validation,
): Locality[][] {
  const isGrpc = check.context.profile === 'grpc';
  const anyWeighted = messages.some(({ loadBalancingWeight }) => loadBalancingWeight?.value);
  const byPriority = new Map<number, Locality[]>();
  const seenLocalities = new Set<string>();
  const seenAddresses = new Set<string>();

  check.each('endpoints', messages, message => {
    const weight = message.loadBalancingWeight?.value ?? 0;
    // gRPC sends nothing to an unweighted locality (gRFC A27). With no weights at all that would
    // leave nothing to call, so then every locality is used.
    if (isGrpc && anyWeighted && weight === 0) return check.skip('');
    const { region = '', zone = '', subZone = '' } = message.locality ?? {};
    const endpoints = validateLbEndpoints(message.lbEndpoints, seenAddresses, check);
    const locality = { region, zone, subZone, weight, endpoints };

    const key = `${message.priority} ${localityKey(locality)}`;
    if (isGrpc && anyWeighted && seenLocalities.has(key)) {
      check.reject('locality', `appears twice at priority ${message.priority}`);
    }
    seenLocalities.add(key);
    const peers = byPriority.get(message.priority);
    if (peers) peers.push(locality);
    else byPriority.set(message.priority, [locality]);
  });

  return [...byPriority]
    .sort(([a], [b]) => a - b)
    .map(([priority, localities], expected) => {
      if (isGrpc && priority !== expected) {
        check.reject('endpoints', `has priority ${priority} but no priority ${expected}`);
      }
      if (totalWeight(localities) > MAX_TOTAL_WEIGHT) {
        const problem = `has a total load_balancing_weight above ${MAX_TOTAL_WEIGHT}`;
        check.reject('endpoints', `${problem} at priority ${priority}`);
      }
      return localities;
    });
}

function validateLbEndpoints(
  messages: readonly wire.LbEndpoint[],
  seenAddresses: Set<string>,
  check: Validation,
): Endpoint[] {
  const endpoints: Endpoint[] = [];
  check.each('lb_endpoints', messages, message => {
    const endpoint = validateEndpoint(message, check);
    if (!seenAddresses.has(endpoint.address)) endpoints.push(endpoint);
    else if (check.context.profile === 'envoy') check.skip('');
    else check.reject('', `repeats the address ${endpoint.address}`);
    seenAddresses.add(endpoint.address);
  });
  if (totalWeight(endpoints) > MAX_TOTAL_WEIGHT) {
    check.reject('lb_endpoints', `has weights that add up to more than ${MAX_TOTAL_WEIGHT}`);
  }
  // A pushed-to array has room to spare, which would be kept for as long as the resource.
  return endpoints.slice();
}

function validateEndpoint(message: wire.LbEndpoint, check: Validation): Endpoint {
  const weight = message.loadBalancingWeight?.value ?? 1;
  if (weight === 0) check.reject('load_balancing_weight', 'must be at least 1');
  return {
    address: check.within('endpoint.address', () =>
      validateAddress(message.endpoint?.address, check),
    ),
    weight,
    // A status newer than our schema is not one of the two that mean "use it".
    health: (wire.core.HealthStatus[message.healthStatus] as Health | undefined) ?? 'UNHEALTHY',
  };
}

function totalWeight(items: readonly { weight: number }[]): number {
  return items.reduce((sum, { weight }) => sum + weight, 0);
}
