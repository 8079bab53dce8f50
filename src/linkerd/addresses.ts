// Targets, `host:port` and IP addresses, as Linkerd's APIs spell them.
import { isIP } from 'node:net';
import { formatAddress, splitHostPort } from '../resources/address';
import type { TargetName } from '../resources/target-name';
import { addressBits, rangeBits } from '../routing/address-bits';
import { XdsError } from '../util/errors';
import { bitsOf, FAMILY_LENGTH } from '../util/ip-bits';
import { quote } from '../util/text';

export const NAME_FORM = '<service>.<namespace>.svc.<cluster domain>:<port>';
const MAX_HOST_LENGTH = 253;

export function withoutScheme(target: string): string {
  return target.replace(/^linkerd:\/\/\//, '');
}

/** The controllers take `host:port` in lower case, with no trailing dot. The default port is 80. */
export function canonicalName({ authority, name }: TargetName): string {
  const text = withoutScheme(name).toLowerCase();
  const address = splitHostPort(text, 80);
  if (authority || !address?.port || address.host.length > MAX_HOST_LENGTH) {
    const problem = `${quote(authority || name)} is not a target. Write linkerd:///${NAME_FORM}, with three slashes`;
    throw new XdsError('TARGET_INVALID', problem);
  }
  const { host, port } = address;
  const url = `http://[${host}]`;
  if (host.includes(':') && URL.canParse(url)) return `${new URL(url).hostname}:${port}`;
  return formatAddress(host.replace(/\.$/, ''), port);
}

/**
 * A target has a Listener for requests, and one for its other connections by each TLS server name,
 * which is empty for plain TCP. This follows the target's name in that of the Listener.
 */
export function listenerSuffix(serverName: string | undefined): string {
  if (serverName === undefined) return '';
  return serverName ? ` (TLS for ${serverName})` : ' (TCP)';
}

export function parseListenerName(text: string): { name: string; serverName: string | undefined } {
  const [, name, serverName = ''] = /^(\S+) \((?:TCP|TLS for (.*))\)$/s.exec(text) ?? [];
  return name ? { name, serverName } : { name: text, serverName: undefined };
}

/** `io.linkerd.proxy.net.IPAddress`, from whichever API. */
interface WireAddress {
  readonly ipv4?: number | null;
  readonly ipv6?: { readonly first: bigint; readonly last: bigint } | null;
}

/** Returns undefined if it holds no address. An IPv6 address is written in full. */
export function ipText(address: WireAddress | null | undefined): string | undefined {
  const { ipv4, ipv6 } = address ?? {};
  if (ipv4 != null) return [24, 16, 8, 0].map(shift => (ipv4 >>> shift) & 255).join('.');
  if (!ipv6) return undefined;
  const hex = ((ipv6.first << 64n) | ipv6.last).toString(16).padStart(32, '0');
  return hex.replace(/.{4}(?!$)/g, '$&:');
}

export function toWireIp(ip: string): WireAddress {
  const bits = BigInt(`0b${bitsOf(ip).slice(FAMILY_LENGTH)}`);
  if (isIP(ip) === 4) return { ipv4: Number(bits) };
  return { ipv6: { first: bits >> 64n, last: BigInt.asUintN(64, bits) } };
}

/** The leading bits of a network that is written `ip/prefix`. */
export function rangeOf(network: string): string | undefined {
  const [address = '', length] = network.split('/');
  return rangeBits(address, Number(length));
}

/** Makes a test of whether an IP address is in any of the networks. */
export function within(networks: readonly string[]): (ip: string) => boolean {
  const ranges = networks.flatMap(network => rangeOf(network) ?? []);
  return ip => {
    const bits = addressBits(ip);
    return ranges.some(range => bits.startsWith(range));
  };
}
