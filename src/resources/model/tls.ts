import type { Socket } from 'node:net';
import type { XdsError } from '../../util/errors';
import type { Secret as SecretText } from '../../util/secret';
import type { ConfigSource } from './config-source';
import type { StringMatcher } from './matchers';

/** Certificates or a key, in PEM. */
export type Pem =
  | { readonly kind: 'file'; readonly path: string }
  | { readonly kind: 'inline'; readonly text: SecretText };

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
  /** Only the plugin `file_watcher` has files. */
  readonly files: WatchedFiles | undefined;
}

/** A secret that comes by SDS. */
export interface SecretRef {
  readonly kind: 'sds';
  readonly name: string;
  /** This is unset for the client's ADS server. */
  readonly source: ConfigSource | undefined;
}

export interface KeyPair {
  readonly kind: 'pem';
  readonly chain: Pem;
  readonly key: Pem;
}

export type Identity = KeyPair | ProviderRef | SecretRef;

/** Envoy's SPIFFE validator, under which only the roots of a peer's own trust domain vouch for it. */
export type SpiffeRoots =
  | { readonly kind: 'spiffe'; readonly domains: readonly { name: string; roots: Pem }[] }
  /** This is a SPIFFE trust bundle map, which is JSON and not PEM. */
  | { readonly kind: 'spiffe'; readonly bundleMap: Pem };

/** With a `crl`, every certificate of a peer's chain must be covered by a list, and not be on it. */
export type PemRoots = Pem & { readonly crl?: Pem };

export type FixedRoots = PemRoots | ProviderRef | SpiffeRoots | { readonly kind: 'system' };

/** One validation context. A combined context has several. */
export interface TrustPart {
  readonly roots: FixedRoots | undefined;
  readonly crl?: Pem;
  readonly typed?: readonly SanMatcher[];
  readonly plain?: readonly SanMatcher[];
  /** A setting of an SDS secret that we lack, with its path. No peer is then believed. */
  readonly unsupported?: string;
}

/** A validation context that comes by SDS is merged over `defaults`. */
export type Roots = FixedRoots | (SecretRef & { readonly defaults: readonly TrustPart[] });

export type SanType = 'EMAIL' | 'DNS' | 'URI' | 'IP_ADDRESS' | 'OTHER_NAME';

/** A condition on a certificate's subject alternative names. */
export interface SanMatcher {
  /** A matcher with no type accepts any but `OTHER_NAME`. */
  readonly type?: SanType;
  /** The kind of `OTHER_NAME`, as a dotted object identifier. */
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
  /** It is unset if all are Node's defaults. */
  readonly algorithms?: TlsAlgorithms | undefined;
  readonly minVersion: TlsVersion;
  readonly maxVersion: TlsVersion;
  readonly alpn: readonly string[];
}

/** What a Listener's requests offer by ALPN in place of their cluster's list, by version of HTTP. */
export interface AlpnOverrides {
  readonly http1: readonly string[] | undefined;
  readonly http2: readonly string[] | undefined;
  /** It is equal for equal lists. */
  readonly key: string;
}

export interface UpstreamTls extends CommonTls {
  /** It is set if `AlpnOverrides` do not apply. */
  readonly keepsAlpn?: true;
  /** It is set if any server will do. Filters' services are still held to `trust`, since we obey them. */
  readonly skipsVerification?: true;
  readonly trust: Trust;
  /** No SNI is sent if this is empty. */
  readonly sni: string;
  /** An endpoint's host name replaces `sni`. */
  readonly sniFromHost: boolean;
  /** The name sent must be among the peer's DNS names, which replaces `trust.names`. */
  readonly verifiesSni: boolean;
  /** This is set if the cluster takes a name from each request. */
  readonly autoName?: AutoName | undefined;
}

/** What a cluster's `upstream_http_protocol_options` do with the host that a request names. */
export interface AutoName {
  /** A request that has this header, which is in lower case, is named by it instead. */
  readonly header: string | undefined;
  /** Whether it is sent as SNI (`auto_sni`). */
  readonly isSent: boolean;
  /** Whether the certificate must be for it (`auto_san_validation`). */
  readonly isVerified: boolean;
}

/** What one connection sends, and whom it accepts. */
export interface ExpectedServer {
  readonly isAnyone?: boolean | undefined;
  /** No SNI is sent if this is empty. */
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

/** Our own certificate, where it is issued to us while we run. */
export interface IssuedCertificate {
  /** Whether the first attempt to get one is over, or has been waited for long enough. */
  readonly isSettled: boolean;
  /** Resolves once `isSettled`. */
  settled(): Promise<void>;
  /** The same object until it is renewed, or why there is none. */
  current(): object | XdsError;
  /** Calls `listener` on any change of the above, until the returned function is called. */
  onChange(listener: () => void): () => void;
}

/** An endpoint for which discovery gave an identity. There is no way to it but mutual TLS. */
export interface MeshedPeer {
  /** Two keys are equal exactly when a connection made to one will do for the other. */
  readonly key: string;
  /** The name that its certificate must have. */
  readonly identity: string;
  /** What to dial, which may be another port than the endpoint's. */
  readonly address: string;
  readonly certificate: IssuedCertificate;
  /**
   * Makes a new socket ready for `protocol`, or with none for opaque bytes. If it rejects with an
   * XdsError, the caller ends the socket.
   */
  secure(socket: Socket, protocol: 'http1' | 'http2' | undefined): Promise<Socket>;
}

/** A token or a key. Printing or serializing it shows nothing. */
export interface SecretData {
  /** As UTF-8. If the secret names a file, this reads it, and throws an `XdsError` if it can't. */
  text(): string;
  bytes(): Buffer;
}

/** An SDS secret. Only a generic one offers its content. */
export type Secret =
  | {
      readonly kind: 'generic';
      readonly name: string;
      /** Unset if it has `secrets` instead. */
      readonly secret: SecretData | undefined;
      readonly secrets: ReadonlyMap<string, SecretData>;
    }
  | {
      readonly kind: 'certificate';
      readonly name: string;
      /** @internal */
      readonly pair: KeyPair;
    }
  | {
      readonly kind: 'validationContext';
      readonly name: string;
      /** @internal */
      readonly trust: TrustPart;
    };

/** Each is a list in OpenSSL's form, under the name of Node's option for it. */
export type TlsAlgorithms = Readonly<Partial<Record<'ciphers' | 'ecdhCurve' | 'sigalgs', string>>>;
