// The connection of an HTTP or gRPC health check. It uses Node's own clients, so that a gRPC channel
// that has checks does not load undici.
import {
  Agent,
  type ClientRequest,
  type IncomingHttpHeaders,
  type IncomingMessage,
  request as httpRequest,
} from 'node:http';
import { type ClientHttp2Session, connect } from 'node:http2';
import type { Socket } from 'node:net';
import type { Readable } from 'node:stream';
import type { TLSSocket } from 'node:tls';
import type { HttpProbe } from '../../resources/model/health-checks';
import { outliveStreams } from '../../util/http2';
import type { ProbeTarget } from './probe';

interface ProbeRequest {
  readonly method: string;
  readonly host: string;
  readonly path: string;
  readonly headers: Readonly<Record<string, string>>;
  readonly body: Uint8Array | undefined;
  /** Once the response's body has this many bytes, no more are read. */
  readonly limit: number;
}

export interface ProbeResponse {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly trailers: IncomingHttpHeaders;
  readonly body: Buffer;
}

/** Sends one request over and over, on a connection that is made again whenever it is lost. */
export class ProbeClient {
  private socket: Socket | undefined;
  private client: OneSocketAgent | ClientHttp2Session | undefined;

  /** With `usesAlpn`, `version` is spoken only if the handshake agrees on none. */
  constructor(
    private readonly target: ProbeTarget,
    private readonly request: ProbeRequest,
    private readonly protocol: Pick<HttpProbe, 'version' | 'usesAlpn'>,
  ) {}

  async send(signal: AbortSignal): Promise<ProbeResponse> {
    const { client, socket } = this;
    if (socket?.writable && client && !isClosedSession(client)) {
      const { bytesRead } = socket;
      try {
        return await this.exchange(client, signal);
      } catch (error) {
        // The server may have closed an idle connection just as we used it.
        const wasClosed =
          client instanceof Agent ? socket.bytesRead === bytesRead : isClosedSession(client);
        if (signal.aborted || !wasClosed) throw error;
      }
    }
    this.disconnect();
    const fresh = await this.connect(signal);
    try {
      return await this.exchange(fresh, signal);
    } catch (error) {
      throw this.target.dialer.refusal?.(error as Error) ?? error;
    }
  }

  disconnect(): void {
    this.client?.destroy();
    this.socket?.destroy();
    this.client = this.socket = undefined;
  }

  private async connect(signal: AbortSignal): Promise<OneSocketAgent | ClientHttp2Session> {
    const { dialer, alpn } = this.target;
    const { version, usesAlpn } = this.protocol;
    const own = version === 'http2' ? 'h2' : 'http/1.1';
    const versions = usesAlpn ? ['h2', 'http/1.1'] : [own];
    const socket = await dialer.dial({ versions, alpn, signal });
    if (signal.aborted) socket.destroy();
    signal.throwIfAborted();
    this.socket = socket;
    const agreed = versions.find(name => name === (socket as TLSSocket).alpnProtocol) ?? own;
    if (agreed !== 'h2') return (this.client = new OneSocketAgent(socket));
    // Node only half-closes it.
    socket.once('finish', () => socket.destroy());
    // The URL is never used: the request has its own scheme and authority.
    const session = connect('http://localhost', {
      createConnection: () => socket,
      settings: { enablePush: false },
    });
    outliveStreams(session);
    // Its errors reach the request through the stream.
    session.on('error', () => undefined).unref();
    return (this.client = session);
  }

  private exchange(
    client: Agent | ClientHttp2Session,
    signal: AbortSignal,
  ): Promise<ProbeResponse> {
    return client instanceof Agent
      ? this.overHttp1(client, signal)
      : this.overHttp2(client, signal);
  }

  private async overHttp1(agent: Agent, signal: AbortSignal): Promise<ProbeResponse> {
    const { method, path, host, headers: own, body, limit } = this.request;
    const response = await new Promise<IncomingMessage>((resolve, reject) => {
      httpRequest({ agent, method, path, headers: { ...own, host }, signal }, resolve)
        .on('error', reject)
        .on('close', () => reject(new Error('it hung up without an answer')))
        .end(body);
    });
    const { statusCode: status = 0, headers } = response;
    return { status, headers, body: await readBody(response, limit), trailers: {} };
  }

  private async overHttp2(
    session: ClientHttp2Session,
    signal: AbortSignal,
  ): Promise<ProbeResponse> {
    const { method, path, host, headers: own, body, limit } = this.request;
    const { scheme } = this.target.dialer;
    const stream = session.request(
      { ':method': method, ':scheme': scheme, ':authority': host, ':path': path, ...own },
      { endStream: !body, signal },
    );
    let trailers: IncomingHttpHeaders = {};
    stream.on('trailers', (fields: IncomingHttpHeaders) => (trailers = fields));
    if (body) stream.end(body);
    const headers = await new Promise<IncomingHttpHeaders>((resolve, reject) => {
      stream.on('response', resolve).on('error', reject);
      stream.on('close', () => reject(new Error('it hung up without an answer in HTTP/2')));
    });
    const received = await readBody(stream, limit);
    return { status: Number(headers[':status']), headers, body: received, trailers };
  }
}

class OneSocketAgent extends Agent {
  constructor(private readonly socket: Socket) {
    super({ keepAlive: true, maxSockets: 1 });
  }

  override createConnection(): Socket {
    return this.socket;
  }

  /** Node's own would have the socket keep the process alive. */
  override reuseSocket(socket: Socket, request: ClientRequest): void {
    super.reuseSocket(socket, request);
    socket.unref();
  }
}

function isClosedSession(client: Agent | ClientHttp2Session): boolean {
  return !(client instanceof Agent) && (client.closed || client.destroyed);
}

/** Reads to the end or to `limit` bytes. A stream that has more is destroyed. */
async function readBody(stream: Readable, limit: number): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of stream as AsyncIterable<Buffer>) {
    chunks.push(chunk);
    if ((bytes += chunk.length) > limit) break;
  }
  return Buffer.concat(chunks, Math.min(bytes, limit));
}
