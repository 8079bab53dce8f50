import { LRUCache } from 'lru-cache';
import { WILDCARD } from '../../resources/delivery';
import type { ClusterRef } from '../../upstream/http';
import type { Timer } from '../../util/clock';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { ClusterCell } from '../../watchers/graph/cluster-cell';
import { type ClusterHolder, ClusterPool, type HeldCluster } from './cluster-pool';
import type { TargetSource } from './listener-routes';

const MAX_KNOWN = 10_000;
const MAX_UNKNOWN = 1000;
const MAX_NAME_LENGTH = 1024;
/** A State-of-the-World server says nothing of a cluster that it lacks. */
const PATIENCE_MS = 2000;

interface Candidate {
  readonly cluster: HeldCluster;
  readonly timer: Timer;
}

/** The clusters that requests name. Names that do not exist cannot push out those that do. */
export class NamedClusters implements ClusterHolder {
  readonly isNewest = true;
  private pool: ClusterPool | undefined;
  private closed = false;
  private readonly known = new LRUCache<string, HeldCluster>({
    maxSize: MAX_KNOWN,
    sizeCalculation: () => 1,
    dispose: cluster => this.pool?.release(cluster, this),
  });
  private readonly unknown = new LRUCache<string, Candidate>({
    maxSize: MAX_UNKNOWN,
    sizeCalculation: () => 1,
    dispose: candidate => this.dismiss(candidate),
  });

  constructor(private readonly source: TargetSource) {}

  get(name: string): ClusterRef {
    const held = this.known.get(name) ?? this.unknown.get(name)?.cluster;
    if (held) return held;
    if (!name || name === WILDCARD || name.length > MAX_NAME_LENGTH) {
      return failed(name, notFound(name, 'is not a name that a cluster can have'));
    }
    try {
      if (this.closed) throw new XdsError('CLIENT_CLOSED', 'The dispatcher or gateway is closed');
      const { resources, env } = this.source;
      return this.add((this.pool ??= new ClusterPool(resources, env)).hold(name, this));
    } catch (error) {
      if (error instanceof XdsError) return failed(name, error);
      throw error;
    }
  }

  /** Those that exist. The names of the rest are whatever callers sent. */
  *[Symbol.iterator](): Iterator<ClusterCell> {
    for (const { cell } of this.known.values()) yield cell;
  }

  clusterChanged(cluster: HeldCluster): void {
    if (!cluster.cell.exists || !this.unknown.has(cluster.name)) return;
    this.known.set(cluster.name, cluster);
    this.unknown.delete(cluster.name);
  }

  close(): void {
    this.closed = true;
    this.known.clear();
    this.unknown.clear();
  }

  private add(cluster: HeldCluster): HeldCluster {
    const { name, cell } = cluster;
    const timer = this.source.env.clock.after(PATIENCE_MS, () => {
      if (cell.exists) return this.clusterChanged(cluster);
      cluster.stopWaiting(notFound(name, `was not sent within ${PATIENCE_MS / 1000} s`));
    });
    this.unknown.set(name, { cluster, timer });
    this.clusterChanged(cluster);
    return cluster;
  }

  private dismiss({ cluster, timer }: Candidate): void {
    timer.cancel();
    const { name } = cluster;
    const unlessHeld = (step: () => void): void =>
      queueMicrotask(() => {
        if (!this.known.has(name) && !this.unknown.has(name)) step();
      });
    // Not at once, since the cache is in the middle of a change. Its requests hear that it has
    // failed before it retires, or they would ask for it again and push out another.
    unlessHeld(() => {
      cluster.stopWaiting(notFound(name, `is one of over ${MAX_UNKNOWN} that have not been sent`));
      unlessHeld(() => this.pool?.release(cluster, this));
    });
  }
}

function notFound(name: string, problem: string): XdsError {
  return new XdsError(
    'RESOURCE_NOT_FOUND',
    `Cluster ${quote(name)}, named by a request, ${problem}`,
  );
}

/** It retires once it has given its error, so that nothing is kept for it. */
function failed(name: string, error: XdsError): ClusterRef {
  const ref = {
    name,
    resolved: { name, error },
    paused: false,
    retired: false,
    subscribe(listener: () => void): () => void {
      let isCancelled = false;
      queueMicrotask(() => {
        ref.retired = true;
        if (!isCancelled) listener();
      });
      return () => void (isCancelled = true);
    },
  };
  return ref;
}
