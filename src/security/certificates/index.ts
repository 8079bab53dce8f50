import type { DetailedPeerCertificate, SecureContext, SecureContextOptions } from 'node:tls';
import { ConfigSource } from '../../resources/model/config-source';
import type { CommonTls } from '../../resources/model/tls';
import type { XdsError } from '../../util/errors';
import { type Origins, Supply } from './supply';

/** The certificates of all that one client secures: its channels and its servers. */
export class Certificates {
  readonly #supplies = new Map<string, { supply: Supply; users: number }>();
  readonly #origins: Origins;
  #isClosed = false;

  constructor(origins: Origins) {
    this.#origins = origins;
  }

  open(tls: CommonTls, side: TlsSide): TlsHandle {
    const { identity, trust, minVersion, maxVersion } = tls;
    // Names are left out, so clusters that differ only in whom they expect share one context.
    const key = JSON.stringify(
      [side, identity, trust?.roots, minVersion, maxVersion],
      (_, value: unknown) => (value instanceof ConfigSource ? value.key : value),
    );
    const shared = this.#supplies.get(key) ?? {
      supply: new Supply(tls, side, this.#origins),
      users: 0,
    };
    const { supply } = shared;
    this.#supplies.set(key, shared);
    shared.users++;
    if (this.#isClosed) supply.close();
    let isOpen = true;
    return {
      ready: () => supply.ready(),
      current: () => supply.current(),
      close: () => {
        if (!isOpen) return;
        isOpen = false;
        shared.users--;
        // Later, so that a user who closes and reopens keeps the last good files.
        queueMicrotask(() => {
          if (shared.users > 0 || this.#supplies.get(key) !== shared) return;
          this.#supplies.delete(key);
          supply.close();
        });
      },
    };
  }

  close(): void {
    this.#isClosed = true;
    for (const { supply } of this.#supplies.values()) supply.close();
  }
}

export type TlsSide = 'client' | 'server';

/** One user's hold on the certificates of a TLS context. Equal contexts share what is behind it. */
export interface TlsHandle {
  /** Settles once every part has been read or is known to be missing. Never rejects. */
  ready(): Promise<void>;
  /**
   * For one new connection: the same object until something rotates. `CERTIFICATE_UNAVAILABLE` if
   * a part is missing, expired or removed.
   */
  current(): TlsMaterial | XdsError;
  close(): void;
}

export interface TlsMaterial {
  /** Our certificate, the roots and the TLS versions. ALPN and SNI are the caller's. */
  readonly context: SecureContext;
  /** What `context` was made from. It holds the key, so it is not enumerable. */
  readonly options: SecureContextOptions;
  /** Whether `checkPeer` applies SAN matchers, which a peer with no certificate must not evade. */
  readonly checksNames: boolean;
  /** Whether the roots include a public authority, which issues certificates to anyone. */
  readonly isPublic?: boolean;
  /**
   * Must be called on every peer certificate, after OpenSSL has verified its chain against
   * `context`. Pass `getPeerCertificate(true)`, and do not resume sessions, which have no chain.
   *
   * It ties a peer's trust domain to that domain's roots in a SPIFFE bundle map. Where the
   * validation context comes by SDS, it also applies the SAN matchers: the secret's joined to the
   * default context's, of which any one may match. `Trust.names` is then empty, so a caller always
   * checks both this and `Trust.names`, and need not know where the context came from.
   */
  checkPeer(peer: DetailedPeerCertificate): Error | undefined;
}
