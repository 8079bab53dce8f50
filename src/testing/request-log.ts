import type { ClientRequest } from './protocol';

const MAX_REQUESTS = 1000;
/** A single request can list every resource, so the names are bounded too. */
const MAX_NAMES = 1_000_000;

export interface WaitOptions {
  readonly signal?: AbortSignal;
}

const sizeOf = ({ names, subscribe, unsubscribe }: ClientRequest): number =>
  names.length + subscribe.length + unsubscribe.length;

/** The latest requests, and whoever waits for something that a request may bring about. */
export class RequestLog {
  readonly requests: ClientRequest[] = [];
  private readonly waiters = new Set<(request?: ClientRequest) => void>();
  private names = 0;
  private closed = false;

  add(request: ClientRequest): void {
    const { requests } = this;
    requests.push(request);
    this.names += sizeOf(request);
    while (requests.length > MAX_REQUESTS || (this.names > MAX_NAMES && requests.length > 1)) {
      for (const oldest of requests.splice(0, 1)) this.names -= sizeOf(oldest);
    }
    this.notify(request);
  }

  notify(request?: ClientRequest): void {
    for (const check of this.waiters) check(request);
  }

  /** Tries `probe` now, and after each request and each end of a stream, until it has a value. */
  until<T>(
    probe: (request: ClientRequest | undefined) => T | false | undefined,
    { signal }: WaitOptions = {},
  ): Promise<T> {
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        this.waiters.delete(check);
        signal?.removeEventListener('abort', onAbort);
      };
      const onAbort = (): void => check();
      const check = (request?: ClientRequest): void => {
        try {
          signal?.throwIfAborted();
          const found = probe(request);
          if (found) resolve(found);
          else if (this.closed) throw new Error('the control plane is closed');
          else return;
        } catch (cause) {
          reject(cause instanceof Error ? cause : new Error(String(cause), { cause }));
        }
        leave();
      };
      signal?.addEventListener('abort', onAbort);
      this.waiters.add(check);
      check();
    });
  }

  close(): void {
    this.closed = true;
    this.notify();
  }
}
