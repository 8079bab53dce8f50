import { type experimental, type Metadata, status, type StatusObject } from '@grpc/grpc-js';
import type { Lease } from '../lb/lease';
import type { Attempt } from '../lb/member';
import type { HashPolicy } from '../resources/model/routes';
import { NONE } from '../resources/validation';
import type { RouteRequest } from '../routing/request';
import type { Random } from '../util/clock';
import { XdsError } from '../util/errors';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import { PLAIN_METHOD, type RoutePlan, type Router } from './route-plan';
import type { GrpcConnection } from './connection';

type CallConfig = ReturnType<experimental.ConfigSelector['invoke']>;
type Outgoing = Parameters<experimental.Filter['sendMessage']>[0];

/**
 * One call's state. To cost a single allocation, it is at once the config that grpc-js asks for,
 * the information that it hands to each pick, and the filter that hears of the call's end.
 */
export class RoutedCall implements CallConfig, experimental.Filter, RouteRequest, Attempt {
  /** Always OK: grpc-js would replace the reason for any other status, so the picker fails calls. */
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
  ended = false;

  constructor(
    readonly path: string,
    private readonly metadata: Metadata,
    readonly channelId: number,
  ) {}

  get isGrpc(): boolean {
    return true;
  }

  get hashPolicies(): readonly HashPolicy[] {
    return this.plan?.action.hashPolicies ?? NONE;
  }

  route(router: Router, random: Random): void {
    const plan = router.route(this, random);
    this.router = router;
    this.admitted = false;
    if (plan instanceof XdsError) {
      this.destination = plan;
      return;
    }
    this.plan = plan;
    this.hash = undefined;
    this.methodConfig = plan.methodConfig;
    this.destination = router.table.cells.get(plan.clusters.choose(random)?.name ?? '');
  }

  header(name: string): string | undefined {
    // Binary headers are not matched, and the content type is not set until later (gRFC A28).
    if (name.endsWith('-bin')) return undefined;
    if (name === 'content-type') return 'application/grpc';
    const values = this.metadata.get(name);
    return values.length > 1 ? values.join(',') : (values[0] as string | undefined);
  }

  queryParameter(): undefined {
    return undefined;
  }

  createFilter(): this {
    return this;
  }

  sendMetadata(metadata: Promise<Metadata>): Promise<Metadata> {
    return metadata;
  }

  receiveMetadata(metadata: Metadata): Metadata {
    return metadata;
  }

  sendMessage(message: Outgoing): Outgoing {
    return message;
  }

  receiveMessage(message: Promise<Buffer>): Promise<Buffer> {
    return message;
  }

  /** The only hook that grpc-js runs exactly once, however the call ends. */
  receiveTrailers(trailers: StatusObject): StatusObject {
    this.ended = true;
    this.lease?.release();
    return trailers;
  }
}
