const t = require('tap');
const { ClusterType, EndpointsType } = require('xds-mesh');
const { inBoth, inDelta, inSotw } = require('../support/scripted-client');
const {
  MemoType,
  NoteType,
  cluster,
  endpoints,
  memo,
  note,
} = require('../support/scripted-resources');

inBoth(t, 'every request says who we are', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  await scene.subscribe(MemoType, 'm');
  const [first, second] = scene.stream.requests;
  t.match(first.node, { id: 'test-node', userAgentName: /xds-mesh/ });
  t.equal(first.node.userAgentVersion, require('../../package.json').version);
  for (const feature of [
    'supports-resource-ttl',
    'resource-in-sotw',
    'supports-resource-in-sotw',
  ]) {
    t.ok(first.node.clientFeatures.includes(`xds.config.${feature}`), feature);
  }
  t.equal(first.responseNonce, '');
  t.strictSame(second.node, first.node);

  const stream = await scene.reconnect();
  await stream.next(MemoType);
  t.strictSame(stream.requests[0].node, first.node);
});

inSotw(t, 'an ACK has the version, the nonce and every name', async (t, scene) => {
  await scene.subscribe(NoteType, 'a', 'b');
  const ack = await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  t.has(ack, { versionInfo: 'v1', responseNonce: 'nonce-1', errorDetail: null });
  t.strictSame(ack.resourceNames.sort(), ['a', 'b']);
});

inSotw(
  t,
  'versions and nonces are per type, and only versions outlive a stream',
  async (t, scene) => {
    await scene.subscribe(NoteType, 'a');
    await scene.subscribe(MemoType, 'm');
    await scene.stream.push(NoteType, 'notes-1', [note('a', '1')]);
    await scene.stream.push(MemoType, 'memos-1', [memo('m', '1')]);
    await scene.stream.push(NoteType, 'notes-2', [note('a', 'bad')]);

    scene.watch(NoteType, 'b');
    t.has(await scene.stream.next(NoteType), {
      versionInfo: 'notes-1',
      responseNonce: 'nonce-3',
      errorDetail: null,
    });

    const stream = await scene.reconnect();
    t.has(await stream.next(MemoType), { versionInfo: 'memos-1', responseNonce: '' });
    t.has(await stream.next(NoteType), { responseNonce: '', errorDetail: null });
    t.strictSame(stream.names(NoteType), ['a', 'b']);
  },
);

inDelta(
  t,
  'an ACK has a nonce and no names, and a change has names and no nonce',
  async (t, scene) => {
    await scene.subscribe(NoteType, 'a');
    const ack = await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
    t.strictSame([ack.errorDetail, ack.resourceNamesSubscribe], [null, []]);

    scene.watch(NoteType, 'b');
    const change = await scene.stream.next(NoteType);
    t.strictSame([change.responseNonce, change.resourceNamesSubscribe], ['', ['b']]);
    t.strictSame(change.initialResourceVersions, {});
  },
);

inBoth(t, 'every response of a burst is answered, in order', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  const replies = await Promise.all(
    ['1', 'bad', '3'].map(text => scene.stream.push(NoteType, text, [note('a', text)])),
  );
  t.strictSame(
    replies.map(reply => reply.errorDetail !== null),
    [false, true, false],
  );
  t.strictSame(scene.stream.requests.slice(1), replies);
});

inBoth(
  t,
  'a NACK names the resource and field, and the last good value stays',
  async (t, scene) => {
    const [orders] = await scene.subscribe(EndpointsType, 'orders');
    await scene.stream.push(EndpointsType, 'v1', [endpoints('orders', [81])]);
    const good = scene.dumped(EndpointsType, 'orders').value;

    const nack = await scene.stream.push(EndpointsType, 'v2', [endpoints('orders', [82, 82])]);
    t.equal(nack.errorDetail.code, 3, 'INVALID_ARGUMENT');
    t.match(nack.errorDetail.message, /"orders".*endpoints\[0\]\.lb_endpoints\[1\]/);
    if (!scene.stream.isDelta) t.equal(nack.versionInfo, 'v1');
    t.strictSame(orders.take(), ['orders', 'RESOURCE_INVALID']);
    t.match(orders.errors[0].message, 'endpoints[0].lb_endpoints[1]');
    t.strictSame(scene.dumped(EndpointsType, 'orders').value, good);

    const ack = await scene.stream.push(EndpointsType, 'v3', [endpoints('orders', [83])]);
    t.equal(ack.errorDetail, null);
    t.strictSame(orders.take(), ['orders']);
    t.equal(scene.dumped(EndpointsType, 'orders').error, undefined);
  },
);

inBoth(
  t,
  'the valid part of a response applies, and the NACK names each failure',
  async (t, scene) => {
    const [a, b, c] = await scene.subscribe(NoteType, 'a', 'b', 'c');
    const resources = [note('a', 'bad-one'), note('b', '1'), note('c', 'bad-two')];
    const nack = await scene.stream.push(NoteType, 'v1', resources);
    t.match(nack.errorDetail.message, /"a".*bad-one.*"c".*bad-two/);
    t.notMatch(nack.errorDetail.message, '"b"');
    t.strictSame(
      [a.take(), b.take(), c.take()],
      [['RESOURCE_INVALID'], ['b=1'], ['RESOURCE_INVALID']],
    );
  },
);

inBoth(t, 'a NACK of thousands of resources stays small enough to be read', async (t, scene) => {
  await scene.subscribe(NoteType, '*');
  const resources = Array.from({ length: 3000 }, (_, i) => note(`n${i}`, 'bad'.repeat(1000)));
  const nack = await scene.stream.push(NoteType, 'v1', resources);
  t.ok(nack.errorDetail.message.length < 1024 * 1024, 'well under the 4 MiB that servers take');
});

inBoth(t, 'a name sent twice is NACKed', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  const nack = await scene.stream.push(NoteType, 'v2', [note('a', '2'), note('a', '3')]);
  t.match(nack.errorDetail.message, /"a".*(twice|more than once)/);
  t.strictSame(a.take(), ['a=1', 'a=2'], 'the first copy stands');
  t.match(scene.warnings, [/"a".*more than once/]);
});

inBoth(t, 'a resource of another type is NACKed', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  const nack = await scene.stream.push(NoteType, 'v1', [memo('a', '1')]);
  t.match(nack.errorDetail.message, 'test.Memo');
  t.notOk(a.take().includes('a=1'));
});

inBoth(t, 'a v2 resource is NACKed with the advice to serve v3', async (t, scene) => {
  await scene.subscribe(ClusterType, 'a');
  const old = { ...cluster('a'), typeUrl: 'type.googleapis.com/envoy.api.v2.Cluster' };
  const nack = await scene.stream.push(ClusterType, 'v1', [old]);
  t.match(nack.errorDetail.message, /v2.*v3/);
});

inBoth(t, 'a v2 response tells watchers that v3 is needed', async (t, scene) => {
  const [a] = await scene.subscribe(ClusterType, 'a');
  const old = { typeUrl: 'type.googleapis.com/envoy.api.v2.Cluster' };
  scene.stream.send(old, 'v1', [{ ...cluster('a'), ...old }]);
  t.strictSame(await a.next(), ['UNSUPPORTED_VERSION']);
  t.match(a.errors[0].message, /v2.*v3/);
});

inBoth(t, 'a type that was never requested gets no answer', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  scene.stream.send(MemoType, 'v1', [memo('m', 'bad')]);
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  t.strictSame(await scene.requestsFor(MemoType), []);
});

inBoth(t, 'a resource that was not requested is ignored, even a bad one', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  const ack = await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('other', 'bad')]);
  t.equal(ack.errorDetail, null);
  t.equal(scene.dumped(NoteType, 'other'), undefined);
});

// istiod panics on a NACK for a type that it holds no subscription to.
inSotw(t, 'a late response for a type we have left is never NACKed', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  const [m] = await scene.subscribe(MemoType, 'm');
  m.close();
  await scene.stream.next(MemoType);
  scene.stream.send(MemoType, 'v1', [
    memo('m', 'bad'),
    { ...memo('', ''), bytes: Buffer.from([255]) },
  ]);
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  t.notOk((await scene.requestsFor(MemoType)).some(request => request.errorDetail));
});

inSotw(t, 'an ACK already leaves out what its response has led us to drop', async (t, scene) => {
  const [a, b] = await scene.subscribe(NoteType, 'a', 'b');
  // As the graph does, it reacts in a microtask.
  a.watch.on('update', () => queueMicrotask(() => b.close()));
  await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', '1')]);
  const requests = await scene.requestsFor(NoteType);
  t.strictSame(
    requests.map(({ resourceNames }) => resourceNames),
    [['a', 'b'], ['a']],
  );
});

inSotw(t, 'a delayed NACK is dropped if we leave the type meanwhile', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  const [m] = await scene.subscribe(MemoType, 'm');
  await scene.stream.push(MemoType, 'v1', [memo('m', 'bad')]);
  scene.stream.send(MemoType, 'v1', [memo('m', 'bad')]);
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  m.close();
  await scene.advance(5000);
  const empty = (await scene.requestsFor(MemoType)).filter(r => r.resourceNames.length === 0);
  t.strictSame(
    empty.map(request => request.errorDetail),
    [null],
  );
});

// istiod ignores the names in a NACK.
inSotw(
  t,
  'names that change during a NACKed response are also sent on their own',
  async (t, scene) => {
    const [a] = await scene.subscribe(NoteType, 'a', 'b');
    a.watch.on('update', () => scene.watch(NoteType, 'c'));
    await scene.stream.push(NoteType, 'v1', [note('a', '1'), note('b', 'bad')]);
    const last = (await scene.requestsFor(NoteType)).at(-1);
    t.has(last, { errorDetail: null, responseNonce: 'nonce-1' });
    t.strictSame(last.resourceNames.sort(), ['a', 'b', 'c']);
  },
);

inSotw(t, 'a name whose request crossed a NACKed response is sent again', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  await scene.subscribe(NoteType, 'b');
  const after = async (version, resources) => {
    const { responseNonce } = await scene.stream.push(NoteType, version, resources);
    const requests = await scene.requestsFor(NoteType);
    return requests.filter(request => request.responseNonce === responseNonce).slice(1);
  };
  t.has(await after('v2', [note('a', 'bad')]), [{ errorDetail: null, resourceNames: ['a', 'b'] }]);
  t.strictSame(await after('v3', [note('a', 'bad')]), [], 'once');
  await scene.subscribe(NoteType, 'c');
  const all = [note('a', '1'), note('b', '1'), note('c', 'bad')];
  t.strictSame(await after('v4', all), [], 'and not if the response shows that it was heard');
});

inSotw(t, 'a NACK is sent though its watch closes a microtask later', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  a.watch.on('error', () => queueMicrotask(() => a.close()));
  t.match((await scene.stream.push(NoteType, 'v1', [note('a', 'bad')])).errorDetail, { code: 3 });
});

inBoth(
  t,
  'a bad version resent on every NACK is slowed down and reported once',
  async (t, scene) => {
    const [a] = await scene.subscribe(NoteType, 'a');
    await scene.subscribe(MemoType, 'm');
    const { stream } = scene;
    const bad = [NoteType, 'v1', [note('a', 'bad')]];
    await stream.push(...bad);
    for (const delayMs of [50, 100, 200, 400, 800, 1600, 2000, 2000]) {
      const before = (await scene.requestsFor(NoteType)).length;
      const nack = stream.push(...bad);
      await stream.push(MemoType, 'v1', [memo('m', '1')]);
      await scene.advance(delayMs - 1);
      t.equal((await scene.requestsFor(NoteType)).length, before, `silent for ${delayMs} ms`);
      await scene.advance(1);
      t.ok((await nack).errorDetail);
    }
    t.strictSame(a.take(), ['RESOURCE_INVALID']);
    t.equal(scene.warnings.filter(warning => warning.includes('text is bad')).length, 1);

    const ack = await stream.push(NoteType, 'v2', [note('a', '2')]);
    t.equal(ack.errorDetail, null, 'the fix is ACKed at once');
  },
);

inSotw(t, 'a delayed NACK never follows the ACK of a later response', async (t, scene) => {
  await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', 'bad')]);
  scene.stream.send(NoteType, 'v1', [note('a', 'bad')]);
  const ack = await scene.stream.push(NoteType, 'v2', [note('a', '2')]);
  await scene.advance(5000);
  t.equal((await scene.requestsFor(NoteType)).at(-1), ack);
});

inDelta(t, 'a name both sent and removed is NACKed', async (t, scene) => {
  const [a] = await scene.subscribe(NoteType, 'a');
  await scene.stream.push(NoteType, 'v1', [note('a', '1')]);
  const nack = await scene.stream.push(NoteType, 'v2', [note('a', '2')], {
    removedResources: ['a'],
  });
  t.match(nack.errorDetail.message, '"a"');
  t.strictSame(a.take(), ['a=1', 'a=2'], 'it is not removed');
});

inBoth(t, 'text from the control plane stays text in errors and logs', async (t, scene) => {
  const hostile = 'x\n\u001b[31mforged\u202e';
  const [all] = await scene.subscribe(NoteType, '*');
  const [m] = await scene.subscribe(MemoType, 'm');
  await scene.stream.push(NoteType, hostile, [note(hostile, `bad${hostile}`)]);
  await scene.stream.push(MemoType, 'v1', [], { errors: { m: { code: 7, message: hostile } } });
  const texts = [...scene.warnings, ...[...all.errors, ...m.errors].map(error => error.message)];
  t.ok(texts.filter(text => text.includes('forged')).length >= 3);
  for (const character of '\n\u001b\u202e') t.notOk(texts.join('').includes(character));
});
