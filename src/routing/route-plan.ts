// Finds a request's route and cluster, and works out once what happens to such requests. Channels,
// dispatchers, gateways, servers and `explain` all ask this.
import { type ActiveFilter, createFilters } from '../filters/runner';
import { clusterLabel, virtualHostLabel } from '../resources/labels';
import type { Cluster } from '../resources/model/clusters';
import type { HeaderEdits, HttpForward, HttpLevel, Mirror } from '../resources/model/http';
import type { Role } from '../resources/model/listener';
import type {
  FilterOverrides,
  HttpFilter,
  Route,
  RouteMatch,
  VirtualHost,
  WeightedCluster,
} from '../resources/model/routes';
import { NONE } from '../resources/validation';
import { WeightedChoice } from '../util/collections';
import type { Chance, RuntimeSnapshot } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { RouteTable } from '../watchers/graph/route-table';
import type { RouteRequest } from './request';
import { createRouteFinder, type RouteFinder } from './route-index';

/** A server's table has no clusters. */
export type Table = Pick<RouteTable, 'http' | 'routeConfiguration' | 'virtualHost'> &
  Partial<Pick<RouteTable, 'cells' | 'listener'>>;

const NO_SETTINGS: HttpForward = {};
/** It stands in where a route lists no clusters, since its filters run all the same. */
const NO_CLUSTER: readonly WeightedCluster[] = [{ name: '', weight: 1, filterOverrides: {} }];

/** What happens to the requests that take one route to one of its clusters. */
export class RoutePlan {
  /** It is empty if the route forwards nothing, or the request lacks its `cluster_header`. */
  readonly cluster: string;
  /** Those that have work to do. Usually there are none. */
  readonly filters: readonly ActiveFilter[];
  /** In the order in which they are applied. */
  readonly requestEdits: readonly HeaderEdits[];
  readonly responseEdits: readonly HeaderEdits[];
  readonly mirrors: readonly Mirror[];
  /** Why its requests fail, if they do. It completes a sentence about the route. */
  readonly problem: string | undefined;
  /** Whether the request's headers, host or path are changed before it is sent on. */
  readonly changesRequest: boolean;
  private ofClusters: WeakMap<object, readonly ActiveFilter[]> | undefined;

  constructor(
    readonly router: Router<Table>,
    readonly route: Route,
    readonly configured: WeightedCluster,
    /** It differs from the configured one if the runtime overrides that. */
    readonly weight: number,
    runtime: RuntimeSnapshot | undefined,
  ) {
    const { table, role } = router;
    const { levels, settings } = this;
    // The last edit wins. Envoy applies a weighted cluster's first, whichever way the rest go.
    const isReversed = table.routeConfiguration.http?.mostSpecificEditWins;
    const ordered = isReversed ? [levels[0], ...levels.slice(1).reverse()] : levels;
    const edits = (side: 'requestHeaders' | 'responseHeaders'): readonly HeaderEdits[] =>
      ordered.some(level => level?.[side]) ? ordered.flatMap(level => level?.[side] ?? []) : NONE;
    this.cluster = configured.name;
    const owner = table.listener && `Listener ${quote(table.listener.name)}`;
    this.filters = createFilters(table.http.filters, this.overrides, role, runtime, owner);
    this.requestEdits = edits('requestHeaders');
    // Envoy edits no headers of the redirect that `require_tls` makes.
    const responseEdits = route.match.withoutTls ? NONE : edits('responseHeaders');
    // The way in signs every response, routed or not.
    const via = (role === 'channel' || role === 'dispatcher') && table.http.settings?.gateway?.via;
    this.responseEdits = via ? [...responseEdits, appending('via', via)] : responseEdits;
    this.mirrors = levels.find(level => level?.mirrors)?.mirrors ?? NONE;
    this.problem = problemOf(route, levels, role);
    const rewritesHost = settings.hostRewrite && settings.hostRewrite.kind !== 'endpoint';
    this.changesRequest =
      this.requestEdits.length > 0 ||
      Boolean(configured.http?.hostRewrite ?? settings.pathRewrite ?? rewritesHost);
  }

  get virtualHost(): VirtualHost {
    return this.router.table.virtualHost;
  }

  get settings(): HttpForward {
    const { action } = this.route;
    return (action.kind === 'forward' && action.http) || NO_SETTINGS;
  }

  /** The settings of each level, the most specific first. */
  get levels(): readonly (HttpLevel | undefined)[] {
    const { virtualHost, routeConfiguration } = this.router.table;
    return [this.configured.http, this.route.http, virtualHost.http, routeConfiguration.http];
  }

  get overrides(): readonly FilterOverrides[] {
    const { virtualHost, routeConfiguration } = this.router.table;
    const levels = [this.configured, this.route, virtualHost, routeConfiguration];
    return levels.map(level => level.filterOverrides);
  }

  /** A cluster's own filters, which the route's overrides reach as they do the Listener's. */
  clusterFilters(
    cluster: Pick<Cluster, 'name' | 'filters'>,
    { runtime }: Chance,
  ): readonly ActiveFilter[] {
    const { filters: chain = NONE } = cluster;
    let filters = (this.ofClusters ??= new WeakMap()).get(chain);
    if (!filters) {
      const owner = clusterLabel(cluster);
      filters = createFilters(chain, this.overrides, this.router.role, runtime?.snapshot, owner);
      this.ofClusters.set(chain, filters);
    }
    return filters;
  }

  /** The same plan, for a cluster that a request or a mirror names. */
  withCluster(cluster: string): this {
    // The copies share it, so that a cluster's filters are not made anew for each request.
    this.ofClusters ??= new WeakMap();
    return Object.create(this, { cluster: { value: cluster } }) as this;
  }

  /** Why the request can be neither forwarded nor answered by the route, if it cannot. */
  failure({ path }: RouteRequest): XdsError | undefined {
    const { action } = this.route;
    const header = action.kind === 'forward' && this.cluster === '' && action.clusterHeader;
    if (!this.problem && !header) return undefined;
    const route = `The route of ${this.router.label} that matches ${quote(path)}`;
    if (this.problem) return new XdsError('UNSUPPORTED_ACTION', `${route} ${this.problem}`);
    const problem = `takes its cluster from the header ${quote(String(header))}, which the request lacks`;
    return new XdsError('NO_ROUTE', `${route} ${problem}`);
  }
}

function appending(name: string, value: string): HeaderEdits {
  return { remove: NONE, add: [{ name, value: [value], action: 'append', keepEmpty: false }] };
}

function problemOf(
  { action, match }: Route,
  levels: RoutePlan['levels'],
  role: Role,
): string | undefined {
  const isCall = role === 'channel' || role === 'server';
  const key = isCall ? 'grpcProblem' : 'problem';
  const setting =
    action.kind === 'unsupported' ? action.problem : levels.find(level => level?.[key])?.[key];
  if (setting) return `cannot forward ${isCall ? 'gRPC calls' : 'HTTP'}: ${setting}`;
  const isServed = action.kind === 'nonForwarding';
  if (role === 'server') return isServed ? undefined : 'lacks non_forwarding_action';
  if (role === 'sidecar') return undefined;
  if (isServed) return 'has non_forwarding_action, not `route`, so it forwards nothing';
  const field =
    (action.kind === 'forward' && action.clusterHeader && 'cluster_header') ||
    (action.kind === 'redirect' && (match.withoutTls ? 'require_tls' : 'redirect')) ||
    (action.kind === 'directResponse' && !action.answersCalls && 'direct_response');
  return isCall && field ? `has ${field}, which only HTTP requests can follow` : undefined;
}

/** One route, and the plans that the first request to take it has made. */
interface Entry<Plan extends RoutePlan> {
  readonly route: Route;
  readonly match: RouteMatch;
  plans: Plans<Plan> | undefined;
}

interface Plans<Plan extends RoutePlan> {
  readonly all: readonly Plan[];
  /** It is unset for a single plan, as is usual. */
  readonly weighted: WeightedChoice<Plan> | undefined;
  /** What they were worked out from, besides the table. */
  readonly runtime: RuntimeSnapshot | undefined;
  readonly discovered: unknown;
}

/** Routes one role's requests by one table. An adapter may give it a `Plan` that works out more. */
export class Router<T extends Table = RouteTable, Plan extends RoutePlan = RoutePlan> {
  private readonly finder: RouteFinder<Entry<Plan>>;
  private readonly latest: HttpFilter['latest'];

  constructor(
    readonly table: T,
    readonly role: Role,
    private readonly Plan = RoutePlan as new (
      ...given: ConstructorParameters<typeof RoutePlan>
    ) => Plan,
  ) {
    const { routes } = table.virtualHost;
    this.finder = createRouteFinder(
      routes.map(route => ({ route, match: route.match, plans: undefined })),
    );
    this.latest = table.http.filters.find(filter => filter.latest)?.latest;
  }

  get label(): string {
    return virtualHostLabel(this.table.virtualHost, this.table.routeConfiguration);
  }

  /** Gives undefined if no route matches. */
  route(request: RouteRequest, chance: Chance): Plan | undefined {
    const entry = this.finder.find(request, chance, this.pathToMatch(request));
    if (!entry) return undefined;
    const runtime = chance.runtime?.snapshot;
    const discovered = this.latest?.();
    let { plans } = entry;
    if (!plans || plans.runtime !== runtime || plans.discovered !== discovered) {
      const all = this.plansOf(entry.route, runtime);
      const weighted =
        all.length > 1 ? new WeightedChoice(all.filter(plan => plan.weight > 0)) : undefined;
      plans = entry.plans = { all, weighted, runtime, discovered };
    }
    const drawn = plans.weighted?.choose(chance.random);
    if (drawn) return this.reconsider(drawn, plans.all, request, chance);
    return plans.all[0] && namedByHeader(plans.all[0], request);
  }

  /** What path matchers see of a request. */
  pathToMatch({ path }: RouteRequest): string {
    if (!this.table.routeConfiguration.http?.ignorePathParameters) return path;
    return path.replace(/;.*/s, '');
  }

  /** A plan for each cluster that may take the route's requests. */
  plansOf(route: Route, runtime: RuntimeSnapshot | undefined): Plan[] {
    const { action } = route;
    const forward = action.kind === 'forward' && action.clusters.length > 0 ? action : undefined;
    const clusters = forward?.clusters ?? NO_CLUSTER;
    const weights = weightsOf(clusters, runtime);
    const plans = clusters.map(
      (cluster, index) => new this.Plan(this, route, cluster, weights[index] ?? 0, runtime),
    );
    const keepsAll = forward?.skipsEmpty ?? !weights.includes(0);
    return keepsAll ? plans : plans.filter(plan => plan.weight > 0);
  }

  noRoute({ path }: RouteRequest): XdsError {
    return new XdsError('NO_ROUTE', `No route of ${this.label} matches ${quote(path)}`);
  }

  /** The draw gives way to a cluster that can serve, or to the one of a session (gRFC A60). */
  private reconsider(
    drawn: Plan,
    all: readonly Plan[],
    request: RouteRequest,
    chance: Chance,
  ): Plan {
    const { action } = drawn.route;
    if (action.kind === 'forward' && action.skipsEmpty && this.cannotServe(drawn, chance)) {
      const others = all.filter(plan => !this.cannotServe(plan, chance));
      const weighted = new WeightedChoice(others.filter(({ weight }) => weight > 0));
      return weighted.choose(chance.random) ?? others[0] ?? drawn;
    }
    if (drawn.filters === NONE) return drawn;
    for (const { filter } of drawn.filters) {
      for (const name of filter.pinnedClusters?.(request) ?? NONE) {
        const pinned = name === drawn.cluster ? drawn : all.find(plan => plan.cluster === name);
        if (pinned) return pinned;
      }
    }
    return drawn;
  }

  /** A cluster that is still on its way is waited for. */
  private cannotServe({ cluster, configured }: Plan, chance: Chance): boolean {
    const resolved = this.table.cells?.get(cluster)?.resolved;
    if (!resolved || configured.neverSkipped) return false;
    if (chance.isDown?.(cluster)) return true;
    const priorities = resolved.endpoints?.priorities ?? NONE;
    return !priorities.some(localities => localities.some(({ endpoints }) => endpoints.length > 0));
  }
}

/** Gives a plan the cluster that the request names, if its route has `cluster_header`. */
export function namedByHeader<Plan extends RoutePlan>(plan: Plan, request: RouteRequest): Plan {
  const { action } = plan.route;
  const header = action.kind === 'forward' && action.clusterHeader;
  return header
    ? plan.withCluster(request.headers?.all(header)[0] ?? request.header(header) ?? '')
    : plan;
}

/** The runtime's overrides are ignored if they leave no cluster with any weight. */
export function weightsOf(
  clusters: readonly WeightedCluster[],
  runtime: RuntimeSnapshot | undefined,
): number[] {
  const overridden = clusters.map(
    ({ weight, weightKey }) => (weightKey ? runtime?.integer(weightKey) : undefined) ?? weight,
  );
  return overridden.some(Boolean) ? overridden : clusters.map(({ weight }) => weight);
}
