// Finds the virtual host for an authority, and the clusters that it leads to.
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { RouteConfiguration, VirtualHost } from '../model/routes';

interface DomainIndex {
  readonly exact: ReadonlyMap<string, VirtualHost>;
  /** Best first: suffixes, then prefixes, each longest first, then `*`. */
  readonly wildcards: readonly (readonly [domain: string, host: VirtualHost])[];
}

const exactCaseIndexes = new WeakMap<RouteConfiguration, DomainIndex>();
const lowerCaseIndexes = new WeakMap<RouteConfiguration, DomainIndex>();
/** Callers choose a gateway's hosts, so a miss must not cost a pass over every domain. */
const domainLists = new WeakMap<RouteConfiguration, string>();

/** The virtual host whose domain is the most specific match for `authority`. */
export function findVirtualHost(
  routes: RouteConfiguration,
  authority: string,
  ignoreCase = routes.ignoreCase,
): VirtualHost | undefined {
  const name = routes.ignorePort ? authority.replace(/:\d+$/, '') : authority;
  const host = ignoreCase ? name.toLowerCase() : name;
  const indexes = ignoreCase ? lowerCaseIndexes : exactCaseIndexes;
  const index = indexes.get(routes) ?? indexDomains(routes, ignoreCase);
  // An index of a few domains is quick to make again, and not worth its memory.
  if (index.exact.size + index.wildcards.length > 8) indexes.set(routes, index);
  return index.exact.get(host) ?? index.wildcards.find(([domain]) => covers(domain, host))?.[1];
}

/** `onDemand` is what came of asking VHDS: an error, or a virtual host that does not match. */
export function noVirtualHost(
  routes: RouteConfiguration,
  authority: string,
  onDemand?: VirtualHost | XdsError,
): XdsError {
  const problem = `No virtual host of RouteConfiguration ${quote(routes.name)} matches ${quote(authority)}`;
  if (onDemand instanceof XdsError) {
    const isAbsent = onDemand.code === 'RESOURCE_NOT_FOUND' || onDemand.code === 'RESOURCE_REMOVED';
    const code = isAbsent ? 'NO_VIRTUAL_HOST' : onDemand.code;
    return new XdsError(code, `${problem}: ${onDemand.message}`, { cause: onDemand });
  }
  const inline = domainLists.get(routes) ?? listDomains(routes.virtualHosts);
  domainLists.set(routes, inline);
  const domains = [onDemand && listDomains([onDemand]), inline].filter(Boolean).join(', ');
  const offer = domains ? `Its domains are ${domains}` : 'It has no domains';
  return new XdsError('NO_VIRTUAL_HOST', `${problem}. ${offer}`);
}

/** The clusters that a virtual host's routes send requests or their mirrors to. */
export function clustersOf(routes: RouteConfiguration, virtualHost: VirtualHost): Set<string> {
  const names = new Set<string>();
  for (const { action } of virtualHost.routes) {
    for (const { name } of action.kind === 'forward' ? action.clusters : []) names.add(name);
  }
  for (const { http } of [routes, virtualHost, ...virtualHost.routes]) {
    for (const { cluster } of http?.mirrors ?? []) if (cluster) names.add(cluster);
  }
  return names;
}

function listDomains(hosts: readonly VirtualHost[]): string {
  const domains = hosts.flatMap(host => host.domains);
  return domains.length > 0 ? listSome(domains, quote) : '';
}

function indexDomains(routes: RouteConfiguration, ignoreCase: boolean): DomainIndex {
  const exact = new Map<string, VirtualHost>();
  const wildcards: [string, VirtualHost][] = [];
  for (const host of routes.virtualHosts) {
    for (const given of host.domains) {
      const domain = ignoreCase ? given.toLowerCase() : given;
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
export function covers(domain: string, host: string): boolean {
  if (domain === '*') return true;
  if (host.length < domain.length) return false;
  return domain.startsWith('*')
    ? host.endsWith(domain.slice(1))
    : host.startsWith(domain.slice(0, -1));
}
