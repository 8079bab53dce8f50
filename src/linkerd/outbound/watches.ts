// The destinations that were dialled lately, each kept up to date by its controllers.
import { LRUCache } from 'lru-cache';
import { isIP } from 'node:net';
import { splitHostPort } from '../../resources/address';
import type { ConnectionRoute, Destination } from '../../resources/model/destination';
import type { Inspected, Inspection } from '../../resources/model/listener';
import type { Timer } from '../../util/clock';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { LinkerdContext } from '../context';
import type { Discovery } from '../destination';
import type { Feed } from '../destination/feed';
import type { Service } from '../destination/service';
import { passesThrough } from '../routes';

type Handling = Exclude<Destination, 'outside'>;
/** How the mesh carries a destination's connections, which it need not if `isOutside`. */
export type Found = Handling & { readonly isOutside: boolean };

/** The limit of those that are kept, and also of those that are waited for at once. */
const MAX_WATCHES = 256;
/** `Get` refuses a name at once, but says nothing about a Service that has no endpoints. */
const REFUSAL_MS = 250;
const TLS_INSPECTOR = { kind: 'tls', maxBytes: 16 * 1024, closesIfMalformed: false } as const;

export class Watches {
  private readonly kept = new LRUCache<string, Watch>({
    max: MAX_WATCHES,
    dispose: watch => watch.waiting.size > 0 || watch.close(),
  });
  /** Those that connections are waiting for, which are not in `kept`. */
  private readonly awaited = new Map<string, Watch>();
  /** The connections that wait for room in `awaited`, the oldest first. */
  private readonly queue = new Set<() => void>();
  private sweep: Timer | undefined;

  constructor(
    private readonly context: LinkerdContext,
    private readonly discovery: () => Discovery,
  ) {
    context.onClose(() => {
      this.sweep?.cancel();
      this.kept.clear();
      const waiting = [...this.awaited.values()].flatMap(watch => [...watch.waiting]);
      for (const retry of [...this.queue, ...waiting]) retry();
    });
  }

  /** As `answer`, if that is known already. */
  peek(name: string): Found | XdsError | undefined {
    const watch = this.kept.get(name);
    if (watch) watch.usedAt = this.context.env.clock.now();
    return watch?.answer;
  }

  /**
   * Resolves to an error if the name is no Service. It rejects if a controller's answer cannot be
   * used, and waits for one that is out of reach until `signal` aborts.
   */
  answer(name: string, signal: AbortSignal): Promise<Found | XdsError> {
    return new Promise((resolve, reject) => {
      const known = this.peek(name);
      if (known) return resolve(known);
      const discovery = this.discovery();
      let watch: Watch | undefined;
      const retry = (): void => {
        const { closed } = this.context;
        if (!closed && !signal.aborted) {
          watch ??= this.join(name, discovery, retry);
          if (!watch?.answer && (!watch?.problem || watch.problem.stage === 'connection')) return;
        }
        signal.removeEventListener('abort', retry);
        this.queue.delete(retry);
        if (closed) reject(new XdsError('CLIENT_CLOSED', 'The LinkerdClient is closed'));
        else if (watch?.answer) resolve(watch.answer);
        else reject(watch?.problem ?? unanswered(name, watch?.silent));
        if (watch) this.leave(watch, retry);
      };
      signal.addEventListener('abort', retry);
      retry();
    });
  }

  /** With no room, it puts `retry` in the queue. */
  private join(name: string, discovery: Discovery, retry: () => void): Watch | undefined {
    const { awaited, kept, queue } = this;
    let watch = awaited.get(name) ?? kept.get(name);
    if (!watch && awaited.size >= MAX_WATCHES) return void queue.add(retry);
    queue.delete(retry);
    watch ??= new Watch(name, discovery, this.context);
    watch.waiting.add(retry);
    awaited.set(name, watch);
    kept.delete(name);
    return watch;
  }

  private leave(watch: Watch, retry: () => void): void {
    watch.waiting.delete(retry);
    if (watch.waiting.size > 0) return;
    this.awaited.delete(watch.name);
    if (watch.answer && !this.context.closed) this.keep(watch);
    else watch.close();
    // Those in the queue may be answered at once, and must not each add to the stack.
    if (this.queue.size > 0) queueMicrotask(() => this.admit());
  }

  private admit(): void {
    for (const retry of this.queue) {
      if (this.awaited.size >= MAX_WATCHES) return;
      retry();
    }
  }

  private keep(watch: Watch): void {
    watch.usedAt = this.context.env.clock.now();
    this.kept.set(watch.name, watch);
    if (!this.sweep) this.dropIdle();
  }

  private dropIdle(): void {
    const { env, config } = this.context;
    this.sweep = undefined;
    for (const watch of [...this.kept.rvalues()] as Watch[]) {
      const leftMs = watch.usedAt + config.outbound.discoveryIdleMs - env.clock.now();
      if (leftMs > 0) return void (this.sweep = env.clock.after(leftMs, () => this.dropIdle()));
      this.kept.delete(watch.name);
    }
  }
}

function unanswered(name: string, feed: Feed | undefined): XdsError {
  const who = feed?.controller.description ?? "Linkerd's controllers";
  return new XdsError(
    'RESOURCE_TIMEOUT',
    `No answer about ${quote(name)} came from ${who} in time`,
  );
}

/** One `host:port`. */
class Watch {
  /** It is an error if the host is a name, and no Service has it. */
  answer: Found | XdsError | undefined;
  /** Why there is no answer, if a controller is at fault. */
  problem: XdsError | undefined;
  usedAt = 0;
  readonly waiting = new Set<() => void>();
  /** It is set for a name. Only `Get` tells a Service from an ExternalName, or from nothing. */
  private readonly endpoints: Feed | undefined;
  private service: Service | undefined;
  private readonly held: Timer[] = [];

  constructor(
    readonly name: string,
    private readonly discovery: Discovery,
    private readonly context: LinkerdContext,
  ) {
    if (!isIP(splitHostPort(name)?.host ?? '')) {
      const feed = (this.endpoints = discovery.endpointsOf(name));
      feed.isProbe = true;
      const silence = context.env.clock.after(REFUSAL_MS, () => this.update(true));
      this.held.push(silence, feed.slot.subscribe({ changed: () => this.update() }));
    }
    this.update();
  }

  /** A stream that has yet to answer. */
  get silent(): Feed | undefined {
    return this.service?.unanswered[0] ?? this.endpoints;
  }

  close(): void {
    for (const each of this.held.splice(0)) each.cancel();
  }

  private update(isOverdue = false): void {
    const { endpoints } = this;
    // The policy controller keeps a record of every name that it is asked about, so `Get` goes first.
    const mayExist = !endpoints || (!refusalBy(endpoints) && (isOverdue || endpoints.version > 0));
    if (mayExist || (endpoints.error && !refusalBy(endpoints))) this.watchService();
    this.problem = undefined;
    this.answer = refusalBy(endpoints) ?? (this.service && this.read(this.service));
    for (const retry of [...this.waiting]) if (this.waiting.has(retry)) retry();
  }

  private watchService(): void {
    if (this.service) return;
    this.service = this.discovery.service(this.name);
    this.held.push({ cancel: this.service.observe(() => this.update()) });
  }

  private read(service: Service): Found | XdsError | undefined {
    const { name, profile, policy, profileFeed, unanswered } = service;
    const isName = this.endpoints !== undefined;
    const refusal = isName && refusalBy(profileFeed);
    if (refusal) return refusal;
    // A profile is empty for a port that the Service lacks, which a headless one's pods may still have.
    if (isName && profile && !profile.fullyQualifiedName && !profile.endpoint) {
      return new XdsError('RESOURCE_NOT_FOUND', `The Service of ${quote(name)} has no such port`);
    }
    if (unanswered.length > 0) return void (this.problem = unanswered.find(f => f.error)?.error);
    const isOutside = !isName && isUntouched(service);
    // Unless a policy says where the address is, it may have gone to a meshed pod since we last heard.
    const isStale = profileFeed && (!profileFeed.isCurrent || profileFeed.rejection);
    if (isOutside && !policy && isStale) return void (this.problem = profileFeed.error);
    // Nothing of such a connection is read, so its server may speak first.
    if (isOutside) return { ...always(tcpRoute(name, '')), isOutside };
    return { ...handlingOf(service, this.context.config.outbound.detectTimeoutMs), isOutside };
  }
}

function refusalBy(feed: Feed | undefined): XdsError | undefined {
  const code = feed?.failure?.code;
  return code === 'RESOURCE_NOT_FOUND' || code === 'TARGET_INVALID' ? feed?.failure : undefined;
}

/** Whether a sidecar would pass any bytes at all to the address, as they are and in plaintext. */
function isUntouched(service: Service): boolean {
  const { profile, policy } = service;
  // A port that is declared to be HTTP or TLS takes nothing else, and so its TCP has a refusal.
  return [undefined, ''].every(serverName =>
    passesThrough(service.translate(serverName, profile, policy)),
  );
}

/** The result may outlive the watch, and so holds on to none of its messages. */
function handlingOf({ name, profile, policy }: Service, timeoutMs: number): Handling {
  const http: ConnectionRoute = { kind: 'http', dialled: name };
  const tcp = tcpRoute(name, '');
  const inspect = (filter: Inspection['filters'][number]): Inspection => ({
    filters: [filter],
    timeoutMs,
    continuesOnTimeout: true,
  });
  const kind = policy?.protocol?.kind ?? 'detect';
  if (kind === 'tls') {
    const route = ({ serverName }: Inspected): ConnectionRoute => tcpRoute(name, serverName);
    return { inspection: inspect(TLS_INSPECTOR), route };
  }
  if (kind !== 'detect') return always(kind === 'opaque' ? tcp : http);
  if (profile?.opaqueProtocol) return always(tcp);
  // The ALPN values of an application's own TLS do not make it HTTP.
  const route = ({ transportProtocol, applicationProtocols }: Inspected): ConnectionRoute =>
    transportProtocol === 'raw_buffer' && applicationProtocols.length > 0 ? http : tcp;
  return { inspection: inspect({ kind: 'http' }), route };
}

function always(route: ConnectionRoute): Handling {
  return { inspection: undefined, route: () => route };
}

/** Only TLSRoutes look at a connection, so all others of a target share one Listener. */
function tcpRoute(name: string, serverName: string): ConnectionRoute {
  const transportProtocol = serverName ? 'tls' : 'raw_buffer';
  const connection = { serverName, transportProtocol, applicationProtocols: [] } as const;
  return { kind: 'tcp', target: { authority: '', name, connection } };
}
