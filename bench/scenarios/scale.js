// What has no counterpart in the incumbent: Delta, TTLs, and how our own cost grows.
const assert = require('node:assert/strict');
const builders = require('xds-mesh/testing');
const { OURS, Rig, cpuFor, medianOf, range } = require('../support/rig');

const { cluster, endpoints, listener, route, routes, service, withTtl } = builders;
const TARGET = 'xds:///orders';

function watchMany(count, wildcard, changes) {
  return Rig.run(async rig => {
    const [address] = await rig.backends.open(1);
    await rig.plane.push(
      service('orders', [address]),
      range(count, i => cluster(`c${i}`)),
    );
    const client = await rig.client(OURS, 'DELTA_GRPC');
    await client.cpuPerCall(TARGET, undefined, 10 * changes, address);
    const before = await client.heap();
    await client.startLoad(TARGET, 1);
    const loadMs = await client.watchClusters('c', count, wildcard);
    const { failures, longestStall } = await client.stopLoad();
    assert.equal(failures, 0);
    const heap = ((await client.heap()) - before) / count / 1e3;

    let limit = 0;
    const change = () => {
      const circuit_breakers = { thresholds: [{ max_requests: ++limit }] };
      return rig.plane.push(cluster(`c${limit % count}`, { circuit_breakers }));
    };
    const changeCpu = await medianOf(5, async () => {
      const ms = await cpuFor(client, async () => {
        for (let i = 0; i < changes; i++) await change();
      });
      return ms / changes;
    });
    assert.equal(await client.updates(), count + limit);
    assert.deepEqual(await client.callEach([[TARGET]]), [address]);
    return { heap, changeCpu, stall: (100 * longestStall) / loadMs };
  });
}

exports.delta = async ({ size }) => {
  const few = await watchMany(size(1000, 5), false, size(100, 1));
  const many = await watchMany(size(100_000, 50), false, size(100, 1));
  const wildcard = await watchMany(size(100_000, 50), true, size(100, 1));
  return [
    ['deltaChange', OURS, many.changeCpu / few.changeCpu],
    ['watchHeap', OURS, many.heap],
    ['stallByName', OURS, many.stall],
    ['stallByWildcard', OURS, wildcard.stall],
  ];
};

const PICK_FIRST = {
  name: 'pick_first',
  typed_config: {
    '@type': 'type.googleapis.com/envoy.extensions.load_balancing_policies.pick_first.v3.PickFirst',
  },
};
const exact = (to, i) => route(to, { match: { path: `/bench.Service/Method${i}` } });

/** The resources of a target `name` with `count` of one thing, whose last route leads to `at`. */
const TARGETS = {
  routes: (name, count, at) => [
    service(name, [at]),
    routes(name, [...range(count - 1, i => exact(name, i)), route(name)]),
  ],
  // Pick first makes a host for each endpoint but a subchannel for the first alone.
  endpoints: (name, count, at) =>
    service(name, [at, ...range(count - 1, i => `127.1.${i >> 8}.${i & 255}:1`)], {
      cluster: { load_balancing_policy: { policies: [{ typed_extension_config: PICK_FIRST }] } },
    }),
  clusters: (name, count, at) => [
    listener(name),
    routes(name, [...range(count - 1, i => exact(name + (i + 1), i)), route(`${name}0`)]),
    range(count, i => [cluster(name + i), endpoints(name + i, [at])]),
  ],
};

function costToLoad(kind, count) {
  return Rig.run(async rig => {
    const [address] = await rig.backends.open(1);
    const client = await rig.client(OURS);
    const load = async (name, length) => {
      const isTtl = kind === 'ttls';
      const withTtls = () =>
        withTtl(
          range(length, i => cluster(name + i)),
          600_000,
        );
      await rig.plane.push(isTtl ? withTtls() : TARGETS[kind](name, length, address));
      const before = await client.heap();
      const cpu = await cpuFor(client, async () => {
        if (isTtl) return client.watchClusters(name, length, false);
        assert.equal((await client.ready(name))[kind], length);
        assert.deepEqual(await client.callEach([[`xds:///${name}`]]), [address]);
      });
      return { cpu, heap: (await client.heap()) - before };
    };
    // The first load pays for compiling our code, which would flatter the ratio.
    await load('warm', Math.min(count, 1000));
    return load('load', count);
  });
}

exports.growth = async ({ size }) => {
  const samples = [];
  for (const kind of ['routes', 'endpoints', 'clusters', 'ttls']) {
    const small = await costToLoad(kind, size(1000, 2));
    const large = await costToLoad(kind, size(10_000, 20));
    samples.push([`${kind}Time`, OURS, large.cpu / small.cpu]);
    samples.push([`${kind}Memory`, OURS, large.heap / small.heap]);
  }
  return samples;
};
