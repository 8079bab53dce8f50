// TLS contexts. A setting that can't be honoured is rejected, never skipped.
import { quote } from '../../util/text';
import * as wire from '../../wire/tls';
import type { CommonTls, DownstreamTls, Identity, TlsVersion, UpstreamTls } from '../model/tls';
import type { Validation } from '../validation';
import { type TlsScope, validateCertificate, validateProvider, withSecret } from './tls-secrets';
import { validateTrust } from './tls-trust';

export const UPSTREAM_TLS = 'envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext';

/** By the number of `TlsProtocol`. Node's OpenSSL negotiates nothing below 1.2. */
const MINIMUMS: readonly TlsVersion[] = ['TLSv1.2', 'TLSv1.2', 'TLSv1.2', 'TLSv1.2', 'TLSv1.3'];
const MAXIMUMS = ['TLSv1.3', undefined, undefined, 'TLSv1.2', 'TLSv1.3'] as const;
const MAX_ALPN_PROTOCOLS = 100;

export function validateUpstreamTls(
  bytes: Uint8Array,
  scope: TlsScope,
  check: Validation,
): UpstreamTls {
  const message = check.decode(wire.UpstreamTlsContext, bytes);
  const { sni } = message;
  if (message.allowRenegotiation) check.reject('allow_renegotiation', 'is not supported');
  if (message.enforceRsaKeyUsage?.value) check.reject('enforce_rsa_key_usage', 'is not supported');
  if (!/^[!-~]{0,255}$/.test(sni)) check.reject('sni', `is ${quote(sni)}, not a host name`);
  const { trust, ...common } = validateCommon(message.commonTlsContext, scope, check);
  // Envoy would connect to anyone at all; gRPC refuses (gRFC A29).
  if (!trust) {
    const field = 'common_tls_context.validation_context.trusted_ca';
    check.reject(field, 'is required, or the server could not be verified');
  }
  return {
    ...common,
    trust,
    sni,
    sniFromHost: message.autoHostSni,
    verifiesSni: message.autoSniSanValidation,
  };
}

export function validateDownstreamTls(
  bytes: Uint8Array,
  scope: TlsScope,
  check: Validation,
): DownstreamTls {
  const message = check.decode(wire.DownstreamTlsContext, bytes);
  if (message.requireSni?.value) check.reject('require_sni', 'is not supported');
  if (Number(message.ocspStaplePolicy) !== 0) {
    check.reject('ocsp_staple_policy', 'must be LENIENT_STAPLING');
  }
  const { identity, ...common } = validateCommon(message.commonTlsContext, scope, check);
  if (!identity) check.reject('common_tls_context', 'has no certificate to serve');
  // Anyone can get a certificate from the system's roots (gRFC A82).
  if (common.trust?.roots.kind === 'system') {
    check.reject('common_tls_context', 'has system_root_certs, which a server cannot trust');
  }
  const requiresClientCertificate = message.requireClientCertificate?.value ?? false;
  if (requiresClientCertificate && !common.trust) {
    check.reject('require_client_certificate', 'needs a validation context');
  }
  return { ...common, identity, requiresClientCertificate };
}

function validateCommon(
  message: wire.CommonTlsContext | null | undefined,
  scope: TlsScope,
  check: Validation,
): CommonTls {
  const common = message ?? wire.CommonTlsContext.decode(new Uint8Array());
  return check.within('common_tls_context', () => ({
    identity: validateIdentity(common, scope, check),
    trust: validateTrust(common, scope, check),
    ...check.within('tls_params', () => validateVersions(common, check)),
    alpn: validateAlpn(common.alpnProtocols, check),
  }));
}

function validateIdentity(
  message: wire.CommonTlsContext,
  scope: TlsScope,
  check: Validation,
): Identity | undefined {
  const { tlsCertificates: inline, tlsCertificateSdsSecretConfigs: secrets } = message;
  const { tlsCertificateProviderInstance: provider } = message;
  const { tlsCertificateCertificateProviderInstance: older } = message;
  if (inline.length + secrets.length + (provider || older ? 1 : 0) > 1) {
    check.reject('', 'has more than one certificate');
  }
  if (provider)
    return validateProvider('tls_certificate_provider_instance', provider, scope, check);
  if (older) {
    return validateProvider('tls_certificate_certificate_provider_instance', older, scope, check);
  }
  return [
    ...check.each('tls_certificates', inline, item => validateCertificate(item, check)),
    ...check.each('tls_certificate_sds_secret_configs', secrets, reference =>
      withSecret(reference, scope, check, ({ tlsCertificate }) =>
        check.within('tls_certificate', () =>
          validateCertificate(tlsCertificate ?? check.reject('', 'is required'), check),
        ),
      ),
    ),
  ][0];
}

export function validateVersions(
  { tlsParams }: wire.CommonTlsContext,
  check: Validation,
): Pick<CommonTls, 'minVersion' | 'maxVersion'> {
  const minVersion = MINIMUMS[tlsParams?.tlsMinimumProtocolVersion ?? 0];
  const maxVersion = MAXIMUMS[tlsParams?.tlsMaximumProtocolVersion ?? 0];
  if (!minVersion) check.reject('tls_minimum_protocol_version', 'is unknown');
  if (!maxVersion) check.reject('tls_maximum_protocol_version', 'must be TLSv1_2 or TLSv1_3');
  if (minVersion > maxVersion) check.reject('tls_minimum_protocol_version', 'is above the maximum');
  return { minVersion, maxVersion };
}

/** Envoy lets one entry list several, as in "h2,http/1.1". */
function validateAlpn(entries: readonly string[], check: Validation): string[] {
  const protocols = entries.join().split(',', MAX_ALPN_PROTOCOLS + 1);
  if (protocols.length > MAX_ALPN_PROTOCOLS) {
    check.reject('alpn_protocols', `is over the limit of ${MAX_ALPN_PROTOCOLS} protocols`);
  }
  const bad = protocols.find(name => !/^[ -~]{0,255}$/.test(name));
  if (bad) check.reject('alpn_protocols', `has ${quote(bad)}, which is not a protocol's name`);
  return protocols.map(name => name.trim()).filter(Boolean);
}
