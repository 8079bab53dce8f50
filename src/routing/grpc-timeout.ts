// The header `grpc-timeout`, and how a route turns it into a timeout of its own.
import type { GrpcTimeoutRule } from '../resources/model/http';

export const GRPC_TIMEOUT = 'grpc-timeout';

const UNIT_MS: Record<string, number> = {
  H: 3_600_000,
  M: 60_000,
  S: 1000,
  m: 1,
  u: 1e-3,
  n: 1e-6,
};
/** The header has room for eight digits. */
const MAX_VALUE = 99_999_999;

/** In milliseconds. Undefined for a header that is missing or malformed. */
export function parseGrpcTimeout(header: string | undefined): number | undefined {
  const [, digits, unit = ''] = /^(\d{1,8})([HMSmun])$/.exec(header ?? '') ?? [];
  return digits ? Math.ceil(Number(digits) * (UNIT_MS[unit] ?? 1)) : undefined;
}

export function formatGrpcTimeout(ms: number): string {
  if (ms <= MAX_VALUE) return `${Math.ceil(ms)}m`;
  const seconds = Math.ceil(ms / 1000);
  return seconds <= MAX_VALUE ? `${seconds}S` : `${Math.ceil(seconds / 3600)}H`;
}

/** Zero is no timeout. Undefined leaves the request to the timeout that `rule` would replace. */
export function timeoutBy(rule: GrpcTimeoutRule, askedMs: number | undefined): number | undefined {
  const { offsetMs } = rule;
  const maxMs = rule.maxMs || Infinity;
  if (rule.replaces === 'max_stream_duration') {
    // A request whose time is all taken by the offset expires at once.
    return askedMs === undefined ? undefined : Math.max(Math.min(askedMs, maxMs) - offsetMs, 1);
  }
  if (!askedMs) return rule.maxMs;
  return Math.min(askedMs > offsetMs ? askedMs - offsetMs : askedMs, maxMs);
}
