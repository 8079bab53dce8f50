import { createPrivateKey, type KeyObject, X509Certificate } from 'node:crypto';
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';

const MAX_PEM_BYTES = 16 * MIB;

function readPem<T>(field: string, path: string, parse: (text: string) => T): T {
  try {
    return parse(readTextFile(path, MAX_PEM_BYTES));
  } catch (cause) {
    throw new Error(`${field} ${quote(path)} ${messageOf(cause)}`, { cause });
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

export function readRoots(path: string): Buffer {
  return readPem('ca_certificate_file', path, text => {
    parseCertificates(text);
    // The text itself, because it may carry trust settings that a parsed certificate has lost.
    return Buffer.from(text);
  });
}

/** Reads a certificate chain and its key, which a rotation in progress may leave unrelated. */
export function readIdentity(
  certificateFile: string,
  keyFile: string,
): { chain: Buffer; key: Buffer } {
  const chain = readPem('certificate_file', certificateFile, parseCertificates);
  const key = readPem('private_key_file', keyFile, parseKey);
  if (!chain[0].checkPrivateKey(key)) {
    throw new Error(
      `private_key_file ${quote(keyFile)} does not match certificate_file ${quote(certificateFile)}`,
    );
  }
  return {
    chain: Buffer.from(chain.map(certificate => certificate.toString()).join('')),
    key: Buffer.from(key.export({ type: 'pkcs8', format: 'pem' })),
  };
}
