import { type ClientHttp2Session, connect, type IncomingHttpHeaders } from 'node:http2';
import type { Socket } from 'node:net';
import { outliveStreams } from '../../util/http2-session';
import { readBody } from './body';
import type { ProbeTarget } from './probe';
import type { Client, Request, Response } from './request';

export class Http2Client implements Client {
  private socket: Socket | undefined;
  private session: ClientHttp2Session | undefined;

  constructor(private readonly target: ProbeTarget) {}

  async send(request: Request, signal: AbortSignal): Promise<Response> {
    const { session: kept } = this;
    if (kept && !kept.closed && !kept.destroyed) {
      try {
        return await this.exchange(kept, request, signal);
      } catch (error) {
        // The server may have closed an idle connection just as we used it.
        if (signal.aborted || !(kept.closed || kept.destroyed)) throw error;
      }
    }
    this.disconnect();
    const { dialer, alpn } = this.target;
    const socket = await dialer.dial({ versions: ['h2'], alpn, signal });
    if (signal.aborted) socket.destroy();
    signal.throwIfAborted();
    this.socket = socket;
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
    try {
      return await this.exchange((this.session = session), request, signal);
    } catch (error) {
      throw dialer.refusal?.(error as Error) ?? error;
    }
  }

  disconnect(): void {
    this.session?.destroy();
    this.socket?.destroy();
    this.session = this.socket = undefined;
  }

  private async exchange(
    session: ClientHttp2Session,
    request: Request,
    signal: AbortSignal,
  ): Promise<Response> {
    const { method, host, path, body, limit } = request;
    const stream = session.request(
      {
        ':method': method,
        ':scheme': this.target.dialer.scheme,
        ':authority': host,
        ':path': path,
        ...request.headers,
      },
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
