// What `demo --ui` shows, round and round.
import {
  cluster,
  type ControlPlane,
  endpoints,
  listener,
  route,
  routes,
  withTtl,
} from '../../testing';
import type { CleanUps } from './client';
import { startGrpcBackend } from './grpc';
import { startHttpBackend } from './http';
import type { Backend } from './traffic';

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

export type Scene = readonly [caption: string, start: () => unknown];

/** Starts the backends, and gives the control plane its first configuration. */
export async function setScenes(controlPlane: ControlPlane, cleanUps: CleanUps): Promise<Scene[]> {
  const kept = async (starting: Promise<Backend>): Promise<Backend> => {
    const backend = await starting;
    cleanUps.push(() => backend.close());
    return backend;
  };
  const zones = (...backends: Backend[]): { backends: Backend[]; region: string; zone: string }[] =>
    backends.map((backend, i) => ({ backends: [backend], region: 'eu', zone: 'abc'.charAt(i) }));
  let isFailing = false;
  const v1 = zones(await kept(startGrpcBackend('v1')), await kept(startGrpcBackend('v1')));
  const v2 = zones(await kept(startGrpcBackend('v2')));
  const web = zones(
    await kept(startHttpBackend('web')),
    await kept(startHttpBackend('web', () => isFailing)),
  );
  const assets = zones(await kept(startHttpBackend('assets')));

  const split = (percent: number): Promise<unknown> =>
    controlPlane.push(routes('orders', { 'orders-v1': 100 - percent, 'orders-v2': percent }));
  controlPlane.setHeartbeats(HEARTBEAT_MS);
  await split(10);
  await controlPlane.push(
    [listener('orders'), listener('shop')],
    withTtl(
      routes('shop', [route('assets', { match: { prefix: '/assets/' } }), route('web')]),
      TTL_MS,
    ),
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
