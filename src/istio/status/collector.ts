// Gathers readiness and metrics from every process of the pod, in the one that has the status ports.
// The others send only what they have counted since they last did, so the totals outlive them.
import type { Socket } from 'node:net';
import { labelText, Registry, upToDate } from '../../filters/istio/registry';
import { printable, truncate } from '../../util/text';
import { isReport, Link, type Question } from './link';
import { type ProcessStatus, RANKS, type State } from './process';

/** A busy process is taken at its last word after this long, since the kubelet waits only a second. */
const ANSWER_MS = 500;
/**
 * A wrapper such as npm must not make a client, so an idle process is asked to only once it has been
 * the newest for this long.
 */
const IDLE_MS = 3000;
const MAX_PROBLEM_LENGTH = 2000;

interface Member {
  readonly link: Link<Question, unknown>;
  state: State;
}

export class Collector {
  private readonly totals = new Registry();
  /** In the order in which they came. */
  private readonly members = new Set<Member>();
  private newestAt = performance.now();
  /** Once the pod has been ready to serve, no process without a server can speak for it. */
  private hasServed = false;
  private questions = 0;
  private readonly waiting = new Map<number, { left: Set<Member>; done: () => void }>();

  constructor(private readonly own: ProcessStatus) {}

  /** Whether any process has a server in the mesh. */
  get isServing(): boolean {
    return this.own.isServing || [...this.members].some(({ state }) => state.rank === RANKS.server);
  }

  /** Whether any process has used the mesh. */
  private get isInUse(): boolean {
    const isActive = [...this.members].some(({ state }) => state.rank > RANKS.idle);
    return isActive || !this.own.isIdle || !this.totals.isEmpty;
  }

  admit(socket: Socket, head: Buffer): void {
    const member: Member = {
      state: { rank: RANKS.idle },
      link: new Link(socket, head, message => {
        if (!isReport(message)) throw new TypeError('The report is malformed');
        const { answers, state, increases } = message;
        if (increases) this.totals.add(increases);
        if (state) member.state = state;
        if (answers !== undefined) this.heard(answers, member);
      }),
    };
    this.members.add(member);
    this.newestAt = performance.now();
    socket.once('close', () => {
      this.members.delete(member);
      for (const id of this.waiting.keys()) this.heard(id, member);
    });
  }

  /** Why the pod is not ready. The list is empty if it is. */
  async problems(): Promise<string[]> {
    if (!this.hasServed && !this.isInUse && performance.now() - this.newestAt > IDLE_MS) {
      const newest = [...this.members].at(-1);
      if (newest) await this.ask([newest], { joins: true });
      else this.own.join();
    }
    const states = await this.gather(false);
    const rank = Math.max(...states.map(state => state.rank));
    if (this.hasServed && rank < RANKS.server)
      return ['no process of the application is listening'];
    if (rank === RANKS.idle) return ['the application has not listened or connected yet'];
    const problems = states.flatMap(state => (state.rank === rank && state.problem) || []);
    this.hasServed ||= rank === RANKS.server && problems.length === 0;
    return [...new Set(problems)].map(text => printable(truncate(text, MAX_PROBLEM_LENGTH)));
  }

  /** The page of metrics, in pieces. */
  async metrics(): Promise<Iterable<string>[]> {
    const states = await this.gather(true);
    this.totals.add(upToDate().takeIncreases());
    const version = states.find(state => state.version)?.version;
    const labels = version && labelText(Object.entries({ component: 'proxy', tag: version }));
    const build = labels ? [`# TYPE istio_build gauge\nistio_build{${labels}} 1\n`] : [];
    return [build, this.totals.text()];
  }

  private async gather(wantsMetrics: boolean): Promise<State[]> {
    const active = [...this.members].filter(({ state }) => state.rank > RANKS.idle);
    await this.ask(active, { wantsMetrics });
    return [await this.own.state(), ...[...this.members].map(({ state }) => state)];
  }

  private ask(members: readonly Member[], question: Omit<Question, 'id'>): Promise<void> {
    const left = new Set(members.filter(({ link }) => !link.isStalled));
    if (left.size === 0) return Promise.resolve();
    const id = ++this.questions;
    return new Promise(resolve => {
      const done = (): void => {
        clearTimeout(timer);
        this.waiting.delete(id);
        resolve();
      };
      const timer = setTimeout(done, ANSWER_MS).unref();
      this.waiting.set(id, { left, done });
      for (const { link } of left) link.send({ id, ...question });
    });
  }

  private heard(id: number, member: Member): void {
    const waiting = this.waiting.get(id);
    if (waiting?.left.delete(member) && waiting.left.size === 0) waiting.done();
  }
}
