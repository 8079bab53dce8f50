import { matchesString } from '../resources/matchers';
import type { ValueMatcher } from '../resources/model/matchers';
import type { RouteMatch } from '../resources/model/routes';
import type { Chance } from '../util/environment';
import type { RouteRequest } from './request';

const INTEGER = /^[+-]?\d{1,30}$/;

export function matchesValue(matcher: ValueMatcher, found: string | undefined): boolean {
  const { test, invert } = matcher;
  const value = found ?? (matcher.missingIsEmpty ? '' : undefined);
  if (test.kind === 'present') return (test.present === (value !== undefined)) !== invert;
  // A missing value fails every other test, inverted or not.
  if (value === undefined) return false;
  if (test.kind !== 'range') return matchesString(test, value) !== invert;
  const number = INTEGER.test(value) ? BigInt(value) : undefined;
  const inRange = number !== undefined && number >= BigInt(test.start) && number < BigInt(test.end);
  return inRange !== invert;
}

/**
 * As in Envoy, any line of a repeated HTTP header may match, and an inverted test needs none to.
 */
export function matchesHeader(
  matcher: ValueMatcher,
  request: Pick<RouteRequest, 'header' | 'headers' | 'isCall'>,
): boolean {
  const joined = request.header(matcher.name);
  const lines =
    joined?.includes(',') && (matcher.eachLine ?? !request.isCall)
      ? request.headers?.all(matcher.name)
      : undefined;
  if (!lines || lines.length < 2) return matchesValue(matcher, joined);
  const matches = (line: string): boolean => matchesValue(matcher, line);
  return matcher.invert ? lines.every(matches) : lines.some(matches);
}

/** Whether a request meets all of a route's conditions other than its path. */
export function meetsConditions(match: RouteMatch, request: RouteRequest, chance: Chance): boolean {
  // An empty list is the frozen NONE, which V8 is slow to walk.
  if (match.headers.length + match.query.length > 0 && !matchesValues(match, request)) return false;
  if (match.conditions?.some(condition => !condition.matches(request))) return false;
  if (match.grpcOnly && !request.isGrpc) return false;
  if (match.httpOnly && request.isCall) return false;
  if (match.withoutTls && meetsTlsRequirement(match.withoutTls, request)) return false;
  const fraction = fractionOf(match, chance);
  return fraction === 1 || chance.random() < fraction;
}

/** A share from 0 to 1, as the runtime overrides it. */
export function fractionOf(
  { fraction, fractionKey: key }: Pick<RouteMatch, 'fraction' | 'fractionKey'>,
  { runtime }: Chance,
): number {
  return (key ? runtime?.snapshot.fraction(key) : undefined) ?? fraction;
}

function matchesValues(match: RouteMatch, request: RouteRequest): boolean {
  return (
    match.headers.every(header => matchesHeader(header, request)) &&
    match.query.every(parameter => matchesValue(parameter, request.queryParameter(parameter.name)))
  );
}

/** A gRPC call never does: which credentials will carry it is not known here. */
function meetsTlsRequirement(from: 'all' | 'external', request: RouteRequest): boolean {
  if (request.isCall) return false;
  if (from === 'external' && request.internal) return true;
  // A gateway has set this header, or kept that of a proxy that it trusts.
  return (request.peer ? request.header('x-forwarded-proto') : request.scheme) === 'https';
}

export function isUnconditional(match: RouteMatch): boolean {
  const { headers, query, grpcOnly, fraction, fractionKey } = match;
  if (match.httpOnly || match.withoutTls || match.conditions) return false;
  return headers.length + query.length === 0 && !grpcOnly && fraction === 1 && !fractionKey;
}
