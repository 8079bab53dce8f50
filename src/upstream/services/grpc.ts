// Unary calls to a filter's gRPC service, which is either a cluster or a gRPC target.
import { connectivityState, Metadata, status, type StatusObject } from '@grpc/grpc-js';
import { AttemptFilters } from '../../filters/runner';
import { type GrpcServiceRequest, GrpcStatusError } from '../../filters/services';
import { Lease } from '../../lb/lease';
import type { Connection, ConnectionListener, ConnectionState } from '../../lb/transport';
import { tlsFor } from '../../resources/cluster/socket-match';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import { NONE } from '../../resources/validation';
import { HeaderList } from '../../routing/http-headers';
import { HttpRequest } from '../../routing/http-request';
import { type Authorization, type Authorizer, createAuthorizer } from '../../rpc/call-credentials';
import { type ChannelTarget, clusterTarget, RpcChannel, serverTarget } from '../../rpc/channel';
import type { ServerConfig } from '../../rpc/server-config';
import { serviceTls } from '../../security/client-tls';
import type { Clock, Timer } from '../../util/clock';
import { messageOf, XdsError } from '../../util/errors';
import { statusName } from '../../util/protocol';
import { connectionFailure, quote, truncate } from '../../util/text';
import { Upstream } from '../cluster';
import { ServiceCluster, type ServiceContext } from './cluster';

const TARGET_CONNECT_TIMEOUT_MS = 5000;
const RECONNECT_MS = 1000;
/** Cancelled calls stay in the socket's buffer for as long as the server does not read. */
const MAX_UNANSWERED = 8192;
const OPTIONS = { 'grpc.max_receive_message_length': 256 * 1024, 'grpc.enable_channelz': 0 };

/** A target has one connection, and so gives no lease. */
type Picked = Lease<ServiceConnection> | ServiceConnection | Error | 'retired';

export class GrpcServiceClient {
  readonly clock: Clock;
  /** These connections timed out, and try again at the service's next call. */
  readonly dormant = new Set<ServiceConnection>();
  private readonly authorizer: Authorizer | undefined;
  private readonly upstream: ClusterUpstream | TargetUpstream;

  /** With a `cluster`, the config's `uri` is only the authority to send. */
  constructor(
    private readonly config: ServerConfig,
    cluster: string | undefined,
    private readonly context: ServiceContext,
  ) {
    this.clock = context.env.clock;
    this.authorizer = createAuthorizer(config, context.env);
    this.upstream =
      cluster === undefined
        ? new TargetUpstream(serverTarget(config, context.env), this)
        : new ClusterUpstream(new ServiceCluster(cluster, context), config.uri, this, context);
  }

  call(request: GrpcServiceRequest, done: (answer: Uint8Array | Error) => void): () => void {
    const { method, message, timeoutMs } = request;
    let isOver = false;
    let timer: Timer | undefined;
    let cancel: (() => void) | undefined;
    const send = (picked: Picked, authorization?: Authorization): void => {
      cancel = undefined;
      if (picked instanceof Error) return done(picked);
      if (picked === 'retired') return done(new Error('its cluster is gone'));
      const lease = picked instanceof Lease ? picked : undefined;
      const connection = picked instanceof Lease ? picked.connection : picked;
      let metadata: Metadata;
      try {
        metadata = this.metadataFor(request, authorization, lease?.cluster);
      } catch (error) {
        lease?.abandon();
        return done(new Error(messageOf(error)));
      }
      try {
        lease?.start();
        cancel = connection.send(method, metadata, message, (end, answer) => {
          cancel = undefined;
          lease?.end(end.code === status.OK, end.metadata);
          done(end.code === status.OK && answer ? answer : errorOf(end, authorization));
        });
      } catch (error) {
        lease?.end(false, new Metadata());
        done(new Error(messageOf(error)));
      }
    };
    const acquire = (authorization?: Authorization): void => {
      if (isOver) return;
      cancel = this.upstream.acquireFor(method, picked => send(picked, authorization)) ?? cancel;
    };
    // The request is written once this turn of the event loop ends, and its time counts from then.
    const start = setImmediate(() => {
      if (timeoutMs <= 0) return;
      timer = this.clock.after(timeoutMs, () => done(new Error(`no answer in ${timeoutMs} ms`)));
    });
    for (const connection of this.dormant) connection.connect();
    if (!this.authorizer) acquire();
    else this.authorizer.authorize().then(acquire, error => done(new Error(messageOf(error))));
    return () => {
      isOver = true;
      clearImmediate(start);
      timer?.cancel();
      cancel?.();
    };
  }

  close(): void {
    this.upstream.close();
  }

  /** Throws if one of the cluster's own filters fails, or a header cannot be metadata. */
  private metadataFor(
    { method, metadata: own = NONE }: GrpcServiceRequest,
    authorization: Authorization | undefined,
    cluster: Cluster | undefined,
  ): Metadata {
    const headers = new HeaderList();
    for (const [name, values] of Object.entries(authorization?.metadata.toHttp2Headers() ?? {})) {
      for (const value of [values].flat()) headers.add(name, String(value));
    }
    for (const [name, value] of own) headers.add(name, value);
    if (cluster?.filters) {
      const filters = new AttemptFilters(cluster, undefined, this.context.env);
      filters.onRequest(new HttpRequest('POST', this.config.uri, method, headers, null));
      // The filter that calls is given only the answer's message, so there is nothing more to edit.
      filters.onResponse(200, new HeaderList());
    }
    const metadata = new Metadata();
    for (const [name, value] of headers.pairs()) {
      try {
        metadata.add(name, name.endsWith('-bin') ? Buffer.from(value, 'base64') : value);
      } catch {
        // grpc-js's own message quotes the value, which may be a token.
        throw new Error(`the header ${quote(name)} cannot be sent as metadata`);
      }
    }
    return metadata;
  }
}

function errorOf({ code, details }: StatusObject, authorization?: Authorization): Error {
  if (code === status.OK) return new Error('it sent no answer');
  const text = authorization?.redact(details) ?? details;
  return new GrpcStatusError(code, `${statusName(code)}: ${truncate(text, 500)}`);
}

/** A cluster of any kind, with its policy, limits and TLS. */
class ClusterUpstream extends Upstream<ServiceConnection> {
  constructor(
    private readonly cluster: ServiceCluster,
    private readonly authority: string,
    private readonly client: GrpcServiceClient,
    context: ServiceContext,
  ) {
    super(context);
  }

  acquireFor(path: string, done: (picked: Picked) => void): (() => void) | undefined {
    const attempt = {
      path,
      header: () => undefined,
      hashPolicies: NONE,
      hash: undefined,
      channelId: 0,
      admitted: false,
      affinity: undefined,
    };
    return this.acquire(this.cluster, attempt, done);
  }

  override balancerChanged(): void {
    super.balancerChanged();
    // Reading the state lets the balancer fail over between calls, and tell of further changes.
    queueMicrotask(() => void this.balancer.state);
  }

  open(
    endpoint: Endpoint,
    { security, connection, connectTimeoutMs }: Cluster,
    listener: ConnectionListener,
    locality: Locality,
  ): ServiceConnection {
    const { authority } = this;
    const wanted = security && tlsFor(security, endpoint, locality);
    const addresses = [endpoint.address, ...endpoint.additionalAddresses];
    const target = {
      ...clusterTarget({ addresses, family: 'all', authority }),
      proxyProtocol: connection?.proxyProtocol,
      tls: wanted && serviceTls(this.context.certificates, wanted, authority),
    };
    return new ServiceConnection(target, connectTimeoutMs, this.client, listener);
  }

  override close(): void {
    super.close('retired');
    this.cluster.close();
  }
}

/** A gRPC target, which grpc-js resolves and balances behind one connection. */
class TargetUpstream implements ConnectionListener {
  private readonly connection: ServiceConnection;
  /** A failure lasts until it is ready again, so that calls do not wait on each new attempt. */
  private picked: ServiceConnection | Error | undefined;
  private readonly waiters = new Set<(picked: Picked) => void>();

  constructor(target: ChannelTarget, client: GrpcServiceClient) {
    this.connection = new ServiceConnection(target, TARGET_CONNECT_TIMEOUT_MS, client, this);
  }

  acquireFor(_path: string, done: (picked: Picked) => void): (() => void) | undefined {
    if (!this.picked) this.connection.connect();
    if (this.picked) return void done(this.picked);
    this.waiters.add(done);
    return () => void this.waiters.delete(done);
  }

  report(state: ConnectionState, reason?: string | XdsError): void {
    if (state === 'ready') this.picked = this.connection;
    else if (state === 'failed') this.picked = new Error(messageOf(reason));
    else if (this.picked instanceof Error) this.connection.connect();
    else this.picked = undefined;
    // The connection has yet to finish the change that it reports.
    queueMicrotask(() => {
      for (const done of this.waiters) {
        if (!this.picked) return this.connection.connect();
        this.waiters.delete(done);
        done(this.picked);
      }
    });
  }

  close(): void {
    this.connection.close();
  }
}

/** A connection to a filter's service, whose socket does not keep the process alive. */
class ServiceConnection implements Connection {
  private channel: RpcChannel | undefined;
  private timer: Timer | undefined;
  private unanswered = 0;

  constructor(
    private readonly target: ChannelTarget,
    private readonly timeoutMs: number,
    private readonly client: GrpcServiceClient,
    private readonly listener: ConnectionListener,
  ) {}

  connect(): void {
    if (this.channel) return;
    this.disconnect();
    let channel: RpcChannel;
    try {
      channel = this.channel = new RpcChannel(this.target, OPTIONS);
    } catch (error) {
      return this.listener.report('failed', messageOf(error));
    }
    this.timer = this.client.clock.after(this.timeoutMs, () => {
      this.abandon(`no answer in ${this.timeoutMs / 1000} s`);
      // grpc-js cannot abort a TCP connect, so trying on a timer could hold the process for ever.
      this.client.dormant.add(this);
    });
    queueMicrotask(() => this.follow(channel, false));
  }

  /** Makes a call while it is ready. Returns what cancels it, after which `done` is still called. */
  send(...[method, metadata, message, done]: Parameters<RpcChannel['unary']>): () => void {
    const { channel } = this;
    if (!channel) throw new Error('the connection is closed');
    const cancel = channel.unary(method, metadata, message, (end, answer) => {
      if (end.code !== status.CANCELLED) this.unanswered = 0;
      done(end, answer);
    });
    return () => {
      cancel();
      if (++this.unanswered < MAX_UNANSWERED) return;
      this.unanswered = 0;
      channel.destroySockets();
    };
  }

  close(): void {
    this.disconnect();
    this.target.tls?.release?.();
  }

  private follow(channel: RpcChannel, wasReady: boolean): void {
    if (channel !== this.channel) return;
    const state = channel.getConnectivityState(!wasReady);
    if (state === connectivityState.READY) {
      this.timer?.cancel();
      this.listener.report('ready');
    } else if (wasReady) {
      this.disconnect();
      return this.listener.report('idle');
    } else if (state === connectivityState.TRANSIENT_FAILURE) {
      return this.explain(channel);
    }
    if (channel !== this.channel) return;
    channel.watchConnectivityState(state, Infinity, () =>
      queueMicrotask(() => this.follow(channel, state === connectivityState.READY)),
    );
  }

  /** On a failed channel a call ends at once, which is the only way to learn the reason. */
  private explain(channel: RpcChannel): void {
    channel.unary('/', new Metadata(), Buffer.alloc(0), ({ details }) => {
      if (channel !== this.channel) return;
      this.abandon(connectionFailure(details));
      this.timer = this.client.clock.after(RECONNECT_MS, () => this.listener.report('idle'));
    });
  }

  private abandon(reason: string): void {
    const { channel } = this;
    channel?.destroySockets();
    this.disconnect();
    this.listener.report('failed', channel?.explain(reason) ?? reason);
  }

  private disconnect(): void {
    this.client.dormant.delete(this);
    this.timer?.cancel();
    this.channel?.close();
    this.channel = undefined;
  }
}
