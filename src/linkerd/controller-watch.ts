import { status } from '@grpc/grpc-js';
import type { Stream } from '../rpc/server-channel';
import type { Timer } from '../util/clock';
import { messageOf, type XdsError } from '../util/errors';
import type { Controller } from './controller';

const MIN_BACKOFF_MS = 100;
const MAX_BACKOFF_MS = 60_000;
const JITTER = 0.1;

export interface WatchHandler {
  /** A stream has begun, the first or a later one. */
  opened?(stream: Pick<Stream, 'whenResponsive'>): void;
  message(bytes: Buffer): void;
  /**
   * Unless it is `final`, another stream follows. One that ends with OK after a message is no
   * failure.
   */
  failed(error: XdsError, code: status, final: boolean): void;
}

interface Call {
  readonly method: string;
  readonly request: Uint8Array;
  readonly finalCodes: readonly status[];
}

/** A server stream that is reopened whenever it ends, falls silent or grows old. */
export class ControllerWatch {
  private stream: Stream | undefined;
  /** Until the stream counts as silent or, between streams, until the next. */
  private timer: Timer | undefined;
  private lifetime: Timer | undefined;
  private backoffMs = MIN_BACKOFF_MS;
  /** How many streams in a row have said nothing. */
  private silences = 0;
  private cancelled = false;

  constructor(
    private readonly controller: Controller,
    private readonly call: Call,
    private readonly handler: WatchHandler,
  ) {
    this.open();
  }

  cancel(): void {
    this.cancelled = true;
    this.stop();
  }

  private open(): void {
    const { controller, call, handler, stream: previous } = this;
    const { initialTimeoutMs, idleTimeoutMs, lifetimeMs } = controller.timeouts;
    let hasSpoken = false;
    this.stream = undefined;
    this.stop();
    this.stream = controller.attempt(call.method, call.request, {
      opened: stream => {
        // A Service with no endpoints is silent, and is asked less and less often.
        const patienceMs = initialTimeoutMs * 2 ** Math.min(this.silences++, 20);
        this.timer = this.reopenAfter(Math.min(patienceMs, idleTimeoutMs || Infinity));
        this.lifetime = this.reopenAfter(lifetimeMs);
        this.guard(() => handler.opened?.(stream));
      },
      message: bytes => {
        hasSpoken = true;
        this.silences = 0;
        this.backoffMs = MIN_BACKOFF_MS;
        this.timer?.cancel();
        this.timer = this.reopenAfter(idleTimeoutMs);
        this.guard(() => handler.message(bytes));
      },
      ended: (error, code) => {
        this.stop();
        const final = call.finalCodes.includes(code);
        if (!final) this.timer = this.reopenAfter(this.nextBackoff());
        if (code !== status.OK || !hasSpoken) this.guard(() => handler.failed(error, code, final));
      },
    });
    previous?.cancel();
  }

  private reopenAfter(delayMs: number): Timer | undefined {
    if (delayMs === 0 || this.cancelled) return undefined;
    return this.controller.env.clock.after(delayMs, () => this.open());
  }

  private nextBackoff(): number {
    const delayMs = this.backoffMs * (1 + JITTER * this.controller.env.random());
    this.backoffMs = Math.min(this.backoffMs * 2, MAX_BACKOFF_MS);
    return Math.min(delayMs, MAX_BACKOFF_MS);
  }

  private stop(): void {
    this.timer?.cancel();
    this.lifetime?.cancel();
    this.stream?.cancel();
    this.stream = this.timer = this.lifetime = undefined;
  }

  /** What is thrown here would otherwise reach grpc-js, and end the process. */
  private guard(work: () => void): void {
    try {
      work();
    } catch (error) {
      const { env, description } = this.controller;
      env.log.warn(`A message from ${description} could not be handled: ${messageOf(error)}`);
    }
  }
}
