import type { ClusterMonitor } from '../lb/services';
import type { Environment, Reporter } from '../util/environment';
import { messageOf, type XdsError } from '../util/errors';
import type { Store } from '../watchers/store/store';
import type { ClientMetrics } from './metrics/client-metrics';
import type { MeterProviderLike } from './metrics/open-telemetry';

/** What an `XdsClient` emits. `server` is an ADS server's URI, or describes another source. */
export interface XdsClientEvents {
  /** A server has started or stopped working. Further failed attempts are not news. */
  connection: { readonly server: string; readonly connected: boolean; readonly error?: XdsError };
  /** A response was refused. `message` is what the server is told. */
  nack: {
    readonly server: string;
    readonly typeUrl: string;
    readonly version: string;
    readonly message: string;
  };
  /** A resource was dropped, because its TTL ran out. */
  expiry: {
    readonly server: string;
    readonly typeUrl: string;
    readonly name: string;
    readonly error: XdsError;
  };
}

type EventName = keyof XdsClientEvents;
type Listener = (event: never) => unknown;

interface Exporter {
  close(): void | Promise<void>;
}

/** @internal */
export function checkMeterProvider(provider: MeterProviderLike | undefined): void {
  if (provider !== undefined && typeof provider?.getMeter !== 'function') {
    throw new TypeError('`meterProvider` must be an OpenTelemetry MeterProvider');
  }
}

/** @internal Passes what happens in a client on to its listeners and its metrics. */
export class ClientReporter implements Reporter {
  private readonly listeners = new Map<EventName, Set<{ listener: Listener; once: boolean }>>([
    ['connection', new Set()],
    ['nack', new Set()],
    ['expiry', new Set()],
  ]);
  private metrics: ClientMetrics | undefined;
  /** They are keyed by the provider or sink that each exports to. */
  private readonly exporters = new Map<object, Exporter>();

  constructor(
    private readonly env: Environment,
    private readonly clusters: { monitor: ClusterMonitor | undefined },
    private readonly stores: () => Store[],
  ) {}

  add(name: EventName, listener: Listener, once: boolean): void {
    const entries = this.listeners.get(name);
    if (!entries) throw new TypeError('The event must be "connection", "nack" or "expiry"');
    if (typeof listener !== 'function') throw new TypeError('The listener must be a function');
    entries.add({ listener, once });
  }

  remove(name: EventName, listener: Listener): void {
    const entries = this.listeners.get(name);
    for (const entry of entries ?? []) if (entry.listener === listener) entries?.delete(entry);
  }

  meterWith(provider: MeterProviderLike): void {
    this.addExporter(provider, metrics => metrics.exportTo(provider, this.env.log));
  }

  /** Does nothing if there already is one for `destination`. The first one starts the counting. */
  addExporter(destination: object, start: (metrics: ClientMetrics) => Exporter): void {
    if (this.exporters.has(destination)) return;
    if (!this.metrics) {
      const { ClientMetrics } =
        require('./metrics/client-metrics') as typeof import('./metrics/client-metrics');
      this.metrics = new ClientMetrics(this.stores, this.env.clock);
      this.clusters.monitor = this.metrics.monitor;
    }
    this.exporters.set(destination, start(this.metrics));
  }

  connection(server: string, error: XdsError | undefined): void {
    if (error) this.metrics?.serverFailed(server);
    this.emit('connection', { server, connected: !error, ...(error && { error }) });
  }

  response(...[server, typeUrl, outcome]: Parameters<Reporter['response']>): void {
    const { version, valid, invalid, nack: message } = outcome;
    this.metrics?.received(server, typeUrl, valid, invalid);
    if (message) this.emit('nack', { server, typeUrl, version, message });
  }

  expired(server: string, typeUrl: string, name: string, error: XdsError): void {
    this.metrics?.expired(server, typeUrl, name);
    this.emit('expiry', { server, typeUrl, name, error });
  }

  retried(cluster: string): void {
    this.metrics?.instruments.retries.with(cluster).add(1);
  }

  refused(cluster: string, reason: string): void {
    this.metrics?.instruments.refusals.with(cluster, reason).add(1);
  }

  /** Resolves when the last metrics have gone. */
  async close(): Promise<void> {
    for (const entries of this.listeners.values()) entries.clear();
    await Promise.all([...this.exporters.values()].map(async exporter => exporter.close()));
  }

  /** Calls each listener outside the work that caused the event, and survives its faults. */
  private emit<E extends EventName>(name: E, event: XdsClientEvents[E]): void {
    const entries = this.listeners.get(name);
    if (!entries?.size) return;
    Object.freeze(event);
    for (const entry of entries) {
      Promise.resolve()
        .then(() => {
          const isListening = entry.once ? entries.delete(entry) : entries.has(entry);
          return isListening && entry.listener(event as never);
        })
        .catch((error: unknown) => {
          this.env.log.warn(`A listener for "${name}" threw: ${messageOf(error)}`);
        });
    }
  }
}
