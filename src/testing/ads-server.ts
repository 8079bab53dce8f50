import { Server, type ServerCredentials } from '@grpc/grpc-js';
import type { Call } from './discovery-stream';
import type { ApiType } from './protocol';

const ADS = '/envoy.service.discovery.v3.AggregatedDiscoveryService';
const METHODS: readonly (readonly [path: string, apiType: ApiType])[] = [
  [`${ADS}/StreamAggregatedResources`, 'GRPC'],
  [`${ADS}/DeltaAggregatedResources`, 'DELTA_GRPC'],
];

const toBuffer = (bytes: Uint8Array): Buffer =>
  Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);

/** Listens for discovery streams, which carry undecoded messages. */
export function listen(
  address: string,
  credentials: ServerCredentials,
  apiTypes: readonly ApiType[] | undefined,
  onCall: (call: Call, apiType: ApiType) => void,
  addServices: (server: Server) => void,
): Promise<{ server: Server; port: number }> {
  const server = new Server({ 'grpc.max_receive_message_length': -1 });
  for (const [path, apiType] of METHODS) {
    if (apiTypes && !apiTypes.includes(apiType)) continue;
    server.register(path, (call: Call) => onCall(call, apiType), toBuffer, toBuffer, 'bidi');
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
