// gRPC to an endpoint that has an identity.
import type { Socket } from 'node:net';
import type { experimental } from '@grpc/grpc-js';
import type { ConnectionListener, LoadWatcher } from '../../lb/transport';
import type { MeshedPeer } from '../../resources/model/peer';
import { XdsError } from '../../util/errors';
import type { GrpcConnection } from '../connection';
import type { MeshTls } from './connector';
import { unavailable } from './failures';

export class PeerTls implements MeshTls {
  readonly attempted = { tls: { identity: true } };
  readonly key: string;

  constructor(private readonly peer: MeshedPeer) {
    this.key = peer.key;
  }

  async secure(socket: Socket, carriesTls: boolean): Promise<experimental.SecureConnectResult> {
    try {
      const secured = await this.peer.secure(socket, carriesTls ? undefined : 'http2');
      // `secure` only chooses the scheme, and an application behind a sidecar is handed plaintext.
      return { socket: secured, secure: false };
    } catch (error) {
      if (!(error instanceof XdsError)) throw error;
      throw error.code === 'HANDSHAKE_FAILED' ? new Error(error.message) : unavailable(error);
    }
  }
}

/** It has a subchannel only while we have a certificate. */
export class PeerConnection implements GrpcConnection {
  private inner: GrpcConnection | undefined;
  private readonly unsubscribe: () => void;

  constructor(
    private readonly peer: MeshedPeer,
    private readonly open: () => GrpcConnection,
    private readonly listener: ConnectionListener,
  ) {
    this.unsubscribe = peer.certificate.onChange(() => {
      if (!this.inner || this.obstacle) this.connect();
    });
  }

  get subchannel(): experimental.SubchannelInterface | null {
    return this.inner?.subchannel ?? null;
  }

  get hasMeshTls(): boolean | undefined {
    return this.inner?.hasMeshTls;
  }

  get obstacle(): XdsError | undefined {
    const current = this.peer.certificate.current();
    return current instanceof XdsError ? current : undefined;
  }

  connect(): void {
    const { obstacle } = this;
    if (!obstacle) return (this.inner ??= this.open()).connect();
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
}
