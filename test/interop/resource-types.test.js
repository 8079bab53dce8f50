'use strict';

// Runtime layers, extension configs, scopes, virtual hosts and single endpoints, each from
// go-control-plane and each changing where a call goes or how it ends.

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const {
  ManualClock,
  cluster,
  endpoints,
  route,
  routes,
  withName,
  withTtl,
} = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { configSource, socketListener, staticCluster } = require('../support/envoy');
const { testBothVariants } = require('../support/mesh');
const { openStream } = require('../testing/raw-client');
const { NODE_ID, startGoControlPlane } = require('./support/control-plane');
const { startGoEnvoyMesh } = require('./support/mesh');

const typed = (name, fields) => ({ '@type': `type.googleapis.com/envoy.${name}`, ...fields });
const fault = fields => typed('extensions.filters.http.fault.v3.HTTPFault', fields);
const abort = (code, numerator = 100) =>
  fault({ abort: { grpc_status: code, percentage: { numerator } } });
const router = { name: 'router', typed_config: typed('extensions.filters.http.router.v3.Router') };
const layer = values => typed('service.runtime.v3.Runtime', { name: 'flags', layer: values });
const layers = via => ({
  layers: [{ name: 'flags', rtds_layer: { name: 'flags', rtds_config: configSource(via) } }],
});

/** `via` is where the type under test comes from, and `apiType` the variant of ADS. */
const DELTA_WAYS = {
  'Delta ADS': { apiType: 'DELTA_GRPC', via: 'ADS' },
  'its own Delta service': { apiType: 'GRPC', via: 'DELTA_GRPC' },
};
const EVERY_WAY = {
  ...DELTA_WAYS,
  ADS: { apiType: 'GRPC', via: 'ADS' },
  'its own service': { apiType: 'GRPC', via: 'GRPC' },
  REST: { apiType: 'GRPC', via: 'REST' },
};

/** A mesh with the clusters `blue` and `green`, whose `set()` replaces everything else. */
async function start(t, resources, options) {
  const backends = await startBackends(t, 'blue', 'green');
  const clusters = backends.map(backend => staticCluster(backend.name, [backend]));
  const mesh = await startGoEnvoyMesh(t, { resources: [clusters, resources], ...options });
  return { ...mesh, backends, set: next => mesh.controlPlane.setSnapshot([clusters, next]) };
}

function testOver(ways, title, body) {
  for (const [name, way] of Object.entries(ways))
    t.test(`${title}, over ${name}`, t => body(t, way));
}

const untilCode = (caller, code, options) =>
  until(async () => (await caller.call(options)).code === code, status[code]);

const withFilter = filter =>
  socketListener('orders', {
    routes: routes('orders', 'blue'),
    connectionManager: { http_filters: [filter, router] },
  });

testOver(EVERY_WAY, 'a runtime layer turns a route on and off', async (t, { apiType, via }) => {
  const runtime_fraction = { default_value: { numerator: 0 }, runtime_key: 'orders.canary' };
  const rules = [route('green', { match: { prefix: '', runtime_fraction } }), route('blue')];
  const config = values => [
    socketListener('orders', { routes: routes('orders', rules) }),
    layer(values),
  ];
  const { dial, set, warnings } = await start(t, config({}), { apiType, runtime: layers(via) });
  const orders = dial('orders');
  t.strictSame(await orders.tally(20), { blue: 20 });

  await set(config({ orders: { canary: 100 } }));
  await orders.untilAnswers('green');
  t.strictSame(await orders.tally(20), { green: 20 });

  await set(config({ 'orders.canary': 0 }));
  await orders.untilAnswers('blue');
  t.strictSame(warnings, []);
});

testBothVariants(
  t,
  'a fault with a TTL ends by itself after the control plane dies',
  async (t, apiType) => {
    const clock = new ManualClock();
    const faulty = withFilter({ name: 'fault', typed_config: abort(status.ABORTED, 0) });
    const { controlPlane, dial, set } = await start(t, [faulty, layer({})], {
      apiType,
      clock,
      deltaTtls: true,
      runtime: layers('ADS'),
    });
    const orders = dial('orders');
    t.equal(await orders.whoAnswers(), 'blue');

    await set([faulty, withTtl(layer({ 'fault.http.abort.abort_percent': 100 }), 60_000)]);
    await untilCode(orders, status.ABORTED);
    await controlPlane.kill();
    clock.advance(59_000);
    t.equal((await orders.call()).code, status.ABORTED);
    clock.advance(1000);
    t.equal(await orders.whoAnswers(), 'blue');
  },
);

testOver(
  EVERY_WAY,
  "an extension config changes a filter's verdict",
  async (t, { apiType, via }) => {
    const config_discovery = { config_source: configSource(via), type_urls: [fault()['@type']] };
    const config = typed_config => [
      withFilter({ name: 'chaos', config_discovery }),
      typed('config.core.v3.TypedExtensionConfig', { name: 'chaos', typed_config }),
    ];
    const { dial, set, warnings } = await start(t, config(abort(status.ABORTED)), { apiType });
    const orders = dial('orders');
    t.equal((await orders.call()).code, status.ABORTED, 'the first call waits for the config');

    await set(config(abort(status.DATA_LOSS)));
    await untilCode(orders, status.DATA_LOSS);
    await set(config(fault()));
    await orders.untilAnswers('blue');
    t.strictSame(warnings, []);
  },
);

const scope = (tenant, to, fields) =>
  typed('config.route.v3.ScopedRouteConfiguration', {
    name: tenant,
    route_configuration_name: to,
    key: { fragments: [{ string_key: tenant }] },
    ...fields,
  });
const scoped = via =>
  socketListener('orders', {
    connectionManager: {
      rds: undefined,
      scoped_routes: {
        name: 'tenants',
        scope_key_builder: {
          fragments: [{ header_value_extractor: { name: 'x-tenant', index: 0 } }],
        },
        rds_config_source: configSource('ADS'),
        scoped_rds: { scoped_rds_config_source: configSource(via) },
      },
    },
  });
const as = tenant => ({ metadata: { 'x-tenant': tenant } });

testOver(EVERY_WAY, "a scope chooses a tenant's routes", async (t, { apiType, via }) => {
  const config = (...scopes) => [scoped(via), scopes, routes('blue'), routes('green')];
  const { dial, set } = await start(t, config(scope('a', 'blue')), { apiType });
  const orders = dial('orders');
  t.equal(await orders.whoAnswers(as('a')), 'blue');
  t.match((await orders.failure(as('b'))).details, /scope/i);

  await set(config(scope('a', 'blue'), scope('b', 'green', { on_demand: true })));
  await orders.untilAnswers('green', as('b'));

  await set(config(scope('b', 'blue')));
  await orders.untilAnswers('blue', as('b'));
  await orders.untilFails(/scope/i, as('a'));
});

testBothVariants(t, 'a cache in ADS mode serves scopes and their routes', async (t, apiType) => {
  const config = [
    scoped('ADS'),
    scope('a', 'blue'),
    scope('b', 'green'),
    routes('blue'),
    routes('green'),
  ];
  const { dial } = await start(t, config, { apiType, ads: true });
  const orders = dial('orders');
  t.equal(await orders.whoAnswers(as('a')), 'blue');
  t.equal(await orders.whoAnswers(as('b')), 'green');
});

testOver(DELTA_WAYS, 'a virtual host is fetched by its alias', async (t, { apiType, via }) => {
  const host = to =>
    withName(
      typed('config.route.v3.VirtualHost', {
        name: 'main/shop',
        domains: ['orders'],
        routes: [route(to)],
      }),
      'main/shop',
      ['main/orders'],
    );
  const config = (...hosts) => [
    ['orders', 'nowhere'].map(name => socketListener(name, { routes: 'main' })),
    routes('main', [], { virtual_hosts: [], vhds: { config_source: configSource(via) } }),
    hosts,
  ];
  const { controlPlane, dial, set } = await start(t, config(host('blue')), { apiType });
  const orders = dial('orders');
  t.equal(await orders.whoAnswers(), 'blue');
  const unknown = await dial('nowhere').failure();
  t.match(
    unknown.details,
    /main\/nowhere.*does not exist/,
    'an answer without a body fails the call',
  );

  await set(config(host('green')));
  await orders.untilAnswers('green');
  await set(config());
  await orders.untilFails(/main\/orders.*was removed/);
  await set(config(withTtl(host('blue'), 100)));
  await orders.untilFails(/main\/orders.*expired/);
  t.strictSame(controlPlane.nacks, []);
});

testOver(DELTA_WAYS, "one endpoint's change is one small message", async (t, { apiType, via }) => {
  const LB_ENDPOINT = typed('config.endpoint.v3.LbEndpoint');
  const collection = 'xdstp://mesh/envoy.config.endpoint.v3.LbEndpoint/orders/near';
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const member = backend =>
    withName(
      { ...LB_ENDPOINT, ...endpoints('any', [backend]).endpoints[0].lb_endpoints[0] },
      `${collection}/${backend.name}`,
    );
  const leds = { leds_config: configSource(via), leds_collection_name: `${collection}/*` };
  const config = (...backends) => [
    socketListener('orders', { routes: routes('orders') }),
    cluster('orders'),
    endpoints('orders', [], {
      endpoints: [
        {
          locality: { zone: 'near' },
          load_balancing_weight: 1,
          leds_cluster_locality_config: leds,
        },
      ],
    }),
    backends.map(member),
  ];
  const clock = new ManualClock();
  const { controlPlane, dial, set, warnings } = await start(t, config(a, b), { apiType, clock });
  const orders = dial('orders');
  await orders.untilAnswers(['a', 'b']);

  await set(config(b, c));
  await orders.untilAnswers('c');
  t.strictSame(Object.keys(await orders.tally(20)).sort(), ['b', 'c']);
  const sent = controlPlane.responses.filter(({ typeUrl }) => typeUrl === LB_ENDPOINT['@type']);
  t.match(sent.at(-1), { resources: 1, removed: [`${collection}/a`] });
  t.equal(b.connections, 1, 'the endpoint that stays keeps its connection');
  t.strictSame(warnings, []);

  await set([config(b, c), withTtl(member(a), 60_000)]);
  await orders.untilAnswers('a');
  clock.advance(60_000);
  await until(async () => !(await orders.tally(20)).a, 'the endpoint to expire');
  t.strictSame(Object.keys(await orders.tally(20)).sort(), ['b', 'c']);
});

t.test('an extension config and a scope expire with their TTLs', async t => {
  const clock = new ManualClock();
  const chaos = {
    name: 'chaos',
    config_discovery: {
      config_source: configSource('ADS'),
      type_urls: [fault()['@type']],
      default_config: fault(),
    },
  };
  const tenants = scoped('ADS');
  tenants.filter_chains[0].filters[0].typed_config.http_filters.unshift(chaos);
  const config = { name: 'chaos', typed_config: abort(status.ABORTED) };
  const { controlPlane, dial } = await start(
    t,
    [
      tenants,
      routes('blue'),
      withTtl(typed('config.core.v3.TypedExtensionConfig', config), 30_000),
      withTtl(scope('a', 'blue'), 60_000),
    ],
    { clock },
  );
  const orders = dial('orders');
  t.equal((await orders.call(as('a'))).code, status.ABORTED);
  await controlPlane.kill();
  clock.advance(30_000);
  // The default config takes over.
  await orders.untilAnswers('blue', as('a'));
  clock.advance(30_000);
  await orders.untilFails(/No scope/, as('a'));
});

testBothVariants(t, 'the Go program serves secrets on their own service', async (t, apiType) => {
  const controlPlane = await startGoControlPlane(t);
  const secret = typed('extensions.transport_sockets.tls.v3.Secret', { name: 'roots' });
  await controlPlane.setSnapshot([secret]);
  const method = apiType === 'GRPC' ? 'StreamSecrets' : 'DeltaSecrets';
  const path = `/envoy.service.secret.v3.SecretDiscoveryService/${method}`;
  const stream = openStream(t, { address: `127.0.0.1:${controlPlane.port}` }, apiType, path);
  stream.send({
    node: { id: NODE_ID },
    resourceNames: ['roots'],
    resourceNamesSubscribe: ['roots'],
  });
  t.hasStrict(await stream.next(), { typeUrl: secret['@type'], names: ['roots'] });
});
