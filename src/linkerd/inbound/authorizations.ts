// Authorizations, from the wire. Each throws on what it can't enforce.
import { addressBits, rangeBits } from '../../routing/rbac/address-bits';
import type { io } from '../../wire/generated/linkerd-inbound';
import { dnsName } from './accept';
import { type Authorization, isUri } from './policy';

type Address = io.linkerd.proxy.net.IPAddress | null | undefined;

function textOf(address: Address): string {
  const { ipv4, ipv6 } = address ?? {};
  if (ipv4 != null) return [24, 16, 8, 0].map(shift => (ipv4 >>> shift) & 255).join('.');
  if (!ipv6) throw new Error('an address is missing');
  const hex = ((ipv6.first << 64n) | ipv6.last).toString(16).padStart(32, '0');
  return hex.replace(/.{4}(?!$)/g, '$&:');
}

export const bitsOf = (address: Address): string => addressBits(textOf(address));

function rangeOf(network: io.linkerd.proxy.net.IPNetwork | null | undefined): string {
  const [address, length] = [textOf(network?.ip), network?.prefixLen ?? 0];
  const range = rangeBits(address, length);
  if (range === undefined) throw new Error(`${address}/${length} is not a network`);
  return range;
}

export const identityOf = ({ name }: { name: string }): string => (isUri(name) ? name : dnsName(name));

function callersOf(authentication: io.linkerd.proxy.inbound.Authz['authentication']): Authorization['callers'] {
  if (authentication?.unauthenticated) return 'any';
  const { unauthenticated, identities: named } = authentication?.meshTLS ?? {};
  if (unauthenticated) return 'tls';
  if (!named) throw new Error('an authorization does not say how callers are authenticated');
  return {
    identities: new Set(named.identities.map(identityOf)),
    suffixes: named.suffixes.map(({ parts }) => (parts.length > 0 ? `.${dnsName(parts.join('.'))}` : '')),
  };
}

export function authorizationOf(authz: io.linkerd.proxy.inbound.Authz): Authorization {
  const { metadata, labels } = authz;
  const byDefault = metadata ? metadata.default : labels.kind === 'default' && labels.name;
  return {
    isAudit: byDefault === 'audit',
    networks: authz.networks.map(({ net, except }) => ({ range: rangeOf(net), except: except.map(rangeOf) })),
    callers: callersOf(authz.authentication),
  };
}
