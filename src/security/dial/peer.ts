import type { Socket } from 'node:net';
import type { MeshedPeer } from '../../resources/model/peer';
import type { Clock } from '../../util/clock';
import { XdsError } from '../../util/errors';
import { secureUnlessAborted } from '../handshake';
import { lateRefusal } from '../handshake-failure';
import type { Dial, Dialer } from './dialer';
import { connectToAny } from './tcp';

/** Mutual TLS to an endpoint that has an identity. */
export function peerDialer(peer: MeshedPeer, clock: Clock): Dialer {
  return {
    // The application behind a sidecar is handed the request in plaintext.
    scheme: 'http',
    get credentials() {
      const current = peer.certificate.current();
      // Once our certificate has expired, the connections that were made with it go too.
      return current instanceof XdsError ? undefined : current;
    },
    dial: request => dial(peer, request, clock),
    refusal: cause => lateRefusal(cause, { tls: { identity: true } }),
    close: () => undefined,
  };
}

async function dial(peer: MeshedPeer, { versions, signal }: Dial, clock: Clock): Promise<Socket> {
  const { certificate } = peer;
  if (!certificate.isSettled) {
    await new Promise(resolve => {
      signal.addEventListener('abort', resolve);
      void certificate.settled().then(resolve);
    });
  }
  // With nothing to shake hands with, the endpoint is not even dialled.
  const current = certificate.current();
  if (current instanceof XdsError) throw current;
  const socket = await connectToAny([peer.address], signal, clock);
  // No version is negotiated, so HTTP/2 is spoken only where nothing else may be.
  const protocol = versions.includes('http/1.1') ? 'http1' : 'http2';
  return secureUnlessAborted(socket, signal, () => peer.secure(socket, protocol));
}
