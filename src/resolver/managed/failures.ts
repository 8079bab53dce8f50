// Why a TLS connection failed. grpc-js passes on only the text of an error, so its first words say
// what kind it is.
import { INCOMPATIBLE } from '../../rpc/grpc-internals';
import {
  type Attempted,
  describeAlert,
  describeHandshake,
  suspect,
} from '../../security/handshake-failure';
import { messageOf, XdsError } from '../../util/errors';

const HANDSHAKE = 'TLS handshake failed: ';
const UNAVAILABLE = 'TLS certificates are unavailable: ';
/** What grpc-js says of a connection that ends after the handshake, and before HTTP/2 begins. */
const CUT_SHORT = /^(Failed to connect|Connection closed before|(read|write) E[A-Z]+)/;

export function unavailable(error: XdsError): Error {
  return new Error(UNAVAILABLE + error.message);
}

export function handshakeFailed(error: unknown, wanted: Attempted): Error {
  return new Error(HANDSHAKE + describeHandshake(error, wanted));
}

/** For the handshake that the channel's own credentials make inside the mesh's TLS. */
export function ownTlsFailed(error: unknown): Error {
  const { reason = messageOf(error) } = error as { reason?: string };
  return new Error(
    `${HANDSHAKE}the mesh's TLS succeeded, but the channel's own TLS inside it did not (${reason}). ` +
      "Unless the server expects both, wrap the channel's credentials in XdsChannelCredentials",
  );
}

/** An XdsError if the fault is one of identity, and otherwise `reason` as it is. */
export function explainFailure(reason: string, wanted: Attempted): XdsError | string {
  if (reason.startsWith(UNAVAILABLE)) return new XdsError('CERTIFICATE_UNAVAILABLE', reason);
  if (reason.startsWith(HANDSHAKE) || reason.startsWith(INCOMPATIBLE))
    return new XdsError('HANDSHAKE_FAILED', reason);
  // In TLS 1.3 our side of the handshake is over before the server has judged our certificate.
  const late =
    describeAlert(reason, wanted) ??
    (CUT_SHORT.test(reason) && `the server hung up right after it; ${suspect(wanted)}`);
  return late ? new XdsError('HANDSHAKE_FAILED', HANDSHAKE + late) : reason;
}
