import { constants } from 'node:http2';
import { type experimental, type Metadata, status } from '@grpc/grpc-js';
import type { AttemptTap, SentAttempt, TapHeaders } from '../util/tap';

type Subchannel = experimental.SubchannelInterface;
type RealSubchannel = ReturnType<Subchannel['getRealSubchannel']>;

/** A subchannel that tells `tap` of its streams. Only there are the final headers to be seen. */
export function tapped(
  subchannel: Subchannel,
  tap: AttemptTap,
  endpoint: SentAttempt['endpoint'],
  route: SentAttempt['route'],
): Subchannel {
  const real = subchannel.getRealSubchannel();
  const createCall: RealSubchannel['createCall'] = (
    metadata,
    authority,
    path,
    listener,
    ...rest
  ) => {
    const headers = headersOf(metadata);
    const sent = { endpoint, route, method: 'POST', scheme: 'http', authority, path, headers };
    const exchange = tap.begin(sent);
    if (!exchange) return real.createCall(metadata, authority, path, listener, ...rest);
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
        // A response of trailers alone has a content type, and a status made up here has none.
        const isBare = !responded && result.metadata.get('content-type').length > 0;
        if (isBare) exchange.response(200, trailers);
        const isCancelled = !isBare && result.code === status.CANCELLED;
        const resetCode = result.rstCode || (isCancelled ? constants.NGHTTP2_CANCEL : undefined);
        if (resetCode) exchange.end({ resetCode });
        else exchange.end({ grpcStatus: result.code, trailers: isBare ? undefined : trailers });
        listener.onReceiveStatus(result);
      },
    };
    try {
      return real.createCall(metadata, authority, path, relay, ...rest);
    } catch (error) {
      exchange.end({ resetCode: constants.NGHTTP2_INTERNAL_ERROR });
      throw error;
    }
  };
  const view = Object.create(subchannel) as Subchannel;
  view.getRealSubchannel = () => ({ createCall }) as RealSubchannel;
  return view;
}

function headersOf(metadata: Metadata): TapHeaders {
  return () =>
    Object.entries(metadata.toHttp2Headers()).flatMap(([name, values]) =>
      [values ?? []].flat().map(value => [name, String(value)] as const),
    );
}
