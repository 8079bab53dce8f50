// Routes and policies match a path as it was sent, but an application's router may be looser.
// Express ignores letter case and a final slash by default, and a file server ignores doubled
// slashes, so each would give the handler of `/admin` a request that no rule for `/admin` has seen.
import { matchesString } from '../resources/matchers';
import type { PathMatcher, Regex, StringMatcher } from '../resources/model/matchers';
import type { RouteMatch } from '../resources/model/routes';
import type { Chance } from '../util/environment';
import type { RouteRequest } from './request';
import { createRouteFinder } from './route-index';

export function foldPath(path: string): string {
  const lower = path.toLowerCase();
  return lower.includes('//') ? lower.replace(/\/{2,}/g, '/') : lower;
}

export function withOtherEnd(path: string): string {
  return path.endsWith('/') ? path.slice(0, -1) : `${path}/`;
}

/** Gives the matcher to try on a folded path. */
export function foldMatcher<Matcher extends StringMatcher | PathMatcher>(
  matcher: Matcher,
): Matcher {
  if (matcher.kind !== 'regex') {
    return { ...matcher, value: matcher.value.toLowerCase(), ignoreCase: false };
  }
  const { regex } = matcher;
  // Only an index reads the source, for the plain text that a match must have.
  const folded: Regex = Object.create(regex, {
    source: { value: regex.source.toLowerCase() },
    matches: { value: (text: string) => regex.matchesIgnoringCase(text) },
  }) as Regex;
  return { ...matcher, regex: folded };
}

/** A rule for all that is under `/admin/` is commonly meant to leave `/admin` itself open. */
export function coversEitherEnd({ kind }: StringMatcher | PathMatcher): boolean {
  return kind === 'exact' || kind === 'suffix' || kind === 'regex';
}

/** Fastify 4 takes all that follows a semicolon for the query. */
export function beforeSemicolon(path: string): string {
  return path.replace(/;.*/s, '');
}

/** Finds the route that a loose router would take a request for, if it misses that as it was sent. */
export type LooseFinder<Route> = (request: RouteRequest, chance: Chance) => Route | undefined;

type Matched = { readonly match: RouteMatch };

const testsMethod = ({ match }: Matched): boolean =>
  match.headers.some(({ name }) => name === ':method');

/** Gives undefined if no route depends on the path or the method. */
export function createLooseFinder<Route extends Matched>(
  routes: readonly Route[],
): LooseFinder<Route> | undefined {
  const isAny = ({ match: { path } }: Route): boolean =>
    path.kind === 'prefix' && ['', '/'].includes(path.value);
  if (routes.every(isAny) && !routes.some(testsMethod)) return undefined;
  const finder = createRouteFinder(
    routes.flatMap(route =>
      spellings(foldMatcher(route.match.path)).map(path => ({
        route,
        match: { ...route.match, path },
      })),
    ),
  );
  function find(request: RouteRequest, chance: Chance, path: string): Route | undefined {
    const route = finder.find(request, chance, path)?.route;
    // Routers answer HEAD with the handler for GET. A route that names methods has said otherwise.
    if (request.header(':method') === 'HEAD' && !(route && testsMethod(route))) {
      const header = (name: string): unknown => (name === ':method' ? 'GET' : request.header(name));
      const get = Object.create(request, { header: { value: header } }) as RouteRequest;
      const forGet = finder.find(get, chance, path)?.route;
      if (forGet && testsMethod(forGet)) return forGet;
    }
    return route && !matchesString(route.match.path, request.path) ? route : undefined;
  }
  return (request, chance) => {
    if (!request.isRoutedLoosely) return undefined;
    const path = foldPath(request.path);
    const route = find(request, chance, path);
    return route ?? (path.includes(';') ? find(request, chance, beforeSemicolon(path)) : undefined);
  };
}

function spellings(path: PathMatcher): PathMatcher[] {
  if (!coversEitherEnd(path)) return [path];
  if (path.kind !== 'regex') return [path, { ...path, value: withOtherEnd(path.value) }];
  const matches = (text: string): boolean => path.regex.matches(withOtherEnd(text));
  return [
    path,
    { ...path, regex: Object.create(path.regex, { matches: { value: matches } }) as Regex },
  ];
}
