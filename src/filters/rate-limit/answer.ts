// What the rate limit service said, made safe to pass on.
import { messageOf } from '../../util/errors';
import { envoy } from '../../wire/generated/global-rate-limit';
import { asBuffer, toNumber } from '../../wire/scalars';
import { type Header, isSafeHeader } from './settings';

const { RateLimitResponse } = envoy.service.ratelimit.v3;
type Response = envoy.service.ratelimit.v3.RateLimitResponse;
type Status = Response['statuses'][number];

const DAY = 86_400;
/** By the number of the unit. */
const UNIT_SECONDS = [0, 1, 60, 3600, DAY, 30 * DAY, 365 * DAY, 7 * DAY];
/** Node's parsers take 16 KiB of headers, and the message has its own. */
const MAX_HEADER_BYTES = 8192;
const MAX_HEADERS = 64;
const MAX_POLICY_LENGTH = 1024;

export interface Answer {
  readonly overLimit: boolean;
  readonly requestHeaders: readonly Header[];
  readonly responseHeaders: readonly Header[];
  /** Whether any header was left out. */
  readonly trimmed: boolean;
  readonly body: string;
  readonly statuses: readonly Status[];
}

export function readAnswer(bytes: Uint8Array): Answer | Error {
  let response: Response;
  try {
    response = RateLimitResponse.decode(bytes);
  } catch (error) {
    return new Error(`its answer is not a RateLimitResponse (${messageOf(error)})`);
  }
  const { overallCode, statuses, requestHeadersToAdd, responseHeadersToAdd } = response;
  const { OK, OVER_LIMIT } = RateLimitResponse.Code;
  if (overallCode !== OK && overallCode !== OVER_LIMIT) {
    return new Error('its answer has an overall_code that is neither OK nor OVER_LIMIT');
  }
  const requestHeaders = safeHeaders(requestHeadersToAdd);
  const responseHeaders = safeHeaders(responseHeadersToAdd);
  return {
    overLimit: overallCode === OVER_LIMIT,
    requestHeaders,
    responseHeaders,
    trimmed:
      requestHeaders.length < requestHeadersToAdd.length ||
      responseHeaders.length < responseHeadersToAdd.length,
    body: asBuffer(response.rawBody).toString(),
    statuses,
  };
}

function safeHeaders(headers: Response['requestHeadersToAdd']): Header[] {
  let size = 0;
  return headers
    .map(({ key, value }): Header => [key.toLowerCase(), value])
    .filter(([name, value]) => isSafeHeader(name, value))
    .map(([name, value]): Header => [name, value.trim()])
    .filter(
      ([name, value], i) =>
        i < MAX_HEADERS && (size += name.length + value.length) <= MAX_HEADER_BYTES,
    );
}

const resetOf = ({ durationUntilReset }: Status): number =>
  Math.max(durationUntilReset ? toNumber(durationUntilReset.seconds) : 0, 0);

/** The `x-ratelimit` headers: the limit that is nearest to being reached, then every policy. */
export function reportOf(statuses: readonly Status[]): Header[] {
  let nearest: Status | undefined;
  let policies = '';
  for (const status of statuses) {
    if (!status.currentLimit) continue;
    if (!nearest || status.limitRemaining < nearest.limitRemaining) nearest = status;
    const { requestsPerUnit, unit, unitMultiplier, name } = status.currentLimit;
    const window = (UNIT_SECONDS[unit] ?? 0) * (unitMultiplier?.value || 1);
    if (!window || policies.length > MAX_POLICY_LENGTH) continue;
    policies += `, ${requestsPerUnit};w=${window}`;
    if (/^[ -~]{1,256}$/.test(name)) policies += `;name="${name.replace(/["\\]/g, '\\$&')}"`;
  }
  if (!nearest?.currentLimit) return [];
  return [
    ['x-ratelimit-limit', `${nearest.currentLimit.requestsPerUnit}${policies}`],
    ['x-ratelimit-remaining', String(nearest.limitRemaining)],
    ['x-ratelimit-reset', String(resetOf(nearest))],
  ];
}

/** Undefined if no descriptor is over its limit. */
export function secondsToWait({ statuses }: Answer): number | undefined {
  const over = statuses.filter(({ code }) => code === RateLimitResponse.Code.OVER_LIMIT);
  return over.length > 0
    ? over.reduce((most, each) => Math.max(most, resetOf(each)), 0)
    : undefined;
}
