import type * as wire from '../../wire/config';
import { FOR_GRPC } from '../../wire/runtime';
import type { OutlierDetection, StreakRule } from '../model/clusters';
import type { Validation } from '../validation';

/** A shorter interval would do nothing but keep the event loop busy. */
const MIN_INTERVAL_MS = 10;

type Count = { readonly value: number } | null | undefined;

function percent(field: string, count: Count, fallback: number, check: Validation): number {
  const value = count?.value ?? fallback;
  return value > 100 ? check.reject(field, `is ${value}, above 100`) : value;
}

/** Reads the field `enforcing_<rule>` as a chance, from 0 to 1. */
function chance(rule: string, count: Count, fallback: number, check: Validation): number {
  return percent(`enforcing_${rule}`, count, fallback, check) / 100;
}

/** Reads the rules that gRPC has, with the defaults of gRFC A50. */
export function validateOutlierDetection(
  message: Partial<wire.OutlierDetection>,
  check: Validation,
): OutlierDetection {
  const { failurePercentageThreshold: threshold } = message;
  if (message.detectDegradedHosts?.value) check.lacks('detect_degraded_hosts');
  return {
    intervalMs: Math.max(check.duration('interval', message.interval) ?? 10_000, MIN_INTERVAL_MS),
    baseEjectionMs: check.duration('base_ejection_time', message.baseEjectionTime) ?? 30_000,
    maxEjectionMs: check.duration('max_ejection_time', message.maxEjectionTime) ?? 300_000,
    jitterMs: check.duration('max_ejection_time_jitter', message.maxEjectionTimeJitter) ?? 0,
    maxEjectionPercent: percent('max_ejection_percent', message.maxEjectionPercent, 10, check),
    successRate: {
      enforcing: chance('success_rate', message.enforcingSuccessRate, 100, check),
      minimumHosts: message.successRateMinimumHosts?.value ?? 5,
      requestVolume: message.successRateRequestVolume?.value ?? 100,
      stdevFactor: (message.successRateStdevFactor?.value ?? 1900) / 1000,
    },
    failurePercentage: {
      enforcing: chance('failure_percentage', message.enforcingFailurePercentage, 0, check),
      minimumHosts: message.failurePercentageMinimumHosts?.value ?? 5,
      requestVolume: message.failurePercentageRequestVolume?.value ?? 50,
      threshold: percent('failure_percentage_threshold', threshold, 85, check),
    },
  };
}

/** Adds the rules that only Envoy has: failures in a row, and local failures counted apart. */
export function validateEnvoyEjection(
  message: wire.OutlierDetection,
  rates: OutlierDetection,
  check: Validation,
): OutlierDetection {
  const {
    consecutive_5xx: errors,
    consecutiveGatewayFailure: gateway,
    consecutiveLocalOriginFailure: local,
    enforcingLocalOriginSuccessRate: localSuccessRate,
    enforcingFailurePercentageLocalOrigin: localPercentage,
  } = message;
  const streak = (kind: string, length: Count, enforced: Count, fallback = 100): StreakRule => {
    const enforcing = chance(`consecutive_${kind}`, enforced, fallback, check);
    if (length?.value && enforcing && !check.rules.ejectsOnConsecutiveFailures) {
      check.skip(`consecutive_${kind}${FOR_GRPC}`);
    }
    return { length: length?.value ?? 5, enforcing };
  };
  const localOrigin = {
    failures: streak('local_origin_failure', local, message.enforcingConsecutiveLocalOriginFailure),
    successRate: {
      ...rates.successRate,
      enforcing: chance('local_origin_success_rate', localSuccessRate, 100, check),
    },
    failurePercentage: {
      ...rates.failurePercentage,
      enforcing: chance('failure_percentage_local_origin', localPercentage, 0, check),
    },
  };
  const { enforcingConsecutive_5xx, enforcingConsecutiveGatewayFailure } = message;
  const http = {
    serverErrors: streak('5xx', errors, enforcingConsecutive_5xx),
    gatewayFailures: streak('gateway_failure', gateway, enforcingConsecutiveGatewayFailure, 0),
    localOrigin: message.splitExternalLocalOriginErrors ? localOrigin : undefined,
    alwaysEjectOne: message.alwaysEjectOneHost?.value ?? false,
  };
  return { ...rates, http };
}
