// A filter chain's DownstreamTlsContext, for a server and for a gateway.
import * as wire from '../../wire/tls';
import type { CallerTls } from '../model/http-settings';
import type { DownstreamTls } from '../model/tls';
import { validateAlgorithms } from '../tls/algorithms';
import { validateTrust } from '../tls/secrets';
import { validateDownstreamTls, validateVersions } from '../tls/tls';
import { DOWNSTREAM_TLS } from '../type-url';
import type { Validation } from '../validation';

/** The certificate that callers are shown, and their sessions, are the user's own server's. */
const SERVERS_OWN =
  /^(session_|disable_state|prefer_client_ciphers|common_tls_context\.(tls_certificate|key_log|custom_tls_certificate_selector))/;

/** Reads it for a gateway, which judges callers once the user's own server has shaken hands. */
export function validateCallerTls(bytes: Uint8Array, check: Validation): CallerTls {
  const message = check.decode(wire.DownstreamTlsContext, bytes, { unused: SERVERS_OWN });
  const common = message.commonTlsContext ?? wire.CommonTlsContext.decode(new Uint8Array());
  if (check.within('common_tls_context.tls_params', () => validateAlgorithms(common, check))) {
    const fields = 'cipher_suites, ecdh_curves or signature_algorithms';
    check.refuse('common_tls_context.tls_params', `has ${fields}, which your own server decides`);
  }
  const isWaived = check.context.filters.get(DOWNSTREAM_TLS)?.waived === true;
  const own = isWaived ? undefined : check.containAll(() => validateServerTls(bytes, check)).value;
  return check.within('common_tls_context', () => ({
    isWaived,
    own,
    trust: validateTrust(common, check.context.tls, check),
    ...check.within('tls_params', () => validateVersions(common, check)),
    requiresClientCertificate: message.requireClientCertificate?.value ?? false,
    requiresSni: message.requireSni?.value ?? false,
  }));
}

export function validateServerTls(bytes: Uint8Array, check: Validation): DownstreamTls {
  return validateDownstreamTls(bytes, check.context.tls, check);
}
