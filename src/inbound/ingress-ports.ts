// An Istio Sidecar's `ingress` can lead a port of the pod to a server that listens somewhere else,
// even on loopback or a Unix socket. This opens such ports for one server, and follows their changes.
import type { Server as HttpServer } from 'node:http';
import { createServer, type Server } from 'node:net';
import { formatAddress, parseHostPort } from '../resources/address';
import type { Cluster } from '../resources/model/clusters';
import { ClusterType } from '../resources/types';
import { messageOf, XdsError } from '../util/errors';
import { Dependency } from '../watchers/graph/dependency';
import { guardServer } from './application';
import { clusterOf, endpointsOf } from './application-cluster';
import { anyEndsOf } from './caller';
import { isEveryAddress, type ListenerWatch, watchListener } from './find-listener';
import { DRAIN_GRACE_MS, ListenerPort, type PortClient } from './listener-port';
import { type Application, Port } from './port';
import type { CapturedPod } from './served-port';
import { serveUnjudged } from './unjudged';

/** Whether a connection to one of `endpoints` would reach `server`, which is listening. */
export function reacherOf(server: Server): (endpoints: string[] | undefined) => boolean {
  const own = server.address() ?? '';
  const isOwn = (endpoint: string): boolean => {
    if (typeof own === 'string') return endpoint === `unix:${own}`;
    const to = parseHostPort(endpoint);
    if (to?.port !== own.port) return false;
    return isEveryAddress(own.address) || endpoint === formatAddress(own.address, own.port);
  };
  return endpoints => endpoints?.some(isOwn) ?? false;
}

export class IngressPorts {
  private readonly listener: ListenerWatch;
  private readonly reaches: ReturnType<typeof reacherOf>;
  private clusters = new Map<string, Dependency<Cluster>>();
  private readonly ports = new Map<number, ListenerPort>();
  /** Those ports, and any that are no longer wanted but still have connections. */
  private readonly unfinished = new Set<ListenerPort>();
  private application: Application | undefined;
  /** The callers of a server that is not served on its own address, from when it needs a guard. */
  private direct: Port | undefined;
  private isDue = false;
  private isClosed = false;

  /** `served` is the server's own port, if that is in the mesh. */
  constructor(
    private readonly client: PortClient,
    private readonly pod: CapturedPod,
    private readonly server: Server,
    private readonly served: ListenerPort | undefined,
  ) {
    this.application = served?.application;
    this.reaches = reacherOf(server);
    const address = { host: pod.address, port: 0 };
    this.listener = watchListener(client.resources, undefined, address, this.changed);
    this.changed();
  }

  async close(graceMs: number): Promise<void> {
    if (!this.isClosed) this.listener.cancel();
    this.isClosed = true;
    for (const cluster of this.clusters.values()) cluster.cancel();
    this.clusters.clear();
    const all = [...this.unfinished, this.direct];
    await Promise.all(all.map(async port => port?.close(graceMs)));
  }

  /** A server that has been closed waits only for the connections that it accepted itself. */
  whenDrained(done: () => void): void {
    if (!this.isClosed || this.unfinished.size === 0) return done();
    const finishing = [...this.unfinished].map(port => port.finished);
    void Promise.all(finishing).then(() => process.nextTick(done));
  }

  private readonly changed = (): void => {
    if (this.isDue) return;
    this.isDue = true;
    queueMicrotask(() => {
      this.isDue = false;
      if (!this.isClosed) this.update();
    });
  };

  private update(): void {
    const found = this.listener.current();
    const chains = found && !(found instanceof XdsError) ? found.socket.chains : [];
    const owner = { resources: this.client.resources, changed: this.changed };
    const [old, wanted] = [this.clusters, new Set<number>()];
    this.clusters = new Map();
    for (const chain of chains) {
      const [port, name] = [chain.match?.destinationPort, clusterOf(chain)];
      if (!port || !name || port === this.served?.number || this.pod.isExcluded(port)) continue;
      const cluster =
        this.clusters.get(name) ??
        old.get(name) ??
        new Dependency(ClusterType, name, undefined, owner);
      old.delete(name);
      this.clusters.set(name, cluster);
      if (cluster.value && this.reaches(endpointsOf(cluster.value))) wanted.add(port);
    }
    for (const cluster of old.values()) cluster.cancel();
    for (const [number, port] of this.ports) {
      if (!wanted.has(number) && this.ports.delete(number)) void port.close(DRAIN_GRACE_MS);
    }
    for (const number of wanted) if (!this.ports.has(number)) this.open(number);
  }

  private open(number: number): void {
    const { client, reaches } = this;
    const host = this.pod.address;
    const failed = (error: unknown): void => {
      const problem = `cannot be opened for a Sidecar's defaultEndpoint: ${messageOf(error)}`;
      client.env.log.warn(`${formatAddress(host, number)} ${problem}`);
    };
    try {
      const application = (this.application ??= this.guard());
      const port = new ListenerPort(
        client,
        // The application's own server decides how long the process lives.
        events => ({
          ...application,
          listener: createServer({ noDelay: true }, socket => events.accept(socket)).unref(),
        }),
        {
          host,
          port: number,
          listenerName: () => undefined,
          drainGraceMs: DRAIN_GRACE_MS,
          reaches,
        },
      );
      this.ports.set(number, port);
      this.unfinished.add(port);
      void port.finished.then(() => this.unfinished.delete(port));
      port.listen().catch(failed);
    } catch (error) {
      failed(error);
    }
  }

  private guard(): Application {
    const direct = (this.direct = new Port(this.client.env, {
      accepted: connection => serveUnjudged(connection, application),
      warn: () => undefined,
    }));
    const application = guardServer(this.server, {
      accept: socket => direct.accept(socket, anyEndsOf(socket)),
      stopped: () => void this.close(Infinity).then(() => this.closeUnguarded()),
      whenDrained: done => this.whenDrained(done),
    });
    return application;
  }

  /** The guard keeps Node from closing idle connections, but knows none from before it was put on. */
  private closeUnguarded(): void {
    const server: Server & Partial<Pick<HttpServer, 'closeIdleConnections'>> = this.server;
    if (!server.listening) server.closeIdleConnections?.();
  }
}
