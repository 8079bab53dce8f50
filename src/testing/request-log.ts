import type { ClientRequest } from './protocol';

const MAX_REQUESTS = 1000;
/** A single request can list every resource, so the names are bounded too. */
const MAX_NAMES = 1_000_000;

export interface WaitOptions {
  readonly signal?: AbortSignal;
}

interface Waiter {
  check(request: ClientRequest | undefined): void;
  fail(reason: unknown): void;
}

const sizeOf = ({ names, subscribe, unsubscribe }: ClientRequest): number =>
  names.length + subscribe.length + unsubscribe.length;

/** The latest requests, and whoever waits for something that a request may bring about. */
export class RequestLog {
  readonly requests: ClientRequest[] = [];
  private readonly waiters = new Set<Waiter>();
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
    for (const waiter of this.waiters) waiter.check(request);
  }

  /** Tries `probe` now, and after each request and each end of a stream, until it has a value. */
  until<T>(
    probe: (request: ClientRequest | undefined) => T | false | undefined,
    { signal }: WaitOptions = {},
  ): Promise<T> {
    return new Promise((resolve, reject) => {
      const onAbort = (): void => waiter.fail(signal?.reason);
      const leave = (): void => {
        this.waiters.delete(waiter);
        signal?.removeEventListener('abort', onAbort);
      };
      const waiter: Waiter = {
        check(request) {
          try {
            const found = probe(request);
            if (!found) return;
            leave();
            resolve(found);
          } catch (error) {
            waiter.fail(error);
          }
        },
        fail(reason) {
          leave();
          reject(reason instanceof Error ? reason : new Error(String(reason), { cause: reason }));
        },
      };
      signal?.throwIfAborted();
      signal?.addEventListener('abort', onAbort);
      this.waiters.add(waiter);
      waiter.check(undefined);
      if (this.closed) this.close();
    });
  }

  close(): void {
    this.closed = true;
    for (const waiter of this.waiters) waiter.fail(new Error('the control plane is closed'));
  }
}
