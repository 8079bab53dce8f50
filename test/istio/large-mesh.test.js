'use strict';

// istiod sends every service of the mesh, and those that nothing uses are kept as bytes.
const t = require('tap');
const { ClusterType, EndpointsType, RouteConfigurationType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startHttpBackend } = require('../support/http');
const { startWorkload } = require('../support/istio-workload');

const COUNT = 1000;
const NAMES = Array.from({ length: COUNT }, (_, i) => `service-${i}`);
const LAST = NAMES.at(-1);
const INVALID = { connect_timeout: '-1s' };
const NO_PATH = { match: {}, route: { cluster: LAST } };

/** Each is long enough for the whole to count as large. */
const hostOf = (name, list = [route(name)]) => ({
  name: name.padEnd(250, '.'),
  domains: [name],
  routes: list,
});
const routesWith = (changed = {}) =>
  routes('80', [], { virtual_hosts: NAMES.map(name => hostOf(name, changed[name])) });

async function startLargeMesh(t, ...changes) {
  const workload = await startWorkload(t);
  const { controlPlane } = workload.istiod;
  const backend = await startHttpBackend(t, 'blue');
  await controlPlane.push(
    NAMES.map(name => [cluster(name), endpoints(name, [backend])]),
    NAMES.slice(-2).map(name => listener(name, { routes: '80' })),
    routesWith(),
  );
  await controlPlane.push(changes);
  await workload.call('cart');
  await controlPlane.waitForSubscription(RouteConfigurationType, '80');
  // Its answer follows those to everything before it.
  await controlPlane.push(endpoints('service-0', [backend]));
  const nacks = () =>
    controlPlane.requests.flatMap(({ errorDetail }) => errorDetail?.message ?? []);
  const call = async name => (await workload.call(name)).replace(/\{"backend":"(\w+)".*/s, '$1');
  return { ...workload, controlPlane, nacks, call };
}

t.test('any service can be called, with or without istiod, and is listed in the dump', async t => {
  const { istiod, client, call, nacks } = await startLargeMesh(t);
  istiod.stop();
  t.equal(await call(LAST), '200 blue');
  const resources = client.dump().servers[0].types.flatMap(type => type.resources);
  const named = name => resources.filter(each => each.name === name);
  t.match(named('service-200'), [
    { state: 'ACKED', value: { discovery: { kind: 'eds' } } },
    { state: 'ACKED', value: { priorities: { length: 1 } } },
  ]);
  t.match(named('80')[0].value.virtualHosts[200].routes, [{ action: { kind: 'forward' } }]);
  t.same(nacks(), []);
});

t.test('a fault in the first version of the thousandth Cluster is NACKed', async t => {
  const { call, nacks, controlPlane } = await startLargeMesh(t, cluster(LAST, INVALID));
  t.match(nacks(), [/Cluster "service-999": connect_timeout is negative/]);
  t.notMatch(await call(LAST), /^200/);
  t.equal(await call('service-998'), '200 blue');
  await controlPlane.push(cluster(LAST));
  t.equal(await call(LAST), '200 blue');
});

t.test('a fault in the first version of the thousandth assignment is NACKed', async t => {
  const { nacks } = await startLargeMesh(t, {
    ...endpoints(LAST, []),
    policy: { endpoint_stale_after: '-1s' },
  });
  t.match(nacks(), [/ClusterLoadAssignment "service-999": policy.endpoint_stale_after/]);
});

t.test('a watch of every cluster is told of such a fault, and of no value for it', async t => {
  const { client } = await startLargeMesh(t, cluster(LAST, INVALID));
  const [names, errors] = [new Set(), []];
  client
    .watch(ClusterType, '*')
    .on('update', (_, name) => names.add(name))
    .on('error', error => errors.push(error.message));
  await until(() => names.has('service-998') && errors.length > 0);
  t.notOk(names.has(LAST));
  t.match(errors, [/"service-999" .* connect_timeout is negative/]);
});

t.test('a bad update to an unused cluster is NACKed, and the last good one serves', async t => {
  const { controlPlane, call } = await startLargeMesh(t);
  for (const fields of [INVALID, { lb_subset_config: { subset_selectors: [{ keys: ['a'] }] } }]) {
    const { errorDetail } = await controlPlane.push(cluster(LAST, fields));
    t.match(errorDetail?.message, 'Cluster "service-999"');
  }
  t.equal(await call(LAST), '200 blue');
});

t.test('an unused cluster follows its updates, and its removal', async t => {
  const { controlPlane, call } = await startLargeMesh(t);
  await controlPlane.push(endpoints(LAST, [await startHttpBackend(t, 'green')]));
  t.equal(await call(LAST), '200 green');
  await controlPlane.remove(cluster('service-200'));
  await until(() => !controlPlane.subscriptions(EndpointsType).includes('service-200'));
});

t.test('a fault in the first version of the thousandth virtual host is NACKed', async t => {
  const { nacks } = await startLargeMesh(t, routesWith({ [LAST]: [NO_PATH] }));
  t.match(nacks(), [/RouteConfiguration "80": virtual_hosts\[999\].routes\[0\].match needs/]);
});

t.test('an update of the routes is validated at once, but only where it differs', async t => {
  const { client, controlPlane, call } = await startLargeMesh(t);
  const versions = [];
  client.watch(RouteConfigurationType, '80').on('update', value => versions.push(value));
  const { errorDetail } = await controlPlane.push(routesWith({ [LAST]: [NO_PATH] }));
  t.match(errorDetail?.message, 'virtual_hosts[999].routes[0].match needs one of');
  t.equal(await call(LAST), '200 blue');

  await controlPlane.push(
    endpoints('service-7', [await startHttpBackend(t, 'green')]),
    routesWith({ [LAST]: [route('service-7')] }),
  );
  await until(async () => (await call(LAST)) === '200 green');
  const [before, after] = versions.map(({ virtualHosts }) => virtualHosts);
  t.equal(after.filter((host, i) => host === before[i]).length, COUNT - 1);
});
