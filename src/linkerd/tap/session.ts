import type { Clock } from '../../util/clock';
import { io } from '../../wire/generated/linkerd-tap-events';
import { toWire } from './addresses';
import type { TapQuery } from './match';
import { redact, withoutQuery } from './redact';
import type { Tap, TapHeaders, TappedExchange, TapPeer, TapRegistry, TapRequest } from './registry';

type Event = io.linkerd.proxy.tap.TapEvent.$Properties;
type HttpEvent = io.linkerd.proxy.tap.TapEvent.Http.$Properties;
type Headers = io.linkerd.proxy.http_types.Headers.$Properties;

const { TapEvent } = io.linkerd.proxy.tap;
const { HttpMethod, Scheme } = io.linkerd.proxy.http_types;

/** Events that a slow tapper has not taken. Any more are dropped, and never hold up a request. */
const MAX_BUFFERED = 400;

/** The tapper's stream, in object mode. */
interface EventSink {
  readonly writableLength: number;
  write(event: Buffer): unknown;
  end(): unknown;
}

/** One `Observe` call. It ends once the last request within its limit has. */
export class TapSession implements Tap {
  private taken = 0;
  private unfinished = 0;
  private isClosed = false;

  constructor(
    private readonly base: number,
    private readonly query: TapQuery,
    private readonly sink: EventSink,
    private readonly owner: { taps: TapRegistry; clock: Clock; dropped: number },
  ) {
    owner.taps.add(this);
  }

  offer(given: TapRequest): TappedExchange | undefined {
    const request = { ...given, path: withoutQuery(given.path) };
    if (!this.query.matches(request)) return undefined;
    const id = { base: this.base, stream: this.taken++ };
    if (this.taken === this.query.limit) this.owner.taps.remove(this);
    const common = describe(request);
    const { authority, path } = request;
    const method = named(HttpMethod.Registered, request.method, request.method);
    const scheme = named(Scheme.Registered, request.scheme.toUpperCase(), request.scheme);
    const isSent = this.send(common, () => ({
      requestInit: { id, method, scheme, authority, path, headers: this.shown(request.headers) },
    }));
    if (isSent) return this.follow(id, common);
    this.finishIfDone();
    return undefined;
  }

  /** The tapper has gone. */
  close(): void {
    this.isClosed = true;
    this.owner.taps.remove(this);
  }

  private follow(id: { base: number; stream: number }, common: Event): TappedExchange {
    const { clock } = this.owner;
    const since = (start: number | undefined): ReturnType<typeof duration> | null =>
      start === undefined ? null : duration(clock.now() - start);
    const begunAt = clock.now();
    let respondedAt: number | undefined;
    let responseBytes = 0;
    let isOver = false;
    this.unfinished++;
    return {
      response: (httpStatus, headers) => {
        if (isOver || respondedAt !== undefined) return;
        respondedAt = clock.now();
        const sinceRequestInit = since(begunAt);
        this.send(common, () => ({
          responseInit: { id, sinceRequestInit, httpStatus, headers: this.shown(headers) },
        }));
      },
      data: bytes => void (responseBytes += bytes),
      end: ({ grpcStatus, resetCode, trailers }) => {
        if (isOver) return;
        isOver = true;
        const eos =
          resetCode === undefined
            ? { grpcStatusCode: grpcStatus ?? null }
            : { resetErrorCode: resetCode };
        const times = { sinceRequestInit: since(begunAt), sinceResponseInit: since(respondedAt) };
        this.send(common, () => ({
          responseEnd: { id, ...times, responseBytes, eos, trailers: this.shown(trailers) },
        }));
        this.unfinished--;
        this.finishIfDone();
      },
    };
  }

  private send(common: Event, event: () => HttpEvent): boolean {
    if (this.isClosed) return false;
    const hasRoom = this.sink.writableLength < MAX_BUFFERED;
    if (!hasRoom) this.owner.dropped++;
    else this.sink.write(Buffer.from(TapEvent.encode({ ...common, http: event() }).finish()));
    return hasRoom;
  }

  private shown(headers: TapHeaders | undefined): Headers | null {
    return headers && this.query.withHeaders ? { headers: redact(headers) } : null;
  }

  private finishIfDone(): void {
    if (this.isClosed || this.taken < this.query.limit || this.unfinished > 0) return;
    this.close();
    this.sink.end();
  }
}

function describe({ direction, source, destination, routeLabels }: TapRequest): Event {
  const addressOf = (peer: TapPeer): NonNullable<Event['source']> | null => {
    const ip = toWire(peer.ip);
    return ip ? { ip, port: peer.port ?? 0 } : null;
  };
  return {
    proxyDirection: TapEvent.ProxyDirection[direction === 'inbound' ? 'INBOUND' : 'OUTBOUND'],
    source: addressOf(source),
    sourceMeta: { labels: source.labels },
    destination: addressOf(destination),
    destinationMeta: { labels: destination.labels },
    routeMeta: { labels: routeLabels },
  };
}

function named(
  known: object,
  key: string,
  unregistered: string,
): { registered: number } | { unregistered: string } {
  const registered = (known as Record<string, unknown>)[key];
  return typeof registered === 'number' ? { registered } : { unregistered };
}

function duration(ms: number): { seconds: number; nanos: number } {
  return { seconds: Math.floor(ms / 1000), nanos: Math.floor((ms % 1000) * 1e6) };
}
