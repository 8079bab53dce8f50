import type { Socket } from 'node:net';
import type { Labels } from './clusters';
import type { HeaderAddition } from './http';
import type { StringMatcher } from './matchers';

/** What may hold a token. Neither JSON nor `util.inspect` shows it. */
export interface Concealed<T> {
  readonly value: T;
}

export interface ClusterChecks {
  /** An endpoint must pass them all. */
  readonly checks: readonly HealthCheck[];
  /** Whether a check that passes brings back an endpoint that outlier detection has ejected. */
  readonly endsEjections: boolean;
}

export interface HealthCheck {
  /** Two keys are equal exactly when the settings are. */
  readonly key: Concealed<string>;
  readonly probe: HttpProbe | GrpcProbe | TcpProbe;
  readonly timeoutMs: number;
  readonly intervals: CheckIntervals;
  readonly unhealthyThreshold: number;
  readonly healthyThreshold: number;
  readonly reuseConnection: boolean;
  /** These replace the cluster's own protocols, if its TLS applies. */
  readonly alpn: readonly string[] | undefined;
  /** These replace the endpoint's own labels in choosing among `transport_socket_matches`. */
  readonly socketLabels: Labels | undefined;
}

export interface CheckIntervals {
  readonly healthyMs: number;
  readonly unhealthyMs: number;
  /** The wait after a pass that is not yet enough to make the endpoint healthy. */
  readonly healthyEdgeMs: number;
  /** The wait after a failure that is not yet enough to make it unhealthy. */
  readonly unhealthyEdgeMs: number;
  readonly noTrafficMs: number;
  readonly noTrafficHealthyMs: number;
  readonly initialJitterMs: number;
  readonly jitterMs: number;
  /** More jitter, as a share of the interval. */
  readonly jitterShare: number;
}

/** From `start`, up to but not including `end`. */
export interface StatusRange {
  readonly start: number;
  readonly end: number;
}

export interface HttpProbe {
  readonly kind: 'http';
  readonly version: 'http1' | 'http2';
  /** Whether a version that the TLS handshake agrees on takes the place of `version`. */
  readonly usesAlpn: boolean;
  readonly method: string;
  readonly host: string | undefined;
  /** Its query may hold a token. */
  readonly path: Concealed<string>;
  readonly addHeaders: readonly HeaderAddition[];
  readonly removeHeaders: readonly string[];
  readonly send: Concealed<Uint8Array> | undefined;
  /** Each must be found, in order, in the first `searchedBytes` of the body. */
  readonly receive: Concealed<readonly Uint8Array[]>;
  readonly searchedBytes: number;
  readonly expected: readonly StatusRange[];
  readonly retriable: readonly StatusRange[];
  /** This must match the header `x-envoy-upstream-healthchecked-cluster`. */
  readonly serviceName: StringMatcher | undefined;
}

export interface GrpcProbe {
  readonly kind: 'grpc';
  readonly host: string | undefined;
  readonly serviceName: string;
  readonly addHeaders: readonly HeaderAddition[];
}

export interface TcpProbe {
  readonly kind: 'tcp';
  readonly send: Concealed<Uint8Array> | undefined;
  readonly receive: Concealed<readonly Uint8Array[]>;
}

/** An endpoint's `health_check_config`. */
export interface EndpointChecks {
  /** Why its settings cannot be followed, which fails its every check. */
  readonly problem?: string;
  readonly disabled: boolean;
  readonly address: string | undefined;
  readonly port: number | undefined;
  readonly hostname: string | undefined;
}

/** The TLS that a gRPC channel's own credentials give its calls, and so must give its probes. */
export interface OwnTls {
  /** Two keys are equal exactly when the handshakes would be. */
  readonly key: string;
  secure(socket: Socket): Promise<Socket>;
}
