'use strict';

const t = require('tap');
const { route, service } = require('xds-mesh/testing');
const { startBackend } = require('../../support/backend');
const { until } = require('../../support/caller');
const support = require('../../support/http-upstream');

const { ORDERS, hold, protocolOptions, start, startHttpBackends } = support;
const limits = fields => ({ circuit_breakers: { thresholds: [fields] } });
const answering = status => (req, res) => res.writeHead(status).end();
const hangingUp = req => req.socket.destroy();

for (const profile of ['grpc', 'envoy']) {
  t.test(`a request over max_requests is refused at once (${profile})`, async t => {
    const [blue] = await startHttpBackends(t, 'blue');
    const { push, outcome, failure } = await start(t, { profile });
    await push(service('orders', [blue], { cluster: limits({ max_requests: 2 }) }));
    const held = hold(blue);
    const sent = [outcome(), outcome()];
    await until(() => held.length === 2);
    t.match(await failure(ORDERS), { code: 'CIRCUIT_OPEN', message: 'max_requests is 2' });
    blue.handler = undefined;
    for (const answer of held) answer();
    t.same([...(await Promise.all(sent)), await outcome()], ['blue', 'blue', 'blue']);
  });

  t.test(`requests wait for max_connections, up to max_pending_requests (${profile})`, async t => {
    const [blue] = await startHttpBackends(t, 'blue');
    const { push, outcome, warnings } = await start(t, { profile });
    const cluster = limits({ max_connections: 1, max_pending_requests: 2 });
    await push(service('orders', [blue], { cluster }));
    const held = hold(blue);
    const first = outcome();
    await until(() => held.length === 1);
    const rest = [outcome(), outcome(), outcome()];
    t.equal(await Promise.race(rest), 'CIRCUIT_OPEN');
    blue.handler = undefined;
    held[0]();
    t.same((await Promise.all([first, ...rest])).sort(), ['CIRCUIT_OPEN', 'blue', 'blue', 'blue']);
    t.equal(blue.connections, 1);
    t.same(warnings, []);
  });

  t.test(`five 5xx in a row eject an endpoint for base_ejection_time (${profile})`, async t => {
    const [good, bad] = await startHttpBackends(t, 'good', 'bad');
    const { push, tally, clock } = await start(t, { profile, manualClock: true });
    const cluster = { outlier_detection: { max_ejection_percent: 50 } };
    await push(service('orders', [good, bad], { cluster }));
    bad.handler = answering(500);
    t.same(await tally(30), { good: 25, bad: 5 });
    clock.advance(20_000);
    t.same(await tally(4), { good: 4 });
    clock.advance(10_000);
    t.same(await tally(30), { good: 25, bad: 5 });
    clock.advance(50_000);
    t.same(await tally(4), { good: 4 }, 'the second ejection is twice as long');
  });
}

t.test('a request that gives up its wait frees its place', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const { push, outcome, fetch } = await start(t);
  const cluster = limits({ max_connections: 1, max_pending_requests: 1 });
  await push(service('orders', [blue], { cluster }));
  const held = hold(blue);
  const first = outcome();
  await until(() => held.length === 1);
  const caller = new AbortController();
  const waiting = fetch(ORDERS, { signal: caller.signal });
  t.equal(await outcome(), 'CIRCUIT_OPEN');
  caller.abort();
  await t.rejects(waiting, { name: 'AbortError' });
  const next = [outcome(), outcome()];
  await Promise.race(next);
  blue.handler = undefined;
  held[0]();
  t.same(await Promise.all([first, ...next]), ['blue', 'blue', 'CIRCUIT_OPEN']);
});

const budget = { budget_percent: { value: 0 }, min_retry_concurrency: 2 };
for (const [title, fields, allowed] of [
  ['by default three', {}, 3],
  ['with max_retries, one', { max_retries: 1 }, 1],
  ['with a budget, two', { max_retries: 1, retry_budget: budget }, 2],
]) {
  t.test(`${title} of a cluster's retries can be under way at once`, async t => {
    const [blue] = await startHttpBackends(t, 'blue');
    const { push, fetch } = await start(t);
    const retry_policy = { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } };
    const routes = { virtualHost: { routes: [route('orders', { action: { retry_policy } })] } };
    await push(service('orders', [blue], { routes, cluster: limits(fields) }));
    const seen = new Set();
    const held = [];
    blue.handler = (req, res, echo) =>
      seen.has(req.url) ? held.push(echo) : (seen.add(req.url), res.writeHead(503).end());
    for (const round of ['first', 'second']) {
      const statuses = [];
      const send = async i => statuses.push((await fetch(ORDERS + round + i)).status);
      const all = [1, 2, 3, 4, 5].map(send);
      await until(() => statuses.length + held.length === 5);
      t.equal(held.length, allowed, `in the ${round} round`);
      for (const answer of held.splice(0)) answer();
      await Promise.all(all);
    }
  });
}

const HALF = { max_ejection_percent: 50 };
const GATEWAY = { ...HALF, consecutive_gateway_failure: 2, enforcing_consecutive_5xx: 0 };
const ENFORCED = { ...GATEWAY, enforcing_consecutive_gateway_failure: 100 };
const SPLIT = { ...HALF, split_external_local_origin_errors: true, consecutive_5xx: 2 };
let turn = 0;
const flaky = (req, res) => res.writeHead(++turn % 5 ? 500 : 404).end();
for (const [title, outlier_detection, handler, tried] of [
  ['an answer below 500 starts the count again', HALF, flaky, 10],
  ['no more than max_ejection_percent are ejected', {}, answering(500), 10],
  ['always_eject_one_host goes past it', { always_eject_one_host: true }, answering(500), 5],
  ['gateway failures eject nothing by default', GATEWAY, answering(502), 10],
  ['gateway failures eject once enforced', ENFORCED, answering(502), 2],
  ['a 500 is no gateway failure', ENFORCED, answering(500), 10],
  ['a reset counts as a gateway failure', ENFORCED, hangingUp, 2],
  ['resets can be counted apart', { ...SPLIT, consecutive_local_origin_failure: 4 }, hangingUp, 4],
]) {
  t.test(`outlier detection: ${title}`, async t => {
    const [good, bad] = await startHttpBackends(t, 'good', 'bad');
    const { push, tally } = await start(t);
    await push(service('orders', [good, bad], { cluster: { outlier_detection } }));
    bad.handler = handler;
    await tally(20);
    t.equal(bad.requests.length, tried);
  });
}

t.test('under the envoy profile, a cluster with every endpoint ejected uses them all', async t => {
  const backends = await startHttpBackends(t, 'blue', 'green');
  for (const backend of backends) backend.handler = answering(500);
  const outlier_detection = { max_ejection_percent: 100, consecutive_5xx: 1 };
  const calm = { outlier_detection, common_lb_config: { healthy_panic_threshold: { value: 0 } } };
  for (const [cluster, expected] of [
    [{ outlier_detection }, { blue: 5, green: 5 }],
    [calm, { blue: 1, green: 1, ENDPOINTS_UNREACHABLE: 8 }],
  ]) {
    const { push, tally } = await start(t, { profile: 'envoy' });
    await push(service('orders', backends, { cluster }));
    t.same(await tally(10), expected);
  }
});

t.test('an HTTP setting that cannot be honoured', async t => {
  const cluster = protocolOptions({ explicit_http_config: { http3_protocol_options: {} } });
  const problem = /http3_protocol_options is not supported/;
  const resources = service('orders', [await startBackend(t, 'blue')], { cluster });

  const lenient = await start(t);
  await lenient.push(resources);
  t.equal(await lenient.client.whoAnswers('orders'), 'blue', 'leaves gRPC calls alone');
  t.match(await lenient.failure(ORDERS), { code: 'RESOURCE_INVALID', message: problem });

  const strict = await start(t, { profile: 'envoy' });
  await strict.push(resources);
  t.match(await strict.client.failure('orders'), { details: problem }, 'is rejected under envoy');
});
