// Connections that the mesh secures or tunes, whatever credentials and options the channel has.
import { experimental } from '@grpc/grpc-js';
import type { Mesh } from '../../client/mesh';
import type { ConnectionListener, LoadWatcher } from '../../lb/transport';
import { type EndpointTls, forRequests, requestName } from '../../resources/cluster/socket-match';
import type { Endpoint } from '../../resources/model/clusters';
import type { ConnectionSettings } from '../../resources/model/connections';
import { XdsError } from '../../util/errors';
import { type GrpcChannel, type GrpcConnection, openConnection } from '../connection';
import { hasOwnTls, MESH_TLS_OPTION } from '../credentials';
import { ClusterTls } from './cluster-tls';
import { type ConnectionPlan, takeOver } from './connector';
import { explainFailure } from './failures';
import { PeerConnection, PeerTls } from './peer';

/** grpc-js's pool shares a subchannel only between equal options. */
const SETTINGS_OPTION = 'xds-mesh.settings';
const CLIENT_OPTION = 'xds-mesh.client';

interface Wanted {
  readonly endpoint: Endpoint;
  readonly settings: ConnectionSettings | undefined;
  readonly tls: EndpointTls | undefined;
}

/** A client's timers and certificates end with it, so two clients share no connection. */
const clientTokens = new WeakMap<Mesh, object>();

export function openManaged(
  { endpoint, settings, tls }: Wanted,
  mesh: Mesh,
  channel: GrpcChannel,
  listener: ConnectionListener,
): GrpcConnection {
  const { peer, http2Keepalive = settings?.http2Keepalive } = endpoint;
  const plan = { settings: { ...settings, http2Keepalive }, env: mesh.env };
  if (!clientTokens.has(mesh)) clientTokens.set(mesh, {});
  const options = { ...channel.options, [CLIENT_OPTION]: clientTokens.get(mesh) };
  const open = (to: Endpoint, more?: Partial<ConnectionPlan>): GrpcConnection =>
    new ManagedConnection(to, { ...plan, ...more }, { ...channel, options }, listener);
  if (peer) {
    const dialled = { ...endpoint, address: peer.address, additionalAddresses: [] };
    return new PeerConnection(peer, () => open(dialled, { tls: new PeerTls(peer) }), listener);
  }
  if (!tls) return open(endpoint);
  const name = requestName(channel.authority);
  const { autoName } = tls.tls;
  return open(endpoint, {
    tls: new ClusterTls(mesh, forRequests(tls, name)),
    naming: autoName && { name, header: autoName.header, rewrittenHost: endpoint.hostname },
  });
}

/** It is ready only on a socket that is known to have been made by the plan. */
class ManagedConnection implements GrpcConnection {
  private readonly inner: GrpcConnection;
  private readonly release: (() => void) | undefined;

  constructor(
    endpoint: Endpoint,
    private readonly plan: ConnectionPlan,
    channel: GrpcChannel,
    private readonly listener: ConnectionListener,
  ) {
    const { tls, settings, naming } = plan;
    const helper = experimental.createChildChannelControlHelper(channel.helper, {
      createSubchannel: (address, options) =>
        takeOver(channel.helper.createSubchannel(address, options), plan),
    });
    const options = {
      ...channel.options,
      [SETTINGS_OPTION]: JSON.stringify([settings, naming]),
      ...(tls && { [MESH_TLS_OPTION]: tls.key }),
    };
    this.release = tls?.hold?.();
    try {
      this.inner = openConnection(endpoint, { ...channel, helper, options }, this);
    } catch (error) {
      this.release?.();
      throw error;
    }
  }

  get subchannel(): experimental.SubchannelInterface | null {
    return this.inner.subchannel;
  }

  get hasMeshTls(): boolean {
    const { subchannel } = this;
    return this.plan.tls !== undefined && subchannel !== null && !hasOwnTls(subchannel);
  }

  get obstacle(): XdsError | undefined {
    return this.plan.tls?.obstacle;
  }

  report(...[state, reason]: Parameters<ConnectionListener['report']>): void {
    const { tls } = this.plan;
    const isExplained = tls && state === 'failed' && typeof reason === 'string';
    this.listener.report(state, isExplained ? explainFailure(reason, tls.attempted) : reason);
  }

  connect(): void {
    this.inner.connect();
  }

  watchLoad(watcher: LoadWatcher): () => void {
    return this.inner.watchLoad(watcher);
  }

  close(): void {
    this.inner.close();
    this.release?.();
  }
}
