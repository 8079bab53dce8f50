import { type experimental, type Metadata, status, type StatusObject } from '@grpc/grpc-js';
import type { Lease } from '../lb/lease';
import { type Attempt, stopWaiting } from '../lb/member';
import type { HashPolicy } from '../resources/model/routes';
import { NONE } from '../resources/validation';
import type { Filter } from '../routing/filters/filter';
import type { RouteRequest } from '../routing/request';
import type { Chance, Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { lazy } from '../util/lazy';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import type { GrpcConnection } from './connection';
import type { FilterRun } from './filter-run';
import type { LateTimeout } from './late-timeout';
import { PLAIN_METHOD } from './method-config';
import type { RoutePlan, Router } from './route-plan';
import type { WaitingRoom } from './waiting-room';

type CallConfig = ReturnType<experimental.ConfigSelector['invoke']>;
type Outgoing = Parameters<experimental.Filter['sendMessage']>[0];

const filterRuns = lazy(() => require('./filter-run') as typeof import('./filter-run'));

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
  /** Set if it learnt of its route's timeout too late to tell grpc-js. */
  timeout: LateTimeout | undefined;
  /** Whether an attempt has been sent. Kept only while attempts are observed. */
  sent = false;
  /**
   * Set while its last pick stands refused. A call that waits for ready may yet be picked again.
   */
  reportRefusal: (() => void) | undefined;
  private filterRun: FilterRun | undefined;
  private lastHeader: string | undefined;
  private lastValue: string | undefined;

  constructor(
    readonly path: string,
    private readonly metadata: Metadata,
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

  get waitsForReady(): boolean {
    return this.metadata.getOptions().waitForReady === true;
  }

  /**
   * Routes the call for the first time, which settles its filters. False if it is to wait for
   * routes that have a place for it.
   */
  begin(router: Router, env: Environment): boolean {
    const filters = this.route(router, env);
    if (filters.length === 0) return !(this.destination instanceof XdsError && this.waitsForReady);
    const { virtualHost } = router.table;
    const route = this.plan?.route;
    const where = route && { route, virtualHost, cluster: this.destination?.name ?? '' };
    this.filterRun = new (filterRuns().FilterRun)(this, filters, env, where);
    return true;
  }

  /** Returns the filters that apply on the way to its new destination. */
  route(router: Router, chance: Chance): readonly Filter[] {
    const plan = router.route(this, chance);
    this.router = router;
    this.admitted = false;
    if (plan instanceof XdsError) {
      this.destination = plan;
      return NONE;
    }
    this.plan = plan;
    this.hash = undefined;
    this.methodConfig = plan.methodConfig;
    const cluster = plan.clusters.choose(this, chance);
    this.destination = router.table.cells.get(cluster?.name ?? '');
    return cluster?.filters ?? NONE;
  }

  /** Routes in a row often test the same header. */
  header(name: string): string | undefined {
    if (name !== this.lastHeader) {
      this.lastHeader = name;
      this.lastValue = this.readHeader(name);
    }
    return this.lastValue;
  }

  /** For a filter that adds to it, before the call is sent. */
  editMetadata(): Metadata {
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
    this.filterRun?.respond(metadata);
    return metadata;
  }

  sendMessage(message: Outgoing): Outgoing {
    return message;
  }

  receiveMessage(message: Promise<Buffer>): Promise<Buffer> {
    this.lease?.watcher?.answered();
    return message;
  }

  /** The only hook that grpc-js runs exactly once, however the call ends. */
  receiveTrailers(trailers: StatusObject): StatusObject {
    this.ended = true;
    this.lease?.release();
    this.reportRefusal?.();
    stopWaiting(this);
    this.timeout?.cancel();
    this.waitingRoom?.leave(this);
    this.filterRun?.end(trailers);
    return trailers;
  }

  private async afterFilters(metadata: Promise<Metadata>): Promise<Metadata> {
    await this.routed;
    const run = this.filterRun?.start();
    const refusal = await (run && this.timeout ? Promise.race([run, this.timeout.expiry]) : run);
    // eslint-disable-next-line @typescript-eslint/only-throw-error -- grpc-js takes it as the status.
    if (refusal) throw refusal;
    return metadata;
  }
}
