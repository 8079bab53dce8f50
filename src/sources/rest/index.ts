import type { Feed, Inbox, Source } from '../../resources/delivery';
import type { ApiTransport } from '../../resources/model/config-source';
import type { NodeIdentity, ServerConfig } from '../../rpc/server-config';
import { atLeastOne } from '../../util/arrays';
import type { Environment } from '../../util/environment';
import type { Node } from '../../wire/requests';
import { pathOf } from '../services';
import { Poller, type RestSettings } from './poller';
import { httpOptionsFor } from './post';

/** Polls `/v3/discovery:*` for each resource type that is subscribed to. */
export class RestSource implements Source {
  private readonly pollers: Poller[] = [];

  constructor(
    readonly description: string,
    private readonly settings: RestSettings,
    private readonly env: Environment,
  ) {}

  attach(inbox: Inbox): Feed {
    const path = pathOf(inbox.typeUrl, 'REST');
    if (!path) throw new TypeError(`${inbox.typeUrl} has no REST path`);
    const poller = new Poller(inbox, path, this.settings, this.env);
    this.pollers.push(poller);
    return poller;
  }

  close(): void {
    for (const poller of this.pollers) poller.close();
  }
}

export function createRestSource(
  description: string,
  { refreshMs, requestTimeoutMs: timeoutMs }: ApiTransport,
  configs: readonly ServerConfig[],
  {
    bootstrap,
    settings,
  }: {
    bootstrap: { node: NodeIdentity };
    settings: { node: Node; maxResponseBytes: number; env: Environment };
  },
): RestSource {
  const { node: wireNode, maxResponseBytes, env } = settings;
  // Each endpoint of each cluster takes its turn.
  const servers = configs.flatMap(config =>
    (config.cluster?.addresses ?? ['']).map((_address, turn) => ({
      uri: config.uri,
      options: () => httpOptionsFor(config, turn),
    })),
  );
  const { id, cluster, metadata, locality } = bootstrap.node;
  const node = {
    id,
    cluster,
    metadata,
    locality: locality && {
      region: locality.region,
      zone: locality.zone,
      sub_zone: locality.subZone,
    },
    user_agent_name: wireNode.userAgentName,
    user_agent_version: wireNode.userAgentVersion,
    client_features: wireNode.clientFeatures,
  };
  return new RestSource(
    description,
    { servers: atLeastOne(servers), refreshMs, timeoutMs, maxResponseBytes, node },
    env,
  );
}
