import type { CallCredentials, experimental } from '@grpc/grpc-js';
import type { Socket } from 'node:net';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { wrapConnectors } from '../../rpc/grpc-internals';
import { keepTcpAlive, withSource } from '../../security/dial/tcp';
import { abandon } from '../../security/handshake';
import type { Attempted } from '../../security/handshake-failure';
import type { XdsError } from '../../util/errors';
import { hasOwnTls } from '../credentials';
import { ownTlsFailed } from './failures';
import { applySettings, type TransportPlan } from './transport';

/** A cluster's TLS, or that of a meshed pod. Its methods reject with the errors of `failures`. */
export interface MeshTls {
  /** Equal exactly when a connection made under one will do for the other. */
  readonly key: string;
  readonly attempted: Attempted;
  /** Set while it waits for certificates. */
  readonly obstacle?: XdsError | undefined;
  /** Keeps its certificates, until the returned function is called. */
  hold?(): () => void;
  /** Rejects if there is nothing to shake hands with, so that the endpoint is not even dialled. */
  ready?(): Promise<void>;
  /** @param carriesTls Whether the channel's own TLS follows, in place of HTTP/2. */
  secure(socket: Socket, carriesTls: boolean): Promise<experimental.SecureConnectResult>;
}

export interface ConnectionPlan extends TransportPlan {
  readonly tls?: MeshTls | undefined;
}

export function takeOver(
  subchannel: experimental.SubchannelInterface,
  plan: ConnectionPlan,
): experimental.SubchannelInterface {
  wrapConnectors(subchannel, own => ({
    secureConnector: new LayeredConnector(plan, own, hasOwnTls(subchannel)),
    address: address => withSource(address, plan.settings),
    connected: (original, session) => applySettings(original, session, plan),
  }));
  return subchannel;
}

/**
 * The mesh's TLS, and inside it whatever the channel's own credentials do, as through a sidecar.
 * Insecure credentials do nothing, and others lose none of their checks.
 */
class LayeredConnector implements experimental.SecureConnector {
  hasConnected = false;
  /** grpc-js would leave it open for as long as the server says nothing. */
  private shaking: Socket | undefined;
  private isDestroyed = false;
  private readonly release: (() => void) | undefined;

  constructor(
    private readonly plan: ConnectionPlan,
    private readonly own: experimental.SecureConnector,
    private readonly carriesTls: boolean,
  ) {
    this.release = plan.tls?.hold?.();
  }

  async waitForReady(): Promise<void> {
    await this.plan.tls?.ready?.();
    await this.own.waitForReady();
  }

  async connect(socket: Socket): Promise<experimental.SecureConnectResult> {
    if (this.isDestroyed) throw new Error('the connection is no longer wanted');
    const { tls, settings } = this.plan;
    if (settings.tcpKeepalive) keepTcpAlive(socket, settings.tcpKeepalive);
    this.shaking = socket;
    try {
      const result = await (tls ? this.layer(socket, tls) : this.own.connect(socket));
      this.hasConnected = true;
      return result;
    } finally {
      this.shaking = undefined;
    }
  }

  getCallCredentials(): CallCredentials {
    return this.own.getCallCredentials();
  }

  destroy(): void {
    if (this.isDestroyed) return;
    this.isDestroyed = true;
    this.release?.();
    this.own.destroy();
    if (this.shaking) abandon(this.shaking);
  }

  private async layer(socket: Socket, tls: MeshTls): Promise<experimental.SecureConnectResult> {
    const outer = await tls.secure(socket, this.carriesTls);
    const inner = await this.own.connect(outer.socket).catch(ownTlsFailed);
    if (!(inner instanceof Error) && inner.socket === outer.socket) return outer;
    // Node may crash if the sockets are destroyed inside the inner handshake's own callback.
    await nextTurn();
    if (inner instanceof Error) throw inner;
    return inner;
  }
}
