'use strict';

const t = require('tap');
const { request } = require('undici');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient, register } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { createCaller, until } = require('../support/caller');
const L = require('../support/linkerd');
const { seededRandom } = require('../support/mesh');

const ORDERS = 'orders.shop.svc.cluster.local:8080';
const backoff = { minBackoff: L.duration(1000), maxBackoff: L.duration(4000) };
const consecutive = (maxFailures, more) => ({
  consecutiveFailures: { maxFailures, backoff: { ...backoff, ...more } },
});
const unified = {
  unified: { successRateThreshold: 0.8, decay: L.duration(10_000), minRequests: 5, backoff },
};
const penalties = {
  penaltyPeakEwma: {
    defaultRtt: L.duration(30),
    decay: L.duration(10_000),
    penalty: L.duration(5000),
    maxRetryAfter: L.duration(20_000),
  },
};
/** As HTTP and as gRPC. */
const ANSWERS = { failure: [500, 13], limited: [429, 8], notFound: [404, 5] };

/** A backend's `answer` and `retryAfter` say how it fails. With `holds`, it adds to `held` instead. */
function handle(backend, response, { headers }) {
  const isGrpc = headers['content-type'] === 'application/grpc';
  const respond = () => {
    const [status, code] = ANSWERS[backend.answer] ?? [200, 0];
    const { retryAfter } = backend;
    if (!isGrpc) {
      return response.writeHead(status, retryAfter && { 'retry-after': retryAfter }).end('done');
    }
    response.setHeader('content-type', 'application/grpc');
    const pushback = retryAfter && { 'grpc-retry-pushback-ms': retryAfter * 1000 };
    response.addTrailers({ 'grpc-status': code, ...pushback });
    response.end(L.frame(Buffer.from('done')));
  };
  if (backend.holds) backend.held.push(respond);
  else respond();
}

async function start(t, protocol, count, { load, failureAccrual } = {}) {
  const linkerd = await L.startLinkerd(t, { tls: false });
  const backends = [];
  for (let i = 0; i < count; i++) {
    const backend = await linkerd.startBackend(`b${i}`, { mode: 'unmeshed' });
    backend.held = [];
    backend.handler = (_, response, call) => handle(backend, response, call);
    backends.push(backend);
  }
  const setPolicy = accrual => {
    const balanced = L.balanced(ORDERS, load);
    // Otherwise a call would wait for an ejected endpoint to return.
    balanced.backend.queue.failfastTimeout = L.duration(0);
    const backends = { firstAvailable: { backends: [balanced] } };
    const rules = [{ matches: [{ path: { prefix: '/' } }], backends }];
    const routes = [{ metadata: L.byDefault('http'), rules }];
    linkerd.outbound.set(ORDERS, L.outboundPolicy(ORDERS, { routes, failureAccrual: accrual }));
  };
  setPolicy(failureAccrual);
  linkerd.setEndpoints(ORDERS, backends);
  const clock = new ManualClock();
  const env = linkerd.env({ controllers: ['destination', 'policy'] });
  const client = new LinkerdClient({ env, clock, random: seededRandom(7) });
  t.teardown(() => client.close());

  /** Resolves with the reason, if the call was refused before it reached a backend. */
  let call;
  let caller;
  if (protocol === 'gRPC') {
    register({ client });
    caller = createCaller(t, `linkerd:///${ORDERS}`);
    call = () => caller.call().then(({ code, details }) => (code === 0 ? '' : details));
  } else {
    const dispatcher = new MeshDispatcher({ client });
    t.teardown(() => dispatcher.destroy());
    call = () =>
      request(`http://${ORDERS}/`, { dispatcher }).then(
        ({ body }) => body.text().then(() => ''),
        error => error.message,
      );
  }
  /** How many of `total` calls, one after another, each backend got. */
  const spread = async total => {
    const before = backends.map(({ calls }) => calls.length);
    for (let i = 0; i < total; i++) await call();
    return backends.map(({ calls }, i) => calls.length - before[i]);
  };
  /** Calls until `backend` has had `total` more. */
  const send = (backend, total) => {
    const goal = backend.calls.length + total;
    return until(() => call().then(() => backend.calls.length >= goal));
  };
  for (const backend of backends) await send(backend, 1);
  return { linkerd, clock, backends, call, caller, spread, send, setPolicy };
}

for (const protocol of ['gRPC', 'HTTP']) {
  t.test(`${protocol}: a slow endpoint is avoided until its latency is forgotten`, async t => {
    const { clock, backends, spread, send } = await start(t, protocol, 2);
    const [slow] = backends;
    const { handler } = slow;
    slow.handler = (...args) => (clock.advance(500), handler(...args));
    await send(slow, 1);
    slow.handler = handler;
    t.same(await spread(20), [0, 20]);

    // The other now takes 100 ms, and 500 ms decays below that in 10 s × ln 5, or 16.1 s.
    backends[1].handler = (...args) => (clock.advance(100), handler(...args));
    t.same(await spread(155), [0, 155]);
    t.ok((await spread(10))[0] > 0);
  });

  t.test(`${protocol}: an endpoint with an unanswered request is passed over`, async t => {
    const { backends, call, spread } = await start(t, protocol, 2);
    for (const backend of backends) backend.holds = true;
    const waiting = call();
    const busy = await until(() => backends.find(({ held }) => held.length));
    for (const backend of backends) backend.holds = false;
    t.equal((await spread(20))[backends.indexOf(busy)], 0);
    busy.held[0]();
    await waiting;
    t.ok((await spread(20))[backends.indexOf(busy)] > 0);
  });

  t.test(`${protocol}: only the penalty variant avoids an endpoint that fails fast`, async t => {
    for (const answer of ['failure', 'limited', 'notFound']) {
      for (const load of [penalties, undefined]) {
        const { backends, spread, send } = await start(t, protocol, 2, { load });
        backends[0].answer = answer;
        await send(backends[0], 1);
        const isAvoided = (await spread(20))[0] === 0;
        t.equal(isAvoided, Boolean(load) && answer !== 'notFound', answer);
      }
    }
  });

  t.test(`${protocol}: Retry-After lengthens a penalty, up to its cap`, async t => {
    const { clock, backends, spread } = await start(t, protocol, 2, { load: penalties });
    Object.assign(backends[0], { answer: 'limited', retryAfter: 3600 });
    backends[1].answer = 'limited';
    await spread(2);
    // One stands at 20 s and the other is kept at 5 s, which the first reaches in 13.9 s.
    clock.advance(13_000);
    t.same(await spread(5), [0, 5]);
    clock.advance(1500);
    t.same(await spread(5), [1, 4]);
  });

  t.test(`${protocol}: failures in a row eject an endpoint, and a probe restores it`, async t => {
    const failureAccrual = consecutive(3);
    const { clock, backends, call, spread } = await start(t, protocol, 1, { failureAccrual });
    const [only] = backends;
    for (const answer of ['failure', 'failure', 'limited', 'failure', 'failure', 'notFound']) {
      only.answer = answer;
      t.same(await spread(1), [1], 'any other answer breaks the run');
    }
    only.answer = 'failure';
    t.same(await spread(5), [3]);
    t.match(await call(), /has ejected its only endpoint.*after 3 failures in a row/);

    for (const waitMs of [1000, 2000, 4000, 4000]) {
      clock.advance(waitMs - 1);
      t.same(await spread(2), [0]);
      clock.advance(1);
      t.same(await spread(3), [1], `one probe after ${waitMs} ms`);
    }

    clock.advance(4000);
    Object.assign(only, { answer: undefined, holds: true });
    const burst = [call(), call(), call()];
    await until(() => only.held.length);
    only.holds = false;
    only.held[0]();
    const refusals = (await Promise.all(burst)).filter(Boolean);
    t.equal(refusals.length, 2, 'a burst has one probe');
    t.same(await spread(5), [5]);
    if (protocol === 'gRPC') t.equal(only.connections, 1, 'its connection was kept');
  });

  t.test(`${protocol}: others take an ejected endpoint's share, until none is left`, async t => {
    const mesh = await start(t, protocol, 3, { failureAccrual: consecutive(2) });
    const { linkerd, backends, call, spread, send, setPolicy } = mesh;
    backends[0].answer = 'failure';
    await send(backends[0], 2);
    linkerd.setEndpoints(ORDERS, [
      ...backends,
      await linkerd.startBackend('new', { mode: 'unmeshed' }),
    ]);
    t.equal((await spread(30))[0], 0);
    linkerd.setEndpoints(ORDERS, backends);
    for (const backend of backends) backend.answer = 'failure';
    await until(async () => /ejected all 3 of its endpoints/.test(await call()));

    setPolicy(undefined);
    await send(backends[0], 5);
    t.pass('all return once the policy has no failure accrual');
  });

  t.test(`${protocol}: a probe that never ends gives way to another`, async t => {
    const failureAccrual = consecutive(1);
    const { clock, backends, call, spread } = await start(t, protocol, 1, { failureAccrual });
    const [only] = backends;
    only.answer = 'failure';
    await call();
    clock.advance(1000);
    only.holds = true;
    const stuck = call();
    await until(() => only.held.length);
    Object.assign(only, { answer: undefined, holds: false });
    clock.advance(4000);
    t.same(await spread(3), [3]);
    only.answer = 'failure';
    only.held[0]();
    await stuck;
    t.same(await spread(1), [1], 'its late failure is not counted');
  });

  t.test(`${protocol}: the backoff respects Retry-After when asked to`, async t => {
    const failureAccrual = consecutive(1, { respectRetryAfterHint: true });
    const { clock, backends, call, spread } = await start(t, protocol, 1, { failureAccrual });
    const { handler } = backends[0];
    Object.assign(backends[0], { answer: 'failure', retryAfter: 3 });
    if (protocol === 'HTTP') {
      backends[0].handler = (_, response) => response.writeHead(503, { 'retry-after': 3 }).end();
    }
    await call();
    Object.assign(backends[0], { handler, answer: undefined });
    clock.advance(2999);
    t.same(await spread(1), [0]);
    clock.advance(1);
    t.same(await spread(2), [2]);
  });

  t.test(`${protocol}: unified accrual ejects below a success rate, 429s included`, async t => {
    const { clock, backends, call, spread } = await start(t, protocol, 1, {
      failureAccrual: unified,
    });
    const [only] = backends;
    clock.advance(10_000);
    only.answer = 'limited';
    t.same(await spread(4), [4], 'too few to judge');
    clock.advance(10_000);
    only.answer = undefined;
    t.same(await spread(8), [8], 'those have left the window');
    only.answer = 'limited';
    t.same(await spread(5), [3], '8 of 10 is enough, and 8 of 11 is not');
    t.match(await call(), 'after 3 of 11 requests failed');
    clock.advance(1000);
    t.same(await spread(3), [1], 'a limited probe fails');
  });
}

t.test('a probe that its caller cancels leaves its place to the next call', async t => {
  const mesh = await start(t, 'gRPC', 1, { failureAccrual: consecutive(1) });
  const [only] = mesh.backends;
  only.answer = 'failure';
  await mesh.call();
  mesh.clock.advance(1000);
  Object.assign(only, { answer: undefined, holds: true });
  const probe = mesh.caller.call();
  await until(() => only.held.length);
  probe.cancel();
  await probe;
  only.holds = false;
  await mesh.send(only, 1);
  t.same(await mesh.spread(3), [3]);
});

t.test('a long stream that answered at once does not make its endpoint slow', async t => {
  const { clock, backends, caller, spread } = await start(t, 'gRPC', 2);
  const handlers = backends.map(({ handler }) => handler);
  let open;
  for (const backend of backends) {
    backend.handler = (_, response) => {
      open = response.setHeader('content-type', 'application/grpc') ?? response;
      response.write(L.frame(Buffer.from('first')));
    };
  }
  const stream = caller.client.makeServerStreamRequest('/a.B/C', Buffer.from, String, '');
  await new Promise(resolve => stream.once('data', resolve));
  backends.forEach((backend, i) => (backend.handler = handlers[i]));
  clock.advance(60_000);
  open.addTrailers({ 'grpc-status': 0 });
  open.end();
  await new Promise(resolve => stream.once('status', resolve));
  t.ok((await spread(30)).every(count => count > 0));
});
