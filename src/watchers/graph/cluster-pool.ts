import { isShortage, SHORTAGE_RETRY_MS } from '../../util/descriptors';
import type { Environment } from '../../util/environment';
import type { Resources } from '../store/store';
import { type CellOwner, ClusterCell } from './cluster-cell';

/** Whatever keeps a cluster subscribed, such as a route table. */
export interface ClusterHolder {
  /** False if it is about to be replaced, so that a cluster which it alone names may outlive its removal. */
  readonly isWanted: boolean;
  clusterChanged(cell: SharedCell, wasSettled: boolean): void;
}

/** A cell of a pool, which requests may wait on. */
export class SharedCell extends ClusterCell {
  readonly holders = new Set<ClusterHolder>();
  /** Set once nothing holds it, when its waiting requests must be routed again. */
  retired = false;
  private listeners: Set<() => void> | undefined;

  /** Calls `listener` on any change, until the returned function is called. */
  subscribe(listener: () => void): () => void {
    (this.listeners ??= new Set()).add(listener);
    return () => void this.listeners?.delete(listener);
  }

  notify(): void {
    const { listeners } = this;
    for (const listener of [...(listeners ?? [])]) if (listeners?.has(listener)) listener();
  }
}

/** One cell for each cluster, for as long as anything holds it. */
export class ClusterPool implements CellOwner {
  private readonly cells = new Map<string, SharedCell>();
  private touched: Set<ClusterCell> | undefined;

  constructor(
    readonly resources: Resources,
    readonly env: Environment,
    /** A graph calls `refresh` as one step of its own update. Without one, the pool does so itself. */
    private readonly graph?: { changed(): void },
  ) {}

  hold(name: string, holder: ClusterHolder): SharedCell {
    const cell = this.cells.get(name) ?? new SharedCell(name, this);
    this.cells.set(name, cell);
    cell.holders.add(holder);
    return cell;
  }

  /** A cell is closed a moment later, so one that passes between holders keeps its connections. */
  release(cell: SharedCell, holder: ClusterHolder): void {
    cell.holders.delete(holder);
    if (cell.holders.size === 0 || cell.lingering) this.touch(cell);
  }

  touch(cell: ClusterCell): void {
    if (this.graph) this.graph.changed();
    else if (!this.touched) queueMicrotask(() => this.update(false));
    (this.touched ??= new Set()).add(cell);
  }

  isWanted({ name }: ClusterCell): boolean {
    for (const holder of this.cells.get(name)?.holders ?? []) if (holder.isWanted) return true;
    return false;
  }

  /** Brings the touched cells up to date, and returns those that changed. With `all`, every cell counts. */
  refresh(all = false): SharedCell[] {
    const touched = all ? [...this.cells.values()] : (this.touched ?? []);
    this.touched = undefined;
    const changed: SharedCell[] = [];
    for (const each of touched) {
      const cell = this.cells.get(each.name);
      if (cell !== each) continue;
      const wasSettled = cell.settled;
      if (cell.holders.size === 0) {
        this.cells.delete(cell.name);
        cell.close();
        cell.retired = true;
        cell.notify();
      } else if (cell.refresh() || all) {
        changed.push(cell);
        for (const holder of cell.holders) holder.clusterChanged(cell, wasSettled);
        cell.notify();
      }
    }
    return changed;
  }

  private update(isRetry: boolean): void {
    try {
      this.refresh(isRetry);
    } catch (error) {
      retryIfShort(error, this.env, () => this.update(true));
    }
  }
}

/** A config source or a balancing policy may have code to load in the middle of an update. */
export function retryIfShort(error: unknown, { log, clock }: Environment, retry: () => void): void {
  if (!isShortage(error)) throw error;
  log.warn(`A change of routes or clusters is put off: ${error.message}`);
  clock.after(SHORTAGE_RETRY_MS, retry);
}
