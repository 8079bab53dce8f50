// The demo's backends and callers. They are ordinary grpc-js, Node servers and `fetch`, which know
// nothing of xDS but the target.
import * as grpc from '@grpc/grpc-js';
import { once } from 'node:events';
import { createServer, type RequestListener } from 'node:http';
import { createServer as createHttpsServer } from 'node:https';
import type { AddressInfo, Server } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { createServer as createTlsServer } from 'node:tls';
import { promisify } from 'node:util';
import { type Dispatcher, fetch } from 'undici';
import type { Identity } from './authority';

const METHOD = '/demo.Shop/WhoAnswers';
const CALLERS = 4;
const PAUSE_MS = 8;
const DEADLINE_MS = 5000;

export interface Backend {
  readonly address: string;
  close(): void;
}

export interface Caller {
  /** Resolves with the name of the backend that answered, or with what went wrong. */
  call(): Promise<string | Error>;
  close?(): void;
}

/** The outcomes of some calls. */
export class Tally {
  readonly answers = new Map<string, number>();
  calls = 0;
  failed = 0;
  firstFailure: { readonly message: string; readonly at: number } | undefined;

  add(outcome: string | Error): void {
    this.calls++;
    if (typeof outcome === 'string') {
      this.answers.set(outcome, (this.answers.get(outcome) ?? 0) + 1);
    } else {
      this.failed++;
      this.firstFailure ??= { message: outcome.message, at: performance.now() };
    }
  }
}

/** Calls a target without a break until it is closed. */
export class Traffic {
  readonly total = new Tally();
  private recent = new Tally();
  private readonly callers: Promise<void>[];
  private running = true;

  constructor(
    private readonly caller: Caller,
    concurrency = CALLERS,
  ) {
    this.callers = Array.from({ length: concurrency }, () => this.keepCalling());
  }

  /** Counts the calls that start from now until the next count begins. */
  count(): Tally {
    return (this.recent = new Tally());
  }

  /** Resolves once the calls in flight have ended and been counted. */
  async close(): Promise<void> {
    const wasRunning = this.running;
    this.running = false;
    await Promise.all(this.callers);
    if (wasRunning) this.caller.close?.();
  }

  private async keepCalling(): Promise<void> {
    while (this.running) {
      const tally = this.recent;
      const outcome = await this.caller.call();
      tally.add(outcome);
      this.total.add(outcome);
      await sleep(PAUSE_MS);
    }
  }
}

const encode = (text: string): Buffer => Buffer.from(text);
const decode = (bytes: Buffer): string => bytes.toString();

/** A server on loopback that answers every call with its name. An identity makes it need mutual TLS. */
export async function startGrpcBackend(name: string, identity?: Identity): Promise<Backend> {
  const server = new grpc.Server();
  const answer: grpc.handleUnaryCall<string, string> = (_call, reply) => reply(null, name);
  server.register(METHOD, answer, encode, decode, 'unary');
  const bind = promisify(server.bindAsync.bind(server));
  const credentials = identity
    ? grpc.ServerCredentials.createSsl(
        encode(identity.ca),
        [{ cert_chain: encode(identity.cert), private_key: encode(identity.key) }],
        true,
      )
    : grpc.ServerCredentials.createInsecure();
  const port = await bind('127.0.0.1:0', credentials);
  return { address: `127.0.0.1:${port}`, close: () => server.forceShutdown() };
}

export function grpcCaller(
  target: string,
  tls?: { identity: Identity; serverName: string },
): Caller {
  const { ca = '', key = '', cert = '' } = tls?.identity ?? {};
  const credentials = tls
    ? grpc.credentials.createSsl(encode(ca), encode(key), encode(cert))
    : grpc.credentials.createInsecure();
  const client = new grpc.Client(target, credentials, {
    // A retry could hide a failure.
    'grpc.enable_retries': 0,
    'grpc.enable_http_proxy': 0,
    ...(tls && { 'grpc.ssl_target_name_override': tls.serverName }),
  });
  return {
    call: () =>
      new Promise(resolve => {
        const options = { deadline: Date.now() + DEADLINE_MS };
        client.makeUnaryRequest(METHOD, encode, decode, 'hello', options, (error, name) =>
          resolve(error ?? name ?? ''),
        );
      }),
    close: () => client.close(),
  };
}

/** Resolves with its address on loopback. The port 0 stands for any that is free. */
async function bindToLoopback(server: Server, port = 0): Promise<string> {
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

/** Serves HTTP on loopback. An identity makes it need mutual TLS. */
export async function listen(
  listener: RequestListener,
  port = 0,
  identity?: Identity,
): Promise<Backend> {
  const server = identity
    ? createHttpsServer({ ...identity, requestCert: true }, listener)
    : createServer(listener);
  const address = await bindToLoopback(server, port);
  return { address, close: () => server.close().closeAllConnections() };
}

/** A server that answers every request with its name, and with 503 while it is failing. */
export function startHttpBackend(
  name: string,
  { isFailing, identity }: { isFailing?: () => boolean; identity?: Identity } = {},
): Promise<Backend> {
  return listen(
    (_, response) => response.writeHead(isFailing?.() ? 503 : 200).end(name),
    0,
    identity,
  );
}

/** A server that needs mutual TLS, writes its name and hangs up. */
export async function startTcpBackend(name: string, identity: Identity): Promise<Backend> {
  const server = createTlsServer({ ...identity, requestCert: true }, socket => {
    socket
      .on('error', () => socket.destroy())
      .resume()
      .end(name);
  });
  return { address: await bindToLoopback(server), close: () => server.close() };
}

export function httpCaller(url: string, dispatcher: Dispatcher): Caller {
  return {
    async call() {
      try {
        const response = await fetch(url, { dispatcher, signal: AbortSignal.timeout(DEADLINE_MS) });
        const name = await response.text();
        return response.ok ? name : new Error(`status ${response.status}: ${name}`);
      } catch (error) {
        const { cause } = error as Error;
        return cause instanceof Error ? cause : (error as Error);
      }
    },
  };
}
