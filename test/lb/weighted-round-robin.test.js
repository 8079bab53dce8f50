'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const { Reader } = require('protobufjs');
const t = require('tap');
const { cluster, endpoints, service } = require('xds-mesh/testing');
const { DEFAULT_PATH, refusingAddress, startBackends } = require('../support/backend');
const { PATIENCE_MS, until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const { orcaReport, reportLoad } = require('../support/orca');

const POLICIES = 'type.googleapis.com/envoy.extensions.load_balancing_policies';
const OUT_OF_BAND = { enable_oob_load_report: true, blackout_period: '0s' };
const identity = bytes => bytes;

function weighted(settings) {
  const listOf = (type, fields) => ({
    policies: [
      { typed_extension_config: { typed_config: { '@type': `${POLICIES}.${type}`, ...fields } } },
    ],
  });
  const policy = listOf(
    'client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin',
    settings,
  );
  return {
    load_balancing_policy: listOf('wrr_locality.v3.WrrLocality', {
      endpoint_picking_policy: policy,
    }),
  };
}

/** Every backend has answered once by the time this resolves, and the clock has not moved. */
async function startWeighted(t, backends, settings, apiType) {
  const mesh = await startMesh(t, { apiType, manualClock: true });
  await mesh.controlPlane.push(service('orders', backends, { cluster: weighted(settings) }));
  await mesh.client.untilAnswers(
    'orders',
    backends.map(({ name }) => name),
  );
  /** Whether calls are shared as `expected` says, give or take the scheduler's phase. */
  const shares = async expected => {
    const total = Object.values(expected).reduce((a, b) => a + b);
    const found = await mesh.client.tally('orders', total);
    const ok = Object.entries(expected).every(([name, n]) => Math.abs((found[name] ?? 0) - n) <= 2);
    return { ok, found };
  };
  const expectShares = async (expected, message) => {
    const { ok, found } = await shares(expected);
    t.ok(ok, message ?? 'calls follow the weights', { found, wanted: expected });
  };
  const untilShares = expected =>
    until(
      async () => mesh.clock.advance(1000) ?? (await shares(expected)).ok,
      JSON.stringify(expected),
    );
  return { ...mesh, expectShares, untilShares };
}

/** A backend that also serves out-of-band reports. `streams` has those that are open. */
async function startStreamingBackend(t, name, report) {
  const server = new grpc.Server();
  const backend = { name, streams: new Set(), intervals: [] };
  const trailers = new grpc.Metadata();
  trailers.set('endpoint-load-metrics-bin', orcaReport({ qps: 1, cpu: 1 }));
  const answer = (_, reply) => reply(null, Buffer.from(name), trailers);
  const stream = call => {
    // The seconds of the request's first field, after two tags and a length.
    backend.intervals.push(Reader.create(call.request).skip(3).uint32());
    backend.streams.add(call.on('cancelled', () => backend.streams.delete(call)));
    call.write(Buffer.from([0xff]));
    call.write(orcaReport(report));
  };
  const method = '/xds.service.orca.v3.OpenRcaService/StreamCoreMetrics';
  server.register(DEFAULT_PATH, answer, identity, identity, 'unary');
  if (report) server.register(method, stream, identity, identity, 'serverStream');
  const bind = promisify(server.bindAsync.bind(server));
  backend.address = `127.0.0.1:${await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure())}`;
  t.teardown(() => server.forceShutdown());
  return backend;
}

testBothVariants(t, 'calls converge on the capacities that backends report', async (t, apiType) => {
  const backends = await startBackends(t, 'small', 'medium', 'large');
  const capacities = { small: 100, medium: 200, large: 500 };
  const { client, clock, expectShares } = await startWeighted(t, backends, {}, apiType);
  // Each second, a backend reports the load that the last second's calls put on it.
  for (let second = 0; second < 12; second++) {
    const counts = await client.tally('orders', 16);
    for (const backend of backends) {
      const qps = counts[backend.name] ?? 1;
      reportLoad(backend, { qps, cpu: qps / capacities[backend.name] });
    }
    if (second === 9)
      await expectShares({ small: 20, medium: 20, large: 20 }, 'even in the blackout');
    clock.advance(1000);
  }
  await expectShares({ small: 10, medium: 20, large: 50 });
});

t.test('weights change once a period, expire, and then have a new blackout', async t => {
  const [blue, green] = await startBackends(t, 'blue', 'green');
  reportLoad(blue, { qps: 100, cpu: 0.25 });
  reportLoad(green, { qps: 100, cpu: 0.75 });
  const settings = {
    blackout_period: '5s',
    weight_update_period: '2s',
    weight_expiration_period: '20s',
  };
  const { controlPlane, clock, expectShares } = await startWeighted(t, [blue, green], settings);
  clock.advance(5000);
  await expectShares({ blue: 30, green: 10 });
  await controlPlane.push(
    cluster('orders', weighted({ ...settings, error_utilization_penalty: 2 })),
  );
  await expectShares({ blue: 30, green: 10 }, 'weights outlast a change of settings');

  reportLoad(blue, { qps: 25, cpu: 0.75 });
  clock.advance(1999);
  await expectShares({ blue: 30, green: 10 }, 'the period is not over');
  clock.advance(1);
  await expectShares({ blue: 8, green: 32 });

  clock.advance(20_000);
  await expectShares({ blue: 20, green: 20 }, 'expired');
  clock.advance(4000);
  await expectShares({ blue: 20, green: 20 }, 'in a new blackout');
  clock.advance(2000);
  await expectShares({ blue: 8, green: 32 });
});

t.test('a weight comes from the chosen utilization and the rate of errors', async t => {
  const [blue, green] = await startBackends(t, 'blue', 'green');
  reportLoad(green, { qps: 100, cpu: 0.25 });
  const { client, clock, expectShares } = await startWeighted(t, [blue, green], {
    blackout_period: '0s',
    error_utilization_penalty: 2,
    metric_names_for_computing_utilization: [
      'named_metrics.a.b',
      'utilization.gpu',
      'mem_utilization',
      'named_metrics.toString',
    ],
  });
  const reports = {
    cpu: { cpu: 0.75 },
    'application before cpu': { cpu: 0.1, application: 0.75 },
    'the highest named metric': { application: 0.1, mem: 0.5, named: { 'a.b': 0.75, c: 9 } },
    'not a NaN or a negative': { mem: NaN, named: { 'a.b': -1 }, utilization: { gpu: 0.75 } },
    errors: { cpu: 0.25, eps: 25 },
  };
  for (const [title, report] of Object.entries(reports)) {
    reportLoad(blue, { qps: 1, cpu: 0.01 });
    await client.untilAnswers('orders', 'blue');
    reportLoad(blue, { qps: 100, ...report });
    await client.untilAnswers('orders', 'blue');
    clock.advance(1000);
    await expectShares({ blue: 10, green: 30 }, title);
  }
});

t.test('a garbage report changes nothing, and a silent backend gets the mean', async t => {
  const backends = await startBackends(t, 'blue', 'green', 'silent');
  const [blue, green] = backends;
  reportLoad(blue, { qps: 100, cpu: 0.25 });
  reportLoad(green, { qps: 100, cpu: 0.75 });
  const { client, clock, expectShares } = await startWeighted(t, backends, {
    blackout_period: '0s',
  });
  for (const garbage of [
    Buffer.from([0xff, 0xff]),
    {},
    { qps: NaN, cpu: 1 },
    { qps: -1, cpu: -1 },
    { qps: Infinity, cpu: 1 },
    { qps: 1e308, cpu: 1e-308 },
    { qps: 1, cpu: 1, eps: -0.999 },
  ]) {
    reportLoad(blue, garbage);
    await client.untilAnswers('orders', 'blue');
    clock.advance(1000);
    await expectShares({ blue: 18, green: 6, silent: 12 });
  }
});

t.test('a new backend starts slowly if the policy says so', async t => {
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const settings = { slow_start_config: { slow_start_window: '60s' } };
  const { controlPlane, client, clock, expectShares } = await startWeighted(t, [blue], settings);
  clock.advance(60_000);
  await controlPlane.push(endpoints('orders', [blue, green]));
  await client.untilAnswers('orders', 'green');
  clock.advance(30_000);
  await expectShares({ blue: 40, green: 20 });
});

t.test('a negative penalty is rejected by name', async t => {
  const { controlPlane } = await startWeighted(t, await startBackends(t, 'blue'), {});
  const reply = await controlPlane.push(
    cluster('orders', weighted({ error_utilization_penalty: -1 })),
  );
  t.match(reply.errorDetail.message, 'error_utilization_penalty is -1');
});

testBothVariants(t, 'out-of-band streams follow the configuration', async (t, apiType) => {
  const blue = await startStreamingBackend(t, 'blue', { qps: 300, cpu: 1 });
  const green = await startStreamingBackend(t, 'green', { qps: 100, cpu: 1 });
  const mesh = await startWeighted(t, [blue, green], OUT_OF_BAND, apiType);
  const { controlPlane, untilShares, clock } = mesh;
  await untilShares({ blue: 30, green: 10 });

  for (const call of blue.streams) call.end();
  await until(() => clock.advance(100) ?? blue.intervals.length === 2);
  await controlPlane.push(
    cluster('orders', weighted({ ...OUT_OF_BAND, oob_reporting_period: '3s' })),
  );
  await until(() => blue.intervals.length === 3 && blue.streams.size === 1);
  t.strictSame(blue.intervals, [10, 10, 3], 'reopened when it ends, and for a new period');

  await controlPlane.push(endpoints('orders', [blue]));
  await until(() => green.streams.size === 0);
  await controlPlane.push(cluster('orders', weighted({})));
  await until(() => blue.streams.size === 0);
});

t.test('an endpoint with several addresses reports on the one that connects', async t => {
  const blue = await startStreamingBackend(t, 'blue', { qps: 300, cpu: 1 });
  const green = await startStreamingBackend(t, 'green', { qps: 100, cpu: 1 });
  const { controlPlane, untilShares } = await startWeighted(t, [green], OUT_OF_BAND);
  const assignment = endpoints('orders', [await refusingAddress(t), blue, green]);
  const listed = assignment.endpoints[0].lb_endpoints;
  listed[0].endpoint.additional_addresses = [listed.splice(1, 1)[0].endpoint];
  await controlPlane.push(assignment);
  await untilShares({ blue: 30, green: 10 });
  t.equal(blue.streams.size, 1);
});

t.test('a backend with no out-of-band service still serves, with one warning', async t => {
  const blue = await startStreamingBackend(t, 'blue', { qps: 300, cpu: 1 });
  const plain = await startStreamingBackend(t, 'plain');
  const { warnings, clock, expectShares } = await startWeighted(t, [blue, plain], OUT_OF_BAND);
  await until(() => warnings.length > 0);
  clock.advance(60_000);
  await expectShares({ blue: 20, plain: 20 });
  t.equal(warnings.length, 1);
  t.match(warnings[0], `${plain.address} does not serve`);
});

t.test('an out-of-band stream does not keep the process alive', async t => {
  const blue = await startStreamingBackend(t, 'blue', { qps: 300, cpu: 1 });
  const { controlPlane } = await startMesh(t);
  await controlPlane.push(service('orders', [blue], { cluster: weighted(OUT_OF_BAND) }));
  const script = `
    const grpc = require('@grpc/grpc-js');
    require('xds-mesh').register();
    const client = new grpc.Client('xds:///orders', grpc.credentials.createInsecure());
    client.makeUnaryRequest('${DEFAULT_PATH}', b => b, String, Buffer.alloc(0), console.log);
    process.stdin.resume();`;
  const env = {
    ...process.env,
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()),
  };
  const options = { env, cwd: __dirname, timeout: PATIENCE_MS };
  const running = promisify(execFile)(process.execPath, ['-e', script], options);
  await until(() => blue.streams.size === 1).finally(() => running.child.stdin.end());
  t.equal((await running).stdout.trim(), 'null blue');
});
