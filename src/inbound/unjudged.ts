// Callers that no sidecar would see, such as a pod's own on loopback, go straight to the application.
import type { Socket } from 'node:net';
import { unmapped } from './caller';
import type { Connection, Guard } from './connection';
import type { Application } from './port';

const OPEN: Guard = { judge: () => undefined };
const PROTOCOLS = { grpc: 'http2', http2: 'http2', http: 'http1', tcp: 'tcp' } as const;

/** Istio's redirection spares these two addresses, and not the rest of 127.0.0.0/8. */
export function isOverLoopback({ remoteAddress, localAddress = '' }: Socket): boolean {
  return remoteAddress === localAddress && ['127.0.0.1', '::1'].includes(unmapped(localAddress));
}

export function serveUnjudged(connection: Connection, application: Application): void {
  connection.guard = OPEN;
  application.serve(connection, application.ownTls ? 'tls' : PROTOCOLS[application.kind]);
}
