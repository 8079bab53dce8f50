// What messages call a cluster, its endpoints and its routes. A mesh that is not xDS has other
// words for them, and gives each value that it translates a `label` to use instead.
import { quote } from '../util/text';

export interface Labelled {
  readonly name: string;
  readonly label?: string;
}

/** It is capitalised, since it usually begins a sentence. */
export function clusterLabel(cluster: Labelled): string {
  return cluster.label ?? `Cluster ${quote(cluster.name)}`;
}

/** What lists the endpoints of a cluster that discovers them. */
export function endpointsLabel(endpoints: Labelled): string {
  return endpoints.label ?? `ClusterLoadAssignment ${quote(endpoints.name)}`;
}

export function virtualHostLabel(host: Labelled, routes: { readonly name: string }): string {
  return (
    host.label ?? `virtual host ${quote(host.name)} in RouteConfiguration ${quote(routes.name)}`
  );
}
