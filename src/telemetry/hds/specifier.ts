// A HealthCheckSpecifier: what to probe, and how often to report.
import { validateAddress } from '../../resources/address';
import { validateSourceAddresses } from '../../resources/cluster/cluster-http';
import {
  validateEndpointChecks,
  validateHealthChecks,
} from '../../resources/cluster/health-checks';
import type { ClusterSecurity, Endpoint, Locality } from '../../resources/model/clusters';
import type { ConnectionSettings } from '../../resources/model/connections';
import type { HealthCheck } from '../../resources/model/health-checks';
import { hostText } from '../../resources/route/reading';
import { validateSecurity } from '../../resources/tls/tls';
import type { Validation } from '../../resources/validation';
import { quote } from '../../util/text';
import * as config from '../../wire/config';
import { type ClusterHealthCheck, HealthCheckSpecifier } from '../../wire/hds';

export const MAX_SPECIFIER_BYTES = 4 * 1024 * 1024;
/** The most clusters, localities or probes. An endpoint has a probe for each of its checks. */
const MAX_ITEMS = 10_000;
const MAX_NAME_LENGTH = 1024;
const DEFAULT_INTERVAL_MS = 1000;
const MIN_INTERVAL_MS = 100;

export interface AssignedCluster {
  readonly name: string;
  readonly security: ClusterSecurity | undefined;
  readonly connection: ConnectionSettings | undefined;
  readonly checks: readonly HealthCheck[];
  readonly localities: readonly AssignedLocality[];
}

interface AssignedLocality extends Locality {
  readonly endpoints: readonly AssignedEndpoint[];
}

export interface AssignedEndpoint extends Endpoint {
  /** The address as the server spelt it, so that it knows the endpoint in a report. */
  readonly reportedAs: config.Address | null | undefined;
}

interface Specifier {
  readonly clusters: readonly AssignedCluster[];
  readonly intervalMs: number;
  /** Why each cluster that has a setting we lack is left out. */
  readonly unsupported: readonly string[];
}

export function validateSpecifier(bytes: Uint8Array, check: Validation): Specifier {
  const { clusterHealthChecks: messages, interval } = check.decode(HealthCheckSpecifier, bytes, {
    parts: /^cluster_health_checks\[\d+\]/,
  });
  const items = countItems(messages, check);
  const askedMs = check.duration('interval', interval) ?? 0;
  const names = new Set<string>();
  const results = check.each('cluster_health_checks', messages, message => {
    const name = message.clusterName || check.reject('cluster_name', 'is required');
    if (name.length > MAX_NAME_LENGTH) {
      check.reject('cluster_name', `is over the limit of ${MAX_NAME_LENGTH} characters`);
    }
    if (names.has(name)) check.reject('cluster_name', `repeats ${quote(name)}`);
    names.add(name);
    // Its last version is not kept, since that may probe in plaintext where this one asks for TLS.
    return check.contain(() => {
      check.rethrow(check.refused);
      return validateCluster(message, check);
    });
  });
  // A report costs about as much as its specifier is large, so a large one is sent less often.
  const floorMs = Math.max(MIN_INTERVAL_MS, items / 10, bytes.length / 1024);
  return {
    clusters: results.flatMap(({ value }) => value ?? []),
    intervalMs: Math.max(askedMs || DEFAULT_INTERVAL_MS, floorMs),
    unsupported: results.flatMap(({ problem }) => problem ?? []),
  };
}

/** The largest of the counts that are limited. */
function countItems(clusters: readonly ClusterHealthCheck[], check: Validation): number {
  const counts = { clusters: clusters.length, localities: 0, probes: 0 };
  for (const { healthChecks, localityEndpoints } of clusters) {
    counts.localities += localityEndpoints.length;
    for (const { endpoints } of localityEndpoints) {
      counts.probes += endpoints.length * Math.max(healthChecks.length, 1);
    }
  }
  for (const [kind, count] of Object.entries(counts)) {
    if (count > MAX_ITEMS) check.reject('', `has ${count} ${kind}, over the limit of ${MAX_ITEMS}`);
  }
  return Math.max(...Object.values(counts));
}

function validateCluster(message: ClusterHealthCheck, check: Validation): AssignedCluster {
  const { clusterName: name, transportSocketMatches, upstreamBindConfig: bind } = message;
  const blank = check.decode(config.cluster.Cluster, new Uint8Array());
  return {
    name,
    security: validateSecurity(Object.assign(blank, { transportSocketMatches }), check),
    connection: bind ? { sourceAddresses: validateSourceAddresses(bind, check) } : undefined,
    checks: validateHealthChecks(message.healthChecks, check),
    localities: check.each('locality_endpoints', message.localityEndpoints, each => ({
      region: each.locality?.region ?? '',
      zone: each.locality?.zone ?? '',
      subZone: each.locality?.subZone ?? '',
      weight: 1,
      endpoints: check.each('endpoints', each.endpoints, one => validateEndpoint(one, check)),
    })),
  };
}

function validateEndpoint(
  message: NonNullable<config.LbEndpoint['endpoint']>,
  check: Validation,
): AssignedEndpoint {
  const addressOf = ({ address }: Pick<typeof message, 'address'>): string =>
    check.within('address', () => validateAddress(address, false, check));
  return {
    address: addressOf(message),
    additionalAddresses: check.each('additional_addresses', message.additionalAddresses, addressOf),
    hostname: hostText('hostname', message.hostname, check) ?? '',
    hashKey: '',
    weight: 1,
    health: 'UNKNOWN',
    healthChecks: validateEndpointChecks(message, check),
    reportedAs: message.address,
  };
}
