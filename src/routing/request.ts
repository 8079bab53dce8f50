/** What routing needs to know of a request, whatever its transport. */
export interface RouteRequest {
  /** Without the query. */
  readonly path: string;
  readonly isGrpc: boolean;
  /** It is true for a call of a gRPC channel or server, which has gRPC's own rules (gRFC A28). */
  readonly isCall?: boolean;
  /** It is true if an HTTP application's own router will read the path, as ./loose-path.ts says. */
  readonly isRoutedLoosely?: boolean;
  /** It is set for an HTTP request. */
  readonly scheme?: string;
  /** Whether an HTTP request comes from inside the mesh. */
  readonly internal?: boolean;
  /** Set on a server and on a gateway. */
  readonly peer?: Peer | undefined;
  /** On a gateway, the caller's address after `x-forwarded-for` and the trusted hops. */
  readonly clientAddress?: string | undefined;
  /** The address that Envoy would take from `x-forwarded-for`, where nothing shows it to be true. */
  readonly doubtedAddress?: string | undefined;
  /** What its filters have left, once one of them has had it routed again. */
  dynamicMetadata?: ReadonlyMap<string, unknown> | undefined;
  /** `name` is in lower case. Repeated headers are joined with commas. */
  header(name: string): string | undefined;
  /** The matchers of an HTTP request take each line of a repeated header by itself. */
  readonly headers?: { all(name: string): readonly string[] };
  queryParameter(name: string): string | undefined;
}

/**
 * The other end of a connection to a server. One object serves all of the connection's requests.
 */
export interface Peer {
  readonly remoteAddress: string;
  readonly remotePort: number;
  readonly localAddress: string;
  readonly localPort: number;
  /** The socket's own far address, if a PROXY header has given the four values above. */
  readonly directAddress?: string | undefined;
  /** Whether the connection uses TLS. */
  readonly secure: boolean;
  /** From SNI, or empty. */
  readonly serverName: string;
  /**
   * The verified certificate's URI SANs, or else its DNS SANs, or else its subject in RFC 2253
   * form. Empty with no client certificate.
   */
  readonly principals: readonly string[];
  /** Every URI and DNS SAN of the verified certificate, and its subject. */
  readonly names?: readonly string[];
  /** The caller's verified certificate and the one that it was shown, in DER. */
  readonly certificate?: Buffer | undefined;
  readonly localCertificate?: Buffer | undefined;
  /** What listener filters have found, by namespace. A network filter's `Stream` begins with it. */
  readonly metadata?: ReadonlyMap<string, unknown> | undefined;
}

/** A gateway knows whom it trusts, a process trusts itself, and a server trusts no caller. */
export function isInternal({ internal, peer }: RouteRequest): boolean {
  return internal ?? !peer;
}

/** What a pseudo-header of a gRPC call on a channel reads as. */
export function pseudoHeader(
  name: string,
  call: { readonly authority: string; readonly path: string },
): string | undefined {
  if (name === ':authority' || name === 'host') return call.authority;
  if (name === ':path') return call.path;
  if (name === ':method') return 'POST';
  // As in the call that an application would send to its sidecar.
  return name === ':scheme' ? 'http' : undefined;
}
