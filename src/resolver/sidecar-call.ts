// A call that an application believes it makes through its Istio sidecar. It has the headers, and
// ends with the statuses, that Envoy would give it.
import type { Metadata, StatusObject } from '@grpc/grpc-js';
import { identifyOwn, nameOperation, ownPeer, signAsSidecar } from '../inbound/own-requests';
import type { GatewaySettings } from '../resources/model/http-settings';
import { formatGrpcTimeout, GRPC_TIMEOUT, parseGrpcTimeout } from '../routing/grpc-timeout';
import { actionResponse, failureResponse, type LocalResponse } from '../routing/local-response';
import type { Peer } from '../routing/request';
import { coversLoss } from '../routing/retry-conditions';
import { grpcStatusOf, type Refusal } from '../routing/stream';
import { isTrailersOnly, type OpenStream } from '../rpc/grpc-internals';
import { EXPECTED_TIMEOUT, SERVICE_TIME } from '../upstream/forward/envoy-headers';
import {
  type AttemptFailure,
  pickFailure,
  resetText,
  timeoutText,
} from '../upstream/forward/failures';
import type { Chance, Environment } from '../util/environment';
import { isOutage, XdsError } from '../util/errors';
import { PREVIOUS_ATTEMPTS, RoutedCall } from './call';
import { MetadataHeaders } from './call-edits';
import type { CallPlan, Router } from './route-plan';

/** Envoy's names for the ways to lose a stream, by grpc-js's words for them. */
const RESET_REASONS = [
  [/^Received RST_STREAM/, 'remote reset'],
  [/^Stream refused/, 'remote refused stream reset'],
  [/^(Connection dropped|Write error|(read|write) E[A-Z]+)/, 'connection termination'],
] as const;

export type CallMaker = (...given: ConstructorParameters<typeof RoutedCall>) => RoutedCall;

export function sidecarCalls(podAddress: string, env: Environment): CallMaker {
  const self = ownPeer(podAddress);
  return (...given) => new SidecarCall(self, env, ...given);
}

class SidecarCall extends RoutedCall {
  private settings: GatewaySettings = {};
  private isIdentified = false;
  private isRefused = false;
  private startedAt = 0;

  constructor(
    private readonly self: Peer,
    private readonly env: Environment,
    ...given: ConstructorParameters<typeof RoutedCall>
  ) {
    super(...given);
  }

  override get hasSidecar(): boolean {
    return true;
  }

  override get isPlain(): boolean {
    return false;
  }

  /** A sidecar is always ready, and answers at once where it has no endpoint. */
  override get waitsForReady(): boolean {
    return false;
  }

  protected override get source(): string {
    return this.self.remoteAddress;
  }

  private get marks(): boolean {
    return this.router?.table.http.settings?.suppressEnvoyHeaders !== true;
  }

  override route(router: Router, chance: Chance): CallPlan | undefined {
    const request = { headers: new MetadataHeaders(this.metadata) };
    this.settings = router.table.http.settings?.gateway ?? this.settings;
    if (!this.isIdentified) {
      this.isIdentified = true;
      this.startedAt = this.env.clock.now();
      identifyOwn(request, this.self, this.settings);
    }
    const plan = super.route(router, chance);
    if (plan) nameOperation(request, plan);
    return plan;
  }

  /** Tells the endpoint how long this attempt has. */
  override markAttempts(open: OpenStream): OpenStream {
    return (metadata, ...rest) => {
      const leftMs = parseGrpcTimeout(metadata.get(GRPC_TIMEOUT)[0]?.toString()) ?? Infinity;
      const ms = Math.min(leftMs, this.plan?.settings.retry?.perTryMs || Infinity);
      if (ms < leftMs) metadata.set(GRPC_TIMEOUT, formatGrpcTimeout(ms));
      if (ms < Infinity && this.marks) metadata.set(EXPECTED_TIMEOUT, `${Math.ceil(ms)}`);
      metadata.remove(PREVIOUS_ATTEMPTS);
      return open(metadata, ...rest);
    };
  }

  override receiveMetadata(metadata: Metadata): Metadata {
    metadata.remove(PREVIOUS_ATTEMPTS);
    this.noteServiceTime(metadata);
    super.receiveMetadata(metadata);
    signAsSidecar(new MetadataHeaders(metadata), this.settings);
    return metadata;
  }

  override receiveTrailers(trailers: StatusObject): StatusObject {
    trailers.metadata.remove(PREVIOUS_ATTEMPTS);
    if (this.responded) return super.receiveTrailers(trailers);
    const isAnswered = isTrailersOnly(trailers);
    const local = isAnswered ? undefined : this.localReplyTo(trailers);
    if (isAnswered) this.noteServiceTime(trailers.metadata);
    const result = super.receiveTrailers(local ? withReply(trailers, local) : trailers);
    if (local ?? this.isRefused) result.metadata.set('content-type', 'application/grpc');
    else if (!isAnswered) return result;
    signAsSidecar(new MetadataHeaders(result.metadata), this.settings);
    return result;
  }

  protected override statusOf(refusal: Refusal): StatusObject {
    this.isRefused = true;
    return { ...super.statusOf(refusal), details: refusal.body?.toString() ?? '' };
  }

  private noteServiceTime(metadata: Metadata): void {
    if (!this.marks) return;
    metadata.set(SERVICE_TIME, `${Math.floor(this.env.clock.now() - this.startedAt)}`);
  }

  /** Gives undefined where the status is the caller's own doing, or a filter's. */
  private localReplyTo({ details }: StatusObject): LocalResponse | undefined {
    const { pickError: error, plan, timeouts, lease } = this;
    if (this.isRefused || isOutage(error)) return undefined;
    if (plan?.route.action.kind === 'redirect' && error) {
      const { authority, path, search } = this;
      const request = { scheme: 'http', authority, path, search, headers: this.headers };
      return actionResponse(plan.route.action, request, plan.route.match.path);
    }
    const failure = error ? this.failureOf(error) : undefined;
    if (failure) return this.replyTo(failure);
    const cause = (code: XdsError['code']): XdsError => new XdsError(code, details);
    if (timeouts?.status ?? timeouts?.attemptTimedOut) {
      return this.replyTo({
        error: cause('UPSTREAM_TIMEOUT'),
        status: 504,
        text: timeoutText('route'),
      });
    }
    const resetReason = lease && RESET_REASONS.find(([words]) => words.test(details))?.[1];
    return (
      resetReason && this.replyTo({ error: cause('UPSTREAM_FAILED'), status: 503, resetReason })
    );
  }

  private failureOf(error: XdsError): AttemptFailure {
    if (error.stage !== 'route')
      return pickFailure(error, this.plan?.settings.clusterNotFoundStatus);
    return { error, status: error.code === 'UNSUPPORTED_ACTION' ? 500 : 404 };
  }

  private replyTo(failure: AttemptFailure): LocalResponse {
    const policy = this.plan?.retry;
    // Envoy would have tried again the endpoints that we know to be down.
    const isRetry =
      this.isRetry || Boolean(policy && failure.loss && coversLoss(policy, failure.loss));
    this.env.log.trace?.(`A call got ${failure.status}: ${failure.error.message}`);
    return failureResponse({ text: resetText(failure, isRetry), ...failure });
  }
}

function withReply(trailers: StatusObject, reply: LocalResponse): StatusObject {
  const { metadata } = trailers;
  const headers = new MetadataHeaders(metadata);
  for (const [name, value] of reply.headers.pairs()) headers.set(name, value);
  const code = grpcStatusOf({ httpStatus: reply.status });
  return { code, details: reply.body.toString(), metadata };
}
