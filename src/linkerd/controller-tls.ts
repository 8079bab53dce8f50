import type { ClientTls, Handshake } from '../security/client-tls';
import { XdsError } from '../util/errors';
import { shakeHands } from './dial';
import type { Credentials, Identity } from './identity';
import { linkerdContexts, parseAnchors } from './identity/anchors';
import { canonicalDnsName } from './identity/names';

interface TlsSettings {
  /** The controller's identity, which is also sent as SNI. */
  readonly name: string;
  readonly trustAnchors: string;
  readonly identity: Identity | undefined;
  /** It is set for the identity controller, which has to be called before we have a certificate. */
  readonly issuesIdentity: boolean;
}

/** Returns what makes the TLS of each channel to a controller that has a name. */
export function controllerTls(settings: TlsSettings): () => ControllerTls {
  return () => new ControllerTls(settings);
}

/** TLS to the sidecar in front of a controller, which negotiates no ALPN and wants no header. */
export class ControllerTls implements ClientTls {
  readonly scheme = 'http';
  /** What the last connection presented, if there has been one. */
  #used: { readonly own: Credentials | undefined } | undefined;

  constructor(private readonly settings: TlsSettings) {}

  get hasCertificate(): boolean {
    return this.#used?.own !== undefined;
  }

  /** Whether we have another certificate to present than the last connection did. */
  get isStale(): boolean {
    return this.#used !== undefined && this.#used.own !== this.own();
  }

  /** A controller's own policy may refuse a caller that it cannot name. */
  settled(): Promise<void> | undefined {
    return this.settings.issuesIdentity ? undefined : this.settings.identity?.settled();
  }

  prepare(): Handshake {
    return async socket => {
      const name = canonicalDnsName(this.settings.name);
      const own = this.own();
      this.#used = { own };
      const { context } =
        own ?? linkerdContexts().get(undefined, parseAnchors(this.settings.trustAnchors));
      const server = { identity: { kind: 'dns', name }, serverName: name, alpn: [] } as const;
      return shakeHands(socket, { context, hasCertificate: this.hasCertificate }, server);
    };
  }

  private own(): Credentials | undefined {
    const current = this.settings.identity?.current();
    return current instanceof XdsError ? undefined : current;
  }
}
