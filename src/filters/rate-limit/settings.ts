// What the local and the global filter have in common.
import { MAX_STAGE } from '../../resources/route/rate-limit-rules';
import type { Validation } from '../../resources/validation';
import type { Refusal } from '../../routing/stream';
import type { Environment } from '../../util/environment';
import type { envoy } from '../../wire/generated/config';
import type { RuleChoice } from './descriptors';

type Message<M> = M | null | undefined;

const RESOURCE_EXHAUSTED = 8;
const HOST_RULES = ['unless_route', 'include', 'ignore'] as const;

/** A share of requests, from 0 to 1, and the runtime key that overrides it. */
export interface Share {
  readonly fraction: number;
  readonly key: string;
}

export function validateShare(
  field: string,
  message: Message<envoy.config.core.v3.RuntimeFractionalPercent>,
  unset: Share,
  check: Validation,
): Share {
  if (!message) return unset;
  if (!message.defaultValue) check.reject(`${field}.default_value`, 'is required');
  const fraction = check.fraction(`${field}.default_value`, message.defaultValue);
  return { fraction, key: message.runtimeKey };
}

export function draw({ fraction, key }: Share, env: Environment): boolean {
  const share = (key ? env.runtime?.snapshot.fraction(key) : undefined) ?? fraction;
  return share >= 1 || (share > 0 && env.random() < share);
}

export function validateStage(stage: number, check: Validation): number {
  return stage > MAX_STAGE ? check.reject('stage', `is ${stage}, above ${MAX_STAGE}`) : stage;
}

export function validateHostRules(option: number, check: Validation): RuleChoice['hostRules'] {
  return HOST_RULES[option] ?? check.reject('vh_rate_limits', `is unknown (${option})`);
}

export function validateHeadersVersion(version: number, check: Validation): boolean {
  if (version !== 0 && version !== 1) {
    check.reject('enable_x_ratelimit_headers', `is unknown (${version})`);
  }
  return version === 1;
}

/** Undefined if it is below `least`. */
export function validateStatus(
  field: string,
  status: Message<{ readonly code: number }>,
  least: number,
  check: Validation,
): number | undefined {
  const code = status?.code ?? 0;
  if (code < 0 || code > 599) check.reject(`${field}.code`, `is ${code}, not an HTTP status`);
  return code < least ? undefined : code;
}

export function overLimit(
  httpStatus = 429,
  asResourceExhausted: boolean,
  message: string,
): Refusal {
  return { httpStatus, message, ...(asResourceExhausted && { grpcStatus: RESOURCE_EXHAUSTED }) };
}
