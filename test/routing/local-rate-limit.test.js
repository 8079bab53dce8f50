'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { XdsClient, register } = require('xds-mesh');
const { route, routes, serverListener, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { createServer } = require('../support/xds-server');
const { accept, listenerWith, typed } = require('./filter-configs');
const configs = require('./rate-limit-configs');

const { adding, bucket, byHeader, limit, local, overriding, rule } = configs;

async function start(t, config, { list, start = startHttpBackend } = {}) {
  const mesh = await startHttpMesh(t, { manualClock: true });
  const backend = await start(t, 'blue');
  const [, plain, ...rest] = service('orders', [backend]);
  const table = list ? routes('orders', list) : plain;
  await mesh.controlPlane.push(listenerWith(limit(config)), table, ...rest);
  const statuses = async (...requests) => {
    const found = [];
    for (const request of requests) {
      const [path, headers] = typeof request === 'string' ? [request] : ['/', request];
      const response = await mesh.fetch(`http://orders${path}`, { headers });
      await response.arrayBuffer();
      found.push(response.status);
    }
    return found;
  };
  return { ...mesh, backend, statuses };
}

t.test('a bucket starts full, refuses when empty, and fills evenly up to its size', async t => {
  const token_bucket = { ...bucket(2, '10s'), tokens_per_fill: 2 };
  const { statuses, clock, backend } = await start(t, local(0, { token_bucket }));
  t.same(await statuses('/', '/', '/'), [200, 200, 429]);
  t.equal(backend.requests.length, 2);
  clock.advance(4999);
  t.same(await statuses('/'), [429]);
  clock.advance(1);
  t.same(await statuses('/', '/'), [200, 429]);
  clock.advance(60_000);
  t.same(await statuses('/', '/', '/'), [200, 200, 429]);
});

t.test('a refusal has the configured status and headers, and says when to come back', async t => {
  const fields = {
    response_headers_to_add: [adding('x-why', 'quota')],
    enable_x_ratelimit_headers: 'DRAFT_VERSION_03',
    enable_retry_after_header: true,
  };
  const { fetch, clock } = await start(t, local(1, fields));
  const allowed = Object.fromEntries((await fetch('http://orders/')).headers);
  t.match(allowed, { 'x-ratelimit-limit': '1', 'x-ratelimit-remaining': '0', 'x-why': undefined });
  clock.advance(15_000);
  const refused = await fetch('http://orders/');
  t.equal(await refused.text(), 'local_rate_limited');
  t.match(Object.fromEntries(refused.headers), {
    'x-why': 'quota',
    'x-ratelimit-reset': '45',
    'retry-after': '45',
  });

  for (const [code, expected] of [
    ['ServiceUnavailable', 503],
    ['OK', 429],
  ]) {
    const { statuses } = await start(t, local(0, { status: { code } }));
    t.same(await statuses('/'), [expected]);
  }
});

t.test('a limit is enforced unless it is turned off, or only marks requests', async t => {
  const marks = { request_headers_to_add_when_not_enforced: [adding('x-over', 'yes')] };
  const bare = await start(t, local(1, { filter_enabled: undefined, filter_enforced: undefined }));
  t.same(await bare.statuses('/', '/'), [200, 429]);
  const off = await start(t, local(0, { ...marks, filter_enabled: { default_value: {} } }));
  t.equal((await off.echo('http://orders/')).headers['x-over'], undefined);
  const watching = await start(t, local(1, { ...marks, filter_enforced: undefined }));
  t.equal((await watching.echo('http://orders/')).headers['x-over'], undefined);
  t.equal((await watching.echo('http://orders/')).headers['x-over'], 'yes');
});

t.test('descriptors have buckets of their own, and a forgotten one gains nothing', async t => {
  const entry = (value, tokens) => ({
    entries: [{ key: 'user', value }],
    token_bucket: bucket(tokens),
  });
  const config = local(1, {
    descriptors: [entry('vip', 2), entry('', 1)],
    always_consume_default_token_bucket: false,
    max_dynamic_descriptors: 2,
  });
  const list = [route('orders', { action: { rate_limits: [rule(byHeader('user'))] } })];
  const { statuses, clock } = await start(t, config, { list });
  const as = (...users) => statuses(...users.map(user => ({ 'x-user': user })));
  t.same(await as('vip', 'vip', 'vip'), [200, 200, 429]);
  t.same(await as('a', 'a', 'b', 'b'), [200, 429, 200, 429]);
  t.same(await as('c', 'b', 'a'), [200, 429, 429], 'a is forgotten, and still over');
  clock.advance(60_000);
  t.same(await as('a', 'a', 'b', 'b'), [200, 429, 200, 429]);
  t.same(await statuses('/', '/'), [200, 429], 'the default bucket takes the rest');
});

t.test('by default a wildcard limits each of many callers, and refuses no newcomer', async t => {
  const descriptors = [{ entries: [{ key: 'user' }], token_bucket: bucket(1) }];
  const rate_limits = [{ ...rule(byHeader('user')), disable_key: 'unset' }];
  const list = [route('orders', { action: { rate_limits } })];
  const { statuses } = await start(t, local(1000, { descriptors }), { list });
  const users = Array.from({ length: 25 }, (_, i) => ({ 'x-user': `u${i}` }));
  t.same(new Set(await statuses(...users)), new Set([200]));
  t.same(new Set(await statuses(...users)), new Set([429]));
});

t.test('each route that overrides has its own bucket, which updates do not refill', async t => {
  const own = prefix => route('orders', { match: { prefix }, ...overriding(local(1)) });
  const plain = prefix => route('orders', { match: { prefix } });
  const list = [own('/a'), own('/b'), plain('/c'), plain('/d')];
  const { statuses, controlPlane, fetch } = await start(t, local(1), { list });
  t.same(await statuses('/a', '/a', '/b', '/c', '/d'), [200, 429, 200, 200, 429]);

  const update = async (prefix, routeList, config) => {
    const filters = [{ ...limit(local(1)), name: 'off', disabled: true }, limit(config)];
    const added = { match: { prefix }, direct_response: { status: 204 }, ...overriding(local(9)) };
    await accept(controlPlane, listenerWith(...filters), routes('orders', [added, ...routeList]));
    await until(
      async () => (await fetch(`http://orders${prefix}`).catch(() => {}))?.status === 204,
    );
  };
  await update('/new', list, local(1));
  t.same(await statuses('/a', '/b', '/c'), [429, 429, 429]);
  await update('/zero', list, local(2));
  t.same(await statuses('/a', '/c', '/c', '/c'), [429, 200, 200, 429], 'a new limit starts full');
});

t.test('gRPC channels to one target share a bucket', async t => {
  const fields = { response_headers_to_add: [adding('x-why', 'quota')] };
  const { dial } = await start(t, local(1, fields), { start: startBackend });
  t.equal(await dial('orders').whoAnswers(), 'blue');
  t.match(await dial('orders').failure(), {
    code: status.UNAVAILABLE,
    trailers: { 'x-why': 'quota' },
  });
});

t.test('the runtime turns a limit on and off, and does not refill it', async t => {
  const { controlPlane } = await startHttpMesh(t);
  const backend = await startBackend(t, 'blue');
  const layer = values =>
    typed('envoy.service.runtime.v3.Runtime', { name: 'live', layer: values });
  const config = local(1, {
    filter_enabled: { default_value: {}, runtime_key: 'on' },
    rate_limited_as_resource_exhausted: true,
  });
  const [, ...rest] = service('orders', [backend]);
  await controlPlane.push(listenerWith(limit(config)), ...rest, layer({ on: 100 }));
  const layers = [{ name: 'live', rtds_layer: { name: 'live', rtds_config: { ads: {} } } }];
  const xds = new XdsClient({
    bootstrap: { ...controlPlane.envoyBootstrap(), layered_runtime: { layers } },
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  const caller = createCaller(t, 'xds:///orders');
  t.same(await caller.tally(3), { blue: 1, RESOURCE_EXHAUSTED: 2 });
  await controlPlane.push(layer({ on: 100, other: 1 }));
  t.same(await caller.tally(3), { RESOURCE_EXHAUSTED: 3 });
  await controlPlane.push(layer({ on: 0 }));
  await caller.untilAnswers('blue');
});

t.test('a server limits each connection apart, and tells callers what is left', async t => {
  const mesh = await startHttpMesh(t);
  const { bind, calls } = createServer(t, mesh);
  const port = await bind();
  const config = local(1, {
    local_rate_limit_per_downstream_connection: true,
    enable_x_ratelimit_headers: 'DRAFT_VERSION_03',
  });
  await accept(mesh.controlPlane, serverListener(port.address, { filters: [limit(config)] }));
  await port.bound;
  for (const caller of [port.dial(), port.dial()]) {
    t.equal(await caller.whoAnswers(), 'anonymous');
    t.match(await caller.failure(), {
      code: status.UNAVAILABLE,
      trailers: { 'x-ratelimit-remaining': '0' },
    });
  }
  t.equal(calls.length, 2);
});

t.test('an invalid limit is rejected by its field, and the last good one goes on', async t => {
  const { controlPlane, statuses } = await start(t, local(1));
  t.same(await statuses('/'), [200]);
  const twice = { entries: [{ key: 'a', value: 'b' }], token_bucket: bucket(1) };
  for (const [fields, problem] of [
    [{ token_bucket: bucket(1, '0.01s') }, /fill_interval is below 50 ms/],
    [{ token_bucket: { max_tokens: 1 } }, /fill_interval is required/],
    [{ token_bucket: { ...bucket(1), tokens_per_fill: 0 } }, /tokens_per_fill must be above zero/],
    [{ descriptors: [twice, twice] }, /descriptors\[1\].entries repeats/],
    [{ max_dynamic_descriptors: 2e6 }, /max_dynamic_descriptors/],
    [{ stage: 11 }, /stage is 11/],
    [{ local_cluster_rate_limit: {} }, /local_cluster_rate_limit/],
    [{ response_headers_to_add: [adding('x', 'a\r\nb: c')] }, /response_headers_to_add\[0\]/],
  ]) {
    const { errorDetail } = await controlPlane.push(listenerWith(limit(local(1, fields))));
    t.match(errorDetail?.message, problem);
  }
  const empty = route('orders', overriding(local(1, { token_bucket: undefined })));
  const { errorDetail } = await controlPlane.push(routes('orders', [empty]));
  t.match(errorDetail?.message, /token_bucket is required in an override/);
  t.same(await statuses('/'), [429]);
});
