import { setTimeout as sleep } from 'node:timers/promises';
import type { TargetDump } from '../../inspect/dump';
import { linkerdStates } from '../../inspect/dump/linkerd';
import { monotonicNow } from '../../util/clock';
import { inSlices } from '../slices';
import type { Subject } from '../subject';
import { bad, good, isUsable, serverBadge } from './badges';
import { buildGraph, type Graph } from './graph';
import type { Problem, SourceView, Totals } from './model';
import { findProblems } from './problems';
import { RateMeter, sum } from './rates';
import { indexResources } from './resources';

const MIN_AGE_MS = 500;
/** A snapshot is reused for this many times as long as it took, which bounds the page's cost. */
const REUSE_FACTOR = 20;
const MAX_AGE_MS = 10_000;
/** A busy process may take long over a snapshot, and must not seem to have stopped answering. */
const PATIENCE_MS = 1000;
/** The memory is given back once no page has asked for this long. */
const FORGET_MS = 30_000;

export interface Snapshot {
  readonly takenAt: number;
  readonly nodeId: string;
  readonly linkerd: true | undefined;
  readonly sources: readonly SourceView[];
  readonly totals: Totals;
  readonly problems: readonly Problem[];
  readonly graph: Graph;
  readonly targets: readonly TargetDump[];
}

/** Reads a client for all the pages that are open, no more often than its size allows. */
export class Snapshots {
  private latest: Promise<Snapshot> | undefined;
  private finished: Snapshot | undefined;
  private staleAt = 0;
  private meter = new RateMeter();
  private readonly forget = setTimeout(() => {
    this.latest = this.finished = undefined;
    this.meter = new RateMeter();
  }, FORGET_MS).unref();

  constructor(private readonly subject: Subject) {}

  get(): Promise<Snapshot> {
    this.forget.refresh();
    const { finished } = this;
    const newest = this.newest();
    return finished ? Promise.race([newest, sleep(PATIENCE_MS, finished, { ref: false })]) : newest;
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
    const dump = yield* this.subject.dumpSteps({ values: false });
    const rates = yield* this.meter.read(dump.clusters, takenAt);
    const index = yield* indexResources(dump);
    const graph = yield* buildGraph(dump, index, rates);
    const totals = {
      targets: graph.targetCount,
      clusters: graph.clusters.size,
      endpoints: 0,
      usableEndpoints: 0,
      rate: rates && 0,
    };
    for (const { name, endpoints, members } of dump.clusters) {
      yield;
      if (members) continue;
      totals.endpoints += endpoints.length;
      totals.usableEndpoints += endpoints.filter(isUsable).length;
      if (totals.rate !== undefined) totals.rate += sum(rates?.get(name)?.values());
    }
    const sources = [
      ...dump.servers.map(server => ({
        name: server.uri,
        kind: server.controller ?? (server.apiType === 'GRPC' ? 'ADS' : 'Delta ADS'),
        badge: serverBadge(server),
      })),
      ...linkerdStates(dump).map(({ subject, state, error }) => ({
        name: subject,
        kind: 'Linkerd',
        badge: error ? bad(state) : good(state),
      })),
      ...dump.sources.map(({ description, kind, error }) => ({
        name: description,
        kind,
        badge: error ? bad('failing') : good('in use'),
      })),
    ];
    const problems = yield* findProblems(dump, index);
    const { node, targets } = dump;
    this.finished = {
      takenAt,
      nodeId: node.id,
      linkerd: dump.linkerd && true,
      sources,
      totals,
      problems,
      graph,
      targets,
    };
    return this.finished;
  }
}
