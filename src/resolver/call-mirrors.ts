// Copies of a gRPC call for a route's `request_mirror_policies`. Nobody waits for their answers.
import { status } from '@grpc/grpc-js';
import type { ClusterBalancer } from '../lb/cluster-balancer';
import { Lease } from '../lb/lease';
import { type Attempt, stopWaiting } from '../lb/member';
import type { Mirror } from '../resources/model/http';
import { NONE } from '../resources/validation';
import { drawMirrors, editMirror } from '../routing/rewrite';
import type { RoutePlan } from '../routing/route-plan';
import {
  isSecure,
  isSecuredByChannel,
  type OpenStream,
  type Stream,
  type StreamListener,
  streamsOf,
} from '../rpc/grpc-internals';
import type { Clock, Timer } from '../util/clock';
import { quote } from '../util/text';
import type { RoutedCall } from './call';
import { AttemptRequest, filterAttempt, leavingMesh } from './call-edits';
import type { GrpcConnection } from './connection';
import type { PickSource } from './picker';

/** What the mirrors in flight may hold between them. Past it, a copy is given up. */
const MAX_HELD_BYTES = 32 * 1024 * 1024;
/** Counted for each copy, and a part of it for each message, which bounds their numbers too. */
const CALL_BYTES = 32 * 1024;
const MESSAGE_BYTES = 256;
/** How long a copy may outlast its call. */
const LINGER_MS = 15_000;
const CONNECTION_POLL_MS = 20;

let heldBytes = 0;

/** Copies the call's first stream. `open` must be given an edited request. */
export function mirrored(
  open: OpenStream,
  call: RoutedCall,
  plan: RoutePlan,
  source: PickSource,
): OpenStream {
  return (metadata, host, path, listener, id) => {
    const stream = open(metadata, host, path, listener, id);
    if (call.mirrors) return stream;
    const { env } = source;
    const wasSecure = call.lease !== undefined && isSecure(call.lease.connection);
    const original = new AttemptRequest(metadata, host, path);
    const copies = drawMirrors(plan, original, env).flatMap(({ mirror, cluster }) => {
      const cell = call.router?.table.cells.get(cluster);
      // A cell that no table serves must not be given a balancer, which nothing would retire.
      if (!cell || !source.handle.target.serves(cell) || heldBytes > MAX_HELD_BYTES) return [];
      const request = new AttemptRequest(metadata, host, path);
      editMirror(request, mirror, plan.withCluster(cluster));
      const streamsFor = (lease: Lease<GrpcConnection>): OpenStream | undefined => {
        const { connection } = lease;
        const problem = whyNotTo(connection, mirror, wasSecure);
        if (problem)
          env.log.warn(`Calls are not mirrored to cluster ${quote(cluster)}: ${problem}`);
        if (problem || !connection.subchannel) return undefined;
        const open = streamsOf(connection.subchannel);
        const streams = lease.cluster.istio?.isExternal ? leavingMesh(open) : open;
        return lease.cluster.filters ? filterAttempt(streams, lease, plan, env) : streams;
      };
      return new MirroredCall(request, source.balancerFor(cell), env.clock, streamsFor);
    });
    call.mirrors = copies;
    const send = stream.sendMessageWithContext.bind(stream);
    const halfClose = stream.halfClose.bind(stream);
    stream.sendMessageWithContext = (context, message) => {
      for (const copy of copies) copy.write(message);
      send(context, message);
    };
    stream.halfClose = () => {
      for (const copy of copies) copy.write(undefined);
      halfClose();
    };
    return stream;
  };
}

/** A copy has the call's credentials, so it goes nowhere that protects them less. */
function whyNotTo(
  connection: GrpcConnection,
  mirror: Mirror,
  wasSecure: boolean,
): string | undefined {
  if (wasSecure && !isSecure(connection)) return 'they travel over TLS, and it has none';
  if (!mirror.untrustedRewrite || !isSecuredByChannel(connection)) return undefined;
  return 'its host_rewrite_literal needs a server with the feature trusted_xds_server';
}

export class MirroredCall implements Attempt {
  readonly hashPolicies = NONE;
  readonly channelId = 0;
  readonly affinity = undefined;
  hash: bigint | undefined;
  admitted = false;
  waitingIn: Attempt['waitingIn'];
  /** Messages that wait for the stream, or for the one before. Undefined ends the request. */
  private readonly queue: (Buffer | undefined)[] = [];
  private held = 0;
  private stream: Stream | undefined;
  private writing = false;
  private isWhole = false;
  private isOver = false;
  private poll: Timer | undefined;
  private limit: Timer | undefined;

  constructor(
    private readonly request: AttemptRequest,
    private readonly balancer: ClusterBalancer<GrpcConnection>,
    private readonly clock: Clock,
    private readonly streamsFor: (lease: Lease<GrpcConnection>) => OpenStream | undefined,
  ) {
    this.hold(CALL_BYTES);
    this.pick();
  }

  get path(): string {
    return this.request.path;
  }

  header(name: string): string | undefined {
    return this.request.headers.get(name);
  }

  write(message: Buffer | undefined): void {
    if (this.isOver) return;
    this.isWhole = !message;
    this.hold((message?.length ?? 0) + MESSAGE_BYTES);
    if (heldBytes > MAX_HELD_BYTES) return this.end();
    this.queue.push(message);
    this.flush();
  }

  /** A request that was cut short is cancelled, so that it never looks whole. */
  originalEnded(): void {
    if (!this.isWhole) this.end();
    else if (!this.isOver) this.limit = this.clock.after(LINGER_MS, () => this.end());
  }

  private pick(): void {
    const result = this.balancer.pick(this);
    if (!result) this.poll = this.clock.after(CONNECTION_POLL_MS, () => this.pick());
    else if (result instanceof Lease) this.open(result);
    else this.end();
  }

  private open(lease: Lease<GrpcConnection>): void {
    const { metadata, authority, path } = this.request;
    const listener: StreamListener = {
      onReceiveMetadata: () => undefined,
      onReceiveMessage: () => this.stream?.startRead(),
      onReceiveStatus: ({ code, metadata: trailers }) => {
        this.stream = undefined;
        lease.end(code === status.OK, trailers, code);
        this.end();
      },
    };
    try {
      this.stream = this.streamsFor(lease)?.(metadata, authority, path, listener);
    } catch {
      // The connection was lost since it was picked.
    }
    if (!this.stream) {
      lease.release();
      return this.end();
    }
    lease.start();
    this.stream.startRead();
    this.flush();
  }

  private flush(): void {
    const { stream, queue } = this;
    if (!stream || this.isOver || this.writing || queue.length === 0) return;
    const message = queue.shift();
    if (!message) return stream.halfClose();
    this.writing = true;
    const callback = (): void => {
      this.writing = false;
      if (!this.isOver) this.hold(-message.length - MESSAGE_BYTES);
      this.flush();
    };
    stream.sendMessageWithContext({ callback }, message);
  }

  private hold(bytes: number): void {
    this.held += bytes;
    heldBytes += bytes;
  }

  private end(): void {
    if (this.isOver) return;
    this.isOver = true;
    this.hold(-this.held);
    this.queue.length = 0;
    this.poll?.cancel();
    this.limit?.cancel();
    stopWaiting(this);
    this.stream?.cancelWithStatus(status.CANCELLED, 'The mirror was given up');
  }
}
