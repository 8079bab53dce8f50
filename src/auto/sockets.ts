// Every client library opens its connections by `net.Socket.prototype.connect`, so that is where the
// way out begins. A connection that stays outside the mesh is Node's own, and is never seen again.
import { Socket, type TcpSocketConnectOpts } from 'node:net';
import type { Mesh } from '../client/mesh';
import { canonicalHost, isLoopback } from '../resources/address';
import { holdProcess } from '../util/clock';
import { lazy } from '../util/descriptors';
import { isDirect } from '../util/direct';
import { Lookup, type Rules, toDialled } from './dialled';
import { isStandIn, nameOf, watchLookups } from './dns';

type Connect = (this: Socket, ...given: unknown[]) => Socket;

export type ConnectOptions = TcpSocketConnectOpts & {
  readonly host: string;
  readonly path?: unknown;
  readonly servername?: string;
  readonly ALPNProtocols?: unknown;
};

const redirection = lazy(() => require('./redirect') as typeof import('./redirect'));

export function captureSockets(mesh: () => Mesh, rules: Rules): void {
  const original = Reflect.get(Socket.prototype, 'connect') as Connect;
  const native = (socket: Socket, to: TcpSocketConnectOpts): Socket => original.call(socket, to);

  Socket.prototype.connect = function connect(this: Socket, ...given: unknown[]): Socket {
    // `net.connect` passes its arguments on as one array.
    const list = Array.isArray(given[0]) ? (given[0] as unknown[]) : given;
    const asked = readOptions(list);
    if (!asked || isLoopback(canonicalHost(asked.host))) return original.apply(this, given);
    const host = isStandIn(asked.host) ? (nameOf(asked.host) as string) : asked.host;
    const lookup = new Lookup(host, asked);
    const options = { ...asked, host, port: Number(asked.port), lookup: lookup.replay };
    const listener = list.at(-1);
    if (typeof listener === 'function') this.once('connect', listener as () => void);
    const dialled =
      !isDirect(asked) && toDialled(canonicalHost(host), options.port, lookup, rules, mesh);
    if (!dialled) return native(this, options);
    redirection().redirect(
      { socket: this, options, lookup, dialled, native },
      mesh(),
      rules.waitMs,
    );
    return this;
  };

  watchLookups(async host => {
    if (rules.isExcluded(host, 0)) return false;
    if (rules.isIncluded) return rules.isIncluded(host, 0);
    // Node's own lookup keeps the process alive until it has answered.
    const hold = holdProcess();
    try {
      return await mesh().provider.knowsHost(host, AbortSignal.timeout(rules.waitMs));
    } catch {
      return false;
    } finally {
      hold.cancel();
    }
  });
}

/** Gives undefined for a Unix socket, for the default host, or for arguments that Node will refuse. */
function readOptions([first, second]: unknown[]): ConnectOptions | undefined {
  const isObject = typeof first === 'object' && first !== null;
  const options = (isObject ? first : { port: first, host: second }) as Partial<ConnectOptions>;
  const { host, path, lookup } = options;
  const port = ['string', 'number'].includes(typeof options.port) ? Number(options.port) : 0;
  const isTcp = !path && typeof host === 'string' && host !== '';
  const isValid =
    Number.isInteger(port) &&
    port > 0 &&
    port <= 65535 &&
    (lookup == null || typeof lookup === 'function');
  return isTcp && isValid ? (options as ConnectOptions) : undefined;
}
