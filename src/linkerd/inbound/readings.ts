// A route is matched against the path as it was sent, but the application's router may read that
// path otherwise. These are the readings that routers are known to make.
import type { InboundRequest } from '../../inbound/request';
import type { PathMatcher } from '../../resources/model/matchers';

/** No encoder writes a path that has more, and these bound what a caller can make us spend. */
const MAX_READINGS = 32;
const MAX_TOTAL_LENGTH = 64 * 1024;
const PLAIN = /^(?:\/(?![./])[^%\\;/]*)*$/;
const AUTHORITY = /^(?:[\w.~-]*|\[[\da-f:.]+\])(?::\d*)?$/i;
const NOT_IN_PATH = /[^!-~]|%00/;

/** Says why there is no telling how a handler would read the path or the host, if that is so. */
export function ambiguityOf({
  path,
  search,
  authority,
  headers,
}: InboundRequest): string | undefined {
  if (NOT_IN_PATH.test(path)) return 'its path has a character that is not allowed';
  if (!path.startsWith('/') || (path + search).includes('#')) return 'its target is not a path';
  const hosts = [...headers.all(':authority'), ...headers.all('host')];
  if (hosts.some(host => host !== authority)) return 'it names two hosts';
  return AUTHORITY.test(authority) ? undefined : 'its host is malformed';
}

const decode = (escape: string): string => String.fromCharCode(parseInt(escape.slice(1), 16));

const STEPS: readonly ((path: string) => string)[] = [
  path =>
    path.replace(/%[2-7][\da-f]/gi, escape =>
      /[\w.~-]/.test(decode(escape)) ? decode(escape) : escape,
    ),
  path => path.replace(/%2f|%5c/gi, decode),
  path => path.replaceAll('\\', '/'),
  path => path.replace(/\/{2,}/g, '/'),
  path => (/\/\.\.?(\/|$)/.test(path) ? new URL(`http://host${path}`).pathname : path),
  // `new URL` takes what follows two leading slashes for a host.
  path => path.replace(/^\/{2,}[^/]*\/?/, '/'),
  // Some routers begin the query at a semicolon, and others drop a segment's parameters.
  path => path.replace(/;.*/s, ''),
  path => path.replace(/(?:;|%3b)[^/]*/gi, ''),
];

/**
 * Lists what `path` becomes under any of the steps in any order, itself first. Gives undefined if
 * there are too many to judge.
 */
export function readingsOf(path: string): readonly string[] | undefined {
  if (PLAIN.test(path)) return [path];
  const readings = new Set([path]);
  for (const reading of readings) {
    for (const step of STEPS) readings.add(step(reading));
    if (readings.size > Math.min(MAX_READINGS, MAX_TOTAL_LENGTH / path.length)) return undefined;
  }
  return [...readings];
}

const withoutEndSlash = (path: string): string => (path.endsWith('/') ? path.slice(0, -1) : path);

/**
 * Like `matcher`, for a router that ignores letter case and a trailing slash, as Express does by
 * default. `foldCase` compiles a regex so.
 */
export function looseMatcherOf(
  matcher: PathMatcher,
  foldCase: (source: string) => { matches(text: string): boolean },
): (path: string) => boolean {
  if (matcher.kind === 'regex') {
    const regex = foldCase(matcher.regex.source);
    return path =>
      regex.matches(withoutEndSlash(path)) || regex.matches(`${withoutEndSlash(path)}/`);
  }
  const value = matcher.value.toLowerCase();
  const whole = `${withoutEndSlash(value)}/`;
  if (matcher.kind === 'exact') return path => `${withoutEndSlash(path).toLowerCase()}/` === whole;
  const start = matcher.kind === 'segments' ? whole : value;
  return path => `${path.toLowerCase()}/`.startsWith(start);
}
