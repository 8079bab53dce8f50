import type { Secret } from '../../util/secret';
import type { ConfigSource } from './config-source';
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

/** The settings of a `file_watcher` provider, and of `tls` channel credentials (gRFC A65). */
export interface WatchedFiles {
  readonly caFile?: string;
  /** Replaces `caFile` (gRFC A87). */
  readonly bundleMapFile?: string;
  readonly identity?: { readonly certificateFile: string; readonly keyFile: string };
  readonly refreshIntervalMs: number;
}

export interface ProviderConfig {
  readonly plugin: string;
  /** Unset for any plugin but `file_watcher`. */
  readonly files: WatchedFiles | undefined;
}

/** A secret that comes by SDS. */
export interface SecretRef {
  readonly kind: 'sds';
  readonly name: string;
  /** Unset for the client's ADS server. */
  readonly source: ConfigSource | undefined;
}

export interface KeyPair {
  readonly kind: 'pem';
  readonly chain: Pem;
  readonly key: Pem;
}

export type Identity = KeyPair | ProviderRef | SecretRef;

export type FixedRoots = Pem | ProviderRef | { readonly kind: 'system' };

/** One validation context. A combined context has several. */
export interface TrustPart {
  readonly roots: FixedRoots | undefined;
  readonly typed?: readonly SanMatcher[];
  readonly plain?: readonly SanMatcher[];
}

/** A validation context that comes by SDS is merged over `defaults`. */
export type Roots = FixedRoots | (SecretRef & { readonly defaults: readonly TrustPart[] });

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
  /**
   * One must match, if there are any. Empty where `roots` come by SDS, since the list is then
   * known only with the secret, and `TlsMaterial.checkPeer` applies it.
   */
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
  /** Unset unless the cluster takes a name from each request. */
  readonly autoName?: AutoName | undefined;
}

/** What a cluster's `upstream_http_protocol_options` do with the host that a request names. */
export interface AutoName {
  /** In lower case. A request that has this header is named by it instead. */
  readonly header: string | undefined;
  /** `auto_sni` */
  readonly isSent: boolean;
  /** `auto_san_validation` */
  readonly isVerified: boolean;
}

/** What one connection sends, and whom it accepts. */
export interface ExpectedServer {
  /** Empty if no SNI is sent. */
  readonly serverName: string;
  /** One must match, if there are any. They replace the usual check of the host name (gRFC A29). */
  readonly names: readonly SanMatcher[];
  /** The names or addresses that the server goes by. Unset, it is the address that was dialled. */
  readonly hosts?: readonly string[] | undefined;
  /**
   * When the certificate must be for one of `hosts`. Unset, it must where the roots are public and
   * nothing else names the server.
   */
  readonly verifiesHost?: 'always' | 'unlessMatched' | undefined;
}

export interface DownstreamTls extends CommonTls {
  readonly identity: Identity;
  readonly requiresClientCertificate: boolean;
}
