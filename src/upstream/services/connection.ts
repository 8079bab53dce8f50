import {
  type Channel,
  type ChannelCredentials,
  type ChannelOptions,
  connectivityState,
  Metadata,
  status,
  type StatusObject,
} from '@grpc/grpc-js';
import type { Connection, ConnectionListener } from '../../lb/transport';
import { BackgroundCredentials } from '../../rpc/background-credentials';
import { ServiceChannel } from '../../rpc/service-channel';
import type { Clock, Timer } from '../../util/clock';
import { connectionFailure } from '../../util/text';
import { asBuffer } from '../../wire/scalars';

const RECONNECT_MS = 1000;
/** Cancelled calls stay in the socket's buffer for as long as the server does not read. */
const MAX_UNANSWERED = 8192;
const OPTIONS: ChannelOptions = {
  'grpc.max_receive_message_length': 256 * 1024,
  'grpc.enable_retries': 0,
  'grpc.enable_channelz': 0,
  'grpc.service_config_disable_resolution': 1,
};

export interface Dial {
  readonly uri: string;
  readonly options?: ChannelOptions;
  readonly credentials: ChannelCredentials;
  readonly timeoutMs: number;
  readonly closed?: () => void;
}

export interface DialOwner {
  readonly clock: Clock;
  /** Those that try again at the service's next call. */
  readonly dormant: Set<ServiceConnection>;
}

export type Answered = (end: StatusObject, message: Buffer | undefined) => void;

/** A connection to a filter's service, whose socket does not keep the process alive. */
export class ServiceConnection implements Connection {
  private link: { channel: ServiceChannel; credentials: BackgroundCredentials } | undefined;
  private timer: Timer | undefined;
  private unanswered = 0;

  constructor(
    private readonly dial: Dial,
    private readonly owner: DialOwner,
    private readonly listener: ConnectionListener,
  ) {}

  connect(): void {
    if (this.link) return;
    this.disconnect();
    const { uri, options, timeoutMs } = this.dial;
    const credentials = new BackgroundCredentials(this.dial.credentials);
    const channel = new ServiceChannel(uri, credentials, { ...OPTIONS, ...options });
    this.link = { channel, credentials };
    this.timer = this.owner.clock.after(timeoutMs, () => {
      this.abandon(`no answer in ${timeoutMs / 1000} s`);
      // grpc-js cannot abort a TCP connect, so trying on a timer could hold the process for ever.
      this.owner.dormant.add(this);
    });
    queueMicrotask(() => this.follow(channel, false));
  }

  /** Only while it is ready. Returns what cancels the call, which is still `answered`. */
  send(method: string, metadata: Metadata, message: Uint8Array, answered: Answered): () => void {
    if (!this.link) throw new Error('the connection is closed');
    const call = this.link.channel.createCall(method, Infinity, null, null, null);
    let received: Buffer | undefined;
    call.start(metadata, {
      onReceiveMetadata: () => undefined,
      onReceiveMessage: (bytes: Buffer) => {
        if (received) return call.cancelWithStatus(status.INTERNAL, 'it sent two answers');
        received = bytes;
        call.startRead();
      },
      onReceiveStatus: end => {
        if (end.code !== status.CANCELLED) this.unanswered = 0;
        answered(end, received);
      },
    });
    call.sendMessageWithContext({}, asBuffer(message));
    call.halfClose();
    call.startRead();
    const { credentials } = this.link;
    return () => {
      call.cancelWithStatus(status.CANCELLED, 'The client gave up');
      if (++this.unanswered < MAX_UNANSWERED) return;
      this.unanswered = 0;
      credentials.destroySockets();
    };
  }

  close(): void {
    this.disconnect();
    this.dial.closed?.();
  }

  private follow(channel: Channel, wasReady: boolean): void {
    if (channel !== this.link?.channel) return;
    const state = channel.getConnectivityState(!wasReady);
    if (state === connectivityState.READY) {
      this.timer?.cancel();
      this.listener.report('ready');
    } else if (wasReady) {
      this.disconnect();
      return this.listener.report('idle');
    } else if (state === connectivityState.TRANSIENT_FAILURE) {
      return this.explain(channel);
    }
    if (channel !== this.link?.channel) return;
    channel.watchConnectivityState(state, Infinity, () =>
      queueMicrotask(() => this.follow(channel, state === connectivityState.READY)),
    );
  }

  /** On a failed channel a call ends at once, which is the only way to learn the reason. */
  private explain(channel: Channel): void {
    this.send('/', new Metadata(), Buffer.alloc(0), ({ details }) => {
      if (channel !== this.link?.channel) return;
      this.abandon(connectionFailure(details));
      this.timer = this.owner.clock.after(RECONNECT_MS, () => this.listener.report('idle'));
    });
  }

  private abandon(reason: string): void {
    const { link } = this;
    link?.credentials.destroySockets();
    this.disconnect();
    this.listener.report('failed', link?.channel.explain(reason) ?? reason);
  }

  private disconnect(): void {
    this.owner.dormant.delete(this);
    this.timer?.cancel();
    this.link?.channel.close();
    this.link = undefined;
  }
}
