import type * as wire from '../../wire/config';
import type { OutlierDetection } from '../model/clusters';
import type { Validation } from '../validation';

/** A shorter interval would do nothing but keep the event loop busy. */
const MIN_INTERVAL_MS = 10;

/** With the defaults of gRFC A50. */
export function validateOutlierDetection(
  message: Partial<wire.OutlierDetection>,
  check: Validation,
): OutlierDetection {
  const percent = (field: string, value: number): number =>
    value > 100 ? check.reject(field, `is ${value}, above 100`) : value;
  const { enforcingSuccessRate, enforcingFailurePercentage, failurePercentageThreshold } = message;
  if (message.detectDegradedHosts?.value) check.lacks('detect_degraded_hosts');
  return {
    intervalMs: Math.max(check.duration('interval', message.interval) ?? 10_000, MIN_INTERVAL_MS),
    baseEjectionMs: check.duration('base_ejection_time', message.baseEjectionTime) ?? 30_000,
    maxEjectionMs: check.duration('max_ejection_time', message.maxEjectionTime) ?? 300_000,
    jitterMs: check.duration('max_ejection_time_jitter', message.maxEjectionTimeJitter) ?? 0,
    maxEjectionPercent: percent('max_ejection_percent', message.maxEjectionPercent?.value ?? 10),
    successRate: {
      enforcing: percent('enforcing_success_rate', enforcingSuccessRate?.value ?? 100) / 100,
      minimumHosts: message.successRateMinimumHosts?.value ?? 5,
      requestVolume: message.successRateRequestVolume?.value ?? 100,
      stdevFactor: (message.successRateStdevFactor?.value ?? 1900) / 1000,
    },
    failurePercentage: {
      enforcing:
        percent('enforcing_failure_percentage', enforcingFailurePercentage?.value ?? 0) / 100,
      minimumHosts: message.failurePercentageMinimumHosts?.value ?? 5,
      requestVolume: message.failurePercentageRequestVolume?.value ?? 50,
      threshold: percent('failure_percentage_threshold', failurePercentageThreshold?.value ?? 85),
    },
  };
}
