import { isIP, type Socket } from 'node:net';
import {
  connect,
  type ConnectionOptions,
  type DetailedPeerCertificate,
  type TLSSocket,
} from 'node:tls';
import type { CommonTls, ExpectedServer } from '../resources/model/tls';
import { messageOf } from '../util/errors';
import type { TlsMaterial } from './certificates/handle';
import { checkServerNames } from './peer-names';

type Material = Pick<TlsMaterial, 'context'> &
  Partial<Pick<TlsMaterial, 'checkPeer' | 'checksNames' | 'isPublic'>>;

/** For one connection, to `address` or else to the host that Node is given. */
export function clientOptions(
  material: Material,
  expected: ExpectedServer,
  address?: string,
): ConnectionOptions {
  return {
    secureContext: material.context,
    // SNI cannot be an address (RFC 6066, 3). Empty also stops Node from choosing a name.
    servername: isIP(expected.serverName) ? '' : expected.serverName,
    // Explicit, so that NODE_TLS_REJECT_UNAUTHORIZED cannot turn it off.
    rejectUnauthorized: true,
    checkServerIdentity: (host, peer) => {
      try {
        return (
          material.checkPeer?.(peer as DetailedPeerCertificate) ??
          checkServerNames(peer.raw, expected, material, address ?? host)
        );
      } catch (error) {
        return new Error(`the peer's certificate could not be read (${messageOf(error)})`);
      }
    },
  };
}

/** The cluster's own list, by which a sidecar tells mesh traffic, and gRPC's HTTP/2. */
export function alpnForGrpc({ alpn }: Pick<CommonTls, 'alpn'>): string[] {
  return [...new Set([...alpn.filter(name => !name.startsWith('http/')), 'h2'])];
}

/** A client's handshake. It offers no session to resume, as Node would then skip the checks. */
export function handshake(
  socket: Socket,
  material: Material,
  expected: ExpectedServer,
  alpn: readonly string[],
): Promise<TLSSocket> {
  return new Promise((resolve, reject) => {
    const secured = connect({
      ...clientOptions(material, expected, socket.remoteAddress),
      socket,
      ALPNProtocols: [...alpn],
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

/** Runs `secure` on a new socket, and ends the socket if that fails or `signal` is aborted. */
export async function secureUnlessAborted(
  socket: Socket,
  signal: AbortSignal,
  secure: (socket: Socket) => Promise<Socket>,
): Promise<Socket> {
  const stop = (): void => abandon(socket);
  signal.addEventListener('abort', stop);
  try {
    signal.throwIfAborted();
    const secured = await secure(socket);
    signal.throwIfAborted();
    return secured;
  } catch (error) {
    stop();
    signal.throwIfAborted();
    throw error;
  } finally {
    signal.removeEventListener('abort', stop);
  }
}
