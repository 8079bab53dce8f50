'use strict';

const t = require('tap');
const { ClusterType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { deny, RBAC, startGateway, typed } = require('../support/gateway');
const { startHttpBackend, startHttpMesh } = require('../support/http');

const OPEN = { typed_per_filter_config: { rbac: typed(`${RBAC}PerRoute`) } };
const MUTATION = 'envoy.extensions.filters.http.header_mutation.v3.HeaderMutation';
const mutate = (...request_mutations) => ({ mutations: { request_mutations } });
const adding = (key, value) => ({ append: { header: { key, value } } });
const tag = value => ({ request_headers_to_add: [{ header: { key: 'x-route', value } }] });

/** A request is retried once its route has become `next`, and its cluster has been let go. */
async function retryAfterChange(t, next, init, handler) {
  const retry_policy = { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } };
  const own = typed(`${MUTATION}PerRoute`, mutate(adding('x-key', 'old'), { remove: 'x-mine' }));
  const typed_per_filter_config = { ...OPEN.typed_per_filter_config, mutation: own };
  const first = route('edge', { action: { retry_policy }, typed_per_filter_config, ...tag('old') });
  const typed_config = typed(MUTATION, mutate(adding('x-seen', '%REQ(x-seen)%+')));
  const filters = [deny(), { name: 'mutation', typed_config }];
  const settings = { filters, upgrade_configs: [{ upgrade_type: 'websocket' }] };
  const options = { profile: 'envoy', routes: routes('edge', [first]) };
  const { backend, controlPlane, send } = await startGateway(t, settings, options);
  const green = await startHttpBackend(t, 'green', (req, res, echo) =>
    handler && req.url === '/held' ? handler(res, echo) : echo(),
  );
  let held;
  backend.handler = (req, res, echo) => (req.url === '/held' ? (held = res) : echo());
  const answer = send('/held', init);
  await until(() => held, 'the first attempt');

  const probe = route('green', { match: { path: '/probe' }, ...OPEN });
  const table = routes('edge', [probe, ...next]);
  await controlPlane.push([table, cluster('green'), endpoints('green', [green])]);
  await until(async () => (await send('/probe')).seen?.backend === 'green', 'the new routes');
  held.writeHead(503).end();
  return { ...(await answer), arrived: green.requests.filter(({ url }) => url === '/held') };
}

t.test('a retry whose cluster is retired takes the new route, with its edits alone', async t => {
  const next = [route('green', { ...OPEN, ...tag('new') })];
  const { seen } = await retryAfterChange(t, next, { method: 'POST', body: 'whole' });
  t.same([seen.backend, seen.headers['x-route'], seen.body], ['green', 'new', 'whole']);
});

t.test('it is routed and mutated afresh, from the headers that its caller sent', async t => {
  const match = { prefix: '/', headers: [{ name: 'x-mine', present_match: true }] };
  const init = { headers: { 'x-mine': '1' } };
  const { seen } = await retryAfterChange(t, [route('green', { match, ...OPEN })], init);
  const { 'x-key': key, 'x-mine': mine, 'x-seen': marks } = seen?.headers ?? {};
  t.strictSame([key, mine, marks], [undefined, '1', '+']);
});

t.test('a body with no length is whole there, though the new route keeps none', async t => {
  const init = { method: 'POST', body: 'whole', headers: { 'transfer-encoding': 'chunked' } };
  t.equal((await retryAfterChange(t, [route('green', OPEN)], init)).seen.body, 'whole');
});

t.test('it takes the timeout of the new route', async t => {
  const next = [route('green', { action: { timeout: '0.05s' }, ...OPEN })];
  t.equal((await retryAfterChange(t, next, {}, () => {})).status, 504);
});

t.test('and its retries, less those that it has had', async t => {
  const retry_policy = { retry_on: 'retriable-4xx', num_retries: 3 };
  const next = [route('green', { action: { retry_policy }, ...OPEN })];
  const { status, arrived } = await retryAfterChange(t, next, {}, res => res.writeHead(409).end());
  t.same([status, arrived.length], [409, 3]);
});

t.test('it is judged by the RBAC rules of the new route', async t => {
  const { status, arrived } = await retryAfterChange(t, [route('green')]);
  t.same([status, arrived], [403, []]);
});

t.test('it is not upgraded if the new route forbids that', async t => {
  const action = { upgrade_configs: [{ upgrade_type: 'websocket', enabled: false }] };
  const headers = { connection: 'upgrade', upgrade: 'websocket' };
  const next = [route('green', { action, ...OPEN })];
  const { status, arrived } = await retryAfterChange(t, next, { headers });
  t.same([status, arrived], [403, []]);
});

t.test('it gets the answer of a new route that does not forward', async t => {
  const direct_response = { status: 410, body: { inline_string: 'gone' } };
  const next = [{ match: { prefix: '/' }, direct_response, ...OPEN }];
  t.match(await retryAfterChange(t, next), { status: 410, body: 'gone' });
});

t.test('it gets 404 if no route matches any more', async t => {
  t.equal((await retryAfterChange(t, [])).status, 404);
});

t.test("a request that waits for its cluster keeps its own controls, not its route's", async t => {
  const { controlPlane, fetch, clock } = await startHttpMesh(t, { manualClock: true });
  const held = [];
  const green = await startHttpBackend(t, 'green', (req, res) => held.push(res));
  const to = (name, timeout) => routes('orders', [route(name, { action: { timeout } })]);
  await controlPlane.push([listener('orders'), to('never', '2s')]);
  await controlPlane.push([cluster('green'), endpoints('green', [green])]);
  const sent = fetch('http://orders/', { headers: { 'x-envoy-retry-on': '5xx' } });
  await controlPlane.waitForSubscription(ClusterType, 'never');
  await controlPlane.push(to('green', '600s'));
  await until(() => held.length === 1, 'the first attempt');
  clock.advance(3000);
  held[0].writeHead(503).end();
  await until(() => held.length === 2 || void clock.advance(25), 'the retry');
  held[1].end();
  t.equal((await sent).status, 200);
  t.notOk(green.requests[1].headers['x-envoy-retry-on']);
});
