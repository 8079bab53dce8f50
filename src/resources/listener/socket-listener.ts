// The filter chains of a Listener that takes connections: gRPC's own (gRFCs A36 and A29) or a proxy's.
// A proxy's may be used by a target, a gateway or a served port, so each chain says which can use it.
import { trimmed } from '../../util/collections';
import type * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { formatAddress, validateAddress } from '../address';
import { tcpKeepaliveOf } from '../cluster/protocol-options';
import type { TcpKeepalive } from '../model/connections';
import type { ConnectionDemands } from '../model/http-settings';
import type { FilterChain, SocketListener } from '../model/listener';
import type { ConnectionManager, HttpFilter } from '../model/routes';
import { isV2, wrongType } from '../type-url';
import { type Contained, NONE, type Validation } from '../validation';
import { CONNECTION_MANAGER, validateConnectionManager } from './connection-manager';
import { validateDiscoveredManager } from './extension-config';
import { MatchReader } from './filter-chain-match';
import { configBytesOf, parseFilter } from './http-filters';
import { noteGuard } from './security-settings';
import { listenerFilterOf, refuseFilter, tlsContextOf, typesOf } from './socket-filters';

const FILTER_CHAINS = 3;
const DEFAULT_FILTER_CHAIN = 25;
const FILTER_CHAIN_MATCH = 1;
const FCDS_CONFIG = 36;
/** These give a connection its chain in place of `filter_chain_match`. */
const MATCHERS = [32, FCDS_CONFIG];
export const DIRECTIONS = [undefined, 'inbound', 'outbound'] as const;
/** Control planes send Linux's numbers for an option's level and name. */
const SOCKET_OPTIONS = { '1/9': 'on', '6/4': 'time', '6/5': 'interval', '6/6': 'probes' } as const;
const TCP_USER_TIMEOUT = '6/18';
const STALL_TIMEOUT = 'per_connection_buffer_high_watermark_timeout';
const OUTBOUND = { problem: 'traffic_direction is OUTBOUND' };

const forServers = (): typeof import('./served-listener') =>
  require('./served-listener') as typeof import('./served-listener');

/** Whether the Listener says that it is for a process's own ports, as against any proxy's use. */
export function isForCallers(listener: Pick<SocketListener, 'isGrpc' | 'direction'>): boolean {
  return listener.isGrpc || listener.direction === 'inbound';
}

/** `bytes` are those that `message` was decoded from. */
export function validateSocketListener(
  message: wire.Listener,
  bytes: Uint8Array,
  isGrpc: boolean,
  check: Validation,
): SocketListener {
  const { filterChains, defaultFilterChain: last, listenerFilters } = message;
  const direction = DIRECTIONS[message.trafficDirection];
  const isInbound = isForCallers({ isGrpc, direction });
  const isServable = isInbound || direction !== 'outbound';
  /** A target and a gateway do without what a served port alone reads, even if that is invalid. */
  const contain = <T>(read: () => T): Contained<T> =>
    isInbound ? check.contain(read) : check.containAll(read);

  const restores = listenerFilters.some(each => listenerFilterOf(each, check) === 'original_dst');
  const takesRedirected = message.useOriginalDst?.value
    ? 'unclaimed'
    : restores
      ? 'all'
      : undefined;
  const shared = check.contain(() => {
    if (isGrpc) forServers().checkGrpcListener(message, check);
    check.each('listener_filters', listenerFilters, filter => {
      if (!listenerFilterOf(filter, check)) refuseFilter(filter, check);
    });
  });
  const port = isServable
    ? contain(() => {
        forServers().checkServable(bytes, takesRedirected === 'all', check);
        return validateTcpKeepalive(message, check);
      })
    : { value: undefined, ...OUTBOUND };
  const choice = contain(() => {
    if (fieldsAt(bytes, FCDS_CONFIG).length > 0) check.refuse('fcds_config');
    return {
      inspection: forServers().validateInspection(message, check),
      matcher: forServers().validateChainMatcher(message, bytes, check),
    };
  });
  const readAddress = (): string =>
    check.within('address', () => ownAddress(message.address, check));
  const address = isGrpc ? readAddress() : check.containAll(readAddress).value;
  const hasMatcher = MATCHERS.some(number => fieldsAt(bytes, number).length > 0);
  const matches = new MatchReader(check, isGrpc && listenerFilters.length === 0);
  const count = filterChains.length + (last ? 1 : 0);
  let unreadMatch: string | undefined;

  const read = (chain: wire.FilterChain, path: string, encoded: Uint8Array): FilterChain => {
    // A decoded match does not show its skipped fields, so only the bytes tell an empty one.
    const matchBytes =
      chain === last ? undefined : Buffer.concat(fieldsAt(encoded, FILTER_CHAIN_MATCH));
    const isSelective = matchBytes !== undefined && (hasMatcher || matchBytes.length > 0);
    const types = chain.filters.map(filter => typesOf(filter, check)[0] || filter.name);
    const networkFilters = check.shared('types', JSON.stringify(types), () => types);
    const isHttp = chain.filters.some(each => typesOf(each, check).includes(CONNECTION_MANAGER));
    const use = check.within(path, () => {
      const match = check.within('filter_chain_match', () =>
        contain(
          () =>
            matchBytes &&
            (hasMatcher ? MatchReader.ANY : matches.read(chain.filterChainMatch, path)),
        ),
      );
      noteSecurity(chain, check);
      const end = check.contain(() => validateManager(chain, isHttp, isGrpc, check));
      const served = isServable
        ? forServers().validateServedChain(
            chain,
            encoded,
            end.value?.http,
            { isGrpc, isInbound },
            check,
          )
        : { value: undefined, ...OUTBOUND };
      const target =
        isHttp && !isGrpc ? check.contain(() => validateAhead(chain, check)) : undefined;
      const proxy = isHttp || isInbound ? undefined : check.containAll(() => tcpOf(chain, check));
      return { match, end, served, tcp: proxy?.value, targetProblem: (target ?? proxy)?.problem };
    });
    const { match, end, served, tcp, targetProblem } = use;
    unreadMatch ??= match.problem;
    const problem = shared.problem ?? end.problem;
    const serverProblem =
      problem ?? port.problem ?? choice.problem ?? match.problem ?? served.problem;
    const noted = isInbound
      ? serverProblem
      : (isHttp || !isServable) && (problem ?? (served.problem && targetProblem));
    if (noted) check.noteFailure(noted);
    // Only a served port has any use for TLS, or for a chain that is neither HTTP nor a TCP proxy.
    else if (isServable && serverProblem && (chain.transportSocket ?? !(isHttp || tcp))) {
      check.skip(isHttp ? `${path}.transport_socket` : path);
    }
    // No gateway chooses among the chains of a Listener that is for a process's own ports.
    const isForGateway = isHttp && !isGrpc && !(isInbound && (count > 1 || isSelective));
    return {
      path,
      name: chain.name,
      matchId: matchBytes ? (hasMatcher ? chain.name : matchBytes.toString('base64')) : path,
      match: match.problem ? MatchReader.ANY : match.value,
      isSelective,
      isHttp,
      networkFilters,
      targetProblem,
      ...(problem ? { problem } : { ...end.value, tcp }),
      ...(serverProblem ? { serverProblem } : { served: served.value }),
      ...(isForGateway && { connection: demands(message, chain, path, check) }),
    };
  };

  if (isGrpc && count === 0) check.reject('', 'needs `filter_chains` or `default_filter_chain`');
  const encoded = fieldsAt(bytes, FILTER_CHAINS);
  const chains = filterChains.map((chain, i) =>
    read(chain, `filter_chains[${i}]`, encoded[i] as Uint8Array),
  );
  const defaultChain = last
    ? read(last, 'default_filter_chain', Buffer.concat(fieldsAt(bytes, DEFAULT_FILTER_CHAIN)))
    : undefined;
  // A match that we cannot read may be the best for any connection, so no other chain may take one.
  const settle = (chain: FilterChain): FilterChain =>
    unreadMatch ? { ...chain, served: undefined, serverProblem: unreadMatch } : chain;
  // The matches decide which connections get which chain's TLS and authorization.
  if (check.securityId) {
    check.noteSecurity(chains.map(chain => chain.matchId).join() + Boolean(last));
    for (const part of MATCHERS.flatMap(number => fieldsAt(bytes, number)))
      check.noteSecurity(part);
  }
  return {
    address,
    otherAddresses: check.each(
      'additional_addresses',
      message.additionalAddresses,
      other => check.containAll(() => ownAddress(other.address, check)).value,
    ),
    isGrpc,
    direction,
    takesRedirected,
    inspection: choice.value?.inspection,
    hasMatcher,
    matcher: choice.value?.matcher,
    choiceProblem: choice.problem ?? unreadMatch,
    chains: chains.map(settle),
    defaultChain: defaultChain && settle(defaultChain),
    tcpKeepalive: port.value,
  };
}

/** Unlike an endpoint's, its port may be 0. */
function ownAddress(address: wire.Listener['address'], check: Validation): string {
  const socket = address?.socketAddress;
  if (socket?.portValue !== 0) return validateAddress(address, false, check);
  validateAddress({ socketAddress: { ...socket, portValue: 1 } }, false, check);
  return formatAddress(socket.address, 0);
}

/** Reads a chain that does not end in an HTTP connection manager, as a target would use it. */
function tcpOf(chain: wire.FilterChain, check: Validation): ConnectionManager {
  const { TCP_PROXY, validateOutboundTcpProxy } =
    require('./tcp-proxy') as typeof import('./tcp-proxy');
  const last = chain.filters.at(-1);
  const any = last && typesOf(last, check)[0] === TCP_PROXY && last.typedConfig;
  if (!any) check.refuse('filters', 'must end with an HTTP connection manager or a TCP proxy');
  const filters = validateAhead(chain, check);
  if (check.within('transport_socket', () => tlsContextOf(chain.transportSocket, check))) {
    check.refuse('transport_socket', 'asks for TLS from the caller, which only a server can end');
  }
  return check.within(`filters[${chain.filters.length - 1}].typed_config`, () =>
    validateOutboundTcpProxy(configBytesOf(any, TCP_PROXY, check), filters, check),
  );
}

function noteSecurity({ transportSocket, filters }: wire.FilterChain, check: Validation): void {
  const any = transportSocket?.typedConfig;
  if (any) for (const setting of [any.type_url, any.value]) check.noteSecurity(setting);
  for (const filter of filters) {
    if (!typesOf(filter, check).includes(CONNECTION_MANAGER)) noteGuard(filter, check);
  }
}

/** Reads the chain's HTTP connection manager, which is given inline or by ECDS, if it has one. */
function validateManager(
  { filters }: wire.FilterChain,
  isHttp: boolean,
  isGrpc: boolean,
  check: Validation,
): Pick<FilterChain, 'http' | 'discovery'> {
  let end: Pick<FilterChain, 'http' | 'discovery'> | undefined;
  check.each('filters', filters, filter => {
    const { name, typedConfig: any, configDiscovery } = filter;
    const [type = ''] = typesOf(filter, check);
    if (end) check.reject('', 'follows the HTTP connection manager, which must be last');
    if (!isHttp && isV2(type)) check.reject('typed_config', wrongType(type, ''));
    if (!isHttp) return;
    if (any && configDiscovery) {
      check.reject('config_discovery', 'cannot be set together with typed_config');
    }
    const discovery = configDiscovery && validateDiscoveredManager(name, configDiscovery, check);
    if (discovery) end = { discovery };
    else if (any && type === CONNECTION_MANAGER) {
      end = check.within('typed_config', () => ({
        http: validateConnectionManager(configBytesOf(any, type, check), check, isGrpc),
      }));
    }
  });
  return end ?? {};
}

/** Ahead of the last network filter, a target and a gateway take only those for telemetry. */
function validateAhead({ filters }: wire.FilterChain, check: Validation): readonly HttpFilter[] {
  const taken: HttpFilter[] = [];
  check.each('filters', filters.slice(0, -1), filter => {
    const { name, typedConfig: any } = filter;
    const [type = ''] = typesOf(filter, check);
    const parser = check.context.filters.get(type);
    if (!parser?.sides.includes('network') || parser.waived) return refuseFilter(filter, check);
    const advice = 'which only a served port runs; list it in `skipFilters` to go without it';
    if (!parser.isTelemetry) check.refuse('typed_config', wrongType(type, advice));
    if (!any) return refuseFilter(filter, check);
    const config = check.within('typed_config', () => parseFilter(any, 'network', false, check));
    if (config) taken.push({ name, ...config });
  });
  return taken.length > 0 ? trimmed(taken) : NONE;
}

/**
 * What a proxy's chain asks of the connections that a gateway's requests come by, which belong to
 * the user's own server. A client has no use for any of it, so no fault in it rejects the Listener.
 */
function demands(
  listener: wire.Listener,
  { useProxyProto, filters, transportSocket }: wire.FilterChain,
  path: string,
  check: Validation,
): ConnectionDemands | undefined {
  const readsProxyProtocol = listener.listenerFilters.some(
    filter => listenerFilterOf(filter, check) === 'proxy_protocol',
  );
  if (readsProxyProtocol || useProxyProto?.value) {
    return {
      problem: "it takes callers' addresses from the PROXY protocol, which is not supported",
    };
  }
  const types = filters.flatMap(filter => typesOf(filter, check));
  const guard = types.find(type => check.context.filters.get(type)?.enforcesSecurity);
  if (guard) return { problem: `${path}.filters has ${guard}, which \`skipFilters\` cannot waive` };
  const readTls = (): ConnectionDemands['tls'] => {
    const context = tlsContextOf(transportSocket, check);
    if (!context) return undefined;
    const { validateCallerTls } = require('./downstream-tls') as typeof import('./downstream-tls');
    return check.within('typed_config', () => validateCallerTls(context, check));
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
