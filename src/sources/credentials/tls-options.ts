import { isIP } from 'node:net';
import type { ConnectionOptions, SecureContext } from 'node:tls';
import type { UpstreamTls } from '../../resources/model/tls';
import { ContextCache, readKeyPair, readRoots } from '../../security/certificates/parts';
import { checkPeerNames } from '../../security/peer-names';
import type { Log } from '../../util/log';

const caches = new WeakMap<UpstreamTls, ContextCache>();

/** Reads the files afresh. If a rotation has left them unusable, the last good ones are kept. */
export function secureContextOf(tls: UpstreamTls, log?: Log): SecureContext {
  const {
    trust: { roots },
    identity,
    minVersion,
    maxVersion,
  } = tls;
  if (roots.kind === 'provider' || roots.kind === 'sds' || (identity && identity.kind !== 'pem')) {
    throw new Error('neither a certificate provider nor SDS can secure a management server');
  }
  // As in Envoy and gRPC, an intermediate authority may be the one that is trusted.
  const cache =
    caches.get(tls) ?? new ContextCache({ minVersion, maxVersion, allowPartialTrustChain: true });
  caches.set(tls, cache);
  // These files have no interval, so the time does not matter.
  const reader = { now: 0, log, isControlPlane: true };
  return cache.get(identity && readKeyPair(identity, reader), readRoots(roots, reader)).context;
}

/** For one connection. As in Envoy, the context's names are checked, and not the host dialled. */
export function connectionOptions(tls: UpstreamTls, log?: Log): ConnectionOptions {
  return {
    secureContext: secureContextOf(tls, log),
    // RFC 6066 allows no address here. Empty also stops Node from choosing a name.
    servername: isIP(tls.sni) ? '' : tls.sni,
    // Explicit, so that NODE_TLS_REJECT_UNAUTHORIZED can't turn it off.
    rejectUnauthorized: true,
    checkServerIdentity: (_, { raw }) => checkPeerNames(raw, tls.trust.names),
  };
}
