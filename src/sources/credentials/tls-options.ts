import { isIP } from 'node:net';
import { type ConnectionOptions, createSecureContext, type SecureContext } from 'node:tls';
import type { Pem, UpstreamTls } from '../../resources/model/tls';
import { checkPeerNames } from '../../security/peer-names';
import { messageOf } from '../../util/errors';
import type { Log } from '../../util/log';
import { loadIdentity, loadRoots, type PemInput } from './pem-files';

const lastGood = new WeakMap<UpstreamTls, SecureContext>();

const input = (field: string, pem: Pem): PemInput =>
  pem.kind === 'file' ? { field, path: pem.path } : { field, text: pem.text.reveal() };

function load({ trust: { roots }, identity, minVersion, maxVersion }: UpstreamTls): SecureContext {
  if (roots.kind === 'provider' || roots.kind === 'sds' || (identity && identity.kind !== 'pem')) {
    throw new Error('a certificate provider cannot secure a management server');
  }
  const own =
    identity &&
    loadIdentity(
      input('the certificate chain', identity.chain),
      input('the private key', identity.key),
    );
  return createSecureContext({
    ca: roots.kind === 'system' ? undefined : loadRoots(input('the trusted CA', roots)),
    cert: own?.chain,
    key: own?.key,
    minVersion,
    maxVersion,
    // As in Envoy and gRPC, an intermediate authority may be the one that is trusted.
    allowPartialTrustChain: true,
  });
}

/** Reads the files afresh. If a rotation has left them unusable, the last good ones are kept. */
export function secureContextOf(tls: UpstreamTls, log?: Log): SecureContext {
  try {
    const context = load(tls);
    lastGood.set(tls, context);
    return context;
  } catch (error) {
    const context = lastGood.get(tls);
    if (!context) throw error;
    log?.warn(`keeping the last good TLS files for the control plane: ${messageOf(error)}`);
    return context;
  }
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
