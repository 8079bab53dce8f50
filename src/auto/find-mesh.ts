// Which mesh the environment names.
import { loadBootstrap } from '../bootstrap';
import { agentConfigOf } from '../bootstrap/istio-agent';
import { meshOf } from '../client/base-client';
import type { Mesh } from '../client/mesh';
import { createXdsMesh } from '../client/xds-provider';
import { hasMounts, mountsOf } from '../istio/mounts';
import type { Pod } from '../istio/pod';
import type { StatusPod } from '../istio/status/settings';
import { XdsError } from '../util/errors';
import { Log } from '../util/log';
import { sidecarAddress } from '../util/protocol';

const XDS = ['GRPC_XDS_BOOTSTRAP', 'GRPC_XDS_BOOTSTRAP_CONFIG'];
const LINKERD = ['DESTINATION', 'POLICY', 'IDENTITY'].map(
  controller => `LINKERD2_PROXY_${controller}_SVC_ADDR`,
);

const ENVOY_PROMETHEUS_PORT = 15090;

interface FoundMesh {
  /** It is set if the mesh is Istio, found by its mounts. */
  readonly pod?: Pod;
  /** It is set if the process is to answer on an Istio proxy's status ports. */
  readonly status?: { readonly pod: StatusPod; readonly statsPort?: number } | undefined;
  /** The pod's address, if the process is to stand in for an Istio sidecar by either way. */
  readonly sidecarAddress?: string | undefined;
  create(options: { readonly skipFilters: readonly string[] }): Mesh;
}

/** An agent that has the usual port for metrics fetches them from its Envoy's, and merges them. */
function statusBesideAgent(
  ip: string,
  metadata: Record<string, unknown> = {},
): FoundMesh['status'] {
  const agent = agentConfigOf(metadata);
  if (!agent) return undefined;
  const [name, namespace] = [String(metadata.NAME), String(metadata.NAMESPACE)];
  const pod = { ip, name, namespace, env: process.env };
  const statsPort = Number(metadata.ENVOY_PROMETHEUS_PORT) || ENVOY_PROMETHEUS_PORT;
  return agent.hasStatusPort ? { pod, statsPort } : { pod };
}

/**
 * Checks the mesh's settings now, and throws an XdsError if they are missing or unusable. The client
 * is made on first use, since it may report to its control plane or open a port as soon as it exists,
 * and tools such as npm load us too.
 */
export function findMesh(): FoundMesh {
  const [xds, linkerd] = [XDS, LINKERD].map(names => names.find(name => process.env[name]));
  if (xds && linkerd) {
    const problem = `${xds} and ${linkerd} name two meshes, and a process can join only one`;
    throw new XdsError('BOOTSTRAP_INVALID', problem);
  }
  const log = new Log();
  if (xds) {
    const bootstrap = loadBootstrap(undefined, log);
    const address = bootstrap.envoy && sidecarAddress(bootstrap.node.id);
    return {
      sidecarAddress: address,
      status: address ? statusBesideAgent(address, bootstrap.node.metadata) : undefined,
      create: options => createXdsMesh(bootstrap, options, log),
    };
  }
  if (linkerd) {
    const options = { env: { ...process.env } };
    (require('../linkerd/config') as typeof import('../linkerd/config')).readConfig(options);
    return {
      create() {
        const { LinkerdClient } =
          require('../linkerd/client') as typeof import('../linkerd/client');
        return meshOf(new LinkerdClient(options));
      },
    };
  }
  if (hasMounts(process.env)) {
    const pod = (require('../istio/pod') as typeof import('../istio/pod')).readPod(process.env);
    return {
      pod,
      status: { pod },
      sidecarAddress: pod.ip,
      create(options) {
        const { createIstioMesh } =
          require('../istio/provider') as typeof import('../istio/provider');
        return createIstioMesh(pod, options, log);
      },
    };
  }
  const problem =
    `the environment names no mesh: none of ${[...XDS, ...LINKERD].join(', ')} is set, and ` +
    `the pod has none of Istio's mounts, such as ${mountsOf(process.env).token}`;
  throw new XdsError('BOOTSTRAP_MISSING', problem);
}
