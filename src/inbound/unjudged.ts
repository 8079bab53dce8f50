// Callers that no sidecar would see, such as a pod's own on loopback, go straight to the application.
import type { Socket } from 'node:net';
import { isLoopbackIp } from '../resources/address';
import { unmapped } from './caller';
import type { Connection, Guard } from './connection';
import type { Application } from './port';

const OPEN: Guard = { judge: () => undefined };
const PROTOCOLS = { grpc: 'http2', http2: 'http2', http: 'http1', tcp: 'tcp' } as const;

/**
 * Only the pod itself can call from 127.0.0.1 or ::1. Istio's redirection spares what it sends to
 * those and to the pod's own address, but not to the rest of 127.0.0.0/8.
 */
export function isOverLoopback({ remoteAddress = '', localAddress = '' }: Socket): boolean {
  const [remote, local] = [unmapped(remoteAddress), unmapped(localAddress)];
  if (remote !== '127.0.0.1' && remote !== '::1') return false;
  return local === remote || !local.startsWith('127.');
}

export function serveUnjudged(connection: Connection, application: Application): void {
  const { ends } = connection;
  connection.guard = OPEN;
  // A call to the pod's own address comes from loopback only so that it can be told apart.
  if (isLoopbackIp(ends.remoteAddress) && !isLoopbackIp(ends.localAddress)) {
    connection.mask = { ...ends, remoteAddress: ends.localAddress };
  }
  application.serve(connection, application.ownTls ? 'tls' : PROTOCOLS[application.kind]);
}
