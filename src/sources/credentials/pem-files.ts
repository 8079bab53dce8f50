import { createPrivateKey, type KeyObject, X509Certificate } from 'node:crypto';
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';

const MAX_PEM_BYTES = 16 * MIB;

/** A file or inline text, and the setting that gave it. */
export type PemInput = { readonly field: string } & (
  { readonly path: string } | { readonly text: string }
);

function describe(input: PemInput): string {
  return 'path' in input ? `${input.field} ${quote(input.path)}` : `${input.field} (inline)`;
}

function readPem<T>(input: PemInput, parse: (text: string) => T): T {
  try {
    return parse('path' in input ? readTextFile(input.path, MAX_PEM_BYTES) : input.text);
  } catch (cause) {
    throw new Error(`${describe(input)} ${messageOf(cause)}`, { cause });
  }
}

/** Node takes any bytes for a list of roots, and drops what it can't parse without a word. */
function parseCertificates(text: string): [X509Certificate, ...X509Certificate[]] {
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
  if (!first) throw new Error('holds no PEM certificate');
  if (!text.slice(text.lastIndexOf('-----END ')).match(/^-----END [^-]+-----(?!\s*-)/)) {
    throw new Error('is cut short');
  }
  return [first, ...others];
}

function parseKey(text: string): KeyObject {
  if (/BEGIN ENCRYPTED|Proc-Type: 4,ENCRYPTED/.test(text)) {
    throw new Error('holds an encrypted key, and a bootstrap has no passphrase');
  }
  try {
    return createPrivateKey(text);
  } catch {
    throw new Error('holds no complete PEM private key');
  }
}

export function loadRoots(input: PemInput): Buffer {
  return readPem(input, text => {
    parseCertificates(text);
    // The text itself, because it may carry trust settings that a parsed certificate has lost.
    return Buffer.from(text);
  });
}

/** Reads a certificate chain and its key, which a rotation in progress may leave unrelated. */
export function loadIdentity(
  chainInput: PemInput,
  keyInput: PemInput,
): { chain: Buffer; key: Buffer } {
  const chain = readPem(chainInput, parseCertificates);
  const key = readPem(keyInput, parseKey);
  if (!chain[0].checkPrivateKey(key)) {
    throw new Error(`${describe(keyInput)} does not match ${describe(chainInput)}`);
  }
  return {
    chain: Buffer.from(chain.map(certificate => certificate.toString()).join('')),
    key: Buffer.from(key.export({ type: 'pkcs8', format: 'pem' })),
  };
}
