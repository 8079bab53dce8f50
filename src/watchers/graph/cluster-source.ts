import type { Cluster, Discovery, Endpoints } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { EndpointsType } from '../../resources/types';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { Aggregate } from './aggregate';
import type { CellOwner, ClusterCell } from './cluster-cell';
import { DnsEndpoints } from './dns';
import { LedsEndpoints } from './leds';
import { LocalCluster } from './local-cluster';

/** Undefined while something is on its way. */
export type Found = ResolvedCluster | XdsError | undefined;

/** EDS or DNS. */
interface EndpointSource {
  readonly value: Endpoints | undefined;
  readonly error: XdsError | undefined;
  cancel(): void;
}

/** One version of a cluster, and the subscriptions that its endpoints or members come from. */
export class ClusterSource {
  readonly aggregate: Aggregate | undefined;
  private readonly endpoints: EndpointSource | undefined;
  private readonly dns: DnsEndpoints | undefined;
  private leds: LedsEndpoints | undefined;
  private local: LocalCluster | undefined;
  /** The last assignment before any needed LEDS. */
  private plain: Endpoints | undefined;

  constructor(
    public cluster: Cluster,
    private readonly cell: ClusterCell,
    private readonly owner: CellOwner,
    previous: ClusterSource | undefined,
  ) {
    const { discovery } = cluster;
    if (discovery.kind === 'eds') {
      this.endpoints = owner.resources.subscribe(
        EndpointsType,
        discovery.name,
        cell,
        discovery.source,
      );
    } else if (discovery.kind === 'aggregate' && !owner.isLeaf) {
      this.aggregate = new Aggregate(cell, owner);
    } else if ('family' in discovery) {
      const changed = (): void => cell.changed();
      this.dns = new DnsEndpoints(cell.name, discovery, owner.env, changed, previous?.dns);
      this.endpoints = this.dns;
    }
  }

  /** Moves on to `cluster`, unless that needs other subscriptions. */
  adopt(cluster: Cluster): boolean {
    const fits =
      cluster === this.cluster || keyOf(cluster.discovery) === keyOf(this.cluster.discovery);
    if (fits) this.cluster = cluster;
    return fits;
  }

  read(): Found {
    const { cluster } = this;
    const { name } = this.cell;
    const { discovery, unsupported } = cluster;
    if (unsupported) {
      return new XdsError(
        'RESOURCE_INVALID',
        `Cluster ${quote(name)} takes no request: ${unsupported}`,
      );
    }
    if (discovery.kind === 'aggregate') {
      const members = this.aggregate ? this.aggregate.refresh(cluster) : [];
      return members instanceof XdsError ? members : members && { name, cluster, members };
    }
    const listed = discovery.kind === 'static' ? discovery.endpoints : this.endpoints?.value;
    if (!listed) {
      this.leds?.cancel();
      this.leds = this.plain = undefined;
      return this.endpoints?.error;
    }
    const endpoints = this.withLeds(listed);
    if (!endpoints || endpoints instanceof XdsError) return endpoints;
    return { name, cluster, endpoints: this.withCallers(endpoints) };
  }

  private withCallers(listed: Endpoints): Endpoints {
    const { zones } = this.owner.env;
    if (!zones || !this.cluster.policy.zoneAware) return listed;
    this.local ??= new LocalCluster(zones, this.owner, () => this.cell.changed());
    return this.local.fill(listed);
  }

  private withLeds(listed: Endpoints): Endpoints | XdsError | undefined {
    if (!this.leds) {
      if (!listed.priorities.some(each => each.some(({ leds }) => leds)))
        return (this.plain = listed);
      this.leds = new LedsEndpoints(this.owner.resources, this.cell, this.plain);
    }
    return this.leds.fill(listed);
  }

  close(): void {
    this.endpoints?.cancel();
    this.leds?.cancel();
    this.local?.close();
    this.aggregate?.close();
  }
}

function keyOf(discovery: Discovery): string {
  if ('family' in discovery) return JSON.stringify(discovery);
  return discovery.kind === 'eds'
    ? `eds ${discovery.source?.key} ${discovery.name}`
    : discovery.kind;
}
