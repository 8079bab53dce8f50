// Why a client's handshake failed, in words that say what to check.
import { messageOf, XdsError } from '../util/errors';

/** `identity` is set if we had a certificate to present. */
export interface Attempted {
  readonly tls: { readonly identity: unknown };
}

const UNTRUSTED = /^(UNABLE_TO_(GET|VERIFY)|SELF_SIGNED|DEPTH_ZERO|CERT_SIGNATURE|CERT_UNTRUSTED)/;
const NOT_TLS = /WRONG_VERSION_NUMBER|PACKET_LENGTH_TOO_LONG|UNKNOWN_PROTOCOL/;

export function describeHandshake(error: unknown, wanted: Attempted): string {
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

/** Unset unless `text` tells of an alert from the server. */
export function describeAlert(text: string, wanted: Attempted): string | undefined {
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

/** Why a server may have hung up without saying. */
export function suspect({ tls }: Attempted): string {
  return tls.identity
    ? 'it may have refused our client certificate'
    : 'it may require a client certificate, and the cluster configures none';
}

export function handshakeError(cause: unknown, wanted: Attempted): XdsError {
  const problem = `TLS handshake failed: ${describeHandshake(cause, wanted)}`;
  return new XdsError('HANDSHAKE_FAILED', problem, { cause });
}

/** In TLS 1.3 our side of the handshake is over before the server has judged our certificate. */
export function lateRefusal(cause: Error, wanted: Attempted): XdsError | undefined {
  return describeAlert(cause.message, wanted) ? handshakeError(cause, wanted) : undefined;
}
