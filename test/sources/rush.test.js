// While the client fetches what a response has named, requests that ask for nothing wait.
const t = require('tap');

// The library keeps the system's timers as it finds them when loaded. These end only when told to.
const system = { setTimeout, clearTimeout };
const timers = new Set();
globalThis.setTimeout = (run, ms) => {
  const timer = { run, ms, unref: () => timer };
  timers.add(timer);
  return timer;
};
globalThis.clearTimeout = timer => timers.delete(timer);
require('xds-mesh');
Object.assign(globalThis, system);

const { inDelta, inSotw, until } = require('../support/scripted-client');
const { MemoType, NoteType, memo, note } = require('../support/scripted-resources');

function endRush() {
  const [timer] = timers;
  timers.delete(timer);
  timer.run();
}

/** Watches the note `n`, and the memo that its text names, as routes name a cluster. */
async function follow(scene) {
  const [{ watch }] = await scene.subscribe(NoteType, 'n');
  const chain = {};
  watch.on('update', name => {
    chain.memo?.close();
    chain.memo = scene.watch(MemoType, name);
  });
  await scene.stream.push(NoteType, 'v1', [note('n', 'a')]);
  await scene.stream.next(MemoType);
  await scene.stream.push(MemoType, 'v1', [memo('a', '1')]);
  return chain;
}

/** Has `n` name another memo, and waits until that is asked for. Gives the response's nonce. */
async function flip(scene, name) {
  const nonce = scene.stream.send(NoteType, `to-${name}`, [note('n', name)]);
  await until(() => scene.stream.names(MemoType).includes(name));
  return nonce;
}

async function isAnswered(scene, type, nonce) {
  return (await scene.requestsFor(type)).some(({ responseNonce }) => responseNonce === nonce);
}

inSotw(t, 'ACKs wait 10 ms behind the request that a response has led to', async (t, scene) => {
  const chain = await follow(scene);
  t.equal(timers.size, 0, "not among a stream's first exchanges");
  const first = await flip(scene, 'b');
  const second = scene.stream.send(MemoType, 'v2', [memo('b', '2')]);
  t.strictSame(await chain.memo.next(), ['b=2'], 'values do not wait');
  t.notOk(await isAnswered(scene, NoteType, first));
  t.notOk(await isAnswered(scene, MemoType, second));
  t.match([...timers], { length: 1, 0: { ms: 10 } });

  const acks = Promise.all([first, second].map(nonce => scene.stream.replyTo(nonce)));
  endRush();
  t.has(await acks, [
    { versionInfo: 'to-b', resourceNames: ['n'], errorDetail: null },
    { versionInfo: 'v2', resourceNames: ['b'], errorDetail: null },
  ]);
});

inSotw(t, 'a response that leads to nothing new is ACKed at once', async (t, scene) => {
  await follow(scene);
  t.has(await scene.stream.push(MemoType, 'v2', [memo('a', '2')]), { versionInfo: 'v2' });
  t.equal(timers.size, 0);
});

inDelta(t, 'ACKs never wait', async (t, scene) => {
  await follow(scene);
  t.ok(await isAnswered(scene, NoteType, await flip(scene, 'b')));
  t.equal(timers.size, 0);
});

inSotw(t, 'a NACK does not wait', async (t, scene) => {
  await follow(scene);
  await flip(scene, 'b');
  const nack = await scene.stream.push(MemoType, 'v2', [memo('b', 'bad')]);
  t.match(nack.errorDetail.message, 'text is bad');
  t.equal(timers.size, 1);
});

inSotw(t, 'each response has its own ACK, and no more come of waiting', async (t, scene) => {
  await follow(scene);
  const before = (await scene.requestsFor(NoteType)).length;
  const nonces = [await flip(scene, 'b'), await flip(scene, 'c'), await flip(scene, 'd')];
  t.equal(timers.size, 1, 'later responses do not put off the end');
  endRush();
  const acks = (await scene.requestsFor(NoteType)).slice(before);
  t.strictSame(
    acks.map(ack => [ack.responseNonce, ack.versionInfo]),
    ['to-b', 'to-c', 'to-d'].map((version, i) => [nonces[i], version]),
  );
});

inSotw(t, 'a name that leaves and returns meanwhile is asked for afresh', async (t, scene) => {
  const [other] = await scene.subscribe(NoteType, 'other');
  await follow(scene);
  const before = (await scene.requestsFor(NoteType)).length;
  scene.watch(NoteType, 'n').watch.on('update', name => name === 'b' && other.close());
  await flip(scene, 'b');
  t.equal((await scene.requestsFor(NoteType)).length, before, 'leaving waits');
  scene.watch(NoteType, 'other');
  const requests = (await scene.requestsFor(NoteType)).slice(before);
  t.strictSame(
    requests.map(({ resourceNames }) => resourceNames),
    [['n'], ['n', 'other']],
  );
});

inSotw(t, 'an ACK that was waiting is not sent on the next stream', async (t, scene) => {
  await follow(scene);
  await flip(scene, 'b');
  await scene.reconnect();
  t.equal(timers.size, 0);
  const requests = await scene.requestsFor(NoteType);
  t.match(requests, { length: 1, 0: { versionInfo: 'to-b' } });
  t.equal(requests[0].responseNonce, '');
});
