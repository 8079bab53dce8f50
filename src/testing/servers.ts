// The control plane's ports: one for gRPC, and one for REST.
import { Server, type ServerCredentials } from '@grpc/grpc-js';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type IncomingMessage, type Server as HttpServer } from 'node:http';
import { json } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import { encodeJson } from '../wire/json';
import { asBuffer } from '../wire/scalars';
import { ADS, type ApiType, type ClientRequest, decodeRequest, SERVICES } from './protocol';
import type { Call, Method, Publisher } from './publisher';
import type { ResourceTable } from './resource';

const METHODS: readonly Method[] = [ADS, ...SERVICES].flatMap(service => {
  const delta: Method = { service, name: `Delta${service.stem}`, apiType: 'DELTA_GRPC' };
  if (service !== ADS && !service.rest) return [delta];
  return [delta, { service, name: `Stream${service.stem}`, apiType: 'GRPC' }];
});

/** A server for discovery streams, which carry undecoded messages. */
export function createGrpcServer(publisher: Publisher, apiTypes?: readonly ApiType[]): Server {
  const server = new Server({ 'grpc.max_receive_message_length': -1 });
  for (const method of METHODS) {
    if (apiTypes && !apiTypes.includes(method.apiType)) continue;
    const accept = (call: Call): void => publisher.accept(call, method);
    server.register(`/${method.service.name}/${method.name}`, accept, asBuffer, asBuffer, 'bidi');
  }
  return server;
}

/** Resolves with the port. */
export async function bind(
  server: Server,
  address: string,
  credentials: ServerCredentials,
): Promise<number> {
  try {
    return await promisify(server.bindAsync.bind(server))(address, credentials);
  } catch (cause) {
    server.forceShutdown();
    const problem = `the control plane cannot listen on ${address}: ${messageOf(cause)}`;
    throw new Error(problem, { cause });
  }
}

type Answer = readonly [status: number, body?: string];

/** Answers REST polls, each of which is one State-of-the-World exchange in proto-JSON. */
export async function listenForPolls(port: number, publisher: Publisher): Promise<HttpServer> {
  const server = createServer((message, reply) => {
    void answer(message, publisher).then(([status, body]) => {
      const type = status === 200 ? 'application/json' : 'text/plain; charset=utf-8';
      reply.writeHead(status, body === undefined ? {} : { 'content-type': type }).end(body);
    });
  });
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return server;
}

async function answer(message: IncomingMessage, publisher: Publisher): Promise<Answer> {
  const method = message.url ?? '';
  const service = SERVICES.find(({ rest }) => rest && method === `/v3/discovery:${rest}`);
  if (!service) return [404, 'no such discovery path'];
  if (message.method !== 'POST') return [405, 'a discovery request is a POST'];
  let request: ClientRequest;
  try {
    const bytes = encodeJson('envoy.service.discovery.v3.DiscoveryRequest', await json(message));
    request = decodeRequest({ apiType: 'REST', method, stream: 0 }, bytes, service);
  } catch (error) {
    return [400, `bad discovery request: ${messageOf(error)}`];
  }
  const response = respond(request, publisher.table(request.typeUrl));
  publisher.log.add(request);
  return response;
}

function respond({ names, version: held, typeUrl }: ClientRequest, table: ResourceTable): Answer {
  const entries =
    names.length === 0 || names.includes('*')
      ? [...table.entries.values()]
      : [...new Set(names)].sort().flatMap(name => table.entries.get(name) ?? []);
  const raw = entries.find(entry => entry.json === undefined);
  if (raw) return [500, `${quote(raw.name)} was pushed as bytes, which REST cannot carry`];
  // A poll has no stream to remember what was sent, so the version covers the selection too.
  const digest = createHash('sha256');
  for (const entry of entries) digest.update(entry.version);
  const version = `${table.revision}-${digest.digest('hex').slice(0, 8)}`;
  if (version === held) return [304];
  const resources = entries.map(entry => entry.json).join(',');
  return [200, `{"version_info":"${version}","type_url":"${typeUrl}","resources":[${resources}]}`];
}
