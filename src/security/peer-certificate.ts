// Reads who a peer is from its certificate, once for all of a connection's requests.
import { X509Certificate } from 'node:crypto';
import type { DetailedPeerCertificate, PeerCertificate, TLSSocket } from 'node:tls';
import { readAltNames } from './peer-names';

/** Who a caller's verified certificate says it is. */
export interface PeerIdentity {
  /** What RBAC matches: the URI SANs, or else the DNS SANs, or else the subject. */
  readonly principals: readonly string[];
  /** Set if the certificate has exactly one URI SAN, and that is a SPIFFE ID. */
  readonly spiffeId: string | undefined;
}

const identities = new WeakMap<PeerCertificate, PeerIdentity>();

/** Gives the certificate that the peer sent, if any. It may not have been verified. */
export function certificateOf(socket: TLSSocket): DetailedPeerCertificate | undefined {
  const certificate = socket.getPeerCertificate(true) as DetailedPeerCertificate | null;
  // grpc-js asks again in every `getAuthContext()`, and Node would parse it each time.
  socket.getPeerCertificate = () => certificate as DetailedPeerCertificate;
  return certificate?.raw ? certificate : undefined;
}

/** The first URI SAN of each end's certificate, as Istio's metrics name them. Each may be empty. */
export interface Principals {
  readonly local: string;
  readonly peer: string;
}

export function principalOf(der: Buffer | undefined): string {
  return (der && urisAndHostsOf(der)[0]?.[0]) ?? '';
}

/** The socket must not have been destroyed. */
export function principalsOf(socket: TLSSocket): Principals {
  const own = socket.getCertificate() as Partial<PeerCertificate> | null;
  return { local: principalOf(own?.raw), peer: principalOf(certificateOf(socket)?.raw) };
}

export function identityOf(certificate: PeerCertificate): PeerIdentity {
  let identity = identities.get(certificate);
  if (!identity) identities.set(certificate, (identity = readIdentity(certificate.raw)));
  return identity;
}

/** The result is frozen, since RBAC reads the list that handlers are given. */
function readIdentity(der: Buffer): PeerIdentity {
  const [uris = [], hosts = []] = urisAndHostsOf(der);
  const principals = uris.length > 0 ? uris : hosts.length > 0 ? hosts : [subjectOf(der)];
  return Object.freeze({
    principals: Object.freeze(principals),
    spiffeId: uris.length === 1 && uris[0]?.startsWith('spiffe://') ? uris[0] : undefined,
  });
}

function urisAndHostsOf(der: Buffer): string[][] {
  const names = readAltNames(der);
  return ['URI', 'DNS'].map(wanted =>
    names.filter(({ type }) => type === wanted).map(({ value }) => value),
  );
}

export function allNamesOf(der: Buffer): string[] {
  const names = urisAndHostsOf(der).flat();
  const subject = subjectOf(der);
  // Envoy writes what is not ASCII in a subject as escaped bytes.
  const escaped = subject.replace(/[^ -~]+/g, text => encodeURI(text).replaceAll('%', '\\'));
  return subject || names.length === 0 ? [...names, subject, escaped] : names;
}

/** Node escapes each part as RFC 2253 does, but gives one to a line, in the opposite order. */
export function subjectOf(der: Buffer, field: 'subject' | 'issuer' = 'subject'): string {
  const subject = new X509Certificate(der)[field] as string | undefined;
  return (subject ?? '').split('\n').reverse().join(',').replaceAll(' + ', '+');
}
