// Does for a client what redirection to a sidecar does: it leads a host and port to their Listener.
import { LRUCache } from 'lru-cache';
import { isIP } from 'node:net';
import { formatAddress, isLoopback, parseHostPort } from '../../resources/address';
import { listenerFiltersFor, UNINSPECTED } from '../../resources/listener/chain-match';
import { MAX_CLIENT_HELLO_BYTES } from '../../resources/listener/served-listener';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ConnectionRoute, Destination, Dialled } from '../../resources/model/destination';
import type { Inspected, Inspection } from '../../resources/model/listener';
import type { Listener } from '../../resources/model/routes';
import type { ResourceType } from '../../resources/resource-type';
import {
  type ListenerTemplates,
  listenerNameOf,
  type TargetName,
} from '../../resources/target-name';
import { ListenerType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import { isOutage, XdsError } from '../../util/errors';
import type { Located } from '../graph/targets';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import { type Arrival, arrivalAt, AS_HTTP, chainFor, passesThrough } from './chains';
import { type Claim, OutboundListeners } from './listeners';
import { ListenerSearch } from './search';

/** How many of the targets that connections have named stay subscribed. */
const MAX_NAMED = 10_000;
/** A URL leaves out the first, and a gRPC target the second, so a Listener's name may too. */
const DEFAULT_PORTS = [80, 443];
/** An API listener has only routes, so TLS that the application makes itself must be told apart. */
const FOR_API_LISTENER: Inspection = {
  filters: [{ kind: 'tls', maxBytes: MAX_CLIENT_HELLO_BYTES, closesIfMalformed: false }],
  timeoutMs: 0,
  continuesOnTimeout: false,
};
const CANNOT_LIST = 'If it cannot list them, name the hosts of the mesh in XDS_MESH_INCLUDE_HOSTS';

/** An answer, the reason for a failure or for a wait that may yet end, or a plain wait. */
type Look<T> = () => T | XdsError | undefined;

type Found = Destination | 'unresolved';

interface Client {
  readonly env: Environment;
  /** Reading it throws once the client is closed. */
  readonly resources: Resources;
}

export class Redirection {
  private all: OutboundListeners | undefined;
  private readonly waiters = new Set<() => void>();
  private readonly named = new LRUCache<string, ListenerSearch>({
    maxSize: MAX_NAMED,
    sizeCalculation: () => 1,
    dispose: search => search.cancel(),
  });

  /** `redirects` says whether a target may lead to a Listener that has another name. */
  constructor(
    private readonly client: Client,
    private readonly bootstrap: ListenerTemplates & { readonly envoy?: unknown },
    private readonly redirects: () => boolean,
  ) {}

  /** Whether it follows every Listener. */
  get isListing(): boolean {
    return this.all !== undefined;
  }

  locate(target: TargetName, listenerName: string): Pick<Located, 'key' | 'scope'> {
    const { connection } = target;
    const place = this.placeOf(target);
    if (!place && !connection) return {};
    const scope = (resources: Resources): Resources => ({
      destination: place && formatAddress(place.host, place.port),
      subscribe: <T>(
        type: ResourceType<T>,
        name: string,
        subscriber: Subscriber<T>,
        source?: ConfigSource,
      ) =>
        type === ListenerType
          ? (this.search(
              target,
              resources,
              subscriber as Subscriber<unknown>,
            ) as Subscription<unknown> as Subscription<T>)
          : resources.subscribe(type, name, subscriber, source),
    });
    return { key: `${listenerName}\n${JSON.stringify(connection)}`, scope };
  }

  findDestination(dialled: Dialled, signal: AbortSignal): Destination | Promise<Destination> {
    const { target, host, address = isIP(host) ? host : undefined } = dialled;
    if (target) return this.until(() => this.lookUp(target, dialled), signal);
    const look = (addresses: readonly string[] | undefined): Found | Promise<Found> =>
      this.until(() => this.redirect(dialled, addresses), signal);
    const first = look(address ? [address] : undefined);
    if (first !== 'unresolved' && !(first instanceof Promise)) return first;
    return (async () => {
      const found = await first;
      return found === 'unresolved'
        ? ((await look(await dialled.resolve())) as Destination)
        : found;
    })();
  }

  knowsHost(host: string, signal: AbortSignal): boolean | Promise<boolean> {
    return this.until(() => this.whenListed(listeners => listeners.knows(host)), signal);
  }

  close(): void {
    this.named.clear();
    this.wake();
  }

  private get listeners(): OutboundListeners {
    const { resources, env } = this.client;
    if (!this.all) (this.all = new OutboundListeners(resources, env.clock)).follow(this.wake);
    return this.all;
  }

  private readonly wake = (): void => {
    for (const retry of [...this.waiters]) retry();
  };

  private placeOf({ authority, name }: TargetName): { host: string; port: number } | undefined {
    return !authority && this.redirects() ? parseHostPort(name) : undefined;
  }

  private search(
    target: TargetName,
    resources: Resources,
    subscriber: Subscriber<Listener>,
  ): ListenerSearch {
    const place = this.placeOf(target);
    return new ListenerSearch(
      listenerNameOf(target, this.bootstrap),
      place && { ...place, listeners: () => this.listeners, isListed: this.all?.isListed === true },
      target.connection,
      { resources, env: this.client.env },
      subscriber,
    );
  }

  /** Finds the destination of a target that the caller knows to be in the mesh. */
  private lookUp(target: TargetName, dialled: Dialled): Destination | XdsError | undefined {
    const { resources } = this.client;
    const name = listenerNameOf(target, this.bootstrap);
    let search = this.named.get(name);
    if (!search) {
      this.named.set(name, (search = this.search(target, resources, { changed: this.wake })));
    }
    const { arrival, value, error } = search;
    return arrival || value ? destinationOf(target, arrival, dialled) : error;
  }

  private whenListed<T>(look: (listeners: OutboundListeners) => T): T | XdsError | undefined {
    const { listeners } = this;
    // A gRPC client's control plane may answer only by name, and every host would then look outside.
    if (listeners.isListed && (this.bootstrap.envoy || !listeners.isEmpty)) return look(listeners);
    const { error } = listeners;
    if (isOutage(error)) return error;
    const problem = `The control plane has listed no Listeners. ${CANNOT_LIST}`;
    return new XdsError('STREAM_FAILED', problem, { cause: error });
  }

  /** `addresses` are those of the host, if they are known. */
  private redirect(
    dialled: Dialled,
    addresses: readonly string[] | undefined,
  ): Destination | 'unresolved' | XdsError | undefined {
    return this.whenListed(listeners => {
      const { host, port } = dialled;
      const hostPort = formatAddress(host, port);
      for (const name of [hostPort, host]) {
        const target = { authority: '', name };
        const named = listeners.named(listenerNameOf(target, this.bootstrap));
        const arrival = named?.value && arrivalAt(named.value);
        const isOwnPort = arrival ? [0, port].includes(arrival.port) : DEFAULT_PORTS.includes(port);
        if (!named || (name === host && !isOwnPort)) continue;
        return named.value ? destinationOf(target, arrival, dialled) : named.error;
      }
      // An address that was dialled may be one pod of many that its name stands for.
      const known =
        isIP(host) || dialled.address ? 'unclaimed' : listeners.findByDomain(host, port);
      if (!known) return undefined;
      if (typeof known === 'object') return this.arrive(known, hostPort, known.ip ?? '', dialled);
      // The application's own lookup will give the error, or will lead nowhere near a sidecar.
      if (addresses?.every(isLoopback)) return 'outside';
      const claim = listeners.findByAddress(addresses, port);
      if (claim === 'unclaimed') return listeners.unreadable ?? 'outside';
      if (claim === 'unresolved') return claim;
      const address = claim.ip ?? addresses?.find(each => !isLoopback(each)) ?? '';
      const isOutside = !claim.ip && this.isOutside(claim, address, dialled);
      if (isOutside !== false) return isOutside && 'outside';
      return address
        ? this.arrive(claim, formatAddress(address, port), address, dialled)
        : 'unresolved';
    });
  }

  private arrive(
    { listener: { value, error }, ip }: Claim,
    name: string,
    address: string,
    dialled: Dialled,
  ): Destination | XdsError | undefined {
    const arrival = value && arrivalAt(value, { address, port: dialled.port });
    if (!arrival) return error;
    const isOutside = (authority: string): boolean =>
      passesThrough(chainFor(arrival, AS_HTTP), [authority], this.listeners) === true;
    const mayBeOutside = !ip && isIP(dialled.host) && isOutside(dialled.host);
    return destinationOf(
      { authority: '', name },
      arrival,
      dialled,
      mayBeOutside ? isOutside : undefined,
    );
  }

  /** Whether the connection would be passed through, whatever its first bytes may be. */
  private isOutside({ listener }: Claim, address: string, dialled: Dialled): boolean | undefined {
    const { host, port, inspected } = dialled;
    const arrival = listener.value && arrivalAt(listener.value, { address, port });
    if (!arrival) return false;
    // A bare address says nothing of the host or the server name that will follow.
    const { chains, defaultChain } = arrival.socket;
    const goesByName = [...chains, defaultChain].some(
      each => each?.isHttp || each?.match?.serverNames.length,
    );
    if (isIP(host) && !inspected && goesByName) return false;
    const asTls: Inspected = { ...UNINSPECTED, transportProtocol: 'tls', serverName: host };
    const hosts = [host, address].flatMap(each => (each ? [each, formatAddress(each, port)] : []));
    const verdicts = (inspected ? [inspected] : [UNINSPECTED, AS_HTTP, asTls]).map(bytes =>
      passesThrough(chainFor(arrival, bytes), hosts, this.listeners),
    );
    return verdicts.includes(false) ? false : !verdicts.includes(undefined) || undefined;
  }

  /** Calls `look` after each change until it has an answer. An outage is waited out, until `signal` aborts. */
  private until<T>(look: Look<T>, signal: AbortSignal): T | Promise<T> {
    let outage: XdsError | undefined;
    const answer = (): T | undefined => {
      const found = look();
      if (!(found instanceof XdsError)) return found;
      if (!isOutage(found) || found.code === 'CLIENT_CLOSED') throw found;
      return void (outage = found);
    };
    return (
      answer() ??
      new Promise<T>((resolve, reject) => {
        const retry = (): void => {
          try {
            const found = answer();
            if (found === undefined && !signal.aborted) return;
            if (found === undefined) throw outage ?? signal.reason;
            resolve(found);
          } catch (error) {
            reject(error as Error);
          }
          this.waiters.delete(retry);
          signal.removeEventListener('abort', retry);
        };
        this.waiters.add(retry);
        signal.addEventListener('abort', retry);
        if (signal.aborted) retry();
      })
    );
  }
}

/** `arrival` is unset for an API listener. */
function destinationOf(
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
  // Whoever wrote a PROXY header for this Listener was another proxy.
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
