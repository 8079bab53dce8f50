import { AsyncResource } from 'node:async_hooks';
import { channel } from 'node:diagnostics_channel';
import type { Readable } from 'node:stream';
import type { LocalReplies } from '../resources/model/http-settings';
import { bodyOf, peek, toByteStream } from './body';
import type { HeaderList } from './http-headers';
import type { Peer } from './request';
import type { Body, StreamRequest } from './stream';

/** As in undici's own types, `Readable` stands for any stream or iterable. */
export type RequestBody = string | Uint8Array | Readable | null | undefined;

/** Where tracers, such as OpenTelemetry's, hear of a request and read the active span. */
const TRACERS = channel('undici:request:create');
/** Every copy of OpenTelemetry's API shares its context manager, and this key, by these names. */
const OPEN_TELEMETRY = Symbol.for('opentelemetry.js.api.1');
const SUPPRESS_TRACING = Symbol.for('OpenTelemetry SDK Context Key SUPPRESS_TRACING');

interface ContextManager {
  active(): { setValue(key: symbol, value: unknown): unknown };
  with<T>(context: unknown, run: () => T): T;
}

/** One HTTP request, from a dispatcher or a gateway. It is edited in place on its way. */
export class HttpRequest implements StreamRequest {
  /** Without the query. */
  path = '';
  /** With its `?`, or empty. */
  search = '';
  scheme = 'http';
  /** Only `explain` makes one that stands for a gRPC call. */
  isCall = false;
  /** As the caller speaks it, in Envoy's spelling: `HTTP/1.0`, `HTTP/1.1` or `HTTP/2`. */
  protocol = 'HTTP/1.1';
  /** The protocol that it asks to upgrade to. */
  upgrade: string | undefined = undefined;
  /** How its `connection` header spelt the word `upgrade`. */
  upgradeOption: string | undefined = undefined;
  /** The host and port that name its Listener, if they are not its `authority`. */
  dialled: string | undefined = undefined;
  /** Set on a gateway. */
  peer: Peer | undefined = undefined;
  /** The `matchId` of its filter chain, on a gateway whose Listener has a choice of them. */
  chain: string | undefined = undefined;
  clientAddress: string | undefined = undefined;
  doubtedAddress: string | undefined = undefined;
  /** Whether its `x-envoy-*` headers are believed. A process trusts its own requests. */
  internal = true;
  /** Its Listener's, once that is known. */
  localReplies: LocalReplies | undefined = undefined;
  /** Its caller's async context, which undici is to see however long the request has waited. */
  scope = TRACERS.hasSubscribers ? new AsyncResource('xds-mesh') : undefined;

  /** `headers` has neither `host` nor any that belongs to one connection. */
  constructor(
    public method: string,
    public authority: string,
    target: string,
    readonly headers: HeaderList,
    public body: RequestBody,
  ) {
    this.setTarget(target);
  }

  /** `target` is a path, with or without a query. */
  setTarget(target: string): void {
    const mark = target.indexOf('?');
    this.path = mark < 0 ? target : target.slice(0, mark);
    this.search = mark < 0 ? '' : target.slice(mark);
  }

  /** Is for a request that its own client library has traced, which undici must not trace again. */
  hideFromTracers(): void {
    if (!this.scope) return;
    const api = Reflect.get(globalThis, OPEN_TELEMETRY) as { context?: ContextManager } | undefined;
    const manager = api?.context;
    if (!manager) return;
    const quiet = manager.active().setValue(SUPPRESS_TRACING, true);
    this.scope = manager.with(quiet, () => new AsyncResource('xds-mesh'));
  }

  /** It has headers of its own, and shares the body. */
  copy(): HttpRequest {
    const headers = this.headers.copy();
    const copy = new HttpRequest(this.method, this.authority, '', headers, this.body);
    return Object.assign(copy, this, { headers });
  }

  get isGrpc(): boolean {
    return /^application\/grpc($|\+)/.test(this.headers.get('content-type') ?? '');
  }

  header(name: string): string | undefined {
    switch (name) {
      case ':method':
        return this.method;
      case ':authority':
      case 'host':
        return this.authority;
      case ':path':
        return this.path + this.search;
      case ':scheme':
        return this.scheme;
      case 'upgrade':
        return this.upgrade;
      default:
        return this.headers.get(name);
    }
  }

  firstHeader(name: string): string | undefined {
    return this.headers.all(name)[0] ?? this.header(name);
  }

  async readBody(limit: number): Promise<Body> {
    const { body } = this;
    if (!body || typeof body === 'string' || body instanceof Uint8Array) {
      return bodyOf(Buffer.isBuffer(body) ? body : Buffer.from(body ?? ''), limit);
    }
    const stream = (this.body = toByteStream(body as Parameters<typeof toByteStream>[0]));
    const start = await peek(stream, limit);
    if (stream.readableEnded) this.body = null;
    return start;
  }

  queryParameter(name: string): string | undefined {
    return queryParameterOf(this.search, name);
  }
}

/** The first value, as it was sent: Envoy's matchers do not decode it. */
export function queryParameterOf(search: string, name: string): string | undefined {
  for (const pair of search.slice(1).split('&')) {
    if (pair === name) return '';
    if (pair.startsWith(name) && pair[name.length] === '=') return pair.slice(name.length + 1);
  }
  return undefined;
}
