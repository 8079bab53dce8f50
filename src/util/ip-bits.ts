// Addresses as text, a family and then a character for each bit, so that a range is a prefix.
import { isIPv4, isIPv6 } from 'node:net';

/** Of `v4` and `v6`. */
export const FAMILY_LENGTH = 2;

/** Empty if it is not an IP address. A zone is left out. */
export function bitsOf(zoned: string): string {
  const address = zoned.replace(/%.*/s, '');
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
