// The details of a selected card.
import type { EndpointDump } from '../../inspect/dump';
import { LINKERD_STATES } from '../../inspect/dump/linkerd';
import { listSome } from '../../util/text';
import type { ClusterNode, ListenerNode, RouteNode } from './graph';
import type { Fact } from './model';
import { type Held, LINKERD_ENDPOINTS, LINKERD_ROUTES } from './resources';

const LINKERD_TYPES = [...LINKERD_ROUTES, LINKERD_ENDPOINTS];

type Row = readonly [label: string, value: string | number | false | undefined];

const known = (rows: readonly Row[]): Fact[] =>
  rows.flatMap(([label, value]) => (value || value === 0 ? [[label, String(value)] as const] : []));

const heldRows = ({ type, source, resource }: Held): Row[] => [
  [type, resource.name],
  ['State', LINKERD_TYPES.includes(type) ? LINKERD_STATES.get(resource.state) : resource.state],
  ['Version in use', resource.version],
  ['Rejected version', resource.rejectedVersion],
  ['Error', resource.error],
  ['TTL', resource.ttlMs !== undefined && `${resource.ttlMs / 1000} s`],
  ['Skipped settings', resource.skipped && listSome(resource.skipped, String)],
  ['From', source],
];

export const listenerFacts = ({ target, held }: ListenerNode): Fact[] =>
  known([['Host', target?.host], ['Problem', target?.error?.message], ...held.flatMap(heldRows)]);

export const routeFacts = ({ route, table, held }: RouteNode): Fact[] =>
  known([
    ['Name', route.name],
    ['Match', route.match],
    ['Action', route.action],
    ['Virtual host', table.virtualHost],
    ['Scope', table.scope],
    ['Defined in', table.inline && 'the Listener'],
    ...held.flatMap(heldRows),
  ]);

export const clusterFacts = ({ cluster, held }: ClusterNode): Fact[] =>
  known([
    ['Kind', cluster?.kind],
    ['Policy', cluster?.policy],
    ['Members', cluster?.members && listSome(cluster.members, String)],
    ['Problem', cluster?.error?.message],
    ...held.flatMap(heldRows),
  ]);

export const endpointFacts = (endpoint: EndpointDump): Fact[] =>
  known([
    ['Locality', endpoint.locality],
    ['Priority', endpoint.priority],
    ['Weight', endpoint.weight],
    ['Health, as sent', endpoint.health],
    ['Connection', endpoint.connection],
    ['Last failure', endpoint.failure],
    ['Outlier detection', endpoint.ejected && 'ejected'],
    ['Health checks', endpoint.failingChecks && 'failing'],
    ['Requests in flight', endpoint.activeRequests],
    ['Requests so far', endpoint.requests],
  ]);
