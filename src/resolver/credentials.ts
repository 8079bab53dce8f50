import {
  type CallCredentials,
  ChannelCredentials,
  type ChannelOptions,
  credentials,
  type experimental,
  type Metadata,
  status,
} from '@grpc/grpc-js';
import { refusedCall } from './refused-call';
import { withStreams } from './streams';

/** The option of a subchannel that has the mesh's TLS. Its value tells one TLS from another. */
export const MESH_TLS_OPTION = 'xds-mesh.tls';

/** The call credentials of a subchannel in plaintext, by which it is known. */
const IN_PLAINTEXT = credentials.createEmpty();
const inPlaintext = (): CallCredentials => IN_PLAINTEXT;
const NOT_IN_PLAINTEXT =
  'call credentials are never sent in plaintext: no TLS is configured for this endpoint, ' +
  "and the channel's credentials or their fallback are insecure";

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

/**
 * The credentials of the channel that made `subchannel`, without any call credentials. grpc-js
 * shows a balancer neither, so they are found through private members.
 */
export function credentialsOf(
  subchannel: experimental.SubchannelInterface,
): ChannelCredentials | undefined {
  type Composed = ChannelCredentials & { channelCredentials?: Composed };
  let found = (subchannel as { channel?: { credentials?: Composed } }).channel?.credentials;
  while (found?.channelCredentials) found = found.channelCredentials;
  return found;
}

/** Whether the channel makes a handshake of its own even where the mesh has made one. */
export function hasOwnTls(subchannel: experimental.SubchannelInterface): boolean {
  const own = credentialsOf(subchannel);
  return own?._isSecure() === true && !(own instanceof XdsChannelCredentials);
}

/** grpc-js's insecure credentials would send a token as it is. */
function refusePlaintext(): CallCredentials {
  return credentials.createFromMetadataGenerator((_, done) =>
    done(Object.assign(new Error(NOT_IN_PLAINTEXT), { code: status.UNAUTHENTICATED })),
  );
}

/** Lets `guardCallCredentials` know a new subchannel that insecure credentials leave bare. */
export function markPlaintext(
  subchannel: experimental.SubchannelInterface,
  options: ChannelOptions,
): void {
  // Credentials that cannot be found are taken to be insecure.
  if (MESH_TLS_OPTION in options || credentialsOf(subchannel)?._isSecure()) return;
  subchannel.getCallCredentials = inPlaintext;
}

/**
 * Fails a call that has `credentials` of its own, if it was picked for a plaintext connection.
 * grpc-js shows them to nobody: it merges their output into `metadata`, and then reads `picked`.
 */
export function guardCallCredentials(picked: experimental.PickResult, metadata: Metadata): void {
  const { subchannel } = picked;
  if (subchannel?.getCallCredentials() !== IN_PLAINTEXT) return;
  metadata.merge = added => {
    if (Object.keys(added.getMap()).length === 0) return;
    const view = withStreams(subchannel, (_, __, ___, listener) =>
      refusedCall(listener, status.UNAUTHENTICATED, NOT_IN_PLAINTEXT),
    );
    // The endpoint is not to blame.
    Object.assign(picked, { subchannel: view, onCallStarted: null, onCallEnded: null });
  };
}
