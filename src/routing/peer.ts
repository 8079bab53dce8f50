// What is known of a connection's other end. It is read once, and serves all of its calls.
import { X509Certificate } from 'node:crypto';
import type { Socket } from 'node:net';
import { type DetailedPeerCertificate, type PeerCertificate, TLSSocket } from 'node:tls';
import type { Peer } from './request';
import { readAltNames } from '../security/alt-names';

interface PeerIdentity {
  readonly principals: readonly string[];
  readonly spiffeId: string | undefined;
}

export type Ends = Pick<Peer, 'remoteAddress' | 'remotePort' | 'localAddress' | 'localPort'>;

const identities = new WeakMap<PeerCertificate, PeerIdentity>();

/** A socket that listens on `::` sees IPv4 addresses in IPv6 form. */
const unmapped = (ip: string): string => ip.replace(/^::ffff:(?=\d+\.)/, '');

/** Undefined if the connection has already gone. */
export function endsOf(socket: Socket): Ends | undefined {
  const { remoteAddress, remotePort, localAddress, localPort } = socket;
  if (!remoteAddress || !remotePort || !localAddress || !localPort) return undefined;
  return {
    remoteAddress: unmapped(remoteAddress),
    remotePort,
    localAddress: unmapped(localAddress),
    localPort,
  };
}

/** Undefined if the peer sent none. It may not have been verified. */
export function certificateOf(socket: TLSSocket): DetailedPeerCertificate | undefined {
  const certificate = socket.getPeerCertificate(true) as DetailedPeerCertificate | null;
  // grpc-js asks again in every `getAuthContext()`, and Node would parse it each time.
  socket.getPeerCertificate = () => certificate as DetailedPeerCertificate;
  return certificate?.raw ? certificate : undefined;
}

export function peerOf(socket: Socket, ends: Ends): Peer {
  if (!(socket instanceof TLSSocket)) {
    return { ...ends, secure: false, serverName: '', principals: [] };
  }
  const certificate = socket.authorized ? certificateOf(socket) : undefined;
  let names: readonly string[] | undefined;
  const { servername } = socket as { servername?: unknown };
  return {
    ...ends,
    secure: true,
    serverName: typeof servername === 'string' ? servername : '',
    principals: certificate ? identityOf(certificate).principals : [],
    get names() {
      return (names ??= certificate ? allNamesOf(certificate.raw) : []);
    },
  };
}

export function identityOf(certificate: PeerCertificate): PeerIdentity {
  let identity = identities.get(certificate);
  if (!identity) identities.set(certificate, (identity = readIdentity(certificate.raw)));
  return identity;
}

/** Frozen, since RBAC reads the list that handlers are given. */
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

function allNamesOf(der: Buffer): string[] {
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
