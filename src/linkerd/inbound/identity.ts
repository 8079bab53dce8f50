// Mesh TLS as a server speaks it, and who a caller's certificate says it is.
import type { TLSSocket } from 'node:tls';
import type { Ends } from '../../inbound/caller';
import type { Peer } from '../../routing/request';
import { type Marked, SERVED } from '../../routing/served-request';
import { type AcceptSettings, TlsAcceptor } from '../../security/acceptor';
import { certificateOf } from '../../security/peer-certificate';
import type { Identity } from '../identity';
import { canonicalDnsName, identityOf } from '../identity/names';
import { isUri } from './policy';

/** It is keyed by the peer of a connection, and by the certificate that a gRPC call has. */
const identities = new WeakMap<object, string | undefined>();

/** It serves whatever certificate the identity holds at the time. */
export function meshAcceptor(identity: Identity, settings: AcceptSettings): TlsAcceptor {
  return new TlsAcceptor(identity, { ...settings, trust: { names: [] } });
}

/**
 * Gives the first DNS or URI name in a caller's verified certificate. A name that could not be a
 * header's value, or could pass for the other kind, is no identity.
 */
export function callerNameOf(socket: TLSSocket): string | undefined {
  const certificate = certificateOf(socket);
  const name = certificate && identityOf(certificate.raw);
  if (!name || !/^[!-~]+$/.test(name.value)) return undefined;
  if (isUri(name.value) !== (name.type === 'URI')) return undefined;
  return name.type === 'DNS' ? canonicalDnsName(name.value) : name.value;
}

export function meshPeerOf(socket: TLSSocket, ends: Ends): Peer {
  const name = callerNameOf(socket);
  const peer = { ...ends, secure: true, serverName: '', principals: name ? [name] : [] };
  const certificate = certificateOf(socket);
  if (certificate) identities.set(certificate, name).set(peer, name);
  return peer;
}

/** Takes the socket of an HTTP request, or the certificate of a gRPC call. */
export function identityBehind(key: object): string | undefined {
  return identities.get((key as Marked)[SERVED]?.connection.peer ?? key);
}
