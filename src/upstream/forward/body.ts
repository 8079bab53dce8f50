import { finished, type Readable } from 'node:stream';
import type { RequestBody } from '../../routing/http-request';
import { bytesOf, type Outgoing, type RequestController } from '../http/sender';
import type { ForwardedRequest } from './request';

/** Reading ahead lets a small request be complete, and so be timed, while it has no connection. */
const READ_AHEAD_BYTES = 64 * 1024;
const READ_AHEAD_CHUNKS = 256;
/** A chunk that fills over a quarter of this is copied into memory that is used again. */
const BLOCK_BYTES = 64 * 1024;
const EMPTY = Buffer.alloc(0);

type Borrower = Pick<RequestController, 'unflushedBytes'>;

/** The size of a body that its caller holds whole. */
export function sizeOf(body: RequestBody): number {
  if (typeof body === 'string') return Buffer.byteLength(body);
  return ArrayBuffer.isView(body) ? body.byteLength : 0;
}

/** Lends a one-shot body to one attempt after another, keeping what was sent up to a limit. */
export class StreamedBody {
  /** How much of what was sent is kept. */
  limitBytes = 0;
  private source: BodySource | undefined;
  private state: 'open' | 'ended' | 'closed' = 'open';
  /** These chunks have been read, but not yet sent. */
  private queue: Uint8Array[] = [];
  private queuedBytes = 0;
  /** A copy of what was sent, in one piece so that tiny chunks cost no more than their bytes. */
  private kept: Buffer | undefined = EMPTY;
  private sentBytes = 0;
  private receivedBytes = 0;
  /** Counts loans, so that an abandoned attempt can take nothing more. */
  private loan = 0;
  /** A new buffer for each chunk of a long body would have V8 collect the whole heap again and again. */
  private spare: ArrayBufferLike[] = [];
  private wake: (() => void) | undefined;

  /** `declaredBytes` is NaN if the request has no `content-length`. */
  constructor(
    private readonly body: OneShotBody,
    private readonly declaredBytes: number,
    private readonly owner: Pick<ForwardedRequest, 'bodyData' | 'bodyEnded' | 'bodyFailed'>,
  ) {}

  /** Whether another attempt could send it from its first byte. */
  get replayable(): boolean {
    return this.kept !== undefined;
  }

  get trailers(): Outgoing['trailers'] {
    return Reflect.get(this.body, TRAILERS) as Outgoing['trailers'];
  }

  start(): void {
    try {
      const { body } = this;
      this.source = isStream(body) ? streamSource(body, this) : iterableSource(body, this);
      this.source.resume();
    } catch (error) {
      this.failed(error);
    }
  }

  /** Gives all of a body that has ended, unless it is over the limit or has trailers. */
  whole(): Buffer | undefined {
    if (this.state !== 'ended' || this.trailers?.().length) return undefined;
    if (!this.kept || this.sentBytes + this.queuedBytes > this.limitBytes) return undefined;
    return Buffer.concat([this.kept.subarray(0, this.sentBytes), ...this.queue]);
  }

  lend(borrower: Borrower): RequestBody {
    this.recall();
    const replay = this.kept?.subarray(0, this.sentBytes);
    // undici takes any async iterable, though its types name only streams.
    return this.chunks(this.loan, borrower, replay) as unknown as RequestBody;
  }

  recall(): void {
    this.loan++;
    this.notify();
  }

  /** Is called once no other attempt or mirror will want the body. */
  stopKeeping(): void {
    this.kept = undefined;
  }

  close(): void {
    if (this.state === 'open') this.source?.close();
    this.state = 'closed';
    this.queue = [];
    this.spare = [];
    this.stopKeeping();
    this.recall();
  }

  /** Returns whether it wants more. */
  received(chunk: unknown): boolean {
    if (this.state !== 'open') return false;
    const bytes = bytesOf(chunk);
    if (!bytes) {
      this.failed(new TypeError('a chunk is neither a string nor bytes'));
      return false;
    }
    this.receivedBytes += bytes.length;
    if (this.receivedBytes > this.declaredBytes) {
      this.failed(this.mismatch('longer'));
      return false;
    }
    this.queue.push(this.copy(bytes, typeof chunk === 'string'));
    this.queuedBytes += bytes.length;
    this.owner.bodyData(bytes);
    this.notify();
    return this.queuedBytes < READ_AHEAD_BYTES && this.queue.length < READ_AHEAD_CHUNKS;
  }

  ended(): void {
    if (this.state !== 'open') return;
    if (this.receivedBytes < this.declaredBytes) return this.failed(this.mismatch('shorter'));
    this.state = 'ended';
    this.owner.bodyEnded();
    this.notify();
  }

  failed(error: unknown): void {
    if (this.state === 'open') this.owner.bodyFailed(error);
  }

  /** Its source may fill the same buffer again as soon as it is asked for more. */
  private copy(bytes: Uint8Array, isOurs: boolean): Uint8Array {
    if (!fitsBlock(bytes)) return isOurs ? bytes : Buffer.from(bytes);
    const block = this.spare.pop() ?? Buffer.allocUnsafeSlow(BLOCK_BYTES).buffer;
    const copy = Buffer.from(block, 0, bytes.length);
    copy.set(bytes);
    return copy;
  }

  private mismatch(how: string): Error {
    return new Error(`it is ${how} than its content-length of ${this.declaredBytes}`);
  }

  /** The last declared byte makes a body look whole, so it waits until the source has ended well. */
  private next(): Uint8Array | undefined {
    const [first] = this.queue;
    const isLast =
      first && first.length > 0 && this.sentBytes + first.length === this.declaredBytes;
    return isLast && this.state === 'open' ? undefined : this.queue.shift();
  }

  private async *chunks(
    loan: number,
    borrower: Borrower,
    replay: Buffer | undefined,
  ): AsyncGenerator<Uint8Array> {
    /** The blocks that the borrower has, each with the place in the body where it ends. */
    const lent: { block: ArrayBufferLike; end: number }[] = [];
    if (replay?.length) yield replay;
    for (;;) {
      // Returning would make a part of the body look like the whole of it.
      if (loan !== this.loan) throw new Error('the attempt was abandoned');
      while (lent[0] && lent[0].end <= this.sentBytes - borrower.unflushedBytes) {
        this.spare.push(lent[0].block);
        lent.shift();
      }
      const chunk = this.next();
      if (chunk) {
        this.queuedBytes -= chunk.length;
        this.keep(chunk);
        if (fitsBlock(chunk)) lent.push({ block: chunk.buffer, end: this.sentBytes });
        yield chunk;
      } else if (this.state === 'ended') {
        return;
      } else {
        await new Promise<void>(resolve => {
          this.wake = resolve;
          this.source?.resume();
        });
      }
    }
  }

  private keep(chunk: Uint8Array): void {
    const start = this.sentBytes;
    this.sentBytes += chunk.length;
    if (this.sentBytes > this.limitBytes) this.stopKeeping();
    if (!this.kept) return;
    if (this.sentBytes > this.kept.length) {
      const size = Math.min(Math.max(this.sentBytes, 2 * this.kept.length), this.limitBytes);
      const larger = Buffer.allocUnsafe(size);
      this.kept.copy(larger, 0, 0, start);
      this.kept = larger;
    }
    this.kept.set(chunk, start);
  }

  private notify(): void {
    this.wake?.();
    this.wake = undefined;
  }
}

const fitsBlock = ({ length }: Uint8Array): boolean =>
  length > BLOCK_BYTES / 4 && length <= BLOCK_BYTES;

/** A body that can be read only once. */
type OneShotBody = Readable | Iterable<unknown> | AsyncIterable<unknown>;

/** The key under which a body may have a function that gives its trailers, once it has ended. */
export const TRAILERS = Symbol('trailers');

interface BodySource {
  /** Reads until the receiver has had enough. */
  resume(): void;
  close(): void;
}

export function isOneShot(body: unknown): body is OneShotBody {
  if (typeof body !== 'object' || body === null || ArrayBuffer.isView(body)) return false;
  return isStream(body) || Symbol.asyncIterator in body || Symbol.iterator in body;
}

function isStream(body: object): body is Readable {
  return 'pipe' in body && 'on' in body;
}

function streamSource(stream: Readable, receiver: StreamedBody): BodySource {
  const onData = (chunk: unknown): void => {
    if (!receiver.received(chunk)) stream.pause();
  };
  // Its listeners stay, so that an error after `close` is not thrown at the process.
  finished(stream, { writable: false }, error => {
    if (error) receiver.failed(error);
    // Node ends an HTTP/2 server's request as usual when its caller has reset it.
    else if ('aborted' in stream && stream.aborted === true) receiver.failed(new Error('aborted'));
    else receiver.ended();
  });
  stream.on('data', onData);
  return {
    resume: () => void stream.resume(),
    close() {
      stream.off('data', onData);
      // Destroying a server's request would take with it the socket that the response needs.
      if ('httpVersion' in stream && 'method' in stream && stream.method) stream.resume();
      else if (typeof stream.destroy === 'function') stream.destroy();
    },
  };
}

function iterableSource(
  body: Iterable<unknown> | AsyncIterable<unknown>,
  receiver: StreamedBody,
): BodySource {
  let iterator: Iterator<unknown> | AsyncIterator<unknown> | undefined;
  let reading = false;
  const read = async (): Promise<void> => {
    reading = true;
    iterator ??=
      Symbol.asyncIterator in body ? body[Symbol.asyncIterator]() : body[Symbol.iterator]();
    for (;;) {
      const step = await iterator.next();
      if (step.done) return receiver.ended();
      if (!receiver.received(step.value)) break;
    }
    reading = false;
  };
  const close = async (): Promise<void> => void (await iterator?.return?.());
  return {
    resume() {
      if (!reading) read().catch((error: unknown) => receiver.failed(error));
    },
    close: () => void close().catch(() => undefined),
  };
}
