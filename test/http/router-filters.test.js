'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { createProxyHandler } = require('xds-mesh/http');
const { route } = require('xds-mesh/testing');
const { ALWAYS, SESSION, fault, sessionState, typed } = require('../routing/filter-configs');
const { deny, header, policy, rbac } = require('../routing/rbac-configs');
const { until } = require('../support/caller');
const { add, startRouted } = require('./routed');

const faults = fields => ({ name: 'fault', typed_config: fault(fields) });
const sessions = { name: 'session', typed_config: typed(SESSION, sessionState({ name: 's' })) };

t.test("a fault's abort is an ordinary response, with the route's edits", async t => {
  const typed_per_filter_config = {
    fault: fault({ abort: { http_status: 503, percentage: ALWAYS } }),
  };
  const { send, blue } = await startRouted(
    t,
    [
      route('blue', { match: { path: '/broken' }, typed_per_filter_config }),
      { match: { path: '/moved' }, redirect: { path_redirect: '/' }, typed_per_filter_config },
      route('green'),
    ],
    {
      filters: [faults()],
      config: { response_headers_to_add: [add('x-code', '%RESPONSE_CODE%')] },
    },
  );
  const aborted = { status: 503, text: 'fault filter abort' };
  t.has(await send('/broken'), { ...aborted, headers: { 'x-code': '503' } });
  t.has(await send('/moved'), aborted, 'filters run before a redirect');
  t.equal((await send('/')).status, 200);
  t.same(blue.requests, []);
});

for (const profile of ['envoy', 'grpc']) {
  t.test(`a fault is narrowed by cluster, header and calling node (${profile})`, async t => {
    const filters = [
      faults({
        abort: { http_status: 500, percentage: ALWAYS },
        upstream_cluster: 'green',
        headers: [{ name: 'x-test', string_match: { exact: 'yes' } }],
        downstream_nodes: ['canary'],
      }),
    ];
    const list = [route('green', { match: { path: '/green' } }), route('blue')];
    const { send } = await startRouted(t, list, { filters, profile });
    const status = async (path, test, node) =>
      (await send(path, { headers: { 'x-test': test, 'x-envoy-downstream-service-node': node } }))
        .status;
    t.equal(await status('/green', 'yes', 'canary'), 500);
    t.equal(await status('/blue', 'yes', 'canary'), 200);
    t.equal(await status('/green', 'no', 'canary'), 200);
    t.equal(await status('/green', 'yes', 'other'), 200);
  });
}

t.test(
  "a fault's invalid matcher fails HTTP requests, and gRPC still takes the Listener",
  async t => {
    const headers = [{ name: 'x-test', string_match: { safe_regex: { regex: '(' } } }];
    const filters = [faults({ abort: { http_status: 500, percentage: ALWAYS }, headers })];
    const { failure } = await startRouted(t, [route('blue')], { filters, profile: 'grpc' });
    t.match(await failure('http://orders/'), { code: 'FILTER_FAILED', message: /headers\[0\]/ });
  },
);

t.test('a delay holds a request back, and one that is aborted gives up its place', async t => {
  const delay = { header_delay: {}, percentage: ALWAYS };
  const abort = { header_abort: {}, percentage: ALWAYS };
  const filters = [faults({ delay, abort, max_active_faults: 1 })];
  const { send, clock, blue } = await startRouted(t, [route('blue')], {
    filters,
    manualClock: true,
  });
  await send('/');
  const delayed = { 'x-envoy-fault-delay-request': '1000' };
  const probe = async () =>
    (await send('/probe', { headers: { 'x-envoy-fault-abort-request': '500' } })).status;
  const urls = () => blue.requests.map(({ url }) => url).filter(url => url !== '/probe');

  const controller = new AbortController();
  const dropped = send('/dropped', { headers: delayed, signal: controller.signal });
  t.equal(await probe(), 200, 'the one place is taken');
  controller.abort();
  await t.rejects(dropped, { name: 'AbortError' });
  t.equal(await probe(), 500, 'and free again');

  const late = send('/late', { headers: delayed });
  await probe();
  t.same(urls(), ['/']);
  await clock.advance(1000);
  t.equal((await late).status, 200);
  t.same(urls(), ['/', '/late']);
});

for (const [what, to] of [
  ['endpoint', 'both'],
  ['weighted cluster', { blue: 1, green: 1 }],
]) {
  t.test(`a session cookie keeps its ${what}`, async t => {
    const { send } = await startRouted(t, [route(to)], { filters: [sessions] });
    const cookies = new Map();
    await until(async () => {
      const { headers } = await send('/');
      return cookies.set(headers['x-backend'], headers['set-cookie'].split(';')[0]).size === 2;
    }, 'both backends');
    for (const [name, cookie] of cookies) {
      for (let i = 0; i < 8; i++) {
        const { headers } = await send('/', { headers: { cookie } });
        t.same([headers['x-backend'], headers['set-cookie']], [name, undefined]);
      }
    }
  });
}

t.test("a session cookie is set beside the backend's own, whatever the path becomes", async t => {
  const state = sessionState({ name: 's', path: '/shop' });
  const filters = [{ name: 'session', typed_config: typed(SESSION, state) }];
  const list = [route('blue', { match: { prefix: '/shop/' }, action: { prefix_rewrite: '/' } })];
  const { send, blue } = await startRouted(t, list, { filters });
  blue.handler = (_, res) => res.setHeader('set-cookie', 'own=1').end();
  const value = Buffer.from(`${blue.address};blue`).toString('base64');
  const { headers } = await send('/shop/a');
  t.same(headers['set-cookie'], ['own=1', `s=${value}; Path=/shop; HttpOnly`]);
});

t.test('a gateway runs RBAC even where there is no route or no virtual host', async t => {
  const filters = [rbac({ rules: deny({ banned: policy(header('x-user', 'banned')) }) })];
  const config = { virtualHost: { domains: ['shop'] } };
  const { ask } = await startGateway(t, [route('blue', { match: { path: '/a' } })], {
    filters,
    config,
  });
  for (const [host, path, status] of [
    ['shop', '/a', 200],
    ['shop', '/b', 404],
    ['other', '/a', 404],
  ]) {
    t.equal((await ask(path, { host })).status, status);
    t.equal((await ask(path, { host, 'x-user': 'banned' })).status, 403);
  }
});

t.test("a gateway strips internal-only headers, and knows its caller's address", async t => {
  const value = '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT% %DOWNSTREAM_LOCAL_ADDRESS%';
  const list = [
    route('green', { match: { prefix: '/', headers: [{ name: 'x-staff', present_match: true }] } }),
    route('blue', { request_headers_to_add: [add('x-ends', value)] }),
  ];
  const config = { internal_only_headers: ['x-staff'] };
  const { ask, port } = await startGateway(t, list, { config });
  const seen = JSON.parse((await ask('/', { 'x-staff': '1' })).text);
  t.has(seen, { backend: 'blue', headers: { 'x-ends': `127.0.0.1 127.0.0.1:${port}` } });
  t.notOk(seen.headers['x-staff']);
});

t.test("a gateway's own failures get the route's response edits", async t => {
  const list = [{ match: { prefix: '/' }, route: { cluster_header: 'x-to' } }];
  const config = { response_headers_to_add: [add('x-code', '%RESPONSE_CODE%')] };
  const { ask } = await startGateway(t, list, { config });
  t.has(await ask('/'), { status: 503, headers: { 'x-code': '503' } });
});

t.test('a handler that throws fails its own request, and no other', async t => {
  const list = [{ match: { path: '/local' }, direct_response: { status: 200 } }, route('blue')];
  const { dispatcher, who } = await startRouted(t, list);
  for (const path of ['/local', '/sent']) {
    const thrown = new Error('from the handler');
    const error = await new Promise(resolve =>
      dispatcher.dispatch(
        { origin: 'http://orders', path, method: 'GET' },
        {
          onRequestStart() {},
          onResponseStart() {
            throw thrown;
          },
          onResponseError: (_, reason) => resolve(reason),
        },
      ),
    );
    t.equal(error, thrown);
  }
  t.equal(await who('/'), 'blue');
});

/** `ask(path, headers)` goes through a gateway in front of `startRouted`'s mesh. */
async function startGateway(t, list, options) {
  const { xds } = await startRouted(t, list, options);
  const handler = createProxyHandler({ client: xds, listener: 'orders' });
  const server = http.createServer(handler);
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => (server.close(), server.closeAllConnections(), handler.close()));
  const { port } = server.address();
  const ask = async (path, headers) => {
    const [res] = await once(http.get({ host: '127.0.0.1', port, path, headers }), 'response');
    return { status: res.statusCode, headers: res.headers, text: await text(res) };
  };
  return { ask, port };
}
