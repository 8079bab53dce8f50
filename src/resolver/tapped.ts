import { type Metadata, status } from '@grpc/grpc-js';
import { constants } from 'node:http2';
import { isTrailersOnly, type OpenStream } from '../rpc/grpc-internals';
import type { AttemptTap, SentAttempt, TapHeaders } from '../util/tap';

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
