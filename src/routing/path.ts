// Routes, RBAC and the backend must all read a path the same way. One that could be read in two
// ways is made plain if the Listener asks for that, and is otherwise refused: rewriting it unasked
// would take it past whatever judged it before us, such as the host application's middleware.
import type { PathSettings } from '../resources/model/http-settings';

export type PathVerdict =
  | { readonly path: string; readonly redirect: boolean }
  /** What the path has, to follow "has". */
  | { readonly problem: string };

const SUSPECT = /[%\\"<>^`{|}]|\/[./]|[^!-~]/;
const ESCAPE = /%([0-9a-f]{2})/gi;
const BROKEN_ESCAPE = /%(?![0-9a-f]{2})/i;
const ESCAPED_SLASH = /%2f|%5c/gi;
const UNSAFE = /["<>^`{|}]/g;
const UNRESERVED = /[\w.~-]/;
/** No encoder escapes a letter or a digit, so whoever does is hiding it. */
const ESCAPED_ALPHANUMERIC = /%(3\d|[46][1-9a-f]|[57][\da])/i;
/** Servlet containers drop a segment's `;parameters` before they resolve it. */
const DOT_SEGMENT = /\/\.\.?($|[/;]|%3b)/i;

const decode = (escape: string): string => String.fromCharCode(parseInt(escape.slice(1), 16));

/**
 * `given` begins with a slash, and has no query or fragment. A path that `isOwn` is on its way out of
 * an application that had a sidecar, and its endpoint is left to judge it.
 */
export function normalizePath(
  given: string,
  settings: PathSettings,
  { keepsEmptySegments = false, isOwn = false } = {},
): PathVerdict {
  if (!SUSPECT.test(given)) return { path: given, redirect: false };
  const { normalize, mergeSlashes, escapedSlashes = 'reject' } = settings;
  if (/[^!-~]|%00/.test(given)) return { problem: 'a character that is not allowed' };
  if (!normalize && !isOwn && ESCAPED_ALPHANUMERIC.test(given)) {
    return { problem: 'an escaped letter or digit, and `normalize_path` is not set' };
  }
  let path = given.replace(ESCAPE, escape => {
    const character = decode(escape);
    return UNRESERVED.test(character) ? character : escape;
  });
  // Decoding `%2%65` would leave `%2e`, for the backend to decode again.
  if (path !== given && BROKEN_ESCAPE.test(given)) return { problem: 'a broken escape' };

  const unescaped = path.replace(ESCAPED_SLASH, decode);
  const hasEscapedSlash = unescaped !== path;
  if (hasEscapedSlash && escapedSlashes === 'reject') {
    return { problem: 'an escaped slash, which `path_with_escaped_slashes_action` does not allow' };
  }
  if (escapedSlashes !== 'keep') path = unescaped;
  if (normalize) path = removeDotSegments(path.replaceAll('\\', '/').replace(UNSAFE, encodeURI));
  if (mergeSlashes) path = path.replace(/\/{2,}/g, '/');

  const verdict = { path, redirect: hasEscapedSlash && escapedSlashes === 'redirect' };
  if (isOwn) return verdict;
  if (path.includes('\\')) return { problem: 'a backslash, and `normalize_path` is not set' };
  // To a URL parser, what follows two slashes at the start is a host.
  if (keepsEmptySegments ? path.startsWith('//') : path.includes('//'))
    return { problem: 'a doubled slash, and `merge_slashes` is not set' };
  if (DOT_SEGMENT.test(path.replace(ESCAPED_SLASH, '/'))) {
    return { problem: 'a dot segment that `normalize_path` has not resolved' };
  }
  return verdict;
}

/** RFC 3986, section 5.2.4. */
function removeDotSegments(path: string): string {
  const segments = path.split('/').slice(1);
  const kept: string[] = [];
  segments.forEach((segment, index) => {
    if (segment === '..') kept.pop();
    if (segment !== '.' && segment !== '..') kept.push(segment);
    else if (index === segments.length - 1) kept.push('');
  });
  return `/${kept.join('/')}`;
}
