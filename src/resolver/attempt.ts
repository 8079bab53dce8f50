// What a route asks of one attempt at a call, beyond reaching its endpoint.
import type { ChannelOptions, experimental, Metadata } from '@grpc/grpc-js';
import type { Lease } from '../lb/lease';
import { isSecuredByChannel, streamsOf, transportOf, withStreams } from '../rpc/grpc-internals';
import type { RoutedCall } from './call';
import { editRequests } from './call-edits';
import { mirrored } from './call-mirrors';
import { judgeRetries } from './call-retries';
import type { GrpcConnection } from './connection';
import type { PickSource } from './picker';
import { tapped } from './tapped';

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
  { connection, host }: Lease<GrpcConnection>,
  metadata: Metadata,
  source: PickSource,
): Subchannel | string {
  const { plan, timeouts, retried } = call;
  const { env, channel } = source;
  const options = call.router?.table.virtualHost.http;
  if (options?.attemptCountInRequest) metadata.set('x-envoy-attempt-count', `${retried + 1}`);
  if (options?.timeoutRetryHeader && retried > 0) {
    metadata.set('x-envoy-is-timeout-retry', `${timeouts?.attemptTimedOut ?? false}`);
  }

  // Each step wraps the one before, so they act on a request from the last to the first.
  let open = streamsOf(subchannel);
  if (env.tap?.active) open = tapped(open, env.tap, host.endpoint, plan?.route);
  const hostname = plan?.action?.rewritesHost && host.endpoint.hostname;
  if (hostname) {
    const next = open;
    // An authority that the caller chose stands (gRFC A81).
    open = (sent, authority, ...rest) =>
      next(sent, authority === channel.authority ? hostname : authority, ...rest);
  }
  const isMirrored = plan !== undefined && plan.mirrors.length > 0;
  if (isMirrored) open = mirrored(open, call, plan, source);
  if (plan?.changesRequest || isMirrored || call.replaced) {
    const setting = plan?.configured.http?.untrustedRewrite ?? plan?.route.http?.untrustedRewrite;
    if (setting && isSecuredByChannel(connection)) {
      return `The route has ${setting}, but the channel's own TLS credentials vouch for its authority. Only a server with the feature trusted_xds_server may change that`;
    }
    open = editRequests(open, call, transportOf(subchannel));
  }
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
