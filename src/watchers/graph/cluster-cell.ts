import type { Cluster } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { ClusterType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import { isOutage, XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import type { Aggregate } from './aggregate';
import { ClusterSource, type Found } from './cluster-source';
import { Grace } from './grace';

/** What a cell needs of its target, or of the aggregate above it. */
export interface CellOwner {
  readonly resources: Resources;
  readonly env: Environment;
  /** Whether calls go to the cell. Set only by an aggregate, which flattens those beneath it. */
  isLeaf?(cell: ClusterCell): boolean;
  /** Asks for `refresh` to be called soon. */
  touch(cell: ClusterCell): void;
  /** Whether the newest routes name the cell, rather than only those that they will replace. */
  isWanted(cell: ClusterCell): boolean;
}

/** One cluster of one target. It outlives route tables, so its changes touch nothing else. */
export class ClusterCell implements Subscriber<unknown> {
  /** Unset until it is warm. */
  resolved: ResolvedCluster | undefined;
  /** It was removed a moment ago, and calls wait to see whether the routes follow. */
  paused = false;
  private readonly cluster: Subscription<Cluster>;
  private serving: ClusterSource | undefined;
  /** Set while a cluster that has changed its type or its source of endpoints is warming. */
  private next: ClusterSource | undefined;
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
    return this.resolved !== undefined && !isOutage(this.resolved.error);
  }

  /** Whether the Cluster has arrived, though its endpoints may not have. */
  get exists(): boolean {
    return this.cluster.value !== undefined;
  }

  /** Whether it is serving something that was removed. */
  get lingering(): boolean {
    return this.grace !== undefined || this.serving?.aggregate?.lingering === true;
  }

  /** The names beneath it, if it is an aggregate or is becoming one. */
  get branches(): readonly string[] | undefined {
    for (const cluster of [this.next?.cluster, this.resolved?.cluster]) {
      if (cluster?.discovery.kind === 'aggregate') return cluster.discovery.clusters;
    }
    return undefined;
  }

  /** Whether the newest routes and the newest version of the cluster lead to `aggregate`. */
  wants(aggregate: Aggregate): boolean {
    return (this.next ?? this.serving)?.aggregate === aggregate && this.owner.isWanted(this);
  }

  changed(): void {
    this.owner.touch(this);
  }

  /** Catches up with the store, and returns whether anything changed. */
  refresh(): boolean {
    const { resolved, paused } = this;
    const cluster = this.cluster.value;
    this.follow(cluster);
    const found = this.read();
    const sourceError = found instanceof XdsError ? found : undefined;
    const error = (cluster ? undefined : this.cluster.error) ?? sourceError;

    this.paused = this.serving?.aggregate?.paused ?? false;
    if (!isRemoval(error)) this.endGrace();
    if (error && !(isRemoval(error) && this.canServe(found) && this.ridesOutRemoval())) {
      this.fail(error);
    } else if (!found) {
      // A cluster that is back has no error, though its endpoints are still on their way.
      if (cluster) this.resolved = undefined;
    } else if (!(found instanceof XdsError) && !(resolved && isSame(resolved, found))) {
      this.resolved = found;
    }
    return resolved !== this.resolved || paused !== this.paused;
  }

  close(): void {
    this.cluster.cancel();
    this.follow(undefined);
    this.serve(undefined);
    this.endGrace();
  }

  /** Subscribes to what `cluster` depends on, besides what is serving. */
  private follow(cluster: Cluster | undefined): void {
    const { next, serving } = this;
    if (cluster && next?.adopt(cluster)) return;
    const isNew = cluster && !serving?.adopt(cluster);
    this.next = isNew ? new ClusterSource(cluster, this, this.owner, serving) : undefined;
    next?.close();
  }

  /**
   * The old source serves, and is kept up to date, until the next is warm or the old has lapsed.
   */
  private read(): Found {
    const { next } = this;
    const old = this.serving?.read();
    if (!next) return old;
    const found = next.read();
    // A member that becomes an aggregate is warm once its own members have taken its place.
    const isWarm =
      found instanceof XdsError
        ? !isOutage(found)
        : found && !(found.members && this.owner.isLeaf?.(this));
    if (!isWarm && this.canServe(old)) return old;
    this.next = undefined;
    this.serve(next);
    return found;
  }

  /** Endpoints that were removed may be used a little longer, but not those that expired. */
  private canServe(found: Found): boolean {
    if (!found || !this.resolved?.cluster) return false;
    return !(found instanceof XdsError) || isRemoval(found);
  }

  private serve(source: ClusterSource | undefined): void {
    this.serving?.close();
    this.serving = source;
  }

  private fail(error: XdsError): void {
    this.endGrace();
    this.paused = false;
    if (!this.cluster.value) this.serve(undefined);
    if (this.resolved?.error?.message !== error.message) this.resolved = { name: this.name, error };
  }

  private ridesOutRemoval(): boolean {
    this.grace ??= new Grace(this.owner.env.clock, () => this.changed());
    // A make-before-break server removes it once its successor is ACKed, not once that is warm.
    if (this.next || !this.owner.isWanted(this)) return true;
    this.paused = !this.grace.over;
    return this.paused;
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }
}

function isRemoval(error: XdsError | undefined): boolean {
  return error?.code === 'RESOURCE_REMOVED';
}

function isSame(a: ResolvedCluster, b: ResolvedCluster): boolean {
  if (a.cluster !== b.cluster || a.endpoints !== b.endpoints) return false;
  const { members = [] } = a;
  return (
    members.length === (b.members?.length ?? 0) && members.every((m, i) => m === b.members?.[i])
  );
}
