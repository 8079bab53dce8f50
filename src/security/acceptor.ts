// The one way to secure an accepted socket, for every mesh.
import { constants } from 'node:crypto';
import type { Socket } from 'node:net';
import { createServer, type Server, type TLSSocket } from 'node:tls';
import type { DownstreamTls } from '../resources/model/tls';
import { MAX_TIMEOUT_MS } from '../util/clock';
import { messageOf, XdsError } from '../util/errors';
import type { TlsHandle, TlsMaterial } from './certificates';
import { certificateOf } from './peer-certificate';
import { checkPeerNames } from './peer-names';

export interface AcceptSettings {
  /** Without it, callers are not asked for a certificate. */
  readonly trust?: Pick<NonNullable<DownstreamTls['trust']>, 'names'> | undefined;
  readonly requiresClientCertificate: boolean;
  /** A caller must offer it by ALPN. Without it, whatever a caller offers is ignored. */
  readonly protocol?: string | undefined;
}

export interface HandshakeListener {
  /** The caller has passed every check. */
  secured(socket: TLSSocket): void;
  /**
   * The socket has been closed, and must be left alone: Node crashes if it is destroyed again from
   * inside the handshake. A caller that just hangs up, as a health check does, is not reported.
   */
  failed(reason: string): void;
}

const NO_CERTIFICATE = 'the caller sent no certificate';

/** It sets no timer: whoever owns a socket destroys it if the handshake takes too long. */
export class TlsAcceptor {
  /** A handshake ends under the certificates that it began with, so each version has a server. */
  private latest: { material: TlsMaterial; server: Server } | undefined;
  private readonly listeners = new WeakMap<object, HandshakeListener>();

  constructor(
    private readonly certificates: Pick<TlsHandle, 'current'>,
    private readonly settings: AcceptSettings,
  ) {}

  accept(socket: Socket, listener: HandshakeListener): void {
    try {
      const material = this.certificates.current();
      if (material instanceof XdsError) throw material;
      if (this.latest?.material !== material) {
        this.latest = { material, server: this.serverFor(material) };
      }
      this.listeners.set(socket, listener);
      this.latest.server.emit('connection', socket);
    } catch (error) {
      socket.destroy();
      listener.failed(messageOf(error));
    }
  }

  /** Node links a TLS socket to the one under it by this field alone. */
  private listenerOf(socket: TLSSocket): HandshakeListener | undefined {
    return this.listeners.get((socket as unknown as { _parent: object })._parent);
  }

  private serverFor(material: TlsMaterial): Server {
    const { trust, requiresClientCertificate, protocol } = this.settings;
    const server = createServer({
      ...material.options,
      ...(protocol && { ALPNProtocols: [protocol] }),
      requestCert: trust !== undefined,
      rejectUnauthorized: requiresClientCertificate,
      // A resumed session has no chain to check. Node keeps no sessions, so this ends resumption.
      secureOptions: (material.options.secureOptions ?? 0) | constants.SSL_OP_NO_TICKET,
      handshakeTimeout: MAX_TIMEOUT_MS,
    });
    server.on('tlsClientError', (error: Error & { code?: string; reason?: string }, socket) => {
      const listener = this.listenerOf(socket);
      const { code, reason = error.message } = error;
      socket.destroy();
      if (socket.authorizationError) listener?.failed(untrusted(socket));
      else if (code === 'ERR_SSL_PEER_DID_NOT_RETURN_A_CERTIFICATE') {
        listener?.failed(`${NO_CERTIFICATE} (${reason})`);
      } else if (code !== 'ECONNRESET') listener?.failed(reason);
    });
    server.on('secureConnection', socket => {
      socket.on('error', () => socket.destroy()).disableRenegotiation();
      const listener = this.listenerOf(socket);
      let problem;
      try {
        problem = this.check(socket, material);
      } catch (error) {
        problem = messageOf(error);
      }
      if (listener && problem === undefined) return listener.secured(socket);
      socket.destroy();
      if (problem !== undefined) listener?.failed(problem);
    });
    return server;
  }

  private check(socket: TLSSocket, material: TlsMaterial): string | undefined {
    const { trust, protocol } = this.settings;
    if (protocol && socket.alpnProtocol !== protocol) {
      return `the caller did not offer the protocol ${protocol}`;
    }
    if (socket.isSessionReused()) return 'the caller resumed a session';
    if (!trust) return undefined;
    const certificate = certificateOf(socket);
    if (!certificate) return needsCertificate(this.settings, material) ? NO_CERTIFICATE : undefined;
    if (!socket.authorized) return untrusted(socket);
    const error = material.checkPeer(certificate) ?? checkPeerNames(certificate.raw, trust.names);
    return error?.message;
  }
}

/** SAN matchers would be no barrier if a caller could pass them by sending nothing. */
export function needsCertificate(settings: AcceptSettings, material: TlsMaterial): boolean {
  const { requiresClientCertificate, trust } = settings;
  return requiresClientCertificate || Boolean(trust?.names.length) || material.checksNames;
}

function untrusted({ authorizationError }: TLSSocket): string {
  const code = messageOf(authorizationError);
  const problem = code === 'CERT_HAS_EXPIRED' ? 'has expired' : 'is not trusted';
  return `the caller's certificate ${problem} (${code})`;
}

/** Node's HTTP/2 server turns away a TLS socket that did not negotiate `h2`, as sidecars may not. */
export function asHttp2<S extends Socket>(socket: S): S {
  if ('alpnProtocol' in socket) socket.alpnProtocol = 'h2';
  return socket;
}
