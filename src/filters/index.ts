import type { ExtensionTable, FilterParser } from '../resources/listener/extensions';
import { RBAC, ROUTER, SKIPPED_FILTER } from '../resources/listener/http-filters';
import { typeNameOf } from '../wire/scalars';
import type { FilterDefinition, Runnable } from './filter';
import { router } from './router';

const fault = (): FilterDefinition => (require('./fault') as typeof import('./fault')).fault;
const session = (): FilterDefinition =>
  (require('./session') as typeof import('./session')).session;
const rbac = (): FilterDefinition =>
  (require('./rbac/filter') as typeof import('./rbac/filter')).rbac;
const cors = (): FilterDefinition => (require('./cors') as typeof import('./cors')).cors;
const localRateLimit = (): FilterDefinition =>
  (require('./rate-limit/local') as typeof import('./rate-limit/local')).localRateLimit;
const globalRateLimit = (): FilterDefinition =>
  (require('./rate-limit/global') as typeof import('./rate-limit/global')).globalRateLimit;

/** The HTTP filters that we have, besides the router. Each loads when a resource first names it. */
const LOADERS = new Map([
  ['envoy.extensions.filters.http.fault.v3.HTTPFault', fault],
  ['envoy.extensions.filters.http.stateful_session.v3.StatefulSession', session],
  ['envoy.extensions.filters.http.stateful_session.v3.StatefulSessionPerRoute', session],
  [RBAC, rbac],
  [`${RBAC}PerRoute`, rbac],
  ['envoy.extensions.filters.http.cors.v3.Cors', cors],
  ['envoy.extensions.filters.http.cors.v3.CorsPolicy', cors],
  ['envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit', localRateLimit],
  ['envoy.extensions.filters.http.ratelimit.v3.RateLimit', globalRateLimit],
  ['envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute', globalRateLimit],
]);

/** The router's parser is not here, since every chain needs it. */
export function findRunnable(type: string): Runnable | undefined {
  if (type !== ROUTER) return findFilter(type);
  return router;
}

function findFilter(type: string): FilterDefinition | undefined {
  return LOADERS.get(type)?.();
}

/** The table for one client's validators. `skipFilters` has message names or type URLs. */
export function createFilterTable(skipFilters: unknown = []): ExtensionTable<FilterParser> {
  if (!Array.isArray(skipFilters) || !skipFilters.every(isTypeName)) {
    throw new TypeError('`skipFilters` must be an array of message names or type URLs');
  }
  const skipped = new Set(skipFilters.map(typeNameOf));
  return {
    get(type) {
      const filter = findFilter(type);
      return skipped.has(type) || skipped.has(filter?.type ?? type) ? SKIPPED_FILTER : filter;
    },
  };
}

function isTypeName(name: unknown): name is string {
  return typeof name === 'string' && typeNameOf(name) !== '';
}
