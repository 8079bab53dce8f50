import { connectivityState, Metadata } from '@grpc/grpc-js';
import { type Clock, systemClock, type Timer } from '../util/clock';
import type { RpcChannel } from './channel';

/** Any status will do for an answer, so the server need not have this service. */
const PROBE_METHOD = '/grpc.health.v1.Health/Check';
/** Silence is counted in ticks, so that a stall of ours, however long, counts as one. */
const TICK_MS = 3000;
const TICKS_BEFORE_PROBE = 2;
const TICKS_FOR_ANSWER = 6;
/** Pings and window updates bring less in one tick, so with this much a message is on its way. */
const TRANSFER_BYTES = 1024;
/** This real time passes between a probe's ticks, so a test's clock cannot outrun the network. */
const TRAVEL_MS = 50;

export const SILENCE = `it has not answered for ${(TICKS_FOR_ANSWER * TICK_MS) / 1000} s`;

/** A stream that wants to know that its server is there. */
export interface MonitoredStream {
  isWaiting(): boolean;
  /** The server has sent GOAWAY, so no probe can follow this stream to it. */
  draining(): void;
}

/**
 * Notices within 28 s that the server on one connection has fallen silent, if something is waiting
 * on it. It asks with a small RPC, since Go and Java servers disconnect a client that sends an
 * HTTP/2 ping more often than every five minutes, and a proxy would answer a ping itself.
 */
export class Liveness {
  /** It turns false once the channel would put a new call on another connection. */
  isCurrent = true;
  /** A proxy in front of a frozen server completes the handshake, so only an answer counts. */
  hasAnswered = false;
  private readonly streams = new Set<MonitoredStream>();
  private readonly waiters = new Set<() => void>();
  private timer: Timer | undefined;
  private isProbing = false;
  private cancelProbe: (() => void) | undefined;
  /** The ticks in a row with no sign of life. Sending a probe starts the count again. */
  private quietTicks = 0;
  private heardMessage = false;
  private lastBytesRead: number;
  /** Whether the probe has been out for a whole tick. */
  private isLagging = false;
  /** When the server last came out of a pause, or was last in the middle of a long message. */
  private responsiveSince = -Infinity;

  /** `channel` must be ready. */
  constructor(
    private readonly channel: RpcChannel,
    private readonly clock: Clock,
    private readonly onSilence: () => void,
  ) {
    this.lastBytesRead = channel.bytesRead;
    channel.watchConnectivityState(connectivityState.READY, Infinity, () => {
      this.isCurrent = false;
    });
  }

  add(stream: MonitoredStream): void {
    this.streams.add(stream);
    this.wake();
  }

  /** A stream may have begun to wait. No timer runs on a quiet connection while none does. */
  wake(): void {
    if (!this.timer) this.schedule();
  }

  delete(stream: MonitoredStream): void {
    if (!this.streams.delete(stream) || this.streams.size > 0) return;
    this.timer?.cancel();
    this.timer = undefined;
  }

  /** A message has come on some stream. */
  heard(): void {
    this.heardMessage = this.hasAnswered = true;
    this.wake();
  }

  /**
   * Calls back once the server has answered a probe, and has had `forMs` to speak since it was last
   * seen to be held up. Only then does its silence about a resource mean anything.
   */
  whenResponsive(forMs: number, callback: () => void): Timer {
    let timer: Timer | undefined;
    const ask = (): void => {
      this.waiters.add(answered);
      this.probe();
    };
    const answered = (): void => {
      const leftMs = this.responsiveSince + forMs - this.clock.now();
      if (leftMs > 0) timer = this.clock.after(leftMs, ask);
      else callback();
    };
    ask();
    return {
      cancel: () => {
        this.waiters.delete(answered);
        timer?.cancel();
      },
    };
  }

  /** A closed channel keeps its connection for as long as a call is under way. */
  close(): void {
    this.cancelProbe?.();
  }

  private schedule(): void {
    this.timer?.cancel();
    const wait = (): void => {
      this.timer = this.clock.after(TICK_MS, () => this.tick());
    };
    if (this.streams.size === 0) this.timer = undefined;
    else if (this.isProbing) this.timer = systemClock.after(TRAVEL_MS, wait);
    else wait();
  }

  private tick(): void {
    const { bytesRead } = this.channel;
    const isTransferring = !this.heardMessage && bytesRead - this.lastBytesRead > TRANSFER_BYTES;
    if (isTransferring) this.responsiveSince = this.clock.now();
    this.quietTicks = this.heardMessage || isTransferring ? 0 : this.quietTicks + 1;
    this.lastBytesRead = bytesRead;
    this.heardMessage = false;
    this.isLagging = this.isProbing;
    this.timer = undefined;
    if (this.quietTicks < (this.isProbing ? TICKS_FOR_ANSWER : TICKS_BEFORE_PROBE)) this.schedule();
    else if (this.isProbing) this.onSilence();
    else if ([...this.streams].some(each => each.isWaiting())) this.probe();
    else this.quietTicks = 0;
  }

  private probe(): void {
    if (this.isProbing) return;
    this.isProbing = true;
    this.quietTicks = 0;
    this.schedule();
    // A lost connection ends the call with a status too, just before the channel hears of the loss.
    const ended = (): void => void setImmediate(() => this.probed());
    if (!this.isCurrent) return ended();
    this.cancelProbe = this.channel.unary(PROBE_METHOD, new Metadata(), Buffer.alloc(0), ended);
  }

  private probed(): void {
    if (this.isLagging) this.responsiveSince = this.clock.now();
    this.isProbing = this.isLagging = false;
    this.cancelProbe = undefined;
    this.quietTicks = 0;
    this.lastBytesRead = this.channel.bytesRead;
    this.schedule();
    if (!this.isCurrent) {
      for (const stream of [...this.streams]) stream.draining();
      return;
    }
    this.hasAnswered = true;
    for (const waiter of [...this.waiters]) if (this.waiters.delete(waiter)) waiter();
  }
}
