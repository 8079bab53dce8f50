'use strict';

const t = require('tap');
const L = require('../support/linkerd');
const {
  ORDERS,
  call,
  get,
  grpcReporter,
  send,
  startPod,
  until,
} = require('../support/linkerd-server');

const WEB = L.identityOf('web');

async function startTapped(t, limit, options) {
  const env = { TAP_SVC_NAME: L.TAP_IDENTITY, CONTROL_LISTEN_ADDR: '127.0.0.1:0' };
  const policy = { authorizations: [L.authz({ identities: [WEB] })] };
  const pod = await startPod(t, { env, policy, ...options });
  const state = () => pod.client.dump().linkerd.tap;
  const port = Number(state().address.split(':')[1]);
  const tap = await pod.linkerd.tap({ port, identity: ORDERS }, { limit });
  await until(() => state().taps === 1, 'the tap');
  const events = async kind => {
    await tap.ended;
    return tap.events.flatMap(({ http }) => http[kind] ?? []);
  };
  return { pod, tap, events };
}

t.test('a tap sees HTTP requests of both versions, and those that are denied', async t => {
  const { pod, tap, events } = await startTapped(t, 4);
  const one = await pod.exchange(get('/one'));
  const two = await send(await pod.connect(), '/two');
  await pod.exchange(get('/three'), { as: 'cart' });
  await send(await pod.connect({ as: 'cart' }), '/four');
  t.same(
    (await events('requestInit')).map(({ path }) => path),
    ['/one', '/two', '/three', '/four'],
  );
  t.same(
    (await events('responseInit')).map(({ httpStatus }) => httpStatus),
    [200, 200, 403, 403],
  );
  const sizes = (await events('responseEnd')).map(({ responseBytes }) =>
    Number(responseBytes ?? 0),
  );
  t.same(sizes, [one.split('\r\n\r\n')[1].length, two.body.length, 0, 0]);
  t.match(tap.events[0], {
    sourceMeta: { labels: { client_id: WEB, tls: 'true' } },
    destination: { port: pod.port },
  });
});

t.test('a tap sees the status of gRPC calls', async t => {
  const { pod, events } = await startTapped(t, 2, { server: grpcReporter() });
  await call(await pod.connect());
  await call(await pod.connect({ as: 'cart' }));
  t.same(
    (await events('responseEnd')).map(({ eos }) => eos.grpcStatusCode),
    [0, 7],
  );
});
