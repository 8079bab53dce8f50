// Generates sequences. A step is plain data, so that a failing one can be read and pasted.
const fc = require('fast-check');
const { INVALID, KINDS, NAMES, kindOf } = require('./resources');

const weighted = (...pairs) =>
  fc.oneof(...pairs.map(([weight, arbitrary]) => ({ weight, arbitrary })));
const oneOf = list => fc.constantFrom(...list);

const valid = name => KINDS[kindOf(name)].labels.map(label => [name, label]);
const withTtl = arbitrary =>
  fc.tuple(arbitrary, oneOf([200, 5000, 20_000])).map(([resource, ttlMs]) => [...resource, ttlMs]);
const atStart = name =>
  weighted([9, oneOf(valid(name))], [1, withTtl(oneOf(valid(name)))], [1, fc.constant(undefined)]);
const good = oneOf(NAMES.flatMap(valid));
const change = weighted(
  [5, good],
  [3, withTtl(good)],
  [2, oneOf(NAMES.map(name => [name, INVALID]))],
  [3, oneOf(NAMES.map(name => [name]))],
);

const toggles = (what, names) => oneOf(names.map(name => ['toggle', what, name]));

/** The waits fall on each side of the grace, the backoff, the TTLs and the 15 s and 60 s limits. */
const step = weighted(
  [10, fc.array(change, { minLength: 1, maxLength: 3 }).map(changes => ['set', ...changes])],
  [6, oneOf([1, 249, 250, 1000, 4000, 5000, 14_999, 15_000, 60_000].map(ms => ['wait', ms]))],
  [3, fc.constant(['heartbeat'])],
  [4, toggles('target', KINDS.listener.names)],
  [3, toggles('resource', NAMES)],
  [1, toggles('wildcard', ['listener', 'cluster'])],
  [1, oneOf([0, 14].map(code => ['disconnect', code, false]))],
  [1, fc.constant(['disconnect', 14, true])],
  [2, fc.constant(['recover'])],
);

/** Most resources exist and a target is watched from the start, so that there is something to break. */
const sequence = fc
  .record({
    saysAbsent: fc.boolean(),
    // The others are closed in the midst of things, with their timers running.
    mends: oneOf([false, false, true]),
    order: fc.shuffledSubarray(Object.keys(KINDS), { minLength: 4 }),
    world: fc.tuple(...NAMES.map(atStart)),
    steps: fc.array(step, { maxLength: 30, size: 'max' }),
  })
  .map(({ world, steps, ...server }) => ({
    ...server,
    steps: [['set', ...world.filter(Boolean)], ['toggle', 'target', 'l0'], ...steps],
  }));

module.exports = { sequence };
