import { activeFilters } from '../filters/chain';
import type { Filter } from '../filters/filter';
import type { FilterOverrides, HttpFilter, WeightedCluster } from '../resources/model/routes';
import type { ResolvedCluster } from '../resources/model/target';
import { NONE } from '../resources/validation';
import { trimmed } from '../util/arrays';
import type { Chance, RuntimeSnapshot } from '../util/environment';
import { WeightedChoice } from '../util/weighted-choice';
import type { RouteRequest } from './request';

export interface ChosenCluster {
  readonly name: string;
  readonly weight: number;
  readonly configured: WeightedCluster;
  /** Those that have work to do for its requests. Usually there are none. */
  readonly filters: readonly Filter[];
}

type Cells = ReadonlyMap<string, { readonly resolved: ResolvedCluster | undefined }>;

/** Chooses among one route's clusters: by weight, unless a session is tied to one (gRFC A60). */
export class ClusterChoice {
  private clusters: readonly ChosenCluster[] = NONE;
  private weighted: WeightedChoice<ChosenCluster> | undefined;
  private byName: Map<string, ChosenCluster> | undefined;
  /** What the weights and filters were worked out from. */
  private runtime: RuntimeSnapshot | undefined;
  private discovered: ReadonlyMap<string, HttpFilter> | undefined;
  private readonly latest: HttpFilter['latest'];

  /**
   * `levels` has the overrides of the route and of what holds it, most specific first. `cells` is
   * set for a route that passes over clusters that are empty or down.
   */
  constructor(
    private readonly configured: readonly WeightedCluster[],
    private readonly chain: readonly HttpFilter[],
    private readonly levels: readonly FilterOverrides[],
    private readonly protocol: 'grpc' | 'http' = 'grpc',
    private readonly cells?: Cells,
  ) {
    this.latest = chain.find(filter => filter.latest)?.latest;
  }

  choose(request: RouteRequest, chance: Chance): ChosenCluster | undefined {
    const runtime = chance.runtime?.snapshot;
    const discovered = this.latest?.();
    if (!this.weighted || runtime !== this.runtime || discovered !== this.discovered) {
      this.runtime = runtime;
      this.discovered = discovered;
      this.weighted = this.prepare();
    }
    const drawn = this.weighted.choose(chance.random);
    if (drawn && this.cells && cannotServe(drawn, this.cells, chance)) {
      const others = this.clusters.filter(cluster => !cannotServe(cluster, this.cells, chance));
      const weighted = others.filter(({ weight }) => weight > 0);
      return new WeightedChoice(weighted).choose(chance.random) ?? others[0] ?? drawn;
    }
    if (!drawn || drawn.filters === NONE || this.clusters.length === 1) return drawn;
    for (const filter of drawn.filters) {
      if (!filter.pinCluster) continue;
      this.byName ??= new Map(this.clusters.map(cluster => [cluster.name, cluster]));
      const pinned = filter.pinCluster(request, this.byName);
      if (pinned !== undefined) return pinned === drawn.name ? drawn : this.byName.get(pinned);
    }
    return drawn;
  }

  private prepare(): WeightedChoice<ChosenCluster> {
    const { runtime, discovered } = this;
    const chain = this.chain.map(filter => {
      const now = filter.latest && discovered?.get(filter.name);
      return now ? { ...now, disabled: filter.disabled } : filter;
    });
    const overridden = ({ weight, weightKey }: WeightedCluster): number =>
      (weightKey ? runtime?.integer(weightKey) : undefined) ?? weight;
    // Overrides that leave no cluster with any weight are ignored.
    const usable = this.configured.some(overridden);
    const clusters = this.configured.flatMap(cluster => {
      const weight = usable ? overridden(cluster) : cluster.weight;
      if (weight === 0 && !this.cells) return [];
      const levels = [cluster.filterOverrides, ...this.levels];
      const filters = activeFilters(chain, levels, runtime, this.protocol);
      return {
        name: cluster.name,
        weight,
        configured: cluster,
        filters: filters.length ? filters : NONE,
      };
    });
    this.clusters = trimmed(clusters);
    this.byName = undefined;
    return new WeightedChoice(this.clusters.filter(({ weight }) => weight > 0));
  }
}

/** One that is still on its way is waited for. */
function cannotServe(
  { name, configured }: ChosenCluster,
  cells: Cells | undefined,
  chance: Chance,
): boolean {
  const resolved = cells?.get(name)?.resolved;
  if (!resolved || configured.neverSkipped) return false;
  if (chance.isDown?.(name)) return true;
  const localities = resolved.endpoints?.priorities ?? NONE;
  return !localities.some(tier => tier.some(({ endpoints }) => endpoints.length > 0));
}
