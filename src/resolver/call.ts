import { type experimental, type Metadata, status, type StatusObject } from '@grpc/grpc-js';
import type { Filter } from '../filters/filter';
import type { Host } from '../lb/host';
import type { Lease } from '../lb/lease';
import { type Attempt, stopWaiting } from '../lb/member';
import type { HttpHashPolicy } from '../resources/model/http';
import type { HashPolicy } from '../resources/model/routes';
import { NONE } from '../resources/validation';
import type { EditPlan } from '../routing/edit-plan';
import type { DescribedRequest } from '../routing/header-values';
import { pseudoHeader, type RouteRequest } from '../routing/request';
import { hostsOfLeftPriorities } from '../routing/retry-conditions';
import type { Chance, Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import { editResponse } from './call-edits';
import { hashCall, hashFilter, setCookie } from './call-hash';
import type { MirroredCall } from './call-mirrors';
import { CallTimeouts } from './call-timeouts';
import type { GrpcConnection } from './connection';
import { FilterRun } from './filter-run';
import { PLAIN_METHOD, retryingOn } from './method-config';
import type { PickSource } from './picker';
import { DirectAnswer, type RoutePlan, type Router } from './route-plan';
import type { WaitingRoom } from './waiting-room';

type CallConfig = ReturnType<experimental.ConfigSelector['invoke']>;
type Outgoing = Parameters<experimental.Filter['sendMessage']>[0];

/** grpc-js sets it on a retry, and on the response to one. */
const PREVIOUS_ATTEMPTS = 'grpc-previous-rpc-attempts';

/**
 * One call's state. To cost a single allocation, it is at once the config that grpc-js asks for,
 * the information that it hands to each pick, and the filter that hears of the call's end.
 */
export class RoutedCall implements CallConfig, experimental.Filter, RouteRequest, Attempt {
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
  plan: RoutePlan | undefined;
  admitted = false;
  hash: bigint | undefined;
  affinity: readonly string[] | undefined;
  lease: Lease<GrpcConnection> | undefined;
  waitingIn: Attempt['waitingIn'];
  ended = false;
  /** Set while the call waits for routes, without which its filters are not known. */
  waitingRoom: WaitingRoom | undefined;
  /** Settles when it may leave the waiting room. */
  routed: Promise<void> | undefined;
  /** Set if it has timeouts that grpc-js does not keep. */
  timeouts: CallTimeouts | undefined;
  /** Set if its route edits or mirrors it. */
  edits: EditPlan | undefined;
  /** The headers that filters removed or overwrote, which call credentials must not bring back. */
  replacedHeaders: string[] | undefined;
  /** Its last attempt's request, if that was edited. */
  sentRequest: DescribedRequest | undefined;
  mirrors: readonly MirroredCall[] | undefined;
  /** How many attempts came before the present one. */
  retried = 0;
  /** How the last of those ended, if it got as far as a stream. */
  lastFailure: StatusObject | undefined;
  /** Their hosts. */
  tried: Host[] | undefined;
  skipsPrioritiesOf: Attempt['skipsPrioritiesOf'];
  /** Whether an attempt has been sent. Kept only while attempts are observed. */
  sent = false;
  /**
   * Set while its last pick stands refused. A call that waits for ready may yet be picked again.
   */
  reportRefusal: (() => void) | undefined;
  private filterRun: FilterRun | undefined;
  private responded = false;
  private hashed: { policies: unknown; hash: bigint | undefined; cookies: string[] } | undefined;
  private lastHeader: string | undefined;
  private lastValue: string | undefined;

  constructor(
    readonly path: string,
    readonly metadata: Metadata,
    readonly channelId: number,
    /** The channel's. */
    readonly authority = '',
  ) {}

  get isGrpc(): boolean {
    return true;
  }

  get hashPolicies(): readonly HashPolicy[] {
    return this.plan?.action.hashPolicies ?? NONE;
  }

  get cluster(): string {
    return this.destination instanceof XdsError ? '' : (this.destination?.name ?? '');
  }

  get isRetry(): boolean {
    return this.retried > 0;
  }

  /** Whether its attempts need nothing but their endpoint. */
  get isPlain(): boolean {
    return this.plan?.isPlain !== false && !this.edits && !this.timeouts && !this.replacedHeaders;
  }

  get waitsForReady(): boolean {
    return this.metadata.getOptions().waitForReady === true;
  }

  /**
   * Routes the call for the first time, which settles its filters. False if it is to wait for
   * routes that have a place for it.
   */
  begin(router: Router, env: Environment): boolean {
    let filters = this.route(router, env);
    const policies = this.plan?.action.http?.hashPolicies;
    if (policies) filters = [...filters, hashFilter(policies, this)];
    if (filters.length === 0) return !(this.destination instanceof XdsError && this.waitsForReady);
    const { virtualHost } = router.table;
    const route = this.plan?.route;
    const where = route && { route, virtualHost, cluster: this.cluster };
    this.filterRun = new FilterRun(this, filters, env, where);
    return true;
  }

  /** Returns the filters that apply on the way to its new destination. */
  route(router: Router, chance: Chance): readonly Filter[] {
    const plan = router.route(this, chance);
    this.router = router;
    this.admitted = false;
    this.edits = undefined;
    if (plan instanceof XdsError) {
      this.destination = plan;
      return plan instanceof DirectAnswer ? [plan] : NONE;
    }
    this.plan = plan;
    this.hash = undefined;
    // grpc-js throws if a call that began with a retry policy comes to have none.
    const losesRetries = this.methodConfig.retryPolicy && !plan.methodConfig.retryPolicy;
    this.methodConfig = losesRetries
      ? { ...plan.methodConfig, retryPolicy: retryingOn(this.methodConfig, []).retryPolicy }
      : plan.methodConfig;
    // A caller may pass on the count of a call that it received, which would be taken for ours.
    if (this.methodConfig.retryPolicy) this.metadata.remove(PREVIOUS_ATTEMPTS);
    const cluster = plan.clusters.choose(this, chance);
    this.destination = router.table.cells.get(cluster?.name ?? '');
    if (plan.edits && cluster) {
      this.edits = plan.edits.get(cluster.configured);
      const problem = this.edits?.grpcProblem;
      if (problem)
        this.destination = router.unsupported(this, `cannot forward gRPC calls: ${problem}`);
    }
    return cluster?.filters ?? NONE;
  }

  startTimeouts({ limits }: RoutePlan, source: PickSource): CallTimeouts {
    return (this.timeouts ??= new CallTimeouts(limits, source.env.clock, () =>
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
      const hash = hashCall(policies, this, cookie => cookies.push(cookie));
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

  /** For a filter, before the call is sent. `replaced` names a header whose values are to go. */
  editMetadata(replaced: string | undefined): Metadata {
    if (replaced) (this.replacedHeaders ??= []).push(replaced);
    this.lastHeader = undefined;
    return this.metadata;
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
    return this.filterRun || this.routed ? this.afterFilters(metadata) : metadata;
  }

  receiveMetadata(metadata: Metadata): Metadata {
    this.respond(metadata);
    this.filterRun?.respond(metadata);
    return metadata;
  }

  sendMessage(message: Outgoing): Outgoing {
    return message;
  }

  receiveMessage(message: Promise<Buffer>): Promise<Buffer> {
    this.lease?.watcher?.answered();
    const pace = this.filterRun?.pace;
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
    if (!this.responded) this.respond(trailers.metadata);
    this.filterRun?.end(trailers);
    return trailers;
  }

  /** Edits the response's headers or, if it has none, its trailers. */
  private respond(metadata: Metadata): void {
    const { edits, lease, hashed } = this;
    this.responded = true;
    if (lease && hashed) {
      for (const cookie of hashed.cookies) setCookie(metadata, cookie);
    }
    if (lease && this.router?.table.virtualHost.http?.attemptCountInResponse) {
      metadata.set('x-envoy-attempt-count', `${this.retried + 1}`);
    }
    if (edits?.responseEdits.length) editResponse(metadata, this, edits);
  }

  private async afterFilters(metadata: Promise<Metadata>): Promise<Metadata> {
    await this.routed;
    const run = this.filterRun?.start();
    const { timeouts } = this;
    const expiry = timeouts && new Promise<StatusObject>(resolve => (timeouts.onExpiry = resolve));
    const refusal = await (run && expiry ? Promise.race([run, expiry]) : run);
    // eslint-disable-next-line @typescript-eslint/only-throw-error -- grpc-js takes it as the status.
    if (refusal) throw refusal;
    return metadata;
  }
}
