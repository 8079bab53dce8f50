'use strict';

const { execFile } = require('node:child_process');
const http = require('node:http');
const { inspect, promisify } = require('node:util');
const t = require('tap');
const { ClusterType } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { cluster, endpoints, service } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { socketOf } = require('../support/clusters');
const { HTTP, NO_PANIC, URL, check, listen, settle, start, startChecked } = require('./support');

const LEAVE = { 'x-envoy-immediate-health-check-fail': 'true' };
const startAll = (t, ...names) => Promise.all(names.map(name => startChecked(t, name)));
const checkedOn = (backend, health_check_config) => ({
  endpoint: { address: socketOf({ host: '127.0.0.1', port: backend.port }), health_check_config },
});
const listing = (...lb_endpoints) => ({
  endpoints: [{ locality: {}, load_balancing_weight: 1, lb_endpoints }],
});

async function warm(mesh) {
  await mesh.whoAnswers(URL);
  await settle();
  return mesh;
}

t.test(
  'a request waits for the first check, and never reaches an endpoint that fails it',
  async t => {
    const held = [];
    const slow = await startChecked(t, 'slow', (_, res) => held.push(res));
    const sick = await startChecked(t, 'sick', 503);
    const mesh = await start(t, [sick, slow], [check({ ...HTTP, initial_jitter: '60s' })]);
    const answer = mesh.whoAnswers(URL);
    await until(() => held.length && mesh.isFailing(sick));
    t.equal(slow.requests.length + sick.requests.length, 2, 'only the probes have been sent');
    held[0].end();
    t.equal(await answer, 'slow');
    t.equal(await mesh.answering(), 'slow');
  },
);

t.test('thresholds and intervals follow each result', async t => {
  const [a, b] = await startAll(t, 'a', 'b');
  const mesh = await warm(
    await start(
      t,
      [a, b],
      [
        check({
          http_health_check: { path: '/healthz', retriable_statuses: [{ start: 500, end: 501 }] },
          unhealthy_interval: '7s',
          unhealthy_edge_interval: '2s',
          healthy_edge_interval: '3s',
        }),
      ],
    ),
  );
  const steps = [
    [500, 10, 'a,b'],
    [200, 2, 'a,b'],
    [500, 10, 'a,b'],
    [500, 2, 'b'],
    [200, 7, 'b'],
    [200, 3, 'a,b'],
    [503, 10, 'b'],
  ];
  for (const [status, seconds, expected] of steps) {
    a.healthz = status;
    await mesh.nextProbe(a, seconds * 1000);
    t.equal(await mesh.answering(), expected, `${status} after ${seconds} s`);
  }
});

t.test('jitter lengthens the interval, and delays the first check of a newcomer', async t => {
  const [a, b] = await startAll(t, 'a', 'b');
  const jitters = { interval_jitter: '2s', interval_jitter_percent: 40, initial_jitter: '8s' };
  const mesh = await warm(
    await start(t, [a], [check({ ...HTTP, ...jitters })], { random: () => 0.5 }),
  );
  await mesh.nextProbe(a, 17_000);
  await mesh.nextProbe(a, 13_000);
  await mesh.controlPlane.push(endpoints('orders', [a, b]));
  t.equal(await mesh.answering(), 'a');
  await mesh.nextProbe(b, 4000);
  t.equal(await mesh.answering(), 'a,b');
  t.equal(a.probes.length, 3, 'the endpoint that stayed kept its schedule');
});

t.test('when all fail, the error says why, unless panic sends requests to them anyway', async t => {
  const sick = await startChecked(t, 'sick', 503);
  const mesh = await start(t, [sick]);
  t.match(await mesh.failure(URL), {
    code: 'NO_HEALTHY_ENDPOINTS',
    message: `health checks failed for 1 of 1. ${sick.address}: it answered with HTTP status 503`,
  });
  await mesh.controlPlane.push(cluster('orders', { health_checks: [check()] }));
  t.equal(await mesh.whoAnswers(URL), 'sick');
  t.ok(mesh.isFailing(sick));
});

t.test('panic counts the marks of the control plane and failing checks together', async t => {
  const [a, b, c] = await startAll(t, 'a', 'b', 'c');
  const marked = { address: c.address, health: 'UNHEALTHY' };
  const mesh = await warm(
    await start(t, [a, b, marked], [check()], { cluster: { common_lb_config: {} } }),
  );
  t.equal(await mesh.answering(), 'a,b');
  b.healthz = 503;
  await mesh.nextProbe(b, 10_000);
  t.equal(await mesh.answering(), 'a,b,c');
  b.healthz = (_, res) => res.writeHead(503, LEAVE).end();
  await mesh.nextProbe(b, 10_000);
  t.equal(await mesh.answering(), 'a', 'one that asks to leave counts neither way');
});

for (const profile of ['grpc', 'envoy']) {
  t.test(`gRPC calls fail over to the next priority and come back (${profile})`, async t => {
    const [near, far] = await startBackends(t, 'near', 'far');
    const [nearHealth, farHealth] = await startAll(t, 'nearHealth', 'farHealth');
    const level = (priority, backend, { port }) => ({
      ...listing(checkedOn(backend, { port_value: port })).endpoints[0],
      priority,
    });
    const layout = { endpoints: [level(0, near, nearHealth), level(1, far, farHealth)] };
    const mesh = await start(t, [], [check()], { profile, endpoints: layout });
    t.equal(await mesh.client.whoAnswers('orders'), 'near');
    nearHealth.healthz = 503;
    await mesh.nextProbe(nearHealth, 10_000);
    t.same(await mesh.client.tally('orders', 4), { far: 4 });
    farHealth.healthz = 503;
    await mesh.nextProbe(farHealth, 10_000);
    t.match((await mesh.client.call('orders')).details, 'health checks failed for 2 of 2');
    nearHealth.healthz = 200;
    await mesh.nextProbe(nearHealth, 10_000);
    await mesh.nextProbe(nearHealth, 10_000);
    t.same(await mesh.client.tally('orders', 4), { near: 4 });
    t.equal(near.connections, 1, 'it kept its connection meanwhile');
  });
}

for (const lb_policy of ['RING_HASH', 'MAGLEV', 'LEAST_REQUEST', 'RANDOM']) {
  t.test(`${lb_policy} avoids an endpoint that fails, and uses it once it passes`, async t => {
    const [a, b] = await Promise.all([startChecked(t, 'a', 503), startChecked(t, 'b')]);
    const checks = [check({ ...HTTP, healthy_threshold: 1 })];
    const mesh = await start(t, [a, b], checks, { cluster: { lb_policy } });
    t.equal(await mesh.answering(), 'b');
    [a.healthz, b.healthz] = [200, 503];
    await mesh.nextProbe(a, 10_000);
    t.equal(await mesh.answering(), 'a');
  });
}

t.test('a degraded endpoint is used only when the others are too few', async t => {
  const a = await startChecked(t, 'a');
  const weak = await startChecked(t, 'weak', (_, res) =>
    res.setHeader('x-envoy-degraded', '1').end(),
  );
  const roomy = { policy: { overprovisioning_factor: 200 } };
  const mesh = await warm(await start(t, [a, weak], [check()], { endpoints: roomy }));
  t.equal(await mesh.answering(), 'a');
  a.healthz = 503;
  await mesh.nextProbe(a, 10_000);
  t.equal(await mesh.answering(), 'weak');
});

t.test('an endpoint can take itself out in its answer to any request', async t => {
  const [a, b] = await startAll(t, 'a', 'b');
  const mesh = await warm(await start(t, [a, b]));
  a.answer = (_, res) => res.writeHead(200, LEAVE).end();
  t.equal(await mesh.answering(), 'a,b');
  await settle();
  t.equal(await mesh.answering(), 'b');
  a.answer = undefined;
  await mesh.nextProbe(a, 10_000);
  await mesh.nextProbe(a, 10_000);
  t.equal(await mesh.answering(), 'a,b');
});

for (const uneject of [undefined, false]) {
  t.test(`a passing check ends an ejection unless that is turned off (${uneject})`, async t => {
    const [a, b] = await startAll(t, 'a', 'b');
    const outlier_detection = {
      consecutive_5xx: 1,
      max_ejection_percent: 50,
      ...(uneject === false && { successful_active_health_check_uneject_host: false }),
    };
    const mesh = await warm(await start(t, [a, b], [check()], { cluster: { outlier_detection } }));
    a.answer = (_, res) => res.writeHead(500).end();
    await mesh.answering();
    t.equal(await mesh.answering(), 'b');
    a.answer = undefined;
    await mesh.nextProbe(a, 10_000);
    t.equal(await mesh.answering(), uneject === false ? 'b' : 'a,b');
  });
}

t.test('a session leaves an endpoint that fails its checks', async t => {
  const backends = await startAll(t, 'a', 'b');
  const mesh = await start(t, backends);
  const typed = (name, fields) => ({
    '@type': `type.googleapis.com/envoy.extensions.${name}`,
    ...fields,
  });
  const session = typed('filters.http.stateful_session.v3.StatefulSession', {
    session_state: {
      name: 'cookie',
      typed_config: typed('http.stateful_session.cookie.v3.CookieBasedSessionState', {
        cookie: { name: 'to' },
      }),
    },
  });
  const http_filters = [
    { name: 'session', typed_config: session },
    { name: 'router', typed_config: typed('filters.http.router.v3.Router') },
  ];
  await mesh.controlPlane.push(
    service('orders', [], { listener: { connectionManager: { http_filters } } })[0],
  );
  await warm(mesh);
  const [a] = backends;
  const tied = { headers: { cookie: `to=${Buffer.from(a.address).toString('base64')}` } };
  for (let i = 0; i < 2; i++) t.equal(await mesh.whoAnswers(URL, tied), 'a');
  a.healthz = 503;
  await mesh.nextProbe(a, 10_000);
  t.equal(await mesh.whoAnswers(URL, tied), 'b');
});

t.test('an endpoint must pass every check of its cluster', async t => {
  const a = await startChecked(t, 'a');
  const half = await startChecked(t, 'half', (req, res) =>
    res.writeHead(req.url === '/healthz' ? 200 : 404).end(),
  );
  const checks = [check(), check({ http_health_check: { path: '/healthz/db' } })];
  t.equal(await (await start(t, [half, a], checks)).answering(), 'a');
});

t.test("an endpoint's own settings move its checks, or turn them off", async t => {
  const [moved, exempt] = await Promise.all(
    ['moved', 'exempt'].map(name => startChecked(t, name, 503)),
  );
  const aside = await startChecked(t, 'aside');
  const address = socketOf({ host: '127.0.0.1', port: aside.port });
  const layout = listing(
    checkedOn(moved, { address, hostname: 'aside.test' }),
    checkedOn(exempt, { disable_active_health_check: true }),
  );
  const mesh = await warm(await start(t, [], [check()], { endpoints: layout }));
  t.equal(await mesh.answering(), 'exempt,moved');
  t.same([moved.probes, exempt.probes], [[], []]);
  t.equal(aside.probes[0].headers.host, 'aside.test');
});

t.test('an endpoint is probed once for all its users, and only while it has one', async t => {
  const a = await startChecked(t, 'a');
  const mesh = await start(t, [a]);
  await mesh.xds.ready('orders');
  await settle();
  t.equal(a.connections, 0, 'a cluster that is only watched is not probed');
  const second = new MeshDispatcher({ client: mesh.xds });
  await Promise.all([mesh.whoAnswers(URL), mesh.whoAnswers(URL, { dispatcher: second })]);
  await second.destroy();
  await mesh.nextProbe(a, 10_000);
  t.equal(a.probes.length, 2);
  t.equal(a.probes[0].socket, a.probes[1].socket, 'over one connection');
  await mesh.dispatcher.destroy();
  await until(() => a.sockets.size === 0);
  mesh.clock.advance(60_000);
  await settle();
  t.equal(a.probes.length, 2);
});

t.test('a channel that has made no call is probed at no_traffic_interval', async t => {
  const [backend] = await startBackends(t, 'a');
  const health = await startChecked(t, 'health');
  const layout = listing(checkedOn(backend, { port_value: health.port }));
  const mesh = await start(t, [], [check({ ...HTTP, no_traffic_interval: '40s' })], {
    endpoints: layout,
  });
  const caller = mesh.dial('orders');
  caller.channel.getConnectivityState(true);
  await until(() => health.probes.length && backend.connections);
  await mesh.nextProbe(health, 40_000);
  await caller.whoAnswers();
  await mesh.nextProbe(health, 10_000);
  t.equal(health.probes.length, 3);
});

t.test('checks can be added, changed and removed with no pause in traffic', async t => {
  const held = [];
  const a = await startChecked(t, 'a', (_, res) => held.push(res));
  const mesh = await warm(await start(t, [a], []));
  const push = (...health_checks) =>
    mesh.controlPlane.push(cluster('orders', { ...NO_PANIC, health_checks }));
  await push(check());
  t.equal(await mesh.whoAnswers(URL), 'a');
  (await until(() => held[0])).writeHead(503).end();
  await until(() => mesh.isFailing(a));
  await push(check({ ...HTTP, interval: '5s' }));
  t.match(await mesh.failure(URL), { code: 'NO_HEALTHY_ENDPOINTS' }, 'the last verdict stands');
  await push();
  t.equal(await mesh.whoAnswers(URL), 'a');
});

t.test(
  'a large cluster is probed 64 endpoints at a time, and silent ones do not block it',
  async t => {
    let probes = 0;
    const silent = await listen(
      t,
      http.createServer(() => probes++),
    );
    // Requests never go to these addresses, since none of them passes a check.
    const many = Array.from({ length: 150 }, (_, i) =>
      checkedOn({ port: i + 1 }, { port_value: silent.port }),
    );
    const mesh = await start(t, [], [check()], { endpoints: listing(...many) });
    const failure = mesh.failure(URL);
    for (const expected of [64, 128, 150]) {
      await until(() => probes >= expected);
      await settle();
      t.equal(probes, expected);
      mesh.clock.advance(100);
    }
    mesh.clock.advance(1000);
    t.match((await failure).message, /failed for 150 of 150\. .*no answer in 1 s/);
  },
);

t.test('probes do not keep the process alive', async t => {
  const a = await startChecked(t, 'a', (_, res) => a.probes.length === 1 && res.end());
  a.answer = (_, res) => until(() => a.probes.length > 1).then(() => res.end('done'));
  const mesh = await start(t, [a], [check({ ...HTTP, interval: '0.01s', timeout: '600s' })]);
  const script = `
    const client = new (require('xds-mesh').XdsClient)({ bootstrap: JSON.parse(process.argv[1]) });
    const dispatcher = new (require('xds-mesh/http').MeshDispatcher)({ client });
    fetch('${URL}', { dispatcher }).then(response => response.text()).then(console.log);`;
  const args = ['-e', script, JSON.stringify(mesh.controlPlane.bootstrap())];
  const { stdout } = await promisify(execFile)(process.execPath, args, {
    cwd: __dirname,
    timeout: 20_000,
  });
  t.equal(stdout, 'done\n');
});

t.test('neither a dump nor a watch shows what a check sends', async t => {
  const secret = 'opensesame';
  const payload = { binary: Buffer.from(secret).toString('base64') };
  const headers = [{ header: { key: 'authorization', value: secret } }];
  const mesh = await start(
    t,
    [await startChecked(t, 'a')],
    [
      check({
        http_health_check: { path: `/healthz?key=${secret}`, request_headers_to_add: headers },
      }),
      check({ grpc_health_check: { initial_metadata: headers } }),
      check({ tcp_health_check: { send: payload, receive: [payload] } }),
    ],
  );
  const value = await new Promise(resolve =>
    mesh.xds.watch(ClusterType, 'orders').on('update', resolve),
  );
  t.equal(value.healthChecks.checks.length, 3);
  for (const text of [
    JSON.stringify(mesh.xds.dump()),
    JSON.stringify(value),
    inspect(value, { depth: null }),
  ]) {
    t.notMatch(text, new RegExp(`${secret}|${payload.binary}|111,112,101|6f 70 65`));
  }
});

const httpCheck = fields => check({ http_health_check: { path: '/healthz', ...fields } });
const INVALID = {
  'custom_health_check is "envoy.health_checkers.redis"': check({
    custom_health_check: { name: 'envoy.health_checkers.redis' },
  }),
  'needs one of http_health_check': check({}),
  'codec_client_type is HTTP3': httpCheck({ codec_client_type: 'HTTP3' }),
  'method is CONNECT': httpCheck({ method: 'CONNECT' }),
  'path has a space': httpCheck({ path: '/ HTTP/1.1\r\n' }),
  'send cannot be the body of a GET': httpCheck({ send: { text: '00' } }),
  'receive[0].text is not hexadecimal': httpCheck({ receive: [{ text: 'ok' }] }),
  'expected_statuses[0] is [200, 200)': httpCheck({
    expected_statuses: [{ start: 200, end: 200 }],
  }),
  'interval must be above zero': check({ ...HTTP, interval: '0s' }),
  'timeout is required': check({ ...HTTP, timeout: undefined }),
  proxy_protocol_config: check({ tcp_health_check: { proxy_protocol_config: {} } }),
};

t.test('a check that cannot be run is refused by name', async t => {
  const a = await startChecked(t, 'a');
  const strict = await warm(await start(t, [a]));
  const lenient = await warm(await start(t, [a], [check()], { profile: 'grpc' }));
  for (const [problem, bad] of Object.entries(INVALID)) {
    const update = cluster('orders', { health_checks: [bad] });
    t.match((await strict.controlPlane.push(update)).errorDetail?.message, problem);
    t.match((await lenient.controlPlane.push(update)).errorDetail?.message, problem);
  }
  const badPort = endpoints('orders', [], listing(checkedOn(a, { port_value: 70_000 })));
  t.match(
    (await strict.controlPlane.push(badPort)).errorDetail?.message,
    'health_check_config.port_value',
  );
  t.same([await strict.answering(), await lenient.answering()], ['a', 'a']);
  t.notOk((await lenient.controlPlane.push(badPort)).errorDetail, 'under `grpc` it fails alone');
  await until(() => (lenient.clock.advance(10_000), lenient.isFailing(a)));
  t.match((await lenient.failure(URL)).message, 'health_check_config.port_value');
});
