import { Metadata, status, type StatusObject } from '@grpc/grpc-js';
import {
  formatGrpcTimeout,
  GRPC_TIMEOUT,
  parseGrpcTimeout,
  timeoutBy,
} from '../routing/grpc-timeout';
import type { OpenStream, Stream, StreamListener } from '../rpc/grpc-internals';
import type { Clock, Timer } from '../util/clock';
import type { CallLimits } from './route-plan';

/** A limit that is cheap to start afresh, as an idle timeout is with every message. */
class Countdown {
  endsAt = Infinity;
  private timer: Timer | undefined;

  constructor(
    private readonly clock: Clock,
    private readonly ms: number,
    private readonly expired: () => void,
  ) {}

  restart(): void {
    this.endsAt = this.clock.now() + this.ms;
    this.timer ??= this.clock.after(this.ms, () => this.ring());
  }

  /** Starts it afresh, if it is running. */
  extend(): void {
    if (this.timer) this.restart();
  }

  /** Keeps its timer for `restart`, since most calls pause for a moment only. */
  pause(): void {
    this.endsAt = Infinity;
  }

  stop(): void {
    this.timer?.cancel();
    this.timer = undefined;
  }

  private ring(): void {
    const left = this.endsAt - this.clock.now();
    this.timer =
      left > 0 && left < Infinity ? this.clock.after(left, () => this.ring()) : undefined;
    if (left <= 0) this.expired();
  }
}

/**
 * The timeouts of one call that are not the fixed deadline, which is all that grpc-js has. It gives
 * no handle on a call, so one is ended wherever it is: in its filters, a pick, or a stream.
 */
export class CallTimeouts {
  /** Set once the call's time is up. */
  status: StatusObject | undefined;
  onExpiry: ((status: StatusObject) => void) | undefined;
  /** Whether the latest attempt ran out of its own time. */
  attemptTimedOut = false;
  private deadline: Countdown | undefined;
  private readonly response: Countdown | undefined;
  private readonly answer: Countdown | undefined;
  private readonly idle: Countdown | undefined;
  private stream: Stream | undefined;
  private hasOpened = false;
  private requestEnded = false;
  private sentBytes = 0;

  /** `pickAgain` has grpc-js offer its queued calls to the picker. */
  constructor(
    private readonly limits: CallLimits,
    private readonly clock: Clock,
    private readonly pickAgain: () => void,
  ) {
    this.response = this.forCall(limits.responseMs, 'timeout');
    this.answer = this.forCall(limits.answerMs, 'answer timeout');
    this.idle = this.forCall(limits.idleMs, 'idle timeout');
    this.response?.restart();
    this.answer?.restart();
    this.idle?.restart();
  }

  /** Whether the request may be sent again. */
  get isReplayable(): boolean {
    const { replayBytes } = this.limits;
    return replayBytes === undefined || (this.requestEnded && this.sentBytes <= replayBytes);
  }

  /** Ends the call in `ms`, as a deadline that the server is told of. Zero is none. */
  endWithin(ms: number): void {
    if (this.deadline && this.deadline.endsAt <= this.clock.now() + (ms || Infinity)) return;
    this.deadline?.stop();
    this.deadline = this.forCall(ms, 'timeout');
    this.deadline?.restart();
  }

  /** `timesAttempt` is false for an attempt that has no timeout of its own. */
  limit(open: OpenStream, timesAttempt: boolean): OpenStream {
    return (metadata, host, path, listener, id) => {
      this.attemptTimedOut = false;
      this.sentBytes = 0;
      this.tellDeadline(metadata);
      // A request may take as long as it likes to send.
      if (!this.requestEnded) this.response?.pause();
      const perTry = this.forAttempt(timesAttempt ? this.limits.perTryMs : 0, 'per-try timeout');
      const perTryIdle = this.forAttempt(this.limits.perTryIdleMs, 'per-try idle timeout');
      let stage: 'waiting' | 'answered' | 'over' = 'waiting';
      const heard = (): void => {
        stage = 'answered';
        this.answer?.stop();
        perTry?.stop();
        perTryIdle?.extend();
        this.idle?.extend();
      };
      const relay: StreamListener = {
        onReceiveMetadata(received) {
          heard();
          listener.onReceiveMetadata(received);
        },
        onReceiveMessage(message) {
          heard();
          listener.onReceiveMessage(message);
        },
        onReceiveStatus: result => {
          stage = 'over';
          perTry?.stop();
          perTryIdle?.stop();
          listener.onReceiveStatus(result);
        },
      };
      const stream = (this.stream = open(metadata, host, path, relay, id));
      const send = stream.sendMessageWithContext.bind(stream);
      const halfClose = stream.halfClose.bind(stream);
      stream.sendMessageWithContext = (context, message) => {
        this.idle?.extend();
        this.sentBytes += message.length;
        send(context, message);
      };
      stream.halfClose = () => {
        if (stage !== 'over') {
          if (!this.requestEnded) this.response?.restart();
          this.requestEnded = true;
          if (stage === 'waiting' && this.isReplayable) perTry?.restart();
          perTryIdle?.restart();
        }
        halfClose();
      };
      // The time may have run out while the call's credentials were being fetched.
      const { status: late } = this;
      if (late) process.nextTick(() => stream.cancelWithStatus(late.code, late.details));
      return stream;
    };
  }

  stop(): void {
    this.requestEnded = true;
    this.deadline?.stop();
    this.response?.stop();
    this.answer?.stop();
    this.idle?.stop();
  }

  /** The caller's own deadline is first seen here, in the header that grpc-js has written. */
  private tellDeadline(metadata: Metadata): void {
    const { rule, fallbackMs } = this.limits;
    if (!rule && !this.deadline) return;
    const askedMs = parseGrpcTimeout(metadata.get(GRPC_TIMEOUT)[0]?.toString());
    if (rule && !this.hasOpened) this.endWithin(timeoutBy(rule, askedMs) ?? fallbackMs);
    this.hasOpened = true;
    const left = Math.max((this.deadline?.endsAt ?? Infinity) - this.clock.now(), 1);
    if (left < (askedMs ?? Infinity)) metadata.set(GRPC_TIMEOUT, formatGrpcTimeout(left));
  }

  private forCall(ms: number, what: string): Countdown | undefined {
    return this.countdown(ms, what, details => {
      this.status = { code: status.DEADLINE_EXCEEDED, details, metadata: new Metadata() };
      this.onExpiry?.(this.status);
      this.pickAgain();
    });
  }

  private forAttempt(ms: number, what: string): Countdown | undefined {
    return this.countdown(ms, what, () => (this.attemptTimedOut = true));
  }

  private countdown(
    ms: number,
    what: string,
    expired: (details: string) => void,
  ): Countdown | undefined {
    if (ms === 0) return undefined;
    return new Countdown(this.clock, ms, () => {
      const details = `Deadline exceeded after the route's ${what} of ${ms / 1000}s`;
      expired(details);
      this.stream?.cancelWithStatus(status.DEADLINE_EXCEEDED, details);
    });
  }
}
