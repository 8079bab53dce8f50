import type { HttpRequest } from '../../routing/http-request';
import { drawMirrors, editMirror } from '../../routing/mirrors';
import type { Forwarding } from '../../upstream/forward';
import type { Chance } from '../../util/environment';
import type { Found } from '../targets';
import type { Plan } from './plan';

/** Draws the mirrors of a request that has had its route's edits, and makes a copy for each. */
export function chooseMirrors(
  original: HttpRequest,
  plan: Plan,
  chance: Chance,
  found: Found,
): Forwarding['mirrors'] {
  if (original.upgrade !== undefined) return [];
  return drawMirrors(plan.mirrors, original, chance).map(({ mirror, cluster }) => {
    const request = original.copy();
    editMirror(request, mirror, plan, cluster);
    return { cluster: found.cluster(cluster), request };
  });
}
