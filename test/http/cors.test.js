'use strict';

const t = require('tap');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { startHttpBackend, startHttpMesh } = require('../support/http');

const FILTERS = 'type.googleapis.com/envoy.extensions.filters.http';
const http_filters = [
  { name: 'cors', typed_config: { '@type': `${FILTERS}.cors.v3.Cors` } },
  { name: 'router', typed_config: { '@type': `${FILTERS}.router.v3.Router` } },
];
const origin = 'https://shop.test';
const SHOP = { allow_origin_string_match: [{ exact: origin }] };
const STRANGER = { origin: 'https://other.test' };
const policy = fields => ({
  typed_per_filter_config: { cors: { '@type': `${FILTERS}.cors.v3.CorsPolicy`, ...fields } },
});

/** `get` and `preflight` give the backend that answered, and the CORS headers without their prefix. */
async function start(t, list, overrides, backend) {
  const mesh = await startHttpMesh(t);
  await mesh.controlPlane.push([
    listener('orders', { connectionManager: { http_filters } }),
    routes('orders', list, overrides),
    cluster('orders'),
    endpoints('orders', [backend ?? (await startHttpBackend(t))]),
  ]);
  const send = async (method, headers) => {
    const request = { origin: 'http://orders', path: '/', method, headers: { origin, ...headers } };
    const response = await mesh.dispatcher.request(request);
    await response.body.dump();
    const kept = Object.entries(response.headers).filter(([name]) =>
      /^access-|^x-backend/.test(name),
    );
    const entries = kept.map(([name, value]) => [name.replace(/^access-control-|^x-/, ''), value]);
    return { status: response.statusCode, ...Object.fromEntries(entries) };
  };
  const get = headers => send('GET', headers);
  const preflight = headers =>
    send('OPTIONS', { 'access-control-request-method': 'PUT', ...headers });
  return { ...mesh, send, get, preflight };
}

const FORWARDED = { status: 200, backend: 'backend' };

t.test('an allowed origin has its preflights answered and its responses marked', async t => {
  const { send, get, preflight } = await start(t, [
    route(
      'orders',
      policy({
        ...SHOP,
        allow_methods: 'GET,PUT',
        allow_headers: 'x-a',
        expose_headers: 'x-b',
        max_age: '60',
        allow_credentials: true,
      }),
    ),
  ]);
  const marks = { 'allow-origin': origin, 'allow-credentials': 'true', 'expose-headers': 'x-b' };
  t.same(await get(), { ...FORWARDED, ...marks });
  t.same(await send('OPTIONS'), { ...FORWARDED, ...marks }, 'OPTIONS alone is no preflight');
  t.same(await preflight(), {
    status: 200,
    ...marks,
    'allow-methods': 'GET,PUT',
    'allow-headers': 'x-a',
    'max-age': '60',
  });
  t.same(await get(STRANGER), FORWARDED);
  t.same(await preflight(STRANGER), FORWARDED);
});

t.test('wildcards echo what was asked for', async t => {
  const { preflight } = await start(t, [
    route(
      'orders',
      policy({
        allow_origin_string_match: [{ exact: '*' }],
        allow_methods: '*',
        allow_headers: '*',
        allow_private_network_access: true,
      }),
    ),
  ]);
  const asked = {
    'access-control-request-headers': 'x-c',
    'access-control-request-private-network': 'true',
  };
  t.same(await preflight(asked), {
    status: 200,
    'allow-origin': origin,
    'allow-methods': 'PUT',
    'allow-headers': 'x-c',
    'allow-private-network': 'true',
  });
});

t.test("other origins' preflights can be kept from the backend", async t => {
  const strict = policy({ ...SHOP, forward_not_matching_preflights: false });
  const { preflight } = await start(t, [route('orders', strict)]);
  t.same(await preflight(STRANGER), { status: 200 });
});

t.test('each setting comes from the most specific level that has it', async t => {
  const { preflight } = await start(t, [route('orders', policy({ max_age: '1' }))], {
    virtualHost: policy({
      max_age: '2',
      allow_methods: 'PUT',
      filter_enabled: { default_value: {} },
    }),
    ...policy({ ...SHOP, allow_methods: 'GET' }),
  });
  t.same(await preflight(), {
    status: 200,
    'allow-origin': origin,
    'allow-methods': 'PUT',
    'max-age': '1',
  });
});

t.test('the `cors` fields apply unless there is an override', async t => {
  const tagged = { prefix: '', headers: [{ name: 'x-new', present_match: true }] };
  const list = [
    route('orders', { match: tagged, ...policy({ max_age: '1' }) }),
    route('orders', { action: { cors: { max_age: '2' } } }),
  ];
  const { preflight } = await start(t, list, { virtualHost: { cors: SHOP } });
  t.same(await preflight(), { status: 200, 'allow-origin': origin, 'max-age': '2' });
  t.same(await preflight({ 'x-new': '1' }), FORWARDED);
});

t.test('a disabled policy does nothing, nor does one on a direct response', async t => {
  const off = policy({ ...SHOP, filter_enabled: { default_value: { numerator: 0 } } });
  t.same(await (await start(t, [route('orders', off)])).preflight(), FORWARDED);
  const direct = { match: { prefix: '' }, direct_response: { status: 418 }, ...policy(SHOP) };
  t.same(await (await start(t, [direct])).preflight(), { status: 418 });
});

t.test('under `grpc`, a bad policy fails HTTP requests and no gRPC call', async t => {
  const list = [route('orders', policy({ allow_methods: 'GET\r\nx: y' }))];
  const { get, client } = await start(t, list, {}, await startBackend(t, 'blue'));
  t.equal(await client.whoAnswers('orders'), 'blue');
  await t.rejects(get(), /allow_methods has a line break/);
});
