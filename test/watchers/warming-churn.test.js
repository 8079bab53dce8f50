'use strict';

const t = require('tap');
const { ClusterType, EndpointsType, RouteConfigurationType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { seededRandom, startMesh, testBothVariants } = require('../support/mesh');

const TABLES = ['r0', 'r1'];
const CLUSTERS = ['c0', 'c1', 'c2'];
const ASSIGNMENTS = ['e0', 'e1', 'e2'];
const ROUNDS = 25;

testBothVariants(t, 'after any changes, the last configuration serves', async (t, apiType) => {
  const { controlPlane, client, clock } = await startMesh(t, { apiType, manualClock: true });
  const backends = await startBackends(t, 'b0', 'b1', 'b2', 'b3');
  const random = seededRandom(74);
  const oneOf = items => items[Math.floor(random() * items.length)];

  /** What each resource points to. Names are unique across types. */
  const links = {};
  const build = name => {
    if (name === 'orders') return listener(name, { routes: (links[name] = oneOf(TABLES)) });
    if (TABLES.includes(name)) return routes(name, [route((links[name] = oneOf(CLUSTERS)))]);
    if (CLUSTERS.includes(name)) {
      const service_name = (links[name] = oneOf(ASSIGNMENTS));
      return cluster(name, { eds_cluster_config: { eds_config: { ads: {} }, service_name } });
    }
    const first = oneOf(backends);
    const spare = oneOf(backends.filter(backend => backend !== first));
    links[name] = first.name;
    return endpoints(name, [first, { priority: 1, backends: [spare] }]);
  };
  const names = ['orders', ...TABLES, ...CLUSTERS, ...ASSIGNMENTS];
  await controlPlane.push(names.map(build));
  await client.whoAnswers('orders');

  for (let round = 0; round < ROUNDS; round++) {
    const removed = new Set();
    const waiting = [];
    for (let step = 0; step < 8; step++) {
      const name = oneOf(names);
      const removes = random() < 0.3;
      if (removes) removed.add(name);
      const change = controlPlane[removes ? 'remove' : 'push'](build(name));
      if (random() < 0.6) await change;
      if (random() < 0.2) clock.advance(300);
      waiting.push(client.call('orders', { waitForReady: true }));
    }
    await controlPlane.push([...removed].map(build));

    const table = links.orders;
    const chain = [table, links[table], links[links[table]]];
    await until(async () => {
      // A server that missed a quick unsubscription says nothing, and the client waits that out.
      clock.advance(250);
      return (await client.call('orders', { timeoutMs: 200 })).name === links[chain[2]];
    });
    const types = [RouteConfigurationType, ClusterType, EndpointsType];
    await until(() => types.map(type => controlPlane.subscriptions(type)).join() === chain.join());
    const failures = (await Promise.all(waiting)).filter(call => !call.name);
    t.same(failures, [], `round ${round}: no wait-for-ready call is lost`);
  }
});
