import { type Server, ServerCredentials, status } from '@grpc/grpc-js';
import type { Server as HttpServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { resolve } from 'node:path';
import { type Clock, systemClock, type Timer } from '../util/clock';
import {
  envoyBootstrap,
  type EnvoyBootstrap,
  type EnvoyBootstrapOptions,
  SERVER_LISTENER_TEMPLATE,
} from './builders';
import { LoadSink } from './load-sink';
import type { ClientReply, ClientRequest, ErrorDetail, Variant } from './protocol';
import { Publisher, type Sent, type StreamObserver } from './publisher';
import type { WaitOptions } from './request-log';
import {
  type Entry,
  flatten,
  keyOf,
  type Nested,
  type Resource,
  type ResourceKey,
  toEntry,
} from './resource';
import { bind, createGrpcServer, listenForPolls } from './servers';

export interface ControlPlaneOptions {
  /** A port on 127.0.0.1. By default, any that is free. */
  port?: number;
  /** A Unix socket to listen on instead. */
  path?: string;
  /** Insecure by default. */
  credentials?: ServerCredentials;
  /** Times the heartbeats. */
  clock?: Clock;
  /** Renews every TTL at this interval. Off by default. */
  heartbeatMs?: number;
  /** The variants to serve; both by default. The other is answered with UNIMPLEMENTED. */
  apiTypes?: readonly Variant[];
  /** Also answers REST polls, in plain HTTP on `restPort`. Off by default. */
  rest?: boolean;
  /** Tells a Delta client at once when a name it asks for does not exist. Off by default. */
  reportMissing?: boolean;
  /** @internal */
  observer?: StreamObserver;
}

export interface BootstrapOptions {
  apiType?: Variant;
  serverFeatures?: readonly string[];
  channelCreds?: readonly object[];
  node?: object;
}

export interface PushResult {
  /** The first NACK's reason. Unset if no client rejected anything. */
  readonly errorDetail?: ErrorDetail;
  /** One for each response that was answered, in the order they were sent. */
  readonly replies: readonly ClientReply[];
}

/** A resource type such as `ClusterType`, or its type URL. */
type TypeRef = string | { readonly typeUrl: string };
type RequestFilter = (request: ClientRequest) => unknown;

/**
 * An xDS server on loopback, for tests. Each change resolves once every client that is subscribed
 * to it has sent an ACK or a NACK, or has disconnected.
 */
export class ControlPlane {
  /** The load reports of clusters that have an `lrs_server`. */
  readonly load = new LoadSink();
  private readonly publisher: Publisher;
  private server: Server | undefined;
  private restServer: HttpServer | undefined;
  private boundRestPort = 0;
  /** Stops and restarts run one after another. */
  private lifecycle: Promise<unknown> = Promise.resolve();
  private heartbeats: Timer | undefined;
  private boundPort: number;
  private closed = false;

  private constructor(private readonly options: ControlPlaneOptions) {
    this.boundPort = options.port ?? 0;
    this.publisher = new Publisher(options);
  }

  static async start(options: ControlPlaneOptions = {}): Promise<ControlPlane> {
    const controlPlane = new ControlPlane(options);
    try {
      controlPlane.setHeartbeats(options.heartbeatMs);
      await controlPlane.restart();
    } catch (error) {
      await controlPlane.close();
      throw error;
    }
    return controlPlane;
  }

  /** `127.0.0.1:port`, or `unix://path`. */
  get address(): string {
    const { path } = this.options;
    return path ? `unix://${resolve(path)}` : `127.0.0.1:${this.boundPort}`;
  }

  /** The port, which is 0 on a Unix socket. */
  get port(): number {
    return this.boundPort;
  }

  /** The port on 127.0.0.1 that answers REST polls; 0 without the `rest` option. */
  get restPort(): number {
    return this.boundRestPort;
  }

  /** How many streams are open. */
  get streamCount(): number {
    return this.publisher.streams.size;
  }

  /** The latest requests, oldest first: at most 1,000, with at most a million names in all. */
  get requests(): ClientRequest[] {
    return [...this.publisher.log.requests];
  }

  /** A gRPC bootstrap that points here, for `new XdsClient({ bootstrap })`. */
  bootstrap(options: BootstrapOptions = {}): {
    xds_servers: object[];
    node: object;
    server_listener_resource_name_template: string;
  } {
    const { apiType, serverFeatures = [], channelCreds = [{ type: 'insecure' }], node } = options;
    const server = {
      server_uri: this.address,
      channel_creds: [...channelCreds],
      server_features: [...serverFeatures],
      ...(apiType && { api_type: apiType }),
    };
    return {
      xds_servers: [server],
      node: node ?? { id: 'test-node' },
      server_listener_resource_name_template: SERVER_LISTENER_TEMPLATE,
    };
  }

  /** An Envoy bootstrap that points here, through the static clusters `xds` and `xds-rest`. */
  envoyBootstrap(options: EnvoyBootstrapOptions = {}): EnvoyBootstrap {
    const path = this.options.path && resolve(this.options.path);
    return envoyBootstrap({ path, port: this.port, restPort: this.restPort }, options);
  }

  /** Adds or replaces resources, and sends them even if unchanged. If one is malformed, none is. */
  async push(...resources: Nested<Resource>[]): Promise<PushResult> {
    return resultOf(this.publisher.set(this.entriesOf(resources)));
  }

  /** Removes resources, given whole or as `{ typeUrl, name }`. */
  async remove(...resources: Nested<Resource | ResourceKey>[]): Promise<PushResult> {
    return resultOf(this.publisher.delete(flatten(resources).map(keyOf)));
  }

  /** Serves these resources and no others. Sends what is new or changed, then the removals. */
  async replace(...resources: Nested<Resource>[]): Promise<PushResult> {
    return resultOf(this.publisher.replace(this.entriesOf(resources)));
  }

  /** Renews every TTL once, now. */
  async heartbeat(): Promise<PushResult> {
    return resultOf(this.publisher.heartbeat());
  }

  /** Renews every TTL at an interval; with no interval, stops doing so. */
  setHeartbeats(intervalMs?: number): void {
    if (intervalMs !== undefined && !(intervalMs > 0)) {
      throw new RangeError(`the heartbeat interval must be above zero, but is ${intervalMs}`);
    }
    this.heartbeats?.cancel();
    if (intervalMs === undefined || this.closed) return;
    this.heartbeats = (this.options.clock ?? systemClock).after(intervalMs, () => {
      this.publisher.heartbeat();
      this.setHeartbeats(intervalMs);
    });
  }

  /** The names that connected clients ask for, sorted, with `*` for a wildcard. */
  subscriptions(type: TypeRef): string[] {
    const names = this.subscriptionsTo(type).flatMap(({ names, wildcard }) =>
      wildcard ? ['*', ...names] : [...names],
    );
    return [...new Set(names)].sort();
  }

  /** Resolves once a client is subscribed to `name`, by that name or by a wildcard. */
  async waitForSubscription(type: TypeRef, name: string, options?: WaitOptions): Promise<void> {
    await this.publisher.log.until(() => this.isSubscribed(type, name), options);
  }

  /** Resolves once no client is subscribed to `name`. */
  async waitForUnsubscription(type: TypeRef, name: string, options?: WaitOptions): Promise<void> {
    await this.publisher.log.until(() => !this.isSubscribed(type, name), options);
  }

  /** The first request that matches, whether it is in `requests` already or still to come. */
  async waitForRequest(matches: RequestFilter, options?: WaitOptions): Promise<ClientRequest> {
    return this.requests.find(request => matches(request)) ?? this.nextRequest(matches, options);
  }

  /** The first request from now on that matches. */
  nextRequest(matches: RequestFilter = () => true, options?: WaitOptions): Promise<ClientRequest> {
    return this.publisher.log.until(request => !!request && !!matches(request) && request, options);
  }

  /** Ends every discovery stream with a status, and goes on listening. */
  endStreams(code: status = status.UNAVAILABLE, details = 'the stream was ended by a test'): void {
    for (const stream of this.publisher.streams) stream.end(code, details);
  }

  /** Cuts every connection and stops listening. The resources stay, and can still be changed. */
  stop(): Promise<void> {
    return this.inTurn(() => this.shutDown());
  }

  /** Listens again on the same address, after stopping if need be. */
  restart(): Promise<void> {
    return this.inTurn(async () => {
      if (this.closed) throw new Error('the control plane is closed');
      this.shutDown();
      const { credentials = ServerCredentials.createInsecure(), apiTypes, path } = this.options;
      const server = createGrpcServer(this.publisher, apiTypes);
      this.load.serveOn(server);
      const port = await bind(server, this.address, credentials);
      this.server = server;
      if (!path) this.boundPort = port;
      if (!this.options.rest) return;
      this.restServer = await listenForPolls(this.boundRestPort, this.publisher);
      this.boundRestPort = (this.restServer.address() as AddressInfo).port;
    });
  }

  /** Stops for good. Whatever still waits for a request or a subscription is rejected. */
  async close(): Promise<void> {
    this.closed = true;
    this.heartbeats?.cancel();
    await this.stop();
    this.publisher.log.close();
  }

  private inTurn(step: () => void | Promise<void>): Promise<void> {
    const done = this.lifecycle.then(step);
    this.lifecycle = done.catch(() => undefined);
    return done;
  }

  private shutDown(): void {
    for (const stream of this.publisher.streams) stream.forget();
    this.server?.forceShutdown();
    this.server = undefined;
    this.restServer?.close().closeAllConnections();
    this.restServer = undefined;
  }

  private entriesOf(resources: readonly Nested<Resource>[]): Entry[] {
    return flatten(resources).map(resource => toEntry(resource, this.options.rest ?? false));
  }

  private isSubscribed(type: TypeRef, name: string): boolean {
    return this.subscriptionsTo(type).some(subscription => subscription.covers(name));
  }

  private subscriptionsTo(type: TypeRef) {
    const typeUrl = typeof type === 'string' ? type : type.typeUrl;
    return [...this.publisher.streams].flatMap(stream => stream.subscriptions.get(typeUrl) ?? []);
  }
}

async function resultOf(sent: readonly Sent[]): Promise<PushResult> {
  const answers = await Promise.all(sent.map(({ stream, ...response }) => stream.reply(response)));
  const replies = answers.filter(reply => reply !== undefined);
  return { errorDetail: replies.find(reply => reply.errorDetail)?.errorDetail, replies };
}
