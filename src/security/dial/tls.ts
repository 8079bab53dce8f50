import type { Socket } from 'node:net';
import {
  type EndpointTls,
  forRequests,
  requestName,
  tlsFor,
} from '../../resources/cluster/socket-match';
import type { ClusterSecurity, Endpoint, Locality } from '../../resources/model/clusters';
import type { Clock } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { Certificates } from '../certificates';
import type { TlsHandle, TlsMaterial } from '../certificates/handle';
import { handshake, secureUnlessAborted } from '../handshake';
import { handshakeError, lateRefusal } from '../handshake-failure';
import type { Dial, Dialer } from './dialer';

const HTTP_VERSIONS = ['h2', 'http/1.1'];
/** Looking for new certificates costs too much to do for every request. */
const ROTATION_CHECK_MS = 1000;

export interface TlsOwner {
  readonly env: Environment;
  readonly certificates: Certificates;
}

interface Destination {
  readonly security: ClusterSecurity;
  readonly endpoint: Endpoint;
  readonly locality: Locality;
}

/** Adds the TLS that the cluster asks for, unless a transport socket match exempts the endpoint. */
export function secure(plain: Dialer, owner: TlsOwner, to: Destination): Dialer {
  const wanted = tlsFor(to.security, to.endpoint, to.locality);
  if (!wanted) return plain;
  return new TlsDialer(
    plain,
    wanted,
    owner.certificates.open(wanted.tls, 'client'),
    owner.env.clock,
  );
}

function valuesOf(headers: readonly string[], name: string | undefined): string[] {
  return headers.filter((_, i) => i % 2 === 1 && headers[i - 1]?.toLowerCase() === name);
}

class TlsDialer implements Dialer {
  readonly scheme = 'https';
  readonly requestName: Dialer['requestName'];
  #used: TlsMaterial | undefined;
  #credentials = {};
  #checkAt = -Infinity;
  readonly #handle: TlsHandle;

  constructor(
    private readonly plain: Dialer,
    private readonly wanted: EndpointTls,
    handle: TlsHandle,
    private readonly clock: Clock,
  ) {
    this.#handle = handle;
    const { autoName } = wanted.tls;
    this.requestName =
      autoName &&
      (headers =>
        requestName(valuesOf(headers, 'host').join(), valuesOf(headers, autoName.header)));
  }

  /** While certificates are missing, the connections that were made with the last ones stay. */
  get credentials(): object {
    const now = this.clock.now();
    if (now < this.#checkAt) return this.#credentials;
    this.#checkAt = now + ROTATION_CHECK_MS;
    const material = this.#used && this.#handle.current();
    if (material && !(material instanceof XdsError)) this.use(material);
    return this.#credentials;
  }

  async dial(dial: Dial): Promise<Socket> {
    const { signal, versions, alpn = this.alpn(versions) } = dial;
    const { requestName: name } = dial;
    const wanted = name === undefined ? this.wanted : forRequests(this.wanted, name);
    // With nothing to shake hands with, the endpoint is not even dialled.
    const material = await this.material(signal);
    this.use(material);
    const socket = await this.plain.dial({ versions: [], signal });
    return secureUnlessAborted(socket, signal, () =>
      handshake(socket, material, wanted, alpn).catch((cause: unknown) => {
        throw handshakeError(cause, wanted);
      }),
    );
  }

  refusal(cause: Error): XdsError | undefined {
    return lateRefusal(cause, this.wanted);
  }

  close(): void {
    this.#handle.close();
    this.plain.close();
  }

  private use(material: TlsMaterial): void {
    if (this.#used && this.#used !== material) this.#credentials = {};
    this.#used = material;
  }

  private async material(signal: AbortSignal): Promise<TlsMaterial> {
    const isReady = await new Promise<boolean>(resolve => {
      signal.addEventListener('abort', () => resolve(false));
      void this.#handle.ready().then(() => resolve(true));
    });
    const material = isReady ? this.#handle.current() : undefined;
    if (material && !(material instanceof XdsError)) return material;
    const why = material ? messageOf(material) : 'they have not arrived yet';
    throw new XdsError('CERTIFICATE_UNAVAILABLE', `TLS certificates are unavailable: ${why}`);
  }

  /** The cluster's own list, without a version of HTTP that we would not go on to speak. */
  private alpn(versions: readonly string[]): readonly string[] {
    if (versions.length === 0) return this.wanted.tls.alpn;
    const listed = this.wanted.tls.alpn.filter(
      name => versions.includes(name) || !HTTP_VERSIONS.includes(name),
    );
    return listed.length > 0 ? listed : versions;
  }
}
