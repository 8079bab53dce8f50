import { setTimeout as sleep } from 'node:timers/promises';
import type { ClusterDump, TargetDump, XdsDump } from '../../inspect/dump';
import { monotonicNow, runInSlices } from '../../util/clock';
import { isUsable } from './badges';
import { buildGraph, type Counts, type Graph, sum } from './graph';
import type { View } from './model';
import { findProblems, sourcesOf } from './problems';
import { ResourceIndex } from './resources';

const MIN_AGE_MS = 500;
/** A snapshot is reused for this many times as long as it took, which bounds the page's cost. */
const REUSE_FACTOR = 20;
const MAX_AGE_MS = 10_000;
/** A busy process may take long over a snapshot, and must not seem to have stopped answering. */
const MAX_WAIT_MS = 1000;
/** The memory is given back once no page has asked for this long. */
const FORGET_MS = 30_000;
/** Rates are averaged over about this long, or else over the time between two readings. */
const WINDOW_MS = 5000;

type Summary = Pick<View, 'nodeId' | 'linkerd' | 'sources' | 'totals' | 'problems'>;

export interface Snapshot extends Summary {
  readonly takenAt: number;
  readonly graph: Graph;
  readonly targets: readonly TargetDump[];
}

/** Runs a long job between the process's other work. */
export function inSlices<T>(steps: Generator<void, T>): Promise<T> {
  return new Promise((resolve, reject) => runInSlices(steps, () => true, resolve, reject));
}

/** Reads a client for all the pages that are open, no more often than its size allows. */
export class Snapshots {
  private latest: Promise<Snapshot> | undefined;
  private finished: Snapshot | undefined;
  private staleAt = 0;
  private readings: { at: number; counts: Counts }[] = [];
  private readonly forget = setTimeout(() => {
    this.latest = this.finished = undefined;
    this.readings = [];
  }, FORGET_MS).unref();

  constructor(private readonly dumpSteps: () => Generator<void, XdsDump>) {}

  get(): Promise<Snapshot> {
    this.forget.refresh();
    const { finished } = this;
    const newest = this.newest();
    return finished ? Promise.race([newest, sleep(MAX_WAIT_MS, finished, { ref: false })]) : newest;
  }

  private newest(): Promise<Snapshot> {
    const start = monotonicNow();
    if (this.latest && start < this.staleAt) return this.latest;
    this.staleAt = Infinity;
    return (this.latest = inSlices(this.take(start)).finally(() => {
      const end = monotonicNow();
      this.staleAt = end + Math.min(Math.max((end - start) * REUSE_FACTOR, MIN_AGE_MS), MAX_AGE_MS);
    }));
  }

  private *take(takenAt: number): Generator<void, Snapshot> {
    const dump = yield* this.dumpSteps();
    const rates = yield* this.rates(dump.clusters, takenAt);
    const index = yield* new ResourceIndex().read(dump);
    const graph = yield* buildGraph(dump, index, rates);
    const counts = { targets: graph.targetCount, clusters: graph.clusters.size };
    const totals = { ...counts, endpoints: 0, usableEndpoints: 0, rate: rates && 0 };
    for (const { name, endpoints, members } of dump.clusters) {
      yield;
      if (members) continue;
      totals.endpoints += endpoints.length;
      totals.usableEndpoints += endpoints.filter(isUsable).length;
      if (totals.rate !== undefined) totals.rate += sum(rates?.get(name)?.values());
    }
    const problems = yield* findProblems(dump, index);
    const { node, linkerd, targets } = dump;
    const client = { nodeId: node.id, linkerd: linkerd && true, sources: sourcesOf(dump) };
    return (this.finished = { ...client, takenAt, totals, problems, graph, targets });
  }

  /** Gives the requests a second of each endpoint that has had any, or nothing the first time. */
  private *rates(
    clusters: readonly ClusterDump[],
    at: number,
  ): Generator<void, Counts | undefined> {
    const { readings } = this;
    while (readings[1] && at - readings[1].at >= WINDOW_MS) readings.shift();
    const [base] = readings;
    const counts = new Map<string, Map<string, number>>();
    const rates = new Map<string, Map<string, number>>();
    for (const { name, endpoints } of clusters) {
      yield;
      const used = endpoints.filter(({ requests }) => requests);
      if (used.length === 0) continue;
      const now = new Map(used.map(({ address, requests = 0 }) => [address, requests]));
      counts.set(name, now);
      if (!base) continue;
      const before = base.counts.get(name);
      const own = new Map<string, number>();
      for (const [address, count] of now) {
        // A count falls when a channel closes and takes its own part with it.
        const added = Math.max(count - (before?.get(address) ?? 0), 0);
        own.set(address, (added * 1000) / (at - base.at));
      }
      rates.set(name, own);
    }
    readings.push({ at, counts });
    return base && rates;
  }
}
