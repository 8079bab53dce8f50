// Linkerd takes the best match of all, and our router the first. These sort one into the other.
import { matchesString } from '../../resources/matchers';
import type { PathMatcher, StringMatcher, ValueMatcher } from '../../resources/model/matchers';
import type { RouteCondition, RouteMatch } from '../../resources/model/routes';
import { token } from '../../resources/route/reading';
import { NONE, type Validation } from '../../resources/validation';
import { describeValue } from '../../routing/describe';
import { quote } from '../../util/text';
import { asBuffer } from '../../wire/scalars';
import { type Check, readMethod } from './check';
import { literalPrefixOf, readPolicyRegex } from './regex';
import type * as wire from './wire';

interface AnyRoute {
  readonly hosts: readonly wire.HostMatch[];
  readonly rules: readonly { readonly matches: readonly (wire.HttpMatch | wire.GrpcMatch)[] }[];
}

interface Ranked<T> {
  readonly match: RouteMatch;
  readonly value: T;
  /** How much of the path the match's prefix covers. Unset if it is not by prefix. */
  readonly prefixLength?: number | undefined;
}

interface Candidate {
  readonly match: RouteMatch;
  /** Ranks are compared from the left, and the higher wins. */
  readonly rank: readonly number[];
  readonly prefixLength?: number;
  /** Set if the match could not be read, and this takes all that it might have taken. */
  readonly problem?: string;
}

interface Reader<T, R extends AnyRoute> {
  /** This is called once for each rule, however many matches the rule has. */
  readonly read: (rule: R['rules'][number], route: R) => T;
  /** What a match that cannot be evaluated leads to. Without it, such a match throws. */
  readonly failing?: (problem: string) => T;
  /** The host of a request that has no `:authority`, as a gRPC channel's call does not. */
  readonly authority?: string;
}

/** Each host of a route is tried with each match, so a small message can ask for a great many. */
const MAX_MATCHES = 100_000;
/** The rank of a path that is matched from end to end, which no shorter prefix can reach. */
const WHOLE = Number.MAX_SAFE_INTEGER;
const ANY_PATH: PathMatcher = { kind: 'prefix', value: '', ignoreCase: false };

export const ANY_REQUEST: RouteMatch = {
  path: ANY_PATH,
  headers: NONE,
  query: NONE,
  grpcOnly: false,
  fraction: 1,
};

/** The rules' matches in an order in which the first to match is the one Linkerd would choose. */
export function rankRoutes<T, R extends AnyRoute = AnyRoute>(
  routes: readonly R[],
  kind: 'http' | 'grpc',
  check: Check,
  { read, failing, authority = '' }: Reader<T, R>,
): Ranked<T>[] {
  const all: (Candidate & Ranked<T>)[] = [];
  check.each('routes', routes, route => {
    const hosts = check.each('hosts', route.hosts, host => readHost(host, authority, check));
    check.each('rules', route.rules, rule => {
      const value = read(rule, route);
      const candidates = readMatches(rule.matches, kind, check, failing !== undefined);
      if (all.length + candidates.length * hosts.length > MAX_MATCHES) {
        check.reject('', `takes the routes over the limit of ${MAX_MATCHES} matches`);
      }
      for (const host of hosts.length > 0 ? hosts : [undefined]) {
        for (const candidate of candidates) {
          const match = withConditions(candidate.match, host ? [host.condition] : NONE);
          const rank = [...(host?.rank ?? [0, 0]), ...candidate.rank];
          const failure = candidate.problem ? failing?.(candidate.problem) : undefined;
          all.push({ ...candidate, match, rank, value: failure ?? value });
        }
      }
    });
  });
  const ranked = kind === 'http' ? withWholePrefixes(all) : all;
  // The sort is stable, so ties go to the earliest.
  return ranked
    .sort((a, b) => compare(b.rank, a.rank))
    .map(({ match, value, prefixLength }) => ({ match, value, prefixLength }));
}

/** A prefix that is a whole path ties with an exact or regex match, so it is listed as one too. */
function withWholePrefixes<C extends Candidate>(all: C[]): C[] {
  if (all.every(({ prefixLength }) => prefixLength !== undefined)) return all;
  return all.flatMap(candidate => {
    const { match, rank, prefixLength } = candidate;
    if (!prefixLength || match.path.kind === 'regex') return candidate;
    const path = { kind: 'exact', value: match.path.value || '/', ignoreCase: false } as const;
    return [{ ...candidate, match: { ...match, path }, rank: rank.with(2, WHOLE) }, candidate];
  });
}

function readMatches(
  matches: AnyRoute['rules'][number]['matches'],
  kind: 'http' | 'grpc',
  check: Check,
  contains: boolean,
): readonly Candidate[] {
  if (matches.length === 0) {
    const match = ANY_REQUEST;
    return [kind === 'http' ? { match, rank: [1], prefixLength: 1 } : { match, rank: [] }];
  }
  const read = (match: wire.HttpMatch | wire.GrpcMatch): Candidate =>
    kind === 'http' ? readHttp(match as wire.HttpMatch, check) : readGrpc(match, check);
  return check.each('matches', matches, match =>
    contains
      ? check.tolerate(
          'the requests that it might match fail',
          () => read(match),
          problem => ({ ...read(withoutRegexes(match)), problem }),
        )
      : read(match),
  );
}

/** A match of the same rank that takes all that `match` could, whatever its regexes mean. */
function withoutRegexes<M extends wire.HttpMatch | wire.GrpcMatch>(match: M): M {
  const widen = <V extends { regex?: string | null }>(value: V): V =>
    value.regex ? { ...value, regex: `${literalPrefixOf(value.regex)}(?s:.*)` } : value;
  const headers = match.headers.map(widen);
  if (!('queryParams' in match)) return { ...match, headers };
  const { path, queryParams } = match;
  return { ...match, headers, path: path && widen(path), queryParams: queryParams.map(widen) };
}

function readHttp(message: wire.HttpMatch, check: Check): Candidate {
  const headers = check.each('headers', message.headers, header => readHeader(header, check));
  const query = check.each('query_params', message.queryParams, each => readQuery(each, check));
  const method = message.method ? [methodIs(readMethod(message.method, check))] : NONE;
  const { path, prefixLength } = readPath(message.path, check);
  return {
    match: withConditions({ ...ANY_REQUEST, path, headers }, [...method, ...query]),
    rank: [prefixLength ?? WHOLE, headers.length, query.length, method.length],
    ...(prefixLength !== undefined && { prefixLength }),
  };
}

function readPath(
  message: wire.HttpMatch['path'],
  check: Check,
): { path: PathMatcher; prefixLength?: number } {
  if (!message || message.prefix === '/') return { path: ANY_PATH, prefixLength: 1 };
  if (message.kind === 'exact') {
    return { path: { kind: 'exact', value: message.exact ?? '', ignoreCase: false } };
  }
  if (message.kind === 'regex') {
    const regex = readPolicyRegex('path.regex', message.regex ?? '', check);
    return { path: { kind: 'regex', regex } };
  }
  const prefix = message.prefix ?? check.reject('path', 'has none of exact, prefix and regex');
  let prefixLength = prefix.length;
  while (prefix[prefixLength - 1] === '/') prefixLength--;
  const value = prefix.slice(0, prefixLength);
  return { path: { kind: 'segments', value, ignoreCase: false }, prefixLength };
}

function readGrpc(message: wire.GrpcMatch, check: Check): Candidate {
  const { service, method } = message.rpc ?? check.reject('rpc', 'is required');
  const headers = check.each('headers', message.headers, header => readHeader(header, check));
  const value = service ? `/${service}/${method}` : '/';
  const kind = service && method ? 'segments' : 'prefix';
  const path = { kind, value, ignoreCase: false } as const;
  const conditions = [methodIs('POST')];
  if (!service) {
    conditions.push({
      description: method ? `gRPC method is ${quote(method)}` : 'any gRPC method',
      matches(request) {
        const called = request.path.split('/', 3)[2];
        return method ? called === method : called !== undefined;
      },
    });
  }
  return {
    match: { ...ANY_REQUEST, path, headers, conditions },
    rank: [service.length, method.length, headers.length],
  };
}

function readHeader(message: wire.HeaderMatch, check: Check): ValueMatcher {
  const name = token('name', message.name, check).toLowerCase();
  if (!message.value) check.reject('', 'has neither exact nor regex');
  const test: ValueMatcher['test'] = message.exact
    ? { kind: 'exact', value: asBuffer(message.exact).toString('latin1'), ignoreCase: false }
    : { kind: 'regex', regex: readPolicyRegex('regex', message.regex ?? '', check) };
  return { name, test, invert: false, missingIsEmpty: false, eachLine: true };
}

function withConditions(match: RouteMatch, more: readonly RouteCondition[]): RouteMatch {
  if (more.length === 0) return match;
  return { ...match, conditions: [...more, ...(match.conditions ?? NONE)] };
}

function compare(a: readonly number[], b: readonly number[]): number {
  for (let i = 0; i < Math.max(a.length, b.length); i++) {
    const difference = (a[i] ?? 0) - (b[i] ?? 0);
    if (difference !== 0) return difference;
  }
  return 0;
}

// The rest are conditions that Linkerd can put on a request, and Envoy's matchers cannot.

/** A gRPC channel's calls have no `:method` yet. */
export function methodIs(method: string): RouteCondition {
  return {
    description: `method is ${quote(method)}`,
    matches: request => (request.header(':method') ?? 'POST') === method,
  };
}

interface RankedName {
  /** Any exact name outranks any suffix, and a longer one a shorter. */
  readonly rank: readonly [kind: number, length: number];
  readonly pattern: string;
  readonly matches: (name: string) => boolean;
}

/** A request's host and a TLS handshake's server name are matched alike. */
function readName(message: wire.HostMatch, check: Validation): RankedName {
  if (!message.match) check.reject('', 'has neither exact nor suffix');
  const isExact = message.match === 'exact';
  const labels = message.suffix?.reverseLabels.toReversed() ?? [];
  const text = (message.exact ?? labels.map(label => `.${label}`).join('')).toLowerCase();
  return {
    rank: [isExact ? 2 : 1, text.length],
    pattern: isExact ? text : `*${text}`,
    matches(given) {
      const name = given.endsWith('.') && !text.endsWith('.') ? given.slice(0, -1) : given;
      return isExact ? name === text : name.endsWith(text);
    },
  };
}

function readHost(
  message: wire.HostMatch,
  authority: string,
  check: Validation,
): Pick<RankedName, 'rank'> & { readonly condition: RouteCondition } {
  const { rank, pattern, matches } = readName(message, check);
  return {
    rank,
    condition: {
      description: `host is ${quote(pattern)}`,
      matches: request =>
        matches((request.header(':authority') ?? authority).replace(/:\d*$/, '').toLowerCase()),
    },
  };
}

/** The index of the route that Linkerd would choose for a server name, or -1 if none matches. */
export function chooseTlsRoute(
  routes: readonly wire.TlsRoute[],
  serverName: string,
  check: Validation,
): number {
  const matching = check.each('routes', routes, ({ snis }, index) => {
    const names = check.each('snis', snis, sni => readName(sni, check));
    if (names.length === 0) return [{ index, rank: [0, 0] as const }];
    return names.filter(name => name.matches(serverName)).map(({ rank }) => ({ index, rank }));
  });
  // The sort is stable, so ties go to the earliest.
  return matching.flat().sort((a, b) => compare(b.rank, a.rank))[0]?.index ?? -1;
}

/** Unlike Envoy, Linkerd decodes the query, and takes any value of a repeated parameter. */
function readQuery(message: wire.QueryMatch, check: Validation): RouteCondition {
  const { name } = message;
  if (!name) check.reject('name', 'is required');
  if (!message.value) check.reject('', 'has neither exact nor regex');
  const test: StringMatcher =
    message.value === 'regex'
      ? { kind: 'regex', regex: readPolicyRegex('regex', message.regex ?? '', check, true) }
      : { kind: 'exact', value: message.exact ?? '', ignoreCase: false };
  return {
    description: describeValue('query', { name, test, invert: false, missingIsEmpty: false }),
    matches(request) {
      const values = new URLSearchParams(searchOf(request.header(':path'))).getAll(name);
      return values.some(value => matchesString(test, value));
    },
  };
}

/** The query of a request's target with its `?`, or an empty string. */
export function searchOf(target = ''): string {
  const mark = target.indexOf('?');
  return mark < 0 ? '' : target.slice(mark);
}
