import { constants } from 'node:http2';
import { HeaderList } from '../../routing/http-headers';
import type { AttemptTap, SentAttempt, TapHeaders, TappedExchange } from '../../util/tap';
import type { Forwarding } from './forwarding';

/** Tells a tap of one attempt. */
export class TappedAttempt {
  private status: number | undefined;
  private grpcStatus: string | undefined;

  private constructor(private readonly exchange: TappedExchange) {}

  /** Undefined if the tap has no interest in it. */
  static begin(
    tap: AttemptTap,
    { request: { method, scheme, authority, path }, route }: Forwarding,
    endpoint: SentAttempt['endpoint'],
    flat: readonly string[],
  ): TappedAttempt | undefined {
    const headers = pairsOf(flat);
    const exchange = tap.begin({ endpoint, route, method, scheme, authority, path, headers });
    return exchange && new TappedAttempt(exchange);
  }

  responded(status: number, flat: string[]): void {
    this.status = status;
    this.grpcStatus = new HeaderList(flat).get('grpc-status');
    this.exchange.response(status, pairsOf(flat));
  }

  data(bytes: number): void {
    this.exchange.data(bytes);
  }

  completed(trailers: HeaderList | undefined): void {
    const code = trailers?.get('grpc-status') ?? this.grpcStatus ?? '';
    const grpcStatus = /^\d{1,9}$/.test(code) ? Number(code) : undefined;
    this.exchange.end({ grpcStatus, trailers: trailers && pairsOf(trailers.flat) });
  }

  /** Follows `completed` too, and then does nothing. */
  ended(blamed: boolean): void {
    const resetCode = blamed ? constants.NGHTTP2_INTERNAL_ERROR : constants.NGHTTP2_CANCEL;
    this.exchange.end(this.status === 101 ? {} : { resetCode });
  }
}

function pairsOf(flat: readonly string[]): TapHeaders {
  return () => new HeaderList(flat as string[]).pairs();
}
