// Which mesh the environment names.
import { loadBootstrap } from '../bootstrap';
import { meshOf } from '../client/base-client';
import type { Mesh } from '../client/mesh';
import { createXdsMesh } from '../client/xds-provider';
import { lazy } from '../util/descriptors';
import { XdsError } from '../util/errors';
import { Log } from '../util/log';

const XDS = ['GRPC_XDS_BOOTSTRAP', 'GRPC_XDS_BOOTSTRAP_CONFIG'];
const LINKERD = ['DESTINATION', 'POLICY', 'IDENTITY'].map(
  controller => `LINKERD2_PROXY_${controller}_SVC_ADDR`,
);

/**
 * Checks the mesh's settings now, and throws an XdsError if they are missing or unusable. The client
 * is made on first use, since it may report to its control plane or open a port as soon as it exists,
 * and tools such as npm load us too.
 */
export function findMesh(skipFilters: readonly string[]): () => Mesh {
  const [xds, linkerd] = [XDS, LINKERD].map(names => names.find(name => process.env[name]));
  if (xds && linkerd) {
    const problem = `${xds} and ${linkerd} name two meshes, and a process can join only one`;
    throw new XdsError('BOOTSTRAP_INVALID', problem);
  }
  if (xds) {
    const log = new Log();
    const bootstrap = loadBootstrap(undefined, log);
    return lazy(() => createXdsMesh(bootstrap, { skipFilters }, log));
  }
  if (linkerd) {
    const options = { env: { ...process.env } };
    (require('../linkerd/config') as typeof import('../linkerd/config')).readConfig(options);
    return lazy(() => {
      const { LinkerdClient } = require('../linkerd/client') as typeof import('../linkerd/client');
      return meshOf(new LinkerdClient(options));
    });
  }
  const problem = `the environment names no mesh: none of ${[...XDS, ...LINKERD].join(', ')} is set`;
  throw new XdsError('BOOTSTRAP_MISSING', problem);
}
