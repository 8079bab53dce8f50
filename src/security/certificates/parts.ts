// The two parts of a TLS context, our certificate and the roots, from files or inline text. What
// was last read lives as long as the configuration that names it.
import tls, { createSecureContext, type SecureContext, type SecureContextOptions } from 'node:tls';
import type { KeyPair, Pem, WatchedFiles } from '../../resources/model/tls';
import {
  type OwnCertificate,
  parseAs,
  parseKeyPair,
  parseRoots,
  type PemText,
} from '../../resources/tls/pem';
import { type Input, type Reader, Reloading } from './reloading';
import { type BundleMap, parseBundleMap } from './spiffe';

export interface Authorities {
  /** Unset for the system's. */
  readonly ca?: Buffer;
  readonly bundles?: BundleMap;
  readonly isPublic?: boolean;
}

const SYSTEM_ROOTS: Authorities = { isPublic: true };

const ROOT_PREFIX_LENGTH = 200;

let publicRoots: ReadonlySet<string> | undefined;
const certificates = new WeakMap<object, Reloading<OwnCertificate>>();
const authorities = new WeakMap<object, Reloading<Authorities>>();

export const hasExpired = ({ expiresAt }: OwnCertificate): boolean => expiresAt <= Date.now();

const file = (field: string, path: string): Input => ({ kind: 'file', field, path });

/** With no interval of their own, files are compared for each connection. */
const intervalOf = (...pems: Pem[]): number =>
  pems.some(({ kind }) => kind === 'file') ? 0 : Infinity;

function cached<T>(cache: WeakMap<object, T>, key: object, create: () => T): T {
  const value = cache.get(key) ?? create();
  cache.set(key, value);
  return value;
}

function pemAuthorities(text: PemText): Authorities {
  const ca = parseRoots(text);
  // A file such as /etc/ssl/certs/ca-certificates.crt is the system's roots by another name.
  publicRoots ??= new Set(tls.rootCertificates.flatMap(bodiesOf));
  return { ca, isPublic: bodiesOf(text.text).some(body => publicRoots?.has(body)) };
}

/** Enough of each certificate's Base64 to hold its serial number and issuer. */
function bodiesOf(pem: string): string[] {
  return pem
    .split('CERTIFICATE-----')
    .map(part => part.replace(/\s/g, '').slice(0, ROOT_PREFIX_LENGTH))
    .filter(body => body.length === ROOT_PREFIX_LENGTH && body.startsWith('MI'));
}

function spiffeAuthorities(text: PemText): Authorities {
  const bundles = parseAs(text, parseBundleMap);
  return { ca: Buffer.from([...bundles.values()].flat().join('')), bundles };
}

export function readKeyPair(pair: KeyPair, reader: Reader): OwnCertificate {
  return cached(certificates, pair, () => {
    const inputs = [
      { ...pair.chain, field: 'the certificate chain' },
      { ...pair.key, field: 'the private key' },
    ];
    return new Reloading(inputs, intervalOf(...inputs), parseKeyPair);
  }).get(reader);
}

export function readRoots(roots: Pem | { kind: 'system' }, reader: Reader): Authorities {
  if (roots.kind === 'system') return SYSTEM_ROOTS;
  return cached(authorities, roots, () => {
    const input = { ...roots, field: 'the trusted CA' };
    return new Reloading([input], intervalOf(roots), pemAuthorities);
  }).get(reader);
}

/** Unset if it names no such files. */
export function readWatchedKeyPair(
  files: WatchedFiles,
  reader: Reader,
): OwnCertificate | undefined {
  const { identity, refreshIntervalMs } = files;
  if (!identity) return undefined;
  return cached(certificates, files, () => {
    const inputs = [
      file('certificate_file', identity.certificateFile),
      file('private_key_file', identity.keyFile),
    ];
    return new Reloading(inputs, refreshIntervalMs, parseKeyPair, hasExpired);
  }).get(reader);
}

/** Unset if it names no such file. */
export function readWatchedRoots(files: WatchedFiles, reader: Reader): Authorities | undefined {
  const { bundleMapFile, caFile, refreshIntervalMs } = files;
  const path = bundleMapFile ?? caFile;
  if (!path) return undefined;
  return cached(authorities, files, () => {
    const input = file(
      bundleMapFile ? 'spiffe_trust_bundle_map_file' : 'ca_certificate_file',
      path,
    );
    return new Reloading(
      [input],
      refreshIntervalMs,
      bundleMapFile ? spiffeAuthorities : pemAuthorities,
    );
  }).get(reader);
}

export interface Context {
  readonly context: SecureContext;
  readonly options: SecureContextOptions;
}

/** Makes a secure context, which is slow, only when one of its parts has changed. */
export class ContextCache {
  #last: { own: OwnCertificate | undefined; roots: Authorities; made: Context } | undefined;

  constructor(private readonly settings: SecureContextOptions) {}

  get(own: OwnCertificate | undefined, roots: Authorities): Context {
    if (this.#last?.roots === roots && this.#last.own === own) return this.#last.made;
    const options = { ...this.settings, ...own?.reveal(), ca: roots.ca };
    // With this flag Node 20 makes a store of its own, which lacks NODE_EXTRA_CA_CERTS.
    if (!roots.ca) delete options.allowPartialTrustChain;
    this.#last = { own, roots, made: { context: createSecureContext(options), options } };
    return this.#last.made;
  }
}
