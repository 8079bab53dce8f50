import type { Server as GrpcServer } from '@grpc/grpc-js';
import type { Server as HttpServer } from 'node:http';
import type { PeerCertificate } from 'node:tls';
import type { LinkerdClient } from '../client';
import { contextOf } from '../context';

export interface ServeOptions {
  /** The application's port, as its pod and its Service name it. Zero picks a free one. */
  port: number;
  /** By default, every address. */
  host?: string;
  /**
   * Whether 127.0.0.1 and ::1 are let in whatever the controller's policy says, as a sidecar lets
   * them in. On by default.
   */
  allowLoopback?: boolean;
}

/** A server that is being served in the mesh. */
export interface ServedPort {
  readonly port: number;
  /** The port that sidecars call for all of a pod's servers, if one is configured. */
  readonly inboundPort: number | undefined;
  /**
   * Waits for the port's first policy and for a certificate. Rejects with the cause if the policy
   * can't be used, or if `signal` aborts first.
   */
  ready(options?: { signal?: AbortSignal }): Promise<void>;
  /** Stops listening, and gives the requests in flight `graceMs` to finish: 30 s by default. */
  close(options?: { graceMs?: number }): Promise<void>;
}

let ports: typeof import('./ports') | undefined;

/**
 * Makes a grpc-js or node:http server listen as a pod of the mesh, in place of its `bindAsync` or
 * `listen`. It accepts mutual TLS, and each request is judged by the port's policy.
 */
export async function serve(
  client: LinkerdClient,
  server: GrpcServer | HttpServer,
  options: ServeOptions,
): Promise<ServedPort> {
  ports ??= require('./ports') as typeof import('./ports');
  return ports.portsOf(contextOf(client)).serve(server, options);
}

/**
 * The name in the caller's verified certificate, such as
 * `web.shop.serviceaccount.identity.linkerd.cluster.local`. Takes a gRPC call or an HTTP request.
 * Undefined if the caller has none, or did not come through `serve`.
 */
export function getCallerIdentity(
  request:
    { getAuthContext(): { sslPeerCertificate?: PeerCertificate } | null } | { socket: object },
): string | undefined {
  const key = 'socket' in request ? request.socket : request.getAuthContext()?.sslPeerCertificate;
  return key && ports?.identityBehind(key);
}
