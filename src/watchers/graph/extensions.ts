import type { Listener } from '../../resources/model/routes';
import { ListenerType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import type { Resources } from '../store/store';
import { warmListener } from './extensions-warming';

export interface ListenerLink {
  readonly value: Listener | undefined;
  readonly error: XdsError | undefined;
  cancel(): void;
}

export interface ListenerOwner {
  readonly resources: Resources;
  readonly env: Environment;
  changed(): void;
}

/**
 * A Listener that is ready for calls: the runtime has loaded, and its filters have their configs.
 */
export class ReadyListener implements ListenerLink {
  private readonly plain: ListenerLink;
  private warmed: ListenerLink | undefined;

  constructor(
    name: string,
    private readonly owner: ListenerOwner,
  ) {
    this.plain = owner.resources.subscribe(ListenerType, name, owner);
  }

  get value(): Listener | undefined {
    return this.current().value;
  }

  get error(): XdsError | undefined {
    return this.current().error;
  }

  cancel(): void {
    (this.warmed ?? this.plain).cancel();
  }

  private current(): ListenerLink {
    const { plain, owner } = this;
    if (!this.warmed && (owner.env.runtime || usesDiscovery(plain.value))) {
      this.warmed = warmListener(plain, owner);
    }
    return this.warmed ?? plain;
  }
}

function usesDiscovery(listener: Listener | undefined): boolean {
  return Boolean(listener?.discovery ?? listener?.http?.filters.some(filter => filter.discovery));
}
