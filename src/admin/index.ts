import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { pipeline } from 'node:stream/promises';
import { type MeshClient, meshOf } from '../client/base-client';
import { meshOrDefault, registration } from '../client/default-client';
import type { Mesh } from '../client/mesh';
import { PROMETHEUS_TEXT, upToDate } from '../filters/istio/registry';
import { dumpSteps } from '../inspect/dump';
import { inChunks } from '../util/chunks';
import { messageOf } from '../util/errors';
import { printable } from '../util/text';
import { html, policy } from './page';
import { Readiness } from './readiness';
import { parseQuery } from './view/model';
import { inSlices, Snapshots } from './view/snapshots';
import { serialize, viewOf } from './view/view';

export interface AdminOptions {
  /** By default, the client given to `register()`, or else the one that the environment names. */
  readonly client?: MeshClient;
  /** What `/ready` waits for, such as `orders`. They stay subscribed until the client closes. */
  readonly targets?: readonly string[];
}

export type AdminHandler = (request: IncomingMessage, response: ServerResponse) => void;

/** The client that the handler shows, and what it keeps of that client between requests. */
interface Followed {
  readonly mesh: Mesh;
  readonly readiness: Readiness;
  snapshots?: Snapshots;
}

const MAX_REASONS = 20;
/** A dump is split deeply enough to reach each resource, target's route and cluster's endpoint. */
const SPLIT_DEPTH = 6;
const NOT_FOUND =
  'Not found. The paths under this handler are /, /ready, /config_dump and /stats/prometheus.\n';
const PAGE_HEADERS = {
  'content-type': 'text/html; charset=utf-8',
  'content-security-policy': policy,
};
const JSON_TYPE = { 'content-type': 'application/json; charset=utf-8' };
const HEADERS = {
  'content-type': 'text/plain; charset=utf-8',
  'content-security-policy': "default-src 'none'",
  'x-content-type-options': 'nosniff',
  'cache-control': 'no-store',
};

/**
 * Serves `/ready`, `/config_dump`, `/stats/prometheus` and a live page at `/`, under whatever path it
 * is mounted at. It changes nothing, and checks nobody's identity: keep it off public ports.
 */
export function createAdminHandler({ client, targets = [] }: AdminOptions = {}): AdminHandler {
  if (client !== undefined) meshOf(client);
  if (!Array.isArray(targets) || !targets.every(name => typeof name === 'string' && name)) {
    throw new TypeError('`targets` must be an array of non-empty strings');
  }
  const required = targets.slice();
  let current: Followed | undefined;
  // Another call of `register()` may have changed the default client.
  const follow = (): Followed => {
    const mesh = meshOrDefault(client);
    if (current?.mesh === mesh) return current;
    current?.readiness.close();
    return (current = { mesh, readiness: new Readiness(mesh, required) });
  };
  // The environment's client waits for the first request, since `register()` may yet name another.
  if (client ?? registration.mesh) follow();
  return (request, response) => {
    serve(request, response, follow).catch((error: unknown) => {
      if (response.headersSent) response.destroy();
      else send(response, 503, `${printable(messageOf(error))}\n`);
    });
  };
}

async function serve(
  request: IncomingMessage,
  response: ServerResponse,
  follow: () => Followed,
): Promise<void> {
  if (request.method !== 'GET' && request.method !== 'HEAD') {
    return send(response, 405, 'This handler is read-only.\n', { allow: 'GET, HEAD' });
  }
  const [path = '', ...query] = (request.url ?? '').split('?');
  const parameters = new URLSearchParams(query.join('?'));
  const route = routeOf(request, path, parameters);
  if (!route) return send(response, 404, NOT_FOUND);
  if (route === 'page') return send(response, 200, html, PAGE_HEADERS);
  if (route === 'prometheus') {
    const headers = { ...HEADERS, 'content-type': PROMETHEUS_TEXT };
    return pipeline(inChunks(upToDate().text()), response.writeHead(200, headers));
  }
  // A new watch tells what the client already holds in a microtask.
  const followed = await Promise.resolve(follow());
  const { mesh, readiness } = followed;
  if (route === 'ready') {
    const reasons = readiness.reasons().slice(0, MAX_REASONS).map(printable);
    return send(response, reasons.length > 0 ? 503 : 200, `${reasons.join('\n') || 'ready'}\n`);
  }
  if (route === 'config_dump') {
    const dump = await inSlices(dumpSteps(mesh, { values: true }));
    return pipeline(
      inChunks(piecesOf(dump, SPLIT_DEPTH), ['\n']),
      response.writeHead(200, { ...HEADERS, ...JSON_TYPE }),
    );
  }
  followed.snapshots ??= new Snapshots(() => dumpSteps(mesh, { values: false }));
  const snapshot = await followed.snapshots.get();
  const steps = viewOf(snapshot, parseQuery(parameters), readiness.reasons(snapshot.targets));
  send(response, 200, serialize(await inSlices(steps)), JSON_TYPE);
}

/**
 * Only Express says where a handler is mounted, so elsewhere the end of the path decides. A probe
 * of a misspelt `/ready` must fail, so a path with no final slash is the page only to a browser.
 */
function routeOf(
  { baseUrl, headers }: IncomingMessage & { baseUrl?: string },
  path: string,
  parameters: URLSearchParams,
): 'ready' | 'config_dump' | 'prometheus' | 'page' | 'view' | undefined {
  const last = path.split('/').findLast(Boolean);
  if (last === 'ready' || last === 'config_dump') return last;
  if (path.endsWith('/stats/prometheus')) return 'prometheus';
  if (baseUrl && last) return undefined;
  if (parameters.has('view')) return 'view';
  return path.endsWith('/') || headers.accept?.includes('text/html') ? 'page' : undefined;
}

function send(
  response: ServerResponse,
  status: number,
  body: string,
  headers?: OutgoingHttpHeaders,
): void {
  const length = { 'content-length': Buffer.byteLength(body) };
  response.writeHead(status, { ...HEADERS, ...length, ...headers }).end(body);
}

function* piecesOf(value: unknown, depth: number): Generator<string> {
  if (depth === 0 || typeof value !== 'object' || value === null || 'toJSON' in value) {
    yield JSON.stringify(value) ?? 'null';
    return;
  }
  const isList = Array.isArray(value);
  let separator = '';
  yield isList ? '[' : '{';
  for (const [key, member] of isList ? value.entries() : Object.entries(value)) {
    if (!isList && member === undefined) continue;
    yield isList ? separator : `${separator}${JSON.stringify(key)}:`;
    yield* piecesOf(member, depth - 1);
    separator = ',';
  }
  yield isList ? ']' : '}';
}
