import { Agent, type ClientRequest, type IncomingMessage, request as httpRequest } from 'node:http';
import type { Socket } from 'node:net';
import { readBody } from './body';
import type { ProbeTarget } from './probe';
import type { Client, Request, Response } from './request';

/** An agent that has the one socket that it was given. */
class OneSocket extends Agent {
  constructor(readonly socket: Socket) {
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

export class Http1Client implements Client {
  private agent: OneSocket | undefined;

  constructor(private readonly target: ProbeTarget) {}

  async send(request: Request, signal: AbortSignal): Promise<Response> {
    if (this.agent?.socket.writable) {
      const { socket } = this.agent;
      const { bytesRead } = socket;
      try {
        return await exchange(this.agent, request, signal);
      } catch (error) {
        // The server may have closed an idle connection just as we used it.
        if (signal.aborted || socket.bytesRead > bytesRead) throw error;
      }
    }
    this.disconnect();
    const { dialer, alpn } = this.target;
    const socket = await dialer.dial({ versions: ['http/1.1'], alpn, signal });
    if (signal.aborted) socket.destroy();
    signal.throwIfAborted();
    try {
      return await exchange((this.agent = new OneSocket(socket)), request, signal);
    } catch (error) {
      throw dialer.refusal?.(error as Error) ?? error;
    }
  }

  disconnect(): void {
    this.agent?.socket.destroy();
    this.agent = undefined;
  }
}

async function exchange(agent: Agent, request: Request, signal: AbortSignal): Promise<Response> {
  const { method, path, host, body, limit } = request;
  const response = await new Promise<IncomingMessage>((resolve, reject) => {
    httpRequest({ agent, method, path, headers: { ...request.headers, host }, signal }, resolve)
      .on('error', reject)
      .on('close', () => reject(new Error('it hung up without an answer')))
      .end(body);
  });
  const { statusCode: status = 0, headers } = response;
  return { status, headers, body: await readBody(response, limit), trailers: {} };
}
