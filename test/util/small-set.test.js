'use strict';

const fc = require('fast-check');
const t = require('tap');
const { SmallSet } = require('../../dist/util/small-set');

t.test('it agrees with a Set after any adds and deletes', async t => {
  const members = [{ id: 0 }, { id: 1 }, { id: 2 }];
  const steps = fc.array(fc.tuple(fc.boolean(), fc.constantFrom(...members)));
  const play = (set, steps) =>
    JSON.stringify(
      steps.map(([adds, member]) => [
        adds ? void set.add(member) : set.delete(member),
        set.size,
        members.map(each => set.has(each)),
        [...set],
      ]),
    );
  const agrees = steps => play(new SmallSet(), steps) === play(new Set(), steps);
  t.doesNotThrow(() => fc.assert(fc.property(steps, agrees), { seed: 1, numRuns: 500 }));
});
