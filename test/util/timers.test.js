const { execFileSync } = require('node:child_process');
const fc = require('fast-check');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { Backoff } = require('../../dist/util/backoff');
const { systemClock } = require('../../dist/util/clock');
const { DeadlineHeap } = require('../../dist/util/timer-queue');
const { TimerQueue } = require('../../dist/util/timer-queue');

const SEEDED = { seed: 20_240_607, numRuns: 300 };

t.test('the deadline heap agrees with a sorted list under any adds and cancels', async t => {
  const step = fc.oneof(
    { weight: 2, arbitrary: fc.record({ add: fc.nat(20) }) },
    { weight: 1, arbitrary: fc.record({ cancel: fc.nat() }) },
  );
  const agrees = steps => {
    const heap = new DeadlineHeap();
    const all = [];
    let model = [];
    for (const { add, cancel } of steps) {
      if (add !== undefined) {
        all.push(heap.add(add, () => {}));
        model = [...model, all.at(-1)].sort((a, b) => a.at - b.at);
      } else if (all.length > 0) {
        const victim = all[cancel % all.length];
        victim.cancel();
        model = model.filter(deadline => deadline !== victim);
      }
      if (heap.size !== model.length || heap.first !== model[0]) return false;
    }
    const drained = model.every(deadline => heap.first === deadline && !deadline.cancel());
    return drained && heap.size === 0;
  };
  const steps = fc.array(step, { maxLength: 200, size: 'max' });
  t.doesNotThrow(() => fc.assert(fc.property(steps, agrees), SEEDED));
});

t.test('a timer queue fires each timer at its time, on one timer of its clock', async t => {
  const clock = new ManualClock();
  const queue = new TimerQueue(clock);
  const start = clock.now();
  const fired = [];
  const at = (delayMs, then) =>
    queue.after(delayMs, () => {
      fired.push(queue.now() - start);
      then?.();
    });
  const cancelled = at(25);
  at(30);
  at(10, () => at(5, () => cancelled.cancel()));
  at(5).cancel();
  t.equal(clock.pending, 1);
  await clock.advance(100);
  t.strictSame(fired, [10, 15, 30]);
  at(10).cancel();
  t.equal(clock.pending, 0);
});

t.test('a timer that throws does not stop those after it', async t => {
  const clock = new ManualClock();
  const queue = new TimerQueue(clock);
  let fired = false;
  queue.after(10, () => {
    throw new Error('broken');
  });
  queue.after(20, () => (fired = true));
  await t.rejects(async () => clock.advance(10), /broken/);
  await clock.advance(10);
  t.ok(fired);
});

t.test('a delay too long for a Node timer does not fire at once', async t => {
  let fired = false;
  const timer = systemClock.after(2 ** 40, () => (fired = true));
  await new Promise(resolve => setTimeout(resolve, 2));
  timer.cancel();
  t.notOk(fired);
});

t.test('backoff grows to its cap, is jittered by a fifth, and starts afresh on reset', async t => {
  const policy = { initialMs: 100, maxMs: 300, multiplier: 2 };
  const backoff = new Backoff(policy, () => 0.5);
  t.strictSame(
    [1, 2, 3, 4].map(() => backoff.next()),
    [100, 200, 300, 300],
  );
  backoff.reset();
  t.equal(backoff.next(), 100);
  t.strictSame(
    [0, 1].map(random => new Backoff(policy, () => random).next()),
    [80, 120],
  );
});

t.test('the clock runs though it was loaded under fake timers', async t => {
  const program = `
    const { hrtime } = process;
    process.hrtime = () => [0, 0];
    const { systemClock } = require(${JSON.stringify(require.resolve('../../dist/util/clock'))});
    process.hrtime = hrtime;
    const start = systemClock.now();
    setImmediate(() => console.log(systemClock.now() > start));`;
  t.equal(String(execFileSync(process.execPath, ['-e', program])), 'true\n');
});
