/** @internal Envoy's default. */
export const INITIAL_FETCH_TIMEOUT_MS = 15_000;

/** Where a resource comes from. Where there is none, it comes from the client's ADS server. */
export class ConfigSource {
  /** Private, so that the tokens and keys in it are never printed. */
  readonly #transport: Transport;
  readonly #features: ServerFeatures | undefined;
  #key: string | undefined;

  /** @internal */
  constructor(
    transport: Transport,
    /** For people. It holds no secret. */
    readonly description: string,
    /** How long to wait for its first answer under the profile `envoy`. Zero is for ever. */
    readonly initialFetchTimeoutMs: number,
    features?: ServerFeatures,
  ) {
    this.#transport = transport;
    this.#features = features;
  }

  /** @internal */
  get transport(): Transport {
    return this.#transport;
  }

  /**
   * @internal Of the server that named it: it is believed as far as that one is, and no further.
   */
  get features(): ServerFeatures | undefined {
    return this.#features;
  }

  /** @internal Equal for sources that are the same. It may hold secrets. */
  get key(): string {
    return (this.#key ??= JSON.stringify([this.#transport, this.#features]));
  }
}

/** @internal Plain JSON. */
export type Transport =
  | { readonly kind: 'ads' }
  | {
      readonly kind: 'file';
      readonly path: string;
      readonly watchedDirectory: string | undefined;
      readonly pollMs?: number;
    }
  | ApiTransport;

/** @internal Each resource type's own service. */
export interface ApiTransport {
  readonly kind: 'GRPC' | 'DELTA_GRPC' | 'REST';
  /** At least one. After a failure, the next is tried. */
  readonly servers: readonly ServerRef[];
  /** Set for the service that a filter calls, whose cluster need not be a static one. */
  readonly forFilter?: true;
  readonly nodeOnFirstMessageOnly?: boolean;
  /** For REST. */
  readonly refreshMs: number;
  readonly requestTimeoutMs: number;
}

/** @internal A management server, as a resource or an Envoy bootstrap names it. */
export type ServerRef = {
  readonly metadata: readonly (readonly [string, string])[];
  /** By grpc-js's names. */
  readonly channelOptions?: Readonly<Record<string, number>>;
} & (
  | { readonly cluster: string; readonly authority: string }
  | {
      readonly targetUri: string;
      readonly tls: GoogleTls | undefined;
      readonly headerFiles: readonly HeaderFile[];
    }
);

/** @internal A header whose value is in a file. */
export interface HeaderFile {
  readonly header: string;
  readonly prefix: string;
  readonly path: string;
  /** Set if the file holds Secrets, of which this one has the value. */
  readonly secret?: string;
  /** Whether `initial_metadata` of the same name is sent in its place. */
  readonly yields?: boolean;
}

/** @internal Each part is a file's path or PEM text. With no roots, the system's are used. */
export type GoogleTls = Readonly<
  Partial<Record<'roots' | 'key' | 'chain', { readonly file: string } | { readonly pem: string }>>
>;

/** How far a management server is believed, from its `server_features` in the bootstrap. */
export interface ServerFeatures {
  /** `ignore_resource_deletion`: a deleted resource keeps serving (gRFC A53). */
  readonly ignoreResourceDeletion: boolean;
  /** `fail_on_data_errors`: an invalid or refused resource stops serving (gRFC A88). */
  readonly failOnDataErrors: boolean;
  /** `resource_timer_is_transient_error`: silence means slow, not missing (gRFC A88). */
  readonly resourceTimerIsTransient: boolean;
  /** `trusted_xds_server` (gRFC A81). */
  readonly trusted: boolean;
}
