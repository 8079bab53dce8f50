// `demo --ui`: a small mesh that keeps changing, and the admin page to watch it on.
import { setTimeout as sleep } from 'node:timers/promises';
import { createAdminHandler } from '../../admin';
import { cluster, endpoints, listener, type Locality, route, routes, withTtl } from '../../testing';
import type { Variant } from '../../testing/protocol';
import { messageOf } from '../../util/errors';
import { untilInterrupted } from '../terminal';
import { type DemoMesh, withMesh } from './mesh';
import { Screen } from './screen';
import {
  type Backend,
  grpcCaller,
  httpCaller,
  listen,
  startGrpcBackend,
  startHttpBackend,
  Traffic,
} from './traffic';

const SCENE_MS = 7000;
const TTL_MS = 30_000;
const HEARTBEAT_MS = 10_000;
const OUTLIER_DETECTION = {
  interval: '1s',
  base_ejection_time: '8s',
  max_ejection_time: '8s',
  max_ejection_percent: 50,
  failure_percentage_threshold: 50,
  failure_percentage_minimum_hosts: 2,
  failure_percentage_request_volume: 5,
  enforcing_failure_percentage: 100,
};

type Scene = readonly [caption: string, start: () => unknown];

/** Runs until the process is interrupted. */
export async function runDemoUi(
  apiType: Variant,
  { port }: { port: number },
  out: NodeJS.WriteStream,
): Promise<void> {
  const interrupted = untilInterrupted();
  await withMesh(apiType, async mesh => {
    const { xds: client, dispatcher, keep } = mesh;
    const scenes = await setScenes(mesh);
    const handler = createAdminHandler({ client, targets: ['orders'] });
    const page = await listen(handler, port).then(keep, (cause: unknown) => {
      const problem = `cannot serve the page: ${messageOf(cause)}. Choose another --port.`;
      throw new Error(problem, { cause });
    });
    keep(new Traffic(grpcCaller('xds:///orders')));
    keep(new Traffic(httpCaller('http://shop/', dispatcher)));
    const stopping = new AbortController();
    keep({ close: () => stopping.abort() });
    out.write(`The admin page is at http://${page.address}/\nPress Ctrl-C to stop.\n\n`);
    await Promise.race([interrupted, play(scenes, new Screen(out), stopping.signal)]);
  });
}

async function play(scenes: readonly Scene[], screen: Screen, signal: AbortSignal): Promise<never> {
  for (;;) {
    for (const [caption, start] of scenes) {
      screen.paragraph(caption);
      await Promise.all([start(), sleep(SCENE_MS, undefined, { signal })]);
    }
  }
}

/** Starts the backends, and gives the control plane its first configuration. */
async function setScenes({ controlPlane, keep }: DemoMesh): Promise<Scene[]> {
  const zones = async (...starting: Promise<Backend>[]): Promise<Locality[]> => {
    const backends = await Promise.all(starting.map(each => each.then(keep)));
    return backends.map((each, i) => ({ backends: [each], region: 'eu', zone: 'abc'.charAt(i) }));
  };
  let isFailing = false;
  const v1 = await zones(startGrpcBackend('v1'), startGrpcBackend('v1'));
  const v2 = await zones(startGrpcBackend('v2'));
  const flaky = startHttpBackend('web', { isFailing: () => isFailing });
  const web = await zones(startHttpBackend('web'), flaky);
  const assets = await zones(startHttpBackend('assets'));
  const shop = routes('shop', [route('assets', { match: { prefix: '/assets/' } }), route('web')]);

  const split = (percent: number): Promise<unknown> =>
    controlPlane.push(routes('orders', { 'orders-v1': 100 - percent, 'orders-v2': percent }));
  controlPlane.setHeartbeats(HEARTBEAT_MS);
  await split(10);
  await controlPlane.push(
    [listener('orders'), listener('shop'), withTtl(shop, TTL_MS)],
    [cluster('orders-v1'), endpoints('orders-v1', v1)],
    [cluster('orders-v2'), endpoints('orders-v2', v2)],
    [cluster('web', { outlier_detection: OUTLIER_DETECTION }), endpoints('web', web)],
    [cluster('assets'), endpoints('assets', assets)],
  );
  return [
    ['A canary: orders-v2 gets 10% of the calls to xds:///orders.', () => split(10)],
    ['The canary grows to 30%.', () => split(30)],
    [
      'The control plane lists an endpoint of orders-v2 twice. The update is rejected.',
      () => controlPlane.push(endpoints('orders-v2', [...v2, ...v2])),
    ],
    ['An endpoint of web answers with 503, and is ejected.', () => (isFailing = true)],
    [
      'Both are put right.',
      () => {
        isFailing = false;
        return controlPlane.push(endpoints('orders-v2', v2));
      },
    ],
    [
      'The control plane stops. Traffic goes on, and the process stays ready.',
      () => controlPlane.stop(),
    ],
    ['The control plane is back.', () => controlPlane.restart()],
  ];
}
