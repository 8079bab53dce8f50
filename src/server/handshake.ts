import { constants } from 'node:crypto';
import type { Socket } from 'node:net';
import { createServer, type Server, type TLSSocket } from 'node:tls';
import type { DownstreamTls } from '../resources/model/tls';
import type { TlsHandle, TlsMaterial } from '../security/certificates/handle';
import { checkPeerNames } from '../security/peer-names';
import { MAX_TIMEOUT_MS } from '../util/clock';
import { messageOf, XdsError } from '../util/errors';
import { certificateOf } from '../routing/peer';

export interface HandshakeOwner {
  /** The peer has passed every check. */
  secured(socket: TLSSocket): void;
  failed(reason: string): void;
}

/** The TLS side of one filter chain. */
export class Handshaker {
  /** A handshake ends under the certificates that it began with, so each version has a server. */
  private latest: { material: TlsMaterial; server: Server } | undefined;

  constructor(
    private readonly tls: DownstreamTls,
    readonly certificates: TlsHandle,
    private readonly owner: HandshakeOwner,
  ) {}

  /** Throws if there is no certificate to serve. */
  begin(socket: Socket): void {
    const material = this.certificates.current();
    if (material instanceof XdsError) throw material;
    if (this.latest?.material !== material) {
      this.latest = { material, server: this.serverFor(material) };
    }
    this.latest.server.emit('connection', socket);
  }

  private serverFor(material: TlsMaterial): Server {
    const { trust, requiresClientCertificate } = this.tls;
    const server = createServer({
      ...material.options,
      ALPNProtocols: ['h2'],
      requestCert: trust !== undefined,
      rejectUnauthorized: requiresClientCertificate,
      // A resumed session has no chain to check. Node keeps no sessions, so this ends resumption.
      secureOptions: (material.options.secureOptions ?? 0) | constants.SSL_OP_NO_TICKET,
      // The connection has its own, on the client's clock.
      handshakeTimeout: MAX_TIMEOUT_MS,
    });
    server.on('tlsClientError', (error: Error & { code?: string; reason?: string }, socket) => {
      const refusal: unknown = socket.authorizationError;
      socket.destroy();
      if (refusal) this.owner.failed(untrusted(refusal));
      // A health check that only connects is no failure.
      else if (error.code !== 'ECONNRESET') this.owner.failed(error.reason ?? error.message);
    });
    server.on('secureConnection', socket => {
      socket.on('error', () => socket.destroy());
      socket.disableRenegotiation();
      let problem;
      try {
        problem = this.check(socket, material);
      } catch (error) {
        problem = messageOf(error);
      }
      if (problem === undefined) return this.owner.secured(socket);
      socket.destroy();
      this.owner.failed(problem);
    });
    return server;
  }

  private check(socket: TLSSocket, material: TlsMaterial): string | undefined {
    const { trust, requiresClientCertificate } = this.tls;
    if (socket.alpnProtocol !== 'h2') return 'the peer did not ask for HTTP/2';
    if (socket.isSessionReused()) return 'the peer resumed a session';
    if (!trust) return undefined;
    const certificate = certificateOf(socket);
    if (!certificate) {
      // SAN matchers would be no barrier if a peer could pass them by sending nothing.
      const isNeeded = requiresClientCertificate || trust.names.length > 0 || material.checksNames;
      return isNeeded ? 'the peer sent no certificate' : undefined;
    }
    if (!socket.authorized) return untrusted(socket.authorizationError);
    return (material.checkPeer(certificate) ?? checkPeerNames(certificate.raw, trust.names))
      ?.message;
  }
}

const untrusted = (reason: unknown): string =>
  `the peer's certificate is not trusted (${messageOf(reason)})`;
