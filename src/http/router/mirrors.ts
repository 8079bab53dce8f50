import type { Chance } from '../../util/environment';
import type { Forwarding } from '../forward';
import type { HttpRequest } from '../request';
import type { Found } from '../targets';
import { applyEdits } from '../../routing/header-edits';
import type { Plan } from './plan';

/** Draws the mirrors of a request that has had its route's edits, and makes a copy for each. */
export function chooseMirrors(
  original: HttpRequest,
  plan: Plan,
  chance: Chance,
  found: Found,
): Forwarding['mirrors'] {
  if (original.upgrade !== undefined) return [];
  // One draw serves all, as in Envoy, so a smaller share is a part of each larger one.
  const drawn = chance.random();
  return plan.mirrors.flatMap(mirror => {
    const { fractionKey: key, clusterHeader, requestHeaders } = mirror;
    const share = (key ? chance.runtime?.snapshot.fraction(key) : undefined) ?? mirror.fraction;
    const cluster = clusterHeader ? original.firstHeader(clusterHeader) : mirror.cluster;
    if (drawn >= share || !cluster) return [];
    const request = original.copy();
    if (requestHeaders) applyEdits([requestHeaders], request.headers, { request, plan, cluster });
    if (mirror.hostRewrite) request.authority = mirror.hostRewrite;
    else if (mirror.marksHost) request.authority = shadowOf(request.authority);
    return { cluster: found.cluster(cluster), request };
  });
}

/** An IPv6 literal has no room for the suffix. */
function shadowOf(authority: string): string {
  return authority.startsWith('[') ? authority : authority.replace(/(?=:)|$/, '-shadow');
}
