import type { ChannelCredentials } from '@grpc/grpc-js';
import type { OwnTls } from '../resources/model/health-checks';
import type { GrpcChannel } from './connection';
import { credentialsOf, XdsChannelCredentials } from './credentials';

/** Channels with the same credentials share their health checks. */
const serials = new WeakMap<ChannelCredentials, number>();
let lastSerial = 0;

/** The TLS that a channel's calls get where the cluster asks for none. Unset for plaintext. */
export function ownTlsOf({ helper, options, target }: GrpcChannel): OwnTls | undefined {
  // Only a subchannel leads to the credentials. This one never connects, and is soon dropped.
  const given = credentialsOf(helper.createSubchannel({ path: '' }, { 'grpc.enable_channelz': 0 }));
  const own = given instanceof XdsChannelCredentials ? given.fallback : given;
  if (!own?._isSecure()) return undefined;
  if (!serials.has(own)) serials.set(own, ++lastSerial);
  return {
    key: JSON.stringify([serials.get(own), options['grpc.ssl_target_name_override'] ?? target]),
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
