import type { AsyncResource } from 'node:async_hooks';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { Dispatcher } from 'undici';
import type { HttpProtocol } from '../../resources/model/clusters';
import type { Environment } from '../../util/environment';
import type { Session } from './http2/session';
import type { PoolSettings } from './leaf';

export interface Outgoing {
  readonly method: string;
  readonly path: string;
  /** Names and values in turn, `host` among them. */
  readonly headers: string[];
  /** Set if `host` is the endpoint's own, which has no say in the TLS server name. */
  readonly headersAsRouted?: string[] | undefined;
  readonly body?: Dispatcher.DispatchOptions['body'] | undefined;
  /** Gives names and values in turn, once the body has ended. Unset if there can be none. */
  readonly trailers?: (() => readonly string[]) | undefined;
  readonly upgrade?: string | undefined;
  readonly scope?: AsyncResource | undefined;
}

export interface Controller {
  pause(): void;
  resume(): void;
  abort(reason: Error): void;
}

/**
 * Headers and trailers are names, in lower case, and values in turn, with a character for each byte.
 * The handler may edit them.
 */
export interface ResponseHandler {
  /** The request has to wait for a connection. After `withdraw`, it is not sent. */
  onRequestQueued?(withdraw: () => void): void;
  /** The request has its connection. It may fail without ever having one. */
  onRequestStart(controller: Controller): void;
  /** Also called for each 1xx response. */
  onResponseStart(status: number, headers: string[], text: string): void;
  onRequestUpgrade(status: number, headers: string[], socket: Duplex): void;
  onResponseData(chunk: Buffer): void;
  onResponseEnd(trailers: string[] | undefined): void;
  onResponseError(error: Error): void;
}

/** A socket to speak HTTP/1.1 on, or a session whose server has sent its settings. */
export type Link = Socket | Session;

/** Rejects with a connect failure. */
export interface Connect {
  (version: 'http1'): Promise<Socket>;
  (version: HttpProtocol['version']): Promise<Link>;
}

/** Where a sender's requests go, and how. */
export interface Destination {
  readonly address: string;
  readonly scheme: string;
  readonly settings: PoolSettings;
  readonly connect: Connect;
  readonly env: Environment;
}

/** The connections to one endpoint, in one protocol. */
export interface Sender {
  /** Whether requests are known to share connections. */
  readonly multiplexes: boolean;
  dispatch(request: Outgoing, handler: ResponseHandler): void;
  /** Resolves when the requests in flight have ended. Never rejects. */
  close(): Promise<void>;
  destroy(error: Error): void;
}

/** The senders that are out of use, and still finishing their requests. */
export class Senders {
  private readonly draining = new Map<Sender, { done: Promise<void>; abort: AbortController }>();

  /** `abort` stops the connections that it is still making. */
  drain(sender: Sender, abort: AbortController): Promise<void> {
    const done = sender.close().then(() => {
      abort.abort();
      this.draining.delete(sender);
    });
    this.draining.set(sender, { done, abort });
    return done;
  }

  async drained(): Promise<void> {
    await Promise.all([...this.draining.values()].map(({ done }) => done));
  }

  destroy(error: Error): void {
    for (const [sender, { abort }] of this.draining) {
      sender.destroy(error);
      abort.abort(error);
    }
  }
}
