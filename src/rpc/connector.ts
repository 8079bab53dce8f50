import {
  type CallCredentials,
  connectivityState,
  credentials,
  type experimental,
} from '@grpc/grpc-js';
import type { Socket } from 'node:net';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { ClientTls, Handshake } from '../security/client-tls';
import { sendProxyHeader } from '../security/proxy-header';
import { abandon, keepTcpAlive, type SocketSettings } from '../security/tcp';
import type { Clock } from '../util/clock';
import { messageOf } from '../util/errors';

const NO_CALL_CREDENTIALS = credentials.createEmpty();

/**
 * Secures the sockets that grpc-js dials for one subchannel. Our TLS comes first, and inside it
 * whatever the channel's own credentials do, as through a sidecar. Insecure credentials do nothing,
 * and others lose none of their checks.
 */
export class Connector implements experimental.SecureConnector {
  hasConnected = false;
  private handshake: Handshake | undefined;
  /** grpc-js would leave this socket open for as long as the server says nothing. */
  private shaking: Socket | undefined;
  private isDestroyed = false;

  /** @param carriesTls Whether `own` makes a handshake. */
  constructor(
    private readonly tls: ClientTls | undefined,
    private readonly settings: SocketSettings,
    private readonly own?: experimental.SecureConnector,
    private readonly carriesTls = false,
  ) {
    tls?.retain?.();
  }

  /** grpc-js waits for this before it dials, and reports a rejection as the connection's error. */
  async waitForReady(): Promise<void> {
    await this.tls?.settled?.();
    try {
      this.handshake = this.tls?.prepare();
    } catch (error) {
      throw asPlainError(error);
    }
    await this.own?.waitForReady();
  }

  async connect(socket: Socket): Promise<experimental.SecureConnectResult> {
    // A subchannel that was let go during its backoff still dials, and nothing would close it.
    if (this.isDestroyed) throw new Error('the connection is no longer wanted');
    const { tls, own } = this;
    const { tcpKeepalive, proxyProtocol } = this.settings;
    if (tcpKeepalive) keepTcpAlive(socket, tcpKeepalive);
    this.shaking = socket;
    try {
      if (proxyProtocol) await sendProxyHeader(socket, proxyProtocol);
      const result = await (tls ? this.secure(socket, tls) : own?.connect(socket));
      this.hasConnected = true;
      return result ?? { socket, secure: false };
    } finally {
      this.shaking = this.handshake = undefined;
    }
  }

  getCallCredentials(): CallCredentials {
    return this.own?.getCallCredentials() ?? NO_CALL_CREDENTIALS;
  }

  destroy(): void {
    if (this.isDestroyed) return;
    this.isDestroyed = true;
    this.tls?.release?.();
    this.own?.destroy();
    if (this.shaking) abandon(this.shaking);
  }

  private async secure(plain: Socket, tls: ClientTls): Promise<experimental.SecureConnectResult> {
    const { handshake = tls.prepare(), carriesTls } = this;
    const use = { versions: ['h2'], isGrpc: true, carriesTls };
    const socket = await handshake(plain, use).catch((error: unknown) => {
      throw asPlainError(error);
    });
    const inner = await this.own?.connect(socket).catch(ownTlsFailed);
    // In grpc-js, `secure` only chooses the scheme.
    const isSame = !inner || (!(inner instanceof Error) && inner.socket === socket);
    if (isSame) return { socket, secure: tls.scheme === 'https' };
    // Node may crash if the sockets are destroyed inside the inner handshake's own callback.
    await nextTurn();
    if (inner instanceof Error) throw inner;
    return inner;
  }
}

/** gRPC's backoff protocol gives every attempt to connect this long. */
export const MIN_CONNECT_TIMEOUT_MS = 20_000;

/** How long a socket has for the TLS and HTTP/2 handshakes. */
export interface HandshakeLimit {
  readonly clock: Clock;
  readonly ms: number;
}

/** Ends a socket whose handshakes take too long. Its subchannel then backs off, and dials again. */
export class TimedConnector implements experimental.SecureConnector {
  constructor(
    private readonly inner: experimental.SecureConnector,
    private readonly subchannel: experimental.SubchannelInterface,
    public limit: HandshakeLimit,
  ) {}

  connect(socket: Socket): Promise<experimental.SecureConnectResult> {
    const { subchannel } = this;
    const { clock, ms } = this.limit;
    const timer = clock.after(ms, () => {
      // grpc-js no longer listens to the socket of a subchannel that has been let go.
      socket.on('error', stop).destroy(new Error(`no answer in ${ms / 1000} s`));
    });
    const onState = (): void => {
      if (subchannel.getConnectivityState() === connectivityState.READY) stop();
    };
    const stop = (): void => {
      timer.cancel();
      socket.off('close', stop);
      subchannel.removeConnectivityStateListener(onState);
    };
    socket.on('close', stop);
    subchannel.addConnectivityStateListener(onState);
    return this.inner.connect(socket);
  }

  waitForReady(): Promise<void> {
    return this.inner.waitForReady();
  }

  getCallCredentials(): CallCredentials {
    return this.inner.getCallCredentials();
  }

  destroy(): void {
    this.inner.destroy();
  }
}

const serials = new WeakMap<object, number>();
let lastSerial = 0;

/** Numbers an object, for the key that says which connections may be shared. */
export function serialOf(object: object): number {
  const serial = serials.get(object) ?? ++lastSerial;
  serials.set(object, serial);
  return serial;
}

/** grpc-js passes on only the text of an error, and would put the name of its class before it. */
function asPlainError(cause: unknown): Error {
  return new Error(messageOf(cause), { cause });
}

function ownTlsFailed(error: unknown): Error {
  const { reason = messageOf(error) } = error as { reason?: string };
  return new Error(
    `TLS handshake failed: the mesh's TLS succeeded, but the channel's own TLS inside it did not (${reason}). ` +
      "Unless the server expects both, wrap the channel's credentials in XdsChannelCredentials",
  );
}
