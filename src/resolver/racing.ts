import { connectivityState, experimental, Metadata } from '@grpc/grpc-js';
import type { ConnectionListener, LoadWatcher } from '../lb/transport';
import { parseAddress } from '../resources/address';
import { addressesOf } from '../resources/cluster/endpoints';
import type { Endpoint } from '../resources/model/clusters';
import { connectionFailure } from '../util/text';
import { type GrpcChannel, type GrpcConnection, STATES } from './connection';
import { watchLoad } from './load-stream';

/** The connection to an endpoint with several addresses: the first of them to answer (gRFC A61). */
export class RacingConnection implements GrpcConnection {
  subchannel: experimental.SubchannelInterface | null = null;
  private readonly leaf: experimental.LeafLoadBalancer;
  private closed = false;

  constructor(
    endpoint: Endpoint,
    private readonly channel: GrpcChannel,
    listener: ConnectionListener,
  ) {
    const helper = experimental.createChildChannelControlHelper(channel.helper, {
      updateState: (state, picker, error) => {
        if (this.closed) return;
        const isReady = state === connectivityState.READY;
        const args = { metadata: new Metadata(), extraPickInfo: {} };
        this.subchannel = isReady ? picker.pick(args).subchannel : null;
        const report = (): void => listener.report(STATES[state], connectionFailure(error ?? ''));
        // Reporting `idle` brings a `connect`, which the leaf cannot take in mid-change.
        if (state !== connectivityState.IDLE) return report();
        listener.report('connecting');
        queueMicrotask(() => {
          if (!this.closed && this.leaf.getConnectivityState() === state) report();
        });
      },
      requestReresolution: () => undefined,
    });
    const addresses = addressesOf(endpoint).map(parseAddress);
    this.leaf = new experimental.LeafLoadBalancer({ addresses }, helper, channel.options, '');
  }

  connect(): void {
    if (this.leaf.getConnectivityState() === connectivityState.IDLE) this.leaf.startConnecting();
  }

  watchLoad(watcher: LoadWatcher): () => void {
    return watchLoad(this.subchannel, this.channel.authority, watcher);
  }

  close(): void {
    this.closed = true;
    this.leaf.destroy();
  }
}
