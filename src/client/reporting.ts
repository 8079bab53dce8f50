import type { MetricsSinkConfig } from '../bootstrap/envoy-config';
import { ServerChannel } from '../rpc/server-channel';
import type { ClientMetrics } from '../telemetry/metrics/client-metrics';
import type { MeterProviderLike } from '../telemetry/metrics/meter-provider';
import type { Reporter } from '../util/environment';
import type { XdsError } from '../util/errors';
import type { Store } from '../watchers/store/store';
import { ClientEvents } from './events';
import type { Mesh } from './mesh';

/** Passes what happens in a client on to its listeners and, if anything reads them, its metrics. */
export class Reporting implements Reporter {
  readonly events: ClientEvents;
  private metrics: ClientMetrics | undefined;
  /** By the provider or sink that each exports to. */
  private readonly exporters = new Map<object, { close(): void | Promise<void> }>();
  private closed: Promise<unknown> | undefined;

  constructor(private readonly mesh: Mesh) {
    this.events = new ClientEvents(mesh.log);
  }

  meterWith(provider: MeterProviderLike): void {
    if (this.exporters.has(provider)) return;
    const { exportTo } =
      require('../telemetry/metrics/open-telemetry') as typeof import('../telemetry/metrics/open-telemetry');
    this.exporters.set(provider, exportTo(provider, this.loadMetrics(), this.mesh.log));
  }

  streamTo(config: MetricsSinkConfig): void {
    const { MetricsSink } =
      require('../telemetry/metrics/sink') as typeof import('../telemetry/metrics/sink');
    const { node, channelOptions, env } = this.mesh.settings;
    const channel = new ServerChannel(config.server, channelOptions, env);
    this.exporters.set(config, new MetricsSink(channel, config, this.loadMetrics(), node, env));
  }

  connection(server: string, error: XdsError | undefined): void {
    if (error) this.metrics?.serverFailed(server);
    this.events.emit('connection', { server, connected: !error, ...(error && { error }) });
  }

  response(...[server, typeUrl, outcome]: Parameters<Reporter['response']>): void {
    const { version, valid, invalid, nack: message } = outcome;
    this.metrics?.received(server, typeUrl, valid, invalid);
    if (message) this.events.emit('nack', { server, typeUrl, version, message });
  }

  expired(server: string, typeUrl: string, name: string, error: XdsError): void {
    this.metrics?.expired(server, typeUrl, name);
    this.events.emit('expiry', { server, typeUrl, name, error });
  }

  retried(cluster: string): void {
    this.metrics?.retried(cluster);
  }

  refused(cluster: string, reason: string): void {
    this.metrics?.refused(cluster, reason);
  }

  /** Resolves when the last metrics have gone, however often it is called. */
  async close(): Promise<void> {
    this.events.clear();
    await (this.closed ??= Promise.all(
      [...this.exporters.values()].map(async each => each.close()),
    ));
  }

  private loadMetrics(): ClientMetrics {
    if (this.metrics) return this.metrics;
    const { mesh } = this;
    const { ClientMetrics } =
      require('../telemetry/metrics/client-metrics') as typeof import('../telemetry/metrics/client-metrics');
    const stores = (): Store[] =>
      [...mesh.servers, ...(mesh.sources?.open.values() ?? [])].map(({ store }) => store);
    this.metrics = new ClientMetrics(stores, mesh.env.clock);
    mesh.services.monitor = this.metrics.monitor;
    return this.metrics;
  }
}
