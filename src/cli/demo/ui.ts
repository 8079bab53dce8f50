// `demo --ui`: a small mesh that keeps changing, and the admin page to watch it on.
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { createAdminHandler } from '../../admin';
import { ControlPlane } from '../../testing';
import type { Variant } from '../../testing/protocol';
import { messageOf } from '../../util/errors';
import { untilInterrupted } from '../interrupt';
import { type CleanUps, joinMesh } from './client';
import { grpcCaller } from './grpc';
import { httpCaller } from './http';
import { type Scene, setScenes } from './scenes';
import { Screen } from './screen';
import { Traffic } from './traffic';

const SCENE_MS = 7000;

/** Runs until the process is interrupted. */
export async function runDemoUi(
  apiType: Variant,
  { port }: { port: number },
  out: NodeJS.WriteStream,
): Promise<void> {
  const interrupted = untilInterrupted();
  const stopping = new AbortController();
  const cleanUps: CleanUps = [];
  try {
    const controlPlane = await ControlPlane.start();
    cleanUps.push(() => controlPlane.close());
    const scenes = await setScenes(controlPlane, cleanUps);
    const { xds: client, dispatcher } = joinMesh(controlPlane, apiType, cleanUps);

    const server = createServer(createAdminHandler({ client, targets: ['orders'] }));
    await once(server.listen(port, '127.0.0.1'), 'listening').catch((cause: unknown) => {
      throw new Error(`cannot serve the page: ${messageOf(cause)}. Choose another --port.`, {
        cause,
      });
    });
    cleanUps.push(() => server.close().closeAllConnections());
    for (const caller of [grpcCaller('xds:///orders'), httpCaller('http://shop/', dispatcher)]) {
      const traffic = new Traffic(caller);
      cleanUps.push(() => traffic.stop());
    }
    out.write(`The admin page is at http://127.0.0.1:${(server.address() as AddressInfo).port}/\n`);
    out.write('Press Ctrl-C to stop.\n\n');
    await Promise.race([interrupted, play(scenes, new Screen(out), stopping.signal)]);
  } finally {
    stopping.abort();
    for (const cleanUp of cleanUps.reverse()) await cleanUp();
  }
}

async function play(scenes: readonly Scene[], screen: Screen, signal: AbortSignal): Promise<never> {
  for (;;) {
    for (const [caption, start] of scenes) {
      screen.paragraph(caption);
      await Promise.all([start(), sleep(SCENE_MS, undefined, { signal })]);
    }
  }
}
