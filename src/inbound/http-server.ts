// Guards a node:http server, which callers may reach by HTTP/1 or, through a bridge, by HTTP/2.
import { type IncomingMessage, type Server, ServerResponse, STATUS_CODES } from 'node:http';
import {
  createServer,
  type Http2Server,
  type SecureServerOptions,
  type ServerHttp2Session,
} from 'node:http2';
import type { Duplex } from 'node:stream';
import type { TLSSocket } from 'node:tls';
import { bodyOf, peek } from '../routing/body';
import { headerLines, HeaderList } from '../routing/http-headers';
import type { Body, Outcome, Refusal } from '../routing/stream';
import { outliveStreams } from '../util/http2';
import { Bridge, Pipe } from './bridge';
import type { Connection } from './connection';
import { forHttp2, guardSession, guardStreams } from './http2';
import { type Emit, guardNodeServer, type Original } from './node-server';
import type { Application, ApplicationEvents } from './port';
import { BAD_REQUEST, hasBody, InboundRequest, TrackedHeaders } from './request';

/** Every event by which a request can reach the application. */
const REQUEST_EVENTS = new Set<unknown>([
  'request',
  'checkContinue',
  'checkExpectation',
  'upgrade',
  'connect',
]);
const HTTP2_OPTIONS = {
  settings: { maxConcurrentStreams: 1000 },
  // A sidecar carries all of its pod's requests on one connection. Node resets new streams once the
  // others have this many megabytes unsent, and never stops counting those of an abandoned one.
  // Back pressure bounds what a stream really holds.
  maxSessionMemory: 2 ** 32 - 1,
  // These are as many as HTTP/1 takes, and as much as the bridge does.
  maxHeaderListPairs: 2000,
  maxSendHeaderBlockLength: 2 ** 20,
};

/** It is keyed by the socket that the application finds on a request. */
const connections = new WeakMap<object, Connection>();

export const connectionOf = (socket: object): Connection | undefined => connections.get(socket);

export function guardHttpServer(server: Server, events: ApplicationEvents): Application {
  return guardNodeServer(server, events, original => {
    const bridges = new WeakMap<Connection, Bridge>();

    function openBridge(connection: Connection): Bridge {
      const bridge = new Bridge(connection.peer, pipe => {
        connections.set(pipe, connection);
        original.deliver(pipe);
      });
      bridges.set(connection, bridge);
      connection.onClose(() => bridge.destroy());
      return bridge;
    }

    const http2 = createServer(HTTP2_OPTIONS).on('session', outliveStreams);
    const inject = guardStreams(http2, request => {
      const { connection, target, method } = request;
      // Node would send `delete`, which no route for DELETE has matched, in capitals.
      if (!target || /^CONNECT$|[a-z]/.test(method)) return BAD_REQUEST;
      try {
        (bridges.get(connection) ?? openBridge(connection)).carry(request);
        return undefined;
      } catch {
        return BAD_REQUEST;
      }
    });

    return {
      kind: 'http',
      emit: guardRequests(server, original.emit),
      serve(connection, protocol) {
        if (protocol === 'http2') inject(connection);
        else serveHttp1(connection, original);
      },
    };
  });
}

export function guardHttp2Server(server: Http2Server, events: ApplicationEvents): Application {
  // Node keeps a server's options under a symbol, and has no other way to read this one.
  const allowsHttp1 = Object.getOwnPropertySymbols(server).some(
    key => (Reflect.get(server, key) as SecureServerOptions | undefined)?.allowHTTP1 === true,
  );
  return guardNodeServer(server, events, original => {
    const emitRequest = guardRequests(server, original.emit);
    /** Node makes a session as soon as it is given the socket. */
    let arriving: Connection | undefined;
    return {
      kind: 'http2',
      emit(event, given) {
        if (event !== 'session') return emitRequest(event, given);
        const session = given[0] as ServerHttp2Session;
        outliveStreams(session);
        if (!arriving) session.destroy();
        else {
          guardSession(arriving, session, (request, emit) => {
            request.writeHeadersTo(request.fields);
            return void emit();
          });
        }
        arriving = undefined;
        return original.emit(event, session);
      },
      serve(connection, protocol) {
        const { socket } = connection;
        const isHttp2 =
          protocol === 'tls' ? (socket as TLSSocket).alpnProtocol === 'h2' : protocol === 'http2';
        if (isHttp2) {
          arriving = connection;
          original.deliver(forHttp2(socket));
        } else if (allowsHttp1) {
          Object.assign(socket, { alpnProtocol: 'http/1.1' });
          serveHttp1(connection, original);
        } else if (protocol === 'tls') connection.destroy();
        else throw new Error('it spoke HTTP/1 to an HTTP/2 server that lacks `allowHTTP1`');
      },
    };
  });
}

function serveHttp1(connection: Connection, original: Original): void {
  const { socket } = connection;
  connections.set(socket, connection);
  connection.established();
  // Node's own HTTP/1 servers have it so, and a TLS socket does not inherit it.
  socket.allowHalfOpen = true;
  original.deliver(socket);
  socket.resume();
}

/** Gives an `emit` that passes on an HTTP/1 request only once its guard has passed it. */
function guardRequests(
  server: Server | Http2Server,
  emit: Emit,
): (event: string | symbol, given: unknown[]) => boolean {
  /** These were admitted by another event, whose listener may well emit `request` for them. */
  const admitted = new WeakSet<IncomingMessage>();

  function closeIfStopped(): void {
    if (!server.listening) (server as Partial<Server>).closeIdleConnections?.();
  }

  return (event, given) => {
    if (!REQUEST_EVENTS.has(event)) return emit(event, ...given);
    const [message, reply] = given as [IncomingMessage, ServerResponse | Duplex];
    const socket: object = message.socket;
    if (socket instanceof Pipe && reply instanceof ServerResponse) socket.response = reply;
    // What comes over a bridge was judged as a stream.
    const connection = socket instanceof Pipe ? undefined : connections.get(socket);
    if (!connection || admitted.has(message)) return emit(event, ...given);

    if (reply instanceof ServerResponse) reply.once('close', closeIfStopped);
    // Node has taken its own listeners off, and from 26 on this need not be the socket itself.
    else reply.on('error', () => undefined);
    let isHeard = true;
    new Http1Request(connection, message, reply, event === 'checkContinue').judge(request => {
      if (message.socket.destroyed) return undefined;
      request.handOver();
      if (event !== 'request') admitted.add(message);
      isHeard = emit(event, ...given);
      // A filter that read an empty body has used up its end.
      if (message.readableEnded) message.emit('end');
      return undefined;
    });
    return isHeard;
  };
}

export class Http1Request extends InboundRequest {
  readonly protocol: string;

  /** `reply` is the bare connection if the request is an upgrade or a CONNECT. */
  constructor(
    connection: Connection,
    private readonly message: IncomingMessage,
    readonly reply: ServerResponse | Duplex,
    private awaitsContinue = false,
    { url = '', rawHeaders }: Pick<IncomingMessage, 'url' | 'rawHeaders'> = message,
  ) {
    const flat = rawHeaders.map((text, i) => (i % 2 ? text : text.toLowerCase()));
    super(connection, message.method ?? '', url, flat);
    this.protocol = `HTTP/${message.httpVersion}`;
  }

  /** Makes the message that the application gets agree with what filters have done. */
  handOver(): void {
    const { connection, message, reply, headers } = this;
    const { url, rawHeaders } = message;
    if (!(reply instanceof ServerResponse)) {
      const sent = { url, rawHeaders };
      connection.upgrade = () => new Http1Request(connection, message, reply, false, sent);
    }
    message.url = this.target;
    const { edited } = headers;
    if (!edited) return;
    // Node builds these from as many raw headers as it parsed, so they are read before that changes.
    const { headers: fields, headersDistinct } = message;
    this.writeHeadersTo(fields);
    const kept = rawHeaders.filter(
      (_, i) => !edited.has(rawHeaders[i - (i % 2)]?.toLowerCase() ?? ''),
    );
    for (const name of edited) {
      const values = headers.all(name);
      if (values.length > 0) headersDistinct[name] = values;
      else delete headersDistinct[name];
      for (const value of values) kept.push(name, value);
    }
    message.rawHeaders = kept;
  }

  async readBody(limit: number): Promise<Body> {
    const { message, reply } = this;
    if (!hasBody(message)) return bodyOf(Buffer.alloc(0), limit);
    // Before Node 26, the body of an upgrade is not parsed, and would read as empty.
    if (!(reply instanceof ServerResponse)) throw new Error("an upgrade's body cannot be read");
    if (this.awaitsContinue) reply.writeContinue();
    this.awaitsContinue = false;
    return peek(message, limit);
  }

  onEnd(listener: (outcome: Outcome) => void): void {
    const { reply } = this;
    const { socket } = this.message;
    const ended = (): void => {
      reply.off('close', ended);
      socket.off('close', ended);
      if (!(reply instanceof ServerResponse)) return listener({});
      const error = reply.writableFinished ? undefined : new Error('The response was cut short');
      listener({ httpStatus: reply.headersSent ? reply.statusCode : undefined, error });
    };
    if (reply.destroyed || socket.destroyed) return ended();
    reply.once('close', ended);
    // A response that waits behind another is not told that its connection has closed.
    if (reply instanceof ServerResponse && !reply.socket) socket.once('close', ended);
  }

  /** An application that accepts an upgrade writes bytes, so only a refusal of one is edited. */
  protected interceptResponse(): void {
    const { reply } = this;
    if (!(reply instanceof ServerResponse)) return;
    const writeHead = reply.writeHead.bind(reply) as (...given: unknown[]) => ServerResponse;
    reply.writeHead = (status: number, ...rest: unknown[]) => {
      const text = typeof rest[0] === 'string' ? rest[0] : undefined;
      if (reply.headersSent) return writeHead(status, text);
      const given = listOf(rest.find(each => each && typeof each === 'object') ?? {});
      const earlier = listOf(reply.getHeaders());
      earlier.removeWhere(name => given.get(name) !== undefined);
      const headers = new TrackedHeaders([...earlier.flat, ...given.flat]);
      if (!this.applyResponseEdits({ status, headers })) reply.destroy();
      // A response that is only looked at goes as it was written, with the case of its names.
      if (!headers.edited) return writeHead(status, ...rest);
      // Only what an edit took away is removed, since Node takes the removal of some as an order.
      for (const name of reply.getHeaderNames()) {
        if (headers.get(name) === undefined) reply.removeHeader(name);
      }
      for (const [name] of headers.pairs()) {
        const values = headers.all(name);
        reply.setHeader(name, values.length > 1 ? values : values.join());
      }
      return writeHead(status, text);
    };
  }

  protected refuse({ httpStatus: status = 500, headers: own = [], body = '' }: Refusal): void {
    const { reply } = this;
    const headers = new HeaderList(own.flat());
    headers.set('content-length', String(Buffer.byteLength(body)));
    try {
      if (reply instanceof ServerResponse)
        return void reply.writeHead(status, headers.flat).end(body);
      if (!this.applyResponseEdits({ status, headers })) return void reply.destroy();
      headers.set('connection', 'close');
      const statusLine = `HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}\r\n`;
      reply.write(`${statusLine}${headerLines(headers.flat)}\r\n`, 'latin1');
      reply.end(body, () => reply.destroy());
    } catch {
      reply.destroy();
    }
  }
}

/** Reads headers in any form that `writeHead` takes: an object, pairs, or names and values in turn. */
function listOf(given: object): HeaderList {
  const entries: unknown[] = Array.isArray(given) ? given : Object.entries(given);
  const flat = Array.isArray(entries[0]) ? entries.flat() : entries;
  const headers = new HeaderList();
  for (let i = 0; i < flat.length; i += 2) {
    const name = String(flat[i]).toLowerCase();
    for (const value of [flat[i + 1]].flat()) headers.add(name, String(value));
  }
  return headers;
}
