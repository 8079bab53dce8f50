// A service profile's routes and splits. Linkerd's validator lets through parts that cannot be
// used, and a sidecar does without each of them, so we do too.
import type { Route, RouteCondition, RouteMatch } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import { SlidingCount } from '../../util/sliding-count';
import { listSome, quote } from '../../util/text';
import { GRPC_FAILURES } from '../balancing/failure-accrual';
import type { Backends } from './backends';
import { type Check, readMethod, readStatus } from './check';
import { ANY_REQUEST, methodIs } from './match';
import { readProfileRegex } from './regex';
import { checkChoices, type Choice, httpRetry, type Limits, NO_LIMITS, routeOf } from './rule';
import type * as wire from './wire';

interface ResponseClass {
  readonly isFailure: boolean;
  readonly matches: (status: number) => boolean;
}

const MAX_BODY_BYTES = 64 * 1024;
const MAX_RATIO = 1000;
const IP_TARGET = /^(?:[\d.]+|\[.*\])(:\d+)?$/;
const FAILURES = new Set([...GRPC_FAILURES].map(String));

/** A profile is translated again when its target's policy changes, which must not refill these. */
const budgets = new WeakMap<object, RetryBudget>();

const nothing = (): [] => [];

export function readProfile(
  target: string,
  profile: wire.Profile | undefined,
  backends: Backends,
  check: Check,
): Route[] {
  if (profile) check.tolerate('nothing is retried', () => prepareBudget(profile, check), nothing);
  const choices = readChoices(target, profile, backends, check);
  const route = (name: string, match: RouteMatch, limits: Limits): Route =>
    routeOf(target, match, { name, choices, limits, skipsEmpty: true });
  const listed = !profile || profile.opaqueProtocol ? NONE : profile.routes;
  checkChoices(listed.length * choices.length, check);
  const readRoute = (message: wire.ProfileRoute): Route => {
    const condition = message.condition ?? check.reject('condition', 'is required');
    const test = check.within('condition', () => readCondition(condition, check));
    const limits = readLimits(message, profile?.retryBudget, check);
    const labels = message.metricsLabels;
    const match = { ...ANY_REQUEST, conditions: [test] };
    return { ...route(labels['route'] ?? '', match, limits), labels };
  };
  const routes = check.each('routes', listed, message =>
    check.tolerate('the route is left out', () => readRoute(message), nothing),
  );
  return [...routes.flat(), route('default', ANY_REQUEST, NO_LIMITS)];
}

/** The one route of a connection that is not read as HTTP. */
export function readConnectionProfile(
  target: string,
  profile: wire.Profile | undefined,
  backends: Backends,
  check: Check,
): Route {
  const choices = readChoices(target, profile, backends, check);
  const rule = { name: 'default', choices, limits: NO_LIMITS, skipsEmpty: true };
  return routeOf(target, ANY_REQUEST, rule);
}

function readChoices(
  target: string,
  profile: wire.Profile | undefined,
  backends: Backends,
  check: Check,
): Choice[] {
  const only = (cluster: string): Choice[] => [{ cluster, weight: 1, steps: NONE }];
  if (profile?.endpoint) {
    // The controller ties a pod's profile to the address that its name had at first, and reports
    // whoever holds that address afterwards. `Get` follows the pod.
    if (!IP_TARGET.test(target)) return only(backends.get(target));
    return only(backends.fixed('endpoint', profile.endpoint, check));
  }
  const overrides = profile?.dstOverrides ?? NONE;
  const split = check.each('dst_overrides', overrides, ({ authority, weight }) => {
    if (weight === 0) return [];
    if (!authority) {
      check.skip('authority (which is empty)');
      return [];
    }
    // A profile's author may end a name with a dot, which `Get` refuses.
    const path = authority.replace(/\.(?=(:\d+)?$)/, '');
    return [{ cluster: backends.get(path), weight, steps: NONE }];
  });
  const choices = split.flat();
  return choices.length > 0 ? choices : only(backends.get(serviceOf(target, profile)));
}

/** A target that is an IP address, which `Get` refuses, has its Service's name from its profile. */
function serviceOf(target: string, profile: wire.Profile | undefined): string {
  const address = IP_TARGET.exec(target);
  const name = profile?.fullyQualifiedName;
  return address && name ? name + (address[1] ?? '') : target;
}

function readCondition(message: wire.RequestMatch, check: Check): RouteCondition {
  const { all, any, not, path, method } = message;
  if (method) return methodIs(readMethod(method, check));
  if (path) {
    const source = path.regex.trim();
    const matches = readProfileRegex('path.regex', source, check);
    return { description: `path matches ${quote(source)}`, matches: ({ path }) => matches(path) };
  }
  if (not) {
    const inner = check.within('not', () => readCondition(not, check));
    return { description: `not ${inner.description}`, matches: request => !inner.matches(request) };
  }
  const kind = all ? 'all' : 'any';
  const { matches } = all ?? any ?? check.reject('', 'is empty');
  const parts = check.each(`${kind}.matches`, matches, each => readCondition(each, check));
  return {
    description: `${kind} of (${listSome(parts, part => part.description)})`,
    matches: all
      ? request => parts.every(part => part.matches(request))
      : request => parts.some(part => part.matches(request)),
  };
}

function readLimits(
  route: wire.ProfileRoute,
  given: wire.Profile['retryBudget'],
  check: Check,
): Limits {
  const readTimeout = (): number => check.duration('timeout', route.timeout) ?? 0;
  const answerTimeoutMs = check.tolerate('the route has no timeout', readTimeout, () => 0);
  const limits = { ...NO_LIMITS, http: { plain: true, answerTimeoutMs } };
  const classes = check
    .each('response_classes', route.responseClasses, ({ condition, isFailure }) => {
      const read = (): ResponseClass => {
        if (!condition) return check.reject('condition', 'is required');
        return { isFailure, matches: check.within('condition', () => readClass(condition, check)) };
      };
      return check.tolerate('the class is left out', read, nothing);
    })
    .flat();
  if (!route.isRetryable) return limits;
  const budget = given && budgets.get(given);
  if (!budget) {
    if (!given) check.skip('is_retryable (with no retry_budget)');
    return limits;
  }
  const retry = httpRetry(Number.MAX_SAFE_INTEGER, 0, {
    coversResponse: (status, grpcStatus) =>
      classes.find(({ matches }) => matches(status))?.isFailure ??
      (grpcStatus === undefined ? status >= 500 && status < 600 : FAILURES.has(grpcStatus)),
    coversLoss: () => false,
    delayMs: () => 0,
    budget,
  });
  return { ...limits, http: { ...limits.http, retry }, bufferLimitBytes: MAX_BODY_BYTES };
}

function readClass(message: wire.ResponseMatch, check: Check): (status: number) => boolean {
  const { all, any, not, status: range } = message;
  if (range) {
    // A range with one end is that one status.
    const min = readStatus('status.min', range.min || range.max, check, 100);
    const max = readStatus('status.max', range.max || range.min, check, min);
    return status => status >= min && status <= max;
  }
  if (not) {
    const inner = check.within('not', () => readClass(not, check));
    return status => !inner(status);
  }
  const { matches } = all ?? any ?? check.reject('', 'is empty');
  const field = all ? 'all.matches' : 'any.matches';
  const parts = check.each(field, matches, each => readClass(each, check));
  if (all && parts.length > 0) return status => parts.every(part => part(status));
  return status => parts.some(part => part(status));
}

function prepareBudget({ retryBudget: given, routes }: wire.Profile, check: Check): void {
  if (!given || budgets.has(given) || !routes.some(route => route.isRetryable)) return;
  const { retryRatio: ratio, minRetriesPerSecond } = given;
  if (!(ratio >= 0 && ratio <= MAX_RATIO)) {
    check.reject('retry_budget.retry_ratio', `is ${ratio}, not from 0 to ${MAX_RATIO}`);
  }
  const ttlMs = check.duration('retry_budget.ttl', given.ttl) ?? 0;
  if (ttlMs < 1000 || ttlMs > 60_000) check.reject('retry_budget.ttl', 'is not from 1 s to 60 s');
  budgets.set(given, new RetryBudget(ratio, minRetriesPerSecond, ttlMs));
}

/** A share of the requests within a window may be retried, with a reserve for when there are few. */
class RetryBudget {
  private readonly requests: SlidingCount;
  private readonly retries: SlidingCount;

  constructor(
    readonly ratio: number,
    readonly perSecond: number,
    readonly windowMs: number,
  ) {
    this.requests = new SlidingCount(windowMs);
    this.retries = new SlidingCount(windowMs);
  }

  earn(now: number): void {
    this.requests.add(1, now);
  }

  spend(now: number): boolean {
    const reserve = (this.perSecond * this.windowMs) / 1000;
    const allowed = reserve + this.ratio * this.requests.add(0, now);
    // The ratio comes as a 32-bit float, which may fall just short of what was meant.
    if (this.retries.add(0, now) + 1 > allowed * (1 + 1e-6)) return false;
    this.retries.add(1, now);
    return true;
  }
}
