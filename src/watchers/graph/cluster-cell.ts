// Warms one cluster: the Cluster, and then its endpoints or its members.
import { localityKey, soleEndpoint } from '../../resources/cluster/endpoints';
import { clusterLabel } from '../../resources/labels';
import type { Cluster, Discovery, Endpoints } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { ClusterType, EndpointsType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import { isOutage, XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';
import { Aggregate } from './aggregate';
import { isRemoval, RemovalGrace } from './dependency';
import { DnsEndpoints } from './dns';
import { LedsEndpoints } from './leds';

/** What a cell needs of its pool, or of the aggregate above it. */
export interface CellOwner {
  readonly resources: Resources;
  readonly env: Environment;
  /** Whether calls go to the cell. Only an aggregate has this, which flattens those beneath it. */
  isLeaf?(cell: ClusterCell): boolean;
  /** Asks for `refresh` to be called soon. */
  touch(cell: ClusterCell): void;
  /** Whether the newest routes name the cell, rather than only those that they will replace. */
  isWanted(cell: ClusterCell): boolean;
}

/** One cluster of one graph. It outlives route tables, so its changes touch nothing else. */
export class ClusterCell implements Subscriber<unknown> {
  /** It is unset until the cluster is warm. */
  resolved: ResolvedCluster | undefined;
  /** It was removed a moment ago, and calls wait to see whether the routes follow. */
  paused = false;
  private readonly cluster: Subscription<Cluster>;
  private serving: ClusterSource | undefined;
  /** Set while a cluster that has changed its type or its source of endpoints is warming. */
  private next: ClusterSource | undefined;
  private grace: RemovalGrace | undefined;

  constructor(
    readonly name: string,
    private readonly owner: CellOwner,
  ) {
    this.cluster = owner.resources.subscribe(ClusterType, name, this);
    this.refresh();
  }

  /** Whether it has a value, or an error that is about it and not about the control plane. */
  get settled(): boolean {
    return this.resolved !== undefined && !isOutage(this.resolved.error);
  }

  /** Whether the Cluster has arrived, though its endpoints may not have. */
  get exists(): boolean {
    return this.cluster.value !== undefined;
  }

  /** Cells with one key have the same endpoints, and may share connections. */
  get key(): string {
    const isOwn = this.resolved?.cluster?.discovery.kind === 'original_dst';
    return isOwn ? `${this.name}\n${this.owner.resources.destination}` : this.name;
  }

  /** Whether it is serving something that was removed. */
  get lingering(): boolean {
    return this.grace !== undefined || this.serving?.aggregate?.lingering === true;
  }

  /** The names beneath it, if it is an aggregate or is becoming one. */
  get branches(): readonly string[] | undefined {
    for (const cluster of [this.next?.cluster, this.resolved?.cluster]) {
      if (cluster?.discovery.kind === 'aggregate') return cluster.discovery.clusters;
    }
    return undefined;
  }

  /** Whether the newest routes and the newest version of the cluster lead to `aggregate`. */
  wants(aggregate: Aggregate): boolean {
    return (this.next ?? this.serving)?.aggregate === aggregate && this.owner.isWanted(this);
  }

  changed(): void {
    this.owner.touch(this);
  }

  /** Catches up with the store, and returns whether anything changed. */
  refresh(): boolean {
    const { resolved, paused } = this;
    const cluster = this.cluster.value;
    this.follow(cluster);
    const found = this.read();
    const sourceError = found instanceof XdsError ? found : undefined;
    const error = (cluster ? undefined : this.cluster.error) ?? sourceError;

    this.paused = this.serving?.aggregate?.paused ?? false;
    if (!isRemoval(error)) this.endGrace();
    if (error && !(isRemoval(error) && this.canServe(found) && this.ridesOutRemoval())) {
      this.fail(error);
    } else if (!found) {
      // A cluster that is back has no error, though its endpoints are still on their way.
      if (cluster) this.resolved = undefined;
    } else if (!(found instanceof XdsError) && !(resolved && isSame(resolved, found))) {
      this.resolved = found;
    }
    return resolved !== this.resolved || paused !== this.paused;
  }

  close(): void {
    this.cluster.cancel();
    this.follow(undefined);
    this.serve(undefined);
    this.endGrace();
  }

  /** Subscribes to what `cluster` depends on, besides what is serving. */
  private follow(cluster: Cluster | undefined): void {
    const { next, serving } = this;
    if (cluster && next?.adopt(cluster)) return;
    const isNew = cluster && !serving?.adopt(cluster);
    this.next = isNew ? new ClusterSource(cluster, this, this.owner, serving) : undefined;
    next?.close();
  }

  /** The old source serves, and is kept up to date, until the next is warm or the old has lapsed. */
  private read(): Found {
    const { next } = this;
    const old = this.serving?.read();
    if (!next) return old;
    const found = next.read();
    // A member that becomes an aggregate is warm once its own members have taken its place.
    const isWarm =
      found instanceof XdsError
        ? !isOutage(found)
        : found && !(found.members && this.owner.isLeaf?.(this));
    if (!isWarm && this.canServe(old)) return old;
    this.next = undefined;
    this.serve(next);
    return found;
  }

  /** Endpoints that were removed may be used a little longer, but not those that expired. */
  private canServe(found: Found): boolean {
    if (!found || !this.resolved?.cluster) return false;
    return !(found instanceof XdsError) || isRemoval(found);
  }

  private serve(source: ClusterSource | undefined): void {
    this.serving?.close();
    this.serving = source;
  }

  private fail(error: XdsError): void {
    this.endGrace();
    this.paused = false;
    if (!this.cluster.value) this.serve(undefined);
    if (this.resolved?.error?.message !== error.message) this.resolved = { name: this.name, error };
  }

  private ridesOutRemoval(): boolean {
    this.grace ??= new RemovalGrace(this.owner.env.clock, this);
    // A make-before-break server removes it once its successor is ACKed, not once that is warm.
    if (this.next || !this.owner.isWanted(this)) return true;
    this.paused = !this.grace.over;
    return this.paused;
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }
}

function isSame(a: ResolvedCluster, b: ResolvedCluster): boolean {
  if (a.cluster !== b.cluster || a.endpoints !== b.endpoints) return false;
  const { members = [] } = a;
  return (
    members.length === (b.members?.length ?? 0) && members.every((m, i) => m === b.members?.[i])
  );
}

/** A cluster is undefined while anything that it needs is on its way. */
type Found = ResolvedCluster | XdsError | undefined;

/** Where a cluster's endpoints come from: EDS, DNS or the target. */
interface EndpointSource {
  readonly value: Endpoints | undefined;
  readonly error: XdsError | undefined;
  cancel(): void;
}

/** One version of a cluster, and the subscriptions that its endpoints or members come from. */
class ClusterSource {
  readonly aggregate: Aggregate | undefined;
  private readonly endpoints: EndpointSource | undefined;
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
      const { name, source } = discovery;
      this.endpoints = owner.resources.subscribe(EndpointsType, name, cell, source);
    } else if (discovery.kind === 'aggregate' && !owner.isLeaf) {
      this.aggregate = new Aggregate(cell, owner);
    } else if ('family' in discovery) {
      this.endpoints = new DnsEndpoints(cell, discovery, owner.env, previous?.endpoints);
    } else if (discovery.kind === 'original_dst') {
      const destination = owner.isLeaf ? undefined : owner.resources.destination;
      const address = discovery.port
        ? destination?.replace(/\d+$/, `${discovery.port}`)
        : destination;
      this.endpoints = originalDestination(cluster, address);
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
    const { discovery } = cluster;
    const listed = discovery.kind === 'static' ? discovery.endpoints : this.endpoints?.value;
    const unsupported = cluster.unsupported ?? listed?.unsupported;
    if (unsupported) {
      return new XdsError(
        'RESOURCE_INVALID',
        `${clusterLabel(cluster)} takes no request: ${unsupported}`,
      );
    }
    if (discovery.kind === 'aggregate') {
      const members = this.aggregate ? this.aggregate.refresh(cluster) : [];
      return members instanceof XdsError ? members : members && { name, cluster, members };
    }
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

/** A name is looked up for each connection, as its caller would have done, and so is not watched. */
function originalDestination(cluster: Cluster, address: string | undefined): EndpointSource {
  const cancel = (): void => undefined;
  if (address) return { value: soleEndpoint(cluster.name, address), error: undefined, cancel };
  const problem = `${clusterLabel(cluster)} has the type ORIGINAL_DST, so only a request or connection to a host and port can use it, and not through an aggregate`;
  return { value: undefined, error: new XdsError('NO_ENDPOINTS', problem), cancel };
}

function keyOf(discovery: Discovery): string {
  if ('family' in discovery || 'port' in discovery) return JSON.stringify(discovery);
  return discovery.kind === 'eds'
    ? `eds ${discovery.source?.key} ${discovery.name}`
    : discovery.kind;
}

/** Follows the fleet that this client belongs to, for a zone-aware cluster. Nothing waits for it. */
class LocalCluster {
  private readonly cell: ClusterCell;
  private last: { listed: Endpoints; fleet: Endpoints; result: Endpoints } | undefined;

  constructor(
    private readonly zones: NonNullable<Environment['zones']>,
    { resources, env }: CellOwner,
    changed: () => void,
  ) {
    this.cell = new ClusterCell(zones.localCluster, {
      resources,
      // The local cluster may be zone-aware itself, as Envoy Gateway's is.
      env: { ...env, zones: undefined },
      touch: changed,
      isWanted: () => true,
    });
  }

  /** Returns `listed` with its callers filled in, which is the same object until either changes. */
  fill(listed: Endpoints): Endpoints {
    this.cell.refresh();
    const fleet = this.cell.resolved?.endpoints;
    if (!fleet) return listed;
    if (this.last?.listed !== listed || this.last.fleet !== fleet) {
      const ownLocality = localityKey(this.zones.locality);
      const callers = { ownLocality, localities: fleet.priorities[0] ?? [] };
      this.last = { listed, fleet, result: { ...listed, callers } };
    }
    return this.last.result;
  }

  close(): void {
    this.cell.close();
  }
}
