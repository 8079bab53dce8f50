'use strict';

const { setImmediate: turn } = require('node:timers/promises');
const t = require('tap');

// Runs alone, because the process's own clock takes this function as it loads.
const { hrtime } = process;
let skippedSeconds = 0;
process.hrtime = () => hrtime().map((part, index) => (index === 0 ? part + skippedSeconds : part));
const { HashingPolicy } = require('../../dist/lb/policies/hashing');
process.hrtime = hrtime;
const { loadXxhash, xxhash } = require('../../dist/lb/request-hash');
const { until } = require('../support/caller');

const LARGEST = 8_388_608;

t.test('the hash function is loaded again after a shortage', async t => {
  const { instantiate } = WebAssembly;
  WebAssembly.instantiate = () => Promise.reject(Object.assign(new Error(), { code: 'ENOMEM' }));
  await loadXxhash();
  WebAssembly.instantiate = instantiate;
  await loadXxhash();
  t.match(xxhash(), { code: 'POLICY_FAILED' });
  skippedSeconds++;
  await loadXxhash();
  t.equal(xxhash().hash(''), 0xef46db3751d8e999n);
});

// Real tables at these limits take seconds each, so the policy is given ones that only claim a size.
t.test('large tables are shared, built in turn and limited in total', async t => {
  await loadXxhash();
  const started = [];
  let isHeld = true;
  const planFor = ([{ key }]) => ({
    field: 'maximum_ring_size',
    size: LARGEST,
    *build() {
      started.push(key);
      while (isHeld) yield;
      return { slots: new Uint32Array(1), slotOf: () => 0 };
    },
  });
  const start = address => {
    const policy = new HashingPolicy(planFor, {}, { changed() {} });
    t.teardown(() => policy.close());
    const move = address => policy.setHosts([{ address, weight: 1, endpoint: { address } }], []);
    move(address);
    return {
      move,
      close: () => policy.close(),
      pick: () => policy.pick([], { hash: 0n })?.address,
    };
  };
  const [a, twin, gone, b, c] = ['a', 'a', 'gone', 'b', 'c'].map(start);
  for (const each of [a, twin, gone, b, c]) t.equal(each.pick(), undefined);
  a.move('a');
  gone.close();
  await turn();
  t.same(started, ['a']);

  isHeld = false;
  await until(b.pick);
  await turn();
  t.same([a.pick(), twin.pick(), started], ['a', 'a', ['a', 'b']]);
  t.throws(c.pick, { code: 'POLICY_FAILED', message: /no room.*maximum_ring_size/ });

  for (const each of [a, twin]) each.move('d');
  t.equal(await until(a.pick), 'd', 'a table that is out of date leaves its room to the next');
  t.throws(c.pick, { code: 'POLICY_FAILED' });
  b.close();
  t.equal(await until(c.pick), 'c', 'a refused table is built once there is room');
});
