import type { TargetSnapshot } from '../resources/model/target';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import type { Watch } from '../watchers/watch';
import type { Subject } from './subject';

/** Keeps one target subscribed, and knows at any moment why it could not serve. */
class RequiredTarget {
  reason: string | undefined;
  readonly watch: Watch<TargetSnapshot> | undefined;

  constructor(subject: Subject, name: string) {
    const waiting = `${quote(name)} is waiting for its configuration`;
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

export class Readiness {
  private subject: Subject | undefined;
  private required: RequiredTarget[] = [];

  constructor(private readonly targets: readonly string[]) {}

  /** Why the process should get no traffic; nothing, if it is ready. */
  reasons(subject: Subject): string[] {
    try {
      subject.assertOpen();
    } catch (error) {
      return [messageOf(error)];
    }
    if (subject !== this.subject) {
      for (const { watch } of this.required) watch?.close();
      this.required = this.targets.map(name => new RequiredTarget(subject, name));
      this.subject = subject;
    }
    return this.required.flatMap(({ reason }) => reason ?? []);
  }
}
