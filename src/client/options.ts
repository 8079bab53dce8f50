import type { ChannelOptions } from '@grpc/grpc-js';
import type { Profile } from '../resources/profile';
import type { MeterProviderLike } from '../telemetry/metrics/meter-provider';
import type { Clock } from '../util/clock';
import type { Logger } from '../util/log';

export interface XdsClientOptions {
  /** A file's path, or its content as an object. By default the environment names it. */
  readonly bootstrap?: string | object;
  /** Whose defaults apply where gRPC and Envoy differ. By default the bootstrap's kind decides. */
  readonly profile?: Profile;
  /** Receives warnings, which otherwise go to stderr. */
  readonly logger?: Logger;
  /** An OpenTelemetry `MeterProvider` to record metrics with. */
  readonly meterProvider?: MeterProviderLike;
  /** The largest discovery response to accept. 256 MiB by default. */
  readonly maxResponseBytes?: number;
  /**
   * HTTP filters to skip as if they were optional, by the message name or type URL of their config.
   */
  readonly skipFilters?: readonly string[];
  /** For the channel to the control plane, such as its keepalive. */
  readonly channelOptions?: ChannelOptions;
  /** For tests: runs TTLs, backoff and timeouts on a clock of your own. */
  readonly clock?: Clock;
  /** For tests: the source of weighted choices and jitter, uniform in [0, 1). */
  readonly random?: () => number;
}

/** @internal */
export function checkMeterProvider(provider: MeterProviderLike | undefined): void {
  if (provider !== undefined && typeof provider?.getMeter !== 'function') {
    throw new TypeError('`meterProvider` must be an OpenTelemetry MeterProvider');
  }
}
