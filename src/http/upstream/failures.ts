import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';

const unsent = new WeakSet<Error>();

/** If `error` means that nothing of the request was sent, the XdsError that says why. */
export function connectFailure(error: Error): XdsError | undefined {
  return error instanceof XdsError && unsent.has(error) ? error : undefined;
}

/** `cause` is an XdsError if the fault is one of identity. */
export function cannotConnect(cluster: string, address: string, cause: unknown): XdsError {
  const isIdentity = cause instanceof XdsError;
  const verb = isIdentity ? 'connect securely' : 'connect';
  const problem = `Cluster ${quote(cluster)} cannot ${verb} to ${address}: ${messageOf(cause)}`;
  const error = new XdsError(isIdentity ? cause.code : 'ENDPOINTS_UNREACHABLE', problem, { cause });
  unsent.add(error);
  return error;
}
