import { BaseClient } from '../client/base-client';
import { Mesh, type MeshProvider } from '../client/mesh';
import type { ServedPort, ServeOptions } from '../inbound/served-port';
import type { ClustersDump, XdsDump } from '../inspect/dump';
import type { ExplainOptions, Explanation } from '../inspect/explain';
import type { Destination, Dialled, Wait } from '../resources/model/destination';
import type { TargetName } from '../resources/target-name';
import { checkMeterProvider, type XdsClientEvents } from '../telemetry/reporter';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { Log } from '../util/log';
import type { Resources } from '../watchers/store/store';
import { canonicalName, listenerSuffix, withoutScheme } from './addresses';
import { type LinkerdConfig, readConfig, variableOf } from './config';
import { LinkerdContext } from './context';
import { servePort } from './inbound';
import { Discovery, NO_RESOURCES } from './destination';
import { completeDump } from './dump';
import type { LinkerdClientOptions } from './options';
import type { Destinations } from './outbound';

/** `nack` is a message that could not be used. Linkerd's controllers cannot be told so. */
export type LinkerdClientEvents = Pick<XdsClientEvents, 'connection' | 'nack'>;

/** A workload's place in a Linkerd mesh: its identity, and what the controllers have sent it. */
export class LinkerdClient extends BaseClient<keyof LinkerdClientEvents> {
  /** It keeps an XdsClient, which has every public member of this class, from passing for one. */
  declare private readonly brand: never;

  /**
   * Reads the options and the `LINKERD2_PROXY_*` variables. Throws an `XdsError` if they are
   * unusable.
   */
  constructor(options: LinkerdClientOptions = {}) {
    checkMeterProvider(options.meterProvider);
    const config = readConfig(options);
    const log = new Log(options.logger);
    super(new Mesh(options, log, (mesh, env) => new LinkerdProvider(config, mesh, env)));
  }

  /** @internal */
  protected override checkName(name: string): string {
    return withoutScheme(super.checkName(name));
  }
}

/** @internal Provides a mesh with resources that are translated from Linkerd's messages. */
export class LinkerdProvider implements MeshProvider {
  readonly clientName = 'LinkerdClient';
  readonly resources = NO_RESOURCES;
  readonly context: LinkerdContext;
  /** It is unset if the destination controller has no address. */
  readonly discovery: Discovery | undefined;
  private loadedDestinations: Destinations | undefined;

  constructor(
    config: LinkerdConfig,
    readonly mesh: Mesh,
    readonly env: Environment,
  ) {
    this.context = new LinkerdContext(config, env);
    const destination = this.context.controller('destination');
    this.discovery = destination && new Discovery(destination, this.context);
  }

  get isConnected(): boolean {
    return !this.discovery?.feeds.some(({ failure, final }) => failure && !final);
  }

  start(): void {
    if (this.context.config.tap)
      (require('./tap') as typeof import('./tap')).startTap(this.context);
  }

  locate(target: TargetName, host: string | undefined): ReturnType<MeshProvider['locate']> {
    const name = canonicalName(target);
    const listenerName = name + listenerSuffix(target.connection?.serverName);
    return { name: { authority: '', name }, host: host && name, listenerName };
  }

  targetOfHost(name: string): TargetName {
    return { authority: '', name };
  }

  findDestination(dialled: Dialled, wait: Wait): Destination | Promise<Destination> {
    return this.destinations.find(dialled, wait);
  }

  knowsHost(host: string, signal: AbortSignal): Promise<boolean> {
    return this.destinations.knows(host, signal);
  }

  resourcesForTarget(): Resources {
    return this.requireDiscovery().newScope();
  }

  describeProblem({ name }: TargetName, problem: string): string {
    return `linkerd:///${name}: ${problem}`;
  }

  stores(): [] {
    return [];
  }

  *dumpSteps(clusters: ClustersDump): Generator<void, XdsDump> {
    yield;
    return completeDump(this.context, this.discovery?.feeds ?? [], clusters);
  }

  explain(target: string, options: ExplainOptions | undefined): Promise<Explanation> {
    const { explain } = require('./explain') as typeof import('./explain');
    return explain(this, target, options);
  }

  serve(server: unknown, options: ServeOptions): Promise<ServedPort> {
    return servePort(this.context, server, options);
  }

  close(): Promise<void> {
    return this.context.close();
  }

  private get destinations(): Destinations {
    if (this.loadedDestinations) return this.loadedDestinations;
    const { Destinations } = require('./outbound') as typeof import('./outbound');
    const discovery = (): Discovery => this.requireDiscovery();
    return (this.loadedDestinations = new Destinations(this.context, discovery));
  }

  private requireDiscovery(): Discovery {
    if (this.discovery) return this.discovery;
    const problem = `Nothing can be discovered: ${variableOf('destinationAddress')} is not set`;
    throw new XdsError('NO_SOURCE', problem);
  }
}
