const assert = require('node:assert/strict');
const { route, routes, service } = require('xds-mesh/testing');
const { INCUMBENT, OURS, PLAIN, range } = require('../support/rig');

exports.channels = ({ each, size }) =>
  each([OURS, PLAIN, INCUMBENT], async (rig, contender) => {
    const count = size(200, 3);
    const all = await rig.backends.open(count + size(20, 1));
    await rig.plane.push(all.map((address, i) => service(`s${i}`, [address])));
    const calls = all.map((address, i) => [contender === PLAIN ? address : `xds:///s${i}`]);
    const client = await rig.client(contender);
    // A few others go first, so that loading code is not counted as the cost of channels.
    await client.callEach(calls.splice(count));
    await client.closeChannels();
    const before = await client.heap();
    const requestsBefore = await rig.plane.requestCount();
    assert.deepEqual(await client.callEach(calls), all.slice(0, count));
    const channelHeap = ((await client.heap()) - before) / count / 1e3;
    const requests = (await rig.plane.requestCount()) - requestsBefore;
    await client.closeChannels();
    const closedHeap = ((await client.heap()) - before) / 1e6;
    return { channelHeap, closedHeap, ...(contender !== PLAIN && { requests }) };
  });

exports.regexes = ({ each, size }) =>
  each([OURS, INCUMBENT], async (rig, contender) => {
    const [address] = await rig.backends.open(1);
    const version = n =>
      routes(
        'orders',
        range(20, i => route('orders', { match: { safe_regex: { regex: `/v${n}\\.S${i}/.*` } } })),
      );
    await rig.plane.push(service('orders', [address]), version(0));
    const client = await rig.client(contender);
    const check = async n => {
      assert.deepEqual(await client.callEach([['xds:///orders', `/v${n}.S19/Call`]]), [address]);
    };
    // As above, a few go first.
    await check(0);
    for (let n = -size(20, 1); n < 0; n++) {
      await rig.plane.push(version(n));
      await check(n);
    }
    const before = await client.heap();
    let n = 0;
    try {
      while (n < size(2000, 5)) {
        await rig.plane.push(version(++n));
        if (n % 5 === 0) await check(n);
      }
      return { regexHeap: ((await client.heap()) - before) / 1e6, regexUpdates: n };
    } catch (error) {
      if (contender === OURS || !error.crashed) throw error;
      return { regexUpdates: n - 1 };
    }
  });
