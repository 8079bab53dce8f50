// Every client library opens its connections by `net.Socket.prototype.connect`, so that is where the
// way out begins. A connection that stays outside the mesh is Node's own, and is never seen again.
import dns, { type LookupAddress } from 'node:dns';
import { isIP, type LookupFunction, Socket, type TcpSocketConnectOpts } from 'node:net';
import type { Mesh } from '../client/mesh';
import { canonicalHost, formatAddress, isLoopback } from '../resources/address';
import type { Dialled } from '../resources/model/destination';
import { holdProcess } from '../util/clock';
import { lazy } from '../util/descriptors';
import { direct, isDirect, isExempt } from '../util/direct';
import { isStandIn, nameOf, watchLookups } from './dns';
import type { Settings } from './settings';

type Rules = Settings['outbound'];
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

  Socket.prototype.connect = function connect(this: Socket, ...given: unknown[]): Socket {
    const [asked, listener] = readArguments(given);
    if (!asked || isLoopback(canonicalHost(asked.host))) return original.apply(this, given);
    const host = isStandIn(asked.host) ? (nameOf(asked.host) as string) : asked.host;
    const lookup = new Lookup({ ...asked, host });
    const options = { ...asked, host, lookup: lookup.replay };
    if (listener) this.once('connect', listener);
    const dialled = isDirect(options) ? undefined : toDialled(options, lookup, rules, mesh);
    if (!dialled) return original.call(this, options);
    const native = (socket: Socket, to: TcpSocketConnectOpts): Socket => original.call(socket, to);
    redirection().redirect({ socket: this, options, dialled, native }, mesh(), rules.waitMs);
    return this;
  };

  watchLookups(async host => {
    if (rules.isExcluded(host, 0)) return false;
    if (rules.isIncluded) return rules.isIncluded(host, 0);
    // Node's own lookup keeps the process alive until it has answered.
    const hold = holdProcess();
    try {
      return (await mesh().provider.knowsHost?.(host, AbortSignal.timeout(rules.waitMs))) === true;
    } catch {
      return false;
    } finally {
      hold.cancel();
    }
  });
}

/** Gives no options for a Unix socket, for the default host, or for arguments that Node will refuse. */
function readArguments(given: unknown[]): [ConnectOptions | undefined, (() => void) | undefined] {
  // `net.connect` passes its arguments on as one array.
  const list = Array.isArray(given[0]) ? (given[0] as unknown[]) : given;
  const [first, second] = list;
  const isObject = typeof first === 'object' && first !== null;
  const options = (isObject ? first : { port: first, host: second }) as Partial<ConnectOptions>;
  const { host, path } = options;
  const port = ['string', 'number'].includes(typeof options.port) ? Number(options.port) : 0;
  const isTcp = !path && typeof host === 'string' && host !== '';
  const last = list.at(-1);
  if (!isTcp || !Number.isInteger(port) || port < 1 || port > 65535) return [undefined, undefined];
  return [
    { ...options, host, port },
    typeof last === 'function' ? (last as () => void) : undefined,
  ];
}

/** Gives undefined if the rules alone keep the connection outside the mesh. */
function toDialled(
  options: ConnectOptions,
  lookup: Lookup,
  { isExcluded, isIncluded }: Rules,
  mesh: () => Mesh,
): Dialled | undefined {
  const { port } = options;
  const given = canonicalHost(options.host);
  const name = isIP(given) ? nameOf(given) : undefined;
  const hosts = name ? [name, given] : [given];
  if (hosts.some(host => isExcluded(host, port) || isExempt(host, port))) return undefined;
  const included = isIncluded && hosts.find(host => isIncluded(host, port));
  if (isIncluded && !included) return undefined;
  const hostPort = included && formatAddress(included, port).replace(/:80$/, '');
  let hasExcluded = false;
  return {
    host: name ?? given,
    port,
    address: name && given,
    target: hostPort ? mesh().provider.targetOfHost(hostPort) : undefined,
    async resolve() {
      const addresses = (await lookup.find()).map(({ address }) => canonicalHost(address));
      hasExcluded = addresses.some(address => isExcluded(address, port));
      return hasExcluded ? [] : addresses;
    },
    isExcluded: () => hasExcluded,
  };
}

/** One connection's lookup. If the mesh has judged its answer, no other answer may be dialled. */
class Lookup {
  private answer: Promise<LookupAddress[]> | undefined;

  constructor(private readonly options: ConnectOptions) {}

  /** Gives nothing if the lookup fails. */
  find(): Promise<LookupAddress[]> {
    const { host, family = 0, hints = family ? 0 : dns.ADDRCONFIG } = this.options;
    return this.ask(host, { family, hints }).catch(() => []);
  }

  /** It is the `lookup` of Node's own `connect`. */
  readonly replay: LookupFunction = (host, options, done) => {
    this.ask(host, options).then(
      found => {
        const { address, family } = found[0] as LookupAddress;
        process.nextTick(done, null, ...(options.all ? [found] : [address, family]));
      },
      (error: unknown) => process.nextTick(done, error),
    );
  };

  private ask(host: string, options: dns.LookupOptions): Promise<LookupAddress[]> {
    const { lookup = dns.lookup as LookupFunction } = this.options;
    return (this.answer ??= new Promise((resolve, reject) => {
      lookup(host, direct({ ...options, all: true }), (error, found, family = 0) => {
        if (error) return reject(error);
        // The application's `lookup` may give one address whatever it is asked, or call `dns.lookup`.
        const all = Array.isArray(found) ? found : [{ address: found, family }];
        if (all.length > 0 && !all.some(({ address }) => isStandIn(address))) return resolve(all);
        const details = { code: dns.NOTFOUND, syscall: 'getaddrinfo', hostname: host };
        reject(Object.assign(new Error(`getaddrinfo ENOTFOUND ${host}`), details));
      });
    }));
  }
}
