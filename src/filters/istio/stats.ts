// Istio's stats filter, on requests and on TCP connections.
import { stats } from '../../wire/generated/istio-telemetry';
import type { FilterType } from '../filter';

export const istioStats: FilterType<{ readonly usesHost: boolean }> = {
  type: 'stats.PluginConfig',
  sides: ['outbound', 'inbound', 'network'],
  isTelemetry: true,
  parse: (bytes, check) => ({
    usesHost: !check.decode(stats.PluginConfig, bytes).disableHostHeaderFallback,
  }),
  create: () => undefined,
};
