'use strict';

const t = require('tap');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { refusingAddress, startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { startMesh } = require('../support/mesh');

const at = (port, fields) => ({ address: `127.0.0.1:${port}`, ...fields });
const sharesOf = ({ endpoints }) => endpoints.map(({ share }) => Number(share.toFixed(4)));

t.test("a channel's target shows its routes, clusters and live endpoints", async t => {
  const { controlPlane, xds, client } = await startMesh(t);
  const [blue] = await startBackends(t, 'blue');
  const dead = await refusingAddress(t);
  await controlPlane.push(
    listener('shop'),
    routes('shop', [
      route({ blue: 3, green: 1 }, { name: 'split', match: { prefix: '/v2' } }),
      route('blue'),
    ]),
    [cluster('blue'), endpoints('blue', [{ region: 'eu', zone: 'a', backends: [blue, dead] }])],
    [cluster('green'), endpoints('green', [at(1)])],
  );
  await client.tally('shop', 5);
  await until(() => xds.dump().clusters[0].endpoints[1].failure, 'the refusal');

  const { targets, clusters } = xds.dump();
  const split = [
    { name: 'blue', share: 0.75 },
    { name: 'green', share: 0.25 },
  ];
  t.match(targets, [{ name: 'shop', listener: 'shop', host: 'shop', state: 'ready' }]);
  t.match(targets[0].tables, [{ routeConfiguration: 'shop', inline: false }]);
  t.same(targets[0].tables[0].routes[0], {
    name: 'split',
    match: 'prefix "/v2"',
    action: '',
    clusters: split,
  });
  t.match(clusters[0], { name: 'blue', kind: 'eds', policy: 'round_robin', endpointsName: 'blue' });
  t.match(clusters[0].endpoints, [
    { address: blue.address, locality: 'eu/a', share: 1, connection: 'ready', requests: 5 },
    { share: 0, connection: 'failed', failure: /ECONNREFUSED/, requests: 0 },
  ]);
  t.match(clusters[1].endpoints, [{ share: 1, connection: undefined }]);
});

t.test('a target is warming, then broken with its cause, and goes with its last user', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const watch = xds.watchTarget('orders');
  t.match(xds.dump().targets, [{ name: 'orders', state: 'warming', error: undefined }]);
  await controlPlane.push(listener('orders'), routes('orders', [], { virtual_hosts: [] }));
  await until(() => xds.dump().targets[0].error, 'the error');
  t.match(xds.dump().targets, [{ state: 'broken', error: { stage: 'route' } }]);
  watch.close();
  t.same(xds.dump().targets, []);
});

t.test("a dispatcher's hosts share a table for each virtual host", async t => {
  const mesh = await startHttpMesh(t, { dispatcher: { listener: 'edge' } });
  const blue = await startHttpBackend(t, 'blue');
  const virtual_hosts = [
    { name: 'shops', domains: ['*.shop'], routes: [route('blue')] },
    {
      name: 'named',
      domains: ['named'],
      routes: [{ ...route('x'), route: { cluster_header: 'to' } }],
    },
  ];
  await mesh.controlPlane.push(
    [listener('edge'), routes('edge', [], { virtual_hosts })],
    ['blue', 'green'].map(name => [cluster(name), endpoints(name, [blue])]),
  );
  await mesh.failure('http://stranger');
  t.match(mesh.xds.dump().targets, [{ state: 'ready' }], 'an unknown host breaks nothing');
  for (const host of ['a.shop', 'b.shop']) await mesh.whoAnswers(`http://${host}`);
  await mesh.whoAnswers('http://named', { headers: { to: 'green' } });

  const { targets, clusters } = mesh.xds.dump();
  t.match(targets, [{ name: 'edge', host: '*', state: 'ready' }]);
  t.same(
    targets[0].tables.map(({ virtualHost, routes }) => [virtualHost, routes[0].action]),
    [
      ['shops', ''],
      ['named', 'the cluster named by the header to'],
    ],
  );
  t.match(clusters, [
    { name: 'blue', endpoints: [{ requests: 2 }] },
    { name: 'green', endpoints: [{ requests: 1 }] },
  ]);
});

t.test('each scope has its table, and an aggregate lists its members', async t => {
  const { controlPlane, xds } = await startMesh(t, { profile: 'envoy' });
  const scope = name => ({
    name,
    route_configuration_name: name,
    key: { fragments: [{ string_key: name }] },
  });
  const scoped_routes = {
    name: 'tenants',
    scope_key_builder: { fragments: [{ header_value_extractor: { name: 'tenant' } }] },
    rds_config_source: { ads: {} },
    scoped_route_configurations_list: { scoped_route_configurations: ['a', 'b'].map(scope) },
  };
  const typed_config = {
    '@type': 'type.googleapis.com/envoy.extensions.clusters.aggregate.v3.ClusterConfig',
    clusters: ['first', 'second'],
  };
  const anyHost = { virtualHost: { domains: ['*'] } };
  await controlPlane.push(
    listener('shop', { connectionManager: { rds: undefined, scoped_routes } }),
    [routes('a', 'both', anyHost), routes('b', 'second', anyHost)],
    cluster('both', {
      type: undefined,
      eds_cluster_config: undefined,
      cluster_type: { name: 'envoy.clusters.aggregate', typed_config },
    }),
    [cluster('first'), endpoints('first', [at(1), at(2, { health: 'UNHEALTHY' })])],
    [cluster('second'), endpoints('second', [at(3)])],
  );
  await xds.ready('shop');
  const { targets, clusters } = xds.dump();
  t.match(targets[0].tables, [{ scope: 'a' }, { scope: 'b' }]);
  t.same(
    clusters.map(({ name }) => name),
    ['both', 'first', 'second'],
  );
  t.match(clusters[0], { kind: 'aggregate', members: ['first', 'second'] });
  t.same(sharesOf(clusters[0]), [0.7, 0, 0.3]);
});

// Each case has its profile, its localities by backend number, and the shares.
const LAYOUTS = {
  'locality weights': [
    'grpc',
    [
      { weight: 3, of: [0, 1] },
      { weight: 1, of: [2] },
    ],
    [0.375, 0.375, 0.25],
  ],
  'a lower priority': ['grpc', [{ of: [0, 1] }, { priority: 1, of: [2] }], [0.5, 0.5, 0]],
  'endpoint weights under grpc': ['grpc', [{ of: [[0, { weight: 3 }], 1] }], [0.5, 0.5]],
  'endpoint weights under envoy': ['envoy', [{ of: [[0, { weight: 3 }], 1] }], [0.75, 0.25]],
  'a priority that spills': [
    'envoy',
    [{ of: [0, [1, { health: 'UNHEALTHY' }]] }, { priority: 1, of: [2] }],
    [0.7, 0, 0.3],
  ],
  panic: [
    'envoy',
    [{ of: [0, 1, 2].map(n => [n, { health: 'UNHEALTHY' }]) }],
    [0.3333, 0.3333, 0.3333],
  ],
};

for (const [what, [profile, layout, expected]] of Object.entries(LAYOUTS)) {
  t.test(`shares say where calls go, with ${what}`, async t => {
    const { controlPlane, xds, client } = await startMesh(t, { profile });
    const backends = await startBackends(t, '0', '1', '2');
    const localities = layout.map(({ of, ...locality }) => ({
      ...locality,
      backends: of.map(each => {
        const [index, fields] = [each].flat();
        return { address: backends[index].address, ...fields };
      }),
    }));
    await controlPlane.push(service('orders', localities));
    for (const [index, share] of expected.entries()) {
      if (share > 0) await client.untilAnswers('orders', `${index}`);
    }
    const counts = await client.tally('orders', 300);
    t.same(sharesOf(xds.dump().clusters[0]), expected);
    const misses = expected.filter((share, i) => Math.abs((counts[i] ?? 0) / 300 - share) > 0.1);
    t.same(misses, []);
  });
}

t.test('drops take their share first', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const policy = { drop_overloads: [{ category: 'load', drop_percentage: { numerator: 20 } }] };
  await controlPlane.push(service('orders', [at(1), at(2)], { endpoints: { policy } }));
  await xds.ready('orders');
  t.same(sharesOf(xds.dump().clusters[0]), [0.4, 0.4]);
});
