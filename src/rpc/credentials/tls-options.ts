import type { ConnectionOptions, SecureContext } from 'node:tls';
import { parseAddress } from '../../resources/address';
import { forRequests, requestName } from '../../resources/cluster/socket-match';
import type { ExpectedServer, UpstreamTls } from '../../resources/model/tls';
import { ContextCache, readKeyPair, readRoots } from '../../security/certificates/parts';
import { clientOptions } from '../../security/handshake';
import type { Log } from '../../util/log';
import type { ServerCluster } from '../server-config';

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

/**
 * A mesh's CA vouches for every workload, so a certificate from it must also name the server. With
 * no matcher, the name is the SNI, or else the host of one of the cluster's endpoints.
 */
export function expectedServerOf(tls: UpstreamTls, cluster?: ServerCluster): ExpectedServer {
  const dialled = cluster?.addresses.map(parseAddress).flatMap(at => ('host' in at ? at.host : []));
  const expected = {
    serverName: tls.sni,
    names: tls.trust.names,
    hosts: tls.sni ? [tls.sni] : dialled?.length ? dialled : undefined,
    verifiesHost: 'unlessMatched',
  } as const;
  return cluster
    ? forRequests({ ...expected, tls, key: '' }, requestName(cluster.authority))
    : expected;
}

/** For one REST request. */
export function connectionOptions(tls: UpstreamTls, cluster?: ServerCluster): ConnectionOptions {
  return clientOptions({ context: secureContextOf(tls) }, expectedServerOf(tls, cluster));
}
