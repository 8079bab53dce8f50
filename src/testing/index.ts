export {
  cluster,
  endpoints,
  listener,
  route,
  routes,
  serverListener,
  serverRoutes,
  service,
  withName,
  withTtl,
  type Backend,
  type Locality,
  type RouteTarget,
} from './builders';
export { ControlPlane, type ControlPlaneOptions, type PushResult } from './control-plane';
export type { ClusterLoadReport } from './load-sink';
export { ManualClock } from './manual-clock';
export type { JsonResource, RawResource, Resource } from './resource';
export type { ClientReply, ClientRequest } from './protocol';
