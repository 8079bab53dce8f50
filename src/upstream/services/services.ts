// Moved. The client is to make a ServicePool itself.
import { resolveService } from '../../client/management';
import type { Mesh } from '../../client/mesh';
import { ServicePool } from './index';

export class FilterServices extends ServicePool {
  constructor(mesh: Mesh) {
    super(mesh, (ref, features) => resolveService(ref, mesh.bootstrap, features));
  }
}
