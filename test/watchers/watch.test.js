const { execFile } = require('node:child_process');
const { getEventListeners } = require('node:events');
const { promisify } = require('node:util');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const {
  ClusterType,
  EndpointsType,
  ListenerType,
  XdsError,
  defineResourceType,
  register,
} = require('xds-mesh');
const { refusingAddress, startBackend, startSilentListener } = require('../support/backend');
const { createCaller } = require('../support/caller');
const {
  bootstrapFor,
  inBoth,
  inSotw,
  startScene,
  turn,
  until,
} = require('../support/scripted-client');
const {
  NoteType,
  cluster,
  endpoints,
  listener,
  note,
  ttl,
} = require('../support/scripted-resources');

async function answer(scene, type, resource) {
  scene.stream ??= await scene.server.nextStream();
  await until(() => scene.stream.names(type).includes(resource.name));
  await scene.stream.push(type, 'v1', [resource]);
}

/** Answers each request in the chain of the target `orders`. */
async function serveOrders(scene, port = 81) {
  await answer(scene, ListenerType, listener('orders'));
  await answer(scene, ClusterType, cluster('orders'));
  await answer(scene, EndpointsType, endpoints('orders', [port]));
}

t.test('events', async t => {
  inSotw(t, 'a held value is announced after watch() returns, and only once', async (t, scene) => {
    await scene.subscribe(NoteType, 'a');
    await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    const [late, closed] = [scene.watch(NoteType, 'a'), scene.watch(NoteType, 'a')];
    t.strictSame(late.take(), []);
    closed.close();
    await turn();
    t.strictSame([late.take(), closed.take()], [['a=1'], []]);
  });

  inSotw(t, 'a listener that throws or rejects harms no other', async (t, scene) => {
    const watch = scene.xds.watch(NoteType, 'a');
    const seen = [];
    watch.on('update', () => {
      throw new Error('thrown');
    });
    watch.on('update', () => Promise.reject(new Error('rejected')));
    watch.on('update', () => {
      throw Object.create(null);
    });
    watch.once('update', value => seen.push(value));
    const [other] = await scene.subscribe(NoteType, 'a');
    const ack = await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    await scene.stream.push(NoteType, 'v2', [note('a', '2')]);
    t.equal(ack.errorDetail, null);
    t.strictSame([seen, other.take()], [['1'], ['a=1', 'a=2']]);
    t.match(scene.warnings.join(), 'thrown');
    t.match(scene.warnings.join(), 'rejected');
  });

  inSotw(t, 'listeners can be removed, and get their context', async (t, scene) => {
    const [{ watch }] = await scene.subscribe(NoteType, 'a');
    const [kept, removed] = [[], []];
    watch.addListener('update', Array.prototype.push, kept);
    watch.on('update', Array.prototype.push, removed).off('update', Array.prototype.push, removed);
    await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    t.strictSame([kept, removed], [['1', 'a'], []]);
  });

  const logger = { warn: () => JSON.parse('broken') };
  inSotw(t, 'an unheard error and a broken logger are harmless', { logger }, async (t, scene) => {
    scene.xds.watch(NoteType, 'a');
    await scene.subscribe(NoteType, 'b');
    const nack = await scene.stream.push(NoteType, 'v1', [note('a', 'bad')]);
    t.match(nack.errorDetail.message, 'text is bad');
  });

  inBoth(t, 'a listener may open and close watches, its own included', async (t, scene) => {
    const [first, second, b] = await scene.subscribe(NoteType, 'a', 'a', 'b');
    const opened = [];
    first.watch.on('update', () => {
      for (const watcher of [first, second, b]) watcher.close();
      opened.push(...['a', 'c'].map(name => scene.watch(NoteType, name)));
    });
    await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1')]);
    await scene.requestsFor(NoteType);
    await scene.advance(250);
    t.strictSame(scene.stream.names(NoteType), ['a', 'c']);
    t.strictSame(
      [first, second, b, ...opened].map(w => w.take()),
      [['a=1'], [], [], ['a=1'], []],
    );
  });

  inBoth(t, 'a listener may close the client', async (t, scene) => {
    const [a, b] = await scene.subscribe(NoteType, 'a', 'b');
    a.watch.on('update', () => scene.xds.close());
    scene.stream.send(NoteType, 'v1', [note('a', '1', ttl(5)), note('b', '1', ttl(5))]);
    await scene.stream.closed;
    t.notOk(b.take().includes('b=1'));
    t.equal(scene.clock.pending, 0);
  });
});

t.test('iteration', async t => {
  inSotw(
    t,
    'a loop gets each value, outlasts errors and unsubscribes on break',
    async (t, scene) => {
      const loop = (async () => {
        const values = [];
        for await (const value of scene.xds.watch(NoteType, 'a'))
          if (values.push(value) === 2) break;
        return values;
      })();
      await scene.subscribe(NoteType, 'b');
      for (const text of ['1', 'bad', '2'])
        await scene.stream.push(NoteType, text, [note('a', text)]);
      t.strictSame(await loop, ['1', '2']);
      await until(() => scene.stream.names(NoteType).join() === 'b');
    },
  );

  inSotw(
    t,
    'a slow loop gets the newest value of each name, and none that has gone',
    async (t, scene) => {
      const watch = scene.xds.watch(NoteType, '*');
      const iterator = watch[Symbol.asyncIterator]();
      await scene.subscribe(NoteType, '*');
      await scene.stream.push(NoteType, 'v1', [note('a', 'a1'), note('b', 'b1'), note('c', 'c1')]);
      await scene.stream.push(NoteType, 'v2', [note('a', 'a2'), note('c', 'c1')]);
      const results = await Promise.all([iterator.next(), iterator.next()]);
      t.strictSame(results.map(result => result.value).sort(), ['a2', 'c1']);
      const last = iterator.next();
      watch.close();
      t.ok((await last).done);
    },
  );

  inSotw(t, 'a loop that starts late begins with the current value', async (t, scene) => {
    const [{ watch }] = await scene.subscribe(NoteType, 'a');
    await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    const first = watch[Symbol.asyncIterator]().next();
    await turn();
    watch.close();
    t.equal((await first).value, '1');
  });
});

t.test('ready', async t => {
  inBoth(t, 'resolves with the warm target', async (t, scene) => {
    const { signal } = new AbortController();
    const ready = scene.xds.ready('orders', { signal });
    await serveOrders(scene);
    const target = await ready;
    t.equal(target.name, 'orders');
    t.ok(target.clusters.get('orders').endpoints);
    t.equal(getEventListeners(signal, 'abort').length, 0);
  });

  inSotw(t, 'rejects as soon as the Listener is known to be bad', async (t, scene) => {
    const rejected = t.rejects(scene.xds.ready('orders'), { code: 'RESOURCE_INVALID' });
    await answer(scene, ListenerType, listener('orders', { routeConfig: null }));
    await rejected;
  });

  inSotw(t, 'rejects a malformed target with the reason', async (t, scene) => {
    await t.rejects(scene.xds.ready('xds://orders'), { code: 'TARGET_INVALID' });
  });

  inSotw(t, 'waits through an outage', async (t, scene) => {
    const ready = scene.xds.ready('orders');
    (await scene.server.nextStream()).end(status.UNAVAILABLE);
    await scene.lost();
    await scene.advance(1000);
    await serveOrders(scene);
    t.equal((await ready).name, 'orders');
  });

  t.test('says what it was waiting for when it is aborted', async t => {
    const scene = await startScene(t, { uri: (await refusingAddress(t)).address });
    const controller = new AbortController();
    const ready = scene.xds.ready('orders', { signal: controller.signal });
    await until(() => scene.status?.error);
    controller.abort();
    await t.rejects(ready, { code: 'SERVER_UNREACHABLE', message: /orders.*ECONNREFUSED/ });
    await t.rejects(scene.xds.ready('orders', { signal: AbortSignal.abort() }), {
      code: 'WAIT_ABORTED',
    });
  });
});

inBoth(t, 'dump() is plain JSON that shows versions, states and errors', async (t, scene) => {
  await scene.subscribe(ClusterType, 'good', 'bad', 'awaited');
  await scene.stream.push(ClusterType, 'v1', [cluster('good')]);
  await scene.stream.push(ClusterType, 'v2', [
    cluster('good'),
    cluster('bad', { edsClusterConfig: null }),
  ]);
  const dump = JSON.parse(JSON.stringify(scene.xds.dump()));
  t.match(dump, { node: { id: 'test-node' }, servers: [{ uri: scene.server.uri }] });
  t.match(scene.dumped(ClusterType, 'good'), {
    state: 'ACKED',
    version: 'v2',
    value: { name: 'good' },
  });
  t.match(scene.dumped(ClusterType, 'bad'), { state: 'NACKED', error: /eds_c/ });
  t.match(scene.dumped(ClusterType, 'awaited'), { state: 'REQUESTED' });
});

inSotw(
  t,
  'dump() leaves out the values of custom types, which could hold anything',
  async (t, scene) => {
    const value = { big: 1n, map: new Map([['k', 'v']]), bytes: Buffer.from('x') };
    value.self = value;
    const type = defineResourceType({ typeUrl: NoteType.typeUrl, decode: () => value });
    await scene.subscribe(type, 'a');
    await scene.stream.push(type, 'v1', [note('a', '1')]);
    t.strictSame(scene.dumped(type, 'a'), { name: 'a', state: 'ACKED', version: 'v1' });
  },
);

inBoth(t, 'close() ends every watch, loop, wait, timer and stream', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a', 'missing');
  await scene.stream.push(NoteType, 'v1', [note('a', '1', ttl(5))]);
  const loop = scene.xds.watch(NoteType, 'missing')[Symbol.asyncIterator]().next();
  const rejected = t.rejects(scene.xds.ready('orders'), { code: 'CLIENT_CLOSED' });
  await Promise.all([scene.xds.close(), scene.xds.close()]);
  t.equal(scene.clock.pending, 0);
  await Promise.all([scene.stream.closed, rejected]);
  t.ok((await loop).done);
  a.close();
  t.throws(() => scene.xds.watch(NoteType, 'a'), { code: 'CLIENT_CLOSED' });
  await t.rejects(scene.xds.ready('orders'), { code: 'CLIENT_CLOSED' });
  t.equal(scene.clock.pending, 0);
  t.strictSame(scene.warnings, []);
});

t.test('close() while connecting leaves no connection behind', async t => {
  const silent = await startSilentListener(t);
  const scene = await startScene(t, { uri: silent.address });
  scene.watch(NoteType, 'a');
  await until(() => silent.connections === 1);
  await scene.xds.close();
  t.equal(scene.clock.pending, 0);
  await until(() => silent.openConnections === 0);
});

t.test('clients in one process know nothing of each other', async t => {
  const scenes = [await startScene(t), await startScene(t, { apiType: 'DELTA_GRPC' })];
  const [[one], [two]] = await Promise.all(scenes.map(scene => scene.subscribe(NoteType, 'a')));
  await scenes[0].stream.push(NoteType, 'v1', [note('a', '1')]);
  await scenes[0].xds.close();
  await scenes[1].stream.push(NoteType, 'v1', [note('a', '2')]);
  t.strictSame([one.take()[0], two.take()], ['a=1', ['a=2']]);
});

inBoth(t, 'a custom type can find its name anywhere, and may throw anything', async (t, scene) => {
  const typeUrl = 'type.googleapis.com/test.Json';
  const parse = bytes => JSON.parse(Buffer.from(bytes).toString());
  const decode = bytes => {
    if (parse(bytes).fail) throw Object.create(null);
    return parse(bytes).text;
  };
  const type = defineResourceType({ typeUrl, decode, name: bytes => parse(bytes).id });
  const json = object => ({ name: 'a', typeUrl, bytes: Buffer.from(JSON.stringify(object)) });
  const [a] = await scene.subscribe(type, 'a');
  await scene.stream.push(type, 'v1', [json({ id: 'a', text: '1' })]);
  await scene.stream.push(type, 'v2', [json({ id: 'a', fail: true })]);
  t.strictSame(a.take(), ['a=1', 'RESOURCE_INVALID']);
  t.type(a.errors[0], XdsError);
});

inSotw(t, 'mistakes in the arguments are refused with a reason', async (t, scene) => {
  const decode = String;
  const v2 = 'type.googleapis.com/envoy.api.v2.Cluster';
  t.throws(() => defineResourceType({ typeUrl: v2, decode }), { code: 'UNSUPPORTED_VERSION' });
  t.throws(() => defineResourceType({ typeUrl: '', decode }), /typeUrl/);
  t.throws(() => defineResourceType({ typeUrl: NoteType.typeUrl }), /decode/);
  t.throws(() => scene.xds.watch('Cluster', 'a'), /type/);
  t.throws(() => scene.xds.watch(NoteType), /name/);
  t.throws(() => scene.xds.watch(NoteType, ''), /name/);
  scene.xds.watch(NoteType, 'a');
  const rival = defineResourceType({ typeUrl: NoteType.typeUrl, decode });
  t.throws(() => scene.xds.watch(rival, 'a'), /test\.Note/, 'one decoder per type URL');
});

t.test('calls', async t => {
  async function failure(t, scene, meanwhile) {
    register({ client: scene.xds });
    const failed = createCaller(t, 'xds:///orders').failure();
    await meanwhile?.();
    const { code, details } = await failed;
    t.equal(code, status.UNAVAILABLE);
    t.match(details, 'test-node');
    return details;
  }

  t.test('fail with the address and socket error of a refusing control plane', async t => {
    const { address } = await refusingAddress(t);
    const details = await failure(t, await startScene(t, { uri: address }));
    t.match(details, address);
    t.match(details, 'ECONNREFUSED');
  });

  t.test('fail with the api_type to try on a Delta-only control plane', async t => {
    const scene = await startScene(t, { apiTypes: ['DELTA_GRPC'] });
    t.match(await failure(t, scene), /UNIMPLEMENTED.*api_type.*DELTA_GRPC/);
  });

  inSotw(t, 'to a misspelt target fail with the Listener and the server', async (t, scene) => {
    const details = await failure(t, scene, async () => {
      await (await scene.server.nextStream()).next(ListenerType);
      await scene.advance(15_000);
    });
    for (const part of ['Listener "orders"', scene.server.uri, 'ADS mode']) t.match(details, part);
  });

  inBoth(t, 'fail with the field of a Listener rejected at first sight', async (t, scene) => {
    const bad = listener('orders', { httpFilters: [{ name: 'no config' }] });
    const details = await failure(t, scene, () => answer(scene, ListenerType, bad));
    t.match(details, /Listener "orders".*http_filters/);
  });

  inBoth(t, 'succeed after the channel has gone idle, with no new push', async (t, scene) => {
    register({ client: scene.xds });
    const backend = await startBackend(t, 'blue');
    const channelOptions = { 'grpc.client_idle_timeout_ms': 1000 };
    const caller = createCaller(t, 'xds:///orders', { channelOptions });
    await Promise.all([caller.whoAnswers(), serveOrders(scene, backend.port)]);
    await until(() => scene.stream.names(ListenerType).length === 0);
    const call = caller.call();
    for (const type of [ListenerType, ClusterType, EndpointsType]) {
      await until(() => scene.stream.names(type).length > 0);
      await scene.advance(250);
    }
    t.equal((await call).name, 'blue');
  });
});

t.test('the process', async t => {
  function run(uri, script) {
    const source = `
      const { XdsClient, ClusterType } = require('xds-mesh');
      const xds = new XdsClient({ bootstrap: ${JSON.stringify(bootstrapFor(uri))} });
      ${script}`;
    return promisify(execFile)(process.execPath, ['-e', source], {
      cwd: __dirname,
      timeout: 60_000,
    });
  }

  inSotw(t, 'lives while a watch is open, and exits once it closes', async (t, scene) => {
    const child = run(
      scene.server.uri,
      `const watch = xds.watch(ClusterType, 'a');
       watch.on('update', cluster => console.log(cluster.name)).on('remove', () => watch.close());`,
    );
    await answer(scene, ClusterType, { ...cluster('a'), ttl: { nanos: 2e8 } });
    t.equal((await child).stdout, 'a\n');
  });

  inSotw(t, 'lives until ready() resolves, and exits without close()', async (t, scene) => {
    const child = run(
      scene.server.uri,
      `xds.ready('orders').then(({ name }) => console.log(name));`,
    );
    await answer(scene, ListenerType, listener('orders'));
    await answer(scene, ClusterType, cluster('orders'));
    await until(() => scene.stream.names(EndpointsType).length > 0);
    scene.stream.send(EndpointsType, 'v1', [endpoints('orders', [81])]);
    t.strictSame(await child, { stdout: 'orders\n', stderr: '' });
  });

  t.test('exits when its wait is aborted, though the control plane never speaks', async t => {
    const { address } = await startSilentListener(t);
    const script = `xds.ready('orders', { signal: AbortSignal.timeout(200) })
      .catch(error => console.log(error.code));`;
    t.equal((await run(address, script)).stdout, 'WAIT_ABORTED\n');
  });
});
