// Holds an application's socket until the mesh has said where it goes, and then takes it there.
import { type BlockList, isIP, Socket, type TcpSocketConnectOpts } from 'node:net';
import { TLSSocket } from 'node:tls';
import type { Mesh } from '../client/mesh';
import { Outbound } from '../outbound';
import { canonicalHost, isLoopback } from '../resources/address';
import type { Dialled } from '../resources/model/destination';
import type { Inspected } from '../resources/model/listener';
import { type Chunk, MeshSocket, type SocketEnds, socketError } from '../upstream/mesh-socket';
import { XdsError } from '../util/errors';
import type { Lookup } from './dialled';
import { standInOf } from './dns';
import { relayTo } from './relay';
import type { ConnectOptions } from './sockets';

/** One call of `connect`. */
interface Call {
  readonly socket: Socket;
  readonly options: ConnectOptions;
  readonly lookup: Lookup;
  readonly dialled: Dialled;
  /** It is Node's own `connect`. */
  readonly native: (socket: Socket, options: TcpSocketConnectOpts) => Socket;
}

/** An application's own socket, for as long as the mesh carries it. */
class AdoptedSocket extends MeshSocket {
  override connect(...given: unknown[]): this {
    if (!this.destroyed) return super.connect(...given);
    Object.setPrototypeOf(this, Socket.prototype);
    return Reflect.apply(Reflect.get(this, 'connect'), this, given) as this;
  }

  /** Node's own socket calls this on `connect`, with a write that was made while it waited. */
  _writeGeneric(isList: boolean, data: unknown, encoding: BufferEncoding, done: () => void): void {
    this._writev(isList ? (data as Chunk[]) : [{ chunk: data as Buffer, encoding }], done);
  }
}

export function redirect(call: Call, mesh: Mesh, waitMs: number): void {
  const { socket, options } = call;
  const outbound = Outbound.forCaptured(mesh);
  const dialled =
    socket instanceof TLSSocket ? { ...call.dialled, inspected: helloOf(options) } : call.dialled;
  let isAdoptable: boolean | undefined;
  const hold = (): boolean => (isAdoptable ??= markConnecting(call));
  const isKnown = outbound.find(dialled, socket, waitMs, found => {
    if (found === 'outside') {
      const to = fromLoopbackIfOwn(call, mesh.env.podAddress);
      return isAdoptable === undefined ? void call.native(socket, to) : connectNatively(call, to);
    }
    const adopts = hold();
    if (found instanceof XdsError) {
      return void setImmediate(() => socket.destroy(socketError(found, 'connect')));
    }
    const remoteAddress = dialled.address ?? call.lookup.addresses[0]?.address ?? dialled.host;
    const { podAddress: localAddress } = mesh.env;
    const ends = { remoteAddress, remotePort: dialled.port, ...(localAddress && { localAddress }) };
    const dial = (): Socket =>
      call.native(new Socket({ allowHalfOpen: true }).setNoDelay(), options);
    unlessRefused(call, () => {
      const carrier = adopts ? adopt(call) : relay(call, ends);
      outbound.carry(carrier.open(ends), found, dial);
    });
  });
  if (!isKnown) hold();
}

/** A pod's call to its own address meets no sidecar. Our ports know it by its source, as they cannot by its end. */
function fromLoopbackIfOwn(
  { options, lookup }: Call,
  podAddress: string | undefined,
): ConnectOptions {
  const hosts = isIP(options.host) ? [options.host] : lookup.addresses.map(each => each.address);
  const addresses = hosts.map(canonicalHost);
  if (!podAddress || !addresses.includes(podAddress)) return options;
  // No other pod can be reached from loopback, and a headless Service's name may stand for several.
  if (addresses.some(address => address !== podAddress && !isLoopback(address))) return options;
  return { ...options, localAddress: isIP(podAddress) === 6 ? '::1' : '127.0.0.1' };
}

function adopt(call: Call): MeshSocket {
  process.nextTick(announceLookup, call);
  return Object.setPrototypeOf(call.socket, AdoptedSocket.prototype) as MeshSocket;
}

function relay(call: Call, ends: SocketEnds): MeshSocket {
  return relayTo(call.socket, ends, to => {
    announceLookup(call);
    if (!call.socket.destroyed) connectNatively(call, to);
  });
}

/** An application keeps its users' URLs from inner hosts by a `lookup` or a `blockList`, which Node would obey. */
function unlessRefused(call: Call, proceed: () => void): void {
  const { socket, options, lookup } = call;
  const blockList = Reflect.get(socket, 'blockList') as BlockList | undefined;
  if (!blockList && !lookup.isOwn) return proceed();
  let hasClosed = false;
  const closed = (): void => void (hasClosed = true);
  const decide = (isRefused: boolean): void => {
    socket.off('close', closed);
    if (hasClosed || socket.destroyed) return;
    // Node reports the error that the lookup gave, and dials nothing.
    if (isRefused) return connectNatively(call, options);
    const blocked = [options.host, ...lookup.addresses.map(({ address }) => address)].find(
      address => isIP(address) && blockList?.check(address, isIP(address) === 6 ? 'ipv6' : 'ipv4'),
    );
    if (!blocked) return proceed();
    const error = new Error(`IP(${blocked}) is blocked by net.BlockList`);
    socket.destroy(Object.assign(error, { code: 'ERR_IP_BLOCKED' }));
  };
  socket.once('close', closed);
  void lookup.refuses().then(isRefused => process.nextTick(decide, isRefused));
}

/** Clients time the lookup of a name by this event, and some check the address that it gives. */
function announceLookup({ socket, options: { host }, lookup }: Call): void {
  if (socket.destroyed || socket.listenerCount('lookup') === 0 || isIP(host)) return;
  const known = lookup.addresses.map(({ address }) => address);
  for (const address of known.length > 0 ? known : [standInOf(canonicalHost(host))]) {
    socket.emit('lookup', null, address, isIP(address), host);
  }
}

/** Has a socket keep what it is told until it is connected. Gives whether it can be adopted. */
function markConnecting({ socket, options, native }: Call): boolean {
  const isFresh = !socket.destroyed && !Reflect.get(socket, '_handle');
  const isAdoptable = isFresh && isPlain(socket);
  // A lookup that never answers gives a socket its handle, and leaves it connecting.
  if (!isAdoptable && (isFresh || socket.destroyed)) {
    native(socket, { port: options.port, host: 'mesh.invalid', lookup: () => undefined });
  }
  Object.assign(socket, { connecting: true, _host: options.host });
  return isAdoptable;
}

/** A subclass would lose its methods, and Node fills the buffer of `onread` from a descriptor. */
function isPlain(socket: Socket): boolean {
  const isOwnBuffer = (key: symbol): unknown =>
    key.description === 'kBuffer' && Reflect.get(socket, key);
  return (
    Object.getPrototypeOf(socket) === Socket.prototype &&
    !Object.getOwnPropertySymbols(socket).some(isOwnBuffer)
  );
}

function connectNatively({ socket, native }: Call, options: TcpSocketConnectOpts): void {
  // Node resets a stream as it makes its handle, and would forget an `end` that came while we waited.
  const hasEnded = socket.writableEnded;
  if (hasEnded) Object.assign(socket, { _undestroy: () => undefined });
  try {
    native(socket, options);
  } catch (error) {
    socket.destroy(error as Error);
  }
  if (hasEnded) Reflect.deleteProperty(socket, '_undestroy');
}

/** What its ClientHello will say. */
function helloOf({ servername = '', ALPNProtocols: protocols }: ConnectOptions): Inspected {
  const applicationProtocols = Array.isArray(protocols) ? protocols.map(String) : [];
  return {
    serverName: String(servername).toLowerCase(),
    transportProtocol: 'tls',
    applicationProtocols,
  };
}
