// Which routes take a request, and why the others do not. Fractions are added up, never drawn.
import type { ValueMatcher } from '../../resources/model/matchers';
import type { Route, RouteMatch } from '../../resources/model/routes';
import { matchesString } from '../../resources/string-match';
import { describeMatch, describeValue } from '../../routing/describe';
import { matchesHeader, matchesValue, meetsConditions } from '../../routing/match';
import type { RouteRequest } from '../../routing/request';
import type { RuntimeSnapshot } from '../../util/environment';
import type { PassedRoute } from './types';

const MAX_PASSED_OVER = 20;
const OTHER_PATH = 'the path does not match';

export interface Taker {
  readonly index: number;
  readonly route: Route;
  readonly share: number;
}

export interface RouteOutcome {
  readonly takers: readonly Taker[];
  /** The share of requests that no route takes. */
  readonly left: number;
  readonly passedOver: readonly PassedRoute[];
  readonly omitted: number;
}

/** `path` is what path matchers see. */
export function tryRoutes(
  routes: readonly Route[],
  request: RouteRequest,
  path: string,
  runtime: RuntimeSnapshot | undefined,
): RouteOutcome {
  const takers: Taker[] = [];
  const near: Miss[] = [];
  const far: Miss[] = [];
  let left = 1;
  for (const [index, route] of routes.entries()) {
    const { match } = route;
    if (!matchesString(match.path, path)) {
      far.push({ index, route, why: OTHER_PATH });
      continue;
    }
    const key = match.fractionKey;
    const fraction = Math.min((key ? runtime?.fraction(key) : undefined) ?? match.fraction, 1);
    const why = whyNot(match, request) ?? (fraction > 0 ? undefined : 'its fraction is 0%');
    if (why) {
      near.push({ index, route, why });
      continue;
    }
    takers.push({ index, route, share: left * fraction });
    left *= 1 - fraction;
    if (fraction === 1) break;
  }
  const misses = near.concat(far);
  const passedOver = misses
    .slice(0, MAX_PASSED_OVER)
    .sort((a, b) => a.index - b.index)
    .map(({ index, route: { name, match }, why }) => ({
      index,
      name,
      match: describeMatch(match),
      why,
    }));
  return { takers, left, passedOver, omitted: misses.length - passedOver.length };
}

interface Miss {
  readonly index: number;
  readonly route: Route;
  readonly why: string;
}

/** The first condition that fails, of those besides the path and the fraction. */
function whyNot(match: RouteMatch, request: RouteRequest): string | undefined {
  const certain = { ...match, fraction: 1, fractionKey: undefined };
  if (meetsConditions(certain, request, { random: () => 0 })) return undefined;
  const header = match.headers.find(each => !matchesHeader(each, request));
  if (header) return unmet('header', header, request.header(header.name));
  const query = match.query.find(each => !matchesValue(each, request.queryParameter(each.name)));
  if (query) return unmet('query', query, request.queryParameter(query.name));
  if (match.grpcOnly && !request.isGrpc) return 'it takes only gRPC calls';
  if (match.httpOnly && request.scheme === undefined) return 'gRPC calls pass over it';
  return 'the request meets `require_tls`';
}

/** The request's own value is never repeated. */
function unmet(what: 'header' | 'query', matcher: ValueMatcher, found: string | undefined): string {
  const has = matcher.test.kind === 'present' ? 'has it' : 'has another value';
  return `it applies if ${describeValue(what, matcher)}, and the request ${found === undefined ? 'lacks it' : has}`;
}
