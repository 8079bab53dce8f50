const t = require('tap');
const { inBoth, inDelta, inSotw, until } = require('../support/scripted-client');
const { NoteType, heartbeat, note, ttl } = require('../support/scripted-resources');

/** Watches `a`, which has a TTL of 10 s, and `b`, which has none. */
async function holdBoth(scene) {
  const watchers = await scene.subscribe(NoteType, 'a', 'b');
  await scene.stream.push(NoteType, 'v1', [note('a', '1', ttl(10)), note('b', '1')]);
  for (const watcher of watchers) watcher.take();
  return watchers;
}

async function expectExpiry(t, scene, watcher, afterMs) {
  await scene.advance(afterMs - 1);
  t.notOk(watcher.take().includes('-a'), `still there after ${afterMs - 1} ms`);
  await scene.advance(1);
  t.ok(watcher.take().includes('-a'));
}

inBoth(t, 'a resource goes when its TTL ends, and others stay', async (t, scene) => {
  const [a, b] = await holdBoth(scene);
  await scene.advance(4000);
  t.has(scene.dumped(NoteType, 'a'), { ttlMs: 10_000, expiresInMs: 6000 });
  await expectExpiry(t, scene, a, 6000);
  t.strictSame(b.take(), []);
  t.strictSame(await scene.watch(NoteType, 'a').next(), ['RESOURCE_EXPIRED']);
  await scene.stream.push(NoteType, 'v1', [note('a', '1', ttl(10)), note('b', '1')]);
  t.strictSame(a.take(), ['a=1'], 'it can come back');
});

const IGNORE_DELETION = { features: ['ignore_resource_deletion'] };
inBoth(
  t,
  'expiry needs no server, and no feature prevents it',
  IGNORE_DELETION,
  async (t, scene) => {
    const [a] = await holdBoth(scene);
    scene.server.stop();
    await scene.lost();
    await expectExpiry(t, scene, a, 10_000);
    t.equal(await scene.held(NoteType, 'b'), '1');
  },
);

inBoth(t, 'the next stream does not claim what has expired', async (t, scene) => {
  await holdBoth(scene);
  await scene.advance(10_000);
  const request = await (await scene.reconnect(0)).next(NoteType);
  if (scene.stream.isDelta) t.strictSame(request.initialResourceVersions, { b: 'v1' });
  else t.equal(request.versionInfo, '');
});

inBoth(t, 'each delivery restarts the TTL, and one without a TTL cancels it', async (t, scene) => {
  const [a] = await holdBoth(scene);
  await scene.advance(9000);
  await scene.stream.push(NoteType, 'v1', [note('a', '1', ttl(3)), note('b', '1')]);
  await expectExpiry(t, scene, a, 3000);

  await scene.stream.push(NoteType, 'v2', [note('a', '2', ttl(3)), note('b', '1')]);
  await scene.stream.push(NoteType, 'v3', [note('a', '2'), note('b', '1')]);
  await scene.advance(1e9);
  t.strictSame(a.take(), ['a=2']);
});

inBoth(t, 'a heartbeat extends the TTL, is ACKed, and disturbs nobody', async (t, scene) => {
  const [a, b] = await holdBoth(scene);
  for (let i = 0; i < 3; i++) {
    await scene.advance(9000);
    const ack = await scene.stream.push(NoteType, 'v1', [heartbeat('a', 10)]);
    t.equal(ack.errorDetail, null);
  }
  t.strictSame([a.take(), b.take()], [[], []]);
  await expectExpiry(t, scene, a, 10_000);
});

inBoth(t, 'a heartbeat for a version we lack refreshes nothing', async (t, scene) => {
  const [a] = await holdBoth(scene);
  await scene.advance(9000);
  const ack = await scene.stream.push(NoteType, 'v2', [heartbeat('a', 10)]);
  if (!scene.stream.isDelta) t.equal(ack.versionInfo, 'v1', 'nor does it advance the version');
  await expectExpiry(t, scene, a, 1000);
});

inBoth(
  t,
  'a heartbeat neither revives an expired value nor stands in for one',
  async (t, scene) => {
    const [a] = await holdBoth(scene);
    const [c] = await scene.subscribe(NoteType, 'c');
    await expectExpiry(t, scene, a, 10_000);
    await scene.stream.push(NoteType, 'v1', [heartbeat('a', 10), heartbeat('c', 10)]);
    await scene.advance(1000);
    t.strictSame([a.take(), c.take()], [[], []]);
    await scene.advance(1000);
    await (await scene.server.nextStream()).next(NoteType);
    await scene.advance(15_000);
    t.strictSame([a.take(), c.take()], [[], ['RESOURCE_NOT_FOUND']]);
  },
);

inBoth(t, 'a rejected update does not extend the life of the value before it', async (t, scene) => {
  const [a] = await holdBoth(scene);
  await scene.advance(9000);
  await scene.stream.push(NoteType, 'v2', [note('a', 'bad', ttl(60)), note('b', '1')]);
  await expectExpiry(t, scene, a, 1000);
});

inSotw(
  t,
  'a value accepted from a NACKed response is kept alive at that version',
  async (t, scene) => {
    const [a] = await holdBoth(scene);
    await scene.stream.push(NoteType, 'v2', [note('a', '2', ttl(10)), note('b', 'bad')]);
    await scene.advance(9000);
    await scene.stream.push(NoteType, 'v2', [heartbeat('a', 10)]);
    await expectExpiry(t, scene, a, 10_000);
  },
);

// go-control-plane's heartbeat lists only the requested resources that have a TTL: maybe none.
inSotw(t, 'an empty response deletes only if its version is new', async (t, scene) => {
  const [, b] = await holdBoth(scene);
  await scene.stream.push(NoteType, 'v1', []);
  t.strictSame(b.take(), []);
  await scene.stream.push(NoteType, 'v2', []);
  t.equal(b.take()[0], '-b');
});

inSotw(t, 'an empty heartbeat deletes nothing after a NACK either', async (t, scene) => {
  const [a] = await holdBoth(scene);
  await scene.stream.push(NoteType, 'v2', [note('a', '1'), note('b', 'bad')]);
  await scene.stream.push(NoteType, 'v2', []);
  t.strictSame(a.take(), []);
});

inSotw(t, 'a server that sends no versions can still delete everything', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, '', [note('a', '1', { wrapped: true })]);
  await scene.stream.push(NoteType, '', []);
  t.strictSame(a.take().slice(0, 2), ['a=1', '-a']);
});

for (const waitMs of [0, 15_000])
  inSotw(
    t,
    `a heartbeat fetches what expired under a wildcard and was named ${waitMs} ms ago`,
    async (t, scene) => {
      await scene.subscribe(NoteType, '*');
      await scene.stream.push(NoteType, 'v1', [note('a', '1', ttl(10))]);
      await scene.advance(10_000);
      scene.watch(NoteType, 'a');
      await scene.advance(waitMs);
      const ack = await scene.stream.push(NoteType, 'v1', [heartbeat('a', 10)]);
      t.equal(ack.versionInfo, '', 'it asks for everything again');
    },
  );

inSotw(t, 'a heartbeat among full resources counts as present', async (t, scene) => {
  const [a, b] = await holdBoth(scene);
  await scene.stream.push(NoteType, 'v1', [heartbeat('a', 10), note('b', '1')]);
  t.strictSame([a.take(), b.take()], [[], []]);
});

inDelta(t, 'a heartbeat without a TTL makes the resource permanent', async (t, scene) => {
  const [a] = await holdBoth(scene);
  await scene.stream.push(NoteType, 'v1', [{ name: 'a' }]);
  await scene.advance(1e9);
  t.strictSame(a.take(), []);
});

inBoth(t, 'a negative TTL is NACKed, and a huge one is kept', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  const nack = await scene.stream.push(NoteType, 'v1', [note('a', '1', ttl(-1))]);
  t.match(nack.errorDetail.message, 'ttl');
  await scene.stream.push(NoteType, 'v2', [note('a', '2', ttl(315_576_000_000))]);
  await scene.advance(1e12);
  t.strictSame(a.take(), ['RESOURCE_INVALID', 'a=2']);
});

inBoth(t, 'thousands of TTLs share one timer, and expire in order', async (t, scene) => {
  const [all] = await scene.subscribe(NoteType, '*');
  const seconds = Array.from({ length: 2000 }, (_, i) => 1 + ((i * 7) % 2000));
  await scene.stream.push(
    NoteType,
    'v1',
    seconds.map(s => note(`${s}`, '1', ttl(s))),
  );
  t.equal(scene.clock.pending, 1);
  all.take();
  await scene.advance(2_000_000);
  const removed = all.take().filter(line => line.startsWith('-'));
  t.strictSame(
    removed,
    seconds.sort((a, b) => a - b).map(s => `-${s}`),
  );
  await scene.stream.push(NoteType, 'v2', []);
  await scene.advance(60_000);
  await until(() => scene.clock.pending === 0);
});
