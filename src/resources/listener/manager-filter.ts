// What a connection manager adds to each request, run as a filter so that every adapter does it.
import type { GatewaySettings } from '../model/http-settings';
import type { HttpFilter } from '../model/routes';
import { NONE } from '../validation';

/** As much of a filter's `Exchange` as is used here. */
interface Exchange {
  readonly request: { readonly scheme?: string; header(name: string): string | undefined };
  readonly env: { readonly localCluster?: string; readonly localNode?: string };
  addRequestHeader?(name: string, value: string, overwrite: boolean): void;
}

/** It goes ahead of the Listener's own filters. Empty if there is nothing to add. */
export function managerFilter({ via, addsUserAgent }: GatewaySettings = {}): readonly HttpFilter[] {
  if (!via && !addsUserAgent) return NONE;
  const onRequest = (exchange: Exchange): undefined => {
    const { request, env } = exchange;
    const set = (name: string, value: string): void =>
      exchange.addRequestHeader?.(name, value, true);
    const earlier = request.header('via');
    if (via) set('via', earlier ? `${earlier}, ${via}` : via);
    if (!addsUserAgent) return;
    const [cluster, node] = [env.localCluster, env.localNode].map(name =>
      name?.replace(/[^ -~]/g, '?'),
    );
    if (node) set('x-envoy-downstream-service-node', node);
    if (!cluster) return;
    set('x-envoy-downstream-service-cluster', cluster);
    // grpc-js gives each call an agent of its own, later.
    if (request.scheme && !request.header('user-agent')) set('user-agent', cluster);
  };
  const definition = { create: () => ({ onRequest }) };
  const name = 'http_connection_manager';
  return [
    {
      name,
      type: name,
      config: { via, addsUserAgent },
      disabled: false,
      definition: () => definition,
    },
  ];
}
