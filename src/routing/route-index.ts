import { matchesString } from '../resources/matchers';
import type { RouteMatch } from '../resources/model/routes';
import type { Chance } from '../util/environment';
import { isUnconditional, meetsConditions } from './match';
import type { RouteRequest } from './request';

/** Below this, trying each route in turn is as quick as an index, and takes no memory. */
const MIN_INDEXED_ROUTES = 4;
const MAX_REMEMBERED_PATHS = 2048;
const MAX_REMEMBERED_PATH_LENGTH = 256;

type Matched = { readonly match: RouteMatch };

export interface RouteFinder<Route extends Matched> {
  /**
   * The first route that matches. `path` is what path matchers see, if not all of the request's.
   */
  find(request: RouteRequest, chance: Chance, path?: string): Route | undefined;
}

export function createRouteFinder<Route extends Matched>(
  routes: readonly Route[],
): RouteFinder<Route> {
  return routes.length < MIN_INDEXED_ROUTES ? new RouteList(routes) : new RouteIndex(routes);
}

class RouteList<Route extends Matched> implements RouteFinder<Route> {
  constructor(private readonly routes: readonly Route[]) {}

  find(request: RouteRequest, chance: Chance, path = request.path): Route | undefined {
    for (const route of this.routes) {
      const { match } = route;
      if (matchesString(match.path, path) && meetsConditions(match, request, chance)) {
        return route;
      }
    }
    return undefined;
  }
}

/**
 * Routes in a row. If each needs an exact value of one header, it is looked up, not tried in turn.
 */
class Step<Route extends Matched> {
  private readonly header: string | undefined;
  private readonly all: Route[] = [];
  private readonly byValue = new Map<string | undefined, Route[]>();

  constructor(first: Route) {
    this.header = exactHeaderOf(first)?.name;
    this.add(first);
  }

  /** False if the route does not belong with the others. */
  add(route: Route): boolean {
    const { name, value } = exactHeaderOf(route) ?? {};
    if (name !== this.header) return false;
    this.all.push(route);
    if (!this.byValue.get(value)?.push(route)) this.byValue.set(value, [route]);
    return true;
  }

  routesFor(request: RouteRequest): readonly Route[] | undefined {
    const value = this.header && request.header(this.header);
    // It may have come on several lines, each of which can match.
    if (value?.includes(',')) return this.all;
    return this.byValue.get(value);
  }
}

function exactHeaderOf({ match }: Matched): { name: string; value: string } | undefined {
  for (const { name, test, invert, missingIsEmpty } of match.headers) {
    const isExact = test.kind === 'exact' && !test.ignoreCase && !invert && !missingIsEmpty;
    if (isExact) return { name, value: test.value };
  }
  return undefined;
}

/** Finds the routes for a path without looking at those for other paths, and remembers them. */
class RouteIndex<Route extends Matched> implements RouteFinder<Route> {
  /** Route positions by their path or prefix, in lower case. */
  private readonly byText = new Map<string, number[]>();
  private readonly prefixLengths = new Set<number>();
  private readonly regexes: number[] = [];
  private readonly remembered = new Map<string, readonly Step<Route>[]>();
  private readonly byStem = new Map<string, readonly Step<Route>[]>();

  constructor(private readonly routes: readonly Route[]) {
    routes.forEach(({ match: { path } }, position) => {
      if (path.kind === 'regex') return void this.regexes.push(position);
      const text = foldCase(path.value);
      if (path.kind !== 'exact') this.prefixLengths.add(text.length);
      const positions = this.byText.get(text);
      if (positions) positions.push(position);
      else this.byText.set(text, [position]);
    });
  }

  find(request: RouteRequest, chance: Chance, path = request.path): Route | undefined {
    for (const step of this.remembered.get(path) ?? this.stepsFor(path)) {
      const routes = step.routesFor(request);
      if (!routes) continue;
      for (const route of routes) {
        if (meetsConditions(route.match, request, chance)) return route;
      }
    }
    return undefined;
  }

  private stepsFor(path: string): readonly Step<Route>[] {
    const text = foldCase(path);
    const lengths = [...this.prefixLengths].filter(length => length < text.length);
    const known = [...lengths, text.length].filter(length =>
      this.byText.has(text.slice(0, length)),
    );
    // HTTP paths hold ids and seldom repeat, but only a regex looks further than the longest of
    // these.
    const longest = known.reduce((a, b) => Math.max(a, b), 0);
    const sharesStem = this.regexes.length === 0 && text.length === path.length;
    const stem = path.slice(0, longest) + boundaryOf(path[longest]);
    let steps = sharesStem ? this.byStem.get(stem) : undefined;
    if (!steps) {
      const positions = known.flatMap(length => this.byText.get(text.slice(0, length)) ?? []);
      steps = this.stepsAmong(positions.concat(this.regexes), path);
      if (sharesStem) remember(this.byStem, stem, steps);
    }
    remember(this.remembered, path, steps);
    return steps;
  }

  /** Those whose path matches, in order, as far as the first that needs nothing else. */
  private stepsAmong(positions: number[], path: string): readonly Step<Route>[] {
    const found: Step<Route>[] = [];
    for (const position of positions.sort((a, b) => a - b)) {
      const route = this.routes[position];
      if (!route || !matchesString(route.match.path, path)) continue;
      if (!found.at(-1)?.add(route)) found.push(new Step(route));
      if (isUnconditional(route.match)) break;
    }
    return found;
  }
}

/**
 * All that a matcher may ask of what follows its text: is it the end, a slash, or anything else?
 */
function boundaryOf(next: string | undefined): string {
  if (next === undefined) return '$';
  return next === '/' ? '/' : '*';
}

function remember<T>(cache: Map<string, T>, key: string, steps: T): void {
  if (cache.size >= MAX_REMEMBERED_PATHS) cache.clear();
  if (key.length <= MAX_REMEMBERED_PATH_LENGTH) cache.set(key, steps);
}

/**
 * A final sigma is the one letter whose lower case depends on what follows, as a prefix's must not.
 */
function foldCase(text: string): string {
  return text.toLowerCase().replaceAll('ς', 'σ');
}
