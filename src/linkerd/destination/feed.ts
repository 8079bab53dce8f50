// The streams that discovery is built from, and the values that they feed the graph.
import { status } from '@grpc/grpc-js';
import { isIP } from 'node:net';
import { splitHostPort } from '../../resources/address';
import type { Stream } from '../../rpc/server-channel';
import { messageOf, XdsError } from '../../util/errors';
import { listSome, quote, truncate } from '../../util/text';
import type { Subscriber, Subscription } from '../../watchers/store/entry';
import { io } from '../../wire/generated/linkerd-requests';
import { MessageReader, type UnreadField } from '../../wire/runtime';
import { NAME_FORM, toWireIp } from '../addresses';
import type { Controller, WatchHandler } from '../controller';

const { destination, outbound } = io.linkerd.proxy;

/** One of the three streams that discovery uses. */
export interface Api {
  /** What people call its messages. */
  readonly label: string;
  readonly method: string;
  /** Stands for a type URL in dumps, events and metrics. */
  readonly messageType: string;
  readonly finalCodes: readonly status[];
}

/** What one stream has said about one name, and what is wrong with it. */
export abstract class Feed implements WatchHandler {
  /** How many messages have changed it. */
  version = 0;
  /** Why the stream is down. */
  failure: XdsError | undefined;
  /** Whether a message has come since the stream was last down. */
  isCurrent = false;
  /** Whether the stream is down for good. */
  final = false;
  /** Whether the controller has said that it has nothing of this kind, for good. */
  isDeclined = false;
  /** Why its last message was not used. */
  rejection: XdsError | undefined;
  skipped: readonly string[] = [];
  /** Whether it is watched to learn if the name is a Service at all, so that a refusal is no news. */
  isProbe = false;
  private readonly watch: { cancel(): void };

  constructor(
    readonly api: Api,
    readonly name: string,
    readonly controller: Controller,
    request: Uint8Array,
  ) {
    this.watch = controller.watch(api.method, request, this, api.finalCodes);
  }

  get error(): XdsError | undefined {
    return this.rejection ?? this.failure;
  }

  /** What is wrong with this name itself. That a controller has nothing for it is no fault. */
  get fault(): XdsError | undefined {
    const isOwn = this.failure?.code !== 'SERVER_UNREACHABLE' && !this.isDeclined;
    return this.rejection ?? (isOwn ? this.failure : undefined);
  }

  get subject(): string {
    return `${this.api.label} of ${quote(this.name)}`;
  }

  opened(_stream: Pick<Stream, 'whenResponsive'>): void {
    if (this.failure?.code !== 'SERVER_UNREACHABLE') return;
    this.failure = undefined;
    this.changed();
  }

  message(bytes: Buffer): void {
    const { log, reporter } = this.controller.env;
    this.failure = this.rejection = undefined;
    this.isCurrent = true;
    let nack: string | undefined;
    try {
      this.take(bytes);
    } catch (cause) {
      nack = `Cannot use the ${this.subject} from ${this.controller.description}: ${truncate(messageOf(cause), 1000)}`;
      this.rejection = new XdsError('RESOURCE_INVALID', nack, { cause });
      log.warn(nack);
    }
    const outcome = { version: String(this.version), valid: +!nack, invalid: +!!nack, nack };
    reporter?.response(this.controller.config.address, this.api.messageType, outcome);
    this.changed();
  }

  failed(error: XdsError, code: status, final: boolean): void {
    this.final = final;
    this.isCurrent = false;
    this.isDeclined = final && (code === status.NOT_FOUND || code === status.UNIMPLEMENTED);
    this.failure = errorOfStatus(error, code);
    const { fault } = this;
    if (fault && ((final && !this.isProbe) || this.version > 0))
      this.controller.env.log.warn(fault.message);
    this.changed();
  }

  close(): void {
    this.watch.cancel();
  }

  /** Throws if it cannot use the message. */
  protected abstract take(bytes: Buffer): void;
  protected abstract changed(): void;

  /** Notes, and reports once, the settings that have no effect. */
  protected skip(paths: Iterable<string>): void {
    this.skipped = [...new Set(paths)];
    if (this.skipped.length === 0) return;
    const list = listSome(this.skipped, String);
    this.controller.env.log.warn(`Skipped in the ${this.subject}: ${list}`, list);
  }
}

export function decode<M>(
  codec: { decode(reader: MessageReader): M },
  bytes: Buffer,
): { message: M; unread: readonly UnreadField[]; isCut: boolean } {
  const reader = new MessageReader(bytes);
  try {
    return {
      message: codec.decode(reader),
      unread: reader.unread ?? [],
      isCut: reader.isUnreadCut,
    };
  } catch (cause) {
    throw new Error(`the message cannot be decoded (${messageOf(cause)})`, { cause });
  }
}

/** Some statuses are about the name, not about the controller. */
function errorOfStatus(cause: XdsError, code: status): XdsError {
  // Controllers after 2.20 pass on Kubernetes' own error from `GetProfile`, which has no code.
  const isMissing = code === status.UNKNOWN && /: service "[^"]*" not found$/.test(cause.message);
  if (code === status.NOT_FOUND || isMissing) {
    return new XdsError('RESOURCE_NOT_FOUND', `There is no such Service: ${cause.message}`, {
      cause,
    });
  }
  if (code === status.FAILED_PRECONDITION) {
    return new XdsError('RESOURCE_UNAVAILABLE', cause.message, { cause });
  }
  if (code !== status.INVALID_ARGUMENT) return cause;
  const advice = `Write it as ${NAME_FORM}. An ExternalName Service cannot be a target`;
  return new XdsError('TARGET_INVALID', `${cause.message}. ${advice}`, { cause });
}

interface LatestOwner<M> {
  /** Throws if the message is unusable. Returns the settings in it that have no effect. */
  accept(message: M): readonly string[];
  changed(): void;
}

/** A stream on which each message replaces the last. */
export class LatestFeed<M> extends Feed {
  /** The last good message. */
  value: M | undefined;
  private bytes: Buffer | undefined;

  constructor(
    api: Api,
    name: string,
    controller: Controller,
    request: Uint8Array,
    private readonly codec: { decode(reader: MessageReader): M },
    private readonly owner: LatestOwner<M>,
  ) {
    super(api, name, controller, request);
  }

  protected take(bytes: Buffer): void {
    if (this.bytes?.equals(bytes)) return;
    const { message, unread } = decode(this.codec, bytes);
    const unsafe = unread.find(({ problem }) => problem);
    if (unsafe) throw new Error(`${unsafe.path} ${unsafe.problem}`);
    const skipped = this.owner.accept(message);
    this.value = message;
    this.bytes = bytes;
    this.version++;
    this.skip([...unread.map(({ path }) => path), ...skipped]);
  }

  protected changed(): void {
    this.owner.changed();
  }
}

/** One translated value, as the warming graph subscribes to it. */
export class Slot<T> {
  value: T | undefined;
  error: XdsError | undefined;
  private readonly subscribers = new Set<{ subscriber: Subscriber<T> }>();

  constructor(
    readonly name: string,
    /** Called when the last subscriber has left. */
    private readonly onUnused: () => void,
  ) {}

  set(value: T | undefined, error?: XdsError): void {
    if (value === this.value && error === this.error) return;
    const change = value === this.value ? 'error' : 'update';
    this.value = value;
    this.error = error;
    for (const { subscriber } of [...this.subscribers]) subscriber.changed(change, this);
  }

  subscribe(subscriber: Subscriber<T>): Subscription<T> {
    const entry = { subscriber };
    this.subscribers.add(entry);
    const cancel = (): void => {
      if (this.subscribers.delete(entry) && this.subscribers.size === 0) this.onUnused();
    };
    return viewOf(this, cancel);
  }
}

function viewOf<T>(slot: Slot<T>, cancel: () => void): Subscription<T> {
  return {
    name: slot.name,
    get value() {
      return slot.value;
    },
    get error() {
      return slot.error;
    },
    covered: () => [slot],
    cancel,
  };
}

export function destinationRequest(path: string, contextToken: string): Uint8Array {
  return destination.GetDestination.encode({ scheme: 'k8s', path, contextToken }).finish();
}

/** A name is watched by authority, and an IP address by address. */
export function policyRequest(target: string, sourceWorkload: string): Uint8Array {
  const { host = '', port = 0 } = splitHostPort(target) ?? {};
  const spec = isIP(host) ? { addr: { ip: toWireIp(host), port } } : { authority: target };
  return outbound.TrafficSpec.encode({ sourceWorkload, ...spec }).finish();
}
