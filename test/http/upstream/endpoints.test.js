'use strict';

const { once } = require('node:events');
const http = require('node:http');
const t = require('tap');
const { cluster, endpoints, route, routes, service } = require('xds-mesh/testing');
const { refusingAddress } = require('../../support/backend');
const { until } = require('../../support/caller');
const { aggregate, edsCluster, rawEndpoints, socketOf } = require('../../support/clusters');
const support = require('../../support/http-upstream');
const { scratch } = require('../../support/scratch');

const { ORDERS, hold, serve, start, startHttpBackends, typed } = support;
const policy = (name, type, fields) => {
  const typed_config = typed(`extensions.load_balancing_policies.${name}.v3.${type}`, fields);
  return {
    load_balancing_policy: { policies: [{ typed_extension_config: { name, typed_config } }] },
  };
};
const POLICIES = {
  'round robin': {},
  'least request': { lb_policy: 'LEAST_REQUEST' },
  'ring hash': { lb_policy: 'RING_HASH' },
  maglev: policy('maglev', 'Maglev', { table_size: 251 }),
  random: policy('random', 'Random'),
  'pick first': policy('pick_first', 'PickFirst'),
};
const routing = action => ({
  virtualHost: { routes: [route('orders', { action })] },
});

t.test('an endpoint that stays keeps its connection, and one that goes finishes first', async t => {
  const [blue, green] = await startHttpBackends(t, 'blue', 'green');
  const { push, whoAnswers, untilAnswers, tally } = await start(t);
  await push(service('orders', [blue]));
  const held = hold(blue);
  const slow = whoAnswers(ORDERS);
  await until(() => held.length === 1);

  await push(endpoints('orders', [green]));
  await untilAnswers(ORDERS, 'green');
  held[0]();
  t.equal(await slow, 'blue');
  await until(() => blue.sockets.size === 0);

  const kept = [...green.sockets];
  await push(cluster('orders', { lb_policy: 'LEAST_REQUEST' }));
  await push(endpoints('orders', [{ zone: 'elsewhere', backends: [green] }]));
  t.same(await tally(3), { green: 3 });
  t.ok(kept.every(socket => green.sockets.has(socket)));
});

t.test('a cluster that no route names any more loses its connections', async t => {
  const [blue, green] = await startHttpBackends(t, 'blue', 'green');
  const { push, untilAnswers } = await start(t);
  blue.server.keepAliveTimeout = 600_000;
  await push(service('orders', [blue]), edsCluster('next', [green]));
  await untilAnswers(ORDERS, 'blue');
  await push(routes('orders', 'next'));
  await untilAnswers(ORDERS, 'green');
  t.ok(await until(() => blue.sockets.size === 0));
});

for (const [name, fields] of Object.entries(POLICIES)) {
  t.test(`${name} tries each dead endpoint once, and then a lower priority`, async t => {
    const [spare] = await startHttpBackends(t, 'spare');
    const dead = [await refusingAddress(t), await refusingAddress(t)];
    const { push, tally } = await start(t);
    const localities = [{ backends: dead }, { priority: 1, backends: [spare] }];
    await push(service('orders', localities, { cluster: fields }));
    const { spare: answered, ...failed } = await tally(20);
    t.ok(answered >= 18, `${answered} were answered`);
    t.same(Object.keys(failed), ['ENDPOINTS_UNREACHABLE']);
  });

  if (name === 'pick first') continue;
  t.test(`${name} spreads requests that have no hash`, async t => {
    const backends = await startHttpBackends(t, 'blue', 'green');
    const { push, tally } = await start(t, { profile: 'envoy' });
    await push(service('orders', backends, { cluster: fields }));
    t.same(Object.keys(await tally(30)).sort(), ['blue', 'green']);
  });
}

t.test('an endpoint that was down is used again once a probe reaches it', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  blue.close();
  const { push, failure, untilAnswers } = await start(t);
  await push(service('orders', [blue]));
  const expected = {
    code: 'ENDPOINTS_UNREACHABLE',
    message: /"orders" cannot connect.*ECONNREFUSED/,
  };
  t.match(await failure(ORDERS), expected);
  t.match(await failure(ORDERS), expected);
  await once(blue.server.listen(blue.port, '127.0.0.1'), 'listening');
  await untilAnswers(ORDERS, 'blue');
});

t.test("an aggregate moves on to its next member when the first can't be reached", async t => {
  const [green] = await startHttpBackends(t, 'green');
  const { push, tally } = await start(t);
  const [listener, table] = service('orders', []);
  await push(listener, table, aggregate('orders', 'a', 'b'), [
    ...edsCluster('a', [await refusingAddress(t)]),
    ...edsCluster('b', [green]),
  ]);
  t.same(await tally(5), { ENDPOINTS_UNREACHABLE: 1, green: 4 });
});

t.test('an endpoint is reached on a Unix socket, or on its second address', async t => {
  const server = http.createServer((req, res) => res.setHeader('x-backend', 'pipe').end());
  const { address: path } = await serve(t, server, scratch(t)('orders.sock'));
  const { push, tally } = await start(t);
  const endpoint = {
    address: socketOf(await refusingAddress(t)),
    additional_addresses: [{ address: { pipe: { path } } }],
  };
  await push(service('orders', []).slice(0, 3), rawEndpoints('orders', endpoint));
  t.same(await tally(2), { pipe: 2 });
});

for (const name of ['ring hash', 'maglev']) {
  t.test(`${name} keeps a key on one endpoint, and a retry can leave it`, async t => {
    const backends = await startHttpBackends(t, 'a', 'b', 'c');
    const { push, tally } = await start(t, { profile: 'envoy' });
    const previous = typed('extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate');
    const action = {
      hash_policy: [{ header: { header_name: 'user' } }],
      retry_policy: {
        retry_on: '5xx',
        retry_back_off: { base_interval: '0.001s' },
        retry_host_predicate: [
          { name: 'envoy.retry_host_predicates.previous_hosts', typed_config: previous },
        ],
        host_selection_retry_max_attempts: 30,
      },
    };
    await push(service('orders', backends, { cluster: POLICIES[name], routes: routing(action) }));
    const init = { headers: { user: 'ada' } };
    const [home, ...others] = Object.keys(await tally(10, init));
    t.same(others, []);

    const backend = backends.find(each => each.name === home);
    backend.handler = (req, res) => res.writeHead(503).end();
    const after = await tally(5, init);
    t.equal(backend.requests.length, 15, 'each request tried it once');
    t.notOk(home in after);
  });
}

const REPORTS = {
  text: (res, cpu) =>
    res.setHeader('endpoint-load-metrics', `TEXT cpu_utilization=${cpu}, rps_fractional=10`),
  JSON: (res, cpu) =>
    res.setHeader('endpoint-load-metrics', `JSON {"cpuUtilization":${cpu},"rps_fractional":10}`),
  trailers: (res, cpu) => {
    res.setHeader('trailer', 'endpoint-load-metrics');
    res.addTrailers({ 'endpoint-load-metrics': `TEXT cpu_utilization=${cpu},rps_fractional=10` });
  },
};
for (const [form, report] of Object.entries(REPORTS)) {
  t.test(`weighted round robin follows the load that endpoints report in ${form}`, async t => {
    const [idle, busy] = await startHttpBackends(t, 'idle', 'busy');
    idle.handler = (req, res) => void (report(res, 0.1), res.end());
    busy.handler = (req, res) => void (report(res, 0.9), res.end());
    const { push, tally, clock } = await start(t, { manualClock: true });
    const fields = policy('client_side_weighted_round_robin', 'ClientSideWeightedRoundRobin', {
      blackout_period: '0s',
    });
    await push(service('orders', [idle, busy], { cluster: fields }));
    await tally(4);
    clock.advance(1000);
    const counts = await tally(40);
    t.ok(Math.abs(counts.busy - 4) <= 1, `${counts.busy} of 40 went to the busy one`);
  });
}

t.test('requests are reported to the control plane, with 5xx as errors', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const { push, tally, clock, controlPlane } = await start(t, { manualClock: true });
  await push(service('orders', [blue], { cluster: { lrs_server: { self: {} } } }));
  await tally(3);
  blue.handler = (req, res) => res.writeHead(500).end();
  await tally(2);
  await until(() => controlPlane.load.streamCount === 1);
  await until(() => controlPlane.load.reports.length > 0 || clock.advance(100));
  t.match(controlPlane.load.reports[0], {
    cluster: 'orders',
    localities: [{ issued: 5, succeeded: 3, failed: 2 }],
  });
});
