// The cipher suites, curves and signature algorithms of `tls_params`, as Node's options.
import { createSecureContext } from 'node:tls';
import { quote } from '../../util/text';
import type * as wire from '../../wire/tls';
import type { TlsAlgorithms } from '../model/tls';
import type { Validation } from '../validation';

const MAX_NAMES = 100;
/** In Envoy, `cipher_suites` has no say in TLS 1.3, which always has these. */
const TLS_1_3 = 'TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256';
/** A name alone. OpenSSL would take some other words for whole families, or for their removal. */
const NAMES = {
  ciphers: /^(?:(?:ECDHE-(?:RSA|ECDSA)-)?(?:AES\d+(?:-GCM)?-SHA\d*|CHACHA20-POLY1305))$/,
  ecdhCurve: /^(?!auto$|DEFAULT$)\w[\w-]*$/,
  sigalgs: /^\w+$/,
};
const usable = new Set<string>();

/** A name that Node's OpenSSL lacks is left out, which can only narrow what is negotiated. */
export function validateAlgorithms(
  { tlsParams: params }: wire.CommonTlsContext,
  check: Validation,
): TlsAlgorithms | undefined {
  function read(
    field: string,
    option: keyof TlsAlgorithms,
    entries: readonly string[] = [],
  ): TlsAlgorithms {
    if (entries.length === 0) return {};
    // Suites that are equally preferred are written `[A|B]`.
    const names = entries
      .join(':')
      .replace(/[[\]]/g, '')
      .split(/[:|]/, MAX_NAMES + 1);
    if (names.length > MAX_NAMES) check.refuse(field, `is over the limit of ${MAX_NAMES} names`);
    const removal = names.find(name => /^[!-]/.test(name));
    if (removal) check.refuse(field, `has ${quote(removal)}; list only the names to allow`);
    const kept = [...new Set(names)].filter(name => isUsable(option, name));
    if (kept.length === 0) check.refuse(field, 'has no name that Node supports');
    return { [option]: (option === 'ciphers' ? [TLS_1_3, ...kept] : kept).join(':') };
  }
  const algorithms = {
    ...read('cipher_suites', 'ciphers', params?.cipherSuites),
    ...read('ecdh_curves', 'ecdhCurve', params?.ecdhCurves),
    ...read('signature_algorithms', 'sigalgs', params?.signatureAlgorithms),
  };
  return Object.keys(algorithms).length > 0 ? algorithms : undefined;
}

function isUsable(option: keyof TlsAlgorithms, name: string): boolean {
  if (usable.has(`${option} ${name}`)) return true;
  if (!NAMES[option].test(name)) return false;
  try {
    createSecureContext({ [option]: name, ca: [] });
    usable.add(`${option} ${name}`);
    return true;
  } catch {
    return false;
  }
}
