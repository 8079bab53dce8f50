import { ServerCredentials } from '@grpc/grpc-js';

/** Lets the control plane secure an `XdsServer`'s port (gRFC A29). */
export class XdsServerCredentials extends ServerCredentials {
  readonly #fallback: ServerCredentials;

  /** `fallback` is used only for a filter chain that asks for no TLS. */
  constructor(fallback: ServerCredentials) {
    // With no certificate of its own, it makes a plain `Server` refuse every connection.
    super({});
    if (!(fallback instanceof ServerCredentials) || fallback instanceof XdsServerCredentials) {
      throw new TypeError('XdsServerCredentials needs other ServerCredentials to fall back on');
    }
    this.#fallback = fallback;
  }

  getFallbackCredentials(): ServerCredentials {
    return this.#fallback;
  }

  _equals(other: ServerCredentials): boolean {
    return other instanceof XdsServerCredentials && this.#fallback._equals(other.#fallback);
  }
}
