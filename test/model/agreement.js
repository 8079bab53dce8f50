// Plays a sequence over both variants of the protocol, which must show a user the same.
const assert = require('node:assert/strict');
const { INVALID, KINDS, NAMES, kindOf } = require('./resources');
const { Run } = require('./run');

/** Once the server is back and has every resource, valid and with no TTL, nothing excuses a difference. */
const MENDING = [
  ['recover'],
  ['set', ...NAMES.map(name => [name, KINDS[kindOf(name)].labels[0]])],
  ['wait', 120_000],
];

/**
 * Where the protocols themselves differ. Each is given the steps so far, and a resource that the two
 * variants no longer agree on: its changes, and its entry in each model.
 */
const DIFFERENCES = {
  // State of the World cannot remove routes or endpoints, or say that a name has never existed.
  removal: ({ changes }) => changes.some(([, label]) => !label),
  absence: ({ saysAbsent, world, delta }) =>
    saysAbsent && world?.state === 'pending' && delta?.state === 'missing',
  // Told at once that a cluster is absent, Delta finishes a table that the other is still warming.
  // It lets go of the old table's last good values, which the same step may come to need again.
  haste: ({ heardAbsent, world, delta }) =>
    heardAbsent && world?.label !== undefined && delta?.state === 'invalid',
  // It resends a resource along with its neighbours and on each new stream, which restarts a TTL.
  ttl: ({ changes }) => changes.some(([, , ttlMs]) => ttlMs),
  // A full listing outdates what is remembered of resources that it leaves out. Delta has none.
  // So in an outage only Delta may recall a value, which it keeps if the next one is invalid, and
  // only Delta then asks for what that value names.
  memory: ({ steps, world, delta }) =>
    steps.some(([action]) => action === 'disconnect') &&
    ['pending', 'invalid', undefined].includes(world?.state) &&
    delta?.label !== undefined,
  // Its wildcard needs a new stream, on which the 15 s and the gap between streams start again. Nor
  // can a name be added to it, so the server does not repeat a resource that was refused.
  wildcard: ({ steps, changes, world, delta, connected }) =>
    steps.some(([, what]) => what === 'wildcard') &&
    (connected === 1 ||
      (!world?.label && !delta?.label) ||
      changes.some(([, label]) => label === INVALID)),
};

async function play(transport, { steps, mends, ...server }, isDelta, counts) {
  const run = new Run(transport, { ...server, isDelta }, counts);
  const history = [];
  try {
    await run.start();
    for (const step of mends ? [...steps, ...MENDING] : steps) {
      run.cache.heardAbsent = false;
      const seen = await run.play(step);
      if (step === steps.at(-1)) run.checkServing();
      const entries = new Map();
      for (const { name, state, label } of run.cache.entries.values()) {
        entries.set(name, { state, label });
      }
      const { heardAbsent } = run.cache;
      const expiredAt = new Map(run.cache.expiredAt);
      const isConnected = Boolean(run.server.stream);
      history.push({ seen, entries, heardAbsent, expiredAt, isConnected });
    }
  } catch (error) {
    await run.xds.close();
    await transport.drained();
    error.message = `${isDelta ? 'Delta' : 'SotW'}, step ${history.length}: ${error.message}`;
    throw error;
  }
  await run.close();
  return history;
}

/** Adds to `counts` the steps played, those on which the variants agreed, and why they parted. */
async function checkSequence(transport, sequence, counts) {
  const world = await play(transport, sequence, false, counts);
  const delta = await play(transport, sequence, true, counts);
  if (sequence.mends)
    assert.equal(world.at(-1).seen, delta.at(-1).seen, 'the variants end up apart');
  counts.add('steps', sequence.steps.length);
  for (const index of sequence.steps.keys()) {
    const [a, b] = [world[index], delta[index]];
    const apart = NAMES.filter(name => {
      const [x, y] = [a.entries.get(name), b.entries.get(name)];
      return x?.state !== y?.state || x?.label !== y?.label;
    });
    if (apart.length === 0 && a.seen === b.seen) {
      counts.add('agreed');
      continue;
    }
    const steps = sequence.steps.slice(0, index + 1);
    const changes = steps.flatMap(([action, ...rest]) => (action === 'set' ? rest : []));
    // Entries that agree may have expired at different times, and let go of tables and names then.
    const lapsed = NAMES.filter(name => a.expiredAt.get(name) !== b.expiredAt.get(name));
    const facts = (apart.length > 0 ? [...apart, ...lapsed] : NAMES).map(name => ({
      steps,
      saysAbsent: sequence.saysAbsent,
      heardAbsent: b.heardAbsent,
      connected: a.isConnected + b.isConnected,
      changes: changes.filter(change => change[0] === name),
      world: a.entries.get(name),
      delta: b.entries.get(name),
    }));
    const why = Object.keys(DIFFERENCES).find(key => facts.some(DIFFERENCES[key]));
    assert.ok(why, `step ${index}, [${apart}]: SotW shows "${a.seen}", and Delta "${b.seen}"`);
    counts.add(why);
    return;
  }
}

module.exports = { checkSequence };
