// Between tap's IP addresses and the bit strings that ranges are matched on.
import { addressBits } from '../../filters/rbac/address-bits';
import type { io } from '../../wire/generated/linkerd-tap';

type WireAddress = io.linkerd.proxy.net.IPAddress.$Properties;

/** Undefined if it is not an IP address. */
export function toWire(ip: string | undefined): WireAddress | undefined {
  const bits = addressBits(ip ?? '');
  if (!bits) return undefined;
  if (bits.startsWith('v4')) return { ipv4: parseInt(bits.slice(2), 2) };
  return { ipv6: { first: BigInt(`0b${bits.slice(2, 66)}`), last: BigInt(`0b${bits.slice(66)}`) } };
}

/** As `addressBits` gives them. Empty if it is unset. */
export function bitsFromWire({ ipv4, ipv6 }: WireAddress): string {
  const bits = (value: number | bigint, width: number): string =>
    value.toString(2).padStart(width, '0');
  if (ipv6) return `v6${bits(ipv6.first ?? 0n, 64)}${bits(ipv6.last ?? 0n, 64)}`;
  return typeof ipv4 === 'number' ? `v4${bits(ipv4, 32)}` : '';
}
