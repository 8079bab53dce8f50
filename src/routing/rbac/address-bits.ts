// Addresses as text, a family and then a character for each bit, so that a range is a prefix.
import { isIPv4, isIPv6 } from 'node:net';

const IPV4_MAPPED = `v6${'0'.repeat(80)}${'1'.repeat(16)}`;

/** Empty if it is not an IP address. */
export function addressBits(address: string): string {
  return unmapped(bitsOf(address.replace(/%.*/s, '')));
}

/** Undefined if it is not an IP address, or has fewer bits than `length`. */
export function rangeBits(address: string, length: number): string | undefined {
  const bits = address.includes('%') ? '' : bitsOf(address);
  return length + 2 > bits.length ? undefined : unmapped(bits.slice(0, length + 2));
}

/** A socket that listens on both families shows an IPv4 caller as `::ffff:a.b.c.d`. */
function unmapped(bits: string): string {
  return bits.startsWith(IPV4_MAPPED) ? `v4${bits.slice(IPV4_MAPPED.length)}` : bits;
}

function bitsOf(address: string): string {
  if (isIPv4(address)) return `v4${groupBits(address)}`;
  if (!isIPv6(address)) return '';
  const [head = '', tail = ''] = address
    .split('::')
    .map(half => half && half.split(':').map(groupBits).join(''));
  return `v6${head}${tail.padStart(128 - head.length, '0')}`;
}

function groupBits(group: string): string {
  if (!group.includes('.')) return parseInt(group, 16).toString(2).padStart(16, '0');
  return group
    .split('.')
    .map(byte => Number(byte).toString(2).padStart(8, '0'))
    .join('');
}
