import { type ChannelOptions, connectivityState, type experimental } from '@grpc/grpc-js';
import type { Connection, ConnectionState, LoadWatcher } from '../lb/transport';

/** What connections need of the user's channel. */
export interface GrpcChannel {
  readonly helper: experimental.ChannelControlHelper;
  /** The user's own, without the resolver's attributes, which would defeat the subchannel pool. */
  readonly options: ChannelOptions;
  readonly target: experimental.GrpcUri;
  /** What its calls carry unless they, or their route, say otherwise. */
  readonly authority: string;
}

export interface GrpcConnection extends Connection {
  /** Set at least while it is ready. */
  readonly subchannel: experimental.SubchannelInterface | null;
  /** Set if the control plane's TLS secures it, and not the channel's own credentials. */
  readonly hasMeshTls?: boolean | undefined;
  watchLoad(watcher: LoadWatcher): () => void;
}

export const STATES: Record<connectivityState, ConnectionState> = {
  [connectivityState.IDLE]: 'idle',
  [connectivityState.CONNECTING]: 'connecting',
  [connectivityState.READY]: 'ready',
  [connectivityState.TRANSIENT_FAILURE]: 'failed',
  [connectivityState.SHUTDOWN]: 'failed',
};
