import { type ChannelOptions, connectivityState, experimental, Metadata } from '@grpc/grpc-js';
import type { Connection, ConnectionListener, ConnectionState, LoadWatcher } from '../lb/transport';
import { parseAddress } from '../resources/address';
import { addressesOf } from '../resources/cluster/endpoints';
import { tlsFor } from '../resources/cluster/socket-match';
import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { AlpnOverrides } from '../resources/model/tls';
import { type HandshakeLimit, MIN_CONNECT_TIMEOUT_MS } from '../rpc/connector';
import {
  guardTransports,
  limitHandshakes,
  markPlaintext,
  whyUnusable,
} from '../rpc/grpc-internals';
import type { TlsOwner } from '../security/dialer';
import type { Principals } from '../security/peer-certificate';
import { direct } from '../util/direct';
import { connectionFailure } from '../util/text';
import { watchLoad } from './load-stream';

/** It marks a channel that `auto` has taken over, whose call credentials go wherever they did before. */
export const ORDINARY_TARGET_OPTION = 'xds-mesh.ordinary-target';

/** What connections need of the user's channel. */
export interface GrpcChannel {
  readonly helper: experimental.ChannelControlHelper;
  /** The user's options, without the resolver's attributes, which would defeat the pool. */
  readonly options: ChannelOptions;
  readonly target: experimental.GrpcUri;
  /** What its calls carry unless they, or their route, say otherwise. */
  readonly authority: string;
}

/** The channel, as it connects to one cluster. */
export interface ClusterChannel extends GrpcChannel {
  readonly handshake: HandshakeLimit;
  readonly alpn: AlpnOverrides | undefined;
}

export interface GrpcConnection extends Connection {
  /** It is set at least while the connection is ready. */
  readonly subchannel: experimental.SubchannelInterface | null;
  /** Whether the control plane's TLS secures it, and not the channel's own credentials. */
  readonly hasMeshTls?: boolean | undefined;
  readonly principals?: Principals | undefined;
  watchLoad(watcher: LoadWatcher): () => void;
}

const STATES: Record<connectivityState, ConnectionState> = {
  [connectivityState.IDLE]: 'idle',
  [connectivityState.CONNECTING]: 'connecting',
  [connectivityState.READY]: 'ready',
  [connectivityState.TRANSIENT_FAILURE]: 'failed',
  [connectivityState.SHUTDOWN]: 'failed',
};

/** A subchannel whose private members are not as we expect them is never reported as ready. */
function reportState(
  listener: ConnectionListener,
  subchannel: experimental.SubchannelInterface | null,
  state: connectivityState,
  reason: string,
): void {
  const problem = state === connectivityState.READY && subchannel && whyUnusable(subchannel);
  if (problem) listener.report('failed', problem);
  else listener.report(STATES[state], reason);
}

/** A subchannel gives its reason only as it fails, and may be pooled and found again later. */
const lastFailures = new WeakMap<object, string>();

/** Every subchannel that a channel's calls may use is made here. */
function createSubchannel(
  { helper, handshake }: ClusterChannel,
  address: experimental.SubchannelAddress,
  options: ChannelOptions,
): experimental.SubchannelInterface {
  const subchannel = helper.createSubchannel(direct(address), options);
  if (!options[ORDINARY_TARGET_OPTION]) markPlaintext(subchannel, options);
  guardTransports(subchannel);
  limitHandshakes(subchannel, handshake);
  return subchannel;
}

/** The engine's connection, over a grpc-js subchannel. */
class SubchannelConnection implements GrpcConnection {
  readonly subchannel: experimental.SubchannelInterface;

  constructor(
    address: string,
    private readonly channel: ClusterChannel,
    private readonly listener: ConnectionListener,
  ) {
    const { helper, options } = channel;
    this.subchannel = createSubchannel(channel, parseAddress(address), options);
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

  private readonly onState: experimental.ConnectivityStateListener = (...change) => {
    const [, , state, , error] = change;
    if (error) lastFailures.set(this.subchannel.getRealSubchannel(), connectionFailure(error));
    this.report(state);
  };

  private report(state: connectivityState): void {
    const { listener, subchannel } = this;
    const reason = lastFailures.get(subchannel.getRealSubchannel());
    reportState(listener, subchannel, state, reason ?? 'the last attempt to connect failed');
  }
}

/** The connection to an endpoint with several addresses: the first of them to answer (gRFC A61). */
class RacingConnection implements GrpcConnection {
  subchannel: experimental.SubchannelInterface | null = null;
  private readonly leaf: experimental.LeafLoadBalancer;
  private closed = false;

  constructor(
    endpoint: Endpoint,
    private readonly channel: ClusterChannel,
    listener: ConnectionListener,
  ) {
    const helper = experimental.createChildChannelControlHelper(channel.helper, {
      createSubchannel: (address, options) => createSubchannel(channel, address, options),
      updateState: (state, picker, error) => {
        if (this.closed) return;
        const isReady = state === connectivityState.READY;
        const args = { metadata: new Metadata(), extraPickInfo: {} };
        this.subchannel = isReady ? picker.pick(args).subchannel : null;
        const report = (): void =>
          reportState(listener, this.subchannel, state, connectionFailure(error ?? ''));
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

/** A connection with the TLS and the settings that the endpoint or its cluster asks for. */
export function openEndpoint(
  { endpoint, cluster, locality }: { endpoint: Endpoint; cluster: Cluster; locality: Locality },
  owner: TlsOwner,
  { helper, options, target, authority }: GrpcChannel,
  listener: ConnectionListener,
  alpn?: AlpnOverrides,
): GrpcConnection {
  const { security, connection, connectTimeoutMs } = cluster;
  const ms = Math.max(connectTimeoutMs, MIN_CONNECT_TIMEOUT_MS);
  const handshake = { clock: owner.env.clock, ms };
  const channel = { helper, options, target, authority, handshake, alpn };
  const tls = security && tlsFor(security, endpoint, locality);
  if (!tls && !connection && !endpoint.peer && !endpoint.http2Keepalive) {
    return openConnection(endpoint, channel, listener);
  }
  const { openManaged } = require('./managed') as typeof import('./managed');
  return openManaged(endpoint, connection, tls, owner, channel, listener);
}

/** A connection as grpc-js makes it. */
export function openConnection(
  endpoint: Endpoint,
  channel: ClusterChannel,
  listener: ConnectionListener,
): GrpcConnection {
  return endpoint.additionalAddresses.length === 0
    ? new SubchannelConnection(endpoint.address, channel, listener)
    : new RacingConnection(endpoint, channel, listener);
}
