'use strict';

const http = require('node:http');
const t = require('tap');
const { registerFilter } = require('xds-mesh');
const {
  allow,
  extAuthz,
  grpcService,
  httpService,
  names,
  option,
  perRoute,
  refuse,
  setMetadata,
} = require('../support/authorizer');
const { until } = require('../support/caller');
const { RBAC, typed } = require('../support/gateway');
const { bearer, createIssuer, jwtFilter } = require('../support/tokens');
const { protect, testBoth } = require('./protected');

const post = (body, headers) => ({ method: 'POST', body, headers });
const CHUNKED = { 'transfer-encoding': 'chunked' };
const struct = fields => ({ fields });
const rbac = (name, fields) => ({ name, typed_config: typed(RBAC, fields) });
const policy = (permission, name = 'rule') => ({
  [name]: { permissions: [permission], principals: [{ any: true }] },
});
const metadata = (filter, key, value) => ({ filter, path: [{ key }], value });

for (const profile of ['grpc', 'envoy']) {
  testBoth(`the service decides, under the profile ${profile}`, async (t, start) => {
    const { authorizer, send, app } = await start({}, { profile });
    t.equal((await send()).status, 200);
    authorizer.answer = refuse();
    t.has(await send(), { status: 403, body: '' });
    const headers = [
      option('set-cookie', 'a=1'),
      option('set-cookie', 'b=2'),
      option('content-length', '99'),
    ];
    authorizer.answer = refuse({ status: { code: 401 }, headers, body: 'who?' });
    t.has(await send(), {
      status: 401,
      body: 'who?',
      headers: { 'set-cookie': ['a=1', 'b=2'], 'content-length': '4' },
    });
    t.equal(app.requests.length, 1);
  });
}

testBoth('a service may be a gRPC target, and is sent its initial_metadata', async (t, start) => {
  const initial_metadata = [{ key: 'x-key', value: 'ours' }];
  const fields = ({ address }) => ({
    grpc_service: { google_grpc: { target_uri: address }, timeout: '10s', initial_metadata },
  });
  const { authorizer, statusOf } = await start(fields, { serverFeatures: ['trusted_xds_server'] });
  t.equal(await statusOf(), 200);
  t.equal(authorizer.last.metadata['x-key'], 'ours');
});

testBoth('a check describes the request and both ends of its connection', async (t, start) => {
  const { authorizer, send, port } = await start({ disallowed_headers: names('x-hidden') });
  const headers = {
    host: 'shop',
    'x-twice': ['1', '2'],
    'x-bytes': 'caf\xc3\xa9\xff',
    'x-hidden': '1',
    'x-envoy-downstream-service-cluster': 'admin',
  };
  await send('/a?b=%20', { method: 'PUT', headers });
  const { source, destination, request } = authorizer.last;
  t.equal(source.address.socketAddress.address, '127.0.0.1');
  t.equal(source.service, undefined, 'a caller from outside cannot name itself');
  t.same(destination.address.socketAddress, { address: '127.0.0.1', portValue: port });
  t.ok(Math.abs(request.time.seconds - Date.now() / 1000) < 30);
  t.has(request.http, {
    method: 'PUT',
    path: '/a?b=%20',
    host: 'shop',
    scheme: 'http',
    protocol: 'HTTP/1.1',
  });
  t.has(request.http.headers, { ':authority': 'shop', 'x-twice': '1,2', 'x-bytes': 'café!' });
  t.notOk(['x-hidden', 'host', 'connection'].some(name => name in request.http.headers));
  await send();
  t.not(authorizer.last.request.http.id, request.http.id);
});

testBoth('raw headers keep their lines and bytes, and only those allowed go', async (t, start) => {
  const { authorizer, send } = await start({
    encode_raw_headers: true,
    allowed_headers: names('x-a'),
  });
  await send('/', { headers: { 'x-a': ['1', '\xff'], 'x-b': '2' } });
  const { headers, headerMap } = authorizer.last.request.http;
  t.equal(headers, undefined);
  t.same(
    headerMap.headers.map(({ key, rawValue }) => [key, ...rawValue]),
    [
      ['x-a', 0x31],
      ['x-a', 0xff],
    ],
  );
});

testBoth('routes turn the filter off, and add to its context', async (t, start) => {
  const extend = context_extensions => perRoute({ check_settings: { context_extensions } });
  const filter_metadata = { shop: { tier: 'gold' }, other: { a: 1 } };
  const { authorizer, send } = await start(
    { route_metadata_context_namespaces: ['shop'] },
    {
      host: extend({ a: 'host', b: 'host' }),
      routes: [
        { match: { prefix: '/open' }, ...perRoute({ disabled: true }) },
        { ...extend({ b: 'route' }), metadata: { filter_metadata } },
      ],
    },
  );
  await send('/open');
  t.equal(authorizer.checks.length, 0);
  await send();
  t.same(authorizer.last.contextExtensions, { a: 'host', b: 'route' });
  t.same(authorizer.last.routeMetadataContext.filterMetadata, {
    shop: struct({ tier: { stringValue: 'gold' } }),
  });
});

testBoth(
  'a body within the limit reaches the service and then the application',
  async (t, start) => {
    const { authorizer, send, statusOf } = await start({
      with_request_body: { max_request_bytes: 5 },
      failure_mode_allow: true,
    });
    for (const headers of [{ 'x-envoy-auth-partial-body': 'true' }, CHUNKED]) {
      t.equal((await send('/', post('12345', headers))).seen.body, '12345');
      t.has(authorizer.last.request.http, {
        body: '12345',
        size: 5,
        headers: { 'x-envoy-auth-partial-body': 'false' },
      });
      t.equal(await statusOf('/', post('123456', headers)), 413);
    }
    t.equal(authorizer.checks.length, 2);
    t.equal((await send('/', post('', CHUNKED))).seen.body, '');
    await send('/', post(Buffer.from('f09f9880eda080c0e282', 'hex').subarray(0, 5)));
    t.equal(authorizer.last.request.http.body, '😀!');
  },
);

testBoth('a route may ask for part of a body, or for none', async (t, start) => {
  const part = { max_request_bytes: 3, allow_partial_message: true, pack_as_bytes: true };
  const routes = [
    {
      match: { prefix: '/none' },
      ...perRoute({ check_settings: { disable_request_body_buffering: true } }),
    },
    perRoute({ check_settings: { with_request_body: part } }),
  ];
  const { authorizer, send } = await start(
    { with_request_body: { max_request_bytes: 1 } },
    { routes },
  );
  const body = Buffer.alloc(300_000, 0xff);
  t.equal((await send('/', post(body))).seen.body.length, body.length);
  t.has(authorizer.last.request.http, {
    rawBody: body.subarray(0, 3),
    headers: { 'x-envoy-auth-partial-body': 'true' },
  });
  t.equal((await send('/none', post('whole'))).seen.body, 'whole');
  t.equal(authorizer.last.request.http.body, undefined);
});

testBoth('no more than 64 MiB of a body is held, whatever the limit', async (t, start) => {
  const with_request_body = { max_request_bytes: 2 ** 32 - 1, allow_partial_message: true };
  const { statusOf } = await start({ with_request_body });
  t.equal(await statusOf('/', post('small', CHUNKED)), 200);
  t.equal(await statusOf('/', post(undefined, { 'content-length': 2 ** 26 + 1 })), 413);
});

testBoth("an answer edits the request's headers and query, and the response", async (t, start) => {
  const { authorizer, send } = await start({});
  const actions = {
    set: {},
    append: { append: { value: true } },
    absent: { appendAction: 'ADD_IF_ABSENT' },
    present: { appendAction: 'OVERWRITE_IF_EXISTS' },
  };
  authorizer.answer = allow({
    headers: [
      ...Object.entries(actions).flatMap(([name, action]) => [
        option(`x-${name}`, 'new', action),
        option(`y-${name}`, 'new', action),
      ]),
      { header: { key: 'X-Raw', rawValue: Buffer.from([0xe9]) } },
      option('content-length', '1'),
    ],
    headersToRemove: ['Authorization', 'host', ':path'],
    responseHeadersToAdd: [
      option('x-app', 'no', actions.absent),
      option('x-none', 'no', actions.present),
      option('x-added', '1'),
      option('x-added', '2'),
    ],
    queryParametersToSet: [{ key: 'user', value: 'a b&c' }],
    queryParametersToRemove: ['token'],
  });
  const sent = Object.fromEntries(Object.keys(actions).map(name => [`x-${name}`, 'old']));
  const { seen, headers } = await send(
    '/a?user=x&%75ser=y&keep=%41&token=1',
    post('whole', { ...sent, authorization: 'a', host: 'shop' }),
  );
  t.has(seen, { url: '/a?keep=%41&user=a%20b%26c', body: 'whole' });
  t.has(seen.headers, {
    'x-set': 'new',
    'x-append': 'old, new',
    'x-absent': 'old',
    'x-present': 'new',
    'x-raw': 'é',
    host: 'shop',
  });
  t.has(seen.headers, { 'y-set': 'new', 'y-append': 'new', 'y-absent': 'new' });
  t.same([seen.headers['y-present'], seen.headers.authorization], [undefined, undefined]);
  t.same([headers['x-app'], headers['x-none'], headers['x-added']], ['app', undefined, '1, 2']);
});

testBoth(
  'an edit that cannot be made fails the request, even with failure_mode_allow',
  async (t, start) => {
    const { authorizer, statusOf, app, warnings } = await start({ failure_mode_allow: true });
    const many = Array.from({ length: 101 }, (_, i) => option(`x-${i}`, '1'));
    for (const edits of [
      { headers: [option('x-a', 'hunter2\r\nx-b: 1')] },
      { headers: [option('hunter2 ', '1')] },
      { headers: [{}] },
      { headers: [option('x-a', '1', { appendAction: 9 })] },
      { headers: [option(':authority', 'other')] },
      { headers: [option(':path', 'hunter2')] },
      { headers: many },
      { responseHeadersToAdd: [option('x-a', '\0')] },
    ]) {
      authorizer.answer = allow(edits);
      t.equal(await statusOf(), 500, JSON.stringify(edits).slice(0, 80));
    }
    t.equal(app.requests.length, 0);
    t.match(warnings.join(), /cluster "authz" changes ":authority"/);
    t.notMatch(warnings.join(), /hunter2/);
  },
);

t.test('decoder_header_mutation_rules pass over an edit, or fail its request', async t => {
  for (const disallow_is_error of [false, true]) {
    const decoder_header_mutation_rules = {
      disallow_expression: { regex: 'x-b' },
      disallow_is_error,
    };
    const { authorizer, send } = await protect(t, 'server', { decoder_header_mutation_rules });
    authorizer.answer = allow({
      headers: ['x-a', 'x-envoy-a', ':method'].map(name => option(name, 'new')),
      headersToRemove: ['x-b'],
    });
    const { status, seen } = await send('/', { headers: { 'x-b': 'old' } });
    const got = seen && ['x-a', 'x-envoy-a', 'x-b'].map(name => seen.headers[name]);
    t.same([status, got], disallow_is_error ? [500, undefined] : [200, ['new', undefined, 'old']]);
  }
});

testBoth(
  "later filters see the service's metadata, in which a missing key is absent",
  async (t, start) => {
    const namespace = 'envoy.filters.http.ext_authz';
    const banned = { metadata: metadata(namespace, 'banned', { bool_match: true }) };
    const after = [
      rbac('rbac', { rules: { action: 'DENY', policies: policy(banned) } }),
      extAuthz({ metadata_context_namespaces: [namespace, 'absent'] }, 'second'),
    ];
    const { authorizer, statusOf } = await start({}, { after });
    t.equal(await statusOf(), 200);
    t.same(authorizer.last.metadataContext, {});
    authorizer.answer = allow({}, { dynamicMetadata: struct({ user: { stringValue: 'ann' } }) });
    t.equal(await statusOf(), 200);
    t.match(authorizer.last.metadataContext.filterMetadata[namespace].fields, {
      user: { stringValue: 'ann' },
      ext_authz_duration: {},
    });
    authorizer.answer = allow({ dynamicMetadata: struct({ banned: { boolValue: true } }) });
    t.equal(await statusOf(), 403);
  },
);

testBoth("Istio's CUSTOM action asks only about what its shadow rules match", async (t, start) => {
  const policies = policy(
    { url_path: { path: { prefix: '/admin' } } },
    'istio-ext-authz-ns[shop]-policy[a]-rule[0]',
  );
  const before = [
    rbac('rbac', {
      shadow_rules: { action: 'DENY', policies },
      shadow_rules_stat_prefix: 'istio_ext_authz_',
    }),
  ];
  const filter_enabled_metadata = metadata(
    'envoy.filters.http.rbac',
    'istio_ext_authz_shadow_effective_policy_id',
    { string_match: { prefix: 'istio-ext-authz' } },
  );
  const { authorizer, statusOf } = await start({ filter_enabled_metadata }, { before });
  authorizer.answer = refuse();
  t.same([await statusOf('/'), await statusOf('/admin'), authorizer.checks.length], [200, 403, 1]);
});

t.test('the filter runs where no filter supplies the metadata that enables it', async t => {
  for (const invert of [false, true]) {
    const filter_enabled_metadata = { ...metadata('unknown', 'on', { bool_match: true }), invert };
    const { authorizer, statusOf } = await protect(t, 'server', { filter_enabled_metadata });
    authorizer.answer = refuse();
    t.equal(await statusOf(), 403);
  }
});

t.test(
  'filter_enabled picks a share of requests, and deny_at_disable refuses the rest',
  async t => {
    const filter_enabled = { default_value: { numerator: 50 } };
    for (const default_value of [false, true]) {
      const fields = {
        filter_enabled,
        deny_at_disable: { default_value },
        status_on_error: { code: 503 },
      };
      const { authorizer, statusOf } = await protect(t, 'server', fields);
      const statuses = await Promise.all(Array.from({ length: 40 }, () => statusOf()));
      const asked = authorizer.checks.length;
      t.ok(asked > 8 && asked < 32);
      t.equal(statuses.filter(status => status === 503).length, default_value ? 40 - asked : 0);
    }
  },
);

t.test('shadow mode asks, and refuses nothing', async t => {
  const fields = { shadow_mode: true, with_request_body: { max_request_bytes: 1 } };
  const { authorizer, statusOf } = await protect(t, 'server', fields);
  authorizer.answer = refuse();
  t.same([await statusOf('/', post('long')), authorizer.checks.length], [200, 1]);
});

const byTier = fields => ({
  match: { prefix: '/', headers: [{ name: 'x-tier', string_match: { exact: 'gold' } }] },
  response_headers_to_add: [{ header: { key: 'x-route', value: 'gold' } }],
  ...fields,
});
const GOLD = allow({ headers: [option('x-tier', 'gold')] });

testBoth('clear_route_cache routes the request by what the service has added', async (t, start) => {
  for (const [fields, expected] of [
    [{}, undefined],
    [{ clear_route_cache: true }, 'gold'],
    [{ clear_route_cache: true, clear_route_cache_headers: ['X-Tier'] }, 'gold'],
    [{ clear_route_cache: true, clear_route_cache_headers: ['x-other'] }, undefined],
  ]) {
    const { authorizer, send } = await start(fields, { routes: [byTier(), {}] });
    authorizer.answer = GOLD;
    t.same([(await send()).headers['x-route'], authorizer.checks.length], [expected, 1]);
  }
});

testBoth('a request that then matches no route gets 404', async (t, start) => {
  const { authorizer, statusOf } = await start({ clear_route_cache: true }, { routes: [byTier()] });
  authorizer.answer = allow({ headersToRemove: ['x-tier'] });
  t.equal(await statusOf('/', { headers: { 'x-tier': 'gold' } }), 404);
});

testBoth('the rules of the new route hold, before the filter and after it', async (t, start) => {
  const rules = { action: 'DENY', policies: policy({ any: true }) };
  const typed_per_filter_config = { rbac: typed(`${RBAC}PerRoute`, { rbac: { rules } }) };
  const others = { action: 'DENY', policies: policy({ url_path: { path: { exact: '/other' } } }) };
  for (const side of ['before', 'after']) {
    for (const usual of [{}, { rules: others }]) {
      const options = {
        [side]: [rbac('rbac', usual)],
        routes: [byTier({ typed_per_filter_config }), {}],
      };
      const { authorizer, statusOf } = await start({ clear_route_cache: true }, options);
      t.equal(await statusOf(), 200);
      authorizer.answer = GOLD;
      t.equal(await statusOf(), 403, side);
    }
  }
});

testBoth(
  'the service is asked again if the new route gives it another context',
  async (t, start) => {
    const routes = [
      byTier(perRoute({ check_settings: { context_extensions: { needs: 'gold' } } })),
      {},
    ];
    const { authorizer, statusOf } = await start({ clear_route_cache: true }, { routes });
    authorizer.answer = ({ contextExtensions }) => (contextExtensions ? refuse() : GOLD);
    t.equal(await statusOf(), 403);
    authorizer.answer = GOLD;
    t.same([await statusOf(), authorizer.checks.length], [200, 4]);
  },
);

registerFilter('test.authz.Mark', {
  onRequest() {},
  onResponse: ({ headers }, { mark }) => headers.append('x-mark', mark),
});

testBoth(
  "a filter that judges both routes sees the response once, as the new one's",
  async (t, start) => {
    const mark = mark =>
      typed('xds.type.v3.TypedStruct', {
        type_url: 'type.googleapis.com/test.authz.Mark',
        value: { mark },
      });
    const { authorizer, send } = await start(
      { clear_route_cache: true },
      {
        before: [{ name: 'mark', typed_config: mark('old') }],
        routes: [byTier({ typed_per_filter_config: { mark: mark('new') } }), {}],
      },
    );
    authorizer.answer = GOLD;
    t.equal((await send()).headers['x-mark'], 'new');
  },
);

testBoth('a path that the service moves a request to needs its token', async (t, start) => {
  const issuer = createIssuer();
  const rules = [{ match: { prefix: '/admin' }, requires: { provider_name: 'shop' } }];
  const { authorizer, statusOf } = await start(
    { clear_route_cache: true },
    {
      before: [jwtFilter({ shop: issuer.provider() }, { rules })],
      routes: [{ match: { prefix: '/admin' } }, {}],
    },
  );
  authorizer.answer = allow({ headers: [option(':path', '/admin')] });
  t.same([await statusOf(), await statusOf('/', { headers: bearer(issuer.sign()) })], [401, 200]);
});

testBoth('the service is asked again if the new route has other metadata', async (t, start) => {
  const { authorizer, statusOf } = await start(
    { clear_route_cache: true, route_metadata_context_namespaces: ['shop'] },
    { routes: [byTier({ metadata: { filter_metadata: { shop: { needs: 'gold' } } } }), {}] },
  );
  authorizer.answer = check => (check.routeMetadataContext.filterMetadata ? refuse() : GOLD);
  t.same([await statusOf(), authorizer.checks.length], [403, 2]);
});

testBoth('a caller that leaves cancels its check', async (t, start) => {
  const { authorizer, port, app, warnings } = await start({
    grpc_service: grpcService({ timeout: '0s' }),
    failure_mode_allow: true,
  });
  authorizer.answer = undefined;
  const pending = http.get({ host: '127.0.0.1', port, agent: false }).on('error', () => {});
  await until(() => authorizer.last);
  pending.socket.resetAndDestroy();
  await until(() => authorizer.last.cancelled);
  t.same([app.requests, warnings], [[], []]);
});

testBoth('a caller that leaves in the middle of its body is never checked', async (t, start) => {
  const { authorizer, port, app, statusOf } = await start({
    with_request_body: { max_request_bytes: 100 },
  });
  const pending = http
    .request({ host: '127.0.0.1', port, method: 'POST', agent: false })
    .on('error', () => {});
  await new Promise(resolve => pending.write('part', resolve));
  t.equal(await statusOf(), 200);
  pending.destroy();
  t.equal(await statusOf(), 200);
  t.same([authorizer.checks.length, app.requests.length], [2, 2]);
});

testBoth(
  "kgateway's metadata turns the filter off for its route, and for no route after it",
  async (t, start) => {
    const off = setMetadata('off', { metadata_namespace: 'kgateway', value: { disable: true } });
    const turnOn = { off: typed('envoy.config.route.v3.FilterConfig', { config: {} }) };
    const second = extAuthz(
      {
        http_service: httpService({
          authorization_response: { allowed_upstream_headers: names('x-tier') },
        }),
        clear_route_cache: true,
      },
      'second',
    );
    const filter_enabled_metadata = {
      ...metadata('kgateway', 'disable', { bool_match: true }),
      invert: true,
    };
    const { authorizer, service, statusOf } = await start(
      { filter_enabled_metadata },
      {
        profile: 'envoy',
        before: [{ ...off, disabled: true }],
        after: [second],
        routes: [byTier(), { match: { prefix: '/open' }, typed_per_filter_config: turnOn }, {}],
      },
    );
    authorizer.answer = refuse();
    t.same([await statusOf('/'), await statusOf('/open')], [403, 200]);
    service.handler = (_, res) => res.setHeader('x-tier', 'gold').end();
    t.equal(await statusOf('/open'), 403);
  },
);
