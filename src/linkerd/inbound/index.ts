import type { Socket } from 'node:net';
import type { PeerCertificate } from 'node:tls';
import type { ServedPort, ServeOptions } from '../../inbound/served-port';
import type { LinkerdContext } from '../context';

let ports: typeof import('./ports') | undefined;

/** @internal The port accepts mutual TLS, and each request is judged by its policy. */
export function servePort(
  context: LinkerdContext,
  server: unknown,
  options: ServeOptions,
): Promise<ServedPort> {
  ports ??= require('./ports') as typeof import('./ports');
  return ports.portsOf(context).serve(server, options);
}

/**
 * The name in the caller's verified certificate, such as
 * `web.shop.serviceaccount.identity.linkerd.cluster.local`. Takes a gRPC call, an HTTP request or a
 * socket. Undefined if the caller has none, or did not come through `serve`.
 */
export function getCallerIdentity(
  request:
    | { getAuthContext(): { sslPeerCertificate?: PeerCertificate } | null }
    | { socket: object }
    | Socket,
): string | undefined {
  return ports?.identityBehind('socket' in request ? request.socket : request);
}
