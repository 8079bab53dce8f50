import type { XdsDump } from '../../inspect/dump';
import { linkerdStates } from '../../inspect/dump/linkerd';
import { listSome, printable, quote } from '../../util/text';
import { bad, clusterBadge, endpointBadge, isTrouble, resourceBadge, serverBadge } from './badges';
import type { Problem } from './model';
import { CLUSTER, ENDPOINTS, LISTENER, type ResourceIndex, ROUTES } from './resources';

const MAX_SEARCH_LENGTH = 200;
const DRAWN = [LISTENER, ROUTES, CLUSTER, ENDPOINTS];

function searchFor(name: string): string {
  const text = printable(name);
  return text.length > MAX_SEARCH_LENGTH ? text.slice(0, MAX_SEARCH_LENGTH) : `"${text}"`;
}

/**
 * The worst first, and otherwise in the order of the chain, so that a cause precedes its effects.
 */
export function* findProblems(dump: XdsDump, index: ResourceIndex): Generator<void, Problem[]> {
  const problems: Problem[] = [];
  for (const server of dump.servers) {
    const badge = serverBadge(server);
    const subject = server.controller
      ? `The ${server.controller} controller at ${server.uri}`
      : `Control plane ${server.uri}`;
    if (isTrouble(badge)) problems.push({ badge, subject, message: server.error ?? '' });
  }
  for (const { subject, error } of linkerdStates(dump)) {
    if (error) problems.push({ badge: bad('failing'), subject, message: error });
  }
  for (const { description, error } of dump.sources) {
    if (error) problems.push({ badge: bad('failing'), subject: description, message: error });
  }
  for (const [type, byName] of index) {
    for (const [name, { resource }] of byName) {
      yield;
      const badge = resourceBadge(resource);
      if (!isTrouble(badge)) continue;
      const kept = resource.version === undefined ? '' : ' The last good value is still in use.';
      const error = resource.error?.replace(/\.?$/, '.') ?? '';
      // The message runs on from the subject, so it need not name the resource again.
      const named = `${type} ${quote(name)} `;
      problems.push({
        badge,
        subject: `${type} ${name}`,
        message: (error.startsWith(named) ? error.slice(named.length) : error) + kept,
        search: DRAWN.includes(type) ? searchFor(name) : undefined,
      });
    }
  }
  for (const { name, state, error } of dump.targets) {
    if (!error || state !== 'broken') continue;
    const subject = `Target ${name}`;
    problems.push({
      badge: bad('broken'),
      subject,
      message: error.message,
      search: searchFor(name),
    });
  }
  for (const cluster of dump.clusters) {
    yield;
    const badge = clusterBadge(cluster);
    if (!isTrouble(badge)) continue;
    const down = cluster.endpoints.filter(each => endpointBadge(each).tone !== 'good');
    const listed =
      badge.tone === 'bad' ? down : down.filter(each => isTrouble(endpointBadge(each)));
    problems.push({
      badge,
      subject: `${dump.linkerd ? 'Backend' : 'Cluster'} ${cluster.name}`,
      message:
        cluster.error?.message ??
        listSome(listed, each => `${each.address} (${endpointBadge(each).text})`),
      search: searchFor(cluster.name),
    });
  }
  const isBad = ({ badge }: Problem): boolean => badge.tone === 'bad';
  return [...problems.filter(isBad), ...problems.filter(problem => !isBad(problem))];
}
