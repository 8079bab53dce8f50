import {
  ENDPOINTS,
  type IndexedResource,
  LINKERD_ENDPOINTS,
  LINKERD_ROUTES,
  ResourceIndex,
} from '../../admin/view/resources';
import type { ClusterDump, TargetDump, XdsDump } from '../../inspect/dump';
import { LINKERD_STATES, linkerdStates } from '../../inspect/dump/linkerd';
import type { EndpointDump, RouteDump, TableDump } from '../../inspect/dump/types';
import { percent } from '../../routing/describe';
import { listSome, plural, quote } from '../../util/text';
import {
  bad,
  bold,
  dim,
  good,
  type Part,
  seconds,
  type Terminal,
  variantOf,
  warn,
} from '../terminal';

interface Branch {
  readonly parts: Part[];
  readonly children?: Branch[];
}

/** Aggregates come flattened, so only a foreign dump could nest deeper. */
const MAX_CLUSTER_DEPTH = 16;

/** A dump as a tree, and whether all is well in it. */
export class Tree {
  private faults = 0;
  private readonly roots: Branch[];
  private readonly index: ResourceIndex;
  private readonly clusters: Map<string, ClusterDump>;
  private readonly drawn = new Set<IndexedResource | ClusterDump>();
  /** The names of ClusterLoadAssignments, by their errors. */
  private readonly brokenEndpoints = new Map<string | undefined, string>();
  private readonly faulty = new Set<string>();
  private readonly told = new Set<string>();
  private readonly isLinkerd: boolean;
  /** What a cluster and its list of endpoints are called. */
  private readonly words: { cluster: string; endpoints: string };

  /** With `whole`, resources that no target uses are listed too. */
  constructor(dump: XdsDump, whole: boolean) {
    this.isLinkerd = dump.linkerd !== undefined;
    this.words = this.isLinkerd
      ? { cluster: 'Backend', endpoints: LINKERD_ENDPOINTS }
      : { cluster: 'Cluster', endpoints: ENDPOINTS };
    this.index = ResourceIndex.of(dump);
    this.clusters = new Map(dump.clusters.map(cluster => [cluster.name, cluster]));
    for (const { name, error } of this.index.all(this.words.endpoints)) {
      if (error) this.brokenEndpoints.set(error, name);
    }
    this.roots = [this.node(dump), ...dump.targets.map(target => this.target(target))];
    if (!whole) return;
    const others = this.index.all().filter(found => !this.drawn.has(found));
    const children = others.map(({ kind, name }) => this.resource(kind, name));
    if (children.length > 0) this.roots.push({ parts: [bold('Other resources')], children });
    else if (dump.targets.length === 0 && this.isFine)
      this.roots.push({ parts: ['No resources.'] });
  }

  get isFine(): boolean {
    return this.faults === 0;
  }

  print(terminal: Terminal): void {
    const draw = ({ parts, children = [] }: Branch, lead: string, indent: string): void => {
      terminal.line(lead && dim(lead), ...parts);
      children.forEach((child, index) => {
        const isLast = index === children.length - 1;
        draw(child, indent + (isLast ? '└─ ' : '├─ '), indent + (isLast ? '   ' : '│  '));
      });
    };
    this.roots.forEach((root, index) => {
      if (index > 0) terminal.line();
      draw(root, '', '');
    });
  }

  private node(dump: XdsDump): Branch {
    const { node, servers, sources } = dump;
    const children = [
      ...servers.map(({ uri, controller, apiType, state, error }) => ({
        parts: [
          `${controller ? 'Controller' : 'Server'} ${uri}  `,
          dim(`${controller ?? variantOf(apiType)}  `),
          state === 'connected' ? good(state) : error ? bad('unreachable') : warn(state),
        ],
        children: state === 'connected' ? [] : this.fault(error),
      })),
      ...sources.map(({ description, error }) => ({
        parts: [`Source ${description}`],
        children: this.fault(error),
      })),
      ...linkerdStates(dump).map(({ subject, state, error }) => ({
        parts: [`${subject}  `, error ? bad(state) : good(state)],
        children: this.fault(error),
      })),
    ];
    return { parts: [this.isLinkerd ? 'Workload ' : 'Node ', bold(quote(node.id))], children };
  }

  private target({ name, listener, host, state, error, tables }: TargetDump): Branch {
    if (state !== 'ready') this.faults++;
    const paint = state === 'ready' ? good : state === 'broken' ? bad : warn;
    const before = this.faults;
    const below = (): Branch[] => tables.map(table => this.table(table));
    const roots = this.isLinkerd
      ? this.service(listener, tables)
      : [this.resource('Listener', listener, below())];
    const status = state === 'ready' && this.faults > before ? warn('has faults') : paint(state);
    return {
      parts: ['Target ', bold(name), host !== name && ` for host ${host}`, '  ', status],
      children: [...roots, ...this.fault(error?.message)],
    };
  }

  private service(name: string, tables: readonly TableDump[]): Branch[] {
    const streams = LINKERD_ROUTES.filter(kind => this.index.get(kind, name));
    return [
      ...streams.map(kind => this.resource(kind, name)),
      ...tables.flatMap(({ routes }) => routes.map(route => this.route(route))),
    ];
  }

  private table({ scope, routeConfiguration, inline, virtualHost, routes }: TableDump): Branch {
    const children = routes.map(route => this.route(route));
    const host = { parts: ['VirtualHost ', bold(virtualHost)], children };
    const table = inline ? host : this.resource('RouteConfiguration', routeConfiguration, [host]);
    return scope === undefined ? table : this.resource('ScopedRouteConfiguration', scope, [table]);
  }

  private route({ name, match, action, clusters }: RouteDump): Branch {
    return {
      parts: ['Route ', name && bold(`${name} `), match, action && ` → ${action}`],
      children: clusters.map(each => this.cluster(each.name, `${percent(each.share)} `)),
    };
  }

  private cluster(name: string, lead: string, depth = 0): Branch {
    const cluster = this.clusters.get(name);
    if (!cluster || this.drawn.has(cluster) || depth > MAX_CLUSTER_DEPTH) {
      if (this.faulty.has(name)) this.faults++;
      return { parts: [lead, `${this.words.cluster} `, bold(name), cluster && dim('  as above')] };
    }
    this.drawn.add(cluster);
    const before = this.faults;
    const { kind, policy, members, endpoints, error } = cluster;
    // A broken cluster does not name its endpoints, but may carry their error.
    const endpointsName = cluster.endpointsName ?? this.brokenEndpoints.get(error?.message);
    let below = members
      ? members.map(member => this.cluster(member, '', depth + 1))
      : endpoints.map(endpointOf);
    if (endpointsName !== undefined)
      below = [this.resource(this.words.endpoints, endpointsName, below)];
    const { parts, children = [] } = this.resource(this.words.cluster, name, below);
    // An aggregate may do without a member.
    const isStarved = depth === 0 && kind && !error && !endpoints.some(({ share }) => share > 0);
    const problem = isStarved
      ? this.fault('no endpoint can take requests', true)
      : this.fault(error?.message);
    if (this.faults > before) this.faulty.add(name);
    const summary =
      kind && dim(`  ${[!this.isLinkerd && kind, policy].filter(Boolean).join(', ')}`);
    return { parts: [lead, ...parts, summary], children: [...children, ...problem] };
  }

  private resource(kind: string, name: string, below: Branch[] = []): Branch {
    const found = this.index.get(kind, name);
    const parts = [`${kind} `, bold(name)];
    if (!found) return { parts, children: below };
    this.drawn.add(found);
    const { state, version, rejectedVersion, ttlMs, expiresInMs = 0, error, skipped } = found;
    const isFaulty = state !== 'ACKED' && state !== 'REQUESTED';
    if (isFaulty) this.faults++;
    const shown = (this.isLinkerd ? LINKERD_STATES.get(state) : undefined) ?? state;
    parts.push(
      '  ',
      isFaulty ? bad(shown) : state === 'ACKED' ? good(shown) : warn(shown),
      rejectedVersion && ` version ${rejectedVersion}`,
      version && dim(`${isFaulty ? ', using' : ''} version ${version}`),
      ttlMs !== undefined && dim(`, TTL ${seconds(ttlMs)} (${seconds(expiresInMs)} left)`),
    );
    const notes = skipped ? [{ parts: [warn('skipped'), `: ${listSome(skipped, String)}`] }] : [];
    return { parts, children: [...this.fault(error, isFaulty), ...notes, ...below] };
  }

  /** A fault shows at each link that it breaks, and is told at the first unless `always`. */
  private fault(message: string | undefined, always = false): Branch[] {
    if (!message) return [];
    this.faults++;
    if (this.told.has(message) && !always) return [];
    this.told.add(message);
    return [{ parts: [bad('error'), `: ${message}`] }];
  }
}

function endpointOf(endpoint: EndpointDump): Branch {
  const { address, share, health, weight, priority, locality, connection, requests } = endpoint;
  const details = [
    locality,
    priority > 0 && `priority ${priority}`,
    weight !== 1 && `weight ${weight}`,
    connection && `connection ${connection}`,
    requests !== undefined && plural(requests, 'request'),
  ].filter(Boolean);
  const troubles = [
    health !== 'HEALTHY' && health !== 'UNKNOWN' && health,
    endpoint.ejected && 'ejected',
    endpoint.failingChecks && 'failing health checks',
    endpoint.failure,
  ].filter(Boolean);
  return {
    parts: [
      `${percent(share)} ${address}`,
      details.length > 0 && dim(`  ${details.join(', ')}`),
      troubles.length > 0 && warn(`  ${troubles.join(', ')}`),
    ],
  };
}
