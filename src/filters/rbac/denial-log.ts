// Logs denials at a bounded rate, since callers decide how many there are.
import type { Peer } from '../../routing/request';
import type { Environment } from '../../util/environment';
import type { Log } from '../../util/log';
import { listSome, quote } from '../../util/text';

const PERIOD_MS = 60_000;
const MAX_LINES = 50;

/** The policy that denied, or undefined if none allowed, or else the reason in words. */
type Reason = { readonly name: string } | string | undefined;

interface Period {
  /** Each caller and policy gets one line, so that a busy caller does not hide the others. */
  readonly logged: Set<string>;
  unlogged: number;
}

export class DenialLog {
  private readonly periods = new WeakMap<Log, Period>();

  /** `verdict` begins each line. */
  constructor(private readonly verdict: string) {}

  /** `note` ends the line. */
  add(env: Environment, peer: Peer, path: string, policy: Reason, note = ''): void {
    const period = this.periods.get(env.log) ?? this.begin(env);
    const name = typeof policy === 'string' ? policy : policy?.name;
    const key = JSON.stringify([name, peer.principals[0] ?? peer.remoteAddress]);
    const isDue = period.logged.size < MAX_LINES && !period.logged.has(key);
    if (!isDue) {
      period.unlogged++;
      env.log.trace?.(this.describe(peer, path, policy) + note);
      return;
    }
    period.logged.add(key);
    write(env.log, this.describe(peer, path, policy) + note);
  }

  private describe(peer: Peer, path: string, policy: Reason): string {
    const anonymous = peer.secure ? 'a caller with no certificate' : 'a plaintext caller';
    const caller = listSome(peer.principals, quote) || anonymous;
    const address = peer.remoteAddress && ` at ${peer.remoteAddress}`;
    const why =
      typeof policy === 'object'
        ? `it matches the DENY policy ${quote(policy.name)}`
        : (policy ?? 'no ALLOW policy matches it');
    return `${this.verdict} ${quote(path)} from ${caller}${address}: ${why}`;
  }

  private begin({ log, clock }: Environment): Period {
    const period = { logged: new Set<string>(), unlogged: 0 };
    this.periods.set(log, period);
    clock.after(PERIOD_MS, () => {
      this.periods.delete(log);
      const count = period.unlogged;
      if (count > 0)
        write(
          log,
          `${this.verdict} ${count} more ${count > 1 ? 'requests' : 'request'} in the last minute`,
        );
    });
    return period;
  }
}

/** The log remembers only so many warnings, and these must not push the others out. */
function write(log: Log, line: string): void {
  log.warn(line);
  log.forget(line);
}
