const assert = require('node:assert/strict');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { INCUMBENT, OURS, cpuFor, medianOf, range } = require('../support/rig');

const TARGET = 'xds:///orders';

exports.endpoint = ({ each, size }) =>
  each([OURS, INCUMBENT], async (rig, contender) => {
    const changes = size(11, 1);
    const addresses = await rig.backends.open(size(1000, 5));
    const spares = await rig.backends.open(changes);
    await rig.plane.push(service('orders', addresses));
    const client = await rig.client(contender);
    await client.reach(TARGET, addresses);
    const connected = await rig.backends.connections();
    const endpointCpu = await medianOf(changes, async i => {
      addresses[i] = spares[i];
      const ms = await cpuFor(client, () => rig.plane.push(endpoints('orders', addresses)));
      await client.reach(TARGET, addresses);
      return ms;
    });
    const reconnects = ((await rig.backends.connections()) - connected) / changes - 1;
    if (contender === OURS) assert.equal(reconnects, 0);
    return { endpointCpu, reconnects };
  });

exports.clusters = ({ each, size }) =>
  each([OURS, INCUMBENT], async (rig, contender) => {
    const changes = size(11, 1);
    const addresses = await rig.backends.open(size(1000, 5));
    const spares = await rig.backends.open(2 * changes);
    const pathOf = i => `/bench.Service/Method${i}`;
    const list = range(addresses.length, i => route(`c${i}`, { match: { path: pathOf(i) } }));
    const clusters = addresses.map((at, i) => [cluster(`c${i}`), endpoints(`c${i}`, [at])]);
    await rig.plane.push(listener('orders'), routes('orders', list), clusters);
    const client = await rig.client(contender);
    const calls = range(addresses.length, i => [TARGET, pathOf(i)]);
    assert.deepEqual(await client.callEach(calls), addresses);

    const change = async (i, resource, address) => {
      const ms = await cpuFor(client, () => rig.plane.push(resource));
      assert.deepEqual(await client.callEach([calls[i]]), [address]);
      return ms;
    };
    const edsCpu = await medianOf(changes, i =>
      change(i, endpoints(`c${i}`, [spares[i]]), spares[i]),
    );
    // The cluster moves to endpoints that the client already has, so that only CDS is sent.
    const cdsCpu = await medianOf(changes, i => {
      const last = addresses.length - 1 - i;
      const eds_cluster_config = { eds_config: { ads: {} }, service_name: `c${last}` };
      return change(i, cluster(`c${i}`, { eds_cluster_config }), addresses[last]);
    });
    return { edsCpu, cdsCpu };
  });
