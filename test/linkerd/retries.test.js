'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { PassThrough, Readable } = require('node:stream');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const L = require('../support/linkerd');
const routing = require('../support/linkerd-routing');

const { ORDERS, grpcStatus, inTurn, route, rule, startRouting } = routing;
const backoff = { minBackoff: L.duration(1), maxBackoff: L.duration(5), jitterRatio: 1 };
const retry = fields => ({
  maxRetries: 2,
  maxRequestBytes: 10,
  conditions: { statusRanges: [{ start: 502, end: 504 }] },
  backoff,
  ...fields,
});
const never = () => {};
const stalls = (_, response) => response.write('part');
const TIMEOUT = { code: 'UPSTREAM_TIMEOUT' };

/** `attempts` counts what the backend has had since it was last asked. */
async function start(t, given) {
  const mesh = await startRouting(t, ['orders'], given);
  const backend = mesh.backends.orders;
  const answer = (...answers) => void (backend.handler = inTurn(...answers));
  return { ...mesh, backend, answer, attempts: () => backend.calls.splice(0).length };
}
const withRule = fields => ({ policy: { routes: [route([rule('orders', fields)])] } });

t.test('no x-envoy header is added or obeyed', async t => {
  const { send, answer, backend, attempts } = await start(t, withRule({ retry: retry() }));
  answer(500, 200);
  const headers = { 'x-envoy-retry-on': '5xx' };
  const response = await send('/', { headers });
  const envoy = all => Object.keys(all).filter(name => name.startsWith('x-envoy'));
  t.strictSame(envoy(backend.lastCall.headers), ['x-envoy-retry-on'], "the caller's own passes");
  t.strictSame([response.status, attempts(), envoy(response.headers)], [500, 1, []]);
});

t.test('a route with no timeout waits for as long as it takes', async t => {
  const clock = new ManualClock();
  const { who, answer } = await start(t, { clock });
  let held;
  answer((_, response) => (held = response));
  const reply = who();
  await until(() => held);
  clock.advance(600_000);
  held.end('at last');
  t.equal(await reply, 'at last');
});

t.test("a retry that takes a new route has none of the old route's edits", async t => {
  const requestHeaderModifier = { set: L.headers({ 'x-key': 'old' }), remove: ['x-mine'] };
  const first = withRule({ retry: retry(), filters: [{ requestHeaderModifier }] });
  const { who, backends, setPolicy } = await startRouting(t, ['orders', 'green'], first);
  let held;
  backends.orders.handler = (_, response) => (held ? response.end('orders') : (held = response));
  const reply = who('/', { headers: { 'x-mine': '1' } });
  await until(() => held);
  setPolicy({ routes: [route([rule('green')])] });
  await until(async () => (await who()) === 'green');
  held.writeHead(503).end();
  t.equal(await reply, 'green');
  const { 'x-key': key, 'x-mine': mine } = backends.green.lastCall.headers;
  t.strictSame([key, mine], [undefined, '1']);
});

t.test('listed statuses are retried, within the limits of count and body', async t => {
  const { send, answer, backend, attempts } = await start(t, withRule({ retry: retry() }));
  const post = body => send('/', { method: 'POST', body });
  answer(502, 504, 200);
  t.equal((await post('0123456789')).status, 200);
  t.equal(String(backend.lastCall.body), '0123456789');
  t.equal(attempts(), 3);
  answer(503);
  t.strictSame([(await send()).status, attempts()], [503, 3]);
  t.strictSame([(await post('0123456789a')).status, attempts()], [503, 1]);
  t.strictSame([(await post(Readable.from(['01', '23']))).status, attempts()], [503, 3]);
  await Promise.all(Array.from({ length: 10 }, () => send()));
  t.equal(attempts(), 30, 'many may retry at once');
  answer(request => request.socket.destroy());
  await t.rejects(send(), { code: 'UPSTREAM_FAILED' });
  t.equal(attempts(), 1, 'a broken connection is not retried');
});

t.test('a slow attempt is retried, and the last has only the request timeout', async t => {
  const timeouts = { request: L.duration(1000) };
  const given = withRule({ timeouts, retry: retry({ timeout: L.duration(100) }) });
  const { send, answer, attempts } = await start(t, given);
  await send();
  attempts();
  answer(never);
  await t.rejects(send(), { ...TIMEOUT, message: /of 1000 ms/ });
  t.equal(attempts(), 3);
});

t.test('the request, response and idle timeouts each end a stalled exchange', async t => {
  const rules = ['request', 'response', 'idle'].map((kind, index) =>
    rule('orders', {
      matches: [{ path: { prefix: `/${kind}` } }],
      timeouts: { [kind]: L.duration(100 + index) },
    }),
  );
  const { send, grpc, answer } = await start(t, { policy: { routes: [route(rules)] } });
  answer(stalls);
  const upload = { method: 'POST', body: new PassThrough().on('error', never) };
  await t.rejects(send('/request', upload), { ...TIMEOUT, message: /of 100 ms/ });
  await t.rejects(send('/response'), { ...TIMEOUT, message: /of 101 ms/ });
  await t.rejects(send('/idle'), { ...TIMEOUT, message: /of 102 ms/ });
  answer(never);
  for (const path of ['/request/Get', '/response/Get', '/idle/Get']) {
    const failure = await grpc.failure({ path, timeoutMs: Infinity });
    t.equal(failure.code, status.DEADLINE_EXCEEDED);
  }
});

t.test('gRPC calls are retried on listed codes', async t => {
  const conditions = { unavailable: true, deadineExceeded: true };
  const rules = [rule('orders', { retry: retry({ conditions, timeout: L.duration(5000) }) })];
  const mesh = await start(t, { policy: { grpcRoutes: [route(rules)] } });
  const { grpc, send, answer, attempts } = mesh;
  const codes = [status.UNAVAILABLE, status.DEADLINE_EXCEEDED, status.INTERNAL];
  answer(...codes.map(grpcStatus));
  t.strictSame([(await grpc.failure()).code, attempts()], [status.INTERNAL, 3]);
  answer(grpcStatus(status.INTERNAL));
  t.strictSame([(await grpc.failure()).code, attempts()], [status.INTERNAL, 1]);
  answer(...codes.map(grpcStatus));
  const { headers } = await send('/a/b', { method: 'POST' });
  t.strictSame([headers['grpc-status'], attempts()], ['13', 3], 'a dispatcher speaks HTTP/2 here');
});

const retryable = (condition, fields) => ({ condition, isRetryable: true, ...fields });
const ANY = { path: { regex: '.*' } };

t.test("a profile's first matching route and response class decide a retry", async t => {
  const responseClasses = [
    { condition: { status: { min: 501, max: 501 } } },
    { condition: { any: { matches: [{ status: { min: 429 } }] } }, isFailure: true },
  ];
  const matches = [{ path: { regex: '/a/\\d+' } }, { not: { method: { registered: 3 } } }];
  const routes = [
    { condition: { path: { regex: '/a/0' } } },
    retryable({ all: { matches } }, { responseClasses }),
  ];
  const { send, answer } = await start(t, { profile: { routes } });
  const after = (first, path, options) => {
    answer(first, 200);
    return send(path, options).then(response => response.status);
  };
  t.equal(await after(500, '/a/1?b'), 200);
  t.equal(await after(429, '/a/1'), 200);
  t.equal(await after(501, '/a/1'), 501);
  t.equal(await after(500, '/a/0'), 500);
  t.equal(await after(500, '/a/1/b'), 500);
  t.equal(await after(500, '/a/1', { method: 'DELETE' }), 500);
  t.equal(await after(500, '/a/1', { method: 'PUT', body: Buffer.alloc(65_536) }), 200);
  t.equal(await after(500, '/a/1', { method: 'PUT', body: Buffer.alloc(65_537) }), 500);
});

t.test('profile retries spend what other requests have earned, and no more', async t => {
  const retryBudget = { retryRatio: 0.2, minRetriesPerSecond: 0, ttl: L.duration(60_000) };
  const mesh = await start(t, { profile: { routes: [retryable(ANY)], retryBudget } });
  const { send, grpc, answer, attempts } = mesh;
  for (let i = 0; i < 10; i++) await grpc.whoAnswers();
  attempts();
  answer(grpcStatus(status.NOT_FOUND));
  t.strictSame([(await grpc.failure()).code, attempts()], [status.NOT_FOUND, 1], 'no failure');
  answer(grpcStatus(status.UNAVAILABLE));
  t.strictSame([(await grpc.failure()).code, attempts()], [status.UNAVAILABLE, 3]);
  t.strictSame([(await grpc.failure()).code, attempts()], [status.UNAVAILABLE, 1]);
  answer(200);
  for (let i = 0; i < 15; i++) await send();
  attempts();
  answer(500);
  t.strictSame([(await send()).status, attempts()], [500, 4]);
  t.strictSame([(await send()).status, attempts()], [500, 1]);
});

t.test("a budget's reserve comes back as its window moves on", async t => {
  const clock = new ManualClock();
  const retryBudget = { retryRatio: 0, minRetriesPerSecond: 2, ttl: L.duration(2000) };
  const profile = { routes: [retryable(ANY)], retryBudget };
  const { send, answer, attempts } = await start(t, { profile, clock });
  answer(500);
  const attemptsAfter = async ms => {
    clock.advance(ms);
    let ended = false;
    const sent = send().finally(() => (ended = true));
    // Even a retry with no backoff waits for the clock to tick.
    await until(() => (clock.advance(0), ended));
    await sent;
    return attempts();
  };
  t.equal(await attemptsAfter(0), 5);
  t.equal(await attemptsAfter(1999), 1);
  t.equal(await attemptsAfter(1), 5);
});

t.test('a request that is answered before it has ended is not retried', async t => {
  const { linkerd, send } = await start(t, { profile: { routes: [retryable(ANY)] } });
  let attempts = 0;
  const server = http.createServer((_, response) => response.writeHead(500).end(`${++attempts}`));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close().closeAllConnections());
  linkerd.setEndpoints(ORDERS, [{ port: server.address().port }]);
  const body = new PassThrough().on('error', never);
  body.write('unfinished');
  t.match(await send('/', { method: 'POST', body }), { status: 500, text: /^1$/ });
});

t.test("a profile's timeout spans its attempts, and ends with the response's headers", async t => {
  const routes = [retryable(ANY, { timeout: L.duration(500) })];
  const { send, answer, backend } = await start(t, { profile: { routes } });
  let stalled;
  answer((_, response) => (stalled = response).write('first'), 500, never);
  const slow = send();
  await until(() => stalled);
  await t.rejects(send(), { ...TIMEOUT, message: /of 500 ms/ });
  t.equal(backend.calls.length, 3);
  stalled.end(' and last');
  t.equal((await slow).text, 'first and last');
});

t.test("an opaque profile's routes are ignored", async t => {
  const profile = { routes: [retryable(ANY)], opaqueProtocol: true };
  const { send, answer } = await start(t, { profile });
  answer(500, 200);
  t.equal((await send()).status, 500);
});

t.test('requests wait for an endpoint until the fail-fast timeout', async t => {
  const backend = L.balanced(ORDERS);
  const failingAfter = ms => {
    backend.backend.queue.failfastTimeout = L.duration(ms);
    return { routes: [route([rule({ firstAvailable: { backends: [backend] } })])] };
  };
  const mesh = await start(t, { policy: failingAfter(60_000) });
  const { linkerd, client, grpc, who, setPolicy } = mesh;
  const cluster = async () => [...(await client.ready(ORDERS)).clusters.values()][0];
  const empty = async () => {
    linkerd.setEndpoints(ORDERS, []);
    await until(async () =>
      (await cluster()).endpoints.priorities.flat().every(each => !each.endpoints.length),
    );
  };
  await Promise.all([who(), grpc.whoAnswers()]);
  await empty();
  const waiting = Promise.all([who(), grpc.whoAnswers()]);
  linkerd.setEndpoints(ORDERS, [mesh.backend]);
  t.strictSame(await waiting, ['orders', 'orders']);

  setPolicy(failingAfter(100));
  await until(async () => (await cluster()).cluster.failFastMs === 100);
  await empty();
  await t.rejects(who(), { code: 'NO_ENDPOINTS' });
  const failure = await grpc.failure({ timeoutMs: Infinity });
  t.match(failure, { code: status.DEADLINE_EXCEEDED, details: /no endpoints/ });
  linkerd.setEndpoints(ORDERS, [mesh.backend]);
  await grpc.untilAnswers('orders');
});
