import { RetryingStream } from '../../rpc/retrying-stream';
import type { ServerChannel, Stream, StreamEnd } from '../../rpc/server-channel';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { statusName } from '../../util/protocol';
import { truncate } from '../../util/text';
import { type MetricFamily, StreamMetricsMessage } from '../../wire/metrics';
import type { Node } from '../../wire/requests';
import type { ClientMetrics } from './client-metrics';
import { Families, type FamilyOptions } from './families';

const METHOD = '/envoy.service.metrics.v3.MetricsService/StreamMetrics';
const BACKOFF = { initialMs: 500, maxMs: 30_000, multiplier: 2 };
const MIN_INTERVAL_MS = 100;
/** Keeps a message far below the 4 MiB that servers accept, and quick to encode. */
const MAX_BATCH = 500;
/** A server never answers, so a stream that lasts this long is taken to be good. */
const STABLE_MS = 30_000;

interface SinkOptions extends FamilyOptions {
  readonly flushIntervalMs: number;
  /** The most families in one message. Zero leaves it to us. */
  readonly batchSize: number;
}

/** Streams metrics to Envoy's Metrics Service. However slow that is, we hold one message at most. */
export class MetricsSink {
  private readonly families: Families;
  private readonly stream: RetryingStream;
  private readonly description: string;
  /** It is unset until the stream can be written to. */
  private openedAt: number | undefined;
  private identified = false;
  /** What is left of the flush that is under way. */
  private rest: Iterator<MetricFamily, void> | undefined;
  private timer: Timer | undefined;

  constructor(
    private readonly channel: ServerChannel,
    private readonly options: SinkOptions,
    metrics: ClientMetrics,
    private readonly node: Node,
    private readonly env: Environment,
  ) {
    this.families = new Families(metrics, options);
    // Once the backoff is over, the next stream waits for a flush.
    this.stream = new RetryingStream(isRetry => (isRetry ? undefined : this.start()), BACKOFF, env);
    this.description = `The stream to the metrics service at ${channel.config.uri}`;
    this.schedule();
  }

  /** Flushes once more, if the server is listening. */
  async close(): Promise<void> {
    this.timer?.cancel();
    if (this.openedAt === undefined) this.stream.close();
    else this.flush();
    await this.stream.closeAfter(() => !this.rest);
    this.channel.disconnect();
  }

  private schedule(): void {
    const { clock, log } = this.env;
    this.timer = clock.after(Math.max(this.options.flushIntervalMs, MIN_INTERVAL_MS), () => {
      this.schedule();
      if (this.stream.isIdle) return this.stream.open();
      if (this.openedAt === undefined) return;
      if (clock.now() - this.openedAt >= STABLE_MS) {
        this.stream.backoff.reset();
        log.forget(this.description);
      }
      this.flush();
    });
  }

  private start(): Stream {
    return this.channel.open(METHOD, {
      opened: () => {
        this.openedAt = this.env.clock.now();
        this.stream.current?.read();
        this.flush();
      },
      received: () => this.stream.current?.read(),
      ended: end => this.ended(end),
    });
  }

  /** A flush that finds the last one unfinished is left out. Its counts go with the next. */
  private flush(): void {
    if (this.rest) return;
    this.rest = this.families.take();
    this.writeBatch(this.rest);
  }

  private writeBatch(rest: Iterator<MetricFamily, void>): void {
    if (rest !== this.rest) return;
    const limit = Math.min(this.options.batchSize || MAX_BATCH, MAX_BATCH);
    const envoyMetrics: MetricFamily[] = [];
    while (envoyMetrics.length < limit) {
      const next = rest.next();
      if (next.done) break;
      envoyMetrics.push(next.value);
    }
    if (envoyMetrics.length === 0 && this.identified) {
      this.rest = undefined;
      return;
    }
    // The node's metadata is for the control plane, and may hold tokens.
    const identifier = this.identified ? undefined : { node: { ...this.node, metadata: null } };
    this.identified = true;
    const message = StreamMetricsMessage.encode({ identifier, envoyMetrics }).finish();
    this.stream.current?.write(message, () => this.writeBatch(rest));
  }

  private ended({ connected, code, details }: StreamEnd): void {
    this.openedAt = this.rest = undefined;
    this.identified = false;
    this.stream.retry();
    const status = statusName(code);
    if (status === 'OK') return;
    const problem = connected ? `ended with ${status}` : 'could not be opened';
    this.env.log.warn(
      `${this.description} ${problem}: ${truncate(details, 500)}`,
      this.description,
    );
  }
}
