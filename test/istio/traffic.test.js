'use strict';

const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsChannelCredentials } = require('xds-mesh');
const { DEFAULT_PATH, startBackend, startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { startIstio } = require('../support/istio');
const { testBothVariants } = require('../support/mesh');
const { scratch } = require('../support/scratch');

const { status } = grpc;
const ALWAYS = { numerator: 1_000_000, denominator: 'MILLION' };
const when = (name, exact) => ({ headers: [{ name, string_match: { exact } }] });

/** The service `orders`, with a backend and a subset for each of `versions`. */
async function startOrders(t, apiType, versions, settings, options) {
  const backends = await startBackends(t, ...versions);
  const endpoints = backends.map(backend => ({ backend, version: backend.name }));
  const service = { name: 'orders', port: 7070, endpoints, subsets: versions, ...settings };
  const istio = await startIstio(t, apiType, [service], options);
  return { ...istio, service, backends, caller: istio.dial('orders.shop.svc.cluster.local:7070') };
}

testBothVariants(t, 'subsets are chosen by header and by weight', async (t, apiType) => {
  const { caller } = await startOrders(t, apiType, ['v1', 'v2', 'v3'], {
    routes: [{ match: when('user', 'tester'), to: { v3: 100 } }, { to: { v1: 80, v2: 20 } }],
  });
  t.strictSame(await caller.tally(10, { metadata: { user: 'tester' } }), { v3: 10 });
  const { v1, v2 } = await caller.tally(200);
  t.equal(v1 + v2, 200);
  t.ok(v2 > 18 && v2 < 62, `${v2} is within four standard deviations of 40`);
});

testBothVariants(t, 'the default route retries UNAVAILABLE twice', async (t, apiType) => {
  const { caller, backends } = await startOrders(t, apiType, ['v1']);
  const [backend] = backends;
  backend.failWith(status.UNAVAILABLE, { times: 2 });
  t.equal(await caller.whoAnswers(), 'v1');
  backend.failWith(status.UNAVAILABLE);
  t.equal((await caller.failure()).code, status.UNAVAILABLE);
  t.equal(backend.calls.length, 6);
  backend.failWith(status.INTERNAL);
  await caller.failure();
  t.equal(backend.calls.length, 7, 'and nothing else');
});

testBothVariants(t, "a route's timeout ends a call, and zero means none", async (t, apiType) => {
  const { caller, backends } = await startOrders(t, apiType, ['v1'], {
    routes: [{ match: when('hurry', 'yes'), timeout: '0.050s' }, {}],
  });
  await caller.whoAnswers({ timeoutMs: Infinity });
  t.equal(backends[0].lastCall.deadline, Infinity);
  backends[0].hold();
  const { code } = await caller.failure({ metadata: { hurry: 'yes' }, timeoutMs: Infinity });
  t.equal(code, status.DEADLINE_EXCEEDED);
});

testBothVariants(t, 'faults abort and delay the calls of their own route', async (t, apiType) => {
  const faults = {
    grpc: { abort: { grpc_status: status.NOT_FOUND, percentage: ALWAYS } },
    http: { abort: { http_status: 403, percentage: ALWAYS } },
    delay: { delay: { fixed_delay: '60s', percentage: ALWAYS } },
  };
  const routes = Object.entries(faults).map(([kind, fault]) => ({
    match: when('fault', kind),
    fault,
  }));
  const { caller, backends } = await startOrders(t, apiType, ['v1'], { routes: [...routes, {}] });
  t.equal(await caller.whoAnswers(), 'v1');
  const codeOf = async (fault, timeoutMs) =>
    (await caller.failure({ metadata: { fault }, timeoutMs })).code;
  t.equal(await codeOf('grpc'), status.NOT_FOUND);
  t.equal(await codeOf('http'), status.PERMISSION_DENIED);
  t.equal(await codeOf('delay', 100), status.DEADLINE_EXCEEDED);
  t.equal(backends[0].calls.length, 1);
});

testBothVariants(t, 'round robin takes turns', async (t, apiType) => {
  const { caller } = await startOrders(t, apiType, ['a', 'b']);
  await caller.untilAnswers(['a', 'b']);
  t.strictSame(await caller.tally(20), { a: 10, b: 10 });
});

testBothVariants(t, 'LEAST_REQUEST spares a busy backend', async (t, apiType) => {
  const { caller, backends } = await startOrders(t, apiType, ['busy', 'free'], {
    policy: { lb: 'LEAST_REQUEST' },
  });
  await caller.untilAnswers(['busy', 'free']);
  const [busy] = backends;
  busy.hold();
  for (let i = 0; i < 80; i++) {
    const held = busy.heldCalls;
    const call = caller.call();
    await until(() => call.settled || busy.heldCalls > held);
  }
  t.ok(busy.heldCalls < 34, `${busy.heldCalls} of 80, where a quarter is expected`);
});

for (const lb of ['RING_HASH', 'MAGLEV']) {
  testBothVariants(t, `${lb} keeps each header value on one backend`, async (t, apiType) => {
    const { caller } = await startOrders(t, apiType, ['a', 'b', 'c'], {
      policy: { lb, hashOn: { header: { header_name: 'user' } } },
    });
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
  const { caller } = await startOrders(t, 'GRPC', ['a', 'b', 'c'], {
    policy: { lb: 'RING_HASH', hashOn: { connection_properties: { source_ip: true } } },
  });
  t.strictSame(Object.values(await caller.tally(20)), [20]);
});

testBothVariants(t, 'http2MaxRequests caps the calls in flight', async (t, apiType) => {
  const { caller, backends } = await startOrders(t, apiType, ['v1'], {
    policy: { maxRequests: 2 },
  });
  backends[0].hold();
  const held = [caller.whoAnswers(), caller.whoAnswers()];
  await until(() => backends[0].heldCalls === 2);
  t.equal((await caller.failure()).code, status.UNAVAILABLE);
  backends[0].release();
  t.strictSame(await Promise.all(held), ['v1', 'v1']);
});

testBothVariants(t, 'a session cookie keeps calls on one backend', async (t, apiType) => {
  // Through a subset: istiod crashes building the default cluster of a service with sessions.
  const { caller, service } = await startOrders(t, apiType, ['a', 'b'], {
    sessionCookie: 'session',
    subsets: ['v1'],
    routes: [{ to: { v1: 100 } }],
  });
  for (const endpoint of service.endpoints) endpoint.version = 'v1';
  await caller.untilAnswers(['a', 'b']);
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
  const { caller, service, istiod } = await startOrders(t, apiType, ['near', 'far']);
  const [near, far] = service.endpoints;
  Object.assign(near, { zone: 'eu-a', priority: 0 });
  Object.assign(far, { zone: 'eu-b', priority: 1 });
  t.strictSame(await caller.tally(10), { near: 10 });
  near.health = 'UNHEALTHY';
  istiod.push();
  await caller.untilAnswers('far');
  near.health = 'HEALTHY';
  istiod.push();
  await caller.untilAnswers('near');
  await near.backend.stop();
  await caller.untilAnswers('far');
});

testBothVariants(
  t,
  "ISTIO_MUTUAL uses the agent's files, and checks the service account",
  async (t, apiType) => {
    const ca = createAuthority();
    const accountOf = name => ca.issue({ uri: [`spiffe://cluster.local/ns/shop/sa/${name}`] });
    const { cert, key } = accountOf('orders');
    const pairs = [{ cert_chain: Buffer.from(cert), private_key: Buffer.from(key) }];
    const backend = await startBackend(t, 'v1', {
      credentials: grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), pairs, true),
    });
    const file = scratch(t);
    const own = accountOf('web');
    const edit = bootstrap =>
      Object.assign(bootstrap.certificate_providers.default.config, {
        certificate_file: file('cert-chain.pem', own.cert),
        private_key_file: file('key.pem', own.key),
        ca_certificate_file: file('root-cert.pem', ca.cert),
      });
    const settings = { port: 7070, endpoints: [{ backend }], policy: { mutualTls: true } };
    const services = ['orders', 'billing'].map(name => ({ name, ...settings }));
    const { dial, istiod } = await startIstio(t, apiType, services, { edit });
    const credentials = new XdsChannelCredentials(grpc.credentials.createInsecure());
    t.equal(await dial('orders:7070', { credentials }).whoAnswers(), 'v1');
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
    const { caller, service, istiod, warnings } = await startOrders(
      t,
      'GRPC',
      ['v1'],
      {},
      { edit },
    );
    await caller.whoAnswers();
    service.policy = { mutualTls: true };
    istiod.push();
    await until(() => istiod.nacks[0]);
    t.match(warnings.at(-1), /transport_socket.*the last good version is still in use/);
    t.equal(await caller.whoAnswers(), 'v1');
  },
);
