import type { ConfigSource } from '../../resources/model/config-source';
import type { ConnectionManager, RouteConfiguration } from '../../resources/model/routes';
import { RouteConfigurationType } from '../../resources/types';
import type { XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';

/** A subscription to the routes that a connection manager names. Two may be on the same routes. */
export class RoutesLink implements Subscriber<RouteConfiguration> {
  private readonly subscription: Subscription<RouteConfiguration>;

  constructor(
    readonly name: string,
    readonly source: ConfigSource | undefined,
    resources: Resources,
    private readonly owner: { changed(): void },
  ) {
    this.subscription = resources.subscribe(RouteConfigurationType, name, this, source);
  }

  get value(): RouteConfiguration | undefined {
    return this.subscription.value;
  }

  get error(): XdsError | undefined {
    return this.subscription.error;
  }

  changed(): void {
    this.owner.changed();
  }

  cancel(): void {
    this.subscription.cancel();
  }
}

/** `link` if it is still the one that `http` needs, and otherwise its successor, if any. */
export function followRoutes(
  link: RoutesLink | undefined,
  http: ConnectionManager | undefined,
  resources: Resources,
  owner: { changed(): void },
): RoutesLink | undefined {
  const name = typeof http?.routes === 'string' ? http.routes : undefined;
  if (link?.name === name && link?.source?.key === http?.routesSource?.key) return link;
  link?.cancel();
  return name ? new RoutesLink(name, http?.routesSource, resources, owner) : undefined;
}
