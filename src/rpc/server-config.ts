import type { status } from '@grpc/grpc-js';
import type { DnsDiscovery } from '../resources/model/clusters';
import type { ServerFeatures } from '../resources/model/config-source';
import type { TcpKeepalive } from '../resources/model/connections';
import type { UpstreamTls } from '../resources/model/tls';
import type { Rules } from '../resources/profile';
import type { Secret } from '../util/secret';
import { VERSION } from '../util/version';
import { type Node, toStruct } from '../wire/requests';

const FEATURES = [
  'xds.config.supports-resource-ttl',
  // Envoy's list of client features and its protocol page spell this one differently.
  'xds.config.resource-in-sotw',
  'xds.config.supports-resource-in-sotw',
  'xds.endpoint.supports_lb_endpoint_collection',
];
const NO_OVERPROVISIONING = 'envoy.lb.does_not_support_overprovisioning';

/** How the connection to a management server is secured. */
export type ChannelCredentialsConfig =
  | { readonly type: 'insecure' }
  /** TLS with the system's roots, and a token from Google's Application Default Credentials. */
  | { readonly type: 'google_default' }
  | {
      readonly type: 'tls';
      /** Without it, the system's roots are trusted. */
      readonly caFile?: string;
      readonly identity?: { readonly certificateFile: string; readonly keyFile: string };
      readonly refreshIntervalMs: number;
    }
  | {
      readonly type: 'tls_context';
      readonly tls: UpstreamTls;
      /** gRPC checks the certificate against the target's host. Envoy checks `tls.trust.names`. */
      readonly verifiesTarget: boolean;
    };

/** The endpoints of a management server that is a static cluster. */
export interface ServerCluster {
  /** There is at least one. They are in order of preference, and spelt as an endpoint's are. */
  readonly addresses: readonly string[];
  readonly family: DnsDiscovery['family'];
  readonly authority: string;
  readonly tcpKeepalive?: TcpKeepalive;
}

/** One management server. Equal configs have equal JSON. */
export interface ServerConfig {
  /** A target that grpc-js can dial. With `cluster`, it is only for people. */
  readonly uri: string;
  readonly cluster?: ServerCluster;
  /** The headers for every stream, if there are any, with names in lower case. */
  readonly metadata?: readonly (readonly [name: string, value: Pick<Secret, 'reveal'>])[];
  /** Options of grpc-js. The client's own `channelOptions` override them, except a lower limit. */
  readonly channelOptions?: Readonly<Record<string, number>>;
  readonly apiType: 'GRPC' | 'DELTA_GRPC';
  /** Unless it is set, every discovery request carries the node, as some servers need. */
  readonly nodeOnFirstMessageOnly?: boolean;
  readonly credentials: ChannelCredentialsConfig;
  /** It is never empty, and never set with `insecure` credentials. */
  readonly callCredentials?: readonly { readonly type: 'jwt_token_file'; readonly path: string }[];
  readonly features: ServerFeatures;
  /** What to do about a stream that has failed, where a bootstrap's fields are not the answer. */
  readonly advise?: (end: {
    readonly connected: boolean;
    readonly code: status;
  }) => string | undefined;
}

/** Who we say we are. */
export interface NodeIdentity {
  readonly id: string;
  readonly cluster: string;
  readonly locality?: { readonly region: string; readonly zone: string; readonly subZone: string };
  /** It holds only JSON values. */
  readonly metadata?: Readonly<Record<string, unknown>>;
}

/** The `node` that opens every stream. */
export function toWireNode(identity: NodeIdentity, rules: Rules): Node {
  return {
    ...identity,
    metadata: identity.metadata && toStruct(identity.metadata),
    userAgentName: 'xds-mesh',
    userAgentVersion: VERSION,
    clientFeatures: rules.spillsByHealth ? FEATURES : [NO_OVERPROVISIONING, ...FEATURES],
  };
}
