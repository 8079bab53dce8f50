import { X509Certificate } from 'node:crypto';
import { parseRoots } from '../../resources/tls/pem';
import { ContextCache } from '../../security/certificates/parts';

export interface Anchors {
  readonly ca: Buffer;
  readonly certificates: readonly X509Certificate[];
}

/** Throws if `pem` holds no certificate, or a damaged one. */
export function parseAnchors(pem: string): Anchors {
  // Text that has been through YAML is often indented, and OpenSSL would pass over it in silence.
  const text = pem
    .split(/[\r\n]+/)
    .map(line => `${line.trim()}\n`)
    .join('');
  const ca = parseRoots({ label: 'the text of the trust anchors', text });
  const blocks = text.match(
    /-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE-----[^-]+-----END [^-]+-----/g,
  );
  return { ca, certificates: (blocks ?? []).map(block => new X509Certificate(block)) };
}

/** Linkerd speaks no older version of TLS. */
export function linkerdContexts(): ContextCache {
  return new ContextCache({ minVersion: 'TLSv1.3' });
}
