// A pod has one pair of status ports and any number of processes. The first to bind the ports answers
// for all, and the others report to it. When it goes, whichever binds them next takes over.
import { subscribe } from 'node:diagnostics_channel';
import { ClientRequest } from 'node:http';
import { connect } from 'node:net';
import { isMainThread } from 'node:worker_threads';
import { upToDate } from '../../filters/istio/registry';
import { messageOf } from '../../util/errors';
import { Log } from '../../util/log';
import { Collector } from './collector';
import { Link, POD_HEADER, type Question, type Report, TARGET } from './link';
import type { ProcessStatus } from './process';
import { isStatusServer, StatusServer } from './server';
import type { StatusSettings } from './settings';

/** A process that is killed loses what it has counted since its last report. */
const REPORT_MS = 5000;
const FIRST_RETRY_MS = 20;
const MAX_RETRY_MS = 5000;
/** One process may let go of the ports just as another asks, so only a fault that lasts is reported. */
const QUIET_ATTEMPTS = 5;
/** The process that has the ports may be busy for a while, as it loads an application. */
const JOIN_SECONDS = 5;
const MOVE = 'set XDS_MESH_STATUS_PORTS to two other ports or to "off"';

export class PodStatus {
  private readonly log = new Log();
  private server: StatusServer | undefined;
  /** It keeps its totals while this process is blocked, unless another takes the ports for good. */
  private collector: Collector;
  private link: Link<Report, Question> | undefined;
  private timer: NodeJS.Timeout | undefined;
  private failures = 0;
  private isStarted = false;

  constructor(
    private readonly settings: StatusSettings,
    private readonly own: ProcessStatus,
  ) {
    this.collector = new Collector(own);
    own.onChange = () => (this.isStarted ? void this.report() : this.start());
    process.once('exit', () => this.sendIncreases());
    subscribe('tracing:net.server.listen:error', message => this.explain(message));
    // Most threads never use the mesh, and their process speaks for them until they do.
    if (isMainThread) this.start();
  }

  /**
   * Runs something that blocks this process. Unless the pod has a server already, the child that it
   * is about to wait for may be the application, and must be able to take the ports.
   */
  whileBlocked<T>(run: () => T): T {
    if (!this.server || this.collector.isServing) return run();
    clearTimeout(this.timer);
    this.server.close();
    this.server = undefined;
    try {
      return run();
    } finally {
      this.start();
    }
  }

  /** The application's own EADDRINUSE would not say what has the port. */
  private explain(message: unknown): void {
    const { server, error } = message as {
      server: object;
      error: NodeJS.ErrnoException & { port?: number };
    };
    const { stats, ready } = this.settings.ports;
    if (error.code !== 'EADDRINUSE' || isStatusServer(server)) return;
    if (error.port !== stats && error.port !== ready) return;
    this.log.warn(
      `Port ${error.port} is one of Istio's status ports. Listen on another, or ${MOVE}`,
    );
  }

  private start(): void {
    this.isStarted = true;
    const server = new StatusServer(this.settings, this.collector, this.log);
    const failed = (error: NodeJS.ErrnoException): void =>
      error.code === 'EADDRINUSE' ? this.join() : this.retry('stats', error, () => this.start());
    if (!server.listen('stats', failed)) return;
    this.server = server;
    this.failures = 0;
    const listen = (): void =>
      void server.listen('ready', error => this.retry('ready', error, listen));
    listen();
  }

  private join(): void {
    const { ports, podName } = this.settings;
    const socket = connect(ports.stats, '127.0.0.1').unref();
    const request = { method: 'CONNECT', path: TARGET, headers: { [POD_HEADER]: podName } };
    // It counts ticks, since this process may itself be too busy to read an answer that has come.
    let seconds = 0;
    this.timer = setInterval(() => {
      if (++seconds > JOIN_SECONDS)
        this.warn('stats', 'another program has it, and does not answer');
    }, 1000).unref();
    // Tracers wrap `http.request`, and would give this a span.
    new ClientRequest({ ...request, createConnection: () => socket })
      .on('error', () => socket.destroy())
      .on('connect', ({ headers }, _, head) => {
        // A forward proxy would agree to any CONNECT.
        if (headers[POD_HEADER] !== podName) return void socket.destroy();
        clearTimeout(this.timer);
        this.failures = 0;
        this.collector = new Collector(this.own);
        this.link = new Link(socket, head, question => {
          if (question.joins) this.own.join();
          void this.report(question);
        });
        this.timer = setInterval(
          () => this.link?.isStalled || this.sendIncreases(),
          REPORT_MS,
        ).unref();
        void this.report();
      })
      .end();
    socket.once('close', () => {
      clearTimeout(this.timer);
      this.link = undefined;
      this.retry('stats', 'another program has it', () => this.start());
    });
  }

  private retry(which: 'stats' | 'ready', cause: unknown, again: () => void): void {
    if (++this.failures > QUIET_ATTEMPTS) this.warn(which, cause);
    const delayMs = Math.min(FIRST_RETRY_MS * 2 ** (this.failures - 1), MAX_RETRY_MS);
    this.timer = setTimeout(again, delayMs).unref();
  }

  private warn(which: 'stats' | 'ready', cause: unknown): void {
    const problem = `Istio's status port ${this.settings.ports[which]} cannot be opened`;
    this.log.warn(`${problem}: ${messageOf(cause)}. Free it, or ${MOVE}`, problem);
  }

  private async report(question?: Question): Promise<void> {
    if (!this.link) return;
    const state = await this.own.state();
    if (question?.wantsMetrics) this.sendIncreases();
    this.link?.send({ answers: question?.id, state });
  }

  /** While it has no link, what it counts is kept for the next. */
  private sendIncreases(): void {
    const { link } = this;
    if (link)
      for (const increase of upToDate().takeIncreases()) link.send({ increases: [increase] });
  }
}
