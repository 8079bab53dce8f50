'use strict';

const t = require('tap');
const { scratch } = require('../support/scratch');
const { Scene, bootstrapFor, turn } = require('../support/scripted-client');
const { NoteType, note } = require('../support/scripted-resources');
const { ScriptedServer } = require('../support/scripted-server');

/** A client that holds the note `a`, of a server that stands where Istio's agent does. */
async function behindAgent(t, apiType, metadata = { ISTIO_VERSION: '1.32.0' }) {
  const server = await new ScriptedServer(undefined, scratch(t)('XDS')).start();
  const bootstrap = { ...bootstrapFor(server.uri, apiType), node: { id: 'web', metadata } };
  const scene = new Scene(server, { bootstrap });
  t.teardown(async () => {
    await scene.xds.close();
    server.stop();
  });
  const [recorder] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, '1', [note('a', 'one')]);
  recorder.take();
  return { scene, recorder };
}

/** Ends the stream as the agent does, and gives the time until the next, to the half second. */
async function evict(scene) {
  scene.stream.end();
  await scene.lost();
  let waitedMs = 0;
  for (; scene.status.state === 'waiting'; waitedMs += 500) await scene.clock.advance(500);
  scene.stream = await scene.server.nextStream();
  await scene.stream.next(NoteType);
  return waitedMs;
}

for (const apiType of ['GRPC', 'DELTA_GRPC']) {
  t.test(`a client that is evicted again and again backs off (${apiType})`, async t => {
    const { scene, recorder } = await behindAgent(t, apiType);
    t.equal(await evict(scene), 1500);
    t.strictSame(scene.warnings, [], 'one eviction is no news');

    const waits = [];
    for (let i = 0; i < 5; i++) waits.push(await evict(scene));
    t.strictSame(waits, [3000, 6000, 12_000, 15_000, 15_000]);
    t.equal(scene.warnings.length, 1);
    t.match(scene.warnings[0], /agent .* keeps one xDS stream, and another client .* IstioClient/);
    t.strictSame(recorder.take(), [], 'watchers keep their values, and see no error');

    await scene.stream.push(NoteType, '2', [note('a', 'two')]);
    t.strictSame(await recorder.next(), ['a=two']);
    await scene.advance(60_000);
    t.equal(await evict(scene), 1500, 'it starts afresh once the rival has gone');
  });
}

t.test('a new subscription does not sit out the wait', async t => {
  const { scene } = await behindAgent(t, 'GRPC');
  for (let i = 0; i < 4; i++) await evict(scene);
  scene.stream.end();
  await scene.lost();
  scene.watch(NoteType, 'b');
  await turn();
  await scene.advance(500);
  const stream = await scene.server.nextStream();
  t.strictSame((await stream.next(NoteType)).resourceNames.sort(), ['a', 'b']);
});

t.test("a server on a socket that is not Istio's agent is called again at once", async t => {
  const { scene } = await behindAgent(t, 'GRPC', {});
  t.equal(await evict(scene), 500);
});
