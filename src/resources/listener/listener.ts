// A Listener is decoded once, and the same whoever subscribes to it. Each consumer then asks
// `unsupportedBy` what it cannot do.
import { listSome, quote } from '../../util/text';
import * as wire from '../../wire/config';
import { fieldsAt, readName } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import type { FilterChain, Role, SocketListener } from '../model/listener';
import type { Listener } from '../model/routes';
import { wrongType } from '../type-url';
import { FieldError, type Validation } from '../validation';
import { CONNECTION_MANAGER, validateConnectionManager } from './connection-manager';
import { isForCallers, validateSocketListener } from './socket-listener';

const API_LISTENER = 19;
/** A call comes by no connection, so nothing in these concerns an API listener. */
const SOCKET_FIELDS =
  /^(filter_chains|default_filter_chain|listener_filters|(additional_)?address)/;
/** Another kind of address only keeps a proxy's Listener from being found by its port. */
const ADDRESS = /^address/;
const CHAIN = /^(filter_chains\[\d+\]|default_filter_chain)(\.filter_chain_match)?/;

const CHOOSES_CHAIN = {
  problem: 'it chooses a filter chain by more than the SNI name, which a gateway does not do',
};

export function validateListener(bytes: Uint8Array, check: Validation): Listener {
  const decoded =
    fieldsAt(bytes, API_LISTENER).length > 0
      ? validateApiListener(bytes, check)
      : validateSocket(bytes, check);
  const { securityId } = check;
  const listener = securityId ? { ...decoded, securityId } : decoded;
  protectServingChains(listener, check);
  return listener;
}

/** Why a role can serve none of the Listener's requests. A served port asks each chain instead. */
export function unsupportedBy(
  role: Exclude<Role, 'server' | 'sidecar'>,
  { http }: Pick<Listener, 'http'>,
): string | undefined {
  if (http?.tcp && role === 'gateway') return 'it has no HTTP connection manager, only a TCP proxy';
  if (http?.tcp?.tunnelTo)
    return 'its TCP proxy has tunneling_config, which only a connection can follow';
  const settings = http?.settings;
  if (!settings || role === 'channel') return undefined;
  if (settings.problem || role === 'dispatcher') return settings.problem;
  const { codec = 'HTTP1', http1 } = settings.gateway ?? {};
  const problem = settings.gatewayProblem ?? settings.connection?.problem;
  if (problem) return problem;
  if (codec !== 'HTTP1') return `codec_type is ${codec}, and a gateway speaks only HTTP/1`;
  return http1?.headerCase === 'preserve'
    ? 'http_protocol_options.header_key_format.stateful_formatter is not supported'
    : undefined;
}

function validateApiListener(bytes: Uint8Array, check: Validation): Listener {
  const message = check.decode(wire.listener.Listener, bytes, { unused: SOCKET_FIELDS });
  const { name, apiListener, filterChains, defaultFilterChain } = message;
  if (message.address) check.skip('address');
  if (message.additionalAddresses.length > 0) check.skip('additional_addresses');
  if (message.useOriginalDst) check.skip('use_original_dst');
  if (filterChains.length > 0) check.skip('filter_chains');
  if (defaultFilterChain) check.skip('default_filter_chain');
  if (message.listenerFilters.length > 0) check.skip('listener_filters');
  const { value: http, problem } = check.within('api_listener.api_listener', () => {
    const any = apiListener?.apiListener ?? check.reject('', 'is required');
    if (typeNameOf(any.type_url) !== CONNECTION_MANAGER) {
      check.reject('', wrongType(any.type_url, 'not HttpConnectionManager'));
    }
    return check.contain(() => validateConnectionManager(any.value, check));
  });
  if (!http) return { name, http, unusable: failing(problem), problem };
  // Envoy ignores them beside an API listener, but whoever wrote them expects callers to be checked.
  if (![...filterChains, defaultFilterChain].some(chain => chain?.transportSocket)) {
    return { name, http };
  }
  const connection = {
    problem: 'it has both an api_listener and a filter chain with a transport_socket',
  };
  return { name, http: { ...http, settings: { ...http.settings, connection } } };
}

function validateSocket(bytes: Uint8Array, check: Validation): Listener {
  const isServer = isForServer(readName(bytes), check.context.serverListenerTemplate);
  // The gRFCs speak of API listeners and of servers' Listeners, and not of a proxy's.
  if (!isServer) check.rules = { ...check.rules, nacksUnsupported: false };
  const options = { unused: isServer ? undefined : ADDRESS, parts: CHAIN };
  const message = check.decode(wire.listener.Listener, bytes, options);
  const socket = validateSocketListener(message, bytes, isServer, check);
  const { name } = message;
  const chains = chainsOf(socket);
  // One with no chains still claims its port, which a laxer Listener would otherwise take.
  if (isServer || chains.length === 0) return { name, http: undefined, socket };
  const candidates = chains.filter(chain => chain.isHttp);
  const chosen = chooseForTarget(candidates, socket);
  if (chosen) {
    const connection = choosesChain(socket) ? CHOOSES_CHAIN : chosen.connection;
    return throughChain(name, socket, { ...chosen, connection });
  }
  const isTcp = candidates.length === 0 && !isForCallers(socket);
  const proxy = isTcp ? chooseForTarget(chains, socket) : undefined;
  if (proxy && (proxy.tcp ?? socket.direction)) return throughChain(name, socket, proxy);
  return { name, http: undefined, unusable: whyNoChain(candidates, chains), socket };
}

/** The Listener as it is to a target that takes `chain`. */
export function throughChain(name: string, socket: SocketListener, chain: FilterChain): Listener {
  const { http, tcp, discovery, problem = chain.targetProblem, connection } = chain;
  if (problem) return { name, http: undefined, unusable: failing(problem), socket };
  if (tcp) return { name, http: undefined, tcp, unusable: whyNoChain([], [chain]), socket };
  if (discovery) return { name, http, discovery: { ...discovery, connection }, socket };
  if (!http || !connection) return { name, http, socket };
  // A spread would give each Listener's settings a hidden class of their own.
  const settings = Object.assign({}, http.settings, { connection });
  return { name, http: { ...http, settings }, socket };
}

/** The name tells a server's Listener from a proxy's, which may hold what a server must reject. */
function isForServer(name: string, template: string | undefined): boolean {
  // An xdstp name's parameters may come in any order.
  const prefix = template?.split(template.startsWith('xdstp:') ? /%s|\?/ : '%s')[0];
  return prefix !== undefined && name.startsWith(prefix);
}

export function chainsOf({ chains, defaultChain }: SocketListener): readonly FilterChain[] {
  return defaultChain ? [...chains, defaultChain] : chains;
}

/** Whether it depends on a connection which chain that gets, if any. */
export function choosesChain(socket: SocketListener): boolean {
  const chains = chainsOf(socket);
  return socket.hasMatcher || chains.length > 1 || chains.some(chain => chain.isSelective);
}

/**
 * A call has no connection to match a chain against. It takes the only one, or else the one that
 * Envoy gives a connection that nothing singles out.
 */
function chooseForTarget(
  candidates: readonly FilterChain[],
  { defaultChain }: SocketListener,
): FilterChain | undefined {
  if (candidates.length === 1) return candidates[0];
  const open = candidates.filter(chain => !chain.isSelective && chain !== defaultChain);
  if (open.length > 1) return undefined;
  return open[0] ?? candidates.find(chain => chain === defaultChain);
}

function whyNoChain(candidates: readonly FilterChain[], chains: readonly FilterChain[]): string {
  if (candidates.length > 0) {
    return `has ${candidates.length} filter chains with an HTTP connection manager, and only a caller's connection could choose among them`;
  }
  const types = [...new Set(chains.flatMap(chain => chain.networkFilters))];
  const others = types.length > 0 ? `, only ${listSome(types, quote)}` : '';
  return `has no HTTP connection manager${others}`;
}

const failing = (problem: string): string => `needs what is not supported (${problem})`;

type Served = Partial<Pick<Listener, 'http' | 'problem' | 'socket' | 'securityId'>>;
type ChainState = Partial<FilterChain>;

/**
 * NACKs an update that would fail a whole filter chain that is serving, so that one push cannot take
 * out a fleet. If it changes TLS or authorization too, the old settings must not stay in force.
 */
export function protectServingChains(next: Served, check: Validation): void {
  const previous = check.previous as Served | undefined;
  if (!previous || previous.securityId !== next.securityId) return;
  const isInbound = next.socket !== undefined && isForCallers(next.socket);
  const statesOf = (served: Served): readonly ChainState[] =>
    served.socket ? chainsOf(served.socket) : [served];
  const serving = new Set(
    statesOf(previous)
      .filter(
        chain =>
          (chain.http ?? chain.discovery ?? chain.tcp ?? (isInbound && chain.served)) &&
          !failureOf(chain, isInbound),
      )
      .map(chain => chain.matchId),
  );
  for (const chain of statesOf(next)) {
    const failure = serving.has(chain.matchId) && failureOf(chain, isInbound);
    if (failure) throw new FieldError(`${failure}; it would fail a filter chain that is serving`);
  }
}

function failureOf(chain: ChainState, isInbound: boolean): string | undefined {
  const { http, problem = isInbound ? chain.serverProblem : chain.targetProblem } = chain;
  const filter = http?.filters.find(each => each.unsupported && !each.disabled && !each.waived);
  return problem ?? filter?.unsupported;
}
