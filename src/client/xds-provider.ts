// Wires a bootstrap's servers and other sources to their stores.
import type { ChannelOptions } from '@grpc/grpc-js';
import type { Bootstrap } from '../bootstrap';
import { tlsScopeOf } from '../bootstrap/config';
import { createFilterTable } from '../filters';
import type { ServedPort, ServeOptions } from '../inbound/served-port';
import type { ClustersDump, XdsDump } from '../inspect/dump';
import type { ExplainOptions, Explanation } from '../inspect/explain';
import { policies } from '../lb/policies';
import { BOOTSTRAP_FEATURES } from '../resources/bootstrap-features';
import { expectHttp } from '../resources/listener/gateways';
import type { Cluster } from '../resources/model/clusters';
import type { Destination, Dialled, Wait } from '../resources/model/destination';
import type { AlpnOverrides } from '../resources/model/tls';
import { type Profile, RULES } from '../resources/profile';
import { formatTargetName, listenerNameOf, type TargetName } from '../resources/target-name';
import { ClusterType } from '../resources/types';
import type { ValidationContext } from '../resources/validation';
import { isXdstp } from '../resources/xdstp';
import { ServerChannel } from '../rpc/server-channel';
import { type ServerConfig, toWireNode } from '../rpc/server-config';
import type { KnownServers, SourceFactory, SourceSettings } from '../sources/factory';
import { DiscoveryStream } from '../sources/grpc/discovery-stream';
import type { LoadReporter } from '../telemetry/load-reporter';
import type { ServicePool } from '../upstream/services';
import type { Environment } from '../util/environment';
import type { Log } from '../util/log';
import { sidecarAddress } from '../util/protocol';
import { quote } from '../util/text';
import type { Redirection } from '../watchers/outbound';
import { LayeredRuntime } from '../watchers/runtime';
import { ConfigSources } from '../watchers/store/config-sources';
import { Federation } from '../watchers/store/fallback';
import { Followers } from '../watchers/store/followers';
import { type Resources, Store, unlistedAuthority, withoutAds } from '../watchers/store/store';
import { Mesh, type MeshProvider } from './mesh';
import type { XdsClientOptions } from './xds-client';

const MAX_RESPONSE_BYTES = 256 * 1024 * 1024;
/** istiod gives proxyless clients no ALPN values, but a PERMISSIVE sidecar knows mutual TLS by these. */
const SIDECAR_ALPN: AlpnOverrides = {
  http1: ['istio-http/1.1', 'istio', 'http/1.1'],
  http2: ['istio-h2', 'istio', 'h2'],
  key: 'sidecar',
};

/** One of the bootstrap's ADS servers: its stream, and the store of what it has sent. */
interface AdsServer {
  readonly config: ServerConfig;
  readonly channel: ServerChannel;
  readonly stream: DiscoveryStream;
  readonly store: Store;
}

export type XdsMesh = Mesh<XdsProvider>;

export function createXdsMesh(bootstrap: Bootstrap, options: XdsClientOptions, log: Log): XdsMesh {
  return new Mesh(options, log, (mesh, env) => new XdsProvider(bootstrap, options, mesh, env));
}

/** Provides a mesh with the resources that a gRPC or Envoy bootstrap leads to. */
export class XdsProvider implements MeshProvider {
  readonly clientName: string = 'XdsClient';
  readonly env: Environment;
  readonly settings: SourceSettings;
  /** What the bootstrap's own resources are validated in. Each store varies it. */
  readonly context: ValidationContext;
  /** There is one for each distinct config, at the index of its id. None connects until it is needed. */
  readonly servers: AdsServer[] = [];
  readonly sources: ConfigSources;
  readonly runtime: LayeredRuntime;
  resources: Resources;
  /** It is unset with one server and no authorities. */
  private readonly federation: Federation<ServerConfig> | undefined;
  private followers: Followers | undefined;
  private factory: SourceFactory | undefined;
  private remote: ServicePool | undefined;
  private redirection: Redirection | undefined;
  private hds: { close(): void } | undefined;

  constructor(
    readonly bootstrap: Bootstrap,
    options: XdsClientOptions,
    private readonly mesh: Mesh,
    base: Environment,
  ) {
    const { node, envoy, servers, authorities } = bootstrap;
    const { profile = bootstrap.profile, maxResponseBytes = MAX_RESPONSE_BYTES } = options;
    const layers = envoy?.runtimeLayers ?? [];
    this.runtime = new LayeredRuntime(layers, mesh);
    const env = (this.env = {
      ...base,
      runtime: layers.length > 0 ? this.runtime : undefined,
      localCluster: node.cluster,
      localNode: node.id,
      podAddress: isIstioProxy(bootstrap, profile) ? sidecarAddress(node.id) : undefined,
      localMetadata: node.metadata,
      localLocality: node.locality,
      findCluster: (name: string) => this.findCluster(name),
      zones: envoy?.zones,
      remote: () => this.loadRemote(),
    });
    const context = (this.context = validationContext(bootstrap, profile, options.skipFilters));
    const { rules } = context;
    const channelOptions: ChannelOptions = {
      ...options.channelOptions,
      'grpc.max_receive_message_length': maxResponseBytes,
    };
    this.settings = { node: toWireNode(node, rules), rules, maxResponseBytes, channelOptions, env };

    if (servers.length > 1 || authorities) {
      this.federation = new Federation(bootstrap, config => this.addServer(config), env);
    }
    const ads = this.federation?.newScope() ?? (servers[0] && this.addServer(servers[0]));
    this.resources = this.dispatch(ads);
    this.sources = new ConfigSources({
      firstId: this.servers.length,
      context,
      env,
      factory: () => this.loadFactory(),
      onUnused: id => mesh.services.retire(id),
    });
  }

  get certificateProviders(): Bootstrap['certificateProviders'] {
    return this.bootstrap.certificateProviders;
  }

  get isConnected(): boolean {
    return (
      [...this.sources.open.values()].every(({ store }) => !store.error) &&
      this.servers.every(({ stream }) => ['connected', 'idle'].includes(stream.state))
    );
  }

  /** The user's own watches subscribe here, and follow a resource to the source that is in use for it. */
  get watched(): Resources {
    const { resources } = this.mesh;
    const { envoy, allowedServices } = this.bootstrap;
    const mayNameSources =
      envoy ?? allowedServices ?? this.servers.some(({ config }) => config.features.trusted);
    if (!mayNameSources) return resources;
    this.followers ??= new Followers(resources, (type, name) => this.sources.sourceOf(type, name));
    return this.followers;
  }

  start(): void {
    const { envoy } = this.bootstrap;
    if (!envoy) return;
    const wiring = require('./envoy-wiring') as typeof import('./envoy-wiring');
    this.resources = wiring.envoyResources(envoy, this);
    this.hds = wiring.startReports(envoy, this, this.mesh);
  }

  locate(name: TargetName, host: string | undefined): ReturnType<MeshProvider['locate']> {
    const listenerName = listenerNameOf(name, this.bootstrap);
    if (name.chain !== undefined) {
      const { locateChain } =
        require('../watchers/graph/chain-view') as typeof import('../watchers/graph/chain-view');
      return { name, host, listenerName, ...locateChain(listenerName, name.chain) };
    }
    const isPlain = name.isListener || !(name.connection || this.redirects);
    if (isPlain) return { name, host, listenerName };
    return { name, host, listenerName, ...this.loadRedirection().locate(name, listenerName) };
  }

  findDestination(dialled: Dialled, wait: Wait): Destination | Promise<Destination> {
    return this.loadRedirection().findDestination(dialled, wait);
  }

  async knowsHost(host: string, signal: AbortSignal): Promise<boolean> {
    return this.loadRedirection().knowsHost(host, signal);
  }

  /** A URL drops port 80, but Istio names every Listener `host:port`. */
  targetOfHost(host: string): TargetName {
    const needsPort = this.bootstrap.node.metadata?.GENERATOR && !/:\d+$/.test(host);
    return { authority: '', name: needsPort ? `${host}:80` : host };
  }

  resourcesForTarget(): Resources {
    // Envoy's targets share one set of subscriptions, and so fall back together.
    if (this.bootstrap.envoy || !this.federation) return this.resources;
    return this.dispatch(this.federation.newScope());
  }

  describeProblem(name: TargetName, problem: string): string {
    return `${formatTargetName(name)}: ${problem} (node id ${quote(this.bootstrap.node.id)})`;
  }

  expectHttp(): void {
    expectHttp(this.context);
  }

  stores(): Store[] {
    return [...this.servers, ...this.sources.open.values()].map(({ store }) => store);
  }

  /** Filters ask this for each request, so it makes no list of the stores. */
  private findCluster(name: string): Cluster | undefined {
    let cluster;
    for (const { store } of this.servers) cluster ??= store.peek(ClusterType, name);
    if (cluster) return cluster;
    for (const { store } of this.sources.open.values()) cluster ??= store.peek(ClusterType, name);
    return cluster;
  }

  newLoadReporter(id: number): LoadReporter | undefined {
    const source = this.sources.open.get(id)?.source;
    const channel = source ? this.factory?.loadReportChannel(source) : this.servers[id]?.channel;
    if (!channel) return undefined;
    const { LoadReporter } =
      require('../telemetry/load-reporter') as typeof import('../telemetry/load-reporter');
    const { node, rules, env } = this.settings;
    return new LoadReporter(channel, node, rules, env);
  }

  dumpSteps(clusters: ClustersDump, options: { values: boolean }): Generator<void, XdsDump> {
    const { xdsSteps } = require('../inspect/dump') as typeof import('../inspect/dump');
    return xdsSteps(this, clusters, options);
  }

  explain(target: string, options: ExplainOptions | undefined): Promise<Explanation> {
    const { explain } = require('../inspect/explain') as typeof import('../inspect/explain');
    return explain(this.mesh, this, target, options);
  }

  serve(server: unknown, options: ServeOptions): Promise<ServedPort> {
    const { serveListener } = require('../inbound/serve') as typeof import('../inbound/serve');
    const { serverListenerTemplate: template, envoy } = this.bootstrap;
    this.expectHttp();
    return serveListener(this.mesh, { template, listsAll: envoy !== undefined }, server, options);
  }

  close(): void {
    this.hds?.close();
    this.redirection?.close();
    this.remote?.close();
    this.runtime.close();
    for (const store of this.stores()) store.close();
    this.federation?.close();
  }

  /** Whether a host and port may lead to a Listener that has another name. */
  private get redirects(): boolean {
    const listsAll = this.bootstrap.envoy && this.context.rules.subscribesToAll;
    return Boolean(listsAll || this.redirection?.isListing);
  }

  private loadRedirection(): Redirection {
    if (this.redirection) return this.redirection;
    const { Redirection } =
      require('../watchers/outbound') as typeof import('../watchers/outbound');
    return (this.redirection = new Redirection(this.mesh, this.bootstrap, () => this.redirects));
  }

  private addServer(config: ServerConfig): Store {
    const { node, rules, channelOptions, env } = this.settings;
    const channel = new ServerChannel(config, channelOptions, env);
    const stream = new DiscoveryStream(channel, node, rules, env);
    const context = { ...this.context, features: config.features, server: this.servers.length };
    const store = new Store(stream, context, env);
    this.servers.push({ config, channel, stream, store });
    return store;
  }

  /** Sends each subscription to its own source, or else to `ads`. */
  private dispatch(ads: Resources | undefined): Resources {
    const lacksAuthorities = !this.federation && !this.bootstrap.envoy;
    return {
      subscribe: (type, name, subscriber, source) => {
        this.followers?.saw(type, name, subscriber, source);
        if (source && source.transport.kind !== 'ads') {
          return this.sources.subscribe(type, name, subscriber, source);
        }
        if (!ads) return withoutAds(type, name);
        if (lacksAuthorities && isXdstp(name)) return unlistedAuthority(type, name);
        return ads.subscribe(type, name, subscriber, source);
      },
    };
  }

  private loadRemote(): ServicePool {
    if (this.remote) return this.remote;
    const { ServicePool } =
      require('../upstream/services') as typeof import('../upstream/services');
    const { resolveService } = management();
    return (this.remote = new ServicePool(this.mesh, (ref, features) =>
      resolveService(ref, this.bootstrap, features),
    ));
  }

  private loadFactory(): SourceFactory {
    if (this.factory) return this.factory;
    const { SourceFactory } = require('../sources/factory') as typeof import('../sources/factory');
    const { resolveServer } = management();
    const { bootstrap, settings, servers } = this;
    const resolve: KnownServers['resolve'] = (server, kind, features) =>
      resolveServer(server, kind, bootstrap, features);
    return (this.factory = new SourceFactory({ node: bootstrap.node, resolve }, settings, servers));
  }
}

/** Only a client whose resources name other servers needs this, and it loads the TLS schema. */
function management(): typeof import('../bootstrap/management-servers') {
  return require('../bootstrap/management-servers') as typeof import('../bootstrap/management-servers');
}

/** Istio's proxyless gRPC clients have a sidecar's kind of id too. */
function isIstioProxy({ node }: Bootstrap, profile: Profile): boolean {
  return (
    profile === 'envoy' && !node.metadata?.GENERATOR && /^(sidecar|router)~/.test(node.id ?? '')
  );
}

function validationContext(
  bootstrap: Bootstrap,
  profile: Profile,
  skipFilters: readonly string[] | undefined,
): ValidationContext {
  const variants = new Set(bootstrap.servers.map(({ apiType }) => apiType));
  return {
    rules: RULES[profile],
    features: BOOTSTRAP_FEATURES,
    server: undefined,
    admit(transport, features) {
      if (!bootstrap.isOwnSource?.(transport))
        management().admitSource(transport, bootstrap, features);
    },
    isIstioProxy: isIstioProxy(bootstrap, profile),
    tls: tlsScopeOf(bootstrap),
    defaultAlpn: bootstrap.node.metadata?.GENERATOR ? SIDECAR_ALPN : undefined,
    // It is unknown if there is no ADS server, or if it depends on which one a name goes to.
    adsIsDelta: variants.size === 1 && !bootstrap.authorities ? !variants.has('GRPC') : undefined,
    filters: createFilterTable(skipFilters),
    policies,
    serverListenerTemplate: bootstrap.serverListenerTemplate,
  };
}
