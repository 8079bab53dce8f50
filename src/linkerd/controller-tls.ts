// TLS to the sidecar in front of a controller, which negotiates no ALPN and wants no header.
import type { Socket } from 'node:net';
import { CallCredentials, ChannelCredentials, type experimental } from '@grpc/grpc-js';
import { abandon } from '../security/handshake';
import { messageOf, XdsError } from '../util/errors';
import type { ControllerTls } from './controller';
import { shakeHands } from './dial';
import type { Credentials, Identity } from './identity';
import { linkerdContexts, parseAnchors } from './identity/anchors';
import { canonicalDnsName } from './identity/names';

interface Settings {
  /** The controller's identity, which is also sent as SNI. */
  readonly name: string;
  /** In PEM. */
  readonly trustAnchors: string;
  readonly identity: Identity | undefined;
  /** Set for the identity controller, which has to be called before we have a certificate. */
  readonly issuesIdentity: boolean;
}

class ControllerCredentials extends ChannelCredentials {
  /** What the last connection presented. Unset until there has been one. */
  #used: { readonly own: Credentials | undefined } | undefined;

  constructor(private readonly settings: Settings) {
    super();
  }

  get isStale(): boolean {
    return this.#used !== undefined && this.#used.own !== this.own();
  }

  _isSecure(): boolean {
    return true;
  }

  _equals(other: ChannelCredentials): boolean {
    return this === other;
  }

  _createSecureConnector(): experimental.SecureConnector {
    const { identity, issuesIdentity } = this.settings;
    let shaking: Socket | undefined;
    let destroyed = false;
    return {
      // A controller's own policy may refuse a caller that it can't name.
      waitForReady: async () => (issuesIdentity ? undefined : identity?.settled()),
      connect: async socket => {
        if (destroyed) throw new Error('the connection is no longer wanted');
        try {
          // `secure` only chooses the scheme, and the controller is handed plaintext.
          return { socket: await this.secure((shaking = socket)), secure: false };
        } catch (cause) {
          // grpc-js passes on only the text, and would put the name of the class before it.
          throw new Error(messageOf(cause), { cause });
        } finally {
          shaking = undefined;
        }
      },
      getCallCredentials: () => CallCredentials.createEmpty(),
      destroy: () => {
        destroyed = true;
        if (shaking) abandon(shaking);
      },
    };
  }

  private own(): Credentials | undefined {
    const current = this.settings.identity?.current();
    return current instanceof XdsError ? undefined : current;
  }

  private secure(socket: Socket): Promise<Socket> {
    const name = canonicalDnsName(this.settings.name);
    const own = this.own();
    this.#used = { own };
    const { context } =
      own ?? linkerdContexts().get(undefined, parseAnchors(this.settings.trustAnchors));
    return shakeHands(
      socket,
      { context, hasCertificate: own !== undefined },
      { identity: { kind: 'dns', name }, serverName: name, alpn: [] },
    );
  }
}

export function controllerTls(settings: Settings): ControllerTls {
  let credentials = new ControllerCredentials(settings);
  return {
    credentials() {
      if (credentials.isStale) credentials = new ControllerCredentials(settings);
      return credentials;
    },
  };
}
