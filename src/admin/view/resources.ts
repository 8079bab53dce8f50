// A dump's resources, whichever server or source they came from. The page and the command share it.
import type { XdsDump } from '../../inspect/dump';
import { supersedes } from '../../inspect/dump/fallback-servers';
import { kindOf } from '../../util/text';
import type { ResourceDump } from '../../watchers/store/dump';

export interface IndexedResource extends ResourceDump {
  /** The last part of its type's name, such as `Cluster`. */
  readonly kind: string;
  readonly source: string;
}

export const LISTENER = 'Listener';
export const ROUTES = 'RouteConfiguration';
export const CLUSTER = 'Cluster';
export const ENDPOINTS = 'ClusterLoadAssignment';
export const LINKERD_ROUTES = ['Profile', 'OutboundPolicy'];
export const LINKERD_ENDPOINTS = 'Endpoints';

export class ResourceIndex {
  private readonly byKey = new Map<string, IndexedResource>();

  static of(dump: XdsDump): ResourceIndex {
    const index = new ResourceIndex();
    Array.from(index.read(dump));
    return index;
  }

  /** Yields after each resource, so that a large dump can be read in slices. */
  *read({ servers, sources }: XdsDump): Generator<void, this> {
    for (const origin of [...servers, ...sources]) {
      const source = 'uri' in origin ? origin.uri : origin.description;
      for (const { typeUrl, resources } of origin.types) {
        const kind = kindOf(typeUrl);
        for (const resource of resources) {
          yield;
          const key = `${kind} ${resource.name}`;
          if (!supersedes(resource, this.byKey.get(key))) continue;
          this.byKey.set(key, { ...resource, kind, source });
        }
      }
    }
    return this;
  }

  get(kind: string, name = ''): IndexedResource | undefined {
    return this.byKey.get(`${kind} ${name}`);
  }

  all(kind?: string): IndexedResource[] {
    return [...this.byKey.values()].filter(each => !kind || each.kind === kind);
  }
}
