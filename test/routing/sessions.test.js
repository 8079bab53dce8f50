'use strict';

const t = require('tap');
const { Metadata, status } = require('@grpc/grpc-js');
const { cluster, endpoints, route, routes } = require('xds-mesh/testing');
const { DEFAULT_PATH, startBackends } = require('../support/backend');
const { PATIENCE_MS, until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const {
  SESSION,
  abort,
  accept,
  fault,
  listenerWith,
  sessionState,
  typed,
} = require('./filter-configs');

const identity = bytes => bytes;
const sessions = cookie => ({
  name: 'session',
  typed_config: typed(SESSION, cookie && sessionState(cookie)),
});
const cookieOf = text => `s=${Buffer.from(text).toString('base64')}`;
const tiedTo = (backend, name = 'orders') => cookieOf(`${backend.address};${name}`);

/** Blue and green in the cluster `orders`, with sessions in the cookie `s`. */
async function start(t, apiType) {
  const mesh = await startMesh(t, { apiType });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const set = (...resources) => accept(mesh.controlPlane, ...resources);
  await set(
    listenerWith(sessions({ name: 's' })),
    routes('orders'),
    cluster('orders'),
    endpoints('orders', [blue, green]),
  );
  const caller = mesh.client('orders');
  await caller.untilAnswers(['blue', 'green']);

  /** Resolves with who answered, and the Set-Cookie of the headers or trailers. */
  const visit = (cookie, path = DEFAULT_PATH) =>
    new Promise(resolve => {
      const metadata = new Metadata();
      for (const value of [cookie ?? []].flat()) metadata.add('cookie', value);
      const result = { name: undefined, setCookie: [] };
      const note = headers => result.setCookie.push(...headers.get('set-cookie'));
      caller.client
        .makeUnaryRequest(
          path,
          identity,
          identity,
          Buffer.alloc(0),
          metadata,
          { deadline: Date.now() + PATIENCE_MS },
          (_, reply) => (result.name = reply?.toString()),
        )
        .on('metadata', note)
        .on('status', ({ metadata: trailers }) => resolve((note(trailers), result)));
    });
  const tally = (cookie, path) => caller.tally(20, { metadata: { cookie }, path });
  return { ...mesh, blue, green, caller, set, visit, tally };
}

const issued = (backend, name) => ({
  name: backend.name,
  setCookie: [`${tiedTo(backend, name)}; Path=/; HttpOnly`],
});

testBothVariants(
  t,
  'the first response sets a cookie, which keeps calls on its endpoint',
  async (t, apiType) => {
    const { blue, green, visit, tally } = await start(t, apiType);
    const first = await visit();
    const backend = { blue, green }[first.name];
    t.same(first, issued(backend));
    t.same(await tally(tiedTo(backend)), { [backend.name]: 20 });
    t.same(await visit(tiedTo(backend)), { name: backend.name, setCookie: [] });

    for (const cookie of [
      `a=1; ${tiedTo(green)}; ${tiedTo(blue)}`,
      ['a=1', tiedTo(green)],
      `s="${tiedTo(green).slice(2)}"`,
      cookieOf(green.address),
      cookieOf(`nonsense,${green.address};gone`),
    ]) {
      t.same(await tally(cookie), { green: 20 }, JSON.stringify(cookie));
    }
  },
);

t.test(
  'a cookie that names no endpoint of the cluster is replaced, and reaches nothing else',
  async t => {
    const { blue, green, visit, tally } = await start(t);
    const [outsider] = await startBackends(t, 'outsider');
    for (const cookie of [
      tiedTo(outsider),
      's=',
      's=%%%',
      's="',
      `x${tiedTo(blue)}`,
      cookieOf('unix:%;\r\nx: y'),
    ]) {
      t.same(await tally(cookie), { blue: 10, green: 10 }, cookie);
      const answer = await visit(cookie);
      t.same(answer, issued({ blue, green }[answer.name]));
    }
    t.equal(outsider.connections, 0);
  },
);

t.test("an endpoint's error sets the cookie, and a local failure does not", async t => {
  const { blue, caller, set, visit } = await start(t);
  await set(endpoints('orders', [blue]));
  blue.failWith(status.NOT_FOUND, { times: 1 });
  t.same((await visit()).setCookie, issued(blue).setCookie);
  blue.hold();
  const call = caller.call();
  await until(() => blue.heldCalls);
  call.cancel();
  t.same((await call).trailers, {});
});

testBothVariants(
  t,
  'a cookie has its configured scope, and routes can turn it on and off',
  async (t, apiType) => {
    const { blue, set, visit, tally } = await start(t, apiType);
    const attributes = [{ name: 'SameSite', value: 'Lax' }, { name: 'Secure' }];
    await set(listenerWith(sessions({ name: 's', path: '/a.B', ttl: '119.5s', attributes })));
    t.match((await visit(undefined, '/a.B/C')).setCookie, [
      /; Max-Age=120; Path=\/a\.B; SameSite=Lax; Secure; HttpOnly$/,
    ]);
    t.same((await visit(undefined, '/a.Bc/D')).setCookie, []);
    t.same(await tally(tiedTo(blue), '/a.Bc/D'), { blue: 10, green: 10 });

    const perRoute = fields => ({
      typed_per_filter_config: { session: typed(`${SESSION}PerRoute`, fields) },
    });
    await set(
      listenerWith(sessions()),
      routes(
        'orders',
        [
          route('orders', { match: { prefix: '/off' }, ...perRoute({ disabled: true }) }),
          route('orders'),
        ],
        {
          virtualHost: perRoute({ stateful_session: sessionState({ name: 's' }) }),
        },
      ),
    );
    t.same(await tally(tiedTo(blue)), { blue: 20 });
    t.same(await tally(tiedTo(blue), '/off/X'), { blue: 10, green: 10 });
  },
);

testBothVariants(
  t,
  'a draining endpoint keeps its sessions if the cluster says so',
  async (t, apiType) => {
    const { blue, green, caller, set, visit, tally } = await start(t, apiType);
    const statuses = ['UNKNOWN', 'HEALTHY', 'DRAINING'];
    await set(cluster('orders', { common_lb_config: { override_host_status: { statuses } } }));
    await set(endpoints('orders', [{ address: blue.address, health: 'DRAINING' }, green]));
    t.same(await tally(tiedTo(blue)), { blue: 20 });
    t.same(await caller.tally(20), { green: 20 }, 'and gets no new ones');
    t.equal(blue.connections, 1, 'on the connection that it had');

    await set(cluster('orders'));
    t.same(await visit(tiedTo(blue)), issued(green), 'by default they move');
  },
);

testBothVariants(t, 'a session moves when its endpoint leaves or dies', async (t, apiType) => {
  const { blue, green, set, visit } = await start(t, apiType);
  await set(endpoints('orders', [green]));
  t.same(await visit(tiedTo(blue)), issued(green));
  await set(endpoints('orders', [blue, green]));
  t.equal((await visit(tiedTo(blue))).name, 'blue');
  await blue.stop();
  await until(async () => (await visit(tiedTo(blue))).name === 'green');
  t.same(await visit(tiedTo(blue)), issued(green));
});

testBothVariants(
  t,
  'a session stays on a lower priority when a better one recovers',
  async (t, apiType) => {
    const { blue, green, caller, set, visit, tally } = await start(t, apiType);
    await set(endpoints('orders', [{ backends: [blue] }, { backends: [green], priority: 1 }]));
    await blue.stop();
    await caller.untilAnswers('green');
    t.same(await visit(), issued(green));
    await blue.start();
    await caller.untilAnswers('blue');
    t.same(await tally(tiedTo(green)), { green: 20 });
    t.same(await caller.tally(20), { blue: 20 });
  },
);

testBothVariants(
  t,
  'a session keeps its weighted cluster while the route has it',
  async (t, apiType) => {
    const { blue, green, caller, set, visit, tally } = await start(t, apiType);
    const canary = 'outbound|80|v2;é';
    await set(cluster(canary), endpoints(canary, [green]), endpoints('orders', [blue]));
    await set(routes('orders', { orders: 1, [canary]: 1 }));
    await caller.untilAnswers(['blue', 'green']);
    t.same(await tally(tiedTo(blue)), { blue: 20 });
    t.same(await tally(tiedTo(green, canary)), { green: 20 });
    t.same(await tally(tiedTo(green, `cluster:${canary}`)), { green: 20 });
    t.same(
      await visit(tiedTo(blue, canary)),
      issued(green, canary),
      'even if its endpoint is gone',
    );

    const clusters = [
      { name: 'orders', weight: 1 },
      { name: canary, weight: 1, typed_per_filter_config: { fault: abort(status.ABORTED) } },
    ];
    await set(
      listenerWith({ name: 'fault', typed_config: fault() }, sessions({ name: 's' })),
      routes('orders', [route({}, { action: { weighted_clusters: { clusters } } })]),
    );
    t.same(await tally(tiedTo(blue)), { blue: 20 }, "and that cluster's overrides");
    t.same(await tally(tiedTo(green, canary)), { ABORTED: 20 });

    await set(
      routes('orders', [
        route(canary, { match: { prefix: '/other' } }),
        route({ orders: 1, [canary]: 0 }),
      ]),
    );
    t.same(await visit(tiedTo(green, canary)), issued(blue), "it cannot reach another route's");
  },
);

testBothVariants(t, "a session outlives one of its endpoint's addresses", async (t, apiType) => {
  const { blue, green, set, visit, tally } = await start(t, apiType);
  const [spare] = await startBackends(t, 'spare');
  await spare.stop();
  const both = endpoints('orders', [spare]);
  both.endpoints[0].lb_endpoints[0].endpoint.additional_addresses = [
    { address: { socket_address: { address: blue.host, port_value: blue.port } } },
  ];
  await set(both);
  const cookie = cookieOf(`${blue.address},${spare.address};orders`);
  t.same(
    await visit(),
    { name: 'blue', setCookie: [`${cookie}; Path=/; HttpOnly`] },
    'the one in use is first',
  );
  await set(endpoints('orders', [green, blue]));
  t.same(await tally(cookie), { blue: 20 });
  t.same(await visit(cookie), issued(blue));
});
