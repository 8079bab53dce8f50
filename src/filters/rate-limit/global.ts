// The global rate limit, which asks a Rate Limit Service about each request.
import { isInternal } from '../../routing/request';
import type { Refusal, Stream } from '../../routing/stream';
import { XdsError } from '../../util/errors';
import { printable, truncate } from '../../util/text';
import { envoy } from '../../wire/generated/rate-limit-requests';
import type { FilterType, Verdict } from '../filter';
import { type Answer, readAnswer, reportOf, secondsToWait } from './answer';
import { answersItself, describe, type Descriptor } from './descriptors';
import {
  type GlobalConfig,
  type GlobalOverride,
  parseGlobal,
  parseGlobalOverride,
} from './global-config';
import { addRequestHeader, addRetryAfter, type Header, withAdditions } from './headers';
import { draw } from './settings';

const type = 'envoy.extensions.filters.http.ratelimit.v3.RateLimit';
const method = '/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit';
const MAX_MESSAGE_LENGTH = 500;
const WARN_EVERY_MS = 60_000;

export const globalRateLimit: FilterType<GlobalOverride> = {
  type,
  sides: ['outbound', 'inbound'],
  parse: parseGlobal,
  override: { type: `${type}PerRoute`, parse: parseGlobalOverride },
  create({ domain, rules, hostRules }, { inChain }) {
    const base = inChain as GlobalConfig;
    const config = {
      ...base,
      domain: domain || base.domain,
      rules: rules.length > 0 ? rules : base.rules,
      hostRules,
    };
    return { onRequest: stream => check(config, stream) };
  },
};

function check(config: GlobalConfig, stream: Stream): Verdict {
  const { request, route, env } = stream;
  // As in Envoy, a redirect or a direct response is not counted.
  if (answersItself(route) || !draw(config.enabled, env)) return undefined;
  if (config.requestType === (isInternal(request) ? 'external' : 'internal')) return undefined;
  const descriptors = describe(config, stream);
  if (!Array.isArray(descriptors)) return descriptors;
  if (descriptors.length === 0) return undefined;
  return ask(config, descriptors, stream).then(bytes => {
    if (!bytes) return { httpStatus: config.errorStatus, message: 'The request has ended' };
    const answer = bytes instanceof Error ? bytes : readAnswer(bytes);
    return answer instanceof Error
      ? fail(config, answer, stream)
      : obey(config, answer, descriptors, stream);
  });
}

/** Resolves with nothing if the request ends first. */
function ask(
  { domain, service, timeoutMs }: GlobalConfig,
  descriptors: readonly Descriptor[],
  stream: Stream,
): Promise<Uint8Array | Error | undefined> {
  const message = envoy.service.ratelimit.v3.RateLimitRequest.encode({
    domain,
    descriptors: descriptors.map(({ entries, rule: { limit, hitsAddend } }) => ({
      entries: [...entries],
      limit: limit ?? null,
      hitsAddend: hitsAddend === undefined ? null : { value: hitsAddend },
    })),
  }).finish();
  return new Promise(resolve => {
    const services = stream.env.remote?.();
    if (!services) return resolve(new Error('this client calls no services'));
    const cancel = services.call(service, { method, message, timeoutMs }, resolve);
    stream.onEnd(() => {
      cancel();
      resolve(undefined);
    });
  });
}

function fail(config: GlobalConfig, error: Error, { env, request }: Stream): Refusal | undefined {
  const { description } = config.service;
  // Callers can cause an overflow, so it must not lift their limit.
  const isOverflow = error instanceof XdsError && error.code === 'CIRCUIT_OPEN';
  const isDenied = draw(config.denied, env);
  const isRefused = isDenied || (isOverflow && draw(config.enforced, env));
  const problem = printable(`${description} failed: ${error.message}`);
  const period = Math.floor(env.clock.now() / WARN_EVERY_MS);
  const effect = isRefused ? 'Requests are refused' : 'Requests go unlimited';
  env.log.warn(`${problem}. ${effect}`, `${description} ${effect} ${period}`);
  if (!isRefused) return undefined;
  // A caller from outside learns nothing of the inside.
  const message = request.peer ? 'rate_limiter_error' : problem;
  return { httpStatus: isDenied ? config.errorStatus : 503, message, body: '' };
}

function obey(
  config: GlobalConfig,
  answer: Answer,
  descriptors: readonly Descriptor[],
  stream: Stream,
): Refusal | undefined {
  const { env } = stream;
  const { overLimit, body } = answer;
  if (answer.trimmed) {
    env.log.warn(`${config.service.description} sent headers that are unsafe or too large to add`);
  }
  const reported = answer.statuses.filter(
    (_, index) => descriptors[index]?.rule.reportsLimit ?? config.reportsLimit,
  );
  const headers: Header[] = [...answer.responseHeaders, ...reportOf(reported)];
  if (overLimit && config.marksLimited) headers.push(['x-envoy-ratelimited', 'true']);
  if (overLimit && draw(config.enforced, env)) {
    const { refusal } = config;
    const all = withAdditions(headers, config.responseHeaders);
    const seconds = config.sendsRetryAfter ? secondsToWait(answer) : undefined;
    if (seconds !== undefined) addRetryAfter(all, refusal, seconds);
    const message = printable(truncate(body, MAX_MESSAGE_LENGTH)) || refusal.message;
    return { ...refusal, message, body, headers: all };
  }
  for (const [name, value] of answer.requestHeaders) addRequestHeader(stream, name, value);
  for (const [name, value] of headers) stream.addResponseHeader(name, value);
  return undefined;
}
