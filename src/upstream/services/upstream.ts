// The two ways to find a filter's service: as a cluster, or as a gRPC target.
import { ChannelCredentials } from '@grpc/grpc-js';
import type { Mesh } from '../../client/mesh';
import { type BalancerOwner, ClusterBalancer } from '../../lb/cluster-balancer';
import type { Lease } from '../../lb/lease';
import type { Attempt } from '../../lb/member';
import type { ClusterServices } from '../../lb/services';
import type { ConnectionListener, ConnectionState } from '../../lb/transport';
import { tlsFor } from '../../resources/cluster/socket-match';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import { clusterTarget } from '../../rpc/cluster-target';
import { createServerCredentials } from '../../rpc/credentials';
import { ClusterCredentials } from '../../rpc/credentials/cluster';
import type { ServerConfig } from '../../rpc/server-config';
import type { Environment } from '../../util/environment';
import { messageOf, type XdsError } from '../../util/errors';
import { type CellOwner, ClusterCell } from '../../watchers/graph/cluster-cell';
import type { Resources } from '../../watchers/store/store';
import { type DialOwner, ServiceConnection } from './connection';

const CONNECT_TIMEOUT_MS = 5000;

export interface UpstreamOwner extends DialOwner {
  readonly mesh: Mesh;
  /** A call that was told to wait may now get an answer. */
  changed(): void;
}

export interface Upstream {
  /** Undefined is "wait". */
  pick(attempt: Attempt): Lease<ServiceConnection> | ServiceConnection | Error | undefined;
  close(): void;
}

/** A cluster of any kind, with its policy, limits and TLS. */
export class ClusterUpstream implements Upstream, CellOwner, BalancerOwner<ServiceConnection> {
  readonly resources: Resources;
  readonly env: Environment;
  readonly services: ClusterServices;
  private readonly cell: ClusterCell;
  private readonly balancer: ClusterBalancer<ServiceConnection>;
  private closed = false;

  constructor(
    name: string,
    private readonly authority: string,
    private readonly owner: UpstreamOwner,
  ) {
    this.resources = owner.mesh.resources;
    this.env = owner.mesh.env;
    this.services = owner.mesh.services;
    this.cell = new ClusterCell(name, this);
    this.balancer = new ClusterBalancer(this);
    this.balancer.update(this.cell.resolved);
  }

  pick(attempt: Attempt): Lease<ServiceConnection> | XdsError | undefined {
    return this.balancer.pick(attempt);
  }

  touch(): void {
    queueMicrotask(() => {
      if (!this.closed && this.cell.refresh()) this.balancer.update(this.cell.resolved);
    });
  }

  isWanted(): boolean {
    return true;
  }

  balancerChanged(): void {
    this.owner.changed();
    // Until its state is read, a balancer tells of no further change.
    queueMicrotask(() => void this.balancer.state);
  }

  open(
    endpoint: Endpoint,
    { security, connectTimeoutMs }: Cluster,
    listener: ConnectionListener,
    locality: Locality,
  ): ServiceConnection {
    const wanted = security && tlsFor(security, endpoint, locality);
    const handle = wanted && this.owner.mesh.certificates.open(wanted.tls, 'client');
    const addresses = [endpoint.address, ...endpoint.additionalAddresses];
    const dial = {
      ...clusterTarget({ addresses, family: 'all', authority: this.authority }, 0),
      credentials: handle
        ? new ClusterCredentials(handle, wanted)
        : ChannelCredentials.createInsecure(),
      timeoutMs: connectTimeoutMs,
      closed: () => handle?.close(),
    };
    return new ServiceConnection(dial, this.owner, listener);
  }

  close(): void {
    this.closed = true;
    this.balancer.update(undefined);
    this.cell.close();
  }
}

export class TargetUpstream implements Upstream, ConnectionListener {
  private readonly connection: ServiceConnection;
  private ready = false;
  /** Lasts until it is ready again, so that calls do not wait on each new attempt. */
  private failure: Error | undefined;

  constructor(
    config: ServerConfig,
    private readonly owner: UpstreamOwner,
  ) {
    const credentials = createServerCredentials(config, owner.mesh.env);
    const dial = { uri: config.uri, credentials, timeoutMs: CONNECT_TIMEOUT_MS };
    this.connection = new ServiceConnection(dial, owner, this);
  }

  pick(): ServiceConnection | Error | undefined {
    if (this.ready) return this.connection;
    if (!this.failure) this.connection.connect();
    return this.failure;
  }

  report(state: ConnectionState, reason?: string | XdsError): void {
    this.ready = state === 'ready';
    if (this.ready) this.failure = undefined;
    else if (state === 'failed') this.failure = new Error(messageOf(reason));
    else if (this.failure) this.connection.connect();
    this.owner.changed();
  }

  close(): void {
    this.connection.close();
  }
}
