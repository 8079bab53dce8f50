'use strict';

const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsChannelCredentials } = require('xds-mesh');
const { DEFAULT_PATH } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { startIstio } = require('../support/istio');
const { testBothVariants } = require('../support/mesh');

const { status } = grpc;
const [V1, V2, V3] = ['orders-v1', 'orders-v2', 'orders-v3'];

/** The Service `orders` in one phase of the recording, with its first `backend` and a `caller`. */
async function startOrders(t, apiType, phase, options) {
  const istio = await startIstio(t, apiType, { orders: phase }, options);
  const caller = istio.dial('orders.shop.svc.cluster.local:7070');
  return { ...istio, backend: istio.backends[V1], caller };
}

testBothVariants(t, 'subsets are chosen by header and by weight', async (t, apiType) => {
  const { caller } = await startOrders(t, apiType, 'canary');
  t.strictSame(await caller.tally(10, { metadata: { user: 'tester' } }), { [V3]: 10 });
  const { [V1]: v1, [V2]: v2 } = await caller.tally(200);
  t.equal(v1 + v2, 200);
  t.ok(v2 > 18 && v2 < 62, `${v2} is within four standard deviations of 40`);
});

testBothVariants(t, 'the default route retries UNAVAILABLE twice', async (t, apiType) => {
  const { caller, backend } = await startOrders(t, apiType, 'default');
  backend.failWith(status.UNAVAILABLE, { times: 2 });
  t.equal(await caller.whoAnswers(), V1);
  backend.failWith(status.UNAVAILABLE);
  t.equal((await caller.failure()).code, status.UNAVAILABLE);
  t.equal(backend.calls.length, 6);
  backend.failWith(status.INTERNAL);
  await caller.failure();
  t.equal(backend.calls.length, 7, 'and nothing else');
});

testBothVariants(t, "a route's timeout ends a call, and zero means none", async (t, apiType) => {
  const { caller, backend } = await startOrders(t, apiType, 'timeout-and-faults');
  await caller.whoAnswers({ timeoutMs: Infinity });
  t.equal(backend.lastCall.deadline, Infinity);
  backend.hold();
  const { code } = await caller.failure({ metadata: { hurry: 'yes' }, timeoutMs: Infinity });
  t.equal(code, status.DEADLINE_EXCEEDED);
});

testBothVariants(t, 'faults abort and delay the calls of their own route', async (t, apiType) => {
  const { caller, backend } = await startOrders(t, apiType, 'timeout-and-faults');
  t.equal(await caller.whoAnswers(), V1);
  const codeOf = async (fault, timeoutMs) =>
    (await caller.failure({ metadata: { fault }, timeoutMs })).code;
  t.equal(await codeOf('grpc'), status.NOT_FOUND);
  t.equal(await codeOf('http'), status.PERMISSION_DENIED);
  t.equal(await codeOf('delay', 100), status.DEADLINE_EXCEEDED);
  t.equal(backend.calls.length, 1);
});

testBothVariants(t, 'round robin takes turns', async (t, apiType) => {
  const { caller } = await startOrders(t, apiType, 'round-robin');
  await caller.untilAnswers([V1, V2, V3]);
  t.strictSame(await caller.tally(30), { [V1]: 10, [V2]: 10, [V3]: 10 });
});

testBothVariants(t, 'LEAST_REQUEST spares a busy backend', async (t, apiType) => {
  const { caller, backend: busy } = await startOrders(t, apiType, 'least-request');
  await caller.untilAnswers([V1, V2, V3]);
  busy.hold();
  for (let i = 0; i < 120; i++) {
    const held = busy.heldCalls;
    const call = caller.call();
    await until(() => call.settled || busy.heldCalls > held);
  }
  t.ok(busy.heldCalls < 27, `${busy.heldCalls} of 120, where a ninth is expected`);
});

for (const lb of ['ring-hash', 'maglev']) {
  testBothVariants(t, `${lb} keeps each header value on one backend`, async (t, apiType) => {
    const { caller } = await startOrders(t, apiType, lb);
    const owners = async () => {
      const users = Array.from({ length: 30 }, (_, i) => `user-${i}`);
      return Promise.all(users.map(user => caller.whoAnswers({ metadata: { user } })));
    };
    const first = await owners();
    t.strictSame(await owners(), first);
    t.ok(new Set(first).size > 1);
  });
}

t.test('a hash on the source address keeps a process on one endpoint', async t => {
  const { caller } = await startOrders(t, 'GRPC', 'source-hash');
  t.strictSame(Object.values(await caller.tally(20)), [20]);
});

testBothVariants(t, 'http2MaxRequests caps the calls in flight', async (t, apiType) => {
  const { caller, backend } = await startOrders(t, apiType, 'two-requests');
  backend.hold();
  const held = [caller.whoAnswers(), caller.whoAnswers()];
  await until(() => backend.heldCalls === 2);
  t.equal((await caller.failure()).code, status.UNAVAILABLE);
  backend.release();
  t.strictSame(await Promise.all(held), [V1, V1]);
});

testBothVariants(t, 'a session cookie keeps calls on one backend', async (t, apiType) => {
  const { caller } = await startOrders(t, apiType, 'session');
  await caller.untilAnswers([V1, V2, V3]);
  const same = bytes => bytes;
  let headers;
  const name = await new Promise((resolve, reject) => {
    caller.client
      .makeUnaryRequest(DEFAULT_PATH, same, String, Buffer.alloc(0), (error, reply) =>
        error ? reject(error) : resolve(reply),
      )
      .on('metadata', metadata => (headers = metadata));
  });
  const [cookie] = headers.get('set-cookie')[0].split(';');
  t.strictSame(await caller.tally(10, { metadata: { cookie } }), { [name]: 10 });
});

testBothVariants(t, 'calls leave the nearest zone only while it is down', async (t, apiType) => {
  const { caller, services, istiod, backend: near } = await startOrders(t, apiType, 'two-zones');
  t.strictSame(await caller.tally(10), { [V1]: 10 });
  services.orders = 'far-zone';
  istiod.push();
  await caller.untilAnswers(V2);
  services.orders = 'two-zones';
  istiod.push();
  await caller.untilAnswers(V1);
  await near.stop();
  await caller.untilAnswers(V2);
});

testBothVariants(
  t,
  "ISTIO_MUTUAL uses the agent's files, and checks the service account",
  async (t, apiType) => {
    const ca = createAuthority();
    const accountOf = name => ca.issue({ uri: [`spiffe://cluster.local/ns/shop/sa/${name}`] });
    const { cert, key } = accountOf('orders');
    const pairs = [{ cert_chain: Buffer.from(cert), private_key: Buffer.from(key) }];
    const services = { orders: 'mutual-tls', billing: 'mutual-tls' };
    const { dial, istiod } = await startIstio(t, apiType, services, {
      credentials: grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), pairs, true),
      identity: { ...accountOf('front'), roots: ca.cert },
    });
    const credentials = new XdsChannelCredentials(grpc.credentials.createInsecure());
    t.equal(await dial('orders:7070', { credentials }).whoAnswers(), V1);
    t.match(
      (await dial('billing:7070', { credentials }).failure()).details,
      /it has URI ".*sa.orders"; expected ".*sa.billing"/,
    );
    t.strictSame(istiod.nacks, []);
  },
);

t.test(
  'ISTIO_MUTUAL with no certificate provider leaves the last good cluster serving',
  async t => {
    const edit = bootstrap => delete bootstrap.certificate_providers;
    const { caller, services, istiod, warnings } = await startOrders(t, 'GRPC', 'default', {
      edit,
    });
    await caller.whoAnswers();
    services.orders = 'mutual-tls';
    istiod.push();
    await until(() => istiod.nacks[0]);
    t.match(warnings.at(-1), /transport_socket.*the last good version is still in use/);
    t.equal(await caller.whoAnswers(), V1);
  },
);
