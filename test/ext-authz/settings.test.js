'use strict';

const http = require('node:http');
const t = require('tap');
const { ListenerType, serve, XdsClient } = require('xds-mesh');
const { cluster, endpoints, route, routes, serverListener, service } = require('xds-mesh/testing');
const {
  extAuthz,
  grpcService,
  httpService,
  names,
  perRoute,
  startAuthorizer,
} = require('../support/authorizer');
const { until } = require('../support/caller');
const { inline, staticCluster } = require('../support/envoy');
const { edge, request, startGateway } = require('../support/gateway');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { startMesh } = require('../support/mesh');
const { protect } = require('./protected');

t.test('an invalid setting is rejected by its path', async t => {
  const { controlPlane, xds } = await startMesh(t, { profile: 'envoy' });
  xds.watch(ListenerType, 'edge').on('error', () => {});
  await until(() => controlPlane.subscriptions(ListenerType).includes('edge'));
  const overHttp = fields => ({ http_service: httpService(fields) });
  for (const [fields, problem] of [
    [{ grpc_service: undefined }, 'needs `grpc_service` or `http_service`'],
    [{ grpc_service: {} }, 'grpc_service needs `envoy_grpc` or `google_grpc`'],
    [{ grpc_service: grpcService({ timeout: '-1s' }) }, 'grpc_service.timeout is negative'],
    [{ transport_api_version: 'V2' }, 'transport_api_version is V2'],
    [{ with_request_body: {} }, 'with_request_body.max_request_bytes must be above zero'],
    [{ allowed_headers: {} }, 'allowed_headers.patterns needs at least one entry'],
    [{ deny_at_disable: {} }, 'deny_at_disable.default_value is required'],
    [{ filter_enabled_metadata: {} }, 'filter_enabled_metadata.filter is required'],
    [{ http_service: {} }, 'http_service.server_uri is required'],
    [overHttp({ path_prefix: 'check' }), 'path_prefix must begin with `/`'],
    [overHttp({ path_prefix: '/a', path_override: '/b' }), 'path_override cannot be set together'],
    [
      {
        ...overHttp({ authorization_request: { allowed_headers: names('a') } }),
        allowed_headers: names('a'),
      },
      'allowed_headers cannot be set together',
    ],
  ]) {
    const reply = await controlPlane.push(edge({ filters: [extAuthz(fields)] }));
    t.match(reply.errorDetail?.message, problem);
  }
});

t.test('a setting that we lack fails the requests that would need it', async t => {
  const fields = { typed_metadata_context_namespaces: ['a'] };
  const { statusOf, app } = await protect(t, 'gateway', fields, { profile: 'envoy' });
  t.same([await statusOf(), app.requests], [500, []]);
});

t.test("Contour's form of the filter is accepted with nothing skipped", async t => {
  const fields = {
    grpc_service: {
      envoy_grpc: { cluster_name: 'authz', authority: 'extension.auth.htpasswd' },
      timeout: '5s',
    },
    transport_api_version: 'V3',
    clear_route_cache: true,
    include_peer_certificate: true,
    status_on_error: { code: 'Forbidden' },
    with_request_body: { max_request_bytes: 1024, allow_partial_message: true },
  };
  const routes = [perRoute({ check_settings: { context_extensions: { realm: 'shop' } } })];
  const { statusOf, warnings } = await protect(t, 'gateway', fields, { profile: 'envoy', routes });
  t.same([await statusOf(), warnings], [200, []]);
});

t.test('a filter that its chain disables runs on the routes that configure it', async t => {
  const authorizer = await startAuthorizer(t);
  const table = routes('edge', [
    route('edge', { match: { prefix: '/on' }, ...perRoute({ check_settings: {} }) }),
    route('edge'),
  ]);
  const filters = [{ ...extAuthz(), disabled: true }];
  const { controlPlane, statusOf } = await startGateway(
    t,
    { filters },
    { profile: 'envoy', routes: table },
  );
  await controlPlane.push([cluster('authz'), endpoints('authz', [authorizer])]);
  t.same([await statusOf('/off'), authorizer.checks.length], [200, 0]);
  t.same([await statusOf('/on'), authorizer.checks.length], [200, 1]);
});

t.test("a process's own requests do not go unchecked past the filter", async t => {
  const { controlPlane, failure } = await startHttpMesh(t);
  const [, ...rest] = service('edge', [await startHttpBackend(t)]);
  await controlPlane.push([edge({ filters: [extAuthz()] }), ...rest]);
  t.match((await failure('http://edge/')).message, /only a server or a gateway runs/);
});

t.test(
  "a retry that takes a new route keeps its check only if that route's would be the same",
  async t => {
    for (const [realm, expected] of [
      ['old', 200],
      ['new', 503],
    ]) {
      const within = realm => perRoute({ check_settings: { context_extensions: { realm } } });
      const retry_policy = { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } };
      const table = routes('edge', [route('edge', { action: { retry_policy }, ...within('old') })]);
      const { backend, controlPlane, send, statusOf } = await startGateway(
        t,
        { filters: [extAuthz()] },
        { routes: table },
      );
      const [authorizer, green] = [await startAuthorizer(t), await startHttpBackend(t, 'green')];
      await controlPlane.push([cluster('authz'), endpoints('authz', [authorizer])]);
      let held;
      backend.handler = (req, res, echo) => (req.url === '/held' ? (held = res) : echo());
      const status = statusOf('/held');
      await until(() => held);
      await controlPlane.push([
        routes('edge', [route('green', within(realm))]),
        cluster('green'),
        endpoints('green', [green]),
      ]);
      await until(async () => (await send()).seen?.backend === 'green');
      held.writeHead(502).end();
      t.equal(await status, expected);
    }
  },
);

t.test(
  "the runtime turns the filter off and denies, and the node's labels go with a check",
  async t => {
    const authorizer = await startAuthorizer(t);
    const filters = [
      extAuthz({
        filter_enabled: { default_value: { numerator: 100 }, runtime_key: 'enabled' },
        deny_at_disable: { default_value: false, runtime_key: 'deny' },
        bootstrap_metadata_labels_key: 'labels',
      }),
    ];
    const listener = serverListener('127.0.0.1:8080', {
      name: 'cart',
      filters,
      routes: routes('cart', 'app'),
    });
    for (const [static_layer, expected] of [
      [{ deny: true }, 200],
      [{ enabled: 0 }, 200],
      [{ enabled: 0, deny: true }, 403],
    ]) {
      const bootstrap = {
        node: { id: 'cart', cluster: 'shop', metadata: { labels: { app: 'cart' } } },
        static_resources: {
          listeners: [inline(listener)],
          clusters: [inline(staticCluster('authz', [authorizer]))],
        },
        layered_runtime: { layers: [{ name: 'static', static_layer }] },
      };
      const client = new XdsClient({ bootstrap, logger: { warn() {} } });
      t.teardown(() => client.close());
      const server = http.createServer((_, res) => res.end());
      const served = await serve(client, server, { host: '127.0.0.1', port: 0, listener: 'cart' });
      t.teardown(() => served.close({ graceMs: 0 }));
      await served.ready();
      t.equal((await request(served.port, '/')).status, expected);
    }
    t.same(
      authorizer.checks.map(check => check.destination.labels),
      [{ app: 'cart' }],
    );
  },
);

t.test('explain names the service that would decide, and asks it nothing', async t => {
  const off = {
    filter_enabled: { default_value: { numerator: 0 } },
    deny_at_disable: { default_value: true },
  };
  for (const [fields, verdict, reason] of [
    [{}, 'undecided', 'the authorization service at cluster "authz" decides'],
    [off, 'refuses', '`filter_enabled` is zero'],
  ]) {
    const { xds, port, authorizer } = await protect(t, 'server', fields);
    const { served } = await xds.explain(`127.0.0.1:${port}`, { caller: {}, listener: 'edge' });
    t.match(served.filters, [{ name: 'authz', verdict, reason }]);
    t.equal(authorizer.checks.length, 0);
  }
});
