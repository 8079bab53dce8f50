import { status } from '@grpc/grpc-js';
import type { Feed, Inbox, Source } from '../../resources/delivery';
import type { Rules } from '../../resources/profile';
import { isV2, wrongType } from '../../resources/type-url';
import {
  describeStatus,
  type Stream,
  type StreamEnd,
  type XdsChannel,
} from '../../rpc/server-channel';
import type { ServerConfig } from '../../rpc/server-config';
import { Backoff } from '../../util/backoff';
import { type Clock, runInSlices, type Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { connectionFailure } from '../../util/text';
import type { Node } from '../../wire/requests';
import { readDeltaResponse, readResponse, type Response } from '../responses';
import { DeltaFeed } from './delta';
import { Evictions } from './evictions';
import { istioDeltaFeed, withPortCheck } from './istio';
import { StateOfTheWorldFeed } from './state-of-the-world';
import type { FeedStream, TypeFeed } from './type-feed';

const ADS = '/envoy.service.discovery.v3.AggregatedDiscoveryService';
const VARIANTS = {
  GRPC: {
    method: `${ADS}/StreamAggregatedResources`,
    read: readResponse,
    Feed: StateOfTheWorldFeed,
  },
  DELTA_GRPC: {
    method: `${ADS}/DeltaAggregatedResources`,
    read: readDeltaResponse,
    Feed: DeltaFeed,
  },
};

/** Streams start at least this far apart, in case a server answers once and closes. */
const MIN_GAP_MS = 500;
/** A Delta server with no news says nothing, so a stream that lasts this long counts as good. */
const STABLE_MS = 30_000;
const IDLE_MS = 30_000;

type StreamState = 'idle' | 'connecting' | 'connected' | 'waiting' | 'closed';

/** Keeps a discovery stream open for as long as anything is subscribed (gRFC A57). */
export class DiscoveryStream implements Source, FeedStream {
  state: StreamState = 'idle';
  /** Why the last stream failed, until the server answers on another. */
  error: XdsError | undefined;
  readonly clock: Clock;
  private readonly variant: (typeof VARIANTS)[keyof typeof VARIANTS];
  private readonly feeds = new Map<string, TypeFeed>();
  private readonly backoff: Backoff;
  /** It is set behind Istio's agent. */
  private readonly evictions: Evictions | undefined;
  private stream: Stream | undefined;
  private startedAt = 0;
  /** Whether the stream can be written to. It is `connecting` until the server answers something. */
  private isOpen = false;
  private sentNode = false;
  private answered = false;
  /** Whether the server has been seen to work since the last failure. */
  private worked = false;
  /** It is set if the stream ended while a response was still being applied. */
  private endedEarly: StreamEnd | undefined;
  /** It outlives `error` until the server is seen to work, so that each retry is not news. */
  private lastFailure: XdsError | undefined;
  /** Whether the wait for the next stream is only to give another client its turn. */
  private isGivingWay = false;
  private flushing: NodeJS.Immediate | undefined;
  private retryTimer: Timer | undefined;
  private idleTimer: Timer | undefined;

  constructor(
    private readonly channel: XdsChannel,
    private readonly node: Node,
    rules: Rules,
    private readonly env: Environment,
    /** The method of one type's own service, which is unset for ADS. */
    private readonly method?: string,
  ) {
    this.clock = env.clock;
    this.variant = VARIANTS[channel.config.apiType];
    this.backoff = new Backoff(rules.streamBackoff, env.random);
    this.evictions = method ? undefined : Evictions.at(this.uri, node, env);
  }

  get description(): string {
    return `the xDS server at ${this.channel.config.uri}`;
  }

  get uri(): string {
    return this.channel.config.uri;
  }

  attach(inbox: Inbox): Feed {
    const isIstio = Boolean(this.node.metadata?.fields?.GENERATOR);
    const special = isIstio && this.isDelta ? istioDeltaFeed(inbox, this) : undefined;
    const feed = special ?? new this.variant.Feed(inbox, this);
    this.feeds.set(inbox.typeUrl, feed);
    const { error } = this;
    if (error)
      queueMicrotask(() => this.error === error && !this.isOpen && inbox.disconnected(error));
    return isIstio ? withPortCheck(feed, this.env.log) : feed;
  }

  wake(): void {
    if (this.state === 'idle') this.open();
    // Everything that changes in one turn of the event loop goes out together.
    else if (this.state !== 'closed')
      this.flushing ??= setImmediate(() => this.flushUnlessApplying());
  }

  restart(): void {
    this.stop('idle');
    this.open();
  }

  whenResponsive(forMs: number, callback: () => void): Timer | undefined {
    return this.stream?.whenResponsive(forMs, callback);
  }

  send(encode: (node: Node | undefined) => Uint8Array): void {
    const isKnown = this.sentNode && this.channel.config.nodeOnFirstMessageOnly;
    this.stream?.write(encode(isKnown ? undefined : this.node));
    this.sentNode = true;
  }

  close(): void {
    this.stop('closed');
    clearImmediate(this.flushing);
    this.idleTimer?.cancel();
    this.channel.disconnect();
  }

  private get isDelta(): boolean {
    return this.variant === VARIANTS.DELTA_GRPC;
  }

  private get isWaiting(): boolean {
    return [...this.feeds.values()].some(({ inbox }) => inbox.needsServer());
  }

  private get isApplying(): boolean {
    return [...this.feeds.values()].some(feed => feed.applying);
  }

  private open(): void {
    this.state = 'connecting';
    this.isGivingWay = false;
    this.startedAt = this.clock.now();
    this.sentNode = false;
    this.answered = false;
    this.endedEarly = undefined;
    this.stream = this.channel.open(this.method ?? this.variant.method, {
      opened: () => this.opened(),
      answered: () => this.connected(),
      received: bytes => this.received(bytes),
      ended: end => this.ended(end),
      isWaiting: () => this.isWaiting,
    });
  }

  private opened(): void {
    this.isOpen = true;
    for (const { inbox } of this.feeds.values()) inbox.opened();
    this.stream?.read();
    this.flush();
  }

  private connected(): void {
    this.env.log.trace?.(`Connected to ${this.description}`);
    this.state = 'connected';
    this.clearError();
  }

  /** No answer is read while a response is applied, so all that it leads to goes in one request. */
  private flushUnlessApplying(): void {
    if (this.isApplying) this.flushing = setImmediate(() => this.flushUnlessApplying());
    else this.flush();
  }

  private flush(): void {
    clearImmediate(this.flushing);
    this.flushing = undefined;
    const feeds = [...this.feeds.values()];
    for (const feed of feeds) if (this.isOpen) feed.flush();
    this.stream?.expect();
    // A call that needs a new resource must not sit out another client's turn.
    if (this.isGivingWay && this.isWaiting) {
      this.isGivingWay = false;
      this.openAfter(MIN_GAP_MS);
    }
    if (feeds.some(({ inbox }) => inbox.wanted)) {
      this.idleTimer?.cancel();
      this.idleTimer = undefined;
    } else {
      this.idleTimer ??= this.clock.after(IDLE_MS, () => this.goIdle());
    }
  }

  private goIdle(): void {
    this.idleTimer = undefined;
    if ([...this.feeds.values()].some(({ inbox }) => inbox.wanted)) return;
    this.stop('idle');
    this.clearError();
    this.forgetFailure();
    this.backoff.reset();
    this.channel.disconnect();
  }

  private received(bytes: Buffer): void {
    const { stream, description, env } = this;
    let response: Response;
    try {
      response = this.variant.read(bytes);
    } catch (cause) {
      // With no nonce there is no way to NACK it.
      const problem = `A response from ${description} is unreadable: ${messageOf(cause)}`;
      return this.retry(new XdsError('STREAM_FAILED', problem, { cause }));
    }
    const { nonce, version } = response;
    // On a type's own service, the type is implicit.
    const typeUrl = response.typeUrl || (this.method && [...this.feeds.keys()][0]) || '';
    const feed = this.feeds.get(typeUrl);
    if (!feed?.started) {
      if (!isV2(typeUrl)) return stream?.read();
      const problem = `A response from ${description} ${wrongType(typeUrl, '')}`;
      return this.retry(new XdsError('UNSUPPORTED_VERSION', problem));
    }
    this.answered = true;
    this.forgetFailure();
    feed.applying = true;
    feed.received?.(response);
    const isCurrent = (): boolean => this.stream === stream;
    const answer = (failure: string | undefined): void => {
      // What the response has led us to ask for goes first: calls may be waiting on it.
      if (isCurrent() && this.flushing) this.flush();
      if (!isCurrent()) return;
      env.log.trace?.(`${failure ? `NACK (${failure})` : 'ACK'} of ${typeUrl} at "${version}"`);
      feed.answer(nonce, version, failure);
      if (this.endedEarly) return this.ended(this.endedEarly);
      this.wake();
      stream?.read();
    };
    // The graph takes in a response's changes in one microtask, and the store drops what the graph
    // has let go of in the next. An ACK that follows both need not be followed by a correction. A
    // NACK goes sooner, because none can be sent once the last watch of its type has closed.
    const applied = (failure: string | undefined): void => {
      queueMicrotask(() => (failure ? answer(failure) : queueMicrotask(() => answer(undefined))));
    };
    // The fault is ours, so the response gets no NACK, and the next stream asks for it again.
    const failed = (cause: unknown): void => {
      const problem = `A response from ${description} could not be applied: ${messageOf(cause)}`;
      feed.lapsed();
      if (isCurrent()) this.retry(new XdsError('STREAM_FAILED', problem, { cause }));
    };
    runInSlices(feed.inbox.apply(response), isCurrent, applied, failed);
  }

  private ended(end: StreamEnd): void {
    // A server that answers once and closes would otherwise never get a long response applied.
    if (this.isApplying) {
      this.endedEarly = end;
      return;
    }
    const ageMs = this.clock.now() - this.startedAt;
    if (this.evictions && end.code === status.OK) {
      this.stop('waiting');
      this.isGivingWay = true;
      return this.openAfter(this.evictions.add(ageMs));
    }
    const wasStable = end.connected && ageMs >= STABLE_MS;
    const wasGood = this.answered ? !isOversized(end) : this.isDelta && wasStable && isRoutine(end);
    if (wasGood || wasStable) {
      this.worked = true;
      this.backoff.reset();
      this.forgetFailure();
    }
    // However well it had worked, a server that has fallen silent is news.
    const isFailure = !wasGood || !end.connected;
    this.retry(isFailure ? describeStreamEnd(end, this.channel.config, this.method) : undefined);
  }

  /** Opens another stream: after a backoff if this one failed, otherwise as soon as is polite. */
  private retry(error: XdsError | undefined): void {
    const { log } = this.env;
    log.trace?.(`The stream to ${this.description} ended: ${error?.message ?? 'normally'}`);
    this.stop('waiting');
    const { config } = this.channel;
    const hasUntried = error && this.channel.rotate?.(this.worked);
    // One server's version may mean something else to the next.
    if (this.channel.config !== config) for (const feed of this.feeds.values()) feed.lapsed();
    if (error) this.worked = false;
    if (hasUntried) {
      // Watchers hear of a failure only once every server has been tried.
      log.warn(error.message);
      return this.openAfter(this.answered ? MIN_GAP_MS : 0);
    }
    this.openAfter(error ? this.backoff.next() : this.startedAt + MIN_GAP_MS - this.clock.now());
    if (!error) return;
    const failure = this.lastFailure?.message === error.message ? this.lastFailure : error;
    this.error = this.lastFailure = failure;
    log.warn(failure.message);
    for (const { inbox } of [...this.feeds.values()]) inbox.disconnected(failure);
  }

  private openAfter(delayMs: number): void {
    this.retryTimer?.cancel();
    if (delayMs > 0) this.retryTimer = this.clock.after(delayMs, () => this.open());
    else this.open();
  }

  private stop(state: StreamState): void {
    this.state = state;
    this.isGivingWay = false;
    this.isOpen = false;
    this.stream?.cancel();
    this.stream = undefined;
    this.retryTimer?.cancel();
    for (const feed of this.feeds.values()) {
      feed.reset();
      feed.inbox.disconnected();
    }
  }

  private forgetFailure(): void {
    if (this.lastFailure) this.env.log.forget(this.lastFailure.message);
    this.lastFailure = undefined;
  }

  private clearError(): void {
    if (this.error?.code === 'SERVER_UNREACHABLE') this.forgetFailure();
    this.error = undefined;
    for (const { inbox } of this.feeds.values()) inbox.connected();
  }
}

/**
 * Whether a stream ended with no complaint from the server. grpc-js does not report a GOAWAY, only
 * the closing that follows it; if the server has really gone, the next stream says so.
 */
function isRoutine({ code, details }: StreamEnd): boolean {
  return (
    code === status.OK ||
    /^(Connection dropped|Call cancelled|Received RST_STREAM with code 0\b)/.test(details)
  );
}

/** Whether grpc-js ended the stream because a response was over our limit. */
function isOversized({ code, details }: StreamEnd): boolean {
  return (
    code === status.RESOURCE_EXHAUSTED && /^Received message (larger|that decomp)/.test(details)
  );
}

/** Says why a discovery stream failed, and what to check. */
function describeStreamEnd(
  end: StreamEnd,
  { uri, apiType, channelOptions, advise }: ServerConfig,
  method?: string,
): XdsError {
  const ownAdvice = advise?.(end);
  if (!end.connected) {
    const fix =
      ownAdvice ??
      'Check that it is running, and its address and credentials (`server_uri` and `channel_creds` in a gRPC bootstrap)';
    return new XdsError(
      'SERVER_UNREACHABLE',
      `The xDS server at ${uri} is unreachable: ${connectionFailure(end.details)}. ${fix}`,
    );
  }
  let advice = '';
  if (ownAdvice) {
    advice = `. ${ownAdvice}`;
  } else if (end.code === status.UNIMPLEMENTED) {
    const other = apiType === 'GRPC' ? 'DELTA_GRPC' : 'GRPC';
    advice = `. It may not serve ${method ?? apiType}: try "api_type": "${other}". The v3 API is needed`;
  } else if (isOversized(end)) {
    advice = '. The `maxResponseBytes` option sets that limit';
    if (channelOptions?.['grpc.max_receive_message_length']) {
      advice += ", unless the source's `max_receive_message_length` is lower";
    }
  }
  return new XdsError(
    'STREAM_FAILED',
    `The stream to the xDS server at ${uri} ended with ${describeStatus(end)}${advice}`,
  );
}
