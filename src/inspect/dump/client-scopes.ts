// Sorts a client's resources by who uses them, for CSDS (gRFC A71). Its targets share their
// subscriptions, so what belongs to each is found by following names from its Listener.
import type { UntypedServiceImplementation } from '@grpc/grpc-js';
import type { Bootstrap } from '../../bootstrap';
import { chainsOf } from '../../resources/listener/listener';
import { isForCallers } from '../../resources/listener/socket-listener';
import type { Cluster } from '../../resources/model/clusters';
import type {
  ConnectionManager,
  Listener,
  RouteConfiguration,
  VirtualHost,
} from '../../resources/model/routes';
import type { CommonTls } from '../../resources/model/tls';
import type { ResourceType } from '../../resources/resource-type';
import { findVirtualHost } from '../../resources/route/virtual-hosts';
import {
  ClusterType,
  EndpointsType,
  ExtensionConfigType,
  ListenerType,
  RouteConfigurationType,
  ScopedRouteConfigurationType,
  SecretType,
  VirtualHostType,
} from '../../resources/types';
import { canonicalName } from '../../resources/xdstp';
import type { ClientStatus, StoredResource } from '../../telemetry/csds/response';
import { createHandlers } from '../../telemetry/csds/service';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { Target } from '../../watchers/graph/target';
import type { XdsStores } from './index';
import { distinctTables, hostsOf } from './targets';

/** By type URL and name, it has the copy from each server, and the preferred one comes first. */
type Index = Map<string, Map<string, StoredResource[]>>;

interface StatusMesh {
  readonly targets: { values(): Iterable<Target> };
  readonly provider: XdsStores & {
    readonly bootstrap: Bootstrap;
    readonly settings: Pick<ClientStatus, 'node'>;
  };
}

export { definition } from '../../telemetry/csds/service';

export function statusHandlers(meshes: () => StatusMesh[]): UntypedServiceImplementation {
  return createHandlers(() => meshes().map(clientStatus));
}

function clientStatus({ targets, provider }: StatusMesh): ClientStatus {
  const { bootstrap, settings } = provider;
  const index = indexOf(provider);
  const scopes = new Map<string, Set<StoredResource>>();
  const claimed = new Set<StoredResource>();
  const add = (scope: string, found: Iterable<StoredResource>): void => {
    for (const resource of found) {
      scopes.set(scope, (scopes.get(scope) ?? new Set()).add(resource));
      claimed.add(resource);
    }
  };
  for (const target of targets.values()) {
    const name = target.name ?? target.listenerName;
    add(
      name.startsWith('xds:') ? name : `xds:///${name}`,
      new Dependencies(index).ofTarget(target),
    );
  }
  for (const [name, [first]] of index.get(ListenerType.typeUrl) ?? []) {
    const listener = first?.entry.value as Listener | undefined;
    const isServers = listener
      ? listener.socket && isForCallers(listener.socket)
      : first && !claimed.has(first) && fits(bootstrap, name);
    if (isServers) add('#server', new Dependencies(index).ofServer(name));
  }
  const all = [...index.values()].flatMap(byName => [...byName.values()].flat());
  const rest = all.filter(resource => !claimed.has(resource));
  if (rest.length > 0 || scopes.size === 0) scopes.set('#client', new Set(rest));
  return { node: settings.node, metadata: bootstrap.node.metadata, scopes };
}

function fits(bootstrap: Bootstrap, listenerName: string): boolean {
  const [before, after] = bootstrap.serverListenerTemplate?.split('%s') ?? [];
  if (before === undefined || after === undefined) return listenerName === before;
  return listenerName.startsWith(before);
}

function indexOf({ servers, sources }: XdsStores): Index {
  const index: Index = new Map();
  for (const source of [...servers, ...sources.open.values()]) {
    const isStatic = 'kind' in source && source.kind === 'static';
    for (const table of source.store.tables.values()) {
      const byName = index.get(table.typeUrl) ?? new Map<string, StoredResource[]>();
      index.set(table.typeUrl, byName);
      for (const entry of table.entries.values()) {
        const resource = { table, entry, isStatic };
        if (!byName.get(entry.name)?.push(resource)) byName.set(entry.name, [resource]);
      }
    }
  }
  return index;
}

/** The resources that one Listener leads to. */
class Dependencies {
  private readonly found = new Set<StoredResource>();
  /** The values that the target serves, which tell whose copy of a name it is using. */
  private readonly serving = new Set<unknown>();
  private host: string | undefined;

  constructor(private readonly index: Index) {}

  ofTarget(target: Target): Iterable<StoredResource> {
    const tables = distinctTables(hostsOf(target)).map(({ table }) => table);
    this.host = target.authority;
    for (const table of tables) this.noteServing(table);
    const listener = this.take(ListenerType, target.listenerName);
    this.manager(listener?.http ?? this.take(ExtensionConfigType, listener?.discovery?.name)?.http);
    for (const { scope } of target.scopes?.all ?? []) {
      this.take(ScopedRouteConfigurationType, scope.name);
      this.routes(scope.routes);
    }
    // What serves may be older than what the Listener now names.
    for (const { origin, cells } of tables) {
      this.take(RouteConfigurationType, origin.routes?.name);
      this.take(VirtualHostType, origin.host?.name);
      this.clusters([...cells.keys()]);
    }
    return this.found;
  }

  ofServer(name: string): Iterable<StoredResource> {
    const socket = this.take(ListenerType, name)?.socket;
    for (const chain of socket ? chainsOf(socket) : []) {
      this.manager(chain.http ?? this.take(ExtensionConfigType, chain.discovery?.name)?.http);
      this.secrets(chain.served?.tls);
    }
    return this.found;
  }

  private noteServing({ listener, routeConfiguration, cells }: RouteTable): void {
    this.serving.add(listener).add(routeConfiguration);
    for (const { resolved } of cells.values()) {
      for (const each of resolved ? [resolved, ...(resolved.members ?? [])] : []) {
        this.serving.add(each.cluster).add(each.endpoints);
      }
    }
  }

  private manager(http: Pick<ConnectionManager, 'routes' | 'filters'> | undefined): void {
    for (const { discovery } of http?.filters ?? [])
      this.take(ExtensionConfigType, discovery?.name);
    this.routes(http?.routes);
  }

  private routes(given: RouteConfiguration | string | undefined): void {
    const routes = typeof given === 'object' ? given : this.take(RouteConfigurationType, given);
    if (routes && this.host !== undefined) this.virtualHost(findVirtualHost(routes, this.host));
  }

  private virtualHost(host: VirtualHost | undefined): void {
    for (const { action } of host?.routes ?? []) {
      if (action.kind === 'forward') this.clusters(action.clusters.map(({ name }) => name));
    }
  }

  /** Aggregates add to `names` as it goes. */
  private clusters(names: string[]): void {
    for (const name of names) {
      const { discovery, security }: Partial<Cluster> = this.take(ClusterType, name) ?? {};
      for (const { tls } of security ? [security, ...security.matches] : []) this.secrets(tls);
      if (discovery?.kind === 'eds') this.take(EndpointsType, discovery.name);
      for (const member of discovery?.kind === 'aggregate' ? discovery.clusters : []) {
        names.push(member);
      }
    }
  }

  private secrets(tls: CommonTls | undefined): void {
    for (const part of [tls?.identity, tls?.trust?.roots]) {
      if (part?.kind === 'sds') this.take(SecretType, part.name);
    }
  }

  /** Returns a resource's value, but only the first time that it is met. */
  private take<T>({ typeUrl }: ResourceType<T>, name: string | undefined): T | undefined {
    const copies = name === undefined ? [] : this.index.get(typeUrl)?.get(canonicalName(name));
    const held = copies?.filter(({ entry }) => entry.held);
    const resource =
      held?.find(({ entry }) => this.serving.has(entry.value)) ?? held?.[0] ?? copies?.at(-1);
    if (!resource || this.found.has(resource)) return undefined;
    this.found.add(resource);
    return resource.entry.value as T | undefined;
  }
}
