// The two parts of a TLS context, our certificate and the roots, from files or inline text. What
// was last read lives as long as the configuration that names it.
import { statSync } from 'node:fs';
import { dirname } from 'node:path';
import tls, { createSecureContext, type SecureContext, type SecureContextOptions } from 'node:tls';
import type { KeyPair, Pem, PemRoots, SpiffeRoots, WatchedFiles } from '../../resources/model/tls';
import { type BundleMap, parseBundleMap } from '../../resources/tls/bundle-map';
import {
  type OwnCertificate,
  parseAs,
  parseCertificates,
  parseKeyPair,
  parseRevocationLists,
  parseRoots,
  type PemText,
} from '../../resources/tls/pem';
import { messageOf } from '../../util/errors';
import type { Log } from '../../util/log';
import { quote } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';

const MAX_FILE_BYTES = 16 * MIB;
/** Some tools replace a file by deleting it and writing another. */
const REPLACEMENT_MS = 1000;
const SYSTEM_ROOTS: Authorities = { isPublic: true };
const ROOT_PREFIX_LENGTH = 200;

/** A file or inline text, and the setting that gave it. */
type Input = Pem & { readonly field: string };

/** Who wants the files, for one connection. */
export interface Reader {
  /** The time on the client's clock. */
  readonly now: number;
  readonly log: Log | undefined;
  /** A deleted file does not cut us off from the control plane, as it does from peers. */
  readonly isControlPlane?: boolean;
}

class MissingFile extends Error {
  constructor(
    message: string,
    readonly path: string,
  ) {
    super(message);
  }
}

function read(input: Input): PemText {
  if (input.kind === 'inline')
    return { label: `${input.field} (inline)`, text: input.text.reveal() };
  const label = `${input.field} ${quote(input.path)}`;
  try {
    return { label, text: readTextFile(input.path, MAX_FILE_BYTES) };
  } catch (cause) {
    const problem = messageOf(cause);
    if (problem === 'does not exist') throw new MissingFile(`${label} ${problem}`, input.path);
    throw new Error(`${label} ${problem}`, { cause });
  }
}

function directoryJustChanged(path: string): boolean {
  try {
    return Date.now() - statSync(dirname(path)).mtimeMs < REPLACEMENT_MS;
  } catch {
    return false;
  }
}

/**
 * What some files hold, read together. Only a handshake uses them, so they are read again by the
 * first connection after each interval. That needs no timer, and follows any swap of symlinks.
 */
class Reloading<T> {
  #good: { value: T; readAt: number } | undefined;
  /** The last texts that were parsed, so that the same ones never are again. */
  #parsed: ({ texts: readonly PemText[] } & ({ value: T } | { error: unknown })) | undefined;
  #missingSince: number | undefined;
  #warning: string | undefined;

  constructor(
    private readonly inputs: readonly Input[],
    private readonly intervalMs: number,
    private readonly parse: (...texts: PemText[]) => T,
    /** Whether to look for a replacement before the interval is over. */
    private readonly isSpent?: (value: T) => boolean,
  ) {}

  /** The same value until the files change. Throws if there is no good one. */
  get(reader: Reader): T {
    const { now, log, isControlPlane } = reader;
    const good = this.#good;
    if (good && now - good.readAt < this.intervalMs && !this.isSpent?.(good.value))
      return good.value;
    try {
      const value = this.load();
      this.#good = { value, readAt: now };
      this.#missingSince = undefined;
      if (this.#warning) log?.forget(this.#warning);
      return value;
    } catch (error) {
      if (!isControlPlane && this.wasRemoved(error, now)) this.#good = undefined;
      if (!this.#good) throw error;
      // `readAt` stays as it is, so the next connection tries the files again.
      const purpose = isControlPlane ? ' for the control plane' : '';
      this.#warning = `keeping the last good TLS files${purpose}: ${messageOf(error)}`;
      log?.warn(this.#warning);
      return this.#good.value;
    }
  }

  private load(): T {
    try {
      return this.readOnce();
    } catch {
      // A directory may have been swapped between one file and the next.
      return this.readOnce();
    }
  }

  private readOnce(): T {
    const texts = this.inputs.map(read);
    if (!this.#parsed?.texts.every(({ text }, i) => text === texts[i]?.text)) {
      try {
        this.#parsed = { texts, value: this.parse(...texts) };
      } catch (error) {
        this.#parsed = { texts, error };
      }
    }
    if ('error' in this.#parsed) throw this.#parsed.error;
    return this.#parsed.value;
  }

  private wasRemoved(error: unknown, now: number): boolean {
    if (!(error instanceof MissingFile)) return false;
    this.#missingSince ??= now;
    return now - this.#missingSince >= REPLACEMENT_MS || !directoryJustChanged(error.path);
  }
}

export interface Authorities {
  /** It is unset for the system's roots. */
  readonly ca?: Buffer;
  readonly crl?: string[];
  readonly bundles?: BundleMap;
  readonly isPublic?: boolean;
}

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

function pemAuthorities(text: PemText, revocations?: PemText): Authorities {
  const ca = parseRoots(text);
  // Istio mounts an empty file where there is no list, which Envoy reads as none.
  const crl = revocations?.text.trim() ? parseAs(revocations, parseRevocationLists) : undefined;
  // A file such as /etc/ssl/certs/ca-certificates.crt is the system's roots by another name.
  publicRoots ??= new Set(tls.rootCertificates.flatMap(bodiesOf));
  return { ca, crl, isPublic: bodiesOf(text.text).some(body => publicRoots?.has(body)) };
}

/** Takes enough of each certificate's Base64 to hold its serial number and issuer. */
function bodiesOf(pem: string): string[] {
  return pem
    .split('CERTIFICATE-----')
    .map(part => part.replace(/\s/g, '').slice(0, ROOT_PREFIX_LENGTH))
    .filter(body => body.length === ROOT_PREFIX_LENGTH && body.startsWith('MI'));
}

function bundledAuthorities(bundles: BundleMap): Authorities {
  return { ca: Buffer.from([...bundles.values()].flat().join('')), bundles };
}

function spiffeAuthorities(text: PemText): Authorities {
  return bundledAuthorities(parseAs(text, parseBundleMap));
}

function reloadingSpiffe(roots: SpiffeRoots): Reloading<Authorities> {
  if ('bundleMap' in roots) {
    const input = { ...roots.bundleMap, field: 'trust_bundles' };
    return new Reloading([input], intervalOf(input), spiffeAuthorities);
  }
  const { domains } = roots;
  const inputs = domains.map(({ name, roots }) => ({
    ...roots,
    field: `the trust_bundle of ${quote(name)}`,
  }));
  return new Reloading(inputs, intervalOf(...inputs), (...texts) =>
    bundledAuthorities(
      new Map(texts.map((text, i) => [domains[i]?.name ?? '', parseAs(text, parseCertificates)])),
    ),
  );
}

export function readKeyPair(pair: KeyPair, reader: Reader): OwnCertificate {
  const inputs = [
    { ...pair.chain, field: 'the certificate chain' },
    { ...pair.key, field: 'the private key' },
  ];
  const create = () => new Reloading(inputs, intervalOf(...inputs), parseKeyPair);
  return cached(certificates, pair, create).get(reader);
}

export function readRoots(
  roots: PemRoots | SpiffeRoots | { kind: 'system' },
  reader: Reader,
): Authorities {
  if (roots.kind === 'system') return SYSTEM_ROOTS;
  if (roots.kind === 'spiffe') {
    return cached(authorities, roots, () => reloadingSpiffe(roots)).get(reader);
  }
  const inputs: Input[] = [{ ...roots, field: 'the trusted CA' }];
  if (roots.crl) inputs.push({ ...roots.crl, field: 'the revocation list' });
  const create = () => new Reloading(inputs, intervalOf(...inputs), pemAuthorities);
  return cached(authorities, roots, create).get(reader);
}

export function readWatchedKeyPair(
  files: WatchedFiles,
  reader: Reader,
): OwnCertificate | undefined {
  const { identity, refreshIntervalMs } = files;
  if (!identity) return undefined;
  const inputs = [
    file('certificate_file', identity.certificateFile),
    file('private_key_file', identity.keyFile),
  ];
  const create = () => new Reloading(inputs, refreshIntervalMs, parseKeyPair, hasExpired);
  return cached(certificates, files, create).get(reader);
}

export function readWatchedRoots(files: WatchedFiles, reader: Reader): Authorities | undefined {
  const { bundleMapFile, caFile, refreshIntervalMs } = files;
  const path = bundleMapFile ?? caFile;
  if (!path) return undefined;
  const field = bundleMapFile ? 'spiffe_trust_bundle_map_file' : 'ca_certificate_file';
  const parse = bundleMapFile ? spiffeAuthorities : pemAuthorities;
  const create = () => new Reloading([file(field, path)], refreshIntervalMs, parse);
  return cached(authorities, files, create).get(reader);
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
    const options = { ...this.settings, ...own?.reveal(), ca: roots.ca, crl: roots.crl };
    // With this flag Node 20 makes a store of its own, which lacks NODE_EXTRA_CA_CERTS.
    if (!roots.ca) delete options.allowPartialTrustChain;
    this.#last = { own, roots, made: { context: createSecureContext(options), options } };
    return this.#last.made;
  }
}
