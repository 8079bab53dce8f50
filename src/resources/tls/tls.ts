// Transport sockets and their TLS contexts. A setting that we lack is refused, never skipped, and
// what asks for anything but plaintext never gets plaintext.
import { PEER_EXCHANGE } from '../../util/protocol';
import { quote } from '../../util/text';
import type * as config from '../../wire/config';
import { typeNameOf } from '../../wire/scalars';
import * as wire from '../../wire/tls';
import { autoNameOf, type HttpOptions } from '../cluster/cluster-http';
import { validateLabels } from '../cluster/socket-match';
import type { ClusterSecurity } from '../model/clusters';
import type { CommonTls, DownstreamTls, Identity, TlsVersion, UpstreamTls } from '../model/tls';
import { RAW_BUFFER, wrongType } from '../type-url';
import type { Validation } from '../validation';
import { validateAlgorithms } from './algorithms';
import {
  type TlsScope,
  validateCertificate,
  validateProvider,
  validateTrust,
  withSecret,
} from './secrets';

export const UPSTREAM_TLS = 'envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext';

/** The index is the number of `TlsProtocol`. Node's OpenSSL negotiates nothing below 1.2. */
const MINIMUMS: readonly TlsVersion[] = ['TLSv1.2', 'TLSv1.2', 'TLSv1.2', 'TLSv1.2', 'TLSv1.3'];
const MAXIMUMS = ['TLSv1.3', undefined, undefined, 'TLSv1.2', 'TLSv1.3'] as const;
const MAX_ALPN_PROTOCOLS = 100;
/** Every endpoint is compared with each of a cluster's `transport_socket_matches`. */
const MAX_MATCHES = 256;

export function validateUpstreamTls(
  bytes: Uint8Array,
  scope: TlsScope,
  check: Validation,
): UpstreamTls {
  const message = check.decode(wire.UpstreamTlsContext, bytes);
  const { sni } = message;
  if (message.allowRenegotiation) check.refuse('allow_renegotiation');
  if (message.enforceRsaKeyUsage?.value) check.refuse('enforce_rsa_key_usage');
  if (!/^[!-~]{0,255}$/.test(sni)) check.reject('sni', `is ${quote(sni)}, not a host name`);
  const { trust, ...common } = validateCommon(message.commonTlsContext, scope, check);
  // Envoy would connect to anyone at all; gRPC refuses (gRFC A29).
  // istiod leaves it out only for a DestinationRule that says `insecureSkipVerify`.
  if (!trust && !check.context.isIstioProxy) {
    const field = 'common_tls_context.validation_context.trusted_ca';
    check.refuse(field, 'is required, or the server could not be verified');
  }
  return {
    ...common,
    alpn: common.alpn.filter(isOffered),
    trust: trust ?? { roots: { kind: 'system' }, names: [] },
    ...(!trust && { skipsVerification: true }),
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
  if (message.requireSni?.value) check.refuse('require_sni');
  if (Number(message.ocspStaplePolicy) !== 0) {
    check.refuse('ocsp_staple_policy', 'must be LENIENT_STAPLING');
  }
  const { identity, ...common } = validateCommon(message.commonTlsContext, scope, check);
  if (!identity) check.reject('common_tls_context', 'has no certificate to serve');
  // Anyone can get a certificate from the system's roots (gRFC A82).
  if (common.trust?.roots.kind === 'system') {
    check.refuse('common_tls_context', 'has system_root_certs, which a server cannot trust');
  }
  const requiresClientCertificate = message.requireClientCertificate?.value ?? false;
  if (requiresClientCertificate && !common.trust) {
    check.refuse('require_client_certificate', 'needs a validation context');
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
    algorithms: check.within('tls_params', () => validateAlgorithms(common, check)),
    alpn: validateAlpn('alpn_protocols', common.alpnProtocols, check),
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
    check.refuse('', 'has more than one certificate');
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
  if (!maxVersion) check.refuse('tls_maximum_protocol_version', 'must be TLSv1_2 or TLSv1_3');
  if (minVersion > maxVersion) check.reject('tls_minimum_protocol_version', 'is above the maximum');
  return { minVersion, maxVersion };
}

/** Envoy lets one entry list several, as in "h2,http/1.1". */
function validateAlpn(field: string, entries: readonly string[], check: Validation): string[] {
  const protocols = entries.join().split(',', MAX_ALPN_PROTOCOLS + 1);
  if (protocols.length > MAX_ALPN_PROTOCOLS) {
    check.refuse(field, `is over the limit of ${MAX_ALPN_PROTOCOLS} protocols`);
  }
  const bad = protocols.find(name => !/^[ -~]{0,255}$/.test(name));
  if (bad) check.reject(field, `has ${quote(bad)}, which is not a protocol's name`);
  return protocols.map(name => name.trim()).filter(Boolean);
}

/** Reads a list that we are to offer to servers. */
export function validateUpstreamAlpn(
  field: string,
  entries: readonly string[],
  check: Validation,
): string[] {
  return validateAlpn(field, entries, check).filter(isOffered);
}

const isOffered = (protocol: string): boolean => protocol !== PEER_EXCHANGE;

/** Gives undefined if every connection of the cluster is in plaintext. */
export function validateSecurity(
  message: config.Cluster,
  check: Validation,
  options?: HttpOptions,
): ClusterSecurity | undefined {
  const { transportSocket, transportSocketMatches } = message;
  if (transportSocketMatches.length > MAX_MATCHES) {
    check.refuse('transport_socket_matches', `is over the limit of ${MAX_MATCHES} entries`);
  }
  const autoName = autoNameOf(message, options);
  // Istio says so of a cluster whose TLS is for a server outside the mesh.
  const keepsAlpn =
    message.metadata?.filterMetadata.istio?.fields.alpn_override?.stringValue === 'false';
  const read = (socket: config.Cluster['transportSocket']): UpstreamTls | undefined => {
    const tls = validateSocket(socket, check);
    if (!tls || (!autoName && !keepsAlpn)) return tls;
    return { ...tls, ...(autoName && { autoName }), ...(keepsAlpn && { keepsAlpn }) };
  };
  const tls = transportSocket ? read(transportSocket) : undefined;
  const matches = check.each('transport_socket_matches', transportSocketMatches, entry => ({
    name: entry.name,
    labels: entry.match ? validateLabels('match', entry.match, check) : {},
    tls: read(entry.transportSocket),
  }));
  if (!tls && !matches.some(match => match.tls)) return undefined;
  return { tls, matches };
}

function validateSocket(
  socket: config.Cluster['transportSocket'],
  check: Validation,
): UpstreamTls | undefined {
  if (!socket) check.reject('transport_socket', 'is required');
  return check.within('transport_socket.typed_config', () => {
    const any = socket.typedConfig ?? check.reject('', 'is required');
    const type = typeNameOf(any.type_url);
    if (type === RAW_BUFFER) return undefined;
    if (type !== UPSTREAM_TLS) {
      check.refuse('', wrongType(any.type_url, 'but must be an UpstreamTlsContext or a RawBuffer'));
    }
    return validateUpstreamTls(any.value, check.context.tls, check);
  });
}
