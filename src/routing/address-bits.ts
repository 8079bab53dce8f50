// Addresses and ranges as policies compare them: one mapped into IPv6 is its IPv4 self.
import { bitsOf, FAMILY_LENGTH } from '../util/ip-bits';

const IPV4_MAPPED = `v6${'0'.repeat(80)}${'1'.repeat(16)}`;

/** Empty if it is not an IP address. */
export function addressBits(address: string): string {
  return unmapped(bitsOf(address));
}

/** Undefined if it is not an IP address, or has fewer bits than `length`. */
export function rangeBits(address: string, length: number): string | undefined {
  const bits = address.includes('%') ? '' : bitsOf(address);
  return length + FAMILY_LENGTH > bits.length
    ? undefined
    : unmapped(bits.slice(0, length + FAMILY_LENGTH));
}

/** A socket that listens on both families shows an IPv4 caller as `::ffff:a.b.c.d`. */
function unmapped(bits: string): string {
  return bits.startsWith(IPV4_MAPPED) ? `v4${bits.slice(IPV4_MAPPED.length)}` : bits;
}
