import { isDeepStrictEqual } from 'node:util';
import type { Cluster, HttpProtocol } from '../../resources/model/clusters';
import type { ConnectionSettings } from '../../resources/model/connections';

/** Envoy's default. */
const MAX_HEADER_BYTES = 60 * 1024;

export interface PoolSettings extends HttpProtocol, ConnectionSettings {
  /** To all of the cluster's endpoints together. */
  readonly maxConnections: number | undefined;
  /** It is Infinity if there is no limit. */
  readonly maxConnectionsPerHost: number;
  readonly maxResponseHeadersBytes: number;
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

function settingsOf({ http, connection }: Cluster): PoolSettings {
  const { maxConnections, maxConnectionsPerHost = Infinity } = http ?? {};
  // Envoy allows one connection whatever the limit, or no request could ever be sent.
  const limit = maxConnections === 0 ? 1 : maxConnections;
  return {
    version: 'http1',
    ...http?.protocol,
    ...connection,
    maxConnections: limit,
    maxConnectionsPerHost: Math.min(maxConnectionsPerHost || 1, limit ?? Infinity),
    maxResponseHeadersBytes: connection?.maxResponseHeadersBytes ?? MAX_HEADER_BYTES,
  };
}
