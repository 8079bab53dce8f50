'use strict';

const { PassThrough } = require('node:stream');
const t = require('tap');
const { cluster, endpoints } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { URL, script, startOrders, track } = require('../../support/forwarding');
const { startHttpBackend } = require('../../support/http');

async function startMirrored(t, handler, { action, ...options } = {}) {
  const shadow = await startHttpBackend(t, 'shadow', handler);
  const mesh = await startOrders(t, {
    action: { request_mirror_policies: [{ cluster: 'shadow' }], ...action },
    more: [cluster('shadow'), endpoints('shadow', [shadow])],
    ...options,
  });
  return { ...mesh, shadow };
}

const silent = () => {};

t.test('a mirror gets one copy of a request, however often that is retried', async t => {
  const { backend, echo, shadow } = await startMirrored(t, undefined, {
    action: { retry_policy: { retry_on: '5xx' } },
  });
  script(backend, 503);
  t.equal((await echo(`${URL}a?b`, { method: 'PUT', body: 'hello' })).backend, 'blue');
  await until(() => shadow.requests[0]?.body);
  t.equal(shadow.requests.length, 1);
  t.has(shadow.requests[0], {
    method: 'PUT',
    url: '/a?b',
    body: 'hello',
    headers: { host: 'orders-shadow', 'x-envoy-internal': 'true' },
  });
});

t.test('a mirror that hangs, resets or is down does not touch the request', async t => {
  const { backend, shadow, whoAnswers } = await startMirrored(t, silent);
  script(backend);
  t.equal(await whoAnswers(URL), 'blue');
  await until(() => shadow.requests.length === 1);
  shadow.handler = req => req.socket.destroy();
  t.equal(await whoAnswers(URL), 'blue');
  await until(() => shadow.requests.length === 2);
  shadow.close();
  t.equal(await whoAnswers(URL), 'blue');
});

t.test('a body over the limit is sent, but not mirrored', async t => {
  const { backend, echo, shadow } = await startMirrored(t, undefined, {
    dispatcher: { maxRetryBodyBytes: 5 },
  });
  script(backend);
  for (const body of ['sixsix', 'five5']) {
    t.equal((await echo(URL, { method: 'POST', body })).body, body);
  }
  await until(() => shadow.requests[0]?.body);
  t.same(
    shadow.requests.map(({ body }) => body),
    ['five5'],
  );
});

t.test('unanswered mirrors hold 32 MiB at most, and only until the route’s timeout', async t => {
  const { backend, clock, shadow, whoAnswers } = await startMirrored(t, req => req.resume(), {
    manualClock: true,
  });
  backend.handler = (req, res) => req.resume().on('end', () => res.end());
  const init = { method: 'POST', body: Buffer.alloc(1024 * 1024) };
  for (let i = 0; i < 40; i++) await whoAnswers(URL, init);
  await until(() => shadow.requests.length >= 31);
  t.equal(shadow.requests.length, 31);
  clock.advance(15_000);
  await until(() => shadow.sockets.size === 0);
  await whoAnswers(URL, init);
  await until(() => shadow.requests.length === 32);
});

t.test('an abort ends the mirrors too, and an unfinished body is never mirrored', async t => {
  const { held, send, shadow } = await startMirrored(t, silent);
  const abort = new AbortController();
  const body = new PassThrough();
  body.write('part');
  track(send({ method: 'POST', body, duplex: 'half', signal: abort.signal }));
  await held(1);
  track(send({ signal: abort.signal }));
  await until(() => shadow.requests.length > 0);
  const [socket] = shadow.sockets;
  abort.abort();
  await until(() => socket.destroyed);
  t.same(
    shadow.requests.map(({ method }) => method),
    ['GET'],
  );
});

t.test('closing does not wait for a mirror’s answer', async t => {
  const { backend, dispatcher, shadow, whoAnswers } = await startMirrored(t, silent, {
    action: { timeout: '0s' },
  });
  script(backend);
  await whoAnswers(URL);
  await until(() => shadow.requests.length === 1);
  await dispatcher.close();
  await until(() => shadow.sockets.size === 0);
  t.equal(shadow.requests.length, 1);
});
