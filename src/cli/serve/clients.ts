import type { StreamObserver } from '../../testing/discovery-stream';
import type { ClientRequest, Response } from '../../testing/protocol';
import type { ServeEvent } from './events';

/** A client need not answer every response. */
const MAX_UNANSWERED = 100;

interface Client {
  readonly node: string;
  /** By nonce. */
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
