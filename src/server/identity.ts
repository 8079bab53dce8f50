import type { PeerCertificate } from 'node:tls';
import { identityOf, type PeerIdentity } from '../security/peer-certificate';

export type { PeerIdentity };

/** Takes a handler's call or an interceptor's. Undefined without a verified client certificate. */
export function getPeerIdentity(call: {
  getAuthContext(): { sslPeerCertificate?: PeerCertificate } | null;
}): PeerIdentity | undefined {
  const certificate = call.getAuthContext()?.sslPeerCertificate;
  return certificate && identityOf(certificate);
}
