import { Server, type ServerCredentials } from '@grpc/grpc-js';
import { asBuffer } from '../wire/scalars';
import type { Call, Method } from './discovery-stream';
import type { ApiType } from './protocol';
import { ADS, SERVICES } from './services';

const METHODS: readonly Method[] = [ADS, ...SERVICES].flatMap(service => {
  const delta: Method = { service, name: `Delta${service.stem}`, apiType: 'DELTA_GRPC' };
  if (service !== ADS && !service.rest) return [delta];
  return [delta, { service, name: `Stream${service.stem}`, apiType: 'GRPC' }];
});

/** Listens for discovery streams, which carry undecoded messages. */
export function listen(
  address: string,
  credentials: ServerCredentials,
  apiTypes: readonly ApiType[] | undefined,
  onCall: (call: Call, method: Method) => void,
  addServices: (server: Server) => void,
): Promise<{ server: Server; port: number }> {
  const server = new Server({ 'grpc.max_receive_message_length': -1 });
  for (const method of METHODS) {
    if (apiTypes && !apiTypes.includes(method.apiType)) continue;
    const path = `/${method.service.name}/${method.name}`;
    server.register(path, (call: Call) => onCall(call, method), asBuffer, asBuffer, 'bidi');
  }
  addServices(server);
  return new Promise((resolve, reject) => {
    server.bindAsync(address, credentials, (cause, port) => {
      if (!cause) return resolve({ server, port });
      server.forceShutdown();
      reject(
        new Error(`the control plane cannot listen on ${address}: ${cause.message}`, { cause }),
      );
    });
  });
}
