import type { IncomingHttpHeaders, OutgoingHttpHeaders, ServerHttp2Stream } from 'node:http2';
import type { Exchange } from '../routing/filters/filter';
import { fitsMetadata, joined } from '../routing/filters/grpc';
import type { Peer, RouteRequest } from '../routing/request';
import type { Environment } from '../util/environment';

type Added = readonly [name: string, value: string, overwrite: boolean | undefined];

/** A call that has reached a server, as routes and filters see it (gRFC A41). */
export class InboundCall implements RouteRequest, Exchange {
  readonly path: string;
  readonly search: string;
  readonly authority: string;
  route: Exchange['route'];
  private responseHeaders: Added[] | undefined;

  constructor(
    readonly stream: ServerHttp2Stream,
    private readonly received: IncomingHttpHeaders,
    public rawHeaders: readonly string[],
    readonly peer: Peer,
    readonly env: Environment,
  ) {
    const target = received[':path'] ?? '';
    const query = target.indexOf('?');
    this.path = query < 0 ? target : target.slice(0, query);
    this.search = target.slice(this.path.length);
    // Policy and handler must see one and the same authority. Node itself resets a stream that
    // repeats either header, or has `connection`.
    if (received.host !== undefined) {
      received[':authority'] ??= received.host;
      delete received.host;
    }
    this.authority = received[':authority'] ?? '';
  }

  get request(): RouteRequest {
    return this;
  }

  get isGrpc(): boolean {
    return this.received['content-type']?.startsWith('application/grpc') === true;
  }

  header(name: string): string | undefined {
    if (name === 'host' || name === ':authority') return this.authority;
    if (name === 'te' || this.received[name] === undefined) return undefined;
    // Node drops the repeats of some headers, and puts a space between those of others.
    const raw = this.rawHeaders;
    let joined: string | undefined;
    for (let i = 0; i < raw.length; i += 2) {
      if (raw[i] === name) joined = joined === undefined ? raw[i + 1] : `${joined},${raw[i + 1]}`;
    }
    return joined;
  }

  firstHeader(name: string): string | undefined {
    const at = this.rawHeaders.findIndex((text, i) => i % 2 === 0 && text === name);
    return at < 0 || name === 'host' ? this.header(name) : this.rawHeaders[at + 1];
  }

  addRequestHeader(name: string, value: string, overwrite?: boolean): void {
    if (!fitsMetadata(name, value)) return;
    const text = joined(this.header(name), value, overwrite);
    this.received[name] = text;
    const others = this.rawHeaders.filter((_, i, raw) => raw[i - (i % 2)] !== name);
    this.rawHeaders = [...others, name, text];
  }

  /** grpc-js has no hook for this but an interceptor, which every call would pay for. */
  addResponseHeader(name: string, value: string, overwrite?: boolean): void {
    if (!fitsMetadata(name, value)) return;
    if (this.responseHeaders) return void this.responseHeaders.push([name, value, overwrite]);
    const added: Added[] = [[name, value, overwrite]];
    this.responseHeaders = added;
    const respond = this.stream.respond.bind(this.stream);
    this.stream.respond = (given, options) => {
      const headers = Object.assign(Object.create(null), given) as OutgoingHttpHeaders;
      for (const [key, text, replaces] of added) {
        headers[key] = joined(headers[key]?.toString(), text, replaces);
      }
      respond(headers, options);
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
