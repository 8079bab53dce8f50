// The way in: each server that listens on a TCP address other than loopback is served as by `serve`.
import { type AddressInfo, type ListenOptions, Server, type Socket } from 'node:net';
import type { Mesh } from '../client/mesh';
import type { Emit } from '../inbound/node-server';
import { OWN_LISTEN, type ServedPort } from '../inbound/served-port';
import { canonicalHost, formatAddress, isLoopbackIp } from '../resources/address';
import { messageOf, XdsError } from '../util/errors';
import type { Settings } from './settings';

type Rules = Settings['inbound'];

/** Each server's last port. It guards the connections that are left when the server closes. */
const ports = new WeakMap<Server, ServedPort>();
/** Each stops the wait for a server to be bound. A `listen` that fails leaves one behind. */
const waits = new WeakMap<Server, () => void>();

/**
 * Node's own `listen` reads the arguments and binds, so its errors and `address()` are as ever. Only
 * the bound address says for sure what a name, a descriptor or a handle was.
 */
export function captureServers(mesh: () => Mesh, rules: Rules): void {
  const listen = Reflect.get(Server.prototype, 'listen') as (...given: unknown[]) => Server;
  Server.prototype.listen = function (this: Server, ...given: unknown[]): Server {
    const wasListening = this.listening;
    listen.apply(this, given);
    if (wasListening) return this;
    waits.get(this)?.();
    const options = Object(given[0]) as ListenOptions;
    if (OWN_LISTEN in options) return this;
    const hasHost = Boolean(options.host ?? (typeof given[1] === 'string' && given[1]));
    whenBound(this, announce => {
      const address = this.address();
      const isInMesh = isExposed(address) && !rules.isExcluded(address.port);
      release(this, isInMesh);
      if (!isInMesh) return announce();
      // With no host, Node listens on `::`, which Listeners know as 0.0.0.0.
      const host = hasHost || address.address !== '::' ? address.address : undefined;
      serve(this, { host, port: address.port }, { mesh, rules, announce });
    });
    return this;
  };
}

/** Whether it is a TCP address that another machine could call. */
function isExposed(address: ReturnType<Server['address']>): address is AddressInfo {
  if (typeof address !== 'object' || address?.port === undefined) return false;
  return !isLoopbackIp(canonicalHost(address.address));
}

/** Calls `bound` before anything hears of the server or its callers. `announce` emits `listening`. */
function whenBound(server: Server, bound: (announce: () => void) => void): void {
  const stop = intercept(server, (event, given) => {
    if (!server.listening || (event !== 'listening' && event !== 'connection')) return false;
    stop();
    const emit = (): void => void server.emit(event, ...given);
    if (event === 'connection') {
      // A cluster's worker may be sent a caller just ahead of its `listening` event.
      bound(() => undefined);
      emit();
    } else if (hasClusterWorkers()) {
      // The primary listens with a server of its own, whose handle it takes for its workers here.
      emit();
      if (server.listening) bound(() => undefined);
    } else bound(emit);
    return true;
  });
  waits.set(server, stop);
}

function hasClusterWorkers(): boolean {
  const { workers = {} } = require('node:cluster') as typeof import('node:cluster').default;
  return Object.keys(workers).length > 0;
}

/** A server that listens again loses its old guard, and any connection that no new one will judge. */
function release(server: Server, isServedAgain: boolean): void {
  const port = ports.get(server);
  if (!port) return;
  ports.delete(server);
  if (!isServedAgain) void port.close({ graceMs: 0 });
  const { releaseNodeServer } =
    require('../inbound/node-server') as typeof import('../inbound/node-server');
  releaseNodeServer(server);
}

function serve(
  server: Server,
  address: { host: string | undefined; port: number },
  { mesh, rules, announce }: { mesh: () => Mesh; rules: Rules; announce: () => void },
): void {
  const name = `The server on ${formatAddress(address.host ?? '0.0.0.0', address.port)}`;
  // The guard is on by the time that this returns, unless it is going to reject.
  const serving = (async () =>
    mesh().provider.serve(server, { ...address, holdMs: rules.waitMs }))();

  const open = intercept(server, (event, [socket], pass) => {
    if (event === 'connection') void hold(socket as Socket, pass);
    return event === 'connection';
  });

  /** Keeps a caller from the guard, which would refuse it, until the port has its configuration. */
  async function hold(socket: Socket, admit: () => void): Promise<void> {
    socket.on('error', () => socket.destroy());
    const signal = AbortSignal.timeout(rules.waitMs);
    const port = await serving.catch(() => undefined);
    // If the configuration is unusable, the guard refuses the caller and says why.
    await port?.ready({ signal }).then(open, () => undefined);
    if (signal.aborted) {
      const problem = `had no configuration within ${rules.waitMs} ms (XDS_MESH_WAIT_MS)`;
      mesh().log.warn(`${name} closed a connection, since it ${problem}`);
    }
    if (!port || signal.aborted || socket.destroyed) socket.destroy();
    else process.nextTick(admit);
  }

  // The application's listeners run on a tick of their own, so that what they throw is uncaught.
  serving.then(
    port => {
      ports.set(server, port);
      process.nextTick(() => server.listening && announce());
    },
    (cause: unknown) => {
      if (server.listening) server.close();
      open();
      const fix = `To keep it outside, add ${address.port} to XDS_MESH_EXCLUDE_INBOUND_PORTS or listen on loopback`;
      const code = cause instanceof XdsError ? cause.code : 'LISTENER_MISMATCH';
      const problem = `${name} cannot be served in the mesh: ${messageOf(cause)}. ${fix}`;
      process.nextTick(() => server.emit('error', new XdsError(code, problem, { cause })));
    },
  );
}

/**
 * Offers a server's events to `take`, until the function that it returns is called. One that `take`
 * gives true for goes no further until its `pass` is called.
 */
function intercept(
  server: Server,
  take: (event: string | symbol, given: unknown[], pass: () => void) => boolean,
): () => void {
  const own = Object.getOwnPropertyDescriptor(server, 'emit');
  const next = Reflect.get(server, 'emit') as Emit;
  let isOn = true;
  const emit: Emit = (event, ...given) => {
    const pass = (): boolean => next.call(server, event, ...given);
    return (isOn && take(event, given, pass)) || pass();
  };
  server.emit = emit;
  return () => {
    isOn = false;
    // Something else may have wrapped it meanwhile, and then it stays and passes everything on.
    if (server.emit !== emit) return;
    if (own) Object.defineProperty(server, 'emit', own);
    else Reflect.deleteProperty(server, 'emit');
  };
}
