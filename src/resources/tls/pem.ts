// Checks PEM text before OpenSSL is given it. No error here quotes the text.
import { createPrivateKey, type KeyObject, X509Certificate } from 'node:crypto';
import { createSecureContext } from 'node:tls';
import { messageOf } from '../../util/errors';

/** With no byte order mark, UTF-16 passes for UTF-8, and only fails to be PEM. */
const IF_UTF16 = 'if it is in UTF-16, save it as UTF-8';

/** Some PEM, and what errors call it. */
export interface PemText {
  readonly label: string;
  readonly text: string;
}

/** A certificate chain and its key. */
export interface OwnCertificate {
  readonly label: string;
  /** The time is in milliseconds since 1970. */
  readonly expiresAt: number;
  /** This is a function, so that printing the object shows no key. */
  reveal(): { cert: Buffer; key: Buffer };
}

export function parseAs<T>({ label, text }: PemText, parse: (text: string) => T): T {
  try {
    return parse(text);
  } catch (cause) {
    throw new Error(`${label} ${messageOf(cause)}`, { cause });
  }
}

/** Node takes any bytes for a list of roots, and drops what it can't parse without a word. */
export function parseCertificates(text: string): [X509Certificate, ...X509Certificate[]] {
  let certificates: X509Certificate[];
  try {
    certificates = text
      .split(/(?=-----BEGIN )/)
      .filter(block => /^-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE/.test(block))
      .map(block => new X509Certificate(block));
  } catch {
    throw new Error('holds a certificate that is cut short or damaged');
  }
  const [first, ...others] = certificates;
  if (!first) throw new Error(`holds no PEM certificate; ${IF_UTF16}`);
  if (!text.slice(text.lastIndexOf('-----END ')).match(/^-----END [^-]+-----(?!\s*-)/)) {
    throw new Error('is cut short');
  }
  return [first, ...others];
}

function parseKey(text: string): KeyObject {
  if (/BEGIN ENCRYPTED|Proc-Type: 4,ENCRYPTED/.test(text)) {
    throw new Error('holds an encrypted key, and passphrases are not supported');
  }
  try {
    return createPrivateKey(text);
  } catch {
    throw new Error(`holds no complete PEM private key; ${IF_UTF16}`);
  }
}

export function parseRoots(roots: PemText): Buffer {
  parseAs(roots, parseCertificates);
  // The text itself is used, because it may carry trust settings that a parsed certificate has lost.
  return Buffer.from(roots.text);
}

/** Node reads only the first list of a text, so each is given to it apart. */
export function parseRevocationLists(text: string): string[] {
  const crl = text
    .split(/(?=-----BEGIN )/)
    .filter(block => block.startsWith('-----BEGIN X509 CRL'));
  if (crl.length === 0) throw new Error(`holds no PEM revocation list; ${IF_UTF16}`);
  try {
    createSecureContext({ crl, ca: Buffer.alloc(0) });
  } catch {
    throw new Error('holds a revocation list that is cut short or damaged');
  }
  return crl;
}

/** A rotation in progress may leave the two unrelated. */
export function parseKeyPair(chainText: PemText, keyText: PemText): OwnCertificate {
  const chain = parseAs(chainText, parseCertificates);
  const key = parseAs(keyText, parseKey);
  const { label } = chainText;
  if (!chain[0].checkPrivateKey(key)) throw new Error(`${keyText.label} does not match ${label}`);
  const pair = {
    cert: Buffer.from(chain.map(certificate => certificate.toString()).join('')),
    key: Buffer.from(key.export({ type: 'pkcs8', format: 'pem' })),
  };
  try {
    createSecureContext(pair);
  } catch (cause) {
    throw new Error(`${label} is refused by OpenSSL (${messageOf(cause)})`, { cause });
  }
  return { label, expiresAt: Date.parse(chain[0].validTo), reveal: () => pair };
}
