import type { XdsError } from '../util/errors';
import type { Target, TargetObserver } from '../watchers/graph/target';
import type { TargetHandle } from '../watchers/target-watch';
import type { TargetName } from './target-name';

interface TargetOwner {
  readonly targets: Map<string, Target>;
  explain(name: TargetName, error: XdsError): XdsError;
}

/** One observer's hold on a shared target, which closes when the last lets go. */
export class SharedTargetHandle implements TargetHandle {
  constructor(
    readonly target: Target,
    private readonly key: string,
    private readonly name: TargetName,
    private readonly observer: TargetObserver,
    private readonly owner: TargetOwner,
  ) {
    target.observers.add(observer);
  }

  explain(error: XdsError): XdsError {
    return this.owner.explain(this.name, error);
  }

  release(): void {
    const { target } = this;
    if (!target.observers.delete(this.observer) || target.observers.size > 0) return;
    if (this.owner.targets.delete(this.key)) target.close();
  }
}
