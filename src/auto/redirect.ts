// Holds an application's socket until the mesh has said where it goes, and then takes it there.
import { type AddressInfo, createServer, Socket, type TcpSocketConnectOpts } from 'node:net';
import { TLSSocket } from 'node:tls';
import type { Mesh } from '../client/mesh';
import { Outbound } from '../outbound';
import type { Dialled } from '../resources/model/destination';
import type { Inspected } from '../resources/model/listener';
import { type Chunk, MeshSocket, type SocketEnds, socketError } from '../upstream/mesh-socket';
import { XdsError } from '../util/errors';
import type { ConnectOptions } from './sockets';

const LOOPBACK = '127.0.0.1';

/** One call of `connect`. */
interface Call {
  readonly socket: Socket;
  readonly options: ConnectOptions;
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
  const outbound = Outbound.of(mesh);
  const dialled =
    socket instanceof TLSSocket ? { ...call.dialled, inspected: helloOf(options) } : call.dialled;
  let isAdoptable: boolean | undefined;
  const hold = (): boolean => (isAdoptable ??= markConnecting(call));
  const isKnown = outbound.find(dialled, socket, waitMs, found => {
    if (found === 'outside') {
      return isAdoptable === undefined
        ? void call.native(socket, options)
        : connectNatively(call, options);
    }
    const adopts = hold();
    if (found instanceof XdsError) {
      return void setImmediate(() => socket.destroy(socketError(found, 'connect')));
    }
    const ends = { remoteAddress: dialled.address ?? dialled.host, remotePort: dialled.port };
    const carrier = adopts
      ? (Object.setPrototypeOf(socket, AdoptedSocket.prototype) as MeshSocket)
      : relayTo(call, ends);
    const dial = (): Socket =>
      call.native(new Socket({ allowHalfOpen: true }).setNoDelay(), options);
    outbound.carry(carrier.open(ends), found, dial);
  });
  if (!isKnown) hold();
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

/**
 * Gives a socket that carries the bytes of one which needs a descriptor, as a TLS socket does. The
 * two are joined over loopback, by a port that is open only until then and takes no other caller.
 */
function relayTo(call: Call, ends: SocketEnds): MeshSocket {
  const { socket } = call;
  const carrier = new MeshSocket({ allowHalfOpen: true });
  const callers = new Set<Socket>();
  const server = createServer({ allowHalfOpen: true, noDelay: true }, caller => {
    callers.add(caller.on('error', () => caller.destroy()).unref());
    join();
  });
  const stopListening = (): void => {
    server.close();
    for (const caller of callers) caller.destroy();
    socket.off('connect', join).off('close', abandon);
  };
  const abandon = (): void => {
    stopListening();
    carrier.destroy();
  };
  function join(): void {
    if (socket.connecting) return;
    const { localAddress, localPort } = socket;
    const own = [...callers].find(
      it => it.remotePort === localPort && it.remoteAddress === localAddress,
    );
    if (!own) return;
    callers.delete(own);
    stopListening();
    own.pipe(carrier.unref()).pipe(own);
    // The application may close its socket while its last bytes are still on their way through us.
    own.once('close', hadError => (hadError ? carrier.resetAndDestroy() : carrier.destroySoon()));
    own.once('end', () =>
      socket.destroyed ? carrier.destroySoon() : socket.once('close', () => carrier.destroySoon()),
    );
    carrier.once('close', hadError => (hadError ? own.destroy() : own.destroySoon()));
  }
  const fail = (error: Error): void => void socket.destroy(error);
  carrier.on('error', fail).once('connect', () => {
    server.on('error', fail).listen({ host: LOOPBACK, port: 0, exclusive: true }, () => {
      const { port } = server.address() as AddressInfo;
      if (socket.destroyed) return void server.close();
      disguise(socket, { ...ends, remoteAddress: carrier.remoteAddress ?? ends.remoteAddress });
      connectNatively(call, { host: LOOPBACK, port });
    });
  });
  socket.once('connect', join).once('close', abandon);
  return carrier;
}

/** The application sees where its connection leads, and not the port that relays it. */
function disguise(socket: Socket, ends: SocketEnds): void {
  for (const [name, value] of Object.entries(ends)) {
    Object.defineProperty(socket, name, { value, configurable: true });
    socket.once('close', () => Reflect.deleteProperty(socket, name));
  }
}
