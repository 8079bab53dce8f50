// The half of a DownstreamTlsContext that judges callers, for a gateway.
import * as wire from '../../wire/tls';
import type { CallerTls } from '../model/http-settings';
import { validateVersions } from '../tls/tls';
import { validateTrust } from '../tls/tls-trust';
import type { Validation } from '../validation';

/** The certificate that callers are shown, and their sessions, are the user's own server's. */
const SERVERS_OWN =
  /^(session_|disable_state|prefer_client_ciphers|common_tls_context\.(tls_certificate|key_log|custom_tls_certificate_selector))/;

export function validateCallerTls(bytes: Uint8Array, check: Validation): CallerTls {
  const message = check.decode(wire.DownstreamTlsContext, bytes, { unused: SERVERS_OWN });
  const common = message.commonTlsContext ?? wire.CommonTlsContext.decode(new Uint8Array());
  return check.within('common_tls_context', () => ({
    trust: validateTrust(common, check.context.tls, check),
    ...check.within('tls_params', () => validateVersions(common, check)),
    requiresClientCertificate: message.requireClientCertificate?.value ?? false,
    requiresSni: message.requireSni?.value ?? false,
  }));
}
