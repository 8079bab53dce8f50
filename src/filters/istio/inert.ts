// The filters that istiod puts on every chain, and whose work is done elsewhere or not needed.
import type { Side } from '../../resources/model/listener';
import type { FilterType } from '../filter';

export function inert(type: string, sides: readonly Side[]): FilterType<undefined> {
  return { type, sides, isTelemetry: true, parse: () => undefined, create: () => undefined };
}

/** Istio has it only to count messages for its stats filter, and ours counts them itself. */
export const grpcStats = inert('envoy.extensions.filters.http.grpc_stats.v3.FilterConfig', [
  'outbound',
  'inbound',
]);

/**
 * It acts only on a connection that has agreed on the ALPN value `istio-peer-exchange`, which we
 * never offer or select.
 */
export const metadataExchange: FilterType<undefined> = {
  ...inert('envoy.tcp.metadataexchange.config.MetadataExchange', ['network']),
  parseStruct: () => undefined,
};
