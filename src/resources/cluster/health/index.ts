// A cluster's `health_checks`, and an endpoint's `health_check_config`.
import { createHash } from 'node:crypto';
import type * as config from '../../../wire/config';
import * as wire from '../../../wire/health-checks';
import { validateAddress } from '../../address';
import type {
  CheckIntervals,
  ClusterChecks,
  EndpointChecks,
  HealthCheck,
} from '../../model/health-checks';
import { decodeDeferred } from '../../route/reading';
import { hostText } from '../../route/text';
import { FieldError, type Validation } from '../../validation';
import { validateLabels } from '../socket-match';
import { conceal } from './concealed';
import { validateProbe } from './probes';

const MAX_CHECKS = 16;
const NO_TRAFFIC_MS = 60_000;

/** Unset if it has none. One that cannot be run is rejected, or calls would go to what it fails. */
export function validateClusterChecks(
  message: config.Cluster,
  check: Validation,
): ClusterChecks | undefined {
  const { healthChecks } = decodeDeferred(wire.Cluster, message, check);
  const checks = validateHealthChecks(healthChecks, check);
  if (checks.length === 0) return undefined;
  const endsEjections =
    message.outlierDetection?.successfulActiveHealthCheckUnejectHost?.value ?? true;
  return { checks, endsEjections };
}

/** Of a field `health_checks`. */
export function validateHealthChecks(
  messages: readonly wire.HealthCheck[],
  check: Validation,
): readonly HealthCheck[] {
  if (messages.length > MAX_CHECKS)
    check.reject('health_checks', `is over the limit of ${MAX_CHECKS}`);
  return check.each('health_checks', messages, message => validateCheck(message, check));
}

export function validateEndpointChecks(
  message: NonNullable<config.LbEndpoint['endpoint']>,
  check: Validation,
): EndpointChecks | undefined {
  try {
    const settings = decodeDeferred(wire.Endpoint, message, check).healthCheckConfig;
    if (!settings) return undefined;
    const { address, portValue: port } = settings;
    return check.within('health_check_config', () => {
      if (port > 65535) check.reject('port_value', `is ${port}, above 65535`);
      // With `port_value`, the address need not have a port of its own.
      const socketAddress = address?.socketAddress && {
        ...address.socketAddress,
        portValue: port || address.socketAddress.portValue,
      };
      return {
        disabled: settings.disableActiveHealthCheck,
        address: address
          ? check.within('address', () =>
              validateAddress({ ...address, socketAddress }, false, check),
            )
          : undefined,
        port: port || undefined,
        hostname: hostText('hostname', settings.hostname, check),
      };
    });
  } catch (error) {
    // Other gRPC clients would accept the endpoints, whose cluster may well have no checks.
    if (check.rules.validatesProxySettings || !(error instanceof FieldError)) throw error;
    check.skip('health_check_config');
    const unset = { address: undefined, port: undefined, hostname: undefined };
    return { ...unset, disabled: false, problem: error.message };
  }
}

function validateCheck(message: wire.HealthCheck, check: Validation): HealthCheck {
  const { transportSocketMatchCriteria: criteria } = message;
  const threshold = (
    field: string,
    count: { readonly value: number } | null | undefined,
  ): number => (count ? Math.max(count.value, 1) : check.reject(field, 'is required'));
  const alpn = check.each(
    'tls_options.alpn_protocols',
    message.tlsOptions?.alpnProtocols ?? [],
    name =>
      name && Buffer.byteLength(name) <= 255 ? name : check.reject('', 'must have 1 to 255 bytes'),
  );
  return {
    probe: validateProbe(message, check),
    timeoutMs:
      positive('timeout', message.timeout, check) ?? check.reject('timeout', 'is required'),
    intervals: validateIntervals(message, check),
    unhealthyThreshold: threshold('unhealthy_threshold', message.unhealthyThreshold),
    healthyThreshold: threshold('healthy_threshold', message.healthyThreshold),
    reuseConnection: message.reuseConnection?.value ?? true,
    alpn: alpn.length > 0 ? alpn : undefined,
    socketLabels: criteria
      ? validateLabels('transport_socket_match_criteria', criteria, check)
      : undefined,
    key: conceal(digestOf(message)),
  };
}

function validateIntervals(message: wire.HealthCheck, check: Validation): CheckIntervals {
  const healthyMs =
    positive('interval', message.interval, check) ?? check.reject('interval', 'is required');
  const unhealthyMs = positive('unhealthy_interval', message.unhealthyInterval, check) ?? healthyMs;
  const noTrafficMs =
    positive('no_traffic_interval', message.noTrafficInterval, check) ?? NO_TRAFFIC_MS;
  return {
    healthyMs,
    unhealthyMs,
    healthyEdgeMs:
      positive('healthy_edge_interval', message.healthyEdgeInterval, check) ?? healthyMs,
    unhealthyEdgeMs:
      positive('unhealthy_edge_interval', message.unhealthyEdgeInterval, check) ?? unhealthyMs,
    noTrafficMs,
    noTrafficHealthyMs:
      positive('no_traffic_healthy_interval', message.noTrafficHealthyInterval, check) ??
      noTrafficMs,
    initialJitterMs: check.duration('initial_jitter', message.initialJitter) ?? 0,
    jitterMs: check.duration('interval_jitter', message.intervalJitter) ?? 0,
    jitterShare: message.intervalJitterPercent / 100,
  };
}

function positive(
  field: string,
  duration: config.Duration | null | undefined,
  check: Validation,
): number | undefined {
  const ms = check.duration(field, duration);
  return ms === 0 ? check.reject(field, 'must be above zero') : ms;
}

function digestOf(message: wire.HealthCheck): string {
  const text = JSON.stringify(message, (_, value: unknown) =>
    typeof value === 'bigint' ? String(value) : value,
  );
  return createHash('sha256').update(text).digest('base64url');
}
