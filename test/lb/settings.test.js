'use strict';

// A cluster's setting that decides where requests go is applied, or they fail with its name.
const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ClusterType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { startBackend, startBackends, startSilentListener } = require('../support/backend');
const { until } = require('../support/caller');
const { edsCluster, inlineCluster } = require('../support/clusters');
const { ORDERS, hold, protocolOptions, typed } = require('../support/http-upstream');
const { start, startHttpBackends } = require('../support/http-upstream');

const ENVOY = { profile: 'envoy' };
const filter = (name, type, fields) => ({
  name,
  typed_config: typed(`extensions.filters.http.${type}`),
  ...fields,
});
const CODEC = filter('codec', 'upstream_codec.v3.UpstreamCodec');
const script = fields => filter('script', 'lua.v3.Lua', fields);

function policyList(typed_config) {
  const policies = [{ typed_extension_config: { name: 'policy', typed_config } }];
  return { load_balancing_policy: { policies } };
}

const policy = (type, fields) =>
  policyList(typed(`extensions.load_balancing_policies.${type}`, fields));

const grpcJsPolicy = (name, value) =>
  policyList({
    '@type': 'type.googleapis.com/xds.type.v3.TypedStruct',
    type_url: `type.googleapis.com/${name}`,
    value,
  });

/** Endpoints that are listed, and must never be called: nothing listens there. */
const unhealthy = (count, weight) =>
  Array.from({ length: count }, (_, i) => ({
    address: `127.0.9.${i + 1}:1`,
    health: 'UNHEALTHY',
    weight,
  }));

for (const profile of ['grpc', 'envoy']) {
  t.test(`a setting that we lack fails its cluster alone (${profile})`, async t => {
    const blue = await startBackend(t, 'blue');
    const mesh = await start(t, { profile });
    await mesh.push(service('orders', [blue]), service('other', [blue]));
    const extension = (type, fields) => ({
      name: 'x',
      typed_config: typed(`extensions.${type}`, fields),
    });
    const dns = inlineCluster('orders', 'STRICT_DNS', [blue]);
    for (const [path, fields] of Object.entries({
      'http_filters[0].typed_config has type': protocolOptions({ http_filters: [script(), CODEC] }),
      'options.retry_policy': protocolOptions({ retry_policy: { retry_on: '5xx' } }),
      request_mirror_policies: protocolOptions({ request_mirror_policies: [{ cluster: 'other' }] }),
      error_matcher: {
        outlier_detection: {},
        ...protocolOptions({ outlier_detection: { error_matcher: { any_match: true } } }),
      },
      detect_degraded_hosts: { outlier_detection: { detect_degraded_hosts: true } },
      upstream_config: {
        upstream_config: extension('upstreams.http.tcp.v3.TcpConnectionPoolProto'),
      },
      connection_pool_per_downstream: { connection_pool_per_downstream_connection: true },
      high_watermark_timeout: { per_connection_buffer_high_watermark_timeout: '5s' },
      typed_dns_resolver_config: {
        ...dns,
        typed_dns_resolver_config: extension(
          'network.dns_resolver.hickory.v3.HickoryDnsResolverConfig',
        ),
      },
      oob_reporting_config: policy(
        'client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin',
        {
          enable_oob_load_report: true,
          oob_reporting_config: { port_value: 9001 },
        },
      ),
    })) {
      t.notOk((await mesh.push(cluster('orders', fields))).errorDetail, `${path} is accepted`);
      t.match((await mesh.client.failure('orders')).details, path);
      t.match(await mesh.failure(ORDERS), { code: 'RESOURCE_INVALID', message: path });
    }
    t.equal(await mesh.client.whoAnswers('other'), 'blue');
    const harmless = [script({ is_optional: true }), script({ disabled: true }), CODEC];
    await mesh.push(cluster('orders', protocolOptions({ http_filters: harmless })));
    await mesh.client.untilAnswers('orders', 'blue');
  });
}

t.test('a cluster that must keep the case of header names takes no HTTP request', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const mesh = await start(t, ENVOY);
  const type = 'extensions.http.header_formatters.preserve_case.v3.PreserveCaseFormatterConfig';
  const header_key_format = { stateful_formatter: { name: 'x', typed_config: typed(type) } };
  await mesh.push(
    service('orders', [blue], { cluster: { http_protocol_options: { header_key_format } } }),
  );
  t.match((await mesh.failure(ORDERS)).message, 'header_key_format.stateful_formatter');
});

t.test('endpoints go stale unless they are sent again', async t => {
  const [blue] = await startHttpBackends(t, 'blue');
  const mesh = await start(t, { manualClock: true });
  const assignment = endpoints('orders', [blue], { policy: { endpoint_stale_after: '10s' } });
  await mesh.push(listener('orders'), routes('orders', 'orders'), cluster('orders'), assignment);
  t.equal(await mesh.outcome(), 'blue');
  await mesh.controlPlane.stop();
  mesh.clock.advance(9000);
  t.equal(await mesh.outcome(), 'blue');
  mesh.clock.advance(1000);
  await until(async () => (await mesh.outcome()) !== 'blue');
  t.match(await mesh.failure(ORDERS), {
    code: 'RESOURCE_EXPIRED',
    message: 'endpoint_stale_after',
  });
  await mesh.controlPlane.restart();
  await until(async () => (mesh.clock.advance(1000), (await mesh.outcome()) === 'blue'));
});

t.test("grpc-js's own policies can be named in a TypedStruct", async t => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const mesh = await start(t, { manualClock: true });
  const use = async (name, value) =>
    (await mesh.push(cluster('orders', grpcJsPolicy(name, value)))).errorDetail?.message;
  const chosen = () => mesh.resource(ClusterType, 'orders').value.policy;
  await mesh.push(service('orders', [a, b]));
  await mesh.client.untilAnswers('orders', ['a', 'b']);
  await use('weighted_round_robin', {
    blackout_period: '1.5s',
    weight_update_period: { seconds: 2 },
  });
  t.match(chosen().settings, { blackoutMs: 1500, updateMs: 2000 });
  t.same(await mesh.client.tally('orders', 10), { a: 5, b: 5 });
  await use('ring_hash', { min_ring_size: 16 });
  t.match(chosen(), { name: 'ring_hash', settings: { minSize: 16 } });
  await use('pick_first', {});
  t.same(await mesh.client.tally('orders', 10), { a: 10 });
  t.match(await use('pick_first', { shuffleAddressList: 1 }), 'value.shuffleAddressList must be');
  t.match(await use('outlier_detection', {}), 'value.child_policy has no policy');
  t.match(await use('no_such_policy', {}), '"no_such_policy"');

  await use('outlier_detection', {
    interval: { seconds: 1, nanos: 0 },
    failure_percentage_ejection: { minimum_hosts: 2, request_volume: 2 },
    child_policy: [{ no_such_policy: {} }, { round_robin: {} }],
  });
  await mesh.client.untilAnswers('orders', 'b');
  b.failWith(status.INTERNAL);
  t.same(await mesh.client.tally('orders', 40), { a: 20, INTERNAL: 20 });
  mesh.clock.advance(1000);
  await until(async () => (await mesh.outcome()) !== 'blue');
  t.same(await mesh.client.tally('orders', 10), { a: 10 });
});

t.test('outlier detection', async t => {
  const QUIET = {
    enforcing_consecutive_5xx: 0,
    enforcing_success_rate: 0,
    max_ejection_percent: 50,
  };
  const VOLUMES = { failure_percentage_minimum_hosts: 2, failure_percentage_request_volume: 2 };
  async function serve(t, fail, outlier_detection) {
    const [good, bad] = await startHttpBackends(t, 'good', 'bad');
    bad.handler = fail;
    const mesh = await start(t, { ...ENVOY, manualClock: true });
    await mesh.push(service('orders', [good, bad], { cluster: { outlier_detection } }));
    await mesh.tally(8);
    mesh.clock.advance(10_000);
    return mesh;
  }

  t.test('ejects a host whose failures equal the threshold, and jitters its return', async t => {
    const mesh = await serve(t, (_, res) => res.writeHead(500).end(), {
      ...QUIET,
      ...VOLUMES,
      enforcing_failure_percentage: 100,
      failure_percentage_threshold: 100,
      base_ejection_time: '10s',
      max_ejection_time_jitter: '10s',
    });
    t.same(await mesh.tally(4), { good: 4 });
    mesh.clock.advance(10_000);
    t.same(await mesh.tally(4), { good: 4 });
    mesh.clock.advance(10_000);
    t.same(await mesh.tally(4), { good: 2, bad: 2 });
  });

  t.test('never ejects a host that has not failed, though the threshold is zero', async t => {
    const mesh = await serve(t, (_, res) => res.writeHead(500).end(), {
      ...QUIET,
      ...VOLUMES,
      enforcing_failure_percentage: 100,
      failure_percentage_threshold: 0,
    });
    t.same(await mesh.tally(4), { good: 4 });
  });

  for (const [title, rule] of Object.entries({
    'failure percentage': { ...VOLUMES, enforcing_failure_percentage_local_origin: 100 },
    'success rate': {
      success_rate_minimum_hosts: 2,
      success_rate_request_volume: 2,
      success_rate_stdev_factor: 500,
    },
  })) {
    t.test(`counts resets apart, by ${title}`, async t => {
      const mesh = await serve(t, req => req.socket.destroy(), {
        ...QUIET,
        ...rule,
        split_external_local_origin_errors: true,
        enforcing_consecutive_local_origin_failure: 0,
      });
      t.same(await mesh.tally(4), { good: 4 });
    });
  }

  t.test('under envoy, counts gRPC statuses that stand for a 5xx', async t => {
    const [good, bad] = await startBackends(t, 'good', 'bad');
    const { client, push } = await start(t, ENVOY);
    const outlier_detection = {
      consecutive_5xx: 3,
      enforcing_success_rate: 0,
      max_ejection_percent: 50,
    };
    await push(service('orders', [good, bad], { cluster: { outlier_detection } }));
    await client.untilAnswers('orders', ['good', 'bad']);
    bad.failWith(status.NOT_FOUND);
    await client.tally('orders', 10);
    t.same(await client.tally('orders', 10), { good: 5, NOT_FOUND: 5 });
    bad.failWith(status.INTERNAL);
    await client.tally('orders', 10);
    t.same(await client.tally('orders', 10), { good: 10 });
  });
});

t.test('priorities', async t => {
  const [near, far] = await startHttpBackends(t, 'near', 'far');
  const mesh = await start(t, ENVOY);
  const layout = [
    { backends: [{ address: near.address, weight: 9 }, ...unhealthy(3, 1)] },
    { priority: 1, backends: [far] },
  ];
  await mesh.push(service('orders', layout));
  t.ok((await mesh.tally(20)).far > 0, 'by number, a quarter is healthy');
  await mesh.push(endpoints('orders', layout, { policy: { weighted_priority_health: true } }));
  t.same(await mesh.tally(20), { near: 20 }, 'by weight, three quarters are');

  const common_lb_config = { zone_aware_lb_config: { fail_traffic_on_panic: true } };
  await mesh.push(
    cluster('orders', { common_lb_config }),
    endpoints('orders', [near, ...unhealthy(3)]),
  );
  t.match(await mesh.failure(ORDERS), {
    code: 'NO_HEALTHY_ENDPOINTS',
    message: 'fail_traffic_on_panic',
  });
  await mesh.push(endpoints('orders', [near, ...unhealthy(1)]));
  t.same(await mesh.tally(4), { near: 4 });
});

t.test('close_connections_on_host_set_change renews connections when hosts come or go', async t => {
  const [a, b] = await startHttpBackends(t, 'a', 'b');
  const mesh = await start(t, ENVOY);
  const common_lb_config = { close_connections_on_host_set_change: true };
  await mesh.push(service('orders', [a], { cluster: { common_lb_config } }));
  await mesh.outcome();
  await mesh.push(endpoints('orders', [{ address: a.address, weight: 2 }]));
  await mesh.outcome();
  t.equal(a.connections, 1);
  await mesh.push(endpoints('orders', [a, b]));
  await until(() => a.sockets.size === 0);
  t.same(await mesh.tally(4), { a: 2, b: 2 });
});

t.test('hashing', async t => {
  const backends = await startHttpBackends(t, 'a', 'b', 'c', 'd');
  const { h64 } = await require('xxhash-wasm')();
  const byHeader = header_name => [{ header: { header_name } }];
  const keys = Array.from({ length: 24 }, (_, i) => `user-${i}`);
  const mesh = await start(t, ENVOY);
  const table = routes('orders', [route('orders', { action: { hash_policy: byHeader('user') } })]);
  await mesh.push(listener('orders'), table);

  /** Where a ring with `each` points for each backend puts the keys. */
  function ringPlaces(each, keyOf = ({ address }) => address) {
    const ring = backends
      .flatMap(backend =>
        Array.from({ length: each }, (_, i) => [h64(`${keyOf(backend)}_${i}`), backend.name]),
      )
      .sort(([a], [b]) => (a < b ? -1 : 1));
    return keys.map(key => (ring.find(([point]) => point >= h64(key)) ?? ring[0])[1]);
  }
  async function places(header = 'user') {
    const found = [];
    for (const key of keys)
      found.push(await mesh.outcome({ headers: { user: 'x', [header]: key } }));
    return found;
  }
  const ring = (fields, members = backends) =>
    mesh.push(edsCluster('orders', members, { lb_policy: 'RING_HASH', ...fields }));

  await ring({ ring_hash_lb_config: { minimum_ring_size: 16_384 } });
  t.same(await places(), ringPlaces(4096), 'a large ring is built at its size');
  await mesh.push(endpoints('orders', backends.slice(0, 1)));
  t.same(new Set(await places()), new Set('a'), 'hosts that go are not used');

  await ring({ common_lb_config: { locality_weighted_lb_config: {} } }, [
    { weight: 1, zone: 'x', backends: backends.slice(0, 1) },
    { weight: 0, zone: 'y', backends: backends.slice(1) },
  ]);
  t.same(new Set(await places()), new Set('a'), 'a locality with no weight has no place');

  await ring({}, [
    { backends: [backends[0], ...unhealthy(1)] },
    { priority: 1, backends: [backends[1]] },
  ]);
  const spilled = keys.map(key => (h64(key) % 100n < 70n ? 'a' : 'b'));
  t.same(await places(), spilled, 'a key keeps to one priority');

  await ring(protocolOptions({ hash_policy: byHeader('tenant') }));
  t.same(await places('tenant'), ringPlaces(256), "a cluster's hash_policy overrides the route's");
  await ring(
    policy('ring_hash.v3.RingHash', {
      consistent_hashing_lb_config: { hash_policy: byHeader('shard') },
    }),
  );
  t.same(await places('shard'), ringPlaces(256), "and so does a policy's");
  await ring(protocolOptions({ hash_policy: [{ cookie: { name: 'seat', ttl: '60s' } }] }));
  const first = await mesh.fetch(ORDERS);
  await first.text();
  const headers = { cookie: first.headers.get('set-cookie').split(';')[0] };
  t.same(await mesh.tally(8, { headers }), { [first.headers.get('x-backend')]: 8 });

  const lb_endpoints = backends.map(({ name, port }) => ({
    endpoint: {
      hostname: name,
      address: { socket_address: { address: '127.0.0.1', port_value: port } },
    },
  }));
  await ring({
    common_lb_config: { consistent_hashing_lb_config: { use_hostname_for_hashing: true } },
  });
  await mesh.push(endpoints('orders', [], { endpoints: [{ lb_endpoints }] }));
  t.same(
    await places(),
    ringPlaces(256, ({ name }) => name),
    'by host name',
  );

  await ring({ common_lb_config: { consistent_hashing_lb_config: { hash_balance_factor: 150 } } });
  const held = backends.map(hold);
  const answers = Array.from({ length: 8 }, () => mesh.outcome({ headers: { user: 'x' } }));
  await until(() => held.flat().length === 8);
  t.equal(Math.max(...held.map(each => each.length)), 3, 'none has over 1.5 times its share');
  for (const answer of held.flat()) answer();
  await Promise.all(answers);
});

t.test('a request waits for a large Maglev table', async t => {
  const [a] = await startHttpBackends(t, 'a');
  const mesh = await start(t, ENVOY);
  const fields = { lb_policy: 'MAGLEV', maglev_lb_config: { table_size: 524_287 } };
  await mesh.push(service('orders', [a], { cluster: fields }));
  t.equal(await mesh.outcome(), 'a');
  t.same(mesh.warnings, []);
});

t.test("max_retries limits a gRPC call's retries", async t => {
  const blue = await startBackend(t, 'blue');
  const { client, push } = await start(t);
  const retry_policy = {
    retry_on: 'unavailable,internal',
    retry_back_off: { base_interval: '0.001s' },
  };
  const limited = max_retries =>
    cluster('orders', { circuit_breakers: { thresholds: [{ max_retries }] } });
  const table = routes('orders', [route('orders', { action: { retry_policy } })]);
  await push(listener('orders'), table, limited(1), endpoints('orders', [blue]));
  for (let i = 0; i < 2; i++) {
    blue.failWith(status.UNAVAILABLE, { times: 1 });
    t.equal(await client.whoAnswers('orders'), 'blue', 'a retry gives its place back');
  }
  await push(limited(0));
  blue.failWith(status.INTERNAL, { times: 1 });
  t.equal((await client.failure('orders')).code, status.INTERNAL, "the backend's status stands");
});

t.test('max_pending_requests limits the gRPC calls that wait, under grpc too', async t => {
  const { client, push } = await start(t);
  const circuit_breakers = { thresholds: [{ max_pending_requests: 0 }] };
  await push(service('orders', [await startSilentListener(t)], { cluster: { circuit_breakers } }));
  t.match((await client.failure('orders')).details, 'max_pending_requests is 0');
});

t.test("a cluster's own hash_policy applies to gRPC calls", async t => {
  const backends = await startBackends(t, 'a', 'b', 'c');
  const { client, push } = await start(t, ENVOY);
  const hashing = protocolOptions({ hash_policy: [{ header: { header_name: 'tenant' } }] });
  await push(service('orders', backends, { cluster: { lb_policy: 'RING_HASH', ...hashing } }));
  const counts = await client.tally('orders', 20, { metadata: { tenant: 'acme' } });
  t.same(Object.values(counts), [20]);
});

t.test('connections are replaced when their settings change', async t => {
  const [a] = await startHttpBackends(t, 'a');
  const sources = [];
  a.handler = (req, _, echo) => (sources.push(req.socket.remoteAddress), echo());
  const mesh = await start(t);
  await mesh.push(service('orders', [a]));
  await mesh.outcome();
  const upstream_bind_config = { source_address: { address: '127.0.0.6', port_value: 0 } };
  await mesh.push(cluster('orders', { upstream_bind_config }));
  await mesh.outcome();
  t.same(sources, ['127.0.0.1', '127.0.0.6']);
});
