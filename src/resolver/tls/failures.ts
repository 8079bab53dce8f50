// Why a TLS connection failed. grpc-js passes on only the text of an error, so its first words say
// what kind it is.
import type { EndpointTls } from '../../resources/socket-match';
import { messageOf, XdsError } from '../../util/errors';

const HANDSHAKE = 'TLS handshake failed: ';
const UNAVAILABLE = 'TLS certificates are unavailable: ';
const UNTRUSTED = /^(UNABLE_TO_(GET|VERIFY)|SELF_SIGNED|DEPTH_ZERO|CERT_SIGNATURE|CERT_UNTRUSTED)/;
const NOT_TLS = /WRONG_VERSION_NUMBER|PACKET_LENGTH_TOO_LONG|UNKNOWN_PROTOCOL/;
/** What grpc-js says of a connection that ends after the handshake, and before HTTP/2 begins. */
const CUT_SHORT = /^(Failed to connect|Connection closed before|(read|write) E[A-Z]+)/;

export function unavailable(error: XdsError): Error {
  return new Error(UNAVAILABLE + error.message);
}

export function handshakeFailed(error: unknown, wanted: EndpointTls): Error {
  return new Error(HANDSHAKE + describe(error, wanted));
}

/** An XdsError if the fault is one of identity, and otherwise `reason` as it is. */
export function explainFailure(reason: string, wanted: EndpointTls): XdsError | string {
  if (reason.startsWith(UNAVAILABLE)) return new XdsError('CERTIFICATE_UNAVAILABLE', reason);
  if (reason.startsWith(HANDSHAKE)) return new XdsError('HANDSHAKE_FAILED', reason);
  // In TLS 1.3 our side of the handshake is over before the server has judged our certificate.
  const late =
    describeAlert(reason, wanted) ??
    (CUT_SHORT.test(reason) && `the server hung up right after it; ${suspect(wanted)}`);
  return late ? new XdsError('HANDSHAKE_FAILED', HANDSHAKE + late) : reason;
}

function describe(error: unknown, wanted: EndpointTls): string {
  const { code = '', reason } = error as { code?: string; reason?: string };
  const text = messageOf(error);
  if (UNTRUSTED.test(code)) return `the server's certificate is not from a trusted CA (${text})`;
  if (code === 'CERT_HAS_EXPIRED') return "the server's certificate, or its CA's, has expired";
  if (code === 'CERT_NOT_YET_VALID')
    return "the server's certificate, or its CA's, is not valid yet";
  if (NOT_TLS.test(code)) return 'the server did not answer in TLS; it may be serving plaintext';
  if (code === 'ECONNRESET' || code === 'EPIPE') {
    return `the server hung up; it may be serving plaintext, or ${suspect(wanted)}`;
  }
  return describeAlert(text, wanted) ?? reason ?? text;
}

function describeAlert(text: string, wanted: EndpointTls): string | undefined {
  const alert = /(?:tlsv1\d?|sslv3|ssl\/tls) alert ([a-z ]+)/.exec(text)?.[1];
  if (!alert) return undefined;
  const said = `TLS alert "${alert}"`;
  if (alert === 'handshake failure') return `the server sent the ${said}; ${suspect(wanted)}`;
  if (!/certificate|unknown ca|access denied|decrypt error/.test(alert)) {
    return `the server sent the ${said}`;
  }
  return wanted.tls.identity
    ? `the server refused our client certificate (${said})`
    : `the server requires a client certificate, and the cluster configures none (${said})`;
}

function suspect({ tls }: EndpointTls): string {
  return tls.identity
    ? 'it may have refused our client certificate'
    : 'it may require a client certificate, and the cluster configures none';
}
