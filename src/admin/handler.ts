import type { IncomingMessage, ServerResponse } from 'node:http';
import { XdsClient } from '../client/xds-client';
import { messageOf } from '../util/errors';
import { printable } from '../util/text';
import { Readiness } from './readiness';
import { subjectOf } from './subject';

export interface AdminOptions {
  /** By default, the client given to `register()`, or else the one that the environment names. */
  readonly client?: XdsClient;
  /** Targets that `/ready` waits for, such as `orders`. They stay subscribed until the client closes. */
  readonly targets?: readonly string[];
}

export type AdminHandler = (request: IncomingMessage, response: ServerResponse) => void;

export function createAdminHandler({ client, targets = [] }: AdminOptions = {}): AdminHandler {
  if (client !== undefined && !(client instanceof XdsClient)) {
    throw new TypeError('`client` must be an XdsClient');
  }
  const readiness = new Readiness(targets);
  if (client) readiness.reasons(subjectOf(client));
  return (request, response) => {
    const send = (status: number, body: string, type = 'text/plain; charset=utf-8'): void =>
      void response.writeHead(status, { 'content-type': type }).end(body);
    const name = request.url?.split('?')[0]?.split('/').findLast(Boolean);
    try {
      const subject = subjectOf(client);
      if (name === 'config_dump') return send(200, JSON.stringify(subject.dump()), 'application/json');
      if (name !== 'ready') return send(404, 'Not found\n');
      const reasons = readiness.reasons(subject).map(printable);
      send(reasons.length > 0 ? 503 : 200, `${reasons.join('\n') || 'ready'}\n`);
    } catch (error) {
      send(503, `${printable(messageOf(error))}\n`);
    }
  };
}
