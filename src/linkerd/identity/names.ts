import { type AltName, readAltNames } from '../../security/peer-names';
import { listSome, quote } from '../../util/text';

export interface IdentityName {
  readonly kind: 'dns' | 'uri';
  readonly name: string;
}

export function isDnsName(text: string): boolean {
  return text.length <= 254 && /^[\w-]{1,63}(\.[\w-]{1,63})*\.?$/.test(text);
}

/** Gives each DNS name one spelling. */
export function canonicalDnsName(name: string): string {
  return name.toLowerCase().replace(/\.$/, '');
}

function identitiesOf(certificate: Buffer): AltName[] {
  return readAltNames(certificate).filter(({ type }) => type === 'DNS' || type === 'URI');
}

/** Who a certificate, in DER, says its holder is: its first DNS or URI name. */
export function identityOf(certificate: Buffer): AltName | undefined {
  return identitiesOf(certificate)[0];
}

/** Says whom a certificate is for, unless that is exactly the given name. A `*` is no wildcard. */
export function otherHolder(certificate: Buffer, { kind, name }: IdentityName): string | undefined {
  const found = identitiesOf(certificate);
  const matches = ({ type, value }: AltName): boolean =>
    kind === 'dns'
      ? type === 'DNS' && canonicalDnsName(value) === canonicalDnsName(name)
      : type === 'URI' && value === name;
  if (found.some(matches)) return undefined;
  return listSome(found, ({ value }) => quote(value)) || 'no DNS or URI name';
}
