import { WILDCARD } from '../../resources/delivery';
import { encodeRequest } from '../../wire/requests';
import { type Answer, TypeFeed } from './type-feed';

/**
 * State-of-the-World: every request lists every name. A wildcard is the empty list, because
 * go-control-plane takes `*` as a name; named watches are then served from the wildcard.
 */
export class StateOfTheWorldFeed extends TypeFeed {
  readonly answersEverySubscription = false;
  private nonce = '';
  private changed = false;
  /** Whether a name was added since our last answer, by a request that a response may have crossed. */
  private added = false;
  /** Whether the server's latest list from us was empty. */
  private sentEmpty = false;
  /** Leaves our version out of the next request, so that the server sends everything again. */
  private wantsResend = false;
  private resendOnNextStream = false;
  private needsNewStream = false;
  /** These names are left out of one request, and are in the next. */
  private readonly rejoining = new Set<string>();
  /** The names in the last request, encoded, for as long as they stand. */
  private listed: Uint8Array | undefined;

  subscribe(name: string): void {
    if (name === WILDCARD) {
      // Once a stream has named a resource, its empty list means none; and what an earlier
      // wildcard brought has been evicted, which the server cannot be told.
      this.needsNewStream = this.started;
      this.resendOnNextStream = true;
    }
    this.added ||= this.started && !this.inbox.wildcard;
    this.change(name);
  }

  unsubscribe(name: string): void {
    this.change(name);
  }

  lapsed(): void {
    this.resendOnNextStream = true;
  }

  protected askAgain(): void {
    this.wantsResend = true;
  }

  rejoin(name: string): void {
    if (!this.started || this.inbox.wildcard) return;
    this.rejoining.add(name);
    this.change(name);
  }

  override reset(): void {
    super.reset();
    this.rejoining.clear();
    this.listed = undefined;
    this.added = false;
    this.nonce = '';
    this.needsNewStream = false;
    this.wantsResend = false;
  }

  override flush(): void {
    if (this.needsNewStream && this.inbox.wildcard) this.stream.restart();
    else super.flush();
  }

  protected hasChanges(): boolean {
    return this.changed;
  }

  protected sendChanges(): void {
    this.send(undefined);
  }

  protected sendAnswer({ nonce, errorDetail }: Answer): void {
    const isFirst = !this.nonce;
    if (isFirst && !this.needsNewStream) this.resendOnNextStream = false;
    this.nonce = nonce;
    const { added } = this;
    this.added = false;
    // Istio crashes on a NACK for a type that we have left, or have not yet rejoined.
    if (!this.inbox.wildcard && (this.sentEmpty || !this.inbox.wanted)) return this.send(undefined);
    // It also ignores the names in a NACK, and in a request that crossed a response, so any change
    // that it may have missed is sent again.
    const mayBeMissed = errorDetail && (this.changed || (added && this.inbox.awaitsAny()));
    this.send(errorDetail);
    if (mayBeMissed) this.send(undefined);
  }

  private change(name: string): void {
    if (name === WILDCARD || !this.inbox.wildcard) this.changed = true;
    this.listed = undefined;
    this.stream.wake();
  }

  private send(errorDetail: Answer['errorDetail']): void {
    const { inbox, nonce: responseNonce, rejoining } = this;
    const names = (this.listed ??= encodeRequest({ resourceNames: this.names() }));
    // Some servers go on sending everything after an empty list, and count it as delivered.
    const leavesEmpty = this.sentEmpty && names.length > 0;
    const resend = this.started ? this.wantsResend || leavesEmpty : this.resendOnNextStream;
    const versionInfo = resend ? '' : inbox.version;
    this.sentEmpty = names.length === 0;
    this.changed = false;
    this.wantsResend = false;
    const { typeUrl } = inbox;
    this.stream.send(node => {
      const rest = encodeRequest({ node, typeUrl, versionInfo, responseNonce, errorDetail });
      // Two encoded messages in a row read as one with the fields of both.
      return Buffer.concat([rest, names]);
    });
    if (rejoining.size === 0) return;
    rejoining.clear();
    this.listed = undefined;
    this.wantsResend = true;
    this.send(undefined);
  }

  private names(): string[] {
    const { inbox, rejoining } = this;
    if (inbox.wildcard) return [];
    return rejoining.size > 0 ? inbox.names().filter(name => !rejoining.has(name)) : inbox.names();
  }
}
