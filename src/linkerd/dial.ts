// How a meshed pod or a controller is called: mutual TLS and, on a sidecar's inbound port, the
// transport header.
import type { Socket } from 'node:net';
import type { SecureContext, TLSSocket } from 'node:tls';
import type { IssuedCertificate, MeshedPeer } from '../resources/model/tls';
import { serialOf } from '../rpc/connector';
import type { ClientTls, Handshake } from '../security/client-tls';
import { handshake, handshakeError } from '../security/handshake';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { Credentials, Identity } from './identity';
import { linkerdContexts, parseAnchors } from './identity/certify';
import { canonicalDnsName, type IdentityName, isDnsName, otherHolder } from './identity/names';
import { encodeHeader, HEADER_ALPN, type TransportHeader } from './transport-header';

/** What discovery says of a meshed endpoint. Zero and the empty string are unset. */
interface PeerHints {
  readonly identity: IdentityName;
  readonly serverName?: string | undefined;
  /** The port that `opaque_transport` names. */
  readonly inboundPort?: number | undefined;
  /** Whether the protocol hint is `opaque`. */
  readonly opaque?: boolean | undefined;
  readonly authorityOverride?: string | undefined;
}

interface OwnIdentity extends IssuedCertificate {
  current(): Credentials | XdsError;
}

interface ExpectedPeer {
  readonly identity: IdentityName;
  readonly serverName: string;
  readonly alpn: readonly string[];
}

const NO_IDENTITY: OwnIdentity = {
  isSettled: true,
  settled: () => Promise.resolve(),
  current: () =>
    new XdsError(
      'CERTIFICATE_UNAVAILABLE',
      'the endpoint is meshed, and this client has no identity to call it with; set ' +
        'LINKERD2_PROXY_IDENTITY_SVC_ADDR and the other identity variables',
    ),
  onChange: () => () => undefined,
};

/** A handshake with a server that must prove `identity`. Rejects with HANDSHAKE_FAILED. */
async function handshakeWith(
  socket: Socket,
  context: SecureContext,
  hasCertificate: boolean,
  { identity, serverName, alpn }: ExpectedPeer,
): Promise<TLSSocket> {
  const checkPeer = ({ raw }: { raw: Buffer }): Error | undefined => {
    const holder = otherHolder(raw, identity);
    return holder ? new Error(`the server's certificate is for ${holder}`) : undefined;
  };
  try {
    return await handshake(socket, { context, checkPeer }, { serverName, names: [] }, alpn);
  } catch (cause) {
    throw handshakeError(
      cause,
      hasCertificate,
      `expected the identity ${quote(identity.name)}, but `,
    );
  }
}

class Peer implements MeshedPeer {
  readonly key: string;
  readonly identity: string;
  readonly #own: OwnIdentity;

  constructor(
    readonly address: string,
    private readonly server: ExpectedPeer,
    private readonly header: (TransportHeader & { readonly opaque: boolean }) | undefined,
    own: OwnIdentity,
  ) {
    this.#own = own;
    this.identity = server.identity.name;
    // Two clients in one process must not share a connection.
    this.key = JSON.stringify([serialOf(own), address, server, header]);
  }

  get certificate(): OwnIdentity {
    return this.#own;
  }

  async secure(socket: Socket, protocol: 'http1' | 'http2' | undefined): Promise<Socket> {
    const { header, server } = this;
    const own = this.#own.current();
    if (own instanceof XdsError) throw own;
    const secured = await handshakeWith(socket, own.context, true, server);
    if (!header || secured.alpnProtocol !== HEADER_ALPN) return secured;
    const bytes = encodeHeader({ ...header, protocol: header.opaque ? undefined : protocol });
    // Node aborts the process if HTTP/2 takes over a socket that has a write pending.
    const failure = await new Promise<Error | null | undefined>(resolve => {
      secured.once('error', resolve);
      secured.write(bytes, error => setImmediate(resolve, error));
    });
    if (!failure && !secured.destroyed) return secured;
    throw handshakeError(failure ?? new Error('the connection closed'), true);
  }

  toJSON(): object {
    const { identity, address, server, header } = this;
    return { identity, serverName: server.serverName, address, transportHeader: header };
  }
}

function checkPort(field: string, port: number): number {
  if (Number.isInteger(port) && port > 0 && port <= 65535) return port;
  throw new Error(`${field} has the port ${port}, which is not from 1 to 65535`);
}

function checkName(field: string, name: string): string {
  if (isDnsName(name)) return canonicalDnsName(name);
  throw new Error(`${field} is ${quote(name)}, not a DNS name`);
}

/** The service behind a multicluster gateway. Like a sidecar, we name none that has no port. */
function gatewayTarget(authority: string): { name: string; port: number } | undefined {
  const [, host, port] = /^(.*):(\d+)$/.exec(authority) ?? [];
  if (host === undefined) return undefined;
  const field = 'authority_override';
  return { name: checkName(field, host), port: checkPort(field, Number(port)) };
}

/** Makes the `peer` of an endpoint that has an identity. Throws if the hints cannot be followed. */
export function peerOf(
  address: string,
  hints: PeerHints,
  own: OwnIdentity | undefined,
): MeshedPeer {
  const { inboundPort, authorityOverride, opaque = false } = hints;
  const { kind, name } = hints.identity;
  if (!name) throw new Error('tls_identity names no identity');
  const identity = { kind, name: kind === 'dns' ? checkName('tls_identity', name) : name };
  if (kind === 'uri' && !hints.serverName) {
    throw new Error('tls_identity.server_name is required with a URI identity');
  }
  const serverName = checkName('tls_identity.server_name', hints.serverName || name);
  const colon = address.lastIndexOf(':');
  const port = Number(address.slice(colon + 1));
  const header =
    inboundPort || authorityOverride
      ? { port, name: '', ...gatewayTarget(authorityOverride ?? ''), opaque }
      : undefined;
  const dialled = inboundPort ? checkPort('opaque_transport', inboundPort) : port;
  const server = { identity, serverName, alpn: header ? [HEADER_ALPN] : [] };
  return new Peer(`${address.slice(0, colon)}:${dialled}`, server, header, own ?? NO_IDENTITY);
}

interface TlsSettings {
  /** The controller's identity, which is also sent as SNI. */
  readonly name: string;
  readonly trustAnchors: string;
  readonly identity: Identity | undefined;
  /** It is set for the identity controller, which has to be called before we have a certificate. */
  readonly issuesIdentity: boolean;
}

/** TLS to the sidecar in front of a controller, which negotiates no ALPN and wants no header. */
export class ControllerTls implements ClientTls {
  readonly scheme = 'http';
  /** What the last connection presented, if there has been one. */
  #used: { readonly own: Credentials | undefined } | undefined;

  constructor(private readonly settings: TlsSettings) {}

  get hasCertificate(): boolean {
    return this.#used?.own !== undefined;
  }

  /** Whether we have another certificate to present than the last connection did. */
  get isStale(): boolean {
    return this.#used !== undefined && this.#used.own !== this.own();
  }

  /** A controller's own policy may refuse a caller that it cannot name. */
  settled(): Promise<void> | undefined {
    return this.settings.issuesIdentity ? undefined : this.settings.identity?.settled();
  }

  prepare(): Handshake {
    return async socket => {
      const name = canonicalDnsName(this.settings.name);
      const own = this.own();
      this.#used = { own };
      const { context } =
        own ?? linkerdContexts().get(undefined, parseAnchors(this.settings.trustAnchors));
      const server = { identity: { kind: 'dns', name }, serverName: name, alpn: [] } as const;
      return handshakeWith(socket, context, this.hasCertificate, server);
    };
  }

  private own(): Credentials | undefined {
    const current = this.settings.identity?.current();
    return current instanceof XdsError ? undefined : current;
  }
}
