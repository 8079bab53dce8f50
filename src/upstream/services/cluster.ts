import type { ResolvedCluster } from '../../resources/model/target';
import { ClusterCell } from '../../watchers/graph/cluster-cell';
import type { Resources } from '../../watchers/store/store';
import type { ClusterRef, UpstreamContext } from '../cluster';

export interface ServiceContext extends UpstreamContext {
  /** Reading it throws once the client is closed. */
  readonly resources: Resources;
}

/** The cluster that a filter names. With no routes to wait for, it neither pauses nor retires. */
export class ServiceCluster implements ClusterRef {
  readonly paused = false;
  readonly retired = false;
  private readonly cell: ClusterCell;
  private listener: (() => void) | undefined;
  private closed = false;

  constructor(
    readonly name: string,
    { resources, env }: ServiceContext,
  ) {
    const touch = (): void =>
      queueMicrotask(() => {
        if (!this.closed && this.cell.refresh()) this.listener?.();
      });
    this.cell = new ClusterCell(name, { resources, env, touch, isWanted: () => true });
  }

  get resolved(): ResolvedCluster | undefined {
    return this.cell.resolved;
  }

  /** Only the service's own upstream subscribes. */
  subscribe(listener: () => void): () => void {
    this.listener = listener;
    return () => (this.listener = undefined);
  }

  close(): void {
    this.closed = true;
    this.cell.close();
  }
}
