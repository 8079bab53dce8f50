import { LRUCache } from 'lru-cache';
import { WILDCARD } from '../../resources/delivery';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Resources } from '../store/store';
import { type ClusterHolder, ClusterPool, type SharedCell } from './cluster-pool';

const MAX_KNOWN = 10_000;
const MAX_UNKNOWN = 1000;
const MAX_NAME_LENGTH = 1024;
/** A State-of-the-World server says nothing of a cluster that it lacks. */
const TIMEOUT_MS = 2000;

/** What a request needs of a cell. */
export type NamedCluster = Pick<
  SharedCell,
  'name' | 'resolved' | 'paused' | 'retired' | 'subscribe'
>;

/** The clusters that requests name. Names that do not exist cannot push out those that do. */
export class NamedClusters implements ClusterHolder {
  readonly isWanted = true;
  private pool: ClusterPool | undefined;
  private closed: XdsError | undefined;
  private readonly known = new LRUCache<string, SharedCell>({
    maxSize: MAX_KNOWN,
    sizeCalculation: () => 1,
    dispose: cell => this.pool?.release(cell, this),
  });
  private readonly unknown = new LRUCache<string, { cell: SharedCell; timer: Timer }>({
    maxSize: MAX_UNKNOWN,
    sizeCalculation: () => 1,
    dispose: ({ cell, timer }) => this.dismiss(cell, timer),
  });

  /** Reading `resources` may throw an XdsError, which the request is given. */
  constructor(
    private readonly source: { readonly resources: Resources; readonly env: Environment },
  ) {}

  get(name: string): NamedCluster {
    const held = this.known.get(name) ?? this.unknown.get(name)?.cell;
    if (held) return held;
    if (!name || name === WILDCARD || name.length > MAX_NAME_LENGTH) {
      return failed(name, notFound(name, 'is not a name that a cluster can have'));
    }
    if (this.closed) return failed(name, this.closed);
    try {
      const { resources, env } = this.source;
      return this.add((this.pool ??= new ClusterPool(resources, env)).hold(name, this));
    } catch (error) {
      if (error instanceof XdsError) return failed(name, error);
      throw error;
    }
  }

  /** Lists those that exist. The names of the rest are whatever callers sent. */
  [Symbol.iterator](): Iterator<SharedCell> {
    return this.known.values();
  }

  clusterChanged(cell: SharedCell): void {
    if (!cell.exists || !this.unknown.has(cell.name)) return;
    this.known.set(cell.name, cell);
    this.unknown.delete(cell.name);
  }

  close(reason: XdsError): void {
    this.closed = reason;
    this.known.clear();
    this.unknown.clear();
  }

  private add(cell: SharedCell): SharedCell {
    const timer = this.source.env.clock.after(TIMEOUT_MS, () => {
      if (cell.exists) this.clusterChanged(cell);
      else stopWaiting(cell, `was not sent within ${TIMEOUT_MS / 1000} s`);
    });
    this.unknown.set(cell.name, { cell, timer });
    this.clusterChanged(cell);
    return cell;
  }

  private dismiss(cell: SharedCell, timer: Timer): void {
    timer.cancel();
    const unlessHeld = (step: () => void): void =>
      queueMicrotask(() => {
        if (!this.known.has(cell.name) && !this.unknown.has(cell.name)) step();
      });
    // This waits, since the cache is in the middle of a change. The cell's requests hear that it
    // has failed before it retires, or they would ask for it again and push out another.
    unlessHeld(() => {
      stopWaiting(cell, `is one of over ${MAX_UNKNOWN} that have not been sent`);
      unlessHeld(() => this.pool?.release(cell, this));
    });
  }
}

/** Fails the requests of a cell that has nothing to say, until its Cluster arrives. */
function stopWaiting(cell: SharedCell, problem: string): void {
  cell.resolved ??= { name: cell.name, error: notFound(cell.name, problem) };
  cell.notify();
}

function notFound(name: string, problem: string): XdsError {
  const message = `Cluster ${quote(name)}, named by a request, ${problem}`;
  return new XdsError('RESOURCE_NOT_FOUND', message);
}

/** It retires once it has given its error, so that nothing is kept for it. */
function failed(name: string, error: XdsError): NamedCluster {
  const cluster = {
    name,
    resolved: { name, error },
    paused: false,
    retired: false,
    subscribe(listener: () => void): () => void {
      let isCancelled = false;
      queueMicrotask(() => {
        cluster.retired = true;
        if (!isCancelled) listener();
      });
      return () => void (isCancelled = true);
    },
  };
  return cluster;
}
