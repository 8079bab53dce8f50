// RENAME: delete this file once ../tap/index.ts uses ./identity.ts.
import type { Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import type { Identity } from '../identity';
import { callerNameOf, meshAcceptor } from './identity';

export { asHttp2 } from '../../security/acceptor';

export class TlsAcceptor {
  private readonly inner;
  constructor(identity: Identity, settings: { requiresCertificate: boolean }) {
    this.inner = meshAcceptor(identity, {
      requiresClientCertificate: settings.requiresCertificate,
    });
  }
  accept(
    socket: Socket,
    owner: {
      secured(socket: TLSSocket, identity: string | undefined): void;
      failed(reason: string): void;
    },
  ): void {
    this.inner.accept(socket, {
      secured: secure => owner.secured(secure, callerNameOf(secure)),
      failed: reason => owner.failed(reason),
    });
  }
}
