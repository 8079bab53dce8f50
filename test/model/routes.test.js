'use strict';

const t = require('tap');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { add, startRouted } = require('../http/routed');
const { accept } = require('../routing/filter-configs');
const { startBackends } = require('../support/backend');
const { startMesh } = require('../support/mesh');
const { check, checkInMemory } = require('./check');
const { checkUsers } = require('./graph-users');
const { expectFirstMatch, flatten, random } = require('./route-index');
const { MAX_ROUTES, routingCase } = require('./route-model');

t.test('the route index finds what a first-match scan finds, for gRPC and HTTP', async t => {
  const { lookups, matched } = await checkInMemory('routes');
  t.ok(matched > lookups / 4, `${matched} of ${lookups} requests match some route`);
});

t.test('users of one Listener end up with what a new graph gives, and leave nothing', async t => {
  const { channels, scopedChannels } = await checkInMemory('users');
  t.ok(channels > 100 && scopedChannels > 20, `${channels} channels, ${scopedChannels} scoped`);
});

t.test('a host with no virtual host follows the Listener to routes that do not exist', async t => {
  const steps = [['set', 0, 0], ['set', 2, 2], ['request', 'a', 'k1'], ['turn'], ['set', 0, 1]];
  await t.resolves(checkUsers({ start: [], steps }, { add() {} }));
});

t.test('a gRPC call goes to the backend of the first route that matches it', async t => {
  const { controlPlane, client } = await startMesh(t, { random });
  const names = Array.from({ length: MAX_ROUTES }, (_, index) => `c${index}`);
  const backends = await startBackends(t, ...names);
  const keepWarm = names.map(name => route(name, { match: { path: `/warm/${name}` } }));
  await controlPlane.push(
    listener('orders'),
    routes('orders', keepWarm),
    backends.map(backend => [cluster(backend.name), endpoints(backend.name, [backend])]),
  );
  const caller = client('orders');
  await caller.whoAnswers({ path: '/warm/c0' });
  const checked = check(routingCase, 15, async ({ matches, requests }) => {
    const list = matches.map((match, index) => route(names[index], { match }));
    await accept(controlPlane, routes('orders', [...list, ...keepWarm]));
    for (const request of requests) {
      const { role, tier } = request.headers;
      const { name } = await caller.call({ path: request.path, metadata: { role, tier } });
      expectFirstMatch(names.indexOf(name), matches, 'grpc', request);
    }
  });
  await t.resolves(checked);
});

t.test('an HTTP request gets the answer of the first route that matches it', async t => {
  const answer = (match, index) => ({
    match,
    direct_response: { status: 200 },
    response_headers_to_add: [add('x-route', String(index))],
  });
  const last = answer({ prefix: '' }, -1);
  const { controlPlane, send } = await startRouted(t, [last], { random, profile: 'grpc' });
  await send('/');
  const checked = check(routingCase, 15, async ({ matches, requests }) => {
    await accept(controlPlane, routes('orders', [...matches.map(answer), last]));
    for (const request of requests) {
      const { method, path, search, headers } = request;
      const response = await send(path + search, { method, headers: flatten(headers) });
      expectFirstMatch(Number(response.headers['x-route']), matches, 'http', request);
    }
  });
  await t.resolves(checked);
});
