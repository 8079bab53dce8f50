import type { FilterOverrides, HttpFilter, WeightedCluster } from '../resources/model/routes';
import { NONE } from '../resources/validation';
import type { Random } from '../util/clock';
import { WeightedChoice } from '../util/weighted-choice';
import { activeFilters } from './filters/chain';
import type { Filter } from './filters/filter';
import type { RouteRequest } from './request';

export interface ChosenCluster {
  readonly name: string;
  readonly weight: number;
  /** Those that have work to do for its requests. Usually there are none. */
  readonly filters: readonly Filter[];
}

/** Chooses among one route's clusters: by weight, unless a session is tied to one (gRFC A60). */
export class ClusterChoice {
  private readonly clusters: readonly ChosenCluster[];
  private readonly weighted: WeightedChoice<ChosenCluster>;
  private byName: Map<string, ChosenCluster> | undefined;

  /** `levels` has the overrides of the route and of what holds it, most specific first. */
  constructor(
    clusters: readonly WeightedCluster[],
    chain: readonly HttpFilter[],
    levels: readonly FilterOverrides[],
  ) {
    this.clusters = clusters.map(({ name, weight, filterOverrides }) => {
      const filters = activeFilters(chain, [filterOverrides, ...levels]);
      return { name, weight, filters: filters.length ? filters : NONE };
    });
    this.weighted = new WeightedChoice(this.clusters);
  }

  choose(request: RouteRequest, random: Random): ChosenCluster | undefined {
    const drawn = this.weighted.choose(random);
    if (!drawn || drawn.filters === NONE || this.clusters.length === 1) return drawn;
    for (const filter of drawn.filters) {
      if (!filter.pinCluster) continue;
      this.byName ??= new Map(this.clusters.map(cluster => [cluster.name, cluster]));
      const pinned = filter.pinCluster(request, this.byName);
      if (pinned !== undefined) return pinned === drawn.name ? drawn : this.byName.get(pinned);
    }
    return drawn;
  }
}
