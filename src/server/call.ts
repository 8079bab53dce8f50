import type { IncomingHttpHeaders, OutgoingHttpHeaders, ServerHttp2Stream } from 'node:http2';
import type { Socket } from 'node:net';
import type { Exchange } from '../filters/filter';
import { fitsMetadata, joined } from '../filters/grpc';
import type { EditableHeaders } from '../routing/header-edits';
import { Http2Headers } from '../routing/http2-headers';
import type { Peer, RouteRequest } from '../routing/request';
import type { Environment } from '../util/environment';

type ResponseEdit = (headers: EditableHeaders) => void;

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
export class InboundCall implements RouteRequest, Exchange {
  readonly received: ReceivedHeaders;
  readonly peer: Peer;
  readonly search: string;
  path: string;
  authority: string;
  route: Exchange['route'];
  private responseEdits: ResponseEdit[] | undefined;

  constructor(
    readonly stream: ServerHttp2Stream,
    private readonly fields: IncomingHttpHeaders,
    flat: readonly string[],
    readonly caller: Caller,
    readonly env: Environment,
  ) {
    this.received = new ReceivedHeaders(fields, flat);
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

  get request(): RouteRequest {
    return this;
  }

  get isGrpc(): boolean {
    return this.fields['content-type']?.startsWith('application/grpc') === true;
  }

  get rawHeaders(): readonly string[] {
    return this.received.flat;
  }

  header(name: string): string | undefined {
    if (name === 'host' || name === ':authority') return this.authority;
    return name === 'te' ? undefined : this.received.get(name);
  }

  firstHeader(name: string): string | undefined {
    const isAuthority = name === 'host' || name === ':authority';
    return isAuthority ? this.authority : this.received.all(name)[0];
  }

  /** Changes them for routes, filters and the handler alike. */
  retarget(authority: string, path: string): void {
    if (authority !== this.authority) this.received.set(':authority', (this.authority = authority));
    if (path !== this.path) this.received.set(':path', (this.path = path) + this.search);
  }

  addRequestHeader(name: string, value: string, overwrite?: boolean): void {
    if (fitsMetadata(name, value)) this.received[overwrite ? 'set' : 'add'](name, value);
  }

  addResponseHeader(name: string, value: string, overwrite?: boolean): void {
    if (!fitsMetadata(name, value)) return;
    this.editResponse(headers => headers[overwrite ? 'set' : 'add'](name, value));
  }

  /** grpc-js has no hook for this but an interceptor, which every call would pay for. */
  editResponse(edit: ResponseEdit): void {
    if (this.responseEdits) return void this.responseEdits.push(edit);
    const edits = (this.responseEdits = [edit]);
    const respond = this.stream.respond.bind(this.stream);
    this.stream.respond = (given, options) => {
      const headers = new Http2Headers(
        Object.assign(Object.create(null), given) as OutgoingHttpHeaders,
      );
      for (const each of edits) each(headers);
      respond(headers.fields, options);
    };
  }

  /** A gRPC method has no query. */
  queryParameter(): undefined {
    return undefined;
  }

  preferEndpoint(): void {
    // A server has no endpoints to choose among.
  }

  onEnd(listener: () => void): void {
    if (this.stream.destroyed) listener();
    else this.stream.once('close', listener);
  }
}
