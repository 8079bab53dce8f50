'use strict';

const { execFile } = require('node:child_process');
const { once } = require('node:events');
const http = require('node:http');
const { networkInterfaces } = require('node:os');
const { inspect, promisify } = require('node:util');
const { Channel, ServerCredentials, status } = require('@grpc/grpc-js');
const t = require('tap');
const { ListenerType, XdsClient } = require('xds-mesh');
const { MeshDispatcher, createProxyHandler } = require('xds-mesh/http');
const {
  cluster,
  endpoints,
  route,
  routes,
  serverListener,
  serverRoutes,
} = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { startRateLimiter } = require('../support/rate-limiter');
const { createServer } = require('../support/xds-server');
const { accept, listenerWith, typed } = require('./filter-configs');
const configs = require('./rate-limit-configs');

const { adding, byHeader, key, limit, overriding, perRoute, rule, serviceAt, shared } = configs;
const URL = 'http://orders/';
const OVER = { overallCode: 'OVER_LIMIT' };
const EVERY = { rate_limits: [rule(key('all'))] };
const ruled = (prefix, rate_limits, fields) =>
  route('orders', { match: { prefix }, action: { rate_limits }, ...fields });

async function start(t, fields, options = {}) {
  const { list = [route('orders')], host = EVERY, start = startHttpBackend, ...rest } = options;
  const { credentials, clusterFields, ...meshOptions } = rest;
  const mesh = await startHttpMesh(t, meshOptions);
  const [backend, limiter] = [await start(t, 'blue'), await startRateLimiter(t, credentials)];
  await mesh.controlPlane.push(
    listenerWith(limit(shared(typeof fields === 'function' ? fields(limiter) : fields))),
    routes('orders', list, { virtualHost: host }),
    ...[cluster('orders'), endpoints('orders', [backend])],
    ...[cluster('rls', clusterFields), endpoints('rls', [limiter])],
  );
  /** What the service is asked about a request. */
  const asked = async (path, headers) => {
    limiter.requests.length = 0;
    await mesh.whoAnswers(`http://orders${path}`, { headers });
    return limiter.requests[0]?.descriptors;
  };
  const statusOf = async () => (await mesh.fetch(URL)).status;
  return { ...mesh, backend, limiter, asked, statusOf };
}

t.test(
  "descriptors come from a route's actions, and one with a part missing is left out",
  async t => {
    const paid = { descriptor_value: 'paid', headers: [{ name: 'x-paid', present_match: true }] };
    const query = { query_parameter_name: 'q', descriptor_key: 'q' };
    const list = [
      ruled('/', [
        rule(byHeader('user'), { destination_cluster: {} }),
        {
          ...rule(byHeader('team', { skip_if_absent: true }), key('k')),
          hits_addend: { number: 3 },
        },
        rule({ header_value_match: paid }),
        rule({ query_parameters: query }),
        { ...rule(key('later')), stage: 1 },
      ]),
    ];
    const { asked, limiter } = await start(t, {}, { list });
    t.same(await asked('/'), ['generic_key=k*3']);
    t.same(await asked('/?q=tea', { 'x-user': 'ann', 'x-team': 'red', 'x-paid': '1' }), [
      'user=ann,destination_cluster=orders',
      'team=red,generic_key=k*3',
      'header_match=paid',
      'q=tea',
    ]);
    t.match(limiter.requests, [{ domain: 'shop', authority: 'rls' }]);
  },
);

t.test("a process's own requests are counted under one of its addresses", async t => {
  const { asked } = await start(t, {}, { host: { rate_limits: [rule({ remote_address: {} })] } });
  const own = Object.values(networkInterfaces()).flat();
  const [descriptor] = await asked('/');
  t.ok(
    own.some(({ address }) => descriptor === `remote_address=${address}`),
    descriptor,
  );
});

t.test('a rule may set its own limit, and say whether callers are told of it', async t => {
  const rate_limits = [
    { ...rule(key('a')), limit: { rate_limit: { requests_per_unit: 5, unit: 'MINUTE' } } },
    { ...rule(key('b')), x_ratelimit_option: 'DRAFT_VERSION_03' },
  ];
  const { fetch, limiter } = await start(t, {}, { host: { rate_limits } });
  const statuses = [5, 9].map(n => ({ currentLimit: { requestsPerUnit: n, unit: 'MINUTE' } }));
  limiter.answer = { overallCode: 'OK', statuses };
  t.equal((await fetch(URL)).headers.get('x-ratelimit-limit'), '9, 9;w=60');
  t.same(limiter.requests[0].descriptors, ['generic_key=a 5 per unit 2', 'generic_key=b']);
});

t.test('a rule that cannot be followed refuses the calls that it might have limited', async t => {
  const metadata = { descriptor_key: 'tier', metadata_key: { key: 'x', path: [{ key: 'y' }] } };
  const host = { rate_limits: [rule(key('all')), rule({ metadata })] };
  const mesh = await start(t, {}, { host, start: startBackend });
  const details = /rate limit cannot be applied: .*rate_limits\[1\].actions\[0\].metadata/;
  t.match(await mesh.dial('orders').failure(), { code: status.UNAVAILABLE, details });

  const { bind, calls } = createServer(t, mesh);
  for (const virtualHost of [host, { rate_limits: [rule({ destination_cluster: {} })] }]) {
    const port = await bind();
    const table = serverRoutes('inbound', [{}], { virtualHost });
    const filters = [limit(shared())];
    await accept(mesh.controlPlane, serverListener(port.address, { filters, routes: table }));
    await port.bound;
    const refusal = { code: status.UNAVAILABLE, details: /^The server is not configured/ };
    t.match(await port.dial().failure(), refusal);
  }
  t.match(mesh.warnings.join(), details);
  t.match(mesh.warnings.join(), /destination_cluster/);
  t.same([calls, mesh.limiter.requests], [[], []]);
});

t.test('a pause of the process, before its question is written, is not counted', async t => {
  const { limiter, statusOf, clock } = await start(
    t,
    { timeout: undefined },
    { manualClock: true },
  );
  limiter.answer = OVER;
  t.equal(await statusOf(), 429);
  const { createCall } = Channel.prototype;
  t.teardown(() => (Channel.prototype.createCall = createCall));
  Channel.prototype.createCall = function (...parameters) {
    clock.advance(500);
    return createCall.apply(this, parameters);
  };
  t.equal(await statusOf(), 429);
});

t.test('a flood that fills the circuit breaker is refused, unless the service is down', async t => {
  const clusterFields = { circuit_breakers: { thresholds: [{ max_requests: 1 }] } };
  const options = { clusterFields, manualClock: true };
  const { limiter, statusOf, clock, warnings } = await start(t, { timeout: '1s' }, options);
  t.equal(await statusOf(), 200);
  limiter.answer = undefined;
  const beside = async () => {
    const count = limiter.requests.length;
    const unanswered = statusOf();
    await until(() => limiter.requests.length > count);
    const overflowing = await statusOf();
    clock.advance(1000);
    return [await unanswered, overflowing];
  };
  t.same(await beside(), [200, 503]);
  t.match(warnings[0], /max_requests is 1. Requests are refused/);
  t.same(await beside(), [200, 200], 'once it has failed, failure_mode_deny decides');
});

t.test("a route's rules replace its virtual host's, unless an override says otherwise", async t => {
  const own = [rule(key('own'))];
  const list = [
    ruled('/own', own),
    ruled('/both', own, overriding(perRoute({ vh_rate_limits: 'INCLUDE' }))),
    ruled('/none', [], overriding(perRoute({ vh_rate_limits: 'IGNORE' }))),
    ruled('/other', own, overriding(perRoute({ domain: 'admin', rate_limits: [rule(key('x'))] }))),
    ruled('/', []),
  ];
  const { asked, limiter } = await start(t, {}, { list });
  t.same(await asked('/'), ['generic_key=all']);
  t.same(await asked('/own'), ['generic_key=own']);
  t.same(await asked('/both'), ['generic_key=own', 'generic_key=all']);
  t.equal(await asked('/none'), undefined);
  t.same(await asked('/other'), ['generic_key=x']);
  t.equal(limiter.requests[0].domain, 'admin');
});

t.test("a process's own requests are internal", async t => {
  t.ok(await (await start(t, { request_type: 'internal' })).asked('/'));
  t.notOk(await (await start(t, { request_type: 'external' })).asked('/'));
});

t.test("a request over the limit gets the service's headers and body, and is not sent", async t => {
  const { fetch, limiter, backend } = await start(t, {
    enable_x_ratelimit_headers: 'DRAFT_VERSION_03',
    enable_retry_after_header: true,
    response_headers_to_add: [adding('x-why', 'quota')],
  });
  const state = (code, limitRemaining, seconds, currentLimit) => ({
    code,
    limitRemaining,
    currentLimit,
    durationUntilReset: { seconds },
  });
  limiter.answer = {
    ...OVER,
    rawBody: Buffer.from('{"wait":true}'),
    responseHeadersToAdd: [{ key: 'Content-Type', value: 'application/json' }],
    statuses: [
      state('OK', 7, 900, { requestsPerUnit: 1000, unit: 'HOUR' }),
      state('OVER_LIMIT', 0, 4, { requestsPerUnit: 10, unit: 'MINUTE', name: 'per-"ip"' }),
    ],
  };
  const response = await fetch(URL);
  t.equal(response.status, 429);
  t.same(await response.json(), { wait: true });
  t.has(Object.fromEntries(response.headers), {
    'content-type': 'application/json',
    'x-envoy-ratelimited': 'true',
    'x-why': 'quota',
    'x-ratelimit-limit': '10, 1000;w=3600, 10;w=60;name="per-\\"ip\\""',
    'x-ratelimit-remaining': '0',
    'x-ratelimit-reset': '4',
    'retry-after': '4',
  });
  t.equal(backend.requests.length, 0);
});

t.test(
  'the service can add headers, but none that splits, frames or redirects a message',
  async t => {
    const { fetch, limiter, warnings } = await start(t, {});
    const headers = [
      ['x-ok', 'yes'],
      ['x-split', 'a\r\nx-evil: 1'],
      ['x-evil: 1\r\nx', 'b'],
      ['content-length', '1'],
      ['transfer-encoding', 'chunked'],
      ['host', 'elsewhere'],
      [':path', '/admin'],
      ['x-huge', 'x'.repeat(20_000)],
    ].map(([name, value]) => ({ key: name, value }));
    limiter.answer = {
      overallCode: 'OK',
      requestHeadersToAdd: headers,
      responseHeadersToAdd: headers,
    };
    const response = await fetch(URL);
    const seen = await response.json();
    t.has(seen, { url: '/', headers: { host: 'orders', 'x-ok': 'yes' } });
    t.equal(response.headers.get('x-ok'), 'yes');
    t.notMatch(JSON.stringify([seen.headers, [...response.headers]]), /x-split|x-evil|x-huge/);
    t.match(warnings.join(), /sent headers that are unsafe/);
  },
);

t.test(
  'a failing service lets requests through, or under failure_mode_deny refuses them',
  async t => {
    const failure = Object.assign(new Error('no store'), { code: status.INTERNAL });
    for (const [fields, expected] of [
      [{}, 200],
      [{ failure_mode_deny: true }, 500],
      [{ failure_mode_deny: true, status_on_error: { code: 'ServiceUnavailable' } }, 503],
    ]) {
      const { limiter, statusOf, warnings } = await start(t, fields);
      for (limiter.answer of [failure, Buffer.from([0xff]), {}, Buffer.alloc(300_000)]) {
        t.equal(await statusOf(), expected);
      }
      t.match(warnings, [/service at cluster "rls" failed: INTERNAL: no store/]);
    }
  },
);

t.test('once it is warm, a silent service is given 20 ms, and its call is cancelled', async t => {
  const fields = { timeout: undefined, failure_mode_deny: true };
  const { limiter, statusOf, clock, warnings } = await start(t, fields, { manualClock: true });
  t.equal(await statusOf(), 200);
  limiter.answer = undefined;
  const pending = statusOf();
  await until(() => limiter.requests[1]);
  clock.advance(20);
  t.equal(await pending, 500);
  t.match(warnings, [/no answer in 20 ms/]);
  await until(() => limiter.requests[1].cancelled);
});

t.test('a request that is aborted takes its question back', async t => {
  const { limiter, fetch, backend } = await start(t, { timeout: '0s' });
  limiter.answer = undefined;
  const controller = new AbortController();
  const pending = fetch(URL, { signal: controller.signal });
  await until(() => limiter.requests[0]);
  controller.abort();
  await t.rejects(pending, { name: 'AbortError' });
  await until(() => limiter.requests[0].cancelled);
  t.equal(backend.requests.length, 0);
});

const atTarget = ({ address }) => serviceAt({ google_grpc: { target_uri: address } });

for (const [kind, where] of [
  ['cluster', () => ({})],
  ['target', atTarget],
]) {
  t.test(`a ${kind} that is down fails requests at once, and is used when it is back`, async t => {
    const fields = limiter => ({ ...where(limiter), timeout: '0s', failure_mode_deny: true });
    const { limiter, statusOf, warnings } = await start(t, fields, {
      serverFeatures: ['trusted_xds_server'],
    });
    limiter.stop();
    t.same([await statusOf(), await statusOf()], [500, 500]);
    t.match(warnings.join(), /ECONNREFUSED/);
    await limiter.start();
    await until(async () => (await statusOf()) === 200);
  });
}

t.test('the service follows its endpoints', async t => {
  const { controlPlane, statusOf } = await start(t, {});
  t.equal(await statusOf(), 200);
  const strict = Object.assign(await startRateLimiter(t), { answer: OVER });
  await controlPlane.push(endpoints('rls', [strict]));
  await until(async () => (await statusOf()) === 429);
});

t.test("the service is reached with its cluster's TLS, and must have the right name", async t => {
  const authority = createAuthority();
  const { cert, key: secret } = authority.issue({ dns: ['rls.test'] });
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(secret) };
  for (const [name, expected] of [
    ['rls.test', 200],
    ['other.test', 500],
  ]) {
    const validation_context = {
      trusted_ca: { inline_string: authority.cert },
      match_typed_subject_alt_names: [{ san_type: 'DNS', matcher: { exact: name } }],
    };
    const typed_config = typed('envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext', {
      common_tls_context: { validation_context },
    });
    const { controlPlane } = await start(
      t,
      { failure_mode_deny: true },
      {
        credentials: ServerCredentials.createSsl(null, [pair]),
        clusterFields: { transport_socket: { name: 'tls', typed_config } },
      },
    );
    const client = new XdsClient({
      bootstrap: controlPlane.envoyBootstrap(),
      logger: { warn() {} },
    });
    const dispatcher = new MeshDispatcher({ client });
    t.teardown(() => dispatcher.destroy().then(() => client.close()));
    t.equal((await fetch(URL, { dispatcher })).status, expected, name);
  }
});

t.test('an invalid filter, or a target that the bootstrap does not allow, is rejected', async t => {
  const { controlPlane, statusOf, limiter } = await start(t, {});
  t.equal(await statusOf(), 200);
  const envoy_grpc = { cluster_name: 'rls' };
  for (const [fields, problem] of [
    [atTarget(limiter), /not in the bootstrap's allowed_grpc_services/],
    [{ domain: '' }, /domain is required/],
    [{ request_type: 'all' }, /request_type is "all"/],
    [{ rate_limit_service: undefined }, /rate_limit_service is required/],
    [serviceAt({ envoy_grpc: { ...envoy_grpc, authority: 'a/b' } }), /authority must be a host/],
    [serviceAt({ envoy_grpc, initial_metadata: [{ key: 'te', value: 'x' }] }), /reserved/],
  ]) {
    const { errorDetail } = await controlPlane.push(listenerWith(limit(shared(fields))));
    t.match(errorDetail?.message, problem);
  }
});

t.test("the service's token is sent to it, and shown to nobody", async t => {
  const initial_metadata = [{ key: 'x-token', value: 'open-sesame' }];
  const fields = serviceAt({ envoy_grpc: { cluster_name: 'rls' }, initial_metadata });
  const { limiter, statusOf, warnings, xds } = await start(t, fields);
  limiter.answer = Object.assign(new Error('bad open-sesame'), { code: status.UNAUTHENTICATED });
  await statusOf();
  t.equal(limiter.requests[0].metadata['x-token'], 'open-sesame');
  t.match(warnings, [/bad \[token\]/]);
  const listener = await new Promise(resolve =>
    xds.watch(ListenerType, 'orders').on('update', resolve),
  );
  t.notMatch(inspect([listener, xds.dump()], { depth: null }), /open-sesame/);
});

t.test('a gRPC call is limited on its channel', async t => {
  const fields = { rate_limited_as_resource_exhausted: true, failure_mode_deny: true };
  const { client, limiter, backend } = await start(t, fields, { start: startBackend });
  const requestHeadersToAdd = [
    { key: 'x-tier', value: 'gold' },
    { key: 'x-bin', value: 'text' },
  ];
  limiter.answer = { overallCode: 'OK', requestHeadersToAdd };
  t.equal(await client.whoAnswers('orders'), 'blue');
  t.equal(backend.lastCall.metadata['x-tier'], 'gold');
  limiter.answer = OVER;
  t.match(await client.failure('orders'), {
    code: status.RESOURCE_EXHAUSTED,
    trailers: { 'x-envoy-ratelimited': 'true' },
  });
  limiter.answer = new Error('broken');
  t.match(await client.failure('orders'), {
    code: status.UNKNOWN,
    details: /cluster "rls" failed/,
  });
});

const BY_ADDRESS = {
  rate_limits: [
    rule({ remote_address: {} }),
    rule({ masked_remote_address: { v4_prefix_mask_len: 7, v6_prefix_mask_len: 44 } }),
  ],
};

t.test('a server limits by its callers, and keeps its faults to itself', async t => {
  const mesh = await start(t, {});
  const { bind, calls } = createServer(t, mesh);
  const port = await bind();
  const filters = [limit(shared({ failure_mode_deny: true }))];
  const table = serverRoutes('inbound', [{}], { virtualHost: BY_ADDRESS });
  await accept(mesh.controlPlane, serverListener(port.address, { filters, routes: table }));
  await port.bound;
  const caller = port.dial();
  mesh.limiter.answer = {
    overallCode: 'OK',
    requestHeadersToAdd: [{ key: 'x-tier', value: 'gold' }],
  };
  await caller.whoAnswers();
  t.same(mesh.limiter.requests[0].descriptors, [
    'remote_address=127.0.0.1',
    'masked_remote_address=126.0.0.0/7',
  ]);
  t.same(calls[0].call.metadata.get('x-tier'), ['gold']);
  mesh.limiter.answer = { ...OVER, rawBody: Buffer.from('slow down') };
  t.match(await caller.failure(), { code: status.UNAVAILABLE, details: 'slow down' });
  mesh.limiter.answer = new Error('broken');
  t.has(await caller.failure(), { code: status.UNKNOWN, details: 'rate_limiter_error' });
  t.equal(calls.length, 1);
});

t.test(
  'a gateway limits by the address that it trusts, and keeps its faults to itself',
  async t => {
    const { xds, limiter, controlPlane } = await start(
      t,
      {},
      { host: BY_ADDRESS, profile: 'envoy' },
    );
    const behindProxy = listenerWith(limit(shared({ failure_mode_deny: true })));
    Object.assign(behindProxy.api_listener.api_listener, {
      use_remote_address: true,
      xff_num_trusted_hops: 1,
    });
    await controlPlane.push(behindProxy);
    const handler = createProxyHandler({ client: xds, listener: 'orders' });
    const server = http.createServer(handler).listen(0, '127.0.0.1');
    t.teardown(() => (server.close().closeAllConnections(), handler.close()));
    await once(server, 'listening');
    const headers = { 'x-forwarded-for': '2001:DB8:abcd::1' };
    const send = () => fetch(`http://127.0.0.1:${server.address().port}/`, { headers });
    limiter.answer = OVER;
    t.equal((await send()).status, 429);
    t.same(limiter.requests[0].descriptors, [
      'remote_address=2001:db8:abcd::1',
      'masked_remote_address=2001:db8:abc0::/44',
    ]);
    limiter.answer = new Error('broken');
    const response = await send();
    t.same([response.status, await response.text()], [500, '']);
  },
);

t.test(
  'a process waits for the answer, and is not kept alive by the service, up or down',
  async t => {
    const { controlPlane, limiter } = await start(t, { failure_mode_deny: true });
    limiter.answer = OVER;
    const script = `
    const dispatcher = new (require('xds-mesh/http').MeshDispatcher)();
    fetch('${URL}', { dispatcher }).then(response => console.log(response.status));`;
    const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) };
    const run = async () =>
      (
        await promisify(execFile)(process.execPath, ['-e', script], {
          env,
          cwd: __dirname,
          timeout: 20_000,
        })
      ).stdout;
    t.equal(await run(), '429\n');
    limiter.stop();
    t.equal(await run(), '500\n');
  },
);
