import type { Host } from '../../lb/host';
import type { NodeIdentity, ServerConfig } from '../../rpc/server-config';
import type { Environment } from '../../util/environment';
import type { Targets } from '../../watchers/graph/targets';
import type { ConfigSources } from '../../watchers/store/config-sources';
import { dumpTable, type TypeDump } from '../../watchers/store/dump';
import type { Store } from '../../watchers/store/store';
import { dumpClusters } from './clusters';
import { targetSteps } from './targets';
import type { ClusterDump, IstioDump, LinkerdDump, TargetDump } from './types';
import { printableValue, toPlain } from './values';

export type * from './types';

/** Plain JSON. */
export interface XdsDump {
  /** Its metadata is left out, since that may hold tokens. */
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
  /** It is set by a `LinkerdClient`, whose `servers` are its controllers. */
  readonly linkerd?: LinkerdDump;
  /** It is set by an `IstioClient`. */
  readonly istio?: IstioDump;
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

/** @internal The part of a dump that is the same for every kind of mesh. */
export type ClustersDump = Pick<XdsDump, 'targets' | 'clusters'>;

interface DumpOptions {
  /** Without them, resources are listed with their state alone. */
  readonly values: boolean;
}

interface DumpedMesh {
  readonly env: Environment;
  readonly targets: Targets;
  readonly services: { hostsOf(cluster: string): Iterable<Host> };
  readonly provider: {
    dumpSteps(clusters: ClustersDump, options: DumpOptions): Generator<void, XdsDump>;
  };
}

/** @internal The stores of an xDS client. */
export interface XdsStores {
  readonly servers: readonly {
    readonly config: ServerConfig;
    readonly stream: { readonly state: ServerDump['state']; readonly error: Error | undefined };
    readonly store: Store;
  }[];
  readonly sources: ConfigSources;
}

/** @internal */
export function dumpMesh(mesh: DumpedMesh): XdsDump {
  // The copy is truly plain, and nothing that is in use can be changed through it.
  return toPlain(finish(dumpSteps(mesh, { values: true }))) as XdsDump;
}

/** @internal */
export function dumpTargets(mesh: DumpedMesh): TargetDump[] {
  return finish(targetSteps(mesh.targets.values(), mesh.env)).targets;
}

/** @internal Yields after each target, cluster and resource. The result is for serializing. */
export function* dumpSteps(mesh: DumpedMesh, options: DumpOptions): Generator<void, XdsDump> {
  const { targets, cells } = yield* targetSteps(mesh.targets.values(), mesh.env);
  const clusters = yield* dumpClusters(cells, name => mesh.services.hostsOf(name));
  return yield* mesh.provider.dumpSteps({ targets, clusters }, options);
}

/** @internal Adds an xDS client's node, servers and sources. */
export function* xdsSteps(
  client: XdsStores & { readonly bootstrap: { readonly node: NodeIdentity } },
  clusters: ClustersDump,
  { values }: DumpOptions,
): Generator<void, XdsDump> {
  function* typesOf(store: Store): Generator<void, TypeDump[]> {
    const types: TypeDump[] = [];
    for (const table of [...store.tables.values()]) {
      types.push(yield* dumpTable(table, values ? printableValue : undefined));
    }
    return types;
  }

  const servers: ServerDump[] = [];
  for (const { config, stream, store } of client.servers) {
    const { uri, apiType } = config;
    const error = stream.error?.message;
    servers.push({ uri, apiType, state: stream.state, error, types: yield* typesOf(store) });
  }
  const sources: SourceDump[] = [];
  for (const { id, kind, store } of [...client.sources.open.values()]) {
    const error = store.error?.message;
    sources.push({ id, kind, description: store.origin, error, types: yield* typesOf(store) });
  }
  const { id, cluster, locality } = client.bootstrap.node;
  return { node: { id, cluster, locality }, servers, sources, ...clusters };
}

function finish<T>(steps: Generator<void, T>): T {
  let step = steps.next();
  while (!step.done) step = steps.next();
  return step.value;
}
