import { localityKey } from '../resources/endpoints';
import type { Cluster, Endpoint, Endpoints, Locality } from '../resources/model/clusters';
import type { Clock } from '../util/clock';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import { type ChangeListener, Group } from './group';
import { Host, type HostOwner } from './host';
import { createPolicy } from './policies';
import { Tier } from './tier';
import type { Connection, Transport } from './transport';

/** A cluster's endpoints, laid out in priorities and localities. Hosts that stay are left alone. */
export class HostSet<C extends Connection> implements HostOwner<C> {
  tiers: readonly Tier<C>[] = [];
  private hosts = new Map<string, Host<C>>();

  constructor(
    public cluster: Cluster,
    public endpoints: Endpoints,
    readonly transport: Transport<C>,
    private readonly env: Environment,
    private readonly listener: ChangeListener,
  ) {
    this.layOut(false);
  }

  get clock(): Clock {
    return this.env.clock;
  }

  update(cluster: Cluster, endpoints: Endpoints): void {
    const samePolicy = JSON.stringify(cluster.policy) === JSON.stringify(this.cluster.policy);
    const sameEndpoints = endpoints === this.endpoints;
    this.cluster = cluster;
    this.endpoints = endpoints;
    if (!samePolicy || !sameEndpoints) this.layOut(samePolicy);
  }

  close(): void {
    for (const tier of this.tiers) tier.stop();
  }

  /** Why none of its hosts can take a call. */
  failure(): XdsError {
    const cluster = `Cluster ${quote(this.cluster.name)}`;
    const assignment = `ClusterLoadAssignment ${quote(this.endpoints.name)}`;
    const [host] = this.hosts.values();
    if (host) {
      const which =
        this.hosts.size > 1 ? `any of its ${this.hosts.size} endpoints` : 'its endpoint';
      const problem = `${cluster} cannot connect to ${which}. ${host.address}: ${host.failure}`;
      return new XdsError('ENDPOINTS_UNREACHABLE', problem);
    }
    const listed = this.endpoints.priorities.flat().flatMap(({ endpoints }) => endpoints);
    if (listed.length === 0) {
      return new XdsError('NO_ENDPOINTS', `${cluster} has no endpoints: ${assignment} lists none`);
    }
    const marks = [...new Set(listed.map(({ health }) => health))].join(' or ');
    const problem = `${cluster} has no healthy endpoints: ${assignment} marks all ${listed.length} ${marks}`;
    return new XdsError('NO_HEALTHY_ENDPOINTS', problem);
  }

  private layOut(keepPolicies: boolean): void {
    const { hosts: oldHosts, tiers: oldTiers, cluster, env, listener } = this;
    this.hosts = new Map();
    const hostFor = (endpoint: Endpoint): Host<C> => {
      const host = oldHosts.get(endpoint.address) ?? new Host(endpoint, this);
      host.endpoint = endpoint;
      oldHosts.delete(endpoint.address);
      this.hosts.set(endpoint.address, host);
      return host;
    };
    this.tiers = this.endpoints.priorities.map((localities, priority) => {
      const tier = oldTiers[priority] ?? new Tier<C>(env, listener);
      const oldGroups = new Map(keepPolicies ? tier.groups.map(old => [old.key, old]) : []);
      const groups = shares(localities, cluster).map(({ key, weight, endpoints }) => {
        const group =
          oldGroups.get(key) ?? new Group<C>(key, createPolicy(cluster.policy, env), listener);
        group.weight = weight;
        group.setHosts(endpoints.filter(isUsable).map(hostFor));
        return group;
      });
      tier.setGroups(groups);
      return tier;
    });
    for (const host of oldHosts.values()) {
      host.observer = undefined;
      host.disconnect();
    }
    // Their hosts have been dealt with: some may have moved to a priority that remains.
    for (const tier of oldTiers.slice(this.tiers.length)) {
      tier.setGroups([]);
      tier.stop();
    }
  }
}

interface Share {
  readonly key: string;
  readonly weight: number;
  readonly endpoints: readonly Endpoint[];
}

/** How a priority's traffic is split before the policy picks. */
function shares(localities: readonly Locality[], { policy }: Cluster): Share[] {
  const weighted = policy.byLocality ? localities.filter(({ weight }) => weight > 0) : [];
  if (weighted.length === 0) {
    return [{ key: '', weight: 1, endpoints: localities.flatMap(({ endpoints }) => endpoints) }];
  }
  const byKey = new Map<string, Share>();
  for (const locality of weighted) {
    const key = localityKey(locality);
    const endpoints = byKey.get(key)?.endpoints.concat(locality.endpoints) ?? locality.endpoints;
    byKey.set(key, { key, weight: locality.weight, endpoints });
  }
  return [...byKey.values()];
}

function isUsable({ health }: Endpoint): boolean {
  return health === 'HEALTHY' || health === 'UNKNOWN';
}
