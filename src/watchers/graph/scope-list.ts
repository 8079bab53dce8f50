import { WILDCARD } from '../../resources/delivery';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ScopedRouteConfiguration as Scope } from '../../resources/model/scopes';
import { ScopedRouteConfigurationType } from '../../resources/on-demand-types';
import type { Timer } from '../../util/clock';
import type { XdsError } from '../../util/errors';
import type { Change, ResourceState, Subscriber, Subscription } from '../store/entry';
import type { RouteGraph } from './route-graph';

/** As long as a named resource is waited for. A Delta server with no scopes may never answer. */
const SILENCE_MS = 15_000;
/** A response with no resources wakes no subscriber, so it is looked for. */
const LOOK_MS = 100;

/** The scopes that one source has: SRDS is a wildcard subscription. */
export class ScopeList implements Subscriber<Scope> {
  /** Whether the source has said what it has, or has been silent for too long. */
  answered = false;
  private readonly subscription: Subscription<Scope> & { readonly answered?: boolean };
  /** By name. Undefined for one that has gone. */
  private changes = new Map<string, Scope | undefined>();
  private timer: Timer | undefined;

  constructor(
    readonly source: ConfigSource | undefined,
    private readonly owner: RouteGraph,
  ) {
    const type = ScopedRouteConfigurationType;
    this.subscription = owner.resources.subscribe(type, WILDCARD, this, source);
    for (const resource of this.subscription.covered()) this.note(resource);
    if (this.subscription.answered) this.answered = true;
    if (!this.answered) this.awaitAnswer(owner.env.clock.now());
  }

  /** Why the source cannot be reached. */
  get error(): XdsError | undefined {
    return this.subscription.error;
  }

  changed(_: Change, resource: ResourceState<Scope>): void {
    this.note(resource);
    this.owner.changed();
  }

  takeChanges(): ReadonlyMap<string, Scope | undefined> {
    const { changes } = this;
    this.changes = new Map();
    return changes;
  }

  cancel(): void {
    this.timer?.cancel();
    this.subscription.cancel();
  }

  private note({ name, value }: ResourceState<Scope>): void {
    if (name === WILDCARD) return;
    this.changes.set(name, value);
    if (!value) return;
    this.answered = true;
    this.timer?.cancel();
  }

  private awaitAnswer(since: number): void {
    const { clock } = this.owner.env;
    this.timer = clock.after(LOOK_MS, () => {
      // Silence means nothing while the source is unreachable.
      if (this.error) return this.awaitAnswer(clock.now());
      this.answered = this.subscription.answered === true || clock.now() - since >= SILENCE_MS;
      if (this.answered) this.owner.changed();
      else this.awaitAnswer(since);
    });
  }
}
