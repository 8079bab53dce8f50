import { experimental, Metadata, status, type StatusObject } from '@grpc/grpc-js';
import { type ClusterBalancer, pickAnother } from '../lb/cluster-balancer';
import { Lease } from '../lb/lease';
import { guardCallCredentials } from '../rpc/grpc-internals';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import type { TargetHandle } from '../watchers/graph/target';
import { prepareAttempt } from './attempt';
import { RoutedCall } from './call';
import type { GrpcChannel, GrpcConnection } from './connection';
import { Router } from './route-plan';

const { COMPLETE, QUEUE, TRANSIENT_FAILURE, DROP } = experimental.PickResultType;
const NOTHING = { subchannel: null, status: null, onCallStarted: null, onCallEnded: null };
const WAIT: experimental.PickResult = { ...NOTHING, pickResultType: QUEUE };

/** The live state of a channel, which one picker reads for as long as the channel is active. */
export interface PickSource {
  readonly handle: TargetHandle;
  readonly channel: GrpcChannel;
  readonly router: Router | undefined;
  readonly env: Environment;
  balancerFor(cell: ClusterCell): ClusterBalancer<GrpcConnection>;
  /** Has grpc-js offer its queued calls to the picker again. */
  balancerChanged(): void;
}

export class XdsPicker implements experimental.Picker {
  constructor(private readonly source: PickSource) {}

  pick({ metadata, extraPickInfo: call }: experimental.PickArgs): experimental.PickResult {
    // grpc-js still picks for a call that was cancelled while its filters ran.
    if (!(call instanceof RoutedCall) || call.ended) return refuse(DROP, 'The call has ended');
    // A retry may be picked before the last attempt is reported as ended.
    call.lease?.release();
    const expired = call.timeouts?.status;
    if (expired) return endWith(expired);
    if (call.methodConfig.retryPolicy) call.noteRetry(metadata);
    const result = this.choose(call);
    if (call.plan?.isTimed) call.startTimeouts(call.plan, this.source);
    call.reportRefusal = undefined;
    call.pickError = result instanceof XdsError ? result : undefined;
    if (!result) return WAIT;
    if (result instanceof Lease) {
      call.lease = result;
      call.admitted = false;
      const subchannel = this.subchannelFor(call, result, metadata);
      if (typeof subchannel === 'string') return refuse(DROP, subchannel);
      const picked: experimental.PickResult = {
        pickResultType: COMPLETE,
        subchannel,
        status: null,
        onCallStarted: result.observed ? () => this.started(call, result) : null,
        onCallEnded: (code, _, trailers) => result.end(code === status.OK, trailers, code),
      };
      guardCallCredentials(picked, metadata);
      return picked;
    }
    if (!(result instanceof XdsError)) return endWith(result);
    if (!metadata.getOptions().waitForReady) call.admitted = false;
    const { reporter } = this.source.env;
    const { cluster } = call;
    if (reporter) call.reportRefusal = () => reporter.refused(cluster, result.code);
    // As in Envoy, a retry that there is no room for leaves the caller with the answer that it had.
    if (result.code === 'CIRCUIT_OPEN' && call.lastFailure) return endWith(call.lastFailure);
    const { message } = this.source.handle.explain(result);
    const cell = call.destination instanceof XdsError ? undefined : call.destination;
    if (result.stage === 'endpoint' && cell?.resolved?.cluster?.failFastMs) {
      return refuse(TRANSIENT_FAILURE, message, status.DEADLINE_EXCEEDED);
    }
    const isFinal = result.stage === 'policy' || call.hasSidecar;
    return refuse(isFinal ? DROP : TRANSIENT_FAILURE, message);
  }

  private started(call: RoutedCall, lease: Lease<GrpcConnection>): void {
    if (call.sent) this.source.env.reporter?.retried(call.cluster);
    call.sent = true;
    lease.start();
  }

  /** A string says why the attempt must not be made. */
  private subchannelFor(
    call: RoutedCall,
    lease: Lease<GrpcConnection>,
    metadata: Metadata,
  ): experimental.SubchannelInterface | string | null {
    const { source } = this;
    const { subchannel } = lease.connection;
    const isPlain = call.isPlain && !lease.cluster.filters && !source.env.tap?.active;
    if (!subchannel || isPlain) return subchannel;
    return prepareAttempt(call, subchannel, lease, metadata, source);
  }

  private choose(call: RoutedCall): Lease<GrpcConnection> | XdsError | StatusObject | undefined {
    const { source } = this;
    const { table, paused, error } = source.handle.target.routingFor(call);
    const router = source.router ?? (table && Router.of(table));
    if (!router || paused) return error;
    // A call that waits or retries keeps its cluster while the routes name it, and then follows
    // them.
    const isStale = call.router !== router && !names(router, call.destination);
    const refusal = isStale ? call.reroute(router, source.env) : undefined;
    if (refusal) return refusal;
    const { destination } = call;
    if (!destination || destination instanceof XdsError) return destination;
    if (destination.paused) return undefined;
    const balancer = source.balancerFor(destination);
    if (!call.tried) return balancer.pick(call);
    return pickAnother(balancer, call, call.tried, call.plan?.retry?.repicks ?? 0);
  }
}

function names({ table }: Router, destination: RoutedCall['destination']): boolean {
  return destination !== undefined && table.cells.get(destination.name) === destination;
}

function endWith(status: StatusObject): experimental.PickResult {
  return { ...NOTHING, pickResultType: DROP, status };
}

function refuse(
  type: experimental.PickResultType,
  details: string,
  code = status.UNAVAILABLE,
): experimental.PickResult {
  const failure = { code, details, metadata: new Metadata() };
  return { ...NOTHING, pickResultType: type, status: failure };
}
