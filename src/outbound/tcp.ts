// Envoy's TCP proxy, for the connections of this process.
import { AsyncResource } from 'node:async_hooks';
import type { Socket } from 'node:net';
import type { Mesh } from '../client/mesh';
import { connectionRunner } from '../filters/connection';
import { createFilters, type FilterRunner } from '../filters/runner';
import { type Found, HttpTargets } from '../http/targets';
import type { Host } from '../lb/host';
import { hashRequest, loadXxhash } from '../lb/request-hash';
import { parseAddress } from '../resources/address';
import { MAX_DESTINATIONS } from '../resources/model/destination';
import type { HttpHashPolicy } from '../resources/model/http';
import type { TcpProxy } from '../resources/model/listener';
import type { TargetName } from '../resources/target-name';
import { NONE } from '../resources/validation';
import { HeaderList } from '../routing/http-headers';
import { flagOf } from '../routing/local-response';
import { Router } from '../routing/route-plan';
import type { UpstreamAttempt } from '../upstream/cluster';
import {
  type Chunk,
  type MeshSocket,
  type Receiver,
  socketError,
  writeLater,
} from '../upstream/mesh-socket';
import { type EndpointConnection, TcpUpstreams } from '../upstream/tcp';
import { Relay } from '../upstream/tcp/relay';
import { Backoff } from '../util/backoff';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import { isOutage, XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { RouteTable } from '../watchers/graph/route-table';

/** How long a connection outlives the route that it took. This is Envoy's default drain time. */
const DRAIN_MS = 600_000;
/** How many picks a further attempt has to find an endpoint that has not been tried. */
const REPICKS = 5;
/** A connection as routes and hash policies see it: a request that says nothing. */
const REQUEST = {
  path: '/',
  isGrpc: false,
  headers: new HeaderList([]),
  header: () => undefined,
  queryParameter: () => undefined,
};

type Deadline = 'retry' | 'idle' | 'age' | 'drain';

/** What all the connections of one router share. */
interface RouterContext {
  readonly env: Environment;
  readonly targets: HttpTargets;
  readonly upstreams: TcpUpstreams;
  readonly routers: WeakMap<RouteTable, Router>;
  /** It is hashed where a policy asks for the source address, and is random if that is unknown. */
  readonly id: string;
  /** Whether the application is connected at once, and then cut off if no endpoint answers. */
  readonly isSidecar: boolean;
}

/** Takes connections to the clusters of their targets' TCP proxies. */
export class TcpRouter {
  private readonly context: RouterContext;

  constructor(mesh: Mesh, isSidecar: boolean) {
    this.context = {
      env: mesh.env,
      targets: new HttpTargets(mesh, { maxHosts: MAX_DESTINATIONS }),
      upstreams: new TcpUpstreams(mesh),
      routers: new WeakMap(),
      id: mesh.env.podAddress ?? String(mesh.env.random()),
      isSidecar,
    };
  }

  /** Unless it has a sidecar, the socket is connected once an endpoint has answered, or else fails. */
  receive(socket: MeshSocket, target: TargetName): Receiver {
    const connection = new ProxiedConnection(this.context, socket, target);
    if (this.context.isSidecar) process.nextTick(() => socket.connected());
    connection.route();
    return connection;
  }
}

/** One connection, from finding its Listener until it has closed. */
class ProxiedConnection implements Receiver {
  private found: Found | undefined;
  private cluster = '';
  private endpoint: EndpointConnection | undefined;
  private relay: Relay | undefined;
  /** The write or end that came before the endpoint's answer. */
  private early: ((relay: Relay) => void) | undefined;
  private attempts = 0;
  private readonly tried = new Set<Host>();
  private backoff: Backoff | undefined;
  private readonly timers = new Map<Deadline, Timer>();
  private stopWaiting: (() => void) | undefined;
  private unsubscribe: (() => void) | undefined;
  private isOver = false;
  /** It is set if its chain has network filters, which only report on it. */
  private runner: FilterRunner | undefined;
  /** Its events must come in its caller's async context, and not in that of whatever ended its wait. */
  private readonly scope = new AsyncResource('XDS_MESH_CONNECTION');

  constructor(
    private readonly context: RouterContext,
    private readonly socket: MeshSocket,
    private readonly target: TargetName,
  ) {}

  /** Each attempt takes the routes as they are by then. */
  route(): void {
    this.wait(() =>
      this.context.targets.findTarget(this.target, found => {
        if (found instanceof XdsError) return this.fail(found);
        found.hold();
        this.found?.release();
        this.found = found;
        this.chooseCluster(found);
      }),
    );
  }

  write(chunks: readonly Chunk[], done: () => void): void {
    if (this.relay) this.relay.write(chunks, done);
    else this.early = writeLater(chunks, done);
  }

  end(done: () => void): void {
    if (this.relay) this.relay.end(done);
    else this.early = relay => relay.end(done);
  }

  resume(): void {
    this.relay?.resume();
  }

  tune(): void {
    this.relay?.tune(this.endpoint?.host.cluster.connection?.tcpKeepalive !== undefined);
  }

  closed(isReset = false): void {
    if (this.isOver) return;
    this.isOver = true;
    this.runner?.end({});
    this.stopWaiting?.();
    this.unsubscribe?.();
    for (const timer of this.timers.values()) timer.cancel();
    this.relay?.close(isReset);
    this.endpoint?.end(isReset ? 'reset' : 'closed');
    this.found?.release();
    this.relay = this.early = undefined;
  }

  /** Neither end may take a connection that was cut short for a whole one. */
  private fail(error: XdsError): void {
    if (this.isOver) return;
    const { context, socket, relay } = this;
    // Envoy flags a TCP proxy's connection only if it could not be made.
    if (!relay) this.runner?.traffic?.flag(flagOf({ error, status: 404 }));
    this.closed(true);
    if (!context.isSidecar || relay) return this.scope.runInAsyncScope(() => socket.fail(error));
    context.env.log.trace?.(`A connection was closed: ${error.message}`);
    this.scope.runInAsyncScope(() => setImmediate(() => hangUp(socket, error)));
  }

  /** Keeps the way to cancel a step, unless it has ended at once and the next is waiting. */
  private wait(step: () => (() => void) | undefined): void {
    if (this.isOver) return;
    const cancel = step();
    if (cancel) this.stopWaiting = cancel;
  }

  private chooseCluster(found: Found): void {
    const { routers, env } = this.context;
    const { table } = found;
    const { tcp } = table.http;
    const router = routers.get(table) ?? new Router(table, 'dispatcher');
    routers.set(table, router);
    const plan = tcp && router.route(REQUEST, env);
    const action = plan?.route.action;
    if (!tcp || !plan || action?.kind !== 'forward') {
      const listener = `Listener ${quote(table.listener.name)}`;
      const error =
        action?.kind === 'unsupported'
          ? new XdsError(
              'UNSUPPORTED_ACTION',
              `${listener} cannot forward connections: ${action.problem}`,
            )
          : new XdsError(
              'NO_ROUTE',
              `${listener} has no ${tcp ? 'route' : 'TCP proxy'} for connections`,
            );
      return this.fail(found.explain(error));
    }
    const { hashPolicies = NONE } = plan.settings;
    const loading = hashPolicies.length > 0 && loadXxhash();
    if (loading) return void loading.then(() => this.route());
    this.cluster = plan.cluster;
    this.startFilters(tcp);
    this.wait(() =>
      this.context.upstreams.acquire(
        found.cluster(plan.cluster),
        this.attempt(hashPolicies),
        result => {
          if (result === 'retired') this.route();
          else if (result instanceof XdsError) this.fail(found.explain(result));
          else this.scope.runInAsyncScope(() => this.dial(result, found, tcp));
        },
      ),
    );
  }

  private startFilters({ networkFilters = NONE }: TcpProxy): void {
    const { env } = this.context;
    if (!this.runner && networkFilters.length > 0) {
      const filters = createFilters(networkFilters, NONE, 'dispatcher', env.runtime?.snapshot);
      this.runner = connectionRunner(undefined, filters, env);
      void this.runner.start();
    }
    if (this.runner?.traffic) this.runner.traffic.cluster = this.cluster;
  }

  private attempt(policies: readonly HttpHashPolicy[]): UpstreamAttempt {
    const hashBy = (given: readonly HttpHashPolicy[]): bigint | undefined =>
      hashRequest(given, REQUEST, this.context.id, () => undefined);
    return {
      ...REQUEST,
      hashPolicies: NONE,
      channelId: 0,
      hash: policies.length > 0 ? hashBy(policies) : undefined,
      hashBy,
      admitted: this.attempts > 0,
      affinity: undefined,
      avoid: [...this.tried],
      repicks: REPICKS,
    };
  }

  private dial(endpoint: EndpointConnection, found: Found, tcp: TcpProxy): void {
    this.endpoint = endpoint;
    this.attempts++;
    if (this.runner?.traffic)
      this.runner.traffic.upstream = { host: endpoint.host, connection: {} };
    this.cancel('drain');
    this.unsubscribe?.();
    this.unsubscribe = found.subscribe(() => this.routesChanged());
    // What the application's listeners throw must be an exception, and not a rejection of ours.
    void endpoint
      .dial(tcp.tunnelTo)
      .then(dialled => process.nextTick(() => this.dialled(dialled, endpoint, found, tcp)));
  }

  private dialled(
    dialled: Socket | XdsError,
    endpoint: EndpointConnection,
    found: Found,
    tcp: TcpProxy,
  ): void {
    if (!(dialled instanceof XdsError)) return this.carry(dialled, endpoint, found, tcp);
    if (this.isOver) return;
    const { connectAttempts = 1, backoff } = tcp;
    if (this.attempts >= connectAttempts) return this.fail(found.explain(dialled));
    this.tried.add(endpoint.host);
    // A dial may fail without any I/O, so even an attempt with no backoff lets the event loop turn.
    if (!backoff) return void setImmediate(() => this.route());
    this.backoff ??= new Backoff(backoff, this.context.env.random);
    this.after('retry', this.backoff.next(), () => this.route());
  }

  private carry(upstream: Socket, endpoint: EndpointConnection, found: Found, tcp: TcpProxy): void {
    if (this.isOver) return void upstream.destroy();
    const { socket } = this;
    const { clock, random } = this.context.env;
    const relay = new Relay(socket, upstream, clock, cause => {
      const refusal = upstream.bytesRead === 0 ? endpoint.refusal(cause) : undefined;
      this.fail(found.explain(refusal ?? endpoint.failure(cause)));
    });
    this.relay = relay;
    const traffic = this.runner?.traffic;
    if (traffic) {
      traffic.upstream = { host: endpoint.host, connection: { principals: endpoint.principals } };
      traffic.follow(upstream, 'endpoint');
    }
    endpoint.onUnhealthy = error => this.fail(found.explain(error));
    const { idleTimeoutMs, maxConnectionMs, maxConnectionJitter = 0 } = tcp;
    if (idleTimeoutMs) this.watchIdleness(relay, idleTimeoutMs);
    if (maxConnectionMs) {
      const problem = `outlasted the max_downstream_connection_duration of ${maxConnectionMs} ms`;
      const ms = maxConnectionMs * (1 + maxConnectionJitter * random());
      this.after('age', ms, () => this.timeOut(problem));
    }
    this.tune();
    const remote = parseAddress(endpoint.host.address);
    const { localAddress, localPort } = upstream;
    const ends = 'host' in remote && { remoteAddress: remote.host, remotePort: remote.port };
    socket.connected({ ...ends, localAddress, localPort });
    const { early } = this;
    this.early = undefined;
    early?.(relay);
  }

  private watchIdleness(relay: Relay, limitMs: number): void {
    const leftMs = relay.activeAt + limitMs - this.context.env.clock.now();
    if (leftMs > 0) this.after('idle', leftMs, () => this.watchIdleness(relay, limitMs));
    else this.timeOut(`was silent for the idle_timeout of ${limitMs} ms`);
  }

  /** Envoy drains a Listener that has gone or changed. We keep a connection whose cluster is still named. */
  private routesChanged(): void {
    const cancel = this.context.targets.findTarget(this.target, found => {
      const isError = found instanceof XdsError;
      if (isError && found.code === 'CLIENT_CLOSED') return this.fail(found);
      if (isError ? isOutage(found) : found.table.cells.has(this.cluster)) {
        this.cancel('drain');
      } else if (!this.timers.has('drain')) {
        const problem = `was drained, ${DRAIN_MS / 1000} s after its Listener stopped leading to cluster ${quote(this.cluster)}`;
        this.after('drain', DRAIN_MS, () => this.timeOut(problem));
      }
    });
    // We hear again when there is an answer.
    cancel?.();
  }

  private after(name: Deadline, ms: number, act: () => void): void {
    this.timers.set(name, this.context.env.clock.after(ms, act));
  }

  private cancel(name: Deadline): void {
    this.timers.get(name)?.cancel();
    this.timers.delete(name);
  }

  private timeOut(problem: string): void {
    const message = `The connection to ${this.endpoint?.host.address} ${problem}`;
    const error = new XdsError('UPSTREAM_TIMEOUT', message);
    this.fail(this.found?.explain(error) ?? error);
  }
}

/** Closes a connection as a sidecar does, whose system resets it if any bytes are left unread. */
function hangUp(socket: MeshSocket, cause: XdsError): void {
  const reset = (): void => void socket.destroy(socketError(cause, 'read', 'ECONNRESET'));
  if (socket.destroyed) return;
  if (socket.bytesWritten > 0 || socket.writableEnded) return reset();
  const ignore = (): void => undefined;
  socket.attach({ write: reset, end: done => done(), resume: ignore, closed: ignore });
  socket.push(null);
  // As Node does, so that the end is noticed though nobody reads.
  socket.read(0);
}
