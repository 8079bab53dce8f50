import type { XdsDump } from '../../inspect/dump';
import { supersedes } from '../../inspect/dump/standing';
import { kindOf } from '../../util/text';
import type { ResourceDump } from '../../watchers/store/dump';

export interface Found extends ResourceDump {
  /** Such as `Cluster`. */
  readonly kind: string;
}

/** A dump's resources, whichever server or source they came from. */
export class ResourceIndex {
  private readonly found = new Map<string, Found>();

  constructor({ servers, sources }: XdsDump) {
    for (const { types } of [...servers, ...sources]) {
      for (const { typeUrl, resources } of types) {
        const kind = kindOf(typeUrl);
        for (const resource of resources) {
          const key = `${kind} ${resource.name}`;
          if (supersedes(resource, this.found.get(key))) this.found.set(key, { ...resource, kind });
        }
      }
    }
  }

  get(kind: string, name: string): Found | undefined {
    return this.found.get(`${kind} ${name}`);
  }

  all(): Found[] {
    return [...this.found.values()];
  }
}
