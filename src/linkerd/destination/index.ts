import type { ResourceType } from '../../resources/resource-type';
import { ClusterType, EndpointsType, ListenerType } from '../../resources/types';
import { XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../../watchers/store/entry';
import { failedSubscription, type Resources } from '../../watchers/store/store';
import { parseListenerName } from '../addresses';
import type { LinkerdContext } from '../context';
import type { Controller } from '../controller';
import { EndpointsFeed } from './endpoints';
import type { Feed, Slot } from './feed';
import { Service, ServiceListener } from './service';

export const NO_RESOURCES: Resources = {
  subscribe: (type, name) =>
    failedSubscription(name, new XdsError('NO_SOURCE', `Linkerd has no ${type.label}`)),
};

/** The streams of every target in use. Each is shared, and closed when its last user leaves. */
export class Discovery {
  readonly listeners = new Map<string, ServiceListener>();
  readonly endpoints = new Map<string, EndpointsFeed>();
  private readonly services = new Map<string, Service>();

  constructor(
    private readonly controller: Controller,
    private readonly context: LinkerdContext,
  ) {}

  get feeds(): Feed[] {
    return [...[...this.services.values()].flatMap(s => s.feeds), ...this.endpoints.values()];
  }

  /** One graph's resources. Its clusters are those of the one Listener that it asks for. */
  newScope(): Resources {
    let listener: ServiceListener | undefined;
    const slotOf = (type: ResourceType<unknown>, name: string): Slot<unknown> | undefined => {
      if (type === ListenerType) return (listener = this.listener(name)).slot;
      if (type === ClusterType) return listener?.cluster(name);
      return type === EndpointsType ? this.endpointsOf(name).slot : undefined;
    };
    return {
      subscribe: <T>(type: ResourceType<T>, name: string, subscriber: Subscriber<T>) =>
        (slotOf(type, name)?.subscribe(subscriber) as Subscription<T> | undefined) ??
        NO_RESOURCES.subscribe(type, name, subscriber),
    };
  }

  /** The caller must observe it at once. */
  service(name: string): Service {
    const known = this.services.get(name);
    if (known) return known;
    const service = new Service(name, this.controller, this.context, () =>
      this.services.delete(name),
    );
    this.services.set(name, service);
    return service;
  }

  /** The caller must subscribe to its slot at once. */
  endpointsOf(path: string): EndpointsFeed {
    const known = this.endpoints.get(path);
    if (known) return known;
    const feed = new EndpointsFeed(path, this.controller, this.context, () => {
      this.endpoints.delete(path);
      feed.close();
    });
    this.endpoints.set(path, feed);
    return feed;
  }

  private listener(listenerName: string): ServiceListener {
    const { listeners, context } = this;
    const known = listeners.get(listenerName);
    if (known) return known;
    const { name, serverName } = parseListenerName(listenerName);
    const listener = new ServiceListener(this.service(name), serverName, context.env.log, () =>
      listeners.delete(listenerName),
    );
    listeners.set(listenerName, listener);
    return listener;
  }
}
