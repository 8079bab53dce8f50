import { isIP } from 'node:net';
import { io } from '../../wire/generated/linkerd-requests';
import { parseHostPort } from '../setting';

const { destination, outbound } = io.linkerd.proxy;

export function destinationRequest(path: string, contextToken: string): Uint8Array {
  return destination.GetDestination.encode({ scheme: 'k8s', path, contextToken }).finish();
}

/** A name is watched by authority, and an IP address by address. */
export function policyRequest(target: string, sourceWorkload: string): Uint8Array {
  const { host = '', port = 0 } = parseHostPort(target) ?? {};
  const spec = isIP(host) ? { addr: { ip: toWireIp(host), port } } : { authority: target };
  return outbound.TrafficSpec.encode({ sourceWorkload, ...spec }).finish();
}

/** An IPv6 address must be spelt as in a URL, with no dotted part. */
function toWireIp(ip: string): io.linkerd.proxy.net.IPAddress.$Properties {
  if (isIP(ip) === 4) return { ipv4: Buffer.from(ip.split('.').map(Number)).readUInt32BE() };
  const [head = [], tail = []] = ip.split('::').map(half => (half ? half.split(':') : []));
  const groups = [...head, ...Array<string>(8 - head.length - tail.length).fill('0'), ...tail];
  const bytes = Buffer.from(groups.map(group => group.padStart(4, '0')).join(''), 'hex');
  return { ipv6: { first: bytes.readBigUInt64BE(0), last: bytes.readBigUInt64BE(8) } };
}
