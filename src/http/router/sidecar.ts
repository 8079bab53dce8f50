// The headers that an Istio sidecar edits on the way out, whatever the route says.
import { identify, identifyAsSidecar, signResponse } from '../../inbound/caller';
import type { GatewaySettings } from '../../resources/model/http-settings';
import type { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import type { Peer } from '../../routing/request';
import type { RoutePlan } from '../../routing/route-plan';
import { OPERATION } from '../../upstream/forward/envoy-headers';

/** The application, as its sidecar would see it. */
export function ownPeer(podAddress: string): Peer {
  const ends = { remoteAddress: podAddress, remotePort: 0, localAddress: '', localPort: 0 };
  return { ...ends, secure: false, serverName: '', principals: [] };
}

/** A sidecar takes its application for any other caller, so it obeys no `x-envoy-*` header of its. */
export function identifyOwn(request: HttpRequest, peer: Peer, settings: GatewaySettings): void {
  (settings.useRemoteAddress ? identify : identifyAsSidecar)(request, peer, settings);
  // A process has no reason to doubt its own `x-forwarded-for`.
  request.clientAddress = request.doubtedAddress ?? request.clientAddress;
  request.peer = request.doubtedAddress = undefined;
  if (settings.clientCert !== 'alwaysForward') request.headers.remove('x-forwarded-client-cert');
}

/** It comes ahead of the route's own edits, by which operators keep it from outside hosts. */
export function nameOperation({ headers }: HttpRequest, { route, router }: RoutePlan): void {
  if (route.operation && router.table.http.traces) headers.set(OPERATION, route.operation);
}

/** The endpoint's sidecar names its own operation for ours alone. */
export function signAsSidecar(
  headers: HeaderList,
  { serverName = '', serverHeader = 'overwrite' }: GatewaySettings,
): void {
  headers.remove(OPERATION);
  if (headers.get('date') === undefined) headers.add('date', new Date().toUTCString());
  signResponse(headers, { serverName, serverHeader }, undefined, 'envoy');
}
