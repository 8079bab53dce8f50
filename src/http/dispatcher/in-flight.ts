import { MAX_TIMEOUT_MS } from '../../util/clock';

interface Abortable {
  /** Its index among the requests in flight, or -1. A Set would cost a hash for each. */
  place: number;
  abort(reason: Error): void;
}

/** A dispatcher's requests. They keep the process alive, even while they wait with no socket. */
export class InFlight {
  private readonly requests: Abortable[] = [];
  /** Referenced and unreferenced, which costs far less than a timer for each busy spell. */
  private timer: NodeJS.Timeout | undefined;
  private onDrained: (() => void) | undefined;

  add(request: Abortable): void {
    if (this.requests.length === 0) (this.timer ??= setInterval(idle, MAX_TIMEOUT_MS)).ref();
    request.place = this.requests.push(request) - 1;
  }

  delete(request: Abortable): void {
    if (request.place < 0) return;
    const last = this.requests.pop();
    if (last && last !== request) {
      this.requests[request.place] = last;
      last.place = request.place;
    }
    request.place = -1;
    if (this.requests.length > 0) return;
    this.timer?.unref();
    this.onDrained?.();
  }

  /** For when no more will be added. */
  async drained(): Promise<void> {
    if (this.requests.length > 0) await new Promise<void>(resolve => (this.onDrained = resolve));
    clearInterval(this.timer);
  }

  /** For when no more will be added. */
  abort(reason: Error): void {
    clearInterval(this.timer);
    for (const request of [...this.requests]) request.abort(reason);
  }
}

function idle(): void {}
