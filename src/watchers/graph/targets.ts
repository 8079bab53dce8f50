import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import type { Resources } from '../store/store';
import type { TargetHandle } from '../target-watch';
import { Target, type TargetObserver } from './target';

/** The targets that one client has open. All who dial a target share it. */
export class Targets {
  private readonly byKey = new Map<string, Target>();
  private closed: XdsError | undefined;

  constructor(
    private readonly env: Environment,
    /** Gives a new graph its resources. */
    private readonly newResources: () => Resources,
  ) {}

  values(): Iterable<Target> {
    return this.byKey.values();
  }

  /** Throws once the client is closed. `explain` adds the target and the node to an error. */
  open(
    listenerName: string,
    host: string | undefined,
    observer: TargetObserver,
    explain: TargetHandle['explain'],
  ): TargetHandle {
    if (this.closed) throw this.closed;
    const key = JSON.stringify([listenerName, host]);
    const target =
      this.byKey.get(key) ?? new Target(listenerName, host, this.newResources(), this.env);
    this.byKey.set(key, target);
    target.observers.add(observer);
    const release = (): void => {
      if (!target.observers.delete(observer) || target.observers.size > 0) return;
      if (this.byKey.delete(key)) target.close();
    };
    return { target, explain, release };
  }

  /** Any observers that remain are told `reason`. */
  close(reason: XdsError): void {
    this.closed = reason;
    const targets = [...this.byKey.values()];
    this.byKey.clear();
    for (const target of targets) target.close(reason);
  }
}
