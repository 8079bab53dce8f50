import type { HttpLevel } from '../model/http';
import type { RouteConfiguration, VirtualHost } from '../model/routes';

/** The clusters that a virtual host's routes send requests or their mirrors to. */
export function clustersOf(routes: RouteConfiguration, virtualHost: VirtualHost): Set<string> {
  const names = new Set<string>();
  const addMirrors = (level: HttpLevel | undefined): void => {
    for (const { cluster } of level?.mirrors ?? []) if (cluster) names.add(cluster);
  };
  for (const { action } of virtualHost.routes) {
    for (const { name } of action.kind === 'forward' ? action.clusters : []) names.add(name);
  }
  for (const { http } of [routes, virtualHost, ...virtualHost.routes]) addMirrors(http);
  return names;
}
