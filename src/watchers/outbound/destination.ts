// What a sidecar would do with a connection that an application has dialled, by the Listeners as they are.
import { isIP } from 'node:net';
import { formatAddress, isLoopback } from '../../resources/address';
import { listenerFiltersFor, UNINSPECTED } from '../../resources/listener/chain-match';
import { chainsOf } from '../../resources/listener/listener';
import { MAX_CLIENT_HELLO_BYTES } from '../../resources/listener/served-listener';
import type { ConnectionRoute, Destination, Dialled } from '../../resources/model/destination';
import type { Inspected, Inspection } from '../../resources/model/listener';
import {
  type ListenerTemplates,
  listenerNameOf,
  type TargetName,
} from '../../resources/target-name';
import { XdsError } from '../../util/errors';
import { type Arrival, arrivalAt, AS_HTTP, chainFor, passesThrough } from './chains';
import type { Claim, OutboundListeners } from './listeners';

/** A URL leaves out the first, and a gRPC target the second, so a Listener's name may too. */
const DEFAULT_PORTS = [80, 443];
/** An API listener has only routes, so TLS that the application makes itself must be told apart. */
const FOR_API_LISTENER: Inspection = {
  filters: [{ kind: 'tls', maxBytes: MAX_CLIENT_HELLO_BYTES, closesIfMalformed: false }],
  timeoutMs: 0,
  continuesOnTimeout: false,
};

/** `unresolved` asks for the host's addresses, and is never the answer once they are given. */
export type Found = Destination | 'unresolved';

interface Question extends Dialled {
  /** They are those of the host, if they are known. */
  readonly addresses: readonly string[] | undefined;
  readonly listeners: OutboundListeners;
  readonly templates: ListenerTemplates;
  /** Istio redirects no connection that a pod makes to this address of its own. */
  readonly podAddress: string | undefined;
}

/** Gives undefined while something that it needs is on its way. */
export function findDialled(question: Question): Found | XdsError | undefined {
  const { host, port, addresses, listeners, templates } = question;
  const hostPort = formatAddress(host, port);
  for (const name of [hostPort, host]) {
    const target = { authority: '', name };
    const named = listeners.named(listenerNameOf(target, templates));
    const arrival = named?.value && arrivalAt(named.value);
    const isOwnPort = arrival ? [0, port].includes(arrival.port) : DEFAULT_PORTS.includes(port);
    if (!named || (name === host && !isOwnPort)) continue;
    return named.value ? destinationOf(target, arrival, question) : named.error;
  }
  // An address that was dialled may be one pod of many that its name stands for.
  const known = isIP(host) || question.address ? 'unclaimed' : listeners.findByDomain(host, port);
  if (!known) return undefined;
  if (typeof known === 'object') return arrive(known, host, known.ip ?? '', question);
  // The application's own lookup will give the error, or will lead nowhere near a sidecar.
  if (addresses?.every(each => isLoopback(each) || each === question.podAddress)) return 'outside';
  const ordered = addresses && ownFamilyFirst(addresses, question.podAddress);
  const claim = listeners.findByAddress(ordered, port);
  if (claim === 'unclaimed') return listeners.unreadable ?? 'outside';
  if (claim === 'unresolved') return claim;
  const address = claim.ip ?? ordered?.find(each => !isLoopback(each)) ?? '';
  const isPassed = !claim.ip && isOutside(claim, address, question);
  if (isPassed !== false) return isPassed && 'outside';
  return address ? arrive(claim, address, address, question) : 'unresolved';
}

/** We dial one address, where Node would go on from those that the pod has no way to reach. */
function ownFamilyFirst(addresses: readonly string[], podAddress = ''): readonly string[] {
  const rank = (address: string): number => Number(isIP(address) !== isIP(podAddress));
  return addresses.toSorted((a, b) => rank(a) - rank(b));
}

/** `host` and the port make the target, by which the graph finds the same Listener. */
function arrive(
  { listener: { value, error }, ip }: Claim,
  host: string,
  address: string,
  question: Question,
): Destination | XdsError | undefined {
  const { port, listeners } = question;
  const arrival = value && arrivalAt(value, { address, port });
  if (!arrival) return error;
  const isPassed = (authority: string): boolean | undefined =>
    passesThrough(chainFor(arrival, AS_HTTP), [authority], listeners);
  const mayBeOutside = !ip && isBare(question) && isPassed(question.address ?? question.host);
  if (mayBeOutside === undefined) return undefined;
  const target = { authority: '', name: formatAddress(host, port) };
  const byHost = mayBeOutside ? (authority: string) => isPassed(authority) === true : undefined;
  return destinationOf(target, arrival, question, byHost);
}

/** A bare address says nothing of the host or the server name that will follow. */
function isBare({ host, isShared = false }: Dialled): boolean {
  return isShared || isIP(host) !== 0;
}

/** Whether the connection would be passed through, whatever its first bytes may be. */
function isOutside({ listener }: Claim, address: string, question: Question): boolean | undefined {
  const { host, port, inspected, listeners } = question;
  const arrival = listener.value && arrivalAt(listener.value, { address, port });
  if (!arrival) return false;
  const goesByName = chainsOf(arrival.socket).some(
    ({ isHttp, match }) => isHttp || match?.serverNames.length,
  );
  if (isBare(question) && !inspected && goesByName) return false;
  const asTls: Inspected = { ...UNINSPECTED, transportProtocol: 'tls', serverName: host };
  const hosts = [host, address].flatMap(each => (each ? [each, formatAddress(each, port)] : []));
  const verdicts = (inspected ? [inspected] : [UNINSPECTED, AS_HTTP, asTls]).map(bytes =>
    passesThrough(chainFor(arrival, bytes), hosts, listeners),
  );
  return verdicts.includes(false) ? false : !verdicts.includes(undefined) || undefined;
}

/** `arrival` is unset for an API listener. */
export function destinationOf(
  target: TargetName,
  arrival: Arrival | undefined,
  { inspected }: Dialled,
  isOutside?: (authority: string) => boolean,
): Destination {
  const http: ConnectionRoute = { kind: 'http', dialled: target.name, isOutside };
  if (!arrival) {
    if (inspected?.transportProtocol === 'tls') return 'outside';
    return {
      inspection: FOR_API_LISTENER,
      route: bytes => (bytes.transportProtocol === 'tls' ? { kind: 'outside' } : http),
    };
  }
  const { socket, port } = arrival;
  // Only another proxy would have written a PROXY header.
  const filters = listenerFiltersFor(socket, port).filter(({ kind }) => kind !== 'proxy');
  return {
    inspection:
      socket.inspection && filters.length > 0 ? { ...socket.inspection, filters } : undefined,
    route(connection) {
      const chain = chainFor(arrival, connection);
      if (chain instanceof XdsError) throw chain;
      return chain.isHttp ? http : { kind: 'tcp', target: { ...target, connection } };
    },
  };
}
