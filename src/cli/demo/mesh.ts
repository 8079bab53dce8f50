import { MeshDispatcher } from '../../http';
import { register, XdsClient } from '../../index';
import { ControlPlane } from '../../testing';
import type { Variant } from '../../testing/protocol';

interface Closable {
  close(): unknown;
}

/** The demo's control plane, and one client of it for gRPC and HTTP alike. */
export interface DemoMesh {
  readonly controlPlane: ControlPlane;
  readonly xds: XdsClient;
  readonly dispatcher: MeshDispatcher;
  /** Closes `part` when the demo ends. The parts that were kept last are closed first. */
  readonly keep: <T extends Closable>(part: T) => T;
}

export async function withMesh(
  apiType: Variant,
  work: (mesh: DemoMesh) => Promise<void>,
): Promise<void> {
  const parts: Closable[] = [];
  const keep = <T extends Closable>(part: T): T => (parts.unshift(part), part);
  try {
    const controlPlane = keep(await ControlPlane.start());
    const bootstrap = controlPlane.bootstrap({ apiType, node: { id: 'demo' } });
    // The faults are meant, and their warnings would break up the output.
    const xds = keep(new XdsClient({ bootstrap, logger: { warn: () => undefined } }));
    register({ client: xds });
    const dispatcher = new MeshDispatcher({ client: xds });
    keep({ close: () => dispatcher.destroy() });
    await work({ controlPlane, xds, dispatcher, keep });
  } finally {
    for (const part of parts) await part.close();
  }
}
