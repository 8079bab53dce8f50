'use strict';

const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { duration } = require('../support/linkerd');
const { inTurn, startRouting } = require('../support/linkerd-routing');

t.test('requests earn retries only until they leave the window', async t => {
  const clock = new ManualClock();
  const profile = {
    routes: [{ condition: { path: { regex: '.*' } }, isRetryable: true }],
    retryBudget: { retryRatio: 1, minRetriesPerSecond: 0, ttl: duration(2000) },
  };
  const { send, backends } = await startRouting(t, ['orders'], { profile, clock });
  const attemptsWhenAnswered = async status => {
    backends.orders.handler = inTurn(status);
    let ended = false;
    const sent = send().finally(() => (ended = true));
    // Even a retry with no backoff waits for the clock to tick.
    await until(() => (clock.advance(0), ended));
    await sent;
    return backends.orders.calls.splice(0).length;
  };

  for (let i = 0; i < 3; i++) await attemptsWhenAnswered(200);
  clock.advance(1000);
  await attemptsWhenAnswered(200);
  clock.advance(1000);

  t.equal(await attemptsWhenAnswered(500), 2, 'only the latest request pays for a retry');
});
