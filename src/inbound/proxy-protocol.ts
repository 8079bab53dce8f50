// Reads the header in which a load balancer names the real ends of a connection. The format is that
// of HAProxy's PROXY protocol, versions 1 and 2.
import { isIPv4, isIPv6, SocketAddress } from 'node:net';
import type { ProxyProtocol } from '../resources/model/listener';
import { PROXY_V2_SIGNATURE } from '../security/proxy-header';
import { type Ends, unmapped } from './caller';

export interface ProxyHeader {
  /** How many bytes it has. It is zero where an optional header is absent. */
  readonly length: number;
  /** It is unset if the sender speaks for itself, as a health check does. */
  readonly ends?: Ends;
  readonly metadata?: ReadonlyMap<string, Record<string, string | undefined>>;
}

const SIGNATURES = {
  1: Buffer.from('PROXY '),
  2: Buffer.from(PROXY_V2_SIGNATURE),
};
const MAX_V1_BYTES = 107;
const V1 = /^PROXY (?:UNKNOWN(?: .*)?|TCP([46]) (\S+) (\S+) (0|[1-9]\d*) (0|[1-9]\d*))$/;
const V2_HEADER_BYTES = 16;
const [LOCAL, PROXY] = [0x20, 0x21];
/** An address's length, by the byte that gives the family and the transport. */
const ADDRESS_BYTES = new Map([
  [0x11, 4],
  [0x12, 4],
  [0x21, 16],
  [0x22, 16],
]);

/** Gives undefined while more bytes are needed, and throws for a header that is missing or malformed. */
export function readProxyHeader(start: Buffer, settings: ProxyProtocol): ProxyHeader | undefined {
  for (const version of settings.versions) {
    const signature = SIGNATURES[version];
    const length = Math.min(start.length, signature.length);
    if (signature.compare(start, 0, length, 0, length) !== 0) continue;
    if (length < signature.length) return undefined;
    return version === 1 ? readText(start) : readBinary(start, settings.rules);
  }
  if (settings.isOptional) return { length: 0 };
  throw new Error(`it sent no PROXY header of version ${settings.versions.join(' or ')}`);
}

const malformed = (problem: string): Error => new Error(`its PROXY header ${problem}`);

function readText(start: Buffer): ProxyHeader | undefined {
  const end = start.subarray(0, MAX_V1_BYTES).indexOf('\r\n');
  if (end < 0 && start.length < MAX_V1_BYTES) return undefined;
  if (end < 0) throw malformed(`is over ${MAX_V1_BYTES} bytes`);
  const fields = V1.exec(start.toString('latin1', 0, end));
  if (!fields) throw malformed('is malformed');
  const [, family, source = '', destination = '', ...ports] = fields;
  const length = end + 2;
  if (!family) return { length };
  const isAddress = (text: string): boolean =>
    family === '4' ? isIPv4(text) : isIPv6(text) && !text.includes('%');
  if (!isAddress(source) || !isAddress(destination)) throw malformed('has a malformed address');
  const [remotePort = 0, localPort = 0] = ports.map(Number);
  if (Math.max(remotePort, localPort) > 65535) throw malformed('has a port above 65535');
  const [remoteAddress, localAddress] = [shortest(source), shortest(destination)];
  return { length, ends: { remoteAddress, remotePort, localAddress, localPort } };
}

function readBinary(start: Buffer, rules: ProxyProtocol['rules']): ProxyHeader | undefined {
  if (start.length < V2_HEADER_BYTES) return undefined;
  const command = start.readUInt8(12);
  if (command !== LOCAL && command !== PROXY) throw malformed('has an unknown version or command');
  const length = V2_HEADER_BYTES + start.readUInt16BE(14);
  if (start.length < length) return undefined;
  if (command === LOCAL) return { length };
  const size = ADDRESS_BYTES.get(start.readUInt8(13));
  if (!size) throw malformed('has addresses that are neither IPv4 nor IPv6');
  const body = start.subarray(V2_HEADER_BYTES, length);
  if (body.length < 2 * size + 4) throw malformed('is too short for its addresses');
  const ends = {
    remoteAddress: addressOf(body.subarray(0, size)),
    localAddress: addressOf(body.subarray(size, 2 * size)),
    remotePort: body.readUInt16BE(2 * size),
    localPort: body.readUInt16BE(2 * size + 2),
  };
  const values = readExtensions(body.subarray(2 * size + 4));
  const metadata = new Map<string, Record<string, string | undefined>>();
  for (const { type, namespace, key, encoding } of rules) {
    const others = metadata.get(namespace);
    const value = others && Object.hasOwn(others, key) ? others[key] : undefined;
    metadata.set(namespace, { ...others, [key]: value ?? values.get(type)?.toString(encoding) });
  }
  return { length, ends, metadata };
}

/** Each has a type, a length and a value. Of two with one type, the first stands. */
function readExtensions(bytes: Buffer): Map<number, Buffer> {
  const values = new Map<number, Buffer>();
  for (let at = 0; at < bytes.length;) {
    const end = at + 3 <= bytes.length ? at + 3 + bytes.readUInt16BE(at + 1) : Infinity;
    if (end > bytes.length) throw malformed('has an extension that runs past its end');
    const type = bytes.readUInt8(at);
    if (!values.has(type)) values.set(type, bytes.subarray(at + 3, end));
    at = end;
  }
  return values;
}

function addressOf(bytes: Buffer): string {
  if (bytes.length === 4) return bytes.join('.');
  return shortest(bytes.toString('hex').replace(/.{4}(?!$)/g, '$&:'));
}

function shortest(address: string): string {
  return isIPv4(address)
    ? address
    : unmapped(new SocketAddress({ address, family: 'ipv6' }).address);
}
