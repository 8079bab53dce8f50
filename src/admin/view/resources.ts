import type { XdsDump } from '../../inspect/dump';
import { supersedes } from '../../inspect/dump/standing';
import { kindOf } from '../../util/text';
import type { ResourceDump } from '../../watchers/store/dump';
import { isTrouble, resourceBadge } from './badges';

/** A resource, and where it came from. */
export interface Held {
  /** The last part of its type's name, such as `Cluster`. */
  readonly type: string;
  readonly source: string;
  readonly resource: ResourceDump;
}

/** By type, then by name. */
export type ResourceIndex = ReadonlyMap<string, ReadonlyMap<string, Held>>;

export const LISTENER = 'Listener';
export const ROUTES = 'RouteConfiguration';
export const CLUSTER = 'Cluster';
export const ENDPOINTS = 'ClusterLoadAssignment';
export const LINKERD_ROUTES = ['Profile', 'OutboundPolicy'];
export const LINKERD_ENDPOINTS = 'Endpoints';

export const hasTrouble = (held: Held | undefined): boolean =>
  held !== undefined && isTrouble(resourceBadge(held.resource));

export function* indexResources({ servers, sources }: XdsDump): Generator<void, ResourceIndex> {
  const index = new Map<string, Map<string, Held>>();
  for (const origin of [...servers, ...sources]) {
    const source = 'uri' in origin ? origin.uri : origin.description;
    for (const { typeUrl, resources } of origin.types) {
      const type = kindOf(typeUrl);
      const byName = index.get(type) ?? new Map<string, Held>();
      index.set(type, byName);
      for (const resource of resources) {
        yield;
        if (!supersedes(resource, byName.get(resource.name)?.resource)) continue;
        byName.set(resource.name, { type, source, resource });
      }
    }
  }
  return index;
}
