import { constants } from 'node:crypto';
import type { DetailedPeerCertificate, SecureContext, SecureContextOptions } from 'node:tls';
import { ConfigSource } from '../../resources/model/config-source';
import type {
  CommonTls,
  FixedRoots,
  KeyPair,
  ProviderRef,
  SanMatcher,
  Secret,
  SecretRef,
  TrustPart,
  WatchedFiles,
} from '../../resources/model/tls';
import type { OwnCertificate } from '../../resources/tls/pem';
import { mergeTrust, type TlsScope } from '../../resources/tls/secrets';
import { SecretType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { checkPeerNames } from '../peer-names';
import {
  type Authorities,
  type Context,
  ContextCache,
  hasExpired,
  type Reader,
  readKeyPair,
  readRoots,
  readWatchedKeyPair,
  readWatchedRoots,
} from './files';
import { checkTrustDomain } from './spiffe';

type TlsSide = 'client' | 'server';

/** One user's hold on the certificates of a TLS context. Equal contexts share what is behind it. */
export interface TlsHandle {
  /** Settles once every part has been read or is known to be missing. Never rejects. */
  ready(): Promise<void>;
  /**
   * Call it for each new connection. It returns the same object until something rotates, or
   * `CERTIFICATE_UNAVAILABLE` if a part is missing, expired or removed.
   */
  current(): TlsMaterial | XdsError;
  close(): void;
}

export interface TlsMaterial {
  /** Our certificate, the roots and the TLS versions. ALPN and SNI are the caller's. */
  readonly context: SecureContext;
  /** What `context` was made from. It holds the key, so it is not enumerable. */
  readonly options: SecureContextOptions;
  /** Whether `checkPeer` demands certain names, which a peer with no certificate must not evade. */
  readonly checksNames: boolean;
  /** Whether the roots include a public authority, which issues certificates to anyone. */
  readonly isPublic?: boolean;
  /**
   * Must be called on every peer certificate, after OpenSSL has verified its chain against
   * `context`. Pass `getPeerCertificate(true)`, and do not resume sessions, which have no chain.
   *
   * It ties a peer's trust domain to that domain's roots, where those are SPIFFE's. Where the
   * validation context comes by SDS, it also applies the SAN matchers: the secret's joined to the
   * default context's, of which any one may match. `Trust.names` is then empty, so a caller always
   * checks both this and `Trust.names`, and need not know where the context came from.
   */
  checkPeer(peer: DetailedPeerCertificate): Error | undefined;
}

interface SecretWatch {
  readonly value: Secret | undefined;
  readonly error: XdsError | undefined;
  cancel(): void;
}

/** Where the certificates of one client come from. */
interface CertificateSources {
  readonly providers: TlsScope['providers'];
  readonly secrets: {
    subscribe(
      type: typeof SecretType,
      name: string,
      subscriber: { changed(): void; objection(value: Secret): string | undefined },
      source?: ConfigSource,
    ): SecretWatch;
  };
  readonly env: Environment;
}

interface MergedTrust {
  readonly roots: FixedRoots | undefined;
  /** The matchers that came by SDS, which the caller cannot know. */
  readonly names: readonly SanMatcher[];
}

/** With no validation context nobody is trusted, where Node would trust the system's roots. */
const NOBODY: Authorities = { ca: Buffer.alloc(0) };

/** A resumed session shows no chain, and would outlive the roots that it was verified against. */
const SERVER_SETTINGS = { secureOptions: constants.SSL_OP_NO_TICKET, sessionIdContext: 'xds-mesh' };

/** The certificates of all that one client secures: its channels and its servers. */
export class Certificates {
  readonly #providers = new Map<string, CertificateProvider>();
  readonly #sources: CertificateSources;
  #isClosed = false;

  constructor(sources: CertificateSources) {
    this.#sources = sources;
  }

  open(tls: CommonTls, side: TlsSide): TlsHandle {
    const { identity, trust, minVersion, maxVersion, algorithms } = tls;
    // Names are left out, so clusters that differ only in whom they expect share one context.
    const key = JSON.stringify(
      [side, identity, trust?.roots, minVersion, maxVersion, algorithms],
      (_, value: unknown) => (value instanceof ConfigSource ? value.key : value),
    );
    const provider = this.#providers.get(key) ?? new CertificateProvider(tls, side, this.#sources);
    this.#providers.set(key, provider);
    provider.users++;
    if (this.#isClosed) provider.close();
    let isOpen = true;
    return {
      ready: () => provider.ready(),
      current: () => provider.current(),
      close: () => {
        if (!isOpen) return;
        isOpen = false;
        provider.users--;
        // This waits, so that a user who closes and reopens keeps the last good files.
        queueMicrotask(() => {
          if (provider.users > 0 || this.#providers.get(key) !== provider) return;
          this.#providers.delete(key);
          provider.close();
        });
      },
    };
  }

  close(): void {
    this.#isClosed = true;
    for (const provider of this.#providers.values()) provider.close();
  }
}

/** The certificate and roots of one TLS context, as they are now. */
class CertificateProvider {
  users = 0;
  private readonly contexts: ContextCache;
  private readonly ownSecret: SecretWatch | undefined;
  private readonly trustSecret: SecretWatch | undefined;
  private readonly waiters: (() => void)[] = [];
  private isClosed = false;
  #last: { made: Context; trust: Secret | undefined; material: TlsMaterial } | undefined;

  constructor(
    private readonly tls: CommonTls,
    private readonly side: TlsSide,
    private readonly sources: CertificateSources,
  ) {
    const { identity, trust, minVersion, maxVersion, algorithms } = tls;
    this.contexts = new ContextCache({
      minVersion,
      maxVersion,
      // As in Envoy and gRPC, an intermediate authority may be the one that is trusted.
      allowPartialTrustChain: true,
      ...(side === 'server' && SERVER_SETTINGS),
      ...algorithms,
    });
    if (identity?.kind === 'sds') {
      this.ownSecret = this.watch(identity, secret => {
        const pair = pairOf(secret);
        // With nothing to keep, it is better to accept it and wait for the files that it names.
        if (this.ownSecret?.value) readKeyPair(pair, this.reader());
      });
    }
    const roots = trust?.roots;
    if (roots?.kind === 'sds') {
      this.trustSecret = this.watch(roots, secret => {
        // It is accepted, and believes nobody: the last may trust peers that this one would refuse.
        if (secret.kind === 'validationContext' && secret.trust.unsupported) return;
        const merged = this.merge(roots.defaults, secret);
        if (this.trustSecret?.value) this.readAuthorities(merged.roots, this.reader());
      });
    }
  }

  ready(): Promise<void> {
    if (this.isSettled()) return Promise.resolve();
    return new Promise(resolve => this.waiters.push(resolve));
  }

  current(): TlsMaterial | XdsError {
    try {
      if (this.isClosed) throw new Error('the certificates are no longer being renewed');
      return this.assemble(this.reader());
    } catch (cause) {
      const message = `TLS cannot be used: ${messageOf(cause)}`;
      return new XdsError('CERTIFICATE_UNAVAILABLE', message, { cause });
    }
  }

  close(): void {
    if (this.isClosed) return;
    this.isClosed = true;
    this.ownSecret?.cancel();
    this.trustSecret?.cancel();
    this.wake();
  }

  private assemble(reader: Reader): TlsMaterial {
    const own = this.readOwn(reader);
    if (own && hasExpired(own)) {
      const { identity } = this.tls;
      const label =
        identity?.kind === 'sds' ? `the certificate of Secret ${quote(identity.name)}` : own.label;
      throw new Error(`${label} expired at ${new Date(own.expiresAt).toISOString()}`);
    }
    const roots = this.tls.trust?.roots;
    const merged: MergedTrust =
      roots?.kind === 'sds'
        ? use(roots, this.trustSecret, secret => this.merge(roots.defaults, secret))
        : { roots, names: [] };
    const authorities = this.readAuthorities(merged.roots, reader);
    const made = this.contexts.get(own, authorities);
    const trust = this.trustSecret?.value;
    if (this.#last?.made !== made || this.#last.trust !== trust) {
      // As in Envoy, the SPIFFE validator wants every caller to have a SPIFFE ID.
      const needsId = this.side === 'server' && merged.roots?.kind === 'spiffe';
      const material = createMaterial(made, authorities, merged.names, needsId);
      this.#last = { made, trust, material };
    }
    return this.#last.material;
  }

  private readOwn(reader: Reader): OwnCertificate | undefined {
    const { identity } = this.tls;
    if (!identity) return undefined;
    if (identity.kind === 'pem') return readKeyPair(identity, reader);
    if (identity.kind === 'sds') {
      return use(identity, this.ownSecret, secret => readKeyPair(pairOf(secret), reader));
    }
    return this.fromProvider(identity, 'certificate_file', files =>
      readWatchedKeyPair(files, reader),
    );
  }

  private readAuthorities(roots: FixedRoots | undefined, reader: Reader): Authorities {
    if (!roots) return NOBODY;
    if (roots.kind !== 'provider') return readRoots(roots, reader);
    return this.fromProvider(roots, 'ca_certificate_file', files =>
      readWatchedRoots(files, reader),
    );
  }

  private fromProvider<T>(
    { instance }: ProviderRef,
    field: string,
    read: (files: WatchedFiles) => T | undefined,
  ): T {
    const files = this.sources.providers?.get(instance)?.files;
    const part = files && read(files);
    if (!part) throw new Error(`the certificate provider ${quote(instance)} has no ${field}`);
    return part;
  }

  private merge(defaults: readonly TrustPart[], secret: Secret): MergedTrust {
    if (secret.kind !== 'validationContext') throw new Error('validation_context is required');
    const merged = mergeTrust([...defaults, secret.trust]);
    if (!merged.roots) {
      throw new Error('validation_context has no trusted_ca, so the peer could not be verified');
    }
    // Anyone can get a certificate from the system's roots (gRFC A82).
    if (merged.roots.kind === 'system' && this.side === 'server') {
      throw new Error('validation_context has system_root_certs, which a server cannot trust');
    }
    return merged;
  }

  /** A secret for which `check` throws is NACKed. */
  private watch({ name, source }: SecretRef, check: (secret: Secret) => void): SecretWatch {
    const objection = (secret: Secret): string | undefined => {
      try {
        return void check(secret);
      } catch (error) {
        return messageOf(error);
      }
    };
    return this.sources.secrets.subscribe(
      SecretType,
      name,
      { changed: () => this.wake(), objection },
      source,
    );
  }

  private reader(): Reader {
    const { clock, log } = this.sources.env;
    return { now: clock.now(), log };
  }

  private isSettled(): boolean {
    const watches = [this.ownSecret, this.trustSecret];
    return this.isClosed || watches.every(watch => !watch || (watch.value ?? watch.error));
  }

  private wake(): void {
    if (this.isSettled()) for (const resolve of this.waiters.splice(0)) resolve();
  }
}

function pairOf(secret: Secret): KeyPair {
  if (secret.kind !== 'certificate') throw new Error('tls_certificate is required');
  return secret.pair;
}

function use<T>(
  { name }: SecretRef,
  watch: SecretWatch | undefined,
  read: (secret: Secret) => T,
): T {
  if (!watch?.value) throw watch?.error ?? new Error(`Secret ${quote(name)} has not arrived`);
  try {
    return read(watch.value);
  } catch (cause) {
    throw new Error(`Secret ${quote(name)}: ${messageOf(cause)}`, { cause });
  }
}

function createMaterial(
  { context, options }: Context,
  { bundles, isPublic = false }: Authorities,
  names: readonly SanMatcher[],
  needsId: boolean,
): TlsMaterial {
  const checkPeer = (peer: DetailedPeerCertificate): Error | undefined => {
    if (!bundles && names.length === 0) return undefined;
    try {
      if (!peer.raw) return new Error('the peer sent no certificate');
      return (bundles && checkTrustDomain(peer, bundles)) ?? checkPeerNames(peer.raw, names);
    } catch (cause) {
      return new Error(`the peer's certificate is unreadable: ${messageOf(cause)}`, { cause });
    }
  };
  const checksNames = needsId || names.length > 0;
  const material = { context, options, checksNames, isPublic, checkPeer };
  return Object.defineProperty(material, 'options', { enumerable: false });
}
