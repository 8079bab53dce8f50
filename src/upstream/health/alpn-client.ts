import type { Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import type { HttpProbe } from '../../resources/model/health-checks';
import { Http1Client } from './http1-client';
import { Http2Client } from './http2-client';
import type { ProbeTarget } from './probe';
import type { Client, Request, Response } from './request';

const VERSIONS = new Map<unknown, HttpProbe['version']>([
  ['h2', 'http2'],
  ['http/1.1', 'http1'],
]);

/** Speaks the version of HTTP that each connection's handshake agrees on, or else `fallback`. */
export class AlpnClient implements Client {
  private readonly clients: Record<HttpProbe['version'], Client>;
  private current: Client | undefined;
  /** A new connection, on its way to the client that is to use it. */
  private offered: Socket | undefined;

  constructor(
    private readonly target: ProbeTarget,
    private readonly fallback: HttpProbe['version'],
  ) {
    const { scheme } = target.dialer;
    const dialer = {
      scheme,
      dial: () => this.take(),
      refusal: (error: Error) => target.dialer.refusal?.(error),
      close: () => undefined,
    };
    this.clients = {
      http1: new Http1Client({ ...target, dialer }),
      http2: new Http2Client({ ...target, dialer }),
    };
  }

  async send(request: Request, signal: AbortSignal): Promise<Response> {
    try {
      if (this.current) return await this.current.send(request, signal);
    } catch (error) {
      if (!(error instanceof ConnectionLost)) throw error;
    }
    this.disconnect();
    const { dialer, alpn } = this.target;
    this.offered = await dialer.dial({ versions: ['h2', 'http/1.1'], alpn, signal });
    const version = VERSIONS.get((this.offered as TLSSocket).alpnProtocol) ?? this.fallback;
    return (this.current = this.clients[version]).send(request, signal);
  }

  disconnect(): void {
    this.current?.disconnect();
    this.current = undefined;
  }

  private take(): Promise<Socket> {
    const socket = this.offered;
    this.offered = undefined;
    return socket ? Promise.resolve(socket) : Promise.reject(new ConnectionLost());
  }
}

/** The next connection may be in the other version, so the client that lost one cannot redial. */
class ConnectionLost extends Error {}
