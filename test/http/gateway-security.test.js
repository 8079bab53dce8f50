'use strict';

const http = require('node:http');
const https = require('node:https');
const fc = require('fast-check');
const t = require('tap');
const { ListenerType } = require('xds-mesh');
const { createProxyHandler } = require('xds-mesh/http');
const { route, routes, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createAuthority } = require('../support/certificates');
const {
  chainOf,
  deny,
  edge,
  listen,
  RBAC,
  request,
  socketListener,
  startGateway,
  typed,
} = require('../support/gateway');
const { startMesh } = require('../support/mesh');

const TLS = 'envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext';
const BASIC = 'envoy.extensions.filters.http.basic_auth.v3.BasicAuth';
const UUID = /^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/;
const range = (address_prefix, prefix_len) => ({ address_prefix, prefix_len });
const LOOPBACK = { internal_address_config: { cidr_ranges: [range('127.0.0.0', 8)] } };
const ADMIN = { url_path: { path: { prefix: '/admin/' } } };
const CLEAN = {
  normalize_path: true,
  merge_slashes: true,
  path_with_escaped_slashes_action: 'UNESCAPE_AND_FORWARD',
};
const FORGED = {
  'x-forwarded-for': '10.0.0.1',
  'x-forwarded-proto': 'https',
  'x-forwarded-client-cert': 'URI=spiffe://admin',
  'x-request-id': 'mine',
  'x-envoy-internal': 'true',
  'x-envoy-original-path': '/admin',
};

t.test('a path is made plain if the Listener says so, and is otherwise refused', async t => {
  const plain = await startGateway(t);
  const clean = await startGateway(t, CLEAN);
  const outcome = async ({ send }, path) => {
    const { seen, status } = await send(path);
    return seen?.url ?? status;
  };
  for (const [path, unset, set] of [
    ['/a/.well-known/b..c%20d?e=//..', '/a/.well-known/b..c%20d?e=//..'],
    ['/%7Eme/100', '/~me/100'],
    ['/100%', '/100%'],
    ['/a{b}|', '/a{b}|', '/a%7Bb%7D%7C'],
    ['/a/../b', 400, '/b'],
    ['/a/%2e%2E/b/.', 400, '/b/'],
    ['/../../b', 400, '/b'],
    ['//a///b', 400, '/a/b'],
    ['/a\\b', 400, '/a/b'],
    ['/a%2fb%5C..%2Fc', 400, '/a/c'],
    ['/%61dmin', 400, '/admin'],
    ['/a/..;/b', 400],
    ['/a/%2%65%2%65/b', 400],
    ['/a%00', 400],
    ['/a#/../b', 400],
  ]) {
    t.same([await outcome(plain, path), await outcome(clean, path)], [unset, set ?? unset], path);
  }

  const action = name => startGateway(t, { ...CLEAN, path_with_escaped_slashes_action: name });
  const keeping = await action('KEEP_UNCHANGED');
  t.equal(await outcome(keeping, '/@scope%2fname'), '/@scope%2fname');
  t.equal(await outcome(keeping, '/a/..%2fb'), 400);
  const { status, headers } = await (await action('UNESCAPE_AND_REDIRECT')).send('/%2fa%2fb?c');
  t.same([status, headers.location], [307, '/a/b?c']);
});

t.test('no spelling of a denied path reaches the backend', async t => {
  const piece = fc.constantFrom(
    ...'/ / // \\ %2f %5C /.. /%2e%2e /. /admin /admin/ /%61dmin /a'.split(' '),
  );
  const paths = fc.sample(fc.array(piece, { maxLength: 5 }), { seed: 1, numRuns: 150 });
  for (const settings of [{}, CLEAN]) {
    const gateway = await startGateway(t, { ...settings, filters: [deny({ permission: ADMIN })] });
    const statuses = new Set();
    for (const path of paths) statuses.add(await gateway.statusOf(`/${path.join('').slice(1)}`));
    const read = url =>
      new URL(decodeURIComponent(url).replace(/[/\\]+/g, '/'), 'http://a').pathname;
    t.same(
      gateway.backend.requests.filter(({ url }) => read(url).startsWith('/admin/')),
      [],
    );
    t.ok(statuses.has(200) && statuses.has(403));
  }
});

t.test('at the edge nothing that a caller says of itself is believed', async t => {
  const ranges = { internal_address_config: { cidr_ranges: [range('0.0.0.0', 0)] } };
  const principal = { not_id: { remote_ip: range('10.0.0.0', 8) } };
  const filters = [deny({ permission: ADMIN, principal })];
  const { headersSeen, statusOf } = await startGateway(t, {
    ...ranges,
    use_remote_address: true,
    filters,
  });
  const seen = await headersSeen(FORGED);
  t.equal(seen['x-forwarded-proto'], 'http');
  for (const name of ['x-envoy-internal', 'x-envoy-original-path', 'x-forwarded-client-cert']) {
    t.equal(seen[name], undefined, name);
  }
  t.equal(await statusOf('/admin/', { headers: FORGED }), 403);
});

t.test('a caller is believed only if the Listener says that it is a proxy', async t => {
  const filters = [
    deny({ permission: ADMIN, principal: { not_id: { remote_ip: range('10.0.0.0', 8) } } }),
  ];
  const office = { internal_address_config: { cidr_ranges: [range('10.0.0.0', 8)] } };
  const headers = { ...FORGED, forwarded: 'for=10.0.0.1', 'x-real-ip': '10.0.0.1' };
  for (const settings of [{}, { use_remote_address: false }, office]) {
    const { headersSeen, statusOf } = await startGateway(t, { ...settings, filters });
    t.equal(await statusOf('/admin/', { headers }), 403);
    const seen = await headersSeen(headers);
    t.has(seen, { 'x-forwarded-for': '10.0.0.1,127.0.0.1', 'x-forwarded-proto': 'http' });
    t.same(
      ['forwarded', 'x-real-ip', 'x-envoy-internal', 'x-envoy-original-path'].filter(
        name => name in seen,
      ),
      [],
    );
  }
  const { headersSeen, statusOf } = await startGateway(t, { ...LOOPBACK, filters });
  t.equal(await statusOf('/admin/', { headers }), 200);
  t.has(await headersSeen(headers), {
    'x-forwarded-for': '10.0.0.1',
    'x-forwarded-proto': 'https',
    'x-real-ip': '10.0.0.1',
  });
});

t.test('an edge gateway records the caller, and trusts only internal addresses', async t => {
  const settings = { use_remote_address: true, append_x_forwarded_port: true, ...LOOPBACK };
  const { headersSeen, port } = await startGateway(t, settings);
  const outside = await headersSeen({ ...FORGED, 'x-forwarded-port': '1' });
  t.has(outside, {
    'x-forwarded-for': '10.0.0.1,127.0.0.1',
    'x-forwarded-proto': 'http',
    'x-forwarded-port': String(port),
    'x-envoy-external-address': '127.0.0.1',
  });
  t.match(outside['x-request-id'], UUID);
  t.equal(outside['x-envoy-internal'], undefined);
  const inside = await headersSeen({ 'x-request-id': 'mine', 'x-envoy-custom': '1' });
  t.has(inside, { 'x-envoy-internal': 'true', 'x-request-id': 'mine', 'x-envoy-custom': '1' });
});

t.test('an address that is not believed can still count against its caller', async t => {
  const filters = [deny({ principal: { remote_ip: range('10.0.0.0', 8) } })];
  const { statusOf } = await startGateway(t, { filters });
  const from = address => statusOf('/', { headers: { 'x-forwarded-for': address } });
  t.same([await from('10.0.0.1'), await from('192.0.2.1')], [403, 200]);
});

t.test('behind a proxy, `remote_ip` is the client and `direct_remote_ip` the proxy', async t => {
  const from = chain => ({ headers: { 'x-forwarded-for': chain } });
  const start = principal =>
    startGateway(t, {
      use_remote_address: true,
      xff_num_trusted_hops: 1,
      filters: [deny({ principal })],
    });
  const { statusOf, headersSeen } = await start({ remote_ip: range('10.0.0.0', 8) });
  t.equal(await statusOf('/', from('192.0.2.1, 10.0.0.1')), 403);
  t.equal(await statusOf('/', from('10.0.0.1, 192.0.2.1')), 200);
  t.equal((await headersSeen({ 'x-forwarded-proto': 'https' }))['x-forwarded-proto'], 'https');
  const direct = await start({ direct_remote_ip: range('127.0.0.1', 32) });
  t.equal(await direct.statusOf('/', from('192.0.2.1')), 403);
});

t.test('the Listener decides the host, and the headers that name the gateway', async t => {
  const { send, statusOf } = await startGateway(t, {
    use_remote_address: true,
    skip_xff_append: true,
    preserve_external_request_id: true,
    always_set_request_id_in_response: true,
    via: '1.1 edge',
    server_name: 'shop',
    strip_any_host_port: true,
    strip_trailing_host_dot: true,
    max_request_headers_kb: 1,
    common_http_protocol_options: { headers_with_underscores_action: 'DROP_HEADER' },
  });
  const given = { host: 'shop.:81', via: '1.1 cdn', 'x-request-id': 'mine', x_user: 'a' };
  const { seen, headers } = await send('/', { headers: given });
  t.has(seen.headers, { host: 'shop', via: '1.1 cdn, 1.1 edge', 'x-request-id': 'mine' });
  t.same([seen.headers.x_user, seen.headers['x-forwarded-for']], [undefined, undefined]);
  t.has(headers, { via: '1.1 edge', server: 'shop', 'x-request-id': 'mine' });
  t.equal(await statusOf('/', { headers: { big: 'x'.repeat(1024) } }), 431);

  const other = await startGateway(t, {
    generate_request_id: false,
    server_header_transformation: 'PASS_THROUGH',
    strip_matching_host_port: true,
    common_http_protocol_options: { headers_with_underscores_action: 'REJECT_REQUEST' },
  });
  const answer = await other.send('/');
  t.same([answer.headers.server, answer.seen.headers['x-request-id']], [undefined, undefined]);
  t.equal(answer.seen.headers.host, '127.0.0.1');
  t.equal((await other.headersSeen({ host: 'shop:1' })).host, 'shop:1');
  t.equal(await other.statusOf('/', { headers: { x_user: 'a' } }), 400);
});

t.test('RBAC is enforced under either profile, optional or not', async t => {
  for (const profile of ['grpc', 'envoy']) {
    for (const is_optional of [false, true]) {
      const filters = [deny({ permission: ADMIN, is_optional })];
      const { send, statusOf } = await startGateway(t, { filters }, { profile });
      t.match(await send('/admin/a'), { status: 403, body: 'RBAC: access denied' });
      t.equal(await statusOf('/shop'), 200);
    }
  }
});

t.test('RBAC sees upgrades, each line of a header, and the overrides of routes', async t => {
  const header = (name, exact) => ({ header: { name, string_match: { exact } } });
  const permission = {
    or_rules: { rules: [header('upgrade', 'websocket'), header('x-role', 'bot')] },
  };
  const off = { typed_per_filter_config: { rbac: typed(`${RBAC}PerRoute`) } };
  const table = routes('edge', [
    route('edge', { match: { path: '/open' }, ...off }),
    route('edge'),
  ]);
  const settings = {
    filters: [deny({ permission })],
    upgrade_configs: [{ upgrade_type: 'websocket' }],
  };
  const { statusOf } = await startGateway(t, settings, { routes: table });
  t.equal(await statusOf('/', { headers: { connection: 'upgrade', upgrade: 'websocket' } }), 403);
  const headers = { 'x-role': ['user', 'bot'] };
  t.equal(await statusOf('/', { headers }), 403);
  t.equal(await statusOf('/open', { headers }), 200);
});

t.test('a Listener that gRPC took first is enforced by a gateway, or not served', async t => {
  const broken = {
    ...deny({ is_optional: true }),
    typed_config: typed(RBAC, { rules: { policies: { p: {} } } }),
  };
  for (const [settings, status, cause] of [
    [{ filters: [deny({ is_optional: true })] }, 403],
    [{ filters: [broken] }, 503, /filter "rbac" is invalid.*permissions/],
    [{ via: 'a\r\nx-admin: 1' }, 503, /via is .*not a header's value/],
    [{ internal_address_config: { cidr_ranges: [range('ten', 8)] } }, 503, /not an IP range/],
    [
      { upgrade_configs: [{ upgrade_type: 'a', filters: [deny()] }] },
      503,
      /filters is not supported/,
    ],
  ]) {
    const { controlPlane, client, xds } = await startMesh(t);
    const [, ...rest] = service('edge', [await startBackend(t, 'blue')]);
    await controlPlane.push([edge(settings), ...rest]);
    t.equal(await client.whoAnswers('edge'), 'blue');
    const errors = [];
    const handler = createProxyHandler({
      listener: 'edge',
      client: xds,
      onError: e => errors.push(e),
    });
    t.teardown(handler.close);
    t.equal((await request(await listen(t, http.createServer(handler)), '/')).status, status);
    if (cause) t.match(errors[0].message, cause);
  }
});

t.test('gRPC does not go without RBAC because a gateway shares its Listener', async t => {
  const { statusOf, client } = await startGateway(t, { filters: [deny()] });
  t.equal(await statusOf('/'), 403);
  t.match((await client.failure('edge')).details, /only a server or a gateway runs/);
});

t.test(
  'under the profile `envoy` a bad setting is rejected, and the last good one serves',
  async t => {
    const { statusOf, controlPlane } = await startGateway(t, {}, { profile: 'envoy' });
    t.equal(await statusOf('/'), 200);
    await controlPlane.waitForSubscription(ListenerType, 'edge');
    const { errorDetail } = await controlPlane.push(edge({ request_timeout: '-1s' }));
    t.match(errorDetail?.message, 'request_timeout is negative');
    t.equal(await statusOf('/'), 200);
  },
);

t.test('a filter that cannot be applied needs a waiver, and RBAC takes none', async t => {
  const typed_config = typed('xds.type.v3.TypedStruct', {
    type_url: `type.googleapis.com/${BASIC}`,
  });
  const basic = { name: 'basic', typed_config };
  const strict = await startGateway(t, { filters: [basic] });
  t.equal(await strict.statusOf('/'), 503);
  t.match(strict.errors[0].message, /BasicAuth/);
  t.equal(
    await (await startGateway(t, { filters: [{ ...basic, is_optional: true }] })).statusOf('/'),
    200,
  );

  const bootstrap = strict.controlPlane.bootstrap();
  const own = createProxyHandler({ listener: 'edge', bootstrap, skipFilters: [BASIC] });
  t.teardown(own.close);
  t.equal((await request(await listen(t, http.createServer(own)), '/')).status, 200);

  const waived = await startGateway(t, { filters: [deny()] }, { skipFilters: [RBAC] });
  t.equal(await waived.statusOf('/'), 503);
  t.match(waived.errors[0].message, /cannot waive it on a gateway/);
});

const mutual = {
  transport_socket: { name: 'tls', typed_config: typed(TLS, { require_client_certificate: true }) },
};

t.test('a socket Listener is not served with less than it asks for', async t => {
  t.equal(await (await startGateway(t, socketListener(chainOf()))).statusOf('/'), 200);
  const selective = chainOf({}, { filter_chain_match: { source_ports: [1] } });
  const config_discovery = {
    config_source: { ads: {} },
    type_urls: [edge().api_listener.api_listener['@type']],
    default_config: edge().api_listener.api_listener,
    apply_default_config_without_warming: true,
  };
  for (const [listener, cause] of [
    [socketListener(chainOf({}, mutual)), /asks for TLS.*skipFilters/],
    [socketListener({ filters: [{ name: 'http', config_discovery }], ...mutual }), /asks for TLS/],
    [socketListener(selective), /chooses a filter chain/],
    [socketListener(selective, chainOf()), /chooses a filter chain/],
    [socketListener(chainOf({}, { use_proxy_proto: true })), /PROXY protocol/],
  ]) {
    const { statusOf, errors } = await startGateway(t, listener, { profile: 'envoy' });
    t.equal(await statusOf('/'), 503);
    t.match(errors[0]?.message, cause);
  }
});

t.test('where TLS is handled, callers need it, and their certificates count', async t => {
  const authority = createAuthority();
  const ca = authority.cert;
  const own = authority.issue({ ip: ['127.0.0.1'], uri: ['spiffe://shop/edge'] });
  const serve = handler =>
    https.createServer({ ...own, ca, requestCert: true, rejectUnauthorized: false }, handler);
  const settings = {
    forward_client_cert_details: 'SANITIZE_SET',
    set_current_client_cert_details: { uri: true, subject: true },
    filters: [deny({ principal: { authenticated: { principal_name: { suffix: '/ads' } } } })],
  };
  const listener = socketListener(chainOf(settings, mutual));
  const { send, handler } = await startGateway(t, listener, { serve, skipFilters: [TLS] });
  const as = (issuer, name, headers = FORGED) =>
    send('/', {
      transport: https,
      ca,
      headers,
      ...issuer?.issue({ uri: [`spiffe://shop/${name}`] }),
    });

  const { headers } = (await as(authority, 'web')).seen;
  t.equal(headers['x-forwarded-proto'], 'https');
  t.match(
    headers['x-forwarded-client-cert'],
    /^By=spiffe:\/\/shop\/edge;Hash=[\da-f]{64};Subject="CN=test";URI=spiffe:\/\/shop\/web$/,
  );
  t.equal((await as(authority, 'web', { connection: 'upgrade', upgrade: 'h2c' })).status, 200);
  t.equal((await as(authority, 'ads')).status, 403);
  t.equal((await as(createAuthority({ commonName: 'Other' }), 'web')).status, 403);
  t.equal((await as(undefined)).status, 403);
  t.equal((await request(await listen(t, http.createServer(handler)), '/')).status, 403);
});
