import { MAX_TIMEOUT_MS } from '../../util/clock';

/** The one deadline of a walk. It runs in real time, whatever clock the client has. */
export class Patience {
  over = false;
  private readonly timer: NodeJS.Timeout;
  private waiting: (() => void)[] = [];

  constructor(
    timeoutMs: number,
    private readonly caller: AbortSignal | undefined,
  ) {
    this.timer = setTimeout(this.end, Math.min(timeoutMs, MAX_TIMEOUT_MS));
    if (caller?.aborted) this.end();
    else caller?.addEventListener('abort', this.end);
  }

  /** Says that something has changed. */
  readonly wake = (): void => {
    const { waiting } = this;
    this.waiting = [];
    for (const resolve of waiting) resolve();
  };

  readonly end = (): void => {
    clearTimeout(this.timer);
    this.caller?.removeEventListener('abort', this.end);
    this.over = true;
    this.wake();
  };

  /** What `look` gives, after as many changes as it takes. Undefined once time is up. */
  async until<T>(look: () => T | undefined | false): Promise<T | undefined> {
    for (;;) {
      // The graph takes in changes, and what is cached already, in microtasks.
      await new Promise(resolve => setImmediate(resolve));
      const found = look();
      if (found || this.over) return found || undefined;
      await new Promise<void>(resolve => this.waiting.push(resolve));
    }
  }

  /** `work` must not reject. Undefined if time is up first. */
  async within<T>(work: Promise<T>): Promise<T | undefined> {
    let result: { value: T } | undefined;
    void work.then(value => {
      result = { value };
      this.wake();
    });
    return (await this.until(() => result))?.value;
  }
}
