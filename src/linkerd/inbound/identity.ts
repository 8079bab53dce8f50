// Mesh TLS as a server speaks it, and who a caller's certificate says it is.
import type { TLSSocket } from 'node:tls';
import type { Ends } from '../../inbound/caller';
import type { Peer } from '../../routing/request';
import { servedOf } from '../../routing/served-request';
import { type AcceptSettings, TlsAcceptor } from '../../security/acceptor';
import { certificateOf } from '../../security/peer-certificate';
import type { Identity } from '../identity';
import { canonicalDnsName, identityOf } from '../identity/names';
import { isUri } from './policy';

/** Only these have names that Linkerd has verified. */
const meshPeers = new WeakSet<Peer>();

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
  meshPeers.add(peer);
  return peer;
}

/** Takes a socket or a gRPC call. */
export function identityBehind(key: object): string | undefined {
  const peer = servedOf(key)?.connection.peer;
  return peer && meshPeers.has(peer) ? peer.principals[0] : undefined;
}
