// Which filter chain an outbound connection gets, and whether that only passes it through.
import { formatAddress, parseHostPort } from '../../resources/address';
import { chooseChain, listenerFiltersFor, UNINSPECTED } from '../../resources/listener/chain-match';
import type { Cluster } from '../../resources/model/clusters';
import type { HttpLevel } from '../../resources/model/http';
import type { FilterChain, Inspected, SocketListener } from '../../resources/model/listener';
import type { FilterOverrides, Listener, Route } from '../../resources/model/routes';
import { findVirtualHost } from '../../resources/route/virtual-hosts';
import { ClusterType } from '../../resources/types';
import { isOutage, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { viewOf } from '../graph/chain-view';
import type { OutboundListeners } from './listeners';

/** What a request stands for where there is no connection to inspect. */
export const AS_HTTP: Inspected = { ...UNINSPECTED, applicationProtocols: ['http/1.1', 'h2c'] };

/** These guard nothing and count nothing, so they keep no outside host in the mesh. */
const HARMLESS = /^envoy\.extensions\.filters\.http\.(cors|fault|router)\./;

/** A Listener that takes connections, and where one of them was going. */
export interface Arrival {
  readonly name: string;
  readonly socket: SocketListener;
  /** It is empty if the Listener's chains do not ask for it. */
  readonly address: string;
  readonly port: number;
}

/** A Listener that is asked for by name has connections to its own address. */
export function arrivalAt(
  { name, socket }: Listener,
  to?: Pick<Arrival, 'address' | 'port'>,
): Arrival | undefined {
  if (!socket) return undefined;
  const { host: address = '', port = 0 } = parseHostPort(socket.address ?? '') ?? {};
  return { name, socket, address, port, ...to };
}

/** `bytes` is what every inspector would find, of which the Listener sees what its own do. */
export function chainFor(arrival: Arrival, bytes: Inspected): FilterChain | XdsError {
  const { name, socket, address: localAddress, port: localPort } = arrival;
  const label = `Listener ${quote(name)}`;
  if (socket.choiceProblem) {
    return new XdsError(
      'RESOURCE_INVALID',
      `${label} takes no connection: ${socket.choiceProblem}`,
    );
  }
  const needed = bytes.transportProtocol === 'tls' ? 'tls' : 'http';
  const isSeen = listenerFiltersFor(socket, localPort).some(({ kind }) => kind === needed);
  // A redirected connection comes from the pod's own address, which we take for no other.
  const ends = { localAddress, localPort, remoteAddress: '0.0.0.1', remotePort: 0 };
  const chain = chooseChain(socket, ends, isSeen ? bytes : UNINSPECTED);
  if (chain) return chain;
  const to = localAddress ? formatAddress(localAddress, localPort) : `port ${localPort}`;
  return new XdsError('NO_ROUTE', `${label} has no filter chain for this connection to ${to}`);
}

/** The Listener as it is to a connection, which meets one of its chains. */
export function listenerFor(arrival: Arrival, bytes: Inspected): Listener | XdsError {
  const chain = chainFor(arrival, bytes);
  return chain instanceof XdsError ? chain : viewOf(arrival.name, arrival.socket, chain);
}

/**
 * Whether a chain sends all that comes for each of `hosts` to where it was going, with no TLS, no
 * check and no edit. It is undefined until the routes and the cluster have come.
 */
export function passesThrough(
  chain: FilterChain | XdsError,
  hosts: readonly string[],
  listeners: OutboundListeners,
): boolean | undefined {
  if (chain instanceof XdsError || chain.targetProblem) return false;
  const manager = chain.http ?? (chain.isSelective ? undefined : chain.tcp);
  if (!manager?.filters.every(({ type, waived }) => waived || HARMLESS.test(type))) return false;
  // Istio's metrics count the connections that pass through.
  if (manager.tcp?.networkFilters?.length) return false;
  const routes = listeners.routesOf(manager);
  if (routes === undefined) return undefined;
  if (!routes || routes instanceof XdsError || routes.vhds || !isPlain(routes)) return false;
  const fallback = findVirtualHost(routes, '*');
  const [route] = fallback?.routes ?? [];
  if (!fallback || !route || !isPlain(fallback) || fallback.rateLimits || !takesAll(route)) {
    return false;
  }
  if (hosts.some(host => findVirtualHost(routes, host, true) !== fallback)) return false;
  const [only, other] = route.action.kind === 'forward' ? route.action.clusters : [];
  if (!only || other || !isPlain(only)) return false;
  const { value, error } = listeners.read(ClusterType, only.name);
  return value ? isPassthrough(value) : error && !isOutage(error) ? false : undefined;
}

function isPlain(level: { http?: HttpLevel; filterOverrides: FilterOverrides }): boolean {
  const { requestHeaders, responseHeaders, mirrors, problem } = level.http ?? {};
  const setting = requestHeaders ?? responseHeaders ?? mirrors ?? problem;
  return !setting && Object.keys(level.filterOverrides).length === 0;
}

function takesAll(route: Route): boolean {
  const { path, headers, query, grpcOnly, fraction, withoutTls } = route.match;
  const { action } = route;
  if (action.kind !== 'forward' || action.rateLimits || !isPlain(route)) return false;
  if (action.http?.pathRewrite ?? action.http?.hostRewrite ?? withoutTls ?? route.match.conditions)
    return false;
  const isAnyPath = path.kind === 'prefix' && path.value.length <= 1 && '/'.startsWith(path.value);
  return isAnyPath && headers.length + query.length === 0 && !grpcOnly && fraction === 1;
}

function isPassthrough({
  discovery,
  security,
  filters,
  unsupported,
  connection,
}: Cluster): boolean {
  const setting =
    security ?? filters ?? unsupported ?? connection?.sourceAddresses ?? connection?.proxyProtocol;
  return discovery.kind === 'original_dst' && !discovery.port && !setting;
}
