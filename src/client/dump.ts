import { dumpTable, type TypeDump } from '../watchers/store/dump';
import { dumpClusters } from './dump/clusters';
import { dumpTargets } from './dump/targets';
import type { ClusterDump, TargetDump } from './dump/types';
import type { Mesh } from './mesh';

export type * from './dump/types';

/** Plain JSON. */
export interface XdsDump {
  /** Without its metadata, which may hold tokens. */
  readonly node: {
    readonly id: string;
    readonly cluster: string;
    readonly locality?: {
      readonly region: string;
      readonly zone: string;
      readonly subZone: string;
    };
  };
  /** The bootstrap's ADS servers. */
  readonly servers: readonly ServerDump[];
  /** Every other source that is in use. */
  readonly sources: readonly SourceDump[];
  /** Every target that a channel, dispatcher, gateway or watch is using. */
  readonly targets: readonly TargetDump[];
  /** Every cluster that those targets use, with the members of aggregates. */
  readonly clusters: readonly ClusterDump[];
}

export interface SourceDump {
  readonly id: number;
  readonly kind: 'static' | 'file' | 'REST' | 'GRPC' | 'DELTA_GRPC';
  readonly description: string;
  /** Why it cannot be read or reached. */
  readonly error?: string;
  readonly types: readonly TypeDump[];
}

export interface ServerDump {
  readonly uri: string;
  readonly apiType: 'GRPC' | 'DELTA_GRPC';
  /** `waiting` is the time between two streams. */
  readonly state: 'idle' | 'connecting' | 'connected' | 'waiting' | 'closed';
  readonly error?: string;
  readonly types: readonly TypeDump[];
}

/** @internal Without `values`, resources are listed with their state alone. */
export function dumpMesh(mesh: Mesh, { values = true } = {}): XdsDump {
  const { targets, cells } = dumpTargets(mesh['targets'].values(), mesh.env);
  const { id, cluster, locality } = mesh.bootstrap.node;
  const dump: XdsDump = {
    node: { id, cluster, locality },
    servers: mesh.servers.map(({ config, stream, store }) => ({
      uri: config.uri,
      apiType: config.apiType,
      state: stream.state,
      error: stream.error?.message,
      types: [...store.tables.values()].map(table => dumpTable(table, values)),
    })),
    sources: [...(mesh.sources?.open.values() ?? [])].map(({ id, kind, store }) => ({
      id,
      kind,
      description: store.origin,
      error: store.error?.message,
      types: [...store.tables.values()].map(table => dumpTable(table, values)),
    })),
    targets,
    clusters: dumpClusters(cells, name => mesh.services.hostsOf(name)),
  };
  // A copy that is truly plain, and through which nothing in use can be changed.
  return JSON.parse(JSON.stringify(dump)) as XdsDump;
}
