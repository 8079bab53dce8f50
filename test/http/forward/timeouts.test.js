'use strict';

const { once } = require('node:events');
const { PassThrough } = require('node:stream');
const t = require('tap');
const { until } = require('../../support/caller');
const { URL, settle, startOrders, track } = require('../../support/forwarding');

const start = (t, options) => startOrders(t, { manualClock: true, ...options });
const EXPECTED = 'x-envoy-expected-rq-timeout-ms';

/** Checks that `tracked` fails after `ms`, and no sooner. */
async function timesOut(t, clock, tracked, ms, message) {
  clock.advance(ms - 1);
  await settle();
  t.equal(tracked.state, 'pending');
  clock.advance(1);
  t.match(await tracked.done, { code: 'UPSTREAM_TIMEOUT', message });
}

/** Sends a chunk of the response, and waits until the caller has it. */
async function trickle(res, reader) {
  res.write('more');
  await reader.read();
}

t.test('a request has 15 s by default, and its connection is closed when they are up', async t => {
  const { backend, clock, held, send } = await start(t);
  const sent = track(send());
  const { req } = await held();
  t.equal(req.headers[EXPECTED], '15000');
  await timesOut(t, clock, sent, 15_000, /cluster "orders".* route's timeout of 15000 ms/);
  t.match(sent.value.message, backend.address);
  await until(() => req.socket.destroyed);
});

t.test('requests that overlap each keep their own deadline', async t => {
  const { clock, held, send } = await start(t);
  const limits = [5000, 300, 1200, 3000, 1000, 2000];
  const sent = [];
  for (const ms of limits) {
    sent.push(track(send({ headers: { 'x-envoy-upstream-rq-timeout-ms': ms } })));
    await held(sent.length);
  }
  (await held(3)).res.end();
  await (await sent[2].done).text();
  for (const index of [1, 4, 5, 3, 0]) {
    await timesOut(t, clock, sent[index], limits[index] - clock.now(), `${limits[index]} ms`);
  }
});

t.test('the route’s timeout starts when the request is complete', async t => {
  const { clock, held, send } = await start(t, { action: { timeout: '2s' } });
  const body = new PassThrough();
  body.write('slow');
  const sent = track(send({ method: 'POST', body, duplex: 'half' }));
  const { req } = await held();
  clock.advance(60_000);
  body.end();
  await once(req.resume(), 'end');
  await timesOut(t, clock, sent, 2000, "route's timeout");
});

t.test('the route’s timeout covers the response’s body', async t => {
  const { clock, held, send } = await start(t, { action: { timeout: '2s' } });
  const sent = send();
  (await held()).res.write('part');
  await timesOut(t, clock, track((await sent).text()), 2000, "route's timeout");
});

t.test('with no route timeout, a request ends after five silent minutes', async t => {
  const { clock, held, send } = await start(t, { action: { timeout: '0s' } });
  const sent = track(send());
  t.equal((await held()).req.headers[EXPECTED], undefined);
  await timesOut(t, clock, sent, 300_000, 'idle timeout');
});

for (const [name, options] of Object.entries({
  'idle timeout': { action: { timeout: '0s', idle_timeout: '3s' } },
  'idle timeout of': { action: { timeout: '0s' }, manager: { stream_idle_timeout: '3s' } },
  per_try_idle_timeout: {
    action: { timeout: '0s', retry_policy: { retry_on: '5xx', per_try_idle_timeout: '3s' } },
  },
})) {
  t.test(`each chunk restarts the timeout of ${JSON.stringify(options)}`, async t => {
    const { clock, held, send } = await start(t, options);
    const sent = send();
    const { res } = await held();
    res.flushHeaders();
    const reader = (await sent).body.getReader();
    for (let i = 0; i < 3; i++) {
      clock.advance(2999);
      await trickle(res, reader);
    }
    await timesOut(t, clock, track(reader.read()), 3000, name);
  });
}

t.test('max_stream_duration replaces the route’s timeout, and ends even a busy stream', async t => {
  const action = { timeout: '1s', max_stream_duration: { max_stream_duration: '4s' } };
  const { clock, held, send } = await start(t, { action });
  const sent = send();
  const { res } = await held();
  res.flushHeaders();
  const reader = (await sent).body.getReader();
  clock.advance(3000);
  await trickle(res, reader);
  await timesOut(t, clock, track(reader.read()), 1000, 'max_stream_duration');
});

t.test('a slow attempt is retried within what is left of the route’s timeout', async t => {
  const { clock, held, send } = await start(t, {
    random: () => 0,
    action: {
      timeout: '3s',
      retry_policy: { retry_on: '5xx', num_retries: 5, per_try_timeout: '2s' },
    },
    virtualHost: { include_is_timeout_retry_header: true },
  });
  const sent = track(send());
  const first = (await held(1)).req;
  t.equal(first.headers[EXPECTED], '2000');
  t.equal(first.headers['x-envoy-is-timeout-retry'], undefined);
  clock.advance(2000);
  const second = (await held(2)).req;
  t.match(second.headers, { [EXPECTED]: /^1000$/, 'x-envoy-is-timeout-retry': 'true' });
  await until(() => first.socket.destroyed);
  await timesOut(t, clock, sent, 1000, "route's timeout");
});

t.test('the per-try timeout ends at the response’s headers', async t => {
  const { clock, held, send } = await start(t);
  const headers = { 'x-envoy-upstream-rq-per-try-timeout-ms': '500' };
  const unanswered = track(send({ headers }));
  await held(1);
  await timesOut(t, clock, unanswered, 500, 'per_try_timeout of 500 ms');

  const sent = send({ headers });
  const { res } = await held(2);
  clock.advance(120);
  res.write('slow ');
  const response = await sent;
  clock.advance(5000);
  res.end('body');
  t.equal(await response.text(), 'slow body');
  t.equal(response.headers.get('x-envoy-upstream-service-time'), '120');
});

t.test('a caller may ask for 204 in place of a timeout', async t => {
  const { clock, held, send } = await start(t);
  const sent = send({ headers: { 'x-envoy-upstream-rq-timeout-alt-response': '1' } });
  await held();
  clock.advance(15_000);
  t.equal((await sent).status, 204);
});

t.test('a timeout header that is no number is ignored', async t => {
  const { held, send } = await start(t);
  let count = 0;
  for (const value of ['-1', '1e3', 'soon', '', '9'.repeat(400)]) {
    track(send({ headers: { 'x-envoy-upstream-rq-timeout-ms': value } }));
    t.equal((await held(++count)).req.headers[EXPECTED], '15000');
  }
});

t.test('an upgraded connection outlives the route’s timeout, until it falls silent', async t => {
  const { backend, clock, dispatcher } = await start(t, {
    action: { idle_timeout: '60s', upgrade_configs: [{ upgrade_type: 'websocket' }] },
  });
  backend.server.on('upgrade', (_, socket) => {
    socket.write('HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n');
    socket.on('error', () => {}).pipe(socket);
  });
  const { socket } = await dispatcher.upgrade({ origin: URL, path: '/', protocol: 'websocket' });
  for (let i = 0; i < 3; i++) {
    clock.advance(59_000);
    socket.write('ping');
    t.equal(String(await once(socket, 'data')), 'ping');
  }
  clock.advance(66_000);
  t.ok(socket.destroyed);
});
