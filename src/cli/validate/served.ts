// What `validate` needs to know of the Listeners that served ports follow.
import { problemOf } from '../../inbound/chains';
import { chainsOf, validateListener } from '../../resources/listener/listener';
import { isForCallers } from '../../resources/listener/socket-listener';
import type { FilterChain, SocketListener } from '../../resources/model/listener';
import type { Listener } from '../../resources/model/routes';
import { Validation, type ValidationContext } from '../../resources/validation';
import { Router } from '../../routing/route-plan';
import { listSome } from '../../util/text';

/** These are in the templates that gRPC's documents, Traffic Director and Istio use. */
const USUAL_NAME = /\bgrpc\/(server|lds\/inbound)\b/;

/** Without a template, it goes by the name, or by the action that only a server's routes have. */
export function isGrpcListener(
  name: string,
  bytes: Uint8Array,
  context: ValidationContext,
): boolean {
  const isGuessed = context.serverListenerTemplate === undefined;
  if (isGuessed && USUAL_NAME.test(name)) return true;
  let socket;
  try {
    ({ socket } = validateListener(bytes, new Validation(context)));
  } catch {
    // Its faults are reported when it is read again.
    return !isGuessed && name.startsWith(context.serverListenerTemplate?.split('%s')[0] ?? '');
  }
  if (!socket || !isGuessed) return socket?.isGrpc ?? false;
  return chainsOf(socket).some(({ http }) => {
    const hosts = typeof http?.routes === 'object' ? http.routes.virtualHosts : [];
    return hosts.some(({ routes }) => routes.some(({ action }) => action.kind === 'nonForwarding'));
  });
}

/** Each completes a sentence about a Listener that is accepted. */
export function servedLimitations(listener: Listener, socket: SocketListener): string[] {
  const isGateways = listener.http && !listener.http.settings?.connection?.problem;
  if (socket.direction === 'outbound' || (!isForCallers(socket) && isGateways)) return [];
  const chains = chainsOf(socket);
  const some = (lead: string, problems: (string | false | undefined)[]): string[] => {
    const distinct = [...new Set(problems)].filter(Boolean);
    return distinct.length > 0 ? [`${lead} ${listSome(distinct, String)}`] : [];
  };
  const server = socket.isGrpc ? 'a gRPC server' : 'a served port';
  return [
    ...some(
      `has chains whose connections ${server} closes, since`,
      chains.map(chain => problemOf(chain, socket.isGrpc ? 'grpc' : 'http')),
    ),
    ...some(
      'has chains that no connection can match:',
      socket.chains.map(({ match, path }) => !match && path),
    ),
    ...some(
      `has requests that ${server} fails, since`,
      chains.flatMap(chain => routeProblems(chain, socket)),
    ),
  ];
}

/** It asks the plans that a port would make of the chain's own routes. */
function routeProblems({ path, served, http }: FilterChain, { isGrpc }: SocketListener): string[] {
  const routeConfiguration = http?.routes;
  if (!served || !http || typeof routeConfiguration !== 'object') return [];
  return routeConfiguration.virtualHosts.flatMap(virtualHost => {
    const router = new Router(
      { http, routeConfiguration, virtualHost },
      isGrpc ? 'server' : 'sidecar',
    );
    return virtualHost.routes
      .flatMap(route => router.plansOf(route, undefined))
      .flatMap(({ problem }) => (problem ? `a route of ${path} ${problem}` : []));
  });
}
