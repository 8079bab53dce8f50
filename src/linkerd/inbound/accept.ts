// The server's side of mesh TLS, with whatever certificate the identity holds at the time.
import { constants } from 'node:crypto';
import type { Socket } from 'node:net';
import { createServer, type Server, type TLSSocket } from 'node:tls';
import { certificateOf } from '../../routing/peer';
import type { TlsMaterial } from '../../security/certificates/handle';
import { MAX_TIMEOUT_MS } from '../../util/clock';
import { messageOf, XdsError } from '../../util/errors';
import type { Identity } from '../identity';
import { canonicalDnsName, identityOf } from '../identity/names';
import { isUri } from './policy';

interface AcceptSettings {
  readonly requiresCertificate: boolean;
  /** Without it, whatever the peer offers is ignored. */
  readonly alpn?: string;
}

interface AcceptOwner {
  /** `identity` is the first DNS or URI name of the peer's verified certificate. */
  secured(socket: TLSSocket, identity: string | undefined): void;
  /**
   * The socket has been closed, and must be left alone: Node crashes if it is destroyed again from
   * inside the handshake. There is no `reason` if the peer just went away.
   */
  failed(reason: string | undefined): void;
}

/** Sets no timer: whoever owns the socket destroys it if the handshake takes too long. */
export class TlsAcceptor {
  private latest: { credentials: object; server: Server } | undefined;
  private readonly owners = new WeakMap<object, AcceptOwner>();

  constructor(
    private readonly identity: Identity,
    private readonly settings: AcceptSettings,
  ) {}

  accept(socket: Socket, owner: AcceptOwner): void {
    try {
      const credentials = this.identity.current();
      if (credentials instanceof XdsError) throw credentials;
      if (this.latest?.credentials !== credentials) {
        this.latest = { credentials, server: this.serverFor(credentials) };
      }
      this.owners.set(socket, owner);
      this.latest.server.emit('connection', socket);
    } catch (error) {
      socket.destroy();
      owner.failed(messageOf(error));
    }
  }

  /** Node links a TLS socket to the one under it by this field alone. */
  private ownerOf(socket: TLSSocket): AcceptOwner | undefined {
    return this.owners.get((socket as unknown as { _parent: object })._parent);
  }

  private serverFor({ options }: TlsMaterial): Server {
    const { requiresCertificate, alpn } = this.settings;
    const server = createServer({
      ...options,
      ...(alpn && { ALPNProtocols: [alpn] }),
      requestCert: true,
      // Checked below, where a missing certificate can be told from a bad one.
      rejectUnauthorized: false,
      // A resumed session has no chain to check. Node keeps no sessions, so this ends resumption.
      secureOptions: (options.secureOptions ?? 0) | constants.SSL_OP_NO_TICKET,
      handshakeTimeout: MAX_TIMEOUT_MS,
    });
    server.on('tlsClientError', (error: Error & { code?: string; reason?: string }, socket) => {
      const owner = this.ownerOf(socket);
      socket.destroy();
      owner?.failed(error.code === 'ECONNRESET' ? undefined : (error.reason ?? error.message));
    });
    server.on('secureConnection', socket => {
      socket.on('error', () => socket.destroy());
      const owner = this.ownerOf(socket);
      const certificate = certificateOf(socket);
      let problem;
      if (certificate && !socket.authorized) problem = untrusted(socket.authorizationError);
      else if (!certificate && requiresCertificate) problem = 'the caller sent no certificate';
      if (owner && !problem) return owner.secured(socket, certificate && nameIn(certificate.raw));
      socket.destroy();
      owner?.failed(problem);
    });
    return server;
  }
}

function untrusted(reason: unknown): string {
  const code = messageOf(reason);
  const problem = code === 'CERT_HAS_EXPIRED' ? 'has expired' : 'is not trusted';
  return `the caller's certificate ${problem} (${code})`;
}

/** A name that could not be a header's value, or could pass for the other kind, is no identity. */
function nameIn(certificate: Buffer): string | undefined {
  const name = identityOf(certificate);
  if (!name || !/^[!-~]+$/.test(name.value)) return undefined;
  if (isUri(name.value) !== (name.type === 'URI')) return undefined;
  return name.type === 'DNS' ? canonicalDnsName(name.value) : name.value;
}

/**
 * Node's HTTP/2 server turns away a TLS socket that did not negotiate `h2`, and sidecars never do.
 */
export function asHttp2<S extends Socket>(socket: S): S {
  if ('alpnProtocol' in socket) socket.alpnProtocol = 'h2';
  return socket;
}
