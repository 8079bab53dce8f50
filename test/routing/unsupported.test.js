'use strict';

// A valid setting that we lack fails only what needs it, and an invalid one is NACKed.
const t = require('tap');
const { ListenerType, RouteConfigurationType } = require('xds-mesh');
const { listener, route, routes, serverListener, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { chainOf, deny, typed } = require('../support/gateway');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { createServer } = require('../support/xds-server');

const FILTERS = 'envoy.extensions.filters.http';
const WASM = { name: 'f', typed_config: typed(`${FILTERS}.wasm.v3.Wasm`) };
const GUARD = { name: 'guard', typed_config: typed(`${FILTERS}.basic_auth.v3.BasicAuth`) };
const LUA = { name: 'f', typed_config: typed(`${FILTERS}.lua.v3.Lua`) };
const MUTATION = `${FILTERS}.header_mutation.v3.HeaderMutation`;
const SESSION = `${FILTERS}.stateful_session.v3.StatefulSession`;
const ROUTER = { name: 'router', typed_config: typed(`${FILTERS}.router.v3.Router`) };
/** An API listener with `filters` ahead of its router, and these other settings of its manager. */
const listenerOf = (name, { filters = [], ...settings } = {}) =>
  listener(name, { connectionManager: { http_filters: [...filters, ROUTER], ...settings } });
const BAD = '/s/Bad';
const overriding = f => ({ typed_per_filter_config: { f } });

/** Serves `web` to a dispatcher and `rpc` to a channel, both with the resources of `build(name)`. */
async function start(t, build, profile = 'envoy') {
  const mesh = await startHttpMesh(t, { profile });
  const backends = { web: await startHttpBackend(t, 'up'), rpc: await startBackend(t, 'up') };
  const resourcesOf = name => {
    const own = build(name);
    const isReplaced = each => own.some(one => one['@type'] === each['@type']);
    return [...own, ...service(name, [backends[name]]).filter(each => !isReplaced(each))];
  };
  await mesh.controlPlane.push(['web', 'rpc'].flatMap(resourcesOf));
  /** What each adapter answers: "up", or the error's text. */
  const ask = async (path, headers = {}) => {
    const call = await mesh.client.call('rpc', { path, metadata: headers });
    const fetched = mesh.whoAnswers(`http://web${path}`, { headers });
    return [call.name ?? call.details, await fetched.catch(error => error.cause.message)];
  };
  return { ...mesh, ask };
}

const GOOD = '/test.Service/Get';
const twice = value => [value, value];

/** Each row has what must be named, the fields of the first route, and any filters. */
const ROUTES = [
  ['route.metadata_match', { action: { metadata_match: {} } }],
  ['route.path_rewrite_policy', { action: { path_rewrite_policy: { name: 'template' } } }],
  ['route.inline_cluster_specifier_plugin', { route: { inline_cluster_specifier_plugin: {} } }],
  [
    'clusters[0].cluster_header',
    { route: { weighted_clusters: { clusters: [{ cluster_header: 'x', weight: 1 }] } } },
  ],
  ['"START_TIME"', { request_headers_to_add: [{ header: { key: 'x', value: '%START_TIME%' } }] }],
  [
    'body.filename',
    { route: undefined, direct_response: { status: 200, body: { filename: '/a' } } },
  ],
  ['match.tls_context', { match: { path: BAD, tls_context: {} } }],
  [
    'string_match.custom',
    { match: { path: BAD, headers: [{ name: 'x', string_match: { custom: {} } }] } },
  ],
  ['wasm.v3.Wasm', overriding(WASM.typed_config), [{ ...WASM, disabled: true }]],
  ['lua.v3.Lua', overriding(typed(`${FILTERS}.lua.v3.LuaPerRoute`)), [LUA]],
  [
    'query_parameter_mutations',
    overriding(typed(`${MUTATION}PerRoute`, { mutations: { query_parameter_mutations: [{}] } })),
    [{ name: 'f', typed_config: typed(MUTATION) }],
  ],
  [
    'strict is not supported',
    overriding(typed(`${SESSION}PerRoute`, { stateful_session: { strict: true } })),
    [{ name: 'f', typed_config: typed(SESSION) }],
  ],
];

for (const isInline of [false, true]) {
  t.test(
    `what a route needs and we lack fails it alone, ${isInline ? 'inline' : 'by RDS'}`,
    async t => {
      for (const [named, fields, filters = []] of ROUTES) {
        await t.test(named, async t => {
          const { ask, xds } = await start(t, name => {
            const { '@type': type, ...table } = routes(name, [
              route(name, { match: { path: BAD }, ...fields }),
              route(name),
            ]);
            const connectionManager = isInline ? { rds: undefined, route_config: table } : {};
            return [
              listenerOf(name, { filters, ...connectionManager }),
              { '@type': type, ...table },
            ];
          });
          t.same(await ask(GOOD), twice('up'));
          t.match(await ask(BAD), twice(named));
          t.match(JSON.stringify(xds.dump()), 'requests that reach it fail');
          t.match((await xds.explain('rpc', { path: BAD })).broken.message, named);
        });
      }
    },
  );
}

t.test(
  'a route whose match we cannot judge takes no request that it could not have taken',
  async t => {
    const headers = [{ name: 'x-beta', present_match: true }];
    const { ask } = await start(t, name => [
      routes(name, [
        { ...route(name), match: { connect_matcher: {} } },
        { ...route(name), match: { path_match_policy: { name: 'template' }, headers } },
        route(name),
      ]),
    ]);
    t.same(await ask(GOOD), twice('up'));
    t.match(await ask(GOOD, { 'x-beta': '1' }), twice('match.path_match_policy is not supported'));
  },
);

t.test('a virtual host that we cannot route by fails alone', async t => {
  const hosts = (name, failing) => [
    { name: 'failing', domains: [failing], matcher: {} },
    { name: 'rest', domains: ['*'], routes: [route(name)] },
  ];
  const { ask } = await start(t, name => [
    { ...routes(name, name), virtual_hosts: hosts(name, 'rpc') },
  ]);
  t.match(await ask(GOOD), ['virtual_hosts[0].matcher is not supported', /^up$/]);
});

t.test('a filter that we lack fails closed from a cold start, except where it is off', async t => {
  const off = overriding(typed('envoy.config.route.v3.FilterConfig', { disabled: true }));
  const { ask } = await start(t, name => [
    listenerOf(name, { filters: [WASM] }),
    routes(name, [route(name, { match: { path: GOOD }, ...off }), route(name)]),
  ]);
  t.same(await ask(GOOD), twice('up'));
  t.match(await ask(BAD), [
    /Listener "rpc".*http_filters\[0].*wasm.v3.Wasm/,
    /Listener "web".*http_filters\[0].*wasm.v3.Wasm/,
  ]);
});

const socket = (name, settings, { filters = [], ...fields } = {}) => {
  const rds = { route_config_name: name, config_source: { ads: {} } };
  const chain = chainOf({ rds, ...settings }, fields);
  return {
    ...listener(name),
    api_listener: undefined,
    filter_chains: [{ ...chain, filters: [...filters, ...chain.filters] }],
  };
};
const NETWORK = { name: 'n', typed_config: typed('envoy.extensions.filters.network.wasm.v3.Wasm') };
const TLS = typed('envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext');

/** Each row has what must be named, and a Listener with these further filters. */
const CHAINS = [
  ['http.wasm.v3.Wasm', (name, more) => listenerOf(name, { filters: [...more, WASM] })],
  ['http.wasm.v3.Wasm', (name, more) => socket(name, { filters: [...more, WASM] })],
  ['network.wasm.v3.Wasm', (name, filters) => socket(name, { filters }, { filters: [NETWORK] })],
  [
    'original_ip_detection_extensions',
    (name, filters) => listenerOf(name, { filters, original_ip_detection_extensions: [{}] }),
  ],
];

t.test('one push cannot fail a chain that is serving, unless it changes who is let in', async t => {
  for (const [named, build] of CHAINS) {
    await t.test(named, async t => {
      const isApi = build('rpc', []).api_listener;
      const { ask, client, controlPlane } = await start(t, name => [
        isApi ? listener(name) : socket(name),
      ]);
      const refusal = async resource => (await controlPlane.push(resource)).errorDetail?.message;
      t.same(await ask(GOOD), twice('up'));
      t.match(await refusal(build('rpc', [])), named);
      t.same(await ask(GOOD), twice('up'));
      t.equal(await refusal(build('rpc', [GUARD])), undefined);
      await client.untilFails('rpc', /not supported/);
      t.equal((await ask(GOOD))[1], 'up', 'the other Listener serves on');
    });
  }
  const { ask, client, controlPlane } = await start(t, name => [socket(name)]);
  await ask(GOOD);
  const transport_socket = { name: 'tls', typed_config: TLS };
  await controlPlane.push(socket('rpc', { filters: [WASM] }, { transport_socket }));
  await client.untilFails('rpc', /Wasm/);
});

const inline = (name, list, options) => {
  const { '@type': _, ...route_config } = routes(name, list, options);
  return { rds: undefined, route_config };
};
const turning = disabled => ({
  typed_per_filter_config: {
    guard: typed('envoy.config.route.v3.FilterConfig', disabled ? { disabled } : { config: {} }),
  },
});
const guarding = path =>
  inline('rpc', [route('rpc', { match: { path }, ...turning(false) }), route('rpc')]);
const WRAPPED = {
  name: 'wrapped',
  typed_config: typed('xds.type.v3.TypedStruct', {
    type_url: 'type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher',
    value: { extension_config: GUARD },
  }),
};
const OFF = { ...GUARD, disabled: true };

/** Each row has the settings of a manager that serves, and those that let fewer callers in. */
const TIGHTENINGS = {
  'a guard stops being optional': [
    { filters: [{ ...GUARD, is_optional: true }] },
    { filters: [GUARD] },
  ],
  'a guard is wrapped in another filter': [{}, { filters: [WRAPPED] }],
  'a guard moves to another route': [
    { filters: [OFF], ...guarding(BAD) },
    { filters: [OFF], ...guarding('/s/Other') },
  ],
  'a guard is shown another path': [{ filters: [OFF] }, { filters: [OFF], normalize_path: true }],
  'a virtual host requires TLS': [
    inline('rpc', 'rpc'),
    inline('rpc', 'rpc', { virtualHost: { require_tls: 'ALL' } }),
  ],
};

t.test('a push that we cannot serve never leaves laxer security in force', async t => {
  for (const [what, [before, after]] of Object.entries(TIGHTENINGS)) {
    await t.test(what, async t => {
      const { ask, client, controlPlane } = await start(t, name => [listenerOf(name, before)]);
      t.equal((await client.call('rpc', { path: GOOD })).name, 'up');
      const failing = ({ filters = [], ...settings }) =>
        controlPlane.push(listenerOf('rpc', { filters: [WASM, ...filters], ...settings }));
      t.match((await failing(before)).errorDetail?.message, 'is serving');
      t.equal((await failing(after)).errorDetail, undefined);
      await until(async () => (await ask(GOOD))[0] !== 'up');
    });
  }
});

t.test('nor does a connection manager that comes by ECDS', async t => {
  const managerOf = settings => listenerOf('rpc', settings).api_listener.api_listener;
  const config = settings =>
    typed('envoy.config.core.v3.TypedExtensionConfig', {
      name: 'manager',
      typed_config: managerOf(settings),
    });
  const config_discovery = { config_source: { ads: {} }, type_urls: [managerOf()['@type']] };
  const { client, controlPlane } = await start(t, () => []);
  const filter_chains = [{ filters: [{ name: 'manager', config_discovery }] }];
  await controlPlane.push([{ ...socket('rpc'), filter_chains }, config()]);
  t.equal((await client.call('rpc')).name, 'up');
  const lacking = { original_ip_detection_extensions: [{}] };
  t.match((await controlPlane.push(config(lacking))).errorDetail?.message, 'not supported');
  t.equal(
    (await controlPlane.push(config({ ...lacking, filters: [GUARD] }))).errorDetail,
    undefined,
  );
  await client.untilFails('rpc', /original_ip_detection_extensions is not supported/);
});

t.test('nor does a guard that comes by ECDS, unless it is optional', async t => {
  const config = ({ typed_config }) =>
    typed('envoy.config.core.v3.TypedExtensionConfig', { name: 'f', typed_config });
  const open = { typed_config: typed(`${FILTERS}.rbac.v3.RBAC`) };
  const type_urls = [open, GUARD].map(filter => filter.typed_config['@type']);
  const config_discovery = { config_source: { ads: {} }, type_urls };
  const { ask, controlPlane } = await start(t, name => [
    listenerOf(name, { filters: [{ name: 'f', config_discovery, is_optional: name === 'web' }] }),
  ]);
  await controlPlane.push(config(open));
  t.same(await ask(GOOD), twice('up'));
  t.equal((await controlPlane.push(config(GUARD))).errorDetail, undefined);
  t.match(await ask(GOOD), [/BasicAuth.*not supported/, /^up$/]);
});

/** Starts a server under Envoy's rules, with the Listener that `build` makes for its address. */
async function serve(t, build) {
  const mesh = await startHttpMesh(t, { profile: 'envoy' });
  const port = await createServer(t, mesh).bind();
  const push = async build => (await mesh.controlPlane.push(build(port.address))).errorDetail;
  await push(build);
  await port.bound;
  return { push, isServed: async () => (await port.dial().call()).code === 0 };
}

t.test("a server's guards count though its chain is refused", async t => {
  const connectionManager = { codec_type: 'HTTP3' };
  const { push, isServed } = await serve(t, address => serverListener(address));
  t.match(
    (await push(address => serverListener(address, { connectionManager })))?.message,
    'is serving',
  );
  t.ok(await isServed());
  t.notOk(await push(address => serverListener(address, { connectionManager, filters: [deny()] })));
  await until(async () => !(await isServed()));
});

t.test('no chain takes the connections of one whose match we cannot judge', async t => {
  const { isServed } = await serve(t, address => {
    const open = serverListener(address);
    const [guarded] = serverListener(address, { filters: [deny()] }).filter_chains;
    const local = { source_type: 'SAME_IP_OR_LOOPBACK' };
    const narrower = { ...local, destination_port: Number(address.split(':')[1]), suffix_len: 8 };
    const filter_chains = [
      { ...open.filter_chains[0], filter_chain_match: local },
      { ...guarded, filter_chain_match: narrower },
    ];
    return { ...open, filter_chains };
  });
  t.notOk(await isServed());
});

t.test('the routes inside a scope fail one by one too', async t => {
  const scoped_routes = {
    name: 'scopes',
    scope_key_builder: { fragments: [{ header_value_extractor: { name: 'x-scope' } }] },
    scoped_rds: { scoped_rds_config_source: { ads: {} } },
  };
  const { ask, controlPlane } = await start(t, name => [
    listenerOf(name, { rds: undefined, scoped_routes }),
  ]);
  const scope = name => {
    const bad = route(name, { match: { path: BAD }, action: { metadata_match: {} } });
    return typed('envoy.config.route.v3.ScopedRouteConfiguration', {
      name,
      key: { fragments: [{ string_key: name }] },
      route_configuration: inline(name, [bad, route(name)]).route_config,
    });
  };
  await controlPlane.push(scope('rpc'), scope('web'));
  const [good, bad] = await Promise.all([GOOD, BAD].map(path => ask(path, { 'x-scope': 'rpc' })));
  t.equal(good[0], 'up');
  t.match(bad, twice('metadata_match is not supported'));
});

t.test("gRPC's rules NACK what the gRFCs say to", async t => {
  const { ask, controlPlane } = await start(t, () => [], 'grpc');
  await ask(GOOD);
  const match = { prefix: '/', tls_context: {} };
  for (const resource of [
    listenerOf('rpc', { filters: [WASM] }),
    routes('rpc', [route('rpc', { match })]),
  ]) {
    t.match((await controlPlane.push(resource)).errorDetail?.message, 'not supported');
    await controlPlane.push(listener('rpc'), routes('rpc', 'rpc'));
  }
  t.same(await ask(GOOD), twice('up'));
});

t.test(
  'a Listener is the same value whoever asks for it first, with real action kinds',
  async t => {
    const actions = [
      { redirect: {} },
      { direct_response: { status: 204 } },
      { non_forwarding_action: {} },
      {},
    ];
    const table = name =>
      routes(
        name,
        actions.map(action => ({ match: { prefix: '/' }, ...action })),
      );
    const values = [];
    for (const isWatchedFirst of [true, false]) {
      const { xds, ask, received } = await start(
        t,
        name => [socket(name, { filters: [deny()] }), table(name)],
        'grpc',
      );
      if (!isWatchedFirst) await ask(GOOD);
      xds.watch(ListenerType, 'web').on('update', () => {});
      xds.watch(RouteConfigurationType, 'web').on('update', () => {});
      values.push(await received(ListenerType, 'web'));
      const { virtualHosts } = await received(RouteConfigurationType, 'web');
      t.same(
        virtualHosts[0].routes.map(({ action }) => action.kind),
        ['redirect', 'directResponse', 'nonForwarding', 'unsupported'],
      );
    }
    t.ok(values[0].http);
    t.strictSame(values[0], values[1]);
  },
);
