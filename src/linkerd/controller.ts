import { type ChannelCredentials, type ChannelOptions, status } from '@grpc/grpc-js';
import { ServerChannel, type Stream, type StreamEnd } from '../rpc/server-channel';
import type { ServerConfig } from '../rpc/server-config';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { connectionFailure, truncate } from '../util/text';
import {
  type ControllerConfig,
  type ControllerName,
  type LinkerdConfig,
  variableOf,
} from './config';
import { ControllerWatch, type WatchHandler } from './controller-watch';

const CALL_TIMEOUT_MS = 10_000;
const MAX_MESSAGE_BYTES = 64 * 1024 * 1024;
const FINAL_CODES: readonly status[] = [status.INVALID_ARGUMENT, status.FAILED_PRECONDITION];

/** How a controller that has a name is reached. */
export interface ControllerTls {
  /** Another object once we have another certificate to present. */
  credentials(): ChannelCredentials;
}

/** One of Linkerd's controllers. It connects on first use, and never keeps the process alive. */
export class Controller {
  /** As in "the Linkerd policy controller at 10.0.0.1:8090". */
  readonly description: string;
  /** Why it cannot be reached. */
  error: XdsError | undefined;
  private isConnected = false;
  private link: { channel: ServerChannel; credentials?: ChannelCredentials } | undefined;
  private readonly users = new Set<{ cancel(): void }>();
  private closed = false;

  constructor(
    readonly kind: ControllerName,
    readonly config: ControllerConfig,
    readonly timeouts: LinkerdConfig['streams'],
    readonly env: Environment,
    private readonly tls?: ControllerTls,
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
   * Keeps a server stream open until it is cancelled, or ends with one of `finalCodes`. The handler
   * is never called before this returns.
   */
  watch(
    method: string,
    request: Uint8Array,
    handler: WatchHandler,
    finalCodes = FINAL_CODES,
  ): { cancel(): void } {
    if (this.closed) return { cancel: () => undefined };
    const watch = new ControllerWatch(this, { method, request, finalCodes }, handler);
    const user = {
      cancel: (): void => {
        this.users.delete(user);
        watch.cancel();
      },
    };
    this.users.add(user);
    return user;
  }

  /** One attempt at a unary call, for ten seconds at most. Rejects with an XdsError. */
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

  /** One stream, with no retry. It counts as `opened` once the controller is known to be there. */
  attempt(
    method: string,
    request: Uint8Array,
    handler: {
      opened?(stream: Stream): void;
      message(bytes: Buffer): void;
      ended(error: XdsError, code: status): void;
    },
  ): Stream {
    const channel = this.channel();
    const stream = channel.open(method, {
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
    this.link?.channel.retire();
    this.link = undefined;
  }

  /** New streams move to a new connection once there is a new certificate to present. */
  private channel(): ServerChannel {
    const credentials = this.tls?.credentials();
    if (this.link && this.link.credentials === credentials) return this.link.channel;
    this.disconnect();
    const { address, name } = this.config;
    const server = { uri: `dns:${address}`, credentials: { type: 'insecure' } } as ServerConfig;
    const options: ChannelOptions = {
      'grpc.max_receive_message_length': MAX_MESSAGE_BYTES,
      'grpc.enable_http_proxy': 0,
      ...(name && { 'grpc.default_authority': address }),
    };
    const channel = new ServerChannel(server, options, this.env, credentials);
    this.link = { channel, ...(credentials && { credentials }) };
    return channel;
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
    const outcome = `${status[code] ?? code}${details && code ? `: ${truncate(details, 500)}` : ''}`;
    const call = method.slice(method.lastIndexOf('/') + 1);
    return new XdsError('STREAM_FAILED', `${call} on ${description} ended with ${outcome}`);
  }
}
