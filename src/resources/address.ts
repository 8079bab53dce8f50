import { isIPv4, isIPv6, SocketAddress } from 'node:net';
import { quote } from '../util/text';
import * as wire from '../wire/config';
import type { Validation } from './validation';

const UNIX = 'unix:';
const HOST_NAME = /^[\w.-]{1,254}$/;

/** Gives an endpoint's address in one spelling, so that equal addresses are equal strings. */
export function validateAddress(
  message: wire.Address | null | undefined,
  hostNames: boolean,
  check: Validation,
): string {
  if (message?.pipe) {
    // Node cuts a path short at 107 bytes or at a NUL, and would dial some other socket.
    if (Buffer.byteLength(message.pipe.path) > 107) check.reject('pipe.path', 'is over 107 bytes');
    if (message.pipe.path.includes('\0')) check.reject('pipe.path', 'contains a NUL');
    return UNIX + (message.pipe.path || check.reject('pipe.path', 'is required'));
  }
  if (!message?.socketAddress) check.reject('socket_address', 'is required');
  const { address, portValue: port, protocol } = message.socketAddress;
  if (protocol !== wire.core.SocketAddress.Protocol.TCP) {
    check.refuse('socket_address.protocol', 'must be TCP');
  }
  if (port === 0) check.reject('socket_address.port_value', 'is required');
  if (port > 65535) check.reject('socket_address.port_value', `is ${port}, above 65535`);
  if (isIPv4(address) || isIPv6(address)) return formatAddress(address, port);
  // With a trailing dot it is the same name, and is not taken for a socket's path.
  if (hostNames && HOST_NAME.test(address)) return `${address.replace(/^unix$/, '$&.')}:${port}`;
  const wanted = hostNames ? 'a host name' : 'an IP address';
  check.reject('socket_address.address', `is ${quote(address)}, not ${wanted}`);
}

export function formatAddress(ip: string, port: number): string {
  if (!ip.includes(':')) return `${ip}:${port}`;
  const [address, zone] = ip.split('%');
  const shortest = new SocketAddress({ address, family: 'ipv6' }).address;
  return `[${shortest}${zone ? `%${zone}` : ''}]:${port}`;
}

export interface HostPort {
  /** An IPv6 address has no brackets. */
  readonly host: string;
  readonly port: number;
}

/** Reads `host:port` as it is written. The port may be 0, and is required if it has no default. */
export function splitHostPort(text: string, defaultPort?: number): HostPort | undefined {
  const [, v6, name, digits] = /^(?:\[([^\]]+)\]|([\w.-]+))(?::(\d{1,5}))?$/.exec(text) ?? [];
  const host = v6 !== undefined && isIPv6(v6) ? v6 : name;
  const port = digits === undefined ? defaultPort : Number(digits);
  return host && port !== undefined && port <= 65535 ? { host, port } : undefined;
}

/** Reads a target that is a host, with a port or else at 80. The host is given in one spelling. */
export function parseHostPort(text: string): HostPort | undefined {
  const { host = '', port } = splitHostPort(text, 80) ?? {};
  return port && host.length <= 254 ? { host: canonicalHost(host), port } : undefined;
}

/** A name loses its capitals and its final dot, and an IPv4 address the IPv6 one that it is inside. */
export function canonicalHost(host: string): string {
  if (!host.includes(':') || !isIPv6(host)) return host.toLowerCase().replace(/(?<=[^.])\.$/, '');
  return formatAddress(host, 0).replace(/^\[(?:::ffff:(?=\d+\.))?|\]:0$/g, '');
}

/** Whether no other machine can reach an address, or call from it. */
export function isLoopbackIp(ip: string): boolean {
  return isIPv4(ip) ? ip.startsWith('127.') : ip === '::1';
}

/**
 * Whether dialling a host, as `canonicalHost` gives it, leads to this machine. An unspecified address
 * does, although a server that is bound to one is open to all.
 */
export function isLoopback(host: string): boolean {
  return isLoopbackIp(host) || /^(?:0\.0\.0\.0|::|(?:.*\.)?localhost)$/.test(host);
}

/** The reverse of `validateAddress`, in the form that `net.connect` takes. */
export function parseAddress(address: string): { host: string; port: number } | { path: string } {
  // Envoy writes a socket in Linux's abstract namespace with a leading @.
  if (address.startsWith(UNIX)) return { path: address.slice(UNIX.length).replace(/^@/, '\0') };
  const colon = address.lastIndexOf(':');
  const host = address.startsWith('[') ? address.slice(1, colon - 1) : address.slice(0, colon);
  return { host, port: Number(address.slice(colon + 1)) };
}
