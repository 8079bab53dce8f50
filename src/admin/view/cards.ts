// Draws one page of paths as trees of cards.
import { createHash } from 'node:crypto';
import { bad, clusterBadge, endpointBadge, good, isTrouble, quiet, resourceBadge } from './badges';
import { clusterFacts, endpointFacts, listenerFacts, routeFacts } from './facts';
import {
  type ClusterNode,
  type Graph,
  type ListenerNode,
  type Path,
  type RouteNode,
  searchable,
} from './graph';
import type { Card, Query } from './model';
import { ENDPOINTS, type Held } from './resources';

const ENDPOINTS_SHOWN = 5;
const ENDPOINTS_SHOWN_EXPANDED = 200;
const TARGET_BADGES = { ready: good('ready'), warming: quiet('warming'), broken: bad('broken') };

const keyOf = (...parts: unknown[]): string =>
  createHash('sha256').update(JSON.stringify(parts)).digest('hex').slice(0, 16);

const joined = (...parts: (string | false | undefined)[]): string =>
  parts.filter(Boolean).join(' · ');

function groupBy<K>(paths: readonly Path[], keyFor: (path: Path) => K): [K, Path[]][] {
  const groups = new Map<K, Path[]>();
  for (const path of paths) groups.set(keyFor(path), [...(groups.get(keyFor(path)) ?? []), path]);
  return [...groups];
}

/** What a card says of the resources behind it. */
function marks(held: readonly Held[]): Pick<Card, 'badges' | 'ttls'> {
  const prefix = (type: string): string => (type === ENDPOINTS ? 'endpoints: ' : '');
  return {
    badges: held.flatMap(({ type, resource }) => {
      const badge = resourceBadge(resource);
      const skipped = resource.skipped
        ? [quiet(`${prefix(type)}${resource.skipped.length} skipped`)]
        : [];
      return badge ? [{ ...badge, text: prefix(type) + badge.text }, ...skipped] : skipped;
    }),
    ttls: held.flatMap(({ type, resource: { expiresInMs } }) =>
      expiresInMs === undefined ? [] : [{ label: `${prefix(type)}TTL`, expiresInMs }],
    ),
  };
}

function placeholder(key: string, kind: Card['kind'], title: string, children: Card[]): Card {
  return { key, kind, title, subtitle: '', badges: [], placeholder: true, children };
}

export class Cards {
  constructor(
    private readonly graph: Graph,
    private readonly query: Query,
    /** What the search looks for in `searchable` text. */
    private readonly needle: string,
  ) {}

  of(paths: readonly Path[]): Card[] {
    return groupBy(paths, path => path.listener).map(([node, own]) => this.listener(node, own));
  }

  private listener(node: ListenerNode | undefined, paths: readonly Path[]): Card {
    const key = keyOf(node?.name, node?.target?.listener, node?.target?.host);
    const children = groupBy(paths, path => path.route).flatMap(([route, own]) =>
      node && !route ? [] : [this.route(key, route, own)],
    );
    if (!node) return placeholder(key, 'Listener', 'No target in use', children);
    const { name, target } = node;
    const { badges, ttls } = marks(node.held);
    return {
      key,
      kind: 'Listener',
      title: name,
      subtitle: target ? joined(!name.endsWith(target.listener) && target.listener) : 'not dialled',
      badges: target ? [TARGET_BADGES[target.state], ...badges] : badges,
      ttls,
      children,
      facts: key === this.query.selected ? listenerFacts(node) : undefined,
    };
  }

  private route(parent: string, node: RouteNode | undefined, paths: readonly Path[]): Card {
    const key = keyOf(parent, node?.table.scope, node?.position);
    const rate = node && this.rateOf(node);
    const children = paths.flatMap(path =>
      path.cluster ? [this.cluster(key, path.cluster, path, rate)] : [],
    );
    if (!node) return placeholder(key, 'Route', 'No route in use', children);
    const { route, table, position } = node;
    return {
      key,
      kind: 'Route',
      title: route.match,
      subtitle: joined(
        `#${position + 1} in ${table.routeConfiguration || 'the Listener'}`,
        table.scope,
        route.name,
        route.action,
      ),
      ...marks(node.held),
      rate,
      children,
      facts: key === this.query.selected ? routeFacts(node) : undefined,
    };
  }

  /**
   * Requests are counted by cluster, so a route's are known only if it has its clusters to itself.
   */
  private rateOf({ route }: RouteNode): number | undefined {
    let total: number | undefined;
    for (const { name } of route.clusters) {
      const node = this.graph.clusters.get(name);
      const members = node?.cluster?.members ?? [];
      const isOwn = [name, ...members].every(each => this.graph.clusters.get(each)?.uses === 1);
      if (!isOwn || node?.rate === undefined) return undefined;
      total = (total ?? 0) + node.rate;
    }
    return total;
  }

  private cluster(
    parent: string,
    node: ClusterNode,
    { share, via }: Path,
    routeRate?: number,
  ): Card {
    const { name, cluster, rate } = node;
    const key = keyOf(parent, via, name);
    const { badges, ttls } = marks(node.held);
    const own = cluster && clusterBadge(cluster);
    const children = this.endpoints(key, node);
    return {
      key,
      kind: 'Cluster',
      title: name,
      subtitle: joined(via && `member of ${via}`, cluster?.kind, cluster?.policy),
      badges: own ? [own, ...badges] : badges,
      ttls,
      share,
      observed: routeRate && share !== undefined ? (rate ?? 0) / routeRate : undefined,
      rate,
      children,
      more: cluster && !cluster.members ? cluster.endpoints.length - children.length : 0,
      facts: key === this.query.selected ? clusterFacts(node) : undefined,
    };
  }

  private endpoints(parent: string, { cluster, rate, endpointRates }: ClusterNode): Card[] {
    // An aggregate's members have cards of their own.
    let shown = cluster && !cluster.members ? cluster.endpoints : [];
    const limit = parent === this.query.expanded ? ENDPOINTS_SHOWN_EXPANDED : ENDPOINTS_SHOWN;
    if (shown.length > ENDPOINTS_SHOWN) {
      const { needle } = this;
      const found = needle
        ? shown.filter(({ address }) => searchable([address]).includes(needle))
        : [];
      const troubled = shown.filter(endpoint => isTrouble(endpointBadge(endpoint)));
      shown = [...new Set([found, troubled, shown].flatMap(list => list.slice(0, limit)))];
    }
    return shown.slice(0, limit).map(endpoint => {
      const { address, locality, priority, share } = endpoint;
      const key = keyOf(parent, address);
      return {
        key,
        kind: 'Endpoint',
        title: address,
        subtitle: joined(locality, priority > 0 && `priority ${priority}`),
        badges: [endpointBadge(endpoint)],
        share,
        observed: rate ? (endpointRates?.get(address) ?? 0) / rate : undefined,
        facts: key === this.query.selected ? endpointFacts(endpoint) : undefined,
      };
    });
  }
}
