import type { TargetSnapshot } from '../resources/model/target';
import type { XdsError } from '../util/errors';
import type { ClusterCell } from './graph/cluster-cell';
import { snapshotOf } from './graph/route-table';
import type { Target, TargetObserver } from './graph/target';
import { Watch, type WatchOwner } from './watch';

/** A shared target, for as long as one observer needs it. */
export interface TargetHandle {
  readonly target: Target;
  /** Adds the target and the node to an error's message. */
  explain(error: XdsError): XdsError;
  release(): void;
}

/** A watch of a target's warmed routes, clusters and endpoints. */
export class TargetWatch extends Watch<TargetSnapshot> implements TargetObserver {
  readonly #name: string;
  readonly #handle: TargetHandle;
  #snapshot: TargetSnapshot | undefined;
  #error: XdsError | undefined;

  constructor(owner: WatchOwner, name: string, open: (observer: TargetObserver) => TargetHandle) {
    super(owner);
    this.#name = name;
    try {
      this.#handle = open(this);
    } catch (error) {
      owner.closed(this);
      throw error;
    }
    queueMicrotask(() => this.targetChanged());
  }

  targetChanged(): void {
    const { table, error } = this.#handle.target;
    const snapshot = table && snapshotOf(this.#name, table);
    if (snapshot && !isSame(snapshot, this.#snapshot)) {
      this.#snapshot = snapshot;
      this.announce(snapshot, this.#name);
    } else if (!table && this.#snapshot) {
      this.#snapshot = undefined;
      this.announceRemoval(this.#name);
    }
    const problem = snapshot ? undefined : (error ?? firstUnreachable(table?.cells.values()));
    if (problem === this.#error) return;
    this.#error = problem;
    if (problem) this.announceError(this.#handle.explain(problem));
  }

  protected current(): Iterable<[string, TargetSnapshot]> {
    return this.#snapshot ? [[this.#name, this.#snapshot]] : [];
  }

  protected stop(): void {
    this.#handle.release();
  }
}

function isSame(a: TargetSnapshot, b: TargetSnapshot | undefined): boolean {
  if (a.listener !== b?.listener || a.virtualHost !== b.virtualHost) return false;
  return [...a.clusters].every(([name, resolved]) => b.clusters.get(name) === resolved);
}

function firstUnreachable(cells: Iterable<ClusterCell> = []): XdsError | undefined {
  for (const { settled, resolved } of cells) if (!settled && resolved) return resolved.error;
  return undefined;
}
