import type { Cluster, Discovery, Endpoints } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { ClusterType, EndpointsType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import type { Aggregate } from './aggregate';
import { Grace } from './grace';

/** What a cell needs of its target, or of the aggregate above it. */
export interface CellOwner {
  readonly resources: Resources;
  readonly env: Environment;
  /** Set if the owner finds an aggregate's members itself. */
  readonly flattens?: boolean;
  /** Asks for `refresh` to be called soon. */
  touch(cell: ClusterCell): void;
  /** Whether the newest routes name the cell, rather than only those that they will replace. */
  isWanted(cell: ClusterCell): boolean;
}

/** EDS or DNS. */
interface EndpointSource {
  readonly value: Endpoints | undefined;
  readonly error: XdsError | undefined;
  cancel(): void;
}

/** One cluster of one target. It outlives route tables, so its changes touch nothing else. */
export class ClusterCell implements Subscriber<unknown> {
  /** Unset until it is warm. */
  resolved: ResolvedCluster | undefined;
  /** It was removed a moment ago, and calls wait to see whether the routes follow. */
  paused = false;
  private readonly cluster: Subscription<Cluster>;
  private source: EndpointSource | undefined;
  /** What `source` was opened for, so that a changed cluster can keep it. */
  private sourceKey: string | undefined;
  private aggregate: Aggregate | undefined;
  private grace: Grace | undefined;

  constructor(
    readonly name: string,
    private readonly owner: CellOwner,
  ) {
    this.cluster = owner.resources.subscribe(ClusterType, name, this);
    this.refresh();
  }

  /** Whether it has a value, or an error that is about it and not about the control plane. */
  get settled(): boolean {
    return this.resolved !== undefined && this.resolved.error?.stage !== 'connection';
  }

  /** Whether it is serving something that was removed. */
  get lingering(): boolean {
    return this.grace !== undefined || this.aggregate?.lingering === true;
  }

  changed(): void {
    this.owner.touch(this);
  }

  /** Catches up with the store, and returns whether anything changed. */
  refresh(): boolean {
    const { resolved, paused } = this;
    const cluster = this.cluster.value;
    const found = cluster ? this.resolve(cluster) : this.cluster.error;
    const error = found instanceof XdsError ? found : undefined;

    this.paused = this.aggregate?.paused ?? false;
    if (error?.code !== 'RESOURCE_REMOVED') this.endGrace();
    if (found instanceof XdsError) {
      if (!this.ridesOut(found)) this.fail(found);
    } else if (found) {
      if (!resolved || !isSame(resolved, found)) this.resolved = found;
    } else if (resolved?.error && cluster) {
      // The cluster is back, and its endpoints are on their way.
      this.resolved = undefined;
    }
    return resolved !== this.resolved || paused !== this.paused;
  }

  close(): void {
    this.cluster.cancel();
    this.follow(undefined);
    this.endGrace();
  }

  /** Undefined while something is on its way. */
  private resolve(cluster: Cluster): ResolvedCluster | XdsError | undefined {
    const { name } = this;
    const { discovery } = cluster;
    this.follow(cluster);
    if (discovery.kind === 'aggregate') {
      const members = this.aggregate ? this.aggregate.refresh(cluster) : [];
      return members instanceof XdsError ? members : members && { name, cluster, members };
    }
    const endpoints = discovery.kind === 'static' ? discovery.endpoints : this.source?.value;
    return endpoints ? { name, cluster, endpoints } : this.source?.error;
  }

  private fail(error: XdsError): void {
    this.endGrace();
    if (!this.cluster.value) this.follow(undefined);
    if (this.resolved?.error?.message !== error.message) this.resolved = { name: this.name, error };
  }

  /** Whether to go on with what is serving in spite of `error`. */
  private ridesOut(error: XdsError): boolean {
    if (!this.resolved?.cluster) return false;
    if (error.stage === 'connection') return true;
    if (error.code !== 'RESOURCE_REMOVED') return false;
    this.grace ??= new Grace(this.owner.env.clock, () => this.changed());
    // A make-before-break server removes it once the new routes are ACKed, not once they are warm.
    if (!this.owner.isWanted(this)) return true;
    this.paused = !this.grace.over;
    return this.paused;
  }

  /** Subscribes to what `cluster` depends on, and to nothing else. */
  private follow(cluster: Cluster | undefined): void {
    const { name, owner } = this;
    const discovery = cluster?.discovery;
    const key = discovery && keyOf(discovery);
    if (key === this.sourceKey) return;
    this.sourceKey = key;
    this.source?.cancel();
    this.aggregate?.close();
    this.source = this.aggregate = undefined;
    if (discovery?.kind === 'eds') {
      this.source = owner.resources.subscribe(EndpointsType, discovery.name, this);
    } else if (discovery?.kind === 'aggregate' && !owner.flattens) {
      const { Aggregate } = require('./aggregate') as typeof import('./aggregate');
      this.aggregate = new Aggregate(this, owner);
    } else if (discovery && 'family' in discovery) {
      const { DnsEndpoints } = require('./dns') as typeof import('./dns');
      this.source = new DnsEndpoints(name, discovery, owner.env, () => this.changed());
    }
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }
}

function keyOf(discovery: Discovery): string {
  if ('family' in discovery) return JSON.stringify(discovery);
  return discovery.kind === 'eds' ? `eds ${discovery.name}` : discovery.kind;
}

function isSame(a: ResolvedCluster, b: ResolvedCluster): boolean {
  if (a.cluster !== b.cluster || a.endpoints !== b.endpoints) return false;
  const { members = [] } = a;
  return (
    members.length === (b.members?.length ?? 0) && members.every((m, i) => m === b.members?.[i])
  );
}
