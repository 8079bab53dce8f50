import type { Dispatcher } from 'undici';
import type { RequestBody } from '../../routing/http-request';
import { isOneShot } from '../../upstream/forward/body';
import { errors } from '../../upstream/http/undici';
import type { Clock, Timer } from '../../util/clock';

/**
 * A request's own `headersTimeout` and `bodyTimeout`, which run beside its route's timeouts. As in
 * undici, neither counts the time that the caller takes to write its body or to read the response.
 */
export class CallerTimeouts {
  private readonly headersMs: number;
  private readonly bodyMs: number;
  private awaits: 'headers' | 'body' | 'nothing' = 'headers';
  private isPaused = false;
  private timer: Timer | undefined;

  constructor(
    { headersTimeout, bodyTimeout }: Dispatcher.DispatchOptions,
    private readonly clock: Clock,
    private readonly fail: (error: Error) => void,
  ) {
    this.headersMs = checked('headersTimeout', headersTimeout);
    this.bodyMs = checked('bodyTimeout', bodyTimeout);
    this.restart();
  }

  /** The same body, but the wait for headers stops whenever it has no chunk ready. */
  watch(body: RequestBody): RequestBody {
    if (!this.headersMs || typeof body === 'string' || !isOneShot(body)) return body;
    if (!('pipe' in body)) return this.read(body) as unknown as RequestBody;
    return body
      .on('resume', () => this.awaitCaller())
      .on('pause', () => this.awaitServer())
      .on('end', () => this.awaitServer());
  }

  /** The response's headers have come, or a chunk of its body. */
  received(): void {
    if (this.awaits === 'headers') this.awaits = 'body';
    this.restart();
  }

  pause(): void {
    this.isPaused = true;
    if (this.awaits === 'body') this.restart();
  }

  resume(): void {
    this.isPaused = false;
    if (this.awaits === 'body') this.restart();
  }

  stop(): void {
    this.awaits = 'nothing';
    this.restart();
  }

  private async *read(body: Iterable<unknown> | AsyncIterable<unknown>): AsyncGenerator<unknown> {
    this.awaitCaller();
    for await (const chunk of body) {
      this.awaitServer();
      yield chunk;
      this.awaitCaller();
    }
    this.awaitServer();
  }

  private awaitCaller(): void {
    if (this.awaits === 'headers') this.timer?.cancel();
  }

  private awaitServer(): void {
    if (this.awaits === 'headers') this.restart();
  }

  private restart(): void {
    const { awaits, clock, headersMs, bodyMs } = this;
    this.timer?.cancel();
    if (awaits === 'headers' && headersMs) {
      this.timer = clock.after(headersMs, () => this.fail(new errors.HeadersTimeoutError()));
    } else if (awaits === 'body' && bodyMs && !this.isPaused) {
      this.timer = clock.after(bodyMs, () => this.fail(new errors.BodyTimeoutError()));
    }
  }
}

function checked(option: string, ms: number | null | undefined): number {
  if (ms == null || (Number.isFinite(ms) && ms >= 0)) return ms ?? 0;
  throw new errors.InvalidArgumentError(`invalid ${option}`);
}
