'use strict';

const fc = require('fast-check');
const t = require('tap');
const { ClusterType, ListenerType, RouteConfigurationType, RuntimeType } = require('xds-mesh');
const { SecretType, XdsClient, defineResourceType, register } = require('xds-mesh');
const { registerPolicy } = require('xds-mesh');
const { ControlPlane, cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { matching: parts, rbac } = require('../routing/rbac-configs');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { decode, encode, startCsds } = require('../support/csds');

const TOKEN = 'hunter2-do-not-print';
const CLUSTER = 'envoy.config.cluster.v3.Cluster';
const TLS = 'envoy.extensions.transport_sockets.tls.v3';
const typed = (type, fields) => ({ '@type': `type.googleapis.com/${type}`, ...fields });
const authority = createAuthority();
const { key, cert } = authority.issue({ dns: ['orders'] });
const added = [{ header: { key: 'x-anything', value: TOKEN } }];
const compared = [{ name: 'x-anything', string_match: { exact: TOKEN } }];
const pair = { certificate_chain: { inline_string: cert }, private_key: { inline_string: key } };
const socket = (type, certificate = pair) => ({
  name: 'tls',
  typed_config: typed(`${TLS}.${type}`, {
    common_tls_context: {
      tls_certificates: [certificate],
      validation_context: { trusted_ca: { inline_string: authority.cert } },
    },
  }),
});
const raw = fields => ({
  typeUrl: ClusterType.typeUrl,
  name: 'x',
  bytes: encode(CLUSTER, {
    name: 'x',
    type: 'EDS',
    eds_cluster_config: { eds_config: { ads: {} } },
    ...fields,
  }),
});
const filtered = filter =>
  listener('x', {
    connectionManager: {
      http_filters: [
        { name: 'first', ...filter },
        { name: 'router', typed_config: typed('envoy.extensions.filters.http.router.v3.Router') },
      ],
    },
  });
const matching = match => routes('x', [route('orders', { match: { prefix: '/', ...match } })]);
const { action, cel, extension, headerInput, is, list, tree } = parts;
/** The dump names this condition by its path, as one that cannot be evaluated. */
const unreadable = {
  matcher: list([[is(extension('acme.Input'), { exact: 'a' }), action('DENY')]]),
};
const FlagType = defineResourceType({ typeUrl: 'type.googleapis.com/acme.Flag', decode: String });
registerPolicy('acme.Policy', { create: () => ({ pick: ready => ready[0] }) });

async function start(t, node) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const base = controlPlane.bootstrap({ serverFeatures: ['trusted_xds_server'] });
  const bootstrap = { ...base, node: { ...base.node, ...node } };
  const xds = new XdsClient({ bootstrap, profile: 'envoy', logger: { warn() {} } });
  t.teardown(() => xds.close());
  register({ client: xds });
  const csds = await startCsds(t);
  const entry = () => xds.dump().servers[0].types[0].resources[0];
  async function deliver(type, resource) {
    await controlPlane.push(resource);
    xds.watch(type, 'x');
    await until(() => entry().state !== 'REQUESTED', 'the resource');
    return entry();
  }
  return { controlPlane, xds, csds, deliver };
}

function assertHidden(t, output, what) {
  const text = Buffer.isBuffer(output) ? output.toString('latin1') : JSON.stringify(output);
  const spellings = [TOKEN, [...Buffer.from(TOKEN)].join(), key.split('\n')[1]];
  const shown = spellings.filter(each => text.includes(each));
  t.same(shown, [], `${what} holds no key or token`);
}

const CASES = {
  "a cluster's key": [
    ClusterType,
    cluster('x', { transport_socket: socket('UpstreamTlsContext') }),
  ],
  'a key in transport_socket_matches': [
    ClusterType,
    cluster('x', {
      transport_socket_matches: [{ name: 'a', transport_socket: socket('UpstreamTlsContext') }],
    }),
  ],
  'a key in the same text as its certificate': [
    ClusterType,
    cluster('x', {
      transport_socket: socket('UpstreamTlsContext', {
        certificate_chain: { inline_bytes: Buffer.from(cert + key).toString('base64') },
        private_key: { inline_string: cert + key },
      }),
    }),
  ],
  "a Listener's key": [
    ListenerType,
    listener('x', { filter_chains: [{ transport_socket: socket('DownstreamTlsContext') }] }),
  ],
  "a Secret's key": [SecretType, typed(`${TLS}.Secret`, { name: 'x', tls_certificate: pair })],
  'a generic Secret': [
    SecretType,
    typed(`${TLS}.Secret`, { name: 'x', generic_secret: { secret: { inline_string: TOKEN } } }),
  ],
  initial_metadata: [
    ClusterType,
    cluster('x', {
      eds_cluster_config: {
        eds_config: {
          api_config_source: {
            api_type: 'GRPC',
            grpc_services: [
              { google_grpc: { target_uri: '127.0.0.1:1' }, initial_metadata: [added[0].header] },
            ],
          },
        },
      },
    }),
  ],
  'call credentials in a field that is skipped': [
    ClusterType,
    raw({
      health_checks: [
        {
          timeout: { seconds: 1 },
          interval: { seconds: 60 },
          healthy_threshold: { value: 1 },
          unhealthy_threshold: { value: 1 },
          tcp_health_check: {},
          event_service: {
            grpc_service: { google_grpc: { call_credentials: [{ access_token: TOKEN }] } },
          },
        },
      ],
    }),
  ],
  "a health check's header and query": [
    ClusterType,
    raw({
      health_checks: [
        { http_health_check: { path: `/up?code=${TOKEN}`, request_headers_to_add: added } },
        { grpc_health_check: { initial_metadata: added } },
        { tcp_health_check: { send: { binary: Buffer.from(TOKEN) } } },
      ].map(check => ({
        timeout: { seconds: 1 },
        interval: { seconds: 60 },
        healthy_threshold: { value: 1 },
        unhealthy_threshold: { value: 1 },
        ...check,
      })),
    }),
  ],
  'an extension that we do not know': [
    ClusterType,
    raw({
      typed_extension_protocol_options: {
        acme: { type_url: 'type.googleapis.com/acme.Options', value: Buffer.from(TOKEN) },
      },
    }),
  ],
  'headers that routes add': [
    RouteConfigurationType,
    routes('x', [route('orders', { request_headers_to_add: added })], {
      response_headers_to_add: added,
      virtualHost: { request_headers_to_add: added },
    }),
  ],
  'a direct response': [
    RouteConfigurationType,
    routes('x', [
      { match: { prefix: '/' }, direct_response: { status: 200, body: { inline_string: TOKEN } } },
    ]),
  ],
  'what a header or a parameter is compared with': [
    RouteConfigurationType,
    matching({
      headers: [
        { name: 'Authorization', string_match: { exact: TOKEN } },
        { name: 'x-origin-verify', string_match: { exact: TOKEN } },
        { name: 'X-Plan', string_match: { suffix: TOKEN } },
        { name: 'x-a', safe_regex_match: { regex: TOKEN } },
      ],
      query_parameters: [{ name: 'code', string_match: { prefix: TOKEN } }],
    }),
  ],
  "a retry's and a rate limit's matchers": [
    RouteConfigurationType,
    routes('x', [
      route('orders', {
        action: {
          retry_policy: {
            retry_on: 'retriable-headers',
            retriable_headers: compared,
            retriable_request_headers: compared,
          },
          rate_limits: [
            { actions: [{ header_value_match: { descriptor_value: TOKEN, headers: compared } }] },
          ],
        },
      }),
    ]),
  ],
  "a fault's matchers": [
    ListenerType,
    filtered({
      typed_config: typed('envoy.extensions.filters.http.fault.v3.HTTPFault', {
        headers: compared,
        abort: { http_status: 503, percentage: { numerator: 1 }, response_body: TOKEN },
      }),
    }),
  ],
  "a scope's key": [
    ListenerType,
    listener('x', {
      connectionManager: {
        rds: undefined,
        scoped_routes: {
          name: 'scopes',
          scope_key_builder: { fragments: [{ header_value_extractor: { name: 'x-tenant' } }] },
          scoped_route_configurations_list: {
            scoped_route_configurations: [
              {
                name: 'a',
                key: { fragments: [{ string_key: TOKEN }] },
                route_configuration: { name: 'a' },
              },
            ],
          },
        },
      },
    }),
  ],
  'a query in a redirect': [
    RouteConfigurationType,
    routes('x', [{ match: { prefix: '/' }, redirect: { path_redirect: `/in?code=${TOKEN}` } }]),
  ],
  'a password in a URL': [
    RouteConfigurationType,
    routes('x', [route('orders', { action: { prefix_rewrite: `/to/https://me:${TOKEN}@host/` } })]),
  ],
  'an RBAC rule on a credential': [
    ListenerType,
    filtered({
      typed_config: typed('envoy.extensions.filters.http.rbac.v3.RBAC', {
        rules: {
          policies: {
            only: {
              permissions: [{ any: true }],
              principals: [{ header: { name: 'x-cdn', exact_match: TOKEN } }],
            },
          },
        },
      }),
    }),
  ],
  "what RBAC's matcher compares a header with": [
    ListenerType,
    filtered(
      rbac({
        matcher: list(
          [
            [is(headerInput('x-api-key'), { exact: TOKEN }), action('ALLOW')],
            [cel({ const_expr: { string_value: TOKEN } }), action('ALLOW')],
          ],
          { matcher: tree(headerInput('x-api-key'), 'exact', { [TOKEN]: unreadable }) },
        ),
      }),
    ),
  ],
  "a rate limit's headers and descriptors": [
    ListenerType,
    filtered({
      typed_config: typed('envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit', {
        stat_prefix: 'limit',
        token_bucket: { max_tokens: 1, fill_interval: '1s' },
        response_headers_to_add: added,
        descriptors: [
          {
            entries: [{ key: 'customer', value: TOKEN }, { key: 'path' }],
            token_bucket: { max_tokens: 1, fill_interval: '1s' },
          },
        ],
      }),
    }),
  ],
  "an unknown filter's TypedStruct": [
    ListenerType,
    filtered({
      is_optional: true,
      typed_config: typed('udpa.type.v1.TypedStruct', {
        type_url: 'type.googleapis.com/acme.Filter',
        value: { deep: [{ down: TOKEN }] },
      }),
    }),
  ],
  "a custom policy's settings": [
    ClusterType,
    cluster('x', {
      load_balancing_policy: {
        policies: [
          {
            typed_extension_config: {
              name: 'mine',
              typed_config: typed('xds.type.v3.TypedStruct', {
                type_url: 'type.googleapis.com/acme.Policy',
                value: { login: TOKEN },
              }),
            },
          },
        ],
      },
    }),
  ],
  'a runtime key that names a credential': [
    RuntimeType,
    typed('envoy.service.runtime.v3.Runtime', { name: 'x', layer: { db: { password: TOKEN } } }),
  ],
  "a type of the user's": [
    FlagType,
    { typeUrl: FlagType.typeUrl, name: 'x', bytes: Buffer.from(`\n\x01x\x12\x14${TOKEN}`) },
  ],
};

for (const [what, [type, resource]] of Object.entries(CASES)) {
  t.test(`neither CSDS nor dump() gives away ${what}`, async t => {
    const { xds, csds, deliver } = await start(t);
    t.match(await deliver(type, resource), { state: 'ACKED', error: undefined });
    const { config, bytes } = await csds.fetch();
    t.equal(config[0].generic_xds_configs[0].xds_config.type_url, type.typeUrl);
    assertHidden(t, bytes, 'CSDS');
    assertHidden(t, xds.dump(), 'dump()');
  });
}

t.test('nor does a described route, an explanation or an error', async t => {
  const { controlPlane, xds } = await start(t);
  const headers = [...compared, { name: ':method', string_match: { exact: 'GET' } }];
  const table = routes('x', [
    route('orders', { match: { prefix: '/', headers } }),
    { match: { prefix: '/' }, redirect: { path_redirect: `/in?code=${TOKEN}` } },
  ]);
  await controlPlane.push(listener('x'), table, cluster('orders'), endpoints('orders', []));
  xds.watchTarget('x');
  const explanation = await xds.explain('x', { method: 'GET' });
  t.match(JSON.stringify(explanation), /x-anything is \[redacted\].*:method is \\"GET/);
  assertHidden(t, explanation, 'explain()');
  const broken = matching({ headers: [{ name: 'x-a', safe_regex_match: { regex: `[${TOKEN}` } }] });
  const { errorDetail } = await controlPlane.push(broken);
  t.match(errorDetail.message, /headers\[0\].safe_regex_match.regex is not a usable RE2 regex/);
  assertHidden(t, errorDetail.message, 'a NACK');
  assertHidden(t, xds.dump(), 'dump()');
});

t.test('node metadata keeps its keys, and a rejected resource is not shown', async t => {
  const { xds, csds, deliver } = await start(t, { metadata: { LOGIN: TOKEN, CORES: 2 } });
  const broken = socket('UpstreamTlsContext', { ...pair, private_key: { inline_string: TOKEN } });
  t.match(await deliver(ClusterType, cluster('x', { transport_socket: broken })), {
    state: 'NACKED',
  });
  const { config, bytes } = await csds.fetch();
  t.match(config[0].node.metadata.fields, {
    LOGIN: { stringValue: '[redacted]' },
    CORES: { numberValue: 2 },
  });
  assertHidden(t, bytes, 'CSDS');
  assertHidden(t, xds.dump(), 'dump()');
});

t.test('what is around a key stays, and still decodes', async t => {
  const { csds, deliver } = await start(t);
  await deliver(...CASES["a cluster's key"]);
  const [{ xds_config }] = (await csds.fetch()).config[0].generic_xds_configs;
  const { name, transport_socket } = decode(CLUSTER, xds_config.value);
  const context = transport_socket.typed_config.value.toString('latin1');
  t.equal(name, 'x');
  t.ok([cert, authority.cert, '[redacted]'].every(text => context.includes(text)));
});

t.test('text in a field that no schema has is never passed on', async t => {
  const { controlPlane, xds, csds } = await start(t);
  // The first two are also well-formed messages of numbers.
  const texts = ['h1h2h3h4', 'p4x5H6P7'];
  texts.push(...fc.sample(fc.string({ minLength: 8, maxLength: 40 }), { seed: 1, numRuns: 200 }));
  const clusters = texts.map((text, index) => {
    const { typeUrl, bytes } = raw({ name: `c${index}` });
    const unknown = Buffer.concat([Buffer.from([0xfa, 0x7f, text.length]), Buffer.from(text)]);
    return { typeUrl, name: `c${index}`, bytes: Buffer.concat([bytes, unknown]) };
  });
  await controlPlane.push(clusters);
  xds.watch(ClusterType, '*');
  await until(() => xds.dump().servers[0].types[0].version, 'the clusters');
  const { config, bytes } = await csds.fetch();
  t.equal(config[0].generic_xds_configs.filter(each => each.xds_config).length, texts.length);
  const shown = texts.filter(text => bytes.includes(text));
  t.same(shown, []);
});
