'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ClusterType, registerPolicy } = require('xds-mesh');
const { cluster, endpoints, route, routes, service } = require('xds-mesh/testing');
const { refusingAddress, startBackends, startSilentListener } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');

const NAME = 'orders';
const PACKAGE = 'type.googleapis.com/envoy.extensions.load_balancing_policies';

const builtIn = (name, fields) => {
  const message = name.replace(/(?:^|_)(.)/g, (_, letter) => letter.toUpperCase());
  return { '@type': `${PACKAGE}.${name}.v3.${message}`, ...fields };
};
const custom = (name, value, type = 'xds.type.v3') => ({
  '@type': `type.googleapis.com/${type}.TypedStruct`,
  type_url: `type.googleapis.com/${name}`,
  value,
});
const list = (...configs) => ({
  policies: configs.map(typed_config => ({ typed_extension_config: { name: 'p', typed_config } })),
});
const using = (...configs) => ({ load_balancing_policy: list(...configs) });
const byLocality = child => builtIn('wrr_locality', { endpoint_picking_policy: list(child) });
const subset = (subset_size, child = builtIn('round_robin')) =>
  builtIn('random_subsetting', { subset_size, child_policy: list(child) });
const nested = depth => (depth > 1 ? byLocality(nested(depth - 1)) : builtIn('round_robin'));
const weighing = ({ address }, weight) => ({ address, weight });

const BY_USER = [{ header: { header_name: 'user' } }];
const user = name => ({ metadata: { user: String(name) } });
const USERS = Array.from({ length: 40 }, (_, index) => index);

async function serve(t, options, backends, fields, hash_policy = BY_USER) {
  const mesh = await startMesh(t, options);
  const [listener, , ...rest] = service(NAME, backends, { cluster: fields });
  const table = routes(NAME, [route(NAME, { action: { hash_policy } })]);
  await mesh.controlPlane.push([listener, table, ...rest]);
  return { ...mesh, caller: mesh.client(NAME) };
}

const homesOf = caller => Promise.all(USERS.map(name => caller.whoAnswers(user(name))));
const near = (t, actual, expected, slack) =>
  t.ok(Math.abs(actual - expected) <= slack, `${actual} is within ${slack} of ${expected}`);

for (const lb_policy of ['RING_HASH', 'MAGLEV']) {
  testBothVariants(
    t,
    `${lb_policy} moves only the keys of a host that is down`,
    async (t, apiType) => {
      const backends = await startBackends(t, 'a', 'b', 'c');
      const { caller } = await serve(t, { apiType }, backends, { lb_policy });
      const first = await caller.whoAnswers(user(0));
      const home = backends.find(({ name }) => name === first);
      // The channel's own wish to become ready may have connected one more.
      t.ok(
        backends.some(({ connections }) => connections === 0),
        'hosts connect on demand',
      );

      const homes = await homesOf(caller);
      t.equal(homes[0], first, 'the first call, which waited for the hash function, went home');
      t.ok(new Set(homes).size > 1);
      await home.stop();
      await until(async () => (await caller.call(user(0))).name);
      const moved = (await homesOf(caller)).map((name, index) => name !== homes[index]);
      t.same(
        moved,
        homes.map(name => name === first),
      );

      await home.start();
      await caller.untilAnswers(first, user(0));
      t.same(await homesOf(caller), homes);
    },
  );
}

for (const [name, fields] of [
  ['ring hash', { lb_policy: 'RING_HASH' }],
  ['pick first', using(builtIn('pick_first'))],
]) {
  t.test(`${name} lets a channel become ready without a call`, async t => {
    const { caller } = await serve(t, {}, await startBackends(t, 'a', 'b'), fields);
    caller.channel.getConnectivityState(true);
    await t.resolves(until(() => caller.state === 'READY'));
  });

  t.test(`${name} recovers when its only backend stops and starts`, async t => {
    const [only] = await startBackends(t, 'only');
    const { caller } = await serve(t, {}, [only], fields);
    await caller.whoAnswers();
    await only.stop();
    t.equal((await caller.untilFails(/ECONNREFUSED/)).code, status.UNAVAILABLE);
    await only.start();
    await caller.untilAnswers('only');
  });
}

t.test(
  'a ring whose priority has failed finds a working host with no calls to lead it',
  async t => {
    const [late, spare] = await startBackends(t, 'late', 'spare');
    const dead = await Promise.all([1, 2, 3, 4].map(() => refusingAddress(t)));
    await late.stop();
    const members = [{ backends: [...dead, late] }, { backends: [spare], priority: 1 }];
    const { caller } = await serve(t, {}, members, { lb_policy: 'RING_HASH' });
    t.equal(await caller.whoAnswers(user(1)), 'spare');
    await late.start();
    await caller.untilAnswers('late', user(1));
  },
);

t.test('a host that is too light for the ring serves when the rest are down', async t => {
  const [light] = await startBackends(t, 'light');
  const heavy = await refusingAddress(t);
  const ring_hash_lb_config = { minimum_ring_size: 1, maximum_ring_size: 1 };
  const { caller, controlPlane } = await serve(t, {}, [], {
    lb_policy: 'RING_HASH',
    ring_hash_lb_config,
  });
  await controlPlane.push(withKeys(endpoints(NAME, [heavy, light]), ['a', 'b']));
  await caller.untilAnswers('light');
  t.same(await caller.tally(10), { light: 10 });
});

function withKeys(assignment, keys) {
  assignment.endpoints[0].lb_endpoints.forEach((endpoint, index) => {
    endpoint.metadata = { filter_metadata: { 'envoy.lb': { hash_key: keys[index] } } };
  });
  return assignment;
}

t.test('keys follow an endpoint’s hash_key, whatever its address', async t => {
  const backends = await startBackends(t, 'a', 'b');
  const { caller, controlPlane } = await serve(t, {}, backends, { lb_policy: 'RING_HASH' });
  await caller.whoAnswers();
  await controlPlane.push(withKeys(endpoints(NAME, backends), ['pod-0', 'pod-1']));
  const swapped = (await homesOf(caller)).map(name => (name === 'a' ? 'b' : 'a'));
  await controlPlane.push(withKeys(endpoints(NAME, backends), ['pod-1', 'pod-0']));
  t.same(await homesOf(caller), swapped);
});

t.test('a hash can come from a rewritten header, or else from the channel', async t => {
  const backends = await startBackends(t, 'a', 'b', 'c');
  const regex_rewrite = { pattern: { regex: '/.*' }, substitution: '' };
  const { caller } = await serve(t, {}, backends, { lb_policy: 'RING_HASH' }, [
    { header: { header_name: 'User', regex_rewrite }, terminal: true },
    { header: { header_name: 'other' } },
    { filter_state: { key: 'io.grpc.channel_id' } },
  ]);
  const noisy = name => caller.whoAnswers({ metadata: { user: `${name}/x`, other: 'y' } });
  t.same(await Promise.all(USERS.map(noisy)), await homesOf(caller));
  t.same(Object.values(await caller.tally(30)), [30]);
});

testBothVariants(t, 'least request avoids a slow host under a burst', async (t, apiType) => {
  const [slow, fast] = await startBackends(t, 'slow', 'fast');
  const fields = {
    lb_policy: 'LEAST_REQUEST',
    least_request_lb_config: { choice_count: 2 ** 32 - 1 },
  };
  const { caller } = await serve(t, { apiType }, [slow, fast], fields);
  await caller.untilAnswers(['slow', 'fast']);
  slow.hold();
  fast.hold();
  const burst = Array.from({ length: 40 }, () => caller.call());
  await until(() => slow.heldCalls + fast.heldCalls === 40);
  near(t, slow.heldCalls, 20, 1);

  fast.release();
  await until(() => burst.filter(call => call.settled).length + slow.heldCalls === 40);
  const before = slow.heldCalls;
  const load = caller.startLoad();
  await load.more(100, 'fast');
  t.ok(slow.heldCalls - before <= 2, 'the slow host gets next to nothing more');
  slow.release();
  await load.stop();
});

testBothVariants(t, 'pick first stays with the first host that works', async (t, apiType) => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const dead = await refusingAddress(t);
  const options = { apiType, manualClock: true };
  const { caller, controlPlane } = await serve(
    t,
    options,
    [dead, a, b],
    using(builtIn('pick_first')),
  );
  t.same(await caller.tally(20), { a: 20 });
  await controlPlane.push(endpoints(NAME, [b, a]));
  t.same(await caller.tally(20), { a: 20 }, 'a new order does not move it');
  t.equal(b.connections, 0);
  await controlPlane.push(endpoints(NAME, [b]));
  t.same(await caller.tally(20), { b: 20 });
});

t.test('pick first gives a silent host 250 ms before it tries the next', async t => {
  const [a] = await startBackends(t, 'a');
  const silent = await startSilentListener(t);
  const { caller, clock } = await serve(
    t,
    { manualClock: true },
    [silent, a],
    using(builtIn('pick_first')),
  );
  const answer = caller.whoAnswers();
  await until(() => silent.connections);
  t.equal(a.connections, 0);
  clock.advance(250);
  t.equal(await answer, 'a');
});

testBothVariants(t, 'random reaches every host, in no fixed order', async (t, apiType) => {
  const { caller } = await serve(t, { apiType }, await startBackends(t, 'a', 'b'), {
    lb_policy: 'RANDOM',
  });
  await caller.untilAnswers(['a', 'b']);
  let order = '';
  while (order.length < 100) order += await caller.whoAnswers();
  t.match(order, /aa.*bb|bb.*aa/);
  near(t, order.replaceAll('b', '').length, 50, 20);
});

testBothVariants(
  t,
  'a subset bounds the connections, across localities too',
  async (t, apiType) => {
    for (const child of [builtIn('round_robin'), byLocality(builtIn('round_robin'))]) {
      const backends = await startBackends(t, ...'abcdef');
      const members = [{ backends: backends.slice(0, 3) }, { backends: backends.slice(3) }];
      const { caller } = await serve(t, { apiType }, members, using(subset(2, child)));
      await until(async () => Object.keys(await caller.tally(40)).length === 2);
      t.equal(backends.filter(backend => backend.connections > 0).length, 2);
    }
  },
);

testBothVariants(
  t,
  'round robin uses endpoint weights under the envoy profile alone',
  async (t, apiType) => {
    const [a, b] = await startBackends(t, 'a', 'b');
    for (const [profile, share] of [
      ['envoy', 60],
      ['grpc', 40],
    ]) {
      const { caller } = await serve(t, { apiType, profile }, [weighing(a, 3), b], {});
      await caller.untilAnswers(['a', 'b']);
      near(t, (await caller.tally(80)).a, share, 1);
    }
  },
);

const slow_start_config = { slow_start_window: '100s' };
for (const [name, fields] of [
  ['round robin', { round_robin_lb_config: { slow_start_config } }],
  [
    'least request',
    using(builtIn('least_request', { slow_start_config, active_request_bias: {} })),
  ],
]) {
  testBothVariants(t, `${name} eases a new host in`, async (t, apiType) => {
    const [old, fresh] = await startBackends(t, 'old', 'fresh');
    const { caller, clock, controlPlane } = await serve(
      t,
      { apiType, manualClock: true },
      [old],
      fields,
    );
    await caller.whoAnswers();
    clock.advance(100_000);
    await controlPlane.push(endpoints(NAME, [old, fresh]));
    await caller.untilAnswers('fresh');
    near(t, (await caller.tally(55)).fresh, 5, 1);
    clock.advance(50_000);
    near(t, (await caller.tally(60)).fresh, 20, 1);
  });
}

registerPolicy('test.First', { create: () => ({ pick: ready => ready[0] }) });

t.test(
  'a priority that accepts connections and never answers fails over, under every policy',
  async t => {
    for (const config of [
      ...['round_robin', 'least_request', 'random', 'maglev', 'pick_first'].map(name =>
        builtIn(name),
      ),
      builtIn('ring_hash', { hash_function: 'XX_HASH' }),
      builtIn('client_side_weighted_round_robin'),
      byLocality(builtIn('client_side_weighted_round_robin', { enable_oob_load_report: true })),
      byLocality(builtIn('maglev')),
      subset(1),
      custom('test.First'),
    ]) {
      await t.test(config['@type'].split('.').at(-1), async t => {
        const [spare] = await startBackends(t, 'spare');
        const silent = await Promise.all([startSilentListener(t), startSilentListener(t)]);
        const members = [{ backends: silent }, { backends: [spare], priority: 1 }];
        const { caller, clock } = await serve(t, { manualClock: true }, members, using(config));
        const answer = caller.whoAnswers();
        await until(() => silent.some(listener => listener.connections));
        t.equal(spare.connections, 0);
        clock.advance(10_000);
        t.equal(await answer, 'spare');
      });
    }
  },
);

testBothVariants(
  t,
  'the first supported policy wins, and wrr_locality weighs localities',
  async (t, apiType) => {
    const [a, b] = await startBackends(t, 'a', 'b');
    const members = [{ backends: [a], weight: 9 }, { backends: [b] }];
    const unknown = [{ '@type': 'type.googleapis.com/example.Unknown' }, custom('test.Absent')];
    const fields = using(...unknown, builtIn('round_robin'), builtIn('pick_first'));
    const { caller, controlPlane } = await serve(t, { apiType }, members, fields);
    await caller.untilAnswers(['a', 'b']);
    t.same(await caller.tally(40), { a: 20, b: 20 });
    await controlPlane.push(cluster(NAME, using(nested(16))));
    near(t, (await caller.tally(100)).a, 90, 9);
    t.same([a.connections, b.connections], [1, 1], 'a change of policy keeps the connections');
  },
);

const events = [];
registerPolicy('test.ByZone', {
  parse(json) {
    if (typeof json.header !== 'string') throw new Error('header must be a string');
    return json;
  },
  create(config) {
    events.push(config);
    return {
      pick: (ready, request) =>
        ready.find(({ locality }) => locality.zone === request.header(config.header)) ?? ready[0],
      callEnded: ({ address }, { ok, trailer }) => events.push([address, ok, trailer('load')]),
      close: () => events.push('closed'),
    };
  },
});

testBothVariants(
  t,
  'a registered policy is configured, picks, and hears of calls',
  async (t, apiType) => {
    const [a, b] = await startBackends(t, 'a', 'b');
    b.setTrailers({ load: '7' });
    const config = { header: 'User', more: [0, false, null, '', { x: 1.5 }] };
    const policy = custom(
      'test.ByZone',
      config,
      apiType === 'GRPC' ? 'xds.type.v3' : 'udpa.type.v1',
    );
    const members = [
      { backends: [a], zone: 'east' },
      { backends: [b], zone: 'west' },
    ];
    events.length = 0;
    const { caller, controlPlane } = await serve(t, { apiType }, members, using(policy));
    await caller.untilAnswers('a', user('east'));
    await caller.untilAnswers('b', user('west'));
    t.same(await caller.tally(10, user('west')), { b: 10 });
    await controlPlane.push(cluster(NAME));
    t.strictSame([events[0], ...events.slice(-2)], [config, [b.address, true, '7'], 'closed']);
  },
);

t.test('a faulty policy fails calls, and harms nothing else', async t => {
  const [a] = await startBackends(t, 'a');
  const { caller, controlPlane, warnings } = await serve(t, {}, [a], {});
  const fail = () => {
    throw new Error('oops');
  };
  const faults = [
    [fail, /create\(\): oops/],
    [() => null, /create\(\): it returned no object/],
    [async () => fail(), /create\(\): it returned a promise/],
    [() => ({ pick: fail, close: fail }), /pick\(\): oops/],
    [() => ({ pick: async () => fail() }), /pick\(\): it returned a promise/],
    [() => ({ pick: ready => ({ ...ready[0] }) }), /did not return one of the ready endpoints/],
    [() => ({ pick: ready => ready.pop() }), /pick\(\): Cannot/],
  ];
  await caller.whoAnswers();
  for (const [index, [create, reason]] of faults.entries()) {
    registerPolicy(`test.Faulty${index}`, { create });
    await controlPlane.push(cluster(NAME, using(custom(`test.Faulty${index}`))));
    t.match(await caller.failure({ waitForReady: true }), {
      code: status.UNAVAILABLE,
      details: reason,
    });
  }
  registerPolicy('test.Deaf', {
    create: () => ({ pick: ([first]) => first, callEnded: async () => fail() }),
  });
  await controlPlane.push(cluster(NAME, using(custom('test.Deaf'))));
  t.same(await caller.tally(5), { a: 5 });
  t.match(warnings, [/close\(\): oops/, /callEnded\(\): oops/]);
  t.equal(warnings.length, 2);
});

t.test('registerPolicy refuses what it could never use', async t => {
  const create = () => ({});
  t.throws(() => registerPolicy('a/b', { create }), /no slash/);
  t.throws(() => registerPolicy('test.Empty', {}), /needs a create function/);
  t.throws(() => registerPolicy('ring_hash', { create }), /already a policy/);
  t.throws(() => registerPolicy('test.First', { create }), /already a policy/);
});

t.test('an invalid policy is rejected by name, and the last good one keeps serving', async t => {
  const { caller, controlPlane, resource } = await serve(t, {}, await startBackends(t, 'a'), {});
  await caller.whoAnswers();
  const ring = ring_hash_lb_config => ({ lb_policy: 'RING_HASH', ring_hash_lb_config });
  const maglev = table_size => ({ lb_policy: 'MAGLEV', maglev_lb_config: { table_size } });
  const ramp = fields => ({ round_robin_lb_config: { slow_start_config: fields } });
  for (const [fields, problem] of [
    [ring({ hash_function: 'MURMUR_HASH_2' }), 'ring_hash_lb_config.hash_function is MURMUR'],
    [ring({ maximum_ring_size: '18446744073709551615' }), 'maximum_ring_size is 1844'],
    [ring({ minimum_ring_size: 9, maximum_ring_size: 8 }), 'minimum_ring_size is 9, above'],
    [using(builtIn('ring_hash'), builtIn('round_robin')), 'hash_function is DEFAULT_HASH'],
    [maglev(65_536), 'table_size is 65536, which is not a prime'],
    [maglev(1), 'table_size is 1,'],
    [maglev(2 ** 40), 'above 5000011'],
    [using(builtIn('least_request', { choice_count: 1 })), 'choice_count is 1'],
    [using(builtIn('least_request', { active_request_bias: { default_value: 'NaN' } })), 'is NaN'],
    [ramp({ aggression: { default_value: 0 } }), 'slow_start_config.aggression'],
    [ramp({ min_weight_percent: { value: 101 } }), 'min_weight_percent.value is 101'],
    [using(subset(0)), 'subset_size must be at least 1'],
    [using(builtIn('random_subsetting', { subset_size: 1 })), 'child_policy is required'],
    [using(builtIn('wrr_locality')), 'endpoint_picking_policy is required'],
    [using(nested(17)), 'limit of 16'],
    [using(), 'policies is empty'],
    [using(custom('test.Absent')), 'built in or registered: "test.Absent"'],
    [using(custom('test.ByZone', {})), 'policy "test.ByZone": header must be a string'],
    [{ lb_policy: 'LOAD_BALANCING_POLICY_CONFIG' }, 'load_balancing_policy is required'],
  ]) {
    const { errorDetail } = await controlPlane.push(cluster(NAME, fields));
    t.match(errorDetail?.message, problem);
    t.equal(await caller.whoAnswers(), 'a');
  }

  await controlPlane.push(cluster(NAME, ring({ minimum_ring_size: 8_388_608 })));
  t.match(resource(ClusterType, NAME).value.policy.settings, { minSize: 4096, maxSize: 4096 });
  t.equal(await caller.whoAnswers(), 'a');
  await controlPlane.push(cluster(NAME, maglev(5_000_011)));
  t.match(resource(ClusterType, NAME).value.policy.settings, { tableSize: 5_000_011 });
});
