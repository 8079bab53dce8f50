'use strict';

const fc = require('fast-check');
const t = require('tap');
const { SmallMap } = require('../../dist/util/small-map');

t.test('it agrees with a Map after any sets and deletes', async t => {
  const keys = ['', 'a', 'b'];
  const steps = fc.array(fc.tuple(fc.boolean(), fc.constantFrom(...keys)));
  const play = (map, steps) =>
    JSON.stringify(
      steps.map(([sets, key], step) => {
        if (sets) map.set(key, { step });
        else map.delete(key);
        const found = keys.map(each => [map.has(each), map.get(each)]);
        return [map.size, found, [...map], [...map.keys()], [...map.values()]];
      }),
    );
  const agrees = steps => play(new SmallMap(), steps) === play(new Map(), steps);
  t.doesNotThrow(() => fc.assert(fc.property(steps, agrees), { seed: 1, numRuns: 500 }));
});
