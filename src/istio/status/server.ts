// The ports on which Istio's agent and proxy answer the kubelet and Prometheus.
import { EventEmitter } from 'node:events';
import { createServer, type IncomingMessage, type Server, type ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import { PROMETHEUS_TEXT } from '../../filters/istio/registry';
import { OWN_LISTEN } from '../../inbound/served-port';
import { messageOf } from '../../util/errors';
import type { Log } from '../../util/log';
import type { Collector } from './collector';
import { POD_HEADER, PROTOCOL } from './link';
import type { StatusSettings } from './settings';

const TEXT = { 'content-type': 'text/plain; charset=utf-8', 'x-content-type-options': 'nosniff' };
const METRICS = { ...TEXT, 'content-type': PROMETHEUS_TEXT };
const LOOPBACK = /^(::ffff:)?127\.0\.0\.1$|^::1$/;
/** Anybody can call these ports, and none may hold a connection for long without using it. */
const IDLE_MS = 30_000;
const SCRAPE_SECONDS = 10;
/** The application gets this share of Prometheus's time, so that our own metrics still arrive. */
const SCRAPE_SHARE = 0.8;

const application = (): typeof import('./application') =>
  require('./application') as typeof import('./application');

export class StatusServer {
  private readonly sockets = new Set<Socket>();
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
      this.answer(request, response, which === 'stats').catch(() => response.destroy());
    });
    // Tracers wrap the `emit` of every HTTP server, and a sidecar's probes make no spans.
    server.emit = EventEmitter.prototype.emit.bind(server);
    server.setTimeout(IDLE_MS).on('error', error => {
      if (!server.listening && this.servers.delete(server)) failed(error);
    });
    server.on('connection', (socket: Socket) => {
      this.sockets.add(socket.unref().once('close', () => this.sockets.delete(socket)));
    });
    if (which === 'stats') {
      server.on('upgrade', (request, socket, head) => this.link(request, socket as Socket, head));
    }
    this.servers.add(server);
    // Without `exclusive`, a cluster's worker would have its primary listen for it.
    const options = { port: this.settings.ports[which], exclusive: true, [OWN_LISTEN]: true };
    return server.listen(options).unref().listening;
  }

  close(): void {
    for (const server of this.servers) server.close();
    this.servers.clear();
    for (const socket of this.sockets) socket.destroy();
  }

  private link({ headers }: IncomingMessage, socket: Socket, head: Buffer): void {
    const isOurs = headers.upgrade === PROTOCOL && headers[POD_HEADER] === this.settings.podName;
    if (!isOurs || !LOOPBACK.test(socket.remoteAddress ?? '')) return void socket.destroy();
    this.collector.admit(socket.setTimeout(0), head);
    socket.write(
      `HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: ${PROTOCOL}\r\n\r\n`,
    );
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
    if (path === '/healthz/ready') {
      const problems = await this.collector.problems();
      return send(problems.length > 0 ? 503 : 200, problems.map(text => `${text}\n`).join(''));
    }
    if (isStats && (path === '/stats/prometheus' || path === '/metrics')) {
      return this.sendMetrics(request, response);
    }
    const probe = isStats && this.settings.probes.get(path);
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
    const asked = Number(headers['x-prometheus-scrape-timeout-seconds']);
    const seconds = asked > 0 ? Math.min(asked, IDLE_MS / 1000) : SCRAPE_SECONDS;
    const timeoutMs = Math.ceil(seconds * 1000 * SCRAPE_SHARE);
    const merged = this.settings.scrapes.map(target =>
      this.share(target, () => application().scrape(target, this.settings.podIp, timeoutMs)).catch(
        (error: unknown) => {
          const problem = `The application's metrics on port ${target.port} are left out`;
          this.log.warn(`${problem}: ${messageOf(error)}`, problem);
          return '';
        },
      ),
    );
    const [own, pages] = await Promise.all([this.collector.metrics(), Promise.all(merged)]);
    await pipeline(inChunks(...own, pages), response.writeHead(200, METRICS));
  }

  private share<T>(key: object, ask: () => Promise<T>): Promise<T> {
    const answer = this.underWay.get(key) ?? ask().finally(() => this.underWay.delete(key));
    this.underWay.set(key, answer);
    return answer as Promise<T>;
  }
}
