// Route matches as text for people. Nothing here is on the request path.
import type { PathMatcher, ValueMatcher } from '../resources/model/matchers';
import type { RouteMatch } from '../resources/model/routes';
import { listSome, printable, quote, truncate } from '../util/text';

/** Headers and parameters whose expected value would be a credential. */
const CREDENTIAL =
  /auth(?!ority)|cookie|token|secret|passw|credential|session|signature|assertion|jwt|csrf|xsrf|(^|[-_]|api)key/i;
const PATH_WORDS = { exact: 'path', prefix: 'prefix', segments: 'path under' };
const VALUE_WORDS = {
  exact: ['is', 'is not'],
  prefix: ['starts with', 'does not start with'],
  suffix: ['ends with', 'does not end with'],
  contains: ['contains', 'does not contain'],
  regex: ['matches', 'does not match'],
  range: ['is in', 'is not in'],
} as const;

/** One line, such as `prefix "/v2/", header x-canary is "yes", 10% of requests`. */
export function describeMatch(match: RouteMatch): string {
  const { path, headers, query, fraction, fractionKey, withoutTls } = match;
  const key = fractionKey ? ` (runtime key ${quote(fractionKey)})` : '';
  return [
    describePath(path),
    listSome(headers, header => describeValue('header', header)),
    listSome(query, parameter => describeValue('query', parameter)),
    match.conditions && listSome(match.conditions, ({ description }) => description),
    match.grpcOnly && 'gRPC only',
    match.httpOnly && 'HTTP only',
    withoutTls && (withoutTls === 'all' ? 'without TLS' : 'external and without TLS'),
    (fraction < 1 || key) && `${percent(fraction)} of requests${key}`,
  ]
    .filter(Boolean)
    .join(', ');
}

function describePath(path: PathMatcher): string {
  if (path.kind === 'regex') return `path matches ${quote(path.regex.source)}`;
  if (path.kind === 'prefix' && path.value === '') return 'any path';
  return `${PATH_WORDS[path.kind]} ${quote(path.value)}${path.ignoreCase ? ' in any case' : ''}`;
}

export function describeValue(what: 'header' | 'query', matcher: ValueMatcher): string {
  const { name, test, invert } = matcher;
  const subject = `${what} ${printable(truncate(name, 100))}`;
  if (test.kind === 'present') {
    return `${subject} is ${test.present === invert ? 'absent' : 'present'}`;
  }
  const claim = `${subject} ${VALUE_WORDS[test.kind][invert ? 1 : 0]}`;
  if (namesCredential(name)) return `${claim} [redacted]`;
  if (test.kind === 'range') return `${claim} [${test.start}, ${test.end})`;
  if (test.kind === 'regex') return `${claim} ${quote(test.regex.source)}`;
  return `${claim} ${quote(test.value)}${test.ignoreCase ? ' in any case' : ''}`;
}

/** Whether the values of a header or query parameter must stay out of any output. */
export function namesCredential(name: string): boolean {
  return CREDENTIAL.test(name);
}

/** `share` is from 0 to 1. Only none reads as 0%, and only all as 100%. */
export function percent(share: number): string {
  const value = share * 100;
  if (value > 99.9 && value < 100 - 1e-9) return '>99.9%';
  return `${Number(value.toPrecision(3))}%`;
}
