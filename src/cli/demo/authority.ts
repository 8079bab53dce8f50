// The demo's certificate authority. Its keys are never written to a file.
import * as x509 from '@peculiar/x509';
import { KeyObject, webcrypto } from 'node:crypto';

const KEY = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
const ISSUER = 'CN=xds-mesh demo';

/** A workload's certificate, its key and the root that it trusts, each in PEM. */
export interface Identity {
  readonly cert: string;
  readonly key: string;
  readonly ca: string;
}

export const spiffeId = (workload: string): string => `spiffe://demo/${workload}`;

const newKeys = (): Promise<webcrypto.CryptoKeyPair> =>
  webcrypto.subtle.generateKey(KEY, true, ['sign', 'verify']);

/** Resolves with a function that issues a workload's certificate. */
export async function createAuthority(): Promise<(workload: string) => Promise<Identity>> {
  const keys = await newKeys();
  const extensions = [new x509.BasicConstraintsExtension(true, undefined, true)];
  const root = await x509.X509CertificateGenerator.createSelfSigned(
    { name: ISSUER, keys, signingAlgorithm: KEY, extensions },
    webcrypto,
  );
  return async workload => {
    const { publicKey, privateKey } = await newKeys();
    const names = new x509.SubjectAlternativeNameExtension([
      { type: 'url', value: spiffeId(workload) },
      { type: 'dns', value: workload },
    ]);
    const certificate = await x509.X509CertificateGenerator.create(
      {
        subject: `CN=${workload}`,
        issuer: ISSUER,
        publicKey,
        signingKey: keys.privateKey,
        signingAlgorithm: KEY,
        extensions: [names],
      },
      webcrypto,
    );
    const key = KeyObject.from(privateKey).export({ type: 'pkcs8', format: 'pem' });
    return { cert: certificate.toString(), key: String(key), ca: root.toString() };
  };
}
