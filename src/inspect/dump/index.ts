import type { Mesh } from '../../client/mesh';
import { dumpTable, type TypeDump } from '../../watchers/store/dump';
import type { Store } from '../../watchers/store/store';
import { dumpClusters } from './clusters';
import { toPlain } from './plain';
import { targetSteps } from './targets';
import type { ClusterDump, LinkerdDump, TargetDump } from './types';
import { printableValue } from './values';

export type * from './types';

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
  /** Set by a `LinkerdClient`, whose `servers` are its controllers. */
  readonly linkerd?: LinkerdDump;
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
  /** Which of Linkerd's controllers it is. */
  readonly controller?: 'destination' | 'policy' | 'identity';
  readonly apiType: 'GRPC' | 'DELTA_GRPC';
  /** `waiting` is the time between two streams. */
  readonly state: 'idle' | 'connecting' | 'connected' | 'waiting' | 'closed';
  readonly error?: string;
  readonly types: readonly TypeDump[];
}

/** @internal Without `values`, resources are listed with their state alone. */
export function dumpMesh(mesh: Mesh, { values = true } = {}): XdsDump {
  // A copy that is truly plain, and through which nothing in use can be changed.
  return toPlain(finish(dumpSteps(mesh, { values }))) as XdsDump;
}

/** @internal */
export function dumpTargets(mesh: Mesh): TargetDump[] {
  return finish(targetSteps(mesh.targets.values(), mesh.env)).targets;
}

/** @internal Yields after each resource, target and cluster. The result is for serializing. */
export function* dumpSteps(mesh: Mesh, { values }: { values: boolean }): Generator<void, XdsDump> {
  function* typesOf(store: Store): Generator<void, TypeDump[]> {
    const types: TypeDump[] = [];
    for (const table of [...store.tables.values()]) {
      types.push(yield* dumpTable(table, values ? printableValue : undefined));
    }
    return types;
  }

  const servers: ServerDump[] = [];
  for (const { config, stream, store } of mesh.servers) {
    const { uri, apiType } = config;
    const error = stream.error?.message;
    servers.push({ uri, apiType, state: stream.state, error, types: yield* typesOf(store) });
  }
  const sources: SourceDump[] = [];
  for (const { id, kind, store } of [...(mesh.sources?.open.values() ?? [])]) {
    const error = store.error?.message;
    sources.push({ id, kind, description: store.origin, error, types: yield* typesOf(store) });
  }
  const { targets, cells } = yield* targetSteps(mesh.targets.values(), mesh.env);
  const clusters = yield* dumpClusters(cells, name => mesh.services.hostsOf(name));
  const { id, cluster, locality } = mesh.bootstrap.node;
  const dump = { node: { id, cluster, locality }, servers, sources, targets, clusters };
  return mesh.dialect?.dump(dump) ?? dump;
}

function finish<T>(steps: Generator<void, T>): T {
  let step = steps.next();
  while (!step.done) step = steps.next();
  return step.value;
}
