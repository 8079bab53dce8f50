// The settings that narrow a fault to some requests.
import { validateHeader } from '../resources/matchers';
import type { ValueMatcher } from '../resources/model/matchers';
import { decodeDeferred, tolerantly } from '../resources/route/reading';
import type { Validation } from '../resources/validation';
import { matchesHeader } from '../routing/match';
import type * as wire from '../wire/config';
import { envoy } from '../wire/generated/fault-scope';
import type { Exchange } from './filter';

const { HTTPFault } = envoy.extensions.filters.http.fault.v3;

export interface FaultScope {
  /** Empty is any. */
  readonly cluster: string;
  readonly nodes: readonly string[];
  readonly headers: readonly ValueMatcher[];
}

/** A string says why it cannot be honoured. */
export function validateScope(
  outer: { readonly deferred: readonly Uint8Array[] },
  outerCheck: Validation,
): FaultScope | string | undefined {
  const { value, problem } = tolerantly(
    outerCheck,
    check => {
      const message = decodeDeferred(HTTPFault, outer, check);
      const headers = message.headers as wire.HeaderMatcher[];
      return {
        cluster: message.upstreamCluster,
        nodes: message.downstreamNodes,
        headers: check.each('headers', headers, header => validateHeader(header, check)),
      };
    },
    'requests',
  );
  return value ?? problem;
}

export function covers({ cluster, nodes, headers }: FaultScope, exchange: Exchange): boolean {
  const { request, route } = exchange;
  if (cluster && cluster !== route?.cluster) return false;
  const node = request.header('x-envoy-downstream-service-node');
  if (nodes.length > 0 && (node === undefined || !nodes.includes(node))) return false;
  return headers.every(header => matchesHeader(header, request));
}
