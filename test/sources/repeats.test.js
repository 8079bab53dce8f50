// Most of a State-of-the-World response repeats the one before, and is known without being decoded.
const t = require('tap');
const { Writer } = require('protobufjs');
const { inSotw } = require('../support/scripted-client');
const { NoteType, note, ttl } = require('../support/scripted-resources');

const names = Array.from({ length: 70 }, (_, i) => `n${i}`);
const notes = names.map(name => note(name, '1'));

/** Gives a recorder of every note, which has seen `resources`. */
async function holding(scene, resources) {
  const [all] = await scene.subscribe(NoteType, '*');
  await scene.stream.push(NoteType, 'v1', resources);
  all.take();
  return all;
}

inSotw(t, 'a change and a removal are found among repeats', async (t, scene) => {
  const all = await holding(scene, notes);
  const next = notes.with(40, note('n40', '2')).toSpliced(33, 1);
  t.has(await scene.stream.push(NoteType, 'v2', next), { versionInfo: 'v2', errorDetail: null });
  t.strictSame(all.take(), ['n40=2', '-n33']);
  t.has(scene.dumped(NoteType, 'n69'), { version: 'v2', state: 'ACKED' });
});

inSotw(t, 'a NACK counts repeats in the position that it gives', async (t, scene) => {
  await holding(scene, notes);
  for (const index of [0, 1, 31, 32, 33, 70]) {
    const next = notes.toSpliced(index, 0, { ...notes[0], bytes: Buffer.from([0x0a, 0x7f]) });
    const { errorDetail } = await scene.stream.push(NoteType, `v-${index}`, next);
    t.match(errorDetail.message, `resources[${index}] is unreadable`);
  }
});

inSotw(t, 'a repeat that comes twice is refused', async (t, scene) => {
  await holding(scene, notes);
  const { errorDetail } = await scene.stream.push(NoteType, 'v2', [...notes, notes[5]]);
  t.match(errorDetail.message, /"n5".*more than once/);
});

inSotw(t, 'the same bytes under another type are refused', async (t, scene) => {
  await holding(scene, notes);
  const next = notes.with(5, { ...notes[5], typeUrl: 'type.googleapis.com/test.Memo' });
  t.match((await scene.stream.push(NoteType, 'v2', next)).errorDetail.message, /"n5".*test\.Memo/);
});

inSotw(t, 'a repeat without its wrapper loses its TTL', async (t, scene) => {
  const all = await holding(scene, [note('a', '1', ttl(5)), note('b', '1', ttl(5))]);
  await scene.stream.push(NoteType, 'v2', [note('a', '1'), note('b', '1', ttl(5))]);
  await scene.advance(5000);
  t.strictSame(all.take(), ['-b']);
});

inSotw(t, 'a return to the last good bytes ends a rejection', async (t, scene) => {
  await holding(scene, notes);
  await scene.stream.push(NoteType, 'v2', notes.with(5, note('n5', 'bad')));
  t.equal((await scene.stream.push(NoteType, 'v3', notes)).errorDetail, null);
  t.has(scene.dumped(NoteType, 'n5'), { version: 'v3', state: 'ACKED' });
});

inSotw(t, 'names of any length or alphabet repeat, change and go', async (t, scene) => {
  const unusual = ['x'.repeat(127), 'x'.repeat(128), 'y'.repeat(20_000), 'é', 'Ã©', '注文'];
  const resources = unusual.map(name => note(name, '1'));
  const all = await holding(scene, resources);
  t.equal((await scene.stream.push(NoteType, 'v2', resources)).errorDetail, null);
  t.strictSame(all.take(), []);
  await scene.stream.push(NoteType, 'v3', [note('é', '2'), resources[1], resources[5]]);
  t.strictSame(all.take(), ['é=2', ...[0, 2, 4].map(i => `-${unusual[i]}`)]);
});

inSotw(t, 'of two names in one resource the last counts, as in protobuf', async (t, scene) => {
  const all = await holding(scene, [note('a', '1')]);
  const tail = Writer.create().uint32(10).string('b').finish();
  const bytes = Buffer.concat([note('a', '1').bytes, tail]);
  await scene.stream.push(NoteType, 'v2', [{ ...note('a', '1'), bytes }]);
  t.strictSame(all.take(), ['b=1', '-a']);
});

inSotw(t, 'of two values in one Any the last counts', async (t, scene) => {
  const all = await holding(scene, [note('a', '1')]);
  const response = Writer.create().uint32(18).fork().uint32(10).string(NoteType.typeUrl);
  for (const text of ['1', '2']) response.uint32(18).bytes(note('a', text).bytes);
  response.ldelim().uint32(34).string(NoteType.typeUrl).uint32(42).string('raw');
  scene.stream.call.write(Buffer.from(response.finish()));
  await scene.stream.replyTo('raw');
  t.strictSame(all.take(), ['a=2']);
});
