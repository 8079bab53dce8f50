'use strict';

const t = require('tap');
const { ListenerType } = require('xds-mesh');
const { cluster, endpoints, listener, routes } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { socketListener } = require('../support/envoy');
const { testBothVariants } = require('../support/mesh');
const { testEveryTransport } = require('../support/transports');
const { NODE_ID, startGoControlPlane } = require('./support/control-plane');
const { startGoEnvoyMesh } = require('./support/mesh');

testEveryTransport(t, async t => {
  const controlPlane = await startGoControlPlane(t);
  return {
    port: controlPlane.port,
    restPort: controlPlane.restPort,
    node: { id: NODE_ID, cluster: 'test' },
    set: resources => controlPlane.setSnapshot(resources),
    methods: () => [
      ...controlPlane.methods.map(path => path.split('/').at(-1)),
      ...controlPlane.polls.map(({ path }) => path),
    ],
    encode: response => controlPlane.encode(response),
  };
});

t.test('a REST poll with nothing new is answered 304, and calls go on', async t => {
  const [blue] = await startBackends(t, 'blue');
  const { controlPlane, dial, warnings } = await startGoEnvoyMesh(t, {
    via: 'REST',
    resources: [
      socketListener('orders', { routes: routes('orders') }),
      cluster('orders', { eds_cluster_config: { eds_config: { self: {} } } }),
      endpoints('orders', [blue]),
    ],
  });
  const orders = dial('orders');
  t.equal(await orders.whoAnswers(), 'blue');
  const statuses = () =>
    controlPlane.polls.filter(({ path }) => path.endsWith(':endpoints')).map(poll => poll.status);
  await until(() => statuses().length >= 3);
  t.strictSame(statuses().slice(0, 3), [200, 304, 304]);
  t.equal(await orders.whoAnswers(), 'blue');
  t.strictSame(warnings, []);
});

// In ADS mode the cache answers only a request that names every resource of its type, including
// those that only an unusable Listener, or no Listener that is dialled, refers to.
const NEIGHBOURS = {
  'a TCP proxy': () => [
    listener('other', {
      api_listener: undefined,
      address: { socket_address: { address: '127.0.0.1', port_value: 10001 } },
      filter_chains: [
        {
          filters: [
            {
              name: 'envoy.filters.network.tcp_proxy',
              typed_config: {
                '@type':
                  'type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy',
                stat_prefix: 'other',
                cluster: 'billing',
              },
            },
          ],
        },
      ],
    }),
  ],
  'one with a Lua filter and routes of its own': () => {
    const other = socketListener('other');
    other.filter_chains[0].filters[0].typed_config.http_filters.unshift({
      name: 'lua',
      typed_config: {
        '@type': 'type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua',
        default_source_code: { inline_string: 'function envoy_on_request(handle) end' },
      },
    });
    return [other, routes('other', 'billing')];
  },
};

for (const [what, neighbour] of Object.entries(NEIGHBOURS)) {
  testBothVariants(
    t,
    `a cache in ADS mode serves a socket Listener beside ${what}`,
    async (t, apiType) => {
      const [blue, green, red] = await startBackends(t, 'blue', 'green', 'red');
      const snapshot = (name, backend) => [
        neighbour(),
        ['orders', 'billing'].map(each => socketListener(each)),
        [routes('orders', name), cluster(name), endpoints(name, [backend])],
        [routes('billing'), cluster('billing'), endpoints('billing', [red])],
      ];
      const { controlPlane, dial } = await startGoEnvoyMesh(t, {
        apiType,
        ads: true,
        resources: snapshot('first', blue),
      });
      const orders = dial('orders');
      t.equal(await orders.whoAnswers(), 'blue');
      if (what === 'a TCP proxy') t.equal(await dial('other').whoAnswers(), 'red');
      else t.match((await dial('other').failure()).details, /other.*lua/is);

      await controlPlane.setSnapshot(snapshot('first', green));
      await orders.untilAnswers('green');
      await controlPlane.setSnapshot(snapshot('second', blue));
      await orders.untilAnswers('blue');
      t.equal(await dial('billing').whoAnswers(), 'red');
      t.strictSame(
        controlPlane.nacks.filter(({ typeUrl }) => typeUrl !== ListenerType.typeUrl),
        [],
      );
    },
  );
}
