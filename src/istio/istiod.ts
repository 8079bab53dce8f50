// How istiod is dialled, for discovery and for certificates, and what to do when it refuses us.
import { status } from '@grpc/grpc-js';
import { isIP } from 'node:net';
import { BOOTSTRAP_FEATURES } from '../resources/bootstrap-features';
import type { UpstreamTls } from '../resources/model/tls';
import { claimsOf, readToken } from '../rpc/call-credentials';
import type { ServerConfig } from '../rpc/server-config';
import { messageOf } from '../util/errors';
import { Secret } from '../util/secret';
import { listSome, quote } from '../util/text';
import { type Pod, type Server, TOKEN_FIX } from './pod';

const AUDIENCE = 'istio-ca';

/** These are the agent's own, and istiod allows a ping every 15 s. */
const KEEPALIVE = { 'grpc.keepalive_time_ms': 30_000, 'grpc.keepalive_timeout_ms': 10_000 };

/**
 * The token and the roots are read for each connection, since the kubelet replaces both. Variables
 * that begin with `headerPrefix` add headers.
 */
export function serverConfig(pod: Pod, server: Server, headerPrefix: string): ServerConfig {
  const { address } = server;
  const headers = Object.entries(pod.env)
    .filter(([name]) => name.startsWith(headerPrefix))
    .map(
      ([name, value = '']) =>
        [name.slice(headerPrefix.length).toLowerCase(), new Secret(value.trim())] as const,
    );
  return {
    uri: address,
    cluster: { addresses: [address], family: 'all', authority: address },
    credentials: { type: 'tls_context', tls: tlsOf(server), verifiesTarget: false },
    metadata: [
      ['authorization', { reveal: () => `Bearer ${readToken(pod.mounts.token)}` }],
      ['clusterid', new Secret(pod.clusterId)],
      ...headers,
    ],
    channelOptions: KEEPALIVE,
    apiType: 'DELTA_GRPC',
    nodeOnFirstMessageOnly: true,
    features: BOOTSTRAP_FEATURES,
    advise({ connected, code }) {
      if (!connected) {
        const roots = server.rootsFile ?? "the system's store";
        return (
          `Check that istiod is running, and its address (${server.setting}). Its certificate ` +
          `must be for ${server.name}, under a root in ${roots}`
        );
      }
      if (code === status.UNAUTHENTICATED) return explainRefusal(pod);
      if (code !== status.PERMISSION_DENIED) return undefined;
      return "Check that POD_NAMESPACE and SERVICE_ACCOUNT are the pod's own";
    },
  };
}

function tlsOf({ name, rootsFile }: Server): UpstreamTls {
  const matcher = { kind: 'exact', value: name, ignoreCase: false } as const;
  return {
    identity: undefined,
    trust: {
      roots: rootsFile ? { kind: 'file', path: rootsFile } : { kind: 'system' },
      names: [{ type: isIP(name) ? 'IP_ADDRESS' : 'DNS', matcher }],
    },
    minVersion: 'TLSv1.2',
    maxVersion: 'TLSv1.3',
    alpn: [],
    sni: isIP(name) ? '' : name,
    sniFromHost: false,
    verifiesSni: false,
  };
}

/** istiod gives no reason for refusing a token, but the token's own claims often show one. */
function explainRefusal({ mounts, clusterId }: Pod): string {
  const subject = `The token in ${mounts.token}`;
  let claims: ReturnType<typeof claimsOf>;
  try {
    claims = claimsOf(readToken(mounts.token));
  } catch (error) {
    return `Since then, ${messageOf(error)}: ${TOKEN_FIX}`;
  }
  if (!claims) return `${subject} is not a JWT: ${TOKEN_FIX}`;
  const expiry = typeof claims.exp === 'number' ? new Date(claims.exp * 1000) : undefined;
  if (expiry && expiry.getTime() <= Date.now()) {
    return (
      `${subject} expired at ${expiry.toJSON()}. The kubelet renews a projected token unless it ` +
      'is mounted with subPath, so mount its whole volume at /var/run/secrets/tokens'
    );
  }
  const audiences = [claims.aud].flat().filter(audience => typeof audience === 'string');
  if (!audiences.includes(AUDIENCE)) {
    return `${subject} is for the audience ${listSome(audiences, quote) || 'of nobody'}: ${TOKEN_FIX}`;
  }
  return (
    `${subject} looks right, so check that ISTIO_META_CLUSTER_ID, which is ${quote(clusterId)}, ` +
    "is istiod's name for this cluster, and that the pod still exists. istiod's log has the reason"
  );
}
