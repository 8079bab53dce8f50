// Writes the header of HAProxy's PROXY protocol, which tells an endpoint where a connection is from.
import { isIPv6, type Socket } from 'node:net';
import { bitsOf, FAMILY_LENGTH } from '../util/ip-bits';

export const PROXY_V2_SIGNATURE = '\r\n\r\n\0\r\nQUIT\n';
const [LOCAL, PROXY] = [0x20, 0x21];
const [TCP_OVER_IPV4, TCP_OVER_IPV6] = [0x11, 0x21];

/** Resolves once the system has the header, so that TLS may take the socket over. */
export function sendProxyHeader(socket: Socket, version: 1 | 2): Promise<void> {
  const header = version === 1 ? asText(socket) : asBinary(socket);
  return new Promise((resolve, reject) => {
    socket.write(header, error => (error ? reject(error) : resolve()));
  });
}

function asText({ localAddress, localPort, remoteAddress, remotePort }: Socket): string {
  // A Unix socket has no addresses.
  if (!localAddress || !remoteAddress) return 'PROXY UNKNOWN\r\n';
  const family = isIPv6(localAddress) ? 'TCP6' : 'TCP4';
  return `PROXY ${family} ${localAddress} ${remoteAddress} ${localPort} ${remotePort}\r\n`;
}

function asBinary({ localAddress, localPort = 0, remoteAddress, remotePort = 0 }: Socket): Buffer {
  const signature = Buffer.from(PROXY_V2_SIGNATURE);
  if (!localAddress || !remoteAddress) return Buffer.from([...signature, LOCAL, 0, 0, 0]);
  const ports = [localPort, remotePort].flatMap(port => [port >> 8, port & 255]);
  const ends = [...bytesOf(localAddress), ...bytesOf(remoteAddress), ...ports];
  const family = isIPv6(localAddress) ? TCP_OVER_IPV6 : TCP_OVER_IPV4;
  return Buffer.from([...signature, PROXY, family, 0, ends.length, ...ends]);
}

function bytesOf(address: string): number[] {
  return (bitsOf(address).slice(FAMILY_LENGTH).match(/.{8}/g) ?? []).map(bits => parseInt(bits, 2));
}
