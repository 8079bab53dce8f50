// Follows a target's Listener: the one with its name, or else the one that its host and port lead to.
import { isIP } from 'node:net';
import { canonicalHost } from '../../resources/address';
import type { Inspected } from '../../resources/model/listener';
import type { Listener } from '../../resources/model/routes';
import { ListenerType } from '../../resources/types';
import { Backoff } from '../../util/backoff';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { askSystem } from '../graph/dns';
import type { ResourceState, Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import { type Arrival, arrivalAt, AS_HTTP, listenerFor } from './chains';
import type { OutboundListeners } from './listeners';

/** A Service seldom changes its address, and thousands of hosts may be kept warm. */
const REFRESH_MS = 60_000;
const RETRY = { initialMs: 1000, maxMs: REFRESH_MS, multiplier: 2 };

/** It is set where a host and port may lead to a Listener that has another name. */
export interface Redirectable {
  readonly host: string;
  readonly port: number;
  /** The first call subscribes to every Listener. */
  listeners(): OutboundListeners;
  /** Whether they are known already, so that the control plane need not be asked for the name. */
  readonly isListed: boolean;
}

/** It stands in for a subscription to the Listener, and its value is as one connection sees that. */
export class ListenerSearch implements Subscription<Listener> {
  value: Listener | undefined;
  error: XdsError | undefined;
  /** It is unset for an API listener. */
  arrival: Arrival | undefined;
  private named: Subscription<Listener> | undefined;
  private unfollow: (() => void) | undefined;
  private dns: HostAddresses | undefined;
  private claimed: string | undefined;

  /** With no `connection`, it is for requests. */
  constructor(
    private readonly asked: string,
    private readonly place: Redirectable | undefined,
    private readonly connection: Inspected | undefined,
    private readonly context: { readonly resources: Resources; readonly env: Environment },
    private readonly subscriber: Subscriber<Listener>,
  ) {
    if (!place?.isListed) this.askByName();
    this.refresh();
  }

  get name(): string {
    return this.claimed ?? this.asked;
  }

  covered(): ResourceState<Listener>[] {
    return [this];
  }

  cancel(): void {
    this.named?.cancel();
    this.unfollow?.();
    this.dns?.cancel();
  }

  private readonly changed = (): void => {
    const { value, error } = this;
    this.refresh();
    if (value !== this.value) this.subscriber.changed(this.value ? 'update' : 'remove', this);
    else if (error !== this.error) this.subscriber.changed('error', this);
  };

  private askByName(): Subscription<Listener> {
    const { resources } = this.context;
    return (this.named ??= resources.subscribe(ListenerType, this.asked, {
      changed: this.changed,
    }));
  }

  private refresh(): void {
    const { place } = this;
    const listeners = this.named?.value ? undefined : place?.listeners();
    this.unfollow ??= listeners?.follow(this.changed);
    if (listeners?.isLoading) return this.take(undefined);
    if (!place || !listeners?.isListed || listeners.named(this.asked)) return this.takeNamed();
    const { host, port } = place;
    let addresses = isIP(host) ? [host] : undefined;
    let claim = addresses ? 'unclaimed' : listeners.findByDomain(host, port);
    if (claim === 'unclaimed') claim = listeners.findByAddress(addresses, port);
    if (claim === 'unresolved') {
      const { found } = (this.dns ??= new HostAddresses(host, this.context.env, this.changed));
      if (found instanceof XdsError) return this.take(found);
      addresses = found;
      claim = addresses && listeners.findByAddress(addresses, port);
    } else if (claim) {
      this.dns?.cancel();
      this.dns = undefined;
    }
    // What is serving goes on while another Listener's routes, or the host's addresses, are awaited.
    if (!claim) return this.take(this.value);
    if (typeof claim === 'string') return this.takeNamed();
    this.named?.cancel();
    this.named = undefined;
    const { name, value, error } = claim.listener;
    this.claimed = name;
    this.arrival = value && arrivalAt(value, { address: claim.ip ?? addresses?.[0] ?? '', port });
    this.take(this.arrival ? listenerFor(this.arrival, this.connection ?? AS_HTTP) : error);
  }

  private takeNamed(): void {
    const { value, error } = this.askByName();
    const { connection } = this;
    this.claimed = undefined;
    this.arrival = value && arrivalAt(value);
    this.take(
      connection && this.arrival ? listenerFor(this.arrival, connection) : (value ?? error),
    );
  }

  private take(found: Listener | XdsError | undefined): void {
    const error = found instanceof XdsError ? found : undefined;
    this.value = found instanceof XdsError ? undefined : found;
    // An outage is news at every attempt, and any other error only if it reads differently.
    if (error?.stage === 'connection' || error?.message !== this.error?.message) this.error = error;
  }
}

/** Keeps one name resolved. Its last answer outlasts any failure to get another. */
class HostAddresses {
  found: string[] | XdsError | undefined;
  private readonly backoff: Backoff;
  private timer: Timer | undefined;
  private isCancelled = false;

  constructor(
    private readonly host: string,
    private readonly env: Environment,
    private readonly changed: () => void,
  ) {
    this.backoff = new Backoff(RETRY, env.random);
    this.ask();
  }

  cancel(): void {
    this.isCancelled = true;
    this.timer?.cancel();
  }

  private ask(): void {
    askSystem(this.host, { family: 'all' }, ({ addresses, problem }) => {
      if (this.isCancelled) return;
      if (!problem) {
        this.found = addresses.map(canonicalHost);
        this.backoff.reset();
      } else if (!Array.isArray(this.found)) {
        const why = `No route knows ${quote(this.host)}, and DNS does not say which Listener has its address`;
        this.found = new XdsError('DNS_FAILED', `${why}: ${problem}`);
      }
      const delayMs = problem ? this.backoff.next() : REFRESH_MS;
      this.timer = this.env.clock.after(delayMs, () => this.ask());
      this.changed();
    });
  }
}
