import type { TargetSnapshot } from '../resources/model/target';
import { XdsError } from '../util/errors';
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
    const { table, scopes } = this.#handle.target;
    const found = table ? snapshotOf(this.#name, table) : scopes?.snapshot(this.#name);
    const snapshot = found instanceof XdsError ? undefined : found;
    const error = found instanceof XdsError ? found : this.#handle.target.error;
    const isWarming = (table ?? scopes) !== undefined && (!error || error.stage === 'connection');
    if (snapshot && !isSame(snapshot, this.#snapshot)) {
      this.#snapshot = snapshot;
      this.announce(snapshot, this.#name);
    } else if (!isWarming && this.#snapshot) {
      this.#snapshot = undefined;
      this.announceRemoval(this.#name);
    }
    const problem = snapshot ? undefined : (error ?? firstUnreachable(table?.cells.values()));
    if (problem === this.#error || isRepeat(problem, this.#error)) return;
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
  if (a.scopes?.size !== b.scopes?.size || a.clusters.size !== b.clusters.size) return false;
  for (const [name, { scope, virtualHost, error }] of a.scopes ?? []) {
    const old = b.scopes?.get(name);
    if (old?.scope !== scope || old.virtualHost !== virtualHost) return false;
    if (old.error?.message !== error?.message) return false;
  }
  return [...a.clusters].every(([name, resolved]) => b.clusters.get(name) === resolved);
}

/**
 * The graph words some errors afresh each time it looks. An outage is reported at every attempt.
 */
function isRepeat(error: XdsError | undefined, last: XdsError | undefined): boolean {
  return error?.stage !== 'connection' && error?.message === last?.message;
}

function firstUnreachable(cells: Iterable<ClusterCell> = []): XdsError | undefined {
  for (const { settled, resolved } of cells) if (!settled && resolved) return resolved.error;
  return undefined;
}
