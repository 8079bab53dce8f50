// Which Listener a sidecar would give an outbound connection: that of its address, or else that of
// its port, or else the one that all connections are redirected to.
import { isIP } from 'node:net';
import { formatAddress, parseAddress } from '../../resources/address';
import { WILDCARD } from '../../resources/delivery';
import { chainsOf } from '../../resources/listener/listener';
import { DIRECTIONS, isForCallers } from '../../resources/listener/socket-listener';
import type { ConfigSource } from '../../resources/model/config-source';
import { MAX_DESTINATIONS } from '../../resources/model/destination';
import type { SocketListener } from '../../resources/model/listener';
import type { ConnectionManager, Listener, RouteConfiguration } from '../../resources/model/routes';
import type { ResourceType } from '../../resources/resource-type';
import { covers } from '../../resources/route/virtual-hosts';
import { ListenerType, RouteConfigurationType } from '../../resources/types';
import { authorityOf, canonicalName } from '../../resources/xdstp';
import type { Clock, Timer } from '../../util/clock';
import { XdsError } from '../../util/errors';
import * as wire from '../../wire/config';
import type { Change, ResourceState, Subscription } from '../store/entry';
import type { Resources } from '../store/store';

/** Routes that take longer than this no longer hold up the other Listeners of their port. */
const PATIENCE_MS = 5000;

/** A Listener at one of its addresses. One that was rejected has only its error. */
export interface Claim {
  readonly listener: ResourceState<Listener>;
  /** It is unset for every address. */
  readonly ip: string | undefined;
  readonly isIPv6: boolean;
}

/** `unresolved` asks for the host's addresses. It is undefined while routes are on their way. */
export type Claimed = Claim | 'unclaimed' | 'unresolved' | undefined;

/** The Listeners of one port. */
interface Port {
  readonly byIp: Map<string, Claim>;
  readonly wildcards: Claim[];
}

interface Index {
  readonly byName: ReadonlyMap<string, ResourceState<Listener>>;
  readonly ports: ReadonlyMap<number, Port>;
  /** These have `use_original_dst`. */
  readonly catchAlls: readonly Claim[];
  /** It was rejected, and not even its address can be read, so it may be the one for any. */
  readonly unreadable: ResourceState<Listener> | undefined;
}

/** The names that the routes of one port's Listeners know. */
interface Domains {
  readonly exact: Map<string, Set<Claim>>;
  readonly wildcards: [domain: string, claim: Claim][];
  isComplete: boolean;
}

/** It has `last`, and no value, if its TTL has run out. */
interface ListenerState extends ResourceState<Listener> {
  readonly last?: Listener | undefined;
}

interface Held {
  readonly subscription: Subscription<unknown>;
  timer: Timer | undefined;
}

/** All of a client's Listeners, by the outbound connections that they take. */
export class OutboundListeners {
  /** The authorities of the Listeners that have come though nothing asked for them by name. */
  private readonly volunteering = new Set<string>();
  /** The store has let go of a value by the time that it reports the loss. */
  private readonly values = new Map<string, Listener>();
  /** They claim what they did until the control plane next answers, or an outage would lead round the mesh. */
  private readonly lapsed = new Map<string, ListenerState>();
  private readonly all: Subscription<Listener>;
  private readonly followers = new Set<() => void>();
  private readonly domains = new Map<number, Domains>();
  private readonly answers = new Map<string, unknown>();
  private current: Index | undefined;
  /** The routes and clusters that have been read since the Listeners last changed, and before. */
  private held = new Map<string, Held>();
  private stale = new Map<string, Held>();
  private hasLoaded = false;
  private isDue = false;

  constructor(
    private readonly resources: Resources,
    private readonly clock: Clock,
  ) {
    const reindex = (): void => {
      this.current = undefined;
      this.changed();
    };
    const changed = (change: Change, listener: ResourceState<Listener>): void => {
      this.note(change, listener);
      reindex();
    };
    const listed = (): void => {
      this.lapsed.clear();
      if (this.volunteering.size === 0) this.noteAll();
      reindex();
    };
    this.all = resources.subscribe(ListenerType, WILDCARD, { changed, listed });
    this.noteAll();
  }

  /** Whether the control plane has shown that it sends Listeners with names like this one unasked. */
  volunteers(name: string): boolean {
    return this.volunteering.has(authorityOf(name));
  }

  /** Whether the control plane has said which Listeners there are. Until it has, `error` may say why. */
  get isListed(): boolean {
    return this.all.answered === true && !this.isLoading;
  }

  /** Whether the bootstrap's own Listeners have yet to be validated, which takes a moment. */
  get isLoading(): boolean {
    const isUnread = ({ name, value, error }: ResourceState<Listener>): boolean =>
      name !== WILDCARD && !value && !error;
    this.hasLoaded ||= !this.all.covered().some(isUnread);
    return !this.hasLoaded;
  }

  get error(): XdsError | undefined {
    return this.all.error;
  }

  get unreadable(): XdsError | undefined {
    return this.index.unreadable?.error;
  }

  /** Calls `listener` after any change, until the returned function is called. */
  follow(listener: () => void): () => void {
    this.followers.add(listener);
    return () => void this.followers.delete(listener);
  }

  /** Keeps what was worked out from the Listeners, their routes and their clusters, until one changes. */
  remember<T>(key: string, work: () => T): T {
    const known = this.answers.get(key) as T | undefined;
    if (known !== undefined) return known;
    if (this.answers.size >= MAX_DESTINATIONS) this.answers.clear();
    const answer = work();
    this.answers.set(key, answer);
    return answer;
  }

  named(name: string): ResourceState<Listener> | undefined {
    return this.index.byName.get(canonicalName(name));
  }

  /** Gives the one Listener whose routes know the name, if there is one and its address is not needed. */
  findByDomain(host: string, port: number): Claimed {
    const { exact, wildcards, isComplete } = this.domainsOf(port);
    const wide = wildcards.flatMap(([domain, claim]) => (covers(domain, host) ? claim : []));
    const claims = [...(exact.get(host) ?? new Set(wide))].filter(claim => !needsAddress(claim));
    const specific = claims.filter(({ ip }) => ip);
    const found = specific.length === 1 ? specific[0] : ofFamily(claims.filter(({ ip }) => !ip));
    return found ?? (isComplete ? 'unclaimed' : undefined);
  }

  /** `addresses` are those of the host, if they are known. */
  findByAddress(addresses: readonly string[] | undefined, port: number): NonNullable<Claimed> {
    const { byIp, wildcards = [] } = this.index.ports.get(port) ?? {};
    if (!addresses && byIp?.size) return 'unresolved';
    for (const address of addresses ?? []) {
      const own = byIp?.get(formatAddress(address, port));
      if (own) return own;
    }
    const [first] = addresses ?? [];
    const found = ofFamily(wildcards, first) ?? ofFamily(this.index.catchAlls, first);
    return found && !addresses && needsAddress(found) ? 'unresolved' : (found ?? 'unclaimed');
  }

  /** Whether a Listener is named for the host, or routes know it. It is undefined until that is known. */
  knows(host: string): boolean | undefined {
    const { byName, ports } = this.index;
    for (const name of byName.keys()) if (name.replace(/:\d+$/, '') === host) return true;
    const found = [...ports.keys()].map(port => this.findByDomain(host, port));
    if (found.some(each => typeof each === 'object')) return true;
    return found.includes(undefined) ? undefined : false;
  }

  /** It is undefined while they are on their way, and null if they are scoped. */
  routesOf(http: ConnectionManager): RouteConfiguration | XdsError | null | undefined {
    const { routes = null, routesSource } = http;
    if (typeof routes !== 'string') return routes;
    const { value, error } = this.read(RouteConfigurationType, routes, routesSource);
    return value ?? (error?.stage === 'connection' ? undefined : error);
  }

  /** Subscribes to what a Listener names, for as long as it goes on being read. */
  read<T>(type: ResourceType<T>, name: string, source?: ConfigSource): ResourceState<T> {
    return this.hold(type, name, source).subscription as Subscription<T>;
  }

  private noteAll(): void {
    for (const listener of this.all.covered()) this.note('update', listener);
  }

  private note(change: Change, { name, value, error, isAsked }: ResourceState<Listener>): void {
    if (value) {
      this.values.set(name, value);
      this.lapsed.delete(name);
      if (isAsked === false) this.volunteering.add(authorityOf(name));
    } else if (change === 'remove') {
      const last = this.values.get(name);
      this.values.delete(name);
      if (error?.code === 'RESOURCE_EXPIRED') this.lapsed.set(name, { name, value, error, last });
    }
  }

  private hold<T>(type: ResourceType<T>, name: string, source: ConfigSource | undefined): Held {
    const key = `${type.label} ${source?.key} ${name}`;
    let held = this.held.get(key) ?? this.stale.get(key);
    if (!held) {
      const changed = (): void => this.changed();
      const subscription = this.resources.subscribe(type, name, { changed }, source);
      const added: Held = (held = { subscription, timer: undefined });
      if (subscription.value === undefined) {
        added.timer = this.clock.after(PATIENCE_MS, () => {
          added.timer = undefined;
          if (subscription.value === undefined) changed();
        });
      }
    }
    this.stale.delete(key);
    this.held.set(key, held);
    return held;
  }

  private changed(): void {
    this.domains.clear();
    this.answers.clear();
    if (this.isDue) return;
    this.isDue = true;
    queueMicrotask(() => {
      this.isDue = false;
      for (const follower of [...this.followers]) if (this.followers.has(follower)) follower();
    });
  }

  private get index(): Index {
    if (this.current) return this.current;
    for (const { subscription, timer } of this.stale.values()) {
      subscription.cancel();
      timer?.cancel();
    }
    [this.stale, this.held] = [this.held, new Map<string, Held>()];
    return (this.current = indexListeners([...this.all.covered(), ...this.lapsed.values()]));
  }

  private domainsOf(port: number): Domains {
    const listeners = this.index.ports.get(port);
    const known = this.domains.get(port);
    if (known) return known;
    const domains: Domains = { exact: new Map(), wildcards: [], isComplete: true };
    if (!listeners) return domains;
    this.domains.set(port, domains);
    for (const claim of [...listeners.byIp.values(), ...listeners.wildcards]) {
      const socket = claim.listener.value?.socket;
      for (const { http } of socket ? chainsOf(socket) : []) {
        if (http) this.addDomains(domains, port, claim, http);
      }
    }
    return domains;
  }

  private addDomains(into: Domains, port: number, claim: Claim, http: ConnectionManager): void {
    const routes = this.routesOf(http);
    if (routes === undefined) {
      const { timer } = this.hold(RouteConfigurationType, http.routes as string, http.routesSource);
      if (timer) into.isComplete = false;
    }
    if (!routes || routes instanceof XdsError) return;
    // A large mesh has thousands of domains that are one Listener's alone, so they share this set.
    const alone = new Set([claim]);
    for (const { domains } of routes.virtualHosts) {
      for (const given of domains) {
        const ownPort = /:(\d+)$/.exec(given);
        const domain = given.slice(0, ownPort?.index).toLowerCase();
        if (domain === '*' || (ownPort && Number(ownPort[1]) !== port)) continue;
        const others = into.exact.get(domain);
        if (domain.includes('*')) into.wildcards.push([domain, claim]);
        else if (!others) into.exact.set(domain, alone);
        else if (!others.has(claim))
          into.exact.set(domain, (others.size > 1 ? others : new Set(others)).add(claim));
      }
    }
  }
}

/** A mesh with both families of addresses has the same Listener twice. A name is taken for IPv4. */
function ofFamily(claims: readonly Claim[], address = ''): Claim | undefined {
  return claims.find(({ isIPv6 }) => isIPv6 === (isIP(address) === 6)) ?? claims[0];
}

/** Whether its filter chains tell apart the addresses that it takes. */
function needsAddress({ listener, ip }: Claim): boolean {
  const socket = listener.value?.socket;
  if (ip || !socket) return false;
  return socket.hasMatcher || socket.chains.some(({ match }) => match?.destinations.length);
}

type Placement = Pick<SocketListener, 'direction' | 'isGrpc' | 'takesRedirected'> & {
  readonly addresses: readonly (string | undefined)[];
};

function indexListeners(all: readonly ListenerState[]): Index {
  const byName = new Map<string, ResourceState<Listener>>();
  const placed: [ResourceState<Listener>, Placement][] = [];
  let unreadable: Index['unreadable'];
  for (const listener of all) {
    if (listener.name === WILDCARD) continue;
    const placement = placementOf(listener);
    if (placement && isForCallers(placement)) continue;
    byName.set(listener.name, listener);
    if (placement === null) unreadable ??= listener;
    if (placement) placed.push([listener, placement]);
  }
  const ports = new Map<number, Port>();
  const catchAlls: Claim[] = [];
  const isRedirected = placed.some(([, { takesRedirected }]) => takesRedirected);
  for (const [listener, { addresses, direction, takesRedirected }] of placed) {
    // Without redirection, a Listener with no direction is a gateway's, which callers dial themselves.
    if (!direction && !isRedirected) continue;
    for (const address of addresses) {
      const place = address ? parseAddress(address) : undefined;
      const { host = '0.0.0.0', port = 0 } = place && 'host' in place ? place : {};
      const ip = host === '0.0.0.0' || host === '::' ? undefined : host;
      const claim = { listener, ip, isIPv6: host.includes(':') };
      if (takesRedirected) {
        catchAlls.push({ ...claim, listener: unreadable ?? listener, ip: undefined });
      }
      if (takesRedirected || !address) continue;
      const own: Port = ports.get(port) ?? { byIp: new Map(), wildcards: [] };
      ports.set(port, own);
      if (ip) own.byIp.set(address, claim);
      else own.wildcards.push(claim);
    }
  }
  return { byName, ports, catchAlls, unreadable };
}

/**
 * A Listener that was rejected or has lapsed still claims its address, or its connections would pass
 * through with none of its TLS. It gives null if that cannot be read, and undefined for an API listener.
 */
function placementOf({
  last,
  value = last,
  rejected,
}: ListenerState): Placement | null | undefined {
  const socket = value?.socket;
  if (value) return socket && { ...socket, addresses: [socket.address, ...socket.otherAddresses] };
  if (!rejected) return null;
  try {
    const message = wire.listener.Listener.decode(Buffer.from(rejected.bytes, 'latin1'));
    const { apiListener, trafficDirection, useOriginalDst } = message;
    if (apiListener) return undefined;
    return {
      addresses: [message, ...message.additionalAddresses].map(({ address }) => {
        const { address: ip = '', portValue = 0 } = address?.socketAddress ?? {};
        return isIP(ip) ? formatAddress(ip, portValue) : undefined;
      }),
      direction: DIRECTIONS[trafficDirection],
      isGrpc: false,
      takesRedirected: useOriginalDst?.value ? 'unclaimed' : undefined,
    };
  } catch {
    return null;
  }
}
