import type { ServerFeatures } from '../resources/server-features';

/** How the connection to a management server is secured. */
export type ChannelCredentialsConfig =
  | { readonly type: 'insecure' }
  /** TLS with the system's roots, and a token from Google's Application Default Credentials. */
  | { readonly type: 'google_default' }
  | {
      readonly type: 'tls';
      /** Unset means the system's roots. */
      readonly caFile?: string;
      readonly identity?: { readonly certificateFile: string; readonly keyFile: string };
      readonly refreshIntervalMs: number;
    };

/** One management server. It is plain data, so equal configs have equal JSON. */
export interface ServerConfig {
  /** A target that grpc-js can dial. */
  readonly uri: string;
  readonly apiType: 'GRPC' | 'DELTA_GRPC';
  readonly credentials: ChannelCredentialsConfig;
  /** Unset if there are none. Never set with `insecure` credentials. */
  readonly callCredentials?: readonly { readonly type: 'jwt_token_file'; readonly path: string }[];
  readonly features: ServerFeatures;
}

/** Who we say we are. */
export interface NodeIdentity {
  readonly id: string;
  readonly cluster: string;
  readonly locality?: { readonly region: string; readonly zone: string; readonly subZone: string };
  /** JSON values only. */
  readonly metadata?: Readonly<Record<string, unknown>>;
}
