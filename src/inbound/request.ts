// A request that has reached a server, as routes and filters see it, whichever HTTP carried it.
import type { IncomingMessage } from 'node:http';
import type { Writable } from 'node:stream';
import { HOP_BY_HOP, NOT_A_TRAILER } from '../routing/hop-by-hop';
import { HeaderList } from '../routing/http-headers';
import { queryParameterOf } from '../routing/http-request';
import type { Peer } from '../routing/request';
import {
  type Body,
  fitsMetadata,
  grpcStatusOf,
  type Outcome,
  type Pace,
  type Refusal,
  type Stream,
  type StreamRequest,
  type StreamResponse,
} from '../routing/stream';
import type { Traffic } from '../routing/traffic';
import { messageOf } from '../util/errors';
import { UNAVAILABLE } from '../util/protocol';
import type { Connection } from './connection';
import { type RequestLimits, RequestTimeout } from './timeouts';

export type { RequestLimits };

const INTERNAL = 13;
const GRPC = 'application/grpc';
const ABSOLUTE_FORM = /^https?:\/\/([\w.:[\]-]*)(?=[/?]|$)/i;

/** It is the same for every fault of configuration, so that a caller learns nothing from it. */
export const NOT_SERVED: Refusal = {
  httpStatus: 503,
  grpcStatus: UNAVAILABLE,
  message: 'The server is not configured to serve this call',
};

/** grpc-js runs a handler for any method, so a rule that lets GET through would open them all. */
export const NOT_POST: Refusal = {
  httpStatus: 405,
  grpcStatus: INTERNAL,
  message: 'A gRPC call must use POST',
};

export const BAD_REQUEST: Refusal = {
  httpStatus: 400,
  grpcStatus: INTERNAL,
  message: 'The request is malformed',
};

/** It notes what is edited, so that Node's own copy can be made to agree, and trailers checked. */
export class TrackedHeaders extends HeaderList {
  isEdited = false;
  /** Every name that has been set or removed, even if there was no such header. Some may repeat. */
  readonly names: string[] = [];
  private patterns: ((name: string) => boolean)[] | undefined = undefined;

  override add(name: string, value: string): void {
    this.isEdited = true;
    this.names.push(name);
    this.flat.push(name, value);
  }

  override set(name: string, value: string): void {
    this.remove(name);
    this.isEdited = true;
    this.flat.push(name, value);
  }

  override remove(name: string): void {
    this.names.push(name);
    const { flat } = this;
    for (let at = indexOfName(flat, name, 0); at >= 0; at = indexOfName(flat, name, at)) {
      this.isEdited = true;
      for (let i = at + 2; i < flat.length; i++) flat[i - 2] = flat[i] as string;
      // To set the length would call into the runtime.
      flat.pop();
      flat.pop();
    }
  }

  override removeWhere(isUnwanted: (name: string) => boolean): void {
    (this.patterns ??= []).push(isUnwanted);
    const { flat } = this;
    let i = 0;
    while (i < flat.length && !isUnwanted(flat[i] as string)) i += 2;
    if (i === flat.length) return;
    this.isEdited = true;
    super.removeWhere(name => isUnwanted(name) && this.names.push(name) > 0);
  }

  /** Whether the mesh has decided what this header is, or that there is none. */
  isDecided(name: string): boolean {
    return this.names.includes(name) || (this.patterns?.some(matches => matches(name)) ?? false);
  }
}

type ResponseEdit = (response: StreamResponse) => void;

export abstract class InboundRequest implements StreamRequest {
  /** They are as they were sent, since Node drops the repeats of some and joins those of others. */
  readonly headers: TrackedHeaders;
  readonly peer: Peer;
  search: string;
  path: string;
  authority: string;
  isCall = false;
  /** A connection manager sets these, as `identify` does. */
  clientAddress: string | undefined = undefined;
  internal = false;
  scheme = 'http';
  /** The protocol that it asks to upgrade to. */
  upgrade: string | undefined = undefined;
  /** The timeouts that hold once the application has the request. */
  limits: RequestLimits | undefined = undefined;
  /** What filters have left for the application, and how fast its response may go. */
  filtered:
    (Pick<Stream, 'metadata' | 'traffic'> & { readonly pace: Pace | undefined }) | undefined =
    undefined;
  /** When it went to an `ApplicationCluster`. It is unset again if the answer is to be ours. */
  forwardedAt: number | undefined = undefined;
  /** In Envoy's spelling. */
  abstract readonly protocol: string;
  protected responseEdits: ResponseEdit[] | undefined = undefined;
  /** It is set once the request has ended or timed out, after which no verdict counts. */
  protected isOver = false;
  private timeout: RequestTimeout | undefined = undefined;

  /** `flat` alternates names, in lower case, and values. */
  constructor(
    readonly connection: Connection,
    readonly method: string,
    /** It may be a whole URL, or no path at all. */
    public target: string,
    flat: string[],
  ) {
    const headers = (this.headers = new TrackedHeaders(flat));
    this.peer = connection.peer;
    const absolute = target.startsWith('/') ? null : ABSOLUTE_FORM.exec(target);
    const rest = absolute ? target.slice(absolute[0].length).replace(/^(?!\/)/, '/') : target;
    const mark = rest.indexOf('?');
    this.path = mark < 0 ? rest : rest.slice(0, mark);
    this.search = mark < 0 ? '' : rest.slice(mark);
    this.authority = absolute?.[1] ?? headers.get(':authority') ?? first(flat, 'host') ?? '';
  }

  /** How much of its response the application has written. */
  abstract get progress(): 'none' | 'begun' | 'ended';
  /** Whether the last of it has come. */
  abstract get isReceived(): boolean;
  abstract readBody(limit: number): Promise<Body>;
  abstract onEnd(listener: (outcome: Outcome) => void): void;
  /** Has its bytes counted in `traffic` by the time that it ends. It is called before any filter runs. */
  measure?(traffic: Traffic): void;
  /** Gives the caller `refusal` if no response has begun, and else a reset. */
  abstract timedOut(refusal: Refusal): void;
  /** Reports bytes that go either way. Gives true if all of the request has come already. */
  protected abstract watchTraffic(onTraffic: (isRequestEnd?: boolean) => void): boolean;
  /** Arranges for `applyResponseEdits` to see the head of the response before it is sent. */
  protected abstract interceptResponse(): void;
  protected abstract refuse(refusal: Refusal): void;
  /** It is called if a filter holds the request back. */
  protected hold?(): void;

  /** grpc-js takes any type that begins so, where Envoy does not count gRPC-Web. */
  get isGrpc(): boolean {
    const type = this.headers.get('content-type');
    if (!type?.startsWith(GRPC)) return false;
    return this.isCall || type === GRPC || type[GRPC.length] === '+';
  }

  get isRoutedLoosely(): boolean {
    return !this.isCall && !this.connection.isGrpc;
  }

  /** Applies gRPC's own rules, under which a call has no query and some headers are hidden (gRFC A41). */
  treatAsCall(): void {
    this.isCall = true;
    if (this.headers.get('host') === undefined) return;
    // Policy and handler must see one and the same authority. Node itself resets a stream that
    // repeats either header, or has `connection`.
    this.headers.remove('host');
    this.headers.set(':authority', this.authority);
  }

  header(name: string): string | undefined {
    if (name === ':method') return this.method;
    if (name === ':authority' || name === 'host') return this.authority;
    if (name === ':path') return this.path + this.search;
    if (this.isCall) {
      return name === 'te' || name.endsWith('-bin') ? undefined : this.headers.get(name);
    }
    if (name === ':scheme') return this.scheme;
    return name === 'upgrade' ? this.upgrade : this.headers.get(name);
  }

  firstHeader(name: string): string | undefined {
    const isOwn = name.startsWith(':') || name === 'host' || name === 'upgrade';
    return isOwn ? this.header(name) : first(this.headers.flat, name);
  }

  queryParameter(name: string): string | undefined {
    return this.isCall ? undefined : queryParameterOf(this.search, name);
  }

  /** Changes it for routes, filters and the application alike. */
  setAuthority(authority: string): void {
    const { headers } = this;
    const isSame = authority === this.authority && headers.get(':authority') === undefined;
    if (isSame && headers.get('host') === authority) return;
    this.authority = authority;
    const names = [':authority', 'host'].filter(name => this.headers.get(name) !== undefined);
    for (const name of names.length > 0 ? names : ['host']) {
      if ((this.headers.get(name) ?? '') !== authority) this.headers.set(name, authority);
    }
  }

  /** Changes the path and the query. */
  setTarget(target: string): void {
    const mark = target.indexOf('?');
    this.target = target;
    this.path = mark < 0 ? target : target.slice(0, mark);
    this.search = target.slice(this.path.length);
    if (this.headers.get(':path') !== undefined) this.headers.set(':path', target);
  }

  /** The last edit to be added runs first. A response that has none is not intercepted. */
  editResponse(edit: ResponseEdit): void {
    if (this.responseEdits) return void this.responseEdits.unshift(edit);
    this.responseEdits = [edit];
    this.interceptResponse();
  }

  /** Asks the connection's guard, and then refuses the request or calls `serve`, which still may. */
  judge(serve: (request: this) => Refusal | undefined): void {
    let verdict;
    try {
      verdict = this.connection.guard ? this.connection.guard.judge(this) : NOT_SERVED;
    } catch (error) {
      verdict = this.failed(error);
    }
    if (!(verdict instanceof Promise)) return this.conclude(verdict, serve);
    this.hold?.();
    // A filter may wait for a body that never comes.
    this.applyLimits(false);
    void verdict
      .catch((error: unknown) => this.failed(error))
      // What a handler throws is then an uncaught exception, as it is without us.
      .then(refusal => process.nextTick(() => this.conclude(refusal, serve)));
  }

  /** It is called once nothing more can be sent or received for the request. */
  ended(): void {
    this.isOver = true;
    if (this.timeout) this.connection.sweeper.forget(this.timeout);
  }

  /** No rule sees a trailer, and some applications take one for a header. `raw` is edited in place. */
  dropForgedTrailers(views: Record<string, unknown>[], raw: string[]): void {
    const isOwned = (name: string): boolean =>
      NOT_A_TRAILER.test(name) ||
      name === 'x-request-id' ||
      HOP_BY_HOP.has(name) ||
      name === this.connection.guard?.identityHeader ||
      this.headers.isDecided(name);
    new HeaderList(raw).removeWhere(sent => {
      const name = sent.toLowerCase();
      // To CGI, `_` is the same as `-`.
      if (!isOwned(name) && !isOwned(name.replaceAll('_', '-'))) return false;
      for (const view of views) delete view[name];
      return true;
    });
  }

  /** Gives false if an edit threw, in which case the response must not reach the caller. */
  protected applyResponseEdits(response: StreamResponse): boolean {
    if (this.timeout) this.timeout.activeAt = this.connection.env.clock.now();
    try {
      for (const edit of this.responseEdits ?? []) edit(response);
      return true;
    } catch (error) {
      this.connection.env.log.warn(`A call was cut short: ${messageOf(error)}`);
      return false;
    }
  }

  private conclude(
    verdict: Refusal | undefined,
    serve: (request: this) => Refusal | undefined,
  ): void {
    if (!verdict && !this.isOver) this.applyLimits(true);
    if (this.isOver) return;
    const refusal = verdict ?? serve(this);
    if (!refusal) return;
    this.forwardedAt = undefined;
    this.filtered?.traffic?.flag(refusal.responseFlag);
    this.refuse(refusal);
  }

  private applyLimits(isServed: boolean): void {
    const { limits } = this;
    if (!limits || !(limits.idleMs || limits.responseMs || limits.requestMs || limits.totalMs)) {
      return;
    }
    const { sweeper, env } = this.connection;
    const now = env.clock.now();
    if (!this.timeout) {
      const timeout = (this.timeout = new RequestTimeout(this, now));
      const isWhole = this.watchTraffic(isRequestEnd => {
        timeout.activeAt = env.clock.now();
        if (!isRequestEnd || this.isOver || timeout.receivedAt < Infinity) return;
        timeout.receivedAt = timeout.activeAt;
        sweeper.watch(timeout, timeout.activeAt);
      });
      if (isWhole) timeout.receivedAt = now;
    }
    if (isServed) this.timeout.servedAt = now;
    sweeper.watch(this.timeout, now);
  }

  private failed(error: unknown): Refusal {
    this.connection.env.log.warn(
      `A call was refused, because a filter failed: ${messageOf(error)}`,
    );
    return NOT_SERVED;
  }
}

export function indexOfName(flat: readonly string[], name: string, from: number): number {
  for (let i = from; i < flat.length; i += 2) if (flat[i] === name) return i;
  return -1;
}

function first(flat: readonly string[], name: string): string | undefined {
  const at = indexOfName(flat, name, 0);
  return at < 0 ? undefined : flat[at + 1];
}

export interface LocalReply {
  readonly status: number;
  readonly headers: HeaderList;
  readonly body: string | Buffer;
}

/** A refusal as Envoy would send it, which is in gRPC's own form for a gRPC caller. */
export function localReply(refusal: Refusal, request?: InboundRequest): LocalReply {
  const { httpStatus: status = 200, message } = refusal;
  const body = refusal.body?.length ? refusal.body : '';
  if (request?.isCall || request?.isGrpc) {
    const headers = new HeaderList(refusal.headers?.filter(pair => fitsMetadata(...pair)).flat());
    const text = Buffer.from((!request.isCall && body) || message).toString();
    headers.set('content-type', GRPC);
    headers.set('grpc-status', String(grpcStatusOf(refusal)));
    if (text) headers.set('grpc-message', text.replace(/[^ -$&-~]+/g, encodeURIComponent));
    if (request.protocol !== 'HTTP/2') headers.set('content-length', '0');
    return { status: refusal === NOT_POST ? status : 200, headers, body: '' };
  }
  const headers = new HeaderList(refusal.headers?.flat());
  if (status === 204 || status === 304) return { status, headers, body: '' };
  headers.set('content-length', String(Buffer.byteLength(body)));
  if (body && !headers.get('content-type')) headers.add('content-type', 'text/plain');
  return { status, headers, body: request?.method === 'HEAD' ? '' : body };
}

/** Holds each write for `pace`, below the stream's buffer, until the returned function is called. */
export function paceWrites(stream: Writable, pace: Pace): () => void {
  const write = stream._write.bind(stream);
  const writev = stream._writev?.bind(stream);
  const paced = (
    chunk: string,
    encoding: BufferEncoding,
    done: (error?: Error | null) => void,
  ): void => {
    pace(Buffer.byteLength(chunk, encoding))
      .then(() => (stream.destroyed ? done() : write(chunk, encoding, done)))
      .catch(done);
  };
  Object.assign(stream, { _write: paced, _writev: undefined });
  return () => void Object.assign(stream, { _write: write, _writev: writev });
}

export function hasBody({ headers }: IncomingMessage): boolean {
  return headers['transfer-encoding'] !== undefined || Number(headers['content-length']) > 0;
}
