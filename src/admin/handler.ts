import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { pipeline } from 'node:stream/promises';
import { type MeshClient, meshOf } from '../client/mesh-of';
import { messageOf } from '../util/errors';
import { printable } from '../util/text';
import { jsonChunks } from './json';
import { html, policy } from './page';
import { Readiness } from './readiness';
import { parseRequest } from './request';
import { inSlices } from './slices';
import { isRegistered, type Subject, subjectOf } from './subject';
import { Snapshots } from './view/snapshots';
import { parseQuery, serialize, viewOf } from './view/view';

export interface AdminOptions {
  /** By default, the client given to `register()`, or else the one that the environment names. */
  readonly client?: MeshClient;
  /** What `/ready` waits for, such as `orders`. They stay subscribed until the client closes. */
  readonly targets?: readonly string[];
}

export type AdminHandler = (request: IncomingMessage, response: ServerResponse) => void;

const MAX_REASONS = 20;
const JSON_TYPE = { 'content-type': 'application/json; charset=utf-8' };
const HEADERS = {
  'content-type': 'text/plain; charset=utf-8',
  'content-security-policy': "default-src 'none'",
  'x-content-type-options': 'nosniff',
  'cache-control': 'no-store',
};

/**
 * Serves `/ready`, `/config_dump` and a live page at `/`, under whatever path it is mounted at. It
 * changes nothing, and checks nobody's identity: keep it off public ports.
 */
export function createAdminHandler({ client, targets = [] }: AdminOptions = {}): AdminHandler {
  if (client !== undefined) meshOf(client);
  if (!Array.isArray(targets) || !targets.every(name => typeof name === 'string' && name)) {
    throw new TypeError('`targets` must be an array of non-empty strings');
  }
  const admin = new Admin(client, targets.slice());
  return (request, response) => {
    admin.serve(request, response).catch((error: unknown) => {
      if (response.headersSent) response.destroy();
      else send(response, 503, `${printable(messageOf(error))}\n`);
    });
  };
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

interface Followed {
  readonly subject: Subject;
  readonly readiness: Readiness;
  snapshots?: Snapshots;
}

class Admin {
  private followed: Followed | undefined;

  constructor(
    private readonly client: MeshClient | undefined,
    private readonly targets: readonly string[],
  ) {
    // The environment's client waits for the first request, in case `register()` is yet to name
    // one.
    if (client ?? isRegistered()) this.follow();
  }

  async serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
    if (request.method !== 'GET' && request.method !== 'HEAD') {
      return send(response, 405, 'This handler is read-only.\n', { allow: 'GET, HEAD' });
    }
    const { route, parameters } = parseRequest(request);
    if (!route) {
      return send(
        response,
        404,
        'Not found. The paths under this handler are /, /ready and /config_dump.\n',
      );
    }
    if (route === 'page') {
      return send(response, 200, html, {
        'content-type': 'text/html; charset=utf-8',
        'content-security-policy': policy,
      });
    }
    // A new watch tells what the client already holds in a microtask.
    const followed = await Promise.resolve(this.follow());
    if (route === 'view') return send(response, 200, await view(followed, parameters), JSON_TYPE);
    if (route === 'ready') {
      const reasons = followed.readiness.reasons().slice(0, MAX_REASONS).map(printable);
      return send(response, reasons.length > 0 ? 503 : 200, `${reasons.join('\n') || 'ready'}\n`);
    }
    const dump = await inSlices(followed.subject.dumpSteps({ values: true }));
    await pipeline(jsonChunks(dump), response.writeHead(200, { ...HEADERS, ...JSON_TYPE }));
  }

  /** Another call of `register()` may have changed the default client. */
  private follow(): Followed {
    const subject = subjectOf(this.client);
    if (this.followed?.subject !== subject) {
      this.followed?.readiness.close();
      this.followed = { subject, readiness: new Readiness(subject, this.targets) };
    }
    return this.followed;
  }
}

async function view(followed: Followed, parameters: URLSearchParams): Promise<string> {
  const snapshot = await (followed.snapshots ??= new Snapshots(followed.subject)).get();
  const unready = followed.readiness.reasons(snapshot.targets);
  return serialize(await inSlices(viewOf(snapshot, parseQuery(parameters), unready)));
}
