import { status } from '@grpc/grpc-js';
import type { Rules } from '../resources/profile';
import { RetryingStream } from '../rpc/retrying-stream';
import {
  describeStatus,
  type Stream,
  type StreamEnd,
  type XdsChannel,
} from '../rpc/server-channel';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { LoadStatsRequest, LoadStatsResponse } from '../wire/load';
import type { Node } from '../wire/requests';
import { toMilliseconds } from '../wire/scalars';
import { LoadStore } from './load-store';

const METHOD = '/envoy.service.load_stats.v3.LoadReportingService/StreamLoadStats';
const SEND_ALL_CLUSTERS = 'envoy.lrs.supports_send_all_clusters';
const MIN_INTERVAL_MS = 100;
/** This stands in for an interval that is unset, zero or negative. */
const DEFAULT_INTERVAL_MS = 1000;

/** What the server last asked for on this stream. */
interface Demand {
  readonly intervalMs: number;
  readonly isWanted: (cluster: string) => boolean;
}

/** Keeps a load-report stream open to one server while there is anything to report (gRFC A27). */
export class LoadReporter {
  readonly store: LoadStore;
  private readonly stream: RetryingStream;
  private readonly description: string;
  private demand: Demand | undefined;
  /** It outlasts a stream, so that streams shorter than the interval still carry reports. */
  private reportedAt = 0;
  private lastWasEmpty = false;
  private isClosed = false;

  constructor(
    private readonly channel: XdsChannel,
    private readonly node: Node,
    rules: Rules,
    private readonly env: Environment,
  ) {
    this.description = `The load-report stream to the xDS server at ${channel.config.uri}`;
    this.stream = new RetryingStream(isRetry => this.start(isRetry), rules.streamBackoff, env);
    this.store = new LoadStore(env, () => {
      if (this.stream.isIdle) this.stream.open();
    });
  }

  /** Sends a last report, if the server is listening and there is anything to tell it. */
  async close(): Promise<void> {
    const { stream, demand } = this;
    const { current } = stream;
    this.isClosed = true;
    const clusterStats = current && demand ? this.store.take(demand.isWanted) : [];
    if (clusterStats.length > 0) {
      this.send({ clusterStats });
      await stream.closeAfter(() => current?.unsentBytes === 0);
    }
    stream.close();
    this.channel.disconnect();
  }

  private start(isRetry: boolean): Stream | undefined {
    if (isRetry && this.store.empty) return void this.channel.disconnect();
    if (!isRetry) this.reportedAt = this.env.clock.now();
    this.demand = undefined;
    this.lastWasEmpty = false;
    return this.channel.open(METHOD, {
      opened: () => {
        const clientFeatures = [...(this.node.clientFeatures ?? []), SEND_ALL_CLUSTERS];
        this.send({ node: { ...this.node, clientFeatures } });
        this.stream.current?.read();
      },
      received: bytes => this.received(bytes),
      ended: end => this.ended(end),
    });
  }

  private send(request: Parameters<typeof LoadStatsRequest.encode>[0]): void {
    this.stream.current?.write(LoadStatsRequest.encode(request).finish());
  }

  private received(bytes: Buffer): void {
    if (this.isClosed) return;
    let response: LoadStatsResponse;
    try {
      response = LoadStatsResponse.decode(bytes);
    } catch (error) {
      return this.retry(`had an unreadable response: ${messageOf(error)}`);
    }
    const { clusters, sendAllClusters, loadReportingInterval: interval } = response;
    const { clock, log } = this.env;
    log.forget(this.description);
    if (response.reportEndpointGranularity) {
      log.warn(
        `${this.description} asks for report_endpoint_granularity, but gets only localities`,
      );
    }
    const names = new Set(clusters);
    const askedMs = interval ? toMilliseconds(interval) : 0;
    const demand = (this.demand = {
      intervalMs: askedMs > 0 ? Math.max(askedMs, MIN_INTERVAL_MS) : DEFAULT_INTERVAL_MS,
      isWanted: (name: string) => sendAllClusters || names.has(name),
    });
    this.stream.backoff.reset();
    this.stream.current?.read();
    // We count from the last report, so that a server that repeats itself does not put off the next.
    const delayMs = this.reportedAt + demand.intervalMs - clock.now();
    if (delayMs > 0) this.stream.setTimer('report', delayMs, () => this.report(demand));
    else this.report(demand);
  }

  private report(demand: Demand): void {
    const { stream, store } = this;
    this.reportedAt = this.env.clock.now();
    // Counts are safe in the store, but would be lost with the stream if they queued in it.
    if (stream.current?.unsentBytes === 0) {
      if (store.empty) {
        stream.stop();
        return this.channel.disconnect();
      }
      const clusterStats = store.take(demand.isWanted);
      const isEmpty = clusterStats.length === 0;
      // One empty report tells the server that the load has stopped.
      if (!isEmpty || !this.lastWasEmpty) this.send({ clusterStats });
      this.lastWasEmpty = isEmpty;
    }
    stream.setTimer('report', demand.intervalMs, () => this.report(demand));
  }

  private ended({ connected, code, details }: StreamEnd): void {
    // The discovery stream tells of an unreachable server, and any server may end a good stream.
    if (!connected || this.demand) return this.stream.retry();
    const advice =
      code === status.UNIMPLEMENTED ? ". It may not serve the clusters' `lrs_server`" : '';
    this.retry(`ended with ${describeStatus({ code, details })}${advice}`);
  }

  private retry(problem: string): void {
    this.stream.retry();
    this.env.log.warn(`${this.description} ${problem}`, this.description);
  }
}
