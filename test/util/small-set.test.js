'use strict';

const fc = require('fast-check');
const t = require('tap');
const { SmallSet } = require('../../dist/util/small-set');

t.test('it agrees with a Set after any adds and deletes', async t => {
  const members = [{ id: 0 }, { id: 1 }, { id: 2 }, { id: 3 }];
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

t.test('a member that is deleted during a walk is not visited', async t => {
  for (const members of [
    [{}, {}],
    [{}, {}, {}],
  ]) {
    const set = new SmallSet();
    for (const member of members) set.add(member);
    const visited = [];
    for (const member of set) {
      visited.push(members.indexOf(member));
      set.delete(members[1]);
    }
    t.same(visited, members.length === 2 ? [0] : [0, 2]);
  }
});
