// Joins a dump's targets, clusters and resources into paths, which are what is searched and paged.
import type { ClusterDump, RouteDump, TableDump, TargetDump, XdsDump } from '../../inspect/dump';
import { printable } from '../../util/text';
import { clusterBadge, isTrouble, resourceBadge } from './badges';
import {
  CLUSTER,
  ENDPOINTS,
  type IndexedResource,
  LINKERD_ENDPOINTS,
  LINKERD_ROUTES,
  LISTENER,
  type ResourceIndex,
  ROUTES,
} from './resources';

/** Requests, or requests a second, by cluster and then by address. */
export type Counts = ReadonlyMap<string, ReadonlyMap<string, number>>;

export interface GraphNode {
  readonly name: string;
  /** The resources that it stands for. */
  readonly resources: readonly IndexedResource[];
  readonly troubled: boolean;
  /** What a search looks through, as `searchable` writes it. */
  readonly text: string;
}

export interface ListenerNode extends GraphNode {
  /** Unset for a Listener that no target uses, such as a server's. */
  readonly target?: TargetDump;
}

export interface RouteNode extends GraphNode {
  readonly table: TableDump;
  readonly route: RouteDump;
  readonly position: number;
}

export interface ClusterNode extends GraphNode {
  /** Unset for a cluster that no target uses. */
  readonly cluster?: ClusterDump;
  readonly endpointRates?: ReadonlyMap<string, number>;
  readonly rate?: number;
  /** How many paths lead to it. */
  uses: number;
}

export interface Path {
  readonly listener?: ListenerNode;
  readonly route?: RouteNode;
  readonly cluster?: ClusterNode;
  readonly share?: number;
  /** The aggregate through which the route reaches the cluster. */
  readonly via?: string;
}

export interface Graph {
  readonly targetCount: number;
  readonly paths: readonly Path[];
  readonly clusters: ReadonlyMap<string, ClusterNode>;
}

/** Each term as the page shows it, in lower case and between newlines. */
export const searchable = (terms: readonly string[]): string =>
  `\n${terms.map(printable).join('\n').toLowerCase()}\n`;

export const sum = (values: Iterable<number> = []): number =>
  [...values].reduce((a, b) => a + b, 0);

function nodeOf(
  name: string,
  found: readonly (IndexedResource | undefined)[],
  terms: readonly string[] = [],
  troubled = false,
): GraphNode {
  const resources = found.filter(each => each !== undefined);
  const text = searchable([name, ...resources.map(each => each.name), ...terms]);
  troubled ||= resources.some(each => isTrouble(resourceBadge(each)));
  return { name, resources, text, troubled };
}

function clusterNode(cluster: ClusterDump, index: ResourceIndex, rates?: Counts): ClusterNode {
  const { name, endpointsName, endpoints, members } = cluster;
  const lists = [ENDPOINTS, LINKERD_ENDPOINTS].map(kind => index.get(kind, endpointsName));
  const addresses = members ? [] : endpoints.map(({ address }) => address);
  const troubled = isTrouble(clusterBadge(cluster));
  const node = nodeOf(name, [index.get(CLUSTER, name), ...lists], addresses, troubled);
  const endpointRates = rates?.get(name);
  return { ...node, cluster, endpointRates, rate: rates && sum(endpointRates?.values()), uses: 0 };
}

export function* buildGraph(
  dump: XdsDump,
  index: ResourceIndex,
  rates: Counts | undefined,
): Generator<void, Graph> {
  const clusters = new Map<string, ClusterNode>();
  for (const cluster of dump.clusters) {
    yield;
    clusters.set(cluster.name, clusterNode(cluster, index, rates));
  }
  for (const resource of index.all(CLUSTER)) {
    yield;
    const { name } = resource;
    if (!clusters.has(name)) clusters.set(name, { ...nodeOf(name, [resource]), uses: 0 });
  }
  const paths: Path[] = [];
  const use = (name: string): ClusterNode => {
    const node = clusters.get(name) ?? { ...nodeOf(name, []), uses: 0 };
    clusters.set(name, node);
    node.uses++;
    return node;
  };
  const seen = new Set<string>();
  for (const target of dump.targets) {
    yield;
    // A dispatcher and a watch of one name are two targets with the same routes.
    const key = JSON.stringify([target.name, target.listener, target.host]);
    if (seen.has(key)) continue;
    seen.add(key);
    const own = [LISTENER, ...LINKERD_ROUTES].map(kind => index.get(kind, target.listener));
    const listener = { ...nodeOf(target.name, own, [target.host], !!target.error), target };
    const before = paths.length;
    for (const table of target.tables) {
      const routes = table.inline ? undefined : index.get(ROUTES, table.routeConfiguration);
      for (const [position, each] of table.routes.entries()) {
        yield;
        const node = nodeOf(each.name, [routes], [each.match]);
        const route = { ...node, table, route: each, position };
        if (each.clusters.length === 0) paths.push({ listener, route });
        for (const { name, share } of each.clusters) {
          yield;
          const cluster = use(name);
          paths.push({ listener, route, cluster, share });
          for (const member of cluster.cluster?.members ?? []) {
            paths.push({ listener, route, cluster: use(member), via: name });
          }
        }
      }
    }
    if (paths.length === before) paths.push({ listener });
  }
  const used = new Set(dump.targets.map(({ listener }) => listener));
  for (const resource of index.all(LISTENER)) {
    yield;
    if (!used.has(resource.name)) paths.push({ listener: nodeOf(resource.name, [resource]) });
  }
  for (const cluster of clusters.values()) if (cluster.uses === 0) paths.push({ cluster });
  return { paths, clusters, targetCount: seen.size };
}
