// Does for a client what redirection to a sidecar does: it leads a host and port to their Listener.
import { LRUCache } from 'lru-cache';
import { isIP } from 'node:net';
import { formatAddress, parseHostPort } from '../../resources/address';
import {
  type Destination,
  type Dialled,
  MAX_DESTINATIONS,
  type Wait,
} from '../../resources/model/destination';
import {
  type ListenerTemplates,
  listenerNameOf,
  type TargetName,
} from '../../resources/target-name';
import { ListenerType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import { isOutage, messageOf, XdsError } from '../../util/errors';
import type { Located } from '../graph/targets';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import { destinationOf, findDialled, type Found } from './destination';
import { OutboundListeners } from './listeners';
import { ListenerSearch } from './search';

/** An answer, the reason for a failure or for a wait that may yet end, or a plain wait. */
type Look<T> = () => T | XdsError | undefined;

interface Client {
  readonly env: Environment;
  /** Reading it throws once the client is closed. */
  readonly resources: Resources;
}

export class Redirection {
  private all: OutboundListeners | undefined;
  private closed: XdsError | undefined;
  private readonly waiters = new Set<() => void>();
  private readonly named = new LRUCache<string, ListenerSearch>({
    maxSize: MAX_DESTINATIONS,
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
        ...[type, name, subscriber, source]: Parameters<typeof resources.subscribe<T>>
      ) => {
        if (type !== ListenerType) return resources.subscribe(type, name, subscriber, source);
        const search: Subscription<unknown> = this.search(target, resources, subscriber);
        return search as Subscription<T>;
      },
    });
    return { key: `${listenerName}\n${JSON.stringify(connection)}`, scope };
  }

  findDestination(dialled: Dialled, wait: Wait): Destination | Promise<Destination> {
    const { target, host, isShared, address = isIP(host) ? host : undefined } = dialled;
    if (dialled.goesByAddress) {
      return dialled.resolve().then(found => {
        if (dialled.isExcluded?.()) return 'outside';
        const resolve = (): Promise<readonly string[]> => Promise.resolve(found);
        return this.findDestination({ ...dialled, goesByAddress: false, resolve }, wait);
      });
    }
    if (target) return this.lookUp(target, dialled, wait);
    const look = (addresses: readonly string[] | undefined): Found | Promise<Found> => {
      const find = (listeners: OutboundListeners): ReturnType<Look<Found>> =>
        listeners.remember(
          JSON.stringify([
            host,
            dialled.port,
            addresses,
            dialled.address,
            isShared,
            dialled.inspected,
          ]),
          () =>
            findDialled({
              ...dialled,
              addresses,
              listeners,
              templates: this.bootstrap,
              podAddress: this.client.env.podAddress,
            }),
        );
      return this.until(() => this.whenListed('outside', find), wait);
    };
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
    return this.until(() => this.whenListed(false, listeners => listeners.knows(host)), { signal });
  }

  close(): void {
    this.closed = new XdsError('CLIENT_CLOSED', 'The XdsClient is closed');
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
    subscriber: Subscriber<unknown>,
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
  private lookUp(
    target: TargetName,
    dialled: Dialled,
    wait: Wait,
  ): Destination | Promise<Destination> {
    const name = listenerNameOf(target, this.bootstrap);
    const known = this.named.get(name);
    const search = known ?? this.search(target, this.client.resources, { changed: this.wake });
    const look = (): ReturnType<Look<Destination>> => {
      const { arrival, value, error } = search;
      return arrival || value ? destinationOf(target, arrival, dialled) : error;
    };
    if (known) return this.until(look, wait);
    // It joins the cache last, so that a burst of other targets cannot push it out while it waits.
    return (async () => this.until(look, wait))().finally(() => {
      if (this.named.has(name) || this.closed) search.cancel();
      else this.named.set(name, search);
    });
  }

  /** `look` gives `absent` for a host that the Listeners do not have, which only a whole list can show. */
  private whenListed<T>(absent: T, look: (listeners: OutboundListeners) => T): T | XdsError {
    const { listeners } = this;
    const found = listeners.isListed ? look(listeners) : absent;
    // A gRPC client's control plane may answer only by name, and every other host would look outside.
    const isWhole =
      listeners.isListed &&
      (this.bootstrap.envoy ?? listeners.volunteers(this.bootstrap.listenerTemplate));
    if (found !== absent || isWhole) return found;
    const { error } = listeners;
    if (error && isOutage(error)) return error;
    const advice = 'If it cannot, name the hosts of the mesh in XDS_MESH_INCLUDE_HOSTS';
    const problem = `The control plane has not listed its Listeners. ${advice}`;
    return new XdsError('STREAM_FAILED', problem, { cause: error });
  }

  /** Calls `look` after each change until it has an answer. An outage is waited out, until `wait` ends. */
  private until<T>(look: Look<T>, wait: Wait): T | Promise<T> {
    let outage: XdsError | undefined;
    const answer = (): T | undefined => {
      if (this.closed) throw this.closed;
      const found = look();
      if (!(found instanceof XdsError)) return found;
      if (!isOutage(found)) throw found;
      return void (outage = found);
    };
    return (
      answer() ??
      new Promise<T>((resolve, reject) => {
        const { signal } = wait;
        const retry = (): void => {
          try {
            const found = answer();
            if (found === undefined && !signal.aborted) return;
            if (found === undefined) throw outage ?? signal.reason;
            resolve(found);
          } catch (error) {
            reject(error instanceof Error ? error : new Error(messageOf(error)));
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
