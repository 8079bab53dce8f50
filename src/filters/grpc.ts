// How a filter's answer reads in gRPC.
import type { Refusal } from './filter';

const UNKNOWN = 2;
/** gRPC's standard reading of an HTTP status. */
const STATUS_BY_HTTP = new Map([
  [400, 13],
  [401, 16],
  [403, 7],
  [404, 12],
  [429, 14],
  [502, 14],
  [503, 14],
  [504, 14],
]);
/** Those that gRPC itself owns, and binary ones. */
const NOT_METADATA = /^grpc-|^content-type$|^__proto__$|-bin$|[^\w.-]/;

export function grpcStatusOf({
  grpcStatus,
  httpStatus = 0,
}: Pick<Refusal, 'grpcStatus' | 'httpStatus'>): number {
  return grpcStatus ?? STATUS_BY_HTTP.get(httpStatus) ?? UNKNOWN;
}

export function fitsMetadata(name: string, value: string): boolean {
  return !NOT_METADATA.test(name) && /^[ -~]*$/.test(value);
}

/** Node's HTTP/2 refuses to repeat some headers, so repeats are joined as HTTP allows. */
export function joined(old: string | undefined, value: string, overwrite = false): string {
  return overwrite || old === undefined ? value : `${old},${value}`;
}
