// Joins a dump's targets, clusters and resources into paths, which are what is searched and paged.
import type { ClusterDump, RouteDump, TableDump, TargetDump, XdsDump } from '../../inspect/dump';
import { printable } from '../../util/text';
import { clusterBadge, isTrouble } from './badges';
import { type Counts, sum } from './rates';
import {
  CLUSTER,
  ENDPOINTS,
  hasTrouble,
  type Held,
  LINKERD_ENDPOINTS,
  LINKERD_ROUTES,
  LISTENER,
  type ResourceIndex,
  ROUTES,
} from './resources';

interface GraphNode {
  readonly name: string;
  readonly held: readonly Held[];
  readonly troubled: boolean;
  /** See `searchable`. */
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

function nodeOf(
  name: string,
  found: readonly (Held | undefined)[],
  terms: readonly string[] = [],
  troubled = false,
): GraphNode {
  const held = found.filter(each => each !== undefined);
  const text = searchable([name, ...held.map(({ resource }) => resource.name), ...terms]);
  return { name, held, text, troubled: troubled || held.some(hasTrouble) };
}

function* clusterNodes(
  dump: XdsDump,
  index: ResourceIndex,
  rates: Counts | undefined,
): Generator<void, Map<string, ClusterNode>> {
  const nodes = new Map<string, ClusterNode>();
  for (const cluster of dump.clusters) {
    yield;
    const { name, endpointsName = '', endpoints, members } = cluster;
    const held = [
      index.get(CLUSTER)?.get(name),
      index.get(ENDPOINTS)?.get(endpointsName),
      index.get(LINKERD_ENDPOINTS)?.get(endpointsName),
    ];
    const addresses = members ? [] : endpoints.map(({ address }) => address);
    const endpointRates = rates?.get(name);
    const node = nodeOf(name, held, addresses, isTrouble(clusterBadge(cluster)));
    nodes.set(name, {
      ...node,
      cluster,
      endpointRates,
      rate: rates && sum(endpointRates?.values()),
      uses: 0,
    });
  }
  for (const [name, held] of index.get(CLUSTER) ?? []) {
    yield;
    if (!nodes.has(name)) nodes.set(name, { ...nodeOf(name, [held]), uses: 0 });
  }
  return nodes;
}

export function* buildGraph(
  dump: XdsDump,
  index: ResourceIndex,
  rates: Counts | undefined,
): Generator<void, Graph> {
  const clusters = yield* clusterNodes(dump, index, rates);
  const paths: Path[] = [];
  const use = (name: string): ClusterNode => {
    const node = clusters.get(name) ?? { ...nodeOf(name, []), uses: 0 };
    clusters.set(name, node);
    node.uses++;
    return node;
  };
  const unusedListeners = new Map(index.get(LISTENER));
  const seen = new Set<string>();
  for (const target of dump.targets) {
    yield;
    // A dispatcher and a watch of one name are two targets with the same routes.
    const key = JSON.stringify([target.name, target.listener, target.host]);
    if (seen.has(key)) continue;
    seen.add(key);
    unusedListeners.delete(target.listener);
    const held = [LISTENER, ...LINKERD_ROUTES].map(type => index.get(type)?.get(target.listener));
    const listener = { ...nodeOf(target.name, held, [target.host], !!target.error), target };
    const before = paths.length;
    for (const table of target.tables) {
      const routes = table.inline ? undefined : index.get(ROUTES)?.get(table.routeConfiguration);
      for (const [position, each] of table.routes.entries()) {
        yield;
        const route = {
          ...nodeOf(each.name, [routes], [each.match]),
          table,
          route: each,
          position,
        };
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
  for (const [name, held] of unusedListeners) {
    yield;
    paths.push({ listener: nodeOf(name, [held]) });
  }
  for (const cluster of clusters.values()) if (cluster.uses === 0) paths.push({ cluster });
  return { paths, clusters, targetCount: seen.size };
}
