import type { Validation } from '../../resources/validation';
import { addressBits, rangeBits } from '../../routing/address-bits';
import type { io } from '../../wire/generated/linkerd-inbound';
import { canonicalDnsName } from '../identity/names';
import { ipText } from '../ip-text';
import { type Authorization, isUri } from './policy';

type Address = io.linkerd.proxy.net.IPAddress | null | undefined;

function textOf(address: Address, check: Validation): string {
  return ipText(address) ?? check.reject('', 'has no address');
}

export const addressBitsOf = (address: Address, check: Validation): string =>
  addressBits(textOf(address, check));

function rangeOf(
  network: io.linkerd.proxy.net.IPNetwork | null | undefined,
  check: Validation,
): string {
  const [address, length] = [textOf(network?.ip, check), network?.prefixLen ?? 0];
  return rangeBits(address, length) ?? check.reject('', `is ${address}/${length}, not a network`);
}

export const identityOf = ({ name }: { name: string }): string =>
  isUri(name) ? name : canonicalDnsName(name);

function callersOf(
  authentication: io.linkerd.proxy.inbound.Authz['authentication'],
  check: Validation,
): Authorization['callers'] {
  if (authentication?.unauthenticated) return 'any';
  const { unauthenticated, identities: named } = authentication?.meshTLS ?? {};
  if (unauthenticated) return 'tls';
  if (!named) return check.reject('authentication', 'does not say whom it permits');
  return {
    identities: new Set(named.identities.map(identityOf)),
    suffixes: named.suffixes.map(({ parts }) =>
      parts.length > 0 ? `.${canonicalDnsName(parts.join('.'))}` : '',
    ),
  };
}

export function readAuthorizations(
  list: readonly io.linkerd.proxy.inbound.Authz[],
  check: Validation,
): readonly Authorization[] {
  return check.each('authorizations', list, ({ metadata, labels, networks, authentication }) => ({
    isAudit: (metadata ? metadata.default : labels.kind === 'default' && labels.name) === 'audit',
    networks: check.each('networks', networks, ({ net, except }) => ({
      range: check.within('net', () => rangeOf(net, check)),
      except: check.each('except', except, network => rangeOf(network, check)),
    })),
    callers: callersOf(authentication, check),
  }));
}
