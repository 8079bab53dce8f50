import {
  type CallCredentials,
  ChannelCredentials,
  type ChannelOptions,
  credentials,
  type experimental,
  status,
} from '@grpc/grpc-js';

/** The subchannel option that carries a cluster's TLS. The pool compares it by identity. */
export const TLS_OPTION = 'xds-mesh.tls';

export interface ConnectorSource {
  createConnector(callCredentials: CallCredentials): experimental.SecureConnector;
}

/** Channel credentials that secure each connection as its cluster asks (gRFC A29). */
export class XdsChannelCredentials extends ChannelCredentials {
  /** @param fallback For clusters that ask for no TLS. It is never used because TLS has failed. */
  constructor(private readonly fallback: ChannelCredentials) {
    super();
    if (!(fallback instanceof ChannelCredentials)) {
      throw new TypeError(
        'XdsChannelCredentials needs fallback credentials, such as credentials.createInsecure()',
      );
    }
  }

  _isSecure(): boolean {
    return true;
  }

  _equals(other: ChannelCredentials): boolean {
    return other instanceof XdsChannelCredentials && this.fallback._equals(other.fallback);
  }

  _createSecureConnector(
    target: experimental.GrpcUri,
    options: ChannelOptions,
    callCredentials?: CallCredentials,
  ): experimental.SecureConnector {
    const tls = options[TLS_OPTION] as ConnectorSource | undefined;
    if (tls) return tls.createConnector(callCredentials ?? credentials.createEmpty());
    const exposed = callCredentials && !this.fallback._isSecure();
    const sent = exposed ? refusePlaintext() : callCredentials;
    return this.fallback._createSecureConnector(target, options, sent);
  }
}

/** grpc-js's insecure credentials would send a token as it is. */
function refusePlaintext(): CallCredentials {
  const problem =
    'call credentials are never sent in plaintext: no TLS is configured for this endpoint, ' +
    'and the fallback of XdsChannelCredentials is insecure';
  return credentials.createFromMetadataGenerator((_, done) =>
    done(Object.assign(new Error(problem), { code: status.UNAUTHENTICATED })),
  );
}
