// Guards Node's HTTP servers. Callers reach a node:http one by HTTP/1 or, through a bridge, by HTTP/2.
import { type IncomingMessage, maxHeaderSize, Server, ServerResponse } from 'node:http';
import {
  createServer,
  type Http2Server,
  type SecureServerOptions,
  type ServerHttp2Session,
} from 'node:http2';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { Server as TlsServer, type TLSSocket } from 'node:tls';
import { type Marked, SERVED } from '../routing/served-request';
import { isGrpcListener } from '../rpc/grpc-internals';
import { outliveStreams, ROOMY_SESSION } from '../util/http2';
import { Bridge, Pipe } from './bridge';
import type { Ends } from './caller';
import type { Connection } from './connection';
import { serveCall } from './grpc-server';
import { Http1Request, Http1Session } from './http1';
import { forHttp2, guardSession, guardStreams, type Http2Request } from './http2';
import type { Emit } from './intercept';
import { guardNodeServer, maskSocket, type Original } from './node-server';
import type { Application, ApplicationEvents } from './port';
import { BAD_REQUEST } from './request';
import { ReverseBridge } from './reverse-bridge';

/** Every event by which a request can reach the application. */
const REQUEST_EVENTS = new Set<unknown>([
  'request',
  'checkContinue',
  'checkExpectation',
  'upgrade',
  'connect',
]);
const HTTP2_OPTIONS = {
  settings: { maxConcurrentStreams: 1000, enableConnectProtocol: true },
  ...ROOMY_SESSION,
};

/** It is keyed by the socket that the application finds on a request. */
const sessions = new WeakMap<object, Http1Session>();

export function guardHttpServer(server: Server, events: ApplicationEvents): Application {
  return guardNodeServer(server, events, original => {
    const bridges = new WeakMap<Connection, Bridge>();

    function openBridge(connection: Connection): Bridge {
      const bridge = new Bridge(connection.mask ?? connection.peer, pipe =>
        deliverHttp1(server, original, connection, pipe),
      );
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
      emit: guardRequests(original.emit),
      serve(connection, protocol) {
        if (protocol === 'http2') inject(connection);
        else serveHttp1(server, original, connection);
      },
    };
  });
}

/** Under `xds-mesh/auto`, a grpc-js server of any copy comes here, as the server that it listens with. */
export function guardHttp2Server(server: Http2Server, events: ApplicationEvents): Application {
  const isGrpc = isGrpcListener(server);
  // Node keeps a server's options under a symbol, and has no other way to read this one.
  const allowsHttp1 = Object.getOwnPropertySymbols(server).some(
    key => (Reflect.get(server, key) as SecureServerOptions | undefined)?.allowHTTP1 === true,
  );
  return guardNodeServer(server, events, original => {
    if (allowsHttp1 && !(server instanceof TlsServer)) {
      // Node prepares only a secure server for HTTP/1.
      const model = new Server();
      for (const key of Reflect.ownKeys(model)) {
        if (!(key in server)) Reflect.set(server, key, Reflect.get(model, key));
      }
    }
    const emitRequest = guardRequests(original.emit);
    /** Node makes a session as soon as it is given the socket. */
    let arriving: Connection | undefined;
    /** What is to hear of the next session, whose requests have been judged as HTTP/1. */
    let bridging: ((session: ServerHttp2Session) => void) | undefined;

    function bridgeHttp1(connection: Connection, mask: Ends): void {
      const bridge = new ReverseBridge(pipe => {
        bridging = session => {
          // A session hides the socket that it has put over the pipe, but binds methods to it.
          maskSocket(session.socket.valueOf() as Socket, mask, false);
          session.prependListener('stream', stream => {
            (stream as Marked)[SERVED] = (bridge.request as Marked | undefined)?.[SERVED];
          });
        };
        maskSocket(pipe, mask, false);
        try {
          original.deliver(pipe);
        } finally {
          // If a listener threw before Node made the session, another caller's would go unjudged.
          bridging = undefined;
        }
      });
      connection.onClose(() => bridge.destroy());
      const front = new Server((request, response) => bridge.carry(request, response));
      const emit = front.emit.bind(front) as Emit;
      const guarded = guardRequests(emit);
      front.emit = (event: string, ...given: unknown[]) => guarded(event, given);
      serveHttp1(front, { emit, deliver: socket => void emit('connection', socket) }, connection);
    }

    return {
      kind: isGrpc ? 'grpc' : 'http2',
      emit(event, given) {
        if (event !== 'session') return emitRequest(event, given);
        const session = given[0] as ServerHttp2Session;
        outliveStreams(session);
        if (bridging) bridging(session);
        else if (!arriving) session.destroy();
        else guardSession(arriving, session, isGrpc ? serveCall : serveStream);
        arriving = bridging = undefined;
        return original.emit(event, session);
      },
      serve(connection, protocol) {
        const { socket } = connection;
        const isHttp2 =
          protocol === 'tls' ? (socket as TLSSocket).alpnProtocol === 'h2' : protocol === 'http2';
        if (isHttp2) {
          arriving = connection;
          connection.isGrpc = isGrpc;
          (socket as Marked)[SERVED] = { connection };
          original.deliver(forHttp2(socket));
        } else if (allowsHttp1) {
          Object.assign(socket, { alpnProtocol: 'http/1.1' });
          serveHttp1(server, original, connection);
        } else if (protocol === 'tls') connection.destroy();
        else if (connection.mask && !connection.limits.isOpaque)
          bridgeHttp1(connection, connection.mask);
        else throw new Error('it spoke HTTP/1 to an HTTP/2 server that lacks `allowHTTP1`');
      },
    };
  });
}

function serveStream(request: Http2Request, emit: () => void): undefined {
  request.writeHeaders();
  emit();
}

function serveHttp1(server: object, original: Original, connection: Connection): void {
  const { socket, limits } = connection;
  // Other proxies expect a connection to last as long as the Listener says, where Node allows 5 s.
  const isKept = limits.idleTimeoutMs !== undefined && !limits.isOpaque;
  if (isKept) Object.assign(server, { keepAliveTimeout: 0 });
  const session = new Http1Session(connection);
  sessions.set(socket, session);
  connection.establishedHttp1(session);
  // Node's own HTTP/1 servers have it so, and a TLS socket does not inherit it.
  socket.allowHalfOpen = true;
  deliverHttp1(server, original, connection, socket);
  session.watchParser();
  socket.resume();
}

/** The mesh may allow larger headers than Node does by default. It checks a lower limit itself. */
function deliverHttp1(
  server: object & { maxHeaderSize?: number | undefined },
  original: Original,
  connection: Connection,
  socket: object,
): void {
  const own = server.maxHeaderSize;
  (socket as Marked)[SERVED] = { connection };
  // Node reads it once for each connection.
  server.maxHeaderSize = own ?? Math.max(maxHeaderSize, connection.limits.maxHeaderBytes ?? 0);
  original.deliver(socket);
  server.maxHeaderSize = own;
}

/** Gives an `emit` that passes on an HTTP/1 request only once its guard has passed it. */
function guardRequests(emit: Emit): (event: string | symbol, given: unknown[]) => boolean {
  return (event, given) => {
    // Node has refused that request, which no guard has seen.
    if (event === 'dropRequest') return false;
    if (!REQUEST_EVENTS.has(event)) return emit(event, ...given);
    const message = given[0] as IncomingMessage & Marked;
    const reply = given[1] as ServerResponse | Duplex;
    // A listener for another event may well emit `request` for one that has passed.
    if (message[SERVED]) return emit(event, ...given);
    const socket: object = message.socket;
    if (socket instanceof Pipe) {
      // What comes over a bridge was judged as a stream.
      message[SERVED] = socket.request;
      // Node's client has added that, where a sidecar sends none.
      if (socket.request?.connection.mask && !socket.request.upgrade)
        delete message.headers.connection;
      socket.response = reply instanceof ServerResponse ? reply : undefined;
    }
    const session = sessions.get(socket);
    if (!session) return emit(event, ...given);
    // Node has taken its own listeners off, and from 26 on this need not be the socket itself.
    if (!(reply instanceof ServerResponse)) reply.on('error', () => undefined);
    const awaitsContinue = event === 'checkContinue';
    session.receive(
      new Http1Request(session.connection, message, reply, awaitsContinue),
      request => {
        if (message.socket.destroyed) return undefined;
        request.handOver();
        return void emit(event, ...given);
      },
    );
    return true;
  };
}
