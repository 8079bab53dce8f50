// REST polling, as in Envoy's "xDS REST and gRPC protocol": one State-of-the-World exchange for
// each POST, in proto-JSON.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type IncomingMessage, type Server } from 'node:http';
import { json } from 'node:stream/consumers';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import { encodeJson } from '../wire/json';
import type { StreamHost } from './discovery-stream';
import { decodeRequest, type ClientRequest } from './protocol';
import type { ResourceTable } from './resource-table';
import { SERVICES, typeFor } from './services';

type Answer = readonly [status: number, body?: string];

export async function listenForPolls(port: number, host: StreamHost): Promise<Server> {
  const server = createServer((message, reply) => {
    void answer(message, host).then(([status, body]) => {
      const type = status === 200 ? 'application/json' : 'text/plain; charset=utf-8';
      reply.writeHead(status, body === undefined ? {} : { 'content-type': type }).end(body);
    });
  });
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return server;
}

async function answer(message: IncomingMessage, host: StreamHost): Promise<Answer> {
  const method = message.url ?? '';
  const service = SERVICES.find(({ rest }) => rest && method === `/v3/discovery:${rest}`);
  if (!service) return [404, 'no such discovery path'];
  if (message.method !== 'POST') return [405, 'a discovery request is a POST'];
  let request: ClientRequest;
  try {
    const bytes = encodeJson('envoy.service.discovery.v3.DiscoveryRequest', await json(message));
    const decoded = decodeRequest({ apiType: 'REST', method, stream: 0 }, bytes);
    request = { ...decoded, typeUrl: typeFor(service, decoded.typeUrl) };
  } catch (error) {
    return [400, `bad discovery request: ${messageOf(error)}`];
  }
  const response = respond(request, host.table(request.typeUrl));
  host.onRequest(request);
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
