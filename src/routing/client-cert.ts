// `x-forwarded-client-cert`, which tells a backend whose certificate was verified.
import { createHash, X509Certificate } from 'node:crypto';
import type { Socket } from 'node:net';
import type { DetailedPeerCertificate, PeerCertificate, TLSSocket } from 'node:tls';
import type { GatewaySettings } from '../resources/model/http-settings';
import { certificateOf, subjectOf } from './peer';
import type { Peer } from './request';
import { readAltNames } from '../security/alt-names';
import type { EditableHeaders } from './header-edits';

const XFCC = 'x-forwarded-client-cert';

const described = new WeakMap<Socket, { settings: GatewaySettings; text: string }>();

export function forwardClientCert(
  headers: EditableHeaders,
  socket: Socket,
  peer: Peer,
  settings: GatewaySettings,
): void {
  const { clientCert: mode = 'sanitize' } = settings;
  if (mode === 'alwaysForward') return;
  if (mode === 'sanitize' || peer.principals.length === 0) return headers.remove(XFCC);
  if (mode === 'forward') return;
  let known = described.get(socket);
  if (known?.settings !== settings) {
    known = { settings, text: describe(socket as TLSSocket, settings) };
    described.set(socket, known);
  }
  const earlier = mode === 'append' && headers.get(XFCC);
  headers.set(XFCC, earlier ? `${earlier},${known.text}` : known.text);
}

function describe(socket: TLSSocket, { clientCertDetails: wanted }: GatewaySettings): string {
  const leaf = certificateOf(socket);
  if (!leaf) return '';
  const { raw: der } = leaf;
  const own = (socket.getCertificate() as Partial<PeerCertificate> | null)?.raw;
  const parts = own ? names('By', own, 'URI') : [];
  parts.push(`Hash=${createHash('sha256').update(der).digest('hex')}`);
  if (wanted?.cert) parts.push(`Cert="${encodedPem(der)}"`);
  if (wanted?.chain) parts.push(`Chain="${chainOf(leaf).map(encodedPem).join('')}"`);
  // RFC 2253 has already escaped its quotes.
  if (wanted?.subject) parts.push(`Subject="${ascii(subjectOf(der))}"`);
  if (wanted?.uri) {
    const uris = names('URI', der, 'URI');
    parts.push(...(uris.length > 0 ? uris : ['URI=']));
  }
  if (wanted?.dns) parts.push(...names('DNS', der, 'DNS'));
  if (wanted?.issuer) parts.push(`Issuer="${ascii(subjectOf(der, 'issuer'))}"`);
  return parts.join(';');
}

const encodedPem = (der: Buffer): string => encodeURIComponent(new X509Certificate(der).toString());

/** The leaf and its intermediates. Node adds the root, which is its own issuer. */
function chainOf(leaf: DetailedPeerCertificate): Buffer[] {
  const chain = [leaf.raw];
  let link = leaf.issuerCertificate as DetailedPeerCertificate | undefined;
  for (; link && link.issuerCertificate !== link; link = link.issuerCertificate)
    chain.push(link.raw);
  return chain;
}

/** A name with a separator in it is quoted, so that it cannot pass for another field. */
function names(key: string, der: Buffer, kind: string): string[] {
  return readAltNames(der)
    .filter(({ type }) => type === kind)
    .map(({ value }) => `${key}=${ascii(/[,;="\\]/.test(value) ? JSON.stringify(value) : value)}`);
}

function ascii(text: string): string {
  return text.replace(/[^ -~]+/g, run =>
    Buffer.from(run).toString('hex').toUpperCase().replace(/../g, '\\$&'),
  );
}
