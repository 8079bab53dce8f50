// An application is one more caller to its Istio sidecar, which edits these headers on the way out
// whatever the route says.
import type { GatewaySettings } from '../resources/model/http-settings';
import type { EditableHeaders } from '../routing/header-edits';
import type { Peer } from '../routing/request';
import type { RoutePlan } from '../routing/route-plan';
import { OPERATION } from '../upstream/forward/envoy-headers';
import { type Identified, identify, identifyAsSidecar, signResponse } from './caller';

/** The application, as its sidecar would see it. */
export function ownPeer(podAddress: string): Peer {
  const ends = { remoteAddress: podAddress, remotePort: 0, localAddress: '', localPort: 0 };
  return { ...ends, secure: false, serverName: '', principals: [] };
}

/** A sidecar takes its application for any other caller, so it obeys no `x-envoy-*` header of its. */
export function identifyOwn(request: Identified, peer: Peer, settings: GatewaySettings): void {
  (settings.useRemoteAddress ? identify : identifyAsSidecar)(request, peer, settings);
  // A process has no reason to doubt its own `x-forwarded-for`.
  request.clientAddress = request.doubtedAddress ?? request.clientAddress;
  request.peer = request.doubtedAddress = undefined;
  if (settings.clientCert !== 'alwaysForward') request.headers.remove('x-forwarded-client-cert');
}

/** It comes ahead of the route's own edits, by which operators keep it from outside hosts. */
export function nameOperation({ headers }: Identified, { route, router }: RoutePlan): void {
  if (route.operation && router.table.http.traces) headers.set(OPERATION, route.operation);
}

/** The endpoint's sidecar names its own operation for ours alone. */
export function signAsSidecar(
  headers: EditableHeaders,
  { serverName = '', serverHeader = 'overwrite' }: GatewaySettings,
): void {
  headers.remove(OPERATION);
  if (headers.get('date') === undefined) headers.add('date', new Date().toUTCString());
  signResponse(headers, { serverName, serverHeader }, undefined, 'envoy');
}
