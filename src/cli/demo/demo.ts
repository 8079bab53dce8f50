import { cluster, ControlPlane, endpoints } from '../../testing';
import type { Variant } from '../../testing/protocol';
import { variantOf } from '../words';
import { CANARY, perform } from './acts';
import { type CleanUps, joinMesh } from './client';
import { startGrpcBackend } from './grpc';
import { startHttpBackend } from './http';
import { Screen } from './screen';
import { type Caller, Traffic } from './traffic';

/** With the deadline of a call in flight and start-up, this keeps the demo under 20 s. */
const TIME_LIMIT_MS = 16_500;
const VERSIONS = ['v1', 'v2', 'v3'];

/** Rejects if a call that should succeed fails, or if the mesh does not do as it was told. */
export async function runDemo(apiType: Variant, out: NodeJS.WriteStream): Promise<void> {
  const signal = AbortSignal.timeout(TIME_LIMIT_MS);
  const cleanUps: CleanUps = [];
  try {
    const controlPlane = await ControlPlane.start();
    cleanUps.push(() => controlPlane.close());
    // Closing it releases any push that still waits for a reply.
    signal.addEventListener('abort', () => void controlPlane.close());
    for (const version of VERSIONS) {
      const backend = await startGrpcBackend(version);
      cleanUps.push(() => backend.close());
      await controlPlane.push(cluster(version), endpoints(version, [backend]));
    }
    for (const version of CANARY) {
      const backend = await startHttpBackend(version);
      cleanUps.push(() => backend.close());
      await controlPlane.push(cluster(`web-${version}`), endpoints(`web-${version}`, [backend]));
    }
    const { xds, dispatcher } = joinMesh(controlPlane, apiType, cleanUps);

    const screen = new Screen(out);
    screen.paragraph(
      `Real gRPC calls and HTTP requests to backends v1, v2 and v3, routed with no sidecar by a ` +
        `control plane on ${controlPlane.address} (ADS, ${variantOf(apiType)}).`,
    );
    const dial = (caller: Caller): Traffic => {
      const traffic = new Traffic(caller);
      cleanUps.push(() => traffic.stop());
      return traffic;
    };
    await perform({ controlPlane, xds, screen, signal, dispatcher, dial });
  } catch (cause) {
    if (!signal.aborted) throw cause;
    throw new Error(`the demo did not finish within ${TIME_LIMIT_MS / 1000} s`, { cause });
  } finally {
    for (const cleanUp of cleanUps.reverse()) await cleanUp();
  }
}
