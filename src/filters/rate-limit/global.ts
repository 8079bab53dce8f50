// The global rate limit, which asks a Rate Limit Service about each request.
import type { RouteRequest } from '../../routing/request';
import { XdsError } from '../../util/errors';
import { printable, truncate } from '../../util/text';
import { envoy } from '../../wire/generated/rate-limit-requests';
import type { Exchange, FilterDefinition, Refusal } from '../filter';
import { type Answer, readAnswer, reportOf, secondsToWait } from './answer';
import { describe, type Descriptor } from './descriptors';
import {
  type GlobalConfig,
  type GlobalOverride,
  parseGlobal,
  parseGlobalOverride,
} from './global-config';
import { addRetryAfter, type Header, withAdditions } from './headers';
import { draw } from './settings';

const type = 'envoy.extensions.filters.http.ratelimit.v3.RateLimit';
const method = '/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit';
const MAX_MESSAGE_LENGTH = 500;
const WARN_EVERY_MS = 60_000;

export const globalRateLimit: FilterDefinition<GlobalOverride> = {
  type,
  bothSides: true,
  parse: parseGlobal,
  override: { type: `${type}PerRoute`, parse: parseGlobalOverride },
  create({ domain, rules, hostRules }, _, inChain) {
    const base = inChain.config as GlobalConfig;
    const config = {
      ...base,
      domain: domain || base.domain,
      rules: rules.length > 0 ? rules : base.rules,
      hostRules,
    };
    return { onRequest: exchange => check(config, exchange) };
  },
};

function check(
  config: GlobalConfig,
  exchange: Exchange,
): Refusal | undefined | Promise<Refusal | undefined> {
  const { request, route, env } = exchange;
  // As in Envoy, a redirect or a direct response is not counted.
  if (route?.route.http?.action || !draw(config.enabled, env)) return undefined;
  if (config.requestType === (isInternal(request) ? 'external' : 'internal')) return undefined;
  const descriptors = describe(config, exchange);
  if (!Array.isArray(descriptors)) return descriptors;
  if (descriptors.length === 0) return undefined;
  return ask(config, descriptors, exchange).then(bytes => {
    if (!bytes) return { httpStatus: config.errorStatus, message: 'The request has ended' };
    const answer = bytes instanceof Error ? bytes : readAnswer(bytes);
    return answer instanceof Error
      ? fail(config, answer, exchange)
      : obey(config, answer, descriptors, exchange);
  });
}

/** A gateway knows whom it trusts, a process trusts itself, and a server trusts no caller. */
function isInternal(request: RouteRequest & { readonly internal?: boolean }): boolean {
  return request.internal ?? !request.peer;
}

/** Resolves with nothing if the request ends first. */
function ask(
  { domain, service, timeoutMs }: GlobalConfig,
  descriptors: readonly Descriptor[],
  exchange: Exchange,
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
    const services = exchange.env.remote?.();
    if (!services) return resolve(new Error('this client calls no services'));
    const cancel = services.call(service, { method, message, timeoutMs }, resolve);
    exchange.onEnd(() => {
      cancel();
      resolve(undefined);
    });
  });
}

function fail(config: GlobalConfig, error: Error, { env, request }: Exchange): Refusal | undefined {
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
  exchange: Exchange,
): Refusal | undefined {
  const { env } = exchange;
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
  for (const [name, value] of answer.requestHeaders) exchange.addRequestHeader?.(name, value);
  for (const [name, value] of headers) exchange.addResponseHeader?.(name, value);
  return undefined;
}
