import { isShortage } from '../../util/descriptors';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';

const unsent = new WeakMap<Error, XdsError>();
const excused = new WeakSet<Error>();

/**
 * If `error` means that nothing of the request reached the server, the XdsError that says why.
 * If the server refused our certificate, the request may have been written all the same.
 */
export function connectFailure(error: Error): XdsError | undefined {
  return unsent.get(error);
}

/** `cause` is an XdsError if the fault is one of identity. */
export function cannotConnect(cluster: string, address: string, cause: unknown): XdsError {
  const isIdentity = cause instanceof XdsError;
  const verb = isIdentity ? 'connect securely' : 'connect';
  const problem = `Cluster ${quote(cluster)} cannot ${verb} to ${address}: ${messageOf(cause)}`;
  const error = new XdsError(isIdentity ? cause.code : 'ENDPOINTS_UNREACHABLE', problem, { cause });
  unsent.set(error, error);
  // A socket's own error is what reaches the request that was written to it.
  if (isIdentity && cause.cause instanceof Error) unsent.set(cause.cause, error);
  return error;
}

/** A handshake failed for a name that the caller chose, and may well work for another. */
export function excuse(error: Error): void {
  excused.add(error);
}

/** Whether a failure says nothing of its endpoint, as when this process is out of descriptors. */
export function isExcused(error: unknown): boolean {
  if (!(error instanceof Error)) return false;
  return excused.has(error) || isExcused(error.cause) || isShortage(error);
}

/** The server has not processed a request, as when it crossed a GOAWAY (RFC 9113, 8.7). */
export class TurnedAway extends Error {
  constructor(cause: Error) {
    super(cause.message, { cause });
  }
}

/** A response breaks the rules of HTTP, or a limit on its headers. */
export class MalformedResponse extends Error {}

export function tooManyHeaders(limit: number): Error {
  return new MalformedResponse(`the response has more than the max_headers_count of ${limit}`);
}
