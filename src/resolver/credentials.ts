import {
  type CallCredentials,
  ChannelCredentials,
  type ChannelOptions,
  credentials,
  type experimental,
  status,
} from '@grpc/grpc-js';
import type { OwnTls } from '../resources/model/health-checks';
import { serialOf } from '../rpc/connector';
import { credentialsOf, IN_PLAINTEXT, NOT_IN_PLAINTEXT } from '../rpc/grpc-internals';
import type { GrpcChannel } from './connection';

/** The option of a subchannel that has the mesh's TLS. Its value tells one TLS from another. */
export const MESH_TLS_OPTION = 'xds-mesh.tls';

/** Channel credentials that stand aside wherever the mesh secures the connection (gRFC A29). */
export class XdsChannelCredentials extends ChannelCredentials {
  /** @internal */
  readonly fallback: ChannelCredentials;

  /** @param fallback For clusters that ask for no TLS. It is never used because TLS has failed. */
  constructor(fallback: ChannelCredentials) {
    super();
    if (!(fallback instanceof ChannelCredentials)) {
      throw new TypeError(
        'XdsChannelCredentials needs fallback credentials, such as credentials.createInsecure()',
      );
    }
    this.fallback = fallback;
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
    if (MESH_TLS_OPTION in options) {
      return credentials.createInsecure()._createSecureConnector(target, options, callCredentials);
    }
    if (this.fallback._isSecure()) {
      return this.fallback._createSecureConnector(target, options, callCredentials);
    }
    const sent = callCredentials ? refusePlaintext() : IN_PLAINTEXT;
    return this.fallback._createSecureConnector(target, options, sent);
  }
}

/** Whether the channel makes a handshake of its own even where the mesh has made one. */
export function hasOwnTls(subchannel: experimental.SubchannelInterface): boolean {
  const own = credentialsOf(subchannel);
  return !(own instanceof Error) && own._isSecure() && !(own instanceof XdsChannelCredentials);
}

/** grpc-js's insecure credentials would send a token as it is. */
function refusePlaintext(): CallCredentials {
  return credentials.createFromMetadataGenerator((_, done) =>
    done(Object.assign(new Error(NOT_IN_PLAINTEXT), { code: status.UNAUTHENTICATED })),
  );
}

/** The TLS, if any, that a channel's calls get where the cluster asks for none. */
export function ownTlsOf({ helper, options, target }: GrpcChannel): OwnTls | undefined {
  // Only a subchannel leads to the credentials. This one never connects, and is soon dropped.
  const given = credentialsOf(helper.createSubchannel({ path: '' }, { 'grpc.enable_channelz': 0 }));
  if (given instanceof Error) return { key: given.message, secure: () => Promise.reject(given) };
  const own = given instanceof XdsChannelCredentials ? given.fallback : given;
  if (!own._isSecure()) return undefined;
  return {
    // Channels with the same credentials share their health checks.
    key: JSON.stringify([serialOf(own), options['grpc.ssl_target_name_override'] ?? target]),
    async secure(socket) {
      const connector = own._createSecureConnector(target, options);
      try {
        await connector.waitForReady();
        return (await connector.connect(socket)).socket;
      } finally {
        connector.destroy();
      }
    },
  };
}
