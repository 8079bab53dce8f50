import { type ChannelOptions, connectivityState, type experimental } from '@grpc/grpc-js';
import type { ConnectionListener, LoadWatcher } from '../lb/transport';
import { parseAddress } from '../resources/address';
import { guardSessions } from '../util/http2-session';
import { connectionFailure } from '../util/text';
import { type GrpcChannel, type GrpcConnection, STATES } from './connection';
import { markPlaintext } from './credentials';
import { watchLoad } from './load-stream';

/** A subchannel gives its reason only as it fails, and may be pooled and found again later. */
const lastFailures = new WeakMap<object, string>();

/** Every subchannel that a channel's calls may use is made here. */
export function createSubchannel(
  helper: experimental.ChannelControlHelper,
  address: experimental.SubchannelAddress,
  options: ChannelOptions,
): experimental.SubchannelInterface {
  const subchannel = helper.createSubchannel(address, options);
  markPlaintext(subchannel, options);
  guardSessions(subchannel.getRealSubchannel());
  return subchannel;
}

/** The engine's connection, over a grpc-js subchannel. */
export class SubchannelConnection implements GrpcConnection {
  readonly subchannel: experimental.SubchannelInterface;

  constructor(
    address: string,
    private readonly channel: GrpcChannel,
    private readonly listener: ConnectionListener,
  ) {
    const { helper, options } = channel;
    this.subchannel = createSubchannel(helper, parseAddress(address), options);
    this.subchannel.ref();
    this.subchannel.addConnectivityStateListener(this.onState);
    helper.addChannelzChild(this.subchannel.getChannelzRef());
  }

  connect(): void {
    const state = this.subchannel.getConnectivityState();
    // One from the pool may be in any state.
    if (state === connectivityState.IDLE) this.subchannel.startConnecting();
    else this.report(state);
  }

  watchLoad(watcher: LoadWatcher): () => void {
    return watchLoad(this.subchannel, this.channel.authority, watcher);
  }

  close(): void {
    this.subchannel.removeConnectivityStateListener(this.onState);
    this.channel.helper.removeChannelzChild(this.subchannel.getChannelzRef());
    this.subchannel.unref();
  }

  private readonly onState: experimental.ConnectivityStateListener = (
    real,
    _,
    state,
    __,
    error,
  ) => {
    if (error) lastFailures.set(real.getRealSubchannel(), connectionFailure(error));
    this.report(state);
  };

  private report(state: connectivityState): void {
    const reason = lastFailures.get(this.subchannel.getRealSubchannel());
    this.listener.report(STATES[state], reason ?? 'the last attempt to connect failed');
  }
}
