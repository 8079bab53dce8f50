import { status } from '@grpc/grpc-js';
import { isDeepStrictEqual } from 'node:util';
import type { Labelled } from '../../resources/labels';
import type { Endpoint, Endpoints } from '../../resources/model/clusters';
import type { Http2Keepalive } from '../../resources/model/connections';
import type { Stream } from '../../rpc/server-channel';
import type { Timer } from '../../util/clock';
import { messageOf, type XdsError } from '../../util/errors';
import { listSome } from '../../util/text';
import { io } from '../../wire/generated/linkerd-destination';
import type { UnreadField } from '../../wire/runtime';
import { toMilliseconds } from '../../wire/scalars';
import { ipText } from '../addresses';
import type { LinkerdContext } from '../context';
import type { Controller } from '../controller';
import { peerOf } from '../dial';
import type { Identity } from '../identity';
import { type Api, decode, destinationRequest, Feed, Slot } from './feed';

type WeightedAddr = io.linkerd.proxy.destination.WeightedAddr;
type Labels = Readonly<Record<string, string>>;

const { Update } = io.linkerd.proxy.destination;

/** The controller says nothing about a Service that has no endpoints. */
const SILENCE_MS = 3000;
/**
 * Silence on a later stream therefore means that the Service emptied while none was open, unless the
 * controller is stuck. Meshed endpoints are kept, since their identity is checked. The others go
 * after this long, since another pod may get their address.
 */
const UNMESHED_SILENCE_MS = 30_000;
const MAX_ENDPOINTS = 100_000;

const GET: Api = {
  label: 'endpoints',
  method: '/io.linkerd.proxy.destination.Destination/Get',
  messageType: 'linkerd.Endpoints',
  finalCodes: [status.INVALID_ARGUMENT, status.FAILED_PRECONDITION],
};

/** The endpoints of one `Get` path, which every target that leads to it shares. */
export class EndpointsFeed extends Feed {
  readonly slot: Slot<Endpoints>;
  private endpoints = new Map<string, Endpoint>();
  private value: Endpoints | undefined;
  /** Whether this stream has yet to say what the whole set is. */
  private isFresh = true;
  private silence: Timer | undefined;
  /** When the first of the streams in a row that have said nothing was opened. */
  private silentSince: number | undefined;

  constructor(
    path: string,
    controller: Controller,
    private readonly context: LinkerdContext,
    onUnused: () => void,
  ) {
    super(GET, path, controller, destinationRequest(path, context.config.contextToken));
    this.slot = new Slot(path, onUnused);
  }

  override opened(stream: Pick<Stream, 'whenResponsive'>): void {
    const { clock } = this.controller.env;
    this.isFresh = true;
    this.silence?.cancel();
    const waitMs = this.unmeshed().length > 0 ? UNMESHED_SILENCE_MS : SILENCE_MS;
    const leftMs = (this.silentSince ??= clock.now()) + waitMs - clock.now();
    // A controller that is not there is just as silent.
    const confirm = (): void => {
      this.silence = stream.whenResponsive(SILENCE_MS, () => {
        this.endSilence();
        this.failure = undefined;
        if (!this.rejection) this.takeSilence();
        this.changed();
      });
    };
    if (leftMs > 0) this.silence = clock.after(leftMs, confirm);
    else confirm();
    super.opened(stream);
  }

  override failed(error: XdsError, code: status, final: boolean): void {
    this.endSilence();
    // The Service was deleted while no stream was open, and other pods may get its addresses.
    if (code === status.NOT_FOUND && this.endpoints.size > 0) this.clear();
    super.failed(error, code, final);
  }

  override close(): void {
    this.endSilence();
    super.close();
  }

  protected changed(): void {
    this.slot.set(this.value, this.error);
  }

  protected take(bytes: Buffer): void {
    const { message, unread, isCut } = decode(Update, bytes);
    if (message.update === 'add' && message.add) {
      this.add(message.add, unread, isCut);
    } else if (message.update === 'remove' && message.remove) {
      if (!this.isFresh) this.remove(message.remove.addrs);
    } else if (message.update === 'noEndpoints') {
      this.isFresh = false;
      this.endSilence();
      this.clear();
    } else {
      throw new Error('the update is of no known kind');
    }
  }

  /** Later updates build on this one, so an unusable endpoint does not hold up the others. */
  private add(
    set: io.linkerd.proxy.destination.WeightedAddrSet,
    unread: readonly UnreadField[],
    isCut: boolean,
  ): void {
    const unsafe = new Map<number, string>();
    for (const { path, problem } of unread) {
      if (problem) unsafe.set(Number(/^add\.addrs\[(\d+)/.exec(path)?.[1]), `${path} ${problem}`);
    }
    // Only the first unsafe field is sure to have been listed.
    const [first = Infinity] = isCut ? unsafe.keys() : [];
    const next = new Map(this.isFresh ? [] : this.endpoints);
    const problems: string[] = [];
    const withdrawn: string[] = [];
    let differs = !this.value;
    for (const [i, weighted] of set.addrs.entries()) {
      let old: Endpoint | undefined;
      try {
        old = this.endpoints.get(addressOf(weighted.addr));
        if (old) next.set(old.address, old);
        if (unsafe.has(i)) throw new Error(unsafe.get(i));
        if (i > first) throw new Error('it follows too many unknown fields to be checked');
        const endpoint = toEndpoint(weighted, this.context.identity, set.metricLabels);
        if (isDeepStrictEqual(endpoint, old)) continue;
        next.set(endpoint.address, endpoint);
        differs = true;
      } catch (error) {
        // It has been meshed, and so must not stay as it was, in plaintext.
        if (old && !old.peer && weighted.tlsIdentity) {
          next.delete(old.address);
          withdrawn.push(old.address);
        }
        problems.push(unsafe.get(i) ?? `add.addrs[${i}]: ${messageOf(error)}`);
      }
    }
    if (next.size > MAX_ENDPOINTS) {
      throw new Error(`${next.size} endpoints are over the limit of ${MAX_ENDPOINTS}`);
    }
    if (problems.length === 0 || problems.length < set.addrs.length) {
      differs ||= next.size !== this.endpoints.size;
      this.endpoints = next;
      this.isFresh = false;
      this.endSilence();
      const skipped = unread.flatMap(f => (f.problem ? [] : f.path.replace(/\[\d+\]/g, '[]')));
      this.skip(skipped);
      if (differs || withdrawn.length > 0) this.publish();
    } else if (withdrawn.length > 0) {
      for (const address of withdrawn) this.endpoints.delete(address);
      this.publish();
    }
    if (problems.length > 0) throw new Error(listSome(problems, String));
  }

  /** A removal is not sent twice, so an unusable address does not hold up the others. */
  private remove(addresses: readonly WeightedAddr['addr'][]): void {
    const { size } = this.endpoints;
    const problems: string[] = [];
    for (const [i, address] of addresses.entries()) {
      try {
        this.endpoints.delete(addressOf(address));
      } catch (error) {
        problems.push(`remove.addrs[${i}]: ${messageOf(error)}`);
      }
    }
    if (this.endpoints.size < size) this.publish();
    if (problems.length > 0) throw new Error(listSome(problems, String));
  }

  private takeSilence(): void {
    const unmeshed = this.unmeshed();
    for (const { address } of unmeshed) this.endpoints.delete(address);
    if (!this.value || unmeshed.length > 0) this.publish();
  }

  private unmeshed(): Endpoint[] {
    return [...this.endpoints.values()].filter(({ peer }) => !peer);
  }

  private clear(): void {
    if (this.value && this.endpoints.size === 0) return;
    this.endpoints.clear();
    this.publish();
  }

  private publish(): void {
    this.version++;
    this.value = endpointsOf(this.name, [...this.endpoints.values()]);
  }

  private endSilence(): void {
    this.silence?.cancel();
    this.silence = this.silentSince = undefined;
  }
}

/** Throws unless it has an IP address and a port. */
function addressOf(address: WeightedAddr['addr']): string {
  const { ip, port = 0 } = address ?? {};
  if (port < 1 || port > 65_535) throw new Error(`its port is ${port}, not from 1 to 65535`);
  const text = ipText(ip);
  if (!text) throw new Error('it has no IP address');
  return `${text.includes(':') ? new URL(`http://[${text}]`).hostname : text}:${port}`;
}

/** As in a sidecar, there is none unless both of its times are given. */
function keepaliveOf(params: WeightedAddr['http2']): Http2Keepalive | undefined {
  const { interval, timeout, whileIdle = false } = params?.keepAlive ?? {};
  if (!interval || !timeout) return undefined;
  const [intervalMs, timeoutMs] = [toMilliseconds(interval), toMilliseconds(timeout)];
  if (intervalMs < 1 || timeoutMs < 1) return undefined;
  return { intervalMs, timeoutMs, whileIdle, jitter: 0, idleIntervalMs: 0 };
}

/** Throws if it cannot be called as discovery asks. As in a sidecar, its weight is not used. */
export function toEndpoint(
  weighted: WeightedAddr,
  own: Identity | undefined,
  setLabels?: Labels,
): Endpoint {
  const { tlsIdentity: tls, protocolHint: hint } = weighted;
  const address = addressOf(weighted.addr);
  const http2Keepalive = keepaliveOf(weighted.http2);
  const endpoint: Endpoint = {
    address,
    additionalAddresses: [],
    hostname: '',
    hashKey: '',
    weight: 1,
    health: 'HEALTHY',
    labels: { ...setLabels, ...weighted.metricLabels },
    ...(http2Keepalive && { http2Keepalive }),
  };
  if (!tls) return endpoint;
  const identity =
    tls.strategy === 'uriLikeIdentity'
      ? ({ kind: 'uri', name: tls.uriLikeIdentity?.uri ?? '' } as const)
      : ({ kind: 'dns', name: tls.dnsLikeIdentity?.name ?? '' } as const);
  const hints = {
    identity,
    serverName: tls.serverName?.name,
    inboundPort: hint?.opaqueTransport?.inboundPort,
    opaque: hint?.protocol === 'opaque',
    authorityOverride: weighted.authorityOverride?.authorityOverride,
  };
  return { ...endpoint, peer: peerOf(address, hints, own) };
}

/** The controller has already chosen by topology, so all are in one locality. */
export function endpointsOf(name: string, endpoints: readonly Endpoint[]): Endpoints & Labelled {
  const locality = { region: '', zone: '', subZone: '', weight: 1, endpoints };
  return {
    name,
    label: 'the destination controller',
    priorities: [[locality]],
    drops: [],
    overprovisioning: 1.4,
  };
}
