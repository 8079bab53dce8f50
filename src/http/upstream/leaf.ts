import { isDeepStrictEqual } from 'node:util';
import type { Cluster, HttpProtocol } from '../../resources/model/clusters';

export interface PoolSettings extends HttpProtocol {
  readonly maxConnections: number | undefined;
}

/** What the connections of a cluster with endpoints share. They outlast changes to it. */
export class Leaf {
  /** The same object until a setting changes. */
  settings: PoolSettings;
  /** Requests that hold an HTTP/1.1 connection, counted only while `max_connections` is set. */
  busy = 0;

  constructor(public cluster: Cluster) {
    this.settings = settingsOf(cluster);
  }

  get isSaturated(): boolean {
    return this.busy >= (this.settings.maxConnections ?? Infinity);
  }

  update(cluster: Cluster): this {
    const settings = settingsOf((this.cluster = cluster));
    if (!isDeepStrictEqual(settings, this.settings)) this.settings = settings;
    return this;
  }
}

function settingsOf({ http }: Cluster): PoolSettings {
  const limit = http?.maxConnections;
  // Envoy allows one connection whatever the limit, or no request could ever be sent.
  return { version: 'http1', ...http?.protocol, maxConnections: limit === 0 ? 1 : limit };
}
