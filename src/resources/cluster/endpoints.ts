// Validates endpoints and their localities, and has the helpers that read the result.
import { trimmed } from '../../util/collections';
import { lazy } from '../../util/descriptors';
import * as wire from '../../wire/config';
import { validateAddress } from '../address';
import type { Endpoint, Endpoints, Health, Labels, LedsConfig, Locality } from '../model/clusters';
import { MAX_TOTAL_WEIGHT } from '../route/route-action';
import { validateConfigSource } from '../transports';
import { NONE, type Validation } from '../validation';
import { labelsIn } from './socket-match';

const OVERPROVISIONING_PERCENT = 140;

const checks = lazy(() => require('./health-checks') as typeof import('./health-checks'));

type ReadEndpoint = (message: wire.LbEndpoint) => Endpoint;

export function validateEndpoints(
  message: wire.ClusterLoadAssignment,
  check: Validation,
  /** Whether addresses may be names for DNS to resolve. */
  hostNames = false,
  read: ReadEndpoint = endpoint => validateEndpoint(endpoint, hostNames, check),
): Endpoints {
  const { policy } = message;
  const staleAfterMs = check.duration('policy.endpoint_stale_after', policy?.endpointStaleAfter);
  const weighs = policy?.weightedPriorityHealth;
  const weighsHealth = spillsByHealth('policy.weighted_priority_health', weighs, check) && weighs;
  return {
    name: message.clusterName,
    priorities: validatePriorities(message.endpoints, read, check),
    drops: check.each('policy.drop_overloads', policy?.dropOverloads ?? [], drop => ({
      category: drop.category,
      fraction: check.fraction('drop_percentage', drop.dropPercentage),
    })),
    overprovisioning: validateOverprovisioning(policy?.overprovisioningFactor, check),
    ...(weighsHealth ? { weighsHealth } : undefined),
    ...(staleAfterMs ? { staleAfterMs } : undefined),
  };
}

export function noEndpoints(name: string): Endpoints {
  return { name, priorities: [], drops: [], overprovisioning: 1 };
}

export function soleEndpoint(name: string, address: string): Endpoints {
  const endpoint: Endpoint = {
    address,
    additionalAddresses: NONE,
    hostname: '',
    hashKey: '',
    weight: 1,
    health: 'UNKNOWN',
  };
  const locality = { region: '', zone: '', subZone: '', weight: 1, endpoints: [endpoint] };
  return { ...noEndpoints(name), priorities: [[locality]] };
}

function validateOverprovisioning(
  percent: { readonly value: number } | null | undefined,
  check: Validation,
): number {
  const field = 'policy.overprovisioning_factor';
  if (!spillsByHealth(field, percent, check)) return 1;
  if (percent?.value === 0) check.reject(field, 'must be above zero');
  return (percent?.value ?? OVERPROVISIONING_PERCENT) / 100;
}

/** Asks the rule of that name. Where it is off, a `setting` that needs it is noted as skipped. */
export function spillsByHealth(field: string, setting: unknown, check: Validation): boolean {
  if (setting && !check.rules.spillsByHealth) check.skip(field);
  return check.rules.spillsByHealth;
}

export function localityKey(locality: Pick<Locality, 'region' | 'zone' | 'subZone'>): string {
  const { region, zone, subZone } = locality;
  return region || zone || subZone ? JSON.stringify([region, zone, subZone]) : '';
}

function validatePriorities(
  messages: readonly wire.LocalityLbEndpoints[],
  read: ReadEndpoint,
  check: Validation,
): Locality[][] {
  const { strictAssignments } = check.rules;
  const anyWeighted = messages.some(({ loadBalancingWeight }) => loadBalancingWeight?.value);
  const byPriority = new Map<number, Locality[]>();
  const seenLocalities = new Set<string>();
  const seenAddresses = new Set<string>();

  check.each('endpoints', messages, message => {
    const { priority } = message;
    const weight = message.loadBalancingWeight?.value ?? 0;
    // gRPC sends nothing to an unweighted locality (gRFC A27). With no weights at all that would
    // leave nothing to call, so then every locality is used.
    if (strictAssignments && anyWeighted && weight === 0) return check.skip('');
    const { region = '', zone = '', subZone = '' } = message.locality ?? {};
    const leds = validateLeds(message, check);
    const listed = leds ? [] : message.lbEndpoints;
    const endpoints = validateLbEndpoints(listed, read, seenAddresses, check);
    const plain = { region, zone, subZone, weight, endpoints };
    const locality = labelled<Locality>(leds ? { ...plain, leds } : plain, message.metadata, check);

    const key = `${priority} ${localityKey(locality)}`;
    if (strictAssignments && anyWeighted && seenLocalities.has(key)) {
      check.reject('locality', `appears twice at priority ${priority}`);
    }
    seenLocalities.add(key);
    if (!byPriority.get(priority)?.push(locality)) byPriority.set(priority, [locality]);
  });

  return [...byPriority]
    .sort(([a], [b]) => a - b)
    .map(([priority, localities], expected) => {
      if (strictAssignments && priority !== expected) {
        check.reject('endpoints', `has priority ${priority} but no priority ${expected}`);
      }
      if (totalWeight(localities) > MAX_TOTAL_WEIGHT) {
        const problem = `has a total load_balancing_weight above ${MAX_TOTAL_WEIGHT}`;
        check.reject('endpoints', `${problem} at priority ${priority}`);
      }
      return localities;
    });
}

function validateLeds(
  message: wire.LocalityLbEndpoints,
  check: Validation,
): LedsConfig | undefined {
  const config = message.ledsClusterLocalityConfig;
  if (!config) return undefined;
  if (message.lbEndpoints.length > 0) check.skip('lb_endpoints');
  return check.within('leds_cluster_locality_config', () => ({
    name: check.name('leds_collection_name', config.ledsCollectionName),
    source: validateConfigSource('leds_config', config.ledsConfig, check),
  }));
}

function validateLbEndpoints(
  messages: readonly wire.LbEndpoint[],
  read: ReadEndpoint,
  seenAddresses: Set<string>,
  check: Validation,
): Endpoint[] {
  const endpoints: Endpoint[] = [];
  check.each('lb_endpoints', messages, message => {
    const endpoint = read(message);
    let repeated: string | undefined;
    for (const address of addressesOf(endpoint)) {
      if (seenAddresses.size === seenAddresses.add(address).size) repeated = address;
    }
    if (!repeated) endpoints.push(endpoint);
    else if (!check.rules.strictAssignments) check.skip('');
    else check.reject('', `repeats the address ${repeated}`);
  });
  if (totalWeight(endpoints) > MAX_TOTAL_WEIGHT) {
    check.reject('lb_endpoints', `has weights that add up to more than ${MAX_TOTAL_WEIGHT}`);
  }
  return trimmed(endpoints);
}

export function validateEndpoint(
  message: wire.LbEndpoint,
  hostNames: boolean,
  check: Validation,
): Endpoint {
  const weight = message.loadBalancingWeight?.value ?? 1;
  if (weight === 0) check.reject('load_balancing_weight', 'must be at least 1');
  const { address, additionalAddresses = NONE, hostname = '' } = message.endpoint ?? {};
  // The name may become an `:authority` header, so anything that could not be one is left out.
  const isAuthority = !hostname || /^[\w.~:[\]%-]*$/.test(hostname);
  if (!isAuthority) check.skip('endpoint.hostname');
  const workload = message.metadata?.filterMetadata.istio?.fields.workload?.stringValue;
  const endpoint: Endpoint = {
    address: check.within('endpoint.address', () => validateAddress(address, hostNames, check)),
    additionalAddresses: check.each('endpoint.additional_addresses', additionalAddresses, other =>
      check.within('address', () => validateAddress(other.address, false, check)),
    ),
    hostname: isAuthority ? hostname : '',
    hashKey: message.metadata?.filterMetadata['envoy.lb']?.fields.hash_key?.stringValue ?? '',
    weight,
    health: healthOf(message.healthStatus),
    ...(workload && { workload }),
  };
  return labelled(withChecks(endpoint, message.endpoint, check), message.metadata, check);
}

function withChecks(
  endpoint: Endpoint,
  message: wire.LbEndpoint['endpoint'],
  check: Validation,
): Endpoint {
  if (!message?.deferred.length) return endpoint;
  const healthChecks = check.within('endpoint', () =>
    checks().validateEndpointChecks(message, check),
  );
  return healthChecks ? { ...endpoint, healthChecks } : endpoint;
}

/** Adds what a cluster's `transport_socket_matches` select by, if there is any. */
function labelled<T>(value: T, metadata: wire.LbEndpoint['metadata'], check: Validation): T {
  const socketLabels = labelsIn(metadata, check);
  return socketLabels ? { ...value, socketLabels } : value;
}

/**
 * Labels choose an endpoint's TLS. So an update may be asking for more if it relabels an endpoint
 * that is in use, or has labels that none had before. The update need not be one that we can use.
 */
export function changesLabels(
  message: wire.ClusterLoadAssignment,
  previous: Endpoints,
  check: Validation,
): boolean {
  const textOf = (labels: Labels | undefined): string => JSON.stringify(labels ?? {});
  const known = new Set([textOf({})]);
  const byAddress = new Map<string | undefined, string>();
  for (const locality of previous.priorities.flat()) {
    const shared = textOf(locality.socketLabels);
    known.add(shared);
    for (const { address, socketLabels } of locality.endpoints) {
      const own = textOf(socketLabels);
      known.add(own);
      byAddress.set(address, own + shared);
    }
  }
  return message.endpoints.some(locality => {
    const shared = textOf(labelsIn(locality.metadata, check));
    const isRelabelled = ({ endpoint, metadata }: wire.LbEndpoint): boolean => {
      const own = textOf(labelsIn(metadata, check));
      const address = check.containAll(() => validateAddress(endpoint?.address, true, check));
      const before = byAddress.get(address.value);
      return before === undefined ? !known.has(own) : before !== own + shared;
    };
    return !known.has(shared) || locality.lbEndpoints.some(isRelabelled);
  });
}

/** A status newer than our schema is not one of those that mean "use it". */
export function healthOf(status: number): Health {
  return (wire.core.HealthStatus[status] as Health | undefined) ?? 'UNHEALTHY';
}

/** Whether its health lets it take new requests. */
export function isUsable({ health }: Endpoint): boolean {
  return health === 'HEALTHY' || health === 'UNKNOWN';
}

export function addressesOf({ address, additionalAddresses }: Endpoint): string[] {
  return additionalAddresses.length > 0 ? [address, ...additionalAddresses] : [address];
}

export function mapEndpoints(
  endpoints: Endpoints,
  change: (endpoint: Endpoint) => Endpoint,
): Endpoints {
  const priorities = endpoints.priorities.map(localities =>
    localities.map(locality => ({ ...locality, endpoints: locality.endpoints.map(change) })),
  );
  return { ...endpoints, priorities };
}

export function totalWeight(items: readonly { weight: number }[]): number {
  return items.reduce((sum, { weight }) => sum + weight, 0);
}
