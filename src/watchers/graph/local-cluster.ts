import { localityKey } from '../../resources/cluster/endpoints';
import type { Endpoints } from '../../resources/model/clusters';
import type { Environment } from '../../util/environment';
import { type CellOwner, ClusterCell } from './cluster-cell';

/** Follows the fleet that this client belongs to, for a zone-aware cluster. Nothing waits for it. */
export class LocalCluster {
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

  /** `listed` with its callers filled in. It is the same object until either changes. */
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
