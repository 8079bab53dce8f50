// Route matches as text for people. Nothing here is on the request path.
import type { PathMatcher, ValueMatcher } from '../resources/model/matchers';
import type { RouteMatch } from '../resources/model/routes';
import { listSome, printable, quote, truncate } from '../util/text';

export const REDACTED = '[redacted]';

/** Headers that say where a request goes and what it is, and so cannot be a shared secret. */
const PUBLIC_HEADER = /^(:authority|:method|:scheme|host|content-type)$/i;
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

/** One line, such as `prefix "/v2/", header x-canary is [redacted], 10% of requests`. */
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
  return `${PATH_WORDS[path.kind]} ${quote(scrub(path.value))}${path.ignoreCase ? ' in any case' : ''}`;
}

export function describeValue(what: 'header' | 'query', matcher: ValueMatcher): string {
  const { name, test, invert } = matcher;
  const subject = `${what} ${printable(truncate(name, 100))}`;
  if (test.kind === 'present') {
    return `${subject} is ${test.present === invert ? 'absent' : 'present'}`;
  }
  const claim = `${subject} ${VALUE_WORDS[test.kind][invert ? 1 : 0]}`;
  if (!isPublicHeader(name)) return `${claim} ${REDACTED}`;
  if (test.kind === 'range') return `${claim} [${test.start}, ${test.end})`;
  if (test.kind === 'regex') return `${claim} ${quote(test.regex.source)}`;
  return `${claim} ${quote(test.value)}${test.ignoreCase ? ' in any case' : ''}`;
}

/** What any other header is compared with may be a secret, whatever the header is called. */
export function isPublicHeader(name: string): boolean {
  return PUBLIC_HEADER.test(name);
}

/** Takes out what may be a secret in any text: a private key, and a URL's credentials and query. */
export function scrub(text: string): string {
  if (text.includes('PRIVATE KEY-----')) return REDACTED;
  if (!/[@=]/.test(text)) return text;
  // The parameters of an xdstp name are part of the name.
  const isName = text.includes('xdstp:');
  return text
    .replace(/\/\/[^/\s]*@/g, `//${REDACTED}@`)
    .replace(/([?&][^=?&#\s]+)=[^?&#\s]+/g, (all, name: string) =>
      isName && !namesCredential(name.slice(1)) ? all : `${name}=${REDACTED}`,
    );
}

/** JSON of a shape that we do not know: its keys, numbers and booleans stay, and its text goes. */
export function withoutText(json: unknown): unknown {
  if (typeof json === 'string') return REDACTED;
  if (Array.isArray(json)) return json.map(withoutText);
  if (!json || typeof json !== 'object') return json;
  return Object.fromEntries(Object.entries(json).map(([key, value]) => [key, withoutText(value)]));
}

/** For text that is worth showing as a rule, such as a runtime value, unless its name warns us. */
export function namesCredential(name: string): boolean {
  return CREDENTIAL.test(name);
}

/** `share` is from 0 to 1. Only none reads as 0%, and only all as 100%. */
export function percent(share: number): string {
  const value = share * 100;
  if (value > 99.9 && value < 100 - 1e-9) return '>99.9%';
  return `${Number(value.toPrecision(3))}%`;
}
