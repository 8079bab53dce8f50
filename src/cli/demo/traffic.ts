import { setTimeout as sleep } from 'node:timers/promises';

const CALLERS = 4;
const PAUSE_MS = 8;
export const DEADLINE_MS = 3000;

export interface Backend {
  readonly address: string;
  close(): void;
}

export interface Caller {
  /** Resolves with the name of the backend that answered, or with what went wrong. */
  call(): Promise<string | Error>;
  close?(): void;
}

/** The outcomes of some calls. */
export class Tally {
  readonly answers = new Map<string, number>();
  calls = 0;
  failed = 0;
  firstFailure: { readonly message: string; readonly at: number } | undefined;

  add(outcome: string | Error): void {
    this.calls++;
    if (typeof outcome === 'string') {
      this.answers.set(outcome, (this.answers.get(outcome) ?? 0) + 1);
    } else {
      this.failed++;
      this.firstFailure ??= { message: outcome.message, at: performance.now() };
    }
  }
}

/** Calls a target without a break until it is stopped. */
export class Traffic {
  readonly total = new Tally();
  private recent = new Tally();
  private readonly callers: Promise<void>[];
  private running = true;

  constructor(private readonly caller: Caller) {
    this.callers = Array.from({ length: CALLERS }, () => this.keepCalling());
  }

  /** Counts the calls that start from now until the next count begins. */
  count(): Tally {
    return (this.recent = new Tally());
  }

  /** Resolves once the calls in flight have ended and been counted. */
  async stop(): Promise<void> {
    this.running = false;
    await Promise.all(this.callers);
    this.caller.close?.();
  }

  private async keepCalling(): Promise<void> {
    while (this.running) {
      const tally = this.recent;
      const outcome = await this.caller.call();
      tally.add(outcome);
      this.total.add(outcome);
      await sleep(PAUSE_MS);
    }
  }
}
