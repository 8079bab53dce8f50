// Which requests share a limiter. They are kept by name, so that they outlive a resource's
// versions.
import type { Regex } from '../../resources/model/matchers';
import type { FilterOverrides, Route } from '../../resources/model/routes';
import type { Exchange } from '../filter';
import { Limiter, type Limits } from './limiter';

const MIN_SWEEP_SIZE = 64;

interface Scope {
  readonly limiters: Map<string, Limiter>;
  sweepAt: number;
}

/** By client, or by connection. */
const scopes = new WeakMap<object, Scope>();

export function limiterFor(owner: object, name: string, limits: Limits, now: number): Limiter {
  let scope = scopes.get(owner);
  if (!scope) scopes.set(owner, (scope = { limiters: new Map(), sweepAt: MIN_SWEEP_SIZE }));
  const { limiters } = scope;
  let limiter = limiters.get(name);
  if (limiter) return limiter;
  if (limiters.size >= scope.sweepAt) {
    for (const [other, { fullAt }] of limiters) if (fullAt <= now) limiters.delete(other);
    scope.sweepAt = Math.max(2 * limiters.size, MIN_SWEEP_SIZE);
  }
  limiters.set(name, (limiter = new Limiter(limits)));
  return limiter;
}

/** Where in its resource `config` is, in terms that other routes' coming and going leave alone. */
export function placeOf(config: unknown, filter: string, where: Exchange['route']): unknown[] {
  if (!where) return [];
  const { route, virtualHost, cluster } = where;
  const has = (level: { readonly filterOverrides: FilterOverrides }): boolean =>
    level.filterOverrides[filter]?.config === config;
  if (has(virtualHost)) return [virtualHost.name];
  if (has(route)) return [virtualHost.name, nameOf(route)];
  const isWeighted = route.action.kind === 'forward' && route.action.clusters.some(has);
  return isWeighted ? [virtualHost.name, nameOf(route), cluster] : [];
}

/** Names are optional, and need not be unique. */
function nameOf({ name, match: { fraction, ...match } }: Route): string {
  return JSON.stringify([name, match], (key, value: unknown) => {
    if (typeof value === 'bigint') return String(value);
    return key === 'regex' ? (value as Regex).source : value;
  });
}
