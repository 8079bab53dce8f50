const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { inBoth, inDelta, inSotw, until } = require('../support/scripted-client');
const { MemoType, NoteType, memo, note, ttl } = require('../support/scripted-resources');

inBoth(t, 'nothing is dialled before the first watch', async (t, scene) => {
  await scene.advance(60_000);
  t.equal(scene.server.streams.length, 0);
  t.equal(scene.clock.pending, 0);
});

inBoth(t, 'changes made together go out together', async (t, scene) => {
  const [first] = await scene.subscribe(NoteType, 'first');
  const names = Array.from({ length: 500 }, (_, i) => `n${i}`);
  for (const name of names) scene.watch(NoteType, name);
  first.close();
  t.equal((await scene.requestsFor(NoteType)).length, scene.stream.isDelta ? 3 : 2);
  t.strictSame(scene.stream.names(NoteType), names.sort());
});

inBoth(t, 'watchers of one name share a subscription until the last closes', async (t, scene) => {
  const [one] = await scene.subscribe(NoteType, 'a', 'b');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  const two = scene.watch(NoteType, 'a');
  t.strictSame(await two.next(), ['a=1']);
  one.close();
  one.close();
  t.equal((await scene.requestsFor(NoteType)).length, 2, 'the request and its ACK');
  two.close();
  await scene.stream.next(NoteType);
  t.strictSame(scene.stream.names(NoteType), ['b']);
  t.equal(scene.dumped(NoteType, 'a'), undefined);
});

inBoth(t, 'a watch closed before it was sent never becomes a wildcard', async (t, scene) => {
  await scene.subscribe(MemoType, 'm');
  scene.watch(NoteType, 'a').close();
  t.strictSame(await scene.requestsFor(NoteType), []);
});

inBoth(t, 'a type with no watch left is not mentioned on the next stream', async (t, scene) => {
  await scene.subscribe(MemoType, 'm');
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  a.close();
  await scene.stream.next(NoteType);
  t.strictSame(scene.stream.names(NoteType), []);
  await scene.reconnect();
  t.strictSame(await scene.requestsFor(NoteType), []);
});

async function dropAndRewatch(scene, wrapper, awayMs = 0) {
  const [, b] = await scene.subscribe(NoteType, 'a', 'b');
  await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1', wrapper)]);
  b.close();
  await scene.stream.next(NoteType);
  await scene.advance(awayMs);
  return (await scene.subscribe(NoteType, 'b'))[0];
}

inBoth(
  t,
  'a name watched again is served from memory if the server says nothing',
  async (t, scene) => {
    const b = await dropAndRewatch(scene);
    await scene.advance(249);
    t.strictSame(b.take(), []);
    await scene.advance(1);
    t.strictSame(b.take(), ['b=1']);
    await scene.advance(60_000);
    // A Delta server must answer every subscription, so there silence does mean that it is gone.
    t.strictSame(b.take(), scene.stream.isDelta ? ['-b'] : []);
  },
);

inBoth(
  t,
  'a name watched again never shows the old value if the server answers',
  async (t, scene) => {
    const b = await dropAndRewatch(scene);
    await scene.stream.push(NoteType, 'v2', [note('a', '1'), note('b', '2')]);
    await scene.advance(1000);
    t.strictSame(b.take(), ['b=2']);
  },
);

inBoth(
  t,
  'a name watched again is delivered when the server resends it unchanged',
  async (t, scene) => {
    const b = await dropAndRewatch(scene);
    await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1')]);
    t.strictSame(b.take(), ['b=1']);
    await scene.advance(1000);
    t.strictSame(b.take(), []);
  },
);

inBoth(t, 'a remembered value is not served once the server has deleted it', async (t, scene) => {
  const b = await dropAndRewatch(scene);
  await scene.stream.remove(NoteType, 'v2', ['b'], [note('a', '1')]);
  await scene.advance(15_000);
  t.notOk(b.take().includes('b=1'));
  t.equal(await scene.held(NoteType, 'b'), undefined);
});

for (const profile of ['grpc', 'envoy']) {
  inBoth(t, `a value recalled in an outage stays (${profile})`, { profile }, async (t, scene) => {
    const [, first] = await scene.subscribe(NoteType, 'a', 'b');
    await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1')]);
    first.close();
    await scene.reconnect();
    scene.stream.end(status.UNAVAILABLE);
    await scene.lost();
    const b = scene.watch(NoteType, 'b');
    await scene.advance(1000);
    scene.stream = await scene.server.nextStream();
    await scene.stream.next(NoteType);
    await scene.advance(60_000);
    t.strictSame(b.take(), ['b=1', 'STREAM_FAILED']);
    t.equal(await scene.held(NoteType, 'b'), '1');
  });
}

for (const [limit, count, length] of [
  ['256 values', 257, 1],
  ['16 MiB', 6, 3_000_000],
]) {
  inBoth(t, `the oldest value is forgotten past ${limit}`, async (t, scene) => {
    const names = Array.from({ length: count }, (_, i) => `m${i}`);
    const watches = await scene.subscribe(MemoType, ...names);
    for (const name of names) {
      await scene.stream.push(MemoType, 'v1', [memo(name, 'x'.repeat(length))]);
    }
    for (const watch of watches) watch.close();
    await scene.stream.next(MemoType);
    const again = await scene.subscribe(MemoType, 'm0', 'm1');
    await scene.advance(250);
    t.strictSame(
      again.map(watch => watch.take().length),
      [0, 1],
    );
  });
}

inBoth(t, 'a remembered value is not served past its TTL', async (t, scene) => {
  const b = await dropAndRewatch(scene, ttl(2), 1900);
  await scene.advance(250);
  t.notOk(b.take().includes('b=1'));
});

inBoth(t, 'a remembered value keeps its original expiry', async (t, scene) => {
  const b = await dropAndRewatch(scene, ttl(5), 1000);
  await scene.advance(3999);
  t.strictSame(b.take(), ['b=1']);
  await scene.advance(1);
  t.equal(b.take()[0], '-b');
});

inBoth(t, 'closing and watching again in one turn keeps the value', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  a.close();
  const again = scene.watch(NoteType, 'a');
  await scene.requestsFor(NoteType);
  await scene.advance(250);
  t.strictSame(again.take(), ['a=1']);
  t.strictSame(scene.stream.names(NoteType), ['a']);
});

inBoth(t, 'a wildcard watch sees every resource come, change and go', async (t, scene) => {
  const [all] = await scene.subscribe(NoteType, '*');
  t.strictSame(scene.stream.names(NoteType), scene.stream.isDelta ? ['*'] : []);
  await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1')]);
  await scene.stream.push(NoteType, 'v2', [note('a', '1'), note('b', '2')]);
  await scene.stream.remove(NoteType, 'v3', ['a'], [note('b', '2')]);
  t.strictSame(all.take(), ['a=1', 'b=1', 'b=2', '-a']);
  t.equal(scene.dumped(NoteType, 'a'), undefined, 'nothing is kept of what went');
  t.strictSame(await scene.watch(NoteType, '*').next(), ['b=2'], 'a late watcher catches up');
  await scene.advance(60_000);
  t.strictSame(all.take(), []);
});

inSotw(t, 'named watches are served from a wildcard without being sent', async (t, scene) => {
  await scene.subscribe(NoteType, '*');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  const [a, missing] = [scene.watch(NoteType, 'a'), scene.watch(NoteType, 'missing')];
  t.strictSame(await a.next(), ['a=1']);
  t.notOk((await scene.requestsFor(NoteType)).some(request => request.resourceNames.length > 0));
  await scene.advance(15_000);
  t.strictSame(missing.take(), ['RESOURCE_NOT_FOUND']);
});

inSotw(
  t,
  'a wildcard after names restarts the stream, and asks for everything',
  async (t, scene) => {
    const [a] = await scene.subscribe(NoteType, 'a');
    await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    const all = scene.watch(NoteType, '*');
    await scene.stream.closed;
    await scene.advance(500);
    const stream = await scene.server.nextStream();
    const request = await stream.next(NoteType);
    t.strictSame(request.resourceNames, []);
    t.equal(request.versionInfo, '', 'a server that compares versions must still answer');
    await stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1')]);
    t.strictSame(all.take(), ['a=1', 'b=1']);
    t.strictSame(a.take(), ['a=1'], 'the restart is no error');
  },
);

inBoth(t, 'closing a wildcard keeps only what is watched by name', async (t, scene) => {
  const [all] = await scene.subscribe(NoteType, '*');
  const a = scene.watch(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1')]);
  all.close();
  await until(() => scene.stream.names(NoteType).join() === 'a');
  t.equal(scene.dumped(NoteType, 'b'), undefined);
  t.equal(await scene.held(NoteType, 'a'), '1');
  t.strictSame(a.take(), ['a=1']);
});

inSotw(t, 'a wildcard that is closed and opened again gets everything again', async (t, scene) => {
  await scene.subscribe(MemoType, 'm');
  const [all] = await scene.subscribe(NoteType, '*');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  all.close();
  await scene.requestsFor(NoteType);
  const again = scene.watch(NoteType, '*');
  const stream = await scene.server.nextStream();
  t.equal((await stream.next(NoteType)).versionInfo, '');
  await stream.push(NoteType, 'v1', [note('a', '1')]);
  t.strictSame(await again.next(), ['a=1']);
});

inDelta(
  t,
  'a name dropped under a wildcard stays until the server removes it',
  async (t, scene) => {
    const [all, a] = await scene.subscribe(NoteType, '*', 'a');
    t.strictSame(scene.stream.names(NoteType), ['*', 'a']);
    await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    a.close();
    t.strictSame((await scene.stream.next(NoteType)).resourceNamesUnsubscribe, ['a']);
    t.strictSame(all.take(), ['a=1']);
    await scene.stream.remove(NoteType, 'v2', ['a']);
    t.strictSame(all.take(), ['-a']);
  },
);

inDelta(t, 'a new stream lists the accepted version of all that is held', async (t, scene) => {
  await scene.subscribe(NoteType, '*', 'a', 'missing');
  await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1', { version: 'b1' })]);
  await scene.stream.push(NoteType, 'v2', [note('a', 'bad'), note('c', 'bad')]);
  await scene.stream.push(NoteType, 'v3', [note('b', '1', { version: 'b2' })]);
  const request = await (await scene.reconnect()).next(NoteType);
  t.strictSame(request.resourceNamesSubscribe.sort(), ['*', 'a', 'missing']);
  t.strictSame(request.initialResourceVersions, { a: 'v1', b: 'b2' });
  t.equal(request.responseNonce, '');
});

inDelta(t, 'a resource deleted while we were away goes', async (t, scene) => {
  const [a, b] = await scene.subscribe(MemoType, 'a', 'b');
  await scene.stream.push(MemoType, 'v1', [memo('a', '1'), memo('b', '1')]);
  const stream = await scene.reconnect();
  t.strictSame((await stream.next(MemoType)).initialResourceVersions, { a: 'v1', b: 'v1' });
  await stream.remove(MemoType, 'v2', ['b']);
  await scene.advance(60_000);
  t.strictSame([a.take(), b.take().slice(0, 2)], [['a=1'], ['b=1', '-b']]);
});

inDelta(t, 'a resource is matched by resource_name or by an alias', async (t, scene) => {
  const [a, nickname] = await scene.subscribe(MemoType, 'a', 'nickname');
  const ack = await scene.stream.push(MemoType, 'v1', [
    memo('a', '1', { name: '', resourceName: { name: 'a' } }),
    memo('b', '2', { aliases: ['nickname'] }),
  ]);
  t.equal(ack.errorDetail, null);
  t.strictSame([a.take(), nickname.take()], [['a=1'], ['nickname=2']]);
  await scene.stream.push(MemoType, 'v2', [], { removedResourceNames: [{ name: 'a' }] });
  t.equal(a.take()[0], '-a');
});

inBoth(t, 'names that objects already have work like any other', async (t, scene) => {
  const names = ['__proto__', 'constructor', 'toString'];
  const watchers = await scene.subscribe(NoteType, ...names);
  await scene.stream.push(
    NoteType,
    'v1',
    names.map(name => note(name, '1')),
  );
  t.strictSame(
    watchers.flatMap(watcher => watcher.take()),
    names.map(name => `${name}=1`),
  );
  t.equal(await scene.held(NoteType, '__proto__'), '1');
  if (!scene.stream.isDelta) return;
  const request = await (await scene.reconnect()).next(NoteType);
  t.strictSame(Object.keys(request.initialResourceVersions).sort(), names);
});
