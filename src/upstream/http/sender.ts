// What HTTP/1.1 and HTTP/2 have in common: a request, its handler, and the ways in which it fails.
import type { AsyncResource } from 'node:async_hooks';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { clusterLabel } from '../../resources/labels';
import type { Cluster, HttpProtocol } from '../../resources/model/clusters';
import type { ConnectionSettings } from '../../resources/model/connections';
import type { AlpnOverrides } from '../../resources/model/tls';
import type { RequestBody } from '../../routing/http-request';
import type { Flow } from '../../routing/http-response';
import { isShortage } from '../../util/descriptors';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { Session } from './http2/session';

export interface Outgoing {
  readonly method: string;
  readonly path: string;
  /** Names and values alternate, and `host` is among them. */
  readonly headers: string[];
  /** Set if `host` is the endpoint's own, which has no say in the TLS server name. */
  readonly headersAsRouted: string[] | undefined;
  body: RequestBody;
  /** Gives names and values in turn, once the body has ended. Unset if there can be none. */
  readonly trailers: (() => readonly string[]) | undefined;
  readonly upgrade: string | undefined;
  readonly upgradeOption?: string | undefined;
  readonly spellings?: readonly string[] | undefined;
  /** It is set if the request is not to use the version of HTTP that its cluster names. */
  readonly version?: 'http1' | 'http2' | undefined;
  /** It is unset for that of the connection. */
  readonly scheme?: string | undefined;
  readonly alpn?: AlpnOverrides | undefined;
  readonly scope: AsyncResource | undefined;
}

export interface RequestController extends Flow {
  /** The connection may yet read this many of the last bytes that it took from the body, and no others. */
  readonly unflushedBytes: number;
}

/**
 * Headers and trailers are names, in lower case, and values in turn, with a character for each byte.
 * The handler may edit them.
 */
export interface ResponseHandler {
  /** The request has to wait for a connection. After `withdraw`, it is not sent. */
  onRequestQueued(withdraw: () => void): void;
  /** The request has its connection. It may fail without ever having one. */
  onRequestStart(controller: RequestController): void;
  /** It is also called for each 1xx response. */
  onResponseStart(status: number, headers: string[], text: string, spellings?: string[]): void;
  onRequestUpgrade(status: number, headers: string[], socket: Duplex): void;
  onResponseData(chunk: Buffer): void;
  onResponseEnd(trailers: string[] | undefined): void;
  onResponseError(error: Error): void;
}

export interface PoolSettings extends HttpProtocol, ConnectionSettings {
  /** This limit is on all of the cluster's endpoints together. */
  readonly maxConnections: number | undefined;
  /** It is Infinity if there is no limit. */
  readonly maxConnectionsPerHost: number;
  readonly maxResponseHeadersBytes: number;
}

/** Where a sender's requests go, and how. */
export interface Destination {
  readonly address: string;
  readonly scheme: string;
  readonly settings: PoolSettings;
  readonly env: Environment;
  /** Gives a socket to speak HTTP/1.1 on, or a session whose server has sent its settings. */
  readonly connect: {
    (version: 'http1'): Promise<Socket>;
    (version: HttpProtocol['version']): Promise<Socket | Session>;
  };
}

/** The connections to one endpoint, in one protocol. */
export interface Sender {
  /** Whether requests are known to share connections. */
  readonly multiplexes: boolean;
  dispatch(request: Outgoing, handler: ResponseHandler): void;
  /** Resolves when the requests in flight have ended, and never rejects. It is called once. */
  close(): Promise<void>;
  destroy(error: Error): void;
}

/** The senders that are out of use, and still finishing their requests. */
export class DrainingSenders {
  private readonly senders = new Map<Sender, { done: Promise<void>; abort: AbortController }>();

  /** `abort` stops the connections that it is still making. */
  add(sender: Sender, abort: AbortController): Promise<void> {
    const done = sender.close().then(() => {
      abort.abort();
      this.senders.delete(sender);
    });
    this.senders.set(sender, { done, abort });
    return done;
  }

  async drained(): Promise<void> {
    await Promise.all([...this.senders.values()].map(({ done }) => done));
  }

  destroy(error: Error): void {
    for (const [sender, { abort }] of this.senders) {
      sender.destroy(error);
      abort.abort(error);
    }
  }
}

/** Gives undefined unless `chunk` is a string or a view of bytes. A view is not copied. */
export function bytesOf(chunk: unknown): Uint8Array | undefined {
  if (typeof chunk === 'string') return Buffer.from(chunk);
  if (!ArrayBuffer.isView(chunk)) return undefined;
  return Buffer.from(chunk.buffer, chunk.byteOffset, chunk.byteLength);
}

/**
 * The errors which mean that nothing of a request reached the server, each with the XdsError that
 * says why. If the server refused our certificate, the request may have been written all the same.
 */
export const connectFailures = new WeakMap<Error, XdsError>();

/** The first words of why an endpoint was given up after its cluster's `connect_timeout`. */
export const NO_ANSWER = 'no answer in';

/** Handshakes that failed for a name or a version that the caller chose, and may work for another. */
export const callersFailures = new WeakSet<Error>();

/** `cause` is an XdsError if the fault is one of identity. */
export function cannotConnect(cluster: Cluster, address: string, cause: unknown): XdsError {
  const isIdentity = cause instanceof XdsError;
  const verb = isIdentity ? 'connect securely' : 'connect';
  const problem = `${clusterLabel(cluster)} cannot ${verb} to ${address}: ${messageOf(cause)}`;
  const error = new XdsError(isIdentity ? cause.code : 'ENDPOINTS_UNREACHABLE', problem, { cause });
  connectFailures.set(error, error);
  // A socket's own error is what reaches the request that was written to it.
  if (isIdentity && cause.cause instanceof Error) connectFailures.set(cause.cause, error);
  return error;
}

/** Whether a failure says nothing of its endpoint, as when this process is out of descriptors. */
export function isOurFault(error: unknown): boolean {
  if (!(error instanceof Error)) return false;
  return callersFailures.has(error) || isOurFault(error.cause) || isShortage(error);
}

/** Whether the server broke the connection, or sent it rubbish. */
export function isFromSocket(error: unknown): boolean {
  if (!(error instanceof Error)) return false;
  return 'syscall' in error || error.name === 'SocketError' || error.name === 'HTTPParserError';
}

/** The server has not processed a request, as when it crossed a GOAWAY (RFC 9113, 8.7). */
export class UnprocessedRequest extends Error {
  constructor(cause: Error) {
    super(cause.message, { cause });
  }
}

/** A response breaks the rules of HTTP, or a limit on its headers. */
export class MalformedResponse extends Error {}

/** `flat` alternates the names and values of a response's headers or trailers. */
export function checkHeaderCount(
  flat: readonly unknown[] | null,
  { maxHeadersCount: limit = Infinity }: PoolSettings,
): Error | undefined {
  if (!flat || flat.length <= 2 * limit) return undefined;
  return new MalformedResponse(`the response has more than the max_headers_count of ${limit}`);
}

export function asError(error: unknown): Error {
  return error instanceof Error ? error : new Error(messageOf(error));
}
