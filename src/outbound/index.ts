// The way out for a connection: find its Listener, read its first bytes, and give it to its chain.
import { errorMonitor } from 'node:events';
import type { Socket } from 'node:net';
import type { Mesh } from '../client/mesh';
import type { HttpRouter } from '../http/router';
import { readClientHello, readHttpVersion, TLS_HANDSHAKE } from '../inbound/inspectors';
import { formatAddress } from '../resources/address';
import { UNINSPECTED } from '../resources/listener/chain-match';
import {
  type ConnectionRoute,
  type Destination,
  type Dialled,
  MAX_DESTINATIONS,
} from '../resources/model/destination';
import type { Inspected, Inspection } from '../resources/model/listener';
import type { MeshSocket, Receiver } from '../upstream/mesh-socket';
import { Relay } from '../upstream/tcp/relay';
import { holdProcess } from '../util/clock';
import { messageOf, XdsError } from '../util/errors';
import { FirstBytes } from './first-bytes';
import { TcpRouter } from './tcp';

const HOST_HEADER = /\r\nhost:([^\r]*)\r\n/i;
const MAX_HEAD_BYTES = 16 * 1024;

const byMesh = new WeakMap<Mesh, Outbound>();
const sidecars = new WeakMap<Mesh, Outbound>();

/** What all the connections of one client share. */
export class Outbound {
  private tcp: TcpRouter | undefined;
  private http: HttpRouter | undefined;

  private constructor(
    private readonly mesh: Mesh,
    private readonly isSidecar = false,
  ) {}

  static of(mesh: Mesh): Outbound {
    const outbound = byMesh.get(mesh) ?? new Outbound(mesh);
    byMesh.set(mesh, outbound);
    return outbound;
  }

  /**
   * It is for an application that knows nothing of us. Under Istio that must meet a sidecar's
   * failures, which are responses and closed connections, and not our errors.
   */
  static forCaptured(mesh: Mesh): Outbound {
    if (!mesh.env.podAddress) return Outbound.of(mesh);
    const outbound = sidecars.get(mesh) ?? new Outbound(mesh, true);
    sidecars.set(mesh, outbound);
    return outbound;
  }

  /** Calls back at once when it can, and gives whether it has. It never does once `socket` has closed. */
  find(
    dialled: Dialled,
    socket: Socket,
    waitMs: number,
    done: (found: Destination | XdsError) => void,
  ): boolean {
    const { provider, env } = this.mesh;
    const controller = new AbortController();
    const failure = (error: unknown): XdsError =>
      this.explain(
        dialled.target ?? { authority: '', name: formatAddress(dialled.host, dialled.port) },
        error,
      );
    let found;
    try {
      found = provider.findDestination(dialled, controller);
    } catch (error) {
      found = failure(error);
    }
    if (!(found instanceof Promise)) {
      done(found);
      return true;
    }
    let isWanted = true;
    const abort = (): void => {
      const problem = `Its configuration did not arrive within ${waitMs / 1000} s. Check the control plane`;
      controller.abort(new XdsError('RESOURCE_TIMEOUT', problem));
    };
    const timers = [env.clock.after(waitMs, abort), holdProcess()];
    const closed = (): void => {
      isWanted = false;
      timers.forEach(timer => timer.cancel());
      abort();
    };
    // A library's own limit on connecting may end first, as undici's does, and would not say why.
    const blame = (error: Error): void => {
      if (error.cause !== undefined || !Object.isExtensible(error)) return;
      const problem =
        'The connection was still waiting for its configuration, or for DNS. Check the control plane';
      error.cause = failure(new XdsError('WAIT_ABORTED', problem));
    };
    socket.once('close', closed).once(errorMonitor as unknown as string, blame);
    void found.catch(failure).then(result => {
      timers.forEach(timer => timer.cancel());
      socket.off('close', closed).off(errorMonitor, blame);
      // A promise's callback would turn the application's own exception into a rejection.
      process.nextTick(() => isWanted && !socket.destroyed && done(result));
    });
    return false;
  }

  /** `dial` opens the connection that the application asked for, in case that proves to be outside. */
  carry(
    socket: MeshSocket,
    destination: Exclude<Destination, 'outside'>,
    dial: () => Socket,
  ): void {
    const first = new FirstBytes(socket, this.mesh.env.clock);
    const passThrough = (): Receiver => this.passThrough(socket, dial());
    const take = (route: ConnectionRoute): void => {
      if (route.kind === 'outside') return first.handOver(passThrough());
      if (route.kind === 'tcp') {
        return first.handOver(
          (this.tcp ??= new TcpRouter(this.mesh, this.isSidecar)).receive(socket, route.target),
        );
      }
      first.read(
        start => readHttpVersion(start),
        version => {
          const start = first.bytes;
          if (start[0] === TLS_HANDSHAKE) throw tlsToHttp(route.dialled);
          const authority =
            route.isOutside && HOST_HEADER.exec(start.toString('latin1', 0, MAX_HEAD_BYTES))?.[1];
          if (authority && route.isOutside(authority.trim())) return first.handOver(passThrough());
          first.handOver(this.receiveHttp(socket, version === 'h2c', route.dialled));
        },
      );
    };
    const { inspection } = destination;
    if (!inspection) return first.guard(() => take(destination.route(UNINSPECTED)));
    first.read(
      start => inspect(start, inspection),
      inspected => take(destination.route(inspected ?? UNINSPECTED)),
      inspection,
    );
  }

  /** The application gets the system's own errors, as it would have without the mesh. */
  private passThrough(socket: MeshSocket, upstream: Socket): Receiver {
    const relay = new Relay(socket, upstream.unref(), this.mesh.env.clock, error =>
      socket.destroy(error),
    );
    return {
      write: (chunks, done) => relay.write(chunks, done),
      end: done => relay.end(done),
      resume: () => relay.resume(),
      closed: (isReset = false) => relay.close(isReset),
    };
  }

  private receiveHttp(socket: MeshSocket, isHttp2: boolean, dialled: string): Receiver {
    const { HttpRouter } = require('../http/router') as typeof import('../http/router');
    const options = { maxHosts: MAX_DESTINATIONS };
    const router = (this.http ??= new HttpRouter(this.mesh, options, 'dispatcher', this.isSidecar));
    const receive = isHttp2
      ? (require('../http/callers/http2') as typeof import('../http/callers/http2')).receiveHttp2
      : (require('../http/callers/http1') as typeof import('../http/callers/http1')).receiveHttp1;
    return receive(socket, router, dialled);
  }

  private explain(target: NonNullable<Dialled['target']>, cause: unknown): XdsError {
    const error =
      cause instanceof XdsError
        ? cause
        : new XdsError('FILTER_FAILED', messageOf(cause), { cause });
    return this.mesh.explain(target, error);
  }
}

/** Gives undefined while more bytes could change the answer. */
function inspect(start: Buffer, { filters }: Inspection): Inspected | undefined {
  for (const filter of filters) {
    const hello = filter.kind === 'tls' ? readClientHello(start, filter.maxBytes) : null;
    if (hello === undefined) return undefined;
    if (!hello) continue;
    const { serverName, protocols: applicationProtocols } = hello;
    return { serverName, transportProtocol: 'tls', applicationProtocols };
  }
  const version = filters.some(({ kind }) => kind === 'http') ? readHttpVersion(start) : null;
  if (version === undefined) return undefined;
  return version ? { ...UNINSPECTED, applicationProtocols: [version] } : UNINSPECTED;
}

function tlsToHttp(target: string): XdsError {
  const problem = `The application began TLS to ${target}, where the mesh expects plain HTTP and adds any TLS itself`;
  return new XdsError('REQUEST_INVALID', problem);
}
