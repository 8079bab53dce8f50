'use strict';

// Where a sidecar's answer is not the obvious one. The expectations follow linkerd2-proxy v2.359.0.
const { once } = require('node:events');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const L = require('../support/linkerd');
const { ORDERS, inTurn, pathOf, route, rule, startRouting } = require('../support/linkerd-routing');

const rules = (...list) => ({ policy: { routes: [route(list)] } });
const at = (prefix, fields) => rule('blue', { matches: [{ path: { prefix } }], ...fields });
const UNSUPPORTED = { code: 'UNSUPPORTED_ACTION' };
const same = bytes => bytes;

t.test("a policy's regexes mean what they do in Rust", async t => {
  const cases = [
    ['/a|/a/b', ['/a'], ['/a/b']],
    ['/b.*?', ['/b'], ['/bb']],
    ['(?x) /c  /d # a comment\n /[e f]', ['/c/d/e', '/c/d/f'], ['/c/d']],
    ['/(?x: g h )i j?', [], ['/ghi']],
    ['/k/**', ['/k', '/k//'], ['/k/x']],
    ['/(l|m){2}+', ['/lmml'], ['/lml']],
    ['/\\u006e\\u{6f}(?<name>[]p])(?-u:q)', ['/nopq', '/no]q'], ['/noq']],
  ];
  const list = cases.map(([regex]) => rule('red', { matches: [{ path: { regex } }] }));
  const word = rule('red', { matches: [{ queryParams: [{ name: 'q', regex: '\\w+' }] }] });
  const { who, warnings } = await startRouting(t, ['blue', 'red'], rules(at('/'), word, ...list));
  for (const [regex, matched, missed] of cases) {
    for (const path of matched) t.equal(await who(path), 'red', `${regex} takes ${path}`);
    for (const path of missed) t.equal(await who(path), 'blue', `${regex} leaves ${path}`);
  }
  t.equal(await who('/?q=caf%C3%A9'), 'red');
  t.equal(await who('/?q=a-b'), 'blue');
  t.strictSame(warnings, []);
});

t.test('a rule that we cannot follow fails its own requests, and no others', async t => {
  const close = { requestHeaderModifier: { set: L.headers({ Connection: 'close' }) } };
  const given = rules(
    at('/'),
    at('/framed', { filters: [close] }),
    rule('blue', { matches: [{ path: { regex: '/set/[a-z&&[^x]]' } }] }),
    rule('blue', { matches: [{ headers: [{ name: 'x-key', regex: '(hunter2' }] }] }),
    rule('blue', { matches: [{ headers: [{ name: 'x-word', regex: '\\<a' }] }] }),
  );
  const { who, send, grpc, warnings } = await startRouting(t, ['blue'], given);
  t.equal(await who('/other'), 'blue');
  await t.rejects(send('/framed'), { ...UNSUPPORTED, message: /rules\[1\].*"connection"/ });
  await t.rejects(send('/set/a'), { ...UNSUPPORTED, message: /rules\[2\].*path\.regex/ });
  await t.rejects(send('/', { headers: { 'x-word': 'a' } }), UNSUPPORTED);
  t.equal((await grpc.failure({ path: '/framed/Get' })).code, status.INTERNAL);
  t.match(warnings.join(), /"connection".*its requests fail/);
  const { message } = await send('/', { headers: { 'x-key': 'a' } }).catch(error => error);
  t.match(message, /headers\[0\]\.regex is not a usable/);
  t.notMatch([message, ...warnings].join(), 'hunter2');
});

t.test('a filter sets the host, and an only backend needs no weight', async t => {
  const filters = [{ requestHeaderModifier: { set: L.headers({ Host: 'legacy.example' }) } }];
  const given = rules(at('/legacy', { filters }), rule(L.backends({ [pathOf('blue')]: 0 })));
  const { who, grpc, backends } = await startRouting(t, ['blue'], given);
  t.strictSame(
    [await who('/legacy'), backends.blue.lastCall.authority],
    ['blue', 'legacy.example'],
  );
  await grpc.whoAnswers({ path: '/legacy/Get' });
  t.equal(backends.blue.lastCall.authority, 'legacy.example');
  t.strictSame([await who('/'), backends.blue.lastCall.authority], ['blue', ORDERS]);
});

t.test('a profile serves without the parts that cannot be used', async t => {
  const retried = (regex, more) => ({ condition: { path: { regex } }, isRetryable: true, ...more });
  const responseClasses = [{ condition: { status: { min: 700 } } }, {}];
  const routes = [
    retried('/api/(?!admin).*'),
    retried('/static/**'),
    retried('/c|/b'),
    retried('/odd', { responseClasses, timeout: { seconds: -1 } }),
  ];
  const mesh = await startRouting(t, ['orders'], { profile: { routes } });
  const statusOf = async path => {
    mesh.backends.orders.handler = inTurn(500, 200);
    return (await mesh.send(path)).status;
  };
  for (const path of ['/static/', '/c/x', '/x/b', '/odd']) t.equal(await statusOf(path), 200, path);
  for (const path of ['/api/x', '/static/x', '/x/c']) t.equal(await statusOf(path), 500, path);
  t.match(mesh.warnings.join(), /routes\[0\]\.condition\.path\.regex .*the route is left out/);

  const retryBudget = { retryRatio: 0.2, minRetriesPerSecond: 10, ttl: L.duration(120_000) };
  mesh.setProfile({ routes: [retried('/odd')], retryBudget });
  await until(async () => (await statusOf('/odd')) === 500, 'retries to stop');
  t.match(mesh.warnings.join(), /retry_budget\.ttl .*nothing is retried/);
});

t.test('what one sidecar tells another does not reach the application', async t => {
  const { send, grpc, backends } = await startRouting(t, ['orders']);
  const headers = {
    'l5d-proxy-error': 'refused',
    'l5d-proxy-connection': 'close',
    'l5d-proxy-next': 'a',
    'l5d-own': 'a',
  };
  const l5d = all => Object.keys(all).filter(name => name.startsWith('l5d-'));
  const rpc = { ...headers, ':status': 200, 'content-type': 'application/grpc' };
  backends.orders.handler = inTurn(
    (_, response) => response.writeHead(502, headers).end(),
    (_, { stream }) => stream.respond({ ...rpc, 'grpc-status': 14 }, { endStream: true }),
    (_, { stream }) => stream.respond(rpc),
  );
  t.strictSame(l5d((await send()).headers), ['l5d-own']);
  t.strictSame(l5d((await grpc.failure()).trailers), ['l5d-own']);
  const call = grpc.client.makeServerStreamRequest('/a/b', same, same, Buffer.alloc(0));
  const [metadata] = await once(call, 'metadata');
  call.on('error', () => {}).cancel();
  t.strictSame(l5d(metadata.getMap()), ['l5d-own']);
});

t.test('a request that asks its sidecar for what we cannot do is not sent', async t => {
  const given = rules(at('/'), at('/allowed', { allowL5dRequestHeaders: true }));
  const { who, send, grpc, backends } = await startRouting(t, ['blue'], given);
  const [identity, timeout] = [{ 'l5d-require-id': L.identityOf('a') }, { 'l5d-timeout': '1s' }];
  await t.rejects(send('/', { headers: identity }), { ...UNSUPPORTED, message: /l5d-require-id/ });
  await t.rejects(send('/allowed', { headers: timeout }), UNSUPPORTED);
  t.match((await grpc.failure({ metadata: identity })).details, /l5d-require-id/);
  t.equal(backends.blue.calls.length, 0);
  t.equal(await who('/', { headers: timeout }), 'blue', 'a sidecar would pass this one on');
  t.equal(await who('/allowed'), 'blue');
});

t.test('the timeouts of a gRPC call count from where they do in a sidecar', async t => {
  const clock = new ManualClock();
  const second = L.duration(1000);
  const retry = { maxRetries: 1, maxRequestBytes: 100, conditions: {}, timeout: second };
  const given = rules(
    at('/response', { timeouts: { response: second } }),
    at('/idle', { timeouts: { idle: second } }),
    at('/retry', { retry }),
  );
  const { grpc, backends, setProfile, client } = await startRouting(t, ['blue', 'orders'], {
    ...given,
    clock,
  });
  const streams = [];
  for (const backend of Object.values(backends)) {
    backend.handler = (_, { stream }) => streams.push(stream);
  }
  const respond = stream => stream.respond({ ':status': 200, 'content-type': 'application/grpc' });
  /** A call whose request has reached the backend, `uploadMs` after its first message. */
  const open = async (path, uploadMs = 0) => {
    streams.length = 0;
    const call = grpc.client.makeBidiStreamRequest(path, same, same).on('error', () => {});
    t.teardown(() => call.cancel());
    const ended = new Promise(resolve => call.on('status', resolve));
    await new Promise(resolve => call.write(Buffer.from('a'), resolve));
    await until(() => grpc.state === 'READY');
    clock.advance(uploadMs);
    call.end();
    await until(() => streams.length > 0, 'the request');
    return Object.assign(call, { ended });
  };
  const hears = async (call, afterMs) => {
    clock.advance(afterMs);
    streams.at(-1).write(L.frame(Buffer.from('b')));
    await once(call, 'data');
  };

  let call = await open('/response/Get', 1500);
  respond(streams[0]);
  await hears(call, 999);
  clock.advance(1);
  t.match(await call.ended, { code: status.DEADLINE_EXCEEDED, details: /route's timeout/ });

  call = await open('/idle/Get');
  respond(streams[0]);
  for (let i = 0; i < 3; i++) await hears(call, 900);
  clock.advance(1000);
  t.match(await call.ended, { code: status.DEADLINE_EXCEEDED, details: /idle timeout/ });

  call = await open('/retry/Get');
  clock.advance(1000);
  await until(() => streams.length === 2, 'a second attempt');
  clock.advance(2000);
  respond(streams[1]);
  await t.resolves(hears(call, 0), 'the last attempt has no timeout');

  setProfile({ routes: [{ condition: { path: { regex: '.*' } }, timeout: second }] });
  await until(async () => (await client.ready(ORDERS)).clusters.has(ORDERS), 'the profile');
  call = await open('/a/b');
  respond(streams[0]);
  await hears(call, 0);
  await t.resolves(hears(call, 2000), "a profile's timeout ends with the response's headers");
  call = await open('/a/b');
  clock.advance(1000);
  t.equal((await call.ended).code, status.DEADLINE_EXCEEDED);
});
