// TLS to a management server. Its files are read afresh for each connection, and if a rotation has
// left them unusable, the last good ones are kept.
import { checkServerIdentity, type ConnectionOptions, type SecureContext } from 'node:tls';
import { parseAddress } from '../resources/address';
import { forRequests, requestName } from '../resources/cluster/socket-match';
import type { ExpectedServer, UpstreamTls, WatchedFiles } from '../resources/model/tls';
import {
  ContextCache,
  readKeyPair,
  readRoots,
  readWatchedKeyPair,
  readWatchedRoots,
} from '../security/certificates/files';
import type { ClientTls } from '../security/client-tls';
import { alpnForGrpc, clientOptions, handshake } from '../security/handshake';
import type { Environment } from '../util/environment';
import type { Log } from '../util/log';
import type { ChannelCredentialsConfig, ServerCluster } from './server-config';

const caches = new WeakMap<UpstreamTls, ContextCache>();

/** @param host The host of the gRPC target, which the certificate must be for, as in gRPC. */
export function serverTls(
  config: Exclude<ChannelCredentialsConfig, { type: 'insecure' }>,
  host: string,
  cluster: ServerCluster | undefined,
  env: Environment,
): ClientTls {
  const hasContext = config.type === 'tls_context';
  const readContext = hasContext
    ? () => contextOf(config.tls, env.log)
    : watchedContext(config.type === 'tls' ? config : { refreshIntervalMs: Infinity }, env);
  return {
    scheme: 'https',
    hasCertificate: Boolean(hasContext ? config.tls.identity : 'identity' in config),
    prepare() {
      const context = readContext();
      if (hasContext && !config.verifiesTarget) {
        const expected = expectedServerOf(config.tls, cluster);
        return socket => handshake(socket, { context }, expected, alpnForGrpc(config.tls));
      }
      const material = { context, checkPeer: checkServerIdentity.bind(undefined, host) };
      return socket => handshake(socket, material, { serverName: host, names: [] }, ['h2']);
    },
  };
}

/** The options for one REST request. */
export function connectionOptions(tls: UpstreamTls, cluster: ServerCluster): ConnectionOptions {
  return clientOptions({ context: contextOf(tls) }, expectedServerOf(tls, cluster));
}

/** TLS from a gRPC bootstrap's files (gRFC A65), which heeds gRPC's own environment variables. */
function watchedContext(files: WatchedFiles, { clock, log }: Environment): () => SecureContext {
  const { GRPC_DEFAULT_SSL_ROOTS_FILE_PATH: path, GRPC_SSL_CIPHER_SUITES: ciphers } = process.env;
  const defaultRoots = path ? ({ kind: 'file', path } as const) : ({ kind: 'system' } as const);
  const cache = new ContextCache({ ciphers });
  return () => {
    const reader = { now: clock.now(), log, isControlPlane: true };
    const roots = readWatchedRoots(files, reader) ?? readRoots(defaultRoots, reader);
    return cache.get(readWatchedKeyPair(files, reader), roots).context;
  };
}

/** TLS as an Envoy cluster or a `google_grpc` target describes it. */
function contextOf(tls: UpstreamTls, log?: Log): SecureContext {
  const { identity, minVersion, maxVersion, algorithms } = tls;
  const { roots } = tls.trust;
  if (roots.kind === 'provider' || roots.kind === 'sds' || (identity && identity.kind !== 'pem')) {
    throw new Error('neither a certificate provider nor SDS can secure a management server');
  }
  // As in Envoy and gRPC, an intermediate authority may be the one that is trusted.
  const cache =
    caches.get(tls) ??
    new ContextCache({ minVersion, maxVersion, ...algorithms, allowPartialTrustChain: true });
  caches.set(tls, cache);
  // These files have no interval, so the time does not matter.
  const reader = { now: 0, log, isControlPlane: true };
  return cache.get(identity && readKeyPair(identity, reader), readRoots(roots, reader)).context;
}

/**
 * A mesh's CA vouches for every workload, so a certificate from it must also name the server. With
 * no matcher, the name is the SNI, or else the host of one of the cluster's endpoints.
 */
function expectedServerOf(tls: UpstreamTls, cluster: ServerCluster | undefined): ExpectedServer {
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
