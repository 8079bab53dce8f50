// Copies of a gRPC call for a route's `request_mirror_policies`. Nobody waits for their answers.
import { status } from '@grpc/grpc-js';
import { Lease } from '../lb/lease';
import { type Attempt, stopWaiting } from '../lb/member';
import type { Mirror } from '../resources/model/http';
import { NONE } from '../resources/validation';
import type { EditPlan } from '../routing/edit-plan';
import { drawMirrors, editMirror } from '../routing/mirrors';
import type { Timer } from '../util/clock';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import type { RoutedCall } from './call';
import { AttemptRequest } from './call-edits';
import type { GrpcConnection } from './connection';
import type { PickSource } from './picker';
import { type OpenStream, type Stream, streamsOf } from './streams';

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
  mirrors: readonly Mirror[],
  plan: EditPlan,
  source: PickSource,
): OpenStream {
  return (metadata, host, path, listener, id) => {
    const stream = open(metadata, host, path, listener, id);
    if (call.mirrors) return stream;
    const original = new AttemptRequest(metadata, host, path);
    const copies = drawMirrors(mirrors, original, source.env).flatMap(({ mirror, cluster }) => {
      const cell = call.router?.table.cells.get(cluster);
      if (!cell || heldBytes > MAX_HELD_BYTES) return [];
      const request = new AttemptRequest(metadata, host, path);
      editMirror(request, mirror, plan, cluster);
      return new MirroredCall(request, cell, source);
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
    private readonly cell: ClusterCell,
    private readonly source: PickSource,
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
    else if (!this.isOver) this.limit = this.source.env.clock.after(LINGER_MS, () => this.end());
  }

  private pick(): void {
    const { cell, source } = this;
    // A cell that no table serves must not be given a balancer, which nothing would retire.
    if (!source.handle.target.serves(cell)) return this.end();
    const result = source.balancerFor(cell).pick(this);
    if (result instanceof Lease) this.open(result);
    else if (result) this.end();
    else this.poll = source.env.clock.after(CONNECTION_POLL_MS, () => this.pick());
  }

  private open(lease: Lease<GrpcConnection>): void {
    const { metadata, authority, path } = this.request;
    const { subchannel } = lease.connection;
    try {
      this.stream = streamsOf(subchannel as NonNullable<typeof subchannel>)(
        metadata,
        authority,
        path,
        {
          onReceiveMetadata: () => undefined,
          onReceiveMessage: () => this.stream?.startRead(),
          onReceiveStatus: ({ code, metadata: trailers }) => {
            this.stream = undefined;
            lease.end(code === status.OK, trailers, code);
            this.end();
          },
        },
      );
    } catch {
      // The connection was lost since it was picked.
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
