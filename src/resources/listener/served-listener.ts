// The parts of a Listener that only a connection meets: listener filters, TLS and network filters.
import { trimmed } from '../../util/collections';
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { envoy } from '../../wire/generated/served';
import { asBuffer } from '../../wire/scalars';
import type {
  ChainMatcher,
  Inspection,
  ListenerFilter,
  PortPredicate,
  ProxyProtocol,
  ServedChain,
  TcpProxy,
} from '../model/listener';
import type { ConnectionManager, HttpFilter } from '../model/routes';
import { wrongType } from '../type-url';
import type { Contained, Validation } from '../validation';
import { CONNECTION_MANAGER } from './connection-manager';
import { configBytesOf, parseFilter } from './http-filters';
import {
  listenerFilterOf,
  refuseFilter,
  type SocketFilter,
  tlsContextOf,
  typesOf,
} from './socket-filters';
import { TCP_PROXY, validateTcpProxy } from './tcp-proxy';

type Predicate = NonNullable<wire.Listener['listenerFilters'][number]['filterDisabled']>;

const { listener: listenerFilters } = envoy.extensions.filters;
const { ProxyProtocol: ProxyProtocolMessage } = listenerFilters.proxy_protocol.v3;
const TLS_INSPECTOR = 'envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector';
const PROXY_PROTOCOL = 'envoy.extensions.filters.listener.proxy_protocol.v3.ProxyProtocol';
/** A served port lacks these, which decide who can connect, or which chain they get. */
const NOT_ON_A_SERVER = {
  udp_listener_config: 18,
  internal_listener: 27,
  additional_addresses: 33,
  fcds_config: 36,
};
const FILTER_CHAIN_MATCHER = 32;
const SERVER_LACKS = 'is not supported on a server';
const NOT_FOR_GRPC = "is not allowed in a gRPC server's Listener under the grpc profile";
const INSPECTION_TIMEOUT_MS = 15_000;
const HANDSHAKE_TIMEOUT_MS = 10_000;
export const MAX_CLIENT_HELLO_BYTES = 16 * 1024;
/** Node refuses a call that has more, and grpc-js gives no way to change that. */
const MAX_HEADER_KB = 128;
const MAX_HEADER_COUNT = 128;

/** Refuses what gRFC A36 has every gRPC server refuse. */
export function checkGrpcListener(message: wire.Listener, check: Validation): void {
  if (message.useOriginalDst?.value) check.refuse('use_original_dst', SERVER_LACKS);
  if (check.rules.nacksUnsupported && message.listenerFilters.length > 0) {
    check.refuse('listener_filters', NOT_FOR_GRPC);
  }
}

/** Refuses a Listener's fields that a served port would have to honour, and cannot. */
export function checkServable(bytes: Uint8Array, takesAll: boolean, check: Validation): void {
  for (const [field, number] of Object.entries(NOT_ON_A_SERVER)) {
    // A Listener to which every port is redirected is the same at each of its addresses.
    if (takesAll && field === 'additional_addresses') continue;
    if (fieldsAt(bytes, number).length > 0) check.refuse(field, SERVER_LACKS);
  }
}

export function validateInspection(
  message: wire.Listener,
  check: Validation,
): Inspection | undefined {
  const filters = check
    .each('listener_filters', message.listenerFilters, filter => {
      const read = validateListenerFilter(filter, check);
      const { filterDisabled: given } = filter;
      const disabledFor = given && check.within('filter_disabled', () => predicate(given, check));
      return read ? [{ disabledFor: disabledFor ?? undefined, ...read }] : [];
    })
    .flat();
  // This older spelling is on a chain, and yet holds for the whole Listener.
  const usesProxyProto = message.filterChains[0]?.useProxyProto?.value;
  const all = usesProxyProto ? [proxyProtocol(new Uint8Array(), check), ...filters] : filters;
  if (all.length === 0) return undefined;
  const timeoutMs = check.duration('listener_filters_timeout', message.listenerFiltersTimeout);
  return {
    filters: trimmed(all),
    timeoutMs: timeoutMs ?? INSPECTION_TIMEOUT_MS,
    continuesOnTimeout: message.continueOnListenerFiltersTimeout,
  };
}

/** `bytes` are those that `message` was decoded from. */
export function validateChainMatcher(
  message: wire.Listener,
  bytes: Uint8Array,
  check: Validation,
): ChainMatcher | undefined {
  const parts = fieldsAt(bytes, FILTER_CHAIN_MATCHER);
  if (parts.length === 0) return undefined;
  const names = new Set<string>();
  check.each('filter_chains', message.filterChains, ({ name }) => {
    if (!name) check.reject('name', 'is required with `filter_chain_matcher`');
    if (names.has(name)) check.reject('name', `repeats ${quote(name)}`);
    names.add(name);
  });
  const encoded = Buffer.concat(parts);
  return check.within('filter_chain_matcher', () =>
    check.context.filters.parseChainMatcher(encoded, check),
  );
}

/** Gives undefined for one with nothing to read. A served port's own address is the original one. */
function validateListenerFilter(
  filter: SocketFilter,
  check: Validation,
): ListenerFilter | undefined {
  const { typedConfig: any } = filter;
  const bytesOf = (type: string): Uint8Array =>
    any ? configBytesOf(any, type, check) : new Uint8Array();
  return check.within('typed_config', () => {
    switch (listenerFilterOf(filter, check)) {
      case 'tls_inspector':
        return tlsInspector(bytesOf(TLS_INSPECTOR), check);
      case 'proxy_protocol':
        return proxyProtocol(bytesOf(PROXY_PROTOCOL), check);
      case 'http_inspector':
        return { kind: 'http' };
      default:
        return undefined;
    }
  });
}

function tlsInspector(bytes: Uint8Array, check: Validation): ListenerFilter {
  const message = check.decode(listenerFilters.tls_inspector.v3.TlsInspector, bytes);
  const maxBytes = message.maxClientHelloSize?.value ?? MAX_CLIENT_HELLO_BYTES;
  if (maxBytes < 256 || maxBytes > MAX_CLIENT_HELLO_BYTES) {
    const range = `256 to ${MAX_CLIENT_HELLO_BYTES}`;
    check.reject('max_client_hello_size', `is ${maxBytes}, not from ${range}`);
  }
  const closesIfMalformed = message.closeConnectionOnClientHelloParsingErrors;
  return { kind: 'tls', maxBytes, closesIfMalformed };
}

function proxyProtocol(bytes: Uint8Array, check: Validation): ProxyProtocol {
  const message = check.decode(ProxyProtocolMessage, bytes);
  const { KeyValuePair, TlvLocation } = ProxyProtocolMessage;
  const disallowed = message.disallowedVersions.map(version => version + 1);
  const versions = ([1, 2] as const).filter(version => !disallowed.includes(version));
  if (versions.length === 0) check.reject('disallowed_versions', 'leaves no version');
  const rules = check.each('rules', message.rules, ({ tlvType: type, onTlvPresent: pair }) => {
    if (type > 255) check.reject('tlv_type', `is ${type}, above 255`);
    if (!pair?.key) check.reject('on_tlv_present.key', 'is required');
    const namespace = pair.metadataNamespace || 'envoy.filters.listener.proxy_protocol';
    const isBase64 = pair.valueStringEncoding === KeyValuePair.ValueStringEncoding.BASE64;
    return { type, namespace, key: pair.key, encoding: isBase64 ? 'base64' : 'utf8' } as const;
  });
  const isMetadata = message.tlvLocation === TlvLocation.DYNAMIC_METADATA;
  if (!isMetadata && rules.length > 0) check.skip('rules');
  const isOptional = message.allowRequestsWithoutProxyProtocol;
  return { kind: 'proxy', isOptional, versions, rules: isMetadata ? rules : [] };
}

function predicate(message: Predicate, check: Validation): PortPredicate {
  const { orMatch, andMatch, notMatch, destinationPortRange: range } = message;
  const each = (field: string, rules: readonly Predicate[]): readonly PortPredicate[] =>
    check.each(field, rules, rule => predicate(rule, check));
  if (orMatch) return { kind: 'any', of: each('or_match.rules', orMatch.rules) };
  if (andMatch) return { kind: 'all', of: each('and_match.rules', andMatch.rules) };
  if (notMatch) {
    return { kind: 'none', of: [check.within('not_match', () => predicate(notMatch, check))] };
  }
  if (range) return { kind: 'range', start: range.start, end: range.end };
  return message.anyMatch ? { kind: 'all', of: [] } : check.reject('', 'has no rule');
}

/**
 * `bytes` are those that `message` was decoded from, and `http` is its connection manager. Only a
 * Listener that is meant for callers is NACKed for a fault in its TLS, since a gateway's may leave
 * the certificate to the user's own server.
 */
export function validateServedChain(
  message: wire.FilterChain,
  bytes: Uint8Array,
  http: ConnectionManager | undefined,
  { isGrpc, isInbound }: { isGrpc: boolean; isInbound: boolean },
  check: Validation,
): Contained<ServedChain> {
  const contain = <T>(isStrict: boolean, read: () => T): Contained<T> =>
    isStrict ? check.contain(read) : check.containAll(read);
  const filters = contain(isInbound || check.rules.validatesProxySettings, () =>
    validateNetworkFilters(message, http, isGrpc, check),
  );
  const transport = contain(isInbound, () => validateTransport(message, check));
  if (!transport.value) return { problem: transport.problem };
  if (!filters.value) return { problem: filters.problem };
  return { value: { id: fingerprint(bytes), ...transport.value, ...filters.value } };
}

const fingerprint = (bytes: Uint8Array): string =>
  new Secret(asBuffer(bytes).toString('latin1')).fingerprint;

function validateTransport(
  { transportSocket, transportSocketConnectTimeout: timeout }: wire.FilterChain,
  check: Validation,
): Pick<ServedChain, 'tls' | 'tlsId' | 'handshakeTimeoutMs'> {
  const context = check.within('transport_socket', () => tlsContextOf(transportSocket, check));
  const handshakeTimeoutMs =
    check.duration('transport_socket_connect_timeout', timeout) ?? HANDSHAKE_TIMEOUT_MS;
  if (!context) return { tls: undefined, tlsId: undefined, handshakeTimeoutMs };
  const { validateServerTls } = require('./downstream-tls') as typeof import('./downstream-tls');
  const tls = check.within('transport_socket.typed_config', () =>
    validateServerTls(context, check),
  );
  return { tls, tlsId: fingerprint(context), handshakeTimeoutMs };
}

function validateNetworkFilters(
  { filters: messages }: wire.FilterChain,
  http: ConnectionManager | undefined,
  isGrpc: boolean,
  check: Validation,
): Pick<ServedChain, 'filters' | 'tcp'> {
  const followsGrfc = isGrpc && check.rules.nacksUnsupported;
  const names = new Set<string>();
  const filters: HttpFilter[] = [];
  let tcp: TcpProxy | undefined;
  let hasEnded = false;
  check.each('filters', messages, message => {
    const { name, typedConfig: any } = message;
    const [type = ''] = typesOf(message, check);
    if (hasEnded) check.reject('', 'follows the TCP proxy, which must be last');
    if (followsGrfc && names.has(name)) check.reject('name', `repeats ${quote(name)}`);
    names.add(name);
    const parser = check.context.filters.get(type);
    // One client may serve both sides, and a waiver meant for a target must not open a server.
    if (parser?.waived && parser.enforcesSecurity) {
      check.refuse('typed_config', wrongType(type, 'which `skipFilters` cannot waive on a server'));
    }
    if (!any) {
      if (message.configDiscovery) check.refuse('config_discovery', SERVER_LACKS);
      return refuseFilter(message, check);
    }
    hasEnded = type === CONNECTION_MANAGER || type === TCP_PROXY;
    if (!hasEnded && !parser?.sides.includes('network')) return refuseFilter(message, check);
    check.within('typed_config', () => {
      if (type === CONNECTION_MANAGER) return http && checkManager(http, followsGrfc, check);
      if (type === TCP_PROXY) {
        if (followsGrfc) check.refuse('', wrongType(type, `which ${NOT_FOR_GRPC}`));
        return void (tcp = validateTcpProxy(configBytesOf(any, type, check), check));
      }
      const filter = parseFilter(any, 'network', false, check);
      check.rethrow(filter?.unsupported);
      if (filter) filters.push({ name, ...filter });
    });
  });
  if (hasEnded) return { filters, tcp };
  const problem = 'must end with an HTTP connection manager';
  // Envoy takes a chain with no end, and closes its connections or leaves them to other filters.
  return isGrpc
    ? check.reject('filters', problem)
    : check.refuse('filters', `${problem} or a TCP proxy`);
}

/** Refuses what a served port cannot apply. */
function checkManager(http: ConnectionManager, followsGrfc: boolean, check: Validation): void {
  const { routes, settings = {} } = http;
  const { codec, trustedHops, maxHeaderBytes = 0, maxHeaderCount = 0 } = settings.gateway ?? {};
  check.rethrow(settings.problem);
  if (!routes) check.refuse('scoped_routes', SERVER_LACKS);
  if (typeof routes === 'object' && routes.vhds) check.refuse('route_config.vhds', SERVER_LACKS);
  if (trustedHops && followsGrfc) {
    check.refuse('xff_num_trusted_hops', `${NOT_FOR_GRPC} (gRFC A41)`);
  }
  if (settings.gatewayProblem) check.refuse('', `cannot be served: ${settings.gatewayProblem}`);
  if (codec === 'HTTP3') check.refuse('codec_type', `is HTTP3, which ${SERVER_LACKS}`);
  if (!followsGrfc) return;
  // Only the calls that need a higher limit than Node's are refused, and not the whole Listener.
  if (maxHeaderBytes > MAX_HEADER_KB * 1024) {
    check.skip(`max_request_headers_kb (Node refuses calls with over about ${MAX_HEADER_KB})`);
  }
  if (maxHeaderCount > MAX_HEADER_COUNT) {
    const field = 'common_http_protocol_options.max_headers_count';
    check.skip(`${field} (Node refuses calls with over ${MAX_HEADER_COUNT})`);
  }
}
