import type { Mesh } from '../client/mesh';
import { dumpTargets, type TargetDump } from '../inspect/dump';
import type { TargetSnapshot } from '../resources/model/target';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import { watchTarget } from '../watchers/target-watch';
import type { Watch } from '../watchers/watch';

const waitingFor = (name: string): string => `${quote(name)} is waiting for its configuration`;

/** Keeps the required targets subscribed, and knows at any moment why one could not serve. */
export class Readiness {
  /** Each required target has an entry, which is undefined while the target can serve. */
  private readonly problems = new Map<string, string | undefined>();
  private readonly watches: Watch<TargetSnapshot>[] = [];

  constructor(
    private readonly mesh: Mesh,
    targets: readonly string[],
  ) {
    for (const name of new Set(targets)) {
      try {
        this.require(name);
      } catch (error) {
        this.problems.set(name, messageOf(error));
      }
    }
  }

  /** Why the process should get no traffic. The list is empty if it is ready. */
  reasons(inUse?: readonly TargetDump[]): string[] {
    try {
      // Reading this throws once the client is closed.
      void this.mesh.resources;
    } catch (error) {
      return [messageOf(error)];
    }
    if (this.problems.size > 0) return [...this.problems.values()].flatMap(text => text ?? []);
    // With no list to go by, one target that serves is enough. A host with no route counts for
    // nothing, since any caller of a gateway could name one.
    const targets = inUse ?? dumpTargets(this.mesh);
    if (targets.some(({ state }) => state === 'ready')) return [];
    return targets
      .filter(({ error }) => error?.stage !== 'route')
      .map(({ name, error }) => (error ? `${quote(name)}: ${error.message}` : waitingFor(name)));
  }

  close(): void {
    for (const watch of this.watches) watch.close();
  }

  private require(name: string): void {
    const { mesh, problems } = this;
    let serving = false;
    const wait = (): void => {
      serving = false;
      problems.set(name, waitingFor(name));
    };
    wait();
    // The client does not own this watch, so the watch does not keep the process alive.
    const owner = { log: mesh.log, opened: () => undefined, closed: () => undefined };
    const watch = watchTarget(mesh, name, owner)
      .on('update', snapshot => {
        serving = true;
        const clusters = [...snapshot.clusters.values()];
        const error = clusters.every(cluster => cluster.error) ? clusters[0]?.error : undefined;
        problems.set(name, error && `${quote(name)}: ${error.message}`);
      })
      .on('remove', wait)
      .on('error', error => serving || problems.set(name, error.message));
    this.watches.push(watch);
  }
}
