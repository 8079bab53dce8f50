// A caller's connection to a gateway, and the server that holds it.
import type { Server, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { GatewaySettings, HttpSettings } from '../../resources/model/http-settings';
import type { Environment } from '../../util/environment';
import { serverOf } from './incoming';

/** A connection is not read while this many of its requests wait for their turn. */
const MAX_WAITING = 32;

interface Exchange {
  abort(reason: string): void;
}

/** This is a gateway, which has no tunnels once it is closed. */
interface Owner {
  readonly tunnels: unknown;
}

const connections = new WeakMap<Socket, CallerConnection>();

export class CallerConnection {
  /** Node tells a response that its connection has closed only once it is that response's turn. */
  readonly unfinished = new Set<Exchange>();
  private waiting = 0;
  private requests = 0;
  /** When its first request came, and its share of `max_connection_duration_jitter`. */
  private since: { readonly time: number; readonly draw: number } | undefined;
  private settings: HttpSettings | undefined;

  static of(socket: Socket): CallerConnection {
    let connection = connections.get(socket);
    if (!connection) connections.set(socket, (connection = new CallerConnection(socket)));
    return connection;
  }

  private constructor(private readonly socket: Socket) {
    socket.once('close', () => {
      for (const exchange of this.unfinished) exchange.abort('The caller disconnected');
    });
    // Node resumes a socket after each request that it parses.
    socket.on('resume', () => {
      if (this.waiting >= MAX_WAITING) socket.pause();
    });
  }

  /**
   * Pipelined requests are served one at a time, as in Envoy. A connection would otherwise take as
   * many of a cluster's connections as it liked, and a write could overtake the one before it.
   */
  inTurn(res: ServerResponse, serve: () => void): void {
    if (res.socket) return serve();
    if (++this.waiting >= MAX_WAITING) this.socket.pause();
    res.once('socket', () => {
      if (this.waiting-- === MAX_WAITING) this.socket.resume();
      // Node goes on to flush the response, and would finish it twice if it had ended by then.
      process.nextTick(serve);
    });
  }

  /** Applies the Listener to the connection, and counts a request. Gives false for the last one. */
  admit(settings: HttpSettings, owner: Owner, { clock, random }: Environment): boolean {
    const { socket } = this;
    const { gateway, connection } = settings;
    if (this.settings !== settings) {
      this.settings = settings;
      if (connection?.keepalive) socket.setKeepAlive(true, connection.keepalive.timeMs);
      const server = serverOf(socket);
      if (server) tuneServer(server, owner, gateway);
    }
    if (++this.requests >= (gateway?.maxRequestsPerConnection || Infinity)) return false;
    if (!gateway?.maxConnectionMs) return true;
    const { time, draw } = (this.since ??= { time: clock.now(), draw: random() });
    const jitter = draw * (gateway.maxConnectionJitter ?? 0);
    return clock.now() - time < gateway.maxConnectionMs * (1 + jitter);
  }
}

/** The settings that act before a request reaches any handler, by the server's names for them. */
const SERVER_SETTINGS = {
  headersTimeout: 'requestHeadersTimeoutMs',
  keepAliveTimeout: 'idleTimeoutMs',
  maxHeaderSize: 'maxHeaderBytes',
} as const;

type ServerSetting = keyof typeof SERVER_SETTINGS;
type Tunable = Partial<Record<ServerSetting, number | undefined>> & Pick<Server, 'requestTimeout'>;

/** What each gateway of a server asks of it, and the server's own values of what is replaced. */
const tunings = new WeakMap<
  Server,
  { asked: Map<Owner, GatewaySettings | undefined>; own: Map<string, number | undefined> }
>();

/** A server takes the strictest value that its gateways' Listeners have, and else keeps its own. */
function tuneServer(server: Server, owner: Owner, settings: GatewaySettings | undefined): void {
  let tuning = tunings.get(server);
  if (!tuning) tunings.set(server, (tuning = { asked: new Map(), own: new Map() }));
  const { asked, own } = tuning;
  if (asked.has(owner) && asked.get(owner) === settings) return;
  for (const other of asked.keys()) if (!other.tunnels) asked.delete(other);
  asked.set(owner, settings);
  const target: Tunable = server;
  for (const name of Object.keys(SERVER_SETTINGS) as ServerSetting[]) {
    const values = [...asked.values()].flatMap(each => each?.[SERVER_SETTINGS[name]] || []);
    if (values.length > 0) {
      if (!own.has(name)) own.set(name, target[name]);
      // Node would swap the two if `headersTimeout` were the longer.
      const most = (name === 'headersTimeout' && target.requestTimeout) || 2 ** 30;
      target[name] = Math.ceil(Math.min(most, ...values));
    } else if (own.has(name)) {
      target[name] = own.get(name);
      own.delete(name);
    }
  }
}
