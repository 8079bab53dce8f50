import type { IncomingMessage } from 'node:http';
import type { Environment } from '../../util/environment';
import { messageOf, type XdsError } from '../../util/errors';

type ErrorListener = (error: XdsError, req: IncomingMessage) => unknown;

const PERIOD_MS = 60_000;
const MAX_LINES_PER_CODE = 5;

/** Callers decide how many errors there are, so the log gets a few of each code a minute. */
export function createReporter(
  { log, clock }: Environment,
  onError: ErrorListener | undefined,
): (error: XdsError, req: IncomingMessage) => void {
  if (onError) {
    const complain = (fault: unknown): void =>
      log.warn(`The gateway's \`onError\` threw: ${messageOf(fault)}`, 'gateway onError');
    return (error, req) => {
      try {
        const result = onError(error, req);
        if (result instanceof Promise) result.catch(complain);
      } catch (fault) {
        complain(fault);
      }
    };
  }
  const periods = new Map<string, { logged: Set<string>; unlogged: number }>();
  const write = (line: string): void => {
    log.warn(line);
    log.forget(line);
  };
  return ({ code, message }) => {
    const period = periods.get(code) ?? { logged: new Set<string>(), unlogged: 0 };
    if (!periods.has(code)) {
      periods.set(code, period);
      clock.after(PERIOD_MS, () => {
        periods.delete(code);
        const { unlogged } = period;
        if (unlogged > 0)
          write(`The gateway failed ${unlogged} more with ${code} in the last minute`);
      });
    }
    if (period.logged.size >= MAX_LINES_PER_CODE || period.logged.has(message)) {
      period.unlogged++;
    } else {
      period.logged.add(message);
      write(`The gateway failed a request with ${code}: ${message}`);
    }
  };
}
