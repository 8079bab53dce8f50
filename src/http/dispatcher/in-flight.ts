import { MAX_TIMEOUT_MS } from '../../util/clock';

interface Abortable {
  abort(reason: Error): void;
}

/** A dispatcher's requests. They keep the process alive, even while they wait with no socket. */
export class InFlight {
  private readonly requests = new Set<Abortable>();
  /** Referenced and unreferenced, which costs far less than a timer for each busy spell. */
  private timer: NodeJS.Timeout | undefined;
  private onDrained: (() => void) | undefined;

  add(request: Abortable): void {
    if (this.requests.size === 0) (this.timer ??= setInterval(idle, MAX_TIMEOUT_MS)).ref();
    this.requests.add(request);
  }

  delete(request: Abortable): void {
    if (!this.requests.delete(request) || this.requests.size > 0) return;
    this.timer?.unref();
    this.onDrained?.();
  }

  /** For when no more will be added. */
  async drained(): Promise<void> {
    if (this.requests.size > 0) await new Promise<void>(resolve => (this.onDrained = resolve));
    clearInterval(this.timer);
  }

  /** For when no more will be added. */
  abort(reason: Error): void {
    clearInterval(this.timer);
    for (const request of this.requests) request.abort(reason);
  }
}

function idle(): void {}
