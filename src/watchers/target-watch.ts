// `watchTarget` and `ready`, which show a target's graph as snapshots.
import type { ResolvedCluster, ResolvedScope, TargetSnapshot } from '../resources/model/target';
import { parseTargetName, type TargetName } from '../resources/target-name';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import type { ClusterCell } from './graph/cluster-cell';
import type { RouteTable } from './graph/route-table';
import type { Scopes } from './graph/scopes';
import type { TargetHandle, TargetObserver } from './graph/target';
import { Watch, type WatchOwner } from './watch';

/** How long a target stays subscribed after `ready`, for the channel that is about to use it. */
const KEEP_WARM_MS = 60_000;

/** What watching a target needs of a client. */
interface TargetClient extends WatchOwner {
  readonly env: Environment;
  readonly clientName: string;
  readonly isConnected: boolean;
  openTarget(name: TargetName, host: string, observer: TargetObserver): TargetHandle;
  explain(name: TargetName, error: XdsError): XdsError;
}

/** A watch of a target's warmed routes, clusters and endpoints. */
class TargetWatch extends Watch<TargetSnapshot> implements TargetObserver {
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
    const found = table
      ? snapshotOf(this.#name, table)
      : scopes && snapshotOfScopes(this.#name, scopes);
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

/** Returns undefined while any cluster is still on its way. */
function snapshotOf(name: string, table: RouteTable): TargetSnapshot | undefined {
  const clusters = new Map<string, ResolvedCluster>();
  for (const cell of table.cells.values()) {
    if (!cell.resolved || !cell.settled) return undefined;
    clusters.set(cell.name, cell.resolved);
  }
  return { name, listener: table.listener, virtualHost: table.virtualHost, clusters };
}

/** Returns undefined while a scope that is not on demand is on its way, and an error if none can serve. */
function snapshotOfScopes(name: string, scoped: Scopes): TargetSnapshot | XdsError | undefined {
  if (!scoped.context) return undefined;
  const scopes = new Map<string, ResolvedScope>();
  const clusters = new Map<string, ResolvedCluster>();
  for (const { scope, host } of scoped.all) {
    const { settled, table, error } = host;
    if (!settled && !scope.onDemand) return error;
    const warm = settled ? table : undefined;
    scopes.set(scope.name, { scope, virtualHost: warm?.virtualHost, error });
    for (const { resolved } of warm?.cells.values() ?? []) {
      if (resolved) clusters.set(resolved.name, resolved);
    }
  }
  const errors = [...scopes.values()].map(({ error }) => error);
  if (errors.every(Boolean)) return errors[0] ?? scoped.noScope('there are none');
  return { name, listener: scoped.context.listener, scopes, clusters };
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

/** The graph words some errors afresh each time it looks. An outage is reported at every attempt. */
function isRepeat(error: XdsError | undefined, last: XdsError | undefined): boolean {
  return error?.stage !== 'connection' && error?.message === last?.message;
}

function firstUnreachable(cells: Iterable<ClusterCell> = []): XdsError | undefined {
  for (const { settled, resolved } of cells) if (!settled && resolved) return resolved.error;
  return undefined;
}

export function watchTarget(
  client: TargetClient,
  text: string,
  owner: WatchOwner = client,
): Watch<TargetSnapshot> {
  const name = parseTargetName(text);
  return new TargetWatch(owner, name.name, observer =>
    client.openTarget(name, name.name, observer),
  );
}

export function whenReady(
  client: TargetClient,
  text: string,
  signal?: AbortSignal,
): Promise<TargetSnapshot> {
  const name = parseTargetName(text);
  return new Promise((resolve, reject) => {
    let outage: XdsError | undefined;
    const onAbort = (): void => {
      const problem = 'The wait was aborted before the control plane had sent everything';
      const aborted = new XdsError('WAIT_ABORTED', problem, { cause: signal?.reason });
      fail(outage && !client.isConnected ? outage : client.explain(name, aborted));
    };
    const fail = (error: XdsError): void => {
      reject(error);
      watch.close();
    };
    const watch = watchTarget(client, text, {
      log: client.log,
      opened: opened => client.opened(opened),
      closed: closed => {
        client.closed(closed);
        signal?.removeEventListener('abort', onAbort);
        // Any other reason for the watch to end, or never to open, has settled the promise by then.
        queueMicrotask(() =>
          reject(new XdsError('CLIENT_CLOSED', `The ${client.clientName} was closed`)),
        );
      },
    });
    watch.on('error', error => (error.stage === 'connection' ? (outage = error) : fail(error)));
    watch.on('update', snapshot => {
      const clusters = [...snapshot.clusters.values()];
      const error = clusters.every(cluster => cluster.error) ? clusters[0]?.error : undefined;
      if (error) return fail(client.explain(name, error));
      resolve(snapshot);
      keepWarm(client, name);
      watch.close();
    });
    if (signal?.aborted) onAbort();
    else signal?.addEventListener('abort', onAbort);
  });
}

function keepWarm(client: TargetClient, name: TargetName): void {
  const timer = client.env.clock.after(KEEP_WARM_MS, () => handle.release());
  const observer: TargetObserver = {
    targetChanged: () => {
      if (handle.target.error?.code === 'CLIENT_CLOSED') timer.cancel();
    },
  };
  const handle = client.openTarget(name, name.name, observer);
}
