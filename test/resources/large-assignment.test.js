'use strict';

const t = require('tap');
const { EndpointsType } = require('xds-mesh');
const { endpoints } = require('xds-mesh/testing');
const { startMesh } = require('../support/mesh');

const addresses = Array.from({ length: 300 }, (_, i) => `127.0.0.1:${20_000 + i}`);

/** Watches `orders`, and gives a function that pushes it and says what the client then holds. */
async function watching(t) {
  const { controlPlane, xds, resource, received } = await startMesh(t);
  let value;
  xds.watch(EndpointsType, 'orders').on('update', update => (value = update));
  await controlPlane.push(endpoints('orders', addresses));
  await received(EndpointsType, 'orders');
  return async (list, edit = () => {}) => {
    const assignment = endpoints('orders', list);
    edit(assignment.endpoints[0].lb_endpoints);
    const { errorDetail } = await controlPlane.push(assignment);
    const { skipped } = resource(EndpointsType, 'orders');
    return { listed: value.priorities[0][0].endpoints, skipped, nack: errorDetail?.message };
  };
}

t.test('a change in a large assignment leaves its other endpoints as they were', async t => {
  const push = await watching(t);
  const before = await push(addresses.slice(1));
  const next = ['127.0.0.1:9', ...addresses.slice(1).reverse()];
  const after = await push(next, list => (list[5].health_status = 'DRAINING'));

  t.same(
    after.listed.map(({ address }) => address),
    next,
  );
  t.equal(after.listed[5].health, 'DRAINING');
  t.equal(after.listed.filter(endpoint => before.listed.includes(endpoint)).length, 298);
});

t.test('a large assignment is rejected for what a small one would be', async t => {
  const push = await watching(t);
  const repeated = await push([...addresses, addresses[7]]);
  t.match(repeated.nack, 'lb_endpoints[300] repeats the address 127.0.0.1:20007');
  const weightless = await push(addresses, list => (list[200].load_balancing_weight = 0));
  t.match(weightless.nack, 'lb_endpoints[200].load_balancing_weight must be at least 1');
  t.equal(weightless.listed.length, 300);
});

t.test(
  'a skipped setting of an unchanged endpoint is still reported, at its new place',
  async t => {
    const push = await watching(t);
    const spoil = list => {
      list.at(-2).endpoint.address.socket_address.ipv4_compat = true;
      list.at(-1).endpoint.hostname = 'not a host';
    };
    await push(addresses, spoil);
    const { skipped } = await push(addresses.slice(1), spoil);
    t.same(skipped, [
      'endpoints[0].lb_endpoints[297].endpoint.address.socket_address.ipv4_compat',
      'endpoints[0].lb_endpoints[298].endpoint.hostname',
    ]);
  },
);
