import type { ResolvedCluster } from '../../resources/model/target';
import type { ClusterRef } from '../../upstream/http';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import { type CellOwner, ClusterCell } from '../../watchers/graph/cluster-cell';
import type { Resources } from '../../watchers/store/store';

/** Whatever keeps a cluster subscribed. */
export interface ClusterHolder {
  /** False if it is about to be replaced. */
  readonly isNewest: boolean;
  clusterChanged(cluster: HeldCluster): void;
}

/** A cell, as requests see it. */
export class HeldCluster implements ClusterRef {
  readonly holders = new Set<ClusterHolder>();
  retired = false;
  /** What requests are told while the cell has nothing to say. */
  private verdict: ResolvedCluster | undefined;
  private readonly listeners = new Set<() => void>();

  constructor(readonly cell: ClusterCell) {}

  get name(): string {
    return this.cell.name;
  }

  get resolved(): ResolvedCluster | undefined {
    return this.cell.resolved ?? this.verdict;
  }

  get paused(): boolean {
    return this.cell.paused;
  }

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => void this.listeners.delete(listener);
  }

  /** Fails its requests rather than have them wait, until the cell is warm. */
  stopWaiting(error: XdsError): void {
    this.verdict = { name: this.name, error };
    this.notify();
  }

  notify(): void {
    if (this.cell.resolved) this.verdict = undefined;
    for (const listener of [...this.listeners]) if (this.listeners.has(listener)) listener();
  }
}

/** One cell for each cluster, for as long as anything holds it. */
export class ClusterPool implements CellOwner {
  private readonly clusters = new Map<string, HeldCluster>();
  /** Set while a flush is due. */
  private touched: Set<ClusterCell> | undefined;

  constructor(
    readonly resources: Resources,
    readonly env: Environment,
  ) {}

  hold(name: string, holder: ClusterHolder): HeldCluster {
    const cluster = this.clusters.get(name) ?? new HeldCluster(new ClusterCell(name, this));
    this.clusters.set(name, cluster);
    cluster.holders.add(holder);
    return cluster;
  }

  /** It is closed a moment later, so one that passes between holders keeps its connections. */
  release(cluster: HeldCluster, holder: ClusterHolder): void {
    cluster.holders.delete(holder);
    if (cluster.holders.size === 0 || cluster.cell.lingering) this.touch(cluster.cell);
  }

  touch(cell: ClusterCell): void {
    if (!this.touched) queueMicrotask(() => this.flush());
    (this.touched ??= new Set()).add(cell);
  }

  isWanted({ name }: ClusterCell): boolean {
    for (const holder of this.clusters.get(name)?.holders ?? []) if (holder.isNewest) return true;
    return false;
  }

  private flush(): void {
    const touched = this.touched ?? [];
    this.touched = undefined;
    for (const cell of touched) {
      const cluster = this.clusters.get(cell.name);
      if (cluster?.cell !== cell) continue;
      if (cluster.holders.size === 0) {
        this.clusters.delete(cell.name);
        cell.close();
        cluster.retired = true;
        cluster.notify();
      } else if (cell.refresh()) {
        cluster.notify();
        for (const holder of [...cluster.holders]) holder.clusterChanged(cluster);
      }
    }
  }
}
