import type { RouteConfiguration, VirtualHost } from '../model/routes';

interface DomainIndex {
  readonly exact: ReadonlyMap<string, VirtualHost>;
  /** Best first: suffixes, then prefixes, each longest first, then `*`. */
  readonly wildcards: readonly (readonly [domain: string, host: VirtualHost])[];
}

const indexes = new WeakMap<RouteConfiguration, DomainIndex>();

/** The virtual host whose domain is the most specific match for `authority`. */
export function findVirtualHost(
  routes: RouteConfiguration,
  authority: string,
): VirtualHost | undefined {
  const name = routes.ignorePort ? authority.replace(/:\d+$/, '') : authority;
  const host = routes.ignoreCase ? name.toLowerCase() : name;
  const index = indexes.get(routes) ?? indexDomains(routes);
  // Several targets may share a long list; a lone virtual host is not worth the memory.
  if (routes.virtualHosts.length > 1) indexes.set(routes, index);
  return index.exact.get(host) ?? index.wildcards.find(([domain]) => covers(domain, host))?.[1];
}

function indexDomains(routes: RouteConfiguration): DomainIndex {
  const exact = new Map<string, VirtualHost>();
  const wildcards: [string, VirtualHost][] = [];
  for (const host of routes.virtualHosts) {
    for (const domain of host.domains) {
      if (domain.includes('*')) wildcards.push([domain, host]);
      else if (!exact.has(domain)) exact.set(domain, host);
    }
  }
  wildcards.sort(([a], [b]) => rank(a) - rank(b) || b.length - a.length);
  return { exact, wildcards };
}

function rank(domain: string): number {
  if (domain === '*') return 2;
  return domain.startsWith('*') ? 0 : 1;
}

/** A wildcard stands for at least one character. */
function covers(domain: string, host: string): boolean {
  if (domain === '*') return true;
  if (host.length < domain.length) return false;
  return domain.startsWith('*')
    ? host.endsWith(domain.slice(1))
    : host.startsWith(domain.slice(0, -1));
}
