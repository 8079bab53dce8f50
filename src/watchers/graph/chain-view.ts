// Shows a graph one filter chain of its Listener, as if that were the whole Listener.
import { chainsOf, throughChain } from '../../resources/listener/listener';
import type { FilterChain, SocketListener } from '../../resources/model/listener';
import type { Listener } from '../../resources/model/routes';
import { ListenerType } from '../../resources/types';
import type { ResourceState, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import type { Located } from './targets';

/** A chain always gives the same object, since the graph tells by identity what has changed. */
const views = new WeakMap<FilterChain, Listener>();

export function viewOf(name: string, socket: SocketListener, chain: FilterChain): Listener {
  const view = views.get(chain) ?? throughChain(name, socket, chain);
  views.set(chain, view);
  return view;
}

export function locateChain(listenerName: string, matchId: string): Pick<Located, 'key' | 'scope'> {
  const scope = (resources: Resources): Resources => ({
    subscribe: <T>(...given: Parameters<typeof resources.subscribe<T>>) => {
      const whole: Subscription<unknown> = resources.subscribe(...given);
      const isListener = given[0] === ListenerType;
      const seen = isListener ? new ChainView(whole as Subscription<Listener>, matchId) : whole;
      return seen as Subscription<T>;
    },
  });
  return { key: `${listenerName}\nchain ${matchId}`, scope };
}

class ChainView implements Subscription<Listener> {
  constructor(
    private readonly whole: Subscription<Listener>,
    private readonly matchId: string,
  ) {}

  get name(): string {
    return this.whole.name;
  }

  get error(): Subscription<Listener>['error'] {
    return this.whole.error;
  }

  get value(): Listener | undefined {
    const { value } = this.whole;
    if (!value) return undefined;
    const { name, socket } = value;
    const chain = socket && chainsOf(socket).find(({ matchId }) => matchId === this.matchId);
    if (chain) return viewOf(name, socket, chain);
    return { name, http: undefined, unusable: "no longer has the connection's filter chain" };
  }

  covered(): ResourceState<Listener>[] {
    return [this];
  }

  cancel(): void {
    this.whole.cancel();
  }
}
