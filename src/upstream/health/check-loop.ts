import type { Verdict } from '../../lb/services';
import type { HealthCheck } from '../../resources/model/health-checks';
import type { Clock, Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import { failed, type Probe, type Result } from './probe';

/** Whatever the control plane asks, probing does not take over the process. */
const MIN_INTERVAL_MS = 10;

/** What the checks of one cluster share. */
export interface Schedule {
  readonly pacer: ProbePacer;
  /** While it is false, `no_traffic_interval` applies. */
  readonly hasTraffic: boolean;
  /** Whether requests wait for a first result, which `initial_jitter` must then not delay. */
  readonly isAwaited: boolean;
}

/** Runs one check against one endpoint, at Envoy's intervals and with its thresholds. */
export class CheckLoop {
  /** It is unset before the first result. */
  verdict: Verdict | undefined;
  /** How many results in a row have disagreed with the verdict. */
  private streak = 0;
  private lastPassed = false;
  /** Set while it waits out an interval. */
  private restingSince: number | undefined;
  /** The initial jitter, if it was put off until after the first probe. */
  private owedMs = 0;
  private timer: Timer | undefined;
  private running: AbortController | undefined;

  constructor(
    private readonly check: HealthCheck,
    private readonly probe: Probe,
    private readonly schedule: Schedule,
    private readonly env: Environment,
    private readonly probed: (passed: boolean) => void,
  ) {
    const jitterMs = check.intervals.initialJitterMs * env.random();
    if (schedule.isAwaited) this.owedMs = jitterMs;
    if (jitterMs > this.owedMs) this.wait(jitterMs);
    else schedule.pacer.add(this.begin);
  }

  /** Works out anew how long the interval that is under way should be. */
  reschedule(): void {
    if (this.restingSince !== undefined) this.rest(this.restingSince);
  }

  /** Takes a failure that was found some other way. A probe under way is too old to undo it. */
  fail(result: Result): void {
    this.stop();
    this.record(result);
  }

  stop(): void {
    this.timer?.cancel();
    this.restingSince = undefined;
    this.schedule.pacer.remove(this.begin);
    this.running?.abort();
    this.running = undefined;
    this.probe.disconnect();
  }

  private readonly begin = (done: () => void): void => {
    const { check, probe } = this;
    const running = (this.running = new AbortController());
    const finish = (result: Result, isBroken: boolean): void => {
      done();
      if (this.running !== running) return;
      this.running = undefined;
      if (isBroken) running.abort();
      if (isBroken || !check.reuseConnection) probe.disconnect();
      this.record(result);
    };
    const failure = `no answer in ${check.timeoutMs / 1000} s`;
    this.timer = this.env.clock.after(check.timeoutMs, () =>
      finish({ health: 'TIMEOUT', failure, tolerated: true }, true),
    );
    probe.run(running.signal).then(
      result => finish(result, false),
      (error: unknown) => finish(failed(messageOf(error) || 'it could not be reached', true), true),
    );
  };

  private record({ health, failure, tolerated }: Result): void {
    const { verdict, check } = this;
    const passed = (this.lastPassed = failure === undefined);
    const disagrees = verdict !== undefined && passed !== (verdict.failure === undefined);
    const needed = passed ? check.healthyThreshold : tolerated ? check.unhealthyThreshold : 1;
    // The first result stands at once, so that a new endpoint is soon in use.
    if (!disagrees || ++this.streak >= needed) {
      this.streak = 0;
      // One that has asked to be left out stays out until it is healthy.
      const isExcluded = verdict?.health === 'DRAINING' && !passed;
      if (!isExcluded && (health !== verdict?.health || failure !== verdict.failure)) {
        this.verdict = failure === undefined ? { health } : { health, failure };
      }
    }
    this.rest(this.env.clock.now());
    this.probed(passed);
  }

  private rest(since: number): void {
    const { jitterMs, jitterShare } = this.check.intervals;
    const { clock, random } = this.env;
    const baseMs = this.intervalMs();
    const ms = baseMs * (1 + jitterShare * random()) + jitterMs * random() + this.owedMs;
    this.restingSince = since;
    this.wait(since + Math.max(ms, MIN_INTERVAL_MS) - clock.now());
  }

  private intervalMs(): number {
    const { intervals } = this.check;
    const isEdge = this.streak > 0;
    if (!this.schedule.hasTraffic) {
      return this.lastPassed && !isEdge ? intervals.noTrafficHealthyMs : intervals.noTrafficMs;
    }
    if (this.lastPassed) return isEdge ? intervals.healthyEdgeMs : intervals.healthyMs;
    return isEdge ? intervals.unhealthyEdgeMs : intervals.unhealthyMs;
  }

  private wait(ms: number): void {
    this.timer?.cancel();
    this.timer = this.env.clock.after(Math.max(ms, 0), () => {
      this.restingSince = undefined;
      this.owedMs = 0;
      this.schedule.pacer.add(this.begin);
    });
  }
}

const SLOTS = 64;
/** A probe gives up its slot after this long, so that silent endpoints cannot hold up the rest. */
const HOLD_MS = 100;

/** A task is given a function to call when it has finished. */
export type Task = (done: () => void) => void;

/** Limits how many of a cluster's probes begin at once. They begin in the order they were due. */
export class ProbePacer {
  private free = SLOTS;
  private readonly waiting = new Set<Task>();

  constructor(private readonly clock: Clock) {}

  add(task: Task): void {
    if (this.free > 0) this.begin(task);
    else this.waiting.add(task);
  }

  remove(task: Task): void {
    this.waiting.delete(task);
  }

  private begin(task: Task): void {
    this.free--;
    let isHeld = true;
    const done = (): void => {
      if (!isHeld) return;
      isHeld = false;
      timer.cancel();
      // In a later turn, or probes that fail without any I/O would all run in this one.
      setImmediate(() => this.next());
    };
    const timer = this.clock.after(HOLD_MS, done);
    task(done);
  }

  private next(): void {
    this.free++;
    const [task] = this.waiting;
    if (!task) return;
    this.waiting.delete(task);
    this.begin(task);
  }
}
