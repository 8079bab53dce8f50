// Envoy's router, from the chosen cluster on.
import type { Flow, ResponseSink } from '../../routing/http-response';
import type { Environment } from '../../util/environment';
import type { Upstreams } from '../http';
import type { Forwarding } from './forwarding';
import { Mirrors } from './mirrors';
import { Transfer } from './transfer';

export type { AttemptFilters, Forwarding } from './forwarding';

/**
 * Sends a request to its cluster, as often as its policy allows. The sink may be called at once.
 */
export function forward(
  forwarding: Forwarding,
  upstreams: Upstreams,
  env: Environment,
  sink: ResponseSink,
): Flow {
  const mirrored = forwarding.mirrors.length > 0 && forwarding.request.upgrade === undefined;
  const mirrors = mirrored ? new Mirrors(forwarding, upstreams, env) : undefined;
  const transfer = new Transfer(forwarding, upstreams, env, sink, mirrors);
  transfer.start();
  return transfer;
}
