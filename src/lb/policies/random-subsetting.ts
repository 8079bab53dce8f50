import { createHash } from 'node:crypto';
import { isUsable } from '../../resources/cluster/endpoints';
import type { Endpoint, Locality, PolicyConfig } from '../../resources/model/clusters';
import type { Clock } from '../../util/clock';
import { envoy } from '../../wire/generated/policies';
import type { Host } from '../host';
import type { PolicyContext, PolicyType } from '../policy';
import { createPolicy, expectedWeights } from '.';

const { RandomSubsetting } = envoy.extensions.load_balancing_policies.random_subsetting.v3;

interface Settings {
  readonly size: number;
  readonly child: PolicyConfig;
}

/** With rendezvous hashing, an endpoint that comes or goes changes at most one (gRFC A68). */
class Subsetter {
  private readonly byPriority = new WeakMap<readonly Locality[], Map<number, Set<Endpoint>>>();

  constructor(private readonly seed: number) {}

  take(endpoints: readonly Endpoint[], size: number): Set<Endpoint> {
    if (endpoints.length <= size) return new Set(endpoints);
    const ranked = endpoints
      .map(endpoint => ({ endpoint, rank: this.rankOf(endpoint) }))
      .sort((a, b) => a.rank - b.rank);
    return new Set(ranked.slice(0, size).map(({ endpoint }) => endpoint));
  }

  /** The subset is worked out once, for all of the localities' policies. */
  takeAcross(localities: readonly Locality[], size: number): Set<Endpoint> {
    const bySize = this.byPriority.get(localities) ?? new Map<number, Set<Endpoint>>();
    const subset = bySize.get(size) ?? this.take(usableEndpoints(localities), size);
    this.byPriority.set(localities, bySize.set(size, subset));
    return subset;
  }

  /** The seed is private, so the hash need not be XXH64, which loads asynchronously. */
  private rankOf({ address }: Endpoint): number {
    return createHash('sha256').update(`${this.seed} ${address}`).digest().readUIntBE(0, 6);
  }
}

function usableEndpoints(localities: readonly Locality[]): Endpoint[] {
  const weighted = localities.filter(({ weight }) => weight > 0);
  return (weighted.length > 0 ? weighted : localities)
    .flatMap(({ endpoints }) => endpoints)
    .filter(isUsable);
}

/** Localities each have a policy, and must agree on one subset: they share their client's seed. */
const shared = new WeakMap<Clock, Subsetter>();

function sharedSubsetter({ clock, random }: PolicyContext): Subsetter {
  const subsetter = shared.get(clock) ?? new Subsetter(random());
  shared.set(clock, subsetter);
  return subsetter;
}

export const randomSubsetting: PolicyType<Settings> = {
  parse(bytes, check) {
    const { subsetSize, childPolicy } = check.decode(RandomSubsetting, bytes);
    const size = subsetSize?.value || check.reject('subset_size', 'must be at least 1');
    const child = check.within('child_policy', () =>
      check.context.policies.fromList(childPolicy, check),
    );
    return { size, child };
  },
  localities: ({ child }) => child,
  /** Over many clients, subsets leave each endpoint the share that the child policy gives it. */
  expect: ({ child }, hosts, localities) => expectedWeights(child, hosts, localities),
  /** It is the child policy, shown fewer hosts. */
  create({ size, child }, context) {
    // Above `wrr_locality`, the subset is of the whole priority, and only then split by locality.
    const spansLocalities = child.byLocality;
    const subsetter = spansLocalities ? sharedSubsetter(context) : new Subsetter(context.random());
    const policy = createPolicy(child, context);
    const selectFurther = policy.select?.bind(policy);
    policy.select = <H extends Host>(hosts: readonly H[], localities: readonly Locality[]) => {
      const listed = hosts.map(host => host.endpoint);
      const subset = spansLocalities
        ? subsetter.takeAcross(localities, size)
        : subsetter.take(listed, size);
      const selected = hosts.filter(host => subset.has(host.endpoint));
      return selectFurther?.(selected, localities) ?? selected;
    };
    return policy;
  },
};
