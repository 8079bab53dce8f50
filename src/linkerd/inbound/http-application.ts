import { type IncomingMessage, type Server, ServerResponse, STATUS_CODES } from 'node:http';
import { createServer } from 'node:http2';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { outliveStreams } from '../../util/http2-session';
import type { Application, Gatekeeper } from './application';
import { Bridge } from './bridge';
import { type Connection, identities } from './connection';
import { BAD_REQUEST } from './guard';
import { Pipe } from './pipe';
import type { Answer } from './policy';
import { InboundRequest } from './request';
import { judgeStreams, ORIGINAL_PROTOCOL } from './streams';
import { tapResponse } from './tapping';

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

/**
 * The server listens for itself, so its timeouts, limits and `address()` work as ever. Its `emit`
 * is replaced, which puts the policy before all listeners, however late they are added.
 */
export function httpApplication(server: Server, port: Gatekeeper): Application {
  const emit = server.emit.bind(server) as (event: string, ...given: unknown[]) => boolean;
  const close = server.close.bind(server);
  const connections = new WeakMap<object, Connection>();
  const bridges = new WeakMap<Connection, Bridge>();
  /** Those admitted by another event, whose listener may well emit `request` for them. */
  const admitted = new WeakSet<IncomingMessage>();

  function bridgeOf(connection: Connection): Bridge {
    const bridge = new Bridge(connection.caller.peer, pipe => {
      identities.set(pipe, connection.caller.identity);
      emit('connection', pipe);
    });
    bridges.set(connection, bridge);
    connection.session?.once('close', () => bridge.destroy());
    return bridge;
  }

  const http2 = createServer(HTTP2_OPTIONS).on('session', outliveStreams);
  const inject = judgeStreams(http2, port, (stream, headers, request, connection) => {
    const path = headers[':path'];
    // Node would send `delete`, which no route for DELETE has matched, in capitals.
    if (!path || /^CONNECT$|[a-z]/.test(request.method)) return BAD_REQUEST;
    try {
      (bridges.get(connection) ?? bridgeOf(connection)).carry(stream, request, path);
      return undefined;
    } catch {
      return BAD_REQUEST;
    }
  });

  function admits(message: IncomingMessage, reply: ServerResponse | Duplex): boolean {
    const connection = connections.get(message.socket);
    if (!connection) {
      // What comes over a bridge was judged as a stream.
      const { socket } = message as { socket: unknown };
      if (socket instanceof Pipe && reply instanceof ServerResponse) socket.response = reply;
      return true;
    }
    const { method = '', url = '', rawHeaders, headers } = message;
    const request = new InboundRequest(method, url, [...rawHeaders]);
    request.set(ORIGINAL_PROTOCOL);
    const answer = port.judge(request, connection);
    const tap = port.tap(request, connection);
    if (reply instanceof ServerResponse) {
      if (tap) tapResponse(reply, tap);
      if (answer) reply.writeHead(answer.httpStatus, headersOf(answer)).end();
      reply.once('close', closeIfStopped);
    } else {
      if (answer) tap?.response(answer.httpStatus, () => []);
      if (tap) reply.once('close', () => tap.end({}));
      // Node has taken its own listeners off, and from 26 on this need not be the socket itself.
      if (answer) reply.on('error', () => undefined).end(headOf(answer), () => reply.destroy());
      else connection.upgrade = new InboundRequest(method, url, rawHeaders);
    }
    if (answer || request.edited.size === 0) return !answer;
    // Node builds these from as many raw headers as it parsed, so they are read before that
    // changes.
    const { headersDistinct } = message;
    request.writeTo(headers);
    for (const name of request.edited) {
      if (Object.hasOwn(headers, name)) headersDistinct[name] = request.all(name);
      else delete headersDistinct[name];
    }
    message.rawHeaders = request.raw;
    return true;
  }

  function closeIfStopped(): void {
    if (!server.listening) server.closeIdleConnections();
  }

  server.emit = (event: string, ...given: unknown[]): boolean => {
    if (event === 'connection') port.accept(given[0] as Socket);
    else if (!REQUEST_EVENTS.has(event)) return emit(event, ...given);
    else {
      const [message, reply] = given as [IncomingMessage, Duplex];
      if (!admitted.has(message) && !admits(message, reply)) return true;
      if (event !== 'request') admitted.add(message);
      return emit(event, ...given);
    }
    return true;
  };
  server.close = callback => {
    close(callback);
    port.stopped();
    return server;
  };

  return {
    listener: server,
    serve(connection, protocol) {
      if (protocol === 'http2') return inject(connection);
      connections.set(connection.socket, connection);
      emit('connection', connection.socket);
      connection.socket.resume();
    },
    close: () => void (server.listening && close()),
    release: () => void Object.assign(server, { emit, close }),
  };
}

const headersOf = ({ location }: Answer): Record<string, string> => ({
  'content-length': '0',
  ...(location && { location }),
});

function headOf(answer: Answer): string {
  const lines = Object.entries(headersOf(answer)).map(([name, value]) => `${name}: ${value}\r\n`);
  const { httpStatus } = answer;
  return `HTTP/1.1 ${httpStatus} ${STATUS_CODES[httpStatus] ?? ''}\r\n${lines.join('')}connection: close\r\n\r\n`;
}
