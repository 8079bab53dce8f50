// Istio's agent keeps one discovery stream, and ends it with OK when another opens. Clients that all
// came back at once would evict each other for ever, and each time cost istiod a connection.
import { Backoff, type BackoffPolicy } from '../../util/backoff';
import type { Environment } from '../../util/environment';
import type { Node } from '../../wire/requests';

/** The limit is low, because a client hears of no change while it waits. */
const TURNS: BackoffPolicy = { initialMs: 1000, maxMs: 10_000, multiplier: 2, addedJitter: 1 };
const LONGEST_WAIT_MS = 2 * TURNS.maxMs;
/** A stream that lasts this long has no rival, since one would have come back by then. */
const UNRIVALLED_MS = 3 * LONGEST_WAIT_MS;

/** Has the clients behind one agent take turns. */
export class Evictions {
  private readonly backoff: Backoff;
  private readonly warning: string;
  private inARow = 0;

  private constructor(
    uri: string,
    private readonly env: Environment,
  ) {
    this.backoff = new Backoff(TURNS, env.random);
    this.warning =
      `Istio's agent at ${uri} keeps one xDS stream, and another client in this pod keeps taking ` +
      `it. The clients now take turns, so a change may take ${LONGEST_WAIT_MS / 1000} s to apply. ` +
      'Run one process with one XdsClient behind the agent, or use IstioClient, which needs none';
  }

  /** Gives undefined unless the server is Istio's agent. */
  static at(uri: string, { metadata }: Node, env: Environment): Evictions | undefined {
    const isAgent = uri.startsWith('unix:') && metadata?.fields?.ISTIO_VERSION;
    return isAgent ? new Evictions(uri, env) : undefined;
  }

  /** Notes that a stream was evicted at the age of `ageMs`, and gives the wait for the next. */
  add(ageMs: number): number {
    if (ageMs >= UNRIVALLED_MS) {
      this.inARow = 0;
      this.backoff.reset();
      this.env.log.forget(this.warning);
    }
    // One eviction is no news, since a command that is run in the pod causes it.
    if (++this.inARow > 1) this.env.log.warn(this.warning);
    return this.backoff.next();
  }
}
