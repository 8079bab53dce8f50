// What `demo` shows, from start to finish.
import { setTimeout as sleep } from 'node:timers/promises';
import type { MeshDispatcher } from '../../http';
import type { XdsClient } from '../../index';
import { type ControlPlane, listener, routes, withTtl } from '../../testing';
import { grpcCaller } from './grpc';
import { httpCaller } from './http';
import type { Screen } from './screen';
import type { Caller, Tally, Traffic } from './traffic';

const FRAME_MS = 50;
const TTL_MS = 1500;
const HEARTBEAT_MS = 300;
/** Enough for an even split to show on a slow machine. */
const MIN_REQUESTS = 40;
export const CANARY = ['v1', 'v2'];

interface Stage {
  readonly controlPlane: ControlPlane;
  readonly xds: XdsClient;
  readonly screen: Screen;
  readonly signal: AbortSignal;
  readonly dispatcher: MeshDispatcher;
  /** Starts calls. They are stopped when the demo ends. */
  dial(caller: Caller): Traffic;
}

export async function perform(stage: Stage): Promise<void> {
  const { controlPlane, screen } = stage;
  await controlPlane.push(listener('orders'), routes('orders', 'v1'));
  const orders = stage.dial(grpcCaller('xds:///orders'));
  await canary(stage, orders);
  await outage(stage, orders);
  await temporaryRoute(stage);
  await web(stage, orders);
  await orders.stop();

  const { calls, failed, firstFailure } = orders.total;
  screen.heading(`${calls} calls to xds:///orders from start to finish, ${failed} failed.`);
  if (firstFailure) throw new Error(`a call to xds:///orders failed: ${firstFailure.message}`);
}

async function canary(stage: Stage, orders: Traffic): Promise<void> {
  stage.screen.heading('1. A canary: xds:///orders moves from v1 to v2');
  for (const [v1, v2, durationMs] of [
    [100, 0, 1200],
    [90, 10, 2000],
    [0, 100, 1200],
  ] as const) {
    const weights = Object.entries({ v1, v2 }).filter(([, weight]) => weight > 0);
    await stage.controlPlane.push(routes('orders', Object.fromEntries(weights)));
    // An ACK does not wait for the clusters that the new routes name; a snapshot does.
    for (;;) {
      const { clusters } = await stage.xds.ready('orders', { signal: stage.signal });
      if (clusters.size === weights.length && weights.every(([name]) => clusters.has(name))) break;
      await sleep(5, undefined, { signal: stage.signal });
    }
    await show(stage, `${v1}/${v2}`, CANARY, orders, after(durationMs));
  }
}

async function outage(stage: Stage, orders: Traffic): Promise<void> {
  const { controlPlane, screen } = stage;
  screen.heading('2. An outage: the control plane stops, and the last routes keep serving');
  await controlPlane.stop();
  await show(stage, 'stopped', CANARY, orders, after(1800));
  await controlPlane.restart();
  const shown = after(800);
  await show(stage, 'restarted', CANARY, orders, () => shown() && controlPlane.streamCount > 0);
}

async function temporaryRoute(stage: Stage): Promise<void> {
  const { controlPlane, screen } = stage;
  screen.heading(`3. A temporary route: xds:///preview goes to v3, with a ${seconds(TTL_MS)} TTL`);
  controlPlane.setHeartbeats(HEARTBEAT_MS);
  await controlPlane.push(listener('preview'), withTtl(routes('preview', 'v3'), TTL_MS));
  const preview = stage.dial(grpcCaller('xds:///preview'));
  await show(stage, 'renewed', ['v3'], preview, after(TTL_MS + HEARTBEAT_MS));

  controlPlane.setHeartbeats(undefined);
  const lastRenewal = performance.now();
  await controlPlane.heartbeat();
  await show(stage, 'not renewed', ['v3'], preview, () => preview.total.failed > 0);
  const { at = 0, message } = preview.total.firstFailure ?? {};
  // Timers may fire a millisecond or two early.
  if (at - lastRenewal < TTL_MS - 5) {
    throw new Error(`a call to xds:///preview failed before its route had lapsed: ${message}`);
  }
  const lapsed = await show(stage, 'lapsed', ['v3'], preview, after(600));
  await preview.stop();
  if (lapsed.answers.size > 0) throw new Error('xds:///preview answered after its route lapsed');
  screen.note(`As intended, calls fail from ${seconds(at - lastRenewal)} after the last renewal:`);
  screen.note(String(message));
}

async function web(stage: Stage, orders: Traffic): Promise<void> {
  const { controlPlane, screen } = stage;
  screen.heading("4. HTTP beside gRPC: the same client splits fetch('http://shop/') evenly");
  await controlPlane.push(listener('shop'), routes('shop', { 'web-v1': 1, 'web-v2': 1 }));
  const shop = stage.dial(httpCaller('http://shop/', stage.dispatcher));
  const meanwhile = orders.count();
  const shown = after(1200);
  await show(stage, 'HTTP', CANARY, shop, () => shown() && shop.total.calls >= MIN_REQUESTS);
  screen.finish('gRPC', CANARY, meanwhile);
  await shop.stop();
  const { firstFailure } = shop.total;
  if (firstFailure) throw new Error(`a request to http://shop/ failed: ${firstFailure.message}`);
}

/** Counts calls on one row until `done`. */
async function show(
  { screen, signal }: Stage,
  label: string,
  backends: readonly string[],
  traffic: Traffic,
  done: () => boolean,
): Promise<Tally> {
  const tally = traffic.count();
  while (!done() && !signal.aborted) {
    screen.update(label, backends, tally);
    await sleep(FRAME_MS);
  }
  screen.finish(label, backends, tally);
  signal.throwIfAborted();
  return tally;
}

function after(durationMs: number): () => boolean {
  const end = performance.now() + durationMs;
  return () => performance.now() >= end;
}

const seconds = (ms: number): string => `${(ms / 1000).toFixed(1)} s`;
