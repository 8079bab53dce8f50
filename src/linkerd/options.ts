import type { MeterProviderLike } from '../telemetry/metrics/open-telemetry';
import type { Clock } from '../util/clock';
import type { Logger } from '../util/log';

/** Milliseconds, or text in Linkerd's format, such as `"10s"`. */
type Duration = number | string;

/** Each setting overrides the variable that it names, whose prefix is `LINKERD2_PROXY_`. */
export interface LinkerdSettings {
  /** `DESTINATION_SVC_ADDR`: `host:port`. */
  readonly destinationAddress?: string;
  /** `DESTINATION_SVC_NAME`: that controller's TLS identity. */
  readonly destinationName?: string;
  /** `DESTINATION_CONTEXT` */
  readonly destinationContext?: string | { ns: string; nodeName?: string; pod?: string };
  /** `DESTINATION_PROFILE_NETWORKS`: where the cluster's pods and Services are. */
  readonly profileNetworks?: string | readonly string[];
  /** `POLICY_SVC_ADDR` */
  readonly policyAddress?: string;
  /** `POLICY_SVC_NAME` */
  readonly policyName?: string;
  /** `POLICY_WORKLOAD` */
  readonly policyWorkload?: string | { ns: string; pod: string };
  /** `POLICY_CLUSTER_NETWORKS` */
  readonly clusterNetworks?: string | readonly string[];
  /** `IDENTITY_SVC_ADDR` */
  readonly identityAddress?: string;
  /** `IDENTITY_SVC_NAME` */
  readonly identityName?: string;
  /** `IDENTITY_LOCAL_NAME`: this workload's identity. */
  readonly localName?: string;
  /** `IDENTITY_TOKEN_FILE` */
  readonly tokenFile?: string;
  /** `IDENTITY_TRUST_ANCHORS`: PEM text. */
  readonly trustAnchors?: string;
  /** `IDENTITY_MIN_REFRESH` */
  readonly minRefresh?: Duration;
  /** `IDENTITY_MAX_REFRESH` */
  readonly maxRefresh?: Duration;
  /** `CONTROL_STREAM_INITIAL_TIMEOUT` */
  readonly streamInitialTimeout?: Duration;
  /** `CONTROL_STREAM_IDLE_TIMEOUT` */
  readonly streamIdleTimeout?: Duration;
  /** `CONTROL_STREAM_LIFETIME` */
  readonly streamLifetime?: Duration;
  /** `OUTBOUND_DETECT_TIMEOUT`: how long a connection may be silent before it is taken for TCP. */
  readonly outboundDetectTimeout?: Duration;
  /** `OUTBOUND_DISCOVERY_IDLE_TIMEOUT`: how long a destination that nobody dials stays watched. */
  readonly outboundDiscoveryIdleTimeout?: Duration;
  /** `INBOUND_LISTEN_ADDR`: `ip:port`. */
  readonly inboundListenAddress?: string;
  /** `INBOUND_DEFAULT_POLICY`: that of every served port, if there is no policy controller. */
  readonly inboundDefaultPolicy?: DefaultPolicy;
  /** `CONTROL_LISTEN_ADDR`: where tap is served. */
  readonly controlListenAddress?: string;
  /** `TAP_SVC_NAME`: the one identity that may tap. */
  readonly tapName?: string;
}

export type DefaultPolicy =
  | 'all-unauthenticated'
  | 'all-authenticated'
  | 'cluster-unauthenticated'
  | 'cluster-authenticated'
  | 'deny'
  | 'audit';

export interface LinkerdClientOptions extends LinkerdSettings {
  /** Where the variables are read from. `process.env` by default. */
  readonly env?: Readonly<Record<string, string | undefined>>;
  /** Receives warnings, which otherwise go to stderr. */
  readonly logger?: Logger;
  /** An OpenTelemetry `MeterProvider` to record metrics with. */
  readonly meterProvider?: MeterProviderLike;
  /** For tests: runs backoff, renewal and timeouts on a clock of your own. */
  readonly clock?: Clock;
  /** For tests: the source of weighted choices and jitter, uniform in [0, 1). */
  readonly random?: () => number;
}
