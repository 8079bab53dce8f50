const path = require('node:path');
const { mkdtempSync, rmSync } = require('node:fs');
const { tmpdir } = require('node:os');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ControlPlane, ManualClock, cluster, service, withTtl } = require('xds-mesh/testing');
const { openStream } = require('./raw-client');

const [LDS, RDS, CDS, EDS] = service('any', []).map(resource => resource['@type']);
const changed = name => cluster(name, { connect_timeout: '3s' });
const namesOf = responses => responses.map(({ names }) => names);
const changesOf = responses => responses.map(({ names, removed }) => [names, removed]);

async function start(t, apiType, options) {
  const controlPlane = await ControlPlane.start(options);
  t.teardown(() => controlPlane.close());
  return { controlPlane, stream: openStream(t, controlPlane, apiType) };
}

for (const apiType of ['GRPC', 'DELTA_GRPC']) {
  t.test(apiType, async t => {
    t.test('a push waits for every subscriber, and reports a NACK', async t => {
      const { controlPlane, stream } = await start(t, apiType);
      const other = openStream(t, controlPlane, apiType);
      t.same((await controlPlane.push(cluster('a'))).replies, [], 'nobody is subscribed yet');
      for (const each of [stream, other]) await each.ask({ typeUrl: CDS });

      let result;
      const pushed = controlPlane.push(changed('a')).then(value => (result = value));
      await stream.ask({ typeUrl: CDS, responseNonce: (await stream.next()).nonce });
      t.equal(result, undefined, 'one ACK of two is not enough');

      const errorDetail = { code: 3, message: 'no thanks' };
      const nack = { typeUrl: CDS, responseNonce: (await other.next()).nonce, errorDetail };
      t.same(await other.ask(nack), [], 'a NACK is not answered');
      await pushed;
      t.same(result.errorDetail, errorDetail);
      t.equal(result.replies.length, 2);
    });

    t.test('a push does not wait for a client that has gone', async t => {
      for (const leave of [
        ({ stream }) => stream.cancel(),
        ({ controlPlane }) => controlPlane.endStreams(),
        ({ controlPlane }) => controlPlane.stop(),
      ]) {
        const mesh = await start(t, apiType);
        await mesh.stream.ask({ typeUrl: CDS });
        const pushed = mesh.controlPlane.push(cluster('a'));
        await leave(mesh);
        t.same((await pushed).replies, []);
        t.equal(mesh.controlPlane.streamCount, 0);
      }
    });

    t.test('replace makes before it breaks, and skips what is unchanged', async t => {
      const { controlPlane, stream } = await start(t, apiType);
      await controlPlane.push(service('old', []), cluster('kept'));
      for (const typeUrl of [RDS, LDS, EDS, CDS]) await stream.ask({ typeUrl });

      controlPlane.replace(service('new', []), cluster('kept'));
      const responses = await stream.drain();
      t.same(
        responses.map(({ typeUrl }) => typeUrl),
        [CDS, EDS, LDS, RDS, LDS, RDS, CDS, EDS],
      );
      const clusters = changesOf(responses.filter(({ typeUrl }) => typeUrl === CDS));
      // prettier-ignore
      t.same(clusters, apiType === 'GRPC'
        ? [[['old', 'kept', 'new'], []], [['kept', 'new'], []]]
        : [[['new'], []], [[], ['old']]]);

      await controlPlane.replace(service('new', []), cluster('kept'));
      t.same(await stream.drain(), []);
    });

    t.test('heartbeats renew only what has a TTL, at the version the client holds', async t => {
      const clock = new ManualClock();
      const { controlPlane, stream } = await start(t, apiType, { clock, heartbeatMs: 500 });
      await controlPlane.push(withTtl(cluster('a'), 1250), cluster('b'));
      const names = ['a', 'b'];
      const request = { typeUrl: CDS, resourceNames: names, resourceNamesSubscribe: names };
      const [first] = await stream.ask(request);
      t.same(
        first.resources.map(({ ttlMs }) => ttlMs),
        [1250, undefined],
      );

      await controlPlane.push(withTtl(cluster('unwatched'), 1000));
      clock.advance(1000);
      const beats = await stream.drain();
      t.same(namesOf(beats), [['a'], ['a']]);
      t.same(beats[1].resources, [{ ...first.resources[0], bytes: undefined }]);
      t.equal(beats[1].version, first.version);

      controlPlane.setHeartbeats(undefined);
      t.equal(clock.pending, 0);
      controlPlane.heartbeat();
      t.same(namesOf(await stream.drain()), [['a']], 'one can be sent on demand');
    });

    t.test('a restart keeps the address and the resources', async t => {
      const directory = mkdtempSync(path.join(tmpdir(), 'xds-'));
      for (const options of [{}, { path: path.join(directory, 'ads.sock') }]) {
        const { controlPlane, stream } = await start(t, apiType, options);
        const { address } = controlPlane;
        await controlPlane.push(cluster('a'));
        await stream.ask({ typeUrl: CDS });
        await controlPlane.stop();
        t.not((await stream.status).code, status.OK);
        await controlPlane.push(cluster('b'));
        await controlPlane.restart();
        t.equal(controlPlane.address, address);
        const again = openStream(t, controlPlane, apiType);
        t.same(namesOf(await again.ask({ typeUrl: CDS })), [['a', 'b']]);
        await controlPlane.close();
      }
      rmSync(directory, { recursive: true });
    });

    t.test('a malformed request ends its own stream and no other', async t => {
      const { controlPlane, stream } = await start(t, apiType);
      for (const request of [Buffer.from([0x0a, 0xff]), {}]) {
        const broken = openStream(t, controlPlane, apiType);
        broken.send(request);
        t.match(await broken.status, { code: status.INVALID_ARGUMENT, details: /bad discovery/ });
      }
      t.equal((await stream.ask({ typeUrl: CDS })).length, 1);
    });
  });
}

t.test('State of the World: an empty list is a wildcard until something is named', async t => {
  const { controlPlane, stream } = await start(t, 'GRPC');
  await controlPlane.push(cluster('a'), cluster('b'));
  let responseNonce;
  const want = async resourceNames => {
    const responses = await stream.ask({ typeUrl: CDS, resourceNames, responseNonce });
    responseNonce = responses[0]?.nonce ?? responseNonce;
    return namesOf(responses);
  };
  t.same(await want([]), [['a', 'b']]);
  t.same(await want([]), [], 'an ACK is not answered');
  t.same(await want(['a']), [['a']]);
  t.same(await want([]), []);
  t.same(controlPlane.subscriptions(CDS), []);
  t.same(await want(['*']), [['a', 'b']]);
  t.same(await want(['*', 'b']), [['a', 'b']], 'a newly named resource is sent again');
  t.same(controlPlane.subscriptions({ typeUrl: CDS }), ['*', 'b']);
});

t.test('State of the World: a request with a stale nonce changes no subscription', async t => {
  const { controlPlane, stream } = await start(t, 'GRPC');
  await controlPlane.push(cluster('a'), cluster('b'));
  const [stale] = await stream.ask({ typeUrl: CDS, resourceNames: ['a'] });
  const pushes = [controlPlane.push(changed('a')), controlPlane.push(cluster('a'))];
  const [, latest] = await stream.drain();
  const request = { typeUrl: CDS, resourceNames: ['a', 'b'] };
  t.same(await stream.ask({ ...request, responseNonce: stale.nonce }), []);
  t.same(namesOf(await stream.ask({ ...request, responseNonce: latest.nonce })), [['a', 'b']]);
  for (const push of pushes) t.equal((await push).replies.length, 1, 'the last ACK settles both');
});

t.test('Delta: a new stream gets only what differs from its initial versions', async t => {
  const { controlPlane, stream } = await start(t, 'DELTA_GRPC');
  await controlPlane.push(['same', 'edited', 'gone'].map(name => cluster(name)));
  const [{ resources }] = await stream.ask({ typeUrl: CDS });
  const initialResourceVersions = Object.fromEntries(resources.map(r => [r.name, r.version]));

  const successor = await start(t, 'DELTA_GRPC');
  await successor.controlPlane.push(changed('edited'), cluster('same'), cluster('new'));
  const request = { typeUrl: CDS, resourceNamesSubscribe: ['*'], initialResourceVersions };
  t.same(changesOf(await successor.stream.ask(request)), [[['edited', 'new'], ['gone']]]);
});

t.test('Delta: names add to a wildcard, and dropping one under it is answered', async t => {
  const { controlPlane, stream } = await start(t, 'DELTA_GRPC');
  await controlPlane.push(cluster('a'), cluster('b'));
  const ask = async (resourceNamesSubscribe, resourceNamesUnsubscribe) =>
    changesOf(await stream.ask({ typeUrl: CDS, resourceNamesSubscribe, resourceNamesUnsubscribe }));
  t.same(await ask([]), [[['a', 'b'], []]]);
  t.same(await ask(['a', 'b', 'missing']), [[['a', 'b'], []]]);
  t.same(await ask([], ['b', 'missing']), [[['b'], ['missing']]]);
  t.same(await ask([], ['*']), []);
  controlPlane.remove(cluster('b'), { typeUrl: CDS, name: 'a' });
  t.same(changesOf(await stream.drain()), [[[], ['a']]]);
});

t.test('Delta: reportMissing says at once that a name does not exist', async t => {
  const { stream } = await start(t, 'DELTA_GRPC', { reportMissing: true });
  const responses = await stream.ask({ typeUrl: CDS, resourceNamesSubscribe: ['a'] });
  t.same(changesOf(responses), [[[], ['a']]]);
});

t.test('raw bytes of any type are served as they are', async t => {
  const { controlPlane, stream } = await start(t, 'DELTA_GRPC');
  const raw = { typeUrl: 'example.com/Flag', name: '__proto__', bytes: Buffer.from([0xff, 1]) };
  await controlPlane.push(withTtl(raw, 2000));
  const [{ resources }] = await stream.ask({ typeUrl: raw.typeUrl });
  t.match(resources, [{ name: '__proto__', ttlMs: 2000 }]);
  t.same(resources[0].bytes, raw.bytes);
});

t.test('a push with a mistake names it, and serves nothing', async t => {
  const { controlPlane, stream } = await start(t, 'GRPC');
  for (const [resource, message] of [
    [cluster('b', { lb_polcy: 'RANDOM' }), /Cluster "b": lb_polcy is not a known field/],
    [{ '@type': 'example.com/Flag', name: 'b' }, /pass { typeUrl, name, bytes }/],
    [{ '@type': CDS }, /has no name/],
    [{ typeUrl: CDS, name: 'b', bytes: 'text' }, /bytes must be a Uint8Array/],
    [undefined, /a resource is an object/],
  ]) {
    await t.rejects(controlPlane.push(cluster('a'), resource), message);
  }
  t.same(namesOf(await stream.ask({ typeUrl: CDS })), [[]]);
});

t.test('a test can wait for subscriptions and requests', async t => {
  const { controlPlane, stream } = await start(t, 'DELTA_GRPC');
  const subscribed = controlPlane.waitForSubscription(CDS, 'a');
  stream.send({ typeUrl: CDS, node: { id: 'me' }, resourceNamesSubscribe: ['a'] });
  await subscribed;
  t.match(await controlPlane.waitForRequest(({ node }) => node), {
    node: { id: 'me' },
    subscribe: ['a'],
  });

  const next = controlPlane.nextRequest();
  stream.send({ typeUrl: CDS, resourceNamesUnsubscribe: ['a'] });
  await controlPlane.waitForUnsubscription(CDS, 'a');
  t.same((await next).unsubscribe, ['a']);

  const abort = new AbortController();
  const aborted = controlPlane.nextRequest(() => false, { signal: abort.signal });
  abort.abort(new Error('enough'));
  await t.rejects(aborted, /enough/);
  const abandoned = t.rejects(controlPlane.waitForSubscription(CDS, 'never'), /is closed/);
  await controlPlane.close();
  await abandoned;
  await t.rejects(controlPlane.restart(), /is closed/);
});

t.test('only the latest 1,000 requests are kept', async t => {
  const { controlPlane, stream } = await start(t, 'DELTA_GRPC');
  for (let i = 1; i <= 1005; i++) stream.send({ typeUrl: CDS, resourceNamesSubscribe: [`${i}`] });
  await controlPlane.waitForSubscription(CDS, '1005');
  t.equal(controlPlane.requests.length, 1000);
  t.same(controlPlane.requests[0].subscribe, ['6']);
});

t.test('a variant that is not served is UNIMPLEMENTED, and a port in use is named', async t => {
  const { controlPlane, stream } = await start(t, 'GRPC', { apiTypes: ['DELTA_GRPC'] });
  t.equal((await stream.status).code, status.UNIMPLEMENTED);
  await t.rejects(ControlPlane.start({ port: controlPlane.port }), {
    message: `cannot listen on ${controlPlane.address}`,
  });
});
