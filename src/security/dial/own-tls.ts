import { setImmediate as nextTurn } from 'node:timers/promises';
import type { OwnTls } from '../../resources/model/health-checks';
import { secureUnlessAborted } from '../handshake';
import { handshakeError } from '../handshake-failure';
import type { Dialer } from './dialer';

/** Adds the TLS of a gRPC channel's own credentials, which offer HTTP/2 alone. */
export function withOwnTls(plain: Dialer, own: OwnTls): Dialer {
  return {
    scheme: 'https',
    dial: async ({ signal }) =>
      secureUnlessAborted(await plain.dial({ versions: [], signal }), signal, async socket => {
        try {
          return await own.secure(socket);
        } catch (cause) {
          throw handshakeError(cause, { tls: { identity: true } });
        } finally {
          // Node may crash if a socket is destroyed inside its handshake's own callback.
          await nextTurn();
        }
      }),
    close: () => plain.close(),
  };
}
