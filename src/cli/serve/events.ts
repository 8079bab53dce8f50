import type { ClientRequest, Response } from '../../testing/protocol';
import type { StreamObserver } from '../../testing/publisher';
import { kindOf, listSome, plural, quote, truncateMiddle } from '../../util/text';
import {
  bad,
  bold,
  clockTime,
  dim,
  good,
  type Part,
  type Terminal,
  variantOf,
  warn,
} from '../terminal';

const MAX_MESSAGE_LENGTH = 2000;

interface FromClient {
  readonly stream: number;
  readonly node: string;
}

export type ServeEvent =
  | { event: 'listening'; address: string; resources: number; bootstrap: object }
  | { event: 'reloaded'; added: string[]; changed: string[]; removed: string[] }
  | { event: 'refused'; error: string }
  | { event: 'unknown'; fields: readonly string[] }
  | (FromClient & { event: 'connected'; apiType: string })
  | (FromClient & { event: 'disconnected' })
  | (FromClient & {
      event: 'ack' | 'nack';
      typeUrl: string;
      version: string;
      names: readonly string[];
      removed: readonly string[];
      error?: string;
    });

export function printEvent(event: ServeEvent, asJson: boolean, terminal: Terminal): void {
  const time = new Date();
  if (asJson) return terminal.json({ time, ...event }, { oneLine: true });
  terminal.line(dim(clockTime(time)), ' ', ...describe(event));
  if (event.event !== 'listening') return;
  terminal.line();
  terminal.line(`  export GRPC_XDS_BOOTSTRAP_CONFIG='${JSON.stringify(event.bootstrap)}'`);
  terminal.line();
}

function describe(event: ServeEvent): Part[] {
  switch (event.event) {
    case 'listening':
      return [
        `serving ${plural(event.resources, 'resource')} on `,
        bold(event.address),
        ', over State of the World and Delta. For a client:',
      ];
    case 'reloaded': {
      const changes = (['added', 'changed', 'removed'] as const)
        .filter(change => event[change].length > 0)
        .map(change => `${change} ${listSome(event[change], String)}`);
      return [good('reloaded'), `: ${changes.join('; ') || 'nothing changed'}`];
    }
    case 'refused':
      return [bad('not reloaded'), `, so the last good resources stay: ${event.error}`];
    case 'unknown':
      return [warn('unknown fields are not sent'), `: ${listSome(event.fields, String)}`];
    case 'connected':
      return [clientOf(event), `connected over ${variantOf(event.apiType)}`];
    case 'disconnected':
      return [clientOf(event), 'disconnected'];
    default:
      return [
        clientOf(event),
        event.event === 'ack' ? good('ACK') : bad('NACK'),
        ` ${kindOf(event.typeUrl)} version ${event.version}`,
        event.names.length > 0 && dim(` ${listSome(event.names, quote)}`),
        event.removed.length > 0 && dim(` without ${listSome(event.removed, quote)}`),
        event.error !== undefined && `: ${truncateMiddle(event.error, MAX_MESSAGE_LENGTH)}`,
      ];
  }
}

const clientOf = ({ node, stream }: FromClient): string => `${quote(node)} #${stream} `;

/** A client need not answer every response. */
const MAX_UNANSWERED = 100;

interface Client {
  readonly node: string;
  /** The responses that it has yet to answer, by nonce. */
  readonly unanswered: Map<string, { version: string; response: Response }>;
}

/** Tells of each client's arrival, ACKs, NACKs and departure. */
export class ClientLog implements StreamObserver {
  private readonly clients = new Map<number, Client>();

  constructor(private readonly report: (event: ServeEvent) => void) {}

  requested(request: ClientRequest): void {
    const { stream, typeUrl, nonce, errorDetail } = request;
    const { node, unanswered } = this.clients.get(stream) ?? this.admit(request);
    const sent = unanswered.get(nonce);
    // A change of subscription repeats the last nonce, and is no new answer.
    if (!sent) return;
    unanswered.delete(nonce);
    const { entries, removed = [], heartbeat } = sent.response;
    if (heartbeat && !errorDetail) return;
    this.report({
      event: errorDetail ? 'nack' : 'ack',
      stream,
      node,
      typeUrl,
      version: sent.version,
      names: entries.map(({ name }) => name),
      removed,
      error: errorDetail?.message,
    });
  }

  responded(stream: number, nonce: string, version: string, response: Response): void {
    const unanswered = this.clients.get(stream)?.unanswered.set(nonce, { version, response });
    // Nonces count a stream's responses.
    unanswered?.delete(String(Number(nonce) - MAX_UNANSWERED));
  }

  closed(stream: number): void {
    const client = this.clients.get(stream);
    this.clients.delete(stream);
    if (client) this.report({ event: 'disconnected', stream, node: client.node });
  }

  private admit({ stream, node, apiType }: ClientRequest): Client {
    const client = { node: typeof node?.id === 'string' ? node.id : '', unanswered: new Map() };
    this.clients.set(stream, client);
    this.report({ event: 'connected', stream, node: client.node, apiType });
    return client;
  }
}
