// SPIFFE trust bundle maps (gRFC A87).
import { X509Certificate } from 'node:crypto';
import { isObject } from '../../util/collections';
import { parseDocument } from '../../util/document';
import { quote } from '../../util/text';

/** The roots of each trust domain. */
export type BundleMap = ReadonlyMap<string, readonly X509Certificate[]>;

export const TRUST_DOMAIN = /^[a-z0-9._-]{1,255}$/;

function parseKey(key: unknown, path: string): X509Certificate[] {
  if (!isObject(key) || typeof key.use !== 'string') throw new Error(`has no ${path}.use`);
  // A bundle also carries the keys that sign JWTs.
  if (key.use !== 'x509-svid') return [];
  const [only, ...others] = Array.isArray(key.x5c) ? (key.x5c as unknown[]) : [];
  if (typeof only !== 'string' || others.length > 0) {
    throw new Error(`must have exactly one certificate in ${path}.x5c`);
  }
  try {
    return [new X509Certificate(Buffer.from(only, 'base64'))];
  } catch {
    throw new Error(`has a damaged certificate in ${path}.x5c`);
  }
}

/** One bad entry spoils the whole map. An empty map is valid, and trusts nobody. */
export function parseBundleMap(text: string): BundleMap {
  const document = parseDocument(text);
  const domains = isObject(document) ? document.trust_domains : undefined;
  if (!isObject(domains)) throw new Error('has no trust_domains object');
  return new Map(
    Object.entries(domains).map(([domain, bundle]) => {
      if (!TRUST_DOMAIN.test(domain))
        throw new Error(`has ${quote(domain)}, which is not a trust domain's name`);
      const path = `trust_domains[${quote(domain)}].keys`;
      if (!isObject(bundle) || !Array.isArray(bundle.keys))
        throw new Error(`has no list at ${path}`);
      return [domain, bundle.keys.flatMap((key, index) => parseKey(key, `${path}[${index}]`))];
    }),
  );
}
