import { status } from '@grpc/grpc-js';
import type { Rules } from '../resources/profile';
import type { Stream, StreamEnd } from '../rpc/server-channel';
import type { Link } from '../sources/grpc/discovery-stream';
import { Backoff } from '../util/backoff';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { truncate } from '../util/text';
import { LoadStatsRequest, LoadStatsResponse } from '../wire/load';
import type { Node } from '../wire/requests';
import { toMilliseconds } from '../wire/scalars';
import { linger } from './linger';
import { LoadStore } from './load-store';

const METHOD = '/envoy.service.load_stats.v3.LoadReportingService/StreamLoadStats';
const SEND_ALL_CLUSTERS = 'envoy.lrs.supports_send_all_clusters';
const MIN_INTERVAL_MS = 100;
/** For an interval that is unset, zero or negative. */
const DEFAULT_INTERVAL_MS = 1000;

/** What the server last asked for on this stream. */
interface Demand {
  readonly intervalMs: number;
  readonly isWanted: (cluster: string) => boolean;
}

/** Keeps a load-report stream open to one server while there is anything to report (gRFC A27). */
export class LoadReporter {
  readonly store: LoadStore;
  private state: 'idle' | 'running' | 'closed' = 'idle';
  private readonly backoff: Backoff;
  private readonly description: string;
  private stream: Stream | undefined;
  private demand: Demand | undefined;
  /** For the next report while there is a stream, and otherwise for the next stream. */
  private timer: Timer | undefined;
  /** Outlasts a stream, so that streams shorter than the interval still carry reports. */
  private reportedAt = 0;
  private lastWasEmpty = false;

  constructor(
    private readonly channel: Link,
    private readonly node: Node,
    rules: Rules,
    private readonly env: Environment,
  ) {
    this.description = `The load-report stream to the xDS server at ${channel.config.uri}`;
    this.backoff = new Backoff(rules.streamBackoff, env.random);
    this.store = new LoadStore(env, () => this.wake());
  }

  /** Sends a last report, if the server is listening and there is anything to tell it. */
  async close(): Promise<void> {
    const { stream, demand } = this;
    this.state = 'closed';
    this.timer?.cancel();
    const clusterStats = demand ? this.store.take(demand.isWanted) : [];
    if (stream && clusterStats.length > 0) {
      stream.write(LoadStatsRequest.encode({ clusterStats }).finish());
      await linger(
        () => this.stream !== undefined,
        () => stream.unsentBytes === 0,
      );
    }
    this.stop('closed');
  }

  private wake(): void {
    if (this.state !== 'idle') return;
    this.state = 'running';
    this.reportedAt = this.env.clock.now();
    this.open();
  }

  private open(): void {
    this.lastWasEmpty = false;
    this.stream = this.channel.open(METHOD, {
      opened: () => this.opened(),
      received: bytes => this.received(bytes),
      ended: end => this.ended(end),
    });
  }

  private opened(): void {
    const clientFeatures = [...(this.node.clientFeatures ?? []), SEND_ALL_CLUSTERS];
    this.stream?.write(
      LoadStatsRequest.encode({ node: { ...this.node, clientFeatures } }).finish(),
    );
    this.stream?.read();
  }

  private received(bytes: Buffer): void {
    if (this.state === 'closed') return;
    let response: LoadStatsResponse;
    try {
      response = LoadStatsResponse.decode(bytes);
    } catch (error) {
      return this.retry(`had an unreadable response: ${messageOf(error)}`);
    }
    const { clusters, sendAllClusters, loadReportingInterval: interval } = response;
    const { log } = this.env;
    log.forget(this.description);
    if (response.reportEndpointGranularity) {
      log.warn(
        `${this.description} asks for report_endpoint_granularity, but gets only localities`,
      );
    }
    const names = new Set(clusters);
    const askedMs = interval ? toMilliseconds(interval) : 0;
    this.demand = {
      intervalMs: askedMs > 0 ? Math.max(askedMs, MIN_INTERVAL_MS) : DEFAULT_INTERVAL_MS,
      isWanted: name => sendAllClusters || names.has(name),
    };
    this.backoff.reset();
    this.stream?.read();
    this.schedule(this.demand);
  }

  /**
   * Counts from the last report, so that a server that repeats itself does not put off the next.
   */
  private schedule(demand: Demand): void {
    const { clock } = this.env;
    const delayMs = this.reportedAt + demand.intervalMs - clock.now();
    this.timer?.cancel();
    if (delayMs > 0) this.timer = clock.after(delayMs, () => this.report(demand));
    else this.report(demand);
  }

  private report(demand: Demand): void {
    const { stream, store } = this;
    this.reportedAt = this.env.clock.now();
    // Counts are safe in the store, but would be lost with the stream if they queued in it.
    if (stream?.unsentBytes === 0) {
      if (store.empty) return this.stop('idle');
      const clusterStats = store.take(demand.isWanted);
      const isEmpty = clusterStats.length === 0;
      // One empty report tells the server that the load has stopped.
      if (!isEmpty || !this.lastWasEmpty)
        stream.write(LoadStatsRequest.encode({ clusterStats }).finish());
      this.lastWasEmpty = isEmpty;
    }
    this.timer = this.env.clock.after(demand.intervalMs, () => this.report(demand));
  }

  private ended({ connected, code, details }: StreamEnd): void {
    if (this.state === 'closed') return this.dropStream();
    // The discovery stream tells of an unreachable server, and any server may end a good stream.
    if (!connected || this.demand) return this.retry(undefined);
    const advice =
      code === status.UNIMPLEMENTED ? ". It may not serve the clusters' `lrs_server`" : '';
    this.retry(`ended with ${status[code] ?? code}: ${truncate(details, 500)}${advice}`);
  }

  private retry(problem: string | undefined): void {
    this.dropStream();
    this.timer = this.env.clock.after(this.backoff.next(), () => {
      if (this.store.empty) this.stop('idle');
      else this.open();
    });
    if (problem) this.env.log.warn(`${this.description} ${problem}`, this.description);
  }

  private stop(state: 'idle' | 'closed'): void {
    this.state = state;
    this.dropStream();
    this.channel.disconnect();
  }

  private dropStream(): void {
    this.timer?.cancel();
    this.stream?.cancel();
    this.timer = this.stream = this.demand = undefined;
  }
}
