// Which mirrors get a copy of a request that has had its route's edits, and how each copy differs.
import type { Mirror } from '../resources/model/http';
import type { Chance } from '../util/environment';
import type { EditPlan } from './edit-plan';
import { applyEdits } from './header-edits';
import type { EditableRequest } from './rewrite';

export function drawMirrors(
  mirrors: readonly Mirror[],
  request: EditableRequest,
  chance: Chance,
): { mirror: Mirror; cluster: string }[] {
  // One draw serves all, as in Envoy, so a smaller share is a part of each larger one.
  const drawn = chance.random();
  return mirrors.flatMap(mirror => {
    const { fractionKey: key, clusterHeader } = mirror;
    const share = (key ? chance.runtime?.snapshot.fraction(key) : undefined) ?? mirror.fraction;
    const cluster = clusterHeader ? request.firstHeader(clusterHeader) : mirror.cluster;
    return drawn < share && cluster ? { mirror, cluster } : [];
  });
}

export function editMirror(
  request: EditableRequest,
  { requestHeaders, hostRewrite, marksHost }: Mirror,
  plan: EditPlan,
  cluster: string,
): void {
  if (requestHeaders) applyEdits([requestHeaders], request.headers, { request, plan, cluster });
  if (hostRewrite) request.authority = hostRewrite;
  else if (marksHost) request.authority = shadowOf(request.authority);
}

/** An IPv6 literal has no room for the suffix. */
function shadowOf(authority: string): string {
  return authority.startsWith('[') ? authority : authority.replace(/(?=:)|$/, '-shadow');
}
