// The ports on which Istio's agent and proxy answer the kubelet and Prometheus.
import { EventEmitter } from 'node:events';
import { createServer, type IncomingMessage, type Server, type ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { Writable } from 'node:stream';
import { setTimeout as delay } from 'node:timers/promises';
import { PROMETHEUS_TEXT } from '../../filters/istio/registry';
import { OWN_LISTEN } from '../../inbound/served-port';
import { isOverLoopback } from '../../inbound/unjudged';
import { messageOf } from '../../util/errors';
import type { Log } from '../../util/log';
import type { Collector } from './collector';
import { POD_HEADER, TARGET } from './link';
import type { StatusSettings } from './settings';

const TEXT = { 'content-type': 'text/plain; charset=utf-8', 'x-content-type-options': 'nosniff' };
const METRICS = { ...TEXT, 'content-type': PROMETHEUS_TEXT };
/** The reasons name Services and istiod's address, which are not for every caller to know. */
const NOT_READY =
  'The pod is not ready. Ask on loopback, as by kubectl port-forward, to see why.\n';
/** Anybody can call these ports, and none may hold a connection for long without using it. */
const IDLE_MS = 30_000;
/** Past these limits the oldest goes, so that no caller can keep out the kubelet or Prometheus. */
const MAX_CONNECTIONS = 128;
const MAX_SCRAPES = 8;
const SCRAPE_SECONDS = 10;
/** The application gets this share of Prometheus's time, so that our own metrics still arrive. */
const SCRAPE_SHARE = 0.8;

const application = (): typeof import('./application') =>
  require('./application') as typeof import('./application');

const ownServers = new WeakSet<object>();

export function isStatusServer(server: object): boolean {
  return ownServers.has(server);
}

export class StatusServer {
  private readonly callers = new OpenSet(MAX_CONNECTIONS);
  private readonly scrapes = new OpenSet(MAX_SCRAPES);
  private readonly links = new OpenSet(Infinity);
  private readonly servers = new Set<Server>();
  /** Callers that come together share one request to the application. */
  private readonly underWay = new Map<object, Promise<unknown>>();

  constructor(
    private readonly settings: StatusSettings,
    private readonly collector: Collector,
    private readonly log: Log,
  ) {}

  /** The port is bound by the time that this returns, unless `failed` is going to be called. */
  listen(which: 'stats' | 'ready', failed: (error: NodeJS.ErrnoException) => void): boolean {
    const server = createServer((request, response) => {
      // Node would start every pipelined request at once, however many there are.
      if (!response.socket) return void request.socket.destroy();
      this.answer(request, response, which === 'stats').catch(() => response.destroy());
    });
    // Tracers wrap the `emit` of every HTTP server, and a sidecar's probes make no spans.
    server.emit = EventEmitter.prototype.emit.bind(server);
    server.setTimeout(IDLE_MS).on('error', error => {
      if (!server.listening && this.servers.delete(server)) failed(error);
    });
    server.on('connection', (socket: Socket) => this.callers.add(socket.unref()));
    if (which === 'stats') {
      server.on('connect', (request, socket, head) => this.link(request, socket as Socket, head));
    }
    this.servers.add(server);
    ownServers.add(server);
    // Without `exclusive`, a cluster's worker would have its primary listen for it.
    const options = { port: this.settings.ports[which], exclusive: true, [OWN_LISTEN]: true };
    return server.listen(options).unref().listening;
  }

  close(): void {
    for (const server of this.servers) server.close();
    this.servers.clear();
    this.callers.destroy();
    this.links.destroy();
  }

  private link({ url, headers }: IncomingMessage, socket: Socket, head: Buffer): void {
    const { podName } = this.settings;
    const isOurs = url === TARGET && headers[POD_HEADER] === podName;
    if (!isOurs || !isOverLoopback(socket)) return void socket.destroy();
    this.callers.delete(socket);
    this.links.add(socket);
    this.collector.admit(socket.setTimeout(0), head);
    socket.write(`HTTP/1.1 200 OK\r\n${POD_HEADER}: ${podName}\r\n\r\n`);
  }

  private async answer(
    request: IncomingMessage,
    response: ServerResponse,
    isStats: boolean,
  ): Promise<void> {
    const send = (status: number, body: string | Buffer): void =>
      void response.writeHead(status, TEXT).end(body);
    const [path = ''] = (request.url ?? '').split('?');
    if (request.method !== 'GET' && request.method !== 'HEAD') {
      response.setHeader('allow', 'GET, HEAD');
      return send(405, 'This port is read-only.\n');
    }
    const probe = isStats && this.settings.probes.get(path);
    // A container has one readiness probe, where a pod with a sidecar has the sidecar's too.
    if (path === '/healthz/ready' || (probe && path.endsWith('/readyz'))) {
      const problems = await this.collector.problems();
      const reasons = problems.map(text => `${text}\n`).join('');
      if (reasons) return send(503, isOverLoopback(request.socket) ? reasons : NOT_READY);
      if (!probe) return send(200, '');
    }
    if (isStats && (path === '/stats/prometheus' || path === '/metrics')) {
      return this.sendMetrics(request, response);
    }
    if (probe) {
      const userAgent = request.headers['user-agent'];
      const ask = () => application().probe(probe, this.settings.podIp, userAgent);
      const { status, body } = await this.share(probe, ask);
      return send(status, body);
    }
    if (!isStats || !path.startsWith('/app-health/')) return send(404, 'Not found.\n');
    send(400, 'ISTIO_KUBE_APP_PROBERS has no probe with this path.\n');
  }

  private async sendMetrics({ headers }: IncomingMessage, response: ServerResponse): Promise<void> {
    const { pipeline } = require('node:stream/promises') as typeof import('node:stream/promises');
    const { inChunks } = require('../../util/chunks') as typeof import('../../util/chunks');
    this.scrapes.add(response);
    const asked = Number(headers['x-prometheus-scrape-timeout-seconds']);
    const seconds = asked > 0 ? Math.min(asked, IDLE_MS / 1000) : SCRAPE_SECONDS;
    const merged = this.settings.scrapes.map(async target => {
      // The request is shared, so no one caller's deadline may end it.
      const page = this.share(target, () =>
        application().scrape(target, this.settings.podIp, IDLE_MS),
      );
      const waiting = new AbortController();
      const options = { signal: waiting.signal, ref: false };
      const late = delay(seconds * 1000 * SCRAPE_SHARE, undefined, options).then(() => {
        throw new Error('they did not come in time');
      });
      try {
        return await Promise.race([page, late]);
      } catch (error) {
        const problem = `The application's metrics on port ${target.port} are left out`;
        this.log.warn(`${problem}: ${messageOf(error)}`, problem);
        return '';
      } finally {
        waiting.abort();
      }
    });
    const [own, pages] = await Promise.all([this.collector.metrics(), Promise.all(merged)]);
    await pipeline(inChunks(...own, pages), response.writeHead(200, METRICS));
  }

  private share<T>(key: object, ask: () => Promise<T>): Promise<T> {
    const answer = this.underWay.get(key) ?? ask().finally(() => this.underWay.delete(key));
    this.underWay.set(key, answer);
    return answer as Promise<T>;
  }
}

/** Holds streams until they close, and destroys the oldest once there are more than `limit`. */
class OpenSet {
  private readonly open = new Set<Writable>();

  constructor(private readonly limit: number) {}

  add(stream: Writable): void {
    this.open.add(stream.once('close', () => this.delete(stream)));
    const [oldest] = this.open;
    if (oldest && this.open.size > this.limit) this.delete(oldest.destroy());
  }

  delete(stream: Writable): void {
    this.open.delete(stream);
  }

  destroy(): void {
    for (const stream of this.open) stream.destroy();
  }
}
