const assert = require('node:assert/strict');
const { service } = require('xds-mesh/testing');
const { OURS, PLAIN, Rig, cpuFor, median, range } = require('../support/rig');

const ORDERS = 'orders.shop.svc.cluster.local:8080';
const TARGET = `linkerd:///${ORDERS}`;

async function join(rig, addresses) {
  const controller = rig.start('linkerd.js');
  const env = await controller.start();
  await controller.setEndpoints(ORDERS, addresses);
  return { controller, client: rig.start('client.js', { args: ['linkerd'], env }) };
}

/** Our own xDS path stands as plain. Several endpoints, so that each pick has a choice to make. */
exports.linkerdCall = ({ contenders, size }) =>
  Rig.run(async rig => {
    const addresses = await rig.backends.open(3);
    await rig.plane.push(service('orders', addresses));
    const runs = [];
    for (const contender of contenders(OURS, PLAIN)) {
      const client =
        contender === OURS ? (await join(rig, addresses)).client : await rig.client(OURS);
      const target = contender === OURS ? TARGET : 'xds:///orders';
      const batch = count => client.cpuPerCall(target, undefined, count, addresses);
      await batch(size(8000, 10));
      runs.push({ contender, batch, results: [] });
    }
    for (let i = 0; i < size(15, 1); i++) {
      for (const { batch, results } of runs) results.push(await batch(size(800, 10)));
    }
    return runs.map(({ contender, results }) => ['linkerdCall', contender, median(results)]);
  });

exports.linkerdEndpoint = ({ each, size }) =>
  each([OURS], async rig => {
    const addresses = await rig.backends.open(size(1000, 5));
    const spares = await rig.backends.open(size(11, 1));
    const { controller, client } = await join(rig, addresses);
    await client.cpuPerCall(TARGET, undefined, 10, addresses);
    await rig.backends.connected(addresses.length);
    for (const i of range(spares.length)) {
      addresses[i] = spares[i];
      await cpuFor(client, async () => {
        await controller.setEndpoints(ORDERS, addresses);
        await rig.backends.connected(addresses.length + i + 1);
      });
      await client.cpuPerCall(TARGET, undefined, size(200, 10), addresses);
    }
    const linkerdReconnects = (await rig.backends.connections()) - addresses.length - spares.length;
    assert.equal(linkerdReconnects, 0);
    return { linkerdReconnects };
  });
