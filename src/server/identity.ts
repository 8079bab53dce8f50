import type { PeerCertificate } from 'node:tls';
import { identityOf } from '../routing/peer';

/** Who a caller's verified certificate says it is. */
export interface PeerIdentity {
  /** What RBAC matches: the URI SANs, or else the DNS SANs, or else the subject. */
  readonly principals: readonly string[];
  /** Set if the certificate has exactly one URI SAN, and that is a SPIFFE ID. */
  readonly spiffeId: string | undefined;
}

/** Takes a handler's call or an interceptor's. Undefined without a verified client certificate. */
export function getPeerIdentity(call: {
  getAuthContext(): { sslPeerCertificate?: PeerCertificate } | null;
}): PeerIdentity | undefined {
  const certificate = call.getAuthContext()?.sslPeerCertificate;
  return certificate && identityOf(certificate);
}
