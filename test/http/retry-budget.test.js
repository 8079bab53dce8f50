'use strict';

const t = require('tap');
const { until } = require('../support/caller');
const { startOrders } = require('../support/forwarding');

for (const [title, retry_budget, allowed] of [
  ['a fifth by default', { min_retry_concurrency: 0 }, 2],
  ['its percentage', { budget_percent: { value: 30 }, min_retry_concurrency: 0 }, 4],
  ['three at least by default', { budget_percent: { value: 1 } }, 3],
]) {
  t.test(`of the requests in flight, a retry budget allows ${title}`, async t => {
    const { backend, fetch } = await startOrders(t, {
      action: { retry_policy: { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } } },
      cluster: { circuit_breakers: { thresholds: [{ max_retries: 1, retry_budget }] } },
    });
    const failed = new Set();
    const held = [];
    backend.handler = ({ url }, res, echo) => {
      if (url === '/slow' || failed.has(url)) return held.push(echo);
      failed.add(url);
      res.writeHead(503).end();
    };
    const all = Array.from({ length: 10 }, () => fetch('http://orders/slow'));
    await until(() => held.length === 10);
    let refused = 0;
    for (let i = 1; i <= 6; i++) {
      all.push(fetch(`http://orders/${i}`).then(({ status }) => (refused += status === 503)));
      await until(() => held.length + refused === 10 + i);
    }
    t.equal(held.length - 10, allowed);
    for (const answer of held) answer();
    await Promise.all(all);
  });
}
