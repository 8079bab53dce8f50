const { once } = require('node:events');
const http2 = require('node:http2');
const net = require('node:net');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { defineResourceType } = require('xds-mesh');
const { refusingAddress, startSilentListener } = require('../support/backend');
const { inBoth, inDelta, inSotw, startScene, until } = require('../support/scripted-client');
const { MemoType, NoteType, memo, note } = require('../support/scripted-resources');

/** Checks that the next stream starts `delayMs` after the client lost the last, and no sooner. */
async function expectGap(t, scene, delayMs) {
  await scene.lost();
  await scene.advance(delayMs - 1);
  t.equal(scene.status.state, 'waiting', `waits ${delayMs} ms`);
  await scene.advance(1);
  scene.stream = await scene.server.nextStream();
  await scene.stream.next(NoteType);
}

inBoth(t, 'a stream that ends unanswered is an error, and retries back off', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  for (const delayMs of [1000, 1600, 2560]) {
    scene.stream.end(status.INTERNAL, 'out of order');
    await expectGap(t, scene, delayMs);
  }
  t.strictSame(a.take(), ['STREAM_FAILED'], 'the same failure is reported once');
  for (const part of [scene.server.uri, 'INTERNAL', 'out of order'])
    t.match(a.errors[0].message, part);

  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  t.strictSame(a.take(), ['a=1']);
  t.equal(scene.status.error, undefined);
  await scene.reconnect();
  scene.stream.end(status.INTERNAL, 'out of order');
  await expectGap(t, scene, 1000);
  t.strictSame(a.take(), ['STREAM_FAILED'], 'a new outage is reported again');
});

inSotw(t, 'the envoy profile starts its backoff sooner', { profile: 'envoy' }, async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  scene.stream.end(status.INTERNAL);
  await expectGap(t, scene, 500);
});

inBoth(
  t,
  'a server that answers once and closes is no error, and no busy loop',
  async (t, scene) => {
    const [a] = await scene.subscribe(NoteType, 'a');
    for (const code of [status.OK, status.UNAVAILABLE, status.OK, status.OK, status.OK]) {
      await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
      scene.stream.end(code);
      await expectGap(t, scene, 500);
    }
    t.strictSame(a.take(), ['a=1']);
    t.strictSame(scene.warnings, []);
  },
);

inBoth(t, 'values outlive a restart of the server, five times over', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  for (let round = 0; round < 5; round++) {
    await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    scene.server.stop();
    await scene.lost();
    await scene.advance(500);
    await until(() => scene.status.error);
    t.equal(await scene.held(NoteType, 'a'), '1');
    await scene.server.start();
    await expectGap(t, scene, 1000);
  }
  t.strictSame(
    a.errors.map(error => error.stage),
    Array(5).fill('connection'),
  );
  t.equal(a.take().length, 6, 'and the value is announced once');
});

/** Ends with a new stream open, on which the server has not spoken. */
async function outlastOutage(t, scene) {
  await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  scene.server.stop();
  await scene.lost();
  await scene.advance(500);
  await until(() => scene.status.error);
  await scene.server.start();
  await expectGap(t, scene, 1000);
}

inDelta(t, 'an outage is over even if the server has nothing new to say', async (t, scene) => {
  await outlastOutage(t, scene);
  await until(() => scene.status.state === 'connected');
  await scene.advance(15_000);
  t.equal(scene.status.error, undefined);
  const late = scene.watch(NoteType, 'a');
  t.strictSame(await late.next(), ['a=1']);
});

t.test(
  'a name that is asked for on a new stream is not failed for the outage before it',
  async t => {
    const scene = await startScene(t);
    await outlastOutage(t, scene);
    const [b, ofNewType] = [scene.watch(NoteType, 'b'), scene.watch(MemoType, 'c')];
    await scene.stream.push(NoteType, 'v2', [note('a', '1'), note('b', '1')]);
    t.strictSame([b.take(), ofNewType.take()], [['b=1'], []]);
  },
);

t.test(
  'a server that refuses connections is unreachable, and nothing is called missing',
  async t => {
    const { address } = await refusingAddress(t);
    const scene = await startScene(t, { uri: address });
    const [a, all] = [scene.watch(NoteType, 'a'), scene.watch(MemoType, '*')];
    t.strictSame(await a.next(), ['SERVER_UNREACHABLE']);
    t.strictSame(all.take(), ['SERVER_UNREACHABLE']);
    t.has(a.errors[0], { name: 'XdsError', stage: 'connection' });
    t.match(a.errors[0].message, address);
    t.match(a.errors[0].message, 'ECONNREFUSED');
    t.strictSame(await scene.watch(NoteType, 'late').next(), ['SERVER_UNREACHABLE']);
    for (let i = 0; i < 5; i++) {
      await scene.advance(15_000);
      await scene.lost();
    }
    t.strictSame(a.take(), []);
    t.equal(scene.warnings.length, 1);
  },
);

t.test('a server that accepts and never speaks is given up on after 20 s', async t => {
  const silent = await startSilentListener(t);
  const scene = await startScene(t, { uri: silent.address });
  const a = scene.watch(NoteType, 'a');
  await until(() => silent.connections === 1);
  await scene.advance(19_999);
  t.strictSame(a.take(), []);
  await scene.advance(1);
  t.strictSame(a.take(), ['SERVER_UNREACHABLE']);
  await scene.advance(1000);
  await until(() => silent.connections === 2);
  await until(() => silent.openConnections === 1);
});

for (const [apiType, other] of [
  ['GRPC', 'DELTA_GRPC'],
  ['DELTA_GRPC', 'GRPC'],
]) {
  t.test(`a server without ${apiType} gets the advice to try ${other}`, async t => {
    const scene = await startScene(t, { apiType, apiTypes: [other] });
    const a = scene.watch(NoteType, 'a');
    t.strictSame(await a.next(), ['STREAM_FAILED']);
    t.match(a.errors[0].message, new RegExp(`UNIMPLEMENTED.*api_type.*\\b${other}`));
  });
}

inBoth(t, 'a 6 MB response applies', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  const ack = await scene.stream.push(NoteType, 'v1', [note('a', 'x'.repeat(6e6))]);
  t.equal(ack.errorDetail, null);
  t.equal((await scene.held(NoteType, 'a')).length, 6e6);
});

const SMALL = { maxResponseBytes: 1000 };
inBoth(t, 'a response past the limit is refused, naming the option', SMALL, async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  a.take();
  scene.stream.send(NoteType, 'v2', [note('a', 'x'.repeat(2000))]);
  t.strictSame(await a.next(), ['STREAM_FAILED']);
  t.match(a.errors[0].message, 'maxResponseBytes');
  t.equal(await scene.held(NoteType, 'a'), '1');
});

inBoth(t, 'a response that cannot be decoded ends the stream with an error', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  a.take();
  scene.stream.call.write(Buffer.from([0x12, 0x7f, 0x01]));
  t.strictSame(await a.next(), ['STREAM_FAILED']);
  t.match(a.errors[0].message, 'unreadable');
  await scene.stream.closed;
  await expectGap(t, scene, 1000);
  await scene.stream.push(NoteType, 'v2', [note('a', '2')]);
  t.strictSame(a.take(), ['a=2']);
});

inBoth(t, 'a stream with nothing to watch closes after 30 s, and opens again', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  a.close();
  await scene.stream.next(NoteType);
  await scene.advance(30_000);
  await scene.stream.closed;

  const m = scene.watch(MemoType, 'm');
  const stream = await scene.server.nextStream();
  await stream.next(MemoType);
  await stream.push(MemoType, 'v1', [memo('m', '1')]);
  t.strictSame(m.take(), ['m=1']);
  t.strictSame(scene.warnings, []);
});

inSotw(t, "a name added between streams is in the next one's first request", async (t, scene) => {
  await scene.subscribe(MemoType, 'a');
  await scene.stream.push(MemoType, 'v1', [memo('a', '1')]);
  scene.stream.end();
  await scene.lost();
  scene.watch(MemoType, 'b');
  await scene.advance(500);
  const request = await (await scene.server.nextStream()).next(MemoType);
  t.strictSame(request.resourceNames.sort(), ['a', 'b']);
});

inBoth(t, 'a long response applies whole, though the stream ends behind it', async (t, scene) => {
  // Slow enough to be spread over many turns of the event loop.
  const decode = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
  const type = defineResourceType({ typeUrl: NoteType.typeUrl, decode });
  const [all] = await scene.subscribe(type, '*');
  scene.stream.send(
    type,
    'v1',
    Array.from({ length: 200 }, (_, i) => note(`n${i}`, '1')),
  );
  scene.stream.end();
  await scene.lost();
  t.equal(all.take().length, 200);
});

inSotw(t, 'millions of empty entries are refused, naming the limit', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  scene.stream.call.write(Buffer.alloc(5e6, Buffer.from([0x12, 0])));
  t.strictSame(await a.next(), ['STREAM_FAILED']);
  t.match(a.errors[0].message, 'more than 2000000 entries');
});

t.test('keepalive finds a connection that has gone silent', async t => {
  let isSilent = false;
  const sockets = [];
  const relay = net.createServer(near => {
    const far = net.connect(scene.server.port, '127.0.0.1');
    sockets.push(near, far);
    near.on('error', () => {}).on('data', bytes => isSilent || far.write(bytes));
    far.on('error', () => {}).on('data', bytes => isSilent || near.write(bytes));
  });
  await once(relay.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => sockets.forEach(socket => socket.destroy()) ?? relay.close());
  const scene = await startScene(t, {
    uri: `127.0.0.1:${relay.address().port}`,
    channelOptions: { 'grpc.keepalive_time_ms': 50, 'grpc.keepalive_timeout_ms': 2000 },
  });
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  isSilent = true;
  await scene.lost();
  isSilent = false;
  await expectGap(t, scene, 500);
  await scene.stream.push(NoteType, 'v2', [note('a', '2')]);
  t.strictSame(a.take(), ['a=1', 'a=2']);
});

t.test('an HTTP/2 server that is no control plane is reported, not believed', async t => {
  const web = http2.createServer((_request, response) => response.writeHead(200).end('<html>'));
  await once(web.listen(0, '127.0.0.1'), 'listening');
  const scene = await startScene(t, { uri: `127.0.0.1:${web.address().port}` });
  t.teardown(() => void web.close());
  t.strictSame(await scene.watch(NoteType, 'a').next(), ['STREAM_FAILED']);
});
