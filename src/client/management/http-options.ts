import type { RequestOptions } from 'node:https';
import { parseAddress } from '../../resources/address';
import { connectionOptions } from '../../rpc/credentials/tls-options';
import type { ServerConfig } from '../../rpc/server-config';

/**
 * How to make one REST request to a static cluster. Each value of `turn` takes the next endpoint.
 * Throws if its TLS files can't be read.
 */
export function httpOptionsFor(config: ServerConfig, turn = 0): RequestOptions {
  const { cluster, credentials, metadata = [] } = config;
  const address = cluster?.addresses[turn % cluster.addresses.length];
  if (!cluster || !address || !['insecure', 'tls_context'].includes(credentials.type)) {
    throw new Error('a REST server must be a static cluster');
  }
  const place = parseAddress(address);
  const family = { v4: 4, v6: 6 }[cluster.family as string];
  return {
    protocol: 'http:',
    ...('path' in place ? { socketPath: place.path } : { ...place, family }),
    headers: {
      ...Object.fromEntries(metadata.map(([name, value]) => [name, value.reveal()])),
      host: cluster.authority,
    },
    // A shared agent could lend a connection that was verified against other names.
    agent: false,
    ...(credentials.type === 'tls_context' && {
      protocol: 'https:',
      ...connectionOptions(credentials.tls, cluster),
      ALPNProtocols: ['http/1.1'],
    }),
  };
}
