const { once } = require('node:events');
const net = require('node:net');
const t = require('tap');
const { systemClock } = require('../../dist/util/clock');
const { runInSlices } = require('../../dist/util/clock');
const { TimerQueue } = require('../../dist/util/timer-queue');

const stall = ms => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

/** Two ends of a connection, which also keep the process alive for the clock's timers. */
async function socketPair(t) {
  const server = net.createServer({ noDelay: true }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const near = net.connect({ port: server.address().port, host: '127.0.0.1', noDelay: true });
  const [[far]] = await Promise.all([once(server, 'connection'), once(near, 'connect')]);
  t.teardown(() => [near.destroy(), far.destroy(), server.close()]);
  return { near, far };
}

/** What `look` sees when a timer fires. */
const seenAfter = (clock, ms, look) => new Promise(done => clock.after(ms, () => done(look())));

t.test('after a stall, an exchange of several round trips ends before a timer fires', async t => {
  const { near, far } = await socketPair(t);
  let trips = 0;
  far.pipe(far);
  near.on('data', () => ++trips < 3 && near.write('x'));
  const seen = seenAfter(new TimerQueue(systemClock), 10, () => trips);
  near.write('x');
  stall(200);
  t.equal(await seen, 3);
});

t.test('after a stall, a message that is applied in slices is applied first', async t => {
  const { near, far } = await socketPair(t);
  let applied = false;
  function* apply() {
    const until = systemClock.now() + 350;
    while (systemClock.now() < until) yield stall(1);
  }
  near.on('data', () =>
    runInSlices(
      apply(),
      () => true,
      () => (applied = true),
    ),
  );
  const seen = seenAfter(new TimerQueue(systemClock), 10, () => applied);
  far.write('x');
  stall(300);
  t.ok(await seen);
});

t.test('a timer that falls due during a stall does not ride on an earlier one', async t => {
  const { near, far } = await socketPair(t);
  const clock = new TimerQueue(systemClock);
  let heard = false;
  near.on('data', () => (heard = true));
  // This stalls between the reading of the sockets and the first timer's callback.
  setTimeout(() => setImmediate(() => far.write('x') && stall(100)), 1);
  clock.after(0.5, () => {});
  t.ok(await seenAfter(clock, 80, () => heard));
});

t.test('timers still fire in a process that is never idle', async t => {
  let turns = 0;
  let busy = setImmediate(function work() {
    turns++;
    stall(20);
    busy = setImmediate(work);
  });
  const seen = await seenAfter(systemClock, 1, () => turns);
  clearImmediate(busy);
  t.ok(seen > 1 && seen < 60, `after ${seen} turns`);
});

t.test('a timer can be cancelled while it is held', async t => {
  await socketPair(t);
  let fired = false;
  const timer = systemClock.after(1, () => (fired = true));
  setTimeout(() => timer.cancel(), 2);
  stall(30);
  t.notOk(await seenAfter(systemClock, 150, () => fired));
});
