import type { Secret } from '../../util/secret';
import type { StringMatcher } from './matchers';

/** Certificates or a key, in PEM. */
export type Pem =
  | { readonly kind: 'file'; readonly path: string }
  | { readonly kind: 'inline'; readonly text: Secret };

/** An entry of the bootstrap's `certificate_providers` (gRFC A29). */
export interface ProviderRef {
  readonly kind: 'provider';
  readonly instance: string;
  readonly certificate: string;
}

export type Identity =
  { readonly kind: 'pem'; readonly chain: Pem; readonly key: Pem } | ProviderRef;

export type Roots = Pem | ProviderRef | { readonly kind: 'system' };

export type SanType = 'EMAIL' | 'DNS' | 'URI' | 'IP_ADDRESS' | 'OTHER_NAME';

/** A condition on a certificate's subject alternative names. */
export interface SanMatcher {
  /** Unset for any type but `OTHER_NAME`. */
  readonly type?: SanType;
  /** Which `OTHER_NAME`, in dotted form. */
  readonly oid?: string;
  readonly matcher: StringMatcher;
}

/** Which peers are believed. */
export interface Trust {
  readonly roots: Roots;
  /** One must match. If there are none, any certificate from the roots will do. */
  readonly names: readonly SanMatcher[];
}

export type TlsVersion = 'TLSv1.2' | 'TLSv1.3';

export interface CommonTls {
  readonly identity: Identity | undefined;
  readonly trust: Trust | undefined;
  readonly minVersion: TlsVersion;
  readonly maxVersion: TlsVersion;
  readonly alpn: readonly string[];
}

export interface UpstreamTls extends CommonTls {
  readonly trust: Trust;
  /** Empty if none is sent. */
  readonly sni: string;
  /** An endpoint's host name replaces `sni`. */
  readonly sniFromHost: boolean;
  /** The name sent must be among the peer's DNS names, which replaces `trust.names`. */
  readonly verifiesSni: boolean;
}

export interface DownstreamTls extends CommonTls {
  readonly identity: Identity;
  readonly requiresClientCertificate: boolean;
}
