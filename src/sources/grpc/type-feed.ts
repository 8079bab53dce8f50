import { status } from '@grpc/grpc-js';
import type { Feed, Inbox, Update } from '../../resources/delivery';
import type { Clock, Timer } from '../../util/clock';
import type { Node } from '../../wire/requests';

const FIRST_NACK_DELAY_MS = 50;
const MAX_NACK_DELAY_MS = 2000;
/** How long a server has to send a resource again on the same stream. It doubles while none comes. */
const FIRST_REFETCH_MS = 2000;
const MAX_REFETCH_MS = 300_000;

/** What a feed needs of the stream that carries it. */
export interface FeedStream {
  readonly clock: Clock;
  /** Asks for `flush` to be called soon, once the stream is open. */
  wake(): void;
  /** Ends the stream and opens another. */
  restart(): void;
  whenResponsive(forMs: number, callback: () => void): Timer | undefined;
  /** `encode` is given the node if this request is to carry it. */
  send(encode: (node: Node | undefined) => Uint8Array): void;
}

export interface Answer {
  readonly nonce: string;
  /** It is set for a NACK. */
  readonly errorDetail: { readonly code: number; readonly message: string } | undefined;
}

/** One resource type on a discovery stream: what both variants of the protocol have in common. */
export abstract class TypeFeed implements Feed {
  abstract readonly answersEverySubscription: boolean;
  /** Whether this stream has carried a request for the type. */
  started = false;
  /** Requests wait while a response is being applied, as they would carry a stale nonce. */
  applying = false;
  private lastNack: { key: string; delayMs: number } | undefined;
  private heldBack: { answer: Answer; timer: Timer } | undefined;
  /** Resources that the server is renewing, and that we lack. */
  private owed: { names: Set<string>; timer: Timer } | undefined;
  private refetchMs = FIRST_REFETCH_MS;

  constructor(
    readonly inbox: Inbox,
    protected readonly stream: FeedStream,
  ) {}

  abstract subscribe(name: string): void;
  abstract unsubscribe(name: string): void;
  abstract lapsed(): void;
  /** Asks on the same stream, in a way that only some servers heed. */
  protected abstract askAgain(name: string): void;
  protected abstract hasChanges(): boolean;
  protected abstract sendChanges(): void;
  protected abstract sendAnswer(answer: Answer): void;

  /** Sees each response before it is applied. */
  received?(update: Update): void;

  /** Every server sends a resource on a new stream that does not claim to hold it. */
  refetch(name: string): void {
    this.askAgain(name);
    const names = this.owed?.names ?? new Set();
    names.add(name);
    this.owed ??= {
      names,
      timer: this.stream.clock.after(this.refetchMs, () => {
        this.owed = undefined;
        const isLacking = [...names].some(each => this.inbox.lacks(each));
        this.refetchMs = isLacking
          ? Math.min(2 * this.refetchMs, MAX_REFETCH_MS)
          : FIRST_REFETCH_MS;
        if (!isLacking) return;
        this.lapsed();
        this.stream.restart();
      }),
    };
  }

  whenResponsive(forMs: number, callback: () => void): Timer | undefined {
    return this.stream.whenResponsive(forMs, callback);
  }

  /** Forgets all that belongs to one stream. */
  reset(): void {
    this.started = false;
    this.applying = false;
    this.takeHeldBack();
    this.owed?.timer.cancel();
    this.owed = undefined;
  }

  /** Sends what has changed in the subscription. */
  flush(): void {
    if (this.applying) return;
    if (this.started ? this.hasChanges() : this.inbox.wanted) {
      const answer = this.takeHeldBack();
      if (answer) this.sendAnswer(answer);
      if (!this.started || this.hasChanges()) this.sendChanges();
      this.started = true;
    }
    this.inbox.requested();
  }

  /** ACKs a response, or NACKs it with `failure`. */
  answer(nonce: string, version: string, failure: string | undefined): void {
    this.applying = false;
    this.takeHeldBack();
    const errorDetail = failure ? { code: status.INVALID_ARGUMENT, message: failure } : undefined;
    const answer = { nonce, errorDetail };
    const delayMs = this.delayFor(failure && `${version} ${failure}`);
    if (delayMs === 0) return this.sendAnswer(answer);
    const timer = this.stream.clock.after(delayMs, () => {
      this.heldBack = undefined;
      if (!this.applying) this.sendAnswer(answer);
    });
    this.heldBack = { answer, timer };
  }

  /** go-control-plane answers a NACK by sending the same response again at once, for ever. */
  private delayFor(key: string | undefined): number {
    const previous = this.lastNack?.key === key ? this.lastNack : undefined;
    const delayMs = previous
      ? Math.min(previous.delayMs * 2 || FIRST_NACK_DELAY_MS, MAX_NACK_DELAY_MS)
      : 0;
    this.lastNack = key ? { key, delayMs } : undefined;
    return delayMs;
  }

  private takeHeldBack(): Answer | undefined {
    const { heldBack } = this;
    this.heldBack = undefined;
    heldBack?.timer.cancel();
    return heldBack?.answer;
  }
}
