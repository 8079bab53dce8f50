'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { startMesh } = require('../support/mesh');

/** A target with one cluster for each name, all warm, and a way to replace its routes. */
async function startTarget(t, names) {
  const mesh = await startMesh(t);
  const backends = await startBackends(t, ...names);
  const keepWarm = names.map(name => route(name, { match: { path: `/warm/${name}` } }));
  const setRoutes = async (list, overrides) => {
    const pushed = await mesh.controlPlane.push(
      routes('orders', [...list, ...keepWarm], overrides),
    );
    if (pushed.errorDetail) throw new Error(pushed.errorDetail.message);
  };
  await mesh.controlPlane.push(
    listener('orders'),
    backends.map(backend => [cluster(backend.name), endpoints(backend.name, [backend])]),
  );
  await setRoutes([]);
  const caller = mesh.client('orders');
  for (const name of names) await caller.whoAnswers({ path: `/warm/${name}` });
  return { ...mesh, backends, caller, setRoutes };
}

const regex = pattern => ({ regex: pattern });

t.test('paths match as the route says', async t => {
  const { caller, setRoutes } = await startTarget(t, ['yes', 'no']);
  const cases = [
    [{ path: '/a.B/C' }, ['/a.B/C'], ['/a.B/Cd', '/a.b/c', '/a.B/']],
    [{ path: '/a.B/C', case_sensitive: false }, ['/A.b/c', '/a.B/C'], ['/a.B/Cd']],
    [{ prefix: '/a.B/' }, ['/a.B/C', '/a.B/'], ['/a.Bc/D', '/a.b/C', '/x/a.B/']],
    [{ prefix: '/a.B/', case_sensitive: false }, ['/A.b/C'], ['/A.bc/D']],
    [{ path_separated_prefix: '/a.B' }, ['/a.B/C', '/a.B'], ['/a.Bc/D']],
    [{ safe_regex: regex('/a/b|/c/d') }, ['/a/b', '/c/d'], ['/a/bx', '/x/c/d']],
    [{ safe_regex: regex('(?i)/a/[[:digit:]]+') }, ['/A/12'], ['/a/1x']],
    [{ safe_regex: regex('/a/b'), case_sensitive: false }, ['/a/b'], ['/A/b']],
    [{ safe_regex: regex('/(a+)+/b') }, ['/aaa/b'], [`/${'a'.repeat(200)}/c`]],
    [{ prefix: '', grpc: {} }, ['/a/b'], []],
    [{ prefix: '', query_parameters: [{ name: 'q', present_match: true }] }, [], ['/a/b']],
    [{ path: '__proto__' }, [], ['/a/b']],
  ];
  for (const [match, hits, misses] of cases) {
    await setRoutes([route('yes', { match }), route('no')]);
    for (const path of [...hits, ...misses]) {
      const expected = hits.includes(path) ? 'yes' : 'no';
      t.equal(await caller.whoAnswers({ path }), expected, `${JSON.stringify(match)} on ${path}`);
    }
  }
});

t.test('headers match as the route says', async t => {
  const { caller, setRoutes } = await startTarget(t, ['yes', 'no']);
  const absent = null;
  const range = (start, end) => ({ range_match: { start, end } });
  const cases = [
    [{ exact_match: 'a' }, ['a'], ['A', 'ab', absent]],
    [{ exact_match: '' }, [''], ['a', absent]],
    [{ exact_match: 'a,b' }, [['a', 'b']], ['a']],
    [{ prefix_match: 'ab' }, ['abc'], ['cab']],
    [{ suffix_match: 'ab' }, ['cab'], ['abc']],
    [{ contains_match: 'b' }, ['abc'], ['ac']],
    [{ safe_regex_match: regex('a|b') }, ['a', 'b'], ['ax', 'xb', absent]],
    [{ string_match: { exact: 'aB', ignore_case: true } }, ['Ab'], ['abc']],
    [{ string_match: { prefix: 'aB', ignore_case: true } }, ['Abc'], ['cab']],
    [{ string_match: { suffix: 'aB' } }, ['caB'], ['cab']],
    [{ string_match: { contains: 'B', ignore_case: true } }, ['abc'], ['ac']],
    [{ string_match: { safe_regex: regex('a'), ignore_case: true } }, ['a'], ['A']],
    [range(-5, 10), ['-5', '0', '9', '+3'], ['10', '-6', '1.5', '1e0', '0x1', '', absent]],
    [range('9007199254740993', '9007199254740994'), ['9007199254740993'], ['9007199254740992']],
    [{ present_match: true }, ['a', ''], [absent]],
    [{ present_match: false }, [absent], ['a']],
    [{ present_match: true, invert_match: true }, [absent], ['a']],
    [{ present_match: false, invert_match: true }, ['a'], [absent]],
    [{ exact_match: 'a', invert_match: true }, ['b'], ['a', absent]],
    [{ ...range(0, 10), invert_match: true }, ['10', 'x'], ['5', absent]],
    [
      { exact_match: 'a', invert_match: true, treat_missing_header_as_empty: true },
      [absent],
      ['a'],
    ],
    [{ safe_regex_match: regex('^$'), treat_missing_header_as_empty: true }, [absent], ['a']],
    [{ name: 'X-Role', exact_match: 'a' }, ['a'], ['b']],
    [{ name: 'content-type', exact_match: 'application/grpc' }, [absent], []],
    [{ name: 'constructor', present_match: true }, [], [absent]],
    [{ name: 'not a legal key', present_match: true }, [], [absent]],
  ];
  for (const [matcher, hits, misses] of cases) {
    const match = { prefix: '', headers: [{ name: 'x-role', ...matcher }] };
    await setRoutes([route('yes', { match }), route('no')]);
    for (const value of [...hits, ...misses]) {
      const metadata = value === absent ? {} : { 'x-role': value };
      const title = `${JSON.stringify(matcher)} on ${JSON.stringify(value)}`;
      t.equal(await caller.whoAnswers({ metadata }), hits.includes(value) ? 'yes' : 'no', title);
    }
  }

  const headers = [{ name: 'x-bin', present_match: true }];
  await setRoutes([route('yes', { match: { prefix: '', headers } }), route('no')]);
  const metadata = { 'x-bin': Buffer.from('a') };
  t.equal(await caller.whoAnswers({ metadata }), 'no', 'binary headers are never seen (gRFC A28)');
});

t.test('a fraction takes its share, and the rest go on to later routes', async t => {
  const { caller, setRoutes } = await startTarget(t, ['yes', 'no']);
  const share = async (default_value, calls) => {
    const match = { prefix: '', runtime_fraction: { default_value } };
    await setRoutes([route('yes', { match }), route('no')]);
    return ((await caller.tally(calls)).yes ?? 0) / calls;
  };
  t.equal(await share({ numerator: 0 }, 30), 0);
  t.equal(await share({ numerator: 100 }, 30), 1);
  t.equal(await share({ numerator: 4_000_000_000 }, 30), 1, 'more than the whole is the whole');
  for (const fraction of [
    { numerator: 25 },
    { numerator: 2500, denominator: 'TEN_THOUSAND' },
    { numerator: 250_000, denominator: 'MILLION' },
  ]) {
    t.ok(Math.abs((await share(fraction, 200)) - 0.25) < 0.1, JSON.stringify(fraction));
  }
});

t.test('weighted clusters share calls by the sum of their weights', async t => {
  const { caller, setRoutes } = await startTarget(t, ['a', 'b', 'c']);
  await setRoutes([route({ a: 3, c: 0, b: 1 })]);
  const { a, b, ...others } = await caller.tally(400);
  t.ok(Math.abs(a - 300) < 40 && a + b === 400, `${a} to ${b}`);
  t.same(others, {});

  const clusters = [{ name: 'c' }, { name: 'b', weight: 5 }, { name: 'b', weight: 5 }];
  await setRoutes([route({}, { action: { weighted_clusters: { clusters, total_weight: 100 } } })]);
  t.same(await caller.tally(30), { b: 30 }, 'total_weight has no say');
});

t.test('an action that a client cannot perform fails only the calls that match it', async t => {
  const { caller, setRoutes } = await startTarget(t, ['rest']);
  const match = { prefix: '/odd' };
  for (const action of ['non_forwarding_action', 'redirect', 'direct_response']) {
    await setRoutes([{ match, [action]: {} }, route('rest')]);
    t.match(await caller.failure({ path: '/odd/Call' }), {
      code: status.UNAVAILABLE,
      details: action,
    });
    t.equal(await caller.whoAnswers(), 'rest');
  }
});

t.test('a route whose cluster cannot be chosen fails its calls, and no others', async t => {
  const { caller, setRoutes } = await startTarget(t, ['rest']);
  for (const [problem, action] of Object.entries({
    cluster_header: { cluster_header: 'x-cluster' },
    'no cluster': {},
  })) {
    await setRoutes([route('unused', { match: { path: '/a/B' }, route: action }), route('rest')]);
    t.match((await caller.failure({ path: '/a/B' })).details, problem);
    t.equal(await caller.whoAnswers(), 'rest');
  }
});

t.test('the most specific virtual host is chosen, in whatever order they are listed', async t => {
  const { controlPlane, client } = await startMesh(t);
  const hosts = {
    any: '*',
    prefix: 'api.*',
    longPrefix: 'api.shop.*',
    suffix: '*.test',
    longSuffix: '*.shop.test',
    exact: 'api.shop.test',
    port: 'api.shop.test:8080',
  };
  const expected = {
    'api.shop.test': 'exact',
    'Api.Shop.Test': 'any',
    'api.shop.test:8080': 'port',
    'www.shop.test': 'longSuffix',
    'api.other.test': 'suffix',
    'api.shop.example': 'longPrefix',
    'api.example': 'prefix',
    'api.': 'any',
    elsewhere: 'any',
  };
  for (const backend of await startBackends(t, ...Object.keys(hosts))) {
    await controlPlane.push(cluster(backend.name), endpoints(backend.name, [backend]));
  }
  const list = Object.entries(hosts).map(([name, domain]) => ({
    name,
    domains: [`unused.${name}`, domain],
    routes: [route(name)],
  }));
  await controlPlane.push(Object.keys(expected).map(name => listener(name, { routes: 'shared' })));
  for (const virtual_hosts of [list, list.toReversed()]) {
    await controlPlane.push(routes('shared', [], { virtual_hosts }));
    for (const [name, host] of Object.entries(expected)) {
      t.equal(await client.whoAnswers(name), host, name);
    }
  }
});

t.test('under the envoy profile, domains match in any case', async t => {
  const { controlPlane, client } = await startMesh(t, { profile: 'envoy' });
  const [blue] = await startBackends(t, 'blue');
  await controlPlane.push(
    listener('Api.shop', { routes: 'shared' }),
    routes('shared', 'blue', { virtualHost: { domains: ['api.SHOP'] } }),
    cluster('blue'),
    endpoints('blue', [blue]),
  );
  t.equal(await client.whoAnswers('Api.shop'), 'blue');
});

t.test(
  'a virtual host is chosen by the default authority, and its port may be ignored',
  async t => {
    const { controlPlane, dial, backends } = await startTarget(t, ['blue']);
    const virtualHost = { domains: ['shop.test'] };
    await controlPlane.push(routes('orders', 'blue', { virtualHost }));
    const caller = dial('orders', { channelOptions: { 'grpc.default_authority': 'shop.test:80' } });
    t.match(await caller.failure(), { details: /No virtual host.*"shop.test:80"/ });

    await controlPlane.push(
      routes('orders', 'blue', { virtualHost, ignore_port_in_host_matching: true }),
    );
    await caller.untilAnswers('blue');
    t.equal(backends[0].lastCall.authority, 'shop.test:80');
  },
);

t.test('a route limits the deadline as gRFC A31 says', async t => {
  const { controlPlane, caller, setRoutes, backends } = await startTarget(t, ['blue']);
  const limit = (max_stream_duration, grpc_timeout_header_max) => ({
    max_stream_duration: { max_stream_duration, grpc_timeout_header_max },
  });
  // The Listener's limit, the route's action, the caller's timeout and the result, in minutes.
  const cases = [
    [undefined, {}, Infinity, Infinity],
    [undefined, { timeout: '60s' }, Infinity, Infinity],
    [undefined, limit('120s'), Infinity, 2],
    [undefined, limit('120s'), 1, 1],
    [undefined, limit('120s'), 3, 2],
    [undefined, limit('120s', '240s'), Infinity, 4],
    [undefined, limit('120s', '0s'), Infinity, Infinity],
    [undefined, limit('315576000000s'), 3, 3],
    ['300s', {}, Infinity, 5],
    ['300s', limit(), Infinity, 5],
    ['300s', limit('0s'), Infinity, Infinity],
    ['300s', limit('420s'), Infinity, 7],
    ['0s', {}, Infinity, Infinity],
  ];
  for (const [max_stream_duration, action, minutes, expected] of cases) {
    const connectionManager = { common_http_protocol_options: { max_stream_duration } };
    await controlPlane.push(listener('orders', { connectionManager }));
    await setRoutes([route('blue', { action })]);
    await caller.whoAnswers({ timeoutMs: minutes * 60_000 });
    const seen = Math.round((backends[0].lastCall.deadline - Date.now()) / 60_000);
    t.equal(seen, expected, JSON.stringify([max_stream_duration, action, minutes]));
  }

  await setRoutes([route('blue', { action: limit('315576000000s') })]);
  t.equal(await caller.whoAnswers({ timeoutMs: Infinity }), 'blue', 'the longest limit works');
  await setRoutes([route('blue', { action: limit('0.020s') })]);
  backends[0].hold();
  t.match(await caller.failure({ timeoutMs: Infinity }), { code: status.DEADLINE_EXCEEDED });
});
