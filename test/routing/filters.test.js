'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ListenerType, XdsClient } = require('xds-mesh');
const { listener, route, routes, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const {
  ALWAYS,
  FAULT,
  ROUTER,
  SESSION,
  abort,
  accept,
  fault,
  listenerWith,
  sessionState,
  typed,
  wrapped,
} = require('./filter-configs');

/** A warm target, whose Listener and routes a test replaces with `set`. */
async function start(t, options, callerOptions) {
  const mesh = await startMesh(t, options);
  const blue = await startBackend(t, 'blue');
  await mesh.controlPlane.push(service('orders', [blue]));
  const caller = mesh.dial('orders', callerOptions);
  await caller.whoAnswers();
  const set = (...resources) => accept(mesh.controlPlane, ...resources);
  const setFault = config => set(listenerWith({ name: 'fault', typed_config: config }));
  const nack = async resource => (await mesh.controlPlane.push(resource)).errorDetail?.message;
  const code = async options => (await caller.call(options)).code;
  return { ...mesh, blue, caller, set, setFault, nack, code };
}

const overriding = config => ({ typed_per_filter_config: { fault: config } });
const delay = { fixed_delay: '2s', percentage: ALWAYS };
const struct = (name, value, flavour = 'xds.type.v3') =>
  typed(`${flavour}.TypedStruct`, { type_url: `type.googleapis.com/${name}`, value });

testBothVariants(
  t,
  'an abort ends the call unsent and unretried, and says why',
  async (t, apiType) => {
    const { blue, caller, set, setFault } = await start(t, { apiType });
    await set(
      routes('orders', 'orders', { virtualHost: { retry_policy: { retry_on: 'unavailable' } } }),
    );
    for (const [fields, code] of [
      [{ grpc_status: 5 }, status.NOT_FOUND],
      [{ grpc_status: 99 }, status.UNKNOWN],
      [{ http_status: 200 }, status.UNKNOWN],
      [{ http_status: 400 }, status.INTERNAL],
      [{ http_status: 401 }, status.UNAUTHENTICATED],
      [{ http_status: 403 }, status.PERMISSION_DENIED],
      [{ http_status: 404 }, status.UNIMPLEMENTED],
      [{ http_status: 503 }, status.UNAVAILABLE],
    ]) {
      await setFault(fault({ abort: { ...fields, percentage: ALWAYS } }));
      t.match(
        await caller.failure({ waitForReady: true }),
        { code, details: /fault injection/ },
        JSON.stringify(fields),
      );
    }
    await setFault(abort(status.OK));
    t.equal((await caller.call()).name, undefined, 'an OK abort has no reply');
    t.equal(blue.calls.length, 1);

    for (const fields of [
      {},
      { abort: { grpc_status: 5 } },
      { abort: { http_status: 99, percentage: ALWAYS } },
    ]) {
      await setFault(fault(fields));
      t.equal(await caller.whoAnswers(), 'blue', JSON.stringify(fields));
    }
  },
);

t.test('a fault takes its share of calls, in any denominator', async t => {
  const { caller, setFault } = await start(t);
  await setFault(
    fault({
      abort: { grpc_status: 10, percentage: { numerator: 250_000, denominator: 'MILLION' } },
    }),
  );
  const { ABORTED, blue } = await caller.tally(400);
  t.ok(ABORTED > 70 && ABORTED < 130, `${ABORTED} of 400`);
  t.equal(ABORTED + blue, 400);
});

testBothVariants(
  t,
  "a delay runs on the client's clock, and comes before an abort",
  async (t, apiType) => {
    const { blue, caller, clock, set, code } = await start(t, { apiType, manualClock: true });
    await set(
      listenerWith({ name: 'fault', typed_config: fault({ delay }) }),
      routes('orders', [
        route('orders', { match: { path: '/a/Plain' }, ...overriding(fault()) }),
        route('orders', {
          match: { path: '/a/Both' },
          ...overriding(fault({ delay, abort: { grpc_status: 5, percentage: ALWAYS } })),
        }),
        route('orders'),
      ]),
    );
    const [delayed, both, cancelled] = [
      caller.call(),
      caller.call({ path: '/a/Both' }),
      caller.call(),
    ];
    t.equal(await code({ timeoutMs: 20 }), status.DEADLINE_EXCEEDED);
    cancelled.cancel();
    t.equal((await cancelled).code, status.CANCELLED);
    clock.advance(1999);
    await caller.whoAnswers({ path: '/a/Plain' });
    t.same([delayed.settled, both.settled], [false, false]);
    clock.advance(1);
    t.match(await Promise.all([delayed, both]), [{ name: 'blue' }, { code: status.NOT_FOUND }]);
    await caller.whoAnswers({ path: '/a/Plain' });
    t.equal(blue.calls.length, 4, 'calls that ended in their delay were never sent');
  },
);

testBothVariants(
  t,
  'max_active_faults is exact, and a cancelled call frees its place',
  async (t, apiType) => {
    const { caller, clock, setFault } = await start(t, { apiType, manualClock: true });
    await setFault(fault({ delay, max_active_faults: 3 }));
    for (const end of [
      calls => calls.forEach(call => call.cancel()),
      () => clock.advance(2000),
      () => clock.advance(2000),
    ]) {
      const calls = Array.from({ length: 20 }, () => caller.call());
      await Promise.all(calls.slice(3));
      t.equal(calls.filter(call => !call.settled).length, 3);
      end(calls);
      await Promise.all(calls);
    }
    await setFault({ ...abort(5), max_active_faults: 0 });
    t.equal(await caller.whoAnswers(), 'blue');
  },
);

testBothVariants(t, 'headers control a fault, up to its configured share', async (t, apiType) => {
  const { caller, clock, setFault, code } = await start(t, {
    apiType,
    manualClock: true,
    random: () => 0.5,
  });
  const withHeaders = headers => ({
    metadata: Object.fromEntries(
      Object.entries(headers).map(([key, value]) => [`x-envoy-fault-${key}`, value]),
    ),
  });
  const byHeader = percentage =>
    fault({ abort: { header_abort: {}, percentage }, delay: { header_delay: {}, percentage } });
  await setFault(byHeader({ numerator: 10_000, denominator: 'TEN_THOUSAND' }));
  for (const [headers, expected] of [
    [{}, 0],
    [{ 'abort-grpc-request': '3' }, 3],
    [{ 'abort-grpc-request': ['3', '5'] }, 5],
    [{ 'abort-request': '403', 'abort-grpc-request': '3' }, status.PERMISSION_DENIED],
    [{ 'abort-request': '7', 'delay-request': 'soon' }, 0],
    [{ 'abort-grpc-request': '3', 'abort-request-percentage': '4999' }, 0],
    [{ 'abort-grpc-request': '3', 'abort-request-percentage': '5001' }, 3],
    [{ 'abort-grpc-request': '3', 'abort-request-percentage': 'half' }, 3],
    [{ 'delay-request': '500', 'delay-request-percentage': '0' }, 0],
  ]) {
    t.equal(await code(withHeaders(headers)), expected, JSON.stringify(headers));
  }
  const delayed = caller.call(withHeaders({ 'delay-request': '500' }));
  await caller.whoAnswers();
  t.notOk(delayed.settled);
  clock.advance(500);
  t.equal((await delayed).name, 'blue');

  const raised = withHeaders({ 'abort-grpc-request': '3', 'abort-request-percentage': '100' });
  await setFault(byHeader({ numerator: 40 }));
  t.equal(await code(raised), 0, 'a header cannot raise the share');
  await setFault(fault());
  t.equal(await code(raised), 0, 'headers do nothing unless the filter asks for them');
});

t.test('a delay keeps the process alive until it ends or is cancelled', async t => {
  const { controlPlane, setFault } = await start(t);
  await setFault(fault({ delay: { header_delay: {}, percentage: ALWAYS } }));
  const script = `
    require('xds-mesh').register();
    const { createCaller } = require('../support/caller');
    const caller = createCaller({ teardown() {} }, 'xds:///orders');
    const call = ms => caller.call({ timeoutMs: Infinity, metadata: { 'x-envoy-fault-delay-request': ms } });
    call('200').then(async ({ name }) => {
      const long = call('3600000');
      setImmediate(long.cancel);
      console.log(name, (await long).code);
    });`;
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) };
  const { stdout } = await promisify(execFile)(process.execPath, ['-e', script], {
    cwd: __dirname,
    env,
    timeout: 20_000,
  });
  t.equal(stdout, 'blue 1\n');
});

testBothVariants(
  t,
  'the most specific override wins, and can turn a filter on or off',
  async (t, apiType) => {
    const { set, setFault, code } = await start(t, { apiType });
    const setLevels = (table, host, one, weighted) => {
      const at = config => (config ? overriding(config) : {});
      const action = {
        weighted_clusters: { clusters: [{ name: 'orders', weight: 1, ...at(weighted) }] },
      };
      return set(
        routes('orders', [route({ orders: 1 }, { action, ...at(one) })], {
          ...at(table),
          virtualHost: at(host),
        }),
      );
    };
    const off = wrapped({ disabled: true });
    await setFault(abort(3));
    for (const [title, levels, expected] of [
      ['none', [], 3],
      ['route configuration', [abort(4)], 4],
      ['virtual host', [abort(4), abort(5)], 5],
      ['route', [abort(4), abort(5), wrapped({ config: abort(6) })], 6],
      ['weighted cluster', [abort(4), abort(5), abort(6), abort(7)], 7],
      ['an empty fault replaces, and does not merge', [abort(4), fault()], 0],
      ['disabled', [abort(4), off], 0],
      ['enabled again', [null, off, abort(6)], 6],
      [
        'optional and unknown',
        [abort(4), wrapped({ config: typed('acme.X'), is_optional: true })],
        4,
      ],
      ["another filter's type", [typed(`${SESSION}PerRoute`, { disabled: true })], 3],
    ]) {
      await setLevels(...levels);
      t.equal(await code(), expected, title);
    }
    await setLevels();
    await set(listenerWith({ name: 'fault', typed_config: abort(3), disabled: true }));
    t.equal(await code(), 0, 'disabled in the chain');
    await setLevels(null, null, abort(6));
    t.equal(await code(), 6, 'until a route configures it');
    await set(
      listenerWith(
        { name: 'first', typed_config: abort(9) },
        { name: 'fault', typed_config: fault() },
      ),
    );
    t.equal(await code(), 9, 'instances are told apart by name, and run in order');
  },
);

testBothVariants(t, 'a TypedStruct stands for the message that it names', async (t, apiType) => {
  const { set, setFault, nack, code } = await start(t, { apiType });
  const json = grpcStatus => ({ abort: { grpcStatus, percentage: ALWAYS } });
  await setFault(struct(FAULT, json(5)));
  t.equal(await code(), 5);
  await set(
    routes(
      'orders',
      'orders',
      overriding(wrapped({ config: struct(FAULT, json(6), 'udpa.type.v1') })),
    ),
  );
  t.equal(await code(), 6);
  t.match(
    await nack(listenerWith({ name: 'f', typed_config: struct(FAULT, { abrot: {} }) })),
    /typed_config\.value .*abrot/,
  );
  t.match(
    await nack(listenerWith({ name: 'f', typed_config: struct('acme.Auth', {}) })),
    /acme\.Auth.*is_optional/,
  );
  const http_filters = [
    { name: 'f', typed_config: struct('acme.Auth', {}), is_optional: true },
    { name: 'router', typed_config: struct(ROUTER) },
  ];
  await set(listener('orders', { connectionManager: { http_filters } }));
  t.equal(await code(), 0);
});

t.test('a known filter that is invalid or misplaced is rejected, even if optional', async t => {
  const { nack, code } = await start(t);
  const inChain = typed_config => listenerWith({ name: 'f', typed_config, is_optional: true });
  const inRoutes = config =>
    routes('orders', 'orders', overriding(wrapped({ config, is_optional: true })));
  const cookie = fields => inChain(typed(SESSION, sessionState(fields)));
  for (const [resource, pattern] of [
    [inChain(fault({ delay: { fixed_delay: '-1s' } })), /delay\.fixed_delay is negative/],
    [inChain(typed(`${SESSION}PerRoute`)), /here it needs \S+StatefulSession\b/],
    [inRoutes(typed(SESSION)), /here it needs \S+StatefulSessionPerRoute/],
    [inRoutes(typed(ROUTER)), /takes no override/],
    [inChain(typed(SESSION, { strict: true })), /strict is not supported/],
    [
      inChain(typed(SESSION, { session_state: { typed_config: typed('acme.X') } })),
      /not CookieBasedSessionState/,
    ],
    [cookie(undefined), /cookie is required/],
    [cookie({}), /cookie\.name is required/],
    [cookie({ name: 's', ttl: '-1s' }), /cookie\.ttl is negative/],
    [cookie({ name: 's\r\nx-admin: 1' }), /cookie\.name is "s\\u000d/],
    [cookie({ name: 's\n' }), /cookie\.name/],
    [cookie({ name: 'a=b' }), /cookie\.name/],
    [cookie({ name: 's', path: '/; Domain=x' }), /cookie\.path/],
    [cookie({ name: 's', path: '/é' }), /cookie\.path/],
    [cookie({ name: 's', attributes: [{ name: 'A', value: 'b\nc' }] }), /attributes\[0\]\.value/],
  ]) {
    t.match(await nack(resource), pattern);
  }
  t.equal(await code(), 0);
});

testBothVariants(t, 'skipFilters skips the types it lists, and no others', async (t, apiType) => {
  const skipFilters = ['acme.Stats', `type.googleapis.com/${FAULT}`, SESSION];
  const { set, nack, code, resource } = await start(t, { apiType, skipFilters });
  await set(
    listenerWith(
      { name: 'stats', typed_config: struct('acme.Stats', {}) },
      { name: 'fault', typed_config: abort(5) },
    ),
    routes('orders', 'orders', {
      typed_per_filter_config: {
        stats: typed('acme.Stats'),
        session: typed(`${SESSION}PerRoute`, { stateful_session: { strict: true } }),
      },
    }),
  );
  t.equal(await code(), 0);
  t.match(resource(ListenerType, 'orders').skipped, [/http_filters\[0\]/]);
  t.match(
    await nack(listenerWith({ name: 'auth', typed_config: typed('acme.Auth') })),
    /acme\.Auth/,
  );
});

t.test('skipFilters must be a list of names', async t => {
  const { controlPlane } = await startMesh(t);
  for (const skipFilters of ['acme.Stats', [1], ['']]) {
    t.throws(
      () => new XdsClient({ bootstrap: controlPlane.bootstrap(), skipFilters }),
      /skipFilters/,
    );
  }
});

testBothVariants(
  t,
  'a call that waits for its Listener goes through its filters',
  async (t, apiType) => {
    const { controlPlane, caller, setFault } = await start(t, { apiType });
    await controlPlane.remove(listener('orders'));
    await caller.untilFails(/Listener/);
    const [waiting, cancelled] = [
      caller.call({ waitForReady: true }),
      caller.call({ waitForReady: true }),
    ];
    cancelled.cancel();
    await caller.failure();
    await setFault(abort(5));
    t.match(await Promise.all([waiting, cancelled]), [{ code: 5 }, { code: status.CANCELLED }]);
  },
);

t.test("the call that wakes an idle channel gets today's filters, not the old ones", async t => {
  const { controlPlane, caller, setFault, code } = await start(
    t,
    { manualClock: true },
    { channelOptions: { 'grpc.client_idle_timeout_ms': 1000 } },
  );
  await setFault(abort(5));
  t.equal(await code(), 5);
  await until(() => caller.state === 'IDLE');
  await controlPlane.waitForUnsubscription(ListenerType, 'orders');
  await setFault(abort(6));
  t.equal(await code(), 6);
});

t.test('closing a channel ends the calls that wait for its Listener', async t => {
  const { controlPlane, caller } = await start(t);
  await controlPlane.remove(listener('orders'));
  await caller.untilFails(/Listener/);
  const waiting = caller.call({ waitForReady: true });
  caller.client.close();
  t.equal((await waiting).code, status.UNAVAILABLE);
});

t.test('a call that gives up waiting for its Listener lets the process exit', async t => {
  const script = `
    const { XdsClient, register } = require('xds-mesh');
    const { ControlPlane, listener, service } = require('xds-mesh/testing');
    const { createCaller, until } = require('../support/caller');
    ControlPlane.start().then(async controlPlane => {
      await controlPlane.push(service('orders', []));
      register({ client: new XdsClient({ bootstrap: controlPlane.bootstrap() }) });
      const channelOptions = { 'grpc.client_idle_timeout_ms': 1000 };
      const caller = createCaller({ teardown() {} }, 'xds:///orders', { channelOptions });
      await caller.failure();
      await controlPlane.remove(listener('orders'));
      await caller.untilFails(/Listener/);
      await until(() => caller.state === 'IDLE');
      await controlPlane.close();
      const { code } = await caller.call({ waitForReady: true, timeoutMs: 50 });
      await new Promise(setImmediate);
      console.log(code + ' held: ' + process.getActiveResourcesInfo().includes('Timeout'));
    });`;
  const options = { cwd: __dirname, timeout: 20_000 };
  const { stdout } = await promisify(execFile)(process.execPath, ['-e', script], options);
  t.equal(stdout, `${status.DEADLINE_EXCEEDED} held: false\n`);
});
