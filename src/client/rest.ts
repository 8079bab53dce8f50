import type { ApiTransport } from '../resources/model/config-source';
import type { ServerConfig } from '../rpc/server-config';
import { RestSource } from '../sources/rest';
import { atLeastOne } from '../util/arrays';
import { httpOptionsFor } from './management';
import type { Mesh } from './mesh';

export function createRestSource(
  description: string,
  { refreshMs, requestTimeoutMs: timeoutMs }: ApiTransport,
  configs: readonly ServerConfig[],
  { bootstrap, settings }: Mesh,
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
