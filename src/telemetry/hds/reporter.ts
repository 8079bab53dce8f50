import { status } from '@grpc/grpc-js';
import { RULES } from '../../resources/profile';
import { FieldError, Validation, type ValidationContext } from '../../resources/validation';
import { RetryingStream } from '../../rpc/retrying-stream';
import {
  describeStatus,
  type Stream,
  type StreamEnd,
  type XdsChannel,
} from '../../rpc/server-channel';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import { connectionFailure, listSome, truncate } from '../../util/text';
import { Capability, ClientMessage } from '../../wire/hds';
import type { Node } from '../../wire/requests';
import { type Assignment, excessOf } from './assignment';
import { validateSpecifier } from './specifier';

const METHOD = '/envoy.service.health.v3.HealthDiscoveryService/StreamHealthCheck';
/** The protocol has no value for gRPC, whose checks are run all the same. */
const PROTOCOLS = [Capability.Protocol.HTTP, Capability.Protocol.TCP];
/** Specifiers are read no faster than this, however fast they are sent. */
const READ_GAP_MS = 10;
/** Probing outlasts a stream, so that a reconnection loses no state, but not for ever. */
const ABANDON_MS = 5 * 60_000;
const REJECTION = 'hds rejection';

/** Keeps a Health Discovery stream open, and reports on whatever the server last assigned. */
export class HealthReporter {
  private readonly stream: RetryingStream;
  /** The interval of the last good specifier, which is unset while nothing is assigned. */
  private intervalMs: number | undefined;
  private accepted: Buffer | undefined;
  /** It is set once this stream has had a specifier. */
  private reportedAt: number | undefined;
  private rejection: string | undefined;
  private abandonment: Timer | undefined;

  constructor(
    private readonly channel: XdsChannel,
    private readonly node: Node,
    private readonly assignment: Assignment,
    private readonly context: ValidationContext,
    private readonly env: Environment,
  ) {
    this.stream = new RetryingStream(() => this.start(), RULES.envoy.streamBackoff, env);
    this.stream.open();
  }

  close(): void {
    this.stream.close();
    this.abandon();
    this.channel.disconnect();
  }

  private get subject(): string {
    return `The HDS server at ${this.channel.config.uri}`;
  }

  private start(): Stream {
    this.reportedAt = undefined;
    return this.channel.open(METHOD, {
      opened: () => {
        const capability = { healthCheckProtocols: PROTOCOLS };
        const healthCheckRequest = { node: this.node, capability };
        this.stream.current?.write(ClientMessage.encode({ healthCheckRequest }).finish());
        this.stream.current?.read();
      },
      received: bytes => this.received(bytes),
      ended: end => this.ended(end),
    });
  }

  private received(bytes: Buffer): void {
    const { clock, log } = this.env;
    const startedAt = clock.now();
    log.forget(this.subject);
    try {
      if (!this.accepted?.equals(bytes)) this.accept(bytes);
      this.rejection = undefined;
    } catch (error) {
      this.reject(error);
    }
    // A logger may have closed the client.
    if (!this.stream.current) return;
    this.abandonment?.cancel();
    this.abandonment = undefined;
    // A server that sends large specifiers without end gets at most a fifth of the process's time.
    const gapMs = Math.max(READ_GAP_MS, 4 * (clock.now() - startedAt));
    this.stream.setTimer('read', gapMs, () => this.stream.current?.read());
    this.reportedAt ??= clock.now();
    this.schedule(this.reportedAt);
  }

  private accept(bytes: Buffer): void {
    const check = new Validation(this.context);
    const { clusters, intervalMs, unsupported } = validateSpecifier(bytes, check);
    this.assignment.replace(clusters);
    this.intervalMs = intervalMs;
    this.accepted = bytes;
    const { log } = this.env;
    const excess = excessOf(this.assignment.probesPerSecond);
    if (excess) log.warn(`${this.subject} ${excess}`);
    if (unsupported.length > 0) {
      const problems = truncate(listSome(unsupported, String), 1000);
      log.warn(`${this.subject} sent clusters that are neither checked nor reported: ${problems}`);
    }
    if (check.skipped.length > 0) {
      log.warn(
        `${this.subject} sent settings that are skipped: ${listSome(check.skipped, String)}`,
      );
    }
  }

  /** The protocol has no NACK, so the log is the only place to say why. */
  private reject(error: unknown): void {
    const problem = error instanceof FieldError ? error.message : `it failed: ${messageOf(error)}`;
    const outcome = this.accepted ? 'the last good one stays in use' : 'nothing is checked';
    if (problem !== this.rejection) this.env.log.forget(REJECTION);
    this.rejection = problem;
    this.env.log.warn(
      `${this.subject} sent a specifier that cannot be used, so ${outcome}: ${truncate(problem, 1000)}`,
      REJECTION,
    );
  }

  /** Counts from the last report, so that a stream of specifiers does not put off the next. */
  private schedule(reportedAt: number): void {
    const { stream, intervalMs } = this;
    const { clock } = this.env;
    if (intervalMs === undefined) return;
    stream.setTimer('report', Math.max(reportedAt + intervalMs - clock.now(), 0), () => {
      // Each report is whole, so one that would have to queue is left out.
      if (stream.current?.unsentBytes === 0) {
        const endpointHealthResponse = this.assignment.report();
        stream.current.write(ClientMessage.encode({ endpointHealthResponse }).finish());
        stream.backoff.reset();
      }
      this.schedule((this.reportedAt = clock.now()));
    });
  }

  private ended({ connected, code, details }: StreamEnd): void {
    const { clock, log } = this.env;
    const { subject } = this;
    const hadWorked = this.reportedAt !== undefined;
    const hasAnother = this.channel.rotate?.(hadWorked) && !hadWorked;
    this.stream.retry(hasAnother ? 0 : undefined);
    this.abandonment ??= clock.after(ABANDON_MS, () => this.abandon());
    // Any server may end a good stream, but this code is also ours for a message that is too large.
    if (hadWorked && code !== status.RESOURCE_EXHAUSTED) return;
    const problem = connected
      ? `ended the stream with ${describeStatus({ code, details })}`
      : `cannot be reached: ${connectionFailure(details)}`;
    log.warn(`${subject} ${problem}`, subject);
  }

  private abandon(): void {
    this.abandonment?.cancel();
    this.assignment.replace([]);
    this.accepted = this.intervalMs = undefined;
  }
}
