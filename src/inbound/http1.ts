// Guards the requests of one HTTP/1 connection, which Node has parsed for a user's server.
import {
  type IncomingHttpHeaders,
  type IncomingMessage,
  ServerResponse,
  STATUS_CODES,
} from 'node:http';
import type { Duplex } from 'node:stream';
import { matchesString } from '../resources/matchers';
import { bodyOf, peek } from '../routing/body';
import type { EditableHeaders } from '../routing/header-edits';
import { tokensOf } from '../routing/hop-by-hop';
import { headerLines, HeaderList, pairsOf } from '../routing/http-headers';
import { type Marked, SERVED } from '../routing/served-request';
import type { Body, Outcome, Refusal } from '../routing/stream';
import type { Traffic } from '../routing/traffic';
import type { Connection } from './connection';
import {
  indexOfName,
  InboundRequest,
  type LocalReply,
  localReply,
  paceWrites,
  type TrackedHeaders,
} from './request';
import { Countdown, FLUSH_MS, onPush, onWrite, timeout } from './timeouts';

/** A connection is not read while this many of its requests wait for their turn. */
const MAX_WAITING = 32;
/** After these, what the caller sends next may not be the start of a request. */
const ENDS_CONNECTION = new Set([400, 408, 426, 431]);
/** The headers of an offer that the application is not to see. */
const DECLINED = ['upgrade', 'http2-settings', 'connection'];
/** The errors of a connection that its caller has broken, or has sent nonsense on. */
const FROM_CALLER = /^(ECONNRESET|EPIPE|ETIMEDOUT|HPE_|ERR_SSL_)/;
const HEAD_END = '\r\n\r\n';

/** Node has no event for either moment. If a release lacks these, they are never called. */
interface Parser {
  readonly constructor: { readonly kOnMessageBegin?: number };
  onIncoming?: (message: IncomingMessage & { upgrade: boolean }, keepAlive: boolean) => number;
  [callback: number]: unknown;
}

type Serve = (request: Http1Request) => undefined;

/** Pipelined requests are judged and served one at a time, as in Envoy, so none overtakes another. */
export class Http1Session {
  private current: Http1Request | undefined;
  private readonly waiting: [Http1Request, Serve][] = [];
  /** Whether a request's headers have begun and not ended. It is known only if they are timed. */
  private isArriving = false;
  /** Any byte past this many belongs to a request that is on its way. */
  private bytesServed: number;
  private isEnding = false;
  private isPaused = false;
  private readonly headersTimeout: Countdown | undefined;

  constructor(readonly connection: Connection) {
    const { socket, limits, sweeper } = connection;
    this.bytesServed = socket.bytesRead - socket.readableLength;
    socket.once('close', () => this.current?.ended());
    if (!limits.requestHeadersTimeoutMs) return;
    this.headersTimeout = new Countdown(sweeper, limits.requestHeadersTimeoutMs, () => {
      answerOn(socket, localReply(timeout(408, 'request header timeout')));
      connection.drain(FLUSH_MS);
    });
  }

  /** It is called once the server has the socket. */
  watchParser(): void {
    const { connection } = this;
    const { socket } = connection;
    // Node resumes a socket after each request that it parses, and its own listener, which must come
    // before this one, then reads on even if the socket has been paused again. Only the event stops it.
    socket.on('resume', () => this.isPaused && socket.pause().emit('pause'));
    const { parser } = socket as { parser?: Parser | null };
    const onIncoming = parser?.onIncoming;
    const onBegin = parser?.constructor.kOnMessageBegin;
    if (!onIncoming || onBegin === undefined) return;
    // A call from the parser costs too much to make for every connection's requests.
    if (this.headersTimeout) {
      parser[onBegin] = () => {
        this.isArriving = true;
        if (!this.current) this.headersTimeout?.start(connection.env.clock.now());
      };
    }
    parser.onIncoming = (message, keepAlive) => {
      this.isArriving = false;
      this.headersTimeout?.stop();
      if (message.upgrade && message.method !== 'CONNECT' && isDeclined(message, connection)) {
        message.upgrade = false;
      }
      return onIncoming(message, keepAlive);
    };
  }

  receive(request: Http1Request, serve: Serve): void {
    if (!this.current) return this.begin(request, serve);
    if (this.waiting.push([request, serve]) < MAX_WAITING) return;
    this.isPaused = true;
    this.connection.socket.pause();
  }

  /** Makes the next response the last. A connection that is idle stays open until then. */
  endAfterResponse(): void {
    this.isEnding = true;
    this.current?.makeLast();
  }

  close(): void {
    this.endAfterResponse();
    const { socket } = this.connection;
    if (!this.current && socket.bytesRead <= this.bytesServed) socket.destroySoon();
  }

  private begin(request: Http1Request, serve: Serve): void {
    // It was sent behind a request whose response has said that the connection ends.
    if (!this.connection.socket.writable) return;
    this.current = request;
    this.connection.requestStarted();
    if (this.isEnding) request.makeLast();
    request.begin(this.next);
    request.judge(serve);
  }

  private readonly next = (): void => {
    const { connection, waiting } = this;
    const { socket } = connection;
    // The rest of a body that is being discarded would pass for another request.
    this.bytesServed = this.current?.isReceived ? socket.bytesRead : Infinity;
    this.current = undefined;
    connection.requestEnded();
    const next = waiting.shift();
    if (this.isPaused && waiting.length === 0) {
      this.isPaused = false;
      socket.resume();
    }
    if (next) this.begin(...next);
    else if (this.isArriving) this.headersTimeout?.start(connection.env.clock.now());
    // Its last response began too early to say so.
    else if (this.isEnding && !socket.destroyed) socket.destroySoon();
  };
}

/**
 * Clients offer h2c on ordinary requests, and a tunnel for it would carry requests that no rule
 * sees. An offer in HTTP/1.0 must be ignored (RFC 9110, section 7.8).
 */
function isDeclined(message: IncomingMessage, { limits }: Connection): boolean {
  const offered = (message.headers.upgrade ?? '').split(',').map(name => name.trim());
  const ignored = limits.http1?.ignoredUpgrades ?? [];
  return (
    message.httpVersionMinor === 0 ||
    offered.some(name => name.toLowerCase() === 'h2c') ||
    offered.every(name => ignored.some(matcher => matchesString(matcher, name)))
  );
}

export class Http1Request extends InboundRequest {
  readonly protocol: string;
  /** It is unset if the request is an upgrade or a CONNECT. */
  private readonly response: ServerResponse | undefined;
  private readonly isChunked: boolean;
  private readonly hasBody: boolean;
  private endListeners: ((outcome: Outcome) => void)[] | undefined = undefined;
  private outcome: Outcome | undefined = undefined;
  private traffic: Traffic | undefined = undefined;
  private next: (() => void) | undefined = undefined;
  private stopPacing: (() => void) | undefined = undefined;
  /** Whether the application has written to the bare connection. */
  private hasWritten = false;

  /** `reply` is the bare connection if the request is an upgrade or a CONNECT. */
  constructor(
    connection: Connection,
    private readonly message: IncomingMessage,
    readonly reply: ServerResponse | Duplex,
    private awaitsContinue = false,
    sent: Pick<IncomingMessage, 'url' | 'rawHeaders'> = message,
  ) {
    super(connection, message.method ?? '', sent.url ?? '', withLowerCaseNames(sent.rawHeaders));
    const { headers } = this;
    this.protocol = message.httpVersionMinor === 1 ? 'HTTP/1.1' : `HTTP/${message.httpVersion}`;
    this.response = reply instanceof ServerResponse ? reply : undefined;
    this.isChunked = headers.get('transfer-encoding') !== undefined;
    this.hasBody = this.isChunked || Number(headers.get('content-length') ?? 0) > 0;
    const offer = headers.get('upgrade');
    if (offer === undefined) return;
    const isOffered = tokensOf(headers.get('connection')).includes('upgrade');
    if (!this.response || (isOffered && !isDeclined(message, connection))) this.upgrade = offer;
    else if (isOffered) for (const name of DECLINED) headers.remove(name);
  }

  get progress(): 'none' | 'begun' | 'ended' {
    const { response } = this;
    if (response?.writableEnded) return 'ended';
    return (response?.headersSent ?? this.hasWritten) ? 'begun' : 'none';
  }

  get isReceived(): boolean {
    return !this.hasBody || this.message.complete;
  }

  /** It is its turn, and `next` is called when that is over. */
  begin(next: () => void): void {
    this.next = next;
    this.reply.on('close', () => this.ended());
  }

  makeLast(): void {
    if (this.response) this.response.shouldKeepAlive = false;
  }

  /** Makes the message that the application gets agree with what filters have done. */
  handOver(): void {
    const { connection, message, reply, headers } = this;
    (message as Marked)[SERVED] = this;
    if (!this.response) {
      const sent = { url: message.url, rawHeaders: message.rawHeaders };
      connection.upgrade = () => new Http1Request(connection, message, reply, false, sent);
      if (this.responseEdits) this.interceptHead(reply as Duplex);
    }
    message.url = this.target;
    if (headers.isEdited) replaceHeaders(message, headers);
    if (this.isChunked) {
      if (message.complete) this.cleanTrailers();
      else onPush(message, isEnd => isEnd && this.cleanTrailers());
    }
    const pace = this.filtered?.pace;
    if (pace) this.stopPacing = paceWrites(message.socket, pace);
  }

  async readBody(limit: number): Promise<Body> {
    const { message, response } = this;
    if (!this.hasBody) return bodyOf(Buffer.alloc(0), limit);
    // Before Node 26, the body of an upgrade is not parsed, and would read as empty.
    if (!response) throw new Error("an upgrade's body cannot be read");
    if (this.awaitsContinue) {
      this.awaitsContinue = false;
      response.writeContinue();
      // A caller that heard it twice might send its body twice.
      response.writeContinue = done => done && process.nextTick(done);
    }
    if (!message.complete && message.readableLength === 0) {
      await new Promise(resolve => onPush(message, resolve));
    }
    // To read an empty body would use up its end, which the application may be late to listen for.
    if (message.readableLength === 0) return bodyOf(Buffer.alloc(0), limit);
    // Node discards the rest of a body only if nothing has ever read from it.
    response.once('finish', () => message.readableFlowing ?? message.resume());
    return peek(message, limit);
  }

  override measure(traffic: Traffic): void {
    this.traffic = traffic;
  }

  onEnd(listener: (outcome: Outcome) => void): void {
    if (this.isOver) listener(this.outcome ?? this.describeEnd());
    else (this.endListeners ??= []).push(listener);
  }

  override ended(): void {
    const { next } = this;
    if (!next) return;
    this.next = undefined;
    super.ended();
    this.stopPacing?.();
    if (this.traffic) this.noteEnd(this.traffic);
    if (this.endListeners) {
      const outcome = this.outcome ?? this.describeEnd();
      for (const listener of this.endListeners) listener(outcome);
    }
    next();
  }

  timedOut(refusal: Refusal): void {
    const { connection } = this;
    this.stopPacing?.();
    if (this.progress !== 'none') return connection.destroy();
    // It goes round the response, which the application may yet write to without harm.
    this.answerOnSocket(refusal, this.message.socket);
    this.ended();
    connection.drain(FLUSH_MS);
  }

  protected watchTraffic(onTraffic: (isRequestEnd?: boolean) => void): boolean {
    const { message, reply, response } = this;
    if (response) {
      if (!this.isReceived) onPush(message, onTraffic);
      if (this.limits?.idleMs) onWrite(response, onTraffic);
      return this.isReceived;
    }
    // What follows an upgrade is its body, which has no end.
    onPush(reply as Duplex, () => onTraffic());
    onWrite(reply, () => {
      this.hasWritten = true;
      onTraffic();
    });
    return false;
  }

  protected interceptResponse(): void {
    const { response } = this;
    if (!response) return;
    const writeHead = response.writeHead.bind(response) as (...given: unknown[]) => ServerResponse;
    // V8 puts a function that is written straight into a property in its old generation, where it
    // would keep the whole request alive until a full collection.
    const intercepted = (status: number, second?: unknown, third?: unknown): ServerResponse => {
      if (response.headersSent || this.isOver) return writeHead(status, second, third);
      const text = typeof second === 'string' ? second : undefined;
      const given = third ?? second;
      if (given && typeof given === 'object') setHeaders(response, given);
      const headers = new ResponseHeaders(response);
      if (!this.applyResponseEdits({ status, headers })) response.destroy();
      if (this.connection.mask) this.omitKeepAlive(response);
      return writeHead(status, text);
    };
    response.writeHead = intercepted;
  }

  /** A sidecar does not say what HTTP/1.1 implies. Node may yet decide to close in the cases left out. */
  private omitKeepAlive(response: ServerResponse): void {
    if (!response.shouldKeepAlive || this.protocol !== 'HTTP/1.1' || this.awaitsContinue) return;
    const isLast = (response as { maxRequestsOnConnectionReached?: boolean })
      .maxRequestsOnConnectionReached;
    if (!isLast && !response.hasHeader('connection')) response.removeHeader('connection');
  }

  protected refuse(refusal: Refusal): void {
    const { response } = this;
    if (!response) return this.answerOnSocket(refusal, this.reply as Duplex);
    const { status, headers, body } = localReply(refusal, this);
    if (ENDS_CONNECTION.has(status)) this.makeLast();
    try {
      response.writeHead(status, headers.flat).end(body);
    } catch {
      response.destroy();
    }
  }

  private noteEnd(traffic: Traffic): void {
    const { connection } = this;
    connection.measureRequest(traffic);
    if (this.outcome || this.response?.writableFinished) return;
    const error: NodeJS.ErrnoException | null = connection.socket.errored;
    const hasLeft = connection.socket.readableEnded || FROM_CALLER.test(String(error?.code));
    traffic.cutShortBy(hasLeft ? 'caller' : 'endpoint');
  }

  private describeEnd(): Outcome {
    const { response } = this;
    if (!response) return {};
    const error = response.writableFinished ? undefined : new Error('The response was cut short');
    return { httpStatus: response.headersSent ? response.statusCode : undefined, error };
  }

  private answerOnSocket(refusal: Refusal, socket: Duplex): void {
    const { status, headers, body } = localReply(refusal, this);
    if (!this.applyResponseEdits({ status, headers })) return void socket.destroy();
    this.outcome = { httpStatus: status };
    answerOn(socket, { status, headers, body });
  }

  private cleanTrailers(): void {
    const { message } = this;
    if (message.rawTrailers.length === 0) return;
    // Node builds these from as many raw trailers as it parsed, so they are read before that changes.
    this.dropForgedTrailers([message.trailers, message.trailersDistinct], message.rawTrailers);
  }

  /** An application that takes an upgrade writes its response as bytes, so the head is parsed back. */
  private interceptHead(socket: Duplex): void {
    const write = socket.write.bind(socket) as (...given: unknown[]) => boolean;
    const end = socket.end.bind(socket) as (...given: unknown[]) => Duplex;
    let start: string | undefined = '';
    const edited = (chunk: unknown, encoding: unknown): unknown => {
      const isData = typeof chunk === 'string' || chunk instanceof Uint8Array;
      if (start === undefined || !isData || this.isOver) return chunk;
      const charset = typeof encoding === 'string' ? (encoding as BufferEncoding) : undefined;
      const text = start + Buffer.from(chunk as string, charset).toString('latin1');
      const length = text.indexOf(HEAD_END);
      const status = /^HTTP\/1\.\d (\d{3})/.exec(text)?.[1];
      const isUnfinished = length < 0 && text.startsWith('HTTP/'.slice(0, text.length));
      start = isUnfinished ? text : undefined;
      if (isUnfinished || !status) return Buffer.from(isUnfinished ? '' : text, 'latin1');
      const [statusLine, ...lines] = text.slice(0, length).split('\r\n');
      const pairs = lines.flatMap(line => /^([^:]+):\s*(.*)$/s.exec(line)?.slice(1) ?? []);
      const headers = new HeaderList(withLowerCaseNames(pairs));
      if (!this.applyResponseEdits({ status: Number(status), headers })) socket.destroy();
      this.outcome = { httpStatus: Number(status) };
      const rest = text.slice(length + HEAD_END.length);
      return Buffer.from(`${statusLine}\r\n${headerLines(headers.flat)}\r\n${rest}`, 'latin1');
    };
    socket.write = (chunk: unknown, ...rest: unknown[]) => write(edited(chunk, rest[0]), ...rest);
    socket.end = (chunk?: unknown, ...rest: unknown[]) => end(edited(chunk, rest[0]), ...rest);
  }
}

/** Answers on the bare connection, and closes it. */
function answerOn(socket: Duplex, { status, headers, body }: LocalReply): void {
  headers.set('connection', 'close');
  if (!headers.get('date')) headers.add('date', new Date().toUTCString());
  // Node checks the headers only of a response that it writes itself.
  if (headers.flat.some(text => /[\0\r\n]/.test(text))) return void socket.destroy();
  const head = `HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}\r\n${headerLines(headers.flat)}\r\n`;
  socket.end(Buffer.concat([Buffer.from(head, 'latin1'), Buffer.from(body)]), () =>
    socket.destroy(),
  );
}

function withLowerCaseNames(raw: readonly string[]): string[] {
  const flat = raw.slice();
  for (let i = 0; i < flat.length; i += 2) flat[i] = (flat[i] as string).toLowerCase();
  return flat;
}

/** Node has built `headers` already, and builds `headersDistinct` only if it is asked for. */
function replaceHeaders(message: IncomingMessage, edited: TrackedHeaders): void {
  const parsed = message as unknown as {
    headers: unknown;
    headersDistinct: unknown;
    _addHeaderLine(name: string, value: string, fields: object): void;
    _addHeaderLines(raw: string[], count: number): void;
  };
  const { complete, headers: sent } = message;
  const { flat, names } = edited;
  // To delete a property would cost more than this copy does, and would slow every later read.
  const fields = (Object.getPrototypeOf(sent) ? {} : Object.create(null)) as IncomingHttpHeaders;
  for (const name in sent) if (!names.includes(name)) fields[name] = sent[name];
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i] as string;
    if (!names.includes(name)) continue;
    if (indexOfName(flat, name, 0) === i && name !== 'set-cookie') fields[name] = flat[i + 1];
    // Node has a rule of its own for the repeats of each header.
    else parsed._addHeaderLine(name, flat[i + 1] as string, fields);
  }
  // It would else add them all to these, or take them for trailers, and would ignore an empty list.
  parsed.headers = parsed.headersDistinct = null;
  message.complete = false;
  parsed._addHeaderLines(flat.length > 0 ? flat.slice() : ['host', ''], flat.length);
  message.complete = complete;
  message.headers = fields;
}

/** Takes headers in any form that `writeHead` does: an object, pairs, or names and values in turn. */
function setHeaders(response: ServerResponse, given: object): void {
  if (!Array.isArray(given)) {
    const fields = given as Record<string, string>;
    for (const name of Object.keys(fields)) response.setHeader(name, fields[name] as string);
    return;
  }
  const flat = (Array.isArray(given[0]) ? given.flat() : given) as string[];
  const seen = new Set<string>();
  for (let i = 0; i < flat.length; i += 2) {
    const [name, value] = [flat[i] as string, flat[i + 1] as string];
    if (seen.has(name.toLowerCase())) response.appendHeader(name, value);
    else response.setHeader(name, Array.isArray(value) ? [...value] : value);
    seen.add(name.toLowerCase());
  }
}

/** Edits a response's headers in place, so that the rest keep the case of their names. */
class ResponseHeaders implements EditableHeaders {
  constructor(private readonly response: ServerResponse) {}

  get(name: string): string | undefined {
    return this.response.getHeader(name)?.toString();
  }

  all(name: string): string[] {
    const value = this.response.getHeader(name) ?? [];
    return Array.isArray(value) ? value.map(String) : [String(value)];
  }

  add(name: string, value: string): void {
    // The list that is there may be one that the application uses for every response.
    const earlier = this.all(name);
    this.response.setHeader(name, earlier.length > 0 ? [...earlier, value] : value);
  }

  set(name: string, value: string): void {
    this.response.setHeader(name, value);
  }

  /** Node takes the removal of some headers as an order not to add them, which only `date` may be. */
  remove(name: string): void {
    if (name === 'date' || this.response.hasHeader(name)) this.response.removeHeader(name);
  }

  removeWhere(isUnwanted: (name: string) => boolean): void {
    for (const name of this.response.getHeaderNames()) if (isUnwanted(name)) this.remove(name);
  }

  pairs(): [string, string][] {
    return pairsOf(this.response.getHeaderNames(), this);
  }
}
