// The Listener of an XdsServer (gRFCs A36 and A29).
import { quote } from '../util/text';
import * as wire from '../wire/config';
import { fieldsAt } from '../wire/fields';
import { typeNameOf } from '../wire/scalars';
import { validateAddress } from './address';
import { CONNECTION_MANAGER } from './connection-manager';
import { MatchReader } from './filter-chain-match';
import { type Chain, chainsOf, filterTypesOf, validateHttpChain } from './filter-chains';
import type { Listener } from './model/routes';
import type { ServerChain } from './model/server';
import type { DownstreamTls } from './model/tls';
import { DOWNSTREAM_TLS, RAW_BUFFER, wrongType } from './type-url';
import type { Validation } from './validation';

const NETWORK_RBAC = 'envoy.extensions.filters.network.rbac.v3.RBAC';
const HANDSHAKE_TIMEOUT_MS = 10_000;
/** Fields that the schema skips, though they would change which chain a connection gets. */
const OTHER_CHOOSERS = { filter_chain_matcher: 32, fcds_config: 36 };
const UNSUPPORTED = 'is not supported on a server';

export function validateServerListener(bytes: Uint8Array, check: Validation): Listener {
  check.side = 'server';
  const message = check.decode(wire.listener.Listener, bytes);
  if (message.listenerFilters.length > 0) check.reject('listener_filters', UNSUPPORTED);
  if (message.useOriginalDst?.value) check.reject('use_original_dst', UNSUPPORTED);
  for (const [field, number] of Object.entries(OTHER_CHOOSERS)) {
    if (fieldsAt(bytes, number).length > 0) check.reject(field, UNSUPPORTED);
  }
  const address = check.within('address', () => validateAddress(message.address, false, check));
  const matches = new MatchReader(check);
  const chains = chainsOf(message, bytes).map(chain => validateChain(chain, matches, check));
  if (chains.length === 0) check.reject('', 'needs `filter_chains` or `default_filter_chain`');
  const defaultChain = message.defaultFilterChain ? chains.pop() : undefined;
  return { name: message.name, http: undefined, server: { address, chains, defaultChain } };
}

function validateChain(chain: Chain, matches: MatchReader, check: Validation): ServerChain {
  const { path, message } = chain;
  const transport = check.within(path, () => {
    if (message.useProxyProto?.value) check.reject('use_proxy_proto', UNSUPPORTED);
    const names = new Set<string>();
    check.each('filters', message.filters, filter => {
      if (filter.configDiscovery) check.reject('config_discovery', UNSUPPORTED);
      // One client may serve both sides, and a waiver meant for a target must not open a server.
      if (filterTypesOf(filter).includes(NETWORK_RBAC)) {
        check.reject('typed_config', `is network RBAC, which ${UNSUPPORTED} and cannot be waived`);
      }
      if (names.has(filter.name)) check.reject('name', `repeats ${quote(filter.name)}`);
      names.add(filter.name);
    });
    const timeout = message.transportSocketConnectTimeout;
    return {
      match: chain.isDefault
        ? undefined
        : check.within('filter_chain_match', () => matches.read(message.filterChainMatch, path)),
      tls: check.within('transport_socket', () => validateTransport(message, check)),
      handshakeTimeoutMs:
        check.duration('transport_socket_connect_timeout', timeout) ?? HANDSHAKE_TIMEOUT_MS,
    };
  });
  const { http } = validateHttpChain(chain, check);
  const index = message.filters.findIndex(each => filterTypesOf(each)[0] === CONNECTION_MANAGER);
  const manager = `${path}.filters[${index}].typed_config`;
  if (!http?.routes) check.reject(`${manager}.scoped_routes`, UNSUPPORTED);
  const { routes, routesSource, filters } = http;
  if (typeof routes === 'object' && routes.vhds) {
    check.reject(`${manager}.route_config.vhds`, UNSUPPORTED);
  }
  const discovered = filters.find(filter => filter.discovery);
  if (discovered) {
    const problem = `has ${quote(discovered.name)}, whose config_discovery ${UNSUPPORTED}`;
    check.reject(`${manager}.http_filters`, problem);
  }
  return { path, ...transport, routes, routesSource, filters };
}

function validateTransport(
  { transportSocket }: wire.FilterChain,
  check: Validation,
): DownstreamTls | undefined {
  if (!transportSocket) return undefined;
  const any = transportSocket.typedConfig ?? check.reject('typed_config', 'is required');
  const type = typeNameOf(any.type_url);
  if (type === RAW_BUFFER) return undefined;
  if (type !== DOWNSTREAM_TLS) {
    check.reject('typed_config', wrongType(any.type_url, 'not DownstreamTlsContext'));
  }
  const { validateDownstreamTls } = require('./tls') as typeof import('./tls');
  return check.within('typed_config', () => {
    const tls = validateDownstreamTls(any.value, check.context.tls, check);
    if (tls.alpn.length > 0 && !tls.alpn.includes('h2')) {
      check.reject('common_tls_context.alpn_protocols', 'lacks "h2", which gRPC needs');
    }
    return tls;
  });
}
