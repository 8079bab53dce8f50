'use strict';

const t = require('tap');
const { checkSequence } = require('./agreement');
const { check, checkInMemory } = require('./check');
const { sequence } = require('./sequences');
const { OnSockets } = require('./transports');

t.test('any sequence of events leaves a client as the model says', async t => {
  const { steps, agreed, ...counts } = await checkInMemory('client');
  const reached = [
    'responses',
    'nacks',
    'serving',
    'warmingRoutes',
    'warmingCluster',
    'leftRoutes',
    'removedRoutes',
    'removedCluster',
  ];
  for (const name of reached) t.ok(counts[name] > 0, `${name}: ${counts[name]}`);
  t.ok(agreed > steps / 3, `the two variants were compared on ${agreed} of ${steps} steps`);
});

t.test('and does so on real sockets', async t => {
  const transport = await new OnSockets().start();
  t.teardown(() => transport.stop());
  await t.resolves(check(sequence, 6, (each, counts) => checkSequence(transport, each, counts)));
});
