import type { Bootstrap } from '../bootstrap';
import { createFilterTable } from '../filters';
import type { Host } from '../lb/host';
import type { Source } from '../resources/delivery';
import { RULES } from '../resources/profile';
import { formatTargetName, listenerNameOf, type TargetName } from '../resources/target-name';
import { isXdstp } from '../resources/xdstp';
import type { ServerConfig } from '../rpc/server-config';
import type { Certificates } from '../security/certificates';
import { toWireNode } from '../sources/node';
import type { MeterProviderLike } from '../telemetry/metrics/meter-provider';
import type { FilterServices } from '../upstream/services/services';
import { holdProcess, systemClock, type Timer } from '../util/clock';
import { reserveDescriptors } from '../util/descriptors';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { INSPECT } from '../util/inspect';
import type { Log } from '../util/log';
import { quote } from '../util/text';
import { TimerQueue } from '../util/timer-queue';
import { Target, type TargetObserver } from '../watchers/graph/target';
import type { Resources, Store } from '../watchers/store/store';
import { unlistedAuthority, withoutAds } from '../watchers/store/unlisted';
import type { TargetHandle } from '../watchers/target-watch';
import type { WatchOwner } from '../watchers/watch';
import { SharedClusterServices } from './cluster-services';
import type { ConfigSources } from './config-sources';
import type { Dialect } from './dialect';
import { Federation } from './federation';
import { Followers } from './followers';
import type { XdsClientOptions } from './options';
import type { Reporting } from './reporting';
import { LayeredRuntime } from './runtime';
import { Server, type ServerSettings } from './server';
import { SharedTargetHandle } from './target-handle';
import { tlsScopeOf } from './tls-scope';

const MAX_RESPONSE_BYTES = 256 * 1024 * 1024;

/** The inside of an XdsClient, which adapters use too: its servers, targets and watches. */
export class Mesh implements WatchOwner {
  readonly env: Environment;
  /** One for each distinct config, at the index of its `id`. None connects until it is needed. */
  readonly servers: readonly Server[];
  readonly settings: ServerSettings;
  /** Unset until something comes from anywhere but ADS. */
  sources: ConfigSources | undefined;
  readonly services: SharedClusterServices;
  /** Set if its resources are translated from another protocol. */
  dialect: Dialect | undefined;
  readonly runtime: LayeredRuntime | undefined;
  /** Unset with one server and no authorities. */
  private readonly federation: Federation | undefined;
  private readonly shared: Resources;
  readonly targets = new Map<string, Target>();
  private readonly watches = new Set<{ close(): void }>();
  private readonly hds: { close(): void } | undefined;
  private readonly releaseDescriptors: () => void;
  private followers: Followers | undefined;
  private loadedCertificates: Certificates | undefined;
  private remote: FilterServices | undefined;
  private loadedReporting: Reporting | undefined;
  private hold: Timer | undefined;
  private closedError: XdsError | undefined;

  constructor(
    readonly bootstrap: Bootstrap,
    options: XdsClientOptions,
    readonly log: Log,
  ) {
    const { profile = bootstrap.profile, maxResponseBytes = MAX_RESPONSE_BYTES } = options;
    const clock = new TimerQueue(options.clock ?? systemClock);
    if (bootstrap.envoy?.runtimeLayers.length) {
      this.runtime = new LayeredRuntime(bootstrap.envoy.runtimeLayers, this);
    }
    this.env = {
      clock,
      random: options.random ?? Math.random,
      log,
      runtime: this.runtime,
      localCluster: bootstrap.node.cluster,
      localNode: bootstrap.node.id,
      zones: bootstrap.envoy?.zones,
      isDown: cluster => areDown(this.services.hostsOf(cluster)),
      remote: () =>
        (this.remote ??= new (
          require('../upstream/services/services') as typeof import('../upstream/services/services')
        ).FilterServices(this)),
    };
    const variants = new Set(bootstrap.servers.map(({ apiType }) => apiType));
    const settings: ServerSettings = {
      node: toWireNode(bootstrap.node, RULES[profile]),
      rules: RULES[profile],
      filters: createFilterTable(options.skipFilters),
      admit: (transport, features) =>
        (require('./admission') as typeof import('./admission')).admitSource(
          transport,
          bootstrap,
          features,
        ),
      tls: tlsScopeOf(bootstrap),
      adsIsDelta: variants.size === 1 && !bootstrap.authorities ? !variants.has('GRPC') : undefined,
      serverListenerTemplate: bootstrap.serverListenerTemplate,
      maxResponseBytes,
      channelOptions: {
        ...options.channelOptions,
        'grpc.max_receive_message_length': maxResponseBytes,
      },
      env: this.env,
    };
    this.settings = settings;
    const servers: Server[] = [];
    this.servers = servers;
    const addServer = (config: ServerConfig): Server => {
      const server = new Server(servers.length, config, settings);
      servers.push(server);
      return server;
    };
    if (bootstrap.servers.length > 1 || bootstrap.authorities) {
      this.federation = new Federation(bootstrap, addServer, this.env);
    }
    const [primary] = bootstrap.servers;
    this.services = new SharedClusterServices(
      settings,
      id => servers[id]?.channel ?? this.sources?.linkOf(id),
      () => this.certificates,
    );
    this.shared = this.dispatch(
      this.federation?.newScope() ?? (primary && addServer(primary).store),
    );
    if (bootstrap.envoy) {
      const { EnvoyResources } = require('./envoy/resources') as typeof import('./envoy/resources');
      this.shared = new EnvoyResources(bootstrap.envoy, this.shared, this);
    }
    this.meterWith(options.meterProvider);
    for (const sink of bootstrap.envoy?.metricsSinks ?? []) this.reporting.streamTo(sink);
    if (bootstrap.envoy?.hds) {
      this.hds = (require('./hds') as typeof import('./hds')).startHds(bootstrap.envoy.hds, this);
    }
    this.releaseDescriptors = reserveDescriptors();
  }

  /** Events and metrics, which cost nothing until this is first read. */
  get reporting(): Reporting {
    return (this.env.reporter = this.loadedReporting ??=
      new (require('./reporting') as typeof import('./reporting')).Reporting(this));
  }

  /** Does nothing if it already records with `provider`, or is closed. */
  meterWith(provider: MeterProviderLike | undefined): void {
    if (provider && !this.closedError) this.reporting.meterWith(provider);
  }

  get clientName(): string {
    return 'XdsClient';
  }

  get isClosed(): boolean {
    return this.closedError !== undefined;
  }

  /** For all that belongs to no target. Throws once the client is closed. */
  get resources(): Resources {
    if (this.closedError) throw this.closedError;
    return this.shared;
  }

  /** For the user's own watches, which follow a resource to the source that it is in use from. */
  get watched(): Resources {
    const { resources, bootstrap, servers } = this;
    const mayNameSources =
      bootstrap.envoy ??
      bootstrap.allowedServices ??
      servers.some(({ config }) => config.features.trusted);
    if (!mayNameSources) return resources;
    return (this.followers ??= new Followers(resources, (type, name) =>
      this.sources?.sourceOf(type, name),
    ));
  }

  /** The certificates of all that this client secures. */
  get certificates(): Certificates {
    return (this.loadedCertificates ??= new (
      require('../security/certificates/index') as typeof import('../security/certificates/index')
    ).Certificates({
      providers: this.bootstrap.certificateProviders,
      secrets: this.shared,
      env: this.env,
    }));
  }

  /** A store of resources that the bootstrap holds. It is closed with the client. */
  storeFor(source: Source): Store {
    return this.loadSources().addStatic(source);
  }

  /**
   * Joins the graph of a target, which all who dial it share. With no `host`, the graph stops at
   * the routes. Throws an XdsError if it cannot.
   */
  openTarget(name: TargetName, host: string | undefined, observer: TargetObserver): TargetHandle {
    const { resources, targets } = this;
    const listenerName = listenerNameOf(name, this.bootstrap);
    const key = JSON.stringify([listenerName, host]);
    const target =
      targets.get(key) ?? new Target(listenerName, host, this.newScope() ?? resources, this.env);
    targets.set(key, target);
    target.name ??= name.authority ? formatTargetName(name) : name.name;
    return new SharedTargetHandle(target, key, name, observer, this);
  }

  /** Whether no server or source that is in use is out of reach. */
  get isConnected(): boolean {
    return (
      !this.sources?.failing &&
      this.servers.every(({ stream }) => ['connected', 'idle'].includes(stream.state))
    );
  }

  /** Adds what an operator needs to find the fault on the control plane. */
  explain(name: TargetName, error: XdsError): XdsError {
    const message = `${formatTargetName(name)}: ${error.message} (node id ${quote(this.bootstrap.node.id)})`;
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

  /** Resolves once the last reports of a closed client have gone. */
  async drained(): Promise<void> {
    await Promise.all([this.services.close(), this.loadedReporting?.close()]);
  }

  close(): void {
    if (this.closedError) return;
    this.closedError = new XdsError('CLIENT_CLOSED', `The ${this.clientName} is closed`);
    void this.loadedReporting?.close();
    for (const watch of [...this.watches]) watch.close();
    const targets = [...this.targets.values()];
    this.targets.clear();
    for (const target of targets) target.close(this.closedError);
    this.hds?.close();
    this.remote?.close();
    this.runtime?.close();
    this.loadedCertificates?.close();
    void this.services.close();
    for (const { store } of this.servers) store.close();
    this.sources?.close();
    this.federation?.close();
    this.releaseDescriptors();
  }

  /** A bootstrap may hold keys. */
  [INSPECT](): string {
    return '[Mesh]';
  }

  protected newScope(): Resources | undefined {
    // Envoy's targets share one set of subscriptions, and so fall back together.
    if (this.bootstrap.envoy) return undefined;
    return this.federation && this.dispatch(this.federation.newScope());
  }

  /** Sends each subscription to its own source, or else to `ads`. */
  private dispatch(ads: Resources | undefined): Resources {
    const lacksAuthorities = !this.federation && !this.bootstrap.envoy;
    return {
      subscribe: (type, name, subscriber, source) => {
        this.followers?.saw(type, name, subscriber, source);
        if (source && source.transport.kind !== 'ads') {
          return this.loadSources().subscribe(type, name, subscriber, source);
        }
        if (ads && !(lacksAuthorities && isXdstp(name))) {
          return ads.subscribe(type, name, subscriber, source);
        }
        return ads ? unlistedAuthority(type, name) : withoutAds(type, name);
      },
    };
  }

  private loadSources(): ConfigSources {
    return (this.sources ??= new (
      require('./config-sources') as typeof import('./config-sources')
    ).ConfigSources(this));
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
