import { type ChannelOptions, connectivityState, Metadata, status } from '@grpc/grpc-js';
import type { ClientTls } from '../security/client-tls';
import { systemClock, type Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { truncate } from '../util/text';
import { asBuffer } from '../wire/scalars';
import {
  type Authorization,
  type Authorizer,
  createAuthorizer,
  type TokenError,
} from './call-credentials';
import { RpcChannel, serverTarget } from './channel';
import { MIN_CONNECT_TIMEOUT_MS } from './connector';
import { Liveness, type MonitoredStream, SILENCE } from './liveness';
import type { ServerConfig } from './server-config';

const MAX_MESSAGE = 'grpc.max_receive_message_length';
/** A new connection has this much real time to bring a message before the server is probed. */
const FIRST_MESSAGE_MS = 250;
/** A server that sends but never reads would otherwise grow our queue of answers without end. */
const MAX_UNSENT_BYTES = 256 * 1024 * 1024;

const DEFAULT_OPTIONS: ChannelOptions = {
  // Go servers disconnect a client that pings more often than every five minutes.
  'grpc.keepalive_time_ms': 5 * 60_000,
  'grpc.keepalive_timeout_ms': 20_000,
  'grpc-node.flow_control_window': 4 * 1024 * 1024,
};

export interface StreamEnd {
  /** It is false if the server was never reached, or has fallen silent. */
  readonly connected: boolean;
  readonly code: status;
  readonly details: string;
}

/** The status that a stream ended with, for a message. */
export function describeStatus({ code, details }: Omit<StreamEnd, 'connected'>): string {
  return `${status[code] ?? code}${details && `: ${truncate(details, 500)}`}`;
}

export interface StreamHandler {
  /** The stream can be written to. */
  opened(): void;
  /** The server has answered something on this connection. It comes once, before any message. */
  answered?(): void;
  /** One message comes for each call of `read`. */
  received(message: Buffer): void;
  /** It is not called after `cancel`. */
  ended(end: StreamEnd): void;
  /**
   * Whether something is waiting for a message. While it is, a server that answers nothing at all is
   * given up on within 30 s: its streams end as not `connected`, and the next has a new connection.
   */
  isWaiting?(): boolean;
}

/** The way to a management server, or to one of a list of them. */
export interface XdsChannel extends Pick<ServerChannel, 'config' | 'open' | 'disconnect'> {
  /** Moves on to the next server after a failure. Returns false once each has failed in turn. */
  rotate?(hadWorked: boolean): boolean;
}

/** The connection to one management server, shared by its streams. */
export class ServerChannel {
  private channel: RpcChannel | undefined;
  private liveness: Liveness | undefined;
  private authorizer: Authorizer | undefined;
  private readonly streams = new Set<Stream>();
  private turn = 0;
  private retired = false;

  constructor(
    readonly config: ServerConfig,
    private readonly options: ChannelOptions,
    private readonly env: Environment,
    /** It takes the place of the credentials that `config` describes. */
    private readonly tls?: ClientTls,
  ) {}

  /** Makes one attempt at a stream, with no backoff. No handler runs before it returns. */
  open(method: string, handler: StreamHandler): Stream {
    const stream = new Stream(handler, neverConnected => {
      this.streams.delete(stream);
      // Left alone, the channel would go on trying on its own schedule, beside ours.
      // A cluster's next stream starts with its next endpoint, in case this one is at fault.
      if ((neverConnected || this.config.cluster) && this.streams.size === 0) {
        this.channel?.destroySockets();
        this.disconnect();
      }
      if (this.retired) this.disconnect();
    });
    this.streams.add(stream);
    stream.timeout = this.env.clock.after(MIN_CONNECT_TIMEOUT_MS, () => {
      const reason = `no answer within ${MIN_CONNECT_TIMEOUT_MS / 1000} s`;
      // Streams that took turns to wait on a dead handshake would otherwise keep it for ever.
      if (stream.connected) stream.fail(reason);
      else this.giveUp(reason);
    });
    try {
      this.authorizer ??= createAuthorizer(this.config, this.env);
      const channel = (this.channel ??= this.connect());
      stream.startWhenSettled(channel, method, this.authorizer, () => this.livenessOf(channel));
    } catch (error) {
      queueMicrotask(() => stream.fail(messageOf(error)));
    }
    return stream;
  }

  /** Closes the connection, unless a stream is using it. */
  disconnect(): void {
    if (this.streams.size > 0) return;
    this.liveness?.close();
    this.channel?.close();
    this.channel = this.liveness = undefined;
  }

  /** Closes the connection as soon as no stream is using it. */
  retire(): void {
    this.retired = true;
    this.disconnect();
  }

  private livenessOf(channel: RpcChannel): Liveness {
    if (this.liveness?.isCurrent) return this.liveness;
    return (this.liveness = new Liveness(channel, this.env.clock, () => this.giveUp(SILENCE)));
  }

  /** Ends every stream, and the connection. */
  private giveUp(reason: string): void {
    const { channel } = this;
    // The handlers may open streams, which belong to the next connection.
    this.channel = this.liveness = undefined;
    for (const stream of [...this.streams]) stream.abandon(reason);
    channel?.destroySockets();
    channel?.close();
  }

  private connect(): RpcChannel {
    const { config, tls } = this;
    const options: ChannelOptions = {
      ...DEFAULT_OPTIONS,
      ...config.channelOptions,
      ...this.options,
      // grpc-js calls a message written once it is in the retry buffer, even with retries off.
      'grpc.per_rpc_retry_buffer_size': 0,
    };
    // A negative limit is none.
    const limit = config.channelOptions?.[MAX_MESSAGE] ?? -1;
    if (limit >= 0) options[MAX_MESSAGE] = Math.min(limit, options[MAX_MESSAGE] ?? limit);
    const target = serverTarget(config, this.env, options, this.turn++);
    return new RpcChannel(tls ? { ...target, tls } : target, options);
  }
}

/** A bidirectional stream of raw messages. */
export class Stream implements MonitoredStream {
  timeout: Timer | undefined;
  connected = false;
  private channel: RpcChannel | undefined;
  private call: ReturnType<RpcChannel['createCall']> | undefined;
  private liveness: Liveness | undefined;
  private firstAnswer: Timer | undefined;
  private isAnswered = false;
  private over = false;
  /** grpc-js takes one message at a time. The first here is the one being written. */
  private readonly unsent: { message: Uint8Array; written: (() => void) | undefined }[] = [];
  unsentBytes = 0;

  constructor(
    private readonly handler: StreamHandler,
    private readonly onOver: (neverConnected: boolean) => void,
  ) {}

  /** A call waiting on a connecting channel would keep the process alive, so we wait instead. */
  startWhenSettled(
    channel: RpcChannel,
    method: string,
    authorizer: Authorizer | undefined,
    livenessOfReady: () => Liveness,
  ): void {
    this.channel = channel;
    const check = (): void => {
      if (this.over) return;
      const state = channel.getConnectivityState(true);
      if (state === connectivityState.IDLE || state === connectivityState.CONNECTING) {
        return channel.watchConnectivityState(state, Infinity, () => queueMicrotask(check));
      }
      // On a failed channel the call ends at once, which is the only way to learn the reason.
      if (state !== connectivityState.READY) return this.start(channel, method);
      this.liveness = livenessOfReady();
      if (this.handler.isWaiting) this.liveness.add(this);
      this.connected = true;
      if (!authorizer) return this.start(channel, method);
      authorizer.authorize().then(
        authorization => {
          if (!this.over) this.start(channel, method, authorization);
        },
        ({ message, code }: TokenError) => this.fail(message, code),
      );
    };
    queueMicrotask(check);
  }

  /** `written` is called once the connection has taken the message, unless the stream is over. */
  write(message: Uint8Array, written?: () => void): void {
    if (this.over) return;
    this.unsentBytes += message.length;
    if (this.unsentBytes > MAX_UNSENT_BYTES) {
      queueMicrotask(() => this.fail('the server is not reading our requests'));
    } else if (this.unsent.push({ message, written }) === 1) {
      this.writeNext();
    }
  }

  /** Ends our side of a stream that has had one `write`. */
  halfClose(): void {
    if (!this.over) this.call?.halfClose();
  }

  /** Asks for the next message. */
  read(): void {
    if (!this.over) this.call?.startRead();
  }

  cancel(): void {
    this.finish();
  }

  /** See `Liveness.whenResponsive`. The stream must be open, and its handler have `isWaiting`. */
  whenResponsive(forMs: number, callback: () => void): Timer | undefined {
    return this.liveness?.whenResponsive(forMs, callback);
  }

  /** Says that the handler's `isWaiting` may have turned true other than by a message. */
  expect(): void {
    this.liveness?.wake();
  }

  isWaiting(): boolean {
    return this.handler.isWaiting?.() ?? false;
  }

  draining(): void {
    this.fail('the server is closing the connection', status.OK);
  }

  /** The server does not answer. */
  abandon(reason: string): void {
    this.connected = false;
    this.fail(reason);
  }

  fail(reason: string, code = status.UNAVAILABLE): void {
    const { connected, channel } = this;
    const details = connected || !channel ? reason : channel.explain(reason);
    if (this.finish()) this.handler.ended({ connected, code, details });
  }

  private start(channel: RpcChannel, method: string, authorization?: Authorization): void {
    if (this.connected) this.timeout?.cancel();
    this.call = channel.createCall(method, Infinity, null, null, null);
    this.call.start(authorization?.metadata ?? new Metadata(), {
      onReceiveMetadata: () => undefined,
      onReceiveMessage: (message: Buffer) => {
        this.liveness?.heard();
        this.answered();
        if (!this.over) this.handler.received(message);
      },
      onReceiveStatus: ({ code, details }) =>
        this.fail(authorization?.redact(details) ?? details, code),
    });
    if (!this.connected) return this.call.startRead();
    this.handler.opened();
    if (this.over || !this.handler.answered) return;
    if (this.liveness?.hasAnswered) return this.answered();
    this.firstAnswer = systemClock.after(FIRST_MESSAGE_MS, () => {
      this.firstAnswer = this.whenResponsive(0, () => this.answered());
    });
  }

  private answered(): void {
    if (this.isAnswered || this.over) return;
    this.isAnswered = true;
    this.firstAnswer?.cancel();
    this.handler.answered?.();
  }

  private writeNext(): void {
    const { message, written } = this.unsent[0] ?? {};
    if (!message || this.over) return;
    const callback = (): void => {
      this.unsent.shift();
      this.unsentBytes -= message.length;
      this.writeNext();
      if (!this.over) written?.();
    };
    this.call?.sendMessageWithContext({ callback }, asBuffer(message));
  }

  private finish(): boolean {
    if (this.over) return false;
    this.over = true;
    this.timeout?.cancel();
    this.firstAnswer?.cancel();
    this.liveness?.delete(this);
    this.call?.cancelWithStatus(status.CANCELLED, 'The client closed the stream');
    this.onOver(!this.connected);
    return true;
  }
}
