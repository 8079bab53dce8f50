import type { Listener } from '../../resources/model/routes';
import { ListenerType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import type { Resources } from '../store/store';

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
export function followListener(name: string, owner: ListenerOwner): ListenerLink {
  const plain = owner.resources.subscribe(ListenerType, name, owner);
  let link: ListenerLink = plain;
  const current = (): ListenerLink => {
    if (link === plain && (owner.env.runtime || usesDiscovery(plain.value))) {
      const lazy = require('./extensions-warming') as typeof import('./extensions-warming');
      link = lazy.warmListener(plain, owner);
    }
    return link;
  };
  return {
    get value() {
      return current().value;
    },
    get error() {
      return current().error;
    },
    cancel: () => link.cancel(),
  };
}

function usesDiscovery(listener: Listener | undefined): boolean {
  return Boolean(listener?.discovery ?? listener?.http?.filters.some(filter => filter.discovery));
}
