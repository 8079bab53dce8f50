// Who is calling, how far to believe them, and the headers in which a connection manager says so.
// Servers and gateways share it.
import { createHash, randomUUID, X509Certificate } from 'node:crypto';
import { isIP, type Socket } from 'node:net';
import { type DetailedPeerCertificate, type PeerCertificate, TLSSocket } from 'node:tls';
import type { GatewaySettings } from '../resources/model/http-settings';
import { addressBits, rangeBits } from '../routing/address-bits';
import { addVia } from '../routing/connection-manager';
import type { EditableHeaders } from '../routing/header-edits';
import type { Peer } from '../routing/request';
import { allNamesOf, certificateOf, identityOf, subjectOf } from '../security/peer-certificate';
import { readAltNames } from '../security/peer-names';

const XFF = 'x-forwarded-for';
const XFCC = 'x-forwarded-client-cert';
const PROTO = 'x-forwarded-proto';
const PORT = 'x-forwarded-port';
/** Other headers from which backends take a caller's address. To CGI, `_` is the same as `-`. */
const CLAIMS = new Set(['forwarded', 'x-real-ip', 'x_real_ip', 'x_forwarded_for']);
/** Naming one of these in `Connection` would remove what a proxy in front of us said. */
export const FORWARDING_HEADERS = [XFF, 'x-forwarded-host', PROTO];
export const AUTHORITY = /^(\[[\da-f:.]+\]|[\w.~-]+)(:\d{1,5})?$/i;
/** These are a caller's orders to a proxy, which an application may pass on to its own. */
const ORDERS =
  /^x-envoy-(internal|retriable-.*|retry-.*|max-retries|upstream-(rq|alt)-.*|expected-rq-timeout-ms|force-trace|ip-tags|original-url|hedge-.*)$/;
const UNIX_SOCKET = { remoteAddress: '', remotePort: 0, localAddress: '', localPort: 0 };

/** What `identify` reads and sets of a request. */
export interface Identified {
  readonly headers: EditableHeaders;
  peer?: Peer | undefined;
  clientAddress?: string | undefined;
  doubtedAddress?: string | undefined;
  internal?: boolean;
  scheme?: string;
}

const described = new WeakMap<Socket, { settings: GatewaySettings; text: string }>();
const peers = new WeakMap<Socket, Peer>();
const prefixes = new WeakMap<object, readonly string[]>();

export type Ends = Pick<Peer, 'remoteAddress' | 'remotePort' | 'localAddress' | 'localPort'>;

/** A socket that listens on `::` sees IPv4 addresses in IPv6 form. */
export const unmapped = (ip: string): string => ip.replace(/^::ffff:(?=\d+\.)/, '');

/** Gives undefined if the connection has gone, and taken its addresses with it. */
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

/** As `endsOf`, but a Unix socket has ends too, which are empty. */
export function anyEndsOf(socket: Socket): Ends | undefined {
  return endsOf(socket) ?? (socket.destroyed || socket.localAddress ? undefined : UNIX_SOCKET);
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
    certificate: certificate?.raw,
    get localCertificate() {
      return (socket.getCertificate() as Partial<PeerCertificate> | null)?.raw;
    },
  };
}

/** Finds the peer of a socket that the user's own server accepted, unless it has gone. */
export function callerOf(socket: Socket): Peer | undefined {
  let peer = peers.get(socket);
  if (peer) return peer;
  const ends = anyEndsOf(socket);
  if (ends) peers.set(socket, (peer = peerOf(socket, ends)));
  return peer;
}

/**
 * Sets who the request is from, and edits the headers that say so. `isAsSent` is false for a header
 * that middleware has set.
 */
export function identify(
  request: Identified,
  peer: Peer,
  settings: GatewaySettings,
  isAsSent: (name: string) => boolean = () => true,
): void {
  const { headers } = request;
  const { useRemoteAddress = false, trustedHops = 0 } = settings;
  const chain = headers.get(XFF);
  const isNear = isInternal(peer.remoteAddress, settings);
  // Without `use_remote_address` Envoy believes any caller, though nothing says that it is a proxy.
  const isBehindProxy = trustedHops > 0 || (!useRemoteAddress && isNear);
  const claimed = isBehindProxy
    ? addressFromEnd(chain, useRemoteAddress ? trustedHops - 1 : trustedHops)
    : undefined;
  const isFirstHand = useRemoteAddress
    ? chain === undefined
    : claimed !== undefined && !chain?.includes(',') && isInternal(claimed, settings);
  request.peer = peer;
  request.clientAddress = claimed ?? peer.remoteAddress;
  request.doubtedAddress = useRemoteAddress || isBehindProxy ? undefined : addressFromEnd(chain, 0);
  request.internal = isFirstHand && isNear;

  // The header must not end with the caller's own claim, even if its socket has no address.
  const isClaimDoubted = chain !== undefined && !isBehindProxy;
  if ((useRemoteAddress || isClaimDoubted) && !settings.skipXffAppend) {
    const address = peer.remoteAddress || '127.0.0.1';
    headers.set(XFF, chain ? `${chain},${address}` : address);
  }
  if (!isBehindProxy && !isNear) headers.removeWhere(name => CLAIMS.has(name) && isAsSent(name));
  const scheme = peer.secure ? 'https' : 'http';
  const keepOrSet = (name: string, value: string): void => {
    if (!isBehindProxy || headers.get(name) === undefined) headers.set(name, value);
  };
  keepOrSet(PROTO, scheme);
  if (settings.appendsPort) keepOrSet(PORT, String(peer.localPort));
  const proto = isBehindProxy ? headers.get(PROTO)?.toLowerCase() : scheme;
  request.scheme = proto === 'http' || proto === 'https' ? proto : scheme;

  const isEdge = useRemoteAddress && !request.internal;
  if (request.internal) headers.set('x-envoy-internal', 'true');
  else headers.removeWhere(isControlHeader);
  if (isEdge && request.clientAddress)
    headers.add('x-envoy-external-address', request.clientAddress);
  if (!settings.skipsRequestId) setRequestId(headers, isEdge && !settings.keepsExternalRequestId);
}

/**
 * Does the same where `use_remote_address` is off on a served port. A sidecar passes on what proxies
 * before it have said, so the application sees that. Policies believe it only from a caller that
 * has a certificate or an internal address, or if the Listener counts trusted hops. From any other it
 * can only count against the caller.
 */
export function identifyAsSidecar(
  request: Identified,
  peer: Peer,
  settings: GatewaySettings,
): void {
  const { headers } = request;
  const { trustedHops = 0 } = settings;
  const chain = headers.get(XFF);
  const claimed = addressFromEnd(chain, trustedHops);
  const isBelieved =
    claimed !== undefined &&
    (trustedHops > 0 || peer.principals.length > 0 || isInternal(peer.remoteAddress, settings));
  request.clientAddress = isBelieved ? claimed : peer.remoteAddress;
  request.doubtedAddress = isBelieved ? undefined : claimed;
  request.internal = isBelieved && !chain?.includes(',') && isInternal(claimed, settings);
  if (request.internal) headers.set('x-envoy-internal', 'true');
  else headers.removeWhere(isOrder);
  const scheme = peer.secure ? 'https' : 'http';
  const proto = headers.get(PROTO)?.toLowerCase();
  if (proto === undefined) headers.add(PROTO, scheme);
  request.scheme = proto === 'http' || proto === 'https' ? proto : scheme;
  if (settings.appendsPort && headers.get(PORT) === undefined) {
    headers.add(PORT, String(peer.localPort));
  }
  if (!settings.skipsRequestId) setRequestId(headers, false);
}

const isOrder = (name: string): boolean => isControlHeader(name) && ORDERS.test(name);

/** Takes off the port and the host's final dot, where the Listener says to. */
export function stripAuthority(authority: string, peer: Peer, settings: GatewaySettings): string {
  const { stripPort, stripTrailingDot } = settings;
  if (!stripPort && !stripTrailingDot) return authority;
  const port = /:\d{1,5}$/.exec(authority)?.[0] ?? '';
  const host = authority.slice(0, authority.length - port.length);
  const strips = stripPort === 'any' || (stripPort && Number(port.slice(1)) === peer.localPort);
  return (stripTrailingDot && host.endsWith('.') ? host.slice(0, -1) : host) + (strips ? '' : port);
}

/** Adds `via`, `server` and the echo of a request's id to a response, whether or not it was routed. */
export function signResponse(
  headers: EditableHeaders,
  { via, serverName, serverHeader = 'overwrite' }: GatewaySettings,
  requestId: string | undefined,
  defaultName?: string,
): void {
  if (via) addVia(headers, via);
  if (requestId) headers.set('x-request-id', requestId);
  const name = serverName || defaultName;
  if (!name || serverHeader === 'pass') return;
  if (serverHeader === 'overwrite' || !headers.get('server')) headers.set('server', name);
}

const isControlHeader = (name: string): boolean => name.startsWith('x-envoy-');

function setRequestId(headers: EditableHeaders, replace: boolean): void {
  if (replace || !headers.get('x-request-id')) headers.set('x-request-id', randomUUID());
}

function addressFromEnd(chain: string | undefined, skipped: number): string | undefined {
  const address = chain
    ?.split(',')
    .at(-1 - skipped)
    ?.trim();
  return address && isIP(address) ? address : undefined;
}

function isInternal(address: string, settings: GatewaySettings): boolean {
  if (!address) return settings.internalUnixSockets ?? false;
  const { internalRanges: ranges } = settings;
  if (!ranges?.length) return false;
  let known = prefixes.get(ranges);
  if (!known) {
    known = ranges.flatMap(range => rangeBits(range.address, range.length) ?? []);
    prefixes.set(ranges, known);
  }
  const bits = addressBits(address);
  return known.some(prefix => bits.startsWith(prefix));
}

/** Writes `x-forwarded-client-cert`, which tells the application whose certificate was verified. */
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
