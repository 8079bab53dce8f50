import type { XdsDump } from '../../inspect/dump';
import { linkerdStates } from '../../inspect/dump/linkerd';
import { listSome, printable, quote } from '../../util/text';
import {
  bad,
  clusterBadge,
  endpointBadge,
  good,
  isTrouble,
  resourceBadge,
  serverBadge,
} from './badges';
import type { Badge, Problem, View } from './model';
import { CLUSTER, ENDPOINTS, LISTENER, type ResourceIndex, ROUTES } from './resources';

const MAX_SEARCH_LENGTH = 200;
const FAILING = bad('failing');
const DRAWN = [LISTENER, ROUTES, CLUSTER, ENDPOINTS];

function searchFor(name: string): string {
  const text = printable(name);
  return text.length > MAX_SEARCH_LENGTH ? text.slice(0, MAX_SEARCH_LENGTH) : `"${text}"`;
}

/** Where the configuration comes from, and how each source stands. */
export function sourcesOf(dump: XdsDump): View['sources'] {
  return [
    ...dump.servers.map(server => ({
      name: server.uri,
      kind: server.controller ?? (server.apiType === 'GRPC' ? 'ADS' : 'Delta ADS'),
      badge: serverBadge(server),
    })),
    ...linkerdStates(dump).map(({ subject: name, state, error }) => ({
      name,
      kind: 'Linkerd',
      badge: error ? bad(state) : good(state),
    })),
    ...dump.sources.map(({ description: name, kind, error }) => ({
      name,
      kind,
      badge: error ? bad('failing') : good('in use'),
    })),
  ];
}

/** The worst come first, and otherwise the chain's order puts a cause before its effects. */
export function* findProblems(dump: XdsDump, index: ResourceIndex): Generator<void, Problem[]> {
  const problems: Problem[] = [];
  const add = (badge: Badge | undefined, subject: string, message = '', name?: string): void => {
    const search = name === undefined ? undefined : searchFor(name);
    if (isTrouble(badge)) problems.push({ badge, subject, message, search });
  };
  for (const server of dump.servers) {
    const { controller, uri, error } = server;
    const subject = controller ? `The ${controller} controller at ${uri}` : `Control plane ${uri}`;
    add(serverBadge(server), subject, error);
  }
  for (const { subject, error } of linkerdStates(dump)) if (error) add(FAILING, subject, error);
  for (const { description, error } of dump.sources) if (error) add(FAILING, description, error);
  for (const resource of index.all()) {
    yield;
    const { kind, name, version } = resource;
    const badge = resourceBadge(resource);
    if (!isTrouble(badge)) continue;
    const kept = version === undefined ? '' : ' The last good value is still in use.';
    const error = resource.error?.replace(/\.?$/, '.') ?? '';
    // The message runs on from the subject, so it need not name the resource again.
    const named = `${kind} ${quote(name)} `;
    const message = (error.startsWith(named) ? error.slice(named.length) : error) + kept;
    add(badge, `${kind} ${name}`, message, DRAWN.includes(kind) ? name : undefined);
  }
  for (const { name, state, error } of dump.targets) {
    if (error && state === 'broken') add(bad('broken'), `Target ${name}`, error.message, name);
  }
  for (const cluster of dump.clusters) {
    yield;
    const { name, endpoints, error } = cluster;
    const badge = clusterBadge(cluster);
    if (!isTrouble(badge)) continue;
    const listed = endpoints.filter(each => {
      const own = endpointBadge(each);
      return badge.tone === 'bad' ? own.tone !== 'good' : isTrouble(own);
    });
    const states = listSome(listed, each => `${each.address} (${endpointBadge(each).text})`);
    add(badge, `${dump.linkerd ? 'Backend' : 'Cluster'} ${name}`, error?.message ?? states, name);
  }
  const isBad = ({ badge }: Problem): boolean => badge.tone === 'bad';
  return [...problems.filter(isBad), ...problems.filter(problem => !isBad(problem))];
}
