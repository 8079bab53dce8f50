import { isIPv4, isIPv6, SocketAddress } from 'node:net';
import { quote } from '../util/text';
import * as wire from '../wire/config';
import type { Validation } from './validation';

/** An endpoint's address in one spelling, so that equal addresses are equal strings. */
export function validateAddress(
  message: wire.Address | null | undefined,
  check: Validation,
): string {
  if (!message?.socketAddress) check.reject('socket_address', 'is required');
  const { address, portValue: port, protocol } = message.socketAddress;
  if (protocol !== wire.core.SocketAddress.Protocol.TCP) {
    check.reject('socket_address.protocol', 'must be TCP');
  }
  if (port === 0) check.reject('socket_address.port_value', 'is required');
  if (port > 65535) check.reject('socket_address.port_value', `is ${port}, above 65535`);
  if (isIPv4(address)) return `${address}:${port}`;
  if (!isIPv6(address)) {
    check.reject('socket_address.address', `is ${quote(address)}, not an IP address`);
  }
  const [ip, zone] = address.split('%');
  const shortest = new SocketAddress({ address: ip, family: 'ipv6' }).address;
  return `[${shortest}${zone ? `%${zone}` : ''}]:${port}`;
}

/** The reverse of `validateAddress`, in the form that `net.connect` takes. */
export function parseAddress(address: string): { host: string; port: number } {
  const colon = address.lastIndexOf(':');
  const host = address.startsWith('[') ? address.slice(1, colon - 1) : address.slice(0, colon);
  return { host, port: Number(address.slice(colon + 1)) };
}
