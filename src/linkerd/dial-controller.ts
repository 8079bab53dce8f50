// TLS to a controller, which its sidecar ends. That sidecar negotiates no ALPN, and wants no header.
import type { Socket } from 'node:net';
import type { SecureContext } from 'node:tls';
import { CallCredentials, ChannelCredentials, type experimental } from '@grpc/grpc-js';
import { abandon } from '../security/handshake';
import { messageOf, XdsError } from '../util/errors';
import { shakeHands } from './dial';
import type { Identity } from './identity';
import { linkerdContexts, parseAnchors } from './identity/anchors';
import { canonicalName } from './identity/names';

export interface ControllerTls {
  /** The controller's identity, which is also sent as SNI. */
  readonly name: string;
  /** In PEM. */
  readonly trustAnchors: string;
  readonly identity: () => Identity | undefined;
  /** Set for the identity controller, which has to be called before we have a certificate. */
  readonly issuesIdentity: boolean;
}

class ControllerCredentials extends ChannelCredentials {
  #anonymous: SecureContext | undefined;

  constructor(private readonly tls: ControllerTls) {
    super();
  }

  _isSecure(): boolean {
    return true;
  }

  _equals(other: ChannelCredentials): boolean {
    return this === other;
  }

  _createSecureConnector(): experimental.SecureConnector {
    const { identity, issuesIdentity } = this.tls;
    let shaking: Socket | undefined;
    let destroyed = false;
    return {
      waitForReady: async () => (issuesIdentity ? undefined : identity()?.settled()),
      connect: async socket => {
        if (destroyed) throw new Error('the connection is no longer wanted');
        try {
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

  private async secure(socket: Socket): Promise<Socket> {
    const name = canonicalName(this.tls.name);
    const identity = this.tls.identity();
    const current = identity?.current();
    const own = current instanceof XdsError ? undefined : current;
    const context = own?.context ?? this.anonymous();
    const secured = await shakeHands(
      socket,
      { context, hasCertificate: own !== undefined },
      { identity: { kind: 'dns', name }, serverName: name, alpn: [] },
    );
    if (identity && !own && !this.tls.issuesIdentity) {
      // A controller may refuse callers that it can't name, so we call again once it can.
      const check = (): void => void (identity.current() instanceof XdsError || abandon(socket));
      secured.once('close', identity.onChange(check));
      check();
    }
    return secured;
  }

  private anonymous(): SecureContext {
    const anchors = (): { ca: Buffer } => parseAnchors(this.tls.trustAnchors);
    return (this.#anonymous ??= linkerdContexts().get(undefined, anchors()).context);
  }
}

export function controllerCredentials(tls: ControllerTls): ChannelCredentials {
  return new ControllerCredentials(tls);
}
