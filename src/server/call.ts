import type { IncomingHttpHeaders, OutgoingHttpHeaders, ServerHttp2Stream } from 'node:http2';
import type { Socket } from 'node:net';
import { peek } from '../routing/body';
import type { EditableHeaders } from '../routing/header-edits';
import { HeaderList } from '../routing/http-headers';
import { Http2Headers } from '../routing/http2-headers';
import type { Peer } from '../routing/request';
import type { Body, Outcome, StreamRequest, StreamResponse } from '../routing/stream';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { UNAVAILABLE } from '../util/status';

type ResponseEdit = (response: StreamResponse) => void;

const joined = (old: string | undefined, value: string): string =>
  old === undefined ? value : `${old},${value}`;

/** The connection that a call came by. */
export interface Caller {
  readonly peer: Peer;
  readonly socket: Socket;
}

/**
 * A request's headers, kept alike in two forms: as they were sent, for routes and filters, and as
 * Node gives them to grpc-js, which drops the repeats of some and puts a space between those of others.
 */
class ReceivedHeaders implements EditableHeaders {
  constructor(
    private readonly fields: IncomingHttpHeaders,
    public flat: readonly string[],
  ) {}

  get(name: string): string | undefined {
    if (this.fields[name] === undefined) return undefined;
    const { flat } = this;
    let text: string | undefined;
    for (let i = 0; i < flat.length; i += 2) {
      if (flat[i] === name) text = joined(text, flat[i + 1] as string);
    }
    return text;
  }

  all(name: string): string[] {
    return this.flat.filter((_, i, flat) => i % 2 === 1 && flat[i - 1] === name);
  }

  pairs(): [string, string][] {
    return new HeaderList([...this.flat]).pairs();
  }

  add(name: string, value: string): void {
    this.set(name, joined(this.get(name), value));
  }

  set(name: string, value: string): void {
    this.remove(name);
    this.fields[name] = value;
    this.flat = [...this.flat, name, value];
  }

  remove(name: string): void {
    if (this.fields[name] !== undefined) this.removeWhere(other => other === name);
  }

  removeWhere(unwanted: (name: string) => boolean): void {
    for (const name of Object.keys(this.fields)) if (unwanted(name)) delete this.fields[name];
    this.flat = this.flat.filter((_, i, flat) => !unwanted(flat[i - (i % 2)] as string));
  }
}

/** A call that has reached a server, as routes and filters see it (gRFC A41). */
export class InboundCall implements StreamRequest {
  readonly isCall = true;
  readonly headers: ReceivedHeaders;
  readonly peer: Peer;
  readonly search: string;
  path: string;
  authority: string;
  private responseEdits: ResponseEdit[] | undefined;

  constructor(
    readonly stream: ServerHttp2Stream,
    private readonly fields: IncomingHttpHeaders,
    flat: readonly string[],
    readonly caller: Caller,
    readonly env: Environment,
  ) {
    this.headers = new ReceivedHeaders(fields, flat);
    this.peer = caller.peer;
    const target = fields[':path'] ?? '';
    const query = target.indexOf('?');
    this.path = query < 0 ? target : target.slice(0, query);
    this.search = target.slice(this.path.length);
    // Policy and handler must see one and the same authority. Node itself resets a stream that
    // repeats either header, or has `connection`.
    if (fields.host !== undefined) {
      fields[':authority'] ??= fields.host;
      delete fields.host;
    }
    this.authority = fields[':authority'] ?? '';
  }

  get isGrpc(): boolean {
    return this.fields['content-type']?.startsWith('application/grpc') === true;
  }

  header(name: string): string | undefined {
    if (name === 'host' || name === ':authority') return this.authority;
    return name === 'te' || name.endsWith('-bin') ? undefined : this.headers.get(name);
  }

  firstHeader(name: string): string | undefined {
    const isAuthority = name === 'host' || name === ':authority';
    return isAuthority ? this.authority : this.headers.all(name)[0];
  }

  /** Changes it for routes, filters and the handler alike. */
  setAuthority(authority: string): void {
    if (authority !== this.authority) this.headers.set(':authority', (this.authority = authority));
  }

  setTarget(target: string): void {
    this.path = target.slice(0, target.length - this.search.length);
    this.headers.set(':path', target);
  }

  readBody(limit: number): Promise<Body> {
    return peek(this.stream, limit);
  }

  /** The last to be added runs first. grpc-js has no hook but an interceptor, which every call would pay for. */
  editResponse(edit: ResponseEdit): void {
    if (this.responseEdits) return void this.responseEdits.push(edit);
    const edits = (this.responseEdits = [edit]);
    const respond = this.stream.respond.bind(this.stream);
    this.stream.respond = (given, options) => {
      const headers = new Http2Headers(
        Object.assign(Object.create(null), given) as OutgoingHttpHeaders,
      );
      const response = { status: Number(given?.[':status'] ?? 200), headers };
      try {
        for (const each of edits.toReversed()) each(response);
      } catch (error) {
        this.env.log.warn(`A call was cut short: ${messageOf(error)}`);
        const failure = { 'content-type': 'application/grpc', 'grpc-status': UNAVAILABLE };
        respond(failure, { endStream: true });
        return void this.stream.close();
      }
      respond(headers.fields, options);
    };
  }

  /** A gRPC method has no query. */
  queryParameter(): undefined {
    return undefined;
  }

  onEnd(listener: (outcome: Outcome) => void): void {
    const { stream } = this;
    const ended = (): void => {
      const sent = { ...stream.sentHeaders, ...stream.sentTrailers };
      const [httpStatus, grpcStatus] = [sent[':status'], sent['grpc-status']].map(code =>
        code === undefined ? undefined : Number(code),
      );
      const error = grpcStatus === undefined ? new Error('The call was cut short') : undefined;
      listener({ httpStatus, grpcStatus, error });
    };
    if (stream.destroyed) ended();
    else stream.once('close', ended);
  }
}
