// This is loaded only when a certificate is first asked for, because @peculiar/x509 is large.
import { Pkcs10CertificateRequestGenerator, SubjectAlternativeNameExtension } from '@peculiar/x509';
import { KeyObject, webcrypto } from 'node:crypto';
import { Secret } from '../../util/secret';

export interface SigningRequest {
  /** The key is in PEM. */
  readonly key: Secret;
  /** The request is in DER. */
  readonly csr: Buffer;
}

const ALGORITHM = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
/** The longest common name that RFC 5280 allows. */
const MAX_COMMON_NAME = 64;

/** A new key, and a request for a certificate with `name` as its only name. */
export async function createRequest(name: string): Promise<SigningRequest> {
  const keys = await webcrypto.subtle.generateKey(ALGORITHM, true, ['sign', 'verify']);
  const request = await Pkcs10CertificateRequestGenerator.create(
    {
      name: name.length > MAX_COMMON_NAME ? [] : [{ CN: [name] }],
      keys,
      signingAlgorithm: ALGORITHM,
      extensions: [new SubjectAlternativeNameExtension([{ type: 'dns', value: name }])],
    },
    webcrypto,
  );
  const key = KeyObject.from(keys.privateKey).export({ type: 'pkcs8', format: 'pem' });
  return { key: new Secret(key.toString()), csr: Buffer.from(request.rawData) };
}
