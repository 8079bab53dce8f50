import { isIP, type Socket } from 'node:net';
import { connect, type DetailedPeerCertificate, type TLSSocket } from 'node:tls';
import type { SanMatcher } from '../resources/model/tls';
import { messageOf } from '../util/errors';
import type { TlsMaterial } from './certificates/handle';
import { checkPeerNames } from './peer-names';

export interface ExpectedServer {
  /** Empty if no SNI is sent. */
  readonly serverName: string;
  /** These replace the usual check of the host name (gRFC A29). */
  readonly names: readonly SanMatcher[];
}

/** A client's handshake. It offers no session to resume, as Node would then skip the checks. */
export function handshake(
  socket: Socket,
  material: Pick<TlsMaterial, 'context' | 'checkPeer'>,
  { serverName, names }: ExpectedServer,
  alpn: readonly string[] = ['h2'],
): Promise<TLSSocket> {
  return new Promise((resolve, reject) => {
    const secured = connect({
      socket,
      secureContext: material.context,
      // SNI cannot be an address (RFC 6066, 3).
      servername: isIP(serverName) ? '' : serverName,
      ALPNProtocols: [...alpn],
      // Explicit, so that NODE_TLS_REJECT_UNAUTHORIZED cannot turn it off.
      rejectUnauthorized: true,
      checkServerIdentity: (_, peer) => {
        try {
          const detailed = peer as DetailedPeerCertificate;
          return material.checkPeer(detailed) ?? checkPeerNames(peer.raw, names);
        } catch (error) {
          return new Error(`the peer's certificate could not be read (${messageOf(error)})`);
        }
      },
    });
    let failure: Error | undefined;
    // Not at once, or callers would go on inside the handshake's own callback. Node frees the TLS
    // state that is in use there, and crashes, if both sockets are then destroyed.
    const settle = (error?: Error): void => {
      failure ??= error;
      setImmediate(() => (failure ? reject(failure) : resolve(secured)));
    };
    secured.once('secureConnect', () => settle());
    // It stays, for an error that comes before HTTP has begun to listen.
    secured.on('error', settle);
    secured.once('close', () => settle(new Error('the connection closed')));
  });
}

/**
 * Ends a socket that may be shaking hands. Not at once: we may be inside the handshake's callback.
 */
export function abandon(socket: Socket): void {
  setImmediate(() => socket.destroy());
}
