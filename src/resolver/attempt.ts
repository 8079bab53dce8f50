// What a route asks of one attempt at a call, beyond reaching its endpoint.
import { type ChannelOptions, type experimental, type Metadata, status } from '@grpc/grpc-js';
import { constants } from 'node:http2';
import type { Lease } from '../lb/lease';
import {
  isSecuredByChannel,
  isTrailersOnly,
  type OpenStream,
  streamsOf,
  transportOf,
  withStreams,
} from '../rpc/grpc-internals';
import type { AttemptTap, SentAttempt, TapHeaders } from '../util/tap';
import type { RoutedCall } from './call';
import { editRequests, filterAttempt, leavingMesh } from './call-edits';
import { mirrored } from './call-mirrors';
import { judgeRetries } from './call-retries';
import type { GrpcConnection } from './connection';
import type { PickSource } from './picker';

type Subchannel = experimental.SubchannelInterface;

/** grpc-js's default for `grpc-node.retry_max_attempts_limit`. */
const MAX_ATTEMPTS = 5;

/**
 * The subchannel to hand to grpc-js, or why the attempt must not be made. `metadata` is the
 * attempt's own.
 */
export function prepareAttempt(
  call: RoutedCall,
  subchannel: Subchannel,
  lease: Lease<GrpcConnection>,
  metadata: Metadata,
  source: PickSource,
): Subchannel | string {
  const { plan, timeouts, retried } = call;
  const { env, channel } = source;
  const { connection, host, cluster } = lease;
  const { filters } = cluster;
  const options = call.router?.table.virtualHost.http;
  if (options?.attemptCountInRequest) metadata.set('x-envoy-attempt-count', `${retried + 1}`);
  if (options?.timeoutRetryHeader && retried > 0) {
    metadata.set('x-envoy-is-timeout-retry', `${timeouts?.attemptTimedOut ?? false}`);
  }

  // Each step wraps the one before, so they act on a request from the last to the first.
  let open = streamsOf(subchannel);
  if (env.tap?.active) open = tapped(open, env.tap, host.endpoint, plan?.route);
  if (cluster.istio?.isExternal) open = leavingMesh(open);
  if (filters) open = filterAttempt(open, lease, plan, env);
  const hostname = plan?.action?.rewritesHost && host.endpoint.hostname;
  if (hostname) {
    const next = open;
    // An authority that the caller chose stands (gRFC A81).
    open = (sent, authority, ...rest) =>
      next(sent, authority === channel.authority ? hostname : authority, ...rest);
  }
  const isMirrored = plan !== undefined && plan.mirrors.length > 0;
  if (isMirrored) open = mirrored(open, call, plan, source);
  if (plan?.changesRequest || isMirrored || call.replaced || filters) {
    const setting = plan?.configured.http?.untrustedRewrite ?? plan?.route.http?.untrustedRewrite;
    if (setting && isSecuredByChannel(connection)) {
      return `The route has ${setting}, but the channel's own TLS credentials vouch for its authority. Only a server with the feature trusted_xds_server may change that`;
    }
    open = editRequests(open, call, metadata, transportOf(subchannel));
  }
  open = call.markAttempts(open);
  const retry = plan?.retry;
  const isLast = retried >= Math.min(retry?.retries ?? 0, maxRetriesOf(channel.options));
  // Linkerd lets the last attempt take all the time that is left.
  if (timeouts) open = timeouts.limit(open, !retry?.rules || !isLast);
  if (retry) open = judgeRetries(open, call, retry, isLast, env);
  return withStreams(subchannel, open);
}

function maxRetriesOf(options: ChannelOptions): number {
  if (options['grpc.enable_retries'] === 0) return 0;
  return Number(options['grpc-node.retry_max_attempts_limit'] ?? MAX_ATTEMPTS) - 1;
}

/** Tells `tap` of each stream. */
export function tapped(
  open: OpenStream,
  tap: AttemptTap,
  endpoint: SentAttempt['endpoint'],
  route: SentAttempt['route'],
): OpenStream {
  return (metadata, authority, path, listener, ...rest) => {
    const headers = headersOf(metadata);
    const sent = { endpoint, route, method: 'POST', scheme: 'http', authority, path, headers };
    const exchange = tap.begin(sent);
    if (!exchange) return open(metadata, authority, path, listener, ...rest);
    let responded = false;
    const relay: typeof listener = {
      onReceiveMetadata(received) {
        responded = true;
        exchange.response(200, headersOf(received));
        listener.onReceiveMetadata(received);
      },
      onReceiveMessage(message: Buffer) {
        exchange.data(message.length);
        listener.onReceiveMessage(message);
      },
      onReceiveStatus(result) {
        const trailers = headersOf(result.metadata);
        const isBare = !responded && isTrailersOnly(result);
        if (isBare) exchange.response(200, trailers);
        const isCancelled = !isBare && result.code === status.CANCELLED;
        const resetCode = result.rstCode || (isCancelled ? constants.NGHTTP2_CANCEL : undefined);
        if (resetCode) exchange.end({ resetCode });
        else exchange.end({ grpcStatus: result.code, trailers: isBare ? undefined : trailers });
        listener.onReceiveStatus(result);
      },
    };
    try {
      return open(metadata, authority, path, relay, ...rest);
    } catch (error) {
      exchange.end({ resetCode: constants.NGHTTP2_INTERNAL_ERROR });
      throw error;
    }
  };
}

function headersOf(metadata: Metadata): TapHeaders {
  return () =>
    Object.entries(metadata.toHttp2Headers()).flatMap(([name, values]) =>
      [values ?? []].flat().map(value => [name, String(value)] as const),
    );
}
