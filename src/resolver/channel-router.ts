import { connectivityState, type experimental } from '@grpc/grpc-js';
import { type BalancerOwner, ClusterBalancer } from '../lb/cluster-balancer';
import type { ClusterServices } from '../lb/services';
import type { ConnectionListener } from '../lb/transport';
import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { OwnTls } from '../resources/model/health-checks';
import { ownTlsOf } from '../rpc/grpc-internals';
import type { UpstreamContext } from '../upstream/cluster';
import type { Environment } from '../util/environment';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import type { KeyedRequest, Scopes } from '../watchers/graph/scopes';
import type { TargetHandle } from '../watchers/graph/target';
import {
  type GrpcChannel,
  type GrpcConnection,
  openEndpoint,
  ORDINARY_TARGET_OPTION,
} from './connection';
import { type PickSource, XdsPicker } from './picker';
import { Router } from './route-plan';

type Balancer = ClusterBalancer<GrpcConnection>;

/**
 * One active channel's side of a target: a balancer for each cluster in use, behind one picker.
 * grpc-js queues the calls that must wait, so it needs no `Upstream` around each balancer.
 */
export class ChannelRouter implements PickSource, BalancerOwner<GrpcConnection> {
  /** It is unset while there are no routes, and when they are scoped. */
  router: Router | undefined;
  private readonly balancers = new Map<ClusterCell, Balancer>();
  /** Any one balancer that is ready, which is all that the channel's state needs. */
  private ready: Balancer | undefined;
  private readonly picker = new XdsPicker(this);
  /** Set while a new state is due to be published. */
  private changed: Balancer[] | undefined;
  private probing: NodeJS.Immediate | undefined;
  private scopes: Scopes | undefined;
  private closed = false;

  constructor(
    readonly handle: TargetHandle,
    private readonly context: UpstreamContext,
    readonly channel: GrpcChannel,
  ) {
    this.targetChanged([]);
  }

  get env(): Environment {
    return this.context.env;
  }

  get services(): ClusterServices {
    return this.context.services;
  }

  get ownTls(): OwnTls | undefined {
    return ownTlsOf(this.channel);
  }

  targetChanged(cells: readonly ClusterCell[]): void {
    const { target } = this.handle;
    const { table, scopes } = target;
    if (table !== this.router?.table || scopes !== this.scopes) {
      this.router = table && Router.of(table);
      this.scopes = scopes;
      for (const cell of this.balancers.keys()) if (!target.serves(cell)) this.retire(cell);
    }
    for (const cell of cells) {
      if (target.serves(cell)) this.balancers.get(cell)?.update(cell.resolved);
      else this.retire(cell);
    }
    this.balancerChanged();
  }

  /** Gives undefined while the call has no routes. */
  routerFor(call: KeyedRequest): Router | undefined {
    if (this.router) return this.router;
    const { table } = this.handle.target.routingFor(call);
    return table && Router.of(table);
  }

  /** A cluster connects when it is first needed. */
  balancerFor(cell: ClusterCell): Balancer {
    let balancer = this.balancers.get(cell);
    if (!balancer) {
      this.balancers.set(cell, (balancer = new ClusterBalancer(this)));
      balancer.update(cell.resolved);
    }
    return balancer;
  }

  open(
    endpoint: Endpoint,
    cluster: Cluster,
    listener: ConnectionListener,
    locality: Locality,
  ): GrpcConnection {
    const alpn = this.router?.table.http.alpn;
    return openEndpoint(
      { endpoint, cluster, locality },
      this.context,
      this.channel,
      listener,
      alpn,
    );
  }

  balancerChanged(balancer?: Balancer): void {
    if (!this.changed) process.nextTick(() => this.publish());
    this.changed ??= [];
    if (balancer) this.changed.push(balancer);
  }

  close(): void {
    this.closed = true;
    clearImmediate(this.probing);
    for (const cell of this.balancers.keys()) this.retire(cell);
  }

  private retire(cell: ClusterCell): void {
    const balancer = this.balancers.get(cell);
    this.balancers.delete(cell);
    balancer?.update(undefined);
  }

  /** Publishing also makes grpc-js pick again for every call that is waiting. */
  private publish(): void {
    // Reading a state can add to the list.
    for (const balancer of this.changed ?? []) {
      if (balancer.state === 'ready') this.ready ??= balancer;
      else if (balancer === this.ready) {
        this.ready = [...this.balancers.values()].find(({ state }) => state === 'ready');
      }
    }
    this.changed = undefined;
    if (this.closed) return;
    const state = this.state();
    if (state === connectivityState.CONNECTING) this.probing ??= setImmediate(() => this.probe());
    this.channel.helper.updateState(state, this.picker, null);
  }

  private state(): connectivityState {
    // An application's channel to its sidecar is ready whatever has become of the endpoints.
    const hasSidecar = this.env.podAddress && ORDINARY_TARGET_OPTION in this.channel.options;
    if (this.ready ?? (hasSidecar && this.router)) return connectivityState.READY;
    const { table, scopes, error } = this.handle.target;
    if (error) return connectivityState.TRANSIENT_FAILURE;
    const cells = (table ?? scopes)?.cells;
    if (!cells || cells.size > this.balancers.size || scopes?.settled === false) {
      return connectivityState.CONNECTING;
    }
    // There is nothing to connect to until a call says which scope it wants.
    if (cells.size === 0 && scopes?.hasDormant) return connectivityState.READY;
    for (const { state } of this.balancers.values()) {
      if (state !== 'failed') return connectivityState.CONNECTING;
    }
    return connectivityState.TRANSIENT_FAILURE;
  }

  /** Lets a channel become READY with no call to lead the way, by trying its clusters in turn. */
  private probe(): void {
    this.probing = undefined;
    if (this.ready) return;
    for (const [{ resolved }, { state }] of this.balancers) {
      if (resolved && state === 'connecting') return;
    }
    for (const cell of (this.router?.table ?? this.scopes)?.cells.values() ?? []) {
      const balancer = cell.resolved && this.balancerFor(cell);
      if (balancer && balancer.state !== 'failed') return balancer.wake();
    }
  }
}

export const BALANCER_NAME = 'xds_mesh';

export interface BalancerHost {
  attach(helper: experimental.ChannelControlHelper): void;
}

/** grpc-js neither copies nor serialises a resolver's config, so it can carry a live object. */
export class XdsBalancerConfig implements experimental.TypedLoadBalancingConfig {
  constructor(readonly host: BalancerHost) {}

  static createFromJson(config: unknown): XdsBalancerConfig {
    if (config instanceof XdsBalancerConfig) return config;
    throw new Error(`${BALANCER_NAME} cannot be named in a service config; dial an xds: target`);
  }

  getLoadBalancerName(): string {
    return BALANCER_NAME;
  }

  toJsonObject(): object {
    return { [BALANCER_NAME]: {} };
  }
}

/** The load balancer that grpc-js builds. It only hands the channel's helper to our resolver. */
export class XdsBalancer implements experimental.LoadBalancer {
  constructor(private readonly helper: experimental.ChannelControlHelper) {}

  updateAddressList(_: unknown, config: XdsBalancerConfig): boolean {
    config.host.attach(this.helper);
    return true;
  }

  exitIdle(): void {
    // Clusters connect as calls need them.
  }

  resetBackoff(): void {
    // grpc-js gives a balancer no way to reset a subchannel's backoff.
  }

  destroy(): void {
    // The resolver is destroyed in the same breath, and it owns the connections.
  }

  getTypeName(): string {
    return BALANCER_NAME;
  }
}
