import { X509Certificate } from 'node:crypto';
import { connect, type PeerCertificate, type SecureContextOptions } from 'node:tls';
import type { ChannelCredentials } from '@grpc/grpc-js';
import { type Connect, PreparedCredentials } from '../sources/credentials/prepared';
import type { ControllerTls } from './controller';

type KeyPair = Pick<SecureContextOptions, 'key' | 'cert'>;

/** Our certificate. It is another object after each renewal. */
export interface Presented {
  reveal(): KeyPair;
}

/** TLS to the sidecar in front of a controller, which negotiates no ALPN. */
class ControllerCredentials extends PreparedCredentials {
  constructor(
    private readonly name: string,
    private readonly trustAnchors: string,
    private readonly own: Presented | undefined,
  ) {
    super();
  }

  protected prepare(): Connect {
    const { name } = this;
    const checkServerIdentity = (_: string, peer: PeerCertificate): Error | undefined =>
      checkName(name, peer);
    return socket =>
      new Promise((resolve, reject) => {
        const secured = connect({
          ...this.own?.reveal(),
          socket,
          servername: name,
          ca: this.trustAnchors,
          minVersion: 'TLSv1.3',
          rejectUnauthorized: true,
          checkServerIdentity,
        });
        secured.on('error', reject);
        secured.once('close', () => reject(new Error('closed during the TLS handshake')));
        secured.once('secureConnect', () => resolve({ socket: secured, secure: true }));
      });
  }
}

/** An identity matches exactly: no wildcard, and no common name. */
function checkName(name: string, { raw, subjectaltname }: PeerCertificate): Error | undefined {
  const rules = { subject: 'never', wildcards: false } as const;
  if (new X509Certificate(raw).checkHost(name, rules)) return undefined;
  return new Error(`its certificate is for ${subjectaltname ?? 'no name'}, not for ${name}`);
}

export function controllerTls(
  name: string,
  trustAnchors: string,
  own: () => Presented | undefined,
): ControllerTls {
  let last: { own: Presented | undefined; credentials: ChannelCredentials } | undefined;
  return {
    credentials() {
      const now = own();
      if (!last || last.own !== now) {
        last = { own: now, credentials: new ControllerCredentials(name, trustAnchors, now) };
      }
      return last.credentials;
    },
  };
}
