// Who is calling, and how far to believe them: `x-forwarded-*`, `x-request-id` and `x-envoy-*`.
import { randomUUID } from 'node:crypto';
import { isIP, type Socket } from 'node:net';
import type { GatewaySettings } from '../resources/model/http-settings';
import { addressBits, rangeBits } from './address-bits';
import type { EditableHeaders } from './header-edits';
import { endsOf, peerOf } from './peer';
import type { Peer } from './request';

const XFF = 'x-forwarded-for';
const PROTO = 'x-forwarded-proto';
const PORT = 'x-forwarded-port';
/** Other headers from which backends take a caller's address. To CGI, `_` is the same as `-`. */
const CLAIMS = new Set(['forwarded', 'x-real-ip', 'x_real_ip', 'x_forwarded_for']);
const UNIX_SOCKET = { remoteAddress: '', remotePort: 0, localAddress: '', localPort: 0 };

/** What `identify` reads and sets of a request. */
interface Identified {
  readonly headers: EditableHeaders;
  peer?: Peer | undefined;
  clientAddress?: string | undefined;
  internal?: boolean;
  scheme?: string;
}

const peers = new WeakMap<Socket, Peer>();
const prefixes = new WeakMap<object, readonly string[]>();

/** Undefined if the connection has gone, and taken its addresses with it. */
export function callerOf(socket: Socket): Peer | undefined {
  let peer = peers.get(socket);
  if (peer) return peer;
  const ends =
    endsOf(socket) ?? (socket.destroyed || socket.localAddress ? undefined : UNIX_SOCKET);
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

/** Takes off the port and the host's final dot, where the Listener says to. */
export function stripAuthority(authority: string, peer: Peer, settings: GatewaySettings): string {
  const { stripPort, stripTrailingDot } = settings;
  if (!stripPort && !stripTrailingDot) return authority;
  const port = /:\d{1,5}$/.exec(authority)?.[0] ?? '';
  const host = authority.slice(0, authority.length - port.length);
  const strips = stripPort === 'any' || (stripPort && Number(port.slice(1)) === peer.localPort);
  return (stripTrailingDot && host.endsWith('.') ? host.slice(0, -1) : host) + (strips ? '' : port);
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
