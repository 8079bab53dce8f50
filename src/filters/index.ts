// The table of HTTP filters.
import { type FilterParser, type FilterTable, ROUTER } from '../resources/listener/http-filters';
import { lazy } from '../util/descriptors';
import { typeNameOf } from '../wire/scalars';
import type { FilterType } from './filter';
import { router } from './router';

/**
 * Each filter by the package of its messages, which are its configuration and its override. One is
 * loaded, with its codec, when a resource first names it.
 */
export const FILTERS = new Map<string, () => FilterType>(
  Object.entries({
    cors: () => (require('./cors') as typeof import('./cors')).cors,
    ext_authz: () =>
      (require('./ext-authz/filter') as typeof import('./ext-authz/filter')).extAuthz,
    fault: () => (require('./fault') as typeof import('./fault')).fault,
    header_mutation: () =>
      (require('./header-mutation') as typeof import('./header-mutation')).headerMutation,
    jwt_authn: () => (require('./jwt/filter') as typeof import('./jwt/filter')).jwtAuthn,
    local_ratelimit: () =>
      (require('./rate-limit/local') as typeof import('./rate-limit/local')).localRateLimit,
    ratelimit: () =>
      (require('./rate-limit/global') as typeof import('./rate-limit/global')).globalRateLimit,
    rbac: () => (require('./rbac/filter') as typeof import('./rbac/filter')).rbac,
    set_metadata: () => (require('./set-metadata') as typeof import('./set-metadata')).setMetadata,
    stateful_session: () => (require('./session') as typeof import('./session')).session,
  }).map(([name, load]) => [`envoy.extensions.filters.http.${name}.v3`, lazy<FilterType>(load)]),
);
FILTERS.set(
  'envoy.extensions.filters.network.ext_authz.v3',
  lazy<FilterType>(
    () => (require('./ext-authz/filter') as typeof import('./ext-authz/filter')).networkExtAuthz,
  ),
);
FILTERS.set(
  'envoy.extensions.filters.network.rbac.v3',
  lazy<FilterType>(() => (require('./rbac/filter') as typeof import('./rbac/filter')).networkRbac),
);
FILTERS.set(
  'istio.envoy.config.filter.http.alpn.v2alpha1',
  lazy<FilterType>(() => (require('./istio-alpn') as typeof import('./istio-alpn')).istioAlpn),
);
const protocols = () => require('./istio/protocols') as typeof import('./istio/protocols');
for (const [name, load] of Object.entries({
  'io.istio.http.peer_metadata': () =>
    (require('./istio/peer-metadata') as typeof import('./istio/peer-metadata')).peerMetadata,
  stats: () => (require('./istio/stats') as typeof import('./istio/stats')).istioStats,
  'envoy.extensions.filters.http.grpc_stats.v3': () =>
    (require('./istio/inert') as typeof import('./istio/inert')).grpcStats,
  'envoy.tcp.metadataexchange.config': () =>
    (require('./istio/inert') as typeof import('./istio/inert')).metadataExchange,
  'envoy.extensions.filters.network.mongo_proxy.v3': () => protocols().mongoProxy,
  'envoy.extensions.filters.http.dynamic_forward_proxy.v3': () => protocols().dynamicForwardProxy,
  'envoy.extensions.filters.http.grpc_web.v3': () => protocols().grpcWeb,
})) {
  FILTERS.set(name, lazy<FilterType>(load));
}

/** The filters that users have registered, by the message names of their configurations. */
export const REGISTERED = new Map<string, FilterType>();

/** `type` is the message name of a filter's configuration or of its override. */
export function findFilter(type: string): FilterType | undefined {
  if (type === ROUTER) return router;
  const filter = FILTERS.get(type.slice(0, type.lastIndexOf('.')))?.();
  return filter?.type === type || filter?.override?.type === type ? filter : REGISTERED.get(type);
}

/** The table for one client's validators. `skipFilters` has message names or type URLs. */
export function createFilterTable(skipFilters: unknown = []): FilterTable {
  if (!Array.isArray(skipFilters) || !skipFilters.every(isTypeName)) {
    throw new TypeError('`skipFilters` must be an array of message names or type URLs');
  }
  const skipped = new Set(skipFilters.map(typeNameOf));
  return {
    parseChainMatcher: (bytes, check) =>
      (require('./chain-matcher') as typeof import('./chain-matcher')).validateChainMatcher(
        bytes,
        check,
      ),
    parseClaimCondition: (bytes, check) =>
      (require('./claim-conditions') as typeof import('./claim-conditions')).validateClaimCondition(
        bytes,
        check,
      ),
    get(type): FilterParser | undefined {
      const filter = findFilter(type);
      if (!skipped.has(type) && !skipped.has(filter?.type ?? type)) return filter;
      return { type, sides: [], ...filter, parse: () => undefined, waived: true };
    },
  };
}

function isTypeName(name: unknown): name is string {
  return typeof name === 'string' && typeNameOf(name) !== '';
}
