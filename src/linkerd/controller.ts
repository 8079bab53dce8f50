import { type ChannelOptions, status } from '@grpc/grpc-js';
import { RetryingStream } from '../rpc/retrying-stream';
import { describeStatus, ServerChannel, type Stream, type StreamEnd } from '../rpc/server-channel';
import type { ServerConfig } from '../rpc/server-config';
import type { Environment } from '../util/environment';
import { messageOf, XdsError } from '../util/errors';
import { connectionFailure } from '../util/text';
import {
  type ControllerConfig,
  type ControllerName,
  type LinkerdConfig,
  variableOf,
} from './config';
import type { ControllerTls } from './dial';

const CALL_TIMEOUT_MS = 10_000;
const MAX_MESSAGE_BYTES = 64 * 1024 * 1024;
const FINAL_CODES: readonly status[] = [status.INVALID_ARGUMENT, status.FAILED_PRECONDITION];
const BACKOFF = { initialMs: 100, maxMs: 60_000, multiplier: 2, addedJitter: 0.1 };

export interface WatchHandler {
  /** A stream has begun, the first or a later one. */
  opened?(stream: Pick<Stream, 'whenResponsive'>): void;
  message(bytes: Buffer): void;
  /** Unless it is `final`, another stream follows. An OK that follows a message is no failure. */
  failed(error: XdsError, code: status, final: boolean): void;
}

/** One of Linkerd's controllers. It connects on first use, and never keeps the process alive. */
export class Controller {
  /** It reads like "the Linkerd policy controller at 10.0.0.1:8090". */
  readonly description: string;
  /** Why it cannot be reached. */
  error: XdsError | undefined;
  private isConnected = false;
  private connection: { channel: ServerChannel; tls: ControllerTls | undefined } | undefined;
  private readonly users = new Set<{ cancel(): void }>();
  private closed = false;

  constructor(
    readonly kind: ControllerName,
    readonly config: ControllerConfig,
    private readonly timeouts: LinkerdConfig['streams'],
    readonly env: Environment,
    private readonly createTls?: () => ControllerTls,
  ) {
    this.description = `the Linkerd ${kind} controller at ${config.address}`;
  }

  get state(): 'idle' | 'connecting' | 'connected' | 'waiting' | 'closed' {
    if (this.closed) return 'closed';
    if (this.error) return 'waiting';
    if (!this.isConnected && this.users.size === 0) return 'idle';
    return this.isConnected ? 'connected' : 'connecting';
  }

  /**
   * Keeps a server stream open until it is cancelled, or ends with one of `finalCodes`. It is also
   * reopened when it falls silent or grows old. The handler is never called before this returns.
   */
  watch(
    method: string,
    request: Uint8Array,
    handler: WatchHandler,
    finalCodes = FINAL_CODES,
  ): { cancel(): void } {
    if (this.closed) return { cancel: () => undefined };
    const { initialTimeoutMs, idleTimeoutMs, lifetimeMs } = this.timeouts;
    let silentStreams = 0;
    /** A delay of zero is no limit. */
    const reopenAfter = (timer: 'silence' | 'lifetime', delayMs: number): void =>
      watch.setTimer(timer, delayMs || undefined, () => watch.open());
    const start = (): Stream => {
      let hasSpoken = false;
      return this.attempt(method, request, {
        opened: stream => {
          // A Service with no endpoints is silent, and is asked less and less often.
          const firstMessageMs = initialTimeoutMs * 2 ** Math.min(silentStreams++, 20);
          reopenAfter('silence', Math.min(firstMessageMs, idleTimeoutMs || Infinity));
          reopenAfter('lifetime', lifetimeMs);
          this.guard(() => handler.opened?.(stream));
        },
        message: bytes => {
          hasSpoken = true;
          silentStreams = 0;
          watch.backoff.reset();
          reopenAfter('silence', idleTimeoutMs);
          this.guard(() => handler.message(bytes));
        },
        ended: (error, code) => {
          const final = finalCodes.includes(code);
          if (final) watch.close();
          else watch.retry(Math.min(watch.backoff.next(), BACKOFF.maxMs));
          if (code !== status.OK || !hasSpoken)
            this.guard(() => handler.failed(error, code, final));
        },
      });
    };
    const watch = new RetryingStream(start, BACKOFF, this.env);
    watch.open();
    const user = {
      cancel: (): void => {
        this.users.delete(user);
        watch.close();
      },
    };
    this.users.add(user);
    return user;
  }

  /** Makes one attempt at a unary call, for ten seconds at most. Rejects with an XdsError. */
  call(method: string, request: Uint8Array): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      const closed = new XdsError('CLIENT_CLOSED', 'The LinkerdClient is closed');
      if (this.closed) return reject(closed);
      let answer: Buffer | undefined;
      const finish = (error: XdsError, code: status): void => {
        this.users.delete(user);
        timer.cancel();
        stream.cancel();
        if (answer && code === status.OK) resolve(answer);
        else reject(error);
      };
      const stream = this.attempt(method, request, {
        message: bytes => (answer ??= bytes),
        ended: finish,
      });
      const timer = this.env.clock.after(CALL_TIMEOUT_MS, () => {
        const details = `no answer within ${CALL_TIMEOUT_MS / 1000} s`;
        const error = this.describe(method, {
          connected: false,
          code: status.UNAVAILABLE,
          details,
        });
        // Calls are too few and too short for the channel to find out that its connection is dead.
        this.disconnect();
        this.setError(error);
        finish(error, status.DEADLINE_EXCEEDED);
      });
      const user = { cancel: () => finish(closed, status.CANCELLED) };
      this.users.add(user);
    });
  }

  /** Opens one stream, which counts as `opened` once the controller is known to be there. */
  private attempt(
    method: string,
    request: Uint8Array,
    handler: {
      opened?(stream: Stream): void;
      message(bytes: Buffer): void;
      ended(error: XdsError, code: status): void;
    },
  ): Stream {
    const stream = this.channel().open(method, {
      // A watch is always waiting: a change of endpoints or of policy may come at any time.
      isWaiting: () => true,
      opened: () => {
        stream.write(request);
        stream.halfClose();
        stream.read();
      },
      answered: () => {
        this.setError(undefined);
        handler.opened?.(stream);
      },
      received: bytes => {
        this.setError(undefined);
        handler.message(bytes);
        stream.read();
      },
      ended: end => {
        const error = this.describe(method, end);
        if (!end.connected) this.setError(error);
        handler.ended(error, end.code);
      },
    });
    return stream;
  }

  close(): void {
    this.closed = true;
    for (const user of [...this.users]) user.cancel();
    this.disconnect();
  }

  private disconnect(): void {
    this.connection?.channel.retire();
    this.connection = undefined;
  }

  /** New streams move to a new connection once there is a new certificate to present. */
  private channel(): ServerChannel {
    if (this.connection && !this.connection.tls?.isStale) return this.connection.channel;
    this.disconnect();
    const { address, name } = this.config;
    const server = { uri: `dns:${address}`, credentials: { type: 'insecure' } } as ServerConfig;
    const options: ChannelOptions = {
      'grpc.max_receive_message_length': MAX_MESSAGE_BYTES,
      'grpc.enable_http_proxy': 0,
      ...(name && { 'grpc.default_authority': address }),
    };
    const tls = this.createTls?.();
    this.connection = { channel: new ServerChannel(server, options, this.env, tls), tls };
    return this.connection.channel;
  }

  /** What is thrown here would otherwise reach grpc-js, and end the process. */
  private guard(work: () => void): void {
    try {
      work();
    } catch (error) {
      this.env.log.warn(
        `A message from ${this.description} could not be handled: ${messageOf(error)}`,
      );
    }
  }

  private setError(error: XdsError | undefined): void {
    const isNews = error ? !this.error : !this.isConnected;
    this.error = error;
    this.isConnected = !error;
    if (!isNews) return;
    const { log, reporter } = this.env;
    if (error) log.warn(error.message, this.description);
    else log.forget(this.description);
    reporter?.connection(this.config.address, error);
  }

  private describe(method: string, { connected, code, details }: StreamEnd): XdsError {
    const { kind, description } = this;
    if (!connected) {
      const name = this.config.name ? ` and ${variableOf(`${kind}Name`)}` : '';
      return new XdsError(
        'SERVER_UNREACHABLE',
        `T${description.slice(1)} is unreachable: ${connectionFailure(details)}. ` +
          `Check that it is running, and ${variableOf(`${kind}Address`)}${name}`,
      );
    }
    const outcome = describeStatus({ code, details: code === status.OK ? '' : details });
    const call = method.slice(method.lastIndexOf('/') + 1);
    return new XdsError('STREAM_FAILED', `${call} on ${description} ended with ${outcome}`);
  }
}
