import { type experimental, Metadata, status, type StatusObject } from '@grpc/grpc-js';
import type { Filter } from '../filters/filter';
import { FilterRunner, refusing } from '../filters/runner';
import type { Host } from '../lb/host';
import type { Lease } from '../lb/lease';
import { type Attempt, stopWaiting } from '../lb/member';
import { hashRequest, loadXxhash } from '../lb/request-hash';
import { addressesOf } from '../resources/cluster/endpoints';
import type { DirectResponse, HttpHashPolicy } from '../resources/model/http';
import type { HashPolicy } from '../resources/model/routes';
import { NONE } from '../resources/validation';
import { admit } from '../routing/connection-manager';
import { type ConditionalEdit, type EditableHeaders, editResponse } from '../routing/header-edits';
import { flagOf } from '../routing/local-response';
import { pseudoHeader } from '../routing/request';
import { hostsOfLeftPriorities } from '../routing/retry-conditions';
import {
  fitsMetadata,
  grpcStatusOf,
  type Refusal,
  type StreamRequest,
  type StreamResponse,
} from '../routing/stream';
import type { Traffic } from '../routing/traffic';
import { isTrailersOnly, type OpenStream } from '../rpc/grpc-internals';
import type { Chance, Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import { MetadataHeaders, metadataHolds } from './call-edits';
import type { MirroredCall } from './call-mirrors';
import { CallTimeouts } from './call-timeouts';
import type { GrpcConnection } from './connection';
import type { PickSource } from './picker';
import type { WaitingRoom } from './resolver';
import { type CallPlan, PLAIN_METHOD, retryingOn, type Router } from './route-plan';

type CallConfig = ReturnType<experimental.ConfigSelector['invoke']>;
type Outgoing = Parameters<experimental.Filter['sendMessage']>[0];

/** grpc-js sets it on a retry, and on the response to one. */
export const PREVIOUS_ATTEMPTS = 'grpc-previous-rpc-attempts';
/** These are grpc-js's words for a call that its caller has ended, and one that lost its stream. */
const GIVEN_UP = /^(Cancelled (on client|by parent)|Deadline exceeded after)/;
const CUT_OFF = /^(Connection dropped|Received RST_STREAM)/;
/** It stands for this process, whose calls all come from one address. */
const SELF = String(Math.random());
/** grpc-js itself handles a message that a filter has failed. */
const ignore = (): void => undefined;

/**
 * One call's state. To cost a single allocation, it is at once the config that grpc-js asks for,
 * the information that it hands to each pick, and the filter that hears of the call's end.
 */
export class RoutedCall implements CallConfig, experimental.Filter, StreamRequest, Attempt {
  /**
   * Always OK: grpc-js would replace the reason for any other status, so the picker fails calls.
   */
  readonly status = status.OK;
  methodConfig = PLAIN_METHOD;
  /** Typed as strings, but passed on as it is. */
  readonly pickInformation = this as unknown as Record<string, string>;
  readonly dynamicFilterFactories = [this];
  /** The router that gave `destination`. */
  router: Router | undefined;
  destination: ClusterCell | XdsError | undefined;
  plan: CallPlan | undefined;
  admitted = false;
  hash: bigint | undefined;
  lease: Lease<GrpcConnection> | undefined;
  waitingIn: Attempt['waitingIn'];
  ended = false;
  /** Set while the call waits for routes, without which its filters are not known. */
  waitingRoom: WaitingRoom | undefined;
  /** Settles when it may leave the waiting room. */
  routed: Promise<void> | undefined;
  /** Set if it has timeouts that grpc-js does not keep. */
  timeouts: CallTimeouts | undefined;
  /** These match the headers that filters have edited, which call credentials must not bring back. */
  replaced: ((name: string) => boolean)[] | undefined;
  /** The edits that depend on whether call credentials add their header, by its name. */
  conditional: Map<string, ConditionalEdit> | undefined;
  /** The headers that filters have added and that metadata cannot hold. Each attempt is given them. */
  outsideMetadata: Map<string, string> | undefined;
  /** Whether grpc-js has copied its metadata for an attempt, so that every edit must be noted. */
  isStarted = false;
  /** Its last attempt's request, if that was edited. */
  sentRequest: StreamRequest | undefined;
  mirrors: readonly MirroredCall[] | undefined;
  /** How many attempts came before the present one. */
  retried = 0;
  /** How the last of those ended, if it got as far as a stream. */
  lastFailure: StatusObject | undefined;
  /** The hosts that those attempts went to. */
  tried: Host[] | undefined;
  skipsPrioritiesOf: Attempt['skipsPrioritiesOf'];
  /** Whether an attempt has been sent. Kept only while attempts are observed. */
  sent = false;
  /**
   * Set while its last pick stands refused. A call that waits for ready may yet be picked again.
   */
  reportRefusal: (() => void) | undefined;
  /** Why its last pick failed, if it did. */
  pickError: XdsError | undefined;
  private runner: FilterRunner | undefined;
  private wasAdmitted = false;
  /** It is set if a filter has thrown on the response, which must not reach the caller. */
  private broken: Refusal | undefined;
  protected responded = false;
  private hashed: { policies: unknown; hash: bigint | undefined; cookies: string[] } | undefined;
  private lastHeader: string | undefined;
  private lastValue: string | undefined;

  constructor(
    public path: string,
    readonly metadata: Metadata,
    readonly channelId: number,
    /** The channel's authority, since grpc-js does not show a call's own. */
    readonly authority = '',
  ) {}

  /** Whether it must end as it would behind a sidecar, and not by gRPC's own rules. */
  get hasSidecar(): boolean {
    return false;
  }

  /** What a policy hashes for the caller's address. */
  protected get source(): string {
    return SELF;
  }

  get isGrpc(): boolean {
    return true;
  }

  get isCall(): boolean {
    return true;
  }

  get search(): string {
    return '';
  }

  get headers(): EditableHeaders {
    return new CallHeaders(this);
  }

  get affinity(): readonly string[] | undefined {
    return this.runner?.affinity;
  }

  get hashPolicies(): readonly HashPolicy[] {
    return this.plan?.action?.hashPolicies ?? NONE;
  }

  get cluster(): string {
    return this.destination instanceof XdsError ? '' : (this.destination?.name ?? '');
  }

  get isRetry(): boolean {
    return this.retried > 0;
  }

  /** Whether its attempts need nothing but their endpoint. */
  get isPlain(): boolean {
    return this.plan?.isPlain !== false && !this.timeouts && !this.replaced;
  }

  get waitsForReady(): boolean {
    return this.metadata.getOptions().waitForReady === true;
  }

  /**
   * Routes the call for the first time, which settles its filters. False if it is to wait for
   * routes that have a place for it.
   */
  begin(router: Router, env: Environment): boolean {
    const refusal = admit(this, router.table, env, !this.wasAdmitted);
    this.wasAdmitted = true;
    const plan = this.route(router, env);
    let filters = plan && !plan.problem ? plan.filters : NONE;
    const last = plan && this.lastStep(plan);
    if (refusal) filters = [{ name: '', filter: refusing(() => refusal) }];
    else if (last) filters = [...filters, { name: '', filter: last }];
    if (filters.length === 0) return !(this.destination instanceof XdsError && this.waitsForReady);
    this.runner = new FilterRunner(this, plan, filters, env);
    return true;
  }

  /** Moves a call that has been through its filters to new routes. Gives a status if they refuse it. */
  reroute(router: Router, env: Environment): StatusObject | undefined {
    this.runner?.leaveRoute();
    const plan = this.route(router, env);
    if (!plan || plan.problem || (!this.runner && plan.filters.length === 0)) return undefined;
    this.isStarted = true;
    const refusal = (this.runner ??= new FilterRunner(this, plan, NONE, env)).reroute(plan);
    return refusal && this.statusOf(refusal);
  }

  /** Gives undefined if no route matches. */
  route(router: Router, chance: Chance): CallPlan | undefined {
    const plan = router.route(this, chance);
    this.router = router;
    this.admitted = false;
    if (!plan) return void (this.destination = router.noRoute(this));
    this.plan = plan;
    this.hash = undefined;
    // grpc-js throws if a call that began with a retry policy comes to have none.
    const losesRetries = this.methodConfig.retryPolicy && !plan.methodConfig.retryPolicy;
    this.methodConfig = losesRetries
      ? { ...plan.methodConfig, retryPolicy: retryingOn(this.methodConfig, []).retryPolicy }
      : plan.methodConfig;
    // A caller may pass on the count of a call that it received, which would be taken for ours.
    if (this.methodConfig.retryPolicy) this.metadata.remove(PREVIOUS_ATTEMPTS);
    const { action } = plan.route;
    this.destination =
      plan.failure(this) ??
      (action.kind === 'directResponse'
        ? new XdsError('UNSUPPORTED_ACTION', answersItself(action))
        : router.table.cells.get(plan.cluster));
    return plan;
  }

  /** What follows the route's filters, and may have to wait as they do. */
  private lastStep({ route: { action }, settings, problem }: CallPlan): Filter | undefined {
    if (problem) return undefined;
    if (action.kind === 'directResponse') {
      const body = Buffer.from(action.body).toString();
      const message = body || answersItself(action);
      return refusing(() => ({ httpStatus: action.status, message, body }));
    }
    const policies = settings.hashPolicies;
    const onRequest = async (): Promise<undefined> => {
      await loadXxhash();
      this.hash = policies && this.hashBy(policies);
    };
    return policies && { onRequest };
  }

  /** Wraps the streams of its attempts, once their deadline is known and ahead of the route's edits. */
  markAttempts(open: OpenStream): OpenStream {
    return open;
  }

  startTimeouts(plan: CallPlan, source: PickSource): CallTimeouts {
    return (this.timeouts ??= new CallTimeouts(plan.limits, source.env.clock, () =>
      source.balancerChanged(),
    ));
  }

  /** `metadata` is that of the attempt which is being picked for. */
  noteRetry(metadata: Metadata): void {
    const [count] = metadata.get(PREVIOUS_ATTEMPTS);
    if (count === undefined) return;
    const retried = Number(count);
    const policy = this.plan?.retry;
    // An attempt that waits is picked for many times.
    if (retried > this.retried && this.lease && policy) {
      (this.tried ??= []).push(this.lease.host);
      this.skipsPrioritiesOf = hostsOfLeftPriorities(policy, this.tried);
    }
    this.retried = retried;
  }

  /** A cookie that a policy makes up is made once. */
  hashBy(policies: readonly HttpHashPolicy[]): bigint | undefined {
    if (this.hashed?.policies !== policies) {
      const cookies: string[] = [];
      const request = {
        // Any other repeated header is joined, as gRFC A42 says, whatever else the route hashes.
        headers: { all: (name: string) => (name === 'cookie' ? this.headers.all(name) : []) },
        channelId: this.channelId,
        header: (name: string) => this.header(name),
        queryParameter: () => undefined,
      };
      const hash = hashRequest(policies, request, this.source, cookie => cookies.push(cookie));
      this.hashed = { policies, hash, cookies };
    }
    return this.hashed?.hash;
  }

  /** Routes in a row often test the same header. */
  header(name: string): string | undefined {
    if (name !== this.lastHeader) {
      this.lastHeader = name;
      this.lastValue = this.readHeader(name);
    }
    return this.lastValue;
  }

  /** `replaced` matches the headers whose values, call credentials' included, are to go. */
  noteEdit(replaced: ((name: string) => boolean) | undefined): void {
    this.lastHeader = undefined;
    if (!replaced) return;
    (this.replaced ??= []).push(replaced);
    for (const name of this.conditional?.keys() ?? NONE) {
      if (replaced(name)) this.conditional?.delete(name);
    }
  }

  /** Only an edited attempt takes its path from here. */
  setTarget(path: string): void {
    this.path = path;
    this.replaced ??= [];
  }

  firstHeader(name: string): string | undefined {
    return this.readHeader(name, true);
  }

  private readHeader(name: string, firstOnly = false): string | undefined {
    // Binary headers are not matched, and the content type is not set until later (gRFC A28).
    if (name.endsWith('-bin')) return undefined;
    if (name === 'content-type') return 'application/grpc';
    const pseudo = pseudoHeader(name, this);
    if (pseudo !== undefined) return pseudo;
    const values = this.metadata.get(name);
    return values.length > 1 && !firstOnly ? values.join(',') : (values[0] as string | undefined);
  }

  queryParameter(): undefined {
    return undefined;
  }

  createFilter(): this {
    return this;
  }

  sendMetadata(metadata: Promise<Metadata>): Promise<Metadata> {
    return this.runner || this.routed ? this.afterFilters(metadata) : metadata;
  }

  receiveMetadata(metadata: Metadata): Metadata {
    const traffic = this.runner?.traffic;
    if (traffic) traffic.upstream = this.lease;
    this.respond(metadata, true);
    return metadata;
  }

  sendMessage(message: Outgoing): Outgoing {
    const meter = this.runner?.traffic?.request;
    if (meter) message.then(sent => meter.countMessage(sent.message), ignore);
    return message;
  }

  receiveMessage(message: Promise<Buffer>): Promise<Buffer> {
    this.lease?.watcher?.answered();
    // eslint-disable-next-line @typescript-eslint/prefer-promise-reject-errors -- grpc-js takes it as the status.
    if (this.broken) return Promise.reject(this.statusOf(this.broken));
    const meter = this.runner?.traffic?.response;
    if (meter) message.then(bytes => meter.countMessage(bytes), ignore);
    const pace = this.runner?.pace;
    return pace ? message.then(bytes => pace(bytes.length).then(() => bytes)) : message;
  }

  /** The only hook that grpc-js runs exactly once, however the call ends. */
  receiveTrailers(trailers: StatusObject): StatusObject {
    this.ended = true;
    this.lease?.release();
    this.reportRefusal?.();
    stopWaiting(this);
    this.timeouts?.stop();
    if (this.mirrors) for (const mirror of this.mirrors) mirror.originalEnded();
    this.waitingRoom?.leave(this);
    const traffic = this.runner?.traffic;
    const isAbandoned = traffic && this.noteEnd(traffic, trailers) && !this.responded;
    if (!this.responded) this.respond(trailers.metadata, isTrailersOnly(trailers));
    const result = this.broken ? this.statusOf(this.broken) : trailers;
    const { response } = this.runner ?? {};
    const httpStatus = isAbandoned ? undefined : response?.status;
    this.runner?.end({ httpStatus, grpcStatus: result.code });
    return result;
  }

  /** Gives true if the caller has given the call up, which grpc-js shows only by its status. */
  private noteEnd(traffic: Traffic, trailers: StatusObject): boolean {
    const { lease, pickError: error, timeouts } = this;
    traffic.upstream = lease;
    const { code, details } = trailers;
    if (code === status.OK || isTrailersOnly(trailers)) return false;
    const isTimedOut = timeouts?.status !== undefined || timeouts?.attemptTimedOut === true;
    if (!isTimedOut && GIVEN_UP.test(details)) {
      traffic.flag('DC');
      return true;
    }
    if (isTimedOut) traffic.flag('UT');
    else if (error) traffic.flag(flagOf({ error, status: error.stage === 'route' ? 404 : 503 }));
    else if (lease && (!this.responded || CUT_OFF.test(details))) traffic.flag('UC');
    return false;
  }

  /** Edits the response's headers or, if it has none, its trailers. */
  private respond(metadata: Metadata, isFromEndpoint: boolean): void {
    const { plan, lease, hashed, runner } = this;
    this.responded = true;
    if (lease && plan?.virtualHost.http?.attemptCountInResponse) {
      metadata.set('x-envoy-attempt-count', `${this.retried + 1}`);
    }
    if (!runner && !hashed && !plan?.responseEdits.length) return;
    const headers = new MetadataHeaders(metadata);
    if (lease) for (const cookie of hashed?.cookies ?? NONE) headers.add('set-cookie', cookie);
    const upstream = isFromEndpoint && lease ? upstreamOf(lease) : undefined;
    const response = { status: 200, headers, upstream };
    if (plan) editResponse(plan, this.sentRequest ?? this, response);
    this.broken = runner?.respond(response);
    if (this.broken) headers.removeWhere(() => true);
  }

  protected statusOf(refusal: Refusal): StatusObject {
    const metadata = new Metadata();
    for (const [name, value] of refusal.headers ?? NONE) {
      if (fitsMetadata(name, value)) metadata.add(name, value);
    }
    return { code: grpcStatusOf(refusal), details: refusal.message, metadata };
  }

  private async afterFilters(metadata: Promise<Metadata>): Promise<Metadata> {
    await this.routed;
    const { runner, timeouts } = this;
    const run = Promise.resolve(runner?.start()).then(refusal => {
      if (!refusal) return undefined;
      runner?.env.reporter?.refused(this.cluster, refusal.error?.code ?? 'FILTER_REFUSED');
      return this.statusOf(refusal);
    });
    const expiry = timeouts && new Promise<StatusObject>(resolve => (timeouts.onExpiry = resolve));
    const status = await (runner && expiry ? Promise.race([run, expiry]) : run);
    // eslint-disable-next-line @typescript-eslint/only-throw-error -- grpc-js takes it as the status.
    if (status) throw status;
    return metadata;
  }
}

const answersItself = ({ status }: DirectResponse): string =>
  `The route answers by itself, with HTTP status ${status}`;

/** An endpoint with several addresses has answered from the one that won the race. */
export function upstreamOf({
  host,
  connection,
}: Lease<GrpcConnection>): StreamResponse['upstream'] {
  const { endpoint, address } = host;
  const used = addressesOf(endpoint).length > 1 && connection.subchannel?.getAddress();
  return { endpoint, address: used || address };
}

/** A call's metadata, as filters edit it. */
class CallHeaders extends MetadataHeaders {
  constructor(private readonly call: RoutedCall) {
    super(call.metadata);
  }

  override all(name: string): string[] {
    const value = this.call.outsideMetadata?.get(name);
    return value === undefined ? super.all(name) : [value];
  }

  override pairs(): [string, string][] {
    return [...super.pairs(), ...(this.call.outsideMetadata ?? [])];
  }

  /** Node's HTTP/2 refuses to repeat some headers, so repeats are joined as HTTP allows. */
  override add(name: string, value: string): void {
    const values = name.endsWith('-bin') ? [] : this.all(name);
    if (values.length > 0) super.remove(name);
    const joined = [...values, value].join(name === 'cookie' ? '; ' : ',');
    const isHeld = metadataHolds(name, joined);
    if (isHeld) super.add(name, joined);
    else (this.call.outsideMetadata ??= new Map()).set(name, joined);
    const { conditional } = this.call;
    // A header that has been added to is no longer only a default.
    if (conditional?.get(name)?.action === 'add_if_absent') conditional.delete(name);
    // grpc-js would overwrite these two.
    const isOverwritten = name === 'user-agent' || name === 'content-type';
    const isAtRisk = this.call.isStarted || isOverwritten || !isHeld;
    this.call.noteEdit(isAtRisk ? other => other === name : undefined);
  }

  override remove(name: string): void {
    super.remove(name);
    this.call.outsideMetadata?.delete(name);
    this.call.noteEdit(other => other === name);
  }

  override removeWhere(isUnwanted: (name: string) => boolean): void {
    super.removeWhere(isUnwanted);
    this.call.outsideMetadata?.forEach((_, name, all) => isUnwanted(name) && all.delete(name));
    this.call.noteEdit(isUnwanted);
  }

  decideLater(name: string, edit: ConditionalEdit): void {
    (this.call.conditional ??= new Map()).set(name, edit);
    this.call.replaced ??= [];
  }
}
