// The filter chains of a Listener that takes connections: a server's (gRFCs A36 and A29) or a proxy's.
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { asBuffer, typeNameOf } from '../../wire/scalars';
import { formatAddress, validateAddress } from '../address';
import { tcpKeepaliveOf } from '../cluster/protocol-options';
import type { TcpKeepalive } from '../model/connections';
import type { ConnectionDemands } from '../model/http-settings';
import type { FilterChain, SocketListener } from '../model/listener';
import type { ConnectionManager } from '../model/routes';
import { DOWNSTREAM_TLS, isV2, RAW_BUFFER, wrongType } from '../type-url';
import type { Validation } from '../validation';
import { CONNECTION_MANAGER, validateConnectionManager } from './connection-manager';
import { validateDiscoveredManager } from './extension-config';
import { MatchReader } from './filter-chain-match';
import { configBytesOf, filterTypeUrl } from './http-filters';
import { noteGuard } from './security-settings';

/** A network filter or a listener filter. */
interface SocketFilter {
  readonly name: string;
  readonly typedConfig?: wire.Any | null;
  readonly configDiscovery?: wire.ExtensionConfigSource | null;
}

const FILTER_CHAINS = 3;
const FILTER_CHAIN_MATCH = 1;
/** These give a connection its chain in place of `filter_chain_match`. */
const MATCHERS = { filter_chain_matcher: 32, fcds_config: 36 };
/** The schema skips these, though they decide who can connect, or which chain they get. */
const NOT_ON_A_SERVER = {
  udp_listener_config: 18,
  internal_listener: 27,
  additional_addresses: 33,
  ...MATCHERS,
};
/** These listener filters only learn about a connection. They go by a message name or their own. */
const INSPECTORS =
  /^envoy\.(extensions\.)?filters\.listener\.(tls_inspector|http_inspector|original_dst|proxy_protocol)(\.v3\.\w+)?$/;
const NETWORK_RBAC = 'envoy.extensions.filters.network.rbac.v3.RBAC';
const HANDSHAKE_TIMEOUT_MS = 10_000;
/** Node refuses a call that has more, and grpc-js gives no way to change that. */
const MAX_HEADER_KB = 128;
const MAX_HEADER_COUNT = 128;
const SERVER_LACKS = 'is not supported on a server';
/** Control planes send Linux's numbers for an option's level and name. */
const SOCKET_OPTIONS = { '1/9': 'on', '6/4': 'time', '6/5': 'interval', '6/6': 'probes' } as const;
const TCP_USER_TIMEOUT = '6/18';
const STALL_TIMEOUT = 'per_connection_buffer_high_watermark_timeout';

const tlsCodec = (): typeof import('./downstream-tls') =>
  require('./downstream-tls') as typeof import('./downstream-tls');

/** `bytes` are those that `message` was decoded from. */
export function validateSocketListener(
  message: wire.Listener,
  bytes: Uint8Array,
  isServer: boolean,
  check: Validation,
): SocketListener {
  const shared = check.contain(() => {
    if (!isServer) return void validateListenerFilters(message, check);
    if (message.listenerFilters.length > 0) check.refuse('listener_filters', SERVER_LACKS);
    if (message.useOriginalDst?.value) check.refuse('use_original_dst', SERVER_LACKS);
    for (const [field, number] of Object.entries(NOT_ON_A_SERVER)) {
      if (fieldsAt(bytes, number).length > 0) check.refuse(field, SERVER_LACKS);
    }
    return validateTcpKeepalive(message, check);
  });
  const address = isServer ? check.within('address', () => ownAddress(message, check)) : undefined;
  const hasMatcher = Object.values(MATCHERS).some(number => fieldsAt(bytes, number).length > 0);
  const matches = new MatchReader(check);
  const encoded = fieldsAt(bytes, FILTER_CHAINS);
  const count = message.filterChains.length + (message.defaultFilterChain ? 1 : 0);
  let unreadMatch: string | undefined;

  const read = (chain: wire.FilterChain, path: string, encoded?: Uint8Array): FilterChain => {
    // A decoded match does not show its skipped fields, so only the bytes tell an empty one.
    const matchBytes = encoded && Buffer.concat(fieldsAt(encoded, FILTER_CHAIN_MATCH));
    const isSelective = matchBytes !== undefined && (hasMatcher || matchBytes.length > 0);
    const networkFilters = chain.filters.map(filter => typesOf(filter, check)[0] || filter.name);
    const isHttp = chain.filters.some(each => typesOf(each, check).includes(CONNECTION_MANAGER));
    const readMatch = (): FilterChain['match'] =>
      matchBytes && matches.read(chain.filterChainMatch, path);
    const { match, served } = check.within(path, () => ({
      // Nothing chooses among a proxy's chains by connection, so a fault in a match harms nobody.
      match: check.within('filter_chain_match', () =>
        isServer ? check.contain(readMatch) : { value: check.containAll(readMatch).value },
      ),
      served: check.contain(() =>
        isServer ? validateServerChain(chain, check) : validateProxyChain(chain, isHttp, check),
      ),
    }));
    unreadMatch ??= match.problem;
    const problem = shared.problem ?? match.problem ?? served.problem;
    if (problem && (isServer || isHttp)) check.noteFailure(problem);
    const choosesChain = count > 1 || isSelective || hasMatcher;
    return {
      path,
      matchId: matchBytes?.toString('base64') ?? path,
      match: match.problem ? MatchReader.ANY : match.value,
      isSelective,
      isHttp,
      networkFilters,
      handshakeTimeoutMs: HANDSHAKE_TIMEOUT_MS,
      ...(problem ? { problem } : served.value),
      ...(!isServer &&
        isHttp && { connection: demands(message, chain, path, choosesChain, check) }),
    };
  };

  if (isServer && count === 0) check.reject('', 'needs `filter_chains` or `default_filter_chain`');
  if (!isServer && message.address) check.skip('address');
  if (!isServer && message.useOriginalDst) check.skip('use_original_dst');
  const { filterChains, defaultFilterChain: last } = message;
  const chains = filterChains.map((chain, i) => read(chain, `filter_chains[${i}]`, encoded[i]));
  const defaultChain = last ? read(last, 'default_filter_chain') : undefined;
  // A match that we cannot read may be the best for any connection, so no other chain may take one.
  const settle = (chain: FilterChain): FilterChain =>
    unreadMatch ? { ...chain, http: undefined, problem: unreadMatch } : chain;
  return {
    address,
    hasMatcher,
    chains: chains.map(settle),
    defaultChain: defaultChain && settle(defaultChain),
    tcpKeepalive: shared.value,
  };
}

/** The types that its configuration may have, which are one unless that comes by ECDS. */
function typesOf({ typedConfig, configDiscovery }: SocketFilter, check: Validation): string[] {
  const urls = typedConfig ? [filterTypeUrl(typedConfig, check)] : configDiscovery?.typeUrls;
  return urls?.map(typeNameOf) ?? [];
}

/** Unlike an endpoint's, its port may be 0. */
function ownAddress({ address }: wire.Listener, check: Validation): string {
  const socket = address?.socketAddress;
  if (socket?.portValue !== 0) return validateAddress(address, false, check);
  validateAddress({ socketAddress: { ...socket, portValue: 1 } }, false, check);
  return formatAddress(socket.address, 0);
}

function validateListenerFilters({ listenerFilters }: wire.Listener, check: Validation): void {
  check.each('listener_filters', listenerFilters, filter => {
    if (INSPECTORS.test(typesOf(filter, check)[0] ?? filter.name)) check.skip('');
    else refuseFilter(filter, check);
  });
}

/** A filter that we cannot run may be all that guards a route, so only the user can waive it. */
function refuseFilter(filter: SocketFilter, check: Validation): void {
  const types = typesOf(filter, check);
  if (types.length === 0) check.reject('', `(${quote(filter.name)}) needs a typed_config`);
  const needed = types.find(type => !check.context.filters.get(type)?.waived);
  if (needed === undefined) return check.skip('');
  const field = filter.typedConfig ? 'typed_config' : 'config_discovery';
  if (isV2(needed)) check.reject(field, wrongType(needed, ''));
  const advice = 'which is not supported; list it in `skipFilters` to go without it';
  check.refuse(field, wrongType(needed, advice));
}

type Served = Partial<Pick<FilterChain, 'http' | 'discovery' | 'tls' | 'tlsId'>>;

/** One with no connection manager, such as a TCP proxy's, is valid and has no use here. */
function validateProxyChain(message: wire.FilterChain, isHttp: boolean, check: Validation): Served {
  noteSecurity(message, check);
  if (isHttp) return validateNetworkFilters(message, false, check);
  check.each('filters', message.filters, filter => {
    const [type = ''] = typesOf(filter, check);
    if (isV2(type)) check.reject('typed_config', wrongType(type, ''));
  });
  return {};
}

function noteSecurity({ transportSocket, filters }: wire.FilterChain, check: Validation): void {
  const any = transportSocket?.typedConfig;
  if (any) for (const setting of [any.type_url, any.value]) check.noteSecurity(setting);
  for (const filter of filters) {
    if (!typesOf(filter, check).includes(CONNECTION_MANAGER)) noteGuard(filter, check);
  }
}

/** The last must be an HTTP connection manager, given inline or by ECDS. */
function validateNetworkFilters(
  { filters }: wire.FilterChain,
  isServer: boolean,
  check: Validation,
): Served {
  let end: Served | undefined;
  // The manager is read even behind a filter that we lack, to see whether it is valid and secure.
  const others = check.each('filters', filters, filter => {
    if (end) check.reject('', 'follows the HTTP connection manager, which must be last');
    const { name, typedConfig: any, configDiscovery } = filter;
    if (any && configDiscovery) {
      check.reject('config_discovery', 'cannot be set together with typed_config');
    }
    const discovery = configDiscovery && validateDiscoveredManager(name, configDiscovery, check);
    if (discovery) return void (end = { discovery });
    if (!any || typesOf(filter, check)[0] !== CONNECTION_MANAGER) {
      return check.contain(() => refuseFilter(filter, check)).problem;
    }
    return check.within('typed_config', () => {
      const bytes = configBytesOf(any, CONNECTION_MANAGER, check);
      const http = validateConnectionManager(bytes, check, isServer);
      if (isServer) checkServerManager(http, check);
      return void (end = { http });
    });
  });
  check.rethrow(others.find(Boolean));
  return end ?? check.reject('filters', 'must end with an HTTP connection manager');
}

function validateServerChain(
  message: wire.FilterChain,
  check: Validation,
): Served & Pick<FilterChain, 'handshakeTimeoutMs'> {
  const { transportSocket, transportSocketConnectTimeout: timeout } = message;
  noteSecurity(message, check);
  // The filters are read first, so that their guards are noted whatever else is refused.
  const served = check.containUnsupported(() => validateNetworkFilters(message, true, check));
  if (message.useProxyProto?.value) check.refuse('use_proxy_proto', SERVER_LACKS);
  const names = new Set<string>();
  check.each('filters', message.filters, filter => {
    if (filter.configDiscovery) check.refuse('config_discovery', SERVER_LACKS);
    // One client may serve both sides, and a waiver meant for a target must not open a server.
    if (typesOf(filter, check).includes(NETWORK_RBAC)) {
      check.refuse('typed_config', `is network RBAC, which ${SERVER_LACKS} and cannot be waived`);
    }
    if (names.has(filter.name)) check.reject('name', `repeats ${quote(filter.name)}`);
    names.add(filter.name);
  });
  const context = check.within('transport_socket', () => tlsContextOf(transportSocket, check));
  check.rethrow(served.problem);
  return {
    tls: check.within(
      'transport_socket.typed_config',
      () => context && tlsCodec().validateServerTls(context, check),
    ),
    tlsId: context && new Secret(asBuffer(context).toString('latin1')).fingerprint,
    handshakeTimeoutMs:
      check.duration('transport_socket_connect_timeout', timeout) ?? HANDSHAKE_TIMEOUT_MS,
    ...served.value,
  };
}

/** The bytes of its DownstreamTlsContext, unless the chain is in plaintext. */
function tlsContextOf(
  socket: wire.FilterChain['transportSocket'],
  check: Validation,
): Uint8Array | undefined {
  if (!socket) return undefined;
  const any = socket.typedConfig ?? check.reject('typed_config', 'is required');
  const type = typeNameOf(any.type_url);
  if (type === RAW_BUFFER) return undefined;
  if (type === DOWNSTREAM_TLS) return any.value;
  check.refuse('typed_config', wrongType(any.type_url, 'not DownstreamTlsContext'));
}

/** Refuses what a server cannot apply. HTTP/1 options and upgrades concern no gRPC call. */
function checkServerManager(http: ConnectionManager, check: Validation): void {
  const { routes, filters, settings = {} } = http;
  const { codec, requestHeadersTimeoutMs, trustedHops, ...limits } = settings.gateway ?? {};
  check.rethrow(settings.problem);
  if (!routes) check.refuse('scoped_routes', SERVER_LACKS);
  if (typeof routes === 'object' && routes.vhds) check.refuse('route_config.vhds', SERVER_LACKS);
  const discovered = filters.find(filter => filter.discovery)?.name;
  if (discovered) {
    check.refuse(
      'http_filters',
      `has ${quote(discovered)}, whose config_discovery ${SERVER_LACKS}`,
    );
  }
  if (trustedHops) check.refuse('xff_num_trusted_hops', `${SERVER_LACKS} (gRFC A41)`);
  if (settings.localReplies) check.refuse('local_reply_config', SERVER_LACKS);
  if (settings.gatewayProblem) check.refuse('', `cannot be served: ${settings.gatewayProblem}`);
  if (codec && codec !== 'HTTP2') check.refuse('codec_type', `is ${codec}, but gRPC needs HTTP/2`);
  if (requestHeadersTimeoutMs) check.refuse('request_headers_timeout', SERVER_LACKS);
  // Only the calls that need a higher limit than Node's are refused, and not the whole Listener.
  if ((limits.maxHeaderBytes ?? 0) > MAX_HEADER_KB * 1024) {
    check.skip(`max_request_headers_kb (Node refuses calls with over about ${MAX_HEADER_KB})`);
  }
  if ((limits.maxHeaderCount ?? 0) > MAX_HEADER_COUNT) {
    const field = 'common_http_protocol_options.max_headers_count';
    check.skip(`${field} (Node refuses calls with over ${MAX_HEADER_COUNT})`);
  }
}

/**
 * What a proxy's chain asks of the connections that a gateway's requests come by, which belong to
 * the user's own server. A client has no use for any of it, so no fault in it rejects the Listener.
 */
function demands(
  listener: wire.Listener,
  { useProxyProto, filters, transportSocket }: wire.FilterChain,
  path: string,
  choosesChain: boolean,
  check: Validation,
): ConnectionDemands | undefined {
  if (transportSocket) check.skip(`${path}.transport_socket`);
  if (useProxyProto) check.skip(`${path}.use_proxy_proto`);
  if (choosesChain) {
    return { problem: 'it chooses a filter chain by the connection, which a gateway does not do' };
  }
  const readsProxyProtocol = listener.listenerFilters.some(filter =>
    (typesOf(filter, check)[0] ?? filter.name).includes('.proxy_protocol'),
  );
  if (readsProxyProtocol || useProxyProto?.value) {
    return {
      problem: "it takes callers' addresses from the PROXY protocol, which is not supported",
    };
  }
  if (filters.some(filter => typesOf(filter, check).includes(NETWORK_RBAC))) {
    return { problem: `${path}.filters has network RBAC, which \`skipFilters\` cannot waive` };
  }
  const readTls = (): ConnectionDemands['tls'] => {
    const context = tlsContextOf(transportSocket, check);
    if (context && !check.context.filters.get(DOWNSTREAM_TLS)?.waived) {
      const advice = `set that up on your own server, and list ${DOWNSTREAM_TLS} in \`skipFilters\``;
      check.refuse('', `asks for TLS; ${advice}`);
    }
    return (
      context && check.within('typed_config', () => tlsCodec().validateCallerTls(context, check))
    );
  };
  const { value, problem } = check.containAll(() => ({
    keepalive: validateTcpKeepalive(listener, check),
    tls: check.within(`${path}.transport_socket`, readTls),
  }));
  if (!value) return { problem };
  return (value.keepalive ?? value.tls) && value;
}

/** That of accepted connections, from `tcp_keepalive` or else from `socket_options`. */
function validateTcpKeepalive(
  { tcpKeepalive, socketOptions, perConnectionBufferHighWatermarkTimeout: stalled }: wire.Listener,
  check: Validation,
): TcpKeepalive | undefined {
  // It is another way to notice a dead caller, and one that we lack.
  if (check.duration(STALL_TIMEOUT, stalled)) check.refuse(STALL_TIMEOUT);
  const set: Partial<Record<'on' | 'time' | 'interval' | 'probes', number>> = {};
  check.each('socket_options', socketOptions, ({ level, name, intValue, bufValue }) => {
    const key = `${String(level)}/${String(name)}`;
    if (key === TCP_USER_TIMEOUT) check.refuse('', 'is TCP_USER_TIMEOUT, which Node cannot set');
    if (!Object.hasOwn(SOCKET_OPTIONS, key)) return check.skip('');
    if (bufValue?.length) check.refuse('buf_value', 'is not supported; use `int_value`');
    set[SOCKET_OPTIONS[key as keyof typeof SOCKET_OPTIONS]] = Number(intValue ?? 0);
  });
  if (tcpKeepalive || !set.on) return tcpKeepaliveOf(tcpKeepalive);
  const { time, interval, probes } = set;
  return { timeMs: time && time * 1000, intervalMs: interval && interval * 1000, probes };
}
