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
  material: TlsMaterial,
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
    secured.once('secureConnect', () => resolve(secured));
    // It stays, for an error that comes before HTTP has begun to listen.
    secured.on('error', reject);
    secured.once('close', () => reject(new Error('the connection closed')));
  });
}
