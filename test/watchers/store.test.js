const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, defineResourceType } = require('xds-mesh');
const { inBoth, inDelta, inSotw } = require('../support/scripted-client');
const { MemoType, NoteType, cluster, memo, note } = require('../support/scripted-resources');

const GARBAGE = Buffer.from([0x0a, 0x7f, 0x01]);
const IGNORE_DELETION = { features: ['ignore_resource_deletion'] };
const FAIL_ON_DATA_ERRORS = { features: ['fail_on_data_errors'] };
const reported = (code, name = 'a') => ({ errors: { [name]: { code, message: 'ask the owner' } } });

/** Watches `a`, and has the server send it. */
async function holdA(scene) {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  a.take();
  return a;
}

inBoth(t, 'an unchanged resource is not decoded or announced again', async (t, scene) => {
  let decoded = 0;
  const type = defineResourceType({ typeUrl: NoteType.typeUrl, decode: () => String(++decoded) });
  const [a] = await scene.subscribe(type, 'a');
  await scene.stream.push(type, 'v1', [note('a', '1')]);
  await scene.stream.push(type, 'v2', [note('a', '1')]);
  t.strictSame([decoded, a.take()], [1, ['a=1']]);
  t.equal(scene.dumped(type, 'a').version, 'v2');
});

inBoth(t, 'going back to the last good value ends the error', async (t, scene) => {
  const a = await holdA(scene);
  await scene.stream.push(NoteType, 'v2', [note('a', 'bad')]);
  t.strictSame(
    await scene.watch(NoteType, 'a').next(),
    ['a=1', 'RESOURCE_INVALID'],
    'told late too',
  );
  const ack = await scene.stream.push(NoteType, 'v3', [note('a', '1')]);
  t.equal(ack.errorDetail, null);
  t.equal(scene.dumped(NoteType, 'a').error, undefined);
  t.strictSame(await scene.watch(NoteType, 'a').next(), ['a=1']);
  a.take();
  await scene.stream.push(NoteType, 'v4', [note('a', 'bad')]);
  t.strictSame(a.take(), ['RESOURCE_INVALID'], 'and the fault is news if it comes back');
  t.equal(scene.warnings.length, 2);
});

inBoth(
  t,
  'a deleted resource goes, and serves again if it comes back unchanged',
  async (t, scene) => {
    const a = await holdA(scene);
    await scene.stream.remove(NoteType, 'v2', ['a']);
    t.equal(a.take()[0], '-a');
    t.equal(await scene.held(NoteType, 'a'), undefined);
    t.strictSame(await scene.watch(NoteType, 'a').next(), ['RESOURCE_REMOVED']);
    await scene.stream.push(NoteType, 'v3', [note('a', '1')]);
    t.strictSame(a.take(), ['a=1']);
  },
);

inBoth(t, 'absence deletes nothing of a type that is sent piecemeal', async (t, scene) => {
  const [a] = await scene.subscribe(MemoType, 'a', 'b');
  await scene.stream.push(MemoType, 'v1', [memo('a', '1')]);
  await scene.stream.push(MemoType, 'v2', [memo('b', '1')]);
  await scene.stream.push(MemoType, 'v3', []);
  t.strictSame(a.take(), ['a=1']);
});

inSotw(t, 'an entry with no readable name is NACKed, and nothing is deleted', async (t, scene) => {
  const [a, b] = await scene.subscribe(ClusterType, 'a', 'b');
  await scene.stream.push(ClusterType, 'v1', [cluster('a'), cluster('b')]);
  const wrapper = 'type.googleapis.com/envoy.service.discovery.v3.Resource';
  for (const broken of [
    { ...cluster('b'), bytes: GARBAGE },
    { typeUrl: wrapper, bytes: GARBAGE },
    cluster(''),
  ]) {
    const nack = await scene.stream.push(ClusterType, 'v2', [cluster('a'), broken]);
    t.match(nack.errorDetail.message, /\b1\b/, 'the NACK says which entry');
    await scene.stream.push(ClusterType, 'v1', [cluster('a'), cluster('b')]);
  }
  t.strictSame([a.take(), b.take()], [['a'], ['b']]);
});

inBoth(t, 'a truncated resource is NACKed by name, and its last value stays', async (t, scene) => {
  const [a] = await scene.subscribe(ClusterType, 'a');
  await scene.stream.push(ClusterType, 'v1', [cluster('a')]);
  const truncated = { ...cluster('a'), bytes: cluster('a').bytes.subarray(0, -1) };
  const nack = await scene.stream.push(ClusterType, 'v2', [truncated]);
  t.match(nack.errorDetail.message, '"a"');
  t.strictSame(a.take(), ['a', 'RESOURCE_INVALID']);
  t.ok(scene.dumped(ClusterType, 'a').value);
});

inBoth(t, 'a name that never arrives does not exist after 15 s, but may yet', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', []);
  await scene.advance(14_999);
  t.strictSame(a.take(), [], 'an empty response says nothing about it');
  await scene.advance(1);
  t.strictSame(a.take(), ['RESOURCE_NOT_FOUND']);
  t.match(a.errors[0].message, '"a"');
  t.match(a.errors[0].message, scene.server.uri);
  await scene.stream.push(NoteType, 'v2', [note('a', '1')]);
  t.strictSame(a.take(), ['a=1']);
});

inBoth(t, 'each name has its own 15 s, which other requests do not extend', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.advance(10_000);
  const [b] = await scene.subscribe(NoteType, 'b');
  await scene.advance(5000);
  t.strictSame([a.take(), b.take()], [['RESOURCE_NOT_FOUND'], []]);
  await scene.advance(10_000);
  t.strictSame([a.take(), b.take()], [[], ['RESOURCE_NOT_FOUND']]);
});

inBoth(t, 'the 15 s start again on a new stream, for names with no answer', async (t, scene) => {
  const [held, bad, missing] = await scene.subscribe(MemoType, 'held', 'bad', 'missing');
  await scene.stream.push(MemoType, 'v1', [memo('held', '1'), memo('bad', 'bad')]);
  await scene.advance(14_000);
  await (await scene.reconnect(0)).next(MemoType);
  await scene.advance(14_999);
  t.strictSame(missing.take(), []);
  await scene.advance(1);
  t.strictSame(missing.take(), ['RESOURCE_NOT_FOUND']);
  t.strictSame([held.take(), bad.take()], [['held=1'], ['RESOURCE_INVALID']]);
});

for (const suffix of ['error', 'failure']) {
  const feature = `resource_timer_is_transient_${suffix}`;
  inSotw(
    t,
    `${feature} makes silence a timeout at 30 s`,
    { features: [feature] },
    async (t, scene) => {
      const [a] = await scene.subscribe(NoteType, 'a');
      await scene.advance(29_999);
      t.strictSame(a.take(), []);
      await scene.advance(1);
      t.strictSame(a.take(), ['RESOURCE_TIMEOUT']);
    },
  );
}

inDelta(
  t,
  'a removal settles a missing name at once, and unknown names are ignored',
  async (t, scene) => {
    const [a] = await scene.subscribe(NoteType, 'a');
    const ack = await scene.stream.remove(NoteType, 'v1', ['a', 'unknown']);
    t.equal(ack.errorDetail, null);
    t.strictSame(a.take(), ['RESOURCE_NOT_FOUND']);
    await scene.advance(60_000);
    t.strictSame(a.take(), []);
  },
);

inBoth(
  t,
  'an error from the server stops the timer and stands until the resource comes',
  async (t, scene) => {
    const [a] = await scene.subscribe(NoteType, 'a');
    const ack = await scene.stream.push(NoteType, 'v1', [], reported(status.UNAVAILABLE));
    t.equal(ack.errorDetail, null);
    await scene.stream.push(NoteType, 'v2', []);
    await (await scene.reconnect()).next(NoteType);
    await scene.advance(60_000);
    t.strictSame(a.take(), ['RESOURCE_UNAVAILABLE']);
    t.match(a.errors[0].message, /UNAVAILABLE.*ask the owner/);
    await scene.stream.push(NoteType, 'v3', [note('a', '1')]);
    t.strictSame(a.take(), ['a=1']);
  },
);

inDelta(t, 'a server may remove a resource and also say why', async (t, scene) => {
  const a = await holdA(scene);
  const why = reported(status.PERMISSION_DENIED);
  const ack = await scene.stream.push(NoteType, 'v2', [], { ...why, removedResources: ['a'] });
  t.equal(ack.errorDetail, null);
  t.equal(a.take()[0], '-a');
  t.match(scene.dumped(NoteType, 'a').error, 'ask the owner');
});

inBoth(t, 'a message with nothing but defaults is a value, not a heartbeat', async (t, scene) => {
  const type = defineResourceType({
    typeUrl: NoteType.typeUrl,
    decode: bytes => `${bytes.length}`,
  });
  const [a] = await scene.subscribe(type, 'a');
  await scene.stream.push(type, 'v1', [note('a', '', { bytes: Buffer.alloc(0), wrapped: true })]);
  t.strictSame(a.take(), ['a=0']);
});

const EVENTS = {
  deletion: stream => stream.remove(NoteType, 'v2', ['a']),
  NOT_FOUND: stream => stream.push(NoteType, 'v2', [], reported(status.NOT_FOUND)),
  PERMISSION_DENIED: stream => stream.push(NoteType, 'v2', [], reported(status.PERMISSION_DENIED)),
  UNAVAILABLE: stream => stream.push(NoteType, 'v2', [], reported(status.UNAVAILABLE)),
  invalid: stream => stream.push(NoteType, 'v2', [note('a', 'bad')]),
};
const DATA_ERRORS = ['deletion', 'NOT_FOUND', 'PERMISSION_DENIED', 'invalid'];

for (const [features, dropping] of [
  [[], ['deletion', 'NOT_FOUND']],
  [IGNORE_DELETION.features, []],
  [FAIL_ON_DATA_ERRORS.features, DATA_ERRORS],
  [[...IGNORE_DELETION.features, ...FAIL_ON_DATA_ERRORS.features], DATA_ERRORS],
]) {
  const title = `with features [${features}], a value is dropped by [${dropping}] alone`;
  inBoth(t, title, { features }, async (t, scene) => {
    const a = await holdA(scene);
    for (const [event, cause] of Object.entries(EVENTS)) {
      await cause(scene.stream);
      const drops = dropping.includes(event);
      const { error } = scene.dumped(NoteType, 'a');
      t.equal(await scene.held(NoteType, 'a'), drops ? undefined : '1', event);
      t.ok(error, 'dump() has the reason');
      t.match(a.take()[0], drops ? /^-a$/ : /^RESOURCE_/, 'the watcher is told');
      await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
      t.has(scene.dumped(NoteType, 'a'), { state: 'ACKED', version: 'v1', error: undefined });
      a.take();
    }
  });
}

inSotw(t, 'an ignored deletion is reported once', IGNORE_DELETION, async (t, scene) => {
  const a = await holdA(scene);
  for (const version of ['v2', 'v3', 'v4']) await scene.stream.push(NoteType, version, []);
  t.strictSame(a.take(), ['RESOURCE_REMOVED']);
  t.equal(scene.warnings.length, 1);
});

inSotw(t, 'a name with a standing error is not deleted by later absence', async (t, scene) => {
  await holdA(scene);
  await EVENTS.UNAVAILABLE(scene.stream);
  await scene.stream.push(NoteType, 'v3', []);
  t.equal(await scene.held(NoteType, 'a'), '1');
});

inDelta(
  t,
  'a dropped value is not claimed on the next stream',
  FAIL_ON_DATA_ERRORS,
  async (t, scene) => {
    await holdA(scene);
    await EVENTS.invalid(scene.stream);
    t.strictSame((await (await scene.reconnect()).next(NoteType)).initialResourceVersions, {});
  },
);
