// The way in: each server that listens on a TCP address other than loopback is served as by `serve`.
import { type AddressInfo, type ListenOptions, Server, type Socket } from 'node:net';
import type { Mesh } from '../client/mesh';
import { intercept } from '../inbound/intercept';
import { type CapturedPod, OWN_LISTEN, type ServedPort } from '../inbound/served-port';
import type { ProcessStatus } from '../istio/status/process';
import { canonicalHost, formatAddress, isLoopbackIp } from '../resources/address';
import { messageOf, XdsError } from '../util/errors';
import type { Settings } from './settings';

type Rules = Settings['inbound'];

/** One `listen` in the mesh. */
interface Service {
  /** It is unset until the mesh has taken the server. */
  port?: Pick<ServedPort, 'close'>;
  readonly stopHolding?: () => void;
}

/** Each server's last. It guards the connections that are left when the server closes. */
const services = new WeakMap<Server, Service>();
/** Each stops the wait for a server to be bound. A `listen` that fails leaves one behind. */
const waits = new WeakMap<Server, () => void>();

/**
 * Node's own `listen` reads the arguments and binds, so its errors and `address()` are as ever. Only
 * the bound address says for sure what a name, a descriptor or a handle was. `podAddress` is set
 * under Istio.
 */
export function captureServers(
  mesh: () => Mesh,
  rules: Rules,
  podAddress?: string,
  status?: ProcessStatus,
): void {
  const pod = podAddress ? { address: podAddress, isExcluded: rules.isExcluded } : undefined;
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
      if (!isInMesh) {
        if (pod && address) awaitIngress(this, mesh(), pod);
        return announce();
      }
      // With no host, Node listens on `::`, which Listeners know as 0.0.0.0.
      const host = hasHost || address.address !== '::' ? address.address : undefined;
      serve(this, { host, port: address.port }, { mesh, rules, pod, status, announce });
    });
    return this;
  };

  // The application may have bound `close` before the guard put its own on the server.
  const close = Reflect.get(Server.prototype, 'close');
  Server.prototype.close = function (this: Server, callback): Server {
    close.call(this, callback);
    void services.get(this)?.port?.close({ graceMs: Infinity });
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
  const { next, stop } = intercept(server, (event, given) => {
    const isFirst = server.listening && (event === 'listening' || event === 'connection');
    if (!isFirst) return next(event, ...given);
    stop();
    if (event === 'connection') {
      // A cluster's worker may be sent a caller just ahead of its `listening` event.
      bound(() => undefined);
      server.emit(event, ...given);
    } else if (mayBeForWorkers(server)) {
      try {
        next(event, ...given);
      } finally {
        if (server.listening) bound(() => undefined);
      }
    } else bound(() => next(event, ...given));
    return true;
  });
  waits.set(server, stop);
}

/**
 * A cluster's primary listens with a bare server of its own, whose handle it takes for its workers
 * on `listening`. So that event must come before any guard.
 */
function mayBeForWorkers(server: Server): boolean {
  const { workers = {} } = require('node:cluster') as typeof import('node:cluster').default;
  return server.constructor === Server && Object.keys(workers).length > 0;
}

/** A server that listens again loses its old guard, and any connection that no new one will judge. */
function release(server: Server, isServedAgain: boolean): void {
  const service = services.get(server);
  if (!service) return;
  services.delete(server);
  service.stopHolding?.();
  if (!isServedAgain) void service.port?.close({ graceMs: 0 });
  const { releaseNodeServer } =
    require('../inbound/node-server') as typeof import('../inbound/node-server');
  releaseNodeServer(server);
}

/** A server that is outside the mesh may yet be the `defaultEndpoint` of a port that is in it. */
function awaitIngress(server: Server, mesh: Mesh, pod: CapturedPod): void {
  const { IngressPorts } =
    require('../inbound/ingress-ports') as typeof import('../inbound/ingress-ports');
  const ports = new IngressPorts(mesh, pod, server, undefined);
  services.set(server, { port: { close: async options => ports.close(options?.graceMs ?? 0) } });
}

interface Capture {
  readonly mesh: () => Mesh;
  readonly rules: Rules;
  readonly pod: CapturedPod | undefined;
  readonly status: ProcessStatus | undefined;
  readonly announce: () => void;
}

function serve(
  server: Server,
  address: { host: string | undefined; port: number },
  { mesh, rules, pod, status, announce }: Capture,
): void {
  const name = `The server on ${formatAddress(address.host ?? '0.0.0.0', address.port)}`;
  // The guard is on by the time that this returns, unless it is going to reject.
  const serving = (async () =>
    mesh().provider.serve(server, { ...address, holdMs: rules.waitMs, pod }))();
  status?.serves(server, serving);

  const { next, stop: stopHolding } = intercept(server, (event, given) => {
    if (event !== 'connection' || isSpared(given[0] as Socket)) return next(event, ...given);
    void hold(given[0] as Socket);
    return true;
  });
  const service: Service = { stopHolding };
  services.set(server, service);
  const isCurrent = (): boolean => server.listening && services.get(server) === service;

  /** Istio's sidecar never sees the pod's own callers on loopback, so they wait for no configuration. */
  function isSpared(socket: Socket): boolean {
    if (!service.port || !pod) return false;
    const { isOverLoopback } =
      require('../inbound/unjudged') as typeof import('../inbound/unjudged');
    return isOverLoopback(socket);
  }

  /** Keeps a caller from the guard, which would refuse it, until the port has its configuration. */
  async function hold(socket: Socket): Promise<void> {
    socket.on('error', () => socket.destroy());
    const signal = AbortSignal.timeout(rules.waitMs);
    const port = await serving.catch(() => undefined);
    // If the configuration is unusable, the guard refuses the caller and says why.
    if (!isSpared(socket)) await port?.ready({ signal }).then(stopHolding, () => undefined);
    if (signal.aborted) {
      const problem = `had no configuration within ${rules.waitMs} ms (XDS_MESH_WAIT_MS)`;
      mesh().log.warn(`${name} closed a connection, since it ${problem}`);
    }
    process.nextTick(() => {
      if (!port || signal.aborted || socket.destroyed || !isCurrent()) socket.destroy();
      else next('connection', socket);
    });
  }

  // The application's listeners run on a tick of their own, so that what they throw is uncaught.
  serving.then(
    port => {
      service.port = port;
      if (isCurrent()) process.nextTick(() => isCurrent() && announce());
      else void port.close({ graceMs: 0 });
    },
    (cause: unknown) => {
      if (services.get(server) !== service) return;
      if (server.listening) server.close();
      stopHolding();
      const fix = `To keep it outside, add ${address.port} to XDS_MESH_EXCLUDE_INBOUND_PORTS or listen on loopback`;
      const code = cause instanceof XdsError ? cause.code : 'LISTENER_MISMATCH';
      const problem = `${name} cannot be served in the mesh: ${messageOf(cause)}. ${fix}`;
      process.nextTick(() => server.emit('error', new XdsError(code, problem, { cause })));
    },
  );
}
