// The Listener of an XdsServer (gRFCs A36 and A29).
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { asBuffer, typeNameOf } from '../../wire/scalars';
import { formatAddress, validateAddress } from '../address';
import type { HttpSettings } from '../model/http-settings';
import type { Listener } from '../model/routes';
import type { ServerChain } from '../model/server';
import type { DownstreamTls } from '../model/tls';
import { validateDownstreamTls } from '../tls/tls';
import { DOWNSTREAM_TLS, RAW_BUFFER, wrongType } from '../type-url';
import type { Validation } from '../validation';
import { validateTcpKeepalive } from './connection-demands';
import { CONNECTION_MANAGER } from './connection-manager';
import { MatchReader } from './filter-chain-match';
import {
  type Chain,
  chainsOf,
  filterTypesOf,
  isNetworkRbac,
  validateHttpChain,
} from './filter-chains';
import { managerFilter } from './manager-filter';

const HANDSHAKE_TIMEOUT_MS = 10_000;
/** Fields that the schema skips, though they decide who can connect, or which chain they get. */
const UNSUPPORTED_FIELDS = {
  udp_listener_config: 18,
  internal_listener: 27,
  filter_chain_matcher: 32,
  additional_addresses: 33,
  fcds_config: 36,
};
/** Node refuses a call that has more, and grpc-js gives no way to change that. */
const MAX_HEADER_BYTES = 128 * 1024;
const MAX_HEADER_COUNT = 128;
const UNSUPPORTED = 'is not supported on a server';

export function validateServerListener(bytes: Uint8Array, check: Validation): Listener {
  check.side = 'server';
  const message = check.decode(wire.listener.Listener, bytes);
  if (message.listenerFilters.length > 0) check.reject('listener_filters', UNSUPPORTED);
  if (message.useOriginalDst?.value) check.reject('use_original_dst', UNSUPPORTED);
  for (const [field, number] of Object.entries(UNSUPPORTED_FIELDS)) {
    if (fieldsAt(bytes, number).length > 0) check.reject(field, UNSUPPORTED);
  }
  const address = check.within('address', () => validateOwnAddress(message, check));
  const matches = new MatchReader(check);
  const chains = chainsOf(message, bytes).map(chain => validateChain(chain, matches, check));
  if (chains.length === 0) check.reject('', 'needs `filter_chains` or `default_filter_chain`');
  const defaultChain = message.defaultFilterChain ? chains.pop() : undefined;
  const server = {
    address,
    chains,
    defaultChain,
    tcpKeepalive: validateTcpKeepalive(message, check),
  };
  return { name: message.name, http: undefined, server };
}

/** Unlike an endpoint's, its port may be 0. */
function validateOwnAddress({ address }: wire.Listener, check: Validation): string {
  const socket = address?.socketAddress;
  if (socket?.portValue !== 0) return validateAddress(address, false, check);
  validateAddress({ socketAddress: { ...socket, portValue: 1 } }, false, check);
  return formatAddress(socket.address, 0);
}

function validateChain(chain: Chain, matches: MatchReader, check: Validation): ServerChain {
  const { path, message } = chain;
  const transport = check.within(path, () => {
    if (message.useProxyProto?.value) check.reject('use_proxy_proto', UNSUPPORTED);
    const names = new Set<string>();
    check.each('filters', message.filters, filter => {
      if (filter.configDiscovery) check.reject('config_discovery', UNSUPPORTED);
      // One client may serve both sides, and a waiver meant for a target must not open a server.
      if (isNetworkRbac(filter)) {
        check.reject('typed_config', `is network RBAC, which ${UNSUPPORTED} and cannot be waived`);
      }
      if (names.has(filter.name)) check.reject('name', `repeats ${quote(filter.name)}`);
      names.add(filter.name);
    });
    const timeout = message.transportSocketConnectTimeout;
    const tls = check.within('transport_socket', () => validateTransport(message, check));
    const context = tls && message.transportSocket?.typedConfig?.value;
    return {
      match: chain.isDefault
        ? undefined
        : check.within('filter_chain_match', () => matches.read(message.filterChainMatch, path)),
      tls,
      tlsId: context ? new Secret(asBuffer(context).toString('latin1')).fingerprint : '',
      handshakeTimeoutMs:
        check.duration('transport_socket_connect_timeout', timeout) ?? HANDSHAKE_TIMEOUT_MS,
    };
  });
  const { http } = validateHttpChain(chain, check);
  const index = message.filters.findIndex(each => filterTypesOf(each)[0] === CONNECTION_MANAGER);
  const manager = `${path}.filters[${index}].typed_config`;
  if (!http?.routes) check.reject(`${manager}.scoped_routes`, UNSUPPORTED);
  const { routes, routesSource, filters, settings, timeoutMs: maxCallMs } = http;
  if (settings) check.within(manager, () => checkSettings(settings, check));
  if (typeof routes === 'object' && routes.vhds) {
    check.reject(`${manager}.route_config.vhds`, UNSUPPORTED);
  }
  const discovered = filters.find(filter => filter.discovery);
  if (discovered) {
    const problem = `has ${quote(discovered.name)}, whose config_discovery ${UNSUPPORTED}`;
    check.reject(`${manager}.http_filters`, problem);
  }
  const all = [...managerFilter(settings?.gateway), ...filters];
  return { path, ...transport, routes, routesSource, filters: all, settings, maxCallMs };
}

/** Rejects what a server cannot apply. HTTP/1 options and upgrades concern no gRPC call. */
function checkSettings({ gatewayProblem, gateway = {} }: HttpSettings, check: Validation): void {
  const { codec, requestHeadersTimeoutMs, maxHeaderBytes = 0, maxHeaderCount = 0 } = gateway;
  if (gatewayProblem) check.reject('', `cannot be served: ${gatewayProblem}`);
  if (codec && codec !== 'HTTP2') check.reject('codec_type', `is ${codec}, but gRPC needs HTTP/2`);
  if (requestHeadersTimeoutMs) check.reject('request_headers_timeout', UNSUPPORTED);
  // Only the calls that need a higher limit than Node's are refused, and not the whole Listener.
  if (maxHeaderBytes > MAX_HEADER_BYTES) {
    check.skip(
      `max_request_headers_kb (Node refuses calls with over about ${MAX_HEADER_BYTES / 1024})`,
    );
  }
  if (maxHeaderCount > MAX_HEADER_COUNT) {
    const field = 'common_http_protocol_options.max_headers_count';
    check.skip(`${field} (Node refuses calls with over ${MAX_HEADER_COUNT})`);
  }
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
  return check.within('typed_config', () => {
    const tls = validateDownstreamTls(any.value, check.context.tls, check);
    if (tls.alpn.length > 0 && !tls.alpn.includes('h2')) {
      check.reject('common_tls_context.alpn_protocols', 'lacks "h2", which gRPC needs');
    }
    return tls;
  });
}
