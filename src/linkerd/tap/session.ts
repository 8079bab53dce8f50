import { addressBits } from '../../routing/address-bits';
import { namesCredential, REDACTED, scrub } from '../../routing/describe';
import type { Clock } from '../../util/clock';
import { io } from '../../wire/generated/linkerd-tap-events';
import { toDuration } from '../../wire/load';
import type { TapQuery } from './match';
import type { Tap, TapHeaders, TappedExchange, TapPeer, TapRegistry, TapRequest } from './registry';

type Event = io.linkerd.proxy.tap.TapEvent.$Properties;
type HttpEvent = io.linkerd.proxy.tap.TapEvent.Http.$Properties;
type Headers = io.linkerd.proxy.http_types.Headers.$Properties;

const { TapEvent } = io.linkerd.proxy.tap;
const { HttpMethod, Scheme } = io.linkerd.proxy.http_types;

/** How many events may wait for a slow tapper. Any more are dropped, and hold up no request. */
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

  /** Stops sending events, as when the tapper has gone. */
  close(): void {
    this.isClosed = true;
    this.owner.taps.remove(this);
  }

  private follow(id: { base: number; stream: number }, common: Event): TappedExchange {
    const { clock } = this.owner;
    const since = (start: number | undefined): ReturnType<typeof toDuration> | null =>
      start === undefined ? null : toDuration(clock.now() - start);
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
  return {
    proxyDirection: TapEvent.ProxyDirection[direction === 'inbound' ? 'INBOUND' : 'OUTBOUND'],
    source: addressOf(source),
    sourceMeta: { labels: source.labels },
    destination: addressOf(destination),
    destinationMeta: { labels: destination.labels },
    routeMeta: { labels: routeLabels },
  };
}

function addressOf({ ip = '', port = 0 }: TapPeer): NonNullable<Event['source']> | null {
  const bits = addressBits(ip);
  if (!bits) return null;
  if (bits.startsWith('v4')) return { ip: { ipv4: parseInt(bits.slice(2), 2) }, port };
  const ipv6 = { first: BigInt(`0b${bits.slice(2, 66)}`), last: BigInt(`0b${bits.slice(66)}`) };
  return { ip: { ipv6 }, port };
}

/** A method or a scheme, by its number if the schema has one for it. */
function named(
  known: object,
  key: string,
  unregistered: string,
): { registered: number } | { unregistered: string } {
  const registered = (known as Record<string, unknown>)[key];
  return typeof registered === 'number' ? { registered } : { unregistered };
}

/** The values of these headers are URLs, whose user part and query may hold a credential. */
const LOCATOR = /^referer$|(location|ur[il]|path)$/;
/** An HTTP authentication scheme, or the start of a JWT, shows a credential under any name. */
const CREDENTIAL = /^(?:bearer|basic) |\beyJ[\w-]{8}/i;

/** Headers as a tapper may see them. Pseudo-headers are left out: an event has fields for those. */
function redact(headers: TapHeaders): { name: string; value: Uint8Array }[] {
  const shown = [];
  for (const [given, value] of headers()) {
    const name = given.toLowerCase();
    if (!name.startsWith(':')) shown.push({ name, value: shownValue(name, value) });
  }
  return shown;
}

function withoutQuery(target: string): string {
  return target.replace(/[?#].*/s, '');
}

function shownValue(name: string, value: string | Uint8Array): Uint8Array {
  const text = typeof value === 'string' ? value : Buffer.from(value).toString('latin1');
  if (namesCredential(name) || CREDENTIAL.test(text)) return Buffer.from(REDACTED);
  const safe = LOCATOR.test(name)
    ? withoutQuery(text).replace(/^([\w+.-]*:?\/\/)[^/]*@/, '$1')
    : scrub(text);
  return Buffer.from(safe, 'latin1');
}
