// Holds callers to a Listener's TLS settings, though the user's own server shook hands with them.
import { LRUCache } from 'lru-cache';
import { X509Certificate } from 'node:crypto';
import type { Socket } from 'node:net';
import { type DetailedPeerCertificate, type SecureContext, TLSSocket } from 'node:tls';
import type { CallerTls } from '../../resources/model/http-settings';
import type { DownstreamTls, Trust } from '../../resources/model/tls';
import type { Failure } from '../../routing/http-response';
import { needsCertificate } from '../../security/acceptor';
import type { Certificates, TlsHandle, TlsMaterial } from '../../security/certificates';
import type { Authorities } from '../../security/certificates/files';
import { whyRevoked } from '../../security/certificates/revocation';
import { leadsTo } from '../../security/certificates/spiffe';
import { certificateOf } from '../../security/peer-certificate';
import { checkPeerNames } from '../../security/peer-names';
import { messageOf, XdsError } from '../../util/errors';
import { invalid } from './incoming';

const PEM = /-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g;
const MAX_REMEMBERED_CHAINS = 1000;

const parsedRoots = new WeakMap<TlsMaterial, readonly X509Certificate[]>();

/** Each of a gateway's filter chains has one, which follows the certificates that it last named. */
export class TlsGuard {
  private current: { tls: CallerTls; handle: TlsHandle; loading?: Promise<void> } | undefined;
  private own: { tls: DownstreamTls; handle: TlsHandle } | undefined;
  private readonly admitted = new WeakMap<Socket, CallerTls>();
  /** A resumed session has only its leaf, so the chains that callers sent are kept by that leaf. */
  private readonly chains = new LRUCache<string, DetailedPeerCertificate>({
    max: MAX_REMEMBERED_CHAINS,
  });

  constructor(private readonly certificates: Certificates) {}

  /** Says why the caller is refused, if it is. If it gives a promise, ask again once that settles. */
  check(socket: Socket, tls: CallerTls): Failure | Promise<void> | undefined {
    if (this.admitted.get(socket) === tls) return undefined;
    if (!(socket instanceof TLSSocket)) return refused('without TLS, which the Listener requires');
    const outcome = checkHandshake(socket, tls) ?? this.checkCertificate(socket, tls);
    if (!outcome) this.admitted.set(socket, tls);
    return outcome;
  }

  /** Gives what a handshake is to use, or rejects with the reason why there is none. */
  async contextFor(tls: DownstreamTls): Promise<SecureContext> {
    if (this.own?.tls !== tls) {
      const opened = this.certificates.open(tls, 'server');
      this.own?.handle.close();
      this.own = { tls, handle: opened };
    }
    const { handle } = this.own;
    await handle.ready();
    const material = handle.current();
    if (material instanceof XdsError) throw material;
    return material.context;
  }

  close(): void {
    this.own?.handle.close();
    this.current?.handle.close();
  }

  private checkCertificate(socket: TLSSocket, tls: CallerTls): Failure | Promise<void> | undefined {
    const { trust, requiresClientCertificate } = tls;
    if (!trust) {
      const isVerified = socket.authorized && certificateOf(socket) !== undefined;
      return requiresClientCertificate && !isVerified ? unverified() : undefined;
    }
    const { handle, loading } = this.follow(tls);
    if (loading) return loading;
    const material = handle.current();
    if (material instanceof XdsError) return { status: 503, error: material };
    const sent = certificateOf(socket);
    if (!sent) return needsCertificate(tls, material) ? unverified() : undefined;
    // OpenSSL has checked its dates, uses and constraints, but against the server's own roots.
    if (!socket.authorized) return unverified();
    const chain = (socket.isSessionReused() && this.chains.get(sent.fingerprint256)) || sent;
    const problem = whyUntrusted(chain, trust, material);
    if (problem) return refused(`with a certificate that the Listener does not accept: ${problem}`);
    this.chains.set(chain.fingerprint256, chain);
    return undefined;
  }

  private follow(tls: CallerTls): NonNullable<TlsGuard['current']> {
    if (this.current?.tls === tls) return this.current;
    const handle = this.certificates.open({ ...tls, identity: undefined, alpn: [] }, 'server');
    this.current?.handle.close();
    const current: NonNullable<TlsGuard['current']> = { tls, handle };
    current.loading = handle.ready().then(() => void delete current.loading);
    return (this.current = current);
  }
}

const refused = (how: string): Failure => invalid(`came ${how}`, 403);

const unverified = (): Failure =>
  refused('without a client certificate that your server verified, which the Listener requires');

function checkHandshake(socket: TLSSocket, tls: CallerTls): Failure | undefined {
  const { minVersion, maxVersion, requiresSni } = tls;
  const version = socket.getProtocol() ?? '';
  if (version < minVersion || version > maxVersion) {
    return refused(`over ${version}, and the Listener allows ${minVersion} to ${maxVersion}`);
  }
  return requiresSni && !socket.servername
    ? refused('without SNI, which the Listener requires')
    : undefined;
}

function whyUntrusted(
  chain: DetailedPeerCertificate,
  { names }: Trust,
  material: TlsMaterial,
): string | undefined {
  try {
    if (!leadsTo(rootsOf(material), chain)) return 'no root that it trusts vouches for it';
    const { crl } = material.options as Pick<Authorities, 'crl'>;
    const error = material.checkPeer(chain) ?? checkPeerNames(chain.raw, names);
    return error?.message ?? (crl && whyRevoked(chain, crl));
  } catch (error) {
    return messageOf(error);
  }
}

/** Gives none for the system's roots, from which anyone can get a certificate (gRFC A82). */
function rootsOf(material: TlsMaterial): readonly X509Certificate[] {
  let roots = parsedRoots.get(material);
  if (!roots) {
    const pems = String(material.options.ca ?? '').match(PEM) ?? [];
    parsedRoots.set(material, (roots = pems.map(pem => new X509Certificate(pem))));
  }
  return roots;
}
