// The demo's backends and callers: ordinary grpc-js, which knows nothing of xDS but the target.
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import * as grpc from '@grpc/grpc-js';

const METHOD = '/demo.Shop/WhoAnswers';
const CALLERS = 4;
const PAUSE_MS = 8;
const DEADLINE_MS = 3000;

const encode = (text: string): Buffer => Buffer.from(text);
const decode = (bytes: Buffer): string => bytes.toString();

export interface Backend {
  readonly address: string;
  close(): void;
}

/** A server on loopback that answers every call with its name. */
export async function startBackend(name: string): Promise<Backend> {
  const server = new grpc.Server();
  const answer: grpc.handleUnaryCall<string, string> = (_call, reply) => reply(null, name);
  server.register(METHOD, answer, encode, decode, 'unary');
  const bind = promisify(server.bindAsync.bind(server));
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  return { address: `127.0.0.1:${port}`, close: () => server.forceShutdown() };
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

/** Calls a target without a break until it is stopped. */
export class Traffic {
  readonly total = new Tally();
  private recent = new Tally();
  private readonly client: grpc.Client;
  private readonly callers: Promise<void>[];
  private running = true;

  constructor(target: string) {
    // A retry could hide a failure.
    const options = { 'grpc.enable_retries': 0 };
    this.client = new grpc.Client(target, grpc.credentials.createInsecure(), options);
    this.callers = Array.from({ length: CALLERS }, () => this.keepCalling());
  }

  /** Counts the calls that start from now until the next count begins. */
  count(): Tally {
    return (this.recent = new Tally());
  }

  /** Resolves once the calls in flight have ended and been counted. */
  async stop(): Promise<void> {
    this.running = false;
    await Promise.all(this.callers);
    this.client.close();
  }

  private async keepCalling(): Promise<void> {
    while (this.running) {
      const tally = this.recent;
      const outcome = await this.call();
      tally.add(outcome);
      this.total.add(outcome);
      await sleep(PAUSE_MS);
    }
  }

  private call(): Promise<string | Error> {
    const options = { deadline: Date.now() + DEADLINE_MS };
    return new Promise(resolve => {
      this.client.makeUnaryRequest(METHOD, encode, decode, 'hello', options, (error, name) =>
        resolve(error ?? name ?? ''),
      );
    });
  }
}
