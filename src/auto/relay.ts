// Joins a socket that needs a descriptor, as a TLS socket does, to a MeshSocket.
import {
  type AddressInfo,
  createServer,
  isIP,
  type Socket,
  type TcpSocketConnectOpts,
} from 'node:net';
import { OWN_LISTEN } from '../inbound/served-port';
import { MeshSocket, type SocketEnds } from '../upstream/mesh-socket';

const LOOPBACK = '127.0.0.1';

/**
 * Gives the MeshSocket that will carry the bytes of `socket`. Once that is connected, `connect` is to
 * take `socket` to a port of loopback, which is open only until then and takes no other caller.
 */
export function relayTo(
  socket: Socket,
  ends: SocketEnds,
  connect: (to: TcpSocketConnectOpts) => void,
): MeshSocket {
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
    const { localPort } = socket;
    const own = [...callers].find(
      it => it.remotePort === localPort && it.remoteAddress === LOOPBACK,
    );
    if (!own) return;
    callers.delete(own);
    stopListening();
    own.pipe(carrier.unref()).pipe(own);
    holdWhileBehind(own, socket);
    // The application may close its socket while its last bytes are still on their way through us.
    own.once('close', hadError => (hadError ? carrier.resetAndDestroy() : carrier.destroySoon()));
    own.once('end', () =>
      socket.destroyed ? carrier.destroySoon() : socket.once('close', () => carrier.destroySoon()),
    );
    carrier.once('close', hadError => (hadError ? own.destroy() : own.destroySoon()));
  }
  const fail = (error: Error): void => void socket.destroy(error);
  carrier.on('error', fail).once('connect', () => {
    const options = { host: LOOPBACK, port: 0, exclusive: true, [OWN_LISTEN]: true };
    server.on('error', fail).listen(options, () => {
      const { port } = server.address() as AddressInfo;
      if (socket.destroyed) return void server.close();
      disguise(socket, { ...ends, remoteAddress: carrier.remoteAddress ?? ends.remoteAddress });
      connect({ host: LOOPBACK, port });
    });
  });
  socket.once('connect', join).once('close', abandon);
  return carrier;
}

/**
 * The system would send what a socket has written after its process had ended, but here the process
 * must pass it on. So `reader` keeps the process alive until it has read all that `writer` has sent.
 */
function holdWhileBehind(reader: Socket, writer: Socket): void {
  type Handle = { readonly bytesWritten: number; readonly _parent?: Handle } | null;
  let sent = 0;
  const update = (): void => {
    // A TLS socket counts its plain text, and the handle beneath it what the reader will get.
    const handle = Reflect.get(writer, '_handle') as Handle;
    sent = (handle?._parent ?? handle)?.bytesWritten ?? sent;
    if (reader.bytesRead < sent) reader.ref();
    else reader.unref();
  };
  const write = Reflect.get(writer, '_writeGeneric') as (...given: unknown[]) => unknown;
  Reflect.set(writer, '_writeGeneric', (...given: unknown[]) => {
    const done = given.pop() as (error?: Error) => void;
    return write.call(writer, ...given, (error?: Error) => {
      update();
      done(error);
    });
  });
  writer.once('close', () => Reflect.deleteProperty(writer, '_writeGeneric'));
  reader.on('data', update);
}

/** The application sees where its connection leads, and not the port that relays it. */
function disguise(socket: Socket, ends: SocketEnds): void {
  const { localAddress } = ends;
  const address = localAddress && {
    address: () => ({
      address: localAddress,
      family: `IPv${isIP(localAddress)}`,
      port: socket.localPort,
    }),
  };
  for (const [name, value] of Object.entries({ ...ends, ...address })) {
    Object.defineProperty(socket, name, { value, configurable: true });
    socket.once('close', () => Reflect.deleteProperty(socket, name));
  }
}
