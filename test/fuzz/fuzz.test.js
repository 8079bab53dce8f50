'use strict';

const t = require('tap');
const { RESOURCES } = require('./resources');
const { describe, startFuzzer } = require('./run');
const { TYPES, decode, encoded } = require('./targets');

const INPUTS = 400;

t.test('the fuzzer starts from a valid resource of every type', async t => {
  t.same(new Set(RESOURCES.map(resource => resource['@type'])), new Set(TYPES.keys()));
  t.doesNotThrow(() => RESOURCES.forEach(resource => decode(encoded(resource), 'envoy')));
});

t.test(
  'spoilt input gives a value or a deliberate refusal, in bounded time and memory',
  async t => {
    const { names, fuzz, close } = await startFuzzer();
    t.teardown(close);
    for (const name of names) {
      const { accepted, faults, stopped } = await fuzz(name, INPUTS, 1);
      t.same(faults.map(describe), [], name);
      if (stopped) break;
      t.ok(accepted > INPUTS / 10 && accepted < INPUTS, `${name} accepts some, and refuses some`);
    }
  },
);

t.test('the fuzzer notices each kind of fault', async t => {
  for (const [name, fault, maxCpuMs] of [
    ['throws', /TypeError/],
    ['disguises', /Cannot read/],
    ['miscounts', /weight is NaN/],
    ['follows', /called statSync/],
    ['hangs', /took over 200 ms/, 200],
    ['hoards', /memory/, 60_000],
  ]) {
    const { fuzz, close } = await startFuzzer({ module: './faulty-targets', maxCpuMs });
    t.match((await fuzz(name, 1, 1)).faults[0].fault, fault, name);
    await close();
  }
});
