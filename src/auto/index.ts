// `node -r xds-mesh/auto app.js` does for a process what redirection to a sidecar does for a pod.
import { writeSync } from 'node:fs';
import { isMainThread } from 'node:worker_threads';
import { setJoined } from '../client/default-client';
import type { ProcessStatus } from '../istio/status/process';
import { lazy } from '../util/descriptors';
import { XdsError } from '../util/errors';
import { findMesh } from './find-mesh';
import { routeGrpc } from './grpc';
import { forwardReferences } from './references';
import { passOn } from './inheritance';
import { captureServers } from './servers';
import { readSettings } from './settings';
import { captureSockets } from './sockets';

/** Every copy of this package knows it, so that only the first to load patches anything. */
const JOINED = Symbol.for('xds-mesh.auto');
const OLDEST_NODE = '20.18.1';

/** Bun and Deno claim a version of Node, but their own clients and servers go round `node:net`. */
function checkRuntime(): void {
  const { bun, deno, node } = process.versions;
  const isOld = node.localeCompare(OLDEST_NODE, 'en', { numeric: true }) < 0;
  const runtime = bun ? 'Bun' : deno ? 'Deno' : isOld && `Node ${node}`;
  if (!runtime) return;
  const problem = `traffic cannot be captured on ${runtime}: use Node ${OLDEST_NODE} or later`;
  throw new XdsError('BOOTSTRAP_INVALID', problem);
}

function join(): void {
  checkRuntime();
  const found = findMesh();
  const settings = readSettings(found.pod?.annotations, found.status?.statsPort);
  // It is a function, which makes the client when something first needs it.
  const mesh = lazy(() => {
    const made = found.create({ skipFilters: settings.skipFilters });
    status?.joined(made);
    return made;
  });
  const { statusPorts } = settings;
  const status: ProcessStatus | undefined =
    found.status &&
    statusPorts &&
    (require('./status') as typeof import('./status')).serveStatus(
      found.status.pod,
      statusPorts,
      mesh,
    );
  setJoined(mesh);
  captureSockets(mesh, settings.outbound);
  forwardReferences();
  routeGrpc(mesh, settings.outbound);
  captureServers(mesh, settings.inbound, found.sidecarAddress, status);
  passOn();
}

if (!(JOINED in globalThis)) {
  try {
    join();
  } catch (error) {
    // A worker's error goes to the code that started it. An operator needs no stack.
    if (!(error instanceof XdsError) || !isMainThread) throw error;
    writeSync(process.stderr.fd, `xds-mesh/auto cannot start: ${error.message}\n`);
    process.exit(1);
  }
  Object.defineProperty(globalThis, JOINED, { value: true });
}
