import type { Cluster, Endpoints } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { ClusterType, EndpointsType } from '../../resources/types';
import type { Clock } from '../../util/clock';
import type { XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import { Grace } from './grace';

/** What a cell needs of its target. */
export interface CellOwner {
  readonly resources: Resources;
  readonly clock: Clock;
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
  private endpoints: Subscription<Endpoints> | undefined;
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
    return this.grace !== undefined;
  }

  changed(): void {
    this.owner.touch(this);
  }

  /** Catches up with the store, and returns whether anything changed. */
  refresh(): boolean {
    const { resolved, paused } = this;
    const cluster = this.cluster.value;
    if (cluster) this.followEndpoints(cluster.discovery.name);
    const endpoints = cluster && this.endpoints?.value;
    const error = endpoints ? undefined : (cluster ? this.endpoints : this.cluster)?.error;

    this.paused = false;
    if (error?.code !== 'RESOURCE_REMOVED') this.endGrace();
    if (cluster && endpoints) {
      if (resolved?.cluster !== cluster || resolved.endpoints !== endpoints) {
        this.resolved = { name: this.name, cluster, endpoints };
      }
    } else if (error && !this.ridesOut(error)) {
      this.endGrace();
      if (!cluster) this.followEndpoints(undefined);
      if (resolved?.error !== error) this.resolved = { name: this.name, error };
    } else if (resolved?.error && cluster) {
      // The cluster is back, and its endpoints are on their way.
      this.resolved = undefined;
    }
    return resolved !== this.resolved || paused !== this.paused;
  }

  close(): void {
    this.cluster.cancel();
    this.followEndpoints(undefined);
    this.endGrace();
  }

  /** Whether to go on with what is serving in spite of `error`. */
  private ridesOut(error: XdsError): boolean {
    if (!this.resolved?.cluster) return false;
    if (error.stage === 'connection') return true;
    if (error.code !== 'RESOURCE_REMOVED') return false;
    this.grace ??= new Grace(this.owner.clock, () => this.changed());
    // A make-before-break server removes it once the new routes are ACKed, not once they are warm.
    if (!this.owner.isWanted(this)) return true;
    this.paused = !this.grace.over;
    return this.paused;
  }

  private followEndpoints(name: string | undefined): void {
    if (this.endpoints?.name === name) return;
    this.endpoints?.cancel();
    this.endpoints = name ? this.owner.resources.subscribe(EndpointsType, name, this) : undefined;
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }
}
