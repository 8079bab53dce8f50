import type { Cluster } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import type { Environment } from '../../util/environment';
import { isOutage, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Resources } from '../store/store';
import { type CellOwner, ClusterCell } from './cluster-cell';

const MAX_DEPTH = 16;

/** The clusters beneath one aggregate, flattened depth first (gRFC A37). */
export class Aggregate implements CellOwner {
  private readonly cells = new Map<string, ClusterCell>();
  /** The names that the newest tree reaches. */
  private reached = new Set<string>();
  /** The members in service, which stay until a changed tree is warm. */
  private serving = new Set<ClusterCell>();

  constructor(
    private readonly root: ClusterCell,
    private readonly owner: CellOwner,
  ) {}

  get resources(): Resources {
    return this.owner.resources;
  }

  get env(): Environment {
    return this.owner.env;
  }

  get paused(): boolean {
    return [...this.serving].some(cell => cell.paused);
  }

  get lingering(): boolean {
    return [...this.cells.values()].some(cell => cell.lingering);
  }

  touch(): void {
    this.owner.touch(this.root);
  }

  isWanted(cell: ClusterCell): boolean {
    return this.reached.has(cell.name) && this.root.wants(this);
  }

  isLeaf(cell: ClusterCell): boolean {
    return this.serving.has(cell);
  }

  /** Returns its members or why it has none, and undefined while they are on their way. */
  refresh({ name, discovery }: Cluster): readonly ResolvedCluster[] | XdsError | undefined {
    const leaves: ClusterCell[] = [];
    this.reached = new Set([name]);
    const tooDeep = !this.walk(discovery.kind === 'aggregate' ? discovery.clusters : [], 1, leaves);
    const isWarm = leaves.every(cell => (this.serving.size > 0 ? cell.settled : cell.resolved));
    if (isWarm || tooDeep) this.serving = new Set(tooDeep ? [] : leaves);
    for (const cell of this.cells.values()) {
      // Whether it is still wanted, and still a leaf, is known only now.
      if (this.reached.has(cell.name) || this.serving.has(cell)) cell.refresh();
      else if (this.cells.delete(cell.name)) cell.close();
    }

    const subject = `Aggregate cluster ${quote(name)}`;
    if (tooDeep) {
      return new XdsError('RESOURCE_INVALID', `${subject} is nested over ${MAX_DEPTH} deep`);
    }
    if (leaves.length === 0)
      return new XdsError('NO_ENDPOINTS', `${subject} names only aggregates`);
    const members = [...this.serving].flatMap(({ resolved }) =>
      resolved && !resolved.members ? resolved : [],
    );
    if (members.length === 0) return undefined;
    // Members that only lack the control plane leave the aggregate as unsettled as they are.
    const outage = members.find(({ error }) => isOutage(error))?.error;
    return outage && members.every(({ error }) => error) ? outage : members;
  }

  close(): void {
    for (const cell of this.cells.values()) cell.close();
  }

  /** Returns false if the tree is too deep. A cluster named twice counts where it comes first. */
  private walk(names: readonly string[], depth: number, leaves: ClusterCell[]): boolean {
    if (depth >= MAX_DEPTH) return false;
    for (const name of names) {
      if (this.reached.has(name)) continue;
      this.reached.add(name);
      const cell = this.cells.get(name) ?? new ClusterCell(name, this);
      this.cells.set(name, cell);
      cell.refresh();
      const { branches } = cell;
      if (!branches) leaves.push(cell);
      else if (!this.walk(branches, depth + 1, leaves)) return false;
    }
    return true;
  }
}
