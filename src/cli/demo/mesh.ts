import { MeshDispatcher } from '../../http';
import { register, XdsClient } from '../../index';
import type { ControlPlane } from '../../testing';
import type { Variant } from '../../testing/protocol';

/** To be run last first. */
export type CleanUps = (() => unknown)[];

/** One client of the demo's control plane, for gRPC and HTTP alike. */
export function joinMesh(
  controlPlane: ControlPlane,
  apiType: Variant,
  cleanUps: CleanUps,
): { xds: XdsClient; dispatcher: MeshDispatcher } {
  const xds = new XdsClient({
    bootstrap: controlPlane.bootstrap({ apiType, node: { id: 'demo' } }),
    // The faults are meant, and their warnings would break up the output.
    logger: { warn: () => undefined },
  });
  cleanUps.push(() => xds.close());
  register({ client: xds });
  const dispatcher = new MeshDispatcher({ client: xds });
  cleanUps.push(() => dispatcher.destroy());
  return { xds, dispatcher };
}
