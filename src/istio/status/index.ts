// A pod has one pair of status ports and any number of processes. The first to bind the ports answers
// for all, and the others report to it. When it goes, whichever binds them next takes over.
import { ClientRequest } from 'node:http';
import { connect } from 'node:net';
import { isMainThread } from 'node:worker_threads';
import { upToDate } from '../../filters/istio/registry';
import { messageOf } from '../../util/errors';
import { Log } from '../../util/log';
import { Collector } from './collector';
import { Link, POD_HEADER, PROTOCOL, type Question, type Report } from './link';
import type { ProcessStatus } from './process';
import { StatusServer } from './server';
import type { StatusSettings } from './settings';

/** A process that is killed loses what it has counted since its last report. */
const REPORT_MS = 5000;
const FIRST_RETRY_MS = 20;
const MAX_RETRY_MS = 5000;
/** One process may let go of the ports just as another asks, so only a fault that lasts is reported. */
const QUIET_ATTEMPTS = 5;
const FIX = 'Free it, or set XDS_MESH_STATUS_PORTS to two other ports or to "off"';

export class PodStatus {
  private readonly log = new Log();
  private serving: { server: StatusServer; collector: Collector } | undefined;
  private link: Link<Report, Question> | undefined;
  private timer: NodeJS.Timeout | undefined;
  private failures = 0;
  private isStarted = false;

  constructor(
    private readonly settings: StatusSettings,
    private readonly own: ProcessStatus,
  ) {
    own.onChange = () => (this.isStarted ? void this.report() : this.start());
    process.once('exit', () => this.sendIncreases());
    // Most threads never use the mesh, and their process speaks for them until they do.
    if (isMainThread) this.start();
  }

  /**
   * Runs something that blocks this process. If it is only a wrapper, the child that it is about to
   * wait for is the application, and must be able to take the ports.
   */
  whileBlocked<T>(run: () => T): T {
    if (!this.serving || this.serving.collector.isInUse) return run();
    clearTimeout(this.timer);
    this.serving.server.close();
    this.serving = undefined;
    try {
      return run();
    } finally {
      this.start();
    }
  }

  private start(): void {
    this.isStarted = true;
    const collector = new Collector(this.own);
    const server = new StatusServer(this.settings, collector, this.log);
    const failed = (error: NodeJS.ErrnoException): void =>
      error.code === 'EADDRINUSE' ? this.join() : this.retry('stats', error, () => this.start());
    if (!server.listen('stats', failed)) return;
    this.serving = { server, collector };
    this.failures = 0;
    const listen = (): void =>
      void server.listen('ready', error => this.retry('ready', error, listen));
    listen();
  }

  private join(): void {
    const { ports, podName } = this.settings;
    const socket = connect(ports.stats, '127.0.0.1').unref();
    const headers = { connection: 'upgrade', upgrade: PROTOCOL, [POD_HEADER]: podName };
    // Tracers wrap `http.request`, and would give this a span.
    new ClientRequest({ createConnection: () => socket, headers })
      .on('error', () => socket.destroy())
      .on('response', () => socket.destroy())
      .on('upgrade', (_, __, head) => {
        this.failures = 0;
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
    if (++this.failures > QUIET_ATTEMPTS) {
      const problem = `Istio's status port ${this.settings.ports[which]} cannot be opened`;
      this.log.warn(`${problem}: ${messageOf(cause)}. ${FIX}`, problem);
    }
    const delayMs = Math.min(FIRST_RETRY_MS * 2 ** (this.failures - 1), MAX_RETRY_MS);
    this.timer = setTimeout(again, delayMs).unref();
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
