// The one way to secure a socket that we dial, for requests, health checks and our own calls alike.
import type { Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import { type EndpointTls, forRequests, requestName } from '../resources/cluster/socket-match';
import type { AlpnOverrides, MeshedPeer } from '../resources/model/tls';
import { XdsError } from '../util/errors';
import type { Certificates, TlsHandle, TlsMaterial } from './certificates';
import { alpnForGrpc, handshake, handshakeError } from './handshake';
import { type Principals, principalsOf } from './peer-certificate';

/** What a new connection is for. */
export interface ConnectionUse {
  /** The ALPN names of the HTTP versions that may be spoken, most preferred first, if any. */
  readonly versions: readonly string[];
  /** What to offer, whatever the versions and the cluster's own list. */
  readonly alpn?: readonly string[] | undefined;
  /** What the Listener would have offered in place of the cluster's own list. */
  readonly overrides?: AlpnOverrides | undefined;
  /** What `Dialer.requestName` gave for the requests that it is to carry. */
  readonly requestName?: string | undefined;
  readonly isGrpc?: boolean;
  /** Whether a gRPC channel's own TLS follows the handshake, in place of HTTP/2. */
  readonly carriesTls?: boolean;
  /** Whether it carries an application's own bytes, so that either half may end before the other. */
  readonly isOpaque?: boolean;
}

/** If it rejects, the caller ends the socket. */
export type Handshake = (socket: Socket, use: ConnectionUse) => Promise<Socket>;

/** How the connections to one server are secured. */
export interface ClientTls {
  /** The scheme of its requests, which is `http` if a sidecar hands them on in plaintext. */
  readonly scheme: 'http' | 'https';
  /** Whether we present a certificate, which helps to explain a refusal. */
  readonly hasCertificate: boolean;
  /** Those of its latest connection. */
  readonly principals?: Principals | undefined;
  /** Resolves once the certificates have arrived, or are known to be missing. */
  settled?(): Promise<void> | undefined;
  /**
   * Reads the certificates for one connection, which is how rotation takes effect. It throws if
   * there are none, so that the server is not even dialled.
   */
  prepare(): Handshake;
  /** The certificates are kept until its maker, and each caller of this, has called `release`. */
  retain?(): void;
  release?(): void;
}

/** The first words of the message when there is nothing to shake hands with. */
export const CERTIFICATES_UNAVAILABLE = 'TLS certificates are unavailable: ';

const HTTP_VERSIONS = ['h2', 'http/1.1'];

/** The TLS that a cluster asks for at one endpoint. */
export class ClusterTls implements ClientTls {
  readonly scheme = 'https';
  /** It is false until the certificates have first arrived, or are known to be missing. */
  isSettled = false;
  private holders = 1;
  readonly #handle: TlsHandle;
  #used: TlsMaterial | undefined;
  #generation = {};
  /** Certificates are slow to read, so that is left until somebody asks. */
  #unread: WeakRef<TLSSocket> | undefined;
  #principals: Principals | undefined;

  constructor(
    certificates: Certificates,
    private readonly wanted: EndpointTls,
    /** They are for the connections whose `ConnectionUse` has none. */
    private readonly overrides?: AlpnOverrides,
  ) {
    this.#handle = certificates.open(wanted.tls, 'client');
    void this.settled();
  }

  get hasCertificate(): boolean {
    return Boolean(this.wanted.tls.identity);
  }

  /** It is replaced whenever `prepare` or `checkRotation` finds that the certificates have been. */
  get generation(): object {
    return this.#generation;
  }

  get principals(): Principals | undefined {
    const socket = this.#unread?.deref();
    this.#unread = undefined;
    if (socket && !socket.destroyed) this.#principals = principalsOf(socket);
    return this.#principals;
  }

  async settled(): Promise<void> {
    await this.#handle.ready();
    this.isSettled = true;
  }

  prepare(): Handshake {
    const material = this.isSettled ? this.read() : new Error('they have not arrived yet');
    if (material instanceof Error) {
      throw new XdsError('CERTIFICATE_UNAVAILABLE', CERTIFICATES_UNAVAILABLE + material.message);
    }
    return (socket, use) => {
      const { requestName: name, alpn = this.alpnFor(use) } = use;
      const expected = name === undefined ? this.wanted : forRequests(this.wanted, name);
      return handshake(socket, material, expected, alpn).then(
        secured => {
          this.#unread = new WeakRef(secured);
          return secured;
        },
        (cause: unknown) => {
          throw handshakeError(cause, this.hasCertificate);
        },
      );
    };
  }

  /** While certificates are missing, the connections that were made with the last ones stay. */
  checkRotation(): void {
    if (this.#used) this.read();
  }

  retain(): void {
    this.holders++;
  }

  release(): void {
    if (--this.holders === 0) this.#handle.close();
  }

  private read(): TlsMaterial | XdsError {
    const material = this.#handle.current();
    if (material instanceof XdsError) return material;
    if (this.#used && this.#used !== material) this.#generation = {};
    return (this.#used = material);
  }

  /** The Listener's list or else the cluster's, without a version of HTTP that we would not speak. */
  private alpnFor({
    versions,
    isGrpc,
    overrides = this.overrides,
  }: ConnectionUse): readonly string[] {
    const { tls } = this.wanted;
    if (versions.length === 0) return tls.alpn;
    const override = versions.includes('h2') ? overrides?.http2 : overrides?.http1;
    const alpn = override && !tls.keepsAlpn ? override : tls.alpn;
    if (isGrpc) return alpnForGrpc({ alpn });
    const listed = alpn.filter(id => versions.includes(id) || !HTTP_VERSIONS.includes(id));
    return listed.length > 0 ? listed : versions;
  }
}

/** The TLS of a filter's service. We obey that service, so its name is always checked. */
export function serviceTls(
  certificates: Certificates,
  wanted: EndpointTls,
  authority: string,
): ClientTls {
  const named = forRequests(wanted, requestName(authority));
  const { verifiesHost = 'unlessMatched' } = named;
  return new ClusterTls(certificates, { ...named, verifiesHost, isAnyone: false });
}

/** Mutual TLS to an endpoint for which discovery gave an identity. */
export class PeerTls implements ClientTls {
  readonly scheme = 'http';
  readonly hasCertificate = true;

  constructor(private readonly peer: MeshedPeer) {}

  settled(): Promise<void> {
    return this.peer.certificate.settled();
  }

  prepare(): Handshake {
    const { peer } = this;
    const current = peer.certificate.current();
    if (current instanceof XdsError) throw current;
    return (socket, { versions, carriesTls, isOpaque }) => {
      // No version is negotiated, so HTTP/2 is spoken only where nothing else may be.
      const protocol = versions.includes('http/1.1') ? 'http1' : 'http2';
      return peer.secure(socket, carriesTls || isOpaque ? undefined : protocol);
    };
  }
}
