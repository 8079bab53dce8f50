// Envoy's `previous_hosts`: a retry is picked for again while its host has been tried.
import type { XdsError } from '../util/errors';
import type { ClusterBalancer } from './cluster-balancer';
import type { Host } from './host';
import { Lease } from './lease';
import type { Attempt } from './member';
import type { Connection } from './transport';

/** 2^64 over the golden ratio, so that steps of it spread evenly round a ring. */
const HASH_STEP = 0x9e3779b97f4a7c15n;

/** The last pick stands, even if its host is one to avoid. */
export function pickAnother<C extends Connection>(
  balancer: ClusterBalancer<C>,
  attempt: Attempt,
  avoid: readonly Host[],
  repicks: number,
): Lease<C> | XdsError | undefined {
  let result = balancer.pick(attempt);
  const { hash } = attempt;
  for (let left = repicks; left > 0; left--) {
    if (!(result instanceof Lease) || !avoid.includes(result.host)) break;
    result.release();
    result.host.requests--;
    if (attempt.hash !== undefined) attempt.hash = BigInt.asUintN(64, attempt.hash + HASH_STEP);
    result = balancer.pick(attempt);
  }
  attempt.hash = hash;
  return result;
}
