// gRPC to an endpoint that has an identity, whatever credentials the channel was given.
import type { Socket } from 'node:net';
import type { CallCredentials, experimental } from '@grpc/grpc-js';
import type { ConnectionListener, LoadWatcher } from '../../lb/transport';
import type { MeshedPeer } from '../../resources/model/peer';
import { abandon } from '../../security/handshake';
import { XdsError } from '../../util/errors';
import type { GrpcChannel, GrpcConnection } from '../connection';
import { type ConnectorSource, TLS_OPTION } from '../credentials';
import { SubchannelConnection } from '../subchannel';
import { explainFailure, unavailable } from './failures';

/** The pool shares a subchannel only between equal options, and so never between identities. */
const PEER_OPTION = 'xds-mesh.peer';

/** Keeps XdsChannelCredentials from its fallback, which may hold back call credentials. */
const NO_FALLBACK: ConnectorSource = {
  createConnector: callCredentials => ({
    waitForReady: () => Promise.resolve(),
    connect: () => Promise.reject(new Error('this connector is not for use')),
    getCallCredentials: () => callCredentials,
    destroy: () => undefined,
  }),
};

class PeerConnector implements experimental.SecureConnector {
  /** grpc-js would leave it open for as long as the server says nothing. */
  private shaking: Socket | undefined;
  private destroyed = false;

  constructor(
    private readonly peer: MeshedPeer,
    private readonly replaced: experimental.SecureConnector,
  ) {}

  waitForReady(): Promise<void> {
    return Promise.resolve();
  }

  async connect(socket: Socket): Promise<experimental.SecureConnectResult> {
    if (this.destroyed) throw new Error('the connection is no longer wanted');
    this.shaking = socket;
    try {
      // `secure` only chooses the scheme, and an application behind a sidecar is handed plaintext.
      return { socket: await this.peer.secure(socket, 'http2'), secure: false };
    } catch (error) {
      if (!(error instanceof XdsError)) throw error;
      throw error.code === 'HANDSHAKE_FAILED' ? new Error(error.message) : unavailable(error);
    } finally {
      this.shaking = undefined;
    }
  }

  getCallCredentials(): CallCredentials {
    return this.replaced.getCallCredentials();
  }

  destroy(): void {
    this.destroyed = true;
    this.replaced.destroy();
    if (this.shaking) abandon(this.shaking);
  }
}

/**
 * grpc-js lets a balancer choose no credentials, so the connector of a subchannel that has not yet
 * connected is replaced. Throws if it isn't there, rather than let the channel's own be used.
 */
function takeOver(subchannel: experimental.SubchannelInterface, peer: MeshedPeer): void {
  const real = subchannel.getRealSubchannel() as unknown as {
    secureConnector?: experimental.SecureConnector;
  };
  if (!real.secureConnector) {
    const problem = 'this version of @grpc/grpc-js cannot be made to use mutual TLS; install 1.14';
    throw new XdsError('HANDSHAKE_FAILED', problem);
  }
  if (real.secureConnector instanceof PeerConnector) return;
  real.secureConnector = new PeerConnector(peer, real.secureConnector);
}

/** It has a subchannel only while we have a certificate. */
export class PeerConnection implements GrpcConnection {
  private inner: GrpcConnection | undefined;
  private readonly unsubscribe: () => void;

  constructor(
    private readonly peer: MeshedPeer,
    private readonly channel: GrpcChannel,
    private readonly listener: ConnectionListener,
  ) {
    this.unsubscribe = peer.certificate.onChange(() => {
      if (!this.inner || this.obstacle) this.connect();
    });
  }

  get subchannel(): experimental.SubchannelInterface | null {
    return this.inner?.subchannel ?? null;
  }

  get obstacle(): XdsError | undefined {
    const current = this.peer.certificate.current();
    return current instanceof XdsError ? current : undefined;
  }

  connect(): void {
    let { obstacle } = this;
    try {
      if (!obstacle) this.inner ??= this.open();
    } catch (error) {
      if (!(error instanceof XdsError)) throw error;
      obstacle = error;
    }
    if (!obstacle) return this.inner?.connect();
    this.inner?.close();
    this.inner = undefined;
    if (this.peer.certificate.isSettled) this.listener.report('failed', obstacle);
  }

  watchLoad(watcher: LoadWatcher): () => void {
    return this.inner?.watchLoad(watcher) ?? (() => undefined);
  }

  close(): void {
    this.unsubscribe();
    this.inner?.close();
  }

  private open(): GrpcConnection {
    const { peer, channel, listener } = this;
    const options = { ...channel.options, [TLS_OPTION]: NO_FALLBACK, [PEER_OPTION]: peer.key };
    const report: ConnectionListener['report'] = (state, reason) =>
      listener.report(
        state,
        state === 'failed' && typeof reason === 'string'
          ? explainFailure(reason, { tls: { identity: true } })
          : reason,
      );
    const inner = new SubchannelConnection(peer.address, { ...channel, options }, { report });
    try {
      takeOver(inner.subchannel, peer);
    } catch (error) {
      inner.close();
      throw error;
    }
    return inner;
  }
}
