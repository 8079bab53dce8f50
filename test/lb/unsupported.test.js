'use strict';

// An invalid Cluster is NACKed. A valid setting that we lack fails only the cluster that has it.
const net = require('node:net');
const t = require('tap');
const { ClusterType, EndpointsType, SecretType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { run } = require('../cli/command');
const { listenerWith } = require('../routing/filter-configs');
const { key, limit, rule, shared } = require('../routing/rate-limit-configs');
const { startTlsServer, upstreamTls, ca, inline } = require('../security/support');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { aggregate, inlineCluster, rawEndpoints } = require('../support/clusters');
const envoy = require('../support/envoy');
const { startHttpBackend } = require('../support/http');
const {
  ORDERS,
  protocolOptions,
  serve,
  start,
  startHttpBackends,
  typed,
} = require('../support/http-upstream');
const { startRateLimiter } = require('../support/rate-limiter');
const { scratch } = require('../support/scratch');

const extension = (type, fields) => ({
  name: 'x',
  typed_config: typed(`extensions.${type}`, fields),
});
const NOT_EDS = { type: undefined, eds_cluster_config: undefined };
const CHECK = { timeout: '1s', interval: '1s', healthy_threshold: 1, unhealthy_threshold: 1 };
const NAMED_PORT = { address: { socket_address: { address: '127.0.0.1', named_port: 'http' } } };
const SUBSETS = { lb_subset_config: { fallback_policy: 'ANY_ENDPOINT' } };
const tls = fields => ({ transport_socket: upstreamTls(fields) });
const asTypedStruct = value => ({
  typed_extension_protocol_options: {
    http: { '@type': 'type.googleapis.com/xds.type.v3.TypedStruct', type_url: 'a/b', value },
  },
});
const policy = type => ({
  load_balancing_policy: {
    policies: [{ typed_extension_config: extension(`load_balancing_policies.${type}`) }],
  },
});

/** A gRFC has the resource NACKed. */
const GRFC = { grfc: true };
/** It also asks for other TLS than a plaintext cluster has. */
const TLS = { grfc: true, changesSecurity: true };
/** Under gRPC's rules it fails only HTTP requests. */
const HTTP = { httpOnly: true };

const UNSUPPORTED = [
  [
    'cluster_type.typed_config',
    { ...NOT_EDS, cluster_type: extension('clusters.redis.v3.RedisClusterConfig') },
    GRFC,
  ],
  ['lb_policy', { lb_policy: 'CLUSTER_PROVIDED' }, GRFC],
  ['load_balancing_policy.policies', policy('subset.v3.Subset'), GRFC],
  [
    'ring_hash_lb_config.hash_function',
    { lb_policy: 'RING_HASH', ring_hash_lb_config: { hash_function: 'MURMUR_HASH_2' } },
    GRFC,
  ],
  ['lrs_server', { lrs_server: { ads: {} } }, GRFC],
  [
    'load_assignment.endpoints[0].lb_endpoints[0].endpoint.address.socket_address.named_port',
    inlineCluster('x', 'STATIC', [], {
      load_assignment: envoy.inline(rawEndpoints('x', NAMED_PORT)),
    }),
    GRFC,
  ],
  ['lb_subset_config', SUBSETS],
  ['filters', { filters: [{ name: 'metadata_exchange' }] }],
  [
    'health_checks[0].custom_health_check',
    { health_checks: [{ ...CHECK, custom_health_check: { name: 'redis' } }] },
  ],
  [
    'health_checks[0].http_health_check.codec_client_type',
    { health_checks: [{ ...CHECK, http_health_check: { path: '/', codec_client_type: 'HTTP3' } }] },
  ],
  [
    'upstream_bind_config has a port',
    { upstream_bind_config: { source_address: { address: '127.0.0.1', port_value: 1 } } },
  ],
  [
    'typed_extension_protocol_options.http_filters[0]',
    protocolOptions({ http_filters: [extension('filters.http.lua.v3.Lua')] }),
  ],
  [
    'typed_extension_protocol_options.http_filters[0]',
    protocolOptions({ http_filters: [extension('filters.http.rbac.v3.RBAC')] }),
    { changesSecurity: true },
  ],
  ['which may hide HttpProtocolOptions', asTypedStruct({ auto_config: {} })],
  [
    'which may hide HttpProtocolOptions',
    asTypedStruct({ http_filters: [extension('filters.http.rbac.v3.RBAC')] }),
    { changesSecurity: true },
  ],
  [
    'explicit_http_config.http3_protocol_options',
    protocolOptions({ explicit_http_config: { http3_protocol_options: {} } }),
    HTTP,
  ],
  [
    'transport_socket.typed_config has type',
    { transport_socket: extension('transport_sockets.alts.v3.Alts') },
    TLS,
  ],
  ['validation_context.crl', tls({ trust: { crl: inline('list') } }), TLS],
  ['validation_context.max_verify_depth', tls({ trust: { max_verify_depth: 1 } }), TLS],
  ['allow_renegotiation', tls({ allow_renegotiation: true }), TLS],
  ['trusted_ca is required', tls({ trust: { trusted_ca: undefined } }), TLS],
  ['transport_socket_matcher', { transport_socket_matcher: {} }, TLS],
  ['transport_socket asks for TLS', { ...aggregate('x', 'other'), ...tls() }, TLS],
  ['lb_subset_config', { ...SUBSETS, ...tls() }, { changesSecurity: true }],
  ['transport_socket_matcher', { filters: [{}], transport_socket_matcher: {} }, TLS],
];

/** Starts a client that is subscribed to the cluster `other`, so that every push is answered. */
async function startServing(t, profile) {
  const blue = await startBackend(t, 'blue');
  const mesh = await start(t, { profile });
  await mesh.push(service('other', [blue]));
  await mesh.client.whoAnswers('other');
  return { ...mesh, blue };
}

for (const profile of ['grpc', 'envoy']) {
  const table = UNSUPPORTED.filter(([, , how]) => profile === 'envoy' || !how?.httpOnly);

  t.test(`a new cluster fails alone, unless a gRFC has it NACKed (${profile})`, async t => {
    const { push, client, failure, resource, xds, blue } = await startServing(t, profile);
    for (const [index, [path, fields, how]] of table.entries()) {
      const name = `cold-${index}`;
      await push(service(name, [blue], { cluster: { ...fields, name } }));
      t.match((await client.failure(name)).details, path, `a call names ${path}`);
      t.match(await failure(`http://${name}/`), { code: 'RESOURCE_INVALID', message: path });
      t.match(xds.dump().clusters.find(each => each.name === name).error.message, path);
      const isNacked = profile === 'grpc' && how?.grfc;
      t.equal(resource(ClusterType, name).state, isNacked ? 'NACKED' : 'ACKED', path);
    }
    t.equal(await client.whoAnswers('other'), 'blue');
    t.equal(blue.calls.length, 2, 'no call of a failed cluster was sent');
  });

  t.test(`a serving cluster is kept, unless its security changes too (${profile})`, async t => {
    const { push, client, blue } = await startServing(t, profile);
    for (const [path, fields, how] of table) {
      await push(service('orders', [blue]));
      await client.untilAnswers('orders', 'blue');
      const { errorDetail } = await push(cluster('orders', { ...fields, name: 'orders' }));
      if (how?.changesSecurity) {
        t.notOk(errorDetail, `${path} is accepted`);
        t.match((await client.failure('orders')).details, path);
      } else {
        t.match(errorDetail?.message, path, `${path} is NACKed`);
        t.equal(await client.whoAnswers('orders'), 'blue');
      }
    }
  });

  t.test(`a cluster that is invalid as well is NACKed (${profile})`, async t => {
    const { push, client, resource, blue } = await startServing(t, profile);
    await push(service('orders', [blue], { cluster: { ...SUBSETS, connect_timeout: '-1s' } }));
    t.match((await client.failure('orders')).details, 'connect_timeout is negative');
    t.equal(resource(ClusterType, 'orders').state, 'NACKED');
  });

  t.test(`an assignment fails its cluster on the same terms (${profile})`, async t => {
    const { push, client, resource, blue } = await startServing(t, profile);
    const lacking = rawEndpoints('orders', NAMED_PORT);
    await push(service('orders', [blue], { endpoints: lacking }));
    t.match((await client.failure('orders')).details, 'named_port is not supported');
    t.equal(resource(EndpointsType, 'orders').state, profile === 'grpc' ? 'NACKED' : 'ACKED');

    await push(endpoints('orders', [blue]));
    await client.untilAnswers('orders', 'blue');
    t.match((await push(lacking)).errorDetail?.message, 'named_port');
    t.equal(await client.whoAnswers('orders'), 'blue');

    const labels = { 'envoy.transport_socket_match': { tunnel: 'http' } };
    lacking.endpoints[0].lb_endpoints[0].metadata = { filter_metadata: labels };
    t.notOk((await push(lacking)).errorDetail, 'a new label may ask for TLS');
    t.match((await client.failure('orders')).details, 'named_port');
  });
}

t.test('an endpoint in plaintext is not kept once its labels ask for TLS', async t => {
  const { push, client, blue } = await startServing(t, 'envoy');
  const [host, port] = blue.address.split(':');
  const at = (port_value, mode, more) => ({
    endpoint: { address: { socket_address: { address: host, port_value, ...more } } },
    metadata: mode && { filter_metadata: { 'envoy.transport_socket_match': { mode } } },
  });
  const listing = (...lb_endpoints) => ({
    ...rawEndpoints('orders'),
    endpoints: [{ lb_endpoints }],
  });
  const fields = {
    ...tls(),
    transport_socket_matches: [
      {
        match: { mode: 'plain' },
        transport_socket: extension('transport_sockets.raw_buffer.v3.RawBuffer'),
      },
    ],
  };
  const byEds = (mode, ...more) => listing(at(Number(port), mode), ...more);
  const inlined = (mode, more) => {
    const load_assignment = envoy.inline(byEds(mode));
    return cluster('orders', { ...fields, ...NOT_EDS, type: 'STATIC', load_assignment, ...more });
  };
  const udp = at(1, 'plain', { protocol: 'UDP' });
  for (const [serving, lacking, path] of [
    [
      service('orders', [], { cluster: fields, endpoints: byEds('plain') }),
      mode => byEds(mode, udp),
      'protocol must be TCP',
    ],
    [inlined('plain'), mode => inlined(mode, SUBSETS), 'lb_subset_config'],
  ]) {
    await push(serving);
    await client.untilAnswers('orders', 'blue');
    t.match((await push(lacking('plain'))).errorDetail?.message, path);
    t.equal(await client.whoAnswers('orders'), 'blue');
    t.notOk((await push(lacking(undefined))).errorDetail);
    t.match((await client.failure('orders')).details, path);
  }
});

t.test("a cluster's disabled filter that we lack fails the routes that turn it on", async t => {
  const { push, fetch, failure } = await start(t, { profile: 'envoy' });
  const web = await startHttpBackend(t, 'web');
  const http_filters = [{ ...extension('filters.http.lua.v3.Lua'), disabled: true }];
  const typed_per_filter_config = { x: typed('config.route.v3.FilterConfig', { config: {} }) };
  const on = route('orders', { match: { prefix: '/on' }, typed_per_filter_config });
  await push(
    service('orders', [web], {
      cluster: protocolOptions({ http_filters }),
      routes: routes('orders', [on, route('orders')]),
    }),
  );
  t.equal((await fetch(ORDERS)).status, 200);
  t.match((await failure(`${ORDERS}on`)).message, /Cluster "orders".*Lua/);
  t.equal(web.requests.length, 1);
});

t.test('nothing connects to a cluster that has a setting we lack', async t => {
  const { push, client, fetch, failure, xds, blue } = await startServing(t, 'envoy');
  const untouched = await serve(t, net.createServer());
  const web = await startHttpBackend(t, 'web');
  const health_checks = [{ ...CHECK, tcp_health_check: {} }];
  const fields = { ...tls({ trust: { crl: inline('list') } }), health_checks };
  const action = { request_mirror_policies: [{ cluster: 'rls' }] };
  await push(
    service('rls', [untouched], { cluster: fields }),
    service('either', [], { cluster: aggregate('either', 'rls', 'other') }),
    ...Object.entries({ grpc: blue, http: web }).map(([name, backend]) =>
      service(name, [backend], { routes: routes(name, [route(name, { action })]) }),
    ),
    service('orders', [web], {
      listener: listenerWith(limit(shared({ failure_mode_deny: true }))),
      routes: routes('orders', 'orders', { virtualHost: { rate_limits: [rule(key('all'))] } }),
    }),
  );
  t.match((await client.failure('rls')).details, 'crl');
  t.match((await failure('http://rls/')).message, 'crl');
  t.match(JSON.stringify(await xds.explain('rls')), 'crl');
  t.equal(await client.whoAnswers('either'), 'blue', "an aggregate's other member serves");
  await xds.explain('either');
  t.equal(await client.whoAnswers('grpc'), 'blue', 'a mirrored call');
  t.equal((await fetch('http://http/')).status, 200, 'a mirrored request');
  t.equal((await fetch(ORDERS)).status, 500, "a filter's service");
  t.equal(await client.whoAnswers('other'), 'blue');
  t.equal(untouched.connections, 0);
});

t.test('a plaintext cluster that turns to TLS we lack gets no more of anything', async t => {
  const { push, fetch, failure } = await start(t, { profile: 'envoy' });
  const [web, shadow] = await startHttpBackends(t, 'web', 'shadow');
  const limiter = await startRateLimiter(t);
  const health_checks = [{ ...CHECK, http_health_check: { path: '/healthz' } }];
  const action = { request_mirror_policies: [{ cluster: 'shadow' }] };
  await push(
    service('rls', [limiter]),
    service('shadow', [shadow], { cluster: { health_checks } }),
    service('orders', [web], {
      listener: listenerWith(limit(shared())),
      routes: routes('orders', [route('orders', { action })], {
        virtualHost: { rate_limits: [rule(key('all'))] },
      }),
    }),
  );
  await fetch('http://shadow/');
  await fetch(`${ORDERS}first`);
  await until(() => shadow.requests.some(({ url }) => url === '/first'), 'the mirror');

  const lacking = tls({ trust: { crl: inline('list') } });
  await push(cluster('rls', lacking), cluster('shadow', { ...lacking, health_checks }));
  t.match((await failure('http://shadow/')).message, 'crl');
  t.equal((await fetch(`${ORDERS}second`)).status, 200);
  await until(() => shadow.sockets.size === 0, 'the connections of requests and probes to close');
  t.notOk(shadow.requests.some(({ url }) => url === '/second'));
  t.equal(limiter.requests.length, 1);
});

t.test('a cluster with TLS is kept while that stays the same, however it is written', async t => {
  const server = await startTlsServer(t, { dns: ['a.test'] });
  const { push, fetch, failure } = await start(t, { profile: 'envoy' });
  const secured = (sni, match, more) => ({
    transport_socket: upstreamTls({ sni }),
    transport_socket_matches: [{ match, transport_socket: upstreamTls() }],
    ...more,
  });
  const address = `127.0.0.1:${server.port}`;
  await push(service('orders', [address], { cluster: secured('a.test', { a: 1, b: 2 }) }));
  t.equal((await fetch(ORDERS)).status, 200);
  const same = await push(cluster('orders', secured('a.test', { b: 2, a: 1 }, SUBSETS)));
  t.match(same.errorDetail?.message, 'lb_subset_config');
  t.equal((await fetch(ORDERS)).status, 200);
  await push(cluster('orders', secured('b.test', { a: 1, b: 2 }, SUBSETS)));
  t.match((await failure(ORDERS)).message, 'lb_subset_config');
});

t.test('a validation context by SDS that asks for a check we lack believes nobody', async t => {
  const server = await startTlsServer(t, { dns: ['a.test'] });
  const { push, fetch, failure } = await start(t, { profile: 'envoy' });
  const roots = more => ({
    '@type': SecretType.typeUrl,
    name: 'roots',
    validation_context: { trusted_ca: inline(ca.cert), ...more },
  });
  const common_tls_context = {
    validation_context_sds_secret_config: { name: 'roots', sds_config: { ads: {} } },
  };
  const fields = { ...tls({ common_tls_context }), max_requests_per_connection: 1 };
  await push(service('orders', [`127.0.0.1:${server.port}`], { cluster: fields }), roots());
  t.equal((await fetch(ORDERS)).status, 200);
  t.notOk((await push(roots({ verify_certificate_spki: ['a'] }))).errorDetail);
  t.match(
    (await failure(ORDERS)).message,
    'validation_context.verify_certificate_spki is not supported',
  );
  t.equal(server.seen.length, 1);
});

t.test("a bootstrap's static cluster fails alone, and validate names the setting", async t => {
  const blue = await startBackend(t, 'blue');
  const names = UNSUPPORTED.map((_, index) => `static-${index}`);
  const clusters = UNSUPPORTED.map(([, fields], index) =>
    envoy.staticCluster(names[index], [blue], { ...fields, name: names[index] }),
  );
  const bootstrap = {
    node: { id: 'a', cluster: 'b' },
    static_resources: {
      listeners: [...names, 'other'].map(name =>
        envoy.inline(listener(name, { routes: routes(name, name) })),
      ),
      clusters: [...clusters, envoy.staticCluster('other', [blue])].map(envoy.inline),
    },
  };
  const file = scratch(t);
  const { dial } = envoy.startEnvoyClient(t, file, bootstrap);
  const saved = file('checked.json', JSON.stringify(bootstrap));
  const { stdout } = await run(t, ['validate', '--json', saved]);
  const [{ errors }] = JSON.parse(stdout).files;
  for (const [index, [path]] of UNSUPPORTED.entries()) {
    t.match((await dial(names[index]).failure()).details, path);
    t.ok(
      errors.some(text => text.includes(`"${names[index]}"`) && text.includes(path)),
      `validate names ${path}`,
    );
  }
  t.equal(await dial('other').whoAnswers(), 'blue');
});
