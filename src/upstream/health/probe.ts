// What the three kinds of probe have in common.
import type { Verdict } from '../../lb/services';
import type { Dialer } from '../../security/dial/dialer';

export interface Result extends Verdict {
  /** Whether it takes `unhealthy_threshold` such failures in a row, rather than one. */
  readonly tolerated?: boolean;
}

export interface Probe {
  /** Rejects if the endpoint cannot be reached or hangs up. `signal` ends it wherever it is. */
  run(signal: AbortSignal): Promise<Result>;
  /** Closes the connection, if one is kept. It may still be run again. */
  disconnect(): void;
}

export interface ProbeTarget {
  readonly cluster: string;
  readonly address: string;
  /** The endpoint's own name for its checks, which beats the check's. */
  readonly hostname: string | undefined;
  readonly dialer: Dialer;
  readonly alpn: readonly string[] | undefined;
}

export const PASSED: Result = { health: 'HEALTHY' };
export const ASKED_TO_LEAVE: Result = {
  health: 'DRAINING',
  failure: 'it sent x-envoy-immediate-health-check-fail',
};

export function failed(failure: string, tolerated = false): Result {
  return { health: 'UNHEALTHY', failure, tolerated };
}
