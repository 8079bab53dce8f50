// HTTP hosts match without regard to case, even under a profile where gRPC authorities do not.
import type { RouteConfiguration, VirtualHost } from '../resources/model/routes';
import { findVirtualHost } from '../resources/route/virtual-hosts';
import { XdsError } from '../util/errors';
import { listSome, quote } from '../util/text';

interface Folded {
  readonly routes: RouteConfiguration;
  readonly originals: ReadonlyMap<VirtualHost, VirtualHost>;
}

const folded = new WeakMap<RouteConfiguration, Folded>();
const offers = new WeakMap<RouteConfiguration, string>();

export function matchHost(routes: RouteConfiguration, host: string): VirtualHost | undefined {
  if (routes.ignoreCase) return findVirtualHost(routes, host);
  const lower = folded.get(routes) ?? fold(routes);
  folded.set(routes, lower);
  const found = findVirtualHost(lower.routes, host);
  return found && lower.originals.get(found);
}

export function noVirtualHost(
  routes: RouteConfiguration,
  host: string,
  cause?: XdsError,
): XdsError {
  const problem = `No virtual host of RouteConfiguration ${quote(routes.name)} matches ${quote(host)}`;
  if (cause) return new XdsError('NO_VIRTUAL_HOST', `${problem}: ${cause.message}`, { cause });
  let offer = offers.get(routes);
  if (!offer) {
    const domains = routes.virtualHosts.flatMap(each => each.domains);
    offer = domains.length ? `Its domains are ${listSome(domains, quote)}` : 'It has no domains';
    offers.set(routes, offer);
  }
  return new XdsError('NO_VIRTUAL_HOST', `${problem}. ${offer}`);
}

function fold(routes: RouteConfiguration): Folded {
  const originals = new Map<VirtualHost, VirtualHost>();
  for (const host of routes.virtualHosts) {
    originals.set({ ...host, domains: host.domains.map(domain => domain.toLowerCase()) }, host);
  }
  return {
    routes: { ...routes, ignoreCase: true, virtualHosts: [...originals.keys()] },
    originals,
  };
}
