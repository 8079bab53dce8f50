'use strict';

// Real Envoy and we get the same Listeners and requests, and ask the same authorization services.

const http = require('node:http');
const https = require('node:https');
const t = require('tap');
const { serve, XdsClient } = require('xds-mesh');
const { createProxyHandler } = require('xds-mesh/http');
const authz = require('../support/authorizer');
const { createAuthority } = require('../support/certificates');
const { inline, staticCluster } = require('../support/envoy');
const { listen, request } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { startEnvoy } = require('./envoy/process');
const { gatewayListener, on, typed } = require('./envoy/shapes');
const { GoTool } = require('./support/go');

const { allow, extAuthz, httpService, names, option, perRoute, refuse } = authz;
const skip = !process.env.ENVOY_BIN && 'set ENVOY_BIN to the path of an Envoy binary';
t.setTimeout(120_000);

const post = (body, headers) => ({ method: 'POST', body, headers });
const sent = { headers: { 'x-a': 'caller', 'x-b': 'caller', authorization: 'Bearer one' } };
const each = action => ['x-a', 'x-new'].map(name => option(name, 'service', action));
const ACTIONS = [
  undefined,
  { append: false },
  { append: true },
  ...['ADD_IF_ABSENT', 'OVERWRITE_IF_EXISTS_OR_ADD', 'OVERWRITE_IF_EXISTS'].map(appendAction => ({
    appendAction,
  })),
];
const BODIES = [
  {},
  post(''),
  post('short'),
  post('exactly 10'),
  post('well over ten bytes'),
  post(Buffer.from([0x61, 0xff, 0xc3, 0xa9, 0xe2, 0x82])),
  // Envoy passes this header on to the application.
  { ...post('short', { 'x-envoy-auth-partial-body': 'true' }), except: 'app' },
];
const MUTATIONS = [
  { answer: allow({ headers: [option('x-a', 'service'), option('x-b', 'service')] }), ...sent },
  { answer: allow({ headersToRemove: ['x-a', 'x-b'] }), ...sent },
  { answer: allow({ headersToRemove: ['host'] }), ...sent },
  { answer: allow({ headers: [option('x-envoy-other', 'service')] }) },
];
const HTTP_ANSWERS = [
  {
    reply: [200, { 'x-a': 'service', 'x-b': 'service', 'x-c': 'service', 'x-d': 'service' }],
    ...sent,
  },
  {
    reply: [200, { 'x-a': ['one', 'two'], 'x-b': ['one', 'two'], 'x-c': ['one', 'two'] }],
    ...sent,
  },
  {
    reply: [200, { 'x-a': 'service', 'x-envoy-auth-headers-to-remove': 'X-B, authorization' }],
    ...sent,
  },
  { reply: [401, { 'www-authenticate': 'Bearer', 'x-c': 'service', 'x-d': 'service' }, 'no'] },
  { reply: [302, { location: '/login', 'set-cookie': ['a=1', 'b=2'] }] },
  { reply: [204] },
  { reply: [503, { 'x-d': 'service' }, 'broken'] },
];

const ca = createAuthority();
const transport_socket = authz.mutualTls(
  ca,
  ca.issue({ uri: ['spiffe://shop/cart'], dns: ['cart'] }),
);
const CALLERS = [
  { uri: ['spiffe://shop/web'] },
  { dns: ['web', 'www'] },
  { organization: 'Shop, Inc' },
].map(names => ({
  ...ca.issue(names),
  transport: https,
  ca: ca.cert,
  servername: 'cart',
}));
const TLS_DETAILS = { include_peer_certificate: true, include_tls_session: true };

/** Each has the filter's settings, perhaps routes, and requests with what the service is to answer. */
const GROUPS = {
  attributes: {
    config: {
      include_tls_session: true,
      bootstrap_metadata_labels_key: 'labels',
      route_metadata_context_namespaces: ['shop', 'absent'],
    },
    host: perRoute({ check_settings: { context_extensions: { a: 'host', b: 'host' } } }),
    routes: [
      on('/open', {}, perRoute({ disabled: true })),
      on(
        '/own',
        {},
        {
          ...perRoute({ check_settings: { context_extensions: { b: 'route' } } }),
          metadata: {
            filter_metadata: {
              shop: { tier: [1, 'gold', null, { deep: false }] },
              other: { a: 1 },
            },
          },
        },
      ),
      on('/'),
    ],
    cases: [
      { path: '/a/b?c=d%20e&f' },
      { path: '/own' },
      { path: '/open' },
      { headers: { 'x-twice': ['one', 'two'], 'x-empty': '', 'x-bytes': 'caf\xc3\xa9 \xff' } },
      { method: 'DELETE', ...sent },
    ],
  },
  tls: { config: TLS_DETAILS, chain: () => ({ transport_socket }), cases: CALLERS },
  network: {
    config: { filter_enabled: { default_value: { numerator: 0 } } },
    chain: ({ filters }) => ({
      transport_socket,
      filters: [
        authz.networkExtAuthz({ ...TLS_DETAILS, bootstrap_metadata_labels_key: 'labels' }),
        ...filters,
      ],
    }),
    cases: CALLERS,
  },
  metadata: {
    config: { metadata_context_namespaces: ['a', 'b', 'absent'] },
    before: [
      authz.setMetadata(
        'first',
        { metadata_namespace: 'a', value: { list: [1], deep: { x: 1 }, kind: [1] } },
        { metadata_namespace: 'b', value: { x: 1 } },
      ),
      authz.setMetadata(
        'second',
        {
          metadata_namespace: 'a',
          allow_overwrite: true,
          value: { list: [2], deep: { y: null }, kind: 'text' },
        },
        { metadata_namespace: 'b', value: { x: 2 } },
      ),
    ],
    routes: [
      on(
        '/own',
        {},
        {
          typed_per_filter_config: {
            second: authz.setMetadata('', {
              metadata_namespace: 'b',
              allow_overwrite: true,
              value: { z: 3 },
            }).typed_config,
          },
        },
      ),
      on('/'),
    ],
    cases: [{}, { path: '/own' }],
  },
  raw: {
    config: { encode_raw_headers: true, disallowed_headers: names('x-b', 'x-request-id') },
    cases: [sent, { headers: { 'x-twice': ['one', 'two'], 'x-bytes': '\xff' } }],
  },
  allowed: {
    config: { allowed_headers: names('x-a', 'x-b'), disallowed_headers: names('x-b') },
    cases: [sent],
  },
  whole: { config: { with_request_body: { max_request_bytes: 10 } }, cases: BODIES },
  partial: {
    config: {
      with_request_body: {
        max_request_bytes: 10,
        allow_partial_message: true,
        pack_as_bytes: true,
      },
    },
    cases: BODIES,
  },
  edits: {
    cases: [
      // For a request's headers, Envoy takes every `append_action` for an overwrite.
      ...[undefined, { append: false }, { appendAction: 'OVERWRITE_IF_EXISTS_OR_ADD' }].map(
        action => ({ answer: allow({ headers: each(action) }), ...sent }),
      ),
      { answer: allow({ headers: [option('x-a', 'service', { append: true })] }), ...sent },
      ...ACTIONS.map(action => ({
        answer: allow({
          responseHeadersToAdd: ['x-backend', 'x-new'].map(name => option(name, 'service', action)),
        }),
      })),
      // Envoy drops the headers of a denial that have `append: true`.
      ...ACTIONS.filter(action => !action?.append).map(action => ({
        answer: refuse({ headers: [option('x-a', 'one', action), option('x-a', 'two', action)] }),
      })),
      { answer: allow({ headers: [option('x-a', 'one'), option('x-a', 'two')] }), ...sent },
      { answer: allow({ headers: [option('x-a', '')] }), ...sent },
      { answer: allow({ headers: [option('X-A', 'café')] }), ...sent },
      { answer: allow({ headers: [option(':path', '/other?a=1')] }) },
      ...MUTATIONS,
      {
        path: '/?a=1&b=2&b=3&c=4',
        answer: allow({
          queryParametersToSet: [
            { key: 'c', value: '6' },
            { key: 'd', value: '5%20' },
          ],
          queryParametersToRemove: ['a'],
        }),
      },
      { path: '/?a=1', answer: allow({ queryParametersToRemove: ['a'] }) },
      { answer: refuse() },
      {
        answer: refuse({
          status: { code: 'Found' },
          headers: [option('location', '/login')],
          body: 'away',
        }),
      },
      { answer: refuse({ headers: [option('content-type', 'text/html')], body: '<p>' }) },
      {
        answer: {
          status: { code: 13 },
          errorResponse: {
            status: { code: 'BadGateway' },
            headers: [option('x-a', 'service')],
            body: 'broken',
          },
        },
      },
      { answer: { status: { code: 13 }, errorResponse: {} } },
    ],
  },
  rules: {
    config: { decoder_header_mutation_rules: { disallow_expression: { regex: 'x-a' } } },
    cases: MUTATIONS,
  },
  strict: {
    config: {
      validate_mutations: true,
      max_denied_response_body_bytes: 4,
      decoder_header_mutation_rules: {
        disallow_all: true,
        disallow_is_error: true,
        allow_expression: { regex: 'x-[ab]' },
      },
    },
    cases: [
      ...MUTATIONS,
      { answer: allow({ headers: [option('x-a', 'line\nbreak')] }) },
      { answer: allow({ queryParametersToSet: [{ key: 'a', value: 'b c' }] }) },
      { answer: refuse({ headers: [option('bad name', 'a')] }) },
      { answer: refuse({ body: 'far too long' }) },
    ],
  },
  open: {
    config: { failure_mode_allow: true, failure_mode_allow_header_add: true },
    cases: [
      { answer: { status: { code: 13 }, errorResponse: { body: 'broken' } } },
      { answer: refuse() },
    ],
  },
  off: {
    config: {
      filter_enabled: { default_value: { numerator: 0 } },
      deny_at_disable: { default_value: true, runtime_key: 'deny' },
      status_on_error: { code: 'ServiceUnavailable' },
    },
    cases: [{}],
  },
  shadow: {
    config: { shadow_mode: true },
    cases: [{ answer: refuse({ body: 'no' }) }, MUTATIONS[0]],
  },
  rematch: {
    config: { clear_route_cache: true },
    routes: [
      on(
        { prefix: '/', headers: [{ name: 'x-a', string_match: { exact: 'service' } }] },
        { prefix_rewrite: '/second/' },
      ),
      on('/first'),
    ],
    cases: ['/first', '/none'].flatMap(path => [{ path }, { path, ...MUTATIONS[0] }]),
  },
  http: { config: { http_service: httpService() }, cases: HTTP_ANSWERS },
  lists: {
    config: {
      allowed_headers: names('x-b'),
      with_request_body: { max_request_bytes: 10, allow_partial_message: true },
      http_service: httpService({
        path_prefix: '/check',
        authorization_request: { headers_to_add: [{ key: 'x-from', value: '%REQ(:path)%' }] },
        authorization_response: {
          allowed_upstream_headers: names('x-a'),
          allowed_upstream_headers_to_append: names('x-b'),
          allowed_client_headers_on_success: names('x-c'),
          allowed_client_headers: names('x-d'),
        },
      }),
    },
    cases: [...HTTP_ANSWERS, { path: '/a?b=c', ...post('short') }, post('well over ten bytes')],
  },
  override: {
    config: { http_service: httpService({ path_override: '/check' }) },
    cases: [{ path: '/a?b=c' }],
  },
};

/** `chain` replaces the fields of the filter chain, given those that it would have. */
function listenerOf(name, { config, before = [], routes = [on('/')], host, chain }) {
  const listener = gatewayListener(name, { filters: [...before, extAuthz(config)], routes, host });
  const [usual] = listener.filter_chains;
  // Envoy knows the name that a connection asks for only from this filter.
  const inspector = {
    name: 'tls',
    typed_config: typed('filters.listener.tls_inspector.v3.TlsInspector'),
  };
  return {
    ...listener,
    listener_filters: chain && [inspector],
    filter_chains: [{ ...usual, ...chain?.(usual) }],
  };
}

/** These differ from run to run, or are the proxy's own and not the filter's. */
const UNSTEADY =
  /^(date|server|connection|keep-alive|transfer-encoding|x-request-id|x-forwarded-for|x-envoy-(internal|expected-rq-timeout-ms|upstream-service-time))$/;
const steady = (headers = {}) =>
  Object.fromEntries(
    Object.entries(headers)
      .filter(
        ([name, value]) => !UNSTEADY.test(name) && `${name}: ${value}` !== 'content-length: 0',
      )
      .map(([name, value]) => [name, String(value).replaceAll(', ', ',')]),
  );

function steadyCheck({ attributes }, port) {
  const { source, destination, request } = attributes;
  source.address.socket_address.port_value &&= 'some';
  destination.address.socket_address.port_value =
    destination.address.socket_address.port_value === port;
  if (!request) return attributes;
  request.time = Math.abs(Date.parse(request.time) - Date.now()) < 10_000;
  request.http.id = /^\d+$/.test(request.http.id);
  request.http.headers &&= steady(request.http.headers);
  request.http.header_map?.headers.sort((a, b) => a.key.localeCompare(b.key));
  return attributes;
}

t.test('authorization services are asked and obeyed as they are by Envoy', { skip }, async t => {
  const go = new GoTool('authorizer');
  t.teardown(() => go.close());
  const [app, service] = [await startHttpBackend(t, 'app'), await startHttpBackend(t, 'service')];
  const clusters = [
    staticCluster('a', [app]),
    staticCluster('authz', [`127.0.0.1:${await go.send('start', {})}`], {
      http2_protocol_options: {},
    }),
    staticCluster('authz-http', [service]),
  ].map(inline);
  const bootstrapOf = groups => ({
    node: { id: 'node', cluster: 'test', metadata: { labels: { app: 'shop' } } },
    static_resources: {
      clusters,
      listeners: groups.map(([name, group]) => listenerOf(name, group)),
    },
  });
  const envoy = await startEnvoy(bootstrapOf(Object.entries(GROUPS)));
  t.teardown(envoy.stop);

  async function observe(port, { path = '/', answer = allow(), reply = [200], headers, ...init }) {
    await go.send('answer', answer);
    service.handler = async (req, res) => {
      service.requests.at(-1).body = Buffer.concat(await req.toArray()).toString();
      res.writeHead(reply[0], reply[1]).end(reply[2]);
    };
    const response = await request(port, path, { ...init, headers: { host: 'shop', ...headers } });
    const taken = ({ requests }) =>
      requests.splice(0).map(seen => ({ ...seen, headers: steady(seen.headers) }));
    if (response.seen) delete response.headers['content-length'];
    return {
      checks: (await go.send('requests')).map(check => steadyCheck(check, port)),
      httpChecks: taken(service),
      app: taken(app),
      response: {
        status: response.status,
        headers: steady(response.headers),
        body: response.seen ? '' : response.body,
      },
    };
  }

  const PLACES = {
    async gateway(t, client, listener) {
      const handler = createProxyHandler({ client, listener });
      t.teardown(() => handler.close());
      return listen(t, http.createServer(handler));
    },
    async server(t, client, listener) {
      const server = http.createServer((req, res) => app.server.emit('request', req, res));
      const served = await serve(client, server, { host: '127.0.0.1', port: 0, listener });
      t.teardown(() => served.close({ graceMs: 0 }));
      await served.ready();
      return served.port;
    },
  };
  for (const [name, group] of Object.entries(GROUPS)) {
    for (const place of group.chain ? ['server'] : Object.keys(PLACES)) {
      await t.test(`${name} (${place})`, async t => {
        const bootstrap = bootstrapOf([[name, group]]);
        const client = new XdsClient({ bootstrap, logger: { warn() {} } });
        t.teardown(() => client.close());
        const port = await PLACES[place](t, client, name);
        for (const { except, ...one } of group.cases) {
          const theirs = await observe(envoy.ports[name], one);
          const ours = await observe(port, one);
          for (const seen of [ours, theirs]) delete seen[except];
          t.strictSame(
            ours,
            theirs,
            JSON.stringify({
              ...one,
              cert: undefined,
              key: undefined,
              ca: undefined,
              transport: undefined,
            }),
          );
        }
      });
    }
  }
});
