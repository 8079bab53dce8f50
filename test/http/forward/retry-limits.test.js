'use strict';

const { Readable } = require('node:stream');
const t = require('tap');
const { startOrders } = require('../../support/forwarding');
const { startHttpBackend } = require('../../support/http');

const GET = { origin: 'http://orders', path: '/', method: 'GET' };

/** How a burst fares when one of its two endpoints refuses connections. */
async function burst(t, thresholds) {
  const [live, dead] = await Promise.all([startHttpBackend(t), startHttpBackend(t)]);
  const { dispatcher } = await startOrders(t, {
    action: { retry_policy: { retry_on: 'connect-failure', num_retries: 3 } },
    cluster: { circuit_breakers: { thresholds } },
    backends: () => [live, dead],
  });
  dead.close();
  const outcome = () =>
    dispatcher.request(GET).then(
      ({ body }) => body.dump().then(() => 'ok'),
      ({ message }) => /not retried, because (.*?) \(/.exec(message)?.[1] ?? message,
    );
  return [...new Set(await Promise.all(Array.from({ length: 40 }, outcome)))].sort();
}

t.test('by default, a whole burst is retried past a dead endpoint', async t => {
  t.same(await burst(t, []), ['ok']);
});

t.test('a limit that is set holds, and a request that it stops says so', async t => {
  t.same(await burst(t, [{ max_retries: 2 }]), [
    'ok',
    "the cluster's max_retries allows 2 at a time",
  ]);
  const retry_budget = { budget_percent: { value: 0 }, min_retry_concurrency: 1 };
  t.same(await burst(t, [{ retry_budget }]), [
    'ok',
    "the cluster's retry_budget allows 1 at a time",
  ]);
});

t.test('so does one whose body was too long to keep', async t => {
  const { dispatcher, backend } = await startOrders(t, {
    action: { retry_policy: { retry_on: 'reset' } },
    dispatcher: { maxRetryBodyBytes: 3 },
  });
  backend.handler = req => req.resume().on('end', () => req.socket.destroy());
  await t.rejects(dispatcher.request({ ...GET, method: 'PUT', body: Readable.from(['long']) }), {
    code: 'UPSTREAM_FAILED',
    message: /not retried, because its body is over the 3 bytes that are kept/,
  });
});
