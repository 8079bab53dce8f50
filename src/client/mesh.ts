import type { ServedPort, ServeOptions } from '../inbound/served-port';
import type { ClustersDump, XdsDump } from '../inspect/dump';
import type { ExplainOptions, Explanation } from '../inspect/explain';
import type { Host } from '../lb/host';
import type { Destination, Dialled, Wait } from '../resources/model/destination';
import type { ProviderConfig } from '../resources/model/tls';
import { formatTargetName, type TargetName } from '../resources/target-name';
import type { Certificates } from '../security/certificates';
import type { LoadReporter } from '../telemetry/load-reporter';
import type { MeterProviderLike } from '../telemetry/metrics/open-telemetry';
import { ClientReporter } from '../telemetry/reporter';
import { SharedClusterServices } from '../upstream/cluster-services';
import { type Clock, holdProcess, type Random, systemClock, type Timer } from '../util/clock';
import { reserveDescriptors } from '../util/descriptors';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { INSPECT, type Log } from '../util/log';
import { TimerQueue } from '../util/timer-queue';
import type { TargetHandle, TargetObserver } from '../watchers/graph/target';
import { type Located, Targets } from '../watchers/graph/targets';
import type { Resources, Store } from '../watchers/store/store';
import type { WatchOwner } from '../watchers/watch';

/** What differs between kinds of mesh: where resources come from, and their names. */
export interface MeshProvider {
  /** The public class, as messages name it. */
  readonly clientName: string;
  /** The environment that the provider was given, with whatever it adds. */
  readonly env: Environment;
  /** Where everything that belongs to no target subscribes. */
  readonly resources: Resources;
  readonly certificateProviders?: ReadonlyMap<string, ProviderConfig> | undefined;
  /** Whether no server or source that is in use is out of reach. */
  readonly isConnected: boolean;
  /** Begins whatever runs unasked. It is called once the mesh is whole. */
  start(): void;
  /** What to subscribe to for a target and host. Throws an XdsError if there can be none such. */
  locate(name: TargetName, host: string | undefined): Located & { name: TargetName };
  /** The target that an HTTP request to `host` is for. */
  targetOfHost(host: string): TargetName;
  /**
   * What a sidecar would do with a new connection. It waits for configuration until `wait` ends,
   * and throws or rejects with an XdsError. An answer that is known already comes at once.
   */
  findDestination(dialled: Dialled, wait: Wait): Destination | Promise<Destination>;
  /** Whether it routes a name, on any port, that DNS does not know. It waits until `signal` aborts. */
  knowsHost(host: string, signal: AbortSignal): Promise<boolean>;
  /** Where a new target subscribes. */
  resourcesForTarget(): Resources;
  /** Adds to a target's problem what an operator needs to find it on the control plane. */
  describeProblem(name: TargetName, problem: string): string;
  /** Hears that HTTP requests are to be routed, so that their settings count as used. */
  expectHttp?(): void;
  /** The stores that metrics count. */
  stores(): Store[];
  /** Reports the load of the clusters that a server has sent, unless that server has gone. */
  newLoadReporter?(server: number): LoadReporter | undefined;
  /** Completes a dump, and yields now and then. */
  dumpSteps(clusters: ClustersDump, options: { values: boolean }): Generator<void, XdsDump>;
  explain(target: string, options: ExplainOptions | undefined): Promise<Explanation>;
  serve(server: unknown, options: ServeOptions): Promise<ServedPort>;
  close(): void | Promise<void>;
}

interface MeshOptions {
  readonly clock?: Clock | undefined;
  readonly random?: Random | undefined;
  readonly meterProvider?: MeterProviderLike | undefined;
}

/** The inside of a client, which adapters use too: its targets, watches and shared services. */
export class Mesh<Provider extends MeshProvider = MeshProvider> implements WatchOwner {
  readonly provider: Provider;
  readonly env: Environment;
  readonly targets: Targets;
  readonly services: SharedClusterServices;
  private readonly watches = new Set<{ close(): void }>();
  private readonly releaseDescriptors: () => void;
  private loadedCertificates: Certificates | undefined;
  private loadedReporter: ClientReporter | undefined;
  private hold: Timer | undefined;
  private closedError: XdsError | undefined;
  private closing: Promise<unknown> | undefined;

  /** `createProvider` may keep the mesh, but must not use it before its `start` is called. */
  constructor(
    options: MeshOptions,
    readonly log: Log,
    createProvider: (mesh: Mesh, env: Environment) => Provider,
  ) {
    const provider = createProvider(this, {
      clock: new TimerQueue(options.clock ?? systemClock),
      random: options.random ?? Math.random,
      log,
      isDown: cluster => areDown(this.services.hostsOf(cluster)),
    });
    this.provider = provider;
    this.env = provider.env;
    this.targets = new Targets(this.env, () => provider.resourcesForTarget());
    this.services = new SharedClusterServices(this, server => provider.newLoadReporter?.(server));
    this.meterWith(options.meterProvider);
    provider.start();
    this.releaseDescriptors = reserveDescriptors();
  }

  /** Events and metrics, which cost nothing until this is first read. */
  get reporter(): ClientReporter {
    this.loadedReporter ??= new ClientReporter(this.env, this.services, () =>
      this.provider.stores(),
    );
    return (this.env.reporter = this.loadedReporter);
  }

  /** Does nothing if it already records with `provider`, or is closed. */
  meterWith(provider: MeterProviderLike | undefined): void {
    if (provider && !this.closedError) this.reporter.meterWith(provider);
  }

  get clientName(): string {
    return this.provider.clientName;
  }

  get isClosed(): boolean {
    return this.closedError !== undefined;
  }

  get isConnected(): boolean {
    return this.provider.isConnected;
  }

  /** Where everything that belongs to no target subscribes. Throws once the client is closed. */
  get resources(): Resources {
    if (this.closedError) throw this.closedError;
    return this.provider.resources;
  }

  /** The certificates of all that this client secures. */
  get certificates(): Certificates {
    if (this.loadedCertificates) return this.loadedCertificates;
    const { Certificates } =
      require('../security/certificates') as typeof import('../security/certificates');
    const { certificateProviders: providers, resources: secrets, env } = this.provider;
    return (this.loadedCertificates = new Certificates({ providers, secrets, env }));
  }

  /**
   * Joins the graph of a target, which all who dial it share. With no `host`, the graph stops at
   * the routes. Throws an XdsError if it cannot.
   */
  openTarget(given: TargetName, host: string | undefined, observer: TargetObserver): TargetHandle {
    if (this.closedError) throw this.closedError;
    const { name, ...found } = this.provider.locate(given, host);
    const explain = (error: XdsError): XdsError => this.explain(name, error);
    const handle = this.targets.open(found, observer, explain);
    handle.target.name ??= name.authority ? formatTargetName(name) : name.name;
    return handle;
  }

  /** Adds what an operator needs to find the fault on the control plane. */
  explain(name: TargetName, error: XdsError): XdsError {
    const message = this.provider.describeProblem(name, error.message);
    return new XdsError(error.code, message, { cause: error });
  }

  opened(watch: { close(): void }): void {
    this.watches.add(watch);
    this.hold ??= holdProcess();
  }

  closed(watch: { close(): void }): void {
    this.watches.delete(watch);
    if (this.watches.size > 0) return;
    this.hold?.cancel();
    this.hold = undefined;
  }

  /** Ends everything at once. Every call resolves when the last reports have gone. */
  async close(): Promise<void> {
    if (!this.closedError) {
      this.closedError = new XdsError('CLIENT_CLOSED', `The ${this.clientName} is closed`);
      const lastMetrics = this.loadedReporter?.close();
      for (const watch of [...this.watches]) watch.close();
      this.targets.close(this.closedError);
      this.loadedCertificates?.close();
      this.closing = Promise.all([lastMetrics, this.services.close(), this.provider.close()]);
      this.releaseDescriptors();
    }
    await this.closing;
  }

  /** A bootstrap may hold keys. */
  [INSPECT](): string {
    return '[Mesh]';
  }
}

function areDown(hosts: Iterable<Host>): boolean {
  let hasAny = false;
  for (const { state } of hosts) {
    if (state !== 'failed') return false;
    hasAny = true;
  }
  return hasAny;
}
