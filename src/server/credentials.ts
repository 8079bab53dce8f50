import { ServerCredentials } from '@grpc/grpc-js';

/** Lets the control plane secure an `XdsServer`'s port (gRFC A29). */
export class XdsServerCredentials extends ServerCredentials {
  readonly #fallback: ServerCredentials;

  /** `fallback` is used only for a filter chain that asks for no TLS. */
  constructor(fallback: ServerCredentials) {
    super({});
    if (!(fallback instanceof ServerCredentials) || fallback instanceof XdsServerCredentials) {
      throw new TypeError('XdsServerCredentials needs other ServerCredentials to fall back on');
    }
    this.#fallback = fallback;
  }

  getFallbackCredentials(): ServerCredentials {
    return this.#fallback;
  }

  /** Only a plain `Server` asks for these, and its bind fails with what is thrown. */
  override _getConstructorOptions(): never {
    throw new Error(
      'XdsServerCredentials work only with an XdsServer: a plain grpc.Server has no Listener to ' +
        'take its TLS and access rules from',
    );
  }

  _equals(other: ServerCredentials): boolean {
    return other instanceof XdsServerCredentials && this.#fallback._equals(other.#fallback);
  }
}
