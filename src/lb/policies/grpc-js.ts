// The policies that are built into grpc-js, which a TypedStruct may name with their JSON settings.
import { validateOutlierDetection } from '../../resources/cluster/outlier-detection';
import type { PolicyConfig } from '../../resources/model/clusters';
import type { Validation } from '../../resources/validation';
import { isObject } from '../../util/collections';
import type * as wire from '../../wire/config';
import { configOf } from '.';
import { ringSettings } from './ring-hash';
import { roundRobin } from './round-robin';
import { weightedSettings } from './weighted-round-robin';

type Json = Record<string, unknown>;

const SECONDS = /^(\d{1,12})(\.\d{1,9})?s$/;

/** Reads the fields of a JSON object as the messages of Envoy's API would hold them. */
class Fields {
  constructor(
    private readonly json: Json,
    private readonly check: Validation,
  ) {}

  boolean(name: string): { value: boolean } | undefined {
    const value = this.json[name] ?? undefined;
    if (value === undefined) return undefined;
    return typeof value === 'boolean' ? { value } : this.check.reject(name, 'must be a boolean');
  }

  number(name: string): { value: number } | undefined {
    const value = this.json[name] ?? undefined;
    if (value === undefined) return undefined;
    if (typeof value === 'number' && value >= 0 && value < Infinity) return { value };
    this.check.reject(name, 'must be a number, zero or more');
  }

  duration(name: string): wire.Duration | undefined {
    const value = this.json[name] ?? undefined;
    if (value === undefined) return undefined;
    const [, whole, fraction = 0] = (typeof value === 'string' && SECONDS.exec(value)) || [];
    if (whole) return { seconds: Number(whole), nanos: Math.round(Number(fraction) * 1e9) };
    if (!isObject(value)) this.check.reject(name, 'must be a duration, such as "10s"');
    return this.within(name, parts => ({
      seconds: parts?.number('seconds')?.value ?? 0,
      nanos: parts?.number('nanos')?.value ?? 0,
    }));
  }

  /** `read` is given nothing if the field is unset. */
  within<T>(name: string, read: (fields: Fields | undefined) => T): T {
    const { check } = this;
    const value = this.json[name] ?? undefined;
    if (value !== undefined && !isObject(value)) check.reject(name, 'must be an object');
    return check.within(name, () => read(isObject(value) ? new Fields(value, check) : undefined));
  }
}

/** Gives undefined if grpc-js has no policy of that name. */
export function parseGrpcJsPolicy(
  name: string,
  json: Json,
  check: Validation,
): PolicyConfig | undefined {
  const fields = new Fields(json, check);
  switch (name) {
    case 'round_robin':
      // An empty message has the defaults, and grpc-js's policy has no settings.
      return configOf(name, roundRobin, roundRobin.parse(new Uint8Array(), check));
    case 'pick_first':
      return pooled(name, { shuffle: fields.boolean('shuffleAddressList')?.value ?? false });
    case 'ring_hash': {
      const message = {
        minimumRingSize: fields.number('min_ring_size'),
        maximumRingSize: fields.number('max_ring_size'),
      };
      return pooled(name, ringSettings(message, { localityWeights: true }, check));
    }
    case 'weighted_round_robin': {
      const message = {
        enableOobLoadReport: fields.boolean('enable_oob_load_report'),
        oobReportingPeriod: fields.duration('oob_load_reporting_period'),
        blackoutPeriod: fields.duration('blackout_period'),
        weightExpirationPeriod: fields.duration('weight_expiration_period'),
        weightUpdatePeriod: fields.duration('weight_update_period'),
        errorUtilizationPenalty: fields.number('error_utilization_penalty'),
      };
      return pooled('client_side_weighted_round_robin', weightedSettings(message, check));
    }
    case 'outlier_detection': {
      const child = parseChild(json.child_policy, check);
      return { ...child, outlierDetection: parseEjection(fields, check) };
    }
    default:
      return undefined;
  }
}

function pooled(name: string, settings: unknown): PolicyConfig {
  return { name, byLocality: false, settings };
}

/** Takes the first of the list that grpc-js has. */
function parseChild(list: unknown, check: Validation): PolicyConfig {
  for (const [index, entry] of (Array.isArray(list) ? list : []).entries()) {
    const [[name, json] = []] = isObject(entry) ? Object.entries(entry) : [];
    if (!name || !isObject(json)) continue;
    const field = `child_policy[${index}].${name}`;
    const child = check.within(field, () => parseGrpcJsPolicy(name, json, check));
    if (child) return child;
  }
  check.refuse('child_policy', 'has no policy that is built into grpc-js');
}

/** A rule is enforced only if it is present, and then always unless it says otherwise (gRFC A50). */
function parseEjection(fields: Fields, check: Validation): PolicyConfig['outlierDetection'] {
  const enforcing = (rule: Fields | undefined): { value: number } =>
    rule?.number('enforcement_percentage') ?? { value: rule ? 100 : 0 };
  const message = {
    interval: fields.duration('interval'),
    baseEjectionTime: fields.duration('base_ejection_time'),
    maxEjectionTime: fields.duration('max_ejection_time'),
    maxEjectionPercent: fields.number('max_ejection_percent'),
    ...fields.within('success_rate_ejection', rule => ({
      enforcingSuccessRate: enforcing(rule),
      successRateStdevFactor: rule?.number('stdev_factor'),
      successRateMinimumHosts: rule?.number('minimum_hosts'),
      successRateRequestVolume: rule?.number('request_volume'),
    })),
    ...fields.within('failure_percentage_ejection', rule => ({
      enforcingFailurePercentage: enforcing(rule),
      failurePercentageThreshold: rule?.number('threshold'),
      failurePercentageMinimumHosts: rule?.number('minimum_hosts'),
      failurePercentageRequestVolume: rule?.number('request_volume'),
    })),
  };
  return validateOutlierDetection(message, check);
}
