// Draws one page of paths as trees of cards.
import { createHash } from 'node:crypto';
import type { EndpointDump } from '../../inspect/dump';
import { LINKERD_STATES } from '../../inspect/dump/linkerd';
import { listSome } from '../../util/text';
import { bad, clusterBadge, endpointBadge, good, isTrouble, quiet, resourceBadge } from './badges';
import {
  type ClusterNode,
  type Graph,
  type GraphNode,
  type ListenerNode,
  type Path,
  type RouteNode,
  searchable,
} from './graph';
import type { Badge, Card, Fact, Query } from './model';
import { ENDPOINTS, type IndexedResource, LINKERD_ENDPOINTS, LINKERD_ROUTES } from './resources';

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

/** What a card says of the resources behind it, after any badge of its `own`. */
function marks({ resources }: GraphNode, own?: Badge): Pick<Card, 'badges' | 'ttls'> {
  const badges = own ? [own] : [];
  const ttls = [];
  for (const resource of resources) {
    const { kind, skipped, expiresInMs } = resource;
    const prefix = kind === ENDPOINTS ? 'endpoints: ' : '';
    const badge = resourceBadge(resource);
    if (badge) badges.push({ ...badge, text: prefix + badge.text });
    if (skipped) badges.push(quiet(`${prefix}${skipped.length} skipped`));
    if (expiresInMs !== undefined) ttls.push({ label: `${prefix}TTL`, expiresInMs });
  }
  return { badges, ttls };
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
    return {
      key,
      kind: 'Listener',
      title: name,
      subtitle: target ? joined(!name.endsWith(target.listener) && target.listener) : 'not dialled',
      ...marks(node, target && TARGET_BADGES[target.state]),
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
    const place = `#${position + 1} in ${table.routeConfiguration || 'the Listener'}`;
    return {
      key,
      kind: 'Route',
      title: route.match,
      subtitle: joined(place, table.scope, route.name, route.action),
      ...marks(node),
      rate,
      children,
      facts: key === this.query.selected ? routeFacts(node) : undefined,
    };
  }

  /** Requests are counted by cluster, so a route's are known only if it shares no cluster. */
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

  private cluster(parent: string, node: ClusterNode, path: Path, routeRate?: number): Card {
    const { share, via } = path;
    const { name, cluster, rate } = node;
    const key = keyOf(parent, via, name);
    const children = this.endpoints(key, node);
    return {
      key,
      kind: 'Cluster',
      title: name,
      subtitle: joined(via && `member of ${via}`, cluster?.kind, cluster?.policy),
      ...marks(node, cluster && clusterBadge(cluster)),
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
      const found = shown.filter(({ address }) => needle && searchable([address]).includes(needle));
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

const LINKERD_TYPES = [...LINKERD_ROUTES, LINKERD_ENDPOINTS];

type Rows = Record<string, string | number | false | undefined>;

/** The details of a selected card: those of its rows that have a value, and then its resources'. */
const known = (rows: Rows, resources: readonly IndexedResource[] = []): Fact[] =>
  [rows, ...resources.map(resourceRows)]
    .flatMap(each => Object.entries(each))
    .flatMap(([label, value]) => (value || value === 0 ? [[label, String(value)] as const] : []));

const resourceRows = ({ kind, source, ...resource }: IndexedResource): Rows => ({
  [kind]: resource.name,
  State: LINKERD_TYPES.includes(kind) ? LINKERD_STATES.get(resource.state) : resource.state,
  'Version in use': resource.version,
  'Rejected version': resource.rejectedVersion,
  Error: resource.error,
  TTL: resource.ttlMs !== undefined && `${resource.ttlMs / 1000} s`,
  'Skipped settings': resource.skipped && listSome(resource.skipped, String),
  From: source,
});

const listenerFacts = ({ target, resources }: ListenerNode): Fact[] =>
  known({ Host: target?.host, Problem: target?.error?.message }, resources);

function routeFacts({ route, table, resources }: RouteNode): Fact[] {
  const own = { Name: route.name, Match: route.match, Action: route.action };
  const place = { 'Virtual host': table.virtualHost, Scope: table.scope };
  return known({ ...own, ...place, 'Defined in': table.inline && 'the Listener' }, resources);
}

function clusterFacts({ cluster, resources }: ClusterNode): Fact[] {
  const { kind, policy, members, error } = cluster ?? {};
  const listed = members && listSome(members, String);
  return known({ Kind: kind, Policy: policy, Members: listed, Problem: error?.message }, resources);
}

const endpointFacts = (endpoint: EndpointDump): Fact[] =>
  known({
    Locality: endpoint.locality,
    Priority: endpoint.priority,
    Weight: endpoint.weight,
    'Health, as sent': endpoint.health,
    Connection: endpoint.connection,
    'Last failure': endpoint.failure,
    'Outlier detection': endpoint.ejected && 'ejected',
    'Health checks': endpoint.failingChecks && 'failing',
    'Requests in flight': endpoint.activeRequests,
    'Requests so far': endpoint.requests,
  });
