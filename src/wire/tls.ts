// Short names for the TLS messages, which the main path does not load.
import { envoy } from './generated/tls';

export const {
  CommonTlsContext,
  UpstreamTlsContext,
  DownstreamTlsContext,
  Secret,
  SPIFFECertValidatorConfig,
} = envoy.extensions.transport_sockets.tls.v3;

export type CommonTlsContext = envoy.extensions.transport_sockets.tls.v3.CommonTlsContext;
export type DataSource = envoy.config.core.v3.DataSource;
export type SanMatcher = envoy.extensions.transport_sockets.tls.v3.SubjectAltNameMatcher;
export type SdsSecretConfig = envoy.extensions.transport_sockets.tls.v3.SdsSecretConfig;
export type Secret = envoy.extensions.transport_sockets.tls.v3.Secret;
export type TlsCertificate = envoy.extensions.transport_sockets.tls.v3.TlsCertificate;
export type ValidationContext =
  envoy.extensions.transport_sockets.tls.v3.CertificateValidationContext;
