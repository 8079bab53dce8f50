import type { ClustersDump, ServerDump, XdsDump } from '../inspect/dump';
import type { ResourceDump, TypeDump } from '../watchers/store/dump';
import type { LinkerdConfig } from './config';
import type { LinkerdContext } from './context';
import type { Controller } from './controller';
import type { Feed } from './destination/feed';

/** Adds the controllers, their streams, the identity and the served ports. */
export function completeDump(
  context: LinkerdContext,
  feeds: readonly Feed[],
  { targets, clusters }: ClustersDump,
): XdsDump {
  return {
    node: { id: workloadOf(context.config), cluster: '' },
    servers: context.allControllers.map(controller => dumpController(controller, feeds)),
    sources: [],
    targets: targets.map(target => ({
      ...target,
      // There is no Listener for the routes to be part of.
      tables: target.tables.map(table => ({ ...table, inline: false })),
    })),
    clusters: clusters.map(cluster => ({
      ...cluster,
      kind: cluster.kind === 'eds' ? 'discovered' : cluster.kind,
    })),
    linkerd: Object.fromEntries([...context.dumps].map(([key, describe]) => [key, describe()])),
  };
}

export function workloadOf({ identity, workload, contextToken }: LinkerdConfig): string {
  return identity?.name ?? (workload || contextToken || 'anonymous');
}

function dumpController(controller: Controller, feeds: readonly Feed[]): ServerDump {
  const byType = new Map<string, ResourceDump[]>();
  for (const feed of feeds) {
    if (feed.controller !== controller || feed.isDeclined) continue;
    const { messageType } = feed.api;
    if (!byType.get(messageType)?.push(dumpFeed(feed))) byType.set(messageType, [dumpFeed(feed)]);
  }
  const types = [...byType].map(([typeUrl, resources]): TypeDump => ({
    typeUrl,
    version: '',
    wildcard: false,
    resources,
  }));
  const { kind, config, state, error } = controller;
  return {
    uri: config.address,
    controller: kind,
    apiType: 'GRPC',
    state,
    error: error?.message,
    types,
  };
}

function dumpFeed({ name, version, rejection, fault, final, skipped }: Feed): ResourceDump {
  const isAbsent = final || fault?.code === 'RESOURCE_NOT_FOUND';
  const unheard = isAbsent && fault ? 'DOES_NOT_EXIST' : 'REQUESTED';
  return {
    name,
    state: rejection ? 'NACKED' : version > 0 ? 'ACKED' : unheard,
    version: version > 0 ? String(version) : undefined,
    error: fault?.message,
    skipped: skipped.length > 0 ? skipped : undefined,
  };
}
