import type { TargetDump } from '../inspect/dump';
import type { TargetSnapshot } from '../resources/model/target';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import type { Watch } from '../watchers/watch';
import type { Subject } from './subject';

const waitingFor = (name: string): string => `${quote(name)} is waiting for its configuration`;

/** Keeps one target subscribed, and knows at any moment why it could not serve. */
class RequiredTarget {
  reason: string | undefined;
  readonly watch: Watch<TargetSnapshot> | undefined;

  constructor(subject: Subject, name: string) {
    const waiting = waitingFor(name);
    let serving = false;
    this.reason = waiting;
    try {
      this.watch = subject.watchTarget(name);
    } catch (error) {
      this.reason = messageOf(error);
      return;
    }
    this.watch
      .on('update', snapshot => {
        serving = true;
        const clusters = [...snapshot.clusters.values()];
        const error = clusters.every(cluster => cluster.error) ? clusters[0]?.error : undefined;
        this.reason = error && `${quote(name)}: ${error.message}`;
      })
      .on('remove', () => {
        serving = false;
        this.reason = waiting;
      })
      .on('error', error => {
        if (!serving) this.reason = error.message;
      });
  }
}

/**
 * With no list to go by, one target that serves is enough. A host with no route counts for nothing,
 * since any caller of a gateway could name one.
 */
function reasonsAmong(targets: readonly TargetDump[]): string[] {
  if (targets.some(({ state }) => state === 'ready')) return [];
  return targets
    .filter(({ error }) => error?.stage !== 'route')
    .map(({ name, error }) => (error ? `${quote(name)}: ${error.message}` : waitingFor(name)));
}

export class Readiness {
  private readonly required: readonly RequiredTarget[];

  constructor(
    private readonly subject: Subject,
    targets: readonly string[],
  ) {
    this.required = targets.map(name => new RequiredTarget(subject, name));
  }

  /** Why the process should get no traffic; nothing, if it is ready. */
  reasons(inUse?: readonly TargetDump[]): string[] {
    try {
      this.subject.assertOpen();
    } catch (error) {
      return [messageOf(error)];
    }
    if (this.required.length === 0) return reasonsAmong(inUse ?? this.subject.targets());
    return this.required.flatMap(({ reason }) => reason ?? []);
  }

  close(): void {
    for (const { watch } of this.required) watch?.close();
  }
}
