// A request that has reached a server, as routes and filters see it, whichever HTTP carried it.
import type { IncomingMessage } from 'node:http';
import { HeaderList } from '../routing/http-headers';
import type { Peer } from '../routing/request';
import type {
  Body,
  Outcome,
  Pace,
  Refusal,
  Stream,
  StreamRequest,
  StreamResponse,
} from '../routing/stream';
import { messageOf } from '../util/errors';
import { UNAVAILABLE } from '../util/protocol';
import type { Connection } from './connection';

const INTERNAL = 13;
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

/** It notes which headers are edited, so that Node's own copy of them can be made to agree. */
export class TrackedHeaders extends HeaderList {
  edited: Set<string> | undefined = undefined;

  override add(name: string, value: string): void {
    (this.edited ??= new Set()).add(name);
    super.add(name, value);
  }

  override removeWhere(isUnwanted: (name: string) => boolean): void {
    super.removeWhere(name => {
      if (!isUnwanted(name)) return false;
      (this.edited ??= new Set()).add(name);
      return true;
    });
  }
}

/** Each is in milliseconds, and zero or unset is no limit. */
export interface RequestLimits {
  /** With no byte in either direction. */
  readonly idleMs?: number | undefined;
  /** For the caller to send the whole request, unless the response has begun. */
  readonly requestMs?: number | undefined;
  /** From the request's last byte to the response's, as a route's `timeout` is. */
  readonly responseMs?: number | undefined;
  /** From first to last. */
  readonly totalMs?: number | undefined;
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
  filtered: (Pick<Stream, 'metadata'> & { readonly pace: Pace | undefined }) | undefined =
    undefined;
  private responseEdits: ResponseEdit[] | undefined = undefined;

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
    this.search = rest.slice(this.path.length);
    this.authority = absolute?.[1] ?? headers.get(':authority') ?? headers.all('host')[0] ?? '';
  }

  abstract readBody(limit: number): Promise<Body>;
  abstract onEnd(listener: (outcome: Outcome) => void): void;
  /** Arranges for `applyResponseEdits` to see the head of the response before it is sent. */
  protected abstract interceptResponse(): void;
  protected abstract refuse(refusal: Refusal): void;
  /** It is called if a filter holds the request back. */
  protected hold?(): void;

  get isGrpc(): boolean {
    return this.headers.get('content-type')?.startsWith('application/grpc') === true;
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
    const isHidden = this.isCall && (name === 'te' || name.endsWith('-bin'));
    return isHidden ? undefined : this.headers.get(name);
  }

  firstHeader(name: string): string | undefined {
    return name.startsWith(':') || name === 'host' ? this.header(name) : this.headers.all(name)[0];
  }

  queryParameter(name: string): string | undefined {
    return this.isCall ? undefined : (new URLSearchParams(this.search).get(name) ?? undefined);
  }

  /** Changes it for routes, filters and the application alike. */
  setAuthority(authority: string): void {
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
    if (!this.responseEdits) this.interceptResponse();
    (this.responseEdits ??= []).unshift(edit);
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
    void verdict
      .catch((error: unknown) => this.failed(error))
      // What a handler throws is then an uncaught exception, as it is without us.
      .then(refusal => process.nextTick(() => this.conclude(refusal, serve)));
  }

  /** Makes the edits of the headers to the object that Node parsed them into. */
  writeHeadersTo(fields: Record<string, unknown>): void {
    if (!this.headers.edited) return;
    for (const name of this.headers.edited) {
      const values = this.headers.all(name);
      if (values.length === 0) delete fields[name];
      else fields[name] = values.join(this.isCall ? ',' : name === 'cookie' ? '; ' : ', ');
    }
  }

  /** Gives false if an edit threw, in which case the response must not reach the caller. */
  protected applyResponseEdits(response: StreamResponse): boolean {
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
    const refusal = verdict ?? serve(this);
    if (refusal) this.refuse(refusal);
  }

  private failed(error: unknown): Refusal {
    this.connection.env.log.warn(
      `A call was refused, because a filter failed: ${messageOf(error)}`,
    );
    return NOT_SERVED;
  }
}

export function hasBody({ headers }: IncomingMessage): boolean {
  return headers['transfer-encoding'] !== undefined || Number(headers['content-length']) > 0;
}
