'use strict';

const t = require('tap');
const { Writer } = require('protobufjs/minimal');
const { ClusterType, RouteConfigurationType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { startMesh, testBothVariants } = require('../support/mesh');

const NAME = 'orders';
const MAX_UINT32 = 2 ** 32 - 1;
const any = name => ({ '@type': `type.googleapis.com/${name}` });
const router = {
  name: 'router',
  typed_config: any('envoy.extensions.filters.http.router.v3.Router'),
};
const unknownFilter = { name: 'lua', typed_config: any('example.UnknownFilter') };
const optional = config => ({
  ...any('envoy.config.route.v3.FilterConfig'),
  config,
  is_optional: true,
});

const manager = connectionManager => listener(NAME, { connectionManager });
const filters = (...http_filters) => manager({ http_filters });
const rdsFrom = config_source => manager({ rds: { route_config_name: NAME, config_source } });
const oneRoute = fields => routes(NAME, [route(NAME, fields)]);
const matching = match => oneRoute({ match });
const header = matcher => matching({ prefix: '', headers: [matcher] });
const split = (...clusters) => oneRoute({ route: { weighted_clusters: { clusters } } });
const edsFrom = eds_config => cluster(NAME, { eds_cluster_config: { eds_config } });
const members = (...list) => endpoints(NAME, list);
const oneEndpoint = entry =>
  endpoints(NAME, [], { endpoints: [{ load_balancing_weight: 1, lb_endpoints: [entry] }] });
const socket = socket_address => oneEndpoint({ endpoint: { address: { socket_address } } });

/** Encodes `[field number, text or nested fields]` pairs, for fields that no schema has. */
function encode(fields) {
  const writer = Writer.create();
  for (const [number, value] of fields) {
    writer
      .uint32((number << 3) | 2)
      .bytes(Array.isArray(value) ? encode(value) : Buffer.from(value));
  }
  return writer.finish();
}

function routesWithRawMatch(...match) {
  const rawRoute = [
    [1, [[1, '/'], ...match]],
    [2, [[1, NAME]]],
  ];
  const bytes = encode([
    [1, NAME],
    [
      2,
      [
        [2, '*'],
        [3, rawRoute],
      ],
    ],
  ]);
  return { typeUrl: RouteConfigurationType.typeUrl, name: NAME, bytes };
}

const ROUTE = 'virtual_hosts[0].routes[0]';
const ENDPOINT = 'endpoints[0].lb_endpoints[0]';
const [A, B] = ['127.0.0.1:1', '127.0.0.1:2'];

/** Each row is a resource, then what its NACK must say. */
const INVALID = [
  [
    listener(NAME, { api_listener: { api_listener: any('example.Other') } }),
    'api_listener',
    'example.Other',
  ],
  [manager({ rds: undefined }), 'api_listener', 'rds'],
  [manager({ rds: { config_source: { ads: {} } } }), 'rds.route_config_name'],
  [rdsFrom(undefined), 'rds.config_source'],
  [rdsFrom({ path: '/etc/routes.yaml' }), 'rds.config_source'],
  [rdsFrom({ api_config_source: {} }), 'rds.config_source'],
  [rdsFrom({ ads: {}, resource_api_version: 'V2' }), 'rds.config_source', /v3/i],
  [manager({ scoped_routes: {} }), 'scoped_routes'],
  [filters(unknownFilter, router), 'http_filters[0]', 'example.UnknownFilter'],
  [filters({ ...unknownFilter, is_optional: true }), 'http_filters'],
  [filters({ ...unknownFilter, name: 'router', is_optional: true }, router), 'http_filters[1]'],
  [filters(router, { ...router, name: 'again' }), 'http_filters[1]'],
  [filters({ name: 'bare' }, router), 'http_filters[0]'],
  [
    manager({ common_http_protocol_options: { max_stream_duration: '-1s' } }),
    'max_stream_duration',
  ],
  [listener(NAME, { routes: matching({}) }), `route_config.${ROUTE}.match`],

  [matching(undefined), `${ROUTE}.match`],
  [matching({}), `${ROUTE}.match`],
  [matching({ safe_regex: { regex: '(' } }), `${ROUTE}.match.safe_regex`],
  [matching({ safe_regex: { regex: '(?=a)a' } }), `${ROUTE}.match.safe_regex`],
  [matching({ safe_regex: { regex: '((a{1000}){1000}){1000}' } }), `${ROUTE}.match.safe_regex`],
  [matching({ safe_regex: { regex: 'a{1000}'.repeat(11) } }), 'safe_regex', 'limit'],
  [matching({ safe_regex: { regex: 'a'.repeat(10_001) } }), 'safe_regex', 'limit'],
  [
    matching({ safe_regex: { regex: `(?i)${'[B-\\x{1e000}]'.repeat(500)}` } }),
    'safe_regex',
    'limit',
  ],
  [matching({ connect_matcher: {} }), `${ROUTE}.match`],
  [matching({ prefix: '', tls_context: {} }), `${ROUTE}.match.tls_context`],
  [matching({ prefix: '', dynamic_metadata: [{}] }), `${ROUTE}.match.dynamic_metadata`],
  [
    matching({ prefix: '', runtime_fraction: { default_value: { denominator: 7 } } }),
    'denominator',
  ],
  [header({ exact_match: 'a' }), `${ROUTE}.match.headers[0].name`],
  [header({ name: 'a', safe_regex_match: { regex: '[' } }), 'headers[0].safe_regex_match'],
  [header({ name: 'a' }), `${ROUTE}.match.headers[0]`],
  [header({ name: 'a', string_match: {} }), 'headers[0].string_match'],
  [header({ name: 'a', string_match: { custom: {} } }), 'headers[0].string_match.custom'],
  [routesWithRawMatch([900, 'new']), `${ROUTE}.match`, '900'],
  [
    routesWithRawMatch([
      6,
      [
        [1, 'a'],
        [901, 'new'],
      ],
    ]),
    `${ROUTE}.match.headers[0]`,
    '901',
  ],
  [
    routesWithRawMatch([
      6,
      [
        [1, 'a'],
        [
          13,
          [
            [1, 'x'],
            [902, 'new'],
          ],
        ],
      ],
    ]),
    'string_match',
    '902',
  ],
  [split(), `${ROUTE}.route.weighted_clusters`],
  [split({ name: 'a', weight: 0 }), `${ROUTE}.route.weighted_clusters`],
  [split({ weight: 1 }), 'weighted_clusters.clusters[0].name'],
  [split({ name: 'a', weight: MAX_UINT32 }, { name: 'b', weight: 1 }), 'weighted_clusters'],
  [
    oneRoute({ action: { max_stream_duration: { max_stream_duration: '-1s' } } }),
    'max_stream_duration',
  ],
  [
    oneRoute({ typed_per_filter_config: { lua: unknownFilter.typed_config } }),
    `${ROUTE}.typed_per_filter_config`,
  ],
  [routes(NAME, NAME, { virtualHost: { require_tls: 'ALL' } }), 'virtual_hosts[0].require_tls'],
  [routes(NAME, NAME, { virtualHost: { domains: ['a*b'] } }), 'virtual_hosts[0].domains[0]'],

  [cluster(NAME, { eds_cluster_config: undefined }), 'eds_cluster_config'],
  [cluster(NAME, { type: 'ORIGINAL_DST' }), 'type', 'ORIGINAL_DST'],
  [cluster(NAME, { lb_policy: 'CLUSTER_PROVIDED' }), 'lb_policy', 'CLUSTER_PROVIDED'],
  [cluster(NAME, { lb_policy: 99 }), 'lb_policy', '99'],
  [cluster(NAME, { connect_timeout: '-1s' }), 'connect_timeout'],
  [edsFrom({}), 'eds_cluster_config.eds_config'],
  [edsFrom({ api_config_source: {} }), 'eds_cluster_config.eds_config'],
  [edsFrom({ path_config_source: {} }), 'eds_cluster_config.eds_config'],
  [
    cluster(NAME, { transport_socket: { name: 'envoy.transport_sockets.tls' } }),
    'transport_socket',
  ],
  [cluster(NAME, { transport_socket_matches: [{}] }), 'transport_socket_matches'],

  [members(A, A), 'endpoints[0].lb_endpoints[1]', A],
  [members(A, { priority: 1, backends: [A] }), 'endpoints[1].lb_endpoints[0]', A],
  [members('[::1]:1', '[0:0:0:0:0:0:0:1]:1'), 'endpoints[0].lb_endpoints[1]'],
  [members('orders.internal:1'), `${ENDPOINT}.endpoint.address.socket_address.address`],
  [members('127.0.0.1:65536'), 'socket_address.port_value'],
  [socket({ address: '127.0.0.1' }), 'socket_address.port_value'],
  [socket({ address: '127.0.0.1', port_value: 1, protocol: 'UDP' }), 'socket_address.protocol'],
  [oneEndpoint({}), `${ENDPOINT}.endpoint`],
  [oneEndpoint({ endpoint: { address: { pipe: {} } } }), `${ENDPOINT}.endpoint.address`],
  [members({ address: A, weight: 0 }), `${ENDPOINT}.load_balancing_weight`],
  [members(A, { priority: 2, backends: [B] }), 'priority'],
  [members({ priority: MAX_UINT32, backends: [A] }), 'priority'],
  [members({ zone: 'z', backends: [A] }, { zone: 'z', backends: [B] }), 'endpoints[1].locality'],
  [members({ weight: MAX_UINT32, backends: [A] }, { backends: [B] }), 'load_balancing_weight'],
];

async function startServing(t, options) {
  const mesh = await startMesh(t, options);
  const blue = await startBackend(t, 'blue');
  await mesh.controlPlane.push(service(NAME, [blue]));
  await mesh.client.whoAnswers(NAME);
  return { ...mesh, blue };
}

testBothVariants(
  t,
  'a NACK names the field, and the last good value serves',
  async (t, apiType) => {
    const { controlPlane, client, blue } = await startServing(t, { apiType });
    for (const [resource, ...parts] of INVALID) {
      const { errorDetail } = await controlPlane.push(resource);
      const message = errorDetail?.message ?? 'it was accepted';
      const missing = [`"${NAME}"`, ...parts].filter(part =>
        part instanceof RegExp ? !part.test(message) : !message.includes(part),
      );
      const { name } = await client.call(NAME);
      t.same({ missing, name }, { missing: [], name: 'blue' }, `${parts[0]}: ${message}`);
      await controlPlane.replace(service(NAME, [blue]));
    }
  },
);

t.test('what is odd but valid is accepted', async t => {
  const { controlPlane, client, blue } = await startServing(t);
  const rawBuffer = any('envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer');
  const valid = {
    'an optional unknown filter': filters({ ...unknownFilter, is_optional: true }, router),
    'an optional unknown filter after the router': filters(router, {
      ...unknownFilter,
      is_optional: true,
    }),
    'routes from self': rdsFrom({ self: {} }),
    'no trusted hops': manager({ xff_num_trusted_hops: 0 }),
    'an optional unknown override': oneRoute({
      typed_per_filter_config: { lua: optional(unknownFilter.typed_config) },
    }),
    'a regex that names its engine': matching({
      safe_regex: { google_re2: { max_program_size: 100 }, regex: '.*' },
    }),
    'a fraction with a runtime key': matching({
      prefix: '',
      runtime_fraction: { runtime_key: 'canary', default_value: { numerator: 100 } },
    }),
    'a plaintext transport socket': cluster(NAME, {
      transport_socket: { name: 'raw', typed_config: rawBuffer },
    }),
    'no locality': socket({ address: blue.host, port_value: blue.port }),
    'one locality at two priorities': members(
      { zone: 'z', backends: [blue] },
      { zone: 'z', priority: 1, backends: [A] },
    ),
    'priorities out of order': members({ priority: 1, backends: [A] }, { backends: [blue] }),
    'a health status from the future': members(blue, { address: A, health: 77 }),
  };
  for (const [title, resource] of Object.entries(valid)) {
    const { errorDetail, replies } = await controlPlane.push(resource);
    const { name } = await client.call(NAME);
    t.same([errorDetail?.message, replies.length, name], [undefined, 1, 'blue'], title);
  }
});

t.test('a setting that is skipped is warned of once, and listed in the dump', async t => {
  const { controlPlane, warnings, resource, client } = await startServing(t);
  t.same(warnings, [], 'a plain service has nothing to warn of');
  for (const connect_timeout of ['1s', '2s']) {
    await controlPlane.push(cluster(NAME, { connect_timeout, track_timeout_budgets: true }));
  }
  t.equal(warnings.length, 1);
  t.match(warnings[0], /Cluster "orders".*track_timeout_budgets/);
  t.match(resource(ClusterType, NAME).skipped, ['track_timeout_budgets']);

  const bytes = encode([
    [1, NAME],
    [
      2,
      [
        [2, '*'],
        [
          3,
          [
            [1, [[1, '/']]],
            [2, [[1, NAME]]],
          ],
        ],
        [900, 'new'],
      ],
    ],
  ]);
  await controlPlane.push({ typeUrl: RouteConfigurationType.typeUrl, name: NAME, bytes });
  t.match(warnings[1], '900', 'a field that has no name here is given by number');
  await controlPlane.push(cluster(NAME));
  t.same(resource(ClusterType, NAME).skipped ?? [], []);
  t.equal(await client.whoAnswers(NAME), 'blue');
});

t.test('a resource of millions of empty messages is refused before it fills the heap', async t => {
  const { controlPlane, client } = await startServing(t);
  const emptyHosts = Buffer.alloc(2 * 2_000_001, Buffer.from([0x12, 0]));
  const bytes = Buffer.concat([encode([[1, NAME]]), emptyHosts]);
  const { typeUrl } = RouteConfigurationType;
  const { errorDetail } = await controlPlane.push({ typeUrl, name: NAME, bytes });
  t.match(errorDetail.message, /limit of 2000000 fields/);
  t.equal(await client.whoAnswers(NAME), 'blue');
});

t.test("a cluster with the v2 API's TLS field is not served in plaintext", async t => {
  const { controlPlane, client } = await startServing(t);
  const bytes = encode([
    [1, NAME],
    [11, [[2, 'orders.test']]],
  ]);
  await controlPlane.push({
    typeUrl: ClusterType.typeUrl,
    name: NAME,
    bytes,
  });
  t.match((await client.untilFails(NAME, /`tls_context` of the v2 API/)).details, /v2 API/);
});
