// How a filter calls out, by gRPC or HTTP. src/upstream/services has the implementation.
import type { ConfigSource } from '../resources/model/config-source';
import type { HeaderList } from '../routing/http-headers';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';

/**
 * Each method makes one call, with no retry, and returns a function that cancels it. `done` gets the
 * answer or an Error exactly once, perhaps before the method returns, unless the call is cancelled
 * first. A call keeps the process alive only until it ends. In a service's first second, and until it
 * has answered, a shorter timeout is stretched to that second's end, since it must still connect.
 */
export interface FilterServices {
  /** A unary call. Any status but OK is a `GrpcStatusError`. */
  grpc(
    service: ConfigSource,
    request: GrpcServiceRequest,
    done: (answer: Uint8Array | Error) => void,
  ): () => void;
  /** A request to a cluster, with its balancing, limits and TLS. Any status is an answer. */
  http(
    cluster: string,
    request: HttpServiceRequest,
    done: (answer: HttpServiceResponse | Error) => void,
  ): () => void;
}

export function servicesOf(env: Environment): FilterServices {
  if (!env.remote) throw new Error('this client calls no services');
  return env.remote() as FilterServices;
}

/** Its message quotes the service's own words. */
export class GrpcStatusError extends Error {
  constructor(
    readonly code: number,
    message: string,
  ) {
    super(message);
  }
}

/** The service has sent a response whose head is too large or malformed. */
export class UnreadableResponse extends Error {}

/** As the implementations of gRPC for Go, C++, Node, Java, .NET and Rust put it. */
const TOO_LARGE =
  /^(RESOURCE_EXHAUSTED|OUT_OF_RANGE).*message.*(larger than max|exceeds|too large)/i;

/**
 * Whether a caller can bring the error about while the service is well. It can flood the service, or
 * make a request that cannot be sent or read, or one that spoils a response which repeats it.
 */
export function isProvoked(error: Error): boolean {
  if (error instanceof GrpcStatusError) return TOO_LARGE.test(error.message);
  if (error instanceof XdsError) return ['CIRCUIT_OPEN', 'REQUEST_INVALID'].includes(error.code);
  return error instanceof UnreadableResponse;
}

export interface GrpcServiceRequest {
  /** The whole path, as in `/package.Service/Method`. */
  readonly method: string;
  readonly message: Uint8Array;
  /** It includes the wait for a connection. Zero means no limit. */
  readonly timeoutMs: number;
  /** These are sent beside the service's own `initial_metadata`. */
  readonly metadata?: readonly (readonly [name: string, value: string])[] | undefined;
}

export interface HttpServiceRequest {
  readonly method: string;
  readonly authority: string;
  /** It includes any query. */
  readonly path: string;
  /** The list is not changed. Its `host`, `content-length` and hop-by-hop headers are left out. */
  readonly headers: HeaderList;
  readonly body?: Uint8Array | undefined;
  /** It runs from the call to the response's last byte. Zero means no limit. */
  readonly timeoutMs: number;
  /** A response with a longer body is an Error, and is read no further. */
  readonly maxResponseBytes: number;
  /**
   * If it is set, such a response is an answer instead, with its body cut at the limit. So is one
   * with a status other than 200 whose body breaks off.
   */
  readonly truncates?: boolean;
}

export interface HttpServiceResponse {
  readonly status: number;
  readonly headers: HeaderList;
  readonly body: Buffer;
}
