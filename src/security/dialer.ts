// How a socket to an endpoint is made. Requests and health checks use whatever it gives them.
import type { Socket } from 'node:net';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { addressesOf } from '../resources/cluster/endpoints';
import { type EndpointTls, requestName, tlsFor } from '../resources/cluster/socket-match';
import type { Cluster, ClusterSecurity, Endpoint, Locality } from '../resources/model/clusters';
import type { OwnTls } from '../resources/model/health-checks';
import type { MeshedPeer } from '../resources/model/tls';
import type { Clock } from '../util/clock';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import type { Certificates } from './certificates';
import { type ClientTls, ClusterTls, type ConnectionUse, PeerTls } from './client-tls';
import { handshakeError, lateRefusal } from './handshake';
import type { Principals } from './peer-certificate';
import { sendProxyHeader } from './proxy-header';
import { abandon, connectToAny, type SocketSettings } from './tcp';

/** Looking for new certificates costs too much to do for every request. */
const ROTATION_CHECK_MS = 1000;

interface Dial extends ConnectionUse {
  /** It is aborted if the dial takes too long or is not wanted, and the dial must then reject. */
  readonly signal: AbortSignal;
}

export interface Dialer {
  readonly scheme: 'http' | 'https';
  /** Connections are replaced when this changes, as when certificates rotate. */
  readonly credentials?: object | undefined;
  /** Those of its latest connection, if it makes them with a cluster's TLS. */
  readonly principals?: Principals | undefined;
  /**
   * It is set if the handshake depends on the request, whose `headers` are names and values in
   * turn. Requests with different names must not share a connection.
   */
  readonly requestName?: ((headers: readonly string[]) => string) | undefined;
  /**
   * Rejects with an XdsError if the fault is one of identity. The socket must have a listener for
   * `error`. It does not keep the process alive.
   */
  dial(dial: Dial): Promise<Socket>;
  /** Says why the server turned us away, if that is what a new socket's `error` means. */
  refusal?(error: Error): XdsError | undefined;
  close(): void;
}

export interface TlsOwner {
  readonly env: Environment;
  readonly certificates: Certificates;
}

export function plainDialer(
  addresses: readonly string[],
  clock: Clock,
  settings?: SocketSettings,
): Dialer {
  return {
    scheme: 'http',
    async dial({ signal, isOpaque = false }) {
      const socket = await connectToAny(addresses, signal, clock, settings);
      socket.allowHalfOpen = isOpaque;
      if (settings?.proxyProtocol) await sendProxyHeader(socket, settings.proxyProtocol);
      return socket;
    },
    close: () => undefined,
  };
}

/** Adds the TLS that the cluster asks for, unless a transport socket match exempts the endpoint. */
export function secure(
  plain: Dialer,
  owner: TlsOwner,
  to: { security: ClusterSecurity; endpoint: Endpoint; locality: Locality },
): Dialer {
  const wanted = tlsFor(to.security, to.endpoint, to.locality);
  return wanted ? new ClusterDialer(plain, wanted, owner) : plain;
}

/** Dials in plaintext or with TLS, as the endpoint or its cluster says. */
export function endpointDialer(
  { connection, security }: Cluster,
  endpoint: Endpoint,
  locality: Locality,
  owner: TlsOwner,
): Dialer {
  if (endpoint.peer) return peerDialer(endpoint.peer, owner.env.clock);
  const plain = plainDialer(addressesOf(endpoint), owner.env.clock, connection);
  return security ? secure(plain, owner, { endpoint, locality, security }) : plain;
}

export function peerDialer(peer: MeshedPeer, clock: Clock): Dialer {
  return new PeerDialer(peer, clock);
}

/** Adds the TLS of a gRPC channel's own credentials, which offer HTTP/2 alone. */
export function withOwnTls(plain: Dialer, own: OwnTls): Dialer {
  const handshake = async (socket: Socket): Promise<Socket> => {
    try {
      return await own.secure(socket);
    } catch (cause) {
      throw handshakeError(cause, true);
    } finally {
      // Node may crash if a socket is destroyed inside its handshake's own callback.
      await nextTurn();
    }
  };
  return new TlsDialer(plain, { scheme: 'https', hasCertificate: true, prepare: () => handshake });
}

class TlsDialer<Tls extends ClientTls> implements Dialer {
  readonly scheme: Dialer['scheme'];

  constructor(
    private readonly plain: Dialer,
    protected readonly tls: Tls,
  ) {
    this.scheme = tls.scheme;
  }

  async dial(dial: Dial): Promise<Socket> {
    const { signal } = dial;
    await new Promise(resolve => {
      signal.addEventListener('abort', resolve);
      void Promise.resolve(this.tls.settled?.()).then(resolve);
    });
    const handshake = this.tls.prepare();
    const socket = await this.plain.dial(dial);
    const stop = (): void => abandon(socket);
    signal.addEventListener('abort', stop);
    try {
      signal.throwIfAborted();
      const secured = await handshake(socket, dial);
      signal.throwIfAborted();
      return secured;
    } catch (error) {
      stop();
      signal.throwIfAborted();
      throw error;
    } finally {
      signal.removeEventListener('abort', stop);
    }
  }

  get principals(): Principals | undefined {
    return this.tls.principals;
  }

  refusal(cause: Error): XdsError | undefined {
    return lateRefusal(cause, this.tls.hasCertificate);
  }

  close(): void {
    this.tls.release?.();
    this.plain.close();
  }
}

class ClusterDialer extends TlsDialer<ClusterTls> {
  readonly requestName: Dialer['requestName'];
  private readonly clock: Clock;
  private checkAt = -Infinity;

  constructor(plain: Dialer, wanted: EndpointTls, { certificates, env }: TlsOwner) {
    super(plain, new ClusterTls(certificates, wanted));
    this.clock = env.clock;
    const { autoName } = wanted.tls;
    this.requestName =
      autoName &&
      (headers =>
        requestName(valuesOf(headers, 'host').join(), valuesOf(headers, autoName.header)));
  }

  get credentials(): object {
    const now = this.clock.now();
    if (now >= this.checkAt) {
      this.checkAt = now + ROTATION_CHECK_MS;
      this.tls.checkRotation();
    }
    return this.tls.generation;
  }
}

class PeerDialer extends TlsDialer<PeerTls> {
  constructor(
    private readonly peer: MeshedPeer,
    clock: Clock,
  ) {
    super(plainDialer([peer.address], clock), new PeerTls(peer));
  }

  /** Once our certificate has expired, the connections that were made with it go too. */
  get credentials(): object | undefined {
    const current = this.peer.certificate.current();
    return current instanceof XdsError ? undefined : current;
  }
}

function valuesOf(headers: readonly string[], name: string | undefined): string[] {
  return headers.filter((_, i) => i % 2 === 1 && headers[i - 1]?.toLowerCase() === name);
}
