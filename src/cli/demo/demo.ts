// What `demo` shows, from start to finish.
import { cluster, endpoints, listener, routes, withTtl } from '../../testing';
import type { Variant } from '../../testing/protocol';
import { variantOf } from '../terminal';
import { unchangedApp } from './auto';
import { withMesh } from './mesh';
import { Screen } from './screen';
import { after, type Demo, show, until } from './stage';
import { grpcCaller, startGrpcBackend, Traffic } from './traffic';

/** It ends a demo that hangs. One that works takes under 20 s, unless the machine is very busy. */
const TIME_LIMIT_MS = 60_000;
const TTL_MS = 1500;
const HEARTBEAT_MS = 300;
const CANARY = ['v1', 'v2'];

/** Rejects if a call that should succeed fails, or if the mesh does not do as it was told. */
export async function runDemo(apiType: Variant, out: NodeJS.WriteStream): Promise<void> {
  const signal = AbortSignal.timeout(TIME_LIMIT_MS);
  const screen = new Screen(out);
  await withMesh(apiType, mesh => perform({ ...mesh, screen, signal }, apiType)).catch(
    (cause: unknown) => {
      if (!signal.aborted) throw cause;
      throw new Error(`the demo did not finish within ${TIME_LIMIT_MS / 1000} s`, { cause });
    },
  );
}

async function perform(demo: Demo, apiType: Variant): Promise<void> {
  const { controlPlane, screen, keep } = demo;
  // Closing it releases any push that still waits for a reply.
  demo.signal.addEventListener('abort', () => void controlPlane.close());
  screen.paragraph(
    `Real traffic with no sidecar, all on this machine, under a control plane on ` +
      `${controlPlane.address} (ADS, ${variantOf(apiType)}).`,
  );
  await unchangedApp(demo, apiType);

  for (const name of [...CANARY, 'v3']) {
    await controlPlane.push(cluster(name), endpoints(name, [keep(await startGrpcBackend(name))]));
  }
  await controlPlane.push(listener('orders'), routes('orders', 'v1'));
  const orders = keep(new Traffic(grpcCaller('xds:///orders')));
  await canary(demo, orders);
  await outage(demo, orders);
  await temporaryRoute(demo);
  await orders.close();

  const { calls, failed, firstFailure } = orders.total;
  screen.heading(`${calls} calls to xds:///orders from start to finish, ${failed} failed.`);
  if (firstFailure) throw new Error(`a call to xds:///orders failed: ${firstFailure.message}`);
}

async function canary(demo: Demo, orders: Traffic): Promise<void> {
  demo.screen.heading('2. A canary, through the library: xds:///orders moves from v1 to v2');
  for (const [v1, v2, durationMs] of [
    [100, 0, 800],
    [90, 10, 1600],
    [0, 100, 800],
  ] as const) {
    const weights = Object.entries({ v1, v2 }).filter(([, weight]) => weight > 0);
    await demo.controlPlane.push(routes('orders', Object.fromEntries(weights)));
    // An ACK does not wait for the clusters that the new routes name; a snapshot does.
    await until(demo, async () => {
      const { clusters } = await demo.xds.ready('orders', { signal: demo.signal });
      return clusters.size === weights.length && weights.every(([name]) => clusters.has(name));
    });
    await show(demo, `${v1}/${v2}`, CANARY, orders, after(durationMs));
  }
}

async function outage(demo: Demo, orders: Traffic): Promise<void> {
  const { controlPlane, screen } = demo;
  screen.heading('3. An outage: the control plane stops, and the last routes keep serving');
  await controlPlane.stop();
  await show(demo, 'stopped', CANARY, orders, after(1200));
  await controlPlane.restart();
  const shown = after(800);
  await show(demo, 'restarted', CANARY, orders, () => shown() && controlPlane.streamCount > 0);
}

async function temporaryRoute(demo: Demo): Promise<void> {
  const { controlPlane, screen } = demo;
  screen.heading(`4. A temporary route: xds:///preview goes to v3, with a ${seconds(TTL_MS)} TTL`);
  controlPlane.setHeartbeats(HEARTBEAT_MS);
  await controlPlane.push(listener('preview'), withTtl(routes('preview', 'v3'), TTL_MS));
  const preview = demo.keep(new Traffic(grpcCaller('xds:///preview')));
  await show(demo, 'renewed', ['v3'], preview, after(TTL_MS + HEARTBEAT_MS));

  controlPlane.setHeartbeats(undefined);
  const lastRenewal = performance.now();
  await controlPlane.heartbeat();
  await show(demo, 'not renewed', ['v3'], preview, () => preview.total.failed > 0);
  const { at = 0, message } = preview.total.firstFailure ?? {};
  // Timers may fire a millisecond or two early.
  if (at - lastRenewal < TTL_MS - 5) {
    throw new Error(`a call to xds:///preview failed before its route had lapsed: ${message}`);
  }
  const lapsed = await show(demo, 'lapsed', ['v3'], preview, after(600));
  await preview.close();
  if (lapsed.answers.size > 0) throw new Error('xds:///preview answered after its route lapsed');
  screen.note(`As intended, calls fail from ${seconds(at - lastRenewal)} after the last renewal:`);
  screen.note(String(message));
}

const seconds = (ms: number): string => `${(ms / 1000).toFixed(1)} s`;
